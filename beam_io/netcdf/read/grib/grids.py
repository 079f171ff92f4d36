"""The grid of a GRIB message: its dimensions, where its points lie, and their order."""

import collections
from dataclasses import dataclass

import numpy as np

from beam_io.engine.grid import Shape
from beam_io.netcdf.read.grib.messages import Message, read_key
from beam_io.values import digest

_REGULAR = ("regular_ll", "regular_gg")
_CURVILINEAR = (
    *("rotated_ll", "rotated_gg", "lambert", "lambert_azimuthal_equal_area"),
    *("albers", "polar_stereographic"),
)
"""The other grids that cfgrib gives two dimensions. It gives all the rest one."""
_SCANNING = ("iScansNegatively", "jScansPositively", "jPointsAreConsecutive")
_ALTERNATING = "alternativeRowScanning"
_KEPT = 4
_known: "collections.OrderedDict[tuple[object, ...], Grid]" = collections.OrderedDict()
"""The grids that were last used in this process. Computing one takes as long as many messages."""


@dataclass(frozen=True, eq=False)
class Grid:
    """A grid with the dimensions that cfgrib gives it."""

    dims: tuple[str, ...]
    shape: Shape
    coordinates: dict[str, np.ndarray]
    """The latitudes and longitudes, unless ecCodes cannot compute them."""
    identity: str
    """A digest of where the points lie, as one grid has many notations."""

    @property
    def is_regular(self) -> bool:
        return self.dims == ("latitude", "longitude")


def grid_of(message: Message, geography: bool = True) -> Grid:
    """Returns a message's grid. Without `geography`, it is a plain list of points."""
    section = message.get("md5GridSection") or message.get("gridDefinition")
    key = section, message["numberOfPoints"], geography
    if (found := _known.get(key)) is None:
        with message.handle() as handle:
            found = _known[key] = _compute(message, handle, geography, str(key))
        if len(_known) > _KEPT:
            _known.popitem(last=False)
    return found


def in_rows(values: np.ndarray, handle: int, shape: Shape) -> np.ndarray:
    """Arranges a message's values in the shape of its grid. It may change them in place."""
    if len(shape) == 1:
        return values.reshape(shape)
    by_column = read_key(handle, "jPointsAreConsecutive:int")
    lines = values.reshape(shape[::-1] if by_column else shape)
    if read_key(handle, f"{_ALTERNATING}:int"):
        lines[1::2] = lines[1::2, ::-1]
    return lines.T if by_column else lines


def _compute(message: Message, handle: int, geography: bool, notation: str) -> Grid:
    kind = message["gridType"]
    dims: tuple[str, ...] = ("values",)
    shape: Shape = (message["numberOfPoints"],)
    if geography and kind in (*_REGULAR, *_CURVILINEAR):
        dims = ("latitude", "longitude") if kind in _REGULAR else ("y", "x")
        shape = message["Ny"], message["Nx"]
    if dims[0] == "latitude":
        found = [np.atleast_1d(read_key(handle, f"distinct{d.title()}s")) for d in dims]
        if message.get("iScansNegatively") and found[1][0] < found[1][-1]:
            found[1] = found[1][::-1]
        if tuple(len(own) for own in found if own.dtype.kind == "f") != shape:
            raise ValueError("the corners and the spacing of its grid contradict each other")
    else:
        found = _points(handle, kind, shape)
    identity = digest(dims, *(np.round(own, 5) + 0.0 for own in found)) if found else notation
    return Grid(dims, shape, dict(zip(("latitude", "longitude"), found, strict=False)), identity)


def _points(handle: int, kind: str, shape: Shape) -> list[np.ndarray]:
    """Returns the latitude and the longitude of each value, as `in_rows` arranges those.

    ecCodes lists the points of a projection from the south-west, whatever the order of the values.
    A copy of the message whose values are their own positions shows how it pairs the two.
    """
    import eccodes

    scanning = [read_key(handle, key) or 0 for key in (*_SCANNING, _ALTERNATING)]
    if scanning == [0, 1, 0, 0] or kind.startswith("reduced") or not read_key(handle, "Nx"):
        found = [read_key(handle, key) for key in ("latitudes", "longitudes")]
        return [] if found[0] is None else [np.reshape(own, shape) for own in found]
    probe = eccodes.codes_clone(handle)
    try:
        plain = {"bitmapPresent": 0, "packingType": "grid_simple", "decimalScaleFactor": 0}
        straight = {_ALTERNATING: 0} if scanning[-1] and len(shape) == 2 else {}
        for key, value in (plain | {"bitsPerValue": 32} | straight).items():
            eccodes.codes_set(probe, key, value)
        eccodes.codes_set_values(probe, np.arange(np.prod(shape), dtype=float))
        if (triples := read_key(probe, "latLonValues")) is None:
            return []
        *found, positions = triples.reshape(-1, 3).T
        return [in_rows(own[np.argsort(positions)], probe, shape) for own in found]
    finally:
        eccodes.codes_release(probe)
