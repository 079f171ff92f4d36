"""Runs a user's function on dask arrays in place of its variables, to see what it does unread."""

import collections
import math
import uuid
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import dask.array
import dask.core
import numpy as np
import xarray as xr

from beam_io.engine import grid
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
from beam_io.netcdf.read.lazy_variables import (
    find_selection,
)
from beam_io.text import MiB

_STAND_IN = "each-step-"
CHUNK_BYTES = 4 * MiB
"""The size of dask's chunks.

A task computes a whole one to get any part, and each has a fixed cost.
"""
Function = Callable[[xr.Dataset], object]


class _NeedsValues(Exception):
    """The function has tried to read values during a trace."""


class Trace:
    """One run of a function on dask arrays that stand for a dataset's numeric variables."""

    def __init__(self, dataset: xr.Dataset) -> None:
        self.dataset, self.is_on, self.was_read = dataset, True, False
        self.selections: dict[str, xr.Variable] = {}
        """The variable that equals each dask array which is only a selection, by array name."""
        self._names: dict[Lineage | None, str] = {}
        """The name of the dask array that stands for each variable, by its lineage."""
        # Times and text stay as they are, since xarray looks at their values to tell what they are.
        numbers = [
            label
            for label, variable in dataset.variables.items()
            if variable.dtype.kind in "biufc" and variable.size and label not in dataset.xindexes
        ]
        lazy = [label for label in numbers if find_selection(dataset.variables[label])]
        self.is_lazy = bool(lazy) or any(v.chunks is not None for v in dataset.variables.values())
        """Whether the dataset has any variable that is not loaded yet."""
        self._labels = lazy if self.is_lazy else numbers

    def run(self, function: Function) -> tuple[xr.Dataset | xr.DataArray | None, str]:
        """Returns the function's result and "", or else None and the reason why it failed."""
        given = self.dataset.copy()
        for label in self._labels:
            variable = self.dataset.variables[label]
            given.variables[label].data = array = self._as_dask(variable)
            self._names[lineage_of(variable)] = array.name
        try:
            # It must not change what a second try gets.
            result = function(let_steps_copy_attrs(given.copy(deep=True)))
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

    def _as_dask(self, variable: xr.Variable) -> dask.array.Array:
        """Returns a watched dask array for the variable, in chunks grown from those of its file."""
        found, ones = find_selection(variable), (1,) * variable.ndim
        variable = _bare(variable)
        most, axes = CHUNK_BYTES // variable.dtype.itemsize, reversed(range(variable.ndim))
        chunks = grid.grow((found and found[0].chunks) or ones, variable.shape, axes, most)
        name, meta = f"{TRACED}-{uuid.uuid4().hex}", np.empty((0,) * variable.ndim, variable.dtype)
        array = dask.array.from_array(
            _TracedValues(variable, self), chunks, name, fancy=False, meta=meta
        )
        return self._watched(array, variable)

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


def _bare(variable: xr.Variable) -> xr.Variable:
    """Returns a variable with the same unread data, numbered dimensions and no metadata."""
    bare = variable.to_base_variable()
    bare.dims, bare.attrs, bare.encoding = tuple(map(str, range(variable.ndim))), {}, {}
    return bare


class _TracedValues:
    """The array that dask reads a variable from.

    It refuses to be read while its trace is running.
    """

    def __init__(self, variable: xr.Variable, trace: Trace | None) -> None:
        self.variable, self.trace = variable, trace
        self.shape, self.dtype, self.ndim = variable.shape, variable.dtype, variable.ndim

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        if self.trace is not None and self.trace.is_on:
            self.trace.was_read = True  # The function may catch the exception.
            raise _NeedsValues
        return self.variable[key].values

    def __reduce__(self) -> tuple[object, ...]:
        return _TracedValues, (self.variable, None)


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
    function: Callable[[xr.Dataset], Any], dataset: xr.Dataset, dim: Hashable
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
    result = function(given)
    fields = result.data_vars.values() if isinstance(result, xr.Dataset) else [result]
    arrays = [field.data for field in fields if field.chunks is not None]
    needed = (a.dask.cull(set(dask.core.flatten(a.__dask_keys__()))) for a in arrays)
    keys = (key for graph in needed for key in graph if isinstance(key, tuple))
    return np.unique([sum(key[1:]) for key in keys if str(key[0]).startswith(_STAND_IN)]).astype(
        int
    )
