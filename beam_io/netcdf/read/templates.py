"""Decodes a header once for all the files that have it.

Most files of an archive differ only in their times, their global attributes and the values that are
not yet read. The dataset of such a file is a copy of another's, with those put in.
"""

import io
import pickle
import types
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import xarray as xr

from beam_io.hdf5.recent import Recent
from beam_io.netcdf.cf.coding import PACKING
from beam_io.netcdf.cf.times import canonical, scale
from beam_io.netcdf.read import stored_numbers
from beam_io.netcdf.read.contents import Contents
from beam_io.netcdf.xarray_internals import decode_times, replace_indexes
from beam_io.quiet import quiet
from beam_io.storage.source import Source

_MOST_STEPS = 2**18
"""The longest axis for which a template is made, since it holds several copies of each."""
_SHARED = (type, types.FunctionType, types.BuiltinFunctionType, np.dtype, np.number, pd.Index)
"""The kinds of value that stay out of the pickle. Copies share all of them but the indexes."""
_FEW_TIMES = 64
_NANOSECONDS_AROUND_1970 = 9 * 10**18


class Templates:
    """The decoded datasets of recent headers, for files that are opened with the same options.

    A copy may have other times than its template only with `default_times`, which says that no
    option changes how times are decoded.
    """

    def __init__(self, default_times: bool) -> None:
        self._default_times = default_times
        self._templates: Recent[_Template] = Recent()

    def open(
        self, source: Source, contents: Contents, decode: Callable[[], xr.Dataset]
    ) -> xr.Dataset:
        """Returns what `decode` would, from a template if one surely fits, or by calling it."""
        if len(contents.groups) > 1 or not contents.complete or contents.steps > _MOST_STEPS:
            return decode()
        root = contents.groups[""]
        rest = list(root.variables), root.dims, root.unlimited, root.attrs.get("coordinates")
        header = (
            *(variable.as_bytes for variable in root.variables.values()),
            pickle.dumps((rest, contents.spelled, contents.unmatched)),
        )
        values = {name: _as_bytes(raw) for (_, name), raw in contents.preloaded.items()}

        def copied(template: _Template) -> xr.Dataset | None:
            return template.fill(source, contents, values) if template.header == header else None

        if (dataset := self._templates.use(None, copied)) is not None:
            return dataset
        dataset = decode()
        if self._templates.wants(None):
            template = _Template.of(dataset, header, values, self._default_times)
            self._templates.add(None, template, template.size)
        return dataset


@dataclass(frozen=True)
class _Template:
    """One file's decoded dataset, from which those of files with the same header are copied."""

    header: tuple[bytes, ...]
    pickled: bytes
    """The dataset without its source. Unpickled copies share nothing that can be changed."""
    shared: list[object]
    """The classes, functions, dtypes, scalars and indexes that the pickle refers to by number."""
    preloaded: dict[str, bytes]
    """The bytes of each preloaded variable, by which a later file's are seen to differ."""
    timed: frozenset[str]
    """The preloaded variables that may differ in a copy, since their times can be decoded here."""

    @classmethod
    def of(
        cls, dataset: xr.Dataset, header: tuple[bytes, ...], values: dict[str, bytes], times: bool
    ) -> "_Template":
        (pickler := _Emptying(stream := io.BytesIO())).dump(dataset)
        timed = frozenset(n for n in values if times and _has_plain_times(dataset.variables[n]))
        return cls(header, stream.getvalue(), _own_indexes(pickler.shared), values, timed)

    @property
    def size(self) -> int:
        """About how many bytes it holds. A cftime date takes some 15 times its number's."""
        return 2 * len(self.pickled) + 16 * sum(map(len, self.preloaded.values()))

    def fill(
        self, source: Source, contents: Contents, values: dict[str, bytes]
    ) -> xr.Dataset | None:
        """Returns a copy with another file's source, times and global attributes.

        It returns None if any other of its preloaded `values` differ.
        """
        differing = [name for name, own in values.items() if own != self.preloaded[name]]
        if not self.timed.issuperset(differing):
            return None
        dataset: xr.Dataset = _Filling(self.pickled, source, self.shared).load()
        variables = dataset.variables
        indexes: dict[Hashable, xr.Index] = {}
        for name in differing:
            raw, variable = contents.preloaded["", name], variables[name]
            if (times := _times(raw, variable)) is None:
                return None
            stored_numbers.replace_times(variable, raw, times)
            if isinstance(variable, xr.IndexVariable):
                steps = times if times.dtype == object else pd.DatetimeIndex(times)
                indexes[name] = xr.indexes.PandasIndex(steps, name, times.dtype)
        attrs: dict[Hashable, object] = dict(contents.groups[""].attrs.items())
        if "coordinates" not in dataset.attrs:
            attrs.pop("coordinates", None)
        dataset.attrs = attrs
        replace_indexes(dataset, indexes)
        return dataset


