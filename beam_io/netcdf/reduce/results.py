"""Assembles the datasets that `Reduce` emits: one for each period, or else one in all."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from beam_io.engine import grid
from beam_io.engine.grid import Region
from beam_io.engine.inputs import Offsets
from beam_io.engine.layout import Layout, Piece
from beam_io.engine.lazy_arrays import InMemory
from beam_io.engine.routes.route import check_covered
from beam_io.netcdf.cf import times
from beam_io.netcdf.combine.pieces import DatasetPlacement
from beam_io.netcdf.compute import assembling
from beam_io.netcdf.compute.periods import Period, ReducedOffsets, Reduction
from beam_io.netcdf.description import base_name
from beam_io.netcdf.inheritance.cf_links import SPACE, Direction, in_group_of
from beam_io.netcdf.provenance import VariableProvenance
from beam_io.netcdf.read.lazy_variables import Derived, LazyValues
from beam_io.netcdf.reduce import attributes
from beam_io.netcdf.reduce.fields import Deferred, Field, Reduced, read_piece
from beam_io.netcdf.reduce.grouping import Grouping, around
from beam_io.netcdf.reduce.request import How, Request
from beam_io.storage.source import Origin
from beam_io.values import Values, digest

Computed = Mapping[tuple[str, How], list[Piece]]
"""The pieces of each statistic of each field, by the field's path."""
Variables = Iterator[tuple[str, xr.Variable]]
_CYCLE_TIME, _CYCLE_BOUNDS = "climatology_time", "climatology_bounds"


