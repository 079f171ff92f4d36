"""One job through one of the other tools, writing Zarr 2 with Blosc lz4.

    python benchmarks/peers.py TOOL SOURCE_FOLDER TARGET CHUNKS_AS_JSON

Each tool imports only what it needs, since pangeo-forge runs in an environment of its own.
"""

import json
import sys
from pathlib import Path
from typing import Any

TWO_PROCESSES = [
    "--runner=FnApiRunner",
    "--direct_num_workers=2",
    "--direct_running_mode=multi_processing",
]


def lz4() -> Any:
    import numcodecs

    return numcodecs.Blosc("lz4", 5, numcodecs.Blosc.SHUFFLE)


def open_archive(files: list[str]) -> Any:
    """The whole archive under dask, with its packing kept."""
    import xarray as xr

    dataset = xr.open_mfdataset(
        files, combine="nested", concat_dim="time", data_vars="minimal", coords="minimal",
        compat="override", chunks={"time": -1},
    )  # fmt: skip
    for variable in dataset.variables.values():
        kept = ("dtype", "_FillValue", "scale_factor", "add_offset", "units", "calendar")
        variable.encoding = {key: value for key, value in variable.encoding.items() if key in kept}
        variable.encoding["compressors"] = [lz4()]
    return dataset


def xarray_dask(files: list[str], target: str, chunks: dict[str, int]) -> None:
    open_archive(files).chunk(chunks).to_zarr(target, zarr_format=2)


def xarray_beam(files: list[str], target: str, chunks: dict[str, int]) -> None:
    import apache_beam as beam
    import xarray_beam as xbeam

    dataset = open_archive(files)
    sizes = dict(dataset.sizes)
    source = sizes | {"time": max(dataset.chunksizes["time"])}
    wanted = sizes | {dim: size for dim, size in chunks.items() if size != -1}
    # Blocks are read straight onto the target grid. Only time series need a rechunk.
    source = source if chunks["time"] == -1 else wanted
    itemsize = max(variable.dtype.itemsize for variable in dataset.data_vars.values())
    # Unless it is told the packing, xarray-beam stores floats.
    template, encoding = xbeam.make_template(dataset), {n: dataset[n].encoding for n in dataset}
    with beam.Pipeline(argv=TWO_PROCESSES) as pipeline:
        pieces = pipeline | xbeam.DatasetToChunks(dataset, source)
        if source != wanted:
            pieces |= xbeam.Rechunk(sizes, source, wanted, itemsize)
        _ = pieces | xbeam.ChunksToZarr(target, template, wanted, zarr_format=2, encoding=encoding)


def pangeo_forge(files: list[str], target: str, chunks: dict[str, int]) -> None:
    import apache_beam as beam
    import xarray as xr
    from pangeo_forge_recipes import transforms
    from pangeo_forge_recipes.patterns import pattern_from_file_sequence

    if chunks["time"] == -1:
        chunks = chunks | {"time": sum(xr.open_dataset(file).sizes["time"] for file in files)}
    pattern, path = pattern_from_file_sequence(files, "time"), Path(target)
    with beam.Pipeline(argv=TWO_PROCESSES) as pipeline:
        _ = (
            pipeline
            | beam.Create(pattern.items())
            | transforms.OpenURLWithFSSpec()
            | transforms.OpenWithXarray(file_type=pattern.file_type)
            | transforms.StoreToZarr(pattern.combine_dim_keys, path.name, str(path.parent), chunks)
        )


def _anndata_in_zarr_2() -> Any:
    """Zarr 2's default codec is Blosc lz4."""
    import anndata

    anndata.settings.auto_shard_zarr_v3 = False
    anndata.settings.zarr_write_format = 2
    return anndata


def anndata_concat(files: list[str], target: str, _: Any) -> None:
    anndata = _anndata_in_zarr_2()
    anndata.concat([anndata.read_h5ad(file) for file in files], join="outer").write_zarr(target)


def concat_on_disk(files: list[str], target: str, _: Any) -> None:
    _anndata_in_zarr_2().experimental.concat_on_disk(files, target, join="outer")


TOOLS = {
    "xarray + dask": xarray_dask,
    "xarray-beam": xarray_beam,
    "pangeo-forge": pangeo_forge,
    "anndata concat": anndata_concat,
    "concat_on_disk": concat_on_disk,
}

if __name__ == "__main__":
    tool, folder, target, chunks = sys.argv[1:]
    TOOLS[tool](sorted(map(str, Path(folder).iterdir())), target, json.loads(chunks))
