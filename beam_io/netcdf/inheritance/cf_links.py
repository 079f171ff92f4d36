"""The attributes by which CF and its neighbours tie a variable to others, and to a grid."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import xarray as xr

from beam_io.netcdf.combine.projections import TRANSFORMS
from beam_io.netcdf.compute.label_ranges import is_longitude
from beam_io.netcdf.description import base_name

BOUNDS = ("bounds", "climatology")
NEEDS = (*BOUNDS, "grid_mapping", "formula_terms", "coordinates")
"""Attributes that name the variables without which one cannot be understood."""
POINTERS = frozenset({*NEEDS, "cell_measures", "ancillary_variables", "geometry"})
"""All attributes that name variables."""

Direction = Literal["time", "lat", "lon", "vertical"]
HORIZONTAL: tuple[Direction, ...] = ("lat", "lon")
SPACE: tuple[Direction, ...] = (*HORIZONTAL, "vertical")


class Extent(NamedTuple):
    """What an attribute states of the axes that run in some directions."""

    aspect: Literal["range", "spacing", "layout"]
    """The layout depends on all labels and on their order."""
    directions: tuple[Direction, ...]


_STATED_BY = {
    Extent("range", ("time",)): """time_coverage_start time_coverage_end time_coverage_duration
        start_date end_date start_time end_time stop_time
        RangeBeginningDate RangeBeginningTime RangeEndingDate RangeEndingTime""",
    Extent("spacing", ("time",)): "time_coverage_resolution frequency",
    Extent("range", ("lat",)): """geospatial_lat_min geospatial_lat_max
        northernmost_latitude southernmost_latitude""",
    Extent("spacing", ("lat",)): "geospatial_lat_resolution GRIB_jDirectionIncrementInDegrees",
    Extent("layout", ("lat",)): """GRIB_Ny GRIB_jScansPositively
        GRIB_latitudeOfFirstGridPointInDegrees GRIB_latitudeOfLastGridPointInDegrees""",
    Extent("range", ("lon",)): """geospatial_lon_min geospatial_lon_max
        easternmost_longitude westernmost_longitude""",
    Extent("spacing", ("lon",)): "geospatial_lon_resolution GRIB_iDirectionIncrementInDegrees",
    Extent("layout", ("lon",)): """GRIB_Nx GRIB_iScansNegatively
        GRIB_longitudeOfFirstGridPointInDegrees GRIB_longitudeOfLastGridPointInDegrees""",
    Extent("range", ("vertical",)): "geospatial_vertical_min geospatial_vertical_max",
    Extent("spacing", ("vertical",)): "geospatial_vertical_resolution",
    Extent("range", SPACE): "geospatial_bounds bbox",
    Extent("spacing", HORIZONTAL): "spatial_resolution nominal_resolution",
    Extent("layout", HORIZONTAL): " ".join(("GRIB_numberOfPoints", *TRANSFORMS)),
}
EXTENTS = {key: extent for extent, keys in _STATED_BY.items() for key in keys.split()}
"""Attributes that say where a dataset begins and ends or how fine it is."""
_VERTICAL = re.compile(r"p?lev(el)?|pressure_level|isobaricInh?Pa|depth|height|altitude")


def directions_of(name: str, axis: xr.Variable) -> tuple[Direction, ...]:
    """Those in which a dimension coordinate may run."""
    name, attrs = base_name(name), axis.attrs
    units = str(attrs.get("units"))
    if axis.dtype.kind in "MO" or " since " in units or name == "time":
        return ("time",)
    if is_longitude(name, attrs):
        return ("lon",)
    if name.lower() in ("lat", "latitude") or re.fullmatch(r"degrees?_?N(orth)?", units, re.I):
        return ("lat",)
    if "positive" in attrs or str(attrs.get("axis")) == "Z" or _VERTICAL.fullmatch(name):
        return ("vertical",)
    return SPACE


def is_index(name: str, variable: xr.Variable) -> bool:
    return variable.ndim == 1 and base_name(str(variable.dims[0])) == base_name(name)


def in_group_of(name: str, word: str) -> str:
    """The full name of the variable that an attribute of `name` means by `word`."""
    return name.removesuffix(base_name(name)) + word


def named_by(name: str, variable: xr.Variable, keys: Sequence[str]) -> Iterator[str]:
    """Under decode_coords="all", xarray moves these attributes to the encoding."""
    for key in keys:
        if isinstance(text := variable.attrs.get(key, variable.encoding.get(key)), str):
            yield from (in_group_of(name, word) for word in re.findall(r"[^\s:]+", text))


def support_names(variables: Mapping[str, xr.Variable]) -> dict[str, str | None]:
    """The names of bounds, each with its coordinate, and those of grid mappings."""
    found: dict[str, str | None] = {}
    for name, variable in variables.items():
        found |= dict.fromkeys(named_by(name, variable, BOUNDS), name)
        if text := str(
            variable.attrs.get("grid_mapping", variable.encoding.get("grid_mapping", ""))
        ):
            # In the long form, "crs: x y", only what stands before a colon is a grid mapping.
            words = re.findall(r"([^\s:]+):", text) or text.split()
            found |= dict.fromkeys(in_group_of(name, word) for word in words)
    return found
