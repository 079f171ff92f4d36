"""How the files present one dimension: lengths, values, and the direction of those."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from beam_io.engine.combiner import Findings
from beam_io.manifest.sources import Extent
from beam_io.netcdf.cf import clocks, times
from beam_io.netcdf.description import DatasetDescription, Variable
from beam_io.text import listed


@dataclass(frozen=True)
class Survey:
    dim: str
    name: str
    files: Sequence[DatasetDescription]
    lengths: list[int | None]
    values: dict[int, np.ndarray]
    """Of the coordinate, by file."""
    coordinate: Variable | None
    stacked: bool
    is_time: bool
    calendar: str | None
    ragged: bool = False
    """Each file takes a slot of its own, since other dimensions must keep step with this one."""
    outer: bool = False
    """It is not the last concat dimension, so that each place along it has many periods."""
    clock: str | None = None
    """The variable whose times are the `values`, where the dimension has no coordinate."""

    @property
    def present(self) -> list[int]:
        return [i for i, length in enumerate(self.lengths) if length]

    def position(self, i: int) -> int | None:
        return dict(self.files[i].input.positions).get(self.name)

    def extent(self, i: int, position: int, ordered: bool) -> Extent:
        """By the coordinate if it gives numbers, and else by the file's position in the store."""
        values, length = self.values.get(i), self.lengths[i] or 0
        starts = {} if ordered else {self.dim: position}
        if values is not None and values.dtype.kind in "iuf":
            first, last = values.item(0), values.item(-1)
            if math.isfinite(first) and math.isfinite(last) and times.NAT not in (first, last):
                return Extent(self.dim, first, last, length, self.calendar, starts=starts)
        last = position + length - 1
        return Extent(self.dim, position, last, length, by_position=True, starts=starts)


def survey(files: Sequence[DatasetDescription], dim: str, name: str) -> Survey:
    lengths = [f.size(dim) for f in files]
    stacked = all(length is None for length in lengths)
    kinds = {id(f.variables): f.variables for f in files}.values()
    candidates = [
        v
        for variables in kinds
        for v in variables
        if (v.is_index and v.dims == (dim,)) or (v.name == dim and not v.dims)
    ]
    coordinate = min(candidates, key=lambda v: (len(v.name), v.name), default=None)
    indexes = [file.index(coordinate.name) if coordinate else None for file in files]
    values = {i: np.atleast_1d(index.steps.array()) for i, index in enumerate(indexes) if index}
    lengths = [1 if n is None and (i in values or stacked) else n for i, n in enumerate(lengths)]
    is_time, calendar = (
        (coordinate.is_time, coordinate.coding.calendar) if coordinate else (False, None)
    )
    return Survey(dim, name, files, lengths, values, coordinate, stacked, is_time, calendar)


def with_clock(seen: Survey, findings: Findings) -> Survey:
    """The dimension with times for values, if the files have them in the same variable."""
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
    """Values that rise in the direction of the axis. Applying it twice gives them back."""
    if sign > 0:
        return values
    return -values if values.dtype.kind == "f" else -values.astype(np.int64)


def direction(seen: Survey, before: np.ndarray | None) -> int:
    """1 or -1 if the coordinate can order the files, and else 0."""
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
    """Per file, the data variables that it contributes along this dimension."""
    if seen.ragged:
        return [frozenset()] * len(seen.files)
    kinds = [(id(f.variables), f.size(seen.dim) is None) for f in seen.files]
    fields = {
        kind: frozenset(
            v.name for v in file.variables if v.role == "data" and (seen.dim in v.dims or kind[1])
        )
        for kind, file in dict(zip(kinds, seen.files, strict=True)).items()
    }
    return [fields[kind] for kind in kinds]
