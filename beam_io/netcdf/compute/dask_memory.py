"""Estimates from its graph the memory that dask takes to compute a part of an array."""

import collections
import math
from collections.abc import Hashable
from typing import TYPE_CHECKING

from beam_io.engine import grid
from beam_io.text import MiB

if TYPE_CHECKING:
    import dask.array

    from beam_io.netcdf.compute.dask_internals import LayerArray

PART_BYTES = 64 * MiB
"""The most of a result that is computed at one time."""
_LEAST = 64 * MiB
_TEMPORARIES = 4
"""How many chunks' worth of memory a function may take on one. NumPy's quantiles add three."""


def footprint(array: "dask.array.Array") -> int:
    """Returns the most bytes that computing one part of the array holds, with temporaries."""
    from beam_io.netcdf.compute.dask_internals import is_chunkwise, layer_arrays

    arrays = layer_arrays(array)
    held = _TEMPORARIES * max(_bytes(own, own.chunksize) for own in arrays.values())
    whole = max(_bytes(own, own.shape) for own in arrays.values())
    held += (
        held if is_chunkwise(array) or 2 * whole <= _LEAST else _peak(_middle_part(array), arrays)
    )
    return grid.round_up(max(held, _LEAST), 16 * MiB)


def _bytes(array: "LayerArray", shape: tuple[float, ...]) -> int:
    """Returns the size of a box of the array.

    A length that dask does not know (NaN) counts as 1.
    """
    return int(math.prod(n if n == n else 1 for n in shape)) * array.dtype.itemsize


def _middle_part(array: "dask.array.Array") -> "dask.array.Array":
    """Returns a part of the size that is computed at once, from the middle, as a typical one."""
    box = grid.trailing_box(array.shape, PART_BYTES // array.dtype.itemsize)
    return array[
        tuple(slice((n - b) // 2, (n + b) // 2) for n, b in zip(array.shape, box, strict=True))
    ]


def _peak(part: "dask.array.Array", arrays: dict[str, "LayerArray"]) -> int:
    """Returns the most bytes of chunks that are held at once, by simulating dask's order of work.

    A chunk is held until the last of dask's tasks that needs it.
    """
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
            and len(key) == len(own.chunks) + 1
        ):
            sizes[key] = _bytes(own, tuple(c[i] for c, i in zip(own.chunks, key[1:], strict=True)))
        else:  # Part of a chunk that a rechunk splits off, or the object that is read.
            sizes[key] = sum(sizes[need] // len(users[need]) for need in needs[key])
        peak = max(peak, held := held + sizes[key])
        waiting.subtract(needs[key])
        held -= sum(sizes[done] for done in (*needs[key], key) if not waiting[done])
    return peak
