"""A concat dimension of the store, and where each file's steps land on it."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from beam_io.cached import cached_property
from beam_io.manifest.sources import Extent
from beam_io.netcdf.cf import times
from beam_io.netcdf.cf.cadence import Cadence
from beam_io.netcdf.combine.overlaps import Clash
from beam_io.netcdf.description import Variable, base_name


class Run(NamedTuple):
    """Consecutive steps of a file that land on consecutive steps of the store."""

    source: int
    target: int
    length: int

    @property
    def slot(self) -> "Run":
        """The steps of the store that it takes, wherever they lie in its file."""
        return Run(0, self.target, self.length) if self.source else self


@dataclass(frozen=True, eq=False)
class Axis:
    """One dimension along which the store grows, with the place of every file on it."""

    dim: str
    name: str
    """The name of the concat dimension that it is, or that it goes with."""
    size: int
    runs: Sequence[tuple[Run, ...] | None]
    """Each file's runs. None where a file has no such dimension, and so holds for every step."""
    stacked: bool
    """Whether the files lack the dimension, so that each is one step of it."""
    coordinate: Variable | None
    steps: np.ndarray | None = None
    """The coordinate's values, where it orders the files."""
    calendar: str | None = None
    clashes: Sequence[Clash] = ()
    """The overlaps between files that the `overlap` option forbids."""
    extents: Iterable[Extent | None] = ()
    """What the manifest records of each file's steps. Only the last concat dimension has them."""
    stored: int = 0
    """The number of steps, from the first, that stay where a continued store has them."""
    origins: np.ndarray | None = None
    """For each step, where the store has its values, or -1. None if they are just the `stored`."""
    filled: Sequence[tuple[int, int]] = ()
    """The stretches that stand for absent steps: no file has them, and none ever had."""
    cadence: Cadence | None = None
    """The rule that labels the `filled` steps."""

    @property
    def added(self) -> int:
        return self.size - self.stored

    def stored_at(self) -> np.ndarray:
        """Returns for each step where the store has its values, or -1 if it has none."""
        if self.origins is not None:
            return self.origins
        return np.concatenate([np.arange(self.stored), np.full(self.added, -1)])

    @cached_property
    def in_store(self) -> np.ndarray:
        """A mask of the steps whose values the store has from some file."""
        return mask_of([(0, self.stored)], self.size) if self.origins is None else self.origins >= 0

    @cached_property
    def slots(self) -> list[Run]:
        """The places of the files along an outer axis, and the stretches between those."""
        runs = {run.slot for own in self.runs for run in own or ()}
        free = ~mask_of(((run.target, run.target + run.length) for run in runs), self.size)
        return sorted([*runs, *(Run(0, a, b - a) for a, b in stretches(free))])

    def run_at(self, slot: Run, i: int) -> Run:
        """Returns the run of file number `i` that takes a slot."""
        return next((run for run in self.runs[i] or () if run.target == slot.target), slot)

    def is_dated_by(self, variable: Variable) -> bool:
        """Whether the variable gives times that go with the filled steps, as their bounds do."""
        if not self.filled or self.coordinate is None or self.has_coordinate(variable.name):
            return False
        if base_name(variable.name) == self.coordinate.attr("bounds"):
            return variable.coding.kind == self.coordinate.coding.kind
        return variable.role != "data" and variable.coding.kind == "time" and bool(self.calendar)

    def has_coordinate(self, name: str) -> bool:
        return self.coordinate is not None and self.coordinate.name == name

    def label(self, at: int) -> str:
        """Describes the step at a position, for a message."""
        if self.steps is None:
            return f"position {at}"
        return times.describe_step(self.steps[at], self.calendar)

    def start(self, i: int) -> int:
        """Returns the position of the first step of file number `i`."""
        return runs[0].target if (runs := self.runs[i]) else 0

    @cached_property
    def longest_run(self) -> int:
        return max((run.length for runs in self.runs for run in runs or ()), default=1)


def stretches(mask: np.ndarray) -> list[tuple[int, int]]:
    """Returns the start and the stop of each stretch of True."""
    padded = np.concatenate(([False], mask, [False]))
    edges = np.flatnonzero(padded[1:] != padded[:-1]).tolist()
    return list(zip(edges[::2], edges[1::2], strict=True))


def mask_of(spans: Iterable[tuple[int, int]], size: int) -> np.ndarray:
    """Returns a mask that is True from each start up to its stop."""
    mask = np.zeros(size, bool)
    for start, stop in spans:
        mask[start:stop] = True
    return mask


def runs_of(steps: np.ndarray, kept: np.ndarray | None, axis: np.ndarray) -> tuple[Run, ...]:
    """Finds a file's steps among those of the axis. With a mask, `steps` are the kept ones."""
    if not (count := len(steps)):
        return ()
    start = int(axis.searchsorted(steps[0]))
    if kept is None and axis[start + count - 1] == steps[-1]:
        return (Run(0, start, count),)
    sources = np.arange(count) if kept is None else np.flatnonzero(kept)
    targets = axis.searchsorted(steps)
    breaks = np.flatnonzero((np.diff(sources) != 1) | (np.diff(targets) != 1)) + 1
    edges = [0, *breaks.tolist(), count]
    return tuple(Run(int(sources[a]), int(targets[a]), b - a) for a, b in itertools.pairwise(edges))
