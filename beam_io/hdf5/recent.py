"""Keeps what was worked out for recent files, as long as that pays."""

import collections
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from beam_io.text import KiB, MiB

T = TypeVar("T")
R = TypeVar("R")

_MOST_PROVEN, _MOST_UNTRIED = 32, 8
_LONGEST_WAIT = 256
"""The most misses between two new records."""
_MOST_BYTES = 16 * MiB
"""All records are forgotten each time that this much has been added."""


@dataclass
class _Records(Generic[T]):
    """The records of one kind, with the latest first."""

    proven: collections.deque[T] = field(
        default_factory=lambda: collections.deque(maxlen=_MOST_PROVEN)
    )
    untried: collections.deque[T] = field(
        default_factory=lambda: collections.deque(maxlen=_MOST_UNTRIED)
    )
    misses: int = 0
    """The number of files that no record fitted, since a record last proved to be of use."""


class Recent(Generic[T]):
    """Records of earlier files by kind, one of which may fit the next file.

    Making a record costs about as much as one use of it saves. So while new ones go unused, ever
    fewer are made, and an archive whose files all differ pays for almost none.
    """

    def __init__(self) -> None:
        self._kinds: dict[Hashable, _Records[T]] = collections.defaultdict(_Records)
        self._bytes = 0

    def use(self, kind: Hashable, attempt: Callable[[T], R | None]) -> R | None:
        """Returns what `attempt` makes of the first record that fits. Otherwise it counts a miss.

        `attempt` returns None for a record that does not fit.
        """
        records = self._kinds[kind]
        for some in (records.proven, records.untried):
            for at, record in enumerate(some):
                if (result := attempt(record)) is not None:
                    del some[at]
                    records.proven.appendleft(record)
                    if some is records.untried:
                        records.misses = 0
                    return result
        records.misses += 1
        return None

    def wants(self, kind: Hashable) -> bool:
        """Says whether the file that has just missed is worth a record."""
        misses = self._kinds[kind].misses
        return misses.bit_count() == 1 or misses % _LONGEST_WAIT == 0

    def add(self, kind: Hashable, record: T, size: int) -> None:
        """Keeps a record that takes about `size` bytes."""
        self._bytes += size + KiB
        if self._bytes > _MOST_BYTES:
            self._kinds.clear()
            self._bytes = size
        self._kinds[kind].untried.appendleft(record)
