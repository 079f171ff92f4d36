"""The job that writes a store: it begins a transaction, runs or skips tasks, and commits."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

from beam_io import events
from beam_io.engine import skips
from beam_io.engine.combiner import Combiner, Schema
from beam_io.engine.exchange import Exchange
from beam_io.engine.job import Assignment, Begun, Finish, Job
from beam_io.engine.layout import Layout, Note, Piece
from beam_io.engine.plan import Plan, Task, make_plan, memory_budget
from beam_io.engine.target import (
    Proposal,
    Receipt,
    Stores,
    Target,
    Transaction,
    WriteResult,
)
from beam_io.errors import BeamIOError
from beam_io.limits import LIMITS
from beam_io.storage import absent_chunks, machine, staging
from beam_io.text import count, format_size


@dataclass(frozen=True)
class Writing:
    """The `Operation` of all writers, which combines inputs into a store at a target."""

    combiner: Combiner[Any, Any, Any]
    target: Target | Stores
    exchange: Exchange
    max_memory: int | None
    is_alone: bool = True
    """Whether no other store keeps the workers busy, so that even a small one is shared out."""
    small_bytes: int = field(default_factory=lambda: LIMITS.small_store_bytes)
    """The launcher's limit for a small store, which holds on the workers of any runner."""

    def check(self) -> None:
        self.target.check()

    def for_store(self, store: str) -> Self:
        assert isinstance(self.target, Stores)
        target, exchange = self.target.at(store)
        return replace(self, target=target, exchange=exchange, is_alone=False)

    def prepare(
        self, begun: Begun, schema: Schema[Any]
    ) -> tuple[Job, Iterable[Assignment], Finish]:
        """Plans the job, and changes the target only once the plan has passed its checks."""
        assert not isinstance(self.target, Stores)
        plan, proposal = self.plan(schema.layout), self.proposal(begun, schema.layout)
        if plan.needs_scratch:
            self.exchange.check_room(plan.scratch_bytes)
        transaction = self.target.begin(proposal)
        exchange = replace(self.exchange, job=transaction.fingerprint)
        job, kept = WriteJob(schema.placement, plan, exchange, transaction).resumed()
        result = self.announce(job, schema.layout)
        second = (Assignment(*pair) for pair in enumerate(filter(job.is_pending, plan.tasks(2))))
        ending = transaction, exchange, plan.needs_scratch, proposal, kept, result
        return job, second, functools.partial(_commit, *ending)

    def plan(self, layout: Layout) -> Plan:
        """Checks the target, and makes a plan that fits in memory."""
        self.target.check()
        budget, cores = memory_budget(self.max_memory), machine.cores() if self.is_alone else 1
        plan = make_plan(layout, budget, cores, self.target.location.remote)
        plan.check_fits(budget)
        return plan

    def proposal(self, begun: Begun, layout: Layout) -> Proposal:
        name, settings = self.combiner.name, self.combiner.settings()
        return Proposal(begun.id, name, settings, layout, begun.base, begun.found_in)

    def announce(self, job: "WriteJob", layout: Layout) -> WriteResult:
        """Reports the plan and its notes, and gives the result as far as it is known."""
        plan, transaction, target = job.plan, job.transaction, self.target.location.name
        skipped = layout.skips.files
        advice = [*skips.notes(skipped), *_much_loaded(layout, self.combiner.stay_lazy)]
        notes = (*map(str, (*layout.notes, *advice)), *transaction.notes)
        if job.done:
            total = count(sum(1 for _ in plan.tasks()), "task")
            notes += (f"Resumed: {len(job.done):,} of {total} were finished.",)
        for note in (*layout.notes, *advice):
            note.log()
        summary = plan.summary(layout, transaction.commit_bytes) | {
            "target": target,
            "zarr_format": transaction.zarr_format,
            "max_memory": memory_budget(self.max_memory),
            "notes": notes,
            "work_bytes": 0 if transaction.idle else plan.work_bytes(without=job.done),
        }
        events.emit("plan", summary)
        files = len(layout.files)
        return WriteResult(target, files, 0, 0, 0, notes, filled=layout.filled, skipped=skipped)


