"""Keeping large files that are written once out of the page cache, without waiting for the disk.

Otherwise each byte of output takes a fresh page of memory, and may evict a source.
"""

import collections
import contextlib
import os
import threading

from beam_io.storage.location import Location
from beam_io.text import MiB

_LAG = 96 * MiB
_recent: collections.deque[tuple[str, int]] = collections.deque()
_lock = threading.Lock()


def write_behind(folder: Location, key: str, size: int) -> None:
    """The first advice starts the write to the disk. A later one frees the pages."""
    if size < MiB // 2 or not hasattr(os, "posix_fadvise"):
        return
    paths = [(folder / key).url]
    with _lock:
        _recent.append((paths[0], size))
        while len(_recent) > 1 and sum(size for _, size in _recent) > _LAG:
            paths.append(_recent.popleft()[0])
    for path in paths:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
