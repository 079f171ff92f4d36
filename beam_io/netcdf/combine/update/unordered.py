"""Finding a file in the store along a dimension that no coordinate orders.

Only its values can tell whether such a file is one that the store has under another name or
version. Its labels, or else the store's records, say where to compare them.
"""

import collections
import itertools
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from beam_io.manifest.sources import SourceRecord
from beam_io.netcdf.combine.older_stores import counted_starts
from beam_io.netcdf.combine.update.positions import Holding, StoredAxis

_MOST_PLACES = 16


class Place(NamedTuple):
    """Somewhere that the store may have a file's values."""

    holding: Holding
    """The file, with the positions that it would have there."""
    source: int | None = None
    """The number of the source that lies there, if the place was taken from its record."""
    likely: bool = True
    """Whether more than equal values would say that it is the same file."""


class PlaceFinder:
    """Looks up places for listed files. The `matched` sources are taken by unchanged ones."""

    def __init__(
        self,
        records: Sequence[SourceRecord],
        axes: Mapping[str, StoredAxis],
        listed: Sequence[Holding],
        matched: Collection[int],
    ) -> None:
        self._records, self._axes = records, axes
        self._listed = {file.name: file for file in listed}
        self._by_trait: dict[Hashable, list[int]] = collections.defaultdict(list)
        for at in reversed(range(len(records))):
            for trait in () if at in matched else _traits(records[at]):
                self._by_trait[trait].append(at)
        self._counted: dict[Hashable, list[tuple[dict[str, int], bool]]] = {}

    def of_unchanged(self, file: Holding, source: int) -> Holding:
        """Returns an unchanged file with the positions of its source, if those are certain."""
        if not file.lengths:
            return file
        if file.labels:
            return next(self._by_labels(file), file)
        starts, certain = self._starts(file, source)
        return (self._placed(file, starts) if certain else None) or file

    def candidates(self, file: Holding, listed: SourceRecord) -> list[Place]:
        """Lists where the store may have a new or changed file, the likeliest place first.

        If nothing suggests a place, the only one is where the file's coordinates put it.
        """
        found: list[Place] = []
        if file.labels:
            found = list(map(Place, itertools.islice(self._by_labels(file), _MOST_PLACES)))
        elif file.lengths:
            # A record without a view cannot rule out a file of its size.
            traits = [*_traits(listed), ("view", listed.size, "")]
            alike = (at for trait in traits for at in self._by_trait.get(trait, ())[:_MOST_PLACES])
            found = [
                Place(there, at, _is_likely(self._records[at], listed))
                for at in itertools.islice(dict.fromkeys(alike), _MOST_PLACES)
                if (there := self._placed(file, self._starts(file, at)[0]))
            ]
        return found or [Place(file)]

    def _by_labels(self, file: Holding) -> Iterator[Holding]:
        """Yields the file at each place where the store has its labels, in the same order."""
        dim, labels = next(iter(file.labels.items()))
        stored = self._axes[dim].labels
        assert stored is not None
        for start in np.flatnonzero(stored == labels[0]).tolist():
            same = np.array_equal(stored[start:][: len(labels)], labels)
            if same and (there := self._placed(file, dict.fromkeys(file.lengths, start))):
                yield there

    def _placed(self, file: Holding, starts: Mapping[str, int]) -> Holding | None:
        """Returns the file at these starts, or None if it would reach beyond the store's end."""
        ends = ((dim, starts[dim] + length) for dim, length in file.lengths.items())
        return file.start_at(starts) if all(n <= self._axes[d].size for d, n in ends) else None

    def _starts(self, file: Holding, source: int) -> tuple[dict[str, int], bool]:
        """Returns where a source like the file starts in the store, and whether that is certain."""
        extent = self._records[source].extent
        if extent and extent.starts.keys() >= file.lengths.keys():
            return extent.starts, True
        key = file.variables, tuple(file.lengths.items())
        if key not in self._counted:
            self._counted[key] = list(counted_starts(self._records, self._listed, file))
        return self._counted[key][source]


def _traits(record: SourceRecord) -> Iterator[Hashable]:
    """Yields what a file keeps as it is touched, moved or copied, the most telling first."""
    yield "name", record.name
    if record.size is not None:
        yield "base", record.size, record.view, _base_name(record)
        yield "version", record.size, record.version
    if record.size is not None or record.view:
        yield "view", record.size, record.view


def _is_likely(stored: SourceRecord, listed: SourceRecord) -> bool:
    same_version = bool(listed.version) and stored.version == listed.version
    return same_version or _base_name(stored) == _base_name(listed)


def seems_moved(stored: SourceRecord, listed: SourceRecord) -> bool:
    """Whether a file has a source's size, and two of its base name, version and view."""
    traits = (_base_name, lambda record: record.version, lambda record: record.view)
    same = sum(bool(trait(listed)) and trait(stored) == trait(listed) for trait in traits)
    return listed.size is not None and stored.size == listed.size and same >= 2


def _base_name(record: SourceRecord) -> str:
    return record.name.rpartition("/")[2]
