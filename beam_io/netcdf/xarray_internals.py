"""Every use of xarray's private names. tests/netcdf/test_internals.py checks each of them.

xarray has no public way to ask what a lazy variable would read, and its public ways to do the rest
load the values or take longer than all else in opening a small file.
"""

import copy
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.coding.times import decode_cf_datetime
from xarray.conventions import decode_cf_variables
from xarray.core import indexing
from xarray.core.indexes import create_default_index_implicit

Key = int | slice | np.ndarray
"""What is selected along one axis."""


class OuterIndexedArray(BackendArray):
    """An array that xarray indexes lazily. A subclass has `shape`, `dtype` and `read_outer`."""

    shape: tuple[int, ...]

    def read_outer(self, key: tuple[Key, ...]) -> np.ndarray:
        """Returns the values that `key` selects, along each axis independently of the others."""
        raise NotImplementedError

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.OUTER, self.read_outer
        )

    def as_lazy_data(self) -> Any:
        """Returns data for a variable, which defers all indexing until values are needed."""
        return indexing.LazilyIndexedArray(self)

    def as_opened_data(self) -> Any:
        """Returns lazy data that, like `open_dataset`'s, keeps what it loads and can be changed."""
        return _as_opened(self.as_lazy_data())


class UnreadResult(indexing.ExplicitlyIndexedNDArrayMixin):
    """Lazy data that stands in for the NumPy array which arithmetic would have made.

    Copies and selections of an opened variable each load their own values. Those of a NumPy array
    share its memory, so a change to one shows in the others. Here they are all loaded together.
    """

    def __init__(self, array: Any, base: "UnreadResult | None" = None) -> None:
        self.array, self._base = array, base
        self._views: weakref.WeakKeyDictionary[UnreadResult, Callable[[Any], Any]]
        self._views = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[object, ...]:
        return UnreadResult, (self.array,)

    def __deepcopy__(self, memo: dict[int, object]) -> "UnreadResult":
        return UnreadResult(copy.deepcopy(self.array, memo) if self._is_loaded else self.array)

    @property
    def _is_loaded(self) -> bool:
        return isinstance(self.array, indexing.NumpyIndexingAdapter)

    def _loaded(self) -> Any:
        if self._base is not None:
            self._base._loaded()
        elif not self._is_loaded:
            self._hold(self.array.get_duck_array())
        return self.array

    def _hold(self, values: np.ndarray) -> None:
        self.array, self._base = indexing.NumpyIndexingAdapter(np.asarray(values)), None
        while self._views:
            view, take = self._views.popitem()
            view._hold(take(self.array))

    def _view(self, take: Callable[[Any], Any]) -> Any:
        if self._is_loaded:
            return take(self.array)
        self._views[view := UnreadResult(take(self.array), self)] = take
        return view

    def get_duck_array(self) -> Any:
        return self._loaded().get_duck_array()

    def transpose(self, order: Any) -> Any:
        return self._view(lambda array: array.transpose(order))

    def __getitem__(self, indexer: Any) -> Any:
        return self._view(lambda array: array[indexer])

    def _oindex_get(self, indexer: Any) -> Any:
        return self._view(lambda array: array.oindex[indexer])

    def _vindex_get(self, indexer: Any) -> Any:
        return self._view(lambda array: array.vindex[indexer])

    def __setitem__(self, indexer: Any, value: Any) -> None:
        self._loaded()[indexer] = value

    def _oindex_set(self, indexer: Any, value: Any) -> None:
        self._loaded().oindex[indexer] = value

    def _vindex_set(self, indexer: Any, value: Any) -> None:
        self._loaded().vindex[indexer] = value


def count_as_loaded(variable: xr.Variable) -> None:
    """Makes an opened, unread variable share its values with later copies, as if it were loaded."""
    cache: Any = variable._data
    if type(cache) is indexing.MemoryCachedArray and not isinstance(cache.array, UnreadResult):
        cache.array = UnreadResult(_unheld(cache))


def overwrite_unread(variable: xr.Variable, values: OuterIndexedArray) -> bool:
    """Gives an unread variable these values, as an operator like `-=` would.

    It returns False, and does nothing, if the variable shares only some of its data with another.
    """
    count_as_loaded(variable)
    data: Any = variable._data
    result = data.array if type(data) is indexing.MemoryCachedArray else data
    if not isinstance(result, UnreadResult):
        variable.data = UnreadResult(values.as_lazy_data())
    elif result._base is not None or result._views:
        return False
    else:
        result.array = values.as_lazy_data()
    return True


