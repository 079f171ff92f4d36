"""Makes a dataset of named fields, with the dimensions and attributes that cfgrib gives them."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from beam_io.errors import InvalidArgument
from beam_io.netcdf.cf.coding import Coding
from beam_io.netcdf.description import GRIB_PARAMETER, GRIB_START, GRIB_STATISTIC, base_name
from beam_io.netcdf.read.contents import qualified
from beam_io.netcdf.read.grib.arrays import MessageArray, Messages, PointArray
from beam_io.netcdf.read.grib.messages import Message
from beam_io.netcdf.read.grib.naming import LEVEL, Field, grid_suffixes, grouped
from beam_io.netcdf.read.grib.options import GribOptions
from beam_io.netcdf.read.header import copied
from beam_io.netcdf.read.lazy_variables import FileVariable, LazyValues, find_selection
from beam_io.quiet import quiet
from beam_io.storage.source import Source

Attrs = dict[str, Any]
_TIMES = ("time", "step")


class _Attributes(NamedTuple):
    """The attributes that cfgrib gives a file of one message."""

    of_dataset: Attrs
    of_variable: Attrs
    of_coordinates: dict[str, Attrs]
    level: str
    """The name of the vertical coordinate."""


@dataclass
class Assembly:
    """The undecoded variables of one file's dataset, as they are added."""

    source: Source
    options: GribOptions
    full: bool
    """Whether the variables have their full names."""
    variables: dict[str, xr.Variable] = field(default_factory=dict)
    attrs: Attrs = field(default_factory=dict)
    with_holes: list[str] = field(default_factory=list)
    """The variables that have no message for some of their places."""
    _lazy: dict[str, FileVariable] = field(default_factory=dict)
    _fields: dict[str, list[str]] = field(default_factory=dict)
    """The names of the coordinates of each data variable."""
    _said: list[Attrs] = field(default_factory=list)
    """The global attributes according to each variable."""

    def add(self, group: str, fields: Sequence[Field]) -> None:
        """Adds a group's fields. Each axis has the labels of all the variables that share it."""
        variables = grouped(fields, lambda f: f.name.text if self.full else f.name.short)
        known = {name: _attributes(own[0].message, self.options) for name, own in variables.items()}
        axes = {name: self._axes(own[0], known[name]) for name, own in variables.items()}
        labels: dict[str, set[Any]] = {}
        for name, own in variables.items():
            for key, axis in axes[name].items():
                labels.setdefault(axis, set()).update(one.place[key] for one in own)
        suffixes = grid_suffixes(fields)
        for name, own in variables.items():
            attrs, coordinates = copied(known[name].of_variable), []
            if len({one.message.value("dataType") for one in own}) > 1:
                attrs.pop("GRIB_dataType", None)
            along = {}
            for key, axis in axes[name].items():
                if axis in self.options.coords_as_attributes and len(labels[axis]) == 1:
                    attrs[f"GRIB_{axis}"] = list(labels[axis])
                    continue
                coordinates.append(axis)
                said = known[name].of_coordinates[known[name].level if key == LEVEL else key]
                if (variable := self._add_axis(group, axis, labels[axis], said)).dims:
                    along[key] = variable
            points, named = self._add_grid(group, own[0], suffixes[own[0].grid.identity])
            coordinates += named
            if set(_TIMES) <= set(coordinates):
                coordinates.append(self._add_valid_time(group, known[name]))
            coordinates += self._add_extra_coordinates(group, own, axes[name])
            # Rarely, a parameter has the name of a kind of level.
            path = qualified(group, f"{name}_field" if name in labels else name)
            self._fields[path] = coordinates
            self._add_field(path, own, along, points, attrs)
            self._said.append(known[name].of_dataset)
        self._said += map(_producer, grouped(fields, lambda f: id(f.message.product)).values())
        self.attrs |= {f"{group}/": {}} if group else {}

    def dataset(self, drop: Collection[str]) -> xr.Dataset:
        """Decodes the coordinates, and returns the dataset without the names in `drop`."""
        timed = {
            name: variable
            for name, variable in self.variables.items()
            if name not in self._lazy
            and variable.attrs.get("units", "").startswith(("sec", "hour"))
        }
        for variable in self.variables.values():
            variable.encoding = {"encode_cf": self.options.encode_cf, "dtype": variable.dtype}
            variable.encoding["original_shape"] = variable.shape
        with quiet():
            decoded = xr.decode_cf(
                xr.Dataset(coords=xr.Coordinates(timed, indexes={})), **self.options.decoders
            ).variables
        variables = {name: decoded.get(name, v) for name, v in self.variables.items()}
        for name, selection in self._lazy.items():
            coding = Coding.of(selection.dtypes[0], {})
            lazy = LazyValues(selection, coding, variables[name].encoding)
            variables[name].data = lazy.as_lazy_data()
        for name, coordinates in self._fields.items():
            starts = period_start(name, variables[name]) if self.full else {}
            named = (*coordinates, *map(base_name, starts))
            variables[name].encoding["coordinates"] = " ".join(n for n in named if n not in drop)
            variables |= starts
        variables = {name: v for name, v in variables.items() if name not in drop}
        data = {name: variables.pop(name) for name in self._fields if name in variables}
        agreed = {
            key: value
            for key, value in self._said[0].items()
            if all(own.get(key, value) == value for own in self._said)
        }
        if "GRIB_centre" not in agreed:
            agreed = {k: v for k, v in agreed.items() if "centre" not in k and k != "institution"}
        return xr.Dataset(data, variables, agreed | self.attrs)

    def _axes(self, first: Field, known: _Attributes) -> dict[str, str]:
        """Names the coordinate for each key that places a variable's messages."""
        level = first.name.level if self.full else known.level
        return {key: level if key == LEVEL else key for key in first.place}

    def _add_axis(self, group: str, name: str, labels: set[Any], attrs: Attrs) -> xr.Variable:
        if (path := qualified(group, name)) not in self.variables:
            values = np.array(sorted(labels, reverse=attrs.get("stored_direction") == "decreasing"))
            # Groups are joined along their own time, which must be a dimension for that.
            scalar = len(values) == 1 and self.options.squeeze and not (group and name == "time")
            dims, data = ((), values[0]) if scalar else ((path,), values)
            self.variables[path] = xr.Variable(dims, data, attrs)
        return self.variables[path]

    def _add_grid(self, group: str, first: Field, suffix: str) -> tuple[list[str], list[str]]:
        """Adds a grid's coordinates, and returns the names of its dimensions and of those."""
        grid, end = first.grid, f"_{suffix}" if suffix else ""
        dims = [qualified(group, dim + end) for dim in grid.dims]
        for (name, values), way in zip(grid.coordinates.items(), ("north", "east"), strict=False):
            if (path := qualified(group, name + end)) in self.variables:
                continue
            attrs = {"units": f"degrees_{way}", "standard_name": name, "long_name": name}
            if not grid.is_regular:
                array = PointArray(grid.shape, name, first.message.spans)
                self._add_lazy(path, dims, FileVariable.of(self.source, array), attrs)
                continue
            if name == "latitude" and values[0] > values[-1]:
                attrs["stored_direction"] = "decreasing"
            self.variables[path] = xr.Variable(path, values.copy(), attrs)
        return dims, [name + end for name in grid.coordinates]

    def _add_valid_time(self, group: str, known: _Attributes) -> str:
        if (path := qualified(group, "valid_time")) not in self.variables:
            time, step = (self.variables[qualified(group, name)] for name in _TIMES)
            seconds = np.add.outer(time.values, step.values * 3600)
            attrs = known.of_coordinates["valid_time"]
            self.variables[path] = xr.Variable((*time.dims, *step.dims), seconds, attrs)
        return "valid_time"

    def _add_extra_coordinates(
        self, group: str, fields: Sequence[Field], axes: Mapping[str, str]
    ) -> list[str]:
        """Adds the keys of `extra_coords`, each as a coordinate along the axis that it names."""
        keys = {axis: key for key, axis in axes.items()}
        for name, axis in self.options.extra_coords.items():
            along = self.variables.get(qualified(group, axis))
            pairs = {(one.place.get(keys.get(axis, "")), one.message.value(name)) for one in fields}
            if (
                along is None
                or axis not in keys
                or not len(pairs) == len(dict(pairs)) == along.size
            ):
                raise InvalidArgument(
                    f"{self.source.name} does not have one {name!r} for each {axis!r}.\n"
                    "Take it out of extra_coords, or choose other messages with filter_by_keys."
                )
            values = np.reshape([dict(pairs)[at] for at in along.values.flat], along.shape)
            self.variables[qualified(group, name)] = xr.Variable(along.dims, values)
        return list(self.options.extra_coords)

    def _add_field(
        self,
        path: str,
        fields: Sequence[Field],
        along: Mapping[str, xr.Variable],
        points: Sequence[str],
        attrs: Attrs,
    ) -> None:
        """Adds a data variable, whose dimensions are those `along` its keys and then `points`."""
        positions = {k: {at: i for i, at in enumerate(v.values.tolist())} for k, v in along.items()}
        placed = {tuple(own[f.place[key]] for key, own in positions.items()): f for f in fields}
        places = tuple(axis.size for axis in along.values())
        if len(placed) < math.prod(places):
            self.with_holes.append(path)
        narrow = all(one.fits_float32 for one in fields)
        dtype = np.dtype(self.options.values_dtype or (np.float32 if narrow else np.float64))
        array = MessageArray.of(path, placed, places, fields[0].grid.shape, dtype)
        dims = [*(str(axis.dims[0]) for axis in along.values()), *points]
        self._add_lazy(path, dims, Messages.of(self.source, array), attrs)

    def _add_lazy(self, path: str, dims: list[str], whole: FileVariable, attrs: Attrs) -> None:
        self._lazy[path] = whole
        stand_in = np.broadcast_to(np.zeros((), whole.dtypes[0]), whole.shape)
        self.variables[path] = xr.Variable(dims, stand_in, attrs)


