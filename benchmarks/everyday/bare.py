"""Bare scripts for everyday jobs: two processes that only move the main array's values.

    python -m benchmarks.everyday.bare JOB SOURCE_FOLDER TARGET

There is no Beam, no check, no checksum and no metadata, and each knows how its input was written.
"""

import collections
import functools
import json
import math
import multiprocessing
import os
import struct
import sys
from pathlib import Path

import h5py
import numcodecs
import numpy as np

from benchmarks.limit import LZ4, inflate

_pool = multiprocessing.get_context("fork").Pool


def _one_store(files: list[Path], name: str, store: Path) -> None:
    values = np.empty((len(files), 12, 36, 72), "f4")
    for path, year in zip(files, values, strict=True):
        with h5py.File(path) as file:
            maps = file[name]
            for step, out in enumerate(year):
                inflate(maps, (step, 0, 0), out, shuffle=True)
    store.mkdir(parents=True)
    (store / "0.0.0").write_bytes(LZ4.encode(values))


def catalogue(folder: Path, target: Path) -> None:
    stores = collections.defaultdict(list)
    for file in sorted(folder.iterdir()):
        variable, _, model, _ = file.name.split("_")
        stores[variable, target / model / f"{variable}.zarr"].append(file)
    with _pool(2) as pool:
        pool.starmap(_one_store, [(files, *store) for store, files in stores.items()])


@functools.cache
def _buffer(shape: tuple[int, ...]) -> np.ndarray:
    return np.empty(shape, "f4")


def _append(source: Path, slab: int, shape: tuple[int, ...], target: Path) -> list[int]:
    """Appends a slab of maps to each chunk as one Blosc block, and returns those offsets."""
    values, starts = _buffer(shape), []
    for number, maps in enumerate(values.reshape(-1, 8, *shape[1:]), slab * shape[0] // 8):
        numcodecs.Zstd().decode((source / f"c/{number}/0/0").read_bytes(), maps)
    for y, x in np.ndindex(shape[1] // 10, shape[2] // 10):
        column = values.view("V40")[:, 10 * y : 10 * y + 10, x].ravel().view("f4")
        with (target / f"0.{y}.{x}").open("ab", 0) as file:
            size = file.write(memoryview(LZ4.encode(column))[20:])
            starts.append((end := file.tell()) - size)
            if slab % 10 == 9:
                os.posix_fadvise(file.fileno(), 0, end, os.POSIX_FADV_DONTNEED)
    return starts


def rezarr(folder: Path, target: Path) -> None:
    """Needs no scratch, as both processes append to the chunks. No bucket or retry allows that."""
    source = folder / "maps.zarr" / "tas"
    steps, lat, lon = json.loads((source / "zarr.json").read_text())["shape"]
    slabs = range(steps // (length := math.gcd(steps, 192)))
    chunks = [target / f"0.{y}.{x}" for y, x in np.ndindex(lat // 10, lon // 10)]
    target.mkdir()
    for path in chunks:
        path.write_bytes(bytes(16 + 4 * len(slabs)))
    with _pool(2) as pool:
        offsets = pool.starmap(_append, [(source, n, (length, lat, lon), target) for n in slabs], 1)
    flags = LZ4.encode(np.zeros(length * 100, "f4"))[:4]
    for path, *own in zip(chunks, *offsets, strict=True):
        with path.open("r+b") as file:
            sizes = steps * 400, length * 400, path.stat().st_size
            file.write(flags + struct.pack(f"<{3 + len(slabs)}I", *sizes, *own))


SCRIPTS = {"catalogue": catalogue, "rezarr": rezarr}

if __name__ == "__main__":
    SCRIPTS[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
