"""Write the benchmark inputs: seeded, synthetic, and about as compressible as the real thing.

    python benchmarks/inputs.py WORKLOAD DIR [--scale N]

climate  monthly netCDF4 files of uneven length, float32, zlib + shuffle, one map per chunk
daily    many one-step netCDF4 files, packed int16, zlib + shuffle
cells    gzip h5ad files with a CSR count matrix and categorical obs columns

--scale multiplies the number of files. Needs numpy and netCDF4, or anndata for `cells`.
"""

import argparse
import calendar
from pathlib import Path

import numpy as np


def weather(rng: np.random.Generator, steps: int, ny: int, nx: int) -> np.ndarray:
    """A smooth temperature field in kelvin, with drifting waves and noise."""
    lat = np.linspace(-np.pi / 2, np.pi / 2, ny, dtype="f4")[None, :, None]
    lon = np.linspace(0, 2 * np.pi, nx, dtype="f4")[None, None, :]
    phase = rng.uniform(0, 6, (steps, 1, 1)).astype("f4")
    field = 250 + 45 * np.cos(lat) + 6 * np.sin(3 * lon + phase) * np.cos(2 * lat)
    return field + 0.2 * rng.standard_normal((steps, ny, nx), dtype="f4")


def write_maps(path: Path, name: str, hours: np.ndarray, maps: np.ndarray, packed: bool) -> None:
    import netCDF4

    _, ny, nx = maps.shape
    with netCDF4.Dataset(path, "w") as nc:
        nc.title = "synthetic benchmark input"
        for dim, size in (("time", None), ("lat", ny), ("lon", nx)):
            nc.createDimension(dim, size)
        time = nc.createVariable("time", "f8", ("time",))
        time.units, time.calendar = "hours since 2001-01-01", "standard"
        time[:] = hours
        nc.createVariable("lat", "f8", ("lat",))[:] = np.linspace(-90, 90, ny)
        nc.createVariable("lon", "f8", ("lon",))[:] = np.linspace(0, 360, nx, endpoint=False)
        dtype, fill = ("i2", -999) if packed else ("f4", 1e20)
        var = nc.createVariable(
            name,
            dtype,
            ("time", "lat", "lon"),
            fill_value=fill,
            zlib=True,
            complevel=1,
            shuffle=True,
            chunksizes=(1, ny, nx),
        )
        var.units = "K"
        if packed:
            var.scale_factor, var.add_offset = np.float32(0.01), np.float32(200)
        var[:] = maps


def climate(out: Path, scale: float) -> None:
    start = 0
    for n in range(round(36 * scale)):
        year, month = 2001 + n // 12, 1 + n % 12
        steps = 8 * calendar.monthrange(year, month)[1]
        maps = weather(np.random.default_rng(n), steps, 192, 288)
        hours = 3 * np.arange(start, start + steps)
        write_maps(out / f"tas_{year}{month:02}.nc", "tas", hours, maps, packed=False)
        start += steps


def write_day(out: Path, n: int) -> Path:
    path, maps = out / f"sst_{n:06}.nc", weather(np.random.default_rng(n), 1, 180, 360)
    write_maps(path, "sst", np.array([24 * n]), maps, packed=True)
    return path


def daily(out: Path, scale: float) -> None:
    for n in range(round(2000 * scale)):
        write_day(out, n)


def cells(out: Path, scale: float) -> None:
    import anndata
    import pandas as pd
    import scipy.sparse

    genes, rows = 20_000, 10_000
    var = pd.DataFrame(index=[f"ENSG{g:011}" for g in range(genes)])
    expressed = np.random.default_rng(0).beta(0.25, 3.5, genes).astype("f4")
    for n in range(round(16 * scale)):
        rng = np.random.default_rng(n + 1)
        blocks = (rng.random((1000, genes), dtype="f4") < expressed for _ in range(rows // 1000))
        x = scipy.sparse.vstack([scipy.sparse.csr_matrix(b, dtype="f4") for b in blocks], "csr")
        x.data = rng.geometric(0.45, x.nnz).astype("f4")
        obs = pd.DataFrame(
            {
                "donor": pd.Categorical([f"donor{n}"] * rows),
                "cell_type": pd.Categorical([f"type{t}" for t in rng.integers(n, n + 12, rows)]),
                "total_counts": np.asarray(x.sum(axis=1)).ravel(),
            },
            index=[f"s{n}_cell{i}" for i in range(rows)],
        )
        data = anndata.AnnData(x, obs, var, obsm={"X_pca": rng.random((rows, 30), dtype="f4")})
        data.write_h5ad(out / f"sample_{n:04}.h5ad", compression="gzip")


if __name__ == "__main__":
    makers = {"climate": climate, "daily": daily, "cells": cells}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workload", choices=makers)
    parser.add_argument("dir", type=Path)
    parser.add_argument("--scale", type=float, default=1)
    args = parser.parse_args()
    args.dir.mkdir(parents=True, exist_ok=True)
    makers[args.workload](args.dir, args.scale)
