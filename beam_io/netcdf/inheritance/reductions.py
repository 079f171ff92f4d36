"""Detects that a step has reduced along time, as `resample` does, and sets the true time bounds."""

from collections.abc import Iterator, Sequence

import numpy as np
import xarray as xr

from beam_io.engine.refusals import Refusal
from beam_io.netcdf.cf import times
from beam_io.netcdf.compute.periods import Period, Reduction, Steps, as_dates
from beam_io.netcdf.inheritance.cf_links import support_names
from beam_io.netcdf.inheritance.effects import Level, positions_in, since_opening
from beam_io.netcdf.inheritance.lineage import AxisLabels, Outline
from beam_io.netcdf.inheritance.pointers import renamings
from beam_io.netcdf.provenance import VariableProvenance
from beam_io.values import Values


def follow_reductions(
    dataset: xr.Dataset, outline: Outline | None, periods: Sequence[Period]
) -> Iterator[Reduction | Refusal]:
    """Yields a `Reduction` for each time axis that steps have reduced or refined, for the planner.

    It refuses a partly covered period that was reduced to one value. In place, it sets the bounds
    of reduced times, and gives a period its label if the reduction has dropped the time.
    """
    variables = {str(name): variable for name, variable in dataset.variables.items()}
    axes = {dim: np.asarray(own) for dim, own in outline.given_axes.items()} if outline else {}
    by_dim = {period.dim: period for period in periods}
    for dim in {*by_dim, *(dim for dim, values in axes.items() if times.calendar_of(values))}:
        period = by_dim.get(dim)
        size = axes[dim].size if dim in axes else by_dim[dim].size
        name = dim if dim in variables else renamings(variables).get(dim, dim)
        time = variables.get(name)
        remade = time is None or is_remade(dataset, time, axes.get(dim))
        single = time is None or time.size == 1
        finer = remade and time is not None and time.ndim == 1 and time.size > size
        if not (finer or _is_reduced(dataset, size, time, remade, single and period is not None)):
            continue
        steps = Steps.of(axes[dim]) if dim in axes else None
        labels = None if time is None else Steps.of(np.atleast_1d(time.values))
        if period and single and period.lacks_steps and period.partial == "error":
            yield _lacks_steps(period)
        if steps and labels and labels.calendar == steps.calendar:
            yield Reduction(name, steps, Values.of(labels.ticks), period)
        elif period and time is None and name not in dataset.sizes:
            labels = Steps(Values.of(np.array([period.label])), period.calendar)
            attrs = {"bounds": outline.bounds[dim]} if outline and dim in outline.bounds else {}
            dataset.coords[name] = ((), as_dates(labels.ticks, labels.calendar)[0], attrs)
            if steps:
                yield Reduction(name, steps, labels.values, period)
        if remade and not finer and outline and steps and labels and dim in outline.bounds:
            at = positions_in(outline.axes[dim], axes[dim])
            _set_bounds(
                dataset, name, outline.support[outline.bounds[dim]][at], steps, labels, period
            )


def _is_reduced(
    dataset: xr.Dataset, size: int, time: xr.Variable | None, remade: bool, to_one: bool
) -> bool:
    """Returns whether `size` time steps were reduced to `time`, not selected or relabelled.

    `remade` says that the labels are new, and `to_one` that a period from `Rechunk` has one left.
    """
    if time is not None and (time.ndim > 1 or not (time.size < size or time.size == size == 1)):
        return False
    if not (remade or (to_one and size > 1)):
        return False
    return _has_field(dataset, Level.ADJUSTED if remade else Level.SUMMARISED)


def is_remade(dataset: xr.Dataset, axis: xr.Variable, before: AxisLabels | None) -> bool:
    """Returns whether a step has made these labels, and not merely chosen them from `before`."""
    if since_opening(axis) > Level.SELECTED:
        return True
    if before is None or axis.size >= before.size:
        return False
    # The middles of windows of an odd size, with which `coarsen` labels them, are old labels too.
    steps, labels = Steps.of(np.asarray(before)), Steps.of(np.atleast_1d(axis.values))
    middles = bool(steps and labels and steps.window(labels.ticks))
    return middles and _has_field(dataset, Level.SUMMARISED)


def _has_field(dataset: xr.Dataset, least: Level) -> bool:
    """Returns whether steps have changed some data variable at least as much as `least`."""
    support = support_names({str(name): v for name, v in dataset.variables.items()})
    fields = (dataset.variables[name] for name in dataset.data_vars if name not in support)
    return any(since_opening(field) >= least for field in fields)


def _lacks_steps(period: Period) -> Refusal:
    """Returns the refusal of a reduction over a period that the files only partly cover."""
    return Refusal(
        f"A step has reduced the period {period.name} of {period.frequency!r} along {period.dim!r} "
        "to one value, though the files only partly cover it.",
        'Add the files that are missing, or give Rechunk partial="drop" to leave such periods out, '
        'or partial="keep" to reduce the steps that they have.',
    )


def _set_bounds(
    dataset: xr.Dataset,
    name: str,
    in_file: xr.Variable,
    steps: Steps,
    labels: Steps,
    period: Period | None,
) -> None:
    """Gives each reduced time the bounds that span all the old steps that it was made of.

    `in_file` are the bounds of the old `steps`, and `labels` are the new times. Bounds that the
    user's step has set stay. If the old steps of each label are unclear, wrong bounds are dropped.
    """
    time, old = dataset.variables[name], np.asarray(in_file.values)
    bounds = time.attrs.get("bounds", time.encoding.get("bounds"))
    if (
        not isinstance(bounds, str)
        or old.shape != (steps.ticks.size, 2)
        or not times.calendar_of(old)
    ):
        return
    ticks = np.sort(times.ticks(old).microseconds())
    whole = period and time.size == 1
    sources = np.array([[0, len(old)]]) if whole else steps.sources(labels.ticks)
    found = _cell_lengths(dataset.variables.get(bounds), time.size)
    if sources is None:
        # Bounds that the step has reduced like data are still only as long as one old step.
        if (
            found is not None
            and time.size < len(old)
            and found.max() <= np.ptp(ticks, axis=1).max()
        ):
            del dataset[bounds]
        return
    starts, stops = sources.T
    spanned = np.c_[ticks[starts.clip(max=len(old) - 1), 0], ticks[stops - 1, 1]]
    # A period without a step spans nothing.
    true = np.where((starts < stops)[:, None], spanned, labels.ticks[:, None])
    if found is not None and (found >= np.ptp(true, axis=1)).all():
        return  # The step has set bounds of its own.
    values = as_dates(true, labels.calendar).reshape(*time.shape, 2)
    made = xr.Variable((*time.dims, in_file.dims[-1]), values)
    VariableProvenance(made_bounds=True).attach(made)
    dataset[bounds] = made


def _cell_lengths(bounds: xr.Variable | None, size: int) -> np.ndarray | None:
    """Returns each cell's length in microseconds, or None unless they bound `size` times."""
    if bounds is None or bounds.size != 2 * size:
        return None
    if not times.calendar_of(values := np.asarray(bounds.values)):
        return None
    return np.ptp(times.ticks(values).microseconds().reshape(size, 2), axis=1)
