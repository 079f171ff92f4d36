"""Wraps a dask array as a lazy array, so that the task that writes its values computes them."""

import bisect
import contextlib
import io
import itertools
import pickle
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from beam_io.cached import cached_property
from beam_io.engine import grid
from beam_io.engine.budget import check_room, has_room
from beam_io.engine.grid import Region
from beam_io.engine.lazy_arrays import SMALL_BYTES, Buffers, Carry, InMemory, Joined, LazyArray
from beam_io.errors import BeamIOError, SchemaConflict
from beam_io.limits import LIMITS
from beam_io.netcdf.compute.chunk_graph import (
    NODE_BYTES,
    ChunkGraph,
    Key,
    Node,
    Pickler,
    Read,
    node_for,
)
from beam_io.netcdf.compute.dask_memory import PART_BYTES, footprint
from beam_io.netcdf.read.lazy_variables import Derived
from beam_io.storage.source import Source
from beam_io.storage.streams import keeping_open
from beam_io.text import MiB, count
from beam_io.values import exact_cast, native

if TYPE_CHECKING:
    import dask.array

_TASK_ROOM = 256 * MiB
"""What must be left of the budget for a task's buffers and transfers, if chunks are held."""


@dataclass(frozen=True, eq=False)
class Computed(LazyArray):
    """A region of a dask array, which is computed when it is read.

    Its pickle holds only the part of the graph that the region needs.
    """

    graph: ChunkGraph
    name: str
    """dask's name for the array."""
    region: Region
    edges: tuple[Sequence[int], ...]
    """Along each axis, the borders of the chunks that the region meets."""
    first: tuple[int, ...]
    """The index of the first of those chunks."""
    what: str
    """The variable and its dataset, as words for an error message."""
    footprint: int = 0
    """The bytes that computing a part of it takes."""
    unplaced: tuple[Source, ...] = ()
    """The sources that the graph holds other than in a `Read`, which any part may need."""
    holds: int = 0
    """The bytes in which a worker holds all that its shared values are made of, if that is little.

    The first task to need them then computes them, and those that follow it read nothing again.
    With 0, they are computed before any task starts.
    """

    @classmethod
    def of(cls, array: "dask.array.Array", what: str) -> Self | None:
        """Wraps the array, or returns None if it is better computed at once.

        That is so if it is empty, is not numeric, cannot be pickled, or holds its own values and
        reads no source.
        """
        from beam_io.netcdf.compute.dask_internals import count_tasks, nodes_of

        if array.dtype.kind not in "biufc" or not array.size:
            return None
        tasks = count_tasks(array)
        check_room(f"Planning {count(tasks, 'operation')} for {what}", tasks * NODE_BYTES)
        try:
            (found := _Inventory()).dump(array)
        except (pickle.PicklingError, TypeError, ValueError):
            return None
        if found.stream.tell() > max(MiB, array.nbytes // 4) and not (found.sources or found.reads):
            return None
        graph = ChunkGraph(nodes_of(array))
        unplaced = [*found.sources, *_splice(graph.nodes)]
        edges = tuple((0, *itertools.accumulate(sizes)) for sizes in array.chunks)
        place = array.name, grid.whole(array.shape), edges, (0,) * array.ndim
        whole = cls(array.shape, (native(array.dtype),), graph, *place, what)
        graph.mark_shared(whole._chunks())
        whole = replace(whole, graph=whole._needed, unplaced=tuple(dict.fromkeys(unplaced)))
        size = footprint(whole.graph, whole._middle(PART_BYTES)._chunks())
        earlier = (part.workspace for part in whole.inner)
        size += max([found.workspace, *earlier])
        behind = whole.graph.bytes_behind(whole.graph.shared)
        holds = behind + min(behind, PART_BYTES)  # A part may begin in the file before.
        if behind > LIMITS.direct_bytes or not has_room(size + holds + _TASK_ROOM):
            holds = 0
        return replace(whole, footprint=size + holds, holds=holds)

    def __reduce__(self) -> tuple[object, ...]:
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        return type(self), tuple((own | {"graph": self._needed}).values())

    # The part of the graph

    def _chunks(self) -> dict[Key, Region]:
        """Returns the key and the region of each chunk that it meets."""
        axes = zip(self.edges, self.first, strict=True)
        spans = [list(enumerate(itertools.pairwise(edges), first)) for edges, first in axes]
        return {
            (self.name, *(at for at, _ in chunk)): tuple(span for _, span in chunk)
            for chunk in itertools.product(*spans)
        }

    @property
    def _needed(self) -> ChunkGraph:
        return self.graph.culled(self._chunks, (self.first, *map(len, self.edges)))

    def _cut(self, region: Region) -> Self:
        region, edges, first = grid.absolute(region, self.region), [], []
        for (start, stop), own, at in zip(region, self.edges, self.first, strict=True):
            low = bisect.bisect_right(own, start) - 1
            edges.append(own[low : bisect.bisect_left(own, stop) + 1])
            first.append(at + low)
        return replace(self, region=region, edges=tuple(edges), first=tuple(first))

    def _middle(self, size: int) -> Self:
        """Returns a part of about so many bytes from the middle, as a typical one."""
        box = grid.trailing_box(self.shape, size // self.dtypes[0].itemsize)
        sides = zip(self.shape, box, strict=True)
        return self.cut(tuple(((n - side) // 2, (n + side) // 2) for n, side in sides))

    # What it takes

    @property
    def workspace(self) -> int:
        return self.footprint

    @cached_property
    def inner(self) -> Sequence[LazyArray]:
        return [node.task.values for node in self._needed.reads.values()]

    @property
    def sources(self) -> tuple[Source, ...]:
        read = (source for part in self.inner for source in part.sources)
        return tuple(dict.fromkeys([*self.unplaced, *read]))

    def bytes_read(self, by_one_chunk: bool = False) -> int:
        """Measures what is read from files to compute all of it, or one chunk in its middle."""
        parts = (self._middle(0) if by_one_chunk else self).inner
        sizes = ((grid.volume(grid.whole(p.shape)), p.dtypes[0]) for p in parts if p.sources)
        return sum(size * dtype.itemsize for size, dtype in sizes)

    # Values that several tasks need

    def _with_inner(self, change: Callable[[LazyArray], LazyArray]) -> Self:
        reads = dict((needed := self._needed).reads)
        for key, node in reads.items():
            reads[key] = node._replace(task=replace(node.task, values=change(node.task.values)))
        return replace(self, graph=needed.with_reads(reads))

    @cached_property
    def shares(self) -> bool:
        ahead = not self.holds and bool(self._needed.shared)
        # A value that was computed for a sample has yet to go to scratch.
        loaded = (part.nbytes >= SMALL_BYTES for part in self.inner if isinstance(part, InMemory))
        return ahead or any(loaded) or any(part.shares for part in self.inner)

    def shared(self, carry: Carry) -> LazyArray:
        if not self.shares:
            return self.carried(carry)
        own, found = self._with_inner(lambda part: part.shared(carry).carried(carry)), {}

        def keep(key: Key, value: object) -> None:
            found[key] = node_for(value, carry)

        with naming_in_errors(self.what), keeping_open():
            own.graph.compute(own.graph.shared, keep)
        return replace(own, graph=ChunkGraph(own.graph.nodes | found, own.graph.id))

    # Computing

    def read_into(self, outs: Buffers) -> None:
        with naming_in_errors(self.what):
            for region in grid.bounded(grid.whole(self.shape), PART_BYTES // outs[0].itemsize):
                self.cut(region)._compute(outs[0][grid.slices(region)])

    def _compute(self, out: np.ndarray) -> None:
        """Copies each of dask's chunks into `out` as soon as it is made.

        Shared values come first, or else the chunks that they are made of would wait in memory.
        """
        chunks = self._chunks()

        def put(key: Key, values: object) -> None:
            both = grid.intersect(chunks[key], self.region)
            part = grid.slices(grid.relative(both, chunks[key]))
            checked = self._checked(np.asarray(values), chunks[key])
            out[grid.slices(grid.relative(both, self.region))] = checked[part]

        if shared := self._needed.shared:
            self.graph.compute(shared, self.graph.remember, self.holds)
        self.graph.compute(chunks, put)

    def _checked(self, values: np.ndarray, region: Region) -> np.ndarray:
        """Returns a computed chunk, unless its type or shape is not what was declared to dask.

        dask itself believes whatever it is told of a function's result.
        """
        (dtype,) = self.dtypes
        lost = () if dtype.kind == values.dtype.kind == "f" else exact_cast(values, dtype)[1]
        if len(lost) or values.shape != grid.shape_of(region):
            raise SchemaConflict(
                f"{self.what} was declared to dask as {dtype} in a chunk of shape "
                f"{grid.shape_of(region)}, but is {values.dtype} of shape {values.shape}.\n"
                "Correct the function's output_dtypes, meta or template."
            )
        return values


class _Inventory(Pickler):
    """Pickles a dask array to see that it can travel, and notes what it holds besides its reads."""

    def __init__(self) -> None:
        self.stream = io.BytesIO()
        super().__init__(self.stream, pickle.HIGHEST_PROTOCOL)
        self.sources: list[Source] = []
        self.reads, self.workspace = 0, 0

    def reducer_override(self, part: object) -> object:
        if isinstance(part, Read):
            self.reads += 1
            return type(None), ()
        if isinstance(part, Source):
            self.sources.append(part)
        if isinstance(part, Computed):
            self.sources += part.sources
            self.workspace = max(self.workspace, part.workspace)
        return super().reducer_override(part)


def _splice(nodes: dict[Key, Node]) -> Iterator[Source]:
    """Joins the graphs of earlier steps to this one where it reads their results, in place.

    Otherwise each chunk would carry and compute its own copy of whatever they have in common. It
    yields the `unplaced` sources of those graphs.
    """
    joined: set[ChunkGraph] = set()
    for key, node in list(nodes.items()):
        selection = node.task.values if isinstance(node.task, Read) else None
        if isinstance(selection, Derived) and isinstance(earlier := selection.values, Computed):
            if earlier.graph not in joined:
                joined.add(earlier.graph)
                nodes |= earlier.graph.nodes
                yield from earlier.unplaced
            chunks = earlier._chunks()
            places = tuple(grid.relative(own, earlier.region) for own in chunks.values())
            unread = replace(selection, values=Joined(earlier.shape, earlier.dtypes, ()))
            nodes[key] = Node((_Selected(unread, places), *chunks), tuple(chunks), node.size)


@dataclass(frozen=True, eq=False)
class _Selected:
    """The function in a graph that makes a selection from chunks, which lie at `places`."""

    selection: Derived
    places: tuple[Region, ...]

    def __call__(self, *chunks: np.ndarray) -> np.ndarray:
        frame, parts = self.selection.values, []
        for place, chunk in zip(self.places, chunks, strict=True):
            both = grid.intersect(place, grid.whole(frame.shape))
            parts.append((both, InMemory.of(np.asarray(chunk)).cut(grid.relative(both, place))))
        values = Joined(frame.shape, frame.dtypes, tuple(parts))
        return replace(self.selection, values=values).read()[0]


@contextlib.contextmanager
def naming_in_errors(what: str) -> Iterator[None]:
    """Names `what` in any exception from user code, which keeps its class and traceback."""
    try:
        yield
    except BeamIOError:
        raise
    except Exception as error:
        # Beam rebuilds an exception from its arguments, and so loses its notes.
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"{error.args[0]} [while computing {what}]",)
        if what not in str(error):
            error.add_note(f"{type(error).__name__}: {error} [while computing {what}]")
        raise
