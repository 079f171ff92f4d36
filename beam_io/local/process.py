"""A fresh interpreter as the host of one run: the caller's threads would make a fork unsafe."""

import multiprocessing
import os
import subprocess
import sys
import weakref
from collections.abc import Callable, Sequence

from beam_io.local import host
from beam_io.local.worker import Message, Run

# Ctrl-C reaches every process of a terminal. The caller answers it, by hanging up.
# Collections find nothing during the imports, and would take a fifth of their time.
_SERVE = (
    "import gc, signal; gc.disable(); signal.signal(signal.SIGINT, signal.SIG_IGN);"
    "import beam_io.transforms.sources, beam_io.transforms.writers;"
    "from beam_io.local.host import serve; serve()"
)


class HostProcess:
    """A host in a new interpreter. If it never gets a run, it ends with this object."""

    def __init__(self) -> None:
        self._inherited = _inherited()
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _SERVE, str(theirs.fileno())],
                env=_environment(),
                pass_fds=[theirs.fileno()],
            )
        self._unused = weakref.finalize(self, _end, self._process, os.getpid())

    @property
    def is_as_new(self) -> bool:
        """Whether it is alive, and has the folder and environment that a new one would inherit."""
        return self._inherited == _inherited() and self._process.poll() is None

    def run(
        self, run: Run, modules: Sequence[str], deliver: Callable[[Message], None]
    ) -> Sequence[bytes]:
        """Runs the pipeline and returns its metrics. The host imports `modules` before it forks."""
        self._unused.detach()
        try:
            self._connection.send((run, modules))
            while not isinstance(message := self._connection.recv(), list | Exception):
                deliver(message)
        except (EOFError, ConnectionError):
            process = self._process
            raise host.death("The runner's process", process.pid, process.wait()) from None
        finally:
            self._connection.close()
            self._process.wait()
        if isinstance(message, Exception):
            raise message
        return message


def _environment() -> dict[str, str]:
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def _inherited() -> tuple[object, ...]:
    return os.getpid(), os.getcwd(), _environment()


def _end(process: subprocess.Popen[bytes], owner: int) -> None:
    if os.getpid() == owner:
        process.kill()
        process.wait()
