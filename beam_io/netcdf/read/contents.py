"""Reads all that is needed to open a netCDF file: its header, and the values xarray looks at.

With these in memory, decoding never touches the file, and so a remote one need not be staged.
"""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from beam_io.errors import SchemaConflict
from beam_io.hdf5.files import File
from beam_io.hdf5.traces import Traces
from beam_io.netcdf.axis_memory import check_opening_fits
from beam_io.netcdf.cf.epochs import respelled
from beam_io.netcdf.read.header import Group, RawVariable, SourceArray, has_time_units, read_whole
from beam_io.netcdf.read.netcdf4 import Hdf5Array
from beam_io.netcdf.virtual.chunk_index import remember_indexes
from beam_io.storage.source import Source
from beam_io.text import listed, unknown_name

PRELOADED_ELEMENTS = 2**16
"""The most elements of a time or text variable that are read with the header.

An index is always read.
"""


@dataclass(frozen=True)
class Contents:
    """All that is read of a file to open it."""

    groups: dict[str, Group]
    """The groups by path, with "" for the root."""
    preloaded: dict[tuple[str, str], np.ndarray]
    """The stored numbers of the variables that xarray reads while opening, by group and name."""
    spelled: dict[tuple[str, str], str]
    """The file's own spelling of the units that were respelled, by group and name."""
    unmatched: frozenset[str]
    """The names in `drop_variables` that the file lacks."""
    complete: bool
    """Whether every variable that xarray looks into was small enough to preload."""

    @property
    def steps(self) -> int:
        """The length of the longest variable that is preloaded."""
        return max((values.size for values in self.preloaded.values()), default=0)


def contents_of(
    groups: dict[str, Group],
    file: File,
    source: Source,
    kwargs: Mapping[str, Any],
    drop: frozenset[str],
    traces: Traces,
) -> Contents:
    """Completes a header's groups to the file's contents, without the variables in `drop`.

    It repairs packing attributes that are text and respells time units. A variable that Zarr or
    xarray cannot carry is refused.
    """
    if (chosen := kwargs.get("group")) is not None:
        if chosen.strip("/") not in groups:
            valid = [group or "/" for group in groups]
            raise SchemaConflict(
                f"{file.name}: {unknown_name(chosen, valid, 'group', 'open_kwargs')}"
            )
        groups = {"": groups[chosen.strip("/")]}
        groups[""].dims = {dim: dim for dim in groups[""].dims}

    matched: set[str] = set()
    unsupported, wanted, spelled, complete = {}, {}, {}, True
    for path, group in groups.items():
        for name, variable in group.variables.items():
            if numbers := _packing_from_text(variable):
                group.variables[name] = variable = replace(variable, attrs=variable.attrs | numbers)
            if isinstance(units := variable.attrs.get("units"), str) and respelled(units) != units:
                spelled[path, name], attrs = units, variable.attrs | {"units": respelled(units)}
                group.variables[name] = replace(variable, attrs=attrs)
        bounds = {v.attrs.get("bounds") for v in group.variables.values() if has_time_units(v)}
        for name, variable in list(group.variables.items()):
            if dropped := drop & {name, qualified(path, name)}:
                matched |= dropped
                del group.variables[name]
            elif variable.unsupported:
                unsupported[qualified(path, name)] = variable.unsupported
            elif keys := _text_packing(variable):
                unsupported[qualified(path, name)] = f"a {keys[0]} that is no number"
            elif (is_index := variable.dims == (name,)) or (
                has_time_units(variable) or name in bounds or variable.array.dtype.kind in "OS"
            ):
                if is_index or math.prod(variable.array.shape) <= PRELOADED_ELEMENTS:
                    wanted[path, name] = variable
                else:
                    complete = False
    if unsupported:
        raise SchemaConflict(
            f"In {file.name}, "
            f"{listed((f'{n!r} has {what}' for n, what in unsupported.items()), 20)}, "
            "which Zarr and xarray cannot carry.\nLeave it out with drop_variables "
            f"(--drop-variables {','.join(unsupported)})."
        )
    check_opening_fits(file.name, [(v.array.shape, v.attrs) for v in wanted.values()], kwargs)
    preloaded = {key: _preload(file, v.array, traces) for key, v in wanted.items()}
    if source.ranged:
        lazy = ((p, n, v) for p, group in groups.items() for n, v in group.variables.items())
        remember_indexes(
            file, source, (v.array for p, n, v in lazy if (p, n) not in preloaded), traces
        )
    return Contents(groups, preloaded, spelled, drop - matched, complete)


def _preload(file: File, array: SourceArray, traces: Traces) -> np.ndarray:
    """Reads a whole variable, a short one with the help of what earlier files have shown."""
    is_short = math.prod(array.shape) <= PRELOADED_ELEMENTS
    if isinstance(array, Hdf5Array) and is_short and traces.worthwhile and file.path:
        return array.read_like_others(file, traces)
    return read_whole(array, file)


def _text_packing(variable: RawVariable) -> list[str]:
    """Returns the packing attributes that are text, on which xarray fails once it reads values."""
    return [k for k in ("scale_factor", "add_offset") if isinstance(variable.attrs.get(k), str)]


def _packing_from_text(variable: RawVariable) -> dict[str, np.float64]:
    """Returns as numbers those packing attributes whose text spells one."""
    numbers = {}
    for key in _text_packing(variable):
        with contextlib.suppress(ValueError):
            numbers[key] = np.float64(str(variable.attrs[key]))
    return numbers


def qualified(group: str, name: object) -> str:
    """Returns the name that a member of a group has in the dataset, "group/name"."""
    return f"{group}/{name}" if group else str(name)
