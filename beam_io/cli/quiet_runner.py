"""Keeping one of Beam's runners from printing over the command, or from outliving it."""

import contextlib
import io
import sys
import threading
from collections.abc import Iterator
from typing import TextIO

import psutil


@contextlib.contextmanager
def contained() -> Iterator[None]:
    """Silences a runner's writes to stderr, and at the end stops the processes that it started."""
    # Beam prints the traceback of a worker's error before it raises it. The workers' threads
    # outlive the job, and print more as the runner hangs up on them.
    sys.stderr = _MainThreadOnly(sys.stderr)
    before = set(psutil.Process().children())
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        # Beam would stop a job server, such as Prism, as Python exits. The command skips that.
        for child in set(psutil.Process().children()) - before:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.terminate()


class _MainThreadOnly(io.TextIOBase):
    """A stream that drops what other threads than the main one write."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        ours = threading.current_thread() is threading.main_thread()
        return self._stream.write(text) if ours else len(text)

    def flush(self) -> None:
        self._stream.flush()
