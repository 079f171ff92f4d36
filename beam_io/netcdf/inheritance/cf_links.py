"""The attributes by which CF and related conventions tie a variable to others, and to a grid."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import xarray as xr

from beam_io.netcdf.combine.projections import TRANSFORMS
from beam_io.netcdf.compute.label_ranges import is_longitude
from beam_io.netcdf.description import base_name

BOUNDS = ("bounds", "climatology")
SUPPORT = (*BOUNDS, "grid_mapping")
"""The attributes that name support variables: bounds and grid mappings, which are not data."""
NEEDS = (*SUPPORT, "formula_terms", "coordinates")
"""The attributes that name other variables without which a variable cannot be understood."""
POINTERS = frozenset({*NEEDS, "cell_measures", "ancillary_variables", "geometry"})
"""All the attributes that name variables."""

Direction = Literal["time", "lat", "lon", "vertical"]
HORIZONTAL: tuple[Direction, ...] = ("lat", "lon")
SPACE: tuple[Direction, ...] = (*HORIZONTAL, "vertical")


class Extent(NamedTuple):
    """What an attribute states of the axes that run in some directions."""

    aspect: Literal["range", "spacing", "layout"]
    """What it states. "layout" is whatever depends on all the labels and on their order."""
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
"""The attributes that say where a dataset begins and ends or how fine it is, by name."""
_VERTICAL = re.compile(r"p?lev(el)?|pressure_level|isobaricInh?Pa|depth|height|altitude")


def directions_of(name: str, axis: xr.Variable) -> tuple[Direction, ...]:
    """Returns the direction in which a dimension coordinate runs, or all of space if unknown."""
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
    """Returns whether the variable is a dimension coordinate, in whatever group."""
    return variable.ndim == 1 and base_name(str(variable.dims[0])) == base_name(name)


def in_group_of(name: str, word: str) -> str:
    """Returns the full name of the variable that an attribute of `name` means by `word`."""
    return name.removesuffix(base_name(name)) + word


def named_by(name: str, variable: xr.Variable, keys: Sequence[str]) -> Iterator[str]:
    """Yields the full names of the variables that these attributes of a variable name.

    It also looks in the encoding, where xarray moves them under decode_coords="all".
    """
    for key in keys:
        if isinstance(text := variable.attrs.get(key, variable.encoding.get(key)), str):
            yield from (in_group_of(name, word) for word in re.findall(r"[^\s:]+", text))


def support_names(
    variables: Mapping[str, xr.Variable], verbatim: bool = False
) -> dict[str, str | None]:
    """Maps the name of each bounds variable to its coordinate, and of each grid mapping to None.

    With `verbatim`, an attribute's whole text is taken for one name.
    """
    found: dict[str, str | None] = {}
    for name, variable in variables.items():
        attrs, encoding = variable.attrs, variable.encoding
        for key in SUPPORT:
            if isinstance(text := attrs.get(key, encoding.get(key)), str):
                for word in [text] if verbatim else _support_words(key, text):
                    found[in_group_of(name, word)] = name if key in BOUNDS else None
    return found


def _support_words(key: str, text: str) -> list[str]:
    """Returns the names of the variables in `text`, which is the value of the attribute `key`."""
    if key in BOUNDS:
        return re.findall(r"[^\s:]+", text)
    # In the long form, "crs: x y", only what stands before a colon is a grid mapping.
    return re.findall(r"([^\s:]+):", text) or text.split()
