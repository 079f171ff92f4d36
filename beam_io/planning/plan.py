"""The plan: which task writes which objects, in which batch, and what that will cost."""

import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from beam_io.errors import TooLarge
from beam_io.planning import grid
from beam_io.planning.grid import Cell
from beam_io.planning.layout import Family, Layout, Piece
from beam_io.planning.routes import MAX_REREADS, Route, choose_route
from beam_io.text import GiB, MiB, format_size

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
    family: str
    cell: Cell
    late: bool = False
    """Runs in the second pass."""


@dataclass(frozen=True)
class Plan:
    layout: Layout
    routes: Mapping[str, Route]
    """By family, for those that have something to write."""
    batches: int
    """Tasks that read the same files share a batch, and a batch runs on one worker."""
    memory: int
    """The projected peak of one worker process."""
    budget: int
    remote: bool
    """Workers download what they read."""

    def tasks(self, late: bool) -> Iterator[Task]:
        for path, route in self.routes.items():
            if route.late if late else route.family.derivation is None:
                for cell in grid.cells(route.family.new, route.box if late else route.first_box):
                    yield Task(path, cell, late)

    def split(self, piece: Piece) -> Iterator[tuple[Task, Piece]]:
        """The piece cut along the borders of first-pass tasks."""
        if grid.volume(piece.region) == 0:
            return
        for cell, part in grid.split(piece.region, self.routes[piece.family].first_box):
            payload = piece.payload
            if part != piece.region:
                payload = payload.cut(grid.relative(part, piece.region))
            yield Task(piece.family, cell), Piece(piece.family, part, payload)

    def _rank(self, task: Task) -> tuple[int, int]:
        """The task's index in the order in which files follow each other, and the task count."""
        route = self.routes[task.family]
        ranges, lead = grid.cell_ranges(route.family.new, route.first_box), route.family.lead
        index, total = 0, 1
        for axis in (*lead, *(axis for axis in range(len(ranges)) if axis not in lead)):
            index = index * len(ranges[axis]) + task.cell[axis] - ranges[axis].start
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
        shift = zlib.crc32(task.family.encode()) % self.batches if spread else 0
        return (index * self.batches + shift) // total

    def task_bytes(self, task: Task) -> int:
        route = self.routes[task.family]
        region = route.region(task.cell, route.box if task.late else route.first_box)
        return grid.volume(region) * route.family.item_bytes

    @property
    def scratch_bytes(self) -> int:
        return sum(_new_bytes(route.family) for route in self.routes.values() if route.slab)

    def summary(self) -> dict[str, Any]:
        """The plan as JSON, for people to read."""
        origins = [source.origin for source in self.layout.inputs]
        remote = [origin.size or 0 for origin in origins if origin.remote]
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
                for array in self.layout.arrays
            ],
            "tasks": sum(1 for late in (False, True) for _ in self.tasks(late)),
            "memory_per_worker": self.memory,
            "max_memory": self.budget,
            "download_bytes": sum(remote),
            "staging_bytes_per_worker": max(remote, default=0),
            "scratch_bytes": self.scratch_bytes,
            "notes": [str(note) for note in self.layout.notes],
        }


def make_plan(layout: Layout, max_memory: int, cores: int, remote_target: bool = False) -> Plan:
    families = [f for f in layout.families if not f.unchanged and grid.volume(f.new)]
    total = sum(map(_new_bytes, families))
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
    for family in families:
        route = choose_route(family, max_memory - fixed)
        if len(remote) > 1 and _readers_per_file(route, batches) > MAX_REREADS:
            route = choose_route(family, max_memory - fixed, whole_files=True)
        routes[family.path] = route

    def task_memory(route: Route) -> int:
        loaded = math.prod(map(min, route.first_box, route.family.shape)) * route.family.item_bytes
        return route.memory + 2 * min(loaded, carried)

    largest = max(routes.values(), key=task_memory, default=None)
    memory = fixed + (task_memory(largest) if largest else 0)
    if memory > max_memory:
        raise TooLarge(_over_budget(largest, memory, fixed, max_memory))
    return Plan(layout, routes, batches, memory, max_memory, bool(remote))


def _new_bytes(family: Family) -> int:
    return grid.volume(family.new) * family.item_bytes


def _readers_per_file(route: Route, batches: int) -> float:
    """How many batches, and so workers, would download each file."""
    family = route.family
    if route.slab or not family.lead or family.file_shape is None:
        return 1
    ranges = grid.cell_ranges(family.new, route.box)
    tasks = math.prod(map(len, ranges))
    return min(batches, tasks) / math.prod(len(ranges[axis]) for axis in family.lead)


def _over_budget(route: Route | None, memory: int, fixed: int, max_memory: int) -> str:
    message = (
        f"A worker process would need {format_size(memory)}, and max_memory is "
        f"{format_size(max_memory)}: {format_size(fixed)} for the process itself"
    )
    if route is not None:
        array = route.family.arrays[0]
        kind = "shard" if array.shards else "chunk"
        size = format_size(math.prod(array.unit) * route.family.item_bytes)
        message += (
            f", and {format_size(memory - fixed)} to write {array.path!r}, "
            f"whose {kind} of shape {array.unit} takes {size}"
        )
    smaller = "Choose smaller chunks or shards, or raise" if fixed < max_memory else "Raise"
    return f"{message}.\n{smaller} max_memory (--max-memory) and run fewer workers per machine."
