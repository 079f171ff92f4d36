"""Marker files, by which a process tells all others that it is changing a folder.

They are empty, and stand in for locks and preconditions where the storage has neither. A process
leaves its marker before it checks that it may act, and removes it once its requests are answered.
So while no marker is there, no earlier request can still land. Nothing tells a killed process from
a stalled one, and so a marker never expires: whoever knows that its job has stopped deletes it.
"""

import contextlib
import random
import time
import uuid
from collections.abc import Iterator
from typing import NamedTuple, Protocol

from beam_io.errors import BeamIOError, TargetConflict
from beam_io.storage.backend import timeout
from beam_io.storage.faults import Fault
from beam_io.storage.location import Location
from beam_io.text import listed

PROBE_PREFIX = ".beam_io-probe-"
"""The start of the name of each short-lived file at the top of a folder."""
_BUSY = f"{PROBE_PREFIX}busy-"
_LOCK, _TASK = f"{_BUSY}lock-", f"{_BUSY}task-"


class Marked(NamedTuple):
    """The steps of a job that leave markers, since the storage cannot stop their late requests."""

    commits: bool = False
    """Whether the commit, and the step that claims the target, leave one."""
    tasks: bool = False
    """Whether each task that writes chunks leaves one."""


class Markable(Protocol):
    """The operations of a folder that marker files need."""

    location: Location

    def names(self, prefix: str = "") -> list[str]: ...

    def touch(self, name: str) -> None:
        """Creates an empty file at the top of the folder."""

    def delete(self, key: str) -> None: ...


@contextlib.contextmanager
def lock(folder: Markable, scope: str | None = None) -> Iterator[None]:
    """Locks the folder with a marker file, against all others who ask for this.

    `scope` names the processes that share a real lock, which the caller holds. Another marker with
    that scope must therefore be a dead process's, and is deleted.
    """
    own = f"{_LOCK}{scope or 'none'}-"
    for patient in _tries():
        with _marked(folder, own) as mine:
            others = [n for n in folder.names() if n.startswith(_LOCK) and n != mine]
            for dead in [name for name in others if scope and name.startswith(own)]:
                folder.delete(dead)
                others.remove(dead)
            if not others:
                yield
                return
        if not patient:
            raise _busy(folder, others)


def task(folder: Markable) -> contextlib.AbstractContextManager[str]:
    """Leaves a marker while a task writes. Any number of tasks may do so at once."""
    return _marked(folder, _TASK)


def wait_for_tasks(folder: Markable) -> None:
    """Waits until no task has a marker in the folder, and raises if that takes too long."""
    for patient in _tries():
        if not (others := [name for name in folder.names() if name.startswith(_TASK)]):
            return
        if not patient:
            raise _busy(folder, others)


@contextlib.contextmanager
def _marked(folder: Markable, prefix: str) -> Iterator[str]:
    """Keeps a marker while the context is open, and for good if a request got no answer."""
    name, answered = prefix + uuid.uuid4().hex, True
    folder.touch(name)
    try:
        yield name
    except Fault as fault:
        # A request that got no answer may still be on its way.
        lost = fault.kind == "unavailable" and folder.location.contains(fault.name)
        answered = not (lost and folder.location.remote)
        raise
    finally:
        if answered:
            with contextlib.suppress(BeamIOError):
                folder.delete(name)


def _tries() -> Iterator[bool]:
    """Yields True for each try until the timeout, and then False for a last one.

    The pauses are random, so that two processes that have met do not meet again.
    """
    deadline = time.monotonic() + timeout()
    while time.monotonic() < deadline:
        yield True
        time.sleep(random.SystemRandom().uniform(0.05, 0.25))
    yield False


def _busy(folder: Markable, names: list[str]) -> TargetConflict:
    return TargetConflict(
        f"Another job is changing {folder.location.name}, or was stopped midway. This "
        "storage cannot keep its late writes out of a newer store.\n"
        f"Let it finish. If it has stopped on all its workers, delete the files {_BUSY}* there "
        f'({listed(sorted(names), 3)}), and run this job again with if_exists set to "resume", '
        '"replace" or "append".'
    )