def _much_loaded(layout: Layout, remedy: str) -> Iterator[Note]:
    """Yields a note if a large share of the values was loaded before it reached the writer."""
    carried = sum(source.carried for source in layout.inputs)
    if carried > max(LIMITS.shuffled_bytes, sum(array.nbytes for array in layout.arrays) // 10):
        yield Note(
            f"{format_size(carried)} of loaded values cross the shuffle or scratch. {remedy}"
        )


def _commit(
    transaction: Transaction,
    exchange: Exchange,
    needed_scratch: bool,
    proposal: Proposal,
    kept: Receipt,
    result: WriteResult,
    receipts: Iterable[Receipt],
) -> Iterator[WriteResult]:
    """Commits the store and tidies up. `kept` is the receipt for what a resumed job skipped."""
    done = Receipt.total(itertools.chain([kept], receipts))
    outcome = transaction.commit(proposal, done, result := counted(result, done))
    if outcome.tidy:
        remove_scratch(exchange, needed_scratch)
    elif transaction.idle:
        exchange.remove_loaded()
    yield concluded(replace(result, snapshot=outcome.snapshot))


def counted(result: WriteResult, done: Receipt) -> WriteResult:
    """Completes a result with the total of the job's receipts."""
    for note in (Note(text, warning=True) for text in absent_chunks.described(done.absent)):
        note.log()
        result = replace(result, notes=(*result.notes, str(note)))
    return replace(
        result, bytes_downloaded=done.downloaded, bytes_written=done.written, chunks=done.chunks
    )


def remove_scratch(exchange: Exchange, needed: bool) -> None:
    # An earlier job may have left some, but this one was promised no access to the place.
    with contextlib.nullcontext() if needed else contextlib.suppress(BeamIOError):
        exchange.remove()


def concluded(result: WriteResult) -> WriteResult:
    """Drops the job's staged copies, and reports its result."""
    staging.clear_temporary()
    events.emit("result", result)
    return result


@dataclass(frozen=True)
class WriteJob(Job):
    """A job whose tasks put chunks through a transaction."""

    transaction: Transaction
    done: frozenset[Task] = frozenset()
    """The tasks that an earlier try finished."""

    def is_pending(self, task: Task) -> bool:
        return not self.transaction.idle and task not in self.done

    def assign(self, piece: Piece) -> Iterator[Assignment]:
        return (part for part in super().assign(piece) if self.is_pending(part.task))

    def keys(self, task: Task) -> Iterator[str]:
        """Yields the keys of the objects that the task writes in the target."""
        route = self.plan.routes[task.path]
        if task.stage == route.stages[-1]:
            for array, index in route.group.objects(self.plan.region(task)):
                yield self.transaction.key(array, index)

    def resumed(self) -> tuple["WriteJob", Receipt]:
        """Gives the job without the tasks that an earlier try finished, and a receipt for those.

        A task is done if its objects are there, and whatever the second pass still needs of it.
        """
        if self.transaction.idle:
            return self, Receipt()
        plan, finished = self.plan, self.transaction.finished()
        sent = self.exchange.prepare() if plan.needs_scratch else set()
        if not finished.objects and not sent:
            return self, finished

        def is_written(task: Task) -> bool:
            copied = plan.routes[task.path].copies_values
            return copied and all(key in finished.objects for key in self.keys(task))

        done = set(filter(is_written, plan.tasks(2)))
        awaited = {plan.routes[task.path].receives for task in plan.tasks(2) if task not in done}
        for task in plan.tasks(1):
            route = plan.routes[task.path]
            names = (route.scratch_name(what, task.at) for of, what in awaited if of == task.path)
            if sent.issuperset(names) and is_written(task):
                done.add(task)
        kept = {key: finished.objects[key] for task in done for key in self.keys(task)}
        return replace(self, done=frozenset(done)), replace(finished, objects=kept)

    def run(self, batch: Iterable[Assignment]) -> Iterator[Receipt]:
        with self.working_on(batch) as (work, read), self.transaction.writer() as writer:
            if self.plan.needs_scratch:
                self.exchange.check_visible()
            for task, pieces in work.items():
                self.plan.routes[task.path].run(self.work_for(task, pieces, read), writer)
                pieces.clear()  # One that computes has unpickled its part of a graph.
                events.advance("Writing", self.plan.task_bytes(task))
        yield writer.receipt()
