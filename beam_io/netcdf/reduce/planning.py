"""Plans a reduction: what becomes of each variable, which periods are needed, and the tasks."""

import collections
import itertools
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from beam_io import events
from beam_io.engine.combiner import Findings, Schema
from beam_io.engine.exchange import Exchange
from beam_io.engine.inputs import Input
from beam_io.engine.job import Assignment, Begun, Finish, Job
from beam_io.engine.later_writers import LaterWriters
from beam_io.engine.layout import Note
from beam_io.engine.plan import make_plan, memory_budget
from beam_io.engine.target import Receipt, WriteResult
from beam_io.limits import LIMITS
from beam_io.netcdf.combine.pieces import DatasetPlacement, StoreVariable
from beam_io.netcdf.combiner import DatasetCombiner
from beam_io.netcdf.compute import assembling
from beam_io.netcdf.compute.combining import Combining
from beam_io.netcdf.inheritance.cf_links import BOUNDS, in_group_of
from beam_io.netcdf.reduce.fields import Field, Tallier
from beam_io.netcdf.reduce.grouping import LEFT_OUT, Grouping, group_steps
from beam_io.netcdf.reduce.request import Request
from beam_io.netcdf.reduce.results import Results
from beam_io.netcdf.reduce.stamps import StampCheck
from beam_io.netcdf.reduce.static import StaticJob, is_static
from beam_io.netcdf.reduce.statistics import Statistics
from beam_io.netcdf.reduce.tasks import ReduceJob
from beam_io.netcdf.reduce.tiling import Tiling
from beam_io.netcdf.reduce.unsupplied import Unsupplied
from beam_io.storage import absent_chunks, machine
from beam_io.storage.source import Origin
from beam_io.text import listed

_NOTHING = Origin("an empty period", "0")
_DECODED_BYTES = 32
"""What decoding a value and choosing its step may take, beside the stored number."""


@dataclass(frozen=True)
class Reducing:
    """The `Operation` of `Reduce`."""

    combiner: DatasetCombiner
    request: Request
    max_memory: int | None
    writers: LaterWriters
    is_alone: bool = True
    """Whether its store is the job's only one, so that files without times are a mistake."""
    target = None

    @property
    def exchange(self) -> Exchange:
        return Exchange() if self.writers.only_plan else self.writers.exchange

    def check(self) -> None:
        if not self.exchange.by_default:
            self.exchange.usable()

    def for_store(self, store: str) -> Self:
        return replace(self, writers=self.writers.for_store(store), is_alone=False)

    def prepare(
        self, begun: Begun, schema: Schema[DatasetPlacement]
    ) -> tuple[Job, Iterable[Assignment], Finish]:
        """Groups the steps, and returns the job that reduces those of each group."""
        request, layout, findings = self.request, schema.layout, Findings()
        if not self.is_alone and is_static(schema, request):
            note = Note("The files have no times, so Reduce leaves them as they are.")
            schema = replace(schema, layout=replace(layout, notes=(*layout.notes, note)))
            own, *_ = Combining(self.combiner, self.max_memory).prepare(begun, schema)
            return StaticJob(own.placement, own.plan, own.exchange, own, request), (), self._finish
        grouping = group_steps(schema, request, findings)
        inputs = _inputs(schema, grouping)
        origins = [assembling.joint_origin(own) if own else _NOTHING for own in inputs]
        deferred = np.full(grouping.labels.size, self.writers.only_plan)
        if request.rule:
            deferred |= np.fromiter(map(self.writers.stored(), origins), bool)

        budget = memory_budget(self.max_memory)
        plan = make_plan(layout, budget, machine.cores(), gather=False)
        bounds = dict(_step_bounds(schema, grouping))
        fields = {
            placed.path: _field(schema, name, grouping, request, deferred, plan.remote)
            for name, placed in _reducible(schema, grouping, request, bounds, findings)
        }
        most = max(field.memory for field in fields.values())
        plan = replace(plan, routes={}, overhead=plan.overhead + most)
        plan.check_fits(self.max_memory or machine.memory_limit())

        first, variables = layout.inputs[0], schema.placement.variables
        results = Results(
            request,
            grouping,
            schema.placement,
            replace(layout, inputs=(), extents=(), notes=(*layout.notes, *findings.notes)),
            fields,
            [name for name, v in variables.items() if set(v.dims).isdisjoint(grouping.dims)],
            bounds,
            origins,
            [_files(own, request) for own in inputs],
            json.loads(first.options) | request.options() | {"token": first.token},
            self.writers.only_plan,
        )
        _check_names(results, findings)
        for note in results.layout.notes:
            note.log()

        step = sum(math.prod(field.tiling.cells) * field.item_bytes for field in fields.values())
        events.expect("Reducing", step * int(grouping.sizes[~deferred].sum()))
        exchange = self._exchange_for(sum(field.sent_bytes(deferred) for field in fields.values()))
        # Without a writer, nothing tells when results are no longer needed.
        keeps = exchange if self.writers.writers else Exchange()
        placement, accept = schema.placement, self.combiner.options.accept
        stamps = tuple(StampCheck.all_of(placement, bounds, grouping, request, accept))
        job = ReduceJob(placement, plan, self.exchange, results, deferred, exchange, keeps, stamps)
        return job, job.bundles(), self._finish

    def _exchange_for(self, size: int) -> Exchange:
        """Returns the exchange for results of so many bytes, which has scratch if they are many."""
        exchange = self.exchange.usable() if size > LIMITS.shuffled_bytes else Exchange()
        exchange.check_room(size)
        return exchange

    def _finish(self, receipts: Iterable[Receipt]) -> Iterable[WriteResult]:
        for text in absent_chunks.described(Receipt.total(receipts).absent):
            events.warn(text)
        if not self.writers.writers:
            self.exchange.remove()
        return ()


