"""A worker process: Beam's SDK harness, reporting to the host and ending with it."""

import ctypes
import gc
import io
import json
import logging
import logging.handlers
import os
import platform
import shutil
import signal
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from types import SimpleNamespace

from apache_beam.portability.api import endpoints_pb2
from apache_beam.runners.worker import sdk_worker_main

from beam_io import events
from beam_io.local import beam_patches
from beam_io.local.outbox import Outbox

Message = tuple[events.Kind, object] | logging.LogRecord
"""What a worker tells the caller. It may also send the host the traceback of a failed step."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@dataclass(frozen=True)
class Run:
    """A serialised pipeline, with all else that a host and its workers need to run it."""

    pipeline: bytes
    options: dict[str, object]
    workers: int
    log_level: int


def work(connection: Connection, host: int, folder: str, sockets: str) -> None:
    """The main function of a worker process. `host` is the process id of its parent."""
    threading.Thread(target=_end_with, args=(host, folder, sockets), daemon=True).start()
    settle_in(folder)
    _tune()
    outbox = Outbox(connection.send)
    threading.Thread(target=outbox.keep_sending, daemon=True).start()
    try:
        run, name, address = connection.recv()
        _serve(run, name, address, outbox)
    except BaseException:
        # Beam's streams may break as they are closed, which is no failure once the host has said
        # that the run is over. And if the host was killed, `_end_with` ends this quietly.
        if not connection.poll(1):
            raise
    threading.Event().wait()  # To the host, a worker that ends by itself has died.


def _serve(run: Run, name: str, address: str, outbox: Outbox) -> None:
    """Runs Beam's SDK harness against the host's control server at `address`."""

    def failed(report: str) -> None:
        try:
            outbox.send(report)
        finally:
            # The host ends this process. Raising on would make Beam print the traceback.
            threading.Event().wait()

    beam_patches.watch_bundles(_trim_heap, outbox.send, failed)
    beam_patches.end_bundles_promptly()
    events.listen(outbox.add)
    logging.disable(logging.CRITICAL)
    _, harness, _ = sdk_worker_main.create_harness(
        {
            "WORKER_ID": name,
            "CONTROL_API_SERVICE_DESCRIPTOR": str(endpoints_pb2.ApiServiceDescriptor(url=address)),
            "PIPELINE_OPTIONS": json.dumps(run.options, default=str),
        }
    )
    to_caller = logging.handlers.QueueHandler(SimpleNamespace(put_nowait=outbox.send))
    # Of its own running, Beam logs only what the host reports better.
    to_caller.addFilter(lambda record: not record.name.startswith("apache_beam.runners.worker"))
    logging.basicConfig(handlers=[to_caller], format="%(message)s", level=run.log_level, force=True)
    logging.raiseExceptions = False
    logging.disable(logging.NOTSET)
    harness.run()


def settle_in(folder: str) -> None:
    """Prepares a worker or the host, whose temporary files go to the run's own `folder`."""
    tempfile.tempdir = folder
    # Beam's threads complain when the process at their other end is stopped.
    threading.excepthook = lambda _: None
    # With an arena each, those many threads would not reuse what the others have freed.
    _tune_malloc(_M_ARENA_MAX, 1)
    # The host would keep the memory of the shuffle's largest messages.
    _tune_malloc(_M_MMAP_THRESHOLD, 2**17)


def _tune() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # A worker is killed, so it never flushes.
    gc.set_threshold(20_000)
    # glibc would hand each large buffer back to the kernel, for the next task to fault in again.
    _tune_malloc(_M_TRIM_THRESHOLD, 2**28)
    _tune_malloc(_M_MMAP_MAX, 0)


def _trim_heap() -> None:
    if _GLIBC:
        # The last stage's messages leave holes in the heap, too small for a task's buffers.
        _GLIBC.malloc_trim(0)


def _tune_malloc(option: int, value: int) -> None:
    if _GLIBC:
        _GLIBC.mallopt(option, value)


def _end_with(host: int, *folders: str) -> None:
    """Waits until the host has died, then removes the run's folders and ends this process."""
    while os.getppid() == host:
        time.sleep(0.1)
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)
