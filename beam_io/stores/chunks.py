"""Decodes the chunks of ordinary arrays of numbers straight into a task's buffer.

Through zarr, each chunk crosses an event loop and is copied twice more. Arrays with any other codec
than one common compressor, with or without shards, are left to zarr.
"""

import functools
import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import google_crc32c
import numcodecs
import numpy as np

from beam_io.engine import grid
from beam_io.engine.grid import ChunkIndex, Region, Shape
from beam_io.stores.documents import Document
from beam_io.text import KiB, MiB

if TYPE_CHECKING:
    from beam_io.stores.nodes import Array

Bytes = bytes | memoryview
_COMPRESSORS = ("zstd", "blosc", "gzip", "zlib", "lz4")
_LITTLE = ({"name": "bytes"}, {"name": "bytes", "configuration": {"endian": "little"}})
READ_BYTES = 32 * MiB
"""About this much of an array is being fetched and decoded at one time, or else two chunks."""
_NEVER_WRITTEN = 2**64 - 1
_GAP_BYTES = 256 * KiB
"""Reading this many unwanted bytes of a shard costs less than another request."""


def names_pickle(document: Document) -> bool:
    """Says whether an array is encoded with numcodecs' pickle, which only Zarr 2 can name."""
    metadata = document.metadata
    codecs = [metadata.get("compressor") or {}, *(metadata.get("filters") or ())]
    return any(codec.get("id") == "pickle" for codec in codecs)


