"""Running the command, each time in a process forked from one that has imported Beam."""

import contextlib
import multiprocessing
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from beam_io.limits import LIMITS
from tests.support import ROOT

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["beam_io.cli.convert", "beam_io.h5ad.combiner", "tests.support.serial"]
)


@dataclass
class Outcome:
    status: int
    out: str
    err: str


class Command:
    def __init__(self, *arguments, setup=None):
        self._folder = tempfile.TemporaryDirectory(dir=Path(tempfile.gettempdir()).parent)
        self._logs = [Path(self._folder.name, name) for name in ("out", "err")]
        details = list(map(str, arguments)), dict(os.environ), os.getcwd(), self._logs, setup
        self.process = CONTEXT.Process(target=_main, args=(*details, LIMITS.small_store_bytes))
        with contextlib.chdir(ROOT):  # The first start runs the server, which imports from here.
            self.process.start()

    def wait(self):
        try:
            self.process.join(100)
            assert not self.process.is_alive(), f"the command hangs:\n{self._logs[1].read_text()}"
        finally:
            self.process.kill()
        with self._folder:
            return Outcome(self.process.exitcode, *(log.read_text() for log in self._logs))


def beam_io(*arguments, status=0, setup=None):
    outcome = Command(*arguments, setup=setup).wait()
    assert outcome.status == status, outcome.err
    assert "Traceback" not in outcome.err, outcome.err
    return outcome


def _main(arguments, environment, folder, logs, setup, small_store_bytes):
    from beam_io.cli.main import run

    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir, LIMITS.small_store_bytes = None, small_store_bytes
    for descriptor, log in enumerate(logs, 1):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), descriptor)
    if setup is not None:
        setup()
    sys.argv[1:] = arguments
    run()
