"""A file that cannot be read, as a value that travels until all such files are known."""

import collections
import errno
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from beam_io.errors import (
    BeamIOError,
    DamagedStore,
    SourceChanged,
    StorageCheckFailed,
    UnreadableFile,
)
from beam_io.storage.faults import Fault
from beam_io.storage.location import Location
from beam_io.storage.secrets import scrub
from beam_io.storage.source import Source
from beam_io.text import bulleted, count, natural
from beam_io.values import digest

UNREADABLE = (UnreadableFile, DamagedStore)
"""The errors that say that a source arrived, and is not sound."""
_NOT_THE_FILES_FAULT = {
    *(errno.EACCES, errno.EPERM, errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN),
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.EDQUOT),
}
_MOST_NAMED = 1000
_MOST_NAMED_IF_ALIKE = 100
"""The files of a server that is down or shut all have one cause, so fewer of them are named."""


class WebPage(UnreadableFile):
    """A page came in place of a file. From a web server, that may be its login or its outage."""


class Allowance(NamedTuple):
    """How many files one opener may leave out, over the whole job."""

    opener: str = ""
    most: int = 0


@dataclass(frozen=True)
class BadFile:
    """A source that could not be pinned or opened. Only `key` may hold a secret."""

    id: str
    """A digest that is the same whenever this file is listed or tried again."""
    name: str
    kind: str
    """A kind of `Fault`, or else "unreadable", "changed" or "refused"."""
    cause: str
    remedy: str
    error: type[BeamIOError]
    skippable: bool
    allowance: Allowance = field(default_factory=Allowance)
    key: object = field(default=None, repr=False)
    """The key of its element."""
    excess: int = 0
    """The number of its opener's skippable files, if those are more than it may leave out."""

    @classmethod
    def of(cls, error: BeamIOError, place: Location, name: str | None = None) -> "BadFile":
        """Describes the error of the source `name`, whose bytes lie at `place`."""
        name = name or place.cautious_name
        text = scrub(str(error), place.full_url, place.options)
        cause, _, remedy = text.partition("\n")
        kind, raised = "refused", _public(error)
        if isinstance(error, Fault):
            kind, cause = error.kind, cause.removesuffix(".")
        elif isinstance(error, WebPage) and place.backend.is_web:
            kind = "forbidden"
        elif isinstance(error, UNREADABLE):
            kind = "unavailable" if _lies_elsewhere(error) else "unreadable"
        skippable = kind in ("missing", "unreadable")
        cause = cause if name in cause else f"{name}: {cause}"
        return cls(digest(place.full_url, name), name, kind, cause, remedy, raised, skippable)

    @classmethod
    def of_source(cls, error: BeamIOError, source: Source) -> "BadFile":
        """Describes the error of a pinned source. One that is missing by now has changed."""
        bad = cls.of(error, source.uncached or source.location, source.name)
        return replace(bad, skippable=False, kind="changed") if bad.kind == "missing" else bad

    @property
    def is_skipped(self) -> bool:
        """Whether the job goes on without it. That is known once `counted` has seen all files."""
        return self.skippable and not self.excess


def _lies_elsewhere(error: BaseException | None) -> bool:
    """Whether what a reader took for damage began as trouble with the worker or the storage."""
    if error is None:
        return False
    return (
        isinstance(error, MemoryError | ImportError | SourceChanged)
        or (isinstance(error, Fault) and error.kind in ("forbidden", "unavailable"))
        or getattr(error, "errno", None) in _NOT_THE_FILES_FAULT
        or _lies_elsewhere(error.__context__)
    )


def _public(error: BeamIOError) -> type[BeamIOError]:
    return next(kind for kind in type(error).__mro__ if kind.__module__ == BeamIOError.__module__)


def counted(found: Iterable[BadFile]) -> list[BadFile]:
    """Holds all of a job's bad files against their allowances, and returns them in order.

    One store's share of them keeps the job's verdict if it is counted again.
    """
    files = sorted(found, key=lambda own: (natural(own.name), own.id, own.cause))
    ids: dict[Allowance, set[str]] = collections.defaultdict(set)
    for own in files:
        if own.skippable:
            ids[own.allowance].add(own.id)
    excess = {allowance: len(own) for allowance, own in ids.items() if len(own) > allowance.most}
    return [replace(own, excess=own.excess or excess.get(own.allowance, 0)) for own in files]


def distinct(found: Iterable[BadFile]) -> list[BadFile]:
    """Drops the repeats of a file that is listed twice."""
    return list({own.id: own for own in found}.values())


def refusal(found: Sequence[BadFile], advice: str = "") -> BeamIOError:
    """Returns one error that names every bad file. `advice` follows their remedies."""
    found = distinct(found)
    kinds = collections.Counter(sorted(own.kind for own in found))
    # Rare kinds come first, so that shortening the list never hides one.
    ordered = sorted(found, key=lambda own: (kinds[own.kind], own.kind, natural(own.name)))
    remedies = list(dict.fromkeys(own.remedy for own in ordered if own.remedy))[:10]
    errors = {own.error for own in found}
    error = errors.pop() if len(errors) == 1 else StorageCheckFailed
    if len(found) == 1 and error is not StorageCheckFailed:
        what = found[0].cause
    else:
        tally = ", ".join(f"{number:,} {kind}" for kind, number in kinds.items())
        most = _MOST_NAMED if ordered[-1].skippable else _MOST_NAMED_IF_ALIKE
        lines = bulleted([own.cause for own in ordered], most)
        what = f"{count(len(found), 'source')} cannot be read ({tally}):\n{lines}"
    return error("\n".join(filter(None, [what, *remedies, advice])))


def check_skippable(found: Sequence[BadFile], others: bool = True) -> None:
    """Raises unless all these files may be left out, and there are `others` to go on with.

    The files must come from `counted`.
    """
    if not all(own.is_skipped for own in found):
        raise refusal(found, _how_to_skip(found))
    if found and not others:
        raise refusal(found, "max_skipped does not help, since no other file is left.")


def _how_to_skip(found: Sequence[BadFile]) -> str:
    most = max(own.allowance.most for own in found)
    if kinds := sorted({own.kind for own in found if not own.skippable}):
        return f"max_skipped never leaves out what is {' or '.join(kinds)}." if most else ""
    needed = max(own.excess for own in found)
    over = f"The job has {count(needed, 'such file')}, and max_skipped is {most}. " if most else ""
    which = "it" if needed == 1 else "them"
    return f"{over}To go on without {which}, pass max_skipped={needed} (--max-skipped {needed})."
