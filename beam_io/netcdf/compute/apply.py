"""Running a user's function on a dataset without reading it.

The function gets dask arrays. What it only selects from is handed back as the selection it is, and
the rest as graphs that the writing tasks compute. If it needs any values, it runs again on the
dataset itself.
"""

import uuid
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import dask.array
import numpy as np
import xarray as xr

from beam_io.engine import grid
from beam_io.engine.layout import Note
from beam_io.netcdf.cf.times import calendar_of
from beam_io.netcdf.compute.dask_arrays import Computed, blaming
from beam_io.netcdf.inheritance.effects import Effect, Level, effect_on, since_opening
from beam_io.netcdf.inheritance.handing import hand_over, lost_support, settle
from beam_io.netcdf.inheritance.lineage import (
    NOTES,
    Lineage,
    Outline,
    let_steps_copy_attrs,
    lineage_of,
)
from beam_io.netcdf.inheritance.steps_used import may_skip_values, steps_used
from beam_io.netcdf.method import method_of, with_method
from beam_io.netcdf.read import load_limit
from beam_io.netcdf.read.encoding import plain_number
from beam_io.netcdf.read.lazy_variables import Derived, LazyValues, find_selection
from beam_io.quiet import quiet
from beam_io.text import MiB
from beam_io.values import digest

CHUNK_BYTES = 4 * MiB
"""Of dask's chunks. A task computes a whole one to get any part, and each has a fixed cost."""
Function = Callable[[xr.Dataset], object]


def apply(function: Function, token: str, dataset: xr.Dataset, name: str) -> object:
    """`token` identifies the function, and `name` the dataset in messages."""
    earlier, what = method_of(dataset)[1], getattr(function, "__name__", "the function")
    token = digest(earlier, token) if earlier else token
    kept = {k: v for k, v in dataset.encoding.items() if k.startswith("beam_io") or k == "source"}
    unlimited = dataset.encoding.get("unlimited_dims")

    given, outline, support = hand_over(dataset)
    call = _Call(function, _signature(dataset), name, outline)
    result, reason = call.run(given)
    if not isinstance(result, xr.Dataset):
        return result
    result = result.reset_coords(list(_still_support(result, support)))
    # As coordinates, bounds are also dropped by code that keeps all data variables, like `ds.map`.
    if not reason and (lost := support & lost_support(result)):
        result = result.assign(call.kept(given.reset_coords(sorted(support)), lost, result.sizes))
    result.encoding = ({"unlimited_dims": unlimited} if unlimited else {}) | result.encoding | kept
    if reason:
        note = Note(f"Apply ran {what} on loaded values, file by file, as {reason}.")
        result.encoding[NOTES] = (*result.encoding.get(NOTES, ()), note)
    return with_method(result, apply=what, token=token)


def _signature(dataset: xr.Dataset) -> str:
    """A digest of what the dataset selects from its file, and of the values that it holds."""
    parts = []
    for name, variable in sorted(dataset.variables.items(), key=lambda item: str(item[0])):
        if found := find_selection(variable):
            own = digest(found[0].token(), found[1].coding.to_json())
        elif variable.chunks is not None:
            own = variable.data.name
        else:
            values = np.asarray(variable.values)
            own = digest(values.astype(str) if values.dtype.kind in "OT" else values)
        parts.append(digest(str(name), tuple(map(str, variable.dims)), own))
    return digest(*parts)


def _still_support(result: xr.Dataset, support: set[str]) -> Iterator[Hashable]:
    """The coordinates that were data variables before the function, under whatever name."""
    for label in (label for label in result.coords if label not in result.xindexes):
        lineage = lineage_of(result.variables[label])
        if label in support or (lineage and lineage.name in support):
            yield label


