"""Each variable as a Zarr array: its chunks, its fill value, and what filling it takes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import xarray as xr

from beam_io.engine.compression import Compression
from beam_io.engine.layout import ArrayGroup, ArraySpec
from beam_io.netcdf.cf.coding import Coding, representable
from beam_io.netcdf.cf.recoding import RECODE_ELEMENTS
from beam_io.netcdf.combine.chunking import (
    choose_chunks,
    choose_shards,
    parse_chunking,
    requested_chunks,
)
from beam_io.netcdf.combine.draft import DatasetDraft
from beam_io.netcdf.combine.existing import ExistingDataset
from beam_io.netcdf.combine.pieces import StoreVariable
from beam_io.netcdf.combine.store_attrs import AttrsByName, StoreVariables, changed
from beam_io.netcdf.description import base_name
from beam_io.text import MiB
from beam_io.values import JSON, item_bytes

ChunkRule = Callable[[xr.Dataset], Mapping[str, int]]
"""Gives `chunks` from the combined dataset, whose values are zeros."""


def new_arrays(
    draft: DatasetDraft,
    stored: StoreVariables,
    attrs: AttrsByName,
    root: dict[str, JSON],
    chunk_rule: ChunkRule | None,
) -> tuple[list[ArrayGroup], dict[str, int]]:
    """A new store's arrays, and the size of a chunk along each dimension."""
    asked = draft.options.chunks
    if chunk_rule is not None:
        zeros = {
            name: (v.dims, np.broadcast_to(np.zeros((), v.coding.decoded), v.shape), attrs[name])
            for name, v in stored.items()
        }
        template = xr.Dataset(zeros, attrs=dict(root)).set_coords(sorted(draft.coordinates))
        asked = parse_chunking(chunk_rule(template), "chunks")
    cut = {name: v for name, v in stored.items() if v.dims and not draft.is_index(v)}
    by_size = sorted(cut.values(), key=lambda v: (-v.item_bytes * math.prod(v.shape), v.dims))
    growing = [axis.dim for axis in draft.inner_axes]
    chunks = choose_chunks(asked, draft.sizes, by_size, growing)
    shards = choose_shards(draft.options.shards, draft.sizes, by_size, chunks)
    groups = []
    for name, placed in stored.items():
        fill, coding_attrs = _zarr_coding(placed.coding)
        request = draft.options.encoding.get(name, {})
        own = {d: chunks[d] if name in cut else max(draft.sizes[d], 1) for d in placed.dims}
        own_shards = shards if name in cut else None
        if "chunks" in request:
            own |= requested_chunks(name, request["chunks"], placed, growing)
            if own_shards:
                own_shards = choose_shards(
                    draft.options.shards, draft.sizes, [placed], chunks | own
                )
        array = ArraySpec(
            placed.path,
            placed.shape,
            np.dtype(placed.coding.dtype),
            tuple(own[dim] for dim in placed.dims),
            tuple(own_shards[dim] for dim in placed.dims) if own_shards else None,
            fill,
            attrs[name] | coding_attrs,
            tuple(base_name(draft.path(dim)) for dim in placed.dims),
            compressor=Compression.of(request["compressor"]) if "compressor" in request else None,
        )
        groups.append(_array_group(draft, name, placed, array))
    return groups, chunks


def _array_group(
    draft: DatasetDraft, name: str, placed: StoreVariable, array: ArraySpec
) -> ArrayGroup:
    source_chunks, workspace, widest, recoded = dict.fromkeys(placed.dims, 1), 0, 0, False
    for variant in draft.variables[name].variants if name in draft.variables else ():
        own = dict(zip(variant.dims, variant.source_chunks or (), strict=False))
        source_chunks = {dim: max(size, own.get(dim, 1)) for dim, size in source_chunks.items()}
        # A source chunk as stored, inflated and unshuffled.
        read = variant.read_as or variant.coding
        chunk = math.prod(own.values()) * item_bytes(read.dtype)
        workspace = max(workspace, variant.workspace, 3 * chunk)
        widest = max(widest, item_bytes(read.dtype), item_bytes(variant.coding.dtype))
        recoded |= variant.read_as is not None or not read.stores_like(placed.coding)
    recoded |= bool(placed.adjustments)
    workspace += 16 * MiB + recoded * 64 * min(RECODE_ELEMENTS, math.prod(array.shape))
    longest = draft.sizes | {axis.dim: axis.longest_run for axis in draft.axes}
    return ArrayGroup(
        (array,),
        concat_axes=tuple(placed.dims.index(dim) for dim in placed.axes),
        source_chunks=tuple(source_chunks[dim] for dim in placed.dims),
        file_shape=tuple(longest[dim] for dim in placed.dims),
        workspace=workspace,
        copies=widest / placed.item_bytes if recoded else 0,
    )


def continued(
    draft: DatasetDraft,
    existing: ExistingDataset,
    name: str,
    placed: StoreVariable,
    changes: Mapping[str, JSON],
    overwritten: Sequence[tuple[int, int]],
) -> ArrayGroup:
    old = existing.arrays[name]
    array = replace(old, shape=placed.shape, attrs=changed(old.attrs, changes))
    if not rewrites(existing, name, placed):
        return _array_group(draft, name, placed, array).keeping(old.shape, overwritten)
    return _array_group(draft, name, placed, replace(array, chunks=array.shape))


def rewrites(existing: ExistingDataset, name: str, placed: StoreVariable) -> bool:
    """Whether an append writes a dimension coordinate anew, so that it stays one chunk.

    It does not in Zarr 2, where readers could not open the store while the chunk is replaced.
    """
    grows = name in existing.raw_steps and placed.shape != existing.arrays[name].shape
    return grows and existing.zarr_format == 3 and name not in existing.state.chunked


def _zarr_coding(coding: Coding) -> tuple[complex | str | bytes | None, dict[str, JSON]]:
    """The array's fill value, and the rest of the coding as JSON attributes."""
    attrs, dtype = dict(coding.attrs), np.dtype(coding.dtype)
    fill = attrs.pop("_FillValue", None)
    if fill is not None and coding.kind != "text":
        # One that no stored number can equal masks nothing, yet makes xarray read floats.
        if representable(fill, dtype) is None and not np.isnan(fill).any():
            attrs.setdefault("missing_value", fill)
        fill = representable(fill, dtype)
    fill = None if fill is None else np.asarray(fill).item()
    return fill, {key: np.asarray(value).tolist() for key, value in attrs.items()}
