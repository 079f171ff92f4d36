"""Between arrays and the bytes of Zarr objects.

Tasks encode objects themselves, so that each is checksummed and written exactly once. Zarr does
all the decoding, here and in the tests.
"""

import base64
import json
import struct
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import google_crc32c
import numcodecs
import numpy as np
import zarr

from beam_io.errors import InvalidArgument
from beam_io.planning import grid
from beam_io.planning.grid import Cell
from beam_io.planning.layout import ArraySpec

COMPRESSORS = {"zstd": 1, "lz4": 5, "none": 0}
"""Blosc codecs with their levels. Byte shuffle is always on."""

# Blosc's threads order blocks by chance, and a task that runs twice must write the same bytes.
numcodecs.blosc.use_threads = False


def require_zarr_3(what: str) -> None:
    if tuple(map(int, zarr.__version__.split(".")[:2])) < (3, 1):
        raise InvalidArgument(
            f"{what} needs zarr 3.1 or newer, and {zarr.__version__} is installed. Upgrade zarr "
            "(it writes zarr_format=2 as well). The openers and CheckStorage work with zarr 2."
        )


def checksum(data: bytes) -> int:
    return google_crc32c.value(data)


def _blosc(compressor: str) -> Any:
    return numcodecs.Blosc(compressor, COMPRESSORS[compressor], numcodecs.Blosc.SHUFFLE)


def compress(compressor: str, values: np.ndarray) -> bytes:
    flat = values.ravel()
    return _blosc(compressor).encode(flat if flat.dtype.kind in "iufc" else flat.view(np.uint8))


def decompress(data: memoryview) -> bytes:
    return numcodecs.Blosc().decode(data)


@dataclass(frozen=True)
class Codec:
    zarr_format: int
    compressor: str

    def key(self, array: ArraySpec, cell: Cell) -> str:
        if self.zarr_format == 2:
            return f"{array.path}/{'.'.join(map(str, cell)) or '0'}"
        return f"{array.path}/{array.separator.join(['c', *map(str, cell)])}"

    def encode(self, array: ArraySpec, values: np.ndarray) -> bytes:
        """One object, from values that fill its chunks or stop at the array's edge."""
        if array.shards is None:
            return self._encode_chunk(array, values)
        counts = tuple(
            shard // chunk for shard, chunk in zip(array.shards, array.chunks, strict=True)
        )
        index = np.full((*counts, 2), 2**64 - 1, "<u8")
        parts, offset = [], 0
        for cell, part in grid.split(grid.whole(values.shape), array.chunks):
            parts.append(self._encode_chunk(array, values[grid.slices(part)]))
            index[cell] = offset, len(parts[-1])
            offset += len(parts[-1])
        table = index.tobytes()
        return b"".join([*parts, table, struct.pack("<I", checksum(table))])

    def _encode_chunk(self, array: ArraySpec, values: np.ndarray) -> bytes:
        if values.shape != array.chunks:
            full = np.full(array.chunks, array.padding())
            full[grid.slices(grid.whole(values.shape))] = values
            values = full
        if array.dtype == object:
            values = np.frombuffer(numcodecs.VLenUTF8().encode(values.ravel()), np.uint8)
        return values.tobytes() if self.compressor == "none" else compress(self.compressor, values)

    def decode(self, array: ArraySpec, cell: Cell, data: bytes) -> np.ndarray:
        """The part of one object that lies within the array."""
        from zarr.buffer.cpu import Buffer  # Not in zarr 2, under which this module must import.

        region = grid.intersect(grid.cell_region(cell, array.unit), grid.whole(array.shape))
        objects = {key: json.dumps(doc).encode() for key, doc in self.documents(array).items()}
        objects[self.key(array, cell)] = data
        store = zarr.storage.MemoryStore({key: Buffer.from_bytes(v) for key, v in objects.items()})
        with warnings.catch_warnings(action="ignore"):
            stored = zarr.open_array(store, path=array.path, mode="r", zarr_format=self.zarr_format)
            return np.asarray(stored[grid.slices(region)]).astype(array.dtype, copy=False)

    def documents(self, array: ArraySpec) -> dict[str, Any]:
        """The array's metadata, by key."""
        attrs = dict(array.attrs)
        if self.zarr_format == 2:
            attrs |= {} if array.dims is None else {"_ARRAY_DIMENSIONS": list(array.dims)}
            return {f"{array.path}/.zarray": self._structure(array), f"{array.path}/.zattrs": attrs}
        if array.fill is not None and array.dims is not None:
            attrs["_FillValue"] = _xarray_fill(array)
        return {f"{array.path}/zarr.json": self._structure(array) | {"attributes": attrs}}

    def group_documents(self, path: str, attrs: Mapping[str, Any]) -> dict[str, Any]:
        prefix = f"{path}/" if path else ""
        if self.zarr_format == 2:
            return {f"{prefix}.zattrs": dict(attrs), f"{prefix}.zgroup": {"zarr_format": 2}}
        return {
            f"{prefix}zarr.json": {
                "attributes": dict(attrs),
                "zarr_format": 3,
                "node_type": "group",
            }
        }

    def _structure(self, array: ArraySpec) -> dict[str, Any]:
        if array.dtype.names and self.zarr_format == 3:
            return self._record_structure(array)
        options: dict[str, Any] = {
            "compressors": None if self.compressor == "none" else _blosc(self.compressor)
        }
        if self.zarr_format == 3:
            options["dimension_names"] = array.dims
            options["chunk_key_encoding"] = {"name": "default", "separator": array.separator}
            if self.compressor != "none":
                options["compressors"] = zarr.codecs.BloscCodec(
                    cname=self.compressor,
                    clevel=COMPRESSORS[self.compressor],
                    shuffle="shuffle",
                    typesize=array.dtype.itemsize if array.dtype.kind in "iufc" else 1,
                )
        objects: dict[str, Any] = {}
        # Zarr warns that fixed-width bytes have no specification yet. xarray writes them too.
        with warnings.catch_warnings(action="ignore"):
            zarr.create_array(
                zarr.storage.MemoryStore(objects),
                shape=array.shape,
                dtype=str if array.dtype == object else array.dtype,
                chunks=array.chunks,
                shards=array.shards,
                fill_value=array.fill,
                zarr_format=self.zarr_format,
                **options,
            )
        return json.loads(objects["zarr.json" if self.zarr_format == 3 else ".zarray"].to_bytes())

    def _record_structure(self, array: ArraySpec) -> dict[str, Any]:
        """Records as zarr 3.1 spells them. Later versions read that, but write what it cannot."""
        fields = [
            [name, self._structure(replace(array, dtype=array.dtype[name]))["data_type"]]
            for name in array.dtype.names or ()
        ]
        return self._structure(replace(array, dtype=np.dtype("<u2"))) | {
            "data_type": {"name": "structured", "configuration": {"fields": fields}},
            "fill_value": base64.b64encode(bytes(array.dtype.itemsize)).decode(),
        }


def _xarray_fill(array: ArraySpec) -> Any:
    """In Zarr 3, xarray keeps _FillValue in an attribute, with floats in base64."""

    def packed(number: float) -> str:
        return base64.b64encode(struct.pack("<d", number)).decode()

    if array.dtype.kind == "c":
        return [packed(array.fill.real), packed(array.fill.imag)]
    if array.dtype.kind == "S":
        return base64.b64encode(array.fill).decode()
    return packed(array.fill) if array.dtype.kind == "f" else array.fill
