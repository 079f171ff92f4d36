"""Arrays whose chunks stay in the source files. The store holds only where they lie."""

import json
from dataclasses import dataclass, replace
from typing import Self

import numcodecs
import numpy as np

from beam_io.engine import grid
from beam_io.engine.grid import Region, Shape
from beam_io.engine.lazy_arrays import Buffers, LazyArray
from beam_io.storage.referenced_files import ReferencedFile
from beam_io.values import JSON


@dataclass(frozen=True)
class Filters:
    """How a file turns a chunk's numbers into bytes."""

    configs: tuple[str, ...] = ()
    """The numcodecs configuration of each codec as JSON, in the order of encoding."""
    big_endian: bool = False

    @classmethod
    def of(cls, configs: list[dict[str, JSON]], big_endian: bool) -> Self:
        return cls(tuple(json.dumps(config, sort_keys=True) for config in configs), big_endian)

    @property
    def names(self) -> list[str]:
        return [json.loads(config)["id"] for config in self.configs]

    @property
    def compresses(self) -> bool:
        return bool(set(self.names) - {"shuffle", "fletcher32"})

    def __str__(self) -> str:
        return " + ".join(self.names or ["no codec"]) + " (big-endian)" * self.big_endian

    def codecs(self) -> list[numcodecs.abc.Codec]:
        return [numcodecs.get_codec(json.loads(config)) for config in self.configs]

    def stored_type(self, dtype: np.dtype) -> np.dtype:
        return dtype.newbyteorder(">" if self.big_endian else "<")

    def encode(self, flat: np.ndarray) -> bytes:
        data = flat.astype(self.stored_type(flat.dtype)).tobytes()
        for codec in self.codecs():
            data = bytes(codec.encode(data))
        return data


@dataclass(frozen=True, eq=False)
class ByteRanges(LazyArray):
    """Where each chunk of a region lies in one file. It is cut only between chunks."""

    chunks: Shape
    file: ReferencedFile | None
    offsets: np.ndarray
    """The first byte of each chunk. Like `sizes`, this has one item for each chunk of the grid."""
    sizes: np.ndarray
    """The length of each chunk in bytes, or zero if the file does not store it."""
    blank: np.ndarray
    """The value throughout a chunk that the file does not store."""

    @classmethod
    def nowhere(cls, shape: Shape, chunks: Shape, blank: np.ndarray) -> Self:
        """Makes the ranges of a region that no file has, and that reads as `blank`."""
        zeros = np.broadcast_to(np.int64(0), tuple(map(grid.ceil_div, shape, chunks)))
        return cls(shape, (blank.dtype,), chunks, None, zeros, zeros, blank)

    @property
    def light(self) -> bool:
        return True

    def _cut(self, region: Region) -> Self:
        part = grid.slices(tuple((r.start, r.stop) for r in grid.index_ranges(region, self.chunks)))
        return replace(self, offsets=self.offsets[part], sizes=self.sizes[part])

    def read_into(self, outs: Buffers) -> None:
        raise TypeError("References are stored, and never read.")

    def stored(self, region: Region) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Gives the indexes, offsets and sizes of the chunks that the file stores.

        The indexes are those in an array that has these values at `region`.
        """
        found = self.sizes > 0
        return self._indexes(found, region), self.offsets[found], self.sizes[found]

    def blanks(self, region: Region) -> np.ndarray:
        """Gives the indexes of the chunks that the file does not store, counted as in `stored`."""
        return self._indexes(self.sizes == 0, region)

    def _indexes(self, chosen: np.ndarray, region: Region) -> np.ndarray:
        corner = [start // size for (start, _), size in zip(region, self.chunks, strict=True)]
        return np.argwhere(chosen) + np.array(corner, np.int64)


def chunk_count(shape: Shape, chunks: Shape) -> int:
    return grid.volume(grid.whole(tuple(map(grid.ceil_div, shape, chunks))))


def is_fill(value: np.ndarray, fill: complex | str | bytes | None) -> bool:
    """Tells whether Zarr gives this value for a chunk that is absent."""
    return fill is not None and np.array_equal(value, np.array(fill, value.dtype), equal_nan=True)
