"""What a result and a manifest record of a file that was left out."""

from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class SkippedFile:
    """A missing or unreadable file that `max_skipped` let a job leave out."""

    name: str
    kind: str
    """Either "missing" or "unreadable"."""
    cause: str
    """What is wrong, as a sentence that names the file."""


@dataclass(frozen=True)
class Skips:
    """What the planner of one store has decided about its bad files."""

    files: tuple[SkippedFile, ...] = ()
    """The files that this job leaves out."""
    waiting: tuple[SkippedFile, ...] = ()
    """Those, and the files that earlier jobs left out of the store and that have not arrived."""
    is_news: bool = False
    """Whether `waiting` differs from the store's manifest, which is reason enough for a commit."""
