"""From a block of a source variable to pieces of the store's array."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from beam_io.errors import SchemaConflict
from beam_io.planning import grid
from beam_io.planning.grid import Region, Shape
from beam_io.planning.layout import Payload, Piece
from beam_io.planning.netcdf.coding import Coding
from beam_io.planning.netcdf.coverage import Part
from beam_io.planning.netcdf.description import Block
from beam_io.planning.netcdf.variables import match_dims

RECODE_ELEMENTS = 2**19


@dataclass(frozen=True)
class Target:
    """Where one variable goes."""

    path: str
    dims: tuple[str, ...]
    shape: Shape
    coding: Coding
    axes: tuple[str, ...]
    """The concat dimensions that `parts` run along."""
    parts: Mapping[str, Sequence[Part]]
    """By input."""
    starts: tuple[int, ...]
    """In an append, the steps along each axis that the store already holds."""

    def region(self, part: Part) -> Region:
        spans = {
            dim: (start + run.target, start + run.target + run.length)
            for dim, start, run in zip(self.axes, self.starts, part, strict=True)
        }
        return tuple(spans.get(dim, (0, n)) for dim, n in zip(self.dims, self.shape, strict=True))

    def pieces(self, input_id: str, block: Block, file: str) -> Iterator[Piece]:
        matched = iter(match_dims(block.dims, self.dims))
        axes = tuple(next(matched) if dim in block.dims else None for dim in self.dims)
        for part in self.parts.get(input_id, ()):
            sources = {dim: run.source for dim, run in zip(self.axes, part, strict=True)}
            region, wanted = list(self.region(part)), list(block.region)
            for at, (dim, axis) in enumerate(zip(self.dims, axes, strict=True)):
                if axis is not None:
                    shift = region[at][0] - sources.get(dim, 0)
                    offered = (block.region[axis][0] + shift, block.region[axis][1] + shift)
                    ((start, stop),) = grid.intersect((region[at],), (offered,))
                    region[at], wanted[axis] = (start, stop), (start - shift, stop - shift)
            if grid.volume(tuple(region)):
                payload = block.payload
                if tuple(wanted) != block.region:
                    payload = payload.cut(grid.relative(tuple(wanted), block.region))
                what = f"{block.name!r} in {file}"
                yield Piece(
                    self.path,
                    tuple(region),
                    Converted(payload, axes, block.coding, self.coding, what),
                )


@dataclass(frozen=True)
class Converted:
    """Source numbers in the store's dimension order and encoding."""

    raw: Payload
    axes: tuple[int | None, ...]
    """The source axis behind each of the store's. Values repeat along those that have none."""
    coding: Coding
    stored: Coding
    what: str

    @property
    def source(self) -> Any:
        return self.raw.source

    def cut(self, region: Region) -> Self:
        own = sorted((a, span) for a, span in zip(self.axes, region, strict=True) if a is not None)
        return replace(self, raw=self.raw.cut(tuple(span for _, span in own)))

    def read_into(self, outs: Sequence[np.ndarray]) -> None:
        (out,) = outs
        first = out[(*(slice(0, 1) if axis is None else slice(None) for axis in self.axes), ...)]
        view = first[(*(0 if axis is None else slice(None) for axis in self.axes), ...)]
        view = view.transpose(np.argsort([axis for axis in self.axes if axis is not None]))
        if self.coding.stores_like(self.stored):
            self.raw.read_into([view])
        else:
            raw = np.empty(view.shape, self.coding.dtype)
            self.raw.read_into([raw])
            for part in grid.bounded(grid.whole(raw.shape), RECODE_ELEMENTS):
                view[grid.slices(part)] = recode(
                    raw[grid.slices(part)], self.coding, self.stored, self.what
                )
        if first.shape != out.shape:
            out[...] = first.copy()


def decode(raw: np.ndarray, coding: Coding, what: str) -> np.ndarray:
    try:
        return coding.decode(raw)
    except (ValueError, OverflowError) as error:
        raise SchemaConflict(
            f"{what} cannot be decoded ({str(error).partition('. ')[0]}), and its encoding is not "
            "that of the store.\nLeave it out with drop_variables."
        ) from None


def recode(raw: np.ndarray, coding: Coding, stored: Coding, what: str) -> np.ndarray:
    """The same values as the numbers of another encoding, or an error."""
    if coding.timed and not stored.timed:
        coding = coding.without_time()
    if coding.stores_like(stored):
        return raw
    return encode(decode(raw, coding, what), stored, what)


def encode(values: np.ndarray, stored: Coding, what: str) -> np.ndarray:
    raw, lost = stored.encode(values)
    if lost.size:
        details = ", ".join(
            [str(np.dtype(stored.dtype)), *(f"{k}={v}" for k, v in stored.attrs.items())]
        )
        raise SchemaConflict(
            f"{what} has the value {lost[0]}, which the store's encoding ({details}) cannot hold.\n"
            "Write a new store with all the files, and with a wider encoding or none."
        )
    return raw
