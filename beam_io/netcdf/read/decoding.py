"""Turns the contents of a netCDF file into a lazy dataset, with xarray's own CF decoding."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from beam_io.errors import BeamIOError, UnreadableFile
from beam_io.netcdf.cf.coding import PACKING, TIME, Coding
from beam_io.netcdf.read import stored_numbers
from beam_io.netcdf.read.contents import Contents, qualified
from beam_io.netcdf.read.header import Group, RawVariable, copied, has_time_units
from beam_io.netcdf.read.lazy_variables import FileVariable, LazyValues
from beam_io.netcdf.xarray_internals import DatasetParts, decode_variables, opened_dataset
from beam_io.quiet import quiet
from beam_io.storage.source import Source

DECODERS = (
    "mask_and_scale",
    "decode_times",
    "decode_timedelta",
    "concat_characters",
    "decode_coords",
    "use_cftime",
)
"""The arguments of `xarray.open_dataset` that steer its decoding."""


def decode_contents(source: Source, contents: Contents, kwargs: Mapping[str, Any]) -> xr.Dataset:
    """Returns one dataset for the whole file, in which members of groups are named "group/name"."""
    try:
        decoded = {path: _decode_group(source, path, contents, kwargs) for path in contents.groups}
        parts = decoded[""] if len(decoded) == 1 else _flatten(decoded, contents.groups)
        with quiet():
            dataset = opened_dataset(parts)
    except BeamIOError:
        raise
    except (ValueError, TypeError, KeyError, OverflowError, AttributeError) as error:
        detail = " ".join([str(error), *getattr(error, "__notes__", ())])
        detail = detail.partition(" with value ")[0]
        raise UnreadableFile(
            f"xarray cannot decode {source.name}: {detail}\n"
            "Leave the variable out with drop_variables (--drop-variables), or set open_kwargs."
        ) from None
    unlimited = {group.dims[dim] for group in contents.groups.values() for dim in group.unlimited}
    dataset.encoding = {"unlimited_dims": unlimited & set(dataset.dims)}
    return dataset


def _flatten(decoded: dict[str, DatasetParts], groups: dict[str, Group]) -> DatasetParts:
    """Joins the groups' datasets into one. A group's attributes go under the key "group/"."""
    variables, coordinates, attrs = {}, [], dict(decoded[""].attrs)
    for path, dataset in decoded.items():
        attrs |= {f"{path}/": dict(dataset.attrs)} if path else {}
        coordinates += [qualified(path, name) for name in dataset.coords]
        for name, variable in dataset.variables.items():
            renamed = variable.to_base_variable()
            renamed.dims = tuple(groups[path].dims[str(dim)] for dim in variable.dims)
            variables[qualified(path, name)] = renamed
    return DatasetParts(variables, coordinates, attrs)


def _decode_group(
    source: Source, path: str, contents: Contents, kwargs: Mapping[str, Any]
) -> DatasetParts:
    """Has xarray decode one group. Times that it cannot decode stay numbers.

    Each numeric variable other than an index then gets `LazyValues` in place of xarray's decoding
    wrappers, so that the writer can find its stored numbers again.
    """
    group = contents.groups[path]
    decoders = {name: value for name, value in kwargs.items() if name in DECODERS}
    if kwargs.get("decode_cf") is False:
        decoders = dict.fromkeys(DECODERS[:-1], False)

    def raw(name: str) -> xr.Variable:
        variable = group.variables[name]
        data: Any = contents.preloaded.get((path, name))
        if data is None:
            plain = Coding.of(variable.array.dtype, {})
            data = LazyValues(FileVariable.of(source, variable.array), plain, {}).as_lazy_data()
        return xr.Variable(variable.dims, data, copied(variable.attrs), _encoding(variable))

    def attempt(names: Iterable[str], **changes: Any) -> DatasetParts:
        variables = {name: raw(name) for name in names}
        with quiet():
            dataset = decode_variables(variables, group.attrs, **decoders | changes)
            for name, variable in dataset.variables.items():
                if (values := contents.preloaded.get((path, str(name)))) is not None:
                    _load_and_check(variable, values)
        return dataset

    try:
        dataset = attempt(group.variables)
    except (ValueError, OverflowError):
        failing = _undecodable(group, attempt)
        wanted = decoders.get("decode_times", True)
        dataset = attempt(
            group.variables, decode_times={n: n not in failing and wanted for n in group.variables}
        )
        for name in failing:
            for key in set(TIME) - group.variables[name].attrs.keys():
                dataset.variables[name].attrs.pop(key, None)

    owners = {str(v.attrs.get("bounds")): n for n, v in group.variables.items()}
    for name, stored in group.variables.items():
        variable = dataset.variables[name]
        # Bounds without units have those of their owner.
        spelled = contents.spelled.get(
            (path, name if "units" in stored.attrs else owners.get(name, ""))
        )
        stored_numbers.record(variable, stored, spelled, contents.preloaded.get((path, name)))
        if variable.dims != (name,) and stored.array.dtype.kind not in "OS":
            variable.data = lazy_values(source, stored, variable).as_lazy_data()
    return dataset


def lazy_values(source: Source, stored: RawVariable, decoded: xr.Variable) -> LazyValues:
    """Returns the array that reads a variable's numbers, and decodes them as its encoding says."""
    attrs = {key: decoded.encoding.get(key) for key in (*PACKING, *TIME)}
    attrs["dtype"] = None if "dtype" in decoded.attrs else stored.attrs.get("dtype")
    coding = Coding.of(stored.array.dtype, attrs, decoded.dtype)
    return LazyValues(FileVariable.of(source, stored.array), coding, decoded.encoding)


def _load_and_check(variable: xr.Variable, raw: np.ndarray) -> None:
    """Loads a preloaded variable, and raises ValueError if its times do not all decode.

    xarray tries only the first and last time, and cftime turns a missing one into the epoch.
    """
    variable.load()
    if variable.dtype == object and "units" in variable.encoding:
        fills = [variable.encoding[key] for key in PACKING[:2] if key in variable.encoding]
        if np.isnan(raw).any() or any(np.isin(raw, fill).any() for fill in fills):
            raise ValueError("cftime cannot represent missing times")


def _undecodable(group: Group, attempt: Callable[[set[str]], object]) -> set[str]:
    """Returns the time variables that fail to decode, each together with its bounds."""
    failing: set[str] = set()
    for name, variable in group.variables.items():
        if has_time_units(variable):
            pair = {name, str(variable.attrs.get("bounds"))} & group.variables.keys()
            try:
                attempt(pair)
            except (ValueError, OverflowError):
                failing |= pair
    return failing


def _encoding(variable: RawVariable) -> dict[str, object]:
    """Returns the encoding that xarray's own netCDF backends give a variable before decoding."""
    array = variable.array
    encoding: dict[str, object] = {"dtype": str if array.dtype == object else array.dtype}
    encoding["original_shape"] = array.shape
    if variable.enum:
        encoding["dtype"] = np.dtype(array.dtype, metadata={"enum": dict(variable.enum)})
    if array.chunks:
        encoding["chunksizes"] = array.chunks
        encoding["preferred_chunks"] = dict(zip(variable.dims, array.chunks, strict=True))
    return encoding
