"""Runs a user's function on dask arrays in place of its variables, to see what it does unread."""

import collections
import itertools
import math
import uuid
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any

import dask.array
import dask.core
import numpy as np
import xarray as xr

from beam_io.engine import grid
from beam_io.engine.budget import check_room
from beam_io.engine.grid import Region
from beam_io.engine.lazy_arrays import InMemory, Joined, LazyArray
from beam_io.limits import LIMITS
from beam_io.netcdf.compute.chunk_graph import NODE_BYTES, Read
from beam_io.netcdf.compute.dask_internals import (
    TRACED,
    Select,
    WatchedArray,
    is_indexing,
    layer_arrays,
)
from beam_io.netcdf.inheritance.effects import Effect, effect_on
from beam_io.netcdf.inheritance.lineage import (
    Lineage,
    let_steps_copy_attrs,
    lineage_of,
)
from beam_io.netcdf.read.lazy_variables import ArraySelection, Derived, find_selection
from beam_io.text import count

_STAND_IN = "each-step-"
_LAYERS = 4
"""The least that a function is taken to make of each chunk, before its graph is there to count."""
_MANY_CHUNKS, _MOST_GROWTH = 2**13, 8
"""An array that would have more chunks gets larger ones, by up to this factor."""
Function = Callable[..., object]
"""A user's function of a dataset, and of any further datasets."""


class _NeedsValues(Exception):
    """The function has tried to read values during a trace."""


class Trace:
    """One run of a function on dask arrays that stand for a dataset's numeric variables."""

    def __init__(self, dataset: xr.Dataset, others: Sequence[xr.Dataset] = ()) -> None:
        self.dataset, self.others, self.is_on, self.was_read = dataset, others, True, False
        self.selections: dict[str, xr.Variable] = {}
        """The variable that equals each dask array which is only a selection, by array name."""
        self._names: dict[Lineage | None, str] = {}
        """The name of the dask array that stands for each variable, by its lineage."""
        numbers = _numeric(dataset)
        lazy = [label for label in numbers if find_selection(dataset.variables[label])]
        self.is_lazy = bool(lazy) or any(v.chunks is not None for v in dataset.variables.values())
        """Whether the dataset has any variable that is not loaded yet."""
        self._labels = lazy if self.is_lazy else numbers

    def run(self, function: Function) -> tuple[xr.Dataset | xr.DataArray | None, str]:
        """Returns the function's result and "", or else None and the reason why it failed.

        The further arguments are dask arrays too, since indexing them by time would otherwise make
        arrays of the dataset's size. If that fails, the function gets them as they are.
        """
        result, reason = self._run(function, [self._with_dask(o, _numeric(o)) for o in self.others])
        if result is None and self.others and not self.was_read:
            return self._run(function, copies_for_step(self.others))
        return result, reason

    def _run(
        self, function: Function, others: Sequence[xr.Dataset]
    ) -> tuple[xr.Dataset | xr.DataArray | None, str]:
        # xarray compares the coordinates of two datasets, for which it must read them.
        guarded = self.dataset.data_vars if others else self.dataset.variables
        given, self.is_on = self._with_dask(self.dataset, self._labels, guarded), True
        try:
            result = function(given, *others)
        except Exception as error:
            failed = f"dask cannot run it ({type(error).__name__})"
            return None, "it needs values" if self.was_read else failed
        finally:
            self.is_on = False
        if self.was_read or not isinstance(result, xr.Dataset | xr.DataArray):
            return None, "it needs values"
        return result.copy(deep=False), ""

    def effects(self, variables: Mapping[Hashable, xr.Variable]) -> dict[Hashable, Effect]:
        """Returns what the function did to each of these result variables, as its graph shows."""
        return {
            label: effect_on(variable, lineage, self._names.get(lineage))
            for label, variable in variables.items()
            if variable.chunks is not None and (lineage := lineage_of(variable))
        }

    def _with_dask(
        self, dataset: xr.Dataset, labels: Iterable[Hashable], guarded: Container[Hashable] = ()
    ) -> xr.Dataset:
        """Returns a copy with dask arrays for these variables. The `guarded` cannot be read yet."""
        given = dataset.copy()
        for label in labels:
            variable = dataset.variables[label]
            array = _as_dask(variable, self._refuse_read if label in guarded else None)
            given.variables[label].data = self._watched(array, variable)
            self._names[lineage_of(variable)] = array.name
        # The function must not change what a second try gets.
        return let_steps_copy_attrs(given.copy(deep=True))

    def _refuse_read(self) -> None:
        if self.is_on:
            self.was_read = True  # The function may catch the exception.
            raise _NeedsValues

    def _watched(self, array: dask.array.Array, variable: xr.Variable) -> dask.array.Array:
        """Records that `array` has the values of `variable`, and watches for selections from it."""
        self.selections[array.name] = _bare(variable)
        return WatchedArray.of(array, self._on_selection)

    def _on_selection(
        self, name: str, result: dask.array.Array, select: Select
    ) -> dask.array.Array:
        """Makes the same selection from the variable behind the dask array of that name.

        An assignment to an array gives it another name, and so ends its tracing.
        """
        if name not in self.selections or not result.size:
            return result
        return self._watched(result, select(self.selections[name]))


def copies_for_step(datasets: Iterable[xr.Dataset]) -> list[xr.Dataset]:
    """Returns copies of a function's further arguments, which it may change as it likes."""
    return [let_steps_copy_attrs(dataset.copy(deep=True)) for dataset in datasets]


