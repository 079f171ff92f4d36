"""Why one of a job's many stores was not committed, as a value that travels to the job's end."""

import collections
import errno
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from beam_io import errors
from beam_io.errors import BeamIOError, JobFailed
from beam_io.storage.faults import Fault
from beam_io.storage.secrets import scrub
from beam_io.text import bulleted, count, natural

_PASSING_ERRNOS = {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EBUSY, errno.EMFILE, errno.ENOMEM}
_MOST_CAUSES = 10


@dataclass(frozen=True, order=True)
class Cause:
    """An error that a step has raised for one store."""

    error: str
    """The name of its class in `errors.py`."""
    message: str

    @classmethod
    def of(cls, error: Exception) -> Self:
        kinds = (kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        if isinstance(error, BeamIOError):
            return cls(next(kinds).__name__, str(error))
        # This may be a user's error or a bug, so it says where it was raised.
        said = "".join(traceback.format_exception_only(error))
        where = "".join(traceback.format_tb(error.__traceback__)[-3:])
        return cls(JobFailed.__name__, scrub(said + where).rstrip())


@dataclass(frozen=True)
class FailedStore:
    """A store that was refused or has failed, and so is as it was or unfinished."""

    target: str
    error: str
    message: str

    @classmethod
    def of(cls, target: str, causes: Iterable[Cause]) -> Self:
        """Joins the causes, of which there are several if workers failed side by side."""
        first, *others = distinct = sorted(set(causes))
        if not others:
            return cls(target, first.error, first.message)
        messages = bulleted([cause.message for cause in distinct], _MOST_CAUSES)
        kind = _common(cause.error for cause in distinct)
        return cls(target, kind, f"{count(len(distinct), 'error')}:\n{messages}")


def may_pass(error: BaseException | None) -> bool:
    """Tells whether another try could succeed, so that the runner must get the error."""
    while error is not None:
        if isinstance(error, Fault):
            return error.kind == "unavailable"
        if isinstance(error, MemoryError | ConnectionError | TimeoutError):
            return True
        if isinstance(error, OSError) and error.errno in _PASSING_ERRNOS:
            return True
        error = error.__cause__ or error.__context__
    return False


def job_error(failed: Sequence[FailedStore], others: int) -> BeamIOError:
    """Returns the one error that lists each failed store. Those with one cause share an entry."""
    alike = collections.defaultdict(list)
    for store in sorted(failed, key=lambda store: natural(store.target)):
        alike[store.error, store.message.replace(store.target, "the store")].append(store)
    lines = [f"{len(failed):,} of {count(len(failed) + others, 'store')} failed."]
    for (kind, message), stores in alike.items():
        cause = f"{kind}: {message if stores[1:] else stores[0].message}"
        lines += [*(store.target for store in stores), bulleted([cause])]
    if others:
        lines.append(
            'Once that is mended, run the job again with if_exists="resume", or as it was if it '
            "appends or updates. It then does only what is left."
        )
    if len(failed) + others > 1 and any('"replace"' in store.message for store in failed):
        lines.append(
            "To replace a store, list only its files. Otherwise the job replaces the others too, "
            "and they lose what came from files that are no longer listed."
        )
    return getattr(errors, _common(store.error for store in failed))("\n".join(lines))


def _common(kinds: Iterable[str]) -> str:
    first, *others = set(kinds)
    return JobFailed.__name__ if others else first
