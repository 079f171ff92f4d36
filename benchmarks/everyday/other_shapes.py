"""Writes a second shape of input for everyday jobs, so that no speed holds for one shape alone.

Each function fills a folder with seeded, synthetic files, and `scale` multiplies their number.
"""

import uuid
from pathlib import Path

import anndata
import netCDF4
import numpy as np
import pandas as pd
import xarray as xr

from benchmarks.everyday.maps import packed_to_its_range
from benchmarks.everyday.samples import count_matrix
from benchmarks.inputs import weather, write_maps


def packed_months(out: Path, scale: float) -> None:
    """A netCDF4 file of packed 6-hourly maps for each month."""
    maps = weather(np.random.default_rng(0), 160, 241, 480)
    for number, month in enumerate(pd.date_range("2001", periods=round(24 * scale), freq="MS")):
        steps = pd.date_range(month, periods=4 * month.days_in_month, freq="6h")
        hours = ((steps - pd.Timestamp("2001")) / pd.Timedelta(hours=1)).to_numpy()
        values = maps[number % 30 :][: len(steps)]
        write_maps(out / f"tas_{month:%Y%m}.nc", "tas", hours, values, packed=True)


def classic_days(out: Path, scale: float) -> None:
    """Daily netCDF3 files of five variables on six levels, each packed to its own range."""
    maps = weather(np.random.default_rng(0), 40 * 6, 73, 144).reshape(40, 6, 73, 144)
    for number, day in enumerate(pd.date_range("1990", periods=round(200 * scale))):
        coords = {
            "time": pd.date_range(day, periods=4, freq="6h"),
            "level": [1000, 850, 700, 500, 300, 200],
            "lat": np.linspace(90, -90, 73),
            "lon": 2.5 * np.arange(144),
        }
        dataset = xr.Dataset(coords=coords, attrs={"history": f"retrieved on {day:%Y-%m-%d}"})
        dataset.time.encoding = {"units": "hours since 1900-01-01", "dtype": "i4"}
        for at, name in enumerate("tuvqz"):
            values = maps[(number + 7 * at) % 36 :][:4] + np.float32(number / 70)
            dataset[name] = packed_to_its_range(tuple(coords), values)
        dataset.to_netcdf(out / f"levels_{day:%Y%m%d}.nc", format="NETCDF3_CLASSIC")


def gzipped_studies(out: Path, scale: float) -> None:
    """Gzipped h5ad files of uneven size, with sorted genes, columns of text and embeddings."""
    for number in range(round(16 * scale)):
        random = np.random.default_rng(number)
        cells = int(random.integers(1000, 9000))
        genes = np.sort(random.permutation(45_000)[: random.integers(15_000, 40_000)])
        obs = {"barcode": [f"{code:016x}" for code in random.integers(2**62, size=cells)]}
        obs |= {f"count_{at}": random.integers(9000, size=cells) for at in range(4)}
        obs["doublet"] = random.random(cells) < 0.05
        anndata.AnnData(
            count_matrix(random, cells, len(genes), 1500),
            pd.DataFrame(obs, [f"study{number}_{cell}" for cell in range(cells)]),
            pd.DataFrame(index=[f"ENSG{gene:011}" for gene in genes]),
            obsm={"X_pca": random.random((cells, 50), "f4"), "X_umap": random.random((cells, 2))},
        ).write_h5ad(out / f"study_{number:03}.h5ad", compression="gzip")


def plates(out: Path, scale: float) -> None:
    """Uncompressed h5ad files of 96 deeply read cells, with 12 columns and 60,000 genes."""
    cells, genes = 96, 60_000
    var = pd.DataFrame(
        {"chromosome": pd.Categorical(np.arange(genes) % 23), "length": 500 + np.arange(genes)},
        [f"ENSG{gene:011}" for gene in range(genes)],
    )
    for number in range(round(160 * scale)):
        random = np.random.default_rng(number)
        obs = {f"metric_{at}": random.random(cells) for at in range(10)}
        obs["plate"] = pd.Categorical([f"plate{number}"] * cells)
        obs["well"] = [f"{'ABCDEFGH'[cell // 12]}{cell % 12 + 1}" for cell in range(cells)]
        names = [f"plate{number}_{well}" for well in obs["well"]]
        counts = count_matrix(random, cells, genes, 5000)
        sample = anndata.AnnData(counts, pd.DataFrame(obs, names), var)
        sample.write_h5ad(out / f"plate_{number:04}.h5ad")


def cmip_tree(out: Path, scale: float) -> None:
    """Files as CMIP has them, with bounds, a height, 30 attributes and an id of their own.

    Each model has its own grid, calendar and number of files.
    """
    for number in range(round(160 * scale)):
        name, model, random = f"var{number % 12}", number // 12, np.random.default_rng(number)
        for part in range(2 + model % 5):
            path = out / f"{name}_Amon_model{model}_{2001 + 2 * part}.nc"
            _write_cmip(path, name, model, 24 * part, random)


def _write_cmip(path: Path, name: str, model: int, month: int, random: np.random.Generator) -> None:
    lat, lon = 32 + model, 64 + 2 * model
    edges = {
        "time": 30.0 * np.arange(month, month + 25),
        "lat": np.linspace(-90, 90, lat + 1),
        "lon": np.linspace(0, 360, lon + 1),
    }
    with netCDF4.Dataset(path, "w", format="NETCDF4_CLASSIC") as file:
        file.setncatts({f"note_{at}": f"Note {at} on the runs of this project" for at in range(26)})
        file.source_id, file.variable_id = f"model{model}", name
        file.tracking_id = f"hdl:21.14100/{uuid.UUID(bytes=random.bytes(16))}"
        file.creation_date = f"2019-03-{random.integers(1, 29):02}T10:{random.integers(60):02}:00Z"
        file.createDimension("bnds", 2)
        for dim, own in edges.items():
            file.createDimension(dim, None if dim == "time" else len(own) - 1)
            file.createVariable(dim, "f8", (dim,))[:] = (own[1:] + own[:-1]) / 2
            file.createVariable(f"{dim}_bnds", "f8", (dim, "bnds"))[:] = np.c_[own[:-1], own[1:]]
            file[dim].bounds = f"{dim}_bnds"
        calendar = ("360_day", "noleap", "standard")[model % 3]
        file["time"].setncatts({"units": "days since 2001-01-01", "calendar": calendar})
        file.createVariable("height", "f8")[...] = 2
        chunks = {"zlib": True, "complevel": 1, "chunksizes": (1, lat, lon)}
        field = file.createVariable(name, "f4", tuple(edges), fill_value=1e20, **chunks)
        field.setncatts({"units": "K", "coordinates": "height", "cell_methods": "time: mean"})
        field[:] = weather(random, 24, lat, lon)
