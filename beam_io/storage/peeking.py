"""Reading a small part of a file, by range where that beats staging all of it."""

import collections
import contextlib
import io
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, BinaryIO, TypeVar, cast

import xxhash

from beam_io.storage import copies, origins
from beam_io.storage.source import NoRanges, Source
from beam_io.text import KiB, MiB

T = TypeVar("T")

SMALL_FILE = 2 * MiB
"""Smaller files cost one request whole, so they are staged at once."""
_BLOCK = 64 * KiB
_MOST_REQUESTS = 24
_MOST_BYTES = 32 * MiB

_recent: collections.OrderedDict[Source, dict[int, bytes]] = collections.OrderedDict()
_recent_lock = threading.Lock()


def peek(source: Source, read: Callable[[BinaryIO], T], whole: bool = False) -> tuple[T, Source]:
    """Run `read` on the file. Returns its result, and a source that is bound to the bytes read.

    `read` may run several times. Only a whole copy can be checked against the store's checksum,
    so the digests of the ranges go with the source, and each copy is compared with them.
    """
    if not whole and by_range(source):
        with contextlib.suppress(NoRanges):
            return _peek_by_range(source, read)
    if source.remote and not source.gzipped:
        source = copies.witnessed(source)
    with opened(source) as file:
        return read(file), source


@contextlib.contextmanager
def opened(source: Source) -> Iterator[BinaryIO]:
    """The whole file on this machine."""
    with copies.local_path(source) as path, open(path, "rb") as file:
        yield file


def by_range(source: Source) -> bool:
    large = source.pin.ranges and (source.pin.size or 0) > SMALL_FILE
    return source.remote and large and not source.gzipped and not copies.is_staged(source)


def _peek_by_range(source: Source, read: Callable[[BinaryIO], T]) -> tuple[T, Source]:
    """HDF5 holds a global lock while it reads, and waiting for the network under it can deadlock.

    So the reader sees only blocks that are here already. When it asks for another, it is
    abandoned, the block is fetched, and the reader starts again.
    """
    size = source.pin.size or 0
    with _recent_lock:
        blocks = dict(_recent.get(source, {}))
    for _ in range(_MOST_REQUESTS):
        file = _KnownBlocks(blocks, size)
        try:
            result = read(cast(BinaryIO, file))
        except Exception:
            if file.missed is None:
                raise
        if file.missed is None:
            _remember(source, blocks)
            return result, replace(source, seen=_with_digests(source.seen, blocks))
        first, last = file.missed
        if (len(blocks) + last + 1 - first) * _BLOCK > min(size // 4, _MOST_BYTES):
            break
        stop = min((last + 1) * _BLOCK, size)
        data = origins.read_range(source.location, source.pin, first * _BLOCK, stop)
        for index in range(first, last + 1):
            blocks.setdefault(index, data[(index - first) * _BLOCK :][:_BLOCK])
    raise NoRanges


def _remember(source: Source, blocks: dict[int, bytes]) -> None:
    """The steps that follow an opener usually run in its process, and read the same header."""
    with _recent_lock:
        _recent[source] = blocks
        _recent.move_to_end(source)
        while sum(map(len, _recent.values())) * _BLOCK > 16 * MiB:
            _recent.popitem(last=False)


def _with_digests(
    seen: tuple[tuple[int, int, str], ...], blocks: dict[int, bytes]
) -> tuple[tuple[int, int, str], ...]:
    new = {
        (index * _BLOCK, index * _BLOCK + len(block), xxhash.xxh3_64_hexdigest(block))
        for index, block in blocks.items()
    }
    return tuple(sorted(new.union(seen)))


class _KnownBlocks(io.RawIOBase):
    def __init__(self, blocks: dict[int, bytes], size: int) -> None:
        self._blocks, self._size, self._position = blocks, size, 0
        self.missed: tuple[int, int] | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        start, stop = self._position, min(self._position + len(view), self._size)
        if stop <= start:
            return 0
        indexes = range(start // _BLOCK, (stop - 1) // _BLOCK + 1)
        if absent := [index for index in indexes if index not in self._blocks]:
            self.missed = self.missed or (absent[0], absent[-1])
            raise OSError("these bytes have not been fetched yet")
        data = b"".join(self._blocks[index] for index in indexes)
        view[: stop - start] = data[start % _BLOCK :][: stop - start]
        self._position = stop
        return stop - start