def messages_of(variable: xr.Variable) -> Messages | None:
    """Returns the messages that a variable would read, if it is still only a selection of them."""
    found = find_selection(variable) if variable.size else None
    return found[0] if found and isinstance(found[0], Messages) else None


def other_names(variable: xr.Variable) -> set[str]:
    """Returns the short and full names of a variable's messages, or none if it is not GRIB."""
    messages = messages_of(variable) if "encode_cf" in variable.encoding else None
    names = messages.array.names if messages else ()
    return {text for name in names for text in (name.short, name.text)}


def period_start(name: str, variable: xr.Variable) -> dict[str, xr.Variable]:
    """Returns the coordinate that says where a variable's periods start, if it covers periods."""
    messages = messages_of(variable)
    if messages is None or np.isnan(hours := messages.column("start")).all():
        return {}
    dims = list(map(str, variable.dims))
    for axis in reversed(range(len(dims))):
        low, high = np.fmin.reduce(hours, axis), np.fmax.reduce(hours, axis)
        if base_name(dims[axis]) != "step" and np.array_equal(low, high, equal_nan=True):
            hours, _ = low, dims.pop(axis)
    attrs = {"long_name": f"lead time at which the period of {base_name(name)} starts"}
    starts = np.round(hours * 3600).astype("m8[s]").astype("m8[ns]")
    return {
        name + GRIB_START: xr.Variable(dims, starts, attrs, {"units": "hours", "dtype": "float64"})
    }


