"""Bare scripts for everyday jobs: two processes that only move the main array's values.

    python -m benchmarks.everyday.bare JOB SOURCE_FOLDER TARGET

There is no Beam, no check, no checksum and no metadata, and each knows how its input was written.
"""

import collections
import multiprocessing
import sys
from pathlib import Path

import h5py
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


SCRIPTS = {"catalogue": catalogue}

if __name__ == "__main__":
    SCRIPTS[sys.argv[1]](Path(sys.argv[2]), Path(sys.argv[3]))
