"""The first half of planning: place the files, and ask about values that must be compared."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from beam_io.errors import SchemaConflict
from beam_io.planning.chunking import base_name
from beam_io.planning.inputs import in_order
from beam_io.planning.layout import Findings, Stored
from beam_io.planning.netcdf.base import Base
from beam_io.planning.netcdf.coverage import Cover, cover
from beam_io.planning.netcdf.description import Description, Options
from beam_io.planning.netcdf.dimensions import concat_dims
from beam_io.planning.netcdf.fingerprints import Question
from beam_io.planning.netcdf.holdings import (
    Holding,
    check_holding,
    gather,
    shared_sizes,
    undecode,
    without_empty_variables,
)
from beam_io.planning.netcdf.placement import Axis, place_files
from beam_io.text import one_slip_apart, unknown_name

_GRID_UNITS = ("degrees_n", "degrees_e", "degree_n", "degree_e", "degreen", "degreee")
_GRID_NAMES = {"lat", "lon", "latitude", "longitude", "x", "y"}


@dataclass
class Draft:
    files: list[Description]
    options: Options
    base: Base | None
    findings: Findings = field(default_factory=Findings)
    concat: list[str] = field(default_factory=list)
    axes: list[Axis] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    holdings: dict[str, Holding] = field(default_factory=dict)
    questions: dict[str, Question] = field(default_factory=dict)
    _holders: dict[tuple[int, ...], tuple[int, ...]] = field(default_factory=dict)
    _covers: dict[tuple[tuple[int, ...], tuple[str, ...]], Cover] = field(default_factory=dict)

    def axes_for(self, holding: Holding) -> list[Axis]:
        """For each concat dimension, the axis that the variable has or would gain."""

        def nearness(axis: Axis) -> tuple[bool, int]:
            group = axis.dim.removesuffix(base_name(axis.dim))
            return axis.dim in holding.dims, len(group) if holding.name.startswith(group) else -1

        return [
            max((axis for axis in self.axes if base_name(axis.dim) == name), key=nearness)
            for name in self.concat
        ]

    def needed_axes(self, holding: Holding) -> list[Axis]:
        """Those it has, and those along which it is stacked whatever its values."""
        axes = self.axes_for(holding)
        if self.base is not None and holding.name in self.base.dims:
            return [axis for axis in axes if axis.dim in self.base.dims[holding.name]]
        is_field = bool(holding.dims) and all(v.role == "data" for v in holding.variants)
        return [
            axis
            for axis in axes
            if axis.dim in holding.dims
            or axis.coordinate == holding.name
            or (is_field and (axis.stacked or self._all_single_steps(holding, axis)))
        ]

    def _all_single_steps(self, holding: Holding, axis: Axis) -> bool:
        """Its files lack the dimension that others have, yet each has a place along it."""
        return all(
            self.files[i].size(axis.dim) is None and axis.runs[i] is not None
            for i in holding.holders
        )

    def holders(self, holding: Holding) -> tuple[int, ...]:
        """The files that hold the variable and keep some steps, the preferred one first."""
        if holding.holders not in self._holders:
            placed = [
                i
                for i in holding.holders
                if not self.axes or any(a.runs[i] != () for a in self._inner)
            ]
            ordered = sorted(placed or holding.holders, key=self._start)
            self._holders[holding.holders] = tuple(
                ordered[:: -1 if self.options.overlap == "last" else 1]
            )
        return self._holders[holding.holders]

    @property
    def _inner(self) -> list[Axis]:
        return [axis for axis in self.axes if base_name(axis.dim) == self.concat[-1]]

    def _start(self, i: int) -> list[int]:
        return [runs[0].target if (runs := axis.runs[i]) else 0 for axis in self.axes]

    def cover(self, holding: Holding, axes: Sequence[Axis]) -> Cover:
        key = holding.holders, tuple(axis.dim for axis in axes)
        if key not in self._covers:
            self._covers[key] = cover(self.holders(holding), axes)
        return self._covers[key]

    def is_grid(self, holding: Holding) -> bool:
        """A variable that says where the other variables' values lie, or the bounds of one."""
        first = holding.first
        if not holding.dims or self.needed_axes(holding):
            return False
        if first.is_index or first.role == "support":
            return True
        units = dict(first.attrs).get("units", "").strip('"').lower()
        named = units.startswith(_GRID_UNITS) or base_name(first.name).lower() in _GRID_NAMES
        return holding.is_coordinate and named and not any(axis.stacked for axis in self.axes)


def make_draft(
    descriptions: Iterable[Description], options: Options, stored: Stored | None
) -> Draft:
    files = in_order(descriptions)
    base = Base.load(stored, options) if stored is not None else None
    if stored is not None:
        files = [file for file in files if file.input.content not in stored.contents]
    draft = Draft(files, options, base)
    if not files:
        return draft
    findings, files = draft.findings, without_empty_variables(files)

    variants = [v for h in gather(files).values() for v in h.variants] + (
        base.variables if base else []
    )
    undecoded = {v.name for v in variants if v.undecoded_time}
    undecoded |= {
        json.loads(dict(v.attrs).get("bounds", '""')) for v in variants if v.undecoded_time
    }
    mixed = undecoded & {v.name for v in variants if v.coding.kind == "time"}
    draft.files = files = undecode(files, mixed)
    draft.holdings = gather(files)
    for name in options.encoding:
        if name not in draft.holdings:
            raise SchemaConflict(unknown_name(name, draft.holdings, "variable", "encoding"))
    for name in sorted(set(files[0].unmatched).intersection(*{file.unmatched for file in files})):
        message = unknown_name(name, draft.holdings, "variable", "drop_variables")
        # A list that serves several archives may well name variables that this one lacks.
        if any(one_slip_apart(name.lower(), known.lower()) for known in draft.holdings):
            raise SchemaConflict(message)
        findings.warn(message)

    draft.concat = base.concat_for(files) if base else concat_dims(files, options.concat_dims)
    draft.sizes = shared_sizes(files, draft.concat, findings)
    for holding in draft.holdings.values():
        check_holding(holding, files, draft.concat, findings)
    if base is not None:
        base.check(draft.holdings, draft.sizes, files, findings)
    findings.raise_conflicts()

    draft.axes = place_files(files, draft.concat, options, findings, base.steps if base else None)
    draft.sizes |= {axis.dim: axis.size for axis in draft.axes}
    findings.raise_conflicts()
    for name, holding in draft.holdings.items():
        if (question := _question(draft, holding, name in mixed)) is not None:
            draft.questions[name] = question
    return draft


def _question(draft: Draft, holding: Holding, as_numbers: bool) -> Question | None:
    axes, codings, base = draft.needed_axes(holding), holding.codings, draft.base
    in_store = base.codings.get(holding.name) if base else None
    compared = draft.cover(holding, axes).shared or (in_store is not None and not axes)
    mixed = not all(coding.stores_like(in_store or codings[0]) for coding in codings)
    timed = codings[0].timed and (mixed or draft.options.missing == "fill")
    fits = in_store if mixed and axes else None
    if not (compared or timed or fits):
        return None
    stepwise = axes and axes[-1].dim in holding.dims and base_name(axes[-1].dim) == draft.concat[-1]
    return Question(axes[-1].dim if stepwise else None, draft.is_grid(holding), fits, as_numbers)