@dataclass(frozen=True)
class _Call:
    """The function, as it is applied to one dataset."""

    function: Function
    given: str
    """The signature of the dataset."""
    name: str
    outline: Outline

    def run(self, dataset: xr.Dataset) -> tuple[object, str]:
        """The result, and if that is loaded though the dataset was lazy, the reason."""
        trace = _Trace(dataset)
        result: object
        result, reason = trace.run(self.function)
        effects = trace.effects(_variables(result))
        outline = self._with_steps_used(dataset, _variables(result))
        # Of loaded values, the try on dask serves only to see what the function does to them.
        if result is None or not trace.is_lazy:
            with blaming(self.name), load_limit.computing():
                result = self.function(let_steps_copy_attrs(dataset))
            if isinstance(result, xr.Dataset | xr.DataArray):
                result = result.copy(deep=False)
        else:
            self._defer(_variables(result), trace)
        settle(_variables(result), outline, effects)
        return result, reason if trace.is_lazy else ""

    def _with_steps_used(
        self, dataset: xr.Dataset, result: Mapping[Hashable, xr.Variable]
    ) -> Outline:
        """A period is made of the steps that the function took, which may be fewer than it got."""
        handed = dict(self.outline.handed)
        for dim, steps in handed.items():
            if dim not in dataset.dims or not calendar_of(dates := np.asarray(steps)):
                continue
            reduced = dim not in result or since_opening(result[dim]) > Level.SELECTED
            graphs = (v.data for v in result.values() if v.chunks is not None)
            if reduced and dates.size == dataset.sizes[dim] and any(map(may_skip_values, graphs)):
                used = steps_used(self.function, dataset, dim)
                handed[dim] = dates[used] if used.size else dates
        return replace(self.outline, handed=handed)

    def kept(
        self, dataset: xr.Dataset, names: set[str], sizes: Mapping[Hashable, int]
    ) -> dict[Hashable, xr.Variable]:
        """Those of these variables that the function keeps, if they fit these sizes."""
        trace = _Trace(dataset)
        found: dict[Hashable, xr.Variable] = {
            label: variable
            for label, variable in _variables(trace.run(self.function)[0]).items()
            if label in names
            and all(sizes.get(dim, size) == size for dim, size in variable.sizes.items())
        }
        effects = trace.effects(found)
        self._defer(found, trace)
        settle(found, self.outline, effects)
        return found

    def _defer(self, variables: Mapping[Hashable, xr.Variable], trace: "_Trace") -> None:
        untouched = {v.data.name for v in trace.dataset.variables.values() if v.chunks is not None}
        for label, variable in variables.items():
            if variable.chunks is not None and variable.data.name not in untouched:
                _defer(variable, trace, digest(self.given, str(label)), f"{label!r} of {self.name}")


def _variables(result: object) -> Mapping[Hashable, xr.Variable]:
    if isinstance(result, xr.DataArray):
        return {**result.coords.variables, result.name: result.variable}
    return result.variables if isinstance(result, xr.Dataset) else {}


def _defer(variable: xr.Variable, trace: "_Trace", token: str, what: str) -> None:
    """Puts a lazy array like an opener's in place of a dask array."""
    array = variable.data
    if (selected := trace.selections.get(array.name)) is not None:
        variable.data = selected._data
    elif (computed := Computed.of(array, what)) is not None:
        whole, coding = Derived.of(computed, array.chunksize, token), plain_number(array.dtype)
        variable.data = LazyValues(whole, coding, variable.encoding).as_data()
    else:
        with blaming(what), quiet():
            variable.data = array.compute(scheduler="synchronous")


class _NeedsValues(Exception):
    pass


