"""dask's graph of an array, chunk by chunk, in a form that can be cut down to any of its chunks.

dask's own graph is made of layers that each span the whole array, and so name all its files.
"""

import io
import pickle
import threading
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from beam_io.cached import cached_property
from beam_io.engine.lazy_arrays import InMemory, LazyArray
from beam_io.netcdf.cf.coding import Coding
from beam_io.netcdf.inheritance.value_sample import ValueSample
from beam_io.netcdf.read.lazy_variables import Derived, LazyValues
from beam_io.text import MiB

Key = Any
"""dask's name for a chunk, or for a result on the way to one."""
NODE_BYTES = 2000
"""The memory that planning takes for each node, with the copies that pickling makes."""
REMEMBERED_BYTES = 32 * MiB
"""A process keeps this much of the shared values that it has computed."""
_NEIGHBOURS = 6
"""A value that more chunks of the result need is needed by several tasks."""
_WORTH_SHARING = 8
"""Such a value is computed once if that reads this many times its own size."""


@dataclass(frozen=True, eq=False)
class Read:
    """The function in a graph that reads one chunk of an input."""

    values: LazyArray
    coding: Coding | None = None
    """How to decode the values, unless they are decoded already."""
    guard: Callable[[], None] | None = None
    """Runs before the read, and may forbid it."""

    def __call__(self) -> np.ndarray:
        if self.guard is not None:
            self.guard()
        if self.coding is None:
            return self.values.read()[0]
        lazy = LazyValues(Derived.of(self.values, None, ""), self.coding, {})
        lazy.seen = None
        return lazy.read_outer((slice(None),) * len(lazy.shape))


class Node(NamedTuple):
    """One of dask's tasks, or a `Read`."""

    task: Any
    needs: tuple[Key, ...]
    size: int
    """The bytes of its result, or an estimate."""
    shared: bool = False
    """Whether it is to be computed once for all the tasks that need it."""


class Pickler(cloudpickle.Pickler):
    """Pickles a graph for the workers. It may hold lambdas."""

    def reducer_override(self, part: object) -> object:
        if isinstance(part, ValueSample):  # No step is left that could load these values.
            return type(None), ()
        return super().reducer_override(part)


