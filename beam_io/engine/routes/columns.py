"""The route to chunks with short rows, such as time series of 10 by 10 points."""

from dataclasses import dataclass

import numpy as np

from beam_io.engine import grid
from beam_io.engine.grid import ChunkIndex, Shape
from beam_io.engine.layout import ArrayGroup
from beam_io.engine.routes.route import Route, Work
from beam_io.engine.target import ChunkWriter
from beam_io.text import MiB

_SHORT_ROW_BYTES = 256
_CACHED_BYTES = 4 * MiB
"""A tile up to this size is still in the processor's cache once it is decoded."""


def rechunking(group: ArrayGroup, box: Shape, slab: Shape) -> Route:
    """Gives the route in two passes for these grids, which is `InColumns` where that is faster."""
    route, array = Route(group, box, slab), group.arrays[0]
    if len(group.arrays) > 1 or array.shards or array.dtype.kind not in "iufc" or len(box) < 2:
        return route
    width = array.chunks[-1]
    is_narrow = width < box[-1] and width * group.item_bytes <= _SHORT_ROW_BYTES
    has_whole_rows = slab[-1] >= group.shape[-1]
    suits = is_narrow and has_whole_rows and route.tile_bytes <= _CACHED_BYTES
    return InColumns(group, box, slab) if suits else route


@dataclass(frozen=True)
class InColumns(Route):
    """A route in two passes whose tasks hold their box in columns that are one chunk wide.

    Each tile is split among the columns while it is in the processor's cache. Gathering the same
    short rows from a whole box takes three to four times as long. Slabs must span the last axis.
    """

    def _write(self, work: Work, writer: ChunkWriter) -> None:
        (array,), region = self.group.arrays, self.region(work.at, 2)
        frame, width, last = self._frame(region), array.chunks[-1], len(region) - 1
        *leading, length = grid.shape_of(frame)
        columns = np.empty((length // width, *leading, width), array.dtype)
        row = np.dtype(f"V{width * array.dtype.itemsize}")
        rows = np.moveaxis(columns.view(row)[..., 0], 0, -1)

        def receive(slab_at: ChunkIndex) -> None:
            tile = grid.intersect(self.region(slab_at, 1), region)
            widened = grid.along(tile, last, frame[last])
            values = np.empty(grid.shape_of(widened), array.dtype)
            self._receive_tile(work, slab_at, widened, [values])
            rows[grid.slices(grid.relative(tile, frame)[:last])] = values.view(row)

        self._each_slab(work, region, receive)
        for start, column in zip(range(*frame[last], width), columns, strict=True):
            own = grid.intersect(region, grid.along(region, last, (start, start + width)))
            self._put(own, [column], writer)
