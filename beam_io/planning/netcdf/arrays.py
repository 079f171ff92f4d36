"""Each variable as a Zarr array: its chunks, its fill value, and what filling it takes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from beam_io.planning.chunking import (
    Extent,
    base_name,
    choose_chunks,
    choose_shards,
    parse_chunking,
)
from beam_io.planning.layout import ArraySpec, Family
from beam_io.planning.netcdf.coding import Coding, representable
from beam_io.planning.netcdf.draft import Draft
from beam_io.planning.netcdf.paths import Paths
from beam_io.planning.netcdf.pieces import RECODE_ELEMENTS, Target
from beam_io.planning.values import item_bytes
from beam_io.text import MiB

ChunkRule = Callable[[xr.Dataset], Mapping[str, int]]
"""Gives `chunks` from the combined dataset, whose values are zeros."""


class Arrays:
    def __init__(
        self, draft: Draft, targets: Mapping[str, Target], paths: Paths, sizes: Mapping[str, int]
    ) -> None:
        self.draft, self.targets, self.paths, self.sizes = draft, targets, paths, sizes

    def new(
        self,
        attrs: Mapping[str, dict[str, Any]],
        root: Mapping[str, Any],
        coordinates: frozenset[str],
        chunk_rule: ChunkRule | None,
    ) -> tuple[list[Family], dict[str, int]]:
        """A new store's arrays, and the size of a chunk along each dimension."""
        options = self.draft.options
        asked = options.chunks
        if chunk_rule is not None:
            asked = parse_chunking(chunk_rule(self._template(attrs, root, coordinates)), "chunks")
        extents = [
            Extent(t.dims, item_bytes(t.coding.dtype))
            for t in self.targets.values()
            if not self.paths.is_index(t)
        ]
        growing = [a.dim for a in self.draft.axes if base_name(a.dim) == self.draft.concat[-1]]
        chunks = choose_chunks(asked, self.sizes, extents, growing)
        shards = choose_shards(options.shards, self.sizes, extents, chunks)
        families = []
        for name, target in self.targets.items():
            whole = self.paths.is_index(target) or not target.dims
            fill, coding_attrs = _zarr_coding(target.coding)
            array = ArraySpec(
                target.path,
                target.shape,
                np.dtype(target.coding.dtype),
                tuple(max(n, 1) for n in target.shape)
                if whole
                else tuple(chunks[d] for d in target.dims),
                None if whole or shards is None else tuple(shards[dim] for dim in target.dims),
                fill,
                attrs[name] | coding_attrs,
                tuple(base_name(self.paths.of(dim)) for dim in target.dims),
            )
            families.append(self._family(name, array))
        return families, chunks

    def _template(
        self,
        attrs: Mapping[str, dict[str, Any]],
        root: Mapping[str, Any],
        coordinates: frozenset[str],
    ) -> xr.Dataset:
        """The whole dataset, with zeros that take no memory in place of values."""
        variables = {
            name: (t.dims, np.broadcast_to(np.zeros((), t.coding.decoded), t.shape), attrs[name])
            for name, t in self.targets.items()
        }
        return xr.Dataset(variables, attrs=dict(root)).set_coords(sorted(coordinates))

    def _family(self, name: str, array: ArraySpec) -> Family:
        target, holding = self.targets[name], self.draft.holdings.get(name)
        grain, workspace, recoded = [1] * len(target.dims), 0, False
        for variant in holding.variants if holding else ():
            own = dict(zip(variant.dims, variant.grain or (), strict=False))
            grain = [
                max(size, own.get(dim, 1)) for size, dim in zip(grain, target.dims, strict=True)
            ]
            # A source chunk as stored, inflated and unshuffled.
            workspace = max(
                workspace, 3 * math.prod(own.values()) * item_bytes(variant.coding.dtype)
            )
            recoded |= not variant.coding.stores_like(target.coding)
        longest = {
            a.dim: max((r.length for runs in a.runs for r in runs or ()), default=1)
            for a in self.draft.axes
        }
        widest = max((item_bytes(c.dtype) for c in holding.codings), default=0) if holding else 0
        return Family(
            (array,),
            lead=tuple(target.dims.index(dim) for dim in target.axes),
            grain=tuple(grain),
            file_shape=tuple(
                longest.get(d, n) for d, n in zip(target.dims, target.shape, strict=True)
            ),
            workspace=workspace
            + 16 * MiB
            + recoded * 64 * min(RECODE_ELEMENTS, math.prod(array.shape)),
            copies=widest / item_bytes(array.dtype) if recoded else 0,
        )

    def continued(self, name: str) -> Family:
        assert self.draft.base is not None
        old = self.draft.base.arrays[name]
        array = replace(old, shape=self.targets[name].shape)
        if rewrites(self.draft, name, self.targets[name]):
            # Readers keep the old chunk under its old key until the commit names the new one.
            separator = "." if old.separator == "/" else "/"
            return self._family(name, replace(array, chunks=array.shape, separator=separator))
        return replace(self._family(name, array), kept=old.shape)


def rewrites(draft: Draft, name: str, target: Target) -> bool:
    """Whether an append keeps a dimension coordinate one chunk. Zarr 2 has only one key for it."""
    base = draft.base
    if base is None or base.zarr_format != 3 or name not in base.raw_steps:
        return False
    return target.shape != base.arrays[name].shape


def _zarr_coding(coding: Coding) -> tuple[Any, dict[str, Any]]:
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
