"""Writes the maps that the everyday jobs read. They are seeded and synthetic.

Each function fills a folder, and `scale` multiplies the number of files or of steps.
"""

import calendar
import shutil
from pathlib import Path

import netCDF4
import numpy as np
import pandas as pd
import xarray as xr

from benchmarks.inputs import weather, write_maps


def yearly(out: Path, scale: float) -> None:
    """A netCDF4 file of daily maps for each year. To save time, the maps repeat every 4 years."""
    for year in range(1901, 1901 + round(16 * scale)):
        days = pd.date_range(str(year), periods=365 + calendar.isleap(year))
        hours = ((days - pd.Timestamp("2001")) / pd.Timedelta(hours=1)).to_numpy()
        path, random = out / f"tas_{year}.nc", np.random.default_rng(year)
        if (earlier := out / f"tas_{year - 4}.nc").exists():
            with netCDF4.Dataset(shutil.copy(earlier, path), "a") as file:
                file["time"][:] = hours
                file["tas"][0] = weather(random, 1, 180, 360)
        else:
            write_maps(path, "tas", hours, weather(random, len(days), 180, 360), packed=False)


def grib(out: Path, scale: float) -> None:
    """A GRIB2 file for each day, with 8 global fields at a quarter degree in simple packing."""
    import eccodes

    message = eccodes.codes_grib_new_from_samples("regular_ll_pl_grib2")
    grid = {
        "Ni": 1440,
        "Nj": 721,
        "latitudeOfFirstGridPointInDegrees": 90,
        "latitudeOfLastGridPointInDegrees": -90,
        "longitudeOfFirstGridPointInDegrees": 0,
        "longitudeOfLastGridPointInDegrees": 359.75,
        "iDirectionIncrementInDegrees": 0.25,
        "jDirectionIncrementInDegrees": 0.25,
    }
    eccodes.codes_set_key_vals(message, grid | {"level": 500, "bitsPerValue": 16})
    maps = weather(np.random.default_rng(0), 11, 721, 1440).reshape(11, -1).astype("f8")
    for number, day in enumerate(pd.date_range("2020", periods=round(40 * scale))):
        with (out / f"analysis_{day:%Y%m%d}.grib2").open("wb") as file:
            for field, name in enumerate(("t", "u", "v", "w", "q", "r", "gh", "vo")):
                eccodes.codes_set(message, "shortName", name)
                eccodes.codes_set(message, "dataDate", int(f"{day:%Y%m%d}"))
                eccodes.codes_set_values(message, maps[(number + field) % 11] + number / 8)
                eccodes.codes_write(message, file)
    eccodes.codes_release(message)


def maps_store(out: Path, scale: float) -> None:
    """A Zarr store as xarray writes it by default, with 8 maps in a chunk."""
    import dask.array

    def block(block_id: tuple[int, ...]) -> np.ndarray:
        return weather(np.random.default_rng(block_id[0]), 8, 180, 360)

    chunks = ((8,) * round(480 * scale), (180,), (360,))
    values = dask.array.map_blocks(block, chunks=chunks, meta=np.empty((0, 0, 0), "f4"))
    coords = {
        "time": pd.date_range("2001", periods=len(values), freq="6h"),
        "lat": np.linspace(-89.5, 89.5, 180),
        "lon": np.arange(360.0),
    }
    xr.Dataset({"tas": (tuple(coords), values, {"units": "K"})}, coords).to_zarr(out / "maps.zarr")


def catalogue(out: Path, scale: float) -> None:
    """Five small yearly files of monthly maps for each pair of a variable and a model.

    To save time, the values repeat every 50 models.
    """
    for number in range(round(1000 / 3 * scale)):
        name, model = f"var{number % 20}", f"model{number // 20}"
        random = np.random.default_rng(number)
        for year in range(2001, 2006):
            path = out / f"{name}_Amon_{model}_{year}.nc"
            if number >= 1000:
                shutil.copy(out / f"{name}_Amon_model{number % 1000 // 20}_{year}.nc", path)
                continue
            months = pd.date_range(str(year), periods=12, freq="MS")
            hours = ((months - pd.Timestamp("2001")) / pd.Timedelta(hours=1)).to_numpy()
            write_maps(path, name, hours, weather(random, 12, 36, 72), packed=False)


