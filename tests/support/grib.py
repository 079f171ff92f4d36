"""Writes GRIB messages, and finds each in a store by its keys. Only ecCodes and xarray read."""

import datetime

import numpy as np
import pytest
import xarray as xr

eccodes = pytest.importorskip("eccodes")

DEGREE = 10**6
GRID = {
    "Ni": 4,
    "Nj": 3,
    "iDirectionIncrement": DEGREE,
    "jDirectionIncrement": DEGREE,
    "latitudeOfFirstGridPoint": 2 * DEGREE,
    "latitudeOfLastGridPoint": 0,
    "longitudeOfFirstGridPoint": 0,
    "longitudeOfLastGridPoint": 3 * DEGREE,
    "bitsPerValue": 12,
}


def message(value, sample="regular_ll_sfc_grib2", grid=GRID, **keys):
    """A map of three by four points, which all have this value or a little more."""
    handle = eccodes.codes_grib_new_from_samples(sample)
    for key, own in (grid | keys).items():
        eccodes.codes_set(handle, key, own)
    sizes = [
        eccodes.codes_get(handle, key) for key in (("Nx", "Ny") if grid else ["numberOfPoints"])
    ]
    ramp = np.arange(np.prod(sizes)) / 16
    eccodes.codes_set_values(handle, value if np.ndim(value) else value + ramp)
    data = eccodes.codes_get_message(handle)
    eccodes.codes_release(handle)
    return data


def rain(value, steps, **keys):
    return message(
        value, productDefinitionTemplateNumber=8, shortName="tp", **keys, stepRange=steps
    )


def aloft(value, level, **keys):
    return message(value, typeOfLevel="isobaricInhPa", level=level, **keys)


def member(value, number, **keys):
    return message(value, productDefinitionTemplateNumber=1, number=number, **keys)


def write(path, *parts):
    path.write_bytes(b"".join(parts))
    return path


def write_all(folder, *files):
    return [write(folder / f"{i}.grib", *parts) for i, parts in enumerate(files)]


def read(path):
    """Yields the keys, latitudes, longitudes and values of each field."""
    wanted = "paramId typeOfLevel stepType number parameterNumber dataDate dataTime".split()  # noqa: SIM905
    eccodes.codes_grib_multi_support_on()
    try:
        with open(path, "rb") as file:
            eccodes.codes_grib_multi_support_reset_file(file)
            while h := eccodes.codes_grib_new_from_file(file):
                keys = {
                    k: eccodes.codes_get(h, k) for k in wanted if eccodes.codes_is_defined(h, k)
                }
                keys |= {
                    k: eccodes.codes_get(h, k, float) for k in ("level", "startStep", "endStep")
                }
                eccodes.codes_set(h, "missingValue", 1e30)
                points = eccodes.codes_get_array(h, "latLonValues").reshape(-1, 3).T
                eccodes.codes_release(h)
                yield keys, *points[:2], np.where(points[2] == 1e30, np.nan, points[2])
    finally:
        eccodes.codes_grib_multi_support_off()


def opened(target):
    groups = xr.open_groups(target, engine="zarr", chunks=None, decode_timedelta=True)
    return {path: group.load() for path, group in groups.items()}


def places(groups, keys):
    """Yields each map of the store whose attributes and coordinates are those of a message."""
    run = datetime.datetime.strptime(f"{keys['dataDate']}{keys['dataTime']:04}", "%Y%m%d%H%M")
    labels = {"time": np.datetime64(run), "step": np.timedelta64(int(keys["endStep"]), "h")}
    labels |= {"number": keys.get("number"), keys["typeOfLevel"]: keys["level"]}
    for path, group in groups.items():
        for name, field in group.data_vars.items():
            said = ("paramId", "typeOfLevel", "stepType", "parameterNumber")
            if any(field.attrs.get(f"GRIB_{k}", keys.get(k)) != keys.get(k) for k in said):
                continue
            named = {*field.dims, *field.encoding["coordinates"].split()}
            own = field.drop_vars(set(field.coords) - named)
            levels = [c for c in named if c.startswith(keys["typeOfLevel"])]
            wanted = (
                labels
                | dict.fromkeys(levels, keys["level"])
                | {f"{name}_start": np.timedelta64(int(keys["startStep"]), "h")}
            )
            try:
                own = own.sel({dim: wanted[dim] for dim in own.dims if dim in wanted})
            except KeyError:
                continue
            if all(own[c] == label for c, label in wanted.items() if c in own.coords):
                yield (path, name, *map(str, labels.values())), own


def holds(field, latitudes, longitudes, values):
    """Whether a map has these values at these points, rounded at most to its own type."""
    axes = [next(field[c] for c in field.coords if c.startswith(n)) for n in ("latit", "longit")]
    if field.size != values.size:
        return False
    own = [axis.broadcast_like(field).transpose(*field.dims).values.ravel() for axis in axes]
    own, given = [*own, field.values.ravel()], [latitudes, longitudes, values.astype(field.dtype)]
    own, given = (np.array(x)[:, np.lexsort(np.round(x[:2], 6))] for x in (own, given))
    return np.allclose(own[:2], given[:2]) and np.array_equal(own[2], given[2], equal_nan=True)


def assert_has_every_message(target, *files):
    """Asserts that each message is in its place, and that all other places are empty."""
    groups, filled = opened(target), set()
    for keys, *points in (field for file in files for field in read(file)):
        found = {place for place, field in places(groups, keys) if holds(field, *points)}
        assert found, keys
        filled |= found if not np.isnan(points[2]).all() else set()
    grid = ("latitude", "longitude", "y", "x", "values")
    fields = (field for group in groups.values() for field in group.data_vars.values())
    maps = (f.notnull().any([d for d in f.dims if d.split("_")[0] in grid]) for f in fields)
    assert sum(int(own.sum()) for own in maps) == len(filled)
    return groups["/"]
