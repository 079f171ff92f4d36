"""A prepared job: all that a worker needs in order to run any of its tasks."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from beam_io.formats.protocol import Schema
from beam_io.planning.layout import Piece
from beam_io.planning.plan import Plan, Task
from beam_io.storage.location import Location
from beam_io.writing.codec import Codec
from beam_io.writing.destination import Destination
from beam_io.writing.manifest import Seal
from beam_io.writing.scratch import Scratch
from beam_io.writing.spill import stow_piece

SWAP = ".next"
"""The suffix of an object that waits for the commit to replace its namesake."""


@dataclass(frozen=True)
class Job:
    id: str
    destination: Destination
    codec: Codec
    format: str
    settings: Mapping[str, Any]
    schema: Schema
    plan: Plan
    questions: Any
    fingerprint: str
    """The same for two jobs that would write the same store."""
    base: str | None = None
    """The job that committed the store which this one appends to."""
    edges: Mapping[str, Seal] = field(default_factory=dict)
    """The partly filled objects that an append completes."""
    done: frozenset[Task] = frozenset()
    idle: bool = False
    """There is nothing to write: a dry run, or the store has it all already."""
    notes: tuple[str, ...] = ()

    @property
    def scratch(self) -> Scratch:
        return Scratch(self.destination.scratch, self.destination.location, self.fingerprint)

    @property
    def uses_scratch(self) -> bool:
        return any(route.slab or route.family.summarised for route in self.plan.routes.values())

    def for_tasks(self) -> "Job":
        """Without the list of inputs, which is most of a job, and which only the commit needs."""
        layout = replace(self.plan.layout, inputs=())
        schema = replace(self.schema, layout=layout)  # type: ignore[type-var]
        return replace(self, schema=schema, plan=replace(self.plan, layout=layout))

    def pending(self, late: bool) -> Iterator[Task]:
        return (task for task in self.plan.tasks(late) if task not in self.done and not self.idle)

    def keys(self, task: Task) -> Iterator[str]:
        """The objects that the task writes in the target."""
        route = self.plan.routes[task.family]
        if route.late == task.late:
            suffix = SWAP if route.family.swapped else ""
            for array in route.family.arrays:
                yield from (self.codec.key(array, unit) + suffix for unit in route.units(task.cell))

    def assign(
        self, piece: Piece, spill: Location | None = None
    ) -> Iterator[tuple[int, tuple[Task, Piece]]]:
        """The parts of a piece that are still to be written, each under its batch."""
        if not self.idle and piece.family in self.plan.routes:
            for task, part in self.plan.split(piece):
                if task not in self.done:
                    yield self.plan.batch(task), (task, stow_piece(part, spill) if spill else part)
