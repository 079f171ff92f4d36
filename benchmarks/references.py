"""References for many small files, against kerchunk and VirtualiZarr.

python -m benchmarks.references kerchunk|virtualizarr SOURCE_FOLDER    a peer's side of the job

Each peer scans on one process per core, takes the coordinates that do not grow from the first
file without comparing them, and writes one JSON file. It imports only what it needs.
"""

import functools
import json
import multiprocessing
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.measure import BEAM_IO, TARGET, inputs
from benchmarks.turns import OURS, Effort, take_turns

GOAL = 3
REFERENCES = TARGET.with_name("references.json")
_PEER = [sys.executable, "-m", "benchmarks.references"]
_FILES_AT_ONCE = 100


def _in_processes(work: Callable[[list[str]], Any], folder: str) -> list[Any]:
    """A tree of merges, which both tools advise for many files."""
    files, cores = sorted(map(str, Path(folder).iterdir())), len(os.sched_getaffinity(0))
    size = min(_FILES_AT_ONCE, -(-len(files) // cores))
    with multiprocessing.get_context("fork").Pool(cores) as pool:
        return pool.map(work, [files[i : i + size] for i in range(0, len(files), size)], 1)


def _merge_with_kerchunk(references: list[dict[str, Any]]) -> dict[str, Any]:
    from kerchunk.combine import MultiZarrToZarr

    return MultiZarrToZarr(
        references, concat_dims=["time"], identical_dims=["lat", "lon"], inline_threshold=0
    ).translate()


def _scan_with_kerchunk(files: list[str]) -> dict[str, Any]:
    from kerchunk.hdf import SingleHdf5ToZarr

    return _merge_with_kerchunk([SingleHdf5ToZarr(file).translate() for file in files])


def _kerchunk(folder: str) -> None:
    import kerchunk.combine
    import kerchunk.hdf  # noqa: F401 (before the fork, so that it is imported once)

    merged = _merge_with_kerchunk(_in_processes(_scan_with_kerchunk, folder))
    REFERENCES.write_text(json.dumps(merged))


def _concat(datasets: list[Any]) -> Any:
    import xarray as xr

    return xr.concat(
        datasets, "time", data_vars="minimal", coords="minimal", compat="override", join="override"
    )


def _scan_with_virtualizarr(files: list[str]) -> Any:
    from obspec_utils.registry import ObjectStoreRegistry
    from obstore.store import LocalStore
    from virtualizarr import open_virtual_dataset
    from virtualizarr.parsers import HDFParser

    scan = functools.partial(
        open_virtual_dataset,
        registry=ObjectStoreRegistry({"file:///": LocalStore()}),
        loadable_variables=["time"],
        decode_times=False,
    )
    first, *rest = (f"file://{file}" for file in files)
    without_grid = HDFParser(drop_variables=["lat", "lon"])
    return _concat([scan(first, parser=HDFParser()), *(scan(u, parser=without_grid) for u in rest)])


def _virtualizarr(folder: str) -> None:
    import virtualizarr.parsers  # noqa: F401 (before the fork, so that it is imported once)

    merged = _concat(_in_processes(_scan_with_virtualizarr, folder))
    merged.vz.to_kerchunk(str(REFERENCES), format="json")


def _digest() -> str:
    """Of all that xarray reads through the references."""
    import xarray as xr
    import xxhash

    state = xxhash.xxh3_128()
    options = {"skip_instance_cache": True}
    with xr.open_dataset(str(REFERENCES), engine="kerchunk", storage_options=options) as dataset:
        for name in ("time", "lat", "lon"):
            state.update(dataset[name].values.tobytes())
        for start in range(0, dataset.sizes["time"], 200):
            state.update(dataset["sst"][start : start + 200].values.astype("f4").tobytes())
    return state.hexdigest()


def compare(effort: Effort) -> dict[str, Any]:
    folder = inputs("daily", effort.scale)
    commands = {
        OURS: [*BEAM_IO, "netcdf", folder, "--target", REFERENCES, "--virtual"],
        "VirtualiZarr": [*_PEER, "virtualizarr", folder],
        "kerchunk": [*_PEER, "kerchunk", folder],
    }
    return take_turns(commands, folder, effort, _digest)


if __name__ == "__main__":
    {"kerchunk": _kerchunk, "virtualizarr": _virtualizarr}[sys.argv[1]](sys.argv[2])
