"""Submitting to a fake of Dataflow's REST interface, and the files in deploy/."""

import contextlib
import functools
import http.server
import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import threading
import tomllib
import traceback
import venv
from urllib.parse import parse_qs, urlsplit

import apache_beam as beam
import cloudpickle
import fsspec
import pytest
from apache_beam.internal import pickler
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability.api import beam_runner_api_pb2
from apache_beam.runners.dataflow.dataflow_runner import DataflowRunner
from packaging.requirements import Requirement

from beam_io import InvalidArgument, ListFiles, OpenNetCDF, SchemaConflict, WriteToZarr, recipes
from beam_io.cli import convert, wait
from beam_io.cli.arguments import build_parser
from beam_io.cli.wheel import pinned_requirements
from beam_io.cli.worker_sizes import size_workers
from tests.support import ROOT, climate, services, slow
from tests.support.command import Command, beam_io
from tests.support.environments import install

launcher = runpy.run_path(str(ROOT / "deploy/launcher.py"))


class Dataflow(http.server.BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        self.server.jobs.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.do_GET()

    def do_GET(self):
        fake, url = self.server, urlsplit(self.path)
        if url.path.endswith("/metrics"):
            body = {"metrics": [counter(*c, t) for c in fake.counters for t in (False, True)]}
        elif url.path.endswith("/messages"):
            page = int(parse_qs(url.query).get("pageToken", [0])[0])
            body = {"jobMessages": [{"messageText": text} for text in fake.errors[page : page + 1]]}
            body["nextPageToken"] = str(page + 1) if page + 1 < len(fake.errors) else ""
        else:
            state = fake.states.pop(0) if len(fake.states) > 1 else fake.states[0]
            fake.seen(state)
            body = {"id": "job-17", "projectId": "test-project", "location": "us-central1"}
            body["currentState"] = f"JOB_STATE_{state}"
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_PUT(self):
        self.server.changes.append(self.path)
        self.do_GET()


def counter(step, name, value, tentative):
    context = {"namespace": "beam_io", "step": step} | ({"tentative": "true"} if tentative else {})
    return {"name": {"origin": "user", "name": name, "context": context}, "scalar": value}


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
        fake.states, fake.seen = ["PENDING"], lambda state: None
        fake.counters, fake.errors, fake.changes = [], [], []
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


@pytest.mark.slow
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
    assert pool["diskSizeGb"] == 25 + 8 * 3
    assert (pool["machineType"], memory_hints(service)) == ("n2-standard-2", set())
    assert pool["diskType"].endswith("/pd-ssd")
    assert any(re.fullmatch(r"beam_io-.*\.whl", package["name"]) for package in pool["packages"])
    assert server.sent == 0


@pytest.mark.slow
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


def test_a_local_sample_sheet_goes_with_the_job_and_sizes_its_workers(
    tmp_path, server, service, gcs
):
    with (tmp_path / "a.h5ad").open("wb") as file:
        file.truncate(3 * 10**9)
    sheet, beam = tmp_path / "sheet.csv", [*service.options, "--sdk_container_image=repo/image:1"]
    target = "--target", "gs://stores/a.zarr", "--target-options", json.dumps(gcs)
    sheet.write_text("path,donor\na.h5ad,d1\n")
    refused = beam_io("h5ad", "--samples", sheet, *target, "--", *beam, status=1)
    assert f"the source {tmp_path}/a.h5ad" in refused.err
    sheet.write_text(f"path,donor\n{server.url('a.h5ad')},d1\n")
    beam_io("h5ad", "--samples", sheet, *target, "--", *beam)
    assert json.loads(service.jobs[0])["environment"]["workerPools"][0]["diskSizeGb"] == 25 + 8 * 3


def sized(*beam, flags=()):
    options = PipelineOptions(list(beam))
    size_workers(build_parser().parse_args(["netcdf", "s", "--target=t", *flags]), 10**9, options)
    chosen = options.get_all_options()
    disk = chosen["disk_size_gb"], (chosen["disk_type"] or "").rpartition("/")[2]
    return chosen["machine_type"], chosen["resource_hints"] or [], *disk


def test_each_process_gets_its_memory_and_a_disk_that_keeps_up():
    assert sized("--flexrs_goal=COST_OPTIMIZED") == ("n2-standard-2", [], 33, "pd-ssd")
    assert sized(flags=["--max-memory=7GiB"])[0] == "n2-highmem-2"
    assert sized(flags=["--max-memory=20GiB"])[0] == f"n2-custom-2-{41 * 1024}-ext"
    assert sized("--machine_type=n2-highmem-16") == ("n2-highmem-16", [], 25 + 64, "pd-ssd")
    assert sized("--machine_type=n4-standard-2") == ("n4-standard-2", [], 33, "")
    assert sized("--disk_type=x/pd-standard")[3] == "pd-standard"
    assert sized("--dataflow_service_options=enable_prime")[:2] == (None, ["min_ram=10GB"])
    with pytest.raises(InvalidArgument, match="--flexrs_goal"):
        sized("--flexrs_goal=COST_OPTIMIZED", "--resource_hints=min_ram=8GB")


def poll_quickly():
    wait.POLL_SECONDS = 0.01
    convert.watcher_name = lambda: "same"  # So that a second command can stand for the service.


@pytest.fixture
def conversion(tmp_path, server, gcs):
    climate.save(climate.maps(0), tmp_path / "a.nc")
    target = "--target", f"gs://stores/{tmp_path.name}.zarr", "--target-options", json.dumps(gcs)
    return "netcdf", server.url("a.nc"), *target


def wait_for(conversion, service, *flags):
    beam = *service.options, "--sdk_container_image=repo/image:1"
    return Command(*conversion, "--wait", *flags, "--", *beam, setup=poll_quickly)


@pytest.mark.slow
def test_wait_follows_the_job_and_reports_its_store(conversion, service):
    def work(state):
        if state == "RUNNING":
            service.counters = [("a", "files", 2), ("b", "files", 1), ("c", "bytes_written", 2048)]
        if state == "DONE":
            beam_io(*conversion, "--", "--runner=FnApiRunner", setup=poll_quickly)

    service.states, service.seen = ["PENDING", "PENDING", "RUNNING", "RUNNING", "DONE"], work
    outcome = wait_for(conversion, service, "--json").wait()
    assert outcome.status == 0, outcome.err
    counters = "3 files opened, 0 B downloaded, 0 chunks and 2.0 KiB written"
    assert outcome.err.splitlines()[-3:] == ["Pending", f"Running: {counters}", f"Done: {counters}"]
    assert json.loads(outcome.out).items() >= {"job_id": "job-17", "files": 1}.items()


def report_of(error):
    error.args = (f"{error} [while running 'WriteToZarr/Plan']",)
    return "Traceback (most recent call last):\n" + "".join(traceback.format_exception(error))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("state", "errors", "said"),
    [
        (
            "FAILED",
            ["Slow start.", report_of(SchemaConflict("a.nc differs.\nMend it.")), "It failed."],
            "\nSchemaConflict: a.nc differs.\nMend it.\n",
        ),
        ("FAILED", ["Quota 'CPUS' exceeded."], "ended as failed.\nQuota 'CPUS' exceeded.\nSee "),
        ("CANCELLED", [], "job-17 ended as cancelled."),
        ("DONE", [], "holds no store"),
    ],
    ids=["ours", "the service's", "cancelled", "no store"],
)
def test_wait_says_why_a_job_gave_no_store(conversion, service, state, errors, said):
    service.states, service.errors = ["PENDING", "RUNNING", state], errors
    outcome = wait_for(conversion, service).wait()
    assert outcome.status == 1
    assert said in outcome.err
    assert "Traceback" not in outcome.err


