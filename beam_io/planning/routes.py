"""How one family's values travel from the sources to its chunks, and the memory that takes."""

import math
from dataclasses import dataclass

from beam_io.errors import TooLarge
from beam_io.planning import grid
from beam_io.planning.grid import Cell, Region, Shape
from beam_io.planning.layout import Family
from beam_io.planning.values import item_bytes
from beam_io.text import KiB, MiB, format_size

CODEC_LIMIT = 2**31 - 32
"""Blosc compresses no larger buffer."""
TASK_BYTES = 32 * MiB
"""Small chunks are gathered into tasks of up to this size, to spread the cost of a receipt."""
DIRECT_BYTES = 128 * MiB
"""A task grows up to this size to cover whole source chunks."""
SLAB_BYTES = 64 * MiB
TILE_BYTES = 512 * KiB
"""Slabs and tasks grow until they meet in tiles of this size, if memory allows."""
MAX_REREADS = 3
"""Decompressing each source chunk more often than this is slower than a pass through scratch."""
_MIN_TASKS = 64


@dataclass(frozen=True)
class Route:
    """Tasks own boxes of whole objects, and read their pieces straight from the sources.

    With a `slab`, a first pass copies the sources to scratch in slabs of that shape, and the
    boxes are filled from there.
    """

    family: Family
    box: Shape
    slab: Shape | None = None

    @property
    def first_box(self) -> Shape:
        """The grid on which pieces are cut."""
        return self.slab or self.box

    @property
    def late(self) -> bool:
        """The objects are written in the second pass."""
        return self.slab is not None or self.family.derivation is not None

    @property
    def tile(self) -> Shape:
        return tuple(map(min, self.first_box, self.box, self.family.shape))

    @property
    def memory(self) -> int:
        """Bytes that the largest task holds at once."""
        family = self.family
        box = _padded_size(family, self.box) * family.item_bytes
        chunk = math.prod(family.arrays[0].chunks) * family.item_bytes
        unit = _padded_size(family, family.unit) * family.item_bytes
        # A contiguous copy of one chunk, its compressed form, and an object being uploaded.
        encoding = chunk + (3 if family.arrays[0].shards else 2) * unit
        if self.slab is None:
            return int(box * (1 + family.copies)) + family.workspace + encoding
        slab = math.prod(map(min, self.slab, family.shape)) * family.item_bytes
        return max(int(slab * (2 + family.copies)) + family.workspace, box + encoding)

    def region(self, cell: Cell, box: Shape) -> Region:
        """The part of a cell that pieces fill."""
        return grid.intersect(grid.cell_region(cell, box), self.family.new)

    def units(self, cell: Cell) -> list[Cell]:
        """The objects that the task at `cell` writes."""
        return list(grid.cells(self.region(cell, self.box), self.family.unit))


def choose_route(family: Family, budget: int, whole_files: bool = False) -> Route:
    """The cheapest route whose tasks fit in `budget` bytes, or else the smallest one.

    With `whole_files`, reading any part of a file costs a download of all of it.
    """
    _check_codec_limit(family)
    size = family.item_bytes
    axes = range(len(family.shape))
    order = [*family.lead, *(axis for axis in axes if axis not in family.lead)]
    grain = family.file_shape if whole_files else family.grain
    grain = tuple(
        max(min(g, n), 1) for g, n in zip(grain or family.unit, family.shape, strict=True)
    )

    most = DIRECT_BYTES
    while True:
        box = grid.grow(family.unit, grain, reversed(order), most // size)
        gathered = min(most, TASK_BYTES, math.prod(family.shape) * size // _MIN_TASKS)
        direct = Route(family, grid.grow(box, family.shape, reversed(order), gathered // size))
        if direct.memory <= budget or direct.box == family.unit:
            break
        most //= 2

    plain = family.file_shape is not None and family.arrays[0].dtype != object
    if not plain or rereads(grain, direct.box, family.shape) <= MAX_REREADS:
        return direct
    return _through_scratch(family, order, budget) or direct


def _through_scratch(family: Family, order: list[int], budget: int) -> Route | None:
    shape, size = family.shape, family.item_bytes
    grain = tuple(map(min, family.grain or family.unit, shape))

    def route(most: int) -> Route:
        # A slab spans whole maps first, so that it draws on few files.
        slab = grid.grow(grain, shape, reversed(order), most // size)
        return Route(family, grid.grow(family.unit, slab, reversed(order), most // size), slab)

    most = SLAB_BYTES
    while route(most).memory > budget:
        if (most := most // 2) < size:
            return None
    while math.prod(route(most).tile) * size < TILE_BYTES and most < math.prod(shape) * size:
        if route(larger := most * 5 // 4 + 1).memory > budget:
            break
        most = larger
    return route(most)


def rereads(grain: Shape, box: Shape, shape: Shape) -> float:
    """How many tasks read each source chunk, on average."""
    return math.prod(
        1 if b >= n else min((b + g - math.gcd(b, g)) / b, grid.ceil_div(n, b))
        for g, b, n in zip(grain, box, shape, strict=True)
    )


def _padded_size(family: Family, box: Shape) -> int:
    padded = map(grid.round_up, family.shape, family.arrays[0].chunks)
    return math.prod(map(min, box, padded))


def _check_codec_limit(family: Family) -> None:
    for array in family.arrays:
        size = math.prod(array.chunks) * item_bytes(array.dtype)
        if size > CODEC_LIMIT:
            raise TooLarge(
                f"A chunk of {array.path!r} with shape {array.chunks} takes {format_size(size)}, "
                f"and the codec's limit is {format_size(CODEC_LIMIT)}.\nChoose smaller chunks."
            )