def _producer(fields: Sequence[Field]) -> Attrs:
    """Returns the global attributes that say who made these fields, which are of one product."""
    return {f"GRIB_{k}": fields[0].message.value(k) for k in ("edition", "centre", "subCentre")}


def _attributes(message: Message, options: GribOptions) -> _Attributes:
    """Asks cfgrib for a message's attributes, once for all that differ only in times and values."""
    import cfgrib

    asked = {
        "encode_cf": tuple(part for part in options.encode_cf if part != "geography"),
        "time_dims": tuple(options.time_dims),
        "ignore_keys": tuple(options.ignore_keys),
        "read_keys": tuple(options.read_keys),
    }
    key = tuple(asked.values())
    if key in message.product and not options.read_keys:
        return message.product[key]
    with message.handle():
        found = cfgrib.open_fieldset(
            [_WithoutPoints(message)], errors="ignore", cache_geo_coords=False, **asked
        )
        keys = (*(() if message["paramId"] else GRIB_PARAMETER), *GRIB_STATISTIC)
        quantity = {f"GRIB_{key}": message[key] for key in keys if key in message}
    attrs = {name: dict(variable.attributes) for name, variable in found.variables.items()}
    own = attrs.pop(next(name for name, v in found.variables.items() if v.dimensions)) | quantity
    own.pop("coordinates")
    level = own.get("GRIB_typeOfLevel", "level") if "vertical" in options.encode_cf else "level"
    # The history has the time of opening.
    dataset = {name: value for name, value in found.attributes.items() if name != "history"}
    message.product[key] = _Attributes(dataset, own, attrs, level)
    return message.product[key]


@dataclass
class _WithoutPoints:
    """A message that hides its coordinates from cfgrib, which would compute them each time."""

    message: Message

    def __getitem__(self, key: str) -> Any:
        if key == "latitudes":
            raise KeyError(key)
        return self.message[key]
