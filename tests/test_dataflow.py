"""Submitting to a fake of Dataflow's REST interface, and the files in deploy/."""

import contextlib
import http.server
import json
import os
import re
import runpy
import subprocess
import threading

import fsspec
import pytest
from apache_beam.portability.api import beam_runner_api_pb2

from beam_io.cli.arguments import build_parser
from tests.support import ROOT, services
from tests.support.command import beam_io
from tests.support.environments import install

launcher = runpy.run_path(str(ROOT / "deploy/launcher.py"))


class Dataflow(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        self.server.jobs.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.do_GET()

    def do_GET(self):
        job = {
            "id": "job-17",
            "projectId": "test-project",
            "location": "us-central1",
            "currentState": "JOB_STATE_PENDING",
        }
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(job).encode())


@pytest.fixture(scope="module")
def gcs(tmp_path_factory):
    with services.fake_gcs(tmp_path_factory.mktemp("gcs")) as options:
        fsspec.filesystem("gs", **options).mkdir("stores")
        yield options


@pytest.fixture
def service(tmp_path):
    """The fake, and options that reach it. Beam skips credentials only for `localhost`."""
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Dataflow) as fake,
        contextlib.ExitStack() as stack,
    ):
        threading.Thread(target=fake.serve_forever, args=(0.02,), daemon=True).start()
        stack.callback(fake.shutdown)
        fake.jobs, fake.staged = [], tmp_path / "staged"
        fake.staged.mkdir()
        fake.options = [
            "--runner=DataflowRunner",
            f"--dataflow_endpoint=http://localhost:{fake.server_port}",
            "--no_auth",
            "--project=test-project",
            "--region=us-central1",
            "--sdk_location=container",
            "--experiments=disable_logging_submission_environment",
            f"--temp_location={tmp_path / 'temp'}",
            f"--staging_location={fake.staged}",
        ]
        yield fake


@pytest.fixture
def submit(tmp_path, server, service, gcs):
    """Submits `count` URLs of one sparse 3 GB file, and gives the output and the job."""
    with (tmp_path / "big.nc").open("wb") as file:
        file.truncate(3 * 10**9)

    def run(count, *flags, beam=(), kind="netcdf"):
        url = server.url("big.nc")
        (tmp_path / "urls.txt").write_text("\n".join(f"{url}?part={i}" for i in range(count)))
        target = "--target", "gs://stores/a.zarr", "--target-options", json.dumps(gcs)
        outcome = beam_io(
            kind, f"@{tmp_path}/urls.txt", *target, *flags, "--", *service.options, *beam
        )
        return outcome.out, json.loads(service.jobs[-1])

    return run


def memory_hints(service):
    graph = beam_runner_api_pb2.Pipeline.FromString(
        next(service.staged.rglob("pipeline.pb")).read_bytes()
    )
    hints = (environment.resource_hints for environment in graph.components.environments.values())
    return {int(value) for own in hints for name, value in own.items() if "min_ram" in name}


def test_a_hundred_thousand_sources_make_a_small_request_with_sized_workers(
    submit, service, server
):
    out, job = submit(100_000)
    assert "job-17" in out
    assert (
        "https://console.cloud.google.com/dataflow/jobs/us-central1/job-17?project=test-project"
        in out
    )
    assert len(service.jobs[0]) < 100_000
    (pool,) = job["environment"]["workerPools"]
    assert pool["diskSizeGb"] == 25 + 16 * 3
    assert memory_hints(service) == {6 * 10**9}
    assert any(re.fullmatch(r"beam_io-.*\.whl", package["name"]) for package in pool["packages"])
    assert server.sent == 0


def test_the_users_own_sizes_and_image_are_kept(submit, service):
    _, job = submit(
        2,
        kind="h5ad",
        beam=[
            "--disk_size_gb=40",
            "--resource_hints=min_ram=64GB",
            "--sdk_container_image=repo/image:1",
        ],
    )
    (pool,) = job["environment"]["workerPools"]
    assert (pool["diskSizeGb"], memory_hints(service)) == (40, {64 * 10**9})
    assert not list(service.staged.rglob("*.whl"))


@pytest.mark.parametrize("role", ["source", "target", "cache"])
def test_a_local_place_is_refused_before_submitting(service, tmp_path, role):
    places = {"source": "gs://b/*.nc", "target": "gs://b/a.zarr", "cache": "gs://b/cache"} | {
        role: tmp_path / "here"
    }
    arguments = places["source"], "--target", places["target"], "--cache", places["cache"]
    assert (
        f"the {role} {tmp_path}/here"
        in beam_io("netcdf", *arguments, "--", *service.options, status=1).err
    )
    assert not service.jobs


