"""Collects the chunks that this process has read as fill values, and that may have been lost.

Zarr leaves out a chunk that holds only fill values. Where a store has neither a listing nor a
manifest, nothing tells such a chunk from one that the server has lost, so the result counts them.
"""

import collections
import threading
from collections.abc import Iterable, Iterator

from beam_io.text import count, listed

Chunk = tuple[str, str]
"""The name of a store, and a key in it."""
_lock = threading.Lock()
_found: set[Chunk] = set()


def add(store: str, key: str) -> None:
    with _lock:
        _found.add((store, key))


def take() -> tuple[Chunk, ...]:
    """Returns those that were found since the last call."""
    with _lock:
        return tuple(_found.pop() for _ in range(len(_found)))


def described(chunks: Iterable[Chunk]) -> Iterator[str]:
    """Yields a message for each store. A chunk that several tasks have read counts once."""
    keys = collections.defaultdict(list)
    for store, key in sorted(set(chunks)):
        keys[store].append(key)
    for store, own in keys.items():
        yield (
            f"Read fill values for {count(len(own), 'chunk')} that {store} lacks: "
            f"{listed(own, 3)}. Nothing there tells a lost chunk from one that was never written."
        )
