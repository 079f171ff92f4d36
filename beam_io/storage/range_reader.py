"""A remote file as a stream that fetches what its reader asks for, and is never staged."""

import collections
import contextlib
import io
from collections.abc import Iterator
from typing import BinaryIO, cast

from beam_io.gc_pause import without_collections
from beam_io.storage import copies
from beam_io.storage.source import Source
from beam_io.text import KiB

_BLOCK = 16 * KiB
"""Holds a node of an HDF5 chunk index. More would mostly be the values around it."""
_MOST_BLOCKS, _MOST_AHEAD = 1024, 256


@contextlib.contextmanager
def open_ranges(source: Source) -> Iterator[BinaryIO]:
    """May raise NoRanges."""
    # HDF5 holds a global lock while it waits for the stream. A collection on fsspec's thread
    # would wait for that lock to free h5py's objects, and the request would never be answered.
    with without_collections():
        stream = _Ranges(source)
        # A collection that fsspec's thread had begun is over once it has answered this.
        stream.fetch(0, 4)
        yield cast(BinaryIO, stream)


class BlockStream(io.RawIOBase):
    """A file that is held or fetched in blocks of one size."""

    def __init__(self, size: int, block: int) -> None:
        self._size, self._block, self._position = size, block, 0

    def fetch(self, first: int, end: int) -> bytes:
        raise NotImplementedError

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        view = memoryview(buffer).cast("B")
        start, stop = self._position, min(self._position + len(view), self._size)
        if stop <= start:
            return 0
        data = self.fetch(start // self._block, (stop - 1) // self._block + 1)
        view[: stop - start] = memoryview(data)[start % self._block :][: stop - start]
        self._position = stop
        return stop - start


class _Ranges(BlockStream):
    def __init__(self, source: Source) -> None:
        super().__init__(source.pin.size or 0, _BLOCK)
        self._source = source
        self._blocks: collections.OrderedDict[int, bytes] = collections.OrderedDict()
        self._next, self._ahead = 0, 0

    def fetch(self, first: int, end: int) -> bytes:
        """Those blocks, with one request for all that are not at hand."""
        source, blocks = self._source, self._blocks
        if absent := [index for index in range(first, end) if index not in blocks]:
            # A reader that goes straight through the file gets ever more at a time.
            self._ahead = min(2 * self._ahead + 1, _MOST_AHEAD) if absent[0] == self._next else 0
            self._next = absent[-1] + 1 + self._ahead
            start, stop = absent[0] * _BLOCK, min(self._next * _BLOCK, self._size)
            data = copies.read_range(source.location, source.pin, start, stop)
            for at in range(0, len(data), _BLOCK):
                blocks[absent[0] + at // _BLOCK] = data[at : at + _BLOCK]
        data = b"".join(blocks[index] for index in range(first, end))
        while len(blocks) > _MOST_BLOCKS:
            blocks.popitem(last=False)
        return data