LOAD = """
import sys
from apache_beam.internal import pickler
from apache_beam.portability.api import beam_runner_api_pb2 as api
graph = api.Pipeline.FromString(open(sys.argv[1], "rb").read())
specs = [transform.spec for transform in graph.components.transforms.values()]
functions = [api.ParDoPayload.FromString(s.payload).do_fn for s in specs if ":pardo:" in s.urn]
steps = [pickler.loads(function.payload) for function in functions if "pickled" in function.urn]
print(len(steps), sys.modules["beam_io"].__file__)
"""


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_staged_pipeline_loads_with_only_the_staged_wheel(submit, service, tmp_path):
    graph, programs = service.staged / "pipeline.pb", None
    for kind in ("netcdf", "h5ad"):
        submit(2, kind=kind)
        programs = programs or install(tmp_path / "env", next(service.staged.rglob("*.whl")))
        loaded = subprocess.run(
            [programs / "python", "-I", "-c", LOAD, graph],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert loaded.returncode == 0, loaded.stderr
        steps, package = loaded.stdout.split()
        assert int(steps) > 15
        assert package.startswith(str(tmp_path / "env"))


@pytest.mark.parametrize("kind", ["netcdf", "h5ad"])
def test_the_template_metadata_matches_the_commands_flags(kind):
    parameters = json.loads((ROOT / f"deploy/{kind}.metadata.json").read_text())["parameters"]
    defaults = vars(build_parser().parse_args([kind, "source", "--target", "target"]))
    # Credentials do not belong in a template's parameters, which the console shows.
    not_offered = {
        "version",
        "command",
        "sources",
        "workers",
        "dry_run",
        "json",
        "storage_options",
        "target_options",
    }
    assert {p["name"] for p in parameters} == defaults.keys() - not_offered | {f"{kind}_sources"}
    examples = {
        "chunks": "time=2,lat=-1",
        "shards": "1GB",
        "encoding": "{}",
        "attrs": "{}",
        "open_kwargs": "{}",
    }
    for parameter in parameters[2:]:
        name, choices = parameter["name"], parameter.get("regexes", [""])[0].strip("^()$")
        for value in choices.split("|") if choices else [examples.get(name, "1")]:
            given = [
                f"--{kind}_sources=gs://b/*",
                "--target=gs://b/t",
                f"--{name}={value}",
                "--project=p",
            ]
            *own, separator, beam = launcher["command_line"](given)
            assert (separator, beam) == ("--", "--project=p")
            assert (getattr(build_parser().parse_args(own), name) is None) == (value == "false")


def test_the_launcher_writes_a_template(tmp_path, server, service, gcs):
    (tmp_path / "a.nc").write_bytes(b"CDF\1")
    parameters = [
        f"--netcdf_sources={server.url('a.nc')}",
        "--target=gs://stores/a.zarr",
        f"--target_options={json.dumps(gcs)}",
    ]
    beam_io(
        *launcher["command_line"](
            [*parameters, *service.options, f"--template_location={tmp_path}/job.json"]
        )
    )
    assert json.loads((tmp_path / "job.json").read_text())["environment"]["workerPools"]
    assert not service.jobs


def test_the_dockerfile_copies_what_exists_and_matches_beam():
    dockerfile = (ROOT / "deploy/Dockerfile").read_text()
    copied = [
        name
        for line in re.findall(r"^COPY (?!--from)(.*) \S+$", dockerfile, re.M)
        for name in line.split()
    ]
    allowed = (ROOT / ".dockerignore").read_text().split()
    assert (
        [name for name in copied if (ROOT / name).exists() and f"!{name}" in allowed]
        == copied
        != []
    )
    version = re.search(r"ARG BEAM_VERSION=(\S+)", dockerfile)[1]
    assert f"apache-beam=={version}" in (ROOT / "constraints.txt").read_text()


def test_the_script_passes_parameters_with_commas_whole(tmp_path):
    for name in ("docker", "gcloud"):
        (tmp_path / name).write_text(f'#!/bin/sh\nprintf "%s\\n" {name} "$@"\n')
        (tmp_path / name).chmod(0o755)
    settings = {
        "PROJECT": "p",
        "REGION": "r",
        "BUCKET": "b",
        "IMAGE": "i",
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
    }

    def script(*arguments):
        return subprocess.check_output(
            [ROOT / "deploy/template.sh", *arguments], env=settings, text=True
        ).splitlines()

    assert {"deploy/Dockerfile", "deploy/netcdf.metadata.json", "deploy/h5ad.metadata.json"} <= set(
        script("build")
    )
    assert (
        script("run", "netcdf", "chunks=time=2,lat=3")[-1]
        == "^|^sdk_container_image=i|sdk_location=container|chunks=time=2,lat=3"
    )