class ChunkGraph:
    """The nodes by their keys. Parts of one array hold the same graph until they are pickled.

    A whole archive's graph passes through several steps that do not look into it. So it is
    unpickled only when it is used, and is not pickled again. Its reads, which those steps do need,
    travel apart from the other nodes.
    """

    def __init__(
        self,
        nodes: dict[Key, Node] | bytes,
        name: str = "",
        part: object = None,
        reads: dict[Key, Node] | bytes | None = None,
    ) -> None:
        self._given, self._reads = nodes, reads
        self.id = name or uuid.uuid4().hex
        """What all parts of one graph have in common. dask's keys may recur in another."""
        self.part = part
        """What it has been culled for, if it has."""

    @cached_property
    def nodes(self) -> dict[Key, Node]:
        nodes = _unpickled(self._given)
        return nodes if self._reads is None else nodes | self.reads

    @cached_property
    def reads(self) -> dict[Key, Node]:
        """The nodes whose task is a `Read`."""
        if self._reads is not None:
            return _unpickled(self._reads)
        return {key: node for key, node in self.nodes.items() if isinstance(node.task, Read)}

    def with_reads(self, reads: dict[Key, Node]) -> "ChunkGraph":
        """Returns the graph with these in place of all its reads."""
        return ChunkGraph(self._given, self.id, self.part, reads)

    def __reduce__(self) -> tuple[object, ...]:
        if not isinstance(others := self._given, bytes):
            others = _pickled(others | dict.fromkeys(self.reads))  # The keys keep their order.
        reads = self._reads if isinstance(self._reads, bytes) else _pickled(self.reads)
        return ChunkGraph, (others, self.id, self.part, reads)

    def walk(self, keys: Iterable[Key], past_shared: bool = True) -> Iterator[tuple[Key, Node]]:
        """Yields the nodes that these keys take, each after all that it needs.

        Without `past_shared`, a shared node stands as if its value were there.
        """
        seen: set[Key] = set()
        stack: list[tuple[Key, Node | None]] = [(key, None) for key in keys]
        while stack:
            key, node = stack.pop()
            if node is not None:
                yield key, node
            elif key not in seen:
                seen.add(key)
                node = self.nodes[key]
                node = (node.shared and _REMEMBERED.get((self.id, key))) or node
                if node.shared and not past_shared:
                    node = Node(None, (), node.size)
                stack.append((key, node))
                stack += ((need, None) for need in node.needs)

    def culled(self, keys: Callable[[], Iterable[Key]], part: object) -> "ChunkGraph":
        """Returns the graph of just these keys, with any remembered values in it.

        `part` stands for the keys, so that a graph is not culled for them twice.
        """
        if part == self.part and not _REMEMBERED.has_any_of(self.id):
            return self
        return ChunkGraph(dict(self.walk(keys())), self.id, part)

    @property
    def shared(self) -> list[Key]:
        return [key for key, node in self.nodes.items() if node.shared]

    def mark_shared(self, results: Collection[Key]) -> None:
        """Marks the small values that many of the results need, and that take much reading.

        A mean over time is one, and so is every few chunks the total that `cumsum` carries on.
        """
        order = list(self.walk(results))
        users: dict[Key, set[Key]] = {key: {key} for key in results}
        handed_out: set[Key] = set()
        for key, node in reversed(order):
            for need in node.needs:
                if len(own := users.setdefault(need, set())) <= _NEIGHBOURS:
                    own |= users[key]
            if len(users[key]) <= _NEIGHBOURS:
                handed_out.update(node.needs)
        for key, node in order:
            widely = key in handed_out and len(users[key]) > _NEIGHBOURS
            if widely and node.size and self._reads_over(key, _WORTH_SHARING * node.size):
                self.nodes[key] = node._replace(shared=True)

    def _reads_over(self, key: Key, size: int) -> bool:
        """Returns whether a node takes several inputs or shared values, of `size` bytes in all."""
        sizes: dict[Key, int] = {}
        inputs = 0
        for own, node in self.walk([key], past_shared=False):
            sizes[own] = node.size
            if node.size and not any(sizes[need] for need in node.needs):
                inputs, size = inputs + 1, size - node.size
                if inputs > 2 and size <= 0:
                    return True
        return False

    def bytes_behind(self, keys: Iterable[Key]) -> int:
        """Measures the reads that it takes to compute these keys."""
        return sum(node.size for _, node in self.walk(keys) if isinstance(node.task, Read))

    def compute(
        self, keys: Collection[Key], take: Callable[[Key, Any], None], hold: int = 0
    ) -> None:
        """Has dask compute the keys, and hands each value to `take` as soon as it is made.

        Up to `hold` bytes of the chunks that are read stay in memory for their next use.
        """
        import dask

        def read(key: Key, node: Node) -> np.ndarray:
            if (values := _HELD.pop((self.id, key))) is None:
                values = node.task()
            if hold:
                _HELD.put((self.id, key), values, node.size, hold)
            return values

        tasks = {
            key: (_Call(read, key, node),) if isinstance(node.task, Read) else node.task
            for key, node in self.walk(keys)
        }
        ends = {("taken", at): (_Call(take, key), key) for at, key in enumerate(keys)}
        dask.get(tasks | ends, list(ends))

    def remember(self, key: Key, value: object) -> None:
        """Keeps a shared value in this process, for the other parts that it will compute."""
        _REMEMBERED.put((self.id, key), node := node_for(value), node.size, REMEMBERED_BYTES)


def _pickled(nodes: Mapping[Key, Node | None]) -> bytes:
    Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(nodes)
    return stream.getvalue()


def _unpickled(nodes: dict[Key, Node] | bytes) -> dict[Key, Node]:
    return pickle.loads(nodes) if isinstance(nodes, bytes) else nodes


class _Call:
    """A function with its first arguments, among which dask would replace a key with its value."""

    def __init__(self, function: Callable[..., Any], *args: object) -> None:
        self._function, self._args = function, args

    def __call__(self, *values: object) -> Any:
        return self._function(*self._args, *values)


class _Recent:
    """The values that were put last, each under its graph's id and its key."""

    def __init__(self) -> None:
        self._size, self._lock = 0, threading.RLock()
        self._values: dict[Key, tuple[Any, int]] = {}

    def get(self, key: Key) -> Any:
        return self._values.get(key, (None, 0))[0]

    def has_any_of(self, graph: str) -> bool:
        with self._lock:
            return any(own == graph for own, _ in self._values)

    def pop(self, key: Key) -> Any:
        with self._lock:
            value, size = self._values.pop(key, (None, 0))
            self._size -= size
        return value

    def put(self, key: Key, value: object, size: int, most: int) -> None:
        with self._lock:
            self.pop(key)
            while self._values and self._size + size > most:
                self.pop(next(iter(self._values)))
            self._values[key], self._size = (value, size), self._size + size


_REMEMBERED, _HELD = _Recent(), _Recent()


def node_for(value: object, carry: Callable[[InMemory], LazyArray] = lambda own: own) -> Node:
    """Returns a node that gives a value which has been computed already."""
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return Node(Read(carry(InMemory.of(value))), (), value.nbytes)
    return Node((lambda: value,), (), getattr(value, "nbytes", 0))
