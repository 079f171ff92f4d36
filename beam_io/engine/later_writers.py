"""What a step can learn of the writers that are added to its pipeline after it.

`Reduce` borrows their scratch, which only the last of them to finish may empty, and computes
nothing that their stores hold already. What it emits means the same with or without them.
"""

import contextlib
import uuid
import weakref
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace

from beam_io.engine.exchange import Exchange
from beam_io.engine.job import Operation
from beam_io.engine.target import CONTINUING, Destination, Stores
from beam_io.errors import BeamIOError
from beam_io.storage.source import Origin
from beam_io.values import digest

_by_pipeline: "weakref.WeakKeyDictionary[object, list[LaterWriters]]" = weakref.WeakKeyDictionary()
_by_name: "weakref.WeakValueDictionary[str, LaterWriters]" = weakref.WeakValueDictionary()


@dataclass(eq=False)
class LaterWriters:
    """The writers after one step. They join while the pipeline is built."""

    own: Exchange
    """The step's own exchange, which has scratch only if the user gave it some."""
    step: int
    """Which of the pipeline's steps it is, among those that follow their writers."""
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    writers: list[tuple[Destination, Exchange]] = field(default_factory=list)

    @classmethod
    def of(cls, pipeline: object, own: Exchange) -> "LaterWriters":
        steps = _by_pipeline.setdefault(pipeline, [])
        steps.append(made := cls(own, len(steps)))
        _by_name[made.name] = made
        return made

    def __reduce__(self) -> tuple[Callable[..., "LaterWriters"], tuple[object, ...]]:
        return _unpickled, (self.own, self.step, self.name, self.writers)

    def for_store(self, store: str) -> "LaterWriters":
        """Returns the writers of one store, for a step that works for each of many apart."""
        own = [t.at(store) if isinstance(t, Stores) else (t, e) for t, e in self.writers]
        return LaterWriters(self.own, self.step, f"{self.name}-{digest(store)[:12]}", list(own))

    @property
    def exchange(self) -> Exchange:
        """The step's exchange. Its folder is named after a target, whose next job empties it."""
        if not self.writers:
            return replace(self.own, owner=self.name)
        theirs = self.writers[0][1]
        return replace(
            self.own if self.own.scratch else theirs, owner=f"{theirs.owner}-{self.step}"
        )

    @property
    def only_plan(self) -> bool:
        return bool(self.writers) and all(target.dry_run for target, _ in self.writers)

    def stored(self) -> Callable[[Origin], bool]:
        """Returns a test of whether all writers continue stores that have an input already."""
        targets = [target for target, _ in self.writers]
        if not targets or any(target.if_exists not in CONTINUING for target in targets):
            return lambda _: False
        known = [{(s.name, s.version) for s in t.known_sources() if s.version} for t in targets]
        return lambda origin: all((origin.name, origin.version) in own for own in known)

    def release(self, writer: int) -> None:
        """Says that a writer has committed, and so needs no more of the step's values."""
        if not self.only_plan:
            # The step may have needed no scratch, and then was promised no access to the place.
            with contextlib.suppress(BeamIOError):
                self.exchange.release(self.name, writer, len(self.writers))


def _unpickled(
    own: Exchange, step: int, name: str, writers: list[tuple[Destination, Exchange]]
) -> LaterWriters:
    """Returns the original if it is in this process, as Beam copies a step before writers join."""
    original = _by_name.get(name)
    if original is not None and len(original.writers) >= len(writers):
        return original
    return LaterWriters(own, step, name, writers)


@dataclass(frozen=True)
class Borrowed:
    """The earlier steps that may keep values in a writer's scratch, each with its number there."""

    steps: tuple[tuple[LaterWriters, int], ...] = ()
    shared: tuple[tuple[LaterWriters, int], ...] = ()
    """Those whose values are further arguments, and so are the same for all of many stores."""

    def for_store(self, store: str) -> "Borrowed":
        return Borrowed(tuple((later.for_store(store), number) for later, number in self.steps))

    def release(self) -> None:
        for later, number in (*self.steps, *self.shared):
            later.release(number)


def join(
    operation: Operation, on_the_way: Collection[LaterWriters], all_before: Iterable[LaterWriters]
) -> Borrowed:
    """Adds a writer to those of each step that it follows, directly or by a side input."""
    joined = []
    for later in all_before:
        if operation.target is not None:
            joined.append((later, len(later.writers)))
            later.writers.append((operation.target, operation.exchange))
    own = tuple(pair for pair in joined if pair[0] in on_the_way)
    return Borrowed(own, tuple(pair for pair in joined if pair not in own))
