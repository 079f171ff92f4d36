"""A variable that is reduced: reading its pieces into partial results, and its lazy results."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from beam_io.engine import grid
from beam_io.engine.grid import Region
from beam_io.engine.layout import Piece
from beam_io.engine.lazy_arrays import Buffers, Joined, LazyArray
from beam_io.engine.routes.route import Reader
from beam_io.netcdf.cf.coding import Coding, plain_time
from beam_io.netcdf.reduce.request import How
from beam_io.netcdf.reduce.statistics import Statistics, Tally
from beam_io.netcdf.reduce.tiling import Tiling, without
from beam_io.netcdf.reduce.unsupplied import Unsupplied
from beam_io.storage.streams import keeping_open


@dataclass(frozen=True)
class Tallier:
    """Adds up the stored numbers of one variable along one of its axes."""

    coding: Coding
    axis: int
    statistics: Statistics

    def tally(
        self, pieces: Iterable[tuple[Piece, np.ndarray]], cells: Region, read: Reader
    ) -> dict[int, Tally]:
        """Returns the partial result of each group in some cells.

        Each piece comes with the group of each of its steps. They are added in the order given.
        """
        found: dict[int, Tally] = {}
        for piece, codes in pieces:
            read(piece, [raw := np.empty(piece.values.shape, self.coding.dtype)])
            steps = np.moveaxis(self._decoded(raw), self.axis, 0)
            own = grid.slices(grid.relative(without(piece.region, self.axis), cells))
            for group in np.unique(codes).tolist():
                if group not in found:
                    found[group] = self.statistics.of_nothing(grid.shape_of(cells))
                at = np.flatnonzero(codes == group)
                chosen = steps[at[0] : at[-1] + 1] if np.ptp(at) < at.size else steps[at]
                self.statistics.add({t: array[own] for t, array in found[group].items()}, chosen)
        return found

    def _decoded(self, raw: np.ndarray) -> np.ndarray:
        """Decodes the numbers, in place if they are floats that only mark missing values."""
        marks = self.coding.attrs
        if raw.dtype.kind != "f" or not marks.keys() <= {"_FillValue", "missing_value"}:
            return self.coding.decode(raw)
        for mark in (mark for own in marks.values() for mark in np.ravel(own)):
            # Most marks are huge, and the largest value is faster to find than an equal one.
            if not np.isnan(mark) and not raw.max() < mark:
                np.putmask(raw, raw == mark, np.nan)
        return raw

    def result_coding(self, how: How) -> Coding:
        """Returns how a statistic's values are held: plain, without the source's packing."""
        dtype = self.statistics.result_type(how)
        if dtype.kind in "Mm":
            return plain_time(self.coding.kind, self.coding.calendar, 1000, dtype.str)
        fill = dtype.type("nan") if dtype.kind == "f" else None
        return Coding.of(dtype, {"_FillValue": fill}, dtype)

    def result(self, total: Tally, how: How, blank: np.ndarray | None) -> np.ndarray:
        """Returns a statistic as the numbers of its `result_coding`.

        The cells in `blank` have no step, so their sum is missing and not 0.
        """
        values = self.statistics.result(total, how)
        if how == "sum" and blank is not None and values.dtype.kind == "f":
            np.copyto(values, np.nan, where=blank)
        return self.result_coding(how).encode(values)[0] if values.dtype.kind in "Mm" else values


@dataclass(frozen=True)
class Field:
    """A variable of the combined archive that is reduced, with its tasks."""

    name: str
    tallier: Tallier
    tiling: Tiling
    sharers: np.ndarray
    """For each group, the number of spans that have some of its steps."""
    read_before: np.ndarray
    """For each span and then the end, the share of the steps to be read that lie before it."""
    workspace: int
    """The bytes that a task holds while it reads a block."""
    unsupplied: Unsupplied | None

    def blank(self, group: int, cells: Region) -> np.ndarray | None:
        """Returns a mask of the cells that have no step in the group, if the files lack any."""
        if self.unsupplied is None:
            return None
        mask = self.unsupplied.blank[group, ...]
        spans = (span if size > 1 else (0, 1) for span, size in zip(cells, mask.shape, strict=True))
        return mask[grid.slices(tuple(spans))]

    @property
    def item_bytes(self) -> int:
        return np.dtype(self.tallier.coding.dtype).itemsize

    @property
    def memory(self) -> int:
        """The most bytes that a task holds. One partial result is copied as it is sent."""
        held = self.tiling.held + 4
        return self.workspace + held * self.tiling.area * self.tallier.statistics.cell_bytes

    @property
    def result_bytes(self) -> int:
        """The bytes of all statistics of one group."""
        statistics = self.tallier.statistics
        each = sum(statistics.result_type(how).itemsize for how in statistics.hows)
        return math.prod(self.tiling.cells) * each

    def sent_bytes(self, deferred: np.ndarray) -> int:
        """Returns the bytes that pass between workers for the groups that are not `deferred`."""
        sharers = self.sharers[~deferred]
        partial = math.prod(self.tiling.cells) * self.tallier.statistics.cell_bytes
        return int(sharers[sharers > 1].sum() * partial + (sharers > 0).sum() * self.result_bytes)


@dataclass(frozen=True, eq=False)
class Deferred(LazyArray):
    """A statistic of one group in one box, which is computed only if it is read.

    It adds the same pieces in the same order as the tasks would, and so gives the same bytes.
    """

    tallier: Tallier
    how: How
    cells: Region
    spans: Sequence[Sequence[Piece]]
    """The pieces with the group's steps, for each span that has some."""
    region: Region
    """The part of the box that this array is, in the axes of the result."""
    box: grid.Shape
    """The shape of the whole box in those axes."""
    blank: np.ndarray | None

    def _cut(self, region: Region) -> Self:
        return replace(self, region=grid.absolute(region, self.region))

    def read_into(self, outs: Buffers) -> None:
        statistics, axis = self.tallier.statistics, self.tallier.axis
        total = statistics.of_nothing(grid.shape_of(self.cells))
        with keeping_open():
            for pieces in self.spans:
                coded = ((piece, np.zeros(piece.values.shape[axis], int)) for piece in pieces)
                (tally,) = self.tallier.tally(coded, self.cells, read_piece).values()
                statistics.merge(total, list(tally.values()))
        values = self.tallier.result(total, self.how, self.blank)
        outs[0][...] = values.reshape(self.box)[grid.slices(self.region)]


def read_piece(piece: Piece, outs: Buffers) -> None:
    piece.values.read_into(outs)


@dataclass(frozen=True, eq=False)
class Reduced(Joined):
    """A statistic of all the groups and boxes in one dataset.

    It names no sources, so a store knows it by its dataset's origin whether or not it is deferred.
    """

    needs: int
    """Its workspace. With any, it counts as computed, and a writer reads a sample as evidence."""

    @property
    def workspace(self) -> int:
        return self.needs
