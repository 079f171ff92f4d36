"""The process that drives Beam's FnApiRunner, and watches its workers.

Three things differ from Beam's own multi-process mode. The workers are forked after the imports,
which saves seconds. They connect through Unix sockets in a private folder, where Beam listens on
every interface. And they are watched: Beam would wait forever for one that died, and would report
a failed step only once the other workers had finished theirs.

This takes changes to the whole process (beam_patches.py), so it runs only in one of our own.
"""

import contextlib
import gc
import importlib
import logging
import multiprocessing
import os
import shutil
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NoReturn

from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability import python_urns
from apache_beam.portability.api import beam_runner_api_pb2
from apache_beam.runners.portability.fn_api_runner.worker_handlers import (
    GrpcWorkerHandler,
    WorkerHandler,
)

from beam_io import errors
from beam_io.local import beam_patches, worker
from beam_io.local.worker import Message, Run
from beam_io.storage.secrets import scrub

_LONGEST_SOCKET_FOLDER = 70
"""A socket's whole path must fit in 104 bytes on macOS, and in 108 on Linux."""


def serve() -> NoReturn:
    """Hosts one run for the process that started this one, until that one hangs up."""
    caller = Connection(int(sys.argv[1]))
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        run, modules = caller.recv()
        importlib.invalidate_caches()  # The caller may have written modules since this started.
        for module in modules:  # Imported before the fork, they are shared by the workers.
            importlib.import_module(module)
        gc.freeze()
        gc.enable()
        try:
            with started(run.workers) as host:
                outcome: list[bytes] | Exception = host.run(run, caller.send, [caller])
        except (errors.BeamIOError, RuntimeError) as error:
            outcome = error
        caller.send(outcome)
    os._exit(0)


@contextlib.contextmanager
def started(workers: int) -> Iterator["Host"]:
    """Starts the workers, with this process as their host, and kills them at the end."""
    short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_SOCKET_FOLDER
    with _private_folder(None) as folder, _private_folder(None if short else "/tmp") as sockets:
        worker.settle_in(folder)
        beam_patches.parse_options_once()
        with _workers(workers, folder, sockets) as idle:
            yield Host(idle, sockets)


@dataclass(frozen=True)
class Host:
    """The workers of this process, which are ready for one run."""

    workers: dict[Connection, BaseProcess]
    """Each worker, under the connection on which it gets its run and sends its messages."""
    sockets: str
    """The folder for the Unix sockets."""

    def run(
        self, run: Run, deliver: Callable[[Message], None], callers: Sequence[Connection] = ()
    ) -> list[bytes]:
        """Runs one pipeline, and gives its metrics. Raises EOFError if a caller hangs up."""
        workers = self.workers
        logging.disable(logging.CRITICAL)
        _connect(list(workers), self.sockets, replace(run, pipeline=b""))
        ended, ending = multiprocessing.Pipe(duplex=False)
        metrics: Future[list[bytes]] = Future()

        def drive() -> None:
            try:
                metrics.set_result(_drive(run))
            except BaseException:
                metrics.set_exception(_failure(traceback.format_exc()))
            ending.close()

        threading.Thread(target=drive, daemon=True).start()
        while (ready := wait([*workers, *callers, ended])) != [ended]:
            if any(caller in ready for caller in callers):
                raise EOFError
            for connection in [connection for connection in workers if connection in ready]:
                _hear(connection, workers, deliver)
        return metrics.result()


def _drive(run: Run) -> list[bytes]:
    """Runs the pipeline to its end, and returns its serialised metrics."""
    runner = beam_patches.runner_for(run.workers)
    options = PipelineOptions.from_dictionary(run.options)
    result = runner.run_via_runner_api(
        beam_runner_api_pb2.Pipeline.FromString(run.pipeline), options
    )
    return [metric.SerializeToString() for metric in result.metrics().monitoring_infos()]


def _hear(
    connection: Connection,
    workers: dict[Connection, BaseProcess],
    deliver: Callable[[Message], None],
) -> None:
    """Passes on a worker's next messages. It raises for a failure, or if the worker died."""
    try:
        messages = connection.recv()
    except (EOFError, OSError):
        process = workers[connection]
        process.join()
        raise death("Worker process", process.pid, process.exitcode or 0) from None
    for message in messages:
        if isinstance(message, str):
            raise _failure(message)
        deliver(message)


def _failure(report: str) -> Exception:
    """The exception for a failed step's traceback."""
    return errors.from_report(report) or RuntimeError(scrub(report))


def death(who: str, pid: int | None, code: int) -> errors.JobFailed:
    """The error for a process that ended with `code` while the job ran."""
    how = (
        f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    )
    memory = " The system does that when memory runs out: try fewer workers or smaller chunks."
    return errors.JobFailed(
        f"{who} {pid} {how}, and no unfinished store was published."
        f"{memory * (code == -signal.SIGKILL)}\n"
        'To keep the finished work, run the job again with --if-exists resume (if_exists="resume"),'
        " or with append if it was one."
    )


@contextlib.contextmanager
def _private_folder(parent: str | None) -> Iterator[str]:
    folder = tempfile.mkdtemp(prefix="beam-io-run-", dir=parent)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


@contextlib.contextmanager
def _workers(count: int, folder: str, sockets: str) -> Iterator[dict[Connection, BaseProcess]]:
    """Forks or spawns the workers, and gives each process under its connection."""
    # Only Linux forks safely, and only before gRPC and fsspec have started their threads.
    # Icechunk starts its own as it is imported, and Python does not count those.
    alone = threading.active_count() == 1 and "icechunk" not in sys.modules
    forks = sys.platform == "linux" and alone
    start = multiprocessing.context.ForkProcess if forks else multiprocessing.context.SpawnProcess
    gc.freeze()  # The collector would otherwise copy every shared page.
    workers: dict[Connection, BaseProcess] = {}
    try:
        for _ in range(count):
            ours, theirs = multiprocessing.Pipe()
            process = start(target=worker.work, args=(theirs, os.getpid(), folder, sockets))
            process.start()
            workers[ours] = process
            theirs.close()
        yield workers
    finally:
        for running in workers.values():
            running.kill()
        for running in workers.values():
            running.join()


def _connect(idle: list[Connection], sockets: str, run: Run) -> None:
    """Makes FnApiRunner use these workers, where it would start its own."""
    address = beam_patches.serve_on_unix_sockets(sockets)

    @WorkerHandler.register_environment(python_urns.SUBPROCESS_SDK, bytes)
    class Handler(GrpcWorkerHandler):
        def __init__(self, command: bytes, *services: object) -> None:
            super().__init__(*services)

        def port_from_worker(self, port: int) -> str:
            return address(port)

        def start_worker(self) -> None:
            self._connection = idle.pop()
            self._connection.send((run, self.worker_id, self.control_address))

        def close(self) -> None:
            self._connection.send("The run is over.")
            super().close()

        def stop_worker(self) -> None:
            """The host ends its workers."""
