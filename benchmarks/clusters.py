"""What a large cluster would do with a plan, and a check of that on workers that share no disk.

python -m benchmarks.clusters

A projection sends stand-ins for the files' values to the tasks of a real plan, and asks each batch
what it would stage. It takes every batch to run on a machine of its own, which is the worst case.
"""

import collections
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import apache_beam as beam
import netCDF4
import numpy as np
import zarr

import beam_io
from beam_io.engine import grid
from beam_io.engine.byte_ranges import Filters
from beam_io.engine.combiner import Combiner
from beam_io.engine.grid import Shape
from beam_io.engine.inputs import Description
from beam_io.engine.layout import Piece
from beam_io.engine.plan import Task, make_plan
from beam_io.hdf5.checked_chunks import CheckedChunks
from beam_io.limits import LIMITS
from beam_io.netcdf.combiner import DatasetCombiner
from beam_io.netcdf.read.lazy_variables import FileVariable
from beam_io.netcdf.read.netcdf4 import Hdf5Array
from beam_io.storage import excerpts
from beam_io.storage.backend import Pin
from beam_io.storage.location import Location
from beam_io.storage.source import Source
from beam_io.text import KiB, MiB, format_size
from benchmarks.planning import ERA5_CHUNKS, WORKER, cell_files, era5_files, schema_of, sent
from tests.support import runners
from tests.support.server import Server

OPENING_BYTES, INDEX_BYTES = 192 * KiB, 800
"""The allowance for a netCDF file's header and for each entry of its index, both read twice."""
HEADER = ["Job", "Sources", "Batches", "Work for each", "Downloaded", "Largest batch"]
_NAMES = {
    "deflated": "165 files of 2 GB, under deflate",
    "plain": "The same without checksums, in chunks that end where files do",
    "straddling": "The same without checksums, in chunks that span files",
    "era5": "ERA5, from maps to time series",
    "cells": "100 million cells in 10,000 files",
    "isolated": "A small job, projected and then run on isolated workers",
}


def project(
    combiner: Combiner,
    files: Iterable[Description],
    path: str,
    shapes: Sequence[Shape],
    sizes: Sequence[int],
    chunks: Shape | None,
    opening: int,
) -> dict[str, Any]:
    """Plans a job whose files hold arrays of these shapes, which follow each other at `path`.

    `chunks` is their shape if they have checksums, and `opening` what it takes to open all files.
    """
    in_parts = chunks is not None and 16 * math.prod(shapes[0]) >= LIMITS.remote_batch_bytes
    files = [
        replace(
            file,
            input=replace(
                file.input, origin=replace(file.input.origin, size=size), in_parts=in_parts
            ),
        )
        for file, size in zip(files, sizes, strict=True)
    ]
    plan = make_plan(schema_of(combiner, sent(files)).layout, WORKER, cores=2)
    needs, start = collections.defaultdict(list), 0
    for file, shape in zip(files, shapes, strict=True):
        values = _stand_in(file, shape, chunks if in_parts else None)
        region = ((start, start := start + shape[0]), *grid.whole(shape[1:]))
        for at, piece in Piece(path, region, values).split(plan.routes[path].first_box):
            needs[plan.batch(Task(path, at))] += piece.values.bytes_needed()
    downloaded = opening
    for own in needs.values():
        parts = excerpts.plan(own)
        downloaded += sum(parts[s].size if s in parts else s.pin.size for s in dict(own))
    work: collections.Counter[object] = collections.Counter()
    for task in plan.tasks():
        work[plan.batch(task) if task.stage == 1 else task] += plan.task_bytes(task)
    return {
        "sources": sum(sizes),
        "batches": plan.workers(1),
        "second_pass": plan.workers(2),
        "work": sum(map(plan.task_bytes, plan.tasks(1))),
        "downloaded": downloaded,
        "opening": opening,
        "largest": max(work.values()) / work.total(),
        "scratch": plan.scratch_bytes,
    }


def _stand_in(file: Description, shape: Shape, chunks: Shape | None) -> FileVariable:
    """Gives a lazy array for a file's values, whose chunks are all of one size."""
    origin, dtype = file.input.origin, np.dtype("f4")
    source = Source(Location.of(origin.name), Pin(origin.size, origin.version), origin)
    values = FileVariable.of(source, Hdf5Array(shape, dtype, chunks, "values"))
    if chunks is None:
        return values
    counts = tuple(map(grid.ceil_div, shape, chunks))
    edges = np.linspace(0, origin.size, math.prod(counts) + 1).astype(np.int64)
    spans = np.stack([edges[:-1], edges[1:]], -1).reshape(*counts, 2)
    numbers = tuple(map(np.arange, counts))
    return values.at({"values": CheckedChunks(Filters(), dtype, shape, chunks, numbers, spans)})


