"""One job through one of the other tools, writing Zarr 2 with Blosc lz4 or Zarr 3 with Blosc zstd.

    python benchmarks/peers.py "TOOL[, zarrs]" SOURCES TARGET CHUNKS_AS_JSON ZARR_FORMAT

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

ZSTD_BLOCK = 2**19
"""The peers get the blocks that beam-io gives zstd, which are faster than Blosc's own."""


def compressor(zarr_format: int) -> Any:
    import numcodecs
    import zarr

    if zarr_format == 3:
        return zarr.codecs.BloscCodec(
            cname="zstd", clevel=1, shuffle="shuffle", blocksize=ZSTD_BLOCK
        )
    return numcodecs.Blosc("lz4", 5, numcodecs.Blosc.SHUFFLE)


def open_archive(files: list[str], zarr_format: int) -> Any:
    """The whole archive under dask, with its packing kept."""
    import xarray as xr

    dataset = xr.open_mfdataset(
        files, combine="nested", concat_dim="time", data_vars="minimal", coords="minimal",
        compat="override", chunks={"time": -1},
    )  # fmt: skip
    for variable in dataset.variables.values():
        kept = ("dtype", "_FillValue", "scale_factor", "add_offset", "units", "calendar")
        variable.encoding = {key: value for key, value in variable.encoding.items() if key in kept}
        variable.encoding["compressors"] = [compressor(zarr_format)]
    return dataset


def xarray_dask(files: list[str], target: Any, chunks: dict[str, int], zarr_format: int) -> None:
    open_archive(files, zarr_format).chunk(chunks).to_zarr(target, zarr_format=zarr_format)


def xarray_dask_computing(
    files: list[str], target: Any, chunks: dict[str, int], zarr_format: int
) -> None:
    celsius = (open_archive(files, zarr_format) - 273.15).chunk(chunks)
    encoding = {name: {"compressors": [compressor(zarr_format)]} for name in celsius}
    celsius.to_zarr(target, zarr_format=zarr_format, encoding=encoding)


def xarray_beam(files: list[str], target: Any, chunks: dict[str, int], zarr_format: int) -> None:
    import apache_beam as beam
    import xarray_beam as xbeam

    dataset = open_archive(files, zarr_format)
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
        _ = pieces | xbeam.ChunksToZarr(
            target, template, wanted, zarr_format=zarr_format, encoding=encoding
        )


def pangeo_forge(files: list[str], target: str, chunks: dict[str, int], _: int) -> None:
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


def _anndata(zarr_format: int) -> Any:
    """Zarr 2's default codec is Blosc lz4. Zarr 3 is sharded, as beam-io's is."""
    import anndata

    anndata.settings.auto_shard_zarr_v3 = False
    anndata.settings.zarr_write_format = zarr_format
    anndata.settings.auto_shard_zarr_v3 = zarr_format == 3
    return anndata


def anndata_concat(files: list[str], target: str, _: Any, zarr_format: int) -> None:
    import zarr

    anndata = _anndata(zarr_format)
    atlas = anndata.concat([anndata.read_h5ad(file) for file in files], join="outer")
    atlas.strings_to_categoricals()
    group = zarr.open_group(target, mode="w", zarr_format=zarr_format)
    options = {"compressors": [compressor(3)]} if zarr_format == 3 else {}
    anndata.io.write_elem(group, "/", atlas, dataset_kwargs=options)


def concat_on_disk(files: list[str], target: str, _: Any, zarr_format: int) -> None:
    _anndata(zarr_format).experimental.concat_on_disk(files, target, join="outer")


TOOLS = {
    "xarray + dask, computing": xarray_dask_computing,
    "xarray + dask": xarray_dask,
    "xarray-beam": xarray_beam,
    "pangeo-forge": pangeo_forge,
    "anndata concat": anndata_concat,
    "concat_on_disk": concat_on_disk,
}


def main(tool: str, sources: str, target: Any, chunks: str, zarr_format: str) -> None:
    if with_zarrs := tool.endswith(", zarrs"):
        import zarr

        zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})
    if sources.startswith("s3://"):
        import fsspec

        # Whole files at once, which is faster than HDF5's small reads through a stream.
        files = fsspec.open_local(f"simplecache::{sources}")
    else:
        files = sorted(map(str, Path(sources).iterdir()))
    if with_zarrs and target.startswith("s3://"):
        import obstore

        target = zarr.storage.ObjectStore(obstore.store.from_url(target))  # zarrs has no fsspec.
    TOOLS[tool.removesuffix(", zarrs")](files, target, json.loads(chunks), int(zarr_format))


if __name__ == "__main__":
    main(*sys.argv[1:])
