"""How the files present one dimension: lengths, values, and the direction of those."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from beam_io.engine.combiner import Findings
from beam_io.manifest.sources import Extent
from beam_io.netcdf.cf import clocks, times
from beam_io.netcdf.combine.forecasts import fields_without
from beam_io.netcdf.description import (
    DatasetDescription,
    Variable,
    distinct_variables,
    map_variables,
)
from beam_io.text import listed


@dataclass(frozen=True)
class Survey:
    """What each file has along one concat dimension. Files are known by their numbers."""

    dim: str
    name: str
    """The name of the concat dimension that `dim` is, or that it goes with."""
    files: Sequence[DatasetDescription]
    lengths: list[int | None]
    """Each file's number of steps, or None if it has no place along the dimension."""
    values: dict[int, np.ndarray]
    """The coordinate's values in each file that has it."""
    coordinate: Variable | None
    stacked: bool
    """Whether no file has the dimension, so that each is one step of it."""
    is_time: bool
    calendar: str | None
    ragged: bool = False
    """Whether each file needs its own slot, as other dimensions must keep step with this one."""
    outer: bool = False
    """Whether it is not the last concat dimension, so that each place along it has many periods."""
    clock: str | None = None
    """The variable whose times are the `values`, where the dimension has no coordinate."""

    @property
    def present(self) -> list[int]:
        """The files that have steps along the dimension."""
        return [i for i, length in enumerate(self.lengths) if length]

    def position(self, i: int) -> int | None:
        """Returns the place along the dimension that a file's key gives, if it gives one."""
        return dict(self.files[i].input.positions).get(self.name)

    def extent(self, i: int, position: int, ordered: bool) -> Extent:
        """Returns a file's range: by its coordinate if that is numeric, and else by `position`."""
        values, length = self.values.get(i), self.lengths[i] or 0
        starts = {} if ordered else {self.dim: position}
        if values is not None and values.dtype.kind in "iuf":
            first, last = values.item(0), values.item(-1)
            if math.isfinite(first) and math.isfinite(last) and times.NAT not in (first, last):
                return Extent(self.dim, first, last, length, self.calendar, starts=starts)
        last = position + length - 1
        return Extent(self.dim, position, last, length, by_position=True, starts=starts)


def survey(files: Sequence[DatasetDescription], dim: str, name: str) -> Survey:
    """Collects the files' lengths and coordinates along `dim`, for the concat dimension `name`."""
    lengths = [f.size(dim) for f in files]
    stacked = all(length is None for length in lengths)
    candidates = [
        v
        for v in distinct_variables(files)
        if (v.is_index and v.dims == (dim,)) or (v.name == dim and not v.dims)
    ]
    coordinate = min(candidates, key=lambda v: (len(v.name), v.name), default=None)
    indexes = [file.index(coordinate.name) if coordinate else None for file in files]
    values = {i: np.atleast_1d(index.steps.array()) for i, index in enumerate(indexes) if index}
    lengths = [1 if n is None and (i in values or stacked) else n for i, n in enumerate(lengths)]
    if stacked and (placeless := fields_without(files, values)):
        lengths, stacked = [None if i in placeless else n for i, n in enumerate(lengths)], False
    is_time, calendar = (
        (coordinate.is_time, coordinate.coding.calendar) if coordinate else (False, None)
    )
    return Survey(dim, name, files, lengths, values, coordinate, stacked, is_time, calendar)


def with_clock(seen: Survey, findings: Findings) -> Survey:
    """Lets times stand in for an absent coordinate, if all files have them in the same variable."""
    found = {i: c for i in seen.present for c in seen.files[i].clocks if c.dim == seen.dim}
    values = {i: clock.steps.array() for i, clock in found.items()}
    if not found or _is_table(seen, values):
        return seen
    first = next(iter(found.values()))
    kinds = {i: (clock.name, clock.calendar is None) for i, clock in found.items()}
    if lacking := [i for i in seen.present if kinds.get(i) != (first.name, first.calendar is None)]:
        findings.conflict(
            f"{first.name!r} gives the times along {seen.dim!r}, but has none that can be read in "
            f"{listed(seen.files[i].input.name for i in lacking)}. So only keys and names give "
            "the order, and steps that repeat would go unseen.",
            "Correct those files, or take them off the list.",
            "repeated-steps",
        )
        return seen
    return replace(seen, values=values, is_time=True, calendar=first.calendar, clock=first.name)


def _is_table(seen: Survey, values: Mapping[int, np.ndarray]) -> bool:
    """Whether the dimension counts observations, of which several may be made at one time."""
    if clocks.is_time_axis(seen.dim):
        return False
    if any((n or 0) > clocks.TABLE_ROWS for i, n in enumerate(seen.lengths) if i not in values):
        return True
    repeating = [clocks.first_repeat(own) is not None for own in values.values() if own.size > 1]
    # Where the pieces of a table were cut is chance, so that one of them is evidence enough.
    exact = any(file.input.exact for file in seen.files)
    return any(repeating) and (exact or all(repeating))


def oriented(values: np.ndarray, sign: int) -> np.ndarray:
    """Returns values that rise in the direction of the axis. Applying it twice gives them back."""
    if sign > 0:
        return values
    return -values if values.dtype.kind == "f" else -values.astype(np.int64)


def direction(seen: Survey, before: np.ndarray | None) -> int:
    """Returns 1 or -1 if the coordinate rises or falls in all files and the store, and else 0."""
    arrays = [seen.values.get(i) for i in seen.present] + ([] if before is None else [before])
    # Offsets say where pieces lie among each other, but not how they follow a store.
    if not arrays or (before is None and any(seen.files[i].input.exact for i in seen.present)):
        return 0
    signs = set()
    for values in arrays:
        if values is None or values.dtype.kind not in "iuf":
            return 0
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            return 0
        if values.dtype.kind == "i" and values.size and times.NAT in (values[0], values[-1]):
            return 0
        if values.size > 1:
            signs.add(int((values[1:] > values[:-1]).all()) - int((values[1:] < values[:-1]).all()))
    if signs or not seen.present:
        return 0 if len(signs) > 1 else next(iter(signs), 1)
    # Single steps have no direction of their own. Time rises; keys may let levels fall.
    first, last = (seen.files[seen.present[end]].input for end in (0, -1))
    keyed = bool(first.order) and first.order != last.order and not seen.is_time
    falling = keyed and seen.values[seen.present[0]][0] > seen.values[seen.present[-1]][0]
    return -1 if falling else 1


def data_variables(seen: Survey) -> list[frozenset[str]]:
    """Names for each file the data variables that it contributes along this dimension."""
    if seen.ragged:
        return [frozenset()] * len(seen.files)

    def names(variables: Sequence[Variable]) -> tuple[frozenset[str], frozenset[str]]:
        data = [v for v in variables if v.role == "data"]
        return frozenset(v.name for v in data), frozenset(
            v.name for v in data if seen.dim in v.dims
        )

    return [
        every if file.size(seen.dim) is None else along
        for file, (every, along) in zip(seen.files, map_variables(names, seen.files), strict=True)
    ]
