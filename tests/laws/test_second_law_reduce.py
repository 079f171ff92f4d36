"""The second law: however an archive is cut into files, `Reduce` gives what xarray gives on all."""

import itertools
import random
import warnings

import numpy as np
import pytest
import xarray as xr

import beam_io
from beam_io.limits import LIMITS
from tests.support import climate, serial, slow
from tests.support.reducing import assert_reduced, reduced_by_xarray

CALENDARS = ("standard", "standard", "noleap", "360_day", "all_leap", "julian")
SPACINGS = {
    "5h": ("6h", "D", "36h", "5D", "MS", "time.hour", "time.dayofyear", "time"),
    "D": ("5D", "MS", "ME", "2MS", "QS-DEC", "time.month", "time.dayofyear", "time"),
    "11D": ("MS", "QS-DEC", "QE-FEB", "YS", "YE-JUN", "time.month", "time.season", "time"),
}
HOWS = ("mean", "sum", "min", "max", "std", "count")
PACKED = {"dtype": "i2", "scale_factor": 0.25, "add_offset": 270.0, "_FillValue": -32768}


def archive(choose, numbers):
    spacing, calendar = choose.choice(list(SPACINGS)), choose.choice(CALENDARS)
    start = f"2003-{choose.randint(1, 12):02}-{choose.randint(1, 28):02}"
    size = choose.randint(1, 70)
    time = xr.date_range(start, periods=size, freq=spacing, calendar=calendar)
    shape, dims = (size, 3, 2), ("time", "y", "x")
    values = 280 + np.round(numbers.normal(0, 20, shape) * 4) / 4
    holes = np.where(numbers.random(shape) < choose.choice([0, 0.1, 0.8]), np.nan, values)
    holes[:, 0, 0] = np.nan
    extremes = np.where(numbers.random(shape) < 0.02, np.copysign(np.inf, values - 280), values)
    kinds = {
        "holes": (dims, holes.astype("f4")),
        "packed": (dims, holes),
        "extremes": (dims, extremes),
        "offset": (dims[::-1], 1e9 + values.T),
        "integers": (dims, numbers.integers(-30000, 30000, shape, "i2")),
        "wet": (dims, values > 280),
        "series": ("time", values[:, 0, 0]),
    }
    whole = xr.Dataset(dict(choose.sample(sorted(kinds.items()), 2)), {"time": time})
    whole["area"] = ("y", "x"), numbers.random(shape[1:])
    if size > 4 and choose.random() < 0.4:
        first = choose.randrange(1, size - 2)
        whole = whole.drop_isel(time=range(first, choose.randrange(first + 1, size - 1)))
    return whole, choose.choice(SPACINGS[spacing])


def saved(whole, choose, folder):
    size = whole.sizes["time"]
    edges = sorted({0, size, *(choose.randrange(size) for _ in range(choose.randint(0, 3)))})
    paths, deep = [], choose.choice([1, 1, 4])
    for start, stop in itertools.pairwise(edges):
        part = whole.isel(time=slice(start, stop))
        encoding = {
            name: {"chunksizes": [min(deep, n) if d == "time" else 2 for d, n in v.sizes.items()]}
            | (PACKED if name == "packed" else {"_FillValue": 1e20} if name == "holes" else {})
            for name, v in part.data_vars.items()
        }
        paths.append(str(climate.save(part, folder / f"{choose.random()}.nc", **encoding)))
    return paths


def check(seed, folder):
    choose, numbers = random.Random(seed), np.random.default_rng(seed)
    whole, by = archive(choose, numbers)
    sides = {}
    if not by.startswith("time"):
        sides = {name: choose.choice([None, None, "left", "right"]) for name in ("closed", "label")}
    how = choose.choice([choose.choice(HOWS), choose.sample(HOWS, 3)])
    limits = {
        "reduced_block_bytes": choose.choice([16, 100, 2**20]),
        "reduced_steps": choose.choice([1, 3, 64]),
        "tile_bytes": choose.choice([100, 2**19]),
        "slab_bytes": choose.choice([200, 2**26]),
    }
    opened = serial.Pipeline().create(saved(whole, choose, folder)) | beam_io.OpenNetCDF()
    with LIMITS.using(**limits):
        reduced = opened | beam_io.Reduce(by, how, "keep", **sides, concat_dim="time")
        list(reduced | beam_io.WriteToZarr(folder / "store"))
    with warnings.catch_warnings(action="ignore"):
        expected = reduced_by_xarray(whole, by, how, **sides)
    assert_reduced(climate.stored(folder / "store"), expected)


@pytest.mark.parametrize("seed", [*range(8), *map(slow, range(8, 80))])
def test_reduce_gives_what_xarray_gives_on_the_whole_archive(seed, tmp_path):
    check(seed, tmp_path)
