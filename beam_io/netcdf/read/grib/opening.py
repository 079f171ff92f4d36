"""Opens a GRIB file: lists the fields that the user wants, and chooses between their names."""

import importlib.util
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import xarray as xr

from beam_io.engine.layout import Note
from beam_io.errors import InvalidArgument, SchemaConflict
from beam_io.hdf5.files import File, open_file
from beam_io.netcdf.description import GRIB_NAMES
from beam_io.netcdf.read.grib.assembly import Assembly
from beam_io.netcdf.read.grib.framing import find_fields
from beam_io.netcdf.read.grib.grids import grid_of
from beam_io.netcdf.read.grib.messages import UNDEFINED, Message
from beam_io.netcdf.read.grib.naming import (
    Field,
    full_name,
    grouped,
    make_one_dataset,
    told_apart,
)
from beam_io.netcdf.read.grib.options import GribOptions
from beam_io.storage.source import Source


def open_grib(
    source: Source, kwargs: Mapping[str, Any], drop: Collection[str]
) -> tuple[xr.Dataset, tuple[Note, ...]]:
    """Returns the file's dataset, and warnings about places in it that no message fills."""
    if not importlib.util.find_spec("cfgrib"):
        raise InvalidArgument(f"{source.name} is GRIB. Install beam-io's grib extra to read it.")
    options = GribOptions.of(kwargs)
    with open_file(source) as file:
        if not (fields := list(_read_fields(file, options))):
            raise SchemaConflict(
                f"No message of {source.name} matches filter_by_keys={options.filter_by_keys}.\n"
                "Correct the filter, or take the file off the list."
            )
        if fields := [field for field in fields if field.name.short not in drop]:
            fields = [field for field in told_apart(fields) if field.name.text not in drop]
        if not fields:
            return xr.Dataset(), ()
        full = options.full_names or not make_one_dataset(fields, options.ignore_keys)
        assembly = Assembly(source, options, full)
        for group, own in _by_clock(fields).items():
            assembly.add(group, own)
    dataset = assembly.dataset(drop)
    dataset.attrs |= GRIB_NAMES if full else {}
    text = "has missing values for members, steps or levels that have no message."
    return dataset, tuple(Note(f"{name!r} {text}", warning=True) for name in assembly.with_holes)


def _read_fields(file: File, options: GribOptions) -> Iterator[Field]:
    """Yields the fields that pass `filter_by_keys`."""
    if not (found := list(find_fields(file))):
        raise ValueError("it has no GRIB message")
    cf_names, geography = (part in options.encode_cf for part in ("parameter", "geography"))
    for spans in found:
        message = Message(file, spans)
        with message.headers():
            if not all(_matches(message, *pair) for pair in options.filter_by_keys.items()):
                continue
            if ("name", cf_names) not in message.product:
                with message.handle():
                    message.product["name", cf_names] = full_name(message, cf_names)
            place = {key: at for key in options.axes if (at := message.value(key)) != UNDEFINED}
            if (
                "time" in options.axes
                and message.get("dataDate", 0) > 10**4
                and "time" not in place
            ):
                raise ValueError(f"the message at byte {spans[0][0]:,} has an impossible date")
            for key in ("edition", "centre", "subCentre", "dataType", "uvRelativeToGrid"):
                message.get(key)
            for key in options.extra_coords:
                message.value(key)
            name, grid = message.product["name", cf_names], grid_of(message, geography)
            packing = message.fits_float32(), message.plain_packing()
            field = Field(message, name, place, _start(message), grid, *packing)
        yield field


def _matches(message: Message, key: str, wanted: object) -> bool:
    value = float(message.spans[0][0]) if key == "offset" else message.value(key)
    return value in wanted if isinstance(wanted, list | tuple) else value == wanted


def _start(message: Message) -> float:
    """Returns the lead time in hours at which a message's period starts, if it covers one."""
    if message.value("stepType") == "instant":
        return math.nan
    hours = message.value("step", step_key="startStep:int")
    return math.nan if hours == UNDEFINED else hours


def _by_clock(fields: Sequence[Field]) -> Mapping[str, Sequence[Field]]:
    """Returns the fields by group. There are two if analyses have other times than forecasts.

    ERA5 has hourly analyses beside two forecasts a day. On shared axes, most places would be empty.
    """
    variables = grouped(fields, lambda field: field.name.text)
    ahead = {name: any(f.place.get("step") for f in own) for name, own in variables.items()}
    groups = grouped(fields, lambda field: "forecast" if ahead[field.name.text] else "analysis")
    runs = {frozenset(field.place.get("time") for field in own) for own in groups.values()}
    return groups if len(runs) > 1 else {"": fields}
