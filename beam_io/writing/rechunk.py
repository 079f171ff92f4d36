"""Rechunking without a store: the writers' plan, with datasets in place of objects."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import xarray as xr

from beam_io.errors import TooLarge
from beam_io.formats.memory import ELEMENT_LIMIT
from beam_io.planning import grid
from beam_io.planning.inputs import Offsets
from beam_io.planning.layout import Loaded, Piece
from beam_io.planning.netcdf.schema import Schema
from beam_io.planning.routes import DIRECT_BYTES, MAX_REREADS, rereads
from beam_io.planning.values import item_bytes
from beam_io.text import format_size


@dataclass(frozen=True)
class Regrid:
    """Every piece holds every variable, so one that lacks a dimension is repeated along it."""

    schema: Schema
    questions: Any
    dims: tuple[str, ...]
    """Those that are cut, or along which files follow each other."""

    @classmethod
    def of(cls, schema: Schema, questions: Any) -> "Regrid":
        along = {dim for target in schema.targets.values() for dim in target.axes}
        dims = tuple(
            d for d, n in schema.sizes.items() if n and (schema.chunks[d] < n or d in along)
        )
        size = sum(
            item_bytes(t.coding.decoded)
            * math.prod(min(schema.chunks[d], schema.sizes[d]) for d in t.dims)
            for t in schema.targets.values()
        )
        if size > ELEMENT_LIMIT:
            raise TooLarge(
                f"A rechunked piece would take {format_size(size)}, and Beam moves at most "
                f"{format_size(ELEMENT_LIMIT)}.\nChoose smaller chunks."
            )
        return cls(schema, questions, tuple(sorted(dims)))

    def assign(self, piece: Piece) -> Iterator[tuple[tuple[int, ...], Piece]]:
        schema = self.schema
        dims = next(t.dims for t in schema.targets.values() if t.path == piece.family)
        box = tuple(schema.chunks[dim] for dim in dims)
        for whole in self._loaded_if_reread(piece, box):
            for _, part in grid.split(whole.region, box):
                spans = dict(zip(dims, part, strict=True))
                region = tuple(spans.get(dim, (0, schema.sizes[dim])) for dim in self.dims)
                cut = Piece(
                    piece.family, part, whole.payload.cut(grid.relative(part, whole.region))
                )
                for cell in grid.cells(region, tuple(schema.chunks[dim] for dim in self.dims)):
                    yield cell, cut

    def _loaded_if_reread(self, piece: Piece, box: grid.Shape) -> Iterator[Piece]:
        """References would inflate each source chunk once per piece, so values go instead."""
        family = next(f for f in self.schema.layout.families if f.path == piece.family)
        grain = family.grain or box
        if piece.payload.source is None or rereads(grain, box, family.shape) <= MAX_REREADS:
            yield piece
            return
        shape = grid.shape_of(piece.region)
        slab = grid.grow(
            grain, shape, reversed(range(len(shape))), DIRECT_BYTES // family.item_bytes
        )
        for _, part in grid.split(grid.whole(shape), slab):
            values = np.empty(grid.shape_of(part), family.arrays[0].dtype)
            piece.payload.cut(part).read_into([values])
            yield replace(
                piece, region=grid.absolute(part, piece.region), payload=Loaded((values,))
            )

    def assemble(
        self, cell: tuple[int, ...], pieces: Iterable[Piece]
    ) -> tuple[Offsets, xr.Dataset]:
        schema = self.schema
        starts = {dim: i * schema.chunks[dim] for dim, i in zip(self.dims, cell, strict=True)}
        spans = {dim: (0, size) for dim, size in schema.sizes.items()}
        spans |= {d: (at, min(at + schema.chunks[d], schema.sizes[d])) for d, at in starts.items()}
        regions = {t.path: tuple(spans[dim] for dim in t.dims) for t in schema.targets.values()}
        arrays = {array.path: array for array in schema.layout.arrays}
        raw = {path: np.empty(grid.shape_of(r), arrays[path].dtype) for path, r in regions.items()}
        for piece in pieces:
            index = grid.slices(grid.relative(piece.region, regions[piece.family]))
            piece.payload.read_into([raw[piece.family][index]])

        variables = {}
        for name, target in schema.targets.items():
            coding, hidden = target.coding, {*target.coding.attrs, "coordinates"}
            attrs = {k: v for k, v in arrays[target.path].attrs.items() if k not in hidden}
            encoding = (
                {} if coding.kind == "text" else coding.attrs | {"dtype": np.dtype(coding.dtype)}
            )
            variables[name] = xr.Variable(
                target.dims, coding.decode(raw[target.path]), attrs, encoding
            )
        groups = {
            path: {key: value for key, value in attrs.items() if key != "coordinates"}
            for path, attrs in schema.layout.groups.items()
        }
        attrs = groups.pop("") | {f"{path}/": own for path, own in groups.items()}
        dataset = xr.Dataset(variables, attrs=attrs).set_coords(sorted(schema.coordinates))
        return Offsets(tuple(starts.items())), dataset
