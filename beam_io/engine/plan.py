"""The plan: which task writes which objects, in which batch, and what that will cost."""

import bisect
import math
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from beam_io.engine import grid
from beam_io.engine.batches import RemoteFiles, Sharing, steps_before
from beam_io.engine.grid import ChunkIndex, Region
from beam_io.engine.layout import Layout
from beam_io.engine.routes.choosing import choose_route, work_bytes
from beam_io.engine.routes.route import Route, Stage
from beam_io.errors import TooLarge
from beam_io.limits import LIMITS
from beam_io.storage import machine
from beam_io.text import MiB, format_size
from beam_io.values import JSON

PROCESS_BYTES = 340 * MiB
"""What a worker process holds before any array: Python, Beam, xarray, anndata and h5py."""
TRANSFER_BYTES = 96 * MiB
"""The allowance for downloads and uploads in flight, when sources or the target are remote."""
BATCH_BYTES = 64 * MiB
_INPUT_BYTES = 2000
"""What each worker keeps about each input."""


class Task(NamedTuple):
    """Names the task that fills the box `at` of the array group at `path`, in one of two passes."""

    path: str
    at: ChunkIndex
    stage: Stage = 1


@dataclass(frozen=True)
class Plan:
    """The routes of a job's array groups, and how their tasks are shared among workers."""

    routes: Mapping[str, Route]
    """The route of each array group that has something to write, by its path."""
    batches: int
    """The number of batches. Tasks that read the same files share one, and run on one worker."""
    overhead: int
    """What a worker process holds before its first task."""
    carried: int
    """The bytes of loaded values that all inputs together send through the exchange."""
    remote: bool
    """Whether workers download what they read."""
    sharing: Sharing = field(default_factory=Sharing)

    def tasks(self, *stages: Stage) -> Iterator[Task]:
        for stage in stages or (1, 2):
            for path, route in self.routes.items():
                if stage in route.stages:
                    footprint = route.group.footprint
                    boxes = footprint.boxes(footprint.bounds, route.box_in(stage))
                    yield from (Task(path, index, stage) for index in boxes)

    def region(self, task: Task) -> Region:
        return self.routes[task.path].region(task.at, task.stage)

    def _rank(self, task: Task) -> tuple[int, int]:
        """Gives the task's index in the order of the files, and the number of its route's tasks."""
        route = self.routes[task.path]
        ranges, leading = route.first_boxes, route.group.concat_axes
        index, total = 0, 1
        for axis in (*leading, *(axis for axis in range(len(ranges)) if axis not in leading)):
            index = index * len(ranges[axis]) + bisect.bisect_left(ranges[axis], task.at[axis])
            total *= len(ranges[axis])
        return index, total

    def position(self, task: Task) -> float:
        """Tells how far into the archive a first-pass task lies, from 0 to 1."""
        index, total = self._rank(task)
        return index / total

    def batch(self, task: Task) -> int:
        """Gives the number of a first-pass task's batch, which follows from its position."""
        route, sharing = self.routes[task.path], self.sharing
        if task.path in sharing.together:
            return 0
        if sharing.edges and route.group.concat_axes:
            before, total = steps_before(route, task.at)
            return bisect.bisect_right(sharing.edges, before * sharing.steps // total)
        index, total = self._rank(task)
        # Arrays with few tasks would all land in the same batches. That is slower, unless it
        # saves each of several workers downloading the same files.
        spread = total < self.batches and (not self.remote or task.path in sharing.apart)
        shift = zlib.crc32(task.path.encode()) % self.batches if spread else 0
        return (index * self.batches + shift) // total

    def workers(self, stage: Stage) -> int:
        """Counts the workers that a pass can keep busy. Each task of the second is a batch."""
        if stage == 2:
            return sum(1 for _ in self.tasks(2))
        busy = set()
        for task in self.tasks(1):
            busy.add(self.batch(task))
            if len(busy) == self.batches:
                break
        return len(busy)

    def task_bytes(self, task: Task) -> int:
        return self.routes[task.path].work_bytes(self.region(task))

    def work_bytes(self, without: Iterable[Task] = ()) -> int:
        """Measures the work of all tasks in both passes, but for those in `without`."""
        total = sum(len(route.stages) * work_bytes(route.group) for route in self.routes.values())
        return total - sum(map(self.task_bytes, without))

    @property
    def needs_scratch(self) -> bool:
        return any(route.slab or route.summarised for route in self.routes.values())

    @property
    def scratch_bytes(self) -> int:
        return sum(work_bytes(route.group) for route in self.routes.values() if route.slab)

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
        """Describes the plan as JSON, for people. `commit` is the transaction's `commit_bytes`."""
        origins = layout.files
        downloads = all(route.copies_values for route in self.routes.values())
        remote = [origin.size or 0 for origin in origins if origin.remote and downloads]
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
            "workers": [self.workers(1), self.workers(2)],
            "memory_per_worker": max(self.memory, PROCESS_BYTES + max(planning, commit)),
            "download_bytes": max(sum(remote) - sum(own.unfetched for own in layout.inputs), 0),
            "staging_bytes_per_worker": max(remote, default=0),
            "scratch_bytes": self.scratch_bytes,
        }


