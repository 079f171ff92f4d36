"""Every use of dask beyond its public interface. tests/netcdf/test_internals.py checks each.

dask does not promise how it names and annotates the layers of a graph, nor that its `Array` can be
subclassed. Importing this module imports dask, which a plain copy must not do.
"""

import collections
import functools
import math
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple, Self

import dask.array
import dask.core
import numpy as np
import xarray as xr
from dask.array.utils import meta_from_array
from dask.utils import key_split

from beam_io.netcdf.compute.chunk_graph import ChunkGraph, Key, Node, Read, node_for

TRACED = "traced"
"""The start of the names of the dask arrays that `Apply` puts in place of variables."""
_READS = (TRACED, "xarray", "open_dataset", "from-zarr")
_ONLY_READS = ("open_dataset", "original", "xarray", "getitem", "transpose", "rechunk")
_CONSTANTS = ("array", "full_like", "zeros_like")
_MOVES = (
    *("getitem", "transpose", "rechunk", "concatenate", "stack", "reshape", "broadcast_to"),
    *("vindex", "shuffle", "take", "copy", "overlap", "sliding_window_view", "squeeze"),
)
_ADJUSTS = ("where", "clip", "maximum", "minimum", "fmax", "fmin", "round", "around", "astype")
_SUMMARIES = {
    **dict.fromkeys(("mean_chunk", "mean_combine", "mean_agg"), "mean"),
    **dict.fromkeys(("max", "chunk_max", "nanmax_skip"), "maximum"),
    **dict.fromkeys(("min", "chunk_min", "nanmin_skip"), "minimum"),
    **dict.fromkeys(("median", "nanmedian"), "median"),
    **dict.fromkeys(("quantile", "nanquantile", "custom_quantile", "custom_nanquantile"), "other"),
    # xarray leaves `groupby` and `resample` to flox, if that is installed.
    **{
        f"groupby_{skips}{name}": method
        for name, method in (("mean", "mean"), ("max", "maximum"), ("min", "minimum"))
        for skips in ("", "nan")
    },
    **dict.fromkeys(("groupby_median", "groupby_nanmedian"), "median"),
    **dict.fromkeys(("groupby_quantile", "groupby_nanquantile"), "other"),
}


class Operation(NamedTuple):
    """What one layer of a graph does, as far as its name tells."""

    kind: Literal["read", "constant", "move", "adjust", "summary", "unknown"]
    inputs: Collection[str] = ()
    """The layers whose values go into those of a move, an adjustment or a summary."""
    method: str = ""
    """The word that CF's `cell_methods` has for a summary."""


def operation_of(array: dask.array.Array, layer: str) -> Operation:
    """Classifies one layer of the array's graph by its name."""
    label, inputs = key_split(layer).removeprefix("original-"), array.dask.dependencies[layer]
    word = label.partition("-")[0]
    if label.startswith(_READS):
        return Operation("read")
    if word in _CONSTANTS:
        return Operation("constant")
    if word == "where" and hasattr(own := array.dask.layers[layer], "indices"):
        # The condition decides which values are taken, and gives none itself.
        inputs = [name for name, axes in own.indices[1:] if axes is not None]
    if word in _SUMMARIES:
        return Operation("summary", inputs, _SUMMARIES[word])
    if word in _MOVES + _ADJUSTS:
        return Operation("move" if word in _MOVES else "adjust", inputs)
    return Operation("unknown")


def is_indexing(layer: str) -> bool:
    return layer.startswith("getitem")


def only_reads(array: dask.array.Array) -> bool:
    """Guesses from the names of its layers whether the graph reads values and computes nothing."""
    return all(name.startswith(_ONLY_READS) for name in array.dask.layers)


class LayerArray(NamedTuple):
    """The array that one layer of a graph makes. A size that dask does not know is NaN."""

    shape: tuple[float, ...]
    dtype: np.dtype
    chunks: tuple[tuple[float, ...], ...]
    chunksize: tuple[float, ...]


def layer_arrays(array: dask.array.Array) -> dict[str, LayerArray]:
    """Returns the array that each layer of the graph makes, for the layers that make one."""
    return {
        name: LayerArray(*(facts[key] for key in LayerArray._fields))
        for name, layer in array.dask.layers.items()
        if "chunks" in (facts := layer.collection_annotations or {})
    }


def count_tasks(array: dask.array.Array) -> int:
    """Counts the tasks in the array's graph, without making those that dask has yet to make."""
    return sum(map(len, array.dask.layers.values()))


