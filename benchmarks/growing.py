"""What it costs to keep a store of many files current: updates and appends of at most one file."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import icechunk
import xarray as xr

from benchmarks.inputs import write_day
from benchmarks.measure import BEAM_IO, WORK, inputs, measure, warm
from benchmarks.turns import summary

FOLDER = WORK / "growing"


def _command(sources: list[Path], store: Path, if_exists: str) -> list[Any]:
    flags = ["--chunks", "time=100", "--if-exists", if_exists, "--json"]
    flags += ["--icechunk"] * (if_exists == "update")
    return [*BEAM_IO, "netcdf", *sources, "--target", store, *flags]


def _check(store: Path, steps: int, last: Path) -> None:
    """A job that was quick because it did the wrong thing must not count."""
    opened: Any = store
    if (store / "snapshots").exists():
        repository = icechunk.Repository.open(icechunk.local_filesystem_storage(str(store)))
        opened = repository.readonly_session("main").store
    with xr.open_zarr(opened, consolidated=False, chunks=None, mask_and_scale=False) as found:
        expected = xr.load_dataset(last, mask_and_scale=False)
        if found.sizes["time"] != steps or not found.sst[-1:].equals(expected.sst):
            raise RuntimeError(f"{store} does not have {steps:,} steps that end with {last}.")


def growing(scale: float, runs: int) -> Iterator[tuple[str, Any]]:
    """Each run starts from a copy of a store that has all the files but the new one."""
    folder = inputs("daily", scale)
    files = sorted(folder.iterdir())
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    new, store = write_day(FOLDER, len(files)), FOLDER / "store"
    measure(_command([folder], FOLDER / "update", "update"))
    measure(_command([folder], FOLDER / "append", "append"))
    for name, (if_exists, sources) in {
        "Icechunk `update`, nothing to do": ("update", [folder]),
        "Icechunk `update`, one new file": ("update", [folder, new]),
        "Plain Zarr `append`, all files listed": ("append", [folder, new]),
        "Plain Zarr `append`, only the new file listed": ("append", [new]),
    }.items():
        added, found = sources.count(new), []
        for _ in range(runs):
            shutil.copytree(FOLDER / if_exists, store)
            warm(folder)
            found.append(measure(_command(sources, store, if_exists)))
            if (written := json.loads(found[-1].output)["files"]) != added:
                raise RuntimeError(f"{name}: the job wrote {written:,} files, and not {added}.")
            _check(store, len(files) + added, new if added else files[-1])
            shutil.rmtree(store)
        listed = len(files) * sources.count(folder) + added
        yield name, summary(found) | {"stored": len(files), "listed": listed}
    shutil.rmtree(FOLDER)
