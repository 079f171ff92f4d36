"""Flink with two task managers and Spark with two executors, as deploy/cluster.py starts them.

A job is slow to start there, so one pipeline holds all the conversions that should succeed.
"""

import contextlib
import functools
import ipaddress
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import apache_beam as beam
import numpy as np
import psutil
import pytest
import xarray as xr
from pangeo_forge_recipes.patterns import ConcatDim, FilePattern

import beam_io
from beam_io import recipes
from beam_io.engine.plan import PROCESS_BYTES, TRANSFER_BYTES
from beam_io.text import MiB
from tests.support import (
    ROOT,
    cells,
    climate,
    repositories,
    runners,
    serial,
    services,
    small_stores,
)
from tests.support.catalogues import FROM_NAME, Catalogue
from tests.support.command import beam_io as command
from tests.support.formats import Archive
from tests.support.reducing import assert_reduced, reduced_by_xarray

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@dataclass
class Cluster:
    script: psutil.Process
    flags: list[str]

    def exposed(self):
        """Addresses beyond loopback on which one of its processes listens."""
        own = {process.pid for process in self.script.children(recursive=True)}
        listening = [c for c in psutil.net_connections() if c.pid in own and c.status == "LISTEN"]
        assert listening
        return [c.laddr for c in listening if not ipaddress.ip_address(c.laddr.ip).is_loopback]


@contextlib.contextmanager
def started(engine, folder):
    """Each SDK worker has a temporary folder, and so a staging folder, that no other sees."""
    services.program("java"), services.program("mvn"), runners.require_namespaces()
    (private := folder / "private").mkdir()
    with subprocess.Popen(
        [sys.executable, ROOT / "deploy/cluster.py", engine],
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
    ) as script:
        try:
            flags = shlex.split(script.stdout.readline())
            assert flags, "The cluster did not start."
            (option,) = (flag for flag in flags if "process_command" in flag)
            key, _, boot = option.rpartition("=")
            inner = f'{runners.private(private)} && TMPDIR={private} exec {boot} "$@"'
            isolated = folder / "isolated"
            isolated.write_text(f'#!/bin/sh\nexec unshare -Urm sh -c {shlex.quote(inner)} sh "$@"')
            isolated.chmod(0o700)
            flags[flags.index(option)] = f"{key}={isolated}"
            yield (cluster := Cluster(psutil.Process(script.pid), flags))
            members = cluster.script.children(recursive=True)
        finally:
            script.terminate()
    assert script.returncode == 0
    assert not psutil.wait_procs(members, timeout=30)[1]
    assert not Path(boot).parent.exists()


def note_worker(element, folder):
    runners.record(os.stat(tempfile.gettempdir()).st_dev, folder)
    return element


def celsius(dataset):
    return dataset.assign(tas=dataset.tas - 273.15)


def check_conversions(cluster, folder, server, *flags):
    maps, samples = (Archive.make(kind, folder / kind, count=8) for kind in ("netcdf", "h5ad"))
    urls, out, whole = server.urls(maps.files), folder / "out", climate.joined(maps.files)
    maps.convert(urls[:5], out / "appended", **maps.small_chunks)
    pattern = FilePattern(lambda time: urls[time], ConcatDim("time", list(range(len(urls)))))

    # With so little memory, turning maps into time series takes two passes.
    months = [climate.maps(60 * number, 60, ny=100, nx=200) for number in range(4)]
    by_map = {"chunksizes": (1, 100, 200)}
    large = Archive("netcdf", climate.save_all(months, folder / "large", tas=by_map))
    budget = PROCESS_BYTES + TRANSFER_BYTES + 21 * MiB
    tight = {"chunks": {"lat": 20, "lon": 50}, "max_memory": budget}
    opened = serial.Pipeline().create(server.urls(large.files)) | large.opener()
    assert serial.Run(opened, large.writer(out / "planned", **tight)).job.plan.scratch_bytes

    def read(archive):
        return beam.Create(server.urls(archive.files)) | archive.opener()

    with beam.Pipeline(argv=[*cluster.flags, *flags]) as p:
        datasets = p | "Maps" >> read(maps) | beam.Reshuffle()
        datasets |= beam.Map(note_worker, folder / "workers")
        datasets | "Append" >> maps.writer(out / "appended", if_exists="append")
        datasets | "Commit" >> maps.writer(out / "repository", icechunk=True, **maps.small_chunks)
        pieces = datasets | beam_io.Apply(celsius) | beam_io.Rechunk({"lat": 1, "lon": 2})
        pieces | "Applied" >> maps.writer(out / "applied")
        daily = p | "Large" >> read(large)
        daily | "TwoPasses" >> large.writer(out / "series", **tight)
        (
            daily
            | beam_io.Reduce("time.month", ["mean", "std"])
            | "Cycle" >> large.writer(out / "cycle")
        )
        handles = p | "Samples" >> read(samples)
        handles | "Atlas" >> samples.writer(out / "atlas", qc=True, **samples.small_chunks)
        handles | "Shuffle" >> samples.writer(out / "shuffled", shuffle=0, chunk_rows=4)
        (
            p
            | "Pattern" >> beam.Create(pattern.items())
            | recipes.OpenURLWithFSSpec()
            | recipes.OpenWithXarray()
            | recipes.StoreToZarr(pattern.combine_dim_keys, "recipe", str(out), {"time": 5})
            | recipes.ConsolidateMetadata()
        )
    assert cluster.exposed() == []
    assert len(set(runners.recorded(folder / "workers"))) >= 2
    maps.assert_stored(out / "appended")
    climate.assert_equal(climate.stored(out / "applied"), celsius(whole))
    climate.assert_equal(repositories.dataset(out / "repository"), whole)
    assert len(repositories.commits(out / "repository")) == 1
    large.assert_stored(out / "series")
    cycle = reduced_by_xarray(climate.joined(large.files), "time.month", ["mean", "std"])
    assert_reduced(climate.stored(out / "cycle"), cycle)
    samples.assert_stored(out / "atlas")
    maps.assert_stored(out / "recipe")
    shuffled, stacked = cells.stored(out / "shuffled"), cells.concatenated(samples.files)
    order = np.random.RandomState(0).permutation(stacked.n_obs).argsort()
    cells.assert_concatenation(shuffled, stacked[order])


