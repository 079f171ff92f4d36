"""Reading a remote source by range, without staging it.

One stream reads from one cache of blocks. HDF5 holds a global lock while it reads, so the two ways
to use the stream differ in what happens when a block has not been fetched:

- `peek_by_range` never waits under the lock. It abandons the reader, fetches the block and starts
  the reader again. That lets many threads read headers at once, but suits only a few requests.
- `open_ranges` fetches the block while the reader waits. That suits any number of requests, but
  holds up other threads' use of HDF5 and must pause the garbage collector.
"""

import collections
import contextlib
import io
import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import BinaryIO, TypeVar, cast

import xxhash

from beam_io.gc_pause import without_collections
from beam_io.storage import copies
from beam_io.storage.backend import NoRanges
from beam_io.storage.source import Source
from beam_io.text import KiB, MiB

T = TypeVar("T")
Seen = tuple[int, int, str]
"""The start, stop and digest of some bytes, as `Source.seen` holds them."""

_SMALL_FILE = 2 * MiB
"""Smaller files cost one request whole, so they are staged at once."""
_PEEK_BLOCK = 64 * KiB
_MOST_PEEK_BYTES = 32 * MiB
_PEEK_REQUESTS = 24, 128
"""The requests that a peek may make of any file, and of one of 2 GiB or more."""
_STREAM_BLOCK = 16 * KiB
"""This holds a node of an HDF5 chunk index. More would mostly be the values around it."""
_MOST_BLOCKS_AHEAD = 256
_MOST_KEPT_BYTES = 16 * MiB
"""An open stream keeps this much of what it has fetched, and so do all recent peeks together."""

_recent: collections.OrderedDict[Source, dict[int, bytes]] = collections.OrderedDict()
_recent_lock = threading.Lock()


def has_ranges(source: Source) -> bool:
    """Says whether the source is remote, and large enough for parts of it to be worth a request."""
    large = source.pin.ranges and (source.pin.size or 0) > _SMALL_FILE
    return source.remote and large and not source.gzipped


def by_range(source: Source) -> bool:
    """Says whether the source's header is better read by range than from a staged copy."""
    return has_ranges(source) and not copies.is_staged(source)


def stays_remote(source: Source) -> bool:
    """Says whether all of the source is read by range, so that it is never staged."""
    return source.ranged and by_range(source)


class _BlockCache:
    """The bytes of one source that have been fetched, in numbered blocks of one size."""

    def __init__(self, source: Source, block_size: int, blocks: dict[int, bytes]) -> None:
        self._source, self.block_size, self.blocks = source, block_size, blocks
        self.file_size = source.pin.size or 0
        self.fetched: set[Seen] = set()
        """The digest of each answer, which outlasts its blocks."""

    def absent(self, wanted: range) -> range:
        """Returns the shortest run of blocks that covers all wanted ones that are not here."""
        absent = [index for index in wanted if index not in self.blocks]
        return range(absent[0], absent[-1] + 1) if absent else range(0)

    def fetch(self, run: range) -> None:
        """Fetches a run of blocks with one request. A block that is already here stays as it is."""
        source, size = self._source, self.block_size
        stop = min(run.stop * size, self.file_size)
        data = copies.read_range(source.location, source.pin, run.start * size, stop)
        self.fetched.add((run.start * size, stop, xxhash.xxh3_64_hexdigest(data)))
        for index, at in enumerate(range(0, len(data), size), run.start):
            self.blocks.setdefault(index, data[at : at + size])

    def joined(self, wanted: range) -> bytes:
        return b"".join(self.blocks[index] for index in wanted)

    def trim(self) -> None:
        """Forgets the oldest blocks if there are too many."""
        excess = len(self.blocks) - _MOST_KEPT_BYTES // self.block_size
        for index in list(itertools.islice(self.blocks, max(excess, 0))):
            del self.blocks[index]

    def digests(self) -> Iterator[Seen]:
        for index, block in self.blocks.items():
            start = index * self.block_size
            yield start, start + len(block), xxhash.xxh3_64_hexdigest(block)


