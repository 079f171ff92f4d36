"""Between the arrays of a layout and those of a manifest."""

import json
from collections.abc import Mapping
from dataclasses import asdict, replace

import numpy as np
from msgspec import UNSET

from beam_io.engine.byte_ranges import Filters
from beam_io.engine.compression import Compression
from beam_io.engine.layout import ArraySpec
from beam_io.manifest.schema import SavedArray
from beam_io.values import JSON


def saved_array(array: ArraySpec) -> SavedArray:
    return SavedArray(
        array.shape,
        list(array.dtype.descr) if array.dtype.names else array.dtype.str,
        array.chunks,
        array.shards,
        None if array.fill is None else array.padding().tobytes().hex(),
        array.dims,
        array.separator,
        json.loads(array.compressor.config) if array.compressor else UNSET,
        asdict(array.filters) if array.filters else None,
    )


def array_spec(path: str, saved: SavedArray, attrs: Mapping[str, JSON]) -> ArraySpec:
    dtype = np.dtype(saved.dtype)
    fill = saved.fill and np.frombuffer(bytes.fromhex(saved.fill), dtype)[0].item()
    own = None if saved.compressor is UNSET else Compression.of(saved.compressor)
    array = ArraySpec(path, saved.shape, dtype, saved.chunks, saved.shards, fill, attrs, saved.dims)
    if filters := saved.filters:
        array = replace(array, filters=Filters(tuple(filters["configs"]), filters["big_endian"]))
    return replace(array, separator=saved.separator, compressor=own)
