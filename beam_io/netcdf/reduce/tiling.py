"""Shares the steps of one variable among the tasks that read them.

A task reads one span of the axis, in one box of the other dimensions, and takes from it the steps
of one band of groups. No two tasks inflate the same chunk of a source.

The last bits of a sum depend on these cuts. So they follow from the archive alone, never from the
workers or their memory. Those within a calendar period follow from that period and its files, so
that its values stay the same when others join or leave the list.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self, TypeVar

import numpy as np

from beam_io.engine import grid
from beam_io.engine.grid import ChunkIndex, Region, Shape
from beam_io.limits import LIMITS
from beam_io.netcdf.combine.pieces import StoreVariable
from beam_io.netcdf.reduce.grouping import LEFT_OUT, Grouping
from beam_io.text import GiB

T = TypeVar("T")
_REMOTE_SPAN_BYTES = 4 * GiB
"""Each band of a span reads all the span's files, so those must fit on a worker's disk together."""
_BLOCKS_PER_TASK = 4


@dataclass(frozen=True)
class Tiling:
    """The tasks of one variable. A task's index is its span, its band, and then its box."""

    axis: int
    cells: Shape
    """The variable's shape without the axis."""
    box: Shape
    """The part of `cells` that a task reads, which is made of whole source chunks."""
    blocks: np.ndarray
    """The borders of the steps that are read at once."""
    spans: np.ndarray
    """The borders of the spans."""
    band: int
    """The number of consecutive groups in a band."""
    held: int
    """The most groups of which one task holds partial results."""

    @classmethod
    def of(
        cls,
        placed: StoreVariable,
        axis: int,
        source_chunks: Shape,
        grouping: Grouping,
        cell_bytes: int,
        remote: bool,
    ) -> Self:
        """Plans tasks whose partial results, of `cell_bytes` a cell, are few beside their input."""
        size, cells, groups = placed.shape[axis], without(placed.shape, axis), grouping.labels.size
        chunk = max(min(source_chunks[axis], size), 1)
        in_block = LIMITS.reduced_block_bytes // placed.item_bytes
        own = (max(min(n, most), 1) for n, most in zip(source_chunks, placed.shape, strict=True))
        box = without(tuple(own), axis)
        box = grid.grow(box, cells, reversed(range(len(cells))), in_block // chunk)
        area = max(math.prod(map(min, box, cells)), 1)

        block = max(in_block // (area * chunk), 1) * chunk
        depth, worthwhile = LIMITS.reduced_steps, _BLOCKS_PER_TASK * block
        room = max(LIMITS.slab_bytes // (area * cell_bytes), 1)
        length, band = max(worthwhile, depth), groups
        is_cycle = grouping.ranges is None and groups > 1
        if is_cycle:
            length = max(length, depth * groups)
            if remote:
                length = min(length, _REMOTE_SPAN_BYTES // _step_bytes(placed, axis))
        if is_cycle and chunk == 1:
            band = min(max(worthwhile * groups // max(min(length, size), 1), 1), room, groups)
        elif groups > room or grouping.ranges is not None:
            length = min(length, room * _usual_run(grouping.codes))

        files = _file_starts(placed, axis)
        chunks = _borders(files, chunk, size)
        wanted = _span_starts(grouping, max(length, 1))
        spans = np.unique([0, *chunks[chunks.searchsorted(wanted)], size])
        most = max(np.unique(grouping.codes[a:b]).size for a, b in itertools.pairwise(spans))
        blocks = np.union1d(_borders(files, block, size), spans)
        return cls(axis, cells, box, blocks, spans, band, min(most, band))

    @property
    def area(self) -> int:
        return math.prod(map(min, self.box, self.cells))

    @property
    def bunch(self) -> int:
        """The number of consecutive groups whose results for one box travel together."""
        return max(LIMITS.tile_bytes // (8 * max(self.area, 1)), 1)

    def cells_of(self, at: ChunkIndex) -> Region:
        """Returns the cells in the box at this index."""
        return grid.intersect(grid.chunk_region(at, self.box), grid.whole(self.cells))

    def span_of(self, step: int) -> int:
        return int(self.spans.searchsorted(step, "right")) - 1

    def of_span(self, span: int, steps: np.ndarray) -> np.ndarray:
        """Returns one span's part of an array that runs along the axis."""
        return steps[self.spans[span] : self.spans[span + 1]]

    def split(self, region: Region, keys: np.ndarray) -> Iterator[tuple[int, ChunkIndex, Region]]:
        """Cuts a region at boxes, at blocks, and wherever the `keys` of the steps change.

        It yields the span, the box and the region of each part, unless its key is `LEFT_OUT`.
        """
        start, stop = region[self.axis]
        inner = self.blocks[slice(*self.blocks.searchsorted([start, stop]))]
        changes = start + 1 + np.flatnonzero(np.diff(keys[start:stop]))
        for a, b in itertools.pairwise(sorted({start, stop, *inner.tolist(), *changes.tolist()})):
            if keys[a] != LEFT_OUT:
                for at, cells in grid.split(without(region, self.axis), self.box):
                    yield self.span_of(a), at, (*cells[: self.axis], (a, b), *cells[self.axis :])

    def progress(self, band: int, box: ChunkIndex, groups: int) -> float:
        """Tells how far into its span's work a task lies, from 0 to 1."""
        counts = grid.ceil_div(groups, self.band), *map(grid.ceil_div, self.cells, self.box)
        return int(np.ravel_multi_index((band, *box), counts)) / math.prod(counts)


def without(items: tuple[T, ...], axis: int) -> tuple[T, ...]:
    return items[:axis] + items[axis + 1 :]


def _step_bytes(placed: StoreVariable, axis: int) -> int:
    return max(math.prod(without(placed.shape, axis)), 1) * placed.item_bytes


def _usual_run(codes: np.ndarray) -> int:
    """Returns the median number of consecutive steps that are in one group."""
    return int(np.median(np.diff([0, *np.flatnonzero(np.diff(codes)) + 1, codes.size])))


def _file_starts(placed: StoreVariable, axis: int) -> list[tuple[int, int]]:
    """Lists where each file's steps begin along the axis, and how many it skips before those."""
    if (dim := placed.dims[axis]) not in placed.axes:
        return [(0, 0)]
    runs = (part[placed.axes.index(dim)] for parts in placed.parts.values() for part in parts)
    return sorted({(0, 0), *((run.target, run.source) for run in runs)})


def _borders(files: list[tuple[int, int]], length: int, size: int) -> np.ndarray:
    """Returns the positions that cut each file into stretches of `length`, and then the end."""
    stops = [start for start, _ in files[1:]] + [size]
    within = (
        range(start + -skipped % length, stop, length)
        for (start, skipped), stop in zip(files, stops, strict=True)
    )
    return np.unique(np.fromiter(itertools.chain([0], stops, *within), np.int64))


def _span_starts(grouping: Grouping, length: int) -> np.ndarray:
    """Returns where spans of about `length` steps should begin.

    Short periods share a span if they begin in the same stretch of the calendar. A long one is cut
    into equal parts.
    """
    if grouping.ranges is None or grouping.steps is None:
        return np.arange(0, grouping.codes.size, length)
    # The many yearly steps of a small grid may span more than 64 bits of microseconds.
    stretch = min(length * grouping.steps.usual_interval(), np.iinfo(np.int64).max)
    stretches = grouping.labels // max(stretch, 1)
    starts = grouping.ranges[np.flatnonzero(np.diff(stretches)) + 1, 0].tolist()
    for start, stop in grouping.ranges[np.diff(grouping.ranges)[:, 0] > length].tolist():
        parts = grid.ceil_div(stop - start, length)
        starts += range(start, stop, grid.ceil_div(stop - start, parts))
    return np.array(starts, np.int64)