def packed_to_its_range(dims: tuple[str, ...], values: np.ndarray) -> xr.Variable:
    """Returns a variable that is stored as int16, scaled from its least value to its greatest."""
    low, high = float(values.min()), float(values.max())
    packing = {"scale_factor": (high - low) / 65_532, "add_offset": (high + low) / 2}
    packing |= {"dtype": "i2", "_FillValue": -32767}
    return xr.Variable(dims, values, {"units": "K"}, packing)


def classic(out: Path, scale: float) -> None:
    """Monthly netCDF3 files of three record variables, each packed to its own range."""
    maps = weather(np.random.default_rng(0), 160, 181, 360)
    for number, month in enumerate(pd.date_range("1990", periods=round(12 * scale), freq="MS")):
        steps = pd.date_range(month, periods=4 * month.days_in_month, freq="6h")
        coords = {"time": steps, "lat": np.linspace(90, -90, 181), "lon": np.arange(360.0)}
        dataset = xr.Dataset(coords=coords)
        dataset.time.encoding = {"units": "hours since 1900-01-01", "dtype": "i4"}
        for at, name in enumerate(("t2m", "d2m", "skt")):
            values = maps[(number + 7 * at) % 30 :][: len(steps)] + np.float32(number / 7)
            dataset[name] = packed_to_its_range(tuple(coords), values)
        path = out / f"surface_{month:%Y%m}.nc"
        dataset.to_netcdf(path, format="NETCDF3_64BIT", unlimited_dims="time")


def bricks(out: Path, scale: float) -> None:
    """A file for each variable and year, with 8 levels, in chunks that span 60 steps.

    To save time, the years have the same values.
    """
    for number, name in enumerate(("ta", "ua", "va")):
        values = weather(np.random.default_rng(number), 360 * 8, 96, 144).reshape(360, 8, 96, 144)
        clock = {"units": "days since 2001-01-01", "calendar": "360_day"}
        coords = {
            "time": ("time", np.arange(360.0), clock),
            "plev": np.linspace(100_000, 30_000, 8),
            "lat": np.linspace(-90, 90, 96),
            "lon": 2.5 * np.arange(144),
        }
        chunks = {"zlib": True, "complevel": 1, "chunksizes": (60, 2, 48, 72)}
        first = out / f"{name}_2001.nc"
        xr.Dataset({name: (tuple(coords), values)}, coords).to_netcdf(
            first, encoding={name: chunks}
        )
        for year in range(1, round(3 * scale)):
            with netCDF4.Dataset(shutil.copy(first, out / f"{name}_{2001 + year}.nc"), "a") as file:
                file["time"][:] += 360 * year


def granules(out: Path, scale: float) -> None:
    """A file for each day, with its own epoch and `actual_range`."""
    for number, day in enumerate(pd.date_range("2005", periods=round(800 * scale))):
        maps = weather(np.random.default_rng(number), 1, 150, 300)
        write_maps(path := out / f"sst_{day:%Y%m%d}.nc", "sst", np.array([12]), maps, packed=False)
        with netCDF4.Dataset(path, "a") as file:
            file["time"].units = f"hours since {day:%Y-%m-%d}"
            file["sst"].actual_range = np.array([maps.min(), maps.max()])
            file.history = f"made on {day:%Y-%m-%d}"


def wide(out: Path, scale: float) -> None:
    """A model's history files, each of one step and 150 variables, without compression."""
    maps = weather(np.random.default_rng(0), 157, 96, 144)
    for number in range(round(32 * scale)):
        with netCDF4.Dataset(out / f"run.h0.{number:04}.nc", "w") as file:
            for dim, size in (("time", None), ("lat", 96), ("lon", 144)):
                file.createDimension(dim, size)
                file.createVariable(dim, "f8", (dim,))[:] = np.arange(size) if size else [number]
            file["time"].setncatts({"units": "days since 1850-01-01", "calendar": "noleap"})
            for at in range(150):
                field = file.createVariable(f"FIELD{at:03}", "f4", ("time", "lat", "lon"))
                field.setncatts({"units": "K", "long_name": f"Field {at}"})
                field[0] = maps[(number + at) % 157] + number