def test_an_interrupt_leaves_the_job_running(conversion, service):
    running = threading.Event()
    service.states = ["PENDING", "PENDING", "RUNNING"]
    service.seen = lambda state: state == "RUNNING" and running.set()
    command = wait_for(conversion, service)
    assert running.wait(60)
    os.kill(command.process.pid, signal.SIGINT)
    outcome = command.wait()
    assert (outcome.status, service.changes) == (130, [])
    cancel = "gcloud dataflow jobs cancel job-17 --project=test-project --region=us-central1"
    assert cancel in outcome.err
    assert "resume" not in outcome.err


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


SECRET = "s3cr3t-t0ken"


@pytest.mark.parametrize("dry_run", [(), slow(("--dry-run",))])
def test_the_command_submits_no_secret(conversion, service, dry_run):
    options = "--storage-options", json.dumps({"headers": {"Authorization": SECRET}})
    refused = beam_io(*conversion, *options, *dry_run, "--", *service.options, status=2)
    assert "the storage option 'Authorization'" in refused.err
    assert "--service_account_email" in refused.err
    misplaced = beam_io(*conversion, "--", *service.options, *options, status=2)
    assert "belongs before the --" in misplaced.err
    assert SECRET not in refused.err + misplaced.err
    assert not service.jobs


