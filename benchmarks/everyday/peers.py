"""The everyday jobs as they are done without beam-io. Each writes Zarr 2 with Blosc lz4.

    python -m benchmarks.everyday.peers JOB SOURCE_FOLDER TARGET [zarrs]

Each function imports only what it needs.
"""

import collections
import itertools
import multiprocessing
import sys
from pathlib import Path
from typing import Any

from benchmarks.everyday import steps
from benchmarks.peers import ZSTD_BLOCK, compressor

_NESTED = {
    "combine": "nested",
    "concat_dim": "time",
    "data_vars": "minimal",
    "coords": "minimal",
    "compat": "override",
}


def _open(files: list[Any], **options: Any) -> Any:
    import xarray as xr

    xr.set_options(file_cache_maxsize=100_000)
    return xr.open_mfdataset(files, **{**_NESTED, "chunks": {"time": -1}, **options})


def _write(dataset: Any, target: Path, chunks: dict[str, int] | None, codec: Any = None) -> None:
    dataset = dataset.drop_encoding() if chunks is None else dataset.drop_encoding().chunk(chunks)
    encoding = {name: {"compressors": [codec or compressor(2)]} for name in dataset.variables}
    dataset.to_zarr(target, zarr_format=2, encoding=encoding)


def grib(files: list[Path], target: Path) -> None:
    cfgrib = {"engine": "cfgrib", "backend_kwargs": {"indexpath": ""}, "chunks": {}}
    _write(_open(files, **cfgrib, data_vars="all"), target, {"time": 4})


def rezarr(files: list[Path], target: Path) -> None:
    import xarray as xr

    # Larger blocks than the store's make a smaller graph, which saves about a tenth of the time.
    maps = xr.open_zarr(files[0], chunks={"time": 480})
    _write(maps, target, {"time": -1, "lat": 10, "lon": 10})


def monthly(files: list[Path], target: Path) -> None:
    _write(_open(files).resample(time="MS").mean(), target, {"time": 120})


def climatology(files: list[Path], target: Path) -> None:
    import xarray as xr

    months = _open(files).tas.groupby("time.month")
    _write(xr.Dataset({"tas_mean": months.mean(), "tas_std": months.std()}), target, {"month": 12})


def anomaly(files: list[Path], target: Path) -> None:
    _write(_open(files, preprocess=steps.anomaly), target, {"time": 30})


def rolling(files: list[Path], target: Path) -> None:
    _write(steps.rolling(_open(files)), target, {"time": 30})


def _one_store(files: list[Path], target: Path) -> None:
    import xarray as xr

    options = {key: value for key, value in _NESTED.items() if key not in ("combine", "concat_dim")}
    _write(xr.concat([xr.load_dataset(file) for file in files], "time", **options), target, None)


def catalogue(files: list[Path], target: Path) -> None:
    import xarray  # noqa: F401  Both processes inherit it.

    stores = collections.defaultdict(list)
    for file in files:
        variable, _, model, _ = file.name.split("_")
        stores[target / model / f"{variable}.zarr"].append(file)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        pool.starmap(_one_store, [(own, store) for store, own in stores.items()])


def recipe(files: list[Path], target: Path) -> None:
    import numcodecs

    codec = numcodecs.Blosc("zstd", 1, blocksize=ZSTD_BLOCK)
    _write(_open(files) - 273.15, target, {"time": 30}, codec)


def classic(files: list[Path], target: Path) -> None:
    _write(_open(files), target, {"time": 100})


def bricks(files: list[Path], target: Path) -> None:
    by_name = itertools.groupby(files, lambda file: file.name.split("_")[0])
    nested = [list(own) for _, own in by_name]
    whole = {"time": 60, "plev": -1, "lat": -1, "lon": -1}
    _write(_open(nested, concat_dim=[None, "time"], chunks=whole), target, {"time": 10})


def granules(files: list[Path], target: Path) -> None:
    _write(_open(files), target, {"time": 100})


def region(files: list[Path], target: Path) -> None:
    _write(_open(files).sel(lat=slice(35, 60), lon=slice(0, 30)), target, {"time": 3650})


def wide(files: list[Path], target: Path) -> None:
    _write(_open(files), target, {"time": 48})


def _write_cells(atlas: Any, target: Path) -> None:
    import anndata

    anndata.settings.auto_shard_zarr_v3 = False
    anndata.settings.zarr_write_format = 2
    atlas.write_zarr(target)


def studies(files: list[Path], target: Path) -> None:
    import anndata

    samples = [anndata.read_h5ad(file) for file in files]
    _write_cells(anndata.concat(samples, join="outer", merge="same"), target)


wells = studies


def _stack_ranger(files: list[Path]) -> Any:
    import anndata
    import scanpy

    return anndata.concat([scanpy.read_10x_h5(file) for file in files], merge="same")


def ranger(files: list[Path], target: Path) -> None:
    _write_cells(_stack_ranger(files), target)


def lognorm(files: list[Path], target: Path) -> None:
    import scanpy

    scanpy.pp.normalize_total(atlas := _stack_ranger(files), target_sum=1e4)
    scanpy.pp.log1p(atlas)
    _write_cells(atlas, target)


if __name__ == "__main__":
    if sys.argv[4:] == ["zarrs"]:
        import zarr

        zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    globals()[sys.argv[1]](sorted(Path(sys.argv[2]).iterdir()), Path(sys.argv[3]))
