"""Writing a store. A task owns whole objects, and writes the same bytes however often it runs."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from beam_io import events
from beam_io.engine import grid
from beam_io.engine.byte_ranges import ByteRanges, is_fill
from beam_io.engine.combiner import Combiner, Schema
from beam_io.engine.exchange import Exchange
from beam_io.engine.grid import ChunkIndex, Region
from beam_io.engine.job import Assignment, Begun, Finish, Job, Reader, check_covered
from beam_io.engine.layout import Layout, Note, Piece
from beam_io.engine.lazy_arrays import Buffers
from beam_io.engine.plan import Plan, Task, make_plan, memory_budget
from beam_io.engine.target import (
    ChunkWriter,
    Proposal,
    Receipt,
    Target,
    Transaction,
    WriteResult,
)
from beam_io.errors import BeamIOError
from beam_io.limits import LIMITS
from beam_io.storage import machine, staging
from beam_io.storage.folder import each, open_folder
from beam_io.storage.prefetch import ahead
from beam_io.text import MiB, count, format_size
from beam_io.values import digest


@dataclass(frozen=True)
class Writing:
    """The `Operation` of both writers."""

    combiner: Combiner[Any, Any, Any]
    target: Target
    exchange: Exchange
    max_memory: int | None

    def check(self) -> None:
        self.target.check()

    def prepare(
        self, begun: Begun, schema: Schema[Any]
    ) -> tuple[Job, Iterable[Assignment], Finish]:
        """Nothing is changed until the plan has passed."""
        self.target.check()
        layout, budget, location = (
            schema.layout,
            memory_budget(self.max_memory),
            self.target.location,
        )
        plan = make_plan(layout, budget, machine.cores(), location.remote)
        plan.check_fits(budget)
        if _needs_scratch(plan):
            self.exchange.check_room(plan.scratch_bytes)
        name, settings = self.combiner.name, self.combiner.settings()
        proposal = Proposal(begun.id, name, settings, layout, begun.base, begun.found_in)
        transaction = self.target.begin(proposal)

        exchange = replace(self.exchange, job=transaction.fingerprint)
        job, kept = WriteJob(schema.placement, plan, exchange, transaction).resumed()
        advice = list(_much_loaded(layout, self.combiner.stay_lazy))
        notes = (*map(str, (*layout.notes, *advice)), *transaction.notes)
        if job.done:
            total = count(sum(1 for _ in plan.tasks()), "task")
            notes += (f"Resumed: {len(job.done):,} of {total} were finished.",)
        for note in (*layout.notes, *advice):
            note.log()
        summary = plan.summary(layout, transaction.commit_bytes) | {
            "target": location.name,
            "zarr_format": transaction.zarr_format,
            "max_memory": budget,
            "notes": notes,
            "work_bytes": 0 if transaction.idle else plan.work_bytes(without=job.done),
        }
        events.emit("plan", summary)
        second = (Assignment(*pair) for pair in enumerate(filter(job.is_pending, plan.tasks(2))))
        result = WriteResult(location.name, len(layout.inputs), 0, 0, 0, notes)
        needed = _needs_scratch(plan)
        ending = transaction, exchange, needed, proposal, kept, result
        return job, second, functools.partial(_commit, *ending)


def _much_loaded(layout: Layout, remedy: str) -> Iterator[Note]:
    carried = sum(source.carried for source in layout.inputs)
    if carried > max(LIMITS.shuffled_bytes, sum(array.nbytes for array in layout.arrays) // 10):
        yield Note(
            f"{format_size(carried)} of loaded values cross the shuffle or scratch. {remedy}"
        )


def _needs_scratch(plan: Plan) -> bool:
    return any(route.slab or route.group.summarised for route in plan.routes.values())


def _commit(
    transaction: Transaction,
    exchange: Exchange,
    needed_scratch: bool,
    proposal: Proposal,
    kept: Receipt,
    result: WriteResult,
    receipts: Iterable[Receipt],
) -> Iterator[WriteResult]:
    done = Receipt.total(itertools.chain([kept], receipts))
    result = replace(
        result, bytes_downloaded=done.downloaded, bytes_written=done.written, chunks=done.chunks
    )
    outcome = transaction.commit(proposal, done, result)
    result = replace(result, snapshot=outcome.snapshot)
    if outcome.tidy:
        # An earlier job may have left some, but this one was promised no access to the place.
        with contextlib.nullcontext() if needed_scratch else contextlib.suppress(BeamIOError):
            exchange.remove()
    elif transaction.idle:
        exchange.remove_loaded()
    staging.clear_temporary()
    events.emit("result", result)
    yield result


@dataclass(frozen=True)
class WriteJob(Job):
    transaction: Transaction
    done: frozenset[Task] = frozenset()

    def is_pending(self, task: Task) -> bool:
        return not self.transaction.idle and task not in self.done

    def assign(self, piece: Piece) -> Iterator[Assignment]:
        return (part for part in super().assign(piece) if self.is_pending(part.task))

    def keys(self, task: Task) -> Iterator[str]:
        """The objects that the task writes in the target."""
        route = self.plan.routes[task.path]
        if route.writes_in == task.stage:
            for array, index in route.group.objects(self.plan.region(task)):
                yield self.transaction.key(array, index)

    def resumed(self) -> tuple["WriteJob", Receipt]:
        """The job without the tasks that an earlier try finished, and the objects of those.

        A task is done if its objects are there, and whatever the second pass still needs of it.
        """
        if self.transaction.idle:
            return self, Receipt()
        plan, finished = self.plan, self.transaction.finished()
        sent = self.exchange.prepare() if _needs_scratch(plan) else set()
        if not finished.objects and not sent:
            return self, finished

        def is_written(task: Task) -> bool:
            virtual = plan.routes[task.path].group.virtual
            return not virtual and all(key in finished.objects for key in self.keys(task))

        done = set(filter(is_written, plan.tasks(2)))
        waiting = {task.path for task in plan.tasks(2) if task not in done}
        derives = any(plan.routes[path].group.derivation for path in waiting)
        for task in plan.tasks(1):
            kinds = ["slab"] if task.path in waiting else []
            kinds += ["summary"] if derives and plan.routes[task.path].group.summarised else []
            if all(self.scratch_name(kind, task) in sent for kind in kinds) and is_written(task):
                done.add(task)
        kept = {key: finished.objects[key] for task in done for key in self.keys(task)}
        return replace(self, done=frozenset(done)), replace(finished, objects=kept)

    def run(self, batch: Iterable[Assignment]) -> Iterator[Receipt]:
        with self.working_on(batch) as (work, read), self.transaction.writer() as writer:
            if _needs_scratch(self.plan):
                self.exchange.check_visible()
            for task, pieces in work.items():
                route = self.plan.routes[task.path]
                if route.group.virtual:
                    self._refer(task, pieces, writer)
                elif route.writes_in == task.stage:
                    self._write(task, pieces, read, writer)
                else:
                    self._send(task, pieces, read)
                events.advance("Writing", self.plan.task_bytes(task))
        yield writer.receipt()

    def _write(
        self, task: Task, pieces: Sequence[Piece], read: Reader, writer: ChunkWriter
    ) -> None:
        route, region = self.plan.routes[task.path], self.plan.region(task)
        group = route.group
        # The buffer spans whole objects, but only those chunks of a shard that the array reaches.
        frame = tuple(
            (start - start % size, min(grid.round_up(stop, size), grid.round_up(end, chunk)))
            for (start, stop), size, end, chunk in zip(
                region, group.write_chunks, group.shape, group.arrays[0].chunks, strict=True
            )
        )
        buffers = [np.empty(grid.shape_of(frame), array.dtype) for array in group.arrays]
        outs = [buffer[grid.slices(grid.relative(region, frame))] for buffer in buffers]
        if group.derivation is not None:
            group.derivation.compute(region, self._summaries(*group.derivation.needs(region)), outs)
        elif route.slab:
            self._read_slabs(task, region, outs)
        else:
            self.fill(task, pieces, read, outs)

        for array, buffer in zip(group.arrays, buffers, strict=True):
            for axis, ((_, stop), (start, _)) in enumerate(zip(region, frame, strict=True)):
                buffer[(slice(None),) * axis + (slice(stop - start, None),)] = array.padding()
            for index in group.boxes(region, group.write_chunks):
                box = grid.intersect(grid.chunk_region(index, group.write_chunks), frame)
                writer.put(group, array, index, buffer[grid.slices(grid.relative(box, frame))])
        writer.end_task(digest(task.path, task.at, route.box))

    def _refer(self, task: Task, pieces: Sequence[Piece], writer: ChunkWriter) -> None:
        route = self.plan.routes[task.path]
        (array,) = route.group.arrays
        check_covered(task.path, self.plan.region(task), pieces)
        for piece in pieces:
            ranges = piece.values
            assert isinstance(ranges, ByteRanges)
            writer.refer(array, piece.region, ranges)
            if not ranges.sizes.all() and not is_fill(ranges.blank, array.fill):
                blank = np.broadcast_to(ranges.blank, array.chunks)
                for index in ranges.blanks(piece.region).tolist():
                    writer.put(route.group, array, tuple(index), blank)
        writer.end_task(digest(task.path, task.at, route.box))

    def _send(self, task: Task, pieces: Sequence[Piece], read: Reader) -> None:
        route = self.plan.routes[task.path]
        if (permutation := route.group.permutation) is None:
            self.send_slab(task, pieces, read)
            return
        boxes = (box[0] for _, box in grid.split(route.group.new, route.box))
        hands = list(permutation.deal(self.plan.region(task)[0], boxes))
        self.exchange.deal(
            self.scratch_name("slab", task), self.read_slab(task, pieces, read), hands
        )

    def _read_slabs(self, task: Task, region: Region, outs: Buffers) -> None:
        """Slabs are found by name, so that those of an earlier try serve as well."""
        route = self.plan.routes[task.path]
        group, dtypes = route.group, tuple(out.dtype for out in outs)

        def receive(index: ChunkIndex) -> None:
            name = self.scratch_name("slab", sender := Task(task.path, index))
            if group.permutation is not None:
                self.exchange.pick_up(name, task.at[0] - group.new[0][0] // route.box[0], outs)
                return
            tile = grid.intersect(slab := self.plan.region(sender), region)
            values = self.exchange.sent(name, dtypes, slab, route.box)
            parts = [out[grid.slices(grid.relative(tile, region))] for out in outs]
            values.cut(grid.relative(tile, slab)).read_into(parts)

        assert self.exchange.scratch is not None
        senders = group.boxes(group.new if group.permutation else region, route.first_box)
        threads = min(max(32 * MiB // max(route.tile_bytes, 1), 1), 32)
        each(open_folder(self.exchange.scratch), receive, senders, threads)

    def _summaries(self, path: str, region: Region) -> Iterator[bytes]:
        if (route := self.plan.routes.get(path)) is not None:
            indexes = grid.indexes(grid.intersect(region, route.group.new), route.first_box)
            names = (self.scratch_name("summary", Task(path, index)) for index in indexes)
            for summaries in ahead(self.exchange.get, names, lambda _: 2 * MiB):
                yield from map(bytes, summaries)
