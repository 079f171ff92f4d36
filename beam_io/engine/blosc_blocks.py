"""Chunks of long series as Blosc blocks of whole steps, which several tasks can compress.

A Blosc frame is a header, a table of offsets, and blocks of one size that are compressed one by
one. So the blocks of several frames can be joined into one frame without decompressing them.
See https://github.com/Blosc/c-blosc/blob/main/README_CHUNK_FORMAT.rst.

The size of a block follows from the array alone, never from the plan. A chunk therefore has the
same bytes whether it is joined or compressed whole, as a resume with another budget requires.
"""

import functools
import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numcodecs
import numpy as np

from beam_io.engine import grid
from beam_io.engine.compression import Compression
from beam_io.engine.layout import ArraySpec
from beam_io.errors import DamagedStore
from beam_io.limits import LIMITS
from beam_io.text import KiB

_HEADER = struct.Struct("<4s3I")
"""The format (versions, flags, item size), and the sizes of the values, a block and the frame."""
_SMALLEST, _LARGEST = 64 * KiB, 512 * KiB
"""Blosc makes no smaller block under lz4. The larger size is its own choice for float32."""
_MIN_CHUNKS_ACROSS = 4
_ROUND = 240
"""A multiple of the most common lengths of source chunks."""


def block_steps(array: ArraySpec) -> int | None:
    """Gives the length of a block along the first axis, or None unless chunks are long series.

    A slab can hold that many steps of the whole array, and none straddles two chunks.
    """
    if array.shards or array.virtual or array.dtype.kind not in "iufc" or len(array.shape) < 2:
        return None
    (length, *across), (total, *extent) = array.chunks, array.shape
    if math.prod(map(grid.ceil_div, extent, across)) < _MIN_CHUNKS_ACROSS:
        return None
    row, step = (math.prod(own) * array.dtype.itemsize for own in (across, extent))
    least, in_slab = grid.ceil_div(_SMALLEST, row), LIMITS.slab_bytes // step
    if least > 2 * in_slab or min(length, total) < 2 * max(in_slab, least):
        return None
    most = max(min(in_slab, _LARGEST // row), least * 5 // 4 if row <= _LARGEST else 0)
    lengths = range(max(least, most // 2), most + 1)
    fitting = (own for own in lengths if length >= total or length % own == 0)
    return max(fitting, key=lambda own: (math.gcd(own, _ROUND), own), default=None)


@dataclass(frozen=True)
class Blocks:
    """A Blosc codec that makes blocks of `size` bytes, in frames of the format `format`."""

    codec: numcodecs.Blosc
    size: int
    format: bytes

    @staticmethod
    def of(array: ArraySpec, compression: Compression) -> "Blocks | None":
        """Gives None unless the array has `block_steps` and Blosc makes blocks of that length."""
        if (steps := block_steps(array)) is None:
            return None
        return _with_size(compression, array.dtype, steps * math.prod(array.chunks[1:]))

    def encode_part(self, flat: np.ndarray) -> bytes:
        """Compresses whole blocks of a chunk, or its end, into a frame for `join`."""
        frame = self.codec.encode(flat)
        if self._is_joinable(frame):
            return frame
        # Blosc stores a frame that does not shrink without any blocks, and treats a short block
        # otherwise if it is alone. A block of zeros in front prevents both.
        zeros = np.zeros(self.size // flat.itemsize, flat.dtype)
        frame = self.codec.encode(np.concatenate([zeros, flat]))
        assert self._is_joinable(frame)
        _, *blocks = self._blocks(memoryview(frame))
        return self._frame(blocks, flat.nbytes)

    def join(self, parts: Sequence[memoryview], dtype: np.dtype) -> bytes:
        """Gives the bytes that the codec gives for all the values in these frames, in order."""
        sizes = [_HEADER.unpack_from(part)[1] for part in parts]
        if not all(map(self._is_joinable, parts)) or any(own % self.size for own in sizes[:-1]):
            raise DamagedStore(
                "A worker has compressed a part of a chunk into other Blosc blocks.\nGive all "
                'workers the same numcodecs, and run the job again with if_exists="replace".'
            )
        size = sum(sizes)
        frame = self._frame([block for part in parts for block in self._blocks(part)], size)
        if len(frame) > _HEADER.size + size:  # Blosc stores such values as they are.
            return self.codec.encode(np.frombuffer(self.codec.decode(frame), dtype))
        return frame

    def _is_joinable(self, frame: bytes | memoryview) -> bool:
        format, _, size, _ = _HEADER.unpack_from(frame)
        return format == self.format and size == self.size

    def _blocks(self, frame: memoryview) -> list[memoryview]:
        """Cuts a frame into its blocks. Blosc runs in one thread here, so they lie in order."""
        count = grid.ceil_div(_HEADER.unpack_from(frame)[1], self.size)
        starts = struct.unpack_from(f"<{count}I", frame, _HEADER.size)
        return [frame[start:stop] for start, stop in itertools.pairwise((*starts, len(frame)))]

    def _frame(self, blocks: list[memoryview], size: int) -> bytes:
        first = _HEADER.size + 4 * len(blocks)
        *starts, end = itertools.accumulate(map(len, blocks), initial=first)
        header = _HEADER.pack(self.format, size, self.size, end)
        return b"".join([header, struct.pack(f"<{len(starts)}I", *starts), *blocks])


def frames(data: memoryview) -> Iterator[memoryview]:
    """Parts frames that lie one after another."""
    while data:
        end = _HEADER.unpack_from(data)[3]
        yield data[:end]
        data = data[end:]


@functools.lru_cache(maxsize=256)
def _with_size(compression: Compression, dtype: np.dtype, count: int) -> Blocks | None:
    """Finds the setting for blocks of `count` values. Blosc may multiply it by the item size."""
    given = compression.codec()
    if not isinstance(given, numcodecs.Blosc) or given.blocksize or not given.clevel:
        return None
    if count % 8 and given.shuffle in (given.BITSHUFFLE, given.AUTOSHUFFLE):
        return None  # Blosc would not shuffle the bits of such a block.
    zeros, size = np.zeros(2 * count, dtype), count * dtype.itemsize
    for setting in (size, count):
        codec = numcodecs.Blosc(given.cname, given.clevel, given.shuffle, setting)
        format, _, made, _ = _HEADER.unpack_from(codec.encode(zeros))
        if made == size:
            return Blocks(codec, size, format)
    return None