class _Trace:
    """One run of the function on dask arrays."""

    def __init__(self, dataset: xr.Dataset) -> None:
        self.dataset, self.is_on, self.was_read = dataset, True, False
        self.selections: dict[str, xr.Variable] = {}
        """By name, the dask arrays that are still only a selection of a lazy variable."""
        self._names: dict[Lineage | None, str] = {}
        """Of the dask array that stands for each variable."""
        # Times and text stay as they are, since xarray looks at their values to tell what they are.
        numbers = [
            label
            for label, variable in dataset.variables.items()
            if variable.dtype.kind in "biufc" and variable.size and label not in dataset.xindexes
        ]
        lazy = [label for label in numbers if find_selection(dataset.variables[label])]
        self.is_lazy = bool(lazy) or any(v.chunks is not None for v in dataset.variables.values())
        self._labels = lazy if self.is_lazy else numbers

    def run(self, function: Function) -> tuple[xr.Dataset | xr.DataArray | None, str]:
        """The function's result, or else None and the reason."""
        given = self.dataset.copy()
        for label in self._labels:
            variable = self.dataset.variables[label]
            given.variables[label].data = array = self.array(variable)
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
        """What the graphs of these variables of the result show."""
        return {
            label: effect_on(variable, lineage, self._names.get(lineage))
            for label, variable in variables.items()
            if variable.chunks is not None and (lineage := lineage_of(variable))
        }

    def array(self, variable: xr.Variable) -> dask.array.Array:
        found, ones = find_selection(variable), (1,) * variable.ndim
        variable = xr.Variable(tuple(map(str, range(variable.ndim))), variable._data)
        most, axes = CHUNK_BYTES // variable.dtype.itemsize, reversed(range(variable.ndim))
        chunks = grid.grow((found and found[0].chunks) or ones, variable.shape, axes, most)
        name, meta = f"staged-{uuid.uuid4().hex}", np.empty((0,) * variable.ndim, variable.dtype)
        array = dask.array.from_array(_Values(variable, self), chunks, name, fancy=False, meta=meta)
        return self.selected(array, variable)

    def selected(self, array: dask.array.Array, variable: xr.Variable) -> dask.array.Array:
        self.selections[array.name] = xr.Variable(
            tuple(map(str, range(array.ndim))), variable._data
        )
        return _Selectable.of(array, self)


class _Values:
    """What dask reads from."""

    def __init__(self, variable: xr.Variable, trace: _Trace | None) -> None:
        self.variable, self.trace = variable, trace
        self.shape, self.dtype, self.ndim = variable.shape, variable.dtype, variable.ndim

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        if self.trace is not None and self.trace.is_on:
            self.trace.was_read = True  # The function may catch the exception.
            raise _NeedsValues
        return self.variable[key].values

    def __reduce__(self) -> tuple[object, ...]:
        return _Values, (self.variable, None)


class _Selectable(dask.array.Array):
    """Indexing or transposing it is recorded as a selection from the variable behind it."""

    _trace: _Trace | None = None

    @classmethod
    def of(cls, array: dask.array.Array, trace: _Trace | None) -> Self:
        traced = cls(array.dask, array.name, array.chunks, meta=array._meta)
        traced._trace = trace
        return traced

    def _select(
        self, select: Callable[[xr.Variable], xr.Variable], plain: dask.array.Array
    ) -> dask.array.Array:
        """An assignment to the array gives it another name, and so ends the tracing."""
        if self._trace is None or self.name not in self._trace.selections or not plain.size:
            return plain
        return self._trace.selected(plain, select(self._trace.selections[self.name]))

    def __getitem__(self, key: Any) -> dask.array.Array:
        plain, parts = super().__getitem__(key), key if isinstance(key, tuple) else (key,)
        if not all(map(_is_outer, parts)):
            return plain
        return self._select(lambda variable: variable[key], plain)

    def transpose(self, *axes: Any) -> dask.array.Array:
        order = np.empty((*range(self.ndim),)).transpose(*axes).shape
        names: list[Hashable] = [str(axis) for axis in order]
        return self._select(lambda variable: variable.transpose(*names), super().transpose(*axes))

    def copy(self) -> dask.array.Array:
        return self.of(super().copy(), self._trace)


def _is_outer(key: object) -> bool:
    if isinstance(key, np.ndarray):
        return key.ndim == 1 and key.dtype.kind in "iu"
    return key is Ellipsis or (
        isinstance(key, slice | int | np.integer) and not isinstance(key, bool)
    )
