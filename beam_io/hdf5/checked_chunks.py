"""Reading an HDF5 dataset's chunks from an excerpt of its file, each checked by its own checksum.

Whatever is amiss raises `Lacking`. The values then come from a verified copy of the whole file,
where HDF5 judges them.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import deflate
import numcodecs
import numpy as np

from beam_io.engine.byte_ranges import Filters
from beam_io.engine.grid import Region, Shape
from beam_io.engine.lazy_arrays import LazyArray
from beam_io.hdf5.chunks import chunks_in, copy_part
from beam_io.storage import excerpts
from beam_io.storage.excerpts import Lacking, Read, Spans
from beam_io.storage.source import Source

Chosen = Sequence[int | range | np.ndarray]
"""The indices that are read along each axis of a dataset."""
ReadDataset = Callable[[str, Region, np.ndarray], None]
"""A function that reads a region of the dataset at a path into a buffer."""
_FLETCHER_BYTES = 4


def has_checksum(filters: Filters) -> bool:
    """Says whether decoding a chunk checks it: by deflate's Adler-32, or by Fletcher-32."""
    return not {"zlib", "fletcher32"}.isdisjoint(filters.names)


def chunk_numbers(chosen: int | range | np.ndarray, size: int) -> np.ndarray:
    """Returns the numbers of the chunks that hold these indices of one axis, in order."""
    if isinstance(chosen, range) and chosen and 0 < chosen.step <= size:
        return np.arange(chosen[0] // size, chosen[-1] // size + 1)
    return np.unique(np.asarray(chosen, np.int64) // size)


@dataclass(frozen=True, eq=False)
class CheckedChunks:
    """Where some chunks of a dataset lie in its file, and how to decode them."""

    filters: Filters
    dtype: np.dtype
    """The type of the stored numbers, in their own byte order."""
    shape: Shape
    chunks: Shape
    numbers: tuple[np.ndarray, ...]
    """The chunks that are listed along each axis, in order."""
    spans: np.ndarray
    """An axis for each of those, and a last one for a chunk's start and stop."""

    def narrowed(self, chosen: Chosen) -> Self:
        """Keeps only the chunks that hold these indices. One that is not listed stays unlisted."""
        wanted = zip(self.numbers, map(chunk_numbers, chosen, self.chunks), strict=True)
        places = [own.searchsorted(numbers).clip(max=len(own) - 1) for own, numbers in wanted]
        numbers = tuple(map(np.take, self.numbers, places))
        return replace(self, numbers=numbers, spans=self.spans[np.ix_(*places)])

    def read_into(self, read: Read, region: Region, out: np.ndarray) -> None:
        """Fills `out`, which has the region's shape, from the bytes that `read` gives."""
        places = [
            {number * size: at for at, number in enumerate(own.tolist())}
            for own, size in zip(self.numbers, self.chunks, strict=True)
        ]
        codecs = self.filters.codecs()
        # That first filter is undone as the values are copied.
        shuffled = codecs[0].codec_id == "shuffle" and codecs[0].elementsize == self.dtype.itemsize
        size = math.prod(self.chunks) * self.dtype.itemsize
        for corner, part, place in chunks_in(region, self.chunks):
            if None in (at := tuple(map(dict.get, places, corner))):
                raise Lacking
            data = _decoded(read(*self.spans[at].tolist()), codecs[shuffled:], size)
            copy_part(data, self.chunks, self.dtype, shuffled, part, out[place])


def _decoded(data: Any, codecs: Sequence[numcodecs.abc.Codec], size: int) -> bytes:
    """Undoes the codecs, and raises `Lacking` unless that gives `size` bytes that were checked."""
    checked = False
    try:
        for codec in reversed(codecs):
            if codec.codec_id == "zlib":
                data, checked = deflate.zlib_decompress(data, size + _FLETCHER_BYTES), True
            else:
                # Zeros pass Fletcher-32, and are also what a hole in a file reads as.
                checked |= codec.codec_id == "fletcher32" and any(data[-_FLETCHER_BYTES:])
                data = bytes(codec.decode(data))
    except (OSError, RuntimeError, ValueError, deflate.DeflateError):
        raise Lacking from None
    if not checked or len(data) != size:
        raise Lacking
    return data


@dataclass(frozen=True, eq=False)
class FromDatasets(LazyArray):
    """A lazy array that reads the same indices of one or more arrays of one source.

    Once its chunks are `located`, a batch of tasks may fetch just those.
    """

    located: Mapping[str, CheckedChunks] | None = field(default=None, kw_only=True)

    @property
    @abstractmethod
    def datasets(self) -> tuple[str, ...]:
        """The paths of the arrays, or none if they cannot be HDF5 datasets."""

    @property
    @abstractmethod
    def chosen(self) -> Chosen: ...

    def at(self, chunks: Mapping[str, CheckedChunks]) -> Self:
        """Gives it with its own part of these chunks as `located`."""
        own = {path: chunks[path].narrowed(self.chosen) for path in self.datasets}
        return replace(self, located=own)

    def cut(self, region: Region) -> Self:
        part = super().cut(region)
        return part if self.located is None or part is self else part.at(self.located)

    def bytes_needed(self) -> Iterator[tuple[Source, Spans | None]]:
        (source,) = self.sources
        if self.located is None:
            yield source, None
        else:
            yield from ((source, own.spans.reshape(-1, 2)) for own in self.located.values())

    def read_excerpt(self, fill: Callable[[ReadDataset], None]) -> bool:
        """Calls `fill` with a reader of the batch's excerpt, and says whether that succeeded."""
        if (located := self.located) is None:
            return False
        try:
            with excerpts.opened(*self.sources) as read:
                fill(lambda path, region, out: located[path].read_into(read, region, out))
        except Lacking:
            return False
        return True
