"""Sharing a machine's memory, for runners that start more bundles at once than it can hold.

Each reservation is a file under `slots/` in the private staging root. It is named after the bytes
that its holder may use, and locked for as long as it does. Threads and processes are alike to these
locks, and the kernel drops a dead process's.
"""

import contextlib
import fcntl
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from beam_io.storage import machine, staging
from beam_io.storage.source import Staging

_holders: set[int] = set()


@contextlib.contextmanager
def reserved(size: int) -> Iterator[None]:
    """Reserves `size` bytes, once they fit beside the other reservations or there are no others."""
    if (thread := threading.get_ident()) in _holders:
        yield  # It would wait for itself.
        return
    folder = staging.area(Staging()).folder.with_name("slots")
    folder.mkdir(exist_ok=True)
    slot = folder / f"{uuid.uuid4().hex}.{size}"
    with contextlib.ExitStack() as held:
        # The one who waits keeps the others out, so small slots cannot starve a large one.
        with (folder / "queue").open("w") as queue:
            fcntl.flock(queue, fcntl.LOCK_EX)
            while (taken := _taken(folder)) and taken + size > machine.memory_share(processes=1):
                time.sleep(0.02)
            fcntl.flock(held.enter_context(slot.open("w")), fcntl.LOCK_EX)
            held.callback(slot.unlink, missing_ok=True)
            fcntl.flock(queue, fcntl.LOCK_UN)  # A child forked meanwhile would keep it locked.
        _holders.add(thread)
        held.callback(_holders.discard, thread)
        yield


def _taken(folder: Path) -> int:
    """Returns the bytes that are reserved, and removes the reservations of dead processes."""
    taken = 0
    for slot in folder.glob("*.*"):
        with contextlib.suppress(FileNotFoundError), slot.open("r+") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                slot.unlink()
            except BlockingIOError:
                taken += int(slot.suffix[1:])
    return taken
