"""How many batches the first pass has, and where in the archive each begins.

A batch runs on one worker, and workers may share no disk. So whatever two batches both need of a
remote file is downloaded twice: a whole file, or only a chunk where tasks can fetch just those.
"""

import bisect
import collections
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from beam_io.cached import cached_property
from beam_io.engine import grid
from beam_io.engine.grid import ChunkIndex, Shape
from beam_io.engine.layout import ArrayGroup, Layout
from beam_io.engine.routes.route import Route
from beam_io.limits import LIMITS
from beam_io.text import KiB

MOST_REPEATED = 0.25
"""The share of the sources' bytes that may be downloaded again. Headers and indexes add to it."""
FILES_PER_BATCH = 8
"""Small files have a batch for this many, though that is less work than `remote_batch_bytes`."""
_FEW_PER_CORE = 8
"""With fewer batches for each core than this, one that is left over would be felt."""
_MOST_PLACED = 50_000
"""More files than this give batches enough, so the plan saves looking at where each one lies."""
_LOADED_BYTES = 256 * KiB
"""Arrays with less in each file, such as times and their bounds, travel as values."""
_GAPS_PER_PART = 16
"""A part of a file is worth fetching alone if it is this many times `LIMITS.gap_bytes`."""


@dataclass(frozen=True)
class Sharing:
    """How tasks find their batches. By default each batch has an equal share of every array's."""

    edges: Sequence[int] = ()
    """The step with which each batch but the first begins, of `steps` in all."""
    steps: int = 0
    together: frozenset[str] = frozenset()
    """The array groups that the first batch writes, since they come from one file."""
    apart: frozenset[str] = frozenset()
    """The array groups that can be fetched without the others, and so may be in any batch."""


def steps_before(route: Route, at: ChunkIndex) -> tuple[int, int]:
    """Counts the steps along all concat axes before a first-pass task, and those of the job."""
    bounds, before, total = route.group.footprint.bounds, 0, 1
    for axis in route.group.concat_axes:
        start, stop = bounds[axis]
        before = before * (stop - start) + max(at[axis] * route.first_box[axis] - start, 0)
        total *= stop - start
    return before, total