def _numeric(dataset: xr.Dataset) -> list[Hashable]:
    """Names the variables that dask arrays can stand for.

    Times and text stay as they are, since xarray looks at their values to tell what they are.
    """
    return [
        label
        for label, variable in dataset.variables.items()
        if variable.dtype.kind in "biufc" and variable.size and variable.chunks is None
        if label not in dataset.xindexes
    ]


def _as_dask(variable: xr.Variable, guard: Callable[[], None] | None) -> dask.array.Array:
    """Returns a dask array of the variable, each of whose chunks holds only what it reads."""
    found = find_selection(variable)
    values = found[0] if found else InMemory.of(np.asarray(variable.values))
    edges, name = _chunk_edges(values, variable.dtype.itemsize), f"{TRACED}-{uuid.uuid4().hex}"
    number, tasks = math.prod(len(own) - 1 for own in edges), {}
    check_room(f"Planning a function of {count(number, 'chunk')}", number * _LAYERS * NODE_BYTES)
    for chunk in itertools.product(*(list(enumerate(itertools.pairwise(own))) for own in edges)):
        read = Read(values.cut(tuple(span for _, span in chunk)), found and found[1].coding, guard)
        tasks[name, *(at for at, _ in chunk)] = (read,)
    chunks = tuple(tuple(np.diff(own).tolist()) for own in edges)
    return dask.array.Array(tasks, name, chunks, meta=np.empty((0,) * len(edges), variable.dtype))


def _bare(variable: xr.Variable) -> xr.Variable:
    """Returns a variable with the same unread data, numbered dimensions and no metadata."""
    bare = variable.to_base_variable()
    bare.dims, bare.attrs, bare.encoding = tuple(map(str, range(variable.ndim))), {}, {}
    return bare


def _chunk_edges(values: LazyArray, item_bytes: int) -> list[list[int]]:
    """Returns the borders of dask's chunks along each axis, which hold whole chunks of the files.

    Where files are joined, the chunks start anew in each, and so stay as they are when more come.
    """
    parts = _joined_parts(values)
    shape = values.shape
    least = (isinstance(values, ArraySelection) and values.chunks) or (1,) * len(shape)
    most, axes = LIMITS.dask_chunk_bytes // item_bytes, range(len(shape))[::-1]
    largest = _MOST_GROWTH * most
    while most < largest and math.prod(shape) > _MANY_CHUNKS * most:
        most *= 2
    joined = [axis for axis in axes if any(region[axis][0] for region, _ in parts)]
    box = list(grid.grow(least, values.shape, (a for a in axes if a not in joined), most))
    for axis in joined:
        box[axis] *= max(most // math.prod(box), 1)
    edges = []
    for axis, (size, step) in enumerate(zip(values.shape, box, strict=True)):
        borders = sorted({0, size, *(region[axis][0] for region, _ in parts)})
        own = [0]
        for start, stop in itertools.pairwise(borders):
            (even,) = grid.grow((least[axis],), (stop - start,), (0,), step)
            for edge in (*range(start + even, stop, even), stop):
                if len(own) > 1 and edge - own[-2] <= step:
                    own.pop()  # Small files share a chunk.
                own.append(edge)
        edges.append(own)
    return edges


def _joined_parts(values: LazyArray) -> Sequence[tuple[Region, LazyArray]]:
    """Returns the files' parts of an array that is all of several joined, and else none."""
    if not (isinstance(values, Derived) and isinstance(joined := values.values, Joined)):
        return ()
    is_whole = values.shape == joined.shape and values.axes == tuple(range(len(joined.shape)))
    return joined.parts if is_whole else ()


def may_skip_values(array: dask.array.Array) -> bool:
    """Returns whether the graph uses less than all of some array in it.

    Indexing alone does not count, since `resample` takes a whole array in parts.
    """
    graph, taken = array.dask, collections.defaultdict[str, float](int)
    sizes = {name: math.prod(own.shape) for name, own in layer_arrays(array).items()}
    for name, size in sizes.items():
        for source in graph.dependencies[name] & sizes.keys():
            taken[source] += size if is_indexing(name) else sizes[source]
    return any(size < sizes[source] for source, size in taken.items())


def steps_used(
    function: Callable[..., Any], dataset: xr.Dataset, dim: Hashable, others: Sequence[xr.Dataset]
) -> np.ndarray:
    """Returns the positions along `dim` that the function's result depends on.

    The function runs on stand-ins with a chunk for each step, and dask says which chunks it would
    need.
    """
    given = dataset.copy()
    for number, variable in enumerate(given.data_vars.variables.values()):
        if dim in variable.dims and variable.dtype.kind in "biufc":
            chunks = tuple(1 if own == dim else -1 for own in variable.dims)
            name = f"{_STAND_IN}{number}"
            variable.data = dask.array.zeros(
                variable.shape, dtype=variable.dtype, chunks=chunks, name=name
            )
    result = function(given, *(other.chunk() for other in others))
    fields = result.data_vars.values() if isinstance(result, xr.Dataset) else [result]
    arrays = [field.data for field in fields if field.chunks is not None]
    needed = (a.dask.cull(set(dask.core.flatten(a.__dask_keys__()))) for a in arrays)
    keys = (key for graph in needed for key in graph if isinstance(key, tuple))
    return np.unique([sum(key[1:]) for key in keys if str(key[0]).startswith(_STAND_IN)]).astype(
        int
    )
