"""Estimates from its graph the memory that dask takes to compute a part of an array."""

import collections
from collections.abc import Iterable

from beam_io.engine import grid
from beam_io.netcdf.compute.chunk_graph import REMEMBERED_BYTES, ChunkGraph, Key, Node
from beam_io.text import MiB

PART_BYTES = 64 * MiB
"""The most of a result that is computed at one time."""
_LEAST = 64 * MiB
_TEMPORARIES = 4
"""How many chunks' worth of memory a function may take on one. NumPy's quantiles add three."""


def footprint(graph: ChunkGraph, part: Iterable[Key]) -> int:
    """Returns the most bytes that computing holds, with temporaries, going by a typical part."""
    sizes, shared = [node.size for node in graph.nodes.values()], graph.shared
    held = sum(sizes)
    if held > _LEAST // 2:
        stages = graph.walk(part, past_shared=False), graph.walk(shared)
        held = max(_peak(dict(stage)) for stage in stages)
        held += min(sum(graph.nodes[key].size for key in shared), REMEMBERED_BYTES)
    return grid.round_up(max(held + _TEMPORARIES * max(sizes), _LEAST), 16 * MiB)


def _peak(nodes: dict[Key, Node]) -> int:
    """Returns the most bytes of chunks that are held at once, by simulating dask's order of work.

    A chunk is held until the last of dask's tasks that needs it.
    """
    import dask.order

    waiting = collections.Counter(need for node in nodes.values() for need in node.needs)
    order = dask.order.order({key: (print, *node.needs) for key, node in nodes.items()})
    held = peak = 0
    for key in sorted(nodes, key=order.__getitem__):
        peak = max(peak, held := held + nodes[key].size)
        waiting.subtract(needs := nodes[key].needs)
        held -= sum(nodes[done].size for done in (*needs, key) if not waiting[done])
    return peak
