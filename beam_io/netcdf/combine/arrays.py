"""Each variable as a Zarr array: its chunks, its fill value, and what filling it takes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import xarray as xr

from beam_io.engine.compression import Compression
from beam_io.engine.layout import ArrayGroup, ArraySpec
from beam_io.netcdf.cf.coding import Coding, representable
from beam_io.netcdf.cf.recoding import RECODE_ELEMENTS
from beam_io.netcdf.combine.axis import stretches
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
from beam_io.netcdf.combine.supply import Supply
from beam_io.netcdf.description import base_name
from beam_io.netcdf.options import Chunking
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
    """Returns the arrays that no store has yet, and the size of a chunk along each dimension."""
    asked, asked_shards = draft.options.chunks, draft.options.shards
    if draft.existing is not None:
        asked, asked_shards = _chunking_of(draft.existing, asked)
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
    shards = choose_shards(asked_shards, draft.sizes, by_size, chunks)
    groups = []
    for name, placed in stored.items():
        fill, coding_attrs = _zarr_coding(placed.coding)
        request = draft.options.encoding.get(name, {})
        own = {d: chunks[d] if name in cut else max(draft.sizes[d], 1) for d in placed.dims}
        own_shards = shards if name in cut else None
        if "chunks" in request:
            own |= requested_chunks(name, request["chunks"], placed, growing)
            if own_shards:
                own_shards = choose_shards(asked_shards, draft.sizes, [placed], chunks | own)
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


def _chunking_of(existing: ExistingDataset, asked: Chunking) -> tuple[Chunking, Chunking]:
    """Returns the store's chunks and shards, for a new variable to line up with the others.

    What was `asked` counts for dimensions that are new.
    """
    chunks = dict(asked) if isinstance(asked, dict) else {}
    shards: dict[str, int] = {}
    cut = (name for name, variable in existing.variables.items() if not variable.is_index)
    # The largest array without chunks of its own has the last word.
    for name in sorted(
        cut, key=lambda n: (n not in existing.state.chunked, existing.arrays[n].nbytes)
    ):
        dims, array = existing.variables[name].dims, existing.arrays[name]
        chunks.update(zip(dims, array.chunks, strict=True))
        shards.update(zip(dims, array.shards or (), strict=False))
    return chunks, shards or None


def _array_group(
    draft: DatasetDraft, name: str, placed: StoreVariable, array: ArraySpec
) -> ArrayGroup:
    source_chunks, workspace, widest, recoded = dict.fromkeys(placed.dims, 1), 0, 0, False
    variants = draft.variables[name].variants if name in draft.variables else {}
    for variant in variants:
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
        computed=any(variant.workspace for variant in variants),
    )


def continued(existing: ExistingDataset, supply: Supply, changes: Mapping[str, JSON]) -> ArrayGroup:
    """Returns an array that the store has, with what the job keeps of it."""
    draft, name, placed = supply.draft, supply.name, supply.placed
    old, coding = existing.arrays[name], existing.variables[name].coding
    array = replace(old, shape=placed.shape, attrs=changed(old.attrs, changes))
    if not placed.coding.stores_like(coding):
        fill, attrs = _zarr_coding(placed.coding)
        attrs = changed(array.attrs, dict.fromkeys(coding.attrs)) | attrs
        array = replace(array, dtype=np.dtype(placed.coding.dtype), fill=fill, attrs=attrs)
    elif supply.is_anew:
        array = replace(array, chunks=array.shape)
    group = _array_group(draft, name, placed, array)
    if supply.is_anew:
        return group
    if not placed.axes:
        return group.keeping(old.shape)
    axis = supply.cover.axes[-1]
    sizes = zip(placed.dims, old.shape, strict=True)
    stays = tuple(axis.stored if dim == axis.dim else size for dim, size in sizes)
    return group.keeping(stays, stretches(supply.written[: axis.stored]))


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
