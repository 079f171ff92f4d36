"""The lazy array: how values travel from a source to the task that writes them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from beam_io.engine import grid
from beam_io.engine.grid import Region, Shape
from beam_io.storage.source import Source
from beam_io.values import item_bytes

Buffers = Sequence[np.ndarray]
"""The arrays that a lazy array is read into, one for each of its types."""


@dataclass(frozen=True, eq=False)
class LazyArray(ABC):
    """Values that can be cut without any I/O, pickled, and read on any worker."""

    shape: Shape
    dtypes: tuple[np.dtype, ...]
    """One type for each array. Several may be read together, like CSR `data` and `indices`."""

    @property
    def sources(self) -> tuple[Source, ...]:
        """The files that reading will need."""
        return ()

    @property
    def light(self) -> bool:
        """Whether it says only where values lie, so keeping it keeps no large array alive."""
        return False

    @property
    def workspace(self) -> int:
        """The bytes that computing any part takes, beside the buffer. Reading takes none."""
        return 0

    def cut(self, region: Region) -> Self:
        if region == grid.whole(self.shape):
            return self
        return replace(self._cut(region), shape=grid.shape_of(region))

    @abstractmethod
    def _cut(self, region: Region) -> Self:
        """Gives the part in a region. It need not set the `shape`, which `cut` does."""

    @abstractmethod
    def read_into(self, outs: Buffers) -> None:
        """Fills one buffer per type."""

    def read(self) -> list[np.ndarray]:
        outs = [np.empty(self.shape, dtype) for dtype in self.dtypes]
        if outs[0].size:
            self.read_into(outs)
        return outs

    def peek(self) -> list[np.ndarray]:
        """Reads values that are only compared, for which no whole file need be staged."""
        return self.read()

    def summarise(self, outs: Buffers) -> bytes:
        """Gives what a `Derivation` must know of the values that were just read into `outs`."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class InMemory(LazyArray):
    """Loaded values. An array repeats along any axis that it lacks or has once."""

    arrays: tuple[np.ndarray, ...]

    @classmethod
    def of(cls, *arrays: np.ndarray, shape: Shape | None = None) -> Self:
        dtypes = tuple(array.dtype for array in arrays)
        return cls(arrays[0].shape if shape is None else shape, dtypes, arrays)

    @property
    def nbytes(self) -> int:
        return sum(array.size * item_bytes(array.dtype) for array in self.arrays)

    def _cut(self, region: Region) -> Self:
        def part(array: np.ndarray) -> np.ndarray:
            spans = zip(region, array.shape, strict=False)
            return array[grid.slices(tuple((0, 1) if n == 1 else span for span, n in spans))]

        return replace(self, arrays=tuple(map(part, self.arrays)))

    def read_into(self, outs: Buffers) -> None:
        for out, array in zip(outs, self.arrays, strict=True):
            out[...] = array


@dataclass(frozen=True, eq=False)
class Joined(LazyArray):
    """A lazy array made of others, each of which covers one region of it."""

    parts: tuple[tuple[Region, LazyArray], ...]

    @property
    def sources(self) -> tuple[Source, ...]:
        return tuple(dict.fromkeys(source for _, part in self.parts for source in part.sources))

    @property
    def workspace(self) -> int:
        return max((part.workspace for _, part in self.parts), default=0)

    def _cut(self, region: Region) -> Self:
        parts = [
            (grid.relative(both, region), part.cut(grid.relative(both, own)))
            for own, part in self.parts
            if grid.volume(both := grid.intersect(own, region))
        ]
        return replace(self, parts=tuple(parts))

    def read_into(self, outs: Buffers) -> None:
        for region, part in self.parts:
            part.read_into([out[grid.slices(region)] for out in outs])
