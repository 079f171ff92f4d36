"""Many small values as one compressed element.

What is said about one file mostly repeats what is said about the next, and a local runner keeps
several copies of each element. Baled, a file costs the shuffle tens of bytes rather than thousands.
"""

import collections
import functools
import io
import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import apache_beam as beam
import numcodecs
from apache_beam.transforms.window import GlobalWindows

from beam_io.planning.inputs import Pool
from beam_io.text import KiB, MiB

T = TypeVar("T")

_ALONE_BYTES = 64 * KiB
"""A larger item is mostly values, which are not worth compressing."""
_HELD_BYTES = 2 * MiB
_POOLED_ITEMS = 1024


@dataclass(frozen=True)
class Bale(Generic[T]):
    """Gives fresh copies of its items, one at a time."""

    data: bytes = field(repr=False)

    @classmethod
    def of(cls, items: Iterable[T]) -> "Bale[T]":
        return cls.of_pickles(map(_pickled, items))

    @classmethod
    def of_pickles(cls, pickles: Iterable[bytes]) -> "Bale[T]":
        return cls(numcodecs.Zstd(1).encode(b"".join(pickles)))

    def only(self) -> T:
        (item,) = self
        return item

    def __iter__(self) -> Iterator[T]:
        data = numcodecs.Zstd().decode(self.data)
        stream = io.BytesIO(data)
        while stream.tell() < len(data):
            yield pickle.load(stream)


def _pickled(item: Any) -> bytes:
    return pickle.dumps(item, pickle.HIGHEST_PROTOCOL)


class BaleByKey(beam.DoFn):
    """From `(key, item)` to `(key, items)`. It holds items as bytes, which pin no larger array."""

    def start_bundle(self) -> None:
        self._held: dict[Any, list[bytes]] = collections.defaultdict(list)
        self._size = 0

    def process(self, element: Any) -> Iterator[Any]:
        key, item = element
        if len(data := _pickled(item)) > _ALONE_BYTES:
            yield key, [item]
            return
        self._held[key].append(data)
        self._size += len(data)
        if self._size > _HELD_BYTES:
            yield from self._release()

    def finish_bundle(self) -> Iterator[Any]:
        yield from map(GlobalWindows.windowed_value_at_end_of_window, self._release())

    def _release(self) -> Iterator[Any]:
        held, self._held, self._size = self._held, collections.defaultdict(list), 0
        return ((key, Bale.of_pickles(pickles)) for key, pickles in held.items())


@functools.lru_cache(maxsize=2)
def shared(bale: Bale[T]) -> T:
    """A bale's one item, which all steps in this process share. Each would keep its own copy."""
    return bale.only()


def unbaled(bales: Iterable[Iterable[T]]) -> Iterator[T]:
    return (item for bale in bales for item in bale)


@dataclass
class Gathered:
    """A pool with most of its items baled."""

    rest: Pool[Any]
    bales: list[Bale[list[Any]]] = field(default_factory=list)

    def trim(self) -> None:
        if len(self.rest.items) >= _POOLED_ITEMS:
            # As one list, so that what its items share is pickled once.
            self.bales.append(Bale.of([self.rest.drain()]))

    def pool(self) -> Pool[Any]:
        whole = type(self.rest)()
        whole.merge(self.rest)
        for items in unbaled(self.bales):
            whole.refill(items)
        return whole


class Gather(beam.CombineFn):
    """Collects reports about every input, with the parts that they share held once."""

    def __init__(self, new: Callable[[], Pool[Any]]) -> None:
        self._new = new

    def create_accumulator(self) -> Any:
        return Gathered(self._new())

    def add_input(self, gathered: Any, item: Any) -> Any:
        gathered.rest.add(item)
        gathered.trim()
        return gathered

    def merge_accumulators(self, accumulators: Any) -> Any:
        merged = self.create_accumulator()
        for gathered in accumulators:
            merged.bales += gathered.bales
            merged.rest.merge(gathered.rest)
            merged.trim()
        return merged

    def extract_output(self, gathered: Any) -> Any:
        return gathered
