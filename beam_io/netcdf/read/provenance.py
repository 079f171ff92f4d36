"""What decoding would lose of a file. It travels in `Variable.encoding`, as plain values."""

import pickle
from collections.abc import Mapping

import numpy as np
import xarray as xr

from beam_io.netcdf.cf import times
from beam_io.netcdf.cf.coding import PACKING, Coding
from beam_io.netcdf.cf.epochs import misread
from beam_io.netcdf.cf.valid_range import VALID, Limits
from beam_io.netcdf.read.encoding import own_coding
from beam_io.netcdf.read.header import RawVariable
from beam_io.netcdf.read.lazy_variables import encoding_terms

_UNITS = "beam_io_units"
"""The file's own spelling of units that were respelled."""
_NUMBERS = "beam_io_numbers"
"""Times that the file holds as floats, which encoding their values would not always give back.
They are pickled, since pangeo-forge compares encodings with ==."""
_CODING = "beam_io_coding"
"""The coding whose numbers a valid range is given in."""


def record(
    variable: xr.Variable, stored: RawVariable, spelled: str | None, numbers: np.ndarray | None
) -> None:
    encoding = variable.encoding
    if spelled is not None:
        encoding[_UNITS] = spelled
    if numbers is not None and numbers.dtype.kind == "f" and variable.dtype.kind in "MO":
        encoding[_NUMBERS] = encoding_terms(encoding), pickle.dumps((numbers, variable.values))
    if variable.dtype.kind in "iuf" and stored.attrs.keys() & VALID:
        terms = {key: (variable.attrs | encoding).get(key) for key in PACKING}
        encoding[_CODING] = Coding.of(stored.array.dtype, terms).to_json()


def replace_times(variable: xr.Variable, numbers: np.ndarray, values: np.ndarray) -> None:
    """For a copy of a recorded variable that stands for another file's times."""
    if _NUMBERS in (encoding := variable.encoding):
        encoding[_NUMBERS] = encoding[_NUMBERS][0], pickle.dumps((numbers, values))


def is_misread(variable: xr.Variable, coding: Coding) -> bool:
    return misread(variable.encoding.get(_UNITS, ""), coding.calendar)


def file_numbers(variable: xr.Variable) -> tuple[Coding, np.ndarray] | None:
    """The file's own numbers for these times, if all are still times of that file."""
    terms, pickled = variable.encoding.get(_NUMBERS, (None, b""))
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
    """The variable's valid range in the numbers of `coding`, if it still describes the values."""
    given = {key: variable.attrs[key] for key in VALID if key in variable.attrs}
    if not given or coding.kind != "number":
        return given
    if _CODING in variable.encoding:
        read_as = Coding.from_json(variable.encoding[_CODING])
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