class _BlockStream(io.RawIOBase):
    """A file that is read from a cache of blocks. A subclass says what to do about absent ones."""

    def __init__(self, cache: _BlockCache) -> None:
        self._cache, self._position = cache, 0

    def get(self, wanted: range) -> bytes:
        """Returns the bytes of these blocks."""
        raise NotImplementedError

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._cache.file_size)[whence]
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        view, size = memoryview(buffer).cast("B"), self._cache.block_size
        start, stop = self._position, min(self._position + len(view), self._cache.file_size)
        if stop <= start:
            return 0
        data = self.get(range(start // size, (stop - 1) // size + 1))
        view[: stop - start] = memoryview(data)[start % size :][: stop - start]
        self._position = stop
        return stop - start


class _FetchingStream(_BlockStream):
    """Fetches absent blocks while its reader waits."""

    _next = _ahead = 0

    def get(self, wanted: range) -> bytes:
        if absent := self._cache.absent(wanted):
            # A reader that goes straight through the file gets ever more at a time.
            straight = absent.start == self._next
            self._ahead = min(2 * self._ahead + 1, _MOST_BLOCKS_AHEAD) if straight else 0
            self._next = absent.stop + self._ahead
            self._cache.fetch(range(absent.start, self._next))
        data = self._cache.joined(wanted)
        self._cache.trim()
        return data


class _OfflineStream(_BlockStream):
    """Fails when it is asked for absent blocks, and notes the first run of them in `missed`."""

    missed = range(0)

    def get(self, wanted: range) -> bytes:
        if absent := self._cache.absent(wanted):
            self.missed = self.missed or absent
            raise OSError("these bytes have not been fetched yet")
        return self._cache.joined(wanted)


@contextlib.contextmanager
def open_ranges(source: Source, seen: set[Seen] | None = None) -> Iterator[BinaryIO]:
    """Opens a stream that fetches what it is asked for. It may raise `NoRanges`.

    In the end, it adds the digests of all that it fetched to `seen`.
    """
    # HDF5 holds a global lock while it waits for the stream. A collection on fsspec's thread
    # would wait for that lock to free h5py's objects, and the request would never be answered.
    with without_collections():
        stream = _FetchingStream(cache := _BlockCache(source, _STREAM_BLOCK, {}))
        # A collection that fsspec's thread had begun is over once it has answered this.
        stream.get(range(4))
        yield cast(BinaryIO, stream)
    if seen is not None:
        seen |= cache.fetched


def peek_by_range(source: Source, read: Callable[[BinaryIO], T]) -> tuple[T, Source]:
    """Runs `read` until it finds all its blocks at hand, and fetches those it missed in between.

    It returns the result, and the source with the digests of those blocks. It raises `NoRanges` if
    the server sends no ranges, or if `read` needs so many that staging the file costs less.
    """
    with _recent_lock:
        cache = _BlockCache(source, _PEEK_BLOCK, dict(_recent.get(source, {})))
    most_bytes = min(cache.file_size // 4, _MOST_PEEK_BYTES)
    least, most = _PEEK_REQUESTS
    for _ in range(min(max(cache.file_size // (16 * MiB), least), most)):
        stream = _OfflineStream(cache)
        try:
            result = read(cast(BinaryIO, stream))
        except Exception:
            if not stream.missed:
                raise
        if not stream.missed:
            _remember(source, cache.blocks)
            return result, replace(source, seen=tuple(sorted({*source.seen, *cache.digests()})))
        if (len(cache.blocks) + len(stream.missed)) * _PEEK_BLOCK > most_bytes:
            break
        cache.fetch(stream.missed)
    raise NoRanges


def _remember(source: Source, blocks: dict[int, bytes]) -> None:
    """Keeps a peek's blocks, since the steps after an opener usually read the same header here."""
    with _recent_lock:
        _recent[source] = blocks
        _recent.move_to_end(source)
        while sum(map(len, _recent.values())) * _PEEK_BLOCK > _MOST_KEPT_BYTES:
            _recent.popitem(last=False)