@pytest.mark.slow
def test_signed_urls_in_a_list_in_a_bucket_stay_out_of_the_job(conversion, service, gcs):
    kind, url, *target = conversion
    fsspec.filesystem("gs", **gcs).pipe_file("stores/list.txt", f"{url}?sig={SECRET}".encode())
    beam = "--", *service.options, "--sdk_container_image=repo/image:1"
    # The list's own options are in fsspec's configuration, as in a worker's image.
    setup = functools.partial(configure_gcs, gcs)
    beam_io(kind, "@gs://stores/list.txt", *target, *beam, setup=setup)
    assert service.jobs
    graph = beam_runner_api_pb2.Pipeline.FromString((service.staged / "pipeline.pb").read_bytes())
    specs = [t.spec for t in graph.components.transforms.values() if ":pardo:" in t.spec.urn]
    functions = [beam_runner_api_pb2.ParDoPayload.FromString(s.payload).do_fn for s in specs]
    held = b"".join(cloudpickle.dumps(pickler.loads(f.payload)) for f in functions)
    assert b"stores/list.txt" in held
    assert SECRET.encode() not in held


def configure_gcs(options):
    fsspec.config.conf["gs"] = options


def opening(sources, **options):
    return lambda p: p | beam.Create(sources) | beam.Map(lambda x: x) | OpenNetCDF(**options)


def s3(**options):
    return fsspec.filesystem("s3", endpoint_url="http://127.0.0.1:1", **options)


URL = "http://127.0.0.1:1/a.nc"
WITH_SECRETS = {
    "pattern": lambda p: p | ListFiles(f"{URL}?X-Amz-Signature={SECRET}"),
    "listing": lambda p: p | ListFiles("s3://b/*.nc", storage_options={"secret": SECRET}),
    "element": opening([(0, URL.replace("//", f"//me:{SECRET}@"))]),
    "session": opening([f"{URL};jsessionid={SECRET}"]),
    "file": lambda p: opening([fsspec.core.OpenFile(s3(key="k", secret=SECRET), "b/a.nc")])(p),
    "token": opening([URL], storage_options={"token": {"private_key": SECRET}}),
    "nested": opening([URL], storage_options={"client_kwargs": {"aws_session_token": SECRET}}),
    "proxy": opening([URL], storage_options={"proxy": f"http://me:{SECRET}@127.0.0.1:1"}),
    "azure": opening([URL], storage_options={"connection_string": f"A=b;AccountKey={SECRET}"}),
    "recipe": lambda p: p | beam.Create([URL]) | recipes.OpenURLWithFSSpec(secrets={"x": SECRET}),
    "cache": opening([URL], cache=f"ftp://me:{SECRET}@127.0.0.1:1/cache"),
}


@pytest.mark.parametrize("build", WITH_SECRETS.values(), ids=WITH_SECRETS)
def test_a_pipeline_for_dataflow_takes_no_secret(service, build):
    with pytest.raises(InvalidArgument, match="job graph") as refused:
        build(beam.Pipeline(options=PipelineOptions(service.options)))
    assert SECRET not in str(refused.value)
    build(beam.Pipeline("FnApiRunner"))


def test_a_targets_secret_is_refused_also_if_the_runner_is_chosen_later(service, gcs):
    pipeline = beam.Pipeline("FnApiRunner")
    options = gcs | {"session_kwargs": {"headers": {"X-Api-Key": SECRET}}}
    _ = opening([URL])(pipeline) | WriteToZarr("gs://stores/late.zarr", storage_options=options)
    with pytest.raises(RuntimeError) as refused:  # Beam's, around ours.
        DataflowRunner().run_pipeline(pipeline, PipelineOptions(service.options))
    assert "the storage option 'X-Api-Key'" in str(refused.value.__cause__)
    assert not service.jobs
    assert not list(service.staged.iterdir())


