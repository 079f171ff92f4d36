"""Keeps what decoding would lose of a file's stored numbers, and gives it back to the writer."""

import pickle
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import xarray as xr

from beam_io.netcdf.cf import times
from beam_io.netcdf.cf.coding import PACKING, Coding
from beam_io.netcdf.cf.epochs import misread
from beam_io.netcdf.cf.valid_range import VALID, Limits
from beam_io.netcdf.provenance import FloatTimes, VariableProvenance
from beam_io.netcdf.read.encoding import own_coding
from beam_io.netcdf.read.header import RawVariable
from beam_io.netcdf.read.lazy_variables import encoding_terms


def record(
    variable: xr.Variable, stored: RawVariable, spelled: str | None, numbers: np.ndarray | None
) -> None:
    """Attaches to a decoded variable its file's time units, float times and valid range's coding.

    `spelled` is the file's spelling of units that were respelled, and `numbers` are the stored
    numbers if they were preloaded.
    """
    encoding, float_times, range_coding = variable.encoding, None, None
    if numbers is not None and numbers.dtype.kind == "f" and variable.dtype.kind in "MO":
        float_times = FloatTimes(encoding_terms(encoding), pickle.dumps((numbers, variable.values)))
    if variable.dtype.kind in "iuf" and stored.attrs.keys() & VALID:
        terms = {key: (variable.attrs | encoding).get(key) for key in PACKING}
        range_coding = Coding.of(stored.array.dtype, terms).to_json()
    if spelled or float_times or range_coding:
        VariableProvenance(None, spelled or "", float_times, range_coding).attach(variable)


def replace_times(variable: xr.Variable, numbers: np.ndarray, values: np.ndarray) -> None:
    """Updates the recorded float times of a variable that was copied for another file."""
    if (known := VariableProvenance.of(variable)).float_times:
        float_times = FloatTimes(encoding_terms(variable.encoding), pickle.dumps((numbers, values)))
        replace(known, float_times=float_times).attach(variable)


def is_misread(variable: xr.Variable, coding: Coding) -> bool:
    """Returns whether the variable's file spells the epoch so that xarray alone gets it wrong."""
    return misread(VariableProvenance.of(variable).file_units, coding.calendar)


def file_numbers(variable: xr.Variable) -> tuple[Coding, np.ndarray] | None:
    """Returns the coding and the file's own floats for these times.

    It returns None unless the encoding is unchanged and every time is still one of that file's.
    """
    terms, pickled = VariableProvenance.of(variable).float_times or (None, b"")
    if terms != encoding_terms(variable.encoding):
        return None
    numbers, decoded = pickle.loads(pickled)
    if variable.dtype != decoded.dtype:
        return None
    values = np.asarray(variable.values)
    if not values.size or times.calendar_of(values) != times.calendar_of(decoded):
        return None
    if (coding := own_coding(variable.encoding, values)) is None:
        return None
    if np.array_equal(values, decoded):
        return coding, numbers
    known, wanted = times.ticks(decoded).counts.ravel(), times.ticks(values).counts
    order = np.argsort(known)
    at = order[np.searchsorted(known, wanted, sorter=order).clip(max=known.size - 1)]
    return (coding, np.asarray(numbers.ravel()[at])) if np.array_equal(known[at], wanted) else None


def valid_range(
    variable: xr.Variable, coding: Coding, read_as: Coding | None, lazy: bool
) -> Mapping[str, object]:
    """Returns the variable's valid range in the stored numbers of `coding`, as attributes.

    They are empty if the range no longer describes the values. `read_as` is the coding in the file,
    if the variable still reads from there.
    """
    given = {key: variable.attrs[key] for key in VALID if key in variable.attrs}
    if not given or coding.kind != "number":
        return given
    if range_coding := VariableProvenance.of(variable).range_coding:
        read_as = Coding.from_json(range_coding)
    if read_as is not None:
        return given if read_as.stores_like(coding) else Limits.of(given, read_as).as_attrs(coding)
    if "dtype" in variable.encoding or variable.dtype.kind != "f":
        return given
    # Arithmetic drops the encoding and keeps the attributes.
    packed = any(getattr(value, "dtype", variable.dtype).kind in "iu" for value in given.values())
    if packed or lazy:
        return {}
    outside = Limits.of(given, coding).exclude(values := variable.values)
    return {} if 2 * outside.sum() > np.isfinite(values).sum() else given
