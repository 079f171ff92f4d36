"""The plan: which task writes which objects, in which batch, and what that will cost."""

import bisect
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from beam_io.engine import grid
from beam_io.engine.grid import ChunkIndex, Region
from beam_io.engine.layout import ArrayGroup, Layout
from beam_io.engine.routes import Route, Stage, choose_route
from beam_io.errors import TooLarge
from beam_io.limits import LIMITS
from beam_io.storage import machine
from beam_io.text import GiB, MiB, format_size
from beam_io.values import JSON

PROCESS_BYTES = 340 * MiB
"""What a worker process holds before any array: Python, Beam, xarray, anndata and h5py."""
TRANSFER_BYTES = 96 * MiB
"""Downloads and uploads in flight, when sources or the target are remote."""
BATCH_BYTES = 64 * MiB
_FILES_PER_BATCH = 8
"""Neighbouring batches share a file, so this bounds repeated downloads to about an eighth."""
_INPUT_BYTES = 2000
"""What each worker keeps about each input."""


class Task(NamedTuple):
    """Fills one box of the array group at `path`."""

    path: str
    at: ChunkIndex
    stage: Stage = 1


@dataclass(frozen=True)
class Plan:
    routes: Mapping[str, Route]
    """By path, for the array groups that have something to write."""
    batches: int
    """Tasks that read the same files share a batch, and a batch runs on one worker."""
    overhead: int
    """What a worker process holds before its first task."""
    carried: int
    remote: bool
    """Workers download what they read."""

    def tasks(self, *stages: Stage) -> Iterator[Task]:
        for stage in stages or (1, 2):
            for path, route in self._routes_in(stage):
                box = route.box if stage == 2 else route.first_box
                boxes = route.group.boxes(route.group.new, box)
                yield from (Task(path, index, stage) for index in boxes)

    def _routes_in(self, stage: Stage) -> Iterator[tuple[str, Route]]:
        for path, route in self.routes.items():
            if route.writes_in == 2 if stage == 2 else route.group.derivation is None:
                yield path, route

    def region(self, task: Task) -> Region:
        route = self.routes[task.path]
        return route.region(task.at, route.box if task.stage == 2 else route.first_box)

    def _rank(self, task: Task) -> tuple[int, int]:
        """The task's index in the order in which files follow each other, and the task count."""
        route = self.routes[task.path]
        ranges, leading = route.first_boxes, route.group.concat_axes
        index, total = 0, 1
        for axis in (*leading, *(axis for axis in range(len(ranges)) if axis not in leading)):
            index = index * len(ranges[axis]) + bisect.bisect_left(ranges[axis], task.at[axis])
            total *= len(ranges[axis])
        return index, total

    def position(self, task: Task) -> float:
        """How far into the archive a first-pass task lies, from 0 to 1."""
        index, total = self._rank(task)
        return index / total

    def batch(self, task: Task) -> int:
        index, total = self._rank(task)
        # Arrays with few tasks would all land in the same batches. That is slower, unless it
        # saves each of several workers downloading the same files.
        spread = total < self.batches and not self.remote
        shift = zlib.crc32(task.path.encode()) % self.batches if spread else 0
        return (index * self.batches + shift) // total

    def task_bytes(self, task: Task) -> int:
        return self.routes[task.path].group.work_bytes(self.region(task))

    def work_bytes(self, without: Iterable[Task] = ()) -> int:
        routes = (*self._routes_in(1), *self._routes_in(2))
        return sum(_new_bytes(r.group) for _, r in routes) - sum(map(self.task_bytes, without))

    @property
    def scratch_bytes(self) -> int:
        return sum(_new_bytes(route.group) for route in self.routes.values() if route.slab)

    @property
    def memory(self) -> int:
        """The projected peak of one worker process."""
        return self.overhead + max(map(self._task_memory, self.routes.values()), default=0)

    def _task_memory(self, route: Route) -> int:
        loaded = math.prod(map(min, route.first_box, route.group.shape)) * route.group.item_bytes
        return route.memory + 2 * min(loaded, self.carried)

    def check_fits(self, max_memory: int) -> None:
        if self.memory > max_memory:
            largest = max(self.routes.values(), key=self._task_memory, default=None)
            raise TooLarge(_over_budget(largest, self.memory, self.overhead, max_memory))

    def summary(self, layout: Layout, commit: int = 0) -> dict[str, JSON]:
        """The plan as JSON, for people to read. `commit` is the target's `commit_bytes`."""
        origins = [source.origin for source in layout.inputs]
        virtual = any(array.virtual for array in layout.arrays)
        remote = [origin.size or 0 for origin in origins if origin.remote and not virtual]
        planning = sum(source.planning for source in layout.inputs)
        return {
            "files": len(origins),
            "source_bytes": sum(origin.size or 0 for origin in origins),
            "arrays": [
                {
                    "name": array.path,
                    "dims": array.dims,
                    "shape": array.shape,
                    "dtype": "text" if array.dtype == object else str(array.dtype),
                    "chunks": array.chunks,
                    "shards": array.shards,
                    "bytes": array.nbytes,
                }
                for array in layout.arrays
            ],
            "tasks": sum(1 for _ in self.tasks()),
            "memory_per_worker": max(self.memory, PROCESS_BYTES + max(planning, commit)),
            "download_bytes": sum(remote),
            "staging_bytes_per_worker": max(remote, default=0),
            "scratch_bytes": self.scratch_bytes,
        }


