"""Finding a file in the store along a dimension that no coordinate orders.

Only its values can tell whether such a file is one that the store has under another name or
version. Its labels, or else the store's records, say where to compare them.
"""

import collections
import itertools
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from beam_io.manifest.sources import SourceRecord
from beam_io.netcdf.combine.update.positions import Located, StoredAxis

_MOST_PLACES = 16


class Place(NamedTuple):
    file: Located
    """With its positions there."""
    record: int | None
    """The source of the store that lies there."""
    likely: bool
    """More than equal values say that it is the same file."""


class Places:
    def __init__(
        self,
        records: Sequence[SourceRecord],
        axes: dict[str, StoredAxis],
        listed: Sequence[Located],
        claimed: Collection[int],
    ) -> None:
        """The `claimed` records are of files that are listed unchanged."""
        self._records, self._axes = records, axes
        self._listed = {file.name: file for file in listed}
        self._hinted: dict[Hashable, list[int]] = collections.defaultdict(list)
        for at in reversed(range(len(records))):
            for hint in () if at in claimed else _hints(records[at]):
                self._hinted[hint].append(at)
        self._counted: dict[Hashable, list[tuple[dict[str, int], bool]]] = {}

    def known(self, file: Located, at: int) -> Located | None:
        """An unchanged file at the place of its record, if that is certain."""
        if file.labels:
            return next(self._by_labels(file), None)
        starts, certain = self._starts(file, at)
        return self._within(file, starts) if certain else None

    def candidates(self, file: Located, listed: SourceRecord) -> list[Place]:
        """Where the store may have the file, the likeliest place first."""
        if file.labels:
            found = itertools.islice(self._by_labels(file), _MOST_PLACES)
            return [Place(own, None, True) for own in found]
        # A record without a view cannot rule out a file of its size.
        hints = [*_hints(listed), ("view", listed.size, "")]
        hinted = (at for hint in hints for at in self._hinted.get(hint, ())[:_MOST_PLACES])
        return [
            Place(own, at, _is_likely(self._records[at], listed))
            for at in itertools.islice(dict.fromkeys(hinted), _MOST_PLACES)
            if (own := self._within(file, self._starts(file, at)[0]))
        ]

    def _by_labels(self, file: Located) -> Iterator[Located]:
        dim, labels = next(iter(file.labels.items()))
        stored = self._axes[dim].labels
        assert stored is not None
        for start in np.flatnonzero(stored == labels[0]).tolist():
            same = np.array_equal(stored[start:][: len(labels)], labels)
            if same and (own := self._within(file, dict.fromkeys(file.lengths, start))):
                yield own

    def _within(self, file: Located, starts: dict[str, int]) -> Located | None:
        ends = ((dim, starts[dim] + length) for dim, length in file.lengths.items())
        return file.start_at(starts) if all(n <= self._axes[d].size for d, n in ends) else None

    def _starts(self, file: Located, at: int) -> tuple[dict[str, int], bool]:
        """As recorded. Or else as counted, which is certain if the earlier sources are listed."""
        extent = self._records[at].extent
        if extent and extent.starts.keys() >= file.lengths.keys():
            return extent.starts, True
        key = file.variables, tuple(file.lengths.items())
        if key not in self._counted:
            self._counted[key] = list(self._count(file))
        return self._counted[key][at]

    def _count(self, like: Located) -> Iterator[tuple[dict[str, int], bool]]:
        starts, certain = dict.fromkeys(like.lengths, 0), True
        for record in self._records:
            yield starts, certain
            file = self._listed.get(record.name, like)
            certain &= record.name in self._listed
            if file.variables == like.variables:
                starts = {dim: start + file.lengths.get(dim, 0) for dim, start in starts.items()}


def _hints(record: SourceRecord) -> Iterator[Hashable]:
    """What a file keeps as it is touched, moved or copied, the most telling first."""
    yield "name", record.name
    if record.size is not None:
        yield "base", record.size, record.view, _base_name(record)
        yield "version", record.size, record.version
    if record.size is not None or record.view:
        yield "view", record.size, record.view


def _is_likely(stored: SourceRecord, listed: SourceRecord) -> bool:
    same_version = bool(listed.version) and stored.version == listed.version
    return same_version or _base_name(stored) == _base_name(listed)


def _base_name(record: SourceRecord) -> str:
    return record.name.rpartition("/")[2]
