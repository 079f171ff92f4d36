"""A job: all that a worker needs in order to run any of its tasks.

Writing a store and rechunking are its two kinds. They share the plan, the way in which pieces reach
their tasks, and the first of two passes.
"""

import collections
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from beam_io.engine import grid
from beam_io.engine.combiner import Combiner, Placement, Schema
from beam_io.engine.exchange import Exchange
from beam_io.engine.grid import Region
from beam_io.engine.layout import Note, Piece
from beam_io.engine.lazy_arrays import Buffers, InMemory
from beam_io.engine.plan import Plan, Task
from beam_io.engine.target import Receipt, Target, WriteResult
from beam_io.errors import DamagedStore, TooLarge
from beam_io.storage import machine, memory_turns
from beam_io.storage.prefetch import staging_ahead
from beam_io.storage.streams import keeping_open
from beam_io.text import format_size
from beam_io.values import digest

Reader = Callable[[Piece, Buffers], None]


class Assignment(NamedTuple):
    """A task, or a piece for it. Those of one stage and batch meet on one worker."""

    batch: Hashable
    task: Task
    piece: Piece | None = None


@dataclass(frozen=True)
class Job(ABC):
    placement: Placement[Any]
    plan: Plan
    exchange: Exchange
    takes_turns: bool = field(default=False, kw_only=True)
    """Each batch waits for room in its machine's memory. The default budget is a core's share of
    that, and a runner may start more bundles than there are cores."""

    def assign(self, piece: Piece) -> Iterator[Assignment]:
        """The piece cut along the borders of first-pass tasks."""
        if piece.path in self.plan.routes:
            for index, part in piece.split(self.plan.routes[piece.path].first_box):
                task = Task(piece.path, index)
                yield Assignment(self.plan.batch(task), task, part)

    @abstractmethod
    def run(self, batch: Iterable[Assignment]) -> Iterator[object]:
        """Yields a `Receipt`, assignments for the second pass, or elements for the user."""

    @contextlib.contextmanager
    def working_on(
        self, batch: Iterable[Assignment]
    ) -> Iterator[tuple[dict[Task, list[Piece]], Reader]]:
        """Each task's pieces, and a reader that has their files staged ahead in that order."""
        if self.plan.memory > (limit := machine.memory_limit()):
            raise TooLarge(
                f"The plan needs {format_size(self.plan.memory)} per process, and worker "
                f"{machine.host()} is limited to {format_size(limit)}.\n"
                "Lower max_memory, or use larger workers."
            )
        found: dict[Task, dict[Region, Piece]] = collections.defaultdict(dict)
        for _, task, piece in batch:
            # A file that is listed twice sends the same pieces twice.
            found[task] |= {} if piece is None else {piece.region: piece}
        order = sorted(found, key=lambda t: (t.stage == 1 and self.plan.position(t), t))
        work = {task: [found[task][region] for region in sorted(found[task])] for task in order}
        sources = (s for pieces in work.values() for piece in pieces for s in piece.values.sources)

        def read(piece: Piece, outs: Buffers) -> None:
            with using(piece.values.sources), keeping_open():
                piece.values.read_into(outs)

        turn = (
            memory_turns.reserved(self.plan.memory)
            if self.takes_turns
            else contextlib.nullcontext()
        )
        with turn, staging_ahead(sources) as using:
            yield work, read

    def scratch_name(self, kind: str, task: Task) -> str:
        """Both grids are in the name, since a resumed job may have chosen others."""
        route = self.plan.routes[task.path]
        grids = digest(task.path, route.slab, route.box)[:12]
        return f"{kind}-{grids}.{'.'.join(map(str, task.at))}"

    def fill(self, task: Task, pieces: Sequence[Piece], read: Reader, outs: Buffers) -> None:
        """Reads what a first-pass task covers, and sends any summaries of it."""
        group, region = self.plan.routes[task.path].group, self.plan.region(task)
        parts = views(task.path, region, pieces, outs, group.volume(region))
        for part in parts:
            read(*part)
        if group.summarised:
            summaries = [piece.values.summarise(own) for piece, own in parts]
            self.exchange.put(self.scratch_name("summary", task), summaries)

    def read_slab(self, task: Task, pieces: Sequence[Piece], read: Reader) -> Buffers:
        """The first of two passes reads in the sources' order, for tasks that cut across."""
        group, shape = self.plan.routes[task.path].group, grid.shape_of(self.plan.region(task))
        # An update may skip steps of a slab, and what this memory held before must not be sent.
        blank = np.zeros if group.overwritten else np.empty
        slab = [blank(shape, array.dtype) for array in group.arrays]
        self.fill(task, pieces, read, slab)
        return slab

    def send_slab(self, task: Task, pieces: Sequence[Piece], read: Reader) -> Piece:
        slab, region = InMemory.of(*self.read_slab(task, pieces, read)), self.plan.region(task)
        name, box = self.scratch_name("slab", task), self.plan.routes[task.path].box
        return Piece(task.path, region, self.exchange.send(name, slab, region, box))


def views(
    path: str, region: Region, pieces: Sequence[Piece], outs: Buffers, volume: int | None = None
) -> list[tuple[Piece, Buffers]]:
    """Each piece with its part of the buffers for a region, which the pieces must cover."""
    check_covered(path, region, pieces, volume)
    parts = (grid.slices(grid.relative(piece.region, region)) for piece in pieces)
    return [(piece, [out[part] for out in outs]) for piece, part in zip(pieces, parts, strict=True)]


def check_covered(
    path: str, region: Region, pieces: Sequence[Piece], volume: int | None = None
) -> None:
    """`volume` is how much of the region they must fill, by default all."""
    volume = grid.volume(region) if volume is None else volume
    if (got := sum(grid.volume(piece.region) for piece in pieces)) != volume:
        raise DamagedStore(
            f"{got:,} of {volume:,} values arrived for {path!r} at {region}.\n"
            "The steps before the writer must give the same result each time they run."
        )


@dataclass(frozen=True)
class Remark(ABC):
    """Takes the place of an element's data, to say what only all inputs together can judge."""

    @classmethod
    @abstractmethod
    def review(cls, remarks: Sequence[Self]) -> list[Note]:
        """Notes for the plan, or a refusal."""


Finish = Callable[[Iterable[Receipt]], Iterable[WriteResult]]


class Begun(NamedTuple):
    """A job that has been drafted. `base` and `found_in` are as in `Proposal`."""

    id: str
    base: str | None = None
    found_in: str | None = None


class Operation(Protocol):
    """What a transform sets out to do, before any input is known."""

    @property
    def combiner(self) -> Combiner[Any, Any, Any]: ...

    @property
    def exchange(self) -> Exchange: ...

    @property
    def max_memory(self) -> int | None: ...

    def check(self) -> None:
        """Runs on each worker before its first element."""

    @property
    def target(self) -> Target | None: ...

    def prepare(
        self, begun: Begun, schema: Schema[Any]
    ) -> tuple[Job, Iterable[Assignment], Finish]:
        """The job, the tasks that need no pieces, and its last step. Safe to run twice."""
