"""Rechunks datasets with the writers' plan and exchange, and gives datasets in place of a store.

Output datasets of a given size are loaded. Those that are calendar periods stay lazy.
"""

import collections
import functools
import itertools
import json
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import xarray as xr

from beam_io.engine import grid
from beam_io.engine.batches import RemoteFiles
from beam_io.engine.combiner import Schema
from beam_io.engine.exchange import Exchange
from beam_io.engine.grid import ChunkIndex
from beam_io.engine.inputs import Offsets
from beam_io.engine.job import Assignment, Begun, Finish, Job
from beam_io.engine.layout import Layout, Note, Piece
from beam_io.engine.plan import Plan, Task, make_plan, memory_budget
from beam_io.engine.routes.choosing import work_bytes
from beam_io.engine.routes.route import Reader
from beam_io.engine.target import Receipt, WriteResult
from beam_io.errors import SchemaConflict, TooLarge
from beam_io.limits import LIMITS
from beam_io.netcdf.combine.pieces import DatasetPlacement
from beam_io.netcdf.combiner import DatasetCombiner
from beam_io.netcdf.compute.assembling import (
    as_opened,
    coordinate,
    cuts,
    global_attrs,
    inputs_of,
    joined_variable,
    joint_origin,
)
from beam_io.netcdf.compute.periods import Partial, Period, PeriodOffsets, Rule, Steps
from beam_io.netcdf.description import base_name
from beam_io.storage import machine
from beam_io.storage.source import Origin
from beam_io.text import count, format_size, listed
from beam_io.values import digest, item_bytes


@dataclass(frozen=True)
class Rechunking:
    """The `Operation` of `Rechunk`, which plans how the inputs are cut into output datasets."""

    combiner: DatasetCombiner
    exchange: Exchange
    max_memory: int | None
    frequencies: Mapping[str, str]
    """The pandas frequency of each dimension that is cut into calendar periods."""
    partial: Partial = "error"
    target = None

    def check(self) -> None:
        self.exchange.usable()

    def for_store(self, store: str) -> Self:
        owner = digest(self.exchange.owner, store)
        return replace(self, exchange=replace(self.exchange, owner=owner))

    def prepare(
        self, begun: Begun, schema: Schema[DatasetPlacement]
    ) -> tuple[Job, Iterable[Assignment], Finish]:
        """Decides where the output datasets start and end, and returns the job that makes them."""
        layout, placement = schema.layout, schema.placement
        along = {dim for variable in placement.variables.values() for dim in variable.axes}
        edges = {
            dim: [*range(0, size, placement.chunks[dim]), size]
            for dim, size in sorted(placement.sizes.items())
            if size
            and (placement.chunks[dim] < size or dim in along or base_name(dim) in self.frequencies)
        }
        origins: dict[str, list[Origin]] = {}
        periods: dict[str, list[Period]] = {}
        for dim in (dim for dim in edges if base_name(dim) in self.frequencies):
            periods[dim] = self._periods(dim, coordinate(schema, dim))
            edges[dim] = [0, *itertools.accumulate(period.size for period in periods[dim])]
            layout = replace(layout, notes=(*layout.notes, *_partial_period_notes(periods[dim])))
            origins[dim] = list(map(joint_origin, inputs_of(schema, [dim], edges[dim])))
        for note in layout.notes:
            note.log()
        plan = Plan({}, 1, 0, 0, False) if origins else self._plan(schema)
        exchange = replace(self.exchange, job=begun.id)
        exchange.check_room(plan.scratch_bytes)
        exchange.prepare()
        leading = _leading_path(layout, plan, math.prod(len(own) - 1 for own in edges.values()))
        first, layout = layout.inputs[0], replace(layout, inputs=(), extents=())
        method = json.loads(first.options) | {"apply": None, "apply_before_rechunk": first.token}
        job = RechunkJob(
            placement, plan, exchange, layout, edges, origins, periods, method, leading
        )
        return job, (), functools.partial(_finish, exchange)

    def _periods(self, dim: str, dates: np.ndarray) -> list[Period]:
        """Returns the calendar periods of the combined times along `dim`."""
        rule = Rule(frequency := self.frequencies[base_name(dim)])
        if (steps := Steps.of(dates)) is None:
            raise SchemaConflict(
                f"{dim!r} cannot be cut at {frequency!r}: it is not a rising series of decoded "
                "times.\nGive it a size, or a time coordinate in a step before Rechunk."
            )
        try:
            (labels, edges), lacking = steps.bins(rule), steps.lacking(rule)
        except ValueError as error:
            raise SchemaConflict(
                f"xarray cannot resample these times at {frequency!r}: {error}"
            ) from None
        found = zip(labels.tolist(), np.diff(edges).tolist(), lacking.tolist(), strict=True)
        start = steps.dropped_start(rule, self.partial)
        return [Period(dim, frequency, steps.calendar, *own, self.partial, start) for own in found]

    def _plan(self, schema: Schema[DatasetPlacement]) -> Plan:
        """Plans the exchange for loaded output datasets, and refuses any that are too large."""
        layout, sizes, chunks = schema.layout, schema.placement.sizes, schema.placement.chunks
        parts = [
            item_bytes(v.coding.decoded) * math.prod(min(chunks[d], sizes[d]) for d in v.dims)
            for v in schema.placement.variables.values()
        ]
        if (piece_bytes := sum(parts)) > LIMITS.element_bytes:
            raise TooLarge(
                f"A rechunked piece would take {format_size(piece_bytes)}, and Beam moves at most "
                f"{format_size(LIMITS.element_bytes)}.\nChoose smaller chunks."
            )
        # The plan allows for one variable. The others are held beside it, stored and decoded.
        others = 2 * (piece_bytes - max(parts, default=0))
        budget = memory_budget(self.max_memory) - others
        plan = make_plan(layout, budget, machine.cores(), gather=False)
        plan = replace(plan, overhead=plan.overhead + others)
        if self.exchange.scratch is None and not any(s.referenced for s in layout.inputs):
            # Values in the shuffle can be cut anywhere, so a first pass would only move them twice.
            plan = replace(plan, routes={p: replace(r, slab=None) for p, r in plan.routes.items()})
        plan.check_fits(self.max_memory or machine.memory_limit())
        return plan


