"""The memory that dask takes to compute a part of an array, estimated from its graph."""

import collections
import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from beam_io.engine import grid
from beam_io.text import MiB

if TYPE_CHECKING:
    import dask.array

PART_BYTES = 64 * MiB
"""The most of a result that is computed at one time."""
_LEAST = 64 * MiB
_TEMPORARIES = 4
"""What a function allocates inside a chunk is unknown. NumPy's quantiles take three times it."""


def footprint(array: "dask.array.Array") -> int:
    """The peak of the chunks that are held while a part is computed, with temporaries."""
    from dask.blockwise import Blockwise

    graph = array.dask
    facts = {name: layer.collection_annotations for name, layer in graph.layers.items()}
    arrays = {name: own for name, own in facts.items() if own and "chunks" in own}
    held = _TEMPORARIES * max(_bytes(own, own["chunksize"]) for own in arrays.values())
    streams = all(
        isinstance(layer, Blockwise) or not graph.dependencies[name]
        for name, layer in graph.layers.items()
    )
    whole = max(_bytes(own, own["shape"]) for own in arrays.values())
    held += held if streams or 2 * whole <= _LEAST else _peak(_a_part(array), arrays)
    return grid.round_up(max(held, _LEAST), 16 * MiB)


def _bytes(facts: dict[str, Any], shape: tuple[float, ...]) -> int:
    """dask gives NaN for a size that it does not know."""
    return int(math.prod(n if n == n else 1 for n in shape)) * facts["dtype"].itemsize


def _a_part(array: "dask.array.Array") -> "dask.array.Array":
    box = grid.trailing_box(array.shape, PART_BYTES // array.dtype.itemsize)
    return array[
        tuple(slice((n - b) // 2, (n + b) // 2) for n, b in zip(array.shape, box, strict=True))
    ]


def _peak(part: "dask.array.Array", arrays: dict[str, dict[str, Any]]) -> int:
    """Plays the tasks in dask's order. A chunk is held until the last task that needs it."""
    import dask.core
    import dask.order

    results = set(dask.core.flatten(part.__dask_keys__()))
    tasks = dict(part.dask.cull(results))
    needs, users = dask.core.get_deps(tasks)
    waiting = collections.Counter({key: len(own) for key, own in users.items()})
    sizes: dict[Hashable, int] = {}
    held = peak = 0
    for key in sorted(tasks, key=dask.order.order(tasks).__getitem__):
        if (
            isinstance(key, tuple)
            and (own := arrays.get(key[0]))
            and len(key) == len(own["chunks"]) + 1
        ):
            sizes[key] = _bytes(
                own, tuple(c[i] for c, i in zip(own["chunks"], key[1:], strict=True))
            )
        else:  # A piece that a rechunk splits off, or a source's own object.
            sizes[key] = sum(sizes[need] // len(users[need]) for need in needs[key])
        peak = max(peak, held := held + sizes[key])
        waiting.subtract(needs[key])
        held -= sum(sizes[done] for done in (*needs[key], key) if not waiting[done])
    return peak
