"""The jobs through beam-io and its peers, and through beam-io at two scales."""

import contextlib
import json
import operator
import os
import statistics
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

from benchmarks.measure import BEAM_IO, TARGET, WORK, Measurement, inputs, measure, warm
from tests.support import services

OURS, LIMIT = "beam-io", "the bare limit"
XARRAY = ("xarray + dask", "xarray + dask, zarrs")
NETCDF_PEERS = (*XARRAY, "xarray-beam", "pangeo-forge", LIMIT)
ANNDATA = ("anndata concat", "anndata concat, zarrs")
H5AD_PEERS = (*ANNDATA, "concat_on_disk", "concat_on_disk, zarrs", LIMIT)


@dataclass(frozen=True)
class Job:
    workload: str
    chunks: dict[str, int]
    peers: tuple[str, ...]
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
    "blocks": Job("climate", {"time": 200}, NETCDF_PEERS, 3),
    "series": Job("climate", {"time": -1, "lat": 16, "lon": 16}, NETCDF_PEERS, 2.6),
    "daily": Job("daily", {"time": 100}, NETCDF_PEERS, 4.5),
    "cells": Job("cells", {}, H5AD_PEERS, 3),
}
VARIATIONS = {
    "blocks, default flags": replace(COPIES["blocks"], peers=XARRAY, goal=2.5, zarr_format=3),
    "cells, default flags": replace(COPIES["cells"], peers=ANNDATA, goal=2.5, zarr_format=3),
    "blocks, S3 to S3": replace(COPIES["blocks"], peers=XARRAY, goal=2, in_bucket=True),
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
        fs = s3fs.S3FileSystem(use_listings_cache=False, **options)
        for name in ("sources", "stores"):
            fs.mkdir(name)
        fs.put(f"{folder}/", "sources/", recursive=True, batch_size=4)

        def empty() -> None:
            if keys := fs.find("stores"):
                fs.rm(keys)

        yield "s3://sources/*.nc", "s3://stores/store.zarr", empty


def compare(
    job: Job, scale: float, runs: int, time_cap: float, pangeo_forge: str
) -> dict[str, Any]:
    folder, here = inputs(job.workload, scale), Path(__file__).parent
    on_disk = contextlib.nullcontext((folder, TARGET, lambda: None))
    with _bucket(folder) if job.in_bucket else on_disk as (source, target, empty):
        commands, given = {OURS: job.command(source, target)}, [source, target]
        for peer in job.peers:
            python = pangeo_forge if peer == "pangeo-forge" else sys.executable
            commands[peer] = (
                [python, here / "limit.py", *given, json.dumps(job.chunks)]
                if peer == LIMIT
                else [
                    python,
                    here / "peers.py",
                    peer,
                    *given,
                    json.dumps(job.chunks),
                    job.zarr_format,
                ]
            )
        return take_turns(
            commands, folder, runs, time_cap, lambda: content_digest(job, target), empty
        )


def peers_of(tools: dict[str, Any]) -> dict[str, Any]:
    return {tool: own for tool, own in tools.items() if tool not in (OURS, LIMIT)}


def fastest(tools: dict[str, Any]) -> str:
    """The peer to beat. One that was stopped counts only if none finished."""
    peers = peers_of(tools)
    return min(
        peers, key=lambda tool: (bool(peers[tool].get("stopped")), peers[tool].get("seconds"))
    )


def take_turns(
    commands: dict[str, list[Any]],
    folder: Path,
    runs: int,
    time_cap: float,
    digest: Callable[[], Any],
    before: Callable[[], None] = lambda: None,
    same: Callable[[Any, Any], bool] = operator.eq,
) -> dict[str, Any]:
    """Each tool's median time and peak memory. They must write stores with the `same` digest.

    After the first round, only the peer that leads so far is run again. If its median falls
    behind another's single run, that run counts. A peer that finished once keeps that time,
    also if it is stopped in a later round.
    """
    found: dict[str, list[Measurement]] = {tool: [] for tool in commands}
    peers, digests = peers_of(found), {}
    for run in range(runs):
        so_far = {tool: summary(results) for tool, results in peers.items() if results}
        for tool, command in commands.items():
            if run and tool in peers and (tool != fastest(so_far) or so_far[tool]["stopped"]):
                continue
            before()
            warm(folder)
            result = measure(command, time_cap)
            if not (run and result.stopped and tool in peers):
                found[tool].append(result)
            print(
                f"  {tool}: {result.stopped or f'{result.seconds:.1f} s'}, "
                f"{result.memory / 1e9:.2f} GB",
                flush=True,
            )
            if not run and not result.stopped and tool != LIMIT:
                digests[tool] = digest()
                if not same(digests[OURS], digests[tool]):
                    raise RuntimeError(f"The stores of {tool} and {OURS} differ.")
    return {tool: summary(results) for tool, results in found.items()}


def summary(results: list[Measurement]) -> dict[str, Any]:
    return {
        "seconds": statistics.median(result.seconds for result in results),
        "memory": max(result.memory for result in results),
        "runs": len(results),
        "stopped": next((result.stopped for result in results if result.stopped), None),
    }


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