def nodes_of(array: dask.array.Array) -> dict[Key, Node]:
    """Returns dask's tasks for the array, each with what it needs and the size of its result."""
    tasks: dict[Any, Any] = dict(array.dask)
    graph = ChunkGraph({key: _node(tasks, key) for key in tasks})
    nodes = dict(graph.walk(dask.core.flatten(array.__dask_keys__())))
    users = collections.Counter(need for node in nodes.values() for need in node.needs)
    arrays = layer_arrays(array)
    for key, node in nodes.items():
        # What is no chunk is part of one that a rechunk splits off, or the object that is read.
        parts = (nodes[need].size // users[need] for need in node.needs)
        size = node.size or _chunk_bytes(key, arrays) or max(parts, default=0)
        nodes[key] = node._replace(task=_quicker(key, node, arrays), size=size)
    return nodes


def _node(tasks: Mapping[Any, Any], key: Any) -> Node:
    """Returns one task as a node. Values that the graph holds become reads, which can travel."""
    task = tasks[key]
    if type(task) is tuple and task and isinstance(task[0], Read):
        return Node(replace(task[0], guard=None), (), 0)
    if type(values := getattr(task, "value", task)) is np.ndarray and values.ndim:
        return node_for(values)
    needs = getattr(task, "dependencies", None)
    return Node(task, tuple(dask.core.get_dependencies(tasks, key) if needs is None else needs), 0)


def _quicker(key: Key, node: Node, arrays: Mapping[str, LayerArray]) -> Any:
    """Returns a task that gives the very same values, and sooner if it is part of a short sum.

    A rolling window makes two such sums, which as dask runs them take a third of its time.
    """
    if len(node.needs) != 1 or not (isinstance(key, tuple) and str(key[0]).startswith("sum-")):
        return node.task
    function = getattr(node.task, "func", None)
    if isinstance(function, functools.partial) and function.func is np.sum:
        given = function.keywords | node.task.kwargs
        if given.keys() == {"axis", "dtype", "keepdims"} and isinstance(given["axis"], tuple):
            return functools.partial(_sum, **given), *node.needs
    shape = _chunk_shape(key, arrays)
    # dask caches each argument, and a key for every chunk would pin the freed graph's memory.
    if key_split(key[0]) == "sum-aggregate" and shape and not np.isnan(shape).any():
        # It would add up a single partial sum.
        return operator.methodcaller("reshape", shape), *node.needs
    return node.task


def _sum(values: np.ndarray, axis: tuple[int, ...], dtype: np.dtype, keepdims: Any) -> np.ndarray:
    """Is `np.sum`, but counts a few booleans in bytes, and not each as a 64-bit integer."""
    counts = type(values) is np.ndarray and values.dtype == bool and np.dtype(dtype).kind in "iu"
    if counts and math.prod(values.shape[at] for at in axis) < 2**8:
        return values.view(np.uint8).sum(axis, np.uint8, keepdims=keepdims).astype(dtype)
    return np.sum(values, axis, dtype, keepdims=keepdims)


def _chunk_shape(key: Key, arrays: Mapping[str, LayerArray]) -> tuple[float, ...] | None:
    """Returns the shape of the chunk with this key, or None if the key is no chunk's."""
    own = arrays.get(key[0]) if isinstance(key, tuple) else None
    if own is None or len(key) != len(own.chunks) + 1:
        return None
    return tuple(sizes[at] for sizes, at in zip(own.chunks, key[1:], strict=True))


def _chunk_bytes(key: Key, arrays: Mapping[str, LayerArray]) -> int:
    """Returns the size of the chunk with this key, or 0 if it is none. An unknown length is 1."""
    if (shape := _chunk_shape(key, arrays)) is None:
        return 0
    return int(math.prod(n if n == n else 1 for n in shape)) * arrays[key[0]].dtype.itemsize


Select = Callable[[xr.Variable], xr.Variable]
"""Repeats a selection on a variable whose dimensions are named "0", "1" and so on."""
Watcher = Callable[[str, dask.array.Array, Select], dask.array.Array]
"""Takes an array's name, a selection from it and its `Select`, and returns the array to use."""


class WatchedArray(dask.array.Array):
    """A dask array that tells its watcher whenever it is indexed or transposed."""

    _watcher: Watcher | None = None

    @classmethod
    def of(cls, array: dask.array.Array, watcher: Watcher | None) -> Self:
        watched = cls(array.dask, array.name, array.chunks, meta=meta_from_array(array))
        watched._watcher = watcher
        return watched

    def _report(self, result: dask.array.Array, select: Select) -> dask.array.Array:
        return result if self._watcher is None else self._watcher(self.name, result, select)

    def __getitem__(self, key: Any) -> dask.array.Array:
        result, parts = super().__getitem__(key), key if isinstance(key, tuple) else (key,)
        if not all(map(_is_outer, parts)):
            return result
        return self._report(result, lambda variable: variable[key])

    def transpose(self, *axes: Any) -> dask.array.Array:
        # NumPy reads the arguments, on an empty array whose sizes are the numbers of its axes.
        order = np.empty((*range(self.ndim),)).transpose(*axes).shape
        dims = [str(axis) for axis in order]
        return self._report(super().transpose(*axes), lambda variable: variable.transpose(*dims))

    def copy(self) -> dask.array.Array:
        return self.of(super().copy(), self._watcher)


def _is_outer(key: object) -> bool:
    """Returns whether this part of an index selects along its own axis alone."""
    if isinstance(key, np.ndarray):
        return key.ndim == 1 and key.dtype.kind in "iu"
    return key is Ellipsis or (
        isinstance(key, slice | int | np.integer) and not isinstance(key, bool)
    )
