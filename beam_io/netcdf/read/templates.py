"""Decodes a header once for all the files that have it.

Most files of an archive differ only in their times and epoch, in attributes that play no part in
decoding, and in the values that are not yet read. The dataset of such a file is a copy of
another's, with those put in.
"""

import copy
import io
import pickle
import types
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from beam_io.hdf5.recent import Recent
from beam_io.netcdf.cf.coding import PACKING
from beam_io.netcdf.cf.times import PLAIN_UNITS, whole_times
from beam_io.netcdf.read import stored_numbers
from beam_io.netcdf.read.contents import Contents
from beam_io.netcdf.read.decoding import lazy_values
from beam_io.netcdf.read.header import DESCRIPTIVE, RawVariable, has_time_units
from beam_io.netcdf.xarray_internals import decode_times
from beam_io.quiet import quiet
from beam_io.storage.source import Source

_MOST_STEPS = 2**18
"""The longest axis for which a template is made, since it holds several copies of each."""
_SHARED = (type, types.FunctionType, types.BuiltinFunctionType, np.dtype, np.number, pd.Index)
"""The kinds of value that stay out of the pickle. Copies share all of them but the indexes."""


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
            *(variable.likeness for variable in root.variables.values()),
            pickle.dumps((rest, contents.spelled, contents.unmatched)),
        )
        values = {name: _as_bytes(raw) for (_, name), raw in contents.preloaded.items()}

        def filled(template: _Template) -> xr.Dataset | None:
            return template.fill(source, contents, values) if template.header == header else None

        if (dataset := self._templates.use(None, filled)) is not None:
            return dataset
        dataset = decode()
        if self._templates.wants(None):
            (pickler := _Emptying(stream := io.BytesIO())).dump(dataset)
            timed = _timed(dataset, root.variables, values) if self._default_times else {}
            shared = _own_indexes(pickler.shared, {})
            template = _Template(header, root.variables, stream.getvalue(), shared, values, timed)
            self._templates.add(None, template, template.size)
        return dataset


class _Timed(NamedTuple):
    """How a variable's times were decoded."""

    dtype: np.dtype
    encoding: dict[str, Any]
    units_from: str
    """The variable whose attribute gave the units: itself, or the one whose bounds it is."""


@dataclass(frozen=True)
class _Template:
    """One file's decoded dataset, from which those of files with the same header are copied."""

    header: tuple[bytes, ...]
    stored: Mapping[str, RawVariable]
    pickled: bytes
    """The dataset without its source. Unpickled copies share nothing that can be changed."""
    shared: list[object]
    """The classes, functions, dtypes, scalars and indexes that the pickle refers to by number."""
    preloaded: dict[str, bytes]
    """The bytes of each preloaded variable, by which a later file's are seen to differ."""
    timed: Mapping[str, _Timed]
    """The preloaded variables that may differ in a copy, since their times can be decoded here."""

    @property
    def size(self) -> int:
        """About how many bytes it holds. A cftime date takes some 15 times its number's."""
        return 4 * len(self.pickled) + 16 * sum(map(len, self.preloaded.values()))

    def fill(
        self, source: Source, contents: Contents, values: dict[str, bytes]
    ) -> xr.Dataset | None:
        """Returns a copy with another file's source, times, and descriptive and global attributes.

        It returns None if any other of its preloaded `values` differ, or its times are not plain.
        """
        root = contents.groups[""]
        read_anew = {n: own for n, own in root.variables.items() if own is not self.stored[n]}
        if (units := self._other_units(read_anew)) is None:
            return None
        times: dict[str, np.ndarray] = {}
        for name in (n for n, own in values.items() if n in units or own != self.preloaded[n]):
            like = self.timed.get(name)
            if (
                not like
                or (own := _times(contents.preloaded["", name], like, units.get(name))) is None
            ):
                return None
            times[name] = own

        unpickler = _Unpickler(io.BytesIO(self.pickled))
        unpickler.persistent_load = [source, *_own_indexes(self.shared, times)].__getitem__  # type: ignore[method-assign]
        dataset: xr.Dataset = unpickler.load()
        variables = dataset.variables
        for name, stored in read_anew.items():
            for key in DESCRIPTIVE.intersection(stored.attrs):
                variables[name].attrs[key] = copy.copy(stored.attrs[key])
        for name, text in units.items():
            (variable := variables[name]).encoding["units"] = text
            if variable.dims != (name,):
                variable.data = lazy_values(source, root.variables[name], variable).as_opened_data()
        for name, own in times.items():
            stored_numbers.replace_times(variables[name], contents.preloaded["", name], own)
        attrs: dict[Hashable, object] = dict(root.attrs.items())
        if "coordinates" not in dataset.attrs:
            attrs.pop("coordinates", None)
        dataset.attrs = attrs
        return dataset

    def _other_units(self, variables: Mapping[str, RawVariable]) -> dict[str, str] | None:
        """Returns the time units that differ, by variable, or None if a copy cannot take them."""
        found: dict[str, str] = {}
        for name, stored in variables.items():
            if not has_time_units(stored):
                continue
            units, known = stored.attrs["units"], self.stored[name].attrs["units"]
            if not (isinstance(units, str) and isinstance(known, str)):
                return None
            if units != known:
                takers = {name, str(stored.attrs.get("bounds", name))} & self.stored.keys()
                if not (PLAIN_UNITS.fullmatch(units) and takers <= self.timed.keys()):
                    return None
                found |= {own: units for own in takers if self.timed[own].units_from == name}
        return found


def _as_bytes(raw: np.ndarray) -> bytes:
    return pickle.dumps(raw) if raw.dtype == object else raw.tobytes()


def _timed(
    dataset: xr.Dataset, stored: Mapping[str, RawVariable], preloaded: Iterable[str]
) -> dict[str, _Timed]:
    """Finds the variables whose times are stored as unpacked numbers, in units of a sure origin."""
    found = {}
    for name in preloaded:
        variable, origins = dataset.variables[name], [name]
        encoding = dict(variable.encoding)
        if "units" not in stored[name].attrs:
            if "bounds" in stored[name].attrs:
                continue  # xarray may have passed the units on once more.
            origins = [n for n, own in stored.items() if str(own.attrs.get("bounds")) == name]
        is_time = variable.dtype.kind in "MO" and "units" in encoding
        if is_time and len(origins) == 1 and encoding.keys().isdisjoint(PACKING[2:]):
            found[name] = _Timed(variable.dtype, encoding, origins[0])
    return found


def _times(raw: np.ndarray, like: _Timed, units: str | None) -> np.ndarray | None:
    """Decodes stored numbers as the times of `like` were, but in these `units` if there are any.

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
    units, calendar = units or encoding["units"], encoding.get("calendar", "standard")
    try:
        if like.dtype == "M8[ns]" and (times := whole_times(raw, units, calendar)) is not None:
            return times
        with quiet():
            times = decode_times(raw, units, calendar)
    except (ValueError, OverflowError):
        return None
    return times if times.dtype == like.dtype else None


def _own_indexes(values: list[object], times: Mapping[str, np.ndarray]) -> list[object]:
    """Returns the values with a new object for each index, which a step may change in place.

    An index whose name is in `times` gets those labels.
    """

    def own(index: pd.Index) -> pd.Index:
        if (labels := times.get(name := index.name)) is None:
            return index.copy(name, deep=True)  # Unless it is given, the name is copied too.
        return type(index)(labels, name=name)

    return [own(value) if isinstance(value, pd.Index) else value for value in values]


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


class _Unpickler(pickle.Unpickler):
    """An unpickler whose `persistent_load` can be set in every release of Python."""