def _as_bytes(raw: np.ndarray) -> bytes:
    return pickle.dumps(raw) if raw.dtype == object else raw.tobytes()


def _has_plain_times(variable: xr.Variable) -> bool:
    """Says whether the variable's times are stored as unpacked numbers."""
    encoding = variable.encoding
    is_time = variable.dtype.kind in "MO" and "units" in encoding
    return is_time and encoding.keys().isdisjoint(PACKING[2:])


def _times(raw: np.ndarray, like: xr.Variable) -> np.ndarray | None:
    """Decodes stored numbers as the times of `like` were.

    It returns None if any is missing, or if they decode to another type.
    """
    encoding = like.encoding
    if raw.dtype.kind not in "iuf":
        return None
    for key in encoding.keys() & PACKING:
        if raw.dtype.kind != "f" or np.isin(raw, encoding[key]).any():
            return None
    if not np.isfinite(raw).all():
        return None
    units, calendar = encoding["units"], encoding.get("calendar", "standard")
    try:
        if like.dtype == "M8[ns]" and (times := _whole_times(raw, units, calendar)) is not None:
            return times
        with quiet():
            times = decode_times(raw, units, calendar)
    except (ValueError, OverflowError):
        return None
    return times if times.dtype == like.dtype else None


def _whole_times(raw: np.ndarray, units: str, calendar: str) -> np.ndarray | None:
    """Decodes a few whole numbers by integer arithmetic, or returns None for any others.

    There is nothing to round, and xarray takes 0.3 ms however few they are.
    """
    if raw.size > _FEW_TIMES:
        return None
    numbers = raw.ravel().tolist()
    if not all(n == int(n) and abs(n) < 2**31 for n in numbers):
        return None
    epoch, unit = scale(units, canonical(calendar))
    counts = [epoch + int(n) * unit for n in numbers]
    if max(map(abs, counts)) > _NANOSECONDS_AROUND_1970:
        return None
    return np.array(counts, "M8[ns]").reshape(raw.shape)


def _own_indexes(values: list[object]) -> list[object]:
    """Returns the values with a copy of each index, whose labels a step may change in place."""
    return [value.copy(deep=True) if isinstance(value, pd.Index) else value for value in values]


class _Emptying(pickle.Pickler):
    """A pickler that writes numbers in place of each `Source` and of each `_SHARED` value.

    Looking up classes and rebuilding dtypes and indexes would be much of the work of unpickling.
    """

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.shared: list[object] = []
        self._places: dict[int, int] = {}

    def persistent_id(self, value: object) -> int | None:
        if isinstance(value, Source):
            return 0
        if isinstance(value, _SHARED) and id(value) not in self._places:
            self.shared.append(value)
            self._places[id(value)] = len(self.shared)
        return self._places.get(id(value))


class _Filling(pickle.Unpickler):
    """An unpickler that puts a source and the shared values in the places that `_Emptying` left."""

    def __init__(self, pickled: bytes, source: Source, shared: list[object]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._values = [source, *_own_indexes(shared)]

    def persistent_load(self, place: int) -> object:
        return self._values[place]