def _inputs(schema: Schema[DatasetPlacement], grouping: Grouping) -> list[Sequence[Input]]:
    """Lists for each dataset the inputs that have its steps."""
    if grouping.ranges is None:
        return [schema.layout.inputs]
    edges = np.unique([0, *grouping.ranges.flat, grouping.codes.size]).tolist()
    inputs = dict(zip(edges, assembling.inputs_of(schema, grouping.dims, edges), strict=False))
    return [inputs[start] if start < stop else [] for start, stop in grouping.ranges.tolist()]


def _files(inputs: Sequence[Input], request: Request) -> tuple[Origin, ...]:
    """Returns the files behind a dataset. A combined archive's are not repeated for each period."""
    each = ((source.origin,) if request.rule else source.files for source in inputs)
    return tuple(dict.fromkeys(itertools.chain.from_iterable(each)))


def _step_bounds(schema: Schema[DatasetPlacement], grouping: Grouping) -> Iterator[tuple[str, str]]:
    """Yields each dimension whose times have bounds, with the name of those."""
    variables = schema.placement.variables
    for dim in grouping.dims if grouping.steps else ():
        attrs = assembling.own_attrs(schema.layout, variables[dim]) if dim in variables else {}
        for name in (in_group_of(dim, str(attrs[key])) for key in BOUNDS if key in attrs):
            own = variables.get(name)
            if (
                own
                and own.coding.kind == "time"
                and own.dims[:1] == (dim,)
                and own.shape[1:] == (2,)
            ):
                yield dim, name


def _reducible(
    schema: Schema[DatasetPlacement],
    grouping: Grouping,
    request: Request,
    bounds: Mapping[str, str],
    findings: Findings,
) -> list[tuple[str, StoreVariable]]:
    """Lists the variables that are reduced, and warns of the others that run along the axis."""
    variables, found, left_out = schema.placement.variables, [], []
    attrs = {name: assembling.own_attrs(schema.layout, v) for name, v in variables.items()}
    support = {in_group_of(n, str(own[k])) for n, own in attrs.items() for k in BOUNDS if k in own}
    for name, placed in variables.items():
        along = [dim for dim in placed.dims if dim in grouping.dims]
        if not along or name in grouping.dims or name in bounds.values():
            continue
        kind = np.dtype(placed.coding.decoded).kind
        has_all = kind in "biuf" or (kind in "Mm" and {"sum", "std"}.isdisjoint(request.hows))
        if has_all and len(along) == 1 and name not in support | schema.placement.coordinates:
            found.append((name, placed))
        else:
            left_out.append(name)
    dim, hows = grouping.dims[0], " and ".join(request.hows)
    if left_out:
        findings.warn(f"Left out {listed(map(repr, left_out), 20)}: no {hows} along {dim!r}.")
    if not found:
        findings.conflict(
            f"No data variable has numbers along {dim!r}, so there is no {hows} to take.",
            "Reduce along a dimension that the data has, or keep more variables.",
        )
    findings.raise_conflicts()
    return found


def _field(
    schema: Schema[DatasetPlacement],
    name: str,
    grouping: Grouping,
    request: Request,
    deferred: np.ndarray,
    remote: bool,
) -> Field:
    """Plans the tasks of one variable."""
    placed = schema.placement.variables[name]
    group, codes = assembling.array_group(schema.layout, placed), grouping.codes
    axis = next(axis for axis, dim in enumerate(placed.dims) if dim in grouping.dims)
    statistics = Statistics(request.hows, np.dtype(placed.coding.decoded), not grouping.sizes.all())
    chunks = group.source_chunks or placed.shape
    tiling = Tiling.of(placed, axis, chunks, grouping, statistics.cell_bytes, remote)
    sharers = np.zeros(grouping.labels.size, "i4")
    for start, stop in itertools.pairwise(tiling.spans):
        sharers[np.setdiff1d(codes[start:stop], LEFT_OUT)] += 1
    read = np.r_[0, np.cumsum((codes != LEFT_OUT) & ~deferred[codes])][tiling.spans]
    block = tiling.area * int(np.diff(tiling.blocks).max())
    each = placed.item_bytes * (2 + group.copies) + _DECODED_BYTES * placed.coding.packed
    workspace = group.workspace + math.ceil(block * each)
    tallier = Tallier(placed.coding, axis, statistics)
    unsupplied = Unsupplied.of(placed, axis, codes, grouping.labels.size)
    return Field(name, tallier, tiling, sharers, read / max(read[-1], 1), workspace, unsupplied)


def _check_names(results: Results, findings: Findings) -> None:
    """Refuses results that would take the name of another variable or of a dimension."""
    others = {*results.static, *results.placement.sizes}
    names = collections.Counter([*others, *results.own_names()])
    if taken := [name for name, uses in names.items() if uses > 1]:
        findings.conflict(
            f"The results would be named {listed(map(repr, taken))}, which the files use already.",
            "Rename that in a step before Reduce (--rename), or leave it out.",
        )
    findings.raise_conflicts()
