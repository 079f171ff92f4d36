"""Downloads with workers that share no disk, and the cost of latency."""

import sys
from pathlib import Path
from typing import Any

import beam_io
from benchmarks.measure import TARGET, WORK, inputs, measure
from benchmarks.speed import JOBS
from tests.support import runners
from tests.support.server import Server


def downloads(scale: float) -> dict[str, Any]:
    folder = inputs("climate", scale)
    with Server(folder) as server:
        measure([sys.executable, "-m", "benchmarks.network", server.url("*.nc")])
    return {
        "sources": sum(file.stat().st_size for file in folder.iterdir()),
        "downloaded": server.sent,
    }


def latency(scale: float) -> dict[str, Any]:
    folder, seconds = inputs("daily", scale), {}
    with Server(folder) as server:
        (listed := WORK / "urls.txt").write_text("\n".join(server.urls(sorted(folder.iterdir()))))
        for name, server.latency in (("without", 0), ("with", 0.05)):
            seconds[name] = measure(JOBS["daily"].command(f"@{listed}")).seconds
    return seconds


def _blocks_on_isolated_workers(pattern: str, staging: Path) -> None:
    staging.mkdir(exist_ok=True)
    with runners.isolated(runners.private(staging, "4g")) as pipeline:
        _ = (
            pipeline
            | beam_io.ListFiles(pattern)
            | beam_io.OpenNetCDF(staging_dir=staging)
            | beam_io.WriteToZarr(
                TARGET, chunks=JOBS["blocks"].chunks, zarr_format=2, compressor="lz4"
            )
        )


if __name__ == "__main__":
    _blocks_on_isolated_workers(sys.argv[1], WORK / "staging")
