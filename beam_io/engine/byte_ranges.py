"""Arrays whose chunks stay in the source files. The store holds only where they lie."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numcodecs
import numpy as np

from beam_io.engine import grid
from beam_io.engine.grid import Region, Shape
from beam_io.engine.lazy_arrays import Buffers, LazyArray
from beam_io.errors import TooLarge
from beam_io.limits import LIMITS
from beam_io.storage.referenced_files import ReferencedFile
from beam_io.values import JSON

if TYPE_CHECKING:
    from beam_io.engine.layout import ArraySpec

MOST_REFERENCES = 20_000_000
"""One worker holds them all while it commits."""
REFERENCE_BYTES = 256
"""What one costs a task, whatever the size of its chunk."""
_TASK_REFERENCES, _FEWEST_TASKS = 2**16, 8


@dataclass(frozen=True)
class Filters:
    """How a file turns a chunk's numbers into bytes."""

    configs: tuple[str, ...] = ()
    """As numcodecs describes codecs, in JSON and in the order of encoding."""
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
    """On the grid of chunks, like `sizes`."""
    sizes: np.ndarray
    """Zero for a chunk that the file does not store."""
    blank: np.ndarray
    """The value throughout such a chunk."""

    @classmethod
    def nowhere(cls, shape: Shape, chunks: Shape, blank: np.ndarray) -> Self:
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
        """Of the chunks in the file: their indexes in an array that has these at `region`, their
        offsets and their sizes."""
        found = self.sizes > 0
        return self._indexes(found, region), self.offsets[found], self.sizes[found]

    def blanks(self, region: Region) -> np.ndarray:
        """The indexes of the other chunks."""
        return self._indexes(self.sizes == 0, region)

    def _indexes(self, chosen: np.ndarray, region: Region) -> np.ndarray:
        corner = [start // size for (start, _), size in zip(region, self.chunks, strict=True)]
        return np.argwhere(chosen) + np.array(corner, np.int64)


def chunk_count(shape: Shape, chunks: Shape) -> int:
    return grid.volume(grid.whole(tuple(map(grid.ceil_div, shape, chunks))))


def check_count(arrays: Iterable["ArraySpec"], most: int, holder: str, remedy: str) -> None:
    counts = {a.path: chunk_count(a.shape, a.chunks) for a in arrays if a.virtual}
    if (total := sum(counts.values())) > most:
        largest = max(counts, key=counts.__getitem__)
        raise TooLarge(
            f"There would be {total:,} references, {counts[largest]:,} of them for {largest!r}, "
            f"and {holder} holds at most {most:,}.\n{remedy}."
        )


def task_box(shape: Shape, chunks: Shape) -> Shape:
    counts = tuple(max(grid.ceil_div(n, size), 1) for n, size in zip(shape, chunks, strict=True))
    # Where each file has one chunk, a task's time goes by files, so a small set is shared out too.
    share = max(math.prod(counts) // _FEWEST_TASKS, LIMITS.task_references)
    box = grid.trailing_box(counts, min(share, _TASK_REFERENCES))
    return tuple(n * size for n, size in zip(box, chunks, strict=True))


def is_fill(value: np.ndarray, fill: complex | str | bytes | None) -> bool:
    """Whether Zarr gives this value for a chunk that is absent."""
    return fill is not None and np.array_equal(value, np.array(fill, value.dtype), equal_nan=True)
