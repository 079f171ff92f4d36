"""The beam-io command."""

import contextlib
import json
import os
import pty
import shlex
import signal
import subprocess
import sys
import threading
from unittest import mock

import numpy as np
import psutil
import pytest
from apache_beam.runners.runner import PipelineRunner, PipelineState

from beam_io import events
from beam_io.storage import staging
from tests.support import cells, climate, slow
from tests.support.command import Command, beam_io
from tests.support.formats import Archive


@pytest.fixture
def archive(tmp_path):
    return Archive.make("netcdf", tmp_path / "in")


def test_it_prints_a_plan_and_a_line_that_opens_the_result(kind, tmp_path):
    archive = Archive.make(kind, tmp_path / "in")
    outcome = beam_io(kind, tmp_path / "in", "--target", target := tmp_path / "it's é.zarr")
    archive.assert_stored(target)
    assert ("(time: 12, lat: 3, lon: 4)" if kind == "netcdf" else "X/indices") in outcome.out
    assert "Writing" in outcome.err
    assert f"beam-io report {shlex.quote(str(target))}\n" in outcome.out
    assert "\r" not in outcome.err
    exec(outcome.out.strip().splitlines()[-1].strip(), names := {})
    assert len(names["ds"].time if kind == "netcdf" else names["adata"]) == (
        12 if kind == "netcdf" else 20
    )


def test_a_dry_run_checks_and_plans_but_writes_nothing(archive, target):
    arguments = (
        "netcdf",
        *archive.files,
        "--target",
        target,
        "--chunks",
        "time=5",
        "--dry-run",
        "--json",
    )
    plan = json.loads(beam_io(*arguments).out)["plan"]
    assert {array["name"]: array["chunks"] for array in plan["arrays"]}["tas"] == [5, 3, 4]
    assert not target.parent.exists()
    archive.files[1].write_text("<html>")
    assert json.loads(beam_io(*arguments, status=1).out)["error"] == "UnreadableFile"


@pytest.mark.parametrize(
    "flags",
    [
        ["--chunks", "200"],
        ["--chunks", "time=0"],
        ["--overlap", "both"],
        ["--zarr-format", "2", "--shards", "1GB"],
        ["--workers", "0"],
    ],
    ids=" ".join,
)
def test_wrong_usage_exits_with_2(archive, target, flags):
    assert beam_io("netcdf", *archive.files, "--target", target, *flags, status=2).err


def test_help_imports_nothing_heavy():
    lines = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "beam_io", "netcdf", "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "--concat-dim" in lines.stdout
    assert not {line.split("|")[-1].strip() for line in lines.stderr.splitlines()} & {
        "numpy",
        "apache_beam",
        "fsspec",
    }


