"""The second law: `CombineDatasets | Apply` gives what xarray does on the archive in memory."""

from random import Random

import numpy as np
import pytest
import xarray as xr

import beam_io
from beam_io.limits import LIMITS
from tests.support import climate, serial

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def halfway(ds):
    times = ds.indexes["time"]
    return ds.interp(time=times[:-1] + (times[1:] - times[:-1]) / 2)


def monthly_anomaly(ds):
    months = ds.groupby("time.month")
    return months - months.mean()


FUNCTIONS = {
    "rolling": lambda ds: ds.rolling(time=5).mean(),
    "centred": lambda ds: ds.rolling(time=4, center=True, min_periods=1).max(),
    "diff": lambda ds: ds.diff("time"),
    "shift": lambda ds: ds.shift(time=-2),
    "interp": halfway,
    "resample": lambda ds: ds.resample(time="MS").mean(),
    "weeks": lambda ds: ds.resample(time="9D", closed="right").sum(),
    "coarsen": lambda ds: ds.coarsen(time=4, boundary="trim").mean(),
    "groupby": lambda ds: ds.groupby("time.month").std(),
    "monthly anomaly": monthly_anomaly,
    "cumsum": lambda ds: ds.cumsum("time"),
    "standardised": lambda ds: (ds - ds.mean("time")) / ds.std("time"),
    "quantile": lambda ds: ds.chunk(time=-1).quantile(0.5, "time"),
    "stride": lambda ds: ds.isel(time=slice(1, None, 3)),
    "reversed": lambda ds: ds.isel(lat=slice(None, None, -1)).transpose("lon", ...).diff("time"),
    "loads": lambda ds: ds - float(ds.tas.max()),
}


def archive(random):
    """One dataset with gaps and missing values, and the parts into which it is cut."""
    calendar, steps = random.choice(["standard", "noleap", "360_day"]), random.randint(15, 40)
    times = xr.date_range("2000-02-10", periods=steps, freq="3D", calendar=calendar)
    numbers = np.random.default_rng(random.randrange(100))
    values = numbers.normal(280, 5, (steps, 2, 3))
    values[numbers.random(values.shape) < random.choice([0, 0.1])] = np.nan
    coords = {"time": times, "lat": [10.0, 20.0], "lon": [0.0, 1.0, 2.0]}
    whole = xr.Dataset({"tas": (("time", "lat", "lon"), values, {"units": "K"})}, coords)
    steps -= random.choice([0, 3])
    whole = whole.isel(time=sorted(random.sample(range(len(times)), steps)))
    cuts = sorted(random.sample(range(1, steps), random.randint(0, 5)))
    spans = zip([0, *cuts], [*cuts, None], strict=True)
    return whole, [whole.isel(time=slice(*span)) for span in spans]


def check(random, folder, names):
    whole, parts = archive(random)
    files = climate.save_all(random.sample(parts, len(parts)), folder)
    chunks = {"lat": random.choice([1, 2])}
    with LIMITS.using(dask_chunk_bytes=random.choice([24, 48, 200, 2**20])):
        elements = serial.Pipeline().create(list(map(str, files))) | beam_io.OpenNetCDF()
        elements |= beam_io.CombineDatasets()
        for name in names:
            elements |= beam_io.Apply(FUNCTIONS[name])
            whole = FUNCTIONS[name](whole).compute()
        chunks |= {"time": random.choice([7, 50])} if "time" in whole.dims else {}
        serial.Run(elements, beam_io.WriteToZarr(folder / "out.zarr", chunks=chunks)).finish()
    xr.testing.assert_allclose(climate.stored(folder / "out.zarr"), whole, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_gives_what_it_does_on_the_whole_archive(tmp_path, name):
    check(Random(name), tmp_path, [name])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(48))
def test_so_do_two_functions_in_a_row(tmp_path, seed):
    random = Random(seed)
    first = random.choice(["centred", "diff", "shift", "cumsum", "standardised", "reversed"])
    check(random, tmp_path, [first, list(FUNCTIONS)[seed % len(FUNCTIONS)]])
