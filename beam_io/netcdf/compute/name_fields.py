"""Adds the `from_name` fields of a file's name to its dataset, unless the file says otherwise."""

import contextlib
import math
from dataclasses import replace
from datetime import datetime, timedelta
from typing import Any

import cftime
import numpy as np
import xarray as xr

from beam_io.engine.layout import Note
from beam_io.errors import SchemaConflict
from beam_io.from_name import Field, NamePattern
from beam_io.netcdf.provenance import DatasetProvenance, VariableProvenance
from beam_io.netcdf.xarray_internals import with_scalar_coords

_RENAME = "Give the field another name, or leave it unnamed: {}."


def with_name_fields(dataset: xr.Dataset, pattern: NamePattern) -> xr.Dataset:
    """Adds each field of a file's name as a scalar coordinate.

    If the dataset has a dimension of that name, the field labels its one step. It takes the place
    of a variable of that name, which must not contradict it.
    """
    fields, coordinates = pattern.fields(dataset.encoding["source"]), {}
    for name, value in fields.items():
        if name in dataset.variables or name in dataset.dims:
            _check_own(dataset, name, value, pattern)
        scalar = np.datetime64(value, "us") if isinstance(value, datetime) else value
        dims, values = (name, [scalar]) if name in dataset.dims else ((), scalar)
        coordinates[name] = xr.Variable(dims, values)
        VariableProvenance(from_name=True).attach(coordinates[name])
    replaced = [name for name in fields if name in dataset.variables]
    if replaced or any(name in dataset.dims for name in fields):
        named = dataset.drop_vars(replaced).assign_coords(coordinates)
    else:
        named = with_scalar_coords(dataset, coordinates)
    named.encoding = dataset.encoding
    for name in replaced:
        note = Note(f"{name!r} of the files is replaced by the one from from_name.")
        known = DatasetProvenance.of(named)
        replace(known, notes=(*known.notes, note)).attach(named)
    return named


def _check_own(dataset: xr.Dataset, name: str, value: Field, pattern: NamePattern) -> None:
    """Refuses a file whose variable or dimension of that name does not go with the field."""
    source, variable = dataset.encoding["source"], dataset[name]
    if variable.size != 1:
        raise SchemaConflict(
            f"from_name gives one value of {name!r}, but {source} has {variable.size:,}.\n{_RENAME}"
        )
    if name not in dataset.variables:
        return
    values = variable.values
    own = (values.astype("M8[us]") if values.dtype.kind == "M" else values).item()
    if values.dtype.kind != "m" and _contradicts(own, value, pattern.date_format(name)):
        raise SchemaConflict(
            f"The name of {source} gives {name} = {value}, but the file itself has {own}.\n"
            f"{_RENAME} To go by the name alone, put {name!r} in drop_variables. If the file is "
            "mislabelled, take it off the list."
        )


def _contradicts(own: Any, value: Field, date_format: str) -> bool:
    """Says whether a file's value is another than its name's. A date and a number are not compared.

    A date in a name stands for a period, and a step may be stamped when that ends.
    """
    is_date = isinstance(own, datetime | cftime.datetime)
    if is_date and isinstance(value, datetime):
        stamps = own, own - timedelta(microseconds=1)
        return value.strftime(date_format) not in (at.strftime(date_format) for at in stamps)
    if is_date or isinstance(value, datetime) or own is None or own != own:
        return False
    text = own.decode(errors="replace") if isinstance(own, bytes) else str(own)
    with contextlib.suppress(ValueError):
        return not math.isclose(float(text), float(value), rel_tol=np.finfo("f4").eps)
    return text.strip().casefold() != str(value).casefold()