@pytest.mark.slow
def test_a_plain_copy_does_not_import_dask(archive, target):
    command = [sys.executable, "-X", "importtime", "-m", "beam_io", "netcdf", *archive.files]
    run = subprocess.run([*command, "--target", target], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "xarray" in imported
    assert not {"dask", "anndata", "pyproj"} & imported


@pytest.mark.slow
def test_beam_options_choose_the_runner_and_errors_stay_short(archive, target):
    options = (
        "--",
        "--runner=FnApiRunner",
        "--direct_num_workers=2",
        "--direct_running_mode=multi_threading",
    )
    error = beam_io(
        "netcdf", *archive.files, archive.files[0], "--target", target, *options, status=1
    ).err
    assert "SchemaConflict: Files overlap" in error
    assert len(error.splitlines()) < 5
    assert "Done in" in beam_io("netcdf", *archive.files, "--target", target, *options).out
    archive.assert_stored(target)
    assert (
        "DaskRunner"
        in beam_io("netcdf", "x", "--target", target, "--", "--runner=DaskRunner", status=2).err
    )


class IdleRunner(PipelineRunner):
    """Reports success, and runs nothing."""

    def run_pipeline(self, pipeline, options):
        return mock.Mock(state=PipelineState.DONE)


def hear_nothing():
    """As when the workers are other machines."""
    events.emit = lambda *_: None


@pytest.mark.parametrize("if_exists", ["replace", slow("append"), slow("resume")])
def test_a_runner_that_did_nothing_is_not_taken_for_done(archive, target, if_exists):
    archive.convert(archive.files[:1], target)
    flags = "--target", target, "--if-exists", if_exists, "--", f"--runner={__name__}.IdleRunner"
    outcome = beam_io("netcdf", *archive.files, *flags, status=1)
    assert "is not this job's" in outcome.err
    assert "Done" not in outcome.out


@pytest.mark.parametrize(
    ("name", "again", "said"),
    [
        ("a.zarr", ["--if-exists=append"], "already has every source"),
        slow("a.icechunk", ["--icechunk", "--if-exists=append"], "already has every source"),
        slow("a.json", ["--virtual", "--if-exists=resume"], "complete already"),
    ],
)
def test_the_target_tells_the_command_what_its_job_did(archive, tmp_path, name, again, said):
    flags = "--target", tmp_path / "out" / name, *again, "--json", "--", "--runner=FnApiRunner"
    first, second = (
        json.loads(beam_io("netcdf", *archive.files, *flags, setup=hear_nothing).out)
        for _ in range(2)
    )
    assert first["files"] == len(archive.files) and first["chunks"]
    assert not second["chunks"] and said in second["notes"][-1]
    assert not list((tmp_path / "out").rglob(".beam_io*"))


def fail_a_thread_after_the_job():
    """As a worker does that was starting a bundle when its runner hung up."""
    leave = staging.leave_temporary

    def leave_late():
        leave()
        (worker := threading.Thread(target=lambda: 1 / 0)).start()
        worker.join()

    staging.leave_temporary = leave_late


def test_a_runners_threads_print_nothing_after_the_job(archive, target):
    files, runner = [*archive.files, archive.files[0]], ("--", "--runner=FnApiRunner")
    error = beam_io(
        "netcdf", *files, "--target", target, *runner, status=1, setup=fail_a_thread_after_the_job
    ).err
    assert "SchemaConflict: Files overlap" in error
    assert "ZeroDivisionError" not in error


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(archive, target):
    ours, theirs = pty.openpty()
    pytest.importorskip("termios").tcsetwinsize(theirs, (24, 100))
    command = [sys.executable, "-m", "beam_io", "netcdf", *archive.files, "--target", target]
    with subprocess.Popen(command, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):
            while data := os.read(ours, 4096):
                shown += data
    assert process.returncode == 0
    assert b"\rWriting:   0%|" in shown


@contextlib.contextmanager
def stalled(archive, server, target):
    """A command whose workers wait for a download, and all its processes."""
    waiting = threading.Event()

    def stall(request):
        if request.method == "GET":
            request.stall = 60
            waiting.set()

    server.before = stall
    command = Command("netcdf", *server.urls(archive.files), "--target", target, "--workers", 2)
    assert waiting.wait(60)
    family = psutil.Process(command.process.pid).children(recursive=True)
    yield command, family
    _, alive = psutil.wait_procs(family, timeout=0)
    for _ in range(50):
        if alive := [p for p in alive if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]:
            psutil.wait_procs(alive, timeout=0.1)
    assert not alive
    climate.assert_no_store(target)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sent", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
def test_an_interrupt_leaves_no_process_or_file(archive, server, target, temporary, sent, status):
    with stalled(archive, server, target) as (command, _):
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if sent == signal.SIGINT else os.kill)(command.process.pid, sent)
        outcome = command.wait()
    assert outcome.status == status
    assert "Traceback" not in outcome.err
    assert not list(temporary.iterdir())


def test_a_worker_that_dies_is_explained(archive, server, target):
    with stalled(archive, server, target) as (command, family):
        family[0].kill()
        outcome = command.wait()
    assert outcome.status == 1
    assert "was killed by SIGKILL" in outcome.err
    assert "--if-exists resume" in outcome.err


def large_maps(folder):
    random = np.random.default_rng(0)
    for i in range(4):
        dataset = climate.maps(100 * i, 100, ny=400, nx=500)
        dataset["tas"] += random.random((400, 500), "f4")
        climate.save(dataset, folder / f"{i}.nc", tas={"chunksizes": (1, 400, 500)})


def one_large_file(folder):
    """640 MB, and so more than the budget that it is given."""
    dataset = climate.maps(0, 1, ny=400, nx=500).isel(time=[0] * 800).drop_vars("time")
    dataset["tas"] += np.arange(800, dtype="f4")[:, None, None]
    climate.save(dataset, folder / "a.nc", tas={"chunksizes": (1, 400, 500)})


def large_matrix(folder):
    sample = cells.sample(rows=2000, genes=list(map(str, range(2000))))
    cells.save(cells.anndata.concat([sample] * 16, index_unique="-"), folder / "a.h5ad")


@pytest.mark.parametrize(
    ("make", "arguments"),
    [
        (large_maps, ["netcdf", "--chunks", "time=100"]),
        (large_maps, ["netcdf", "--chunks", "time=-1,lat=20,lon=20", "--max-memory", "450MiB"]),
        (
            one_large_file,
            [
                "netcdf",
                "--apply=benchmarks.steps:celsius",
                "--chunks=time=10",
                "--max-memory=500MiB",
            ],
        ),
        (large_matrix, ["h5ad", "--qc", "--max-memory", "450MiB"]),
    ],
    ids=["blocks", "series", "computed", "cells"],
)
@pytest.mark.slow
def test_the_measured_peak_stays_within_the_projection(tmp_path, target, make, arguments):
    make(tmp_path / "in")
    # The peak of the largest process, which the kernel reports for all that were waited for.
    code = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [
        sys.executable,
        "-c",
        code,
        sys.executable,
        "-m",
        "beam_io",
        *arguments,
        tmp_path / "in",
        "--target",
        target,
        "--json",
    ]
    report, peak = subprocess.run(
        command, capture_output=True, text=True, check=True
    ).stdout.splitlines()
    plan = json.loads(report)["plan"]
    peak = int(peak) * (1 if sys.platform == "darwin" else 1024)
    assert plan["memory_per_worker"] / 3 < peak <= plan["memory_per_worker"] <= plan["max_memory"]
