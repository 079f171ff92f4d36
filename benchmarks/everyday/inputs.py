"""Writes the inputs of the everyday jobs. They are seeded and synthetic.

Each function fills a folder, and `scale` multiplies the number of files or of steps.
"""

import calendar
import shutil
from pathlib import Path

import h5py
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


def _counts(random: np.random.Generator, cells: int, genes: int, per_cell: int) -> dict:
    """Returns the arrays of a CSR matrix of counts, with about `per_cell` genes in each cell."""
    gaps = random.integers(1, 2 * genes // per_cell, (cells, per_cell * 11 // 10), np.int32)
    columns = gaps.cumsum(axis=1, dtype=np.int32)
    kept = columns < genes
    indptr = np.concatenate([[0], kept.sum(axis=1).cumsum()])
    data = random.geometric(0.45, indptr[-1]).astype("i4")
    return {"data": data, "indices": columns[kept].astype("i8"), "indptr": indptr}


def ranger(out: Path, scale: float) -> None:
    """Cell Ranger's .h5 files, each with 8,000 cells and 36,000 genes."""
    cells, genes = 8000, 36_000
    features = {
        "id": [f"ENSG{gene:011}" for gene in range(genes)],
        "name": [f"GENE{gene}" for gene in range(genes)],
        "feature_type": ["Gene Expression"] * genes,
        "genome": ["GRCh38"] * genes,
    }
    for number in range(round(6 * scale)):
        random = np.random.default_rng(number)
        letters = random.choice(np.frombuffer(b"ACGT", "u1"), (cells, 16)).view("S16").ravel()
        with h5py.File(out / f"sample_{number:03}.h5", "w") as file:
            for name, values in _counts(random, cells, genes, 2000).items():
                chunk = (min(len(values), 80_000),)
                packing = {"compression": 1, "shuffle": True, "chunks": chunk}
                file.create_dataset(f"matrix/{name}", data=values, **packing)
            file["matrix/barcodes"] = np.char.add(np.sort(letters), b"-1")
            file["matrix/shape"] = np.array([genes, cells], "i4")
            for name, values in features.items():
                file[f"matrix/features/{name}"] = np.array(values, "S")