@dataclass(frozen=True)
class Results:
    """All that is known of the datasets before any value has been read."""

    request: Request
    grouping: Grouping
    placement: DatasetPlacement
    layout: Layout
    fields: Mapping[str, Field]
    """The variables that are reduced, by their paths."""
    static: Sequence[str]
    """The names of the variables that pass through."""
    step_bounds: Mapping[str, str]
    """The name of the variable that bounds the steps, for each dimension that has one."""
    origins: Sequence[Origin]
    """The origin of each dataset."""
    made_from: Sequence[tuple[Origin, ...]]
    """The files behind each dataset."""
    method: Mapping[str, Any]
    """The options and the function that made the datasets, for the manifest."""
    only_plan: bool
    """Whether the job is a dry run, for which not even a sample is worth computing."""

    def dataset_of(self, group: int) -> int:
        return group if self.request.rule else 0

    def steps_of(self, number: int) -> tuple[int, int]:
        """Returns the start and the stop of the steps that a dataset is made from."""
        ranges = self.grouping.ranges
        start, stop = (0, self.grouping.codes.size) if ranges is None else ranges[number].tolist()
        return start, stop

    def in_result(self, field: Field, group: int, cells: Region) -> Region:
        """Returns where some cells of a group lie in their dataset's variable."""
        axis, at = field.tiling.axis, 0 if self.request.rule else group
        has_axis = self.request.rule or self.request.cycle
        return (*cells[:axis], (at, at + 1), *cells[axis:]) if has_axis else cells

    def own_names(self) -> Iterator[str]:
        """Yields the names of the variables that the datasets have and the files need not."""
        for field in self.fields.values():
            yield from (self.request.name_of(field.name, how) for how in self.request.hows)
        for dim in self.grouping.dims:
            if self.request.cycle:
                names = self.request.cycle, _CYCLE_TIME, _CYCLE_BOUNDS
                yield from (in_group_of(dim, name) for name in names)
            elif self.request.rule:
                yield self._bounds_name(dim)

    def assemble(
        self, number: int, computed: Computed, pieces: Mapping[str, list[Piece]]
    ) -> tuple[Offsets, xr.Dataset]:
        """Makes one dataset of the fields' results, and of the pieces of the other variables."""
        variables = {}
        for name in self.static:
            placed = self.placement.variables[name]
            own, whole = pieces.get(placed.path, []), grid.whole(placed.shape)
            variables[name] = assembling.joined_variable(
                self.layout, placed, whole, own, read_piece, True
            )
        for dim in self.grouping.dims:
            if self.request.rule:
                variables.update(self._period_axis(dim, number, pieces))
            elif self.request.cycle:
                variables.update(self._cycle_axis(dim, pieces))
        for path, field in self.fields.items():
            for how in self.request.hows:
                name = self.request.name_of(field.name, how)
                variables[name] = self._statistic(field, how, number, computed.get((path, how), []))

        groups = {path: self._still_true(attrs) for path, attrs in self.layout.groups.items()}
        if self.grouping.steps and not self.request.rule:
            ends = self._covered(self.grouping.dims[0], 0, pieces)
            first, last = times.cftime_dates([ends.min(), ends.max()], self.grouping.steps.calendar)
            groups[""]["time_coverage_start"] = first.isoformat()
            groups[""]["time_coverage_end"] = last.isoformat()
        dataset = xr.Dataset(variables, attrs=assembling.global_attrs(groups))
        dataset = dataset.set_coords(sorted(self.placement.coordinates.intersection(self.static)))
        notes = list(self.layout.notes)
        outline = assembling.as_opened(dataset, self.origins[number], notes, self.method)
        outline.made_from = self.made_from[number]
        return self._key(number), dataset

    def _key(self, number: int) -> Offsets:
        rule, grouping = self.request.rule, self.grouping
        if rule is None or grouping.steps is None or grouping.lacking is None:
            return Offsets(())
        steps = grouping.steps.at(grouping.steps.ticks[slice(*self.steps_of(number))])
        label = grouping.labels[number : number + 1]
        facts = int(label[0]), steps.ticks.size, bool(grouping.lacking[number])
        dropping = self.request.partial, grouping.dropped_start
        period = Period(grouping.dims[0], rule.frequency, steps.calendar, *facts, *dropping)
        made = Reduction(period.dim, steps, Values.of(label), period, by_reduce=True)
        return ReducedOffsets(tuple((dim, number) for dim in grouping.dims), (made,))

    def _still_true(self, attrs: Mapping[str, Any]) -> dict[str, Any]:
        is_time = self.grouping.steps or base_name(self.grouping.dims[0]) == "time"
        directions: tuple[Direction, ...] = ("time",) if is_time else SPACE
        return attributes.without_extents(attrs, directions)

    def _statistic(self, field: Field, how: How, number: int, pieces: list[Piece]) -> xr.Variable:
        """Joins the boxes of one statistic into a lazy variable."""
        placed, request = self.placement.variables[field.name], self.request
        axis, coding = field.tiling.axis, field.tallier.result_coding(how)
        whole = self.in_result(field, self.grouping.labels.size - 1, grid.whole(field.tiling.cells))
        shape, dtype = tuple(stop for _, stop in whole), np.dtype(coding.dtype)
        if not field.sharers[number]:
            assert coding.missing is not None
            pieces = [Piece(field.name, whole, InMemory.of(coding.missing, shape=shape))]
        check_covered(field.name, grid.whole(shape), pieces)
        parts = tuple((piece.region, piece.values) for piece in pieces)
        chunks = grid.shape_of(self.in_result(field, 0, grid.whole(field.tiling.box)))
        needs = field.memory if any(isinstance(part, Deferred) for _, part in parts) else 1
        values = Reduced(shape, (dtype,), parts, 0 if self.only_plan else needs)
        derived = Derived.of(values, chunks, digest(field.name, how, shape))

        dim = placed.dims[axis]
        new = [dim] if request.rule else [in_group_of(dim, request.cycle)] if request.cycle else []
        before = assembling.own_attrs(self.layout, placed)
        attrs = self._still_true(attributes.of_statistic(before, how, base_name(dim), request))
        encoding = coding.attrs | {"dtype": dtype}
        data = LazyValues(derived, coding, encoding).as_opened_data()
        dims = (*placed.dims[:axis], *new, *placed.dims[axis + 1 :])
        variable = xr.Variable(dims, data, attrs, dict(encoding))
        stated = assembling.array_group(self.layout, placed).arrays[0].attrs.get("coordinates", "")
        named = [
            word for word in str(stated).split() if in_group_of(field.name, word) in self.static
        ]
        if request.cycle:
            variable.attrs["coordinates"] = " ".join([*named, _CYCLE_TIME])
        elif named:
            variable.encoding["coordinates"] = " ".join(named)
        return variable

    def _covered(self, dim: str, number: int, pieces: Mapping[str, list[Piece]]) -> np.ndarray:
        """Returns when each of a dataset's steps begins and ends. Without bounds, it is instant."""
        span = self.steps_of(number)
        if dim not in self.step_bounds:
            assert self.grouping.steps is not None
            return self.grouping.steps.ticks[slice(*span), None]
        placed, region = self.placement.variables[self.step_bounds[dim]], (span, (0, 2))
        own = [
            Piece(piece.path, part, piece.values.cut(grid.relative(part, piece.region)))
            for piece in pieces.get(placed.path, [])
            if grid.volume(part := grid.intersect(piece.region, region))
        ]
        bounds = assembling.joined_variable(self.layout, placed, region, own, read_piece, False)
        ticks = times.ticks(bounds.values).microseconds()
        assert self.grouping.steps is not None
        return np.where(ticks == times.NAT, self.grouping.steps.ticks[slice(*span), None], ticks)

    def _period_axis(self, dim: str, number: int, pieces: Mapping[str, list[Piece]]) -> Variables:
        """Yields a period's time and its bounds, which span those of its steps if they have any."""
        assert self.grouping.bounds is not None
        bounds, name = self.grouping.bounds[number], self._bounds_name(dim)
        if dim in self.step_bounds and (covered := self._covered(dim, number, pieces)).size:
            bounds = np.array([covered.min(), covered.max()])
        before = assembling.own_attrs(self.layout, self.placement.variables[dim])
        attrs = {
            key: before[key] for key in ("standard_name", "long_name", "axis") if key in before
        }
        label = self._dates(dim, self.grouping.labels[number : number + 1])
        yield dim, xr.Variable(dim, label, attrs | {"bounds": base_name(name)})
        yield name, self._bounds(dim, dim, bounds[None])

    def _cycle_axis(self, dim: str, pieces: Mapping[str, list[Piece]]) -> Variables:
        """Yields a cycle's labels, and its climatological time with bounds.

        As a coordinate, that time would be carried into anomalies, and as `time` it would keep
        xarray from subtracting the cycle. So it is a data variable until a store is opened.
        """
        steps, cycle, codes = self.grouping.steps, str(self.request.cycle), self.grouping.codes
        assert steps is not None
        covered = self._covered(dim, 0, pieces)
        order = np.lexsort((steps.ticks, codes))
        starts = codes[order].searchsorted(np.arange(self.grouping.labels.size))
        first = np.minimum.reduceat(covered.min(1)[order], starts)
        last = np.maximum.reduceat(covered.max(1)[order], starts)
        if dim not in self.step_bounds:
            first, last = (
                around(steps.at(first), cycle)[:, 0],
                around(steps.at(last), cycle)[:, 1],
            )
        along = in_group_of(dim, cycle)
        attrs = {"standard_name": "time", "climatology": _CYCLE_BOUNDS}
        time = xr.Variable(along, self._dates(dim, steps.ticks[order][starts]), attrs)
        yield along, xr.Variable(along, self.grouping.labels)
        yield in_group_of(dim, _CYCLE_TIME), time
        yield in_group_of(dim, _CYCLE_BOUNDS), self._bounds(dim, along, np.c_[first, last])

    def _bounds_name(self, dim: str) -> str:
        return self.step_bounds.get(dim, f"{dim}_bnds")

    def _bounds(self, dim: str, along: str, ticks: np.ndarray) -> xr.Variable:
        """Makes bounds, whose two ends lie along the files' own dimension for that, if any."""
        if dim in self.step_bounds:
            ends = self.placement.variables[self.step_bounds[dim]].dims[1]
        else:
            ends = in_group_of(dim, "bnds")
            while self.placement.sizes.get(ends, 2) != 2:
                ends += "2"
        made = xr.Variable((along, ends), self._dates(dim, ticks))
        VariableProvenance(made_bounds=True).attach(made)
        return made

    def _dates(self, dim: str, ticks: np.ndarray) -> np.ndarray:
        """Turns microseconds into dates of the type that the files' times have."""
        coding = self.placement.variables[dim].coding
        if coding.decoded != "|O":
            return ticks.astype("M8[us]").astype(coding.decoded)
        assert self.grouping.steps is not None
        return np.asarray(times.cftime_dates(ticks, self.grouping.steps.calendar))
