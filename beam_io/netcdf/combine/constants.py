"""The pieces of a variable that no file's blocks supply.

They are its index, missing values for holes and filled steps, the times of filled steps, and the
values that a job takes from the store because it writes their steps again.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from beam_io.cached import cached_property
from beam_io.engine import grid
from beam_io.engine.layout import Piece
from beam_io.engine.lazy_arrays import InMemory
from beam_io.netcdf.cf import recoding, times
from beam_io.netcdf.cf.cadence import alongside
from beam_io.netcdf.cf.coding import Coding, comparable
from beam_io.netcdf.cf.recoding import Recoded
from beam_io.netcdf.combine.axis import Axis, Run, mask_of, stretches
from beam_io.netcdf.combine.coverage import Cover, Part
from beam_io.netcdf.combine.draft import DatasetDraft
from beam_io.netcdf.combine.pieces import StoreVariable
from beam_io.netcdf.combine.variable_dims import Evidence
from beam_io.netcdf.combine.variants import Variants
from beam_io.netcdf.description import VariableBlock, base_name


@dataclass(frozen=True)
class Supply:
    """How one variable is written: what the files supply, and what completes that."""

    draft: DatasetDraft
    name: str
    placed: StoreVariable
    cover: Cover
    dates: np.ndarray | None = None
    """Its values at filled steps, as `dates_at_filled_steps` gives them."""

    @cached_property
    def is_anew(self) -> bool:
        """Whether all of the array is written, since it is new or gets another form.

        A coordinate that grows stays one chunk in that way. It does not in Zarr 2, where readers
        could not open the store while the chunk is replaced.
        """
        existing, name = self.draft.existing, self.name
        if existing is None or name not in existing.variables:
            return True
        grows = name in existing.raw_steps and self.placed.shape != existing.arrays[name].shape
        stays_whole = grows and existing.zarr_format == 3 and name not in existing.state.chunked
        return stays_whole or not self.placed.coding.stores_like(existing.variables[name].coding)

    @cached_property
    def written(self) -> np.ndarray:
        """A mask of the steps along its last concat axis that the job writes, in all slots."""
        axis = self.cover.axes[-1]
        spans = [(0 if self.is_anew else axis.stored, axis.size)]
        if not self.is_anew:
            spans += (_span(part[-1]) for part in self._supplied())
        return mask_of(spans, axis.size)

    def _supplied(self) -> Iterator[Part]:
        return itertools.chain(self.cover.holes, *self.cover.parts.values())

    def pieces(self) -> Iterator[Piece]:
        placed, cover = self.placed, self.cover
        if not (placed.axes or self.is_anew):
            return
        yield from map(self._missing, cover.holes)
        yield from self._remainder() if placed.axes else ()
        if (joined := self._joined_index()) is not None:
            added = placed.shape[0] - len(joined), placed.shape[0]
            yield Piece(placed.path, (added,), InMemory.of(joined))
            return
        for file in (file for file in self.draft.files if file.input.id in cover.parts):
            for block in file.index_blocks(self.name):
                yield from placed.pieces(block)

    def _missing(self, part: Part) -> Piece:
        assert self.placed.coding.missing is not None
        return Piece.filled(self.placed.path, self.placed.region(part), self.placed.coding.missing)

    def _remainder(self) -> Iterator[Piece]:
        """Yields the parts of the written steps that are neither a file's nor a hole."""
        *outer, axis = self.cover.axes
        if not (axis.filled or self.draft.existing):
            return
        supplied: dict[Part, list[tuple[int, int]]] = {}
        for part in self._supplied():
            supplied.setdefault(part[:-1], []).append(_span(part[-1]))
        stored_at = axis.stored_at()
        for slot in itertools.product(*(own.slots for own in outer)):
            rest = self.written & ~mask_of(supplied.get(slot, ()), axis.size)
            for start, stop in stretches(rest & ~axis.in_store):
                yield self._filled((*slot, Run(0, start, stop - start)))
            for start, stop in stretches(rest & axis.in_store):
                jumps = start + 1 + np.flatnonzero(np.diff(stored_at[start:stop]) != 1)
                for a, b in itertools.pairwise([start, *jumps.tolist(), stop]):
                    yield self._from_store((*slot, Run(int(stored_at[a]), a, b - a)))

    def _filled(self, part: Part) -> Piece:
        if self.dates is None:
            return self._missing(part)
        region, what = self.placed.region(part), f"A filled step of {self.name!r}"
        raw = _encode(self.dates[grid.slices(region)], self.placed.coding, what)
        return Piece(self.placed.path, region, InMemory.of(raw))

    def _from_store(self, part: Part) -> Piece:
        """Returns the store's values for a part, whose last run has its source in the store."""
        existing, placed, run = self.draft.existing, self.placed, part[-1]
        assert existing is not None
        there = placed.region((*part[:-1], run._replace(target=run.source)))
        old, coding = existing.values[self.name].cut(there), existing.variables[self.name].coding
        what, axes = f"{self.name!r} in the store", tuple(range(len(there)))
        values = Recoded.of(old, coding, placed.coding, what, axes, old.shape)
        return Piece(placed.path, placed.region(part), values)

    def _joined_index(self) -> np.ndarray | None:
        """Returns the new steps of a concat coordinate as one array, or None if it is not so plain.

        That makes it one piece, and not one for each file.
        """
        held, placed, cover = self.draft.variables.get(self.name), self.placed, self.cover
        if held is None or cover.holes or placed.dims != placed.axes or len(placed.axes) != 1:
            return None
        (axis,) = cover.axes
        if axis.filled or axis.origins is not None or self.draft.adds(held):
            return None
        if not all(v.is_index and v.coding.stores_like(placed.coding) for v in held.variants):
            return None
        joined = np.empty(axis.size, placed.coding.dtype)
        for file in self.draft.files:
            parts, index = cover.parts.get(file.input.id, ()), file.index(self.name)
            raw = index.raw.array() if index and parts else joined[:0]
            for (run,) in parts:
                joined[run.target :][: run.length] = raw[run.source :][: run.length]
        return joined[axis.stored :]


