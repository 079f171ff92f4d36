"""Arithmetic on regular grids of boxes."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from types import EllipsisType

Shape = tuple[int, ...]
ChunkIndex = tuple[int, ...]
"""The position of a box in a grid, counted in boxes along each axis."""
Region = tuple[tuple[int, int], ...]
"""A part of an array, as a start and a stop along each axis."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def whole(shape: Sequence[int]) -> Region:
    return tuple((0, size) for size in shape)


def shape_of(region: Region) -> Shape:
    return tuple(stop - start for start, stop in region)


def volume(region: Region) -> int:
    return math.prod([stop - start for start, stop in region])


def slices(region: Region) -> tuple[slice | EllipsisType, ...]:
    """Makes an index that gives a view of the region, even of a 0-d array."""
    return (*(slice(start, stop) for start, stop in region), ...)


def intersect(a: Region, b: Region) -> Region:
    return tuple(
        (max(a0, b0), max(a0, b0, min(a1, b1))) for (a0, a1), (b0, b1) in zip(a, b, strict=True)
    )


def relative(region: Region, outer: Region) -> Region:
    """Gives the region as seen from the corner of `outer`."""
    return tuple((a - o, b - o) for (a, b), (o, _) in zip(region, outer, strict=True))


def absolute(region: Region, outer: Region) -> Region:
    """Undoes `relative`."""
    return tuple((a + o, b + o) for (a, b), (o, _) in zip(region, outer, strict=True))


def along(region: Region, axis: int, stretch: tuple[int, int]) -> Region:
    """Gives the region with another start and stop along one axis."""
    return (*region[:axis], stretch, *region[axis + 1 :])


def index_ranges(region: Region, box: Shape) -> list[range]:
    """Lists for each axis the boxes of the grid that the region touches."""
    return [
        range(start // size, ceil_div(stop, size)) if stop > start else range(0)
        for (start, stop), size in zip(region, box, strict=True)
    ]


def indexes(region: Region, box: Shape) -> Iterator[ChunkIndex]:
    """Yields the boxes of the grid that the region touches, in C order."""
    return itertools.product(*index_ranges(region, box))


def chunk_region(index: ChunkIndex, box: Shape) -> Region:
    return tuple((i * size, (i + 1) * size) for i, size in zip(index, box, strict=True))


def split(region: Region, box: Shape) -> Iterator[tuple[ChunkIndex, Region]]:
    """Yields each box that the region touches, with the part of the region inside it."""
    for index in indexes(region, box):
        yield index, intersect(region, chunk_region(index, box))


def grow(box: Shape, bounds: Sequence[int], axes: Iterable[int], most: int) -> Shape:
    """Multiplies the box along `axes` in turn, until it spans `bounds` or holds `most` elements.

    An axis that cannot be spanned is cut into near-equal parts, so no task is a sliver.
    """
    grown = list(box)
    for axis in axes:
        wanted = ceil_div(bounds[axis], grown[axis])
        allowed = most // math.prod(grown)
        if wanted > 1 and allowed > 1:
            grown[axis] *= ceil_div(wanted, ceil_div(wanted, allowed))
    return tuple(grown)


def trailing_box(shape: Sequence[int], most: int) -> Shape:
    """Gives the largest box of at most `most` elements that is contiguous in C order."""
    return grow((1,) * len(shape), shape, reversed(range(len(shape))), most)


def bounded(region: Region, most: int) -> Iterator[Region]:
    """Cuts the region into contiguous parts of at most `most` elements."""
    shape = shape_of(region)
    for _, part in split(whole(shape), trailing_box(shape, most)):
        yield absolute(part, region)
