"""Chooses the CF attributes that are true of a statistic."""

import re
from collections.abc import Mapping

from beam_io.netcdf.inheritance.cf_links import EXTENTS, Direction
from beam_io.netcdf.reduce.request import How, Request
from beam_io.values import JSON

Attrs = dict[str, JSON]

_METHODS: dict[How, str] = {
    "mean": "mean",
    "sum": "sum",
    "min": "minimum",
    "max": "maximum",
    "std": "standard_deviation",
    "count": "sum",
}
_TITLES: dict[How, str] = {
    "sum": "Sum of",
    "std": "Standard deviation of",
    "count": "Number of values of",
}
_OF_THE_GRID = ("grid_mapping", "cell_measures", "geometry")
_OF_THE_QUANTITY = ("units", "units_metadata", "standard_name", "long_name", "positive")
_TEMPERATURE = re.compile(r"K|kelvins?|celsius|fahrenheit|(°|deg(rees?)?)[ _]?[CFK]\w*", re.I)
_AMOUNT_UNITS = re.compile(r"mm|(kg|J) ?(m(\*\*|\^)?-2|/ ?m(\*\*|\^)?2)")
_AMOUNT_NAME = re.compile(r"amount|integral_wrt_time")


def of_statistic(attrs: Mapping[str, JSON], how: How, dim: str, request: Request) -> Attrs:
    """Returns the attributes of a statistic along `dim` of a variable that has `attrs`."""
    kept = {k: v for k, v in attrs.items() if k in _OF_THE_GRID or k in EXTENTS}
    before = str(attrs.get("cell_methods", ""))
    methods = _cell_methods(before, how, dim, request)
    if how not in _TITLES:
        return kept | {k: attrs[k] for k in _OF_THE_QUANTITY if k in attrs} | methods
    if title := attrs.get("long_name") or attrs.get("standard_name"):
        kept["long_name"] = f"{_TITLES[how]} {title}"
    units = str(attrs.get("units", ""))
    if how == "count":
        kept |= {"units": "1", "standard_name": "number_of_observations"}
    elif how == "std" and units and " since " not in units:
        kept["units"] = attrs["units"]
        if _TEMPERATURE.fullmatch(units):  # A reader must not add 273.15 to convert it.
            kept["units_metadata"] = "temperature: difference"
    elif how == "sum" and (
        _last_method(before, dim) == "sum"
        or _AMOUNT_UNITS.fullmatch(units)
        or _AMOUNT_NAME.search(str(attrs.get("standard_name")))
    ):
        # Amounts add up to an amount. A sum of rates or of temperatures is neither.
        kept |= {k: attrs[k] for k in ("units", "standard_name", "positive") if k in attrs}
    return kept | methods


def _last_method(text: str, dim: str) -> str | None:
    """Returns the method with which `cell_methods` ends, if that is along `dim`."""
    found = re.search(rf"(?:^|\s){re.escape(dim)}:\s+(\w+)\s*(\([^()]*\))?\s*$", text)
    return found and found[1]


def _cell_methods(before: str, how: How, dim: str, request: Request) -> Attrs:
    """Adds the statistic to `cell_methods`. A mean of means is just a mean, and so on."""
    method = _METHODS[how]
    if how == "count":
        before = ""
    elif _last_method(before, dim) in ("point", None if how == "std" else method):
        # An entry that names another dimension too stays, since it is still true of that one.
        alone = rf"(?<!:)(^|\s+){re.escape(dim)}:\s+\w+\s*(\([^()]*\))?\s*$"
        before = re.sub(alone, "", before) if _last_method(before, dim) else before
    if request.cycle is None:
        added = f"{dim}: {method}"
    elif how == "std":  # CF's two stages cannot say that all steps were pooled.
        added = f"{dim}: {method} (comment: of all steps with the same {request.cycle})"
    else:
        unit = "days" if request.cycle == "hour" else "years"
        added = f"{dim}: {method} within {unit} {dim}: {method} over {unit}"
    return {"cell_methods": f"{before} {added}".strip()}


def without_extents(attrs: Mapping[str, JSON], directions: tuple[Direction, ...]) -> Attrs:
    """Leaves out the attributes that state a range or a spacing in these directions."""
    return {
        key: value
        for key, value in attrs.items()
        if key not in EXTENTS or set(EXTENTS[key].directions).isdisjoint(directions)
    }