def check_refusal(cluster, folder):
    files, target = climate.save_all([climate.maps(0), climate.maps(1)], folder), folder / "store"
    with pytest.raises(beam_io.SchemaConflict) as local:
        serial.netcdf(files, target)
    error = command("netcdf", *files, "--target", target, "--", *cluster.flags, status=1).err
    assert error.endswith(f"SchemaConflict: {local.value}\n")
    climate.assert_no_store(target)


def check_many_stores(cluster, folder):
    maps = Catalogue.make("netcdf", folder)
    maps.spoil("b")
    target = "--from-name", FROM_NAME, "--target", maps.out / "{model}.zarr", "--json"
    with small_stores.allowed():
        outcome = command("netcdf", *maps.files, *target, "--", *cluster.flags, status=1)
    stores = json.loads(outcome.out)["stores"]
    found = {Path(store["target"]).stem: store.get("error") for store in stores}
    assert found == {"a": None, "c": None, "b": "SchemaConflict"}
    assert sorted(path.name for path in maps.out.iterdir()) == ["a.zarr", "c.zarr"]
    maps.assert_stored("a")
    maps.assert_stored("c")


def stall_once(values, last, marker):
    """The first worker to compute the archive's last value says who it is, and waits to die."""
    if (values == last).any() and not marker.exists():
        (draft := marker.with_suffix(".new")).write_text(str(os.getpid()))
        draft.rename(marker)
        time.sleep(600)
    return values


def check_restart(cluster, folder, server, java_class):
    maps, target = Archive.make("netcdf", folder, count=8), folder / "store"
    marker, last = folder / "stalled", float(climate.joined(maps.files).tas.max())
    stall = functools.partial(stall_once, last=last, marker=marker)

    def stalling(dataset):
        return xr.apply_ufunc(
            stall, dataset, dask="parallelized", output_dtypes=[np.float32], keep_attrs=True
        )

    p = beam.Pipeline(argv=cluster.flags)
    (
        p
        | beam.Create(server.urls(maps.files))
        | maps.opener()
        | beam_io.Apply(stalling)
        | maps.writer(target, **maps.small_chunks)
    )
    job = p.run()
    while not marker.exists():
        assert job.state not in ("DONE", "FAILED"), job.wait_until_finish()
        time.sleep(0.2)
    assert any(path.is_file() for path in (target / "tas/c").rglob("*"))
    climate.assert_no_store(target)
    worker = psutil.Process(int(marker.read_text()))
    manager = worker.parent()
    assert cluster.script in manager.parents()
    assert java_class in " ".join(manager.cmdline())
    worker.suspend()  # Or it could end by itself, on losing its manager.
    manager.kill()
    worker.kill()  # Its staged copies go with it.
    job.wait_until_finish()
    maps.assert_stored(target)


def test_flink(tmp_path, server):
    with started("flink", tmp_path) as cluster:
        check_conversions(cluster, tmp_path / "conversions", server)
        check_refusal(cluster, tmp_path / "refusal")
        check_many_stores(cluster, tmp_path / "many")
        check_restart(cluster, tmp_path / "restart", server, "TaskManagerRunner")


def test_spark(tmp_path, server):
    with started("spark", tmp_path) as cluster:
        # Spark then runs a step again for each reader, as it does by chance on a busy cluster.
        check_conversions(cluster, tmp_path / "conversions", server, "--cache_disabled")
        check_refusal(cluster, tmp_path / "refusal")
        check_many_stores(cluster, tmp_path / "many")
        check_restart(cluster, tmp_path / "restart", server, "CoarseGrainedExecutorBackend")