def memory_budget(max_memory: int | None) -> int:
    """Gives the bytes that a worker process may use. The default is one core's share."""
    return min(max_memory or machine.memory_share(), machine.memory_limit())


def check_loadable(name: str, size: int) -> None:
    """Refuses a file that takes too many bytes for `materialize="memory"`."""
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
    """Makes a plan that fits `max_memory`, if any does. Without `gather`, a task is one chunk."""
    array_groups = layout.to_write
    total = sum(map(work_bytes, array_groups))
    carried = sum(source.carried for source in layout.inputs)
    remote = [o for s in layout.inputs if s.referenced for o in s.files if o.remote]

    # A task that holds a file in memory leaves it to the next, so many should share a worker.
    held = (g.workspace for g in array_groups if g.computed and g.workspace > 3 * BATCH_BYTES)
    batches = grid.ceil_div(
        total, 4 * max(held, default=0) or min(BATCH_BYTES, LIMITS.remote_batch_bytes)
    )
    if files := RemoteFiles.of(layout):
        batches = min(batches, files.wanted(total))
    least = grid.round_up(max(grid.ceil_div(carried, BATCH_BYTES), 1), cores)
    most = min((o.max_concurrency for o in remote if o.max_concurrency), default=sys.maxsize)
    least, batches = min(least, most), min(grid.round_up(max(batches, least), cores), most)

    fixed = PROCESS_BYTES + _INPUT_BYTES * len(layout.inputs)
    fixed += TRANSFER_BYTES if remote or remote_target else 0
    # Loaded values are held twice: as the runner delivered them, and unpickled.
    budget = max_memory - fixed - 2 * carried // (least if files else batches)
    summarised = {group.derivation.path for group in layout.array_groups if group.derivation}
    routes = {}
    for group in array_groups:
        route = choose_route(group, budget, whole_files=False, gather=gather)
        readers = _readers_per_file(route, batches) if len(files) > 1 else 1
        if readers > LIMITS.max_rereads and not files.are_cheap_to_share(readers):
            route = choose_route(group, budget, whole_files=True, gather=gather)
        if files and gather:
            route = files.within_files(route)
        routes[group.path] = replace(route, summarised=group.path in summarised)
    sharing = Sharing()
    if files:
        batches, sharing = files.share(list(routes.values()), least, batches, cores, gather)
    return Plan(routes, batches, fixed + 2 * carried // batches, carried, bool(remote), sharing)


def _readers_per_file(route: Route, batches: int) -> float:
    """Estimates how many batches, and so workers, would download each file."""
    group = route.group
    if route.slab or not group.concat_axes or group.file_shape is None:
        return 1
    ranges = route.first_boxes
    tasks = math.prod(map(len, ranges))
    return min(batches, tasks) / math.prod(len(ranges[axis]) for axis in group.concat_axes)


def _over_budget(route: Route | None, memory: int, fixed: int, max_memory: int) -> str:
    """Words the refusal of a plan, whose largest task is on `route`."""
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
    """Names the option for a message, with a round budget that is enough."""
    return f"max_memory (--max-memory {100 * math.ceil(needed / MiB / 100)}MiB)"