def _span(run: Run) -> tuple[int, int]:
    return run.target, run.target + run.length


def dates_at_filled_steps(
    draft: DatasetDraft, held: Variants, dims: tuple[str, ...], cover: Cover, evidence: Evidence
) -> np.ndarray | None:
    """Returns all of a variable that dates the steps, or None if it is missing at filled ones.

    That is the coordinate, and times such as its bounds wherever the steps on both sides of a gap
    have them alike. Times are in microseconds.
    """
    if not (cover.axes and (axis := cover.axes[-1]).filled):
        return None
    if axis.has_coordinate(held.name):
        return axis.steps if len(dims) == 1 else None
    if axis.cadence is None or not axis.is_dated_by(held.first):
        return None
    assert axis.steps is not None and axis.coordinate is not None
    values = _gathered(draft, held, dims, cover, evidence)
    steps = np.moveaxis(values, dims.index(axis.dim), 0)
    are_bounds = base_name(held.name) == axis.coordinate.attr("bounds")
    for start, stop in axis.filled:
        sides, wanted = [start - 1, stop], axis.steps[start:stop]
        for at in np.ndindex(steps.shape[1:]):
            known = [side for side in sides if not _absent(steps[side][at])]
            own = steps[(known, *at)]
            found = alongside(axis.cadence, axis.steps[known], own, wanted, are_bounds)
            if found is not None:
                steps[(slice(start, stop), *at)] = found
    return values


def lacks_values(axis: Axis, dims: tuple[str, ...], dates: np.ndarray | None) -> bool:
    """Whether a variable with these `dates` is missing at some of the axis's filled steps."""
    if dates is None:
        return bool(axis.filled)
    filled = mask_of(axis.filled, axis.size)
    return bool(_absent(dates.compress(filled, dims.index(axis.dim))).any())


def _gathered(
    draft: DatasetDraft, held: Variants, dims: tuple[str, ...], cover: Cover, evidence: Evidence
) -> np.ndarray:
    """Returns the values that the store and the files have of a small variable, in their places."""
    axis, shape = cover.axes[-1], tuple(draft.sizes[dim] for dim in dims)
    values = np.full(shape, times.NAT if held.first.coding.timed else np.nan)
    if draft.existing is not None and held.in_store:
        coding, along = draft.existing.variables[held.name].coding, dims.index(axis.dim)
        old = comparable(coding.decode(*draft.existing.values[held.name].read()), coding)
        real = np.moveaxis(old, along, 0)[axis.stored_at()[axis.in_store]]
        np.moveaxis(values, along, 0)[axis.in_store] = real
    plain, axes = Coding.of(values.dtype, {}), tuple(own.dim for own in cover.axes)
    placed = StoreVariable("", dims, shape, plain, axes, cover.parts)
    for i in (i for i in held.holders if draft.files[i].input.id in cover.parts):
        file, own = draft.files[i], evidence.values(held, i).astype(values.dtype)
        has = tuple(dim for dim in held.dims if file.size(dim) is not None)[: own.ndim]
        block = VariableBlock(
            file.input.id, "", InMemory.of(own), held.name, has, grid.whole(own.shape), plain
        )
        for piece in placed.pieces(block):
            (values[grid.slices(piece.region)],) = piece.values.read()
    return values


def _absent(values: np.ndarray) -> np.ndarray:
    return np.isnan(values) if values.dtype.kind == "f" else values == times.NAT


def _encode(dates: np.ndarray, coding: Coding, what: str) -> np.ndarray:
    """Returns the stored numbers of times in microseconds, or of plain numbers."""
    raw = np.full(dates.shape, 0 if coding.missing is None else coding.missing, coding.dtype)
    values = dates[known := ~_absent(dates)]
    if coding.decoded == "|O":
        values = np.asarray(times.cftime_dates(values, str(coding.calendar)), object)
    elif coding.timed:
        values = values.view(f"{np.dtype(coding.decoded).kind}8[us]")
    if coding.timed and coding.dtype == "<f8":
        # Such floats hold every time as nearly as the files' own do.
        raw[known] = replace(coding, lossy=True).encode(values)[0]
    else:
        raw[known] = recoding.encode(values, coding, what)
    return raw