def _leading_path(layout: Layout, plan: Plan, datasets: int) -> str | None:
    """Names the largest array, if datasets that each had a worker would download the same files."""
    routes = plan.routes.values()
    if not routes or any(route.slab for route in routes):
        return None
    group = max((route.group for route in routes), key=work_bytes)
    return group.path if RemoteFiles.of(layout).are_too_few_for(datasets, group) else None


def _partial_period_notes(periods: Sequence[Period]) -> Iterator[Note]:
    """Yields a note on the periods that lack steps, or refuses if dropping them leaves none."""
    if not (partial := [period for period in periods if period.lacks_steps]):
        return
    first = partial[0]
    which = f"{count(len(partial), 'period')} of {first.frequency!r} along {first.dim!r}"
    names = listed(period.name for period in partial)
    if first.partial != "drop":
        yield Note(f"The files only partly cover {which}: {names}.", first.partial == "keep")
    elif len(partial) < len(periods):
        yield Note(f"Left out {which} that the files only partly cover: {names}.")
    else:
        raise SchemaConflict(
            f"No period is left: the files only partly cover {which}, {names}.\nAdd the files that "
            'are missing, or use partial="keep".'
        )


def _finish(exchange: Exchange, _: Iterable[Receipt]) -> Iterable[WriteResult]:
    exchange.remove()
    return ()


