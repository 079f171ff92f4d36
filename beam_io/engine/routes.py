"""How one array group's values travel from the sources to its chunks, and the memory that takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from beam_io.cached import cached_property
from beam_io.engine import grid
from beam_io.engine.byte_ranges import task_box
from beam_io.engine.grid import ChunkIndex, Region, Shape
from beam_io.engine.layout import ArrayGroup
from beam_io.errors import TooLarge
from beam_io.limits import LIMITS
from beam_io.text import format_size
from beam_io.values import item_bytes

CODEC_LIMIT = 2**31 - 32
"""Blosc compresses no larger buffer."""
_MIN_DEALT_SLABS = 8

Stage = Literal[1, 2]
"""A job makes two passes. The second works on what the first has sent through the exchange."""


@dataclass(frozen=True)
class Route:
    """Tasks own boxes of whole objects, and read their pieces straight from the sources.

    With a `slab`, a first pass sends the sources through the exchange in slabs of that shape, and
    the boxes are filled from there. Under a permutation, every slab has something for every box.
    """

    group: ArrayGroup
    box: Shape
    slab: Shape | None = None

    @property
    def first_box(self) -> Shape:
        """The grid of the first pass."""
        return self.slab or self.box

    @property
    def writes_in(self) -> Stage:
        return 2 if self.slab or self.group.derivation else 1

    @property
    def tile(self) -> Shape:
        return tuple(map(min, self.first_box, self.box, self.group.shape))

    @property
    def tile_bytes(self) -> int:
        """What one slab has for one box."""
        group = self.group
        if group.permutation is None:
            return math.prod(self.tile) * group.item_bytes
        slab, box = (math.prod(map(min, own, group.shape)) for own in (self.first_box, self.box))
        return slab * box * group.item_bytes // grid.volume(group.new)

    @property
    def memory(self) -> int:
        """Bytes that the largest task holds at once."""
        group = self.group
        if group.virtual:
            return group.work_bytes(grid.whole(self.box)) + group.workspace
        box = _padded_size(group, self.box) * group.item_bytes
        chunk = math.prod(group.arrays[0].chunks) * group.item_bytes
        stored = _padded_size(group, group.write_chunks) * group.item_bytes
        # A contiguous copy of one chunk, its compressed form, and an object being uploaded.
        encoding = chunk + (3 if group.arrays[0].shards else 2) * stored
        if self.slab is None:
            return int(box * (1 + group.copies)) + group.workspace + encoding
        slab = math.prod(map(min, self.slab, group.shape)) * group.item_bytes
        largest = max(int(slab * (2 + group.copies)) + group.workspace, box + encoding)
        return largest + (group.permutation.memory if group.permutation else 0)

    def region(self, index: ChunkIndex, box: Shape) -> Region:
        """A box, shrunk to what pieces fill of it."""
        return self.group.around(grid.chunk_region(index, box))

    @cached_property
    def first_boxes(self) -> list[Sequence[int]]:
        """Along each axis, the boxes of the first pass that have work."""
        return self.group.touched(self.group.new, self.first_box)


def choose_route(group: ArrayGroup, budget: int, whole_files: bool, gather: bool) -> Route:
    """The cheapest route whose tasks fit in `budget` bytes, or else the smallest one.

    With `whole_files`, reading any part of a file costs a download of all of it. With `gather`,
    a task may own several objects.
    """
    if group.virtual:
        return Route(group, task_box(group.shape, group.write_chunks))
    _check_codec_limit(group)
    size = group.item_bytes
    axes = range(len(group.shape))
    order = [*group.concat_axes, *(axis for axis in axes if axis not in group.concat_axes)]
    if group.permutation is not None:
        smallest = Route(group, group.write_chunks, (1, *group.write_chunks[1:]))
        return _in_two_passes(group, order, budget, gather) or smallest
    source_chunks = group.file_shape if whole_files else group.source_chunks
    source_chunks = tuple(
        max(min(g, n), 1)
        for g, n in zip(source_chunks or group.write_chunks, group.shape, strict=True)
    )

    most = LIMITS.direct_bytes if gather else 0
    while True:
        box = grid.grow(group.write_chunks, source_chunks, reversed(order), most // size)
        gathered = min(most, LIMITS.task_bytes, math.prod(group.shape) * size // LIMITS.min_tasks)
        direct = Route(group, grid.grow(box, group.shape, reversed(order), gathered // size))
        if direct.memory <= budget or direct.box == group.write_chunks:
            break
        most //= 2

    plain = group.file_shape is not None and group.arrays[0].dtype != object
    if not plain or rereads(source_chunks, direct.box, group.shape) <= LIMITS.max_rereads:
        return direct
    return _in_two_passes(group, order, budget, gather) or direct


def _in_two_passes(group: ArrayGroup, order: list[int], budget: int, gather: bool) -> Route | None:
    shape, size = group.shape, group.item_bytes
    source_chunks = tuple(map(min, group.source_chunks or group.write_chunks, shape))

    def route(most: int) -> Route:
        # A slab spans whole maps first, so that it draws on few files.
        slab = grid.grow(source_chunks, shape, reversed(order), most // size)
        box = grid.grow(group.write_chunks, slab, reversed(order), gather * most // size)
        return Route(group, box, slab)

    most = LIMITS.slab_bytes
    if group.permutation is not None:
        # Each tile is copied whole, so an array of about one slab would be held four times over.
        most = min(most, max(math.prod(shape) * size // _MIN_DEALT_SLABS, LIMITS.tile_bytes))
    while route(most).memory > budget:
        if (most := most // 2) < size:
            return None
    # No tile is larger than its task, so small ones that cannot grow must do with less.
    wanted = (
        LIMITS.tile_bytes
        if gather
        else min(LIMITS.tile_bytes, math.prod(group.write_chunks) * size // 16)
    )
    while route(most).tile_bytes < wanted and most < math.prod(shape) * size:
        if route(larger := most * 5 // 4 + 1).memory > budget:
            break
        most = larger
    return route(most)


def rereads(source_chunks: Shape, box: Shape, shape: Shape) -> float:
    """How many tasks read each source chunk, on average."""
    return math.prod(
        1 if b >= n else min((b + g - math.gcd(b, g)) / b, grid.ceil_div(n, b))
        for g, b, n in zip(source_chunks, box, shape, strict=True)
    )


def _padded_size(group: ArrayGroup, box: Shape) -> int:
    padded = map(grid.round_up, group.shape, group.arrays[0].chunks)
    return math.prod(map(min, box, padded))


def _check_codec_limit(group: ArrayGroup) -> None:
    for array in group.arrays:
        size = math.prod(array.chunks) * item_bytes(array.dtype)
        if size > CODEC_LIMIT:
            raise TooLarge(
                f"A chunk of {array.path!r} with shape {array.chunks} takes {format_size(size)}, "
                f"and the codec's limit is {format_size(CODEC_LIMIT)}.\nChoose smaller chunks."
            )