def project_maps(
    sizes: Sequence[int],
    steps: int,
    chunks: dict[str, int],
    checksums: bool,
    shape: tuple[int, int] = (721, 1440),
) -> dict[str, Any]:
    """Projects a job on files of these sizes, which hold so many maps in a chunk each."""
    files = era5_files(len(sizes), steps, shape, source_chunks=1)
    opening = (OPENING_BYTES + INDEX_BYTES * steps * checksums) * len(sizes)
    arrays = [(steps, *shape)] * len(sizes), sizes, (1, *shape) if checksums else None
    return project(DatasetCombiner.of(chunks=chunks), files, "t2m", *arrays, opening)


def project_cells(count: int, rows: int, entries: int) -> dict[str, Any]:
    """Projects an atlas from uncompressed files. Each is staged whole to be opened."""
    from beam_io.h5ad.combiner import AtlasCombiner
    from beam_io.h5ad.options import Options

    combiner, sizes = AtlasCombiner(Options(label="file", qc=True)), [8 * entries] * count
    files = cell_files(count, rows, entries)
    return project(combiner, files, "X/data", [(entries,)] * count, sizes, None, sum(sizes))


def write_maps(folder: Path, count: int, steps: int, shape: Shape, zlib: bool) -> list[Path]:
    """Writes files like those of `era5_files`, with noise in each value's lowest bits."""
    random, paths = np.random.default_rng(0), [folder / f"part_{n}.nc" for n in range(count)]
    for number, path in enumerate(paths):
        with netCDF4.Dataset(path, "w") as file:
            for dim, size in zip(("time", "lat", "lon"), (steps, *shape), strict=True):
                file.createDimension(dim, size)
                first = number * steps if dim == "time" else 0
                file.createVariable(dim, "i8", dim)[:] = first + np.arange(size)
            file["time"].units = "hours since 1970-01-01"
            options = {"zlib": zlib, "complevel": 1, "chunksizes": (1, *shape)}
            maps = file.createVariable("t2m", "f4", ("time", "lat", "lon"), **options)
            maps[:] = 280 + random.random(maps.shape, np.float32)
    return paths


def on_isolated_workers(folder: Path, count: int, steps: int, batch_bytes: int) -> dict[str, Any]:
    """Projects a job with small batches, runs it, and adds what its server sent as `measured`.

    The store must hold what the netCDF library reads from the files.
    """
    shape, chunks = (360, 720), {"time": 5}
    paths = write_maps(folder, count, steps, shape, zlib=True)
    with LIMITS.using(remote_batch_bytes=batch_bytes):
        found = project_maps([path.stat().st_size for path in paths], steps, chunks, True, shape)
    (staging := folder / "staging").mkdir()
    workers = runners.isolated(runners.private(staging), remote_batch_bytes=batch_bytes)
    with Server(folder) as server, workers as pipeline:
        _ = (
            pipeline
            | beam.Create(server.urls(paths))
            | beam_io.OpenNetCDF(staging_dir=staging)
            | beam_io.WriteToZarr(folder / "store.zarr", chunks=chunks, max_memory=WORKER)
        )
    stored = zarr.open_array(folder / "store.zarr" / "t2m", mode="r")
    for number, path in enumerate(paths):
        with netCDF4.Dataset(path) as file:
            if not np.array_equal(stored[number * steps : (number + 1) * steps], file["t2m"][:]):
                raise RuntimeError(f"The store differs from {path.name}.")
    return found | {"measured": server.sent, "requests": len(server.requests)}


def clusters() -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the name and the figures of each row of the table."""
    large = [2 * 10**9] * 165
    yield "deflated", project_maps(large, 730, {"time": 8}, checksums=True)
    yield "plain", project_maps(large, 480, {"time": 8}, checksums=False)
    yield "straddling", project_maps(large, 481, {"time": 8}, checksums=False)
    yield "era5", project_maps([31 * 721 * 1440 * 2] * 11_311, 31, ERA5_CHUNKS, checksums=True)
    yield "cells", project_cells(10_000, rows=10_000, entries=2 * 10**7)
    with tempfile.TemporaryDirectory() as folder:
        yield "isolated", on_isolated_workers(Path(folder), 3, 128, batch_bytes=32 * MiB)


def rows(results: dict[str, dict[str, Any]]) -> list[list[str]]:
    """Returns the table of what `clusters` has yielded, with its header first."""
    table = [HEADER]
    for name, own in results.items():
        downloaded = f"{format_size(own['downloaded'])}, {own['downloaded'] / own['sources']:.3f}x"
        if own["opening"] >= own["sources"]:
            downloaded += f", of which {own['opening'] / own['sources']:.2f}x to open the files"
        if "measured" in own:
            downloaded += f"; measured {own['measured'] / own['sources']:.3f}x"
            downloaded += f" in {own['requests']:,} requests"
        later = f", then {own['second_pass']:,}" * (own["second_pass"] > own["batches"])
        each = format_size(own["work"] // own["batches"])
        sources, batches = format_size(own["sources"]), f"{own['batches']:,}{later}"
        table.append([_NAMES[name], sources, batches, each, downloaded, f"{own['largest']:.2%}"])
    return table


if __name__ == "__main__":
    for row in rows(dict(clusters())):
        print(f"| {' | '.join(row)} |")
