"""The four jobs through beam-io and its peers, and through beam-io at two scales."""

import json
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import xarray as xr
import xxhash
import zarr

from benchmarks.measure import BEAM_IO, TARGET, Measurement, inputs, measure, warm

OURS = "beam-io"
NETCDF_PEERS = ("xarray + dask", "xarray-beam", "pangeo-forge")
CONTENDER = 1.5
"""A peer is run again only if its first time is within this factor of the fastest peer's."""


@dataclass(frozen=True)
class Job:
    workload: str
    chunks: dict[str, int]
    peers: tuple[str, ...]
    goal: float

    def command(self, folder: Any) -> list[Any]:
        chunks = ["--chunks", ",".join(f"{dim}={n}" for dim, n in self.chunks.items())] * bool(
            self.chunks
        )
        kind = "h5ad" if self.workload == "cells" else "netcdf"
        return [
            *BEAM_IO,
            kind,
            folder,
            "--target",
            TARGET,
            *chunks,
            "--zarr-format",
            2,
            "--compressor",
            "lz4",
        ]


JOBS = {
    "blocks": Job("climate", {"time": 200}, NETCDF_PEERS, 2),
    "series": Job("climate", {"time": -1, "lat": 16, "lon": 16}, NETCDF_PEERS, 1.5),
    "daily": Job("daily", {"time": 100}, NETCDF_PEERS, 2),
    "cells": Job("cells", {}, ("anndata concat", "concat_on_disk"), 2),
}


def compare(
    job: Job, scale: float, runs: int, time_cap: float, pangeo_forge: str
) -> dict[str, Any]:
    """Each tool's median time and peak memory. They take turns, and must write equal stores."""
    folder, script = inputs(job.workload, scale), Path(__file__).with_name("peers.py")
    commands = {OURS: job.command(folder)} | {
        peer: [
            pangeo_forge if peer == "pangeo-forge" else sys.executable,
            script,
            peer,
            folder,
            TARGET,
            json.dumps(job.chunks),
        ]
        for peer in job.peers
    }
    found: dict[str, list[Measurement]] = {tool: [] for tool in commands}
    digests = {}
    for run in range(runs):
        for tool, command in commands.items():
            if run and tool != OURS:
                fastest = min(
                    found[peer][0].seconds for peer in job.peers if not found[peer][0].stopped
                )
                if found[tool][0].stopped or found[tool][0].seconds > CONTENDER * fastest:
                    continue
            warm(folder)
            found[tool].append(result := measure(command, time_cap))
            print(
                f"  {tool}: {result.stopped or f'{result.seconds:.1f} s'}, "
                f"{result.memory / 1e9:.2f} GB",
                flush=True,
            )
            if not run and not result.stopped:
                digests[tool] = content_digest(job)
                if digests[tool] != digests[OURS]:
                    raise RuntimeError(f"The stores of {tool} and {OURS} differ.")
    return {tool: summary(results) for tool, results in found.items()}


def summary(results: list[Measurement]) -> dict[str, Any]:
    return {
        "seconds": statistics.median(result.seconds for result in results),
        "memory": max(result.memory for result in results),
        "runs": len(results),
        "stopped": next((result.stopped for result in results if result.stopped), None),
    }


def content_digest(job: Job) -> str:
    group, state = zarr.open_group(TARGET, mode="r"), xxhash.xxh3_128()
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
    state.update(repr((array.chunks, array.dtype, array.compressors[0].cname)).encode())
    for cell in np.ndindex(*array.cdata_shape):
        state.update(np.ascontiguousarray(array.blocks[cell]))
    with xr.open_zarr(TARGET, consolidated=False, chunks=None) as dataset:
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
