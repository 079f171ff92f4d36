"""Telling faults apart, and retrying only those that may pass."""

import errno
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

import tenacity

from beam_io.errors import BeamIOError, StorageCheckFailed
from beam_io.storage.location import Location
from beam_io.storage.secrets import scrub

T = TypeVar("T")

MISSING, FORBIDDEN, UNAVAILABLE, UNUSABLE = "missing", "forbidden", "unavailable", "unusable"
REMEDIES = {
    MISSING: "Check the spelling of what is missing, or take it off the list.",
    FORBIDDEN: "Give the workers' credentials access, or pass storage_options.",
    UNAVAILABLE: "Try again when the server is well, or lower max_concurrency.",
    UNUSABLE: "Check the address and storage_options.",
}
_NETWORK_ERRNOS = {errno.EBUSY, errno.EAGAIN, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ESTALE}
_NETWORK_MODULES = {"aiohttp", "botocore", "aiobotocore", "requests", "urllib3", "gcsfs", "socket"}


class Fault(StorageCheckFailed):
    """One storage operation failed."""

    def __init__(self, kind: str, name: str, detail: str, retry_after: float = 0) -> None:
        super().__init__(kind, name, detail, retry_after)
        self.kind, self.name, self.detail, self.retry_after = kind, name, detail, retry_after

    @property
    def line(self) -> str:
        return f"{self.name} is {self.kind} ({self.detail})"

    def __str__(self) -> str:
        return f"{self.line}.\n{REMEDIES[self.kind]}"


def kind_of_status(status: int) -> str:
    if status in (404, 410):
        return MISSING
    if status in (401, 403, 407):
        return FORBIDDEN
    return UNAVAILABLE if status in (408, 425, 429) or status >= 500 else UNUSABLE


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error. fsspec hides it in the cause."""
    for link in _chain(error):
        # gcsfs calls it `code`. aiohttp gives a cut body a `code` too, which is no status.
        name = "code" if type(link).__module__.startswith("gcsfs") else "status"
        status = getattr(link, name, None)
        if isinstance(response := getattr(link, "response", None), dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if isinstance(status, int) and status >= 400:
            return status
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _as_fault(error: Exception, location: Location) -> Fault:
    if status := status_of(error):
        return Fault(kind_of_status(status), location.name, f"HTTP {status}")
    root = list(_chain(error))[-1]
    name = type(root).__name__
    network = any(map(_is_network_trouble, _chain(error)))
    if isinstance(error, FileNotFoundError | NotADirectoryError) and not network:
        return Fault(MISSING, location.name, "no such file")
    if isinstance(root, PermissionError) or "Credentials" in name or "Forbidden" in str(root):
        kind = FORBIDDEN
    elif "Invalid" in name or "Certificate" in name or "TooManyRedirects" in name:
        kind = UNUSABLE
    elif network:
        kind = UNAVAILABLE
    else:
        kind = UNUSABLE
    text = getattr(root, "strerror", None) or str(root).partition("\n")[0] or name
    return Fault(kind, location.name, scrub(text, location.full_url, location.options)[:200])


def _is_network_trouble(error: BaseException) -> bool:
    return (
        isinstance(error, TimeoutError | ConnectionError)
        or getattr(error, "errno", None) in _NETWORK_ERRNOS
        or type(error).__module__.partition(".")[0] in _NETWORK_MODULES
    )


def attempt(location: Location, operation: Callable[[], T]) -> T:
    """Run a storage operation once. A library's error becomes a Fault with no secret in it."""
    try:
        return operation()
    except BeamIOError:
        raise
    except Exception as error:
        fault = _as_fault(error, location)
    # Raised outside the handler, so that the original, which may quote a token, is not attached.
    raise fault


def retrying(operation: Callable[[], T]) -> T:
    """Run an operation, and again with growing pauses while its storage is unavailable."""
    backoff = tenacity.wait_exponential(multiplier=0.4, max=30) + tenacity.wait_random(0, 0.2)

    def pause(state: tenacity.RetryCallState) -> float:
        error = state.outcome.exception() if state.outcome else None
        return max(backoff(state), min(getattr(error, "retry_after", 0), 60))

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda e: isinstance(e, Fault) and e.kind == UNAVAILABLE),
        stop=tenacity.stop_after_attempt(int(os.environ.get("BEAM_IO_ATTEMPTS", 6))),
        wait=pause,
        reraise=True,
    )(operation)


def persist(location: Location, operation: Callable[[], T]) -> T:
    """`attempt`, retried."""
    return retrying(lambda: attempt(location, operation))
