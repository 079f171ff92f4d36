"""Sorts the steps of the combined archive into the groups that are each reduced to one value."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xarray as xr

from beam_io.cached import cached_property
from beam_io.engine.combiner import Findings, Schema
from beam_io.errors import SchemaConflict
from beam_io.netcdf.cf import times
from beam_io.netcdf.combine.pieces import DatasetPlacement
from beam_io.netcdf.compute.assembling import coordinate
from beam_io.netcdf.compute.periods import Rule, Steps
from beam_io.netcdf.description import base_name
from beam_io.netcdf.reduce.request import FORMS, Request
from beam_io.netcdf.reduce.unsupplied import Unsupplied
from beam_io.text import count, listed
from beam_io.values import Values

LEFT_OUT = -1
_MONTHS = {"month": "MS", "season": "QS-DEC"}
_MICROSECONDS = {"dayofyear": 86400 * 10**6, "hour": 3600 * 10**6}


@dataclass(frozen=True)
class Grouping:
    """The groups along one axis: calendar periods, the parts of a cycle, or one for all steps."""

    dims: tuple[str, ...]
    """The names of the axis. Each of a file's netCDF groups may have its own."""
    codes: np.ndarray
    """The number of each step's group, or `LEFT_OUT`."""
    labels: np.ndarray
    """The label of each group. Those of periods are times in microseconds."""
    steps: Steps | None = None
    """The times of the steps, if they are times. Only for periods must they rise."""
    ranges: np.ndarray | None = None
    """For periods, the position of the first step of each, and that after its last."""
    bounds: np.ndarray | None = None
    """For periods, when each begins and ends, as far as the archive reaches into it."""
    lacking: np.ndarray | None = None
    """For periods, whether each lacks steps."""
    dropped_start: int | None = None
    """For periods, the same as in `Period`."""

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of steps in each group."""
        return np.bincount(self.codes[self.codes != LEFT_OUT], minlength=self.labels.size)


def group_steps(schema: Schema[DatasetPlacement], request: Request, findings: Findings) -> Grouping:
    """Finds the axis that the request means, and groups its steps as xarray does."""
    dims = _dims(schema.placement, request)
    size, timed = schema.placement.sizes[dims[0]], _time_dims(schema.placement)
    dates = [coordinate(schema, dim) for dim in dims if dim in timed]
    ticks = [times.ticks(own).microseconds() for own in dates]
    if any(schema.placement.sizes[dim] != size for dim in dims) or any(
        not np.array_equal(own, ticks[0]) for own in ticks
    ):
        raise SchemaConflict(
            f"{listed(map(repr, dims))} have different steps, and Reduce takes one axis.\n"
            'Reduce each group in a job of its own, with open_kwargs={"group": ...}.'
        )
    calendar = times.calendar_of(dates[0]) if dates and (ticks[0] != times.NAT).all() else None
    steps = Steps(Values.of(ticks[0]), calendar) if calendar else None
    if not size:
        raise SchemaConflict(f"{dims[0]!r} has no steps.\nCheck the sources and any selection.")
    if not (request.rule or request.cycle):
        labels, codes = np.zeros(1), np.zeros(size, "i4")
    elif steps is None or (request.rule and (np.diff(steps.ticks) <= 0).any()):
        series = "a rising series" if request.rule else "a series"
        raise SchemaConflict(
            f"{dims[0]!r} cannot be reduced by {request.by!r}: it is not {series} of decoded "
            "times.\nGive it such a coordinate in a step before Reduce."
        )
    elif request.rule:
        return _periods(schema.placement, dims, steps, request.rule, request, findings)
    else:
        parts = getattr(xr.DataArray(dates[0]).dt, str(request.cycle)).values
        labels, codes = np.unique(parts, return_inverse=True)
    if names := _in_part(schema.placement, dims, codes, labels.size)[1]:
        # A cycle or a whole axis takes the steps that there are, but fewer make a sum too small.
        what = f"No file supplies some steps of {names} along {dims[0]!r}."
        _report_in_part(
            what, "sum" in request.hows and request.partial != "keep", request, findings
        )
    return Grouping(dims, codes.astype("i4"), labels, steps)


def around(steps: Steps, cycle: str) -> np.ndarray:
    """Returns the start and the end of the month, season, day or hour that each time lies in."""
    if length := _MICROSECONDS.get(cycle):
        return (steps.ticks[:, None] // length + [0, 1]) * length
    rising, at = np.unique(steps.ticks, return_inverse=True)
    _, bounds, codes = steps.at(rising).periods(Rule(_MONTHS[cycle]))
    return bounds[codes[at]]


def _time_dims(placement: DatasetPlacement) -> list[str]:
    indexes = ((name, v) for name, v in placement.variables.items() if v.dims == (name,))
    return [name for name, v in indexes if v.coding.kind == "time"]


def _dims(placement: DatasetPlacement, request: Request) -> tuple[str, ...]:
    """Returns the dimension that the request names, or else the time, in each netCDF group."""
    name = request.dim
    if name is None:
        timed = {*map(base_name, _time_dims(placement))}
        along = {base_name(dim) for v in placement.variables.values() for dim in v.axes}
        choices = (timed, timed & along, {"time"} & {*map(base_name, placement.sizes)})
        if (name := next((min(own) for own in choices if len(own) == 1), None)) is None:
            has = f"several: {listed(map(repr, sorted(timed)))}" if timed else "none"
            raise SchemaConflict(
                f"{request.by!r} needs one dimension of decoded times, and the files have {has}.\n"
                'Give them one that is called "time", in a step before Reduce.'
            )
    if not (dims := tuple(sorted(d for d in placement.sizes if name in (d, base_name(d))))):
        raise SchemaConflict(
            f"The files have no dimension {name!r}, but {listed(map(repr, placement.sizes), 10)}.\n"
            f"Reduce by {FORMS}."
        )
    return dims


def _periods(
    placement: DatasetPlacement,
    dims: tuple[str, ...],
    steps: Steps,
    rule: Rule,
    request: Request,
    findings: Findings,
) -> Grouping:
    """Returns the periods of `resample`, also empty ones, but for those that `partial` drops."""
    try:
        labels, bounds, codes = steps.periods(rule)
        # One step alone does not show how many a period has room for.
        incomplete = steps.lacking(rule) | (steps.ticks.size == 1)
    except ValueError as error:
        raise SchemaConflict(
            f"xarray cannot resample these times at {rule.frequency!r}: {error}"
        ) from None
    ranges = codes.searchsorted(np.arange(labels.size)[:, None] + [0, 1])
    has_steps = ranges[:, 0] < ranges[:, 1]
    lacking = ~has_steps
    lacking[has_steps] = incomplete

    # The bounds of a period that lacks its first or last steps must not claim them.
    if (cut := lacking & has_steps).any():
        first, last, starts = ranges[cut, 0], ranges[cut, 1] - 1, bounds[cut, 0]
        (before, _), (begins, ends) = steps.neighbours(), steps.reach(rule)
        bounds[cut, 0] = np.where(before[first] >= starts, begins[first].clip(starts), starts)
        bounds[cut, 1] = np.minimum(ends[last], bounds[cut, 1])

    def named(chosen: np.ndarray) -> tuple[str, str]:
        which = f"{count(int(chosen.sum()), 'period')} of {rule.frequency!r} along {dims[0]!r}"
        return which, _described(labels[chosen], steps.calendar)

    filled, names = _in_part(placement, dims, codes, labels.size)
    lacking |= filled
    kept = ~lacking if request.partial == "drop" else np.ones_like(lacking)
    for chosen, what in (
        (cut, "The files only partly cover"),
        (filled & ~cut, f"No file supplies some steps of {names} in"),
    ):
        if request.partial != "drop" and chosen.any():
            what += " {}: {}.".format(*named(chosen))
            _report_in_part(what, request.partial == "error", request, findings)
    if not kept.any():
        findings.conflict(
            "No period is left: the files only partly cover {}, {}.".format(*named(lacking)),
            'Add the files that are missing, or use partial="keep" (--partial keep).',
        )
    elif not kept.all():
        findings.note("Left out {} that the files only partly cover: {}.".format(*named(~kept)))
    elif not has_steps.all():
        findings.note(
            "No step lies in {}, whose values are missing: {}.".format(*named(~has_steps))
        )
    findings.raise_conflicts()
    codes = np.where(kept, kept.cumsum() - 1, LEFT_OUT).astype("i4")[codes]
    periods = ranges[kept], bounds[kept], lacking[kept], steps.dropped_start(rule, request.partial)
    return Grouping(dims, codes, labels[kept], steps, *periods)


def _in_part(
    placement: DatasetPlacement, dims: Sequence[str], codes: np.ndarray, groups: int
) -> tuple[np.ndarray, str]:
    """Returns a mask of the groups in which a variable or a member has only some of the steps.

    It also names those variables.
    """
    found, names = np.zeros(groups, bool), list[str]()
    for name, placed in placement.variables.items():
        axis = next((at for at, dim in enumerate(placed.dims) if dim in dims), None)
        if axis is None or name in placement.coordinates or placed.coding.kind in ("time", "text"):
            continue
        if (own := Unsupplied.of(placed, axis, codes, groups)) and own.in_part.any():
            found, names = found | own.in_part, [*names, name]
    return found, listed(map(repr, names))


def _report_in_part(what: str, is_refused: bool, request: Request, findings: Findings) -> None:
    """Refuses or warns of statistics that would be of fewer steps than they stand for."""
    if not is_refused:
        findings.warn(what)
        return
    drop = 'partial="drop" (--partial drop) to leave such periods out, or ' * bool(request.rule)
    findings.conflict(
        what,
        f'Add the files that are missing, or use {drop}partial="keep" to reduce the steps that '
        "they have.",
    )


def _described(labels: np.ndarray, calendar: str) -> str:
    return listed(times.describe_step(label, calendar) for label in labels)