@dataclass(frozen=True)
class RechunkJob(Job):
    """The job that sends pieces to the output datasets, and assembles those.

    Every dataset holds every variable, so one that lacks a dimension is repeated along it.
    """

    placement: DatasetPlacement
    layout: Layout
    edges: Mapping[str, Sequence[int]]
    """The borders of the output datasets, along dimensions that are cut or concatenated."""
    origins: Mapping[str, Sequence[Origin]] = field(default_factory=dict)
    """The origin of each period, along dimensions that are cut at periods."""
    periods: Mapping[str, Sequence[Period]] = field(default_factory=dict)
    method: Mapping[str, Any] = field(default_factory=dict)
    """The options that made the inputs, which the output datasets pass on to the manifest."""
    leading: str | None = None
    """The array by whose tasks the datasets find their batches. With None, each is a batch."""

    def assign(self, piece: Piece) -> Iterator[Assignment]:
        """Sends a piece to a first-pass task if its array has slabs, and else to its datasets."""
        route = self.plan.routes.get(piece.path)
        return super().assign(piece) if route and route.slab else self._to_datasets(piece)

    def _to_datasets(self, piece: Piece) -> Iterator[Assignment]:
        """Cuts a piece at the edges, and assigns the parts to the datasets that are kept."""
        dims = self._dims(piece.path)
        spans = dict(zip(dims, piece.region, strict=True))
        each = (cuts(edges, spans.get(dim, (0, edges[-1]))) for dim, edges in self.edges.items())
        for chosen in itertools.product(*each) if grid.volume(piece.region) else ():
            inside = spans | {dim: span for dim, (_, span) in zip(self.edges, chosen, strict=True)}
            region, index = tuple(inside[dim] for dim in dims), tuple(i for i, _ in chosen)
            if not any(p.lacks_steps and p.partial == "drop" for p in self._periods_at(index)):
                values = piece.values.cut(grid.relative(region, piece.region))
                task = Task(piece.path, index, stage=2)
                yield Assignment(self._batch(index), task, Piece(piece.path, region, values))

    def _dims(self, path: str) -> Sequence[str]:
        return next(own.dims for own in self.placement.variables.values() if own.path == path)

    def _batch(self, index: ChunkIndex) -> Hashable:
        if self.leading is None:
            return index
        starts = {dim: self.edges[dim][at] for dim, at in zip(self.edges, index, strict=True)}
        sides = zip(self._dims(self.leading), self.plan.routes[self.leading].box, strict=True)
        return self.plan.batch(Task(self.leading, tuple(starts.get(d, 0) // n for d, n in sides)))

    def _periods_at(self, index: ChunkIndex) -> tuple[Period, ...]:
        at = zip(self.edges, index, strict=True)
        return tuple(self.periods[dim][i] for dim, i in at if dim in self.periods)

    def run(self, batch: Iterable[Assignment]) -> Iterator[Assignment | tuple[Offsets, xr.Dataset]]:
        """Sends on the slabs of first-pass tasks, and yields the datasets of the other tasks."""
        datasets: dict[ChunkIndex, dict[str, list[Piece]]] = collections.defaultdict(dict)
        with self.working_on(batch) as (work, read):
            for task, pieces in work.items():
                if task.stage == 1:
                    yield from self._to_datasets(self.send_slab(task, pieces, read))
                else:
                    datasets[task.at][task.path] = pieces
            for index, found in datasets.items():
                yield self._assemble(index, found, read)

    def _assemble(
        self, index: ChunkIndex, pieces: dict[str, list[Piece]], read: Reader
    ) -> tuple[Offsets, xr.Dataset]:
        """Builds the output dataset at `index` from its pieces, and returns it with its key."""
        at = dict(zip(self.edges, index, strict=True))
        spans = {dim: (0, size) for dim, size in self.placement.sizes.items()}
        spans |= {dim: (self.edges[dim][i], self.edges[dim][i + 1]) for dim, i in at.items()}
        origin = next((origins[at[dim]] for dim, origins in self.origins.items()), None)
        variables = {}
        for name, placed in self.placement.variables.items():
            region = tuple(spans[dim] for dim in placed.dims)
            found = pieces.get(placed.path, [])
            variables[name] = joined_variable(
                self.layout, placed, region, found, read, bool(origin)
            )
        attrs, coordinates = global_attrs(self.layout.groups), self.placement.coordinates
        dataset = xr.Dataset(variables, attrs=attrs).set_coords(sorted(coordinates))
        as_opened(dataset, origin, self.layout.notes, self.method)
        starts, periods = tuple((dim, spans[dim][0]) for dim in at), self._periods_at(index)
        return PeriodOffsets(starts, periods) if periods else Offsets(starts), dataset
