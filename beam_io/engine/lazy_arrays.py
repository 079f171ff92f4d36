"""The lazy array: how values travel from a source to the task that writes them."""

import bisect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from beam_io.cached import cached_property
from beam_io.engine import grid
from beam_io.engine.grid import Region, Shape
from beam_io.storage import excerpts
from beam_io.storage.excerpts import Spans
from beam_io.storage.source import Source
from beam_io.text import KiB
from beam_io.values import item_bytes

SMALL_BYTES = 32 * KiB
"""Fewer loaded values than this are not worth an object in scratch."""
Buffers = Sequence[np.ndarray]
"""The arrays that a lazy array is read into, one for each of its types."""
Carry = Callable[["InMemory"], "LazyArray"]
"""Takes loaded values, and gives them as they are to travel, which may be through scratch."""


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

    @property
    def inner(self) -> Sequence["LazyArray"]:
        """The lazy arrays that it is made of."""
        return [value for value in vars(self).values() if isinstance(value, LazyArray)]

    def _with_inner(self, change: Callable[["LazyArray"], "LazyArray"]) -> "LazyArray":
        fields = vars(self).items()
        inner: dict[str, Any] = {k: change(own) for k, own in fields if isinstance(own, LazyArray)}
        return replace(self, **inner) if inner else self

    def leaves(self) -> Iterator["LazyArray"]:
        """Yields the lazy arrays in it that are made of no others."""
        if not (inner := self.inner):
            yield self
        for part in inner:
            yield from part.leaves()

    def with_leaves(self, change: Callable[["LazyArray"], "LazyArray"]) -> "LazyArray":
        """Gives it with each of its `leaves` passed through `change`."""
        if not self.inner:
            return change(self)
        return self._with_inner(lambda part: part.with_leaves(change))

    def bytes_needed(self) -> Iterator[tuple[Source, Spans | None]]:
        """Yields each source with the bytes of it that suffice for reading, or None for all."""
        found = [need for part in self.inner for need in part.bytes_needed()]
        yield from found
        known = {source for source, _ in found}
        yield from ((source, None) for source in self.sources if source not in known)

    def carried(self, carry: Carry) -> "LazyArray":
        """Gives it with all the loaded values that it holds passed through `carry`."""
        return self._with_inner(lambda part: part.carried(carry))

    @property
    def shares(self) -> bool:
        """Whether many of its parts would each compute the same costly value, such as a mean."""
        return any(part.shares for part in self.inner)

    def shared(self, carry: Carry) -> "LazyArray":
        """Computes the values that its parts share, and gives it with those in their place."""
        return self._with_inner(lambda part: part.shared(carry))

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

    def read_alone(self) -> list[np.ndarray]:
        """Reads outside any batch of tasks, and fetches only its own chunks where that will do."""
        with excerpts.planned(self.bytes_needed()) as parts, excerpts.offering(parts):
            return self.read()

    def peek(self) -> list[np.ndarray]:
        """Reads values that are only compared, for which no whole file need be staged."""
        return self.read_alone()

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

    def carried(self, carry: Carry) -> LazyArray:
        repeats = any(array.shape != self.shape for array in self.arrays)
        return self if repeats or self.nbytes < SMALL_BYTES else carry(self)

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

    @property
    def inner(self) -> Sequence[LazyArray]:
        return [part for _, part in self.parts]

    def _with_inner(self, change: Callable[[LazyArray], LazyArray]) -> Self:
        return replace(self, parts=tuple((region, change(part)) for region, part in self.parts))

    @cached_property
    def _ordered(self) -> tuple[int, int, list[tuple[Region, LazyArray]]]:
        """The axis that tells most parts apart, the longest part along it, and them in order."""
        regions = [region for region, _ in self.parts]
        axis = max(range(len(self.shape)), key=lambda a: len({own[a] for own in regions}))
        longest = max((grid.shape_of(own)[axis] for own in regions), default=0)
        return axis, longest, sorted(self.parts, key=lambda pair: pair[0][axis])

    def _near(self, region: Region) -> list[tuple[Region, LazyArray]]:
        """Finds the parts that may meet the region, without looking at all the others."""
        axis, longest, ordered = self._ordered
        start, stop = region[axis]
        first, last = (
            bisect.bisect_left(ordered, at, key=lambda pair: pair[0][axis][0])
            for at in (start - longest + 1, stop)
        )
        return ordered[first:last]

    def _cut(self, region: Region) -> Self:
        parts = [
            (grid.relative(both, region), part.cut(grid.relative(both, own)))
            for own, part in self._near(region)
            if grid.volume(both := grid.intersect(own, region))
        ]
        return replace(self, parts=tuple(parts))

    def read_into(self, outs: Buffers) -> None:
        for region, part in self.parts:
            part.read_into([out[grid.slices(region)] for out in outs])
