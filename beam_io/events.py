"""Progress reports. They go nowhere unless the command line listens in this process."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, TypeVar

Kind = Literal["expect", "advance", "skipped", "plan", "result", "outcomes", "warning"]
Phase = Literal[
    "Checking", "Opening", "Reading", "Reducing", "Writing", "Committing", "Verifying", "Sampling"
]
Listener = Callable[[Kind, object], None]
T = TypeVar("T")
_listener: Listener | None = None


def listen(listener: Listener | None) -> None:
    """Sets the one function that hears this process's events, or removes it."""
    global _listener
    _listener = listener


def emit(kind: Kind, detail: object) -> None:
    if _listener is not None:
        _listener(kind, detail)


def warn(text: str) -> None:
    """Tells the log and the command of something that belongs to no store's result."""
    logging.getLogger("beam_io").warning(text)
    emit("warning", text)


def expect(phase: Phase, amount: int) -> None:
    """Adds to the work of a phase, in the unit that the command shows it in, or takes from it."""
    emit("expect", (phase, amount))


def advance(phase: Phase, amount: int) -> None:
    """Reports that this much of a phase's work is done."""
    emit("advance", (phase, amount))


def tracked(phase: Phase, items: Iterable[T], total: int) -> Iterator[T]:
    """Yields the items, and reports them as the whole work of a phase."""
    expect(phase, total)
    done, said_at = 0, time.monotonic()
    for item in items:
        yield item
        done += 1
        if time.monotonic() - said_at > 0.1:
            advance(phase, done)
            done, said_at = 0, time.monotonic()
    advance(phase, done)
