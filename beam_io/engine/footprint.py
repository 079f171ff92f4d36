"""The part of an array that a job fills, and the part that keeps the store's values."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from beam_io.engine import grid
from beam_io.engine.grid import ChunkIndex, Region, Shape


@dataclass(frozen=True)
class Footprint:
    """What a job fills of an array of this shape: all of it, unless this is a `Continuation`."""

    shape: Shape

    @property
    def bounds(self) -> Region:
        """The smallest region around what is filled. Only an update leaves gaps in it."""
        return grid.whole(self.shape)

    def filled(self, region: Region) -> list[Region]:
        """Lists the parts of the region that are filled, in order."""
        return list(filter(grid.volume, [grid.intersect(region, self.bounds)]))

    def around(self, region: Region) -> Region:
        """Shrinks the region to what is filled of it."""
        return grid.intersect(region, self.bounds)

    def volume(self, region: Region) -> int:
        """Counts the values that the job puts in the region."""
        return sum(map(grid.volume, self.filled(region)))

    def touched(self, region: Region, box: Shape) -> list[Sequence[int]]:
        """Lists for each axis the boxes of a grid in which some of the region is filled."""
        return [*grid.index_ranges(region, box)]

    def boxes(self, region: Region, box: Shape) -> Iterator[ChunkIndex]:
        """Yields the index of each of the boxes that are `touched`."""
        return itertools.product(*self.touched(region, box))

    def kept(self, region: Region) -> list[Region]:
        """Lists the parts of the region that keep the store's values."""
        return []


@dataclass(frozen=True)
class Continuation(Footprint):
    """The footprint in an array that the store has: what lies beyond it, and what is overwritten.

    An append is an update that overwrites nothing.
    """

    stored_shape: Shape
    overwritten: Sequence[tuple[int, int]] = ()
    """The stretches of the stored array along `axis` that get new values, in order."""
    axis: int = 0

    @property
    def bounds(self) -> Region:
        grows = self.stored_shape != self.shape
        if self.overwritten:
            stop = self.shape[self.axis] if grows else self.overwritten[-1][1]
            return grid.along(grid.whole(self.shape), self.axis, (self.overwritten[0][0], stop))
        sizes = zip(self.stored_shape, self.shape, strict=True)
        return tuple((old if old < size else 0, size) for old, size in sizes)

    @property
    def unchanged(self) -> bool:
        """Whether nothing at all is filled. The other methods must not be asked then."""
        return self.stored_shape == self.shape and not self.overwritten

    def filled(self, region: Region) -> list[Region]:
        if not self.overwritten:
            return super().filled(region)
        axis, region = self.axis, grid.intersect(region, self.bounds)
        first = bisect.bisect_right(self.overwritten, region[axis][0], key=lambda own: own[1])
        last = bisect.bisect_left(self.overwritten, region[axis][1], key=lambda own: own[0])
        near = [*self.overwritten[first:last], (self.stored_shape[axis], self.shape[axis])]
        parts = (grid.intersect(region, grid.along(region, axis, own)) for own in near)
        return list(filter(grid.volume, parts))

    def around(self, region: Region) -> Region:
        if not (self.overwritten and (parts := self.filled(region))):
            return super().around(region)
        return tuple((first[0], last[1]) for first, last in zip(parts[0], parts[-1], strict=True))

    def touched(self, region: Region, box: Shape) -> list[Sequence[int]]:
        ranges = super().touched(region, box)
        if self.overwritten:
            each = (grid.index_ranges(part, box)[self.axis] for part in self.filled(region))
            ranges[self.axis] = list(dict.fromkeys(itertools.chain.from_iterable(each)))
        return ranges

    def kept(self, region: Region) -> list[Region]:
        parts = [stored := grid.intersect(region, grid.whole(self.stored_shape))]
        if self.overwritten:
            edges = [edge for part in self.filled(stored) for edge in part[self.axis]]
            edges = [stored[self.axis][0], *edges, stored[self.axis][1]]
            stretches = zip(edges[::2], edges[1::2], strict=True)
            parts = [grid.along(stored, self.axis, stretch) for stretch in stretches]
        return list(filter(grid.volume, parts))
