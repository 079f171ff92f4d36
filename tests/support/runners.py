"""Beam runners for tests, none of which downloads anything."""

import contextlib
import json
import shlex
import subprocess
import sys
import uuid

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.transforms.environments import SubprocessSDKEnvironment

from tests.support import ROOT, require

THREADS = ["--direct_num_workers=2", "--direct_running_mode=multi_threading"]
TWICE = ["--direct_runner_bundle_repeat=1"]


def pipeline(flags=()):
    return beam.Pipeline("FnApiRunner", PipelineOptions(list(flags)))


def require_namespaces():
    command = ["unshare", "-Urm", "mount", "-t", "tmpfs", "none", "/mnt"]
    allowed = False
    with contextlib.suppress(FileNotFoundError):
        allowed = subprocess.run(command, capture_output=True).returncode == 0
    require(allowed, "mount namespaces")


def isolated(setup, **limits):
    """Two worker processes, each in a mount namespace that the shell command `setup` shapes.

    They run with these `limits`.
    """
    main = "apache_beam.runners.worker.sdk_worker_main"
    code = (
        "import runpy; from beam_io.limits import LIMITS\n"
        f"with LIMITS.using(**{limits!r}): runpy.run_module({main!r}, run_name='__main__')"
    )
    worker = shlex.join([sys.executable, *(("-c", code) if limits else ("-m", main))])
    script = f"{setup} && PYTHONPATH={shlex.quote(str(ROOT))} exec {worker}"
    environment = SubprocessSDKEnvironment.from_command_string(
        f"exec unshare -Urm sh -c {shlex.quote(script)}"
    )
    return beam.Pipeline(
        FnApiRunner(default_environment=environment), PipelineOptions(["--direct_num_workers=2"])
    )


def private(folder, size="1g"):
    return f"mount -t tmpfs -o size={size} none {shlex.quote(str(folder))}"


def record(value, folder):
    """Lets a test see values from any worker."""
    folder.mkdir(exist_ok=True)
    (folder / uuid.uuid4().hex).write_text(json.dumps(value))


def recorded(folder):
    return [json.loads(path.read_text()) for path in folder.iterdir()]
