"""Converts between arrays and the bytes of Zarr objects, which are chunks or shards.

Chunks are encoded here, since going through zarr takes longer (see `benchmarks/encoder.py`). Zarr
does all the decoding, here and in the tests.
"""

import functools
import json
import struct
from dataclasses import dataclass
from typing import Literal

import google_crc32c
import numcodecs
import numpy as np
import zarr

from beam_io.engine import grid
from beam_io.engine.blosc_blocks import Blocks
from beam_io.engine.byte_ranges import Filters
from beam_io.engine.compression import Compression
from beam_io.engine.grid import ChunkIndex
from beam_io.engine.layout import ArraySpec
from beam_io.engine.target import Checksum
from beam_io.quiet import quiet
from beam_io.values import JSON, flattened

ZarrFormat = Literal[3, 2]
Compressor = Literal["zstd", "lz4", "none"]


def checksum(data: bytes) -> Checksum:
    return len(data), google_crc32c.value(data)


@functools.cache
def _resolved(compressor: Compression | Compressor, zarr_format: ZarrFormat) -> Compression:
    chosen = Compression.of(compressor) if isinstance(compressor, str) else compressor
    return chosen.in_zarr(zarr_format)


def _decoding(filters: Filters, zarr_format: ZarrFormat) -> dict[str, object]:
    """Returns the `create_array` options that decode chunks as a source file stores them."""
    if zarr_format == 2:
        return {"filters": filters.codecs() or None, "compressors": None}

    def described(config: dict[str, JSON]) -> dict[str, JSON] | None:
        if config["id"] in ("blosc", "zstd"):
            return Compression.of(config).as_zarr_3(1)
        return {"name": f"numcodecs.{config.pop('id')}", "configuration": config}

    endian = "big" if filters.big_endian else "little"
    return {
        "serializer": {"name": "bytes", "configuration": {"endian": endian}},
        "compressors": [described(json.loads(config)) for config in filters.configs] or None,
    }


@dataclass(frozen=True)
class Codec:
    """A store's Zarr format and compression, which fix the key and the bytes of each chunk."""

    zarr_format: ZarrFormat
    compressor: Compressor
    """The compressor for arrays that have none of their own."""
    dotted: frozenset[str] = frozenset()
    """The paths of the Zarr 3 arrays whose chunk keys are like `c.0`, and not `c/0`."""

    @property
    def options(self) -> dict[str, JSON]:
        """The user's choices, for the manifest."""
        return {"zarr_format": self.zarr_format, "compressor": self.compressor}

    def separator(self, path: str) -> str:
        return "." if path in self.dotted else "/"

    def _compression(self, array: ArraySpec) -> Compression:
        return _resolved(array.compressor or self.compressor, self.zarr_format)

    def blocks(self, array: ArraySpec) -> Blocks | None:
        """Gives the array's compressor, if its chunks are Blosc blocks of whole steps."""
        return Blocks.of(array, self._compression(array))

    def key(self, array: ArraySpec, index: ChunkIndex) -> str:
        if self.zarr_format == 2:
            return f"{array.path}/{'.'.join(map(str, index)) or '0'}"
        return f"{array.path}/{self.separator(array.path).join(['c', *map(str, index)])}"

    def encode(self, array: ArraySpec, values: np.ndarray) -> bytes:
        """Encodes one chunk or shard, from values that fill it or stop at the array's edge."""
        if array.shards is None:
            return self._encode_chunk(array, values)
        counts = tuple(
            shard // chunk for shard, chunk in zip(array.shards, array.chunks, strict=True)
        )
        places = np.full((*counts, 2), 2**64 - 1, "<u8")
        parts, offset = [], 0
        for index, part in grid.split(grid.whole(values.shape), array.chunks):
            parts.append(self._encode_chunk(array, values[grid.slices(part)]))
            places[index] = offset, len(parts[-1])
            offset += len(parts[-1])
        table = places.tobytes()
        return b"".join([*parts, table, struct.pack("<I", google_crc32c.value(table))])

    def _encode_chunk(self, array: ArraySpec, values: np.ndarray) -> bytes:
        """Pads the values to a whole chunk, and compresses them."""
        values = array.padded(values, array.chunks)
        if array.dtype == object:
            values = np.frombuffer(numcodecs.VLenUTF8().encode(values.ravel()), np.uint8)
        flat = flattened(values)
        if array.filters is not None:
            return array.filters.encode(flat)
        if (blocks := self.blocks(array)) is not None:
            return blocks.codec.encode(flat)
        flat = flat if flat.dtype.kind in "iufc" else flat.view(np.uint8)
        return self._compression(array).encode(flat)

    def decode(self, array: ArraySpec, index: ChunkIndex, data: bytes) -> np.ndarray:
        """Decodes one chunk or shard, and returns the part that lies within the array."""
        from zarr.buffer.cpu import Buffer  # Not in zarr 2, under which this module must import.

        region = grid.intersect(
            grid.chunk_region(index, array.write_chunks), grid.whole(array.shape)
        )
        store = zarr.storage.MemoryStore({self.key(array, index): Buffer.from_bytes(data)})
        with quiet():
            values = self.create(store, array)[grid.slices(region)]
        return np.asarray(values).astype(array.dtype, copy=False)

    def create(self, store: "zarr.abc.store.Store", array: ArraySpec) -> "zarr.Array":
        """Has zarr write the metadata of an array whose objects this codec encodes."""
        compression = self._compression(array)
        options: dict[str, object] = {"compressors": compression.codec()}
        if self.zarr_format == 3:
            own = compression.as_zarr_3(array.dtype.itemsize if array.dtype.kind in "iufc" else 1)
            options["compressors"] = own and [own]
            options["dimension_names"] = array.dims
            separator = self.separator(array.path)
            options["chunk_key_encoding"] = {"name": "default", "separator": separator}
        dtype = array.dtype
        if array.filters is not None:
            options |= _decoding(array.filters, self.zarr_format)
            dtype = array.filters.stored_type(dtype) if self.zarr_format == 2 else dtype
        return zarr.create_array(
            store,
            name=array.path,
            shape=array.shape,
            dtype=str if dtype.kind == "O" else dtype,
            chunks=array.chunks,
            shards=array.shards,
            fill_value=array.fill,
            attributes=dict(array.attrs),
            zarr_format=self.zarr_format,
            **options,
        )
