"""Running a pipeline on this machine's cores, with Beam's FnApiRunner.

Two things differ from Beam's own multi-process mode. The workers are forked after the imports,
which saves seconds. And they are watched: the runner would wait forever for one that died.
"""

import contextlib
import ctypes
import gc
import json
import logging
import multiprocessing
import os
import platform
import shlex
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.worker import sdk_worker_main
from apache_beam.transforms.environments import SubprocessSDKEnvironment

from beam_io import events
from beam_io.errors import JobFailed

# The runner starts a worker by running a command. This one passes its settings to a forked
# worker, and lives for as long as that worker does.
_RELAY = (
    "import json,os,signal,socket,sys;signal.signal(2,signal.SIG_IGN);"
    "s=socket.socket(socket.AF_UNIX);os.chdir(sys.argv[1]);s.connect('workers');"
    "s.sendall(json.dumps(dict(os.environ)).encode());s.shutdown(socket.SHUT_WR);s.recv(1)"
)
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def run_locally(
    apply: Callable[[beam.Pipeline], None], workers: int, listener: events.Listener
) -> None:
    with _workers(workers) as (folder, processes):
        command = shlex.join(["exec", sys.executable, "-IS", "-c", _RELAY, folder]) + " 2>/dev/null"
        runner = FnApiRunner(
            default_environment=SubprocessSDKEnvironment.from_command_string(command)
        )
        pipeline = beam.Pipeline(runner, PipelineOptions([f"--direct_num_workers={workers}"]))
        apply(pipeline)

        outcome, report = multiprocessing.Pipe(duplex=False)
        failures: list[BaseException] = []

        def drive() -> None:
            try:
                pipeline.run().wait_until_finish()
            except BaseException as error:
                failures.append(error)
            report.close()

        threading.Thread(target=drive, daemon=True).start()
        if not _watch(processes, outcome, listener):
            raise failures[0] if failures else JobFailed("The runner finished without a result.")


def _watch(
    processes: dict[Connection, Any], outcome: Connection, listener: events.Listener
) -> bool:
    """Relay events until the commit (True) or the runner's end (False). Raise a worker's error."""
    while True:
        ready = wait([*processes, outcome])
        for connection in (c for c in processes if c in ready):
            try:
                kind, detail = connection.recv()
            except (EOFError, OSError):
                process = processes.pop(connection)
                process.join()
                if process.exitcode:
                    raise _death(process) from None
                break
            if kind == "error":
                raise detail
            listener(kind, detail)
            if kind == "result":
                return True
        if ready == [outcome]:
            return False


def _death(process: Any) -> JobFailed:
    code = process.exitcode
    how = (
        f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    )
    memory = " The system does that when memory runs out: try fewer --workers or smaller chunks."
    return JobFailed(
        f"Worker process {process.pid} {how}, and nothing was "
        f"published.{memory * (code == -signal.SIGKILL)}\n"
        "Run the command again with --if-exists resume (or append, if it was one) to keep the "
        "finished work."
    )


@contextlib.contextmanager
def _workers(count: int) -> Iterator[tuple[str, dict[Connection, Any]]]:
    """Idle workers, and a private folder that holds their socket and their staged copies."""
    # Only Linux forks safely, and only before gRPC and fsspec have started their threads.
    forks = sys.platform == "linux" and threading.active_count() == 1
    context: Any = multiprocessing.get_context("fork" if forks else "spawn")
    folder = tempfile.mkdtemp(prefix="beam-io-run-")
    _settle_in(folder)
    started = []
    try:
        with socket.socket(socket.AF_UNIX) as server:
            with contextlib.chdir(folder):  # The full path may be too long for a socket.
                server.bind("workers")
            server.listen(count)
            gc.freeze()  # The collector would otherwise copy every shared page.
            processes = {}
            for _ in range(count):
                ours, theirs = context.Pipe(duplex=False)
                process = context.Process(
                    target=_work, args=(server, theirs, folder, os.getpid()), daemon=True
                )
                process.start()
                started.append(process)
                theirs.close()
                processes[ours] = process
        yield folder, processes
    finally:
        for process in started:
            process.kill()
        for process in started:
            process.join()
        shutil.rmtree(folder, ignore_errors=True)


def _tune_malloc(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)


def _settle_in(folder: str) -> None:
    # With an arena each, the runner's many threads would not reuse what the others have freed.
    _tune_malloc(_M_ARENA_MAX, 1)
    tempfile.tempdir = folder
    # Beam's threads complain when the process at their other end is stopped.
    threading.excepthook = lambda _: None


def _work(server: socket.socket, pipe: Connection, folder: str, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _settle_in(folder)
    gc.set_threshold(20_000)
    # glibc would hand each large buffer back to the kernel, for the next task to fault in again.
    _tune_malloc(_M_TRIM_THRESHOLD, 2**28)
    _tune_malloc(_M_MMAP_MAX, 0)
    threading.Thread(target=_end_with_parent, args=(parent, folder), daemon=True).start()
    lock = threading.Lock()

    def send(kind: str, detail: Any) -> None:
        with lock:
            pipe.send((kind, detail))
        if kind == "error":
            # The command ends this process. Raising on would make Beam print a traceback first.
            threading.Event().wait()

    events.listen(send)
    logging.disable(logging.CRITICAL)
    relay, _ = server.accept()
    server.close()
    with relay, relay.makefile("rb") as stream:
        os.environ.update(json.load(stream))
        try:
            sdk_worker_main.main([])
        except Exception:
            time.sleep(1)  # If the command was killed, `_end_with_parent` ends this quietly.
            raise


def _end_with_parent(parent: int, folder: str) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)
