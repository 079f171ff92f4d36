"""A job: all that a worker needs in order to run any of its tasks.

Writing a store, rechunking and reducing are its kinds. They share the plan, and the way in which
pieces reach their tasks.
"""

import collections
import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self

from beam_io.engine.combiner import Combiner, Placement, Schema
from beam_io.engine.exchange import Exchange
from beam_io.engine.grid import Region
from beam_io.engine.layout import Note, Piece
from beam_io.engine.lazy_arrays import Buffers
from beam_io.engine.plan import Plan, Task
from beam_io.engine.routes.route import Reader, Work
from beam_io.engine.target import Receipt, Stores, Target, WriteResult
from beam_io.errors import TooLarge
from beam_io.manifest.skipped import Skips
from beam_io.storage import machine, memory_turns
from beam_io.storage.prefetch import staging_ahead
from beam_io.storage.streams import keeping_open
from beam_io.text import format_size


class Assignment(NamedTuple):
    """A task, or a piece for it. Those of one stage and batch meet on one worker."""

    batch: Hashable
    task: Task
    piece: Piece | None = None


@dataclass(frozen=True)
class Job(ABC):
    """Sends pieces to the tasks of a plan, and runs batches of those. Every worker gets it."""

    placement: Placement[Any]
    plan: Plan
    exchange: Exchange
    takes_turns: bool = field(default=False, kw_only=True)
    """Whether each batch waits for room in its machine's memory. The default budget is one core's
    share of that, and a runner may start more bundles than there are cores."""

    def assign(self, piece: Piece) -> Iterator[Assignment]:
        """Cuts a piece along the borders of first-pass tasks, and addresses each part to one."""
        if piece.path in self.plan.routes:
            for index, part in piece.split(self.plan.routes[piece.path].first_box):
                task = Task(piece.path, index)
                yield Assignment(self.plan.batch(task), task, part)

    def position(self, task: Task) -> float:
        """Tells how far into the archive a first-pass task lies, from 0 to 1."""
        return self.plan.position(task)

    @abstractmethod
    def run(self, batch: Iterable[Assignment]) -> Iterator[object]:
        """Runs a batch. It yields receipts, second-pass assignments, or elements for the user."""

    @contextlib.contextmanager
    def working_on(
        self, batch: Iterable[Assignment]
    ) -> Iterator[tuple[dict[Task, list[Piece]], Reader]]:
        """Gives each task's pieces, and a reader that has their files staged ahead in order."""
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
        order = sorted(found, key=lambda t: (t.stage == 1 and self.position(t), t))
        work = {task: [own for _, own in sorted(found.pop(task).items())] for task in order}
        sources = (s for pieces in work.values() for piece in pieces for s in piece.values.sources)
        remote = work.values() if self.plan.remote else ()
        needs = (
            need for pieces in remote for piece in pieces for need in piece.values.bytes_needed()
        )

        def read(piece: Piece, outs: Buffers) -> None:
            with using(piece.values.sources), self.around_read():
                piece.values.read_into(outs)

        turn = (
            memory_turns.reserved(self.plan.memory)
            if self.takes_turns
            else contextlib.nullcontext()
        )
        with turn, staging_ahead(sources, needs) as using:
            yield work, read

    def around_read(self) -> contextlib.AbstractContextManager[None]:
        """Gives the context in which one piece is read, which keeps its file open meanwhile."""
        return keeping_open()

    def work_for(self, task: Task, pieces: Sequence[Piece], read: Reader) -> Work:
        return Work(task.at, task.stage, pieces, read, self.exchange, self.plan.routes)

    def send_slab(self, task: Task, pieces: Sequence[Piece], read: Reader) -> Piece:
        """Runs a task of the first of two passes, and gives the piece that reads its slab back."""
        return self.plan.routes[task.path].send_slab(self.work_for(task, pieces, read))


@dataclass(frozen=True)
class Remark(ABC):
    """A finding that a step sends in place of data, since only the planner can judge it."""

    @classmethod
    @abstractmethod
    def review(cls, remarks: Sequence[Self]) -> list[Note]:
        """Turns all remarks of this class into notes for the plan, or raises a refusal."""


Finish = Callable[[Iterable[Receipt]], Iterable[WriteResult]]
"""The last step of a job, which gets all its receipts."""


class Pause:
    """A step yields this between its phases. Its worker may then turn to another store."""


class Begun(NamedTuple):
    """The name of a drafted job, and what it found. `base` and `found_in` are as in `Proposal`."""

    id: str
    base: str | None = None
    found_in: str | None = None
    skips: Skips = Skips()


class Operation(Protocol):
    """What a transform sets out to do, before any input is known."""

    @property
    def combiner(self) -> Combiner[Any, Any, Any]: ...

    @property
    def exchange(self) -> Exchange: ...

    @property
    def max_memory(self) -> int | None: ...

    def check(self) -> None:
        """Checks on each worker, before its first element, that it reaches the job's storage."""

    @property
    def target(self) -> Target | Stores | None: ...

    def for_store(self, store: str) -> Self:
        """Gives the operation for one of many stores, with a target and scratch of its own."""

    def prepare(
        self, begun: Begun, schema: Schema[Any]
    ) -> tuple[Job, Iterable[Assignment], Finish]:
        """Gives the job, its tasks that need no pieces, and its last step. It may run twice."""
