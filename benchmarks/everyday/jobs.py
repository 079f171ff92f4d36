"""The table of everyday jobs, and how the stores of two tools are compared."""

import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import anndata
import numpy as np
import pandas as pd
import xarray as xr
import zarr

from benchmarks.everyday import bare, maps, other_shapes, samples
from benchmarks.measure import BEAM_IO, TARGET, WORK, measure, warm
from benchmarks.turns import BARE, OURS, Effort, summary, take_turns

_STEPS = "benchmarks.everyday.steps"


@dataclass(frozen=True)
class Job:
    make_inputs: Callable[[Path, float], None]
    arguments: str
    """The command's, with SOURCES for the folder of inputs, and TARGET. A recipe has none."""
    goal: float
    peer: str = "xarray + dask"
    zarrs_helps: bool = True
    """Whether the peer is faster with the zarrs codecs. It is not where it writes little."""
    bare_fits: bool = True
    """Whether its bare script, if it has one, can read these inputs. Each knows one shape alone."""

    def inputs(self, scale: float) -> Path:
        """Returns the folder of inputs, which is written on first use."""
        folder = WORK / f"{self.make_inputs.__name__}-{scale:g}"
        if not folder.exists():
            shutil.rmtree(partial := folder.with_name(f"{folder.name}.partial"), ignore_errors=True)
            partial.mkdir(parents=True)
            self.make_inputs(partial, scale)
            partial.rename(folder)
        return folder

    def command(self, folder: Path, target: Path = TARGET) -> list[Any]:
        if not self.arguments:
            return [sys.executable, "-m", "benchmarks.everyday.recipe", folder, target]
        words = [*self.arguments.split(), "--zarr-format", "2", "--compressor", "lz4"]
        words += [] if "--target" in words else ["--target", "TARGET"]
        given = (w.replace("SOURCES", str(folder)).replace("TARGET", str(target)) for w in words)
        return [*BEAM_IO, *given]


JOBS = {
    "grib": Job(maps.grib, "netcdf SOURCES --concat-dim time --chunks time=4", 2),
    "rezarr": Job(maps.maps_store, "netcdf SOURCES/maps.zarr --chunks lat=10,lon=10", 2),
    "monthly": Job(
        maps.yearly, "netcdf SOURCES --reduce MS:mean --chunks time=120", 2, zarrs_helps=False
    ),
    "climatology": Job(
        maps.yearly,
        "netcdf SOURCES --reduce time.month:mean,std --chunks month=12",
        2,
        zarrs_helps=False,
    ),
    "anomaly": Job(maps.yearly, f"netcdf SOURCES --apply {_STEPS}:anomaly --chunks time=30", 1.5),
    "rolling": Job(
        maps.yearly, f"netcdf SOURCES --apply-combined {_STEPS}:rolling --chunks time=30", 1.5
    ),
    "recipe": Job(maps.yearly, "", 1.3),
    "classic": Job(maps.classic, "netcdf SOURCES --chunks time=100", 2),
    "bricks": Job(maps.bricks, "netcdf SOURCES --chunks time=10", 2),
    "granules": Job(maps.granules, "netcdf SOURCES --chunks time=100", 2),
    "region": Job(maps.yearly, "netcdf SOURCES --sel lat=35:60,lon=0:30 --chunks time=3650", 2),
    "wide": Job(maps.wide, "netcdf SOURCES --chunks time=48", 2),
    "studies": Job(samples.studies, "h5ad SOURCES", 2, "anndata concat"),
    "wells": Job(samples.wells, "h5ad SOURCES", 2, "anndata concat"),
    "ranger": Job(samples.ranger, "h5ad SOURCES", 2, "scanpy"),
    "lognorm": Job(samples.ranger, "h5ad SOURCES --normalize 1e4 --log1p", 2.5, "scanpy"),
    "catalogue": Job(
        maps.catalogue,
        "netcdf SOURCES --from-name {variable}_{table}_{model}_{}.nc "
        "--target TARGET/{model}/{variable}.zarr",
        3,
        "xarray",
        zarrs_helps=False,
    ),
}

OTHER_SHAPES = {
    name: replace(JOBS[name], make_inputs=make_inputs, bare_fits=False)
    for name, make_inputs in {
        "monthly": other_shapes.packed_months,
        "rolling": other_shapes.packed_months,
        "recipe": other_shapes.packed_months,
        "classic": other_shapes.classic_days,
        "studies": other_shapes.gzipped_studies,
        "wells": other_shapes.plates,
        "catalogue": other_shapes.cmip_tree,
    }.items()
}
"""The jobs that are also timed on another shape of input."""

SCALED = dict.fromkeys(("monthly", "climatology", "anomaly", "rolling"), 1) | {"catalogue": 3}
"""The jobs that are also timed on ten times the input, with the smaller scale."""


def scaling(name: str) -> dict[str, Any]:
    results = {}
    for times in (1, 10):
        warm(folder := JOBS[name].inputs(times * SCALED[name]))
        results[str(times)] = summary([measure(JOBS[name].command(folder))])
    return results


def compare(name: str, job: Job, effort: Effort) -> dict[str, Any]:
    """Times the job through beam-io, and through its peer with and without zarrs."""
    folder = job.inputs(effort.scale)
    peer = [sys.executable, "-m", "benchmarks.everyday.peers", name, folder, TARGET]
    peers = [(f"{job.peer}, zarrs", [*peer, "zarrs"]), (job.peer, peer)]
    commands = {OURS: job.command(folder)} | dict(peers if job.zarrs_helps else peers[::-1])
    if name in bare.SCRIPTS and job.bare_fits:
        commands[BARE] = [sys.executable, "-m", bare.__name__, name, folder, TARGET]
    sample = _sample_cells if job.arguments.startswith("h5ad") else _sample_maps
    return take_turns(commands, folder, effort, sample, same=_close)


def _sample_cells() -> dict[str, np.ndarray]:
    """Returns a weighted sum for each cell of each matrix. A gene's weight comes from its name."""
    root = zarr.open_group(TARGET, mode="r")
    genes = anndata.io.read_elem(root["var"]).index.to_numpy(object)
    weights, found = pd.util.hash_array(genes) / 2**64, {}
    for path in ("X", *(f"layers/{name}" for name in root.get("layers") or ())):
        matrix = anndata.io.sparse_dataset(root[path])
        rows = range(0, matrix.shape[0], 10_000)
        found[path] = np.concatenate([matrix[at : at + 10_000] @ weights for at in rows])
    return found


def _sample_maps() -> dict[str, np.ndarray]:
    """Returns some values from all over each store in the target, and the mean of each map."""
    found = {}
    for store in sorted(TARGET.glob("*/*.zarr")) or [TARGET]:
        with xr.open_zarr(store, consolidated=False, decode_coords="all") as dataset:
            for name, field in dataset.data_vars.items():
                grid = field.dims[-2:]
                points = field.isel(dict.fromkeys(grid, slice(None, None, 17)))
                parts = xr.Dataset({"sum": abs(field).astype("f8").mean(grid), "points": points})
                found |= {f"{store}/{name}/{key}": v.values for key, v in parts.compute().items()}
    return found


def _close(ours: dict[str, np.ndarray], theirs: dict[str, np.ndarray]) -> bool:
    """Whether two samples agree as far as the peers' sums in float32 allow."""
    return ours.keys() == theirs.keys() and all(
        ours[name].shape == values.shape
        and np.allclose(ours[name], values, rtol=1e-4, atol=1e-3, equal_nan=True)
        for name, values in theirs.items()
    )
