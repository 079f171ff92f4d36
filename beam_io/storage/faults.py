"""Telling faults apart, and retrying only those that may pass."""

import errno
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Literal, TypeVar

import tenacity

from beam_io.errors import BeamIOError, StorageCheckFailed
from beam_io.storage import service_errors
from beam_io.storage.base_location import BaseLocation
from beam_io.storage.secrets import scrub
from beam_io.text import listed

T = TypeVar("T")
Kind = Literal["missing", "forbidden", "unavailable", "unusable"]
"""Why an operation failed. Only `unavailable` may pass, and so is retried."""

REMEDIES: dict[Kind, str] = {
    "missing": "Check the spelling of what is missing, or take it off the list.",
    "forbidden": "Give the workers' credentials access, or pass storage_options.",
    "unavailable": "Try again when the server is well, or lower max_concurrency.",
    "unusable": "Check the address and storage_options.",
}
_LONGEST_REASON = 400
_NETWORK_ERRNOS = {errno.EBUSY, errno.EAGAIN, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ESTALE}
_NETWORK_MODULES = {
    "aiohttp",
    "botocore",
    "aiobotocore",
    "azure",
    "requests",
    "urllib3",
    "gcsfs",
    "socket",
    "grpc",
}


class Fault(StorageCheckFailed):
    """One storage operation failed.

    The message is the first argument, since Beam rebuilds an error with that one extended.
    """

    def __init__(self, message: str, kind: Kind, name: str, detail: str, pause: float = 0) -> None:
        super().__init__(message, kind, name, detail, pause)
        self.kind, self.name, self.detail, self.pause = kind, name, detail, pause
        self.line = f"{name} is {kind} ({detail})"
        self.remedy = message.rpartition("\n")[2]

    @classmethod
    def at(
        cls,
        location: BaseLocation,
        kind: Kind,
        detail: str,
        pause: float = 0,
        remedy: str | None = None,
    ) -> "Fault":
        """Builds the fault for a location. `pause` is the seconds that the server asks to wait."""
        name = location.cautious_name
        message = f"{name} is {kind} ({detail}).\n{remedy or REMEDIES[kind]}"
        return cls(message, kind, name, detail, pause)

    def __str__(self) -> str:
        return self.args[0]


def kind_of_status(status: int) -> Kind:
    if status in (404, 410):
        return "missing"
    if status in (401, 403, 407):
        return "forbidden"
    passing = status in (408, 425, 429) or (status >= 500 and status != 501)
    return "unavailable" if passing else "unusable"


def refusal(location: BaseLocation, status: int, reason: str, pause: float = 0) -> Fault:
    """Returns the fault for an HTTP error, in which the service gave that reason."""
    # A bucket answers 409 to one of two writes that race, and asks for it to be sent again.
    raced = status == 409 and location.backend.is_bucket
    detail = f"HTTP {status}, {_shown(reason, location)}" if reason else f"HTTP {status}"
    if service_errors.is_damaged_upload(reason):
        return Fault.at(location, "unavailable", detail, pause)
    kind = "unavailable" if raced else kind_of_status(status)
    return Fault.at(location, kind, detail, pause, service_errors.remedy_for(reason))


def _shown(text: str, location: BaseLocation) -> str:
    return scrub(text, location.full_url, location.options)[:_LONGEST_REASON].rstrip(".")


def status_of(error: BaseException) -> int | None:
    """Returns the HTTP status behind an error, which fsspec hides in the cause."""
    for link in _chain(error):
        # Google calls it `code`. aiohttp gives a cut body a `code` too, which is no status.
        module = type(link).__module__
        own = "status_code" if module.startswith("azure") else "status"
        status = getattr(link, "code" if module.startswith(("gcsfs", "google.api_")) else own, None)
        if isinstance(response := getattr(link, "response", None), dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if isinstance(status, int) and status >= 400:
            return int(status)
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _as_fault(error: Exception, location: BaseLocation) -> Fault:
    """Sorts a library's error into a kind of fault, and takes the secrets out of its text."""
    if status := status_of(error):
        return refusal(location, status, service_errors.of_errors(_chain(error)))
    root = list(_chain(error))[-1]
    name = type(root).__name__
    network = any(map(_is_network_trouble, _chain(error)))
    if isinstance(error, FileNotFoundError | NotADirectoryError) and not network:
        return Fault.at(location, "missing", "no such file")
    if name == "TooManyRedirects":
        hosts = listed(str(answer.url.host) for answer in getattr(root, "history", ()))
        detail = f"it redirects without end, by way of {hosts}"
        return Fault.at(location, "unusable", detail, remedy=service_errors.REDIRECT_LOOP)
    refused = re.search("Credential|Authentication", name) or "Forbidden" in str(root)
    if isinstance(root, PermissionError) or refused:
        kind: Kind = "forbidden"
    elif "Invalid" in name or "Certificate" in name:
        kind = "unusable"
    else:
        kind = "unavailable" if network else "unusable"
    # gcsfs names the request on the first line, and gives the service's reason after it.
    said = re.sub(r"^(Forbidden|Bad Request): .*\n(?=.)", r"\1: ", str(root))
    text = getattr(root, "strerror", None) or said.partition("\n")[0] or name
    return Fault.at(location, kind, _shown(text, location), remedy=service_errors.remedy_for(said))


def _is_network_trouble(error: BaseException) -> bool:
    return (
        isinstance(error, TimeoutError | ConnectionError)
        or getattr(error, "errno", None) in _NETWORK_ERRNOS
        or type(error).__module__.partition(".")[0] in _NETWORK_MODULES
    )


def attempt(location: BaseLocation, operation: Callable[[], T]) -> T:
    """Runs a storage operation once. A library's error becomes a `Fault` with no secret in it."""
    began = time.monotonic()
    try:
        return operation()
    except BeamIOError:
        raise
    except Exception as error:
        fault = _as_fault(error, location)
    if fault.kind == "forbidden" and location.backend.renews_credentials(fault.detail, began):
        fault = Fault.at(location, "unavailable", f"{fault.detail}, with no credentials found")
    # Raised outside the handler, so that the original, which may quote a token, is not attached.
    raise fault


def attempts() -> int:
    """Returns how often an operation is tried before its fault is raised."""
    return int(os.environ.get("BEAM_IO_ATTEMPTS", 6))


def retrying(operation: Callable[[], T]) -> T:
    """Runs an operation, and repeats it with growing pauses while its storage is unavailable."""
    backoff = tenacity.wait_exponential(multiplier=0.4, max=30) + tenacity.wait_random(0, 0.2)

    def pause(state: tenacity.RetryCallState) -> float:
        error = state.outcome.exception() if state.outcome else None
        return max(backoff(state), min(getattr(error, "pause", 0), 60))

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(
            lambda e: isinstance(e, Fault) and e.kind == "unavailable"
        ),
        stop=tenacity.stop_after_attempt(attempts()),
        wait=pause,
        reraise=True,
    )(operation)


def with_retries(location: BaseLocation, operation: Callable[[], T]) -> T:
    """Runs a library's operation through `attempt`, and retries it as `retrying` does."""
    return retrying(lambda: attempt(location, operation))


def unless_missing(operation: Callable[[], T]) -> T | None:
    """Returns the operation's result, or None if what it asks for does not exist."""
    try:
        return operation()
    except Fault as fault:
        if fault.kind != "missing":
            raise
        return None
