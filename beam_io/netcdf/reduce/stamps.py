"""Refuses steps that are stamped when they end, and so would count towards the wrong group.

CESM stamps December's mean with 1 January. Only the bounds show that, and the planner reads no
values. So it chooses the steps to look at, and their bounds are read as they are placed, before
any task has read a field.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from beam_io import events
from beam_io.engine import grid
from beam_io.engine.combiner import Findings
from beam_io.engine.layout import Piece
from beam_io.netcdf.cf import times
from beam_io.netcdf.combine.pieces import DatasetPlacement, StoreVariable
from beam_io.netcdf.compute.periods import Rule, Steps
from beam_io.netcdf.reduce.grouping import Grouping, around
from beam_io.netcdf.reduce.request import Request


@dataclass(frozen=True)
class StampCheck:
    """A step whose time is the very start of its group, so that it must not end there."""

    bounds: StoreVariable
    position: int
    tick: int
    what: str
    remedy: str
    accept: Collection[str]

    @classmethod
    def all_of(
        cls,
        placement: DatasetPlacement,
        step_bounds: Mapping[str, str],
        grouping: Grouping,
        request: Request,
        accept: Collection[str],
    ) -> Iterator[Self]:
        """Yields checks of the first and the last such step, as an archive may change its ways."""
        if (steps := grouping.steps) is None or not step_bounds:
            return
        if not (found := _at_starts(steps, request.rule, request.cycle)).size:
            return
        closed = "Move"
        if request.rule and not _at_starts(steps, request.rule._replace(closed="right")).size:
            closed = 'Give closed="right" (--closed right), or move'
        for dim, name in step_bounds.items():
            bounds = placement.variables[name]
            middles = f"ds[{name!r}].mean({bounds.dims[1]!r})"
            remedy = (
                f"{closed} the times to their middles in an Apply (--apply) before Reduce: "
                f"ds.assign_coords({dim}=ds[{dim!r}].copy(data={middles}))."
            )
            for at in sorted({*found[[0, -1]].tolist()}):
                tick = int(steps.ticks[at])
                what = (
                    f"{name!r} shows that the step of {times.describe_step(tick, steps.calendar)} "
                    f"is stamped when it ends, so {request.by!r} would count it towards the period "
                    "after its own."
                )
                yield cls(bounds, at, tick, what, remedy, accept)

    def run(self, piece: Piece) -> None:
        """Reads the step's bounds, if the piece has them, and refuses a step that ends there."""
        region = (self.position, self.position + 1), (0, 2)
        if piece.path != self.bounds.path or grid.intersect(piece.region, region) != region:
            return
        (raw,) = piece.values.cut(grid.relative(region, piece.region)).read()
        ends = times.ticks(self.bounds.coding.decode(raw)).microseconds()
        if times.NAT < ends.min() < ends.max() == self.tick:
            findings = Findings(self.accept)
            findings.conflict(self.what, self.remedy, "end-stamps")
            findings.raise_conflicts()
            events.warn(findings.notes[0].text)


def _at_starts(steps: Steps, rule: Rule | None, cycle: str | None = None) -> np.ndarray:
    """Returns the positions of the steps whose times are the starts of their groups.

    An hour of the day is as often named by its end as by its start, so either will do for it.
    """
    if rule:
        _, bounds, codes = steps.periods(rule)
        return np.flatnonzero(bounds[codes, 0] == steps.ticks)
    if cycle and cycle != "hour":
        return np.flatnonzero(around(steps, cycle)[:, 0] == steps.ticks)
    return np.zeros(0, int)
