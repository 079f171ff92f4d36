"""The route of an array group whose rows change their order, as shuffled cells do."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from beam_io.engine import grid
from beam_io.engine.grid import ChunkIndex, Region
from beam_io.engine.lazy_arrays import Buffers
from beam_io.engine.permutation import Permutation, copy_runs
from beam_io.engine.routes.route import Route, Work


@dataclass(frozen=True)
class Permuted(Route):
    """A route in two passes on which every slab has some runs of rows for every box.

    For each box in turn, a slab sends a tile that says where in the box those runs go, and then a
    tile of their values for each array.
    """

    permutation: Permutation = field(kw_only=True)

    @property
    def tile_bytes(self) -> int:
        group = self.group
        slab, box = (math.prod(map(min, own, group.shape)) for own in (self.first_box, self.box))
        return slab * box * group.item_bytes // grid.volume(group.footprint.bounds)

    @property
    def memory(self) -> int:
        return super().memory + self.permutation.memory

    def _send(self, work: Work) -> None:
        boxes = (box[0] for _, box in grid.split(self.group.footprint.bounds, self.box))
        by_box = list(self.permutation.runs_by_box(self.region(work.at, 1)[0], boxes))
        slab = self._read_slab(work)

        def tiles() -> Iterator[np.ndarray]:
            for sources, starts, lengths in by_box:
                yield np.stack([starts, lengths])
                for array in slab:
                    runs = np.empty((lengths.sum(), *array.shape[1:]), array.dtype)
                    copy_runs(array, sources, runs, lengths.cumsum() - lengths, lengths)
                    yield runs

        name, count = self.scratch_name("slab", work.at), len(by_box) * (1 + len(slab))
        work.exchange.put_values(name, tiles(), count, [*by_box, *slab])

    def _comes_from(self, region: Region) -> Region:
        return self.group.footprint.bounds

    def _receive_tile(self, work: Work, slab_at: ChunkIndex, region: Region, outs: Buffers) -> None:
        dtypes = [np.dtype(np.int64), *(out.dtype for out in outs)]
        box_number = work.at[0] - self.group.footprint.bounds[0][0] // self.box[0]
        name = self.scratch_name("slab", slab_at)
        tiles = work.exchange.get_values(name, box_number * len(dtypes), dtypes)
        starts, lengths = next(tiles).reshape(2, -1)
        for out, tile in zip(outs, tiles, strict=True):
            runs = tile.reshape(lengths.sum(), *out.shape[1:])
            copy_runs(runs, lengths.cumsum() - lengths, out, starts, lengths)