def read_in_parts(variable: xr.Variable) -> None:
    """Lets each selection from an `UnreadResult` load alone, once no step is left to change it."""
    variable.data = _unheld(variable._data)


def _unheld(data: Any) -> Any:
    while type(data) in _HOLDERS:
        data = data.array
    return data


_HOLDERS = (indexing.MemoryCachedArray, indexing.CopyOnWriteArray, UnreadResult)
"""The wrappers that only keep what another array loads."""


class PendingRead(NamedTuple):
    """The indexing that xarray will apply to an array once a lazy variable is loaded."""

    array: object
    key: tuple[Any, ...]
    vectorized: bool
    """Whether `key` holds index arrays that broadcast together, as after a transposition."""


def pending_read(variable: xr.Variable) -> PendingRead | None:
    """Returns what the variable would read, or None if it is loaded or does more than index."""
    data = _unheld(variable._data)
    vectorized = type(data) is indexing.LazilyVectorizedIndexedArray
    if vectorized or type(data) is indexing.LazilyIndexedArray:
        return PendingRead(data.array, data.key.tuple, vectorized)
    return None


def innermost_array(variable: xr.Variable) -> object:
    """Returns the array behind all of xarray's wrappers, without loading it."""
    data: Any = variable._data
    while isinstance(data, indexing.ExplicitlyIndexed) and hasattr(data, "array"):
        data = data.array
    return data


def share_data(variable: xr.Variable, other: xr.Variable) -> None:
    """Gives `variable` the data of `other` unread. The public `other.data` would load it."""
    variable.data = other._data


def set_attrs_object(variable: xr.Variable, attrs: dict[Any, Any]) -> None:
    """Makes this very object the attributes. The public setter copies it into a plain dict."""
    variable._attrs = attrs


def with_scalar_coords(dataset: xr.Dataset, scalars: Mapping[str, xr.Variable]) -> xr.Dataset:
    """Returns a copy with these new scalar coordinates. `assign_coords` would align it first."""
    variables = dict(dataset._variables)
    variables.update(scalars.items())
    return dataset._replace(variables, coord_names={*dataset._coord_names, *scalars})


class DatasetParts(NamedTuple):
    """What a dataset is made of, without its indexes."""

    variables: Mapping[Any, xr.Variable]
    coords: Collection[Hashable]
    attrs: Mapping[Any, object]


def decode_variables(
    variables: Mapping[str, xr.Variable], attrs: Mapping[str, object], **decoders: Any
) -> DatasetParts:
    """Decodes variables as `open_dataset` does, and puts the coordinates last as it does.

    The public ways also build a dataset, which takes longer than the decoding.
    """
    decoded, attrs, named = decode_cf_variables(dict(variables), dict(attrs), **decoders)
    coords = {name for name, own in decoded.items() if name in named or own.dims == (name,)}
    ordered = {name: decoded[name] for name in sorted(decoded, key=coords.__contains__)}
    dims = {dim for own in decoded.values() for dim in own.dims}
    return DatasetParts(ordered, coords | (dims & decoded.keys()), attrs)


def opened_dataset(parts: DatasetParts) -> xr.Dataset:
    """Makes a dataset as `open_dataset` does from a backend's, but without aligning anything.

    It has the default indexes. Its other variables keep what is loaded, and can be changed in
    place. It takes over the given variables.
    """
    given = parts.variables
    coords = {*parts.coords, *(dim for own in given.values() for dim in own.dims if dim in given)}
    variables: dict[Hashable, xr.Variable] = {}
    indexes: dict[Hashable, xr.Index] = {}
    for name in sorted(given, key=coords.__contains__):
        if (variable := given[name]).dims == (name,):
            index, made = create_default_index_implicit(variable, given)
            variables.update(made)
            indexes |= dict.fromkeys(made, index)
        elif name not in indexes:
            if isinstance(variable, xr.IndexVariable):
                variable = variable.to_base_variable()
            variable._data = _as_opened(variable._data)
            variables[name] = variable
    return xr.Dataset._construct_direct(variables, coords, None, dict(parts.attrs), indexes)


def _as_opened(data: Any) -> Any:
    return indexing.MemoryCachedArray(indexing.CopyOnWriteArray(data))


def decode_times(numbers: np.ndarray, units: str, calendar: str) -> np.ndarray:
    """Decodes times as `open_dataset` does. The public coder decodes twice, to learn the type."""
    return np.asarray(decode_cf_datetime(numbers, units, calendar))
