"""The route from maps to long series on which each value is compressed only once."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from beam_io.engine import grid
from beam_io.engine.blosc_blocks import Blocks, block_steps, frames
from beam_io.engine.grid import ChunkIndex, Region, Shape
from beam_io.engine.layout import ArrayGroup
from beam_io.engine.routes.route import Message, Route, Work
from beam_io.engine.target import ChunkWriter
from beam_io.values import flattened


def splicing(group: ArrayGroup, box: Shape, slab: Shape) -> "Spliced | None":
    """Gives the route with the nearest slab that holds whole blocks, if the group allows one."""
    array = group.arrays[0]
    if len(group.arrays) > 1 or group.continuation or (steps := block_steps(array)) is None:
        return None
    length = array.chunks[0]
    if slab[0] >= length or any(s < n for s, n in zip(slab[1:], group.shape[1:], strict=True)):
        return None
    multiples = range(steps, 2 * max(slab[0], steps), steps)
    fitting = (own for own in multiples if length >= group.shape[0] or length % own == 0)
    nearest = min(fitting, key=lambda own: abs(own - slab[0]))
    return Spliced(group, box, (nearest, *slab[1:]))


@dataclass(frozen=True)
class Spliced(Route):
    """A route in two passes whose first compresses the blocks of the store's chunks.

    A slab spans all axes but the first. Its tile for a box has a Blosc frame for each chunk in
    the box, and the second pass only joins them. Under another compressor it is a plain `Route`.
    """

    def run(self, work: Work, writer: ChunkWriter) -> None:
        if (blocks := writer.blocks(self.group.arrays[0])) is None:
            super().run(work, writer)
        elif work.stage == 1:
            work.exchange.put(self.scratch_name("slab", work.at), self._tiles(work, blocks))
        else:
            self._join_blocks(work, blocks, writer)
            self._end_task(work, writer)

    def scratch_name(self, message: Message, at: ChunkIndex) -> str:
        return f"spliced-{super().scratch_name(message, at)}"

    def _tiles(self, work: Work, blocks: Blocks) -> list[bytes]:
        (array,), region = self.group.arrays, self.region(work.at, 1)
        (slab,) = self._read_slab(work)
        # The array's last slab is padded to its full length, or to the end of its chunks.
        length = min(self.first_box[0], array.chunks[0] - region[0][0] % array.chunks[0])
        shape = (length, *array.chunks[1:])

        def encode(part: Region) -> bytes:
            values = slab[(slice(None), *grid.slices(part))]
            return blocks.encode_part(flattened(array.padded(values, shape)))

        return [
            b"".join(encode(part) for _, part in grid.split(box, array.chunks[1:]))
            for _, box in grid.split(region[1:], self.box[1:])
        ]

    def _join_blocks(self, work: Work, blocks: Blocks, writer: ChunkWriter) -> None:
        (array,), region = self.group.arrays, self.region(work.at, 2)
        boxes = tuple(map(grid.ceil_div, array.shape[1:], self.box[1:]))
        number = int(np.ravel_multi_index(work.at[1:], boxes))

        def receive(slab_at: ChunkIndex) -> list[memoryview]:
            name = self.scratch_name("slab", slab_at)
            (tile,) = work.exchange.get(name, range(number, number + 1))
            return list(frames(tile))

        @functools.cache
        def padding(steps: int) -> memoryview:
            values = np.full(steps * math.prod(array.chunks[1:]), array.padding())
            return memoryview(blocks.encode_part(values))

        received = self._each_slab(work, region, receive)
        beyond = array.chunks[0] - len(received) * self.first_box[0]
        for index, *parts in zip(grid.indexes(region, array.chunks), *received, strict=True):
            parts += [padding(beyond)] if beyond > 0 else []
            writer.put_encoded(array, index, blocks.join(parts, array.dtype))
