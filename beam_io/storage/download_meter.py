"""Counts the bytes that this process downloads, whichever step or thread asks for them."""

import threading

_lock = threading.Lock()
_total = 0
_taken: dict[str, int] = {}


def add(size: int) -> None:
    global _total
    with _lock:
        _total += size


def take(reader: str) -> int:
    """Returns the number of bytes downloaded since this reader last asked."""
    with _lock:
        before, _taken[reader] = _taken.get(reader, 0), _total
        return _total - before