@dataclass(frozen=True)
class PlainChunks:
    """The reader of one array whose chunks are its numbers in C order, perhaps compressed."""

    array: "Array"
    chunks: Shape
    compressor: str | None
    shards: Shape | None = None

    @classmethod
    def of(cls, array: "Array") -> "PlainChunks | None":
        """Returns None for an array whose type, grid or codecs call for zarr."""
        metadata, stored = array.document.metadata, array.in_zarr.dtype
        if stored.kind not in "biufc" or not stored.isnative or not array.chunks:
            return None
        chunks = tuple(array.in_zarr.chunks)
        if array.document.zarr_format == 2:
            name = (metadata.get("compressor") or {}).get("id")
            plain = metadata["order"] == "C" and not metadata.get("filters")
            return cls(array, chunks, name) if plain and name in (None, *_COMPRESSORS) else None
        codecs = metadata["codecs"]
        if shards := array.in_zarr.shards:
            if len(codecs) > 1 or not _has_usual_index(sharding := codecs[0]["configuration"]):
                return None
            codecs = sharding["codecs"]
        names = [codec["name"] if isinstance(codec, dict) else codec for codec in codecs[1:]]
        if codecs[0] not in _LITTLE or names not in ([], ["zstd"], ["blosc"], ["gzip"]):
            return None
        return cls(array, chunks, names[0] if names else None, shards and tuple(shards))

    def read_into(self, region: Region, out: np.ndarray) -> None:
        def read(found: tuple[ChunkIndex, Region]) -> None:
            index, part = found
            key = self.array.key(index)
            chunks = self._in_shard(key, part) if self.shards else [(part, store.get(key))]
            for own, data in chunks:
                self._decode(data, own, out[grid.slices(grid.relative(own, region))])

        store = self.array.store
        store.each(read, grid.split(region, self.shards or self.chunks), self.array.object_bytes)

    def _in_shard(self, key: str, part: Region) -> Iterator[tuple[Region, Bytes | None]]:
        """Yields what each chunk of a shard has of `part`, with its bytes if it was written."""
        assert self.shards is not None
        counts = tuple(s // c for s, c in zip(self.shards, self.chunks, strict=True))
        get = self._parts_of(key, part)
        if (table := get(slice(-16 * math.prod(counts) - 4, None))) is None:
            yield part, None
            return
        if struct.pack("<I", google_crc32c.value(bytes(table[:-4]))) != table[-4:]:
            raise ValueError(f"the index of {key} is damaged")
        places = np.frombuffer(table[:-4], "<u8").reshape(*counts, 2)
        wanted = []
        for index, own in grid.split(part, self.chunks):
            start, size = places[tuple(i % n for i, n in zip(index, counts, strict=True))].tolist()
            if start == _NEVER_WRITTEN:
                yield own, None
            else:
                wanted.append((start, start + size, own))
        for run in _runs(sorted(wanted), READ_BYTES // 4):
            first, last = run[0][0], max(stop for _, stop, _ in run)
            if len(data := memoryview(get(slice(first, last)) or b"")) != last - first:
                raise ValueError(f"{key} is shorter than its index says")
            yield from ((own, data[start - first : stop - first]) for start, stop, own in run)

    def _parts_of(self, key: str, part: Region) -> Callable[[slice], Bytes | None]:
        """Returns a function that reads parts of a shard.

        One that must be checked is fetched whole, and the store keeps it if more of it may follow.
        """
        store = self.array.store
        if not store.is_checked(key):
            return functools.partial(store.get, key)
        is_all = grid.shape_of(part) == self.shards
        return memoryview(store.get(key, None if is_all else slice(0, None)) or b"").__getitem__

    def _decode(self, data: Bytes | None, part: Region, view: np.ndarray) -> None:
        """Fills the view with that part of the array, which lies in the chunk with these bytes."""
        if data is None:
            fill = self.array.in_zarr.fill_value
            view[...] = 0 if fill is None else fill
            return
        dtype = self.array.dtype
        if self.compressor is not None:
            # A codec would leave the rest of the buffer as it is, if the chunk were too short.
            fits = _stated_size(self.compressor, data) == view.nbytes
            codec, is_whole = _codec(self.compressor), view.shape == self.chunks
            if fits and is_whole and view.dtype == dtype and view.flags.c_contiguous:
                codec.decode(data, view)
                return
            data = codec.decode(data)
        within = (
            slice(start % size, start % size + stop - start)
            for (start, stop), size in zip(part, self.chunks, strict=True)
        )
        view[...] = np.frombuffer(data, dtype).reshape(self.chunks)[tuple(within)]


def _has_usual_index(sharding: dict[str, Any]) -> bool:
    serializer, *rest = sharding["index_codecs"]
    at_end = sharding.get("index_location", "end") == "end"
    return at_end and serializer in _LITTLE and rest == [{"name": "crc32c"}]


Extent = tuple[int, int, Region]
"""The start and stop of a chunk's bytes in its shard, and the part of the array that is wanted."""


def _runs(extents: list[Extent], most: int) -> Iterator[list[Extent]]:
    """Gathers sorted extents into runs of about `most` bytes, which one request each will fetch."""
    run: list[Extent] = []
    for extent in extents:
        if run and (extent[0] - run[-1][1] > _GAP_BYTES or extent[1] - run[0][0] > most):
            yield run
            run = []
        run.append(extent)
    if run:
        yield run


@functools.cache
def _codec(name: str) -> numcodecs.abc.Codec:
    """Returns the codec with its default settings, since none of them matters for decoding."""
    return numcodecs.get_codec({"id": name})


def _stated_size(compressor: str, data: Bytes) -> int | None:
    """Returns the decoded size that the header of a Blosc chunk or a Zstandard frame gives."""
    if compressor == "blosc":
        size, _, packed = struct.unpack_from("<3I", data, 4)
        if packed > len(data):  # Blosc would read on beyond the end.
            raise ValueError("it is cut short")
        return size
    if compressor != "zstd" or data[:4] != b"\x28\xb5\x2f\xfd":
        return None
    kind, single = data[4] >> 6, data[4] >> 5 & 1
    start, width = 6 - single + (0, 1, 2, 4)[data[4] & 3], (single, 2, 4, 8)[kind]
    size = int.from_bytes(data[start : start + width], "little") + 256 * (kind == 1)
    return size if width else None
