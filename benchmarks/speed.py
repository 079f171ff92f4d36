"""The four copy jobs and their variations, beside their peers and at two scales."""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from unittest import mock

import anndata
import numpy as np
import s3fs
import xarray as xr
import xxhash
import zarr

from benchmarks.measure import BEAM_IO, TARGET, WORK, inputs, measure, warm
from benchmarks.turns import BARE, OURS, Effort, summary, take_turns
from tests.support import services

XARRAY = ("xarray + dask, zarrs", "xarray + dask")
OTHERS = ("xarray-beam", "pangeo-forge", BARE)
ANNDATA = ("anndata concat, zarrs", "anndata concat")
H5AD_PEERS = (*ANNDATA, "concat_on_disk", "concat_on_disk, zarrs", BARE)


@dataclass(frozen=True)
class Job:
    workload: str
    chunks: dict[str, int]
    peers: tuple[str, ...]
    """The first is the one that has been the fastest."""
    goal: float
    flags: tuple[str, ...] = ()
    zarr_format: int = 2
    """2 is written with Blosc lz4, and 3 with beam-io's default, Blosc zstd."""
    in_bucket: bool = False

    def command(self, source: object, target: object = TARGET) -> list[Any]:
        kind, flags = "h5ad" if self.workload == "cells" else "netcdf", list(self.flags)
        if self.chunks:
            flags += ["--chunks", ",".join(f"{dim}={n}" for dim, n in self.chunks.items())]
        if self.zarr_format == 2:
            flags += ["--zarr-format", "2", "--compressor", "lz4"]
        return [*BEAM_IO, kind, source, "--target", target, *flags]


COPIES = {
    "blocks": Job("climate", {"time": 200}, XARRAY + OTHERS, 3),
    "series": Job("climate", {"time": -1, "lat": 16, "lon": 16}, XARRAY + OTHERS, 2.6),
    "daily": Job("daily", {"time": 100}, XARRAY[::-1] + OTHERS, 4.5),
    "cells": Job("cells", {}, H5AD_PEERS, 3),
}
VARIATIONS = {
    "blocks, default flags": replace(COPIES["blocks"], peers=XARRAY[::-1], goal=2.5, zarr_format=3),
    "cells, default flags": replace(COPIES["cells"], peers=ANNDATA[::-1], goal=2.5, zarr_format=3),
    "blocks, S3 to S3": replace(COPIES["blocks"], peers=XARRAY, goal=1.8, in_bucket=True),
    "computed": replace(
        COPIES["blocks"],
        peers=("xarray + dask, computing", "xarray + dask, computing, zarrs"),
        goal=2,
        flags=("--apply", "benchmarks.steps:celsius"),
    ),
}
JOBS = COPIES | VARIATIONS


@contextlib.contextmanager
def _bucket(folder: Path) -> Iterator[tuple[str, str, Callable[[], None]]]:
    """The sources and the target on MinIO, and what empties that target."""
    with (
        tempfile.TemporaryDirectory(dir=WORK) as home,
        services.minio(Path(home)) as options,
        mock.patch.dict(
            os.environ,
            AWS_ACCESS_KEY_ID=options["key"],
            AWS_SECRET_ACCESS_KEY=options["secret"],
            AWS_ENDPOINT_URL=options["endpoint_url"],
            AWS_ALLOW_HTTP="true",
            AWS_EC2_METADATA_DISABLED="true",
        ),
    ):
        s3fs.S3FileSystem.clear_instance_cache()  # Or zarr would ask an earlier job's server.
        fs = s3fs.S3FileSystem(use_listings_cache=False, **options)
        for name in ("sources", "stores"):
            fs.mkdir(name)
        fs.put(f"{folder}/", "sources/", recursive=True, batch_size=4)

        def empty() -> None:
            if keys := fs.find("stores"):
                fs.rm(keys)

        yield "s3://sources/*.nc", "s3://stores/store.zarr", empty


def compare(name: str, effort: Effort) -> dict[str, Any]:
    job = JOBS[name]
    folder, here = inputs(job.workload, effort.scale), Path(__file__).parent
    on_disk = contextlib.nullcontext((folder, TARGET, lambda: None))
    with _bucket(folder) if job.in_bucket else on_disk as (source, target, empty):
        commands, given = {OURS: job.command(source, target)}, [source, target]
        for peer in job.peers:
            python = effort.pangeo_forge if peer == "pangeo-forge" else sys.executable
            commands[peer] = (
                [python, here / "limit.py", *given, json.dumps(job.chunks)]
                if peer == BARE
                else [
                    python,
                    here / "peers.py",
                    peer,
                    *given,
                    json.dumps(job.chunks),
                    job.zarr_format,
                ]
            )
        return take_turns(commands, folder, effort, lambda: content_digest(job, target), empty)


def content_digest(job: Job, store: Any = TARGET) -> str:
    group, state = zarr.open_group(store, mode="r"), xxhash.xxh3_128()
    if job.workload == "cells":
        for name, dtype in {
            "X/data": "f4",
            "X/indices": "i8",
            "X/indptr": "i8",
            "obsm/X_pca": "f4",
        }.items():
            for start in range(0, group[name].shape[0], 2**24):
                state.update(group[name][start : start + 2**24].astype(dtype).tobytes())
        for name in ("obs", "var"):
            frame = anndata.io.read_elem(group[name])
            state.update(frame[sorted(frame)].to_csv().encode())
        return state.hexdigest()
    array = group["sst" if job.workload == "daily" else "tas"]
    codec = array.compressors[0].cname
    state.update(repr((array.chunks, array.dtype, getattr(codec, "value", codec))).encode())
    for cell in np.ndindex(*array.cdata_shape):
        state.update(np.ascontiguousarray(array.blocks[cell]))
    with xr.open_zarr(store, consolidated=False, chunks=None) as dataset:
        for name in ("time", "lat", "lon"):
            state.update(dataset[name].values.tobytes())
    return state.hexdigest()


def scaling(name: str, scales: tuple[float, float]) -> dict[str, Any]:
    results = {}
    for scale in sorted(scales, reverse=True):
        job = JOBS[name]
        if name == "series":
            # The same bytes per chunk as at scale 1: ten times the steps, a tenth of the area.
            job = Job(job.workload, {"time": -1, "lat": 4, "lon": round(64 / scale)}, (), 0)
        warm(folder := inputs(job.workload, scale))
        results[f"{scale:g}"] = summary([measure(job.command(folder))])
    return results
