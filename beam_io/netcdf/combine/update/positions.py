"""Where the steps of listed files, and those of the store's own sources, lie in the store."""

from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from beam_io.engine.combiner import Findings
from beam_io.manifest.sources import Extent, SourceRecord
from beam_io.netcdf.cf import times
from beam_io.netcdf.combine.axis import mask_of
from beam_io.netcdf.combine.existing import ExistingDataset
from beam_io.netcdf.combine.survey import direction, oriented, survey, with_clock
from beam_io.netcdf.description import DatasetDescription, map_variables

ABSENT = -1
"""The position of a step that would lie before the store's first, or in a gap."""
Slot = tuple[tuple[str, int], ...]
"""The first position along each outer concat dimension that a file has, such as its member."""
_SLACK = 100
"""Microseconds by which a time may move when it is stored as a float from another epoch."""


@dataclass(frozen=True)
class StoredAxis:
    """A dimension along which the store grows."""

    size: int
    labels: np.ndarray | None
    """The values of its coordinate, or the times that stand in for one."""
    sign: int
    """1 or -1 if the labels order the steps, and else 0."""
    calendar: str | None
    filled: np.ndarray
    """A mask of the steps that only stand for absent ones, with one more entry for later steps."""

    def has(self, positions: np.ndarray) -> np.ndarray:
        """Returns a mask of the positions at which the store has a step."""
        return (positions != ABSENT) & (positions < self.size)

    def find(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns the position of each label on an ordered axis.

        Labels after the store's last all get the axis's size, and others that it lacks or has
        only filled get `ABSENT`.
        """
        stored, arrays = self._oriented(arrays)
        found = (stored.searchsorted(own) for own in arrays)
        return [
            np.where(
                (at == self.size) | ((stored.take(at, mode="clip") == own) & ~self.filled[at]),
                at,
                ABSENT,
            )
            for at, own in zip(found, arrays, strict=True)
        ]

    def between(self, extents: Sequence[Extent]) -> list[np.ndarray]:
        """Returns the positions from each extent's first label to its last, on an ordered axis."""
        ranges = self.ranges([np.array([own.first, own.last]) for own in extents])
        return [start + np.flatnonzero(~self.filled[start:stop]) for start, stop in ranges]

    def ranges(self, arrays: Sequence[np.ndarray]) -> list[tuple[int, int]]:
        """Returns the start and the stop of the steps from each array's first label to its last."""
        stored, ends = self._oriented([own[[0, -1]] for own in arrays])
        return [
            (int(stored.searchsorted(a)), int(stored.searchsorted(b, "right"))) for a, b in ends
        ]

    def label(self, position: float) -> str:
        """Describes the step at a position, for a message."""
        if self.labels is None or not self.sign:
            return f"position {position}"
        return times.describe_step(self.labels[int(position)], self.calendar)

    def _oriented(self, arrays: Sequence[np.ndarray]) -> tuple[np.ndarray, Sequence[np.ndarray]]:
        """Returns the store's labels and the arrays, rising and with the same rounding."""
        assert self.labels is not None
        stored, turned = oriented(self.labels, self.sign), [oriented(a, self.sign) for a in arrays]
        return stored, as_stored(turned, stored, self.calendar)


@dataclass(frozen=True, eq=False)
class Holding:
    """The variables and the steps of the store that a listed file or a recorded source holds."""

    name: str
    variables: frozenset[str]
    """Its data variables that grow with the store."""
    positions: dict[str, np.ndarray] = field(default_factory=dict)
    """The positions of its steps in the store, along each dimension where they are known."""
    lengths: dict[str, int] = field(default_factory=dict)
    """The number of its steps along each dimension that no coordinate orders."""
    labels: dict[str, np.ndarray] = field(default_factory=dict)
    """Its labels along those unordered dimensions that have some, such as names of stations."""
    slot: Slot = ()
    """Where it lies along the concat dimensions other than the last."""
    late: dict[str, tuple[int, int]] = field(default_factory=dict)
    """The range of the store's steps that it spans, where some of its own are `ABSENT`."""

    def spans(self, late: "Holding") -> bool:
        """Whether its range meets that of a late file, though they may share no step."""
        return any(
            at.size and at[0] < late.late[dim][1] and at[-1] >= late.late[dim][0]
            for dim, at in self.positions.items()
            if dim in late.late
        )

    @property
    def is_placed(self) -> bool:
        """Whether its positions are known even along the dimensions that no coordinate orders."""
        return self.positions.keys() >= self.lengths.keys()

    def dim_among(self, dims: Sequence[str]) -> str | None:
        """Returns the first of a variable's dimensions along which it has positions."""
        return next((dim for dim in dims if dim in self.positions), None)

    def lies_within(self, axes: Mapping[str, StoredAxis]) -> bool:
        """Whether the store has all of its steps."""
        return all(axes[dim].has(at).all() for dim, at in self.positions.items())

    def reaches_into(self, axes: Mapping[str, StoredAxis]) -> bool:
        """Whether the store has any of its steps."""
        return any(axes[dim].has(at).any() for dim, at in self.positions.items())

    def start_at(self, starts: Mapping[str, int]) -> "Holding":
        """Returns it placed at these starts along the dimensions that no coordinate orders."""
        own = {dim: starts[dim] + np.arange(length) for dim, length in self.lengths.items()}
        return replace(self, positions=self.positions | own)

    def within(self, axes: Mapping[str, StoredAxis]) -> "Holding":
        """Returns it with only the steps that the store has."""
        own = {dim: at[axes[dim].has(at)] for dim, at in self.positions.items()}
        return replace(self, positions=own)

    def from_start_of(self, later: "Holding") -> "Holding | None":
        """Returns its steps from where `later` begins, if that both begins and ends later."""
        for dim in self.positions.keys() & later.positions.keys():
            old, new = self.positions[dim], later.positions[dim]
            if old.size and new[0] > old[0] and new[-1] > old[-1]:
                return replace(self, positions={dim: old[old >= new[0]]})
        return None

    def narrowed_to(self, equal: "Holding", extent: Extent) -> "Holding":
        """Returns a source with only the steps that it really had, if an `equal` file shows them.

        Its extent gives only its first and last step, and may span those of other files.
        """
        dim, none = extent.dim, np.empty(0, int)
        own = np.intersect1d(self.positions.get(dim, none), equal.positions.get(dim, none))
        is_all = own.size and own.size == extent.steps
        return replace(self, positions=self.positions | {dim: own}) if is_all else self

    def steps(self) -> list[tuple[str, int]]:
        return [(dim, at) for dim, own in self.positions.items() for at in own.tolist()]

    def ends(self) -> list[int]:
        """Returns the position of its last step along each dimension."""
        return [int(own[-1]) for own in self.positions.values()]


def locate_files(
    files: Sequence[DatasetDescription], slots: Sequence[Slot], existing: ExistingDataset
) -> tuple[dict[str, StoredAxis], list[Holding]]:
    """Returns the store's axes, and each file with the positions that its coordinates give it."""
    state, axes = existing.state, {}
    growing = map_variables(existing.growing_in, files)
    located = [
        Holding(file.input.name, own, slot=slot)
        for file, own, slot in zip(files, growing, slots, strict=True)
    ]
    for dim in existing.inner_dims:
        having = [
            i for i, f in enumerate(files) if located[i].variables or f.size(dim) or f.index(dim)
        ]
        seen = survey([files[i] for i in having], dim, state.concat[-1])
        if state.followers:
            seen = replace(seen, values={})
        elif seen.coordinate is None:
            seen = with_clock(seen, Findings())
        is_labelled = seen.values or not (seen.present or state.followers)
        size, labels = existing.sizes[dim], existing.steps.get(dim) if is_labelled else None
        sign = direction(seen, labels) if labels is not None and size else 0
        filled = mask_of(state.filled.get(dim, ()), size + 1)
        axes[dim] = axis = StoredAxis(size, labels, sign, seen.calendar, filled)
        found = axis.find([seen.values[i] for i in seen.present]) if sign else []
        for i, positions in zip(seen.present, found, strict=False):
            located[having[i]].positions[dim] = positions
        late = [i for i, at in zip(seen.present, found, strict=False) if at.min() == ABSENT]
        for i, own in zip(
            late, axis.ranges([seen.values[i] for i in late]) if late else (), strict=True
        ):
            located[having[i]].late[dim] = own
        for i in () if sign else seen.present:
            located[having[i]].lengths[dim] = seen.lengths[i] or 0
            if labels is not None and i in seen.values:
                located[having[i]].labels[dim] = seen.values[i]
    return axes, located


def locate_sources(
    records: Sequence[SourceRecord],
    matched: Container[int],
    axes: Mapping[str, StoredAxis],
    existing: ExistingDataset,
    listed: Sequence[Holding],
) -> dict[int, Holding]:
    """Returns the sources that are not `matched`, by number, placed by their extents.

    One whose slot the store does not record gets that of the `listed` file of its name.
    """
    slots, outer = {file.name: file.slot for file in listed if file.slot}, existing.outer_dims
    extents = {i: record.extent for i, record in enumerate(records) if i not in matched}
    growing, located = existing.growing_in(existing.variables.values()), {}
    for i, own in extents.items():
        variables = growing if own is None or own.variables is None else frozenset(own.variables)
        slot = tuple((dim, own.starts[dim]) for dim in outer if own and dim in own.starts)
        name = records[i].name
        located[i] = Holding(name, variables, slot=slot or slots.get(name, ()))
    for dim, axis in axes.items():
        along = {i: own for i, own in extents.items() if own and own.dim == dim}
        labelled = {i: own for i, own in along.items() if axis.sign and not own.by_position}
        spans = axis.between(list(labelled.values())) if labelled else []
        for i, positions in zip(labelled, spans, strict=True):
            located[i].positions[dim] = positions
        for i in (i for i, own in along.items() if dim in own.starts):
            located[i].positions[dim] = along[i].starts[dim] + np.arange(along[i].steps)
    return located


class StepCounts:
    """Counts how many of some files hold each of the store's steps, for each variable and slot.

    It is false if they hold none.
    """

    def __init__(self, axes: Mapping[str, StoredAxis], files: Sequence[Holding] = ()) -> None:
        self._axes = axes
        self._counts: dict[tuple[str, Slot], dict[frozenset[str], np.ndarray]] = {}
        # The last entry takes the steps that the store lacks, which are ABSENT or beyond it.
        self._totals = {dim: np.zeros(axis.size + 1, np.int32) for dim, axis in axes.items()}
        self.add_files(files)

    def __bool__(self) -> bool:
        return any(own[:-1].any() for own in self._totals.values())

    def add_files(self, files: Iterable[Holding]) -> None:
        for file in files:
            for dim, positions in file.positions.items():
                counts = self._counts.setdefault((dim, file.slot), {})
                if file.variables not in counts:
                    counts[file.variables] = np.zeros_like(self._totals[dim])
                counts[file.variables][positions] += 1
                self._totals[dim][positions] += 1

    def count(
        self, dim: str, positions: np.ndarray, variable: str | None = None, slot: Slot = ()
    ) -> np.ndarray:
        """Returns for each position how many files hold the variable in that slot.

        Without a variable, every file counts, whatever its slot.
        """
        counts = [self._totals[dim]]
        if variable:
            counts = [c for own, c in self._counts.get((dim, slot), {}).items() if variable in own]
        total = sum((own[positions] for own in counts), np.zeros(len(positions), np.int32))
        return total * self._axes[dim].has(positions)

    def _at(self, file: Holding, variables: Collection[str | None]) -> Iterator[np.ndarray]:
        """Yields the counts at the file's steps, for each of its dimensions and these variables."""
        spans = file.positions.items()
        return (self.count(*span, name, file.slot) for span in spans for name in variables)

    def meets(self, file: Holding, variables: Collection[str | None] = (None,)) -> bool:
        """Whether a counted file holds any of this one's steps, of the `variables` if given."""
        return any(own.any() for own in self._at(file, variables))

    def has_rival_of(self, file: Holding) -> bool:
        """Whether this file, which is counted, shares a step of a variable with another."""
        return any((own > 1).any() for own in self._at(file, file.variables))

    def has_step_only_of(self, file: Holding) -> bool:
        """Whether this file, which is counted, alone holds some step, or has no variables."""
        return not file.variables or any((n == 1).any() for n in self._at(file, file.variables))

    def covers(self, file: Holding) -> bool:
        """Whether the counted files hold all of this one's steps, of all its variables."""
        names = file.variables or (None,)
        return bool(file.positions) and all(own.all() for own in self._at(file, names))


def as_stored(
    arrays: Sequence[np.ndarray], stored: np.ndarray, calendar: str | None
) -> Sequence[np.ndarray]:
    """Returns the steps, with times that differ from the store's only by rounding made equal."""
    if calendar is None or (np.diff(stored) < 1000 * _SLACK).any():
        return arrays

    def snapped(steps: np.ndarray) -> np.ndarray:
        nearest = stored[np.minimum(stored.searchsorted(steps - _SLACK), stored.size - 1)]
        return np.where(np.abs(nearest - steps) <= _SLACK, nearest, steps)

    return list(map(snapped, arrays))