def test_what_is_no_secret_goes_to_dataflow(service):
    urls = [f"{URL}?pass=ascending&key=tas_2001.nc&author=someone", "abfs://data@account/a.nc"]
    options = {"token": "/keys/job.json", "anon": True, "key_filename": "/keys/id", "secret": None}
    options |= {"config_kwargs": {"signature_version": "s3v4"}, "SSEKMSKeyId": "alias/data"}
    pipeline = beam.Pipeline(options=PipelineOptions(service.options))
    _ = pipeline | "Unrelated" >> beam.Create([f"{URL}?token={SECRET}"])
    assert opening(urls, storage_options=options)(pipeline).pipeline is pipeline


def extras_for_workers():
    """Each with the names of its packages. Reports are made outside any job."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return {
        extra: [Requirement(text).name for text in requirements]
        for extra, requirements in extras["optional-dependencies"].items()
        if extra not in ("report", "test", "lint", "bench")
    }


@pytest.mark.parametrize(("extra", "packages"), extras_for_workers().items())
def test_the_wheel_and_the_image_have_every_extra(extra, packages):
    pinned = {Requirement(text).name for text in pinned_requirements()}
    assert pinned >= set(packages)
    (installed,) = re.findall(r"source\[(.*)\]", (ROOT / "deploy/Dockerfile").read_text())
    assert extra in installed.split(",")


def assert_imports_every_extra(python, **options):
    packages = [package for own in extras_for_workers().values() for package in own]
    subprocess.run([python, "-I", "-c", f"import {', '.join(packages)}"], check=True, **options)


def test_the_launcher_tells_beams_options_from_its_own():
    taken = PipelineOptions([]).get_all_options().keys() | {"label"}
    assert launcher["FLAGS"].keys() & taken == {"label"}
    labels = ["--label=team=ocean", '--label={"a": "b"}', "--labels=c=d"]
    line = launcher["command_line"](["--h5ad_sources=gs://b/", "--label=sample", *labels])
    assert line == ["h5ad", "gs://b/", "--label=sample", "--", *labels]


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
    assert_imports_every_extra(programs / "python")


@pytest.mark.parametrize("kind", ["netcdf", "h5ad"])
def test_the_launcher_passes_each_parameter_of_a_template_to_its_flag(kind):
    parameters = json.loads((ROOT / f"deploy/{kind}.metadata.json").read_text())["parameters"]
    examples = {
        "chunks": "time=2,lat=-1",
        "shards": "1GB",
        "encoding": "{}",
        "attrs": "{}",
        "qc_vars": "{}",
        "sel": "lat=30:60,time=2001",
        "rename": "a=b",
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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_images_own_steps_give_a_launcher_that_works(tmp_path, server, service, gcs):
    """The last stage's COPY and RUN lines, with an empty environment for the base image."""
    workdir, environment = tmp_path / "workdir", tmp_path / "env"
    venv.create(environment, with_pip=True)
    workdir.mkdir()
    settings = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    settings["PATH"] = f"{environment / 'bin'}:/usr/bin:/bin"
    settings["PIP_COMPILE"] = "false"  # It would take minutes, for modules that nothing imports.
    dockerfile = (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "")
    for verb, words in re.findall(r"^(COPY|RUN) (?!--from)(.*)$", dockerfile, re.M):
        if verb == "RUN":
            subprocess.run(["sh", "-c", words], cwd=workdir, env=settings, check=True)
            continue
        *sources, place = words.split()
        (workdir / place if place.endswith("/") else workdir).mkdir(exist_ok=True)
        for source in (ROOT / name for name in sources):
            (shutil.copytree if source.is_dir() else shutil.copy)(source, workdir / place)
    assert_imports_every_extra("python", env=settings)
    entry = re.search(r"FLEX_TEMPLATE_PYTHON_PY_FILE=(\S+)", dockerfile)[1]
    entry = os.path.relpath(entry, re.search(r"^WORKDIR (\S+)", dockerfile, re.M)[1])
    (tmp_path / "a.nc").write_bytes(b"CDF\1")
    for kind in ("netcdf", "h5ad"):
        job = tmp_path / f"{kind}.json"
        parameters = [
            f"--{kind}_sources={server.url('a.nc')}",
            "--target=gs://stores/a.zarr",
            f"--target_options={json.dumps(gcs)}",
            "--sdk_container_image=repo/image:1",
            f"--template_location={job}",
        ]
        command = ["python", entry, *parameters, *service.options]
        subprocess.run(command, cwd=workdir, env=settings, check=True)
        assert json.loads(job.read_text())["environment"]["workerPools"]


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
