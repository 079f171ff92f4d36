"""Running tasks. Each owns whole objects, and writes the same bytes however often it runs."""

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from beam_io import events
from beam_io.errors import DamagedStore, TooLarge
from beam_io.planning import grid
from beam_io.planning.grid import Region
from beam_io.planning.layout import Piece
from beam_io.planning.plan import Task
from beam_io.planning.routes import Route
from beam_io.storage import machine, meter
from beam_io.storage.page_cache import write_behind
from beam_io.storage.prefetch import staging_ahead
from beam_io.text import MiB, format_size
from beam_io.writing import receipts
from beam_io.writing.claim import ClaimedTarget
from beam_io.writing.codec import checksum
from beam_io.writing.job import SWAP, Job
from beam_io.writing.manifest import Seal, read_object
from beam_io.writing.receipts import Receipt

Fill = Callable[[Task, Region, Sequence[np.ndarray]], None]


def run_first_pass(job: Job, assigned: Iterable[tuple[Task, Piece]]) -> Receipt:
    """One batch: pieces become objects in the target, or slabs in scratch."""
    by_task: dict[Task, dict[Region, Piece]] = collections.defaultdict(dict)
    for task, piece in assigned:
        # A file that is listed twice sends the same pieces twice.
        by_task[task][piece.region] = piece
    order = sorted(by_task, key=lambda task: (job.plan.position(task), task))
    work = {task: [by_task[task][region] for region in sorted(by_task[task])] for task in order}
    sources = (p.payload.source for pieces in work.values() for p in pieces if p.payload.source)

    def fill(task: Task, region: Region, outs: Sequence[np.ndarray]) -> None:
        _check_covered(task, region, work[task])
        summaries = []
        for piece in work[task]:
            wait_for(piece.payload.source)
            index = grid.slices(grid.relative(piece.region, region))
            summaries.append(piece.payload.read_into([out[index] for out in outs]))
        if (route := job.plan.routes[task.family]).family.summarised:
            job.scratch.write_summaries(route, task.cell, list(filter(None, summaries)))

    with _Writer(job) as writer, staging_ahead(sources) as wait_for:
        for task in work:
            writer.run(task, fill)
    return writer.receipt()


def run_second_pass(job: Job, tasks: Iterable[Task]) -> Receipt:
    """One batch: what the first pass left in scratch becomes objects in the target."""
    scratch = job.scratch

    def fill(task: Task, region: Region, outs: Sequence[np.ndarray]) -> None:
        route = job.plan.routes[task.family]
        if (derivation := route.family.derivation) is None:
            return scratch.read_box(route, region, outs[0])
        path, needed = derivation.needs(region)
        summarised = job.plan.routes.get(path)
        summaries = scratch.read_summaries(summarised, needed) if summarised else iter(())
        return derivation.compute(region, summaries, outs)

    with _Writer(job) as writer:
        for task in sorted(tasks):
            writer.run(task, fill)
    return writer.receipt()


def _check_covered(task: Task, region: Region, pieces: Sequence[Piece]) -> None:
    got = sum(grid.volume(piece.region) for piece in pieces)
    if got != grid.volume(region):
        raise DamagedStore(
            f"{got:,} of {grid.volume(region):,} values arrived for {task.family!r} at {region}.\n"
            "The steps before the writer must give the same result each time they run."
        )


class _Writer:
    """Writes a batch's objects, with uploads to a remote target overlapping the next task."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._target = ClaimedTarget(job.destination.location, job.id)
        self._objects: dict[str, Seal] = {}
        self._chunks = 0
        self._pool = ThreadPoolExecutor(16) if job.destination.location.kind != "local" else None
        self._uploads: collections.deque[tuple[Future[None], int]] = collections.deque()

    def __enter__(self) -> "_Writer":
        if self._job.plan.memory > (limit := machine.memory_limit()):
            raise TooLarge(
                f"The plan needs {format_size(self._job.plan.memory)} per process, and worker "
                f"{machine.host()} is limited to {format_size(limit)}.\n"
                "Lower max_memory, or use larger workers."
            )
        self._target.check()
        if self._job.uses_scratch:
            self._job.scratch.check_visible()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            while kind is None and self._uploads:
                self._uploads.popleft()[0].result()
        finally:
            if self._pool is not None:
                self._pool.shutdown(cancel_futures=True)

    def receipt(self) -> Receipt:
        return Receipt(self._objects, self._chunks, meter.take("result"))

    def run(self, task: Task, fill: Fill) -> None:
        route = self._job.plan.routes[task.family]
        if route.slab and not task.late:
            region = route.region(task.cell, route.slab)
            values = np.empty(grid.shape_of(region), route.family.arrays[0].dtype)
            fill(task, region, [values])
            self._job.scratch.write_slab(route, task.cell, values)
        else:
            self._write_objects(task, route, fill)
        events.emit("work", self._job.plan.task_bytes(task))

    def _write_objects(self, task: Task, route: Route, fill: Fill) -> None:
        job, family = self._job, route.family
        region = route.region(task.cell, route.box)
        # The buffer starts where its first object does, and ends with a whole chunk.
        frame = tuple(
            (start - start % unit, grid.round_up(stop, chunk))
            for (start, stop), unit, chunk in zip(
                region, family.unit, family.arrays[0].chunks, strict=True
            )
        )
        buffers = [np.empty(grid.shape_of(frame), array.dtype) for array in family.arrays]
        fill(
            task, region, [buffer[grid.slices(grid.relative(region, frame))] for buffer in buffers]
        )

        self._target.check()
        sealed: dict[str, Seal] = {}
        for array, buffer in zip(family.arrays, buffers, strict=True):
            for axis, ((_, stop), (start, _)) in enumerate(zip(region, frame, strict=True)):
                buffer[(slice(None),) * axis + (slice(stop - start, None),)] = array.padding()
            for unit, part in grid.split(frame, family.unit):
                key, values = (
                    job.codec.key(array, unit),
                    buffer[grid.slices(grid.relative(part, frame))],
                )
                if family.kept is not None and key in job.edges:
                    stored = replace(array, shape=family.kept)
                    old = read_object(self._target.folder, job.codec, stored, unit, job.edges[key])
                    values[grid.slices(grid.whole(old.shape))] = old
                data = job.codec.encode(array, values)
                key += SWAP if family.swapped else ""
                sealed[key] = len(data), checksum(data)
                self._chunks += values.size // math.prod(array.chunks)
                self._upload(key, data)
        self._objects |= sealed
        self._upload(
            receipts.key(job.fingerprint, task, route.box), Receipt(sealed).to_bytes(), last=True
        )

    def _upload(self, key: str, data: bytes, last: bool = False) -> None:
        """With `last`, only once all earlier uploads have succeeded."""
        if self._pool is None:
            self._target.write(key, data)
            return write_behind(self._job.destination.location, key, len(data))
        while (
            self._uploads
            and not last
            and (
                len(self._uploads) >= 64
                or sum(size for _, size in self._uploads) + len(data) > 32 * MiB
            )
        ):
            self._uploads.popleft()[0].result()
        earlier = [future for future, _ in self._uploads] if last else []

        def write() -> None:
            for future in earlier:
                future.result()
            self._target.write(key, data)

        return self._uploads.append((self._pool.submit(write), len(data)))
