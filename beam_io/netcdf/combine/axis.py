"""A concat dimension of the store, and where each file's steps land on it."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from beam_io.cached import cached_property
from beam_io.manifest.sources import Extent
from beam_io.netcdf.cf import times
from beam_io.netcdf.combine.overlaps import Clash
from beam_io.netcdf.description import Variable


class Run(NamedTuple):
    """Consecutive steps of a file that land on consecutive steps of the store."""

    source: int
    target: int
    length: int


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
    """The number of steps that a continued store has already, with which the axis begins."""

    @property
    def added(self) -> int:
        return self.size - self.stored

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
