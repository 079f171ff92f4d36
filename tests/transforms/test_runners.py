"""Both formats from end to end on portable runners."""

import contextlib
import sys

import apache_beam as beam
import psutil
import pytest

import beam_io
from beam_io.limits import LIMITS
from tests.support import climate, services, small_stores
from tests.support.command import beam_io as command
from tests.support.formats import Archive

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]

# Beam's own entry points, except that they listen on loopback and call this machine localhost.
JOB_SERVICE = """
import socket, sys
from apache_beam.runners.portability import local_job_service_main
socket.getfqdn = lambda *_: "localhost"
local_job_service_main.run(["--port", sys.argv[1]])
"""
WORKER_POOL = """
import sys, grpc
from concurrent.futures import ThreadPoolExecutor
from apache_beam.portability.api import beam_fn_api_pb2_grpc
from apache_beam.runners.worker.worker_pool_main import BeamFnExternalWorkerPoolServicer
server = grpc.server(ThreadPoolExecutor(4))
pool = BeamFnExternalWorkerPoolServicer(use_process=True)
beam_fn_api_pb2_grpc.add_BeamFnExternalWorkerPoolServicer_to_server(pool, server)
server.add_insecure_port("127.0.0.1:" + sys.argv[1])
server.start()
server.wait_for_termination()
"""


@pytest.fixture(scope="module", params=["prism", "job service"])
def flags(request, tmp_path_factory):
    if request.param == "prism":
        yield ["--runner=PrismRunner", f"--prism_location={services.program('prism')}"]
        return
    folder, ports = tmp_path_factory.mktemp("runner"), [services.free_port() for _ in range(2)]
    # The pool starts its workers with the first `python` on the path.
    path = f"{sys.prefix}/bin:/usr/bin:/bin"
    with contextlib.ExitStack() as stack:
        for script, port in zip((JOB_SERVICE, WORKER_POOL), ports, strict=True):
            stack.enter_context(
                services.running(
                    [sys.executable, "-c", script, str(port)],
                    port,
                    folder / f"{port}.log",
                    PATH=path,
                )
            )
        yield [
            "--runner=PortableRunner",
            f"--job_endpoint=127.0.0.1:{ports[0]}",
            "--environment_type=EXTERNAL",
            f"--environment_config=127.0.0.1:{ports[1]}",
            "--direct_num_workers=2",
        ]


def test_an_archive_converts_and_grows(kind, tmp_path, server, target, flags):
    archive = Archive.make(kind, tmp_path / "in")
    options = archive.small_chunks | ({"qc": True, "label": "file"} if kind == "h5ad" else {})
    with beam.Pipeline(argv=flags) as p:
        opened = p | beam_io.ListFiles(*server.urls(archive.files[:3])) | archive.opener()
        _ = opened | beam.Reshuffle() | archive.writer(target, **options)
    archive.assert_stored(target, archive.files[:3])
    outcome = command(
        kind, *server.urls(archive.files), "--target", target, "--if-exists", "append", "--", *flags
    )
    assert "1 file," in outcome.out
    archive.assert_stored(target)


def test_a_small_store_is_written_by_its_planner(tmp_path, target, flags):
    archive = Archive.make("netcdf", tmp_path / "in")
    with small_stores.allowed():
        outcome = command("netcdf", *archive.files, "--target", target, "--", *flags)
    assert "4 files, 4 chunks" in outcome.out
    archive.assert_stored(target)


def test_a_refusal_comes_back_as_a_few_lines(tmp_path, target, flags):
    files = climate.save_all([climate.maps(0), climate.maps(1)], tmp_path)
    error = command("netcdf", *files, "--target", target, "--", *flags, status=1).err
    assert "SchemaConflict: Files overlap" in error
    climate.assert_no_store(target)


def test_the_command_stops_the_prism_that_it_started(tmp_path, target):
    files, port = climate.series(tmp_path, [2]), services.free_port()
    flags = f"--prism_location={services.program('prism')}", f"--job_port={port}"
    command("netcdf", *files, "--target", target, "--", "--runner=PrismRunner", *flags)
    running = [
        p for p in psutil.process_iter(["cmdline"]) if str(port) in (p.info["cmdline"] or ())
    ]
    for process in psutil.wait_procs(running, timeout=20)[1]:
        assert process.status() == psutil.STATUS_ZOMBIE


def test_the_second_pass_waits_for_the_first(tmp_path, target, monkeypatch):
    """Prism's workers are threads of this process, so they see these limits."""
    for limit in ("direct_bytes", "slab_bytes", "tile_bytes"):
        monkeypatch.setattr(LIMITS, limit, 48)
    files = climate.series(tmp_path, [4] * 4)
    with beam.Pipeline("PrismRunner", argv=[f"--prism_location={services.program('prism')}"]) as p:
        _ = (
            p
            | beam.Create(files)
            | beam_io.OpenNetCDF()
            | beam_io.WriteToZarr(target, chunks={"lat": 1, "lon": 1})
        )
    climate.assert_equal(climate.stored(target), climate.joined(files))
