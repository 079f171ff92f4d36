"""beam-io report on a store of 100,000 files, and on an atlas.

python -m benchmarks.reporting [ATLAS]
"""

import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import apache_beam as beam
import dask.array
import numpy as np
import xarray as xr
from msgspec import structs

import beam_io
from beam_io.manifest.schema import to_bytes
from beam_io.manifest.sources import Extent, SourceRecord
from beam_io.storage.folder import open_folder
from beam_io.storage.location import Location
from beam_io.targets.stored import Published, manifest_key
from beam_io.values import digest
from benchmarks.measure import BEAM_IO, TARGET, WORK, measure

FILES = 100_000
GOALS = {"seconds": 30, "memory": 10**9, "page": 10**7}


def _make_files_store(store: Path) -> None:
    """One real job writes hourly maps with gaps. Its manifest then gets a source for each step."""
    hours = np.arange(FILES)
    hours += 72 * (hours // 15_000)
    time = np.datetime64("2000-01-01", "us") + hours.astype("m8[h]")
    lat, lon = np.linspace(-85, 85, 18), np.arange(5.0, 360, 10)
    season = dask.array.from_array(np.sin(hours / 1395, dtype="f4")[:, None, None], 2000)
    tas = 250 + 45 * np.cos(np.radians(lat - 20 * season[..., 0]))[..., None] + np.sin(lon / 30)
    variables = {"tas": (("time", "lat", "lon"), tas.astype("f4"), {"units": "K"})}
    maps = xr.Dataset(variables, {"time": time, "lat": lat, "lon": lon})
    write = beam_io.WriteToZarr(store, chunks={"time": 10}, gaps="ignore", if_exists="replace")
    with beam.Pipeline(beam_io.LocalRunner()) as pipeline:
        pipeline | beam.Create([(0, maps)]) | write

    folder = open_folder(Location.of(store))
    stored = Published.open(folder)
    sources = [
        SourceRecord(
            f"gs://bucket/archive/tas_{moment:%Y%m%d%H}.nc",
            str(1_700_000_000_000_000 + at),
            10**8,
            "crc32c",
            view=digest(at),
            options={},
            extent=Extent("time", at, at, 1, "proleptic_gregorian"),
        )
        for moment, at in zip(time.tolist(), time.view("i8").tolist(), strict=True)
    ]
    result = replace(stored.manifest.result, files=FILES)
    manifest = structs.replace(stored.manifest, sources=sources, result=result)
    folder.put(manifest_key(stored.home), to_bytes(manifest))


def report_on(store: Path, page: Path) -> dict[str, Any]:
    """The store may be the last job's target, which `measure` would empty."""
    kept = store.rename(WORK / "reported.zarr") if store.absolute() == TARGET else None
    try:
        run = measure([*BEAM_IO, "report", kept or store, "--output", page])
    finally:
        if kept is not None:
            kept.rename(store)
    return {"seconds": run.seconds, "memory": run.memory, "page": page.stat().st_size}


def reports(atlas: Path | None) -> dict[str, Any]:
    """`atlas` is the store of 1.3 million cells."""
    results = {"atlas": report_on(atlas, WORK / "atlas.report.html")} if atlas else {}
    if not (store := WORK / "many-files.zarr").exists():
        _make_files_store(partial := WORK / "many-files.partial")
        partial.rename(store)
    return results | {"files": report_on(store, WORK / "many-files.report.html")}


if __name__ == "__main__":
    print(json.dumps(reports(Path(sys.argv[1]) if sys.argv[1:] else None)))