@dataclass(frozen=True)
class RemoteFiles:
    """The remote files that a job's tasks read, and what it costs to share them among batches."""

    layout: Layout
    whole: Sequence[int]
    """The sizes of those that are staged whole by any batch that needs some of them."""
    in_parts: Sequence[int]
    """The sizes of those from which a batch fetches just its chunks."""

    @classmethod
    def of(cls, layout: Layout) -> "RemoteFiles":
        sizes: tuple[list[int], list[int]] = [], []
        for source in layout.inputs:
            for origin in source.files if source.referenced else ():
                if origin.remote and not origin.is_store:
                    sizes[source.in_parts].append(origin.size or 1)
        return cls(layout, *sizes)

    def __len__(self) -> int:
        return len(self.whole) + len(self.in_parts)

    @cached_property
    def _size(self) -> int:
        return sum(self.whole) + sum(self.in_parts)

    def wanted(self, work: int) -> int:
        """Gives the number of batches for so many bytes of work, were it free to share files."""
        return max(len(self) // FILES_PER_BATCH, grid.ceil_div(work, LIMITS.remote_batch_bytes))

    def are_cheap_to_share(self, readers: float) -> bool:
        """Says whether so many batches can each fetch a part of a file that is worth a request."""
        is_large = self._size > len(self) * readers * _GAPS_PER_PART * LIMITS.gap_bytes
        return is_large and sum(self.whole) * readers <= MOST_REPEATED * self._size

    def are_too_few_for(self, readers: int, group: ArrayGroup) -> bool:
        """Says whether so many readers of an array's parts would often stage the same file."""
        return sum(self.whole) > sum(self.in_parts) and readers > self._places(group)

    def within_files(self, route: Route) -> Route:
        """Shortens tasks that gather several chunks, if they can then end where large files do."""
        group, axes = route.group, route.group.concat_axes
        is_large = 4 * _work(route) > len(self) * LIMITS.remote_batch_bytes
        if self.in_parts or route.slab or group.computed or not (axes and is_large):
            return route
        axis, box = axes[-1], list(route.box)
        start = group.footprint.bounds[axis][0]
        box[axis] = math.gcd(box[axis], *(start + step for step in self._file_starts(route)))
        units = group.write_chunks[axis], (group.source_chunks or group.write_chunks)[axis]
        fits = not any(box[axis] % unit for unit in units)
        return replace(route, box=tuple(box)) if fits else route

    def share(
        self, routes: Sequence[Route], least: int, wanted: int, cores: int, may_align: bool
    ) -> tuple[int, Sharing]:
        """Gives as many of the wanted batches as `MOST_REPEATED` allows, but no less than `least`.

        Only with `may_align` do batches count on beginning exactly where files do.
        """
        if not (routes := [route for route in routes if 1 in route.stages]):
            return wanted, Sharing()
        batches, sharing = least, Sharing()
        if wanted > least:
            batches, sharing = self._best(routes, wanted, may_align)
            if cores < batches < _FEW_PER_CORE * cores and batches % cores:
                batches, sharing = self._best(routes, batches - batches % cores, may_align)
        if batches <= least:
            batches, sharing = least, Sharing()
        groups = [route.group for route in routes]
        if sum(self.whole) * batches <= MOST_REPEATED * self._size:
            apart = frozenset(group.path for group in groups if _has_large_chunks(group))
            return batches, replace(sharing, apart=apart)
        fixed = [route for route in routes if not route.group.concat_axes]
        if sum(map(_work, fixed)) * batches <= sum(map(_work, routes)) // 4:
            sharing = replace(sharing, together=frozenset(route.group.path for route in fixed))
        return batches, sharing

    def _best(self, routes: Sequence[Route], wanted: int, may_align: bool) -> tuple[int, Sharing]:
        """Tries the ways to share the largest array and those like it, for the most batches."""
        main = max(routes, key=_work)
        small = min(_work(main) // 20, _LOADED_BYTES * len(self))
        peers = [
            r for r in routes if _lengths(r.group) == _lengths(main.group) and _work(r) > small
        ]
        total, repeats = sum(map(_work, peers)), [self._repeats(route) for route in peers]

        def repeated(batches: int) -> float:
            files = max(own(batches)[0] for own in repeats)
            weighed = zip(repeats, peers, strict=True)
            return files + sum(own(batches)[1] * _work(route) for own, route in weighed) / total

        even = bisect.bisect_right(range(1, wanted + 1), MOST_REPEATED, key=repeated)
        has_gaps = main.group.continuation and main.group.continuation.overwritten
        if even == wanted or not main.group.concat_axes or has_gaps:
            return even, Sharing()

        # A batch that begins with a whole box shares only the files in which that box begins.
        options, border = [(even, Sharing())], self._border([*self.whole, *self.in_parts], main)
        boxes = {route.first_box[route.group.concat_axes[-1]] for route in peers}
        for box in (main.first_box[main.group.concat_axes[-1]], math.lcm(*boxes)):
            across = max((other for other in boxes if box % other), default=0)
            affordable = 1 + int(MOST_REPEATED / (border + across / _lengths(main.group)[-1]))
            # Fewer would not help: a small array in long chunks needs many files in any case.
            least = min(len(self) // FILES_PER_BATCH, 1 + int(MOST_REPEATED / border))
            options.append(_at(main, _starts(main, box), min(wanted, max(affordable, least))))
        if may_align:
            free = set(self._file_starts(main)).intersection(_starts(main, math.lcm(*boxes)))
            options.append(_at(main, sorted(free), wanted))
        return max(reversed(options), key=lambda option: option[0])

    def _repeats(self, route: Route) -> Callable[[int], tuple[float, float]]:
        """Gives a function from a number of equal batches to the shares of all bytes that they
        download again for a route: in whole files, and in chunks."""
        group, counts = route.group, list(map(len, route.first_boxes))
        rows = math.prod(counts[axis] for axis in group.concat_axes)
        staged, border = sum(self.whole) / self._size, self._border(self.whole, route)
        order = dict.fromkeys([*group.concat_axes, *range(len(counts))])
        borders = itertools.accumulate((counts[axis] for axis in order), operator.mul)
        rereads = [(n, self._rereads(route, a) - 1) for a, n in zip(order, borders, strict=True)]

        def repeats(batches: int) -> tuple[float, float]:
            # A border among the tasks of the same steps has both sides read all their files.
            inside = staged / rows if math.prod(counts) > rows or rows < batches else 0
            chunks = sum(min((batches - 1) / n, 1) * more for n, more in rereads)
            return (batches - 1) * (border + inside), (1 - staged) * chunks

        return repeats

    def _border(self, sizes: Sequence[int], route: Route) -> float:
        """Gives the share of all bytes that lies in those of the files which a border cuts."""
        outer = math.prod(route.first_box[axis] for axis in route.group.concat_axes[:-1])
        # Each variable may have files of its own.
        side_by_side = max(len(self.layout.inputs) / self._places(route.group), 1)
        cut = outer * side_by_side * sum(size**2 for size in sizes) / self._size**2
        return min(cut, 1) if route.group.concat_axes else sum(sizes) / self._size

    def _places(self, group: ArrayGroup) -> float:
        """Estimates how many files follow each other along the concat axes."""
        if self._extents or group.file_shape is None:
            return len(self._extents or self.layout.inputs)
        longest = (max(group.file_shape[axis], 1) for axis in group.concat_axes)
        return max(math.prod(map(operator.truediv, _lengths(group), longest)), 1)

    def _rereads(self, route: Route, axis: int) -> float:
        """Estimates how many boxes along one axis need each chunk of the sources, on average."""
        group = route.group
        if not self.in_parts or not group.source_chunks:
            return 1
        box, size = route.first_box[axis], group.shape[axis]
        chunk = min(group.source_chunks[axis], size)
        # Each file begins a grid of chunks of its own.
        starts = self._file_starts(route) if group.concat_axes[-1:] == (axis,) else ()
        return min((box + chunk - math.gcd(box, chunk, *starts)) / box, grid.ceil_div(size, box))

    @cached_property
    def _extents(self) -> list[tuple[tuple[int, ...], float, int]]:
        """The distinct places of the files: along other axes, the first step, and their number."""
        extents = filter(None, self.layout.extents if len(self) <= _MOST_PLACED else ())
        return sorted({(tuple(own.starts.values()), own.first, own.steps) for own in extents})

    def _file_starts(self, route: Route) -> list[int]:
        """Lists the steps with which files begin, if they follow each other without overlaps."""
        by_slot = collections.defaultdict(list)
        for slot, _, steps in self._extents:
            by_slot[slot].append(steps)
        lengths = _lengths(route.group)
        if len(lengths) > 1 and any(sum(own) != lengths[-1] for own in by_slot.values()):
            return []
        starts = [0, *itertools.accumulate(steps for _, _, steps in self._extents)]
        return starts[:-1] if starts[-1] == math.prod(lengths) else []


def _work(route: Route) -> int:
    return route.work_bytes(route.group.footprint.bounds)


def _has_large_chunks(group: ArrayGroup) -> bool:
    """Says whether fetching its chunks brings few bytes of other arrays with them."""
    chunk = math.prod(group.source_chunks or (0,)) * group.item_bytes
    return chunk >= _GAPS_PER_PART * LIMITS.gap_bytes


def _lengths(group: ArrayGroup) -> Shape:
    """Gives the number of steps that the job fills along each concat axis."""
    shape = grid.shape_of(group.footprint.bounds)
    return tuple(shape[axis] for axis in group.concat_axes)


def _starts(route: Route, box: int) -> list[int]:
    """Lists the steps with which boxes begin, were they this long along the last concat axis."""
    *outer, last = route.group.concat_axes
    ranges: list[Sequence[int]] = [(0,)] * len(route.first_box)
    for axis in outer:
        ranges[axis] = route.first_boxes[axis]
    start, stop = route.group.footprint.bounds[last]
    inner = [0, *range(box - start % box, stop - start, box)]
    slots = sorted(steps_before(route, at)[0] for at in itertools.product(*ranges))
    return [slot + step for slot in slots for step in inner]


def _at(route: Route, starts: Sequence[int], most: int) -> tuple[int, Sharing]:
    """Gives up to `most` batches of about equal length, each of which begins at one of `starts`."""
    steps = math.prod(_lengths(route.group))
    if len(starts) > most:
        nearest = (bisect.bisect_left(starts, steps * n // most) for n in range(most))
        starts = [starts[min(at, len(starts) - 1)] for at in nearest]
    edges = sorted(set(starts) - {0})
    return len(edges) + 1, Sharing(edges, steps)
