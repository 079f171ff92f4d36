"""The pieces of a variable that no file's blocks supply.

They are its index, missing values for holes and filled steps, the times of filled steps, and the
values that a job takes from the store because it writes their steps again.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from beam_io.cached import cached_property
from beam_io.engine import grid
from beam_io.engine.layout import Piece
from beam_io.engine.lazy_arrays import InMemory
from beam_io.netcdf.cf.recoding import Recoded
from beam_io.netcdf.combine.axis import Run, mask_of, stretches
from beam_io.netcdf.combine.coverage import Cover, Part
from beam_io.netcdf.combine.draft import DatasetDraft
from beam_io.netcdf.combine.filled_dates import encode_dates
from beam_io.netcdf.combine.pieces import StoreVariable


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
            supplied.setdefault(tuple(run.slot for run in part[:-1]), []).append(_span(part[-1]))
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
        raw = encode_dates(self.dates[grid.slices(region)], self.placed.coding, what)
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