def memory_budget(max_memory: int | None) -> int:
    return min(max_memory or machine.memory_share(), machine.memory_limit())


def check_loadable(name: str, size: int) -> None:
    """The limit on what memory mode loads."""
    # Beam pickles elements to measure them, which takes as much memory again.
    limit = min(LIMITS.element_bytes, (machine.memory_share() - PROCESS_BYTES) // 2)
    if size > limit:
        raise TooLarge(
            f"{name} takes {format_size(size)} once loaded, and memory mode holds at most "
            f'{format_size(limit)} per file on this worker.\nUse materialize="staged", '
            "which reads a part at a time."
        )


def make_plan(
    layout: Layout, max_memory: int, cores: int, remote_target: bool = False, gather: bool = True
) -> Plan:
    """The plan that fits `max_memory` if any does. Without `gather`, a task is one chunk."""
    array_groups = layout.to_write
    total = sum(map(_new_bytes, array_groups))
    carried = sum(source.carried for source in layout.inputs)
    remote = [s.origin for s in layout.inputs if s.referenced and s.origin.remote]

    batches = grid.ceil_div(total, BATCH_BYTES)
    if remote:
        batches = min(batches, max(len(remote) // _FILES_PER_BATCH, total // (16 * GiB)))
    batches = grid.round_up(max(batches, grid.ceil_div(carried, BATCH_BYTES), 1), cores)
    batches = min([batches, *(o.max_concurrency for o in remote if o.max_concurrency)])

    fixed = PROCESS_BYTES + _INPUT_BYTES * len(layout.inputs)
    fixed += TRANSFER_BYTES if remote or remote_target else 0
    # Loaded values are held twice: as the runner delivered them, and unpickled.
    fixed += 2 * carried // batches
    routes = {}
    for group in array_groups:
        route = choose_route(group, max_memory - fixed, whole_files=False, gather=gather)
        if len(remote) > 1 and _readers_per_file(route, batches) > LIMITS.max_rereads:
            route = choose_route(group, max_memory - fixed, whole_files=True, gather=gather)
        routes[group.path] = route
    return Plan(routes, batches, fixed, carried, bool(remote))


def _new_bytes(group: ArrayGroup) -> int:
    return group.work_bytes(group.new)


def _readers_per_file(route: Route, batches: int) -> float:
    """How many batches, and so workers, would download each file."""
    group = route.group
    if route.slab or not group.concat_axes or group.file_shape is None:
        return 1
    ranges = group.touched(group.new, route.box)
    tasks = math.prod(map(len, ranges))
    return min(batches, tasks) / math.prod(len(ranges[axis]) for axis in group.concat_axes)


def _over_budget(route: Route | None, memory: int, fixed: int, max_memory: int) -> str:
    message = (
        f"A worker process would need {format_size(memory)}, and max_memory is "
        f"{format_size(max_memory)}: {format_size(fixed)} for the process itself"
    )
    if route is not None:
        array = route.group.arrays[0]
        kind = "shard" if array.shards else "chunk"
        size = format_size(math.prod(array.write_chunks) * route.group.item_bytes)
        message += (
            f", and {format_size(memory - fixed)} to write {array.path!r}, "
            f"whose {kind} of shape {array.write_chunks} takes {size}"
        )
        if route.group.workspace > (memory - fixed) // 2:
            message += (
                f". Reading or computing its values takes {format_size(route.group.workspace)}"
            )
        fixed += route.group.workspace  # Which no choice of chunks would change.
    smaller = "Choose smaller chunks or shards, or raise" if fixed < max_memory else "Raise"
    return f"{message}.\n{smaller} {more_memory(memory)} and run fewer workers per machine."


def more_memory(needed: int) -> str:
    """The option, with a round budget that is enough."""
    return f"max_memory (--max-memory {100 * math.ceil(needed / MiB / 100)}MiB)"
