"""Chooses the route of an array group, and sizes its tasks to fit in memory."""

import functools
import math
from collections.abc import Callable

from beam_io.engine import grid
from beam_io.engine.grid import Shape
from beam_io.engine.layout import ArrayGroup
from beam_io.engine.routes.by_reference import ByReference
from beam_io.engine.routes.columns import rechunking
from beam_io.engine.routes.derived import Derived
from beam_io.engine.routes.permuted import Permuted
from beam_io.engine.routes.route import Route
from beam_io.engine.routes.spliced import splicing
from beam_io.errors import TooLarge
from beam_io.limits import LIMITS
from beam_io.text import format_size
from beam_io.values import item_bytes

_CODEC_LIMIT = 2**31 - 32
"""Blosc compresses no larger buffer."""
_MIN_PERMUTED_SLABS = 8
_MAX_SPLICED_REREADS = 1.3
"""Slabs of whole blocks may cut across the sources' chunks. More of that would undo the gain."""


def choose_route(group: ArrayGroup, budget: int, whole_files: bool, gather: bool) -> Route:
    """Gives the cheapest route whose tasks fit in `budget` bytes, or else the smallest one.

    With `whole_files`, reading any part of a file costs a download of all of it. With `gather`,
    a task may own several chunks or shards.
    """
    if group.arrays[0].virtual:
        return ByReference.of(group)
    _check_codec_limit(group)
    if group.permutation is not None:
        permuted = functools.partial(Permuted, group, permutation=group.permutation)
        # Each tile is copied whole, so an array of about one slab would be held four times over.
        share = max(_total_bytes(group) // _MIN_PERMUTED_SLABS, LIMITS.tile_bytes)
        found = _in_two_passes(group, permuted, min(LIMITS.slab_bytes, share), budget, gather)
        return found or permuted(group.write_chunks, (1, *group.write_chunks[1:]))

    read_whole = (group.file_shape if whole_files else group.source_chunks) or group.write_chunks
    source_chunks = tuple(max(min(g, n), 1) for g, n in zip(read_whole, group.shape, strict=True))
    direct = _in_one_pass(group, source_chunks, budget, gather)
    if group.derivation is not None:
        return Derived(group, direct.box, derivation=group.derivation)
    may_rechunk = group.file_shape is not None and group.arrays[0].dtype != object
    if not may_rechunk or _rereads(source_chunks, direct.box, group.shape) <= LIMITS.max_rereads:
        return direct
    plain = functools.partial(rechunking, group)
    if (route := _in_two_passes(group, plain, LIMITS.slab_bytes, budget, gather)) is None:
        return direct
    if gather and (spliced := splicing(group, route.box, route.first_box)):
        rereads = _rereads(group.source_chunks or source_chunks, spliced.first_box, group.shape)
        if spliced.memory <= budget and rereads <= _MAX_SPLICED_REREADS:
            return spliced
    return route


def work_bytes(group: ArrayGroup) -> int:
    """Measures the work of one pass over a group, which is the same whatever its tasks' size."""
    route = ByReference.of(group) if group.arrays[0].virtual else Route(group, group.write_chunks)
    return route.work_bytes(group.footprint.bounds)


def _in_one_pass(group: ArrayGroup, source_chunks: Shape, budget: int, gather: bool) -> Route:
    """Grows boxes to cover whole source chunks, and then to a size that is worth a task."""
    size, axes = group.item_bytes, _growth_order(group)
    most = LIMITS.direct_bytes if gather else 0
    worthwhile = LIMITS.computed_task_bytes if group.computed else LIMITS.task_bytes
    while True:
        box = grid.grow(group.write_chunks, source_chunks, axes, most // size)
        gathered = min(most, worthwhile, _total_bytes(group) // LIMITS.min_tasks)
        route = Route(group, grid.grow(box, group.shape, axes, gathered // size))
        if route.memory <= budget or route.box == group.write_chunks:
            return route
        most //= 2


def _in_two_passes(
    group: ArrayGroup, make: Callable[[Shape, Shape], Route], most: int, budget: int, gather: bool
) -> Route | None:
    """Shrinks tasks of `most` bytes until they fit, or grows them until their tiles are worthwhile.

    `make` gives the route for a box and a slab. The result is None if no tasks fit.
    """
    size, axes = group.item_bytes, _growth_order(group)
    source_chunks = tuple(map(min, group.source_chunks or group.write_chunks, group.shape))

    def route(most: int) -> Route:
        slab = grid.grow(source_chunks, group.shape, axes, most // size)
        return make(grid.grow(group.write_chunks, slab, axes, gather * most // size), slab)

    while route(most).memory > budget:
        if (most := most // 2) < size:
            return None
    wanted = LIMITS.tile_bytes
    if not gather:  # No tile is larger than its task, so tasks that cannot grow must do with less.
        wanted = min(wanted, math.prod(group.write_chunks) * size // 16)
    while route(most).tile_bytes < wanted and most < _total_bytes(group):
        if route(larger := most * 5 // 4 + 1).memory > budget:
            break
        most = larger
    return route(most)


def _growth_order(group: ArrayGroup) -> list[int]:
    """Lists the axes with those between files last, so that a task draws on few files."""
    others = (axis for axis in range(len(group.shape)) if axis not in group.concat_axes)
    return [*group.concat_axes, *others][::-1]


def _total_bytes(group: ArrayGroup) -> int:
    return math.prod(group.shape) * group.item_bytes


def _rereads(source_chunks: Shape, box: Shape, shape: Shape) -> float:
    """Estimates how many tasks read each source chunk, on average."""
    return math.prod(
        1 if b >= n else min((b + g - math.gcd(b, g)) / b, grid.ceil_div(n, b))
        for g, b, n in zip(source_chunks, box, shape, strict=True)
    )


def _check_codec_limit(group: ArrayGroup) -> None:
    for array in group.arrays:
        size = math.prod(array.chunks) * item_bytes(array.dtype)
        if size > _CODEC_LIMIT:
            raise TooLarge(
                f"A chunk of {array.path!r} with shape {array.chunks} takes {format_size(size)}, "
                f"and the codec's limit is {format_size(_CODEC_LIMIT)}.\nChoose smaller chunks."
            )
