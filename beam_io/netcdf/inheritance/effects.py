"""Works out what users' steps have done to a variable's values, as far as that can be told."""

import functools
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import xarray as xr

from beam_io.netcdf.cf import times
from beam_io.netcdf.compute.formulas import formula_of
from beam_io.netcdf.compute.label_ranges import is_longitude
from beam_io.netcdf.inheritance.lineage import AxisLabels, Lineage, lineage_of
from beam_io.netcdf.provenance import VariableProvenance
from beam_io.netcdf.read.lazy_variables import find_selection, sample_of

if TYPE_CHECKING:
    import dask.array


class Level(IntEnum):
    """How much values have changed. Each level includes whatever the lower ones allow."""

    SAME = 0
    """The same values, perhaps in another order."""
    SELECTED = 1
    """Some of the same values."""
    ADJUSTED = 2
    """Values that were masked, filled, clipped, rounded or cast."""
    SUMMARISED = 3
    """Means, extremes or quantiles, which are still of the same quantity."""
    CHANGED = 4
    """Anything else, and whatever cannot be told."""


class Effect(NamedTuple):
    """What steps have done to a variable's values."""

    level: Level
    methods: frozenset[str] = frozenset()
    """The kinds of summary that were taken, in the words of `cell_methods`."""


CHANGED = Effect(Level.CHANGED)

_LEVELS = {
    "read": Level.SELECTED,
    "move": Level.SELECTED,
    "constant": Level.ADJUSTED,
    "adjust": Level.ADJUSTED,
    "summary": Level.SUMMARISED,
    "unknown": Level.CHANGED,
}
"""The level of each kind of `Operation` in a dask graph."""


def effect_on(variable: xr.Variable, lineage: Lineage, traced: str | None = None) -> Effect:
    """Returns what has become of the values that `lineage` was recorded for.

    The evidence is the labels of a coordinate, the graph of a dask array, or a sample of loaded
    values. `traced` is the name of the dask array that stood for the old values, if one did.
    """
    # xarray keeps the encoding when it only moves values, but also when it is given others.
    kept_encoding = VariableProvenance.of(variable).lineage is lineage
    if lineage.labels is not None and variable.ndim <= 1 and variable.chunks is None:
        return _on_axis(variable, lineage.name or "", np.asarray(lineage.labels), kept_encoding)
    selected = Effect(Level.SAME if variable.size == lineage.size else Level.SELECTED)
    if find_selection(variable):
        has_others = kept_encoding or formula_of(variable)
        return CHANGED if has_others and sample_of(variable) is not lineage.seen else selected
    if variable.chunks is not None:
        if not (traced or kept_encoding or lineage.seen.blank):
            return CHANGED  # The graph may begin at loaded values that had been changed already.
        found = _of_graph(variable.data, traced) if hasattr(variable.data, "dask") else CHANGED
        return selected if found.level == Level.SELECTED else found
    if variable.dtype.kind in "MOSU":
        return selected if kept_encoding else Effect(Level.SUMMARISED)
    if variable.dtype.kind not in "iuf" or lineage.seen.blank:
        return selected if kept_encoding else CHANGED
    included = lineage.seen.includes(values := variable.values)
    if kept_encoding and included is not False:
        return selected
    if not included or lineage.seen.may_be_recoded(values):
        return CHANGED
    return Effect(Level.ADJUSTED if variable.size >= lineage.size else Level.SUMMARISED)


def since_opening(variable: xr.Variable) -> Level:
    """Returns how much all steps together have changed a variable.

    Without lineage it is CHANGED.
    """
    if (lineage := lineage_of(variable)) is None:
        return Level.CHANGED
    return Level(max(lineage.earlier, effect_on(variable, lineage).level))


def _on_axis(variable: xr.Variable, name: str, old: np.ndarray, kept_encoding: bool) -> Effect:
    """Returns the effect on a dimension coordinate, by comparing its labels with the `old` ones."""
    new = np.atleast_1d(variable.values)
    # resample makes new times, which may well equal some of the old.
    if (kept_encoding or not times.calendar_of(new)) and positions_in(old, new) is not None:
        return Effect(Level.SAME if new.size == old.size else Level.SELECTED)
    if times.calendar_of(new) or " since " in str(variable.attrs.get("units")):
        return Effect(Level.SUMMARISED)  # Other times are still times.
    if not (_numbers(old, new) and old.size and new.size):
        return CHANGED
    new, old = new.astype(float), old.astype(float)
    if is_longitude(name, variable.attrs):
        new -= 360 * np.round((new - (old.min() + old.max()) / 2) / 360)
    return Effect(Level.ADJUSTED) if _on_same_scale(np.unique(new), np.unique(old)) else CHANGED


def _numbers(*arrays: np.ndarray) -> bool:
    return all(array.dtype.kind in "iuf" for array in arrays)


def _on_same_scale(new: np.ndarray, old: np.ndarray) -> bool:
    """Returns whether the sorted labels `new` look like points of the axis `old`, in its unit.

    Such points lie in its range. Labels in a larger unit may too, but they would be both closer
    together and cover less of it.
    """
    step = np.diff(old).min() if old.size > 1 else 1e-4 * abs(old[0])
    if new[0] < old[0] - step or new[-1] > old[-1] + step:
        return False
    return new.size < 2 or np.ptp(new) >= np.ptp(old) / 2 or np.median(np.diff(new)) >= step / 2


def same_labels(before: AxisLabels, after: AxisLabels) -> bool:
    """Returns whether the labels are equal in order, kind of type and calendar."""
    old, new = np.asarray(before), np.atleast_1d(after)
    if old.shape != new.shape or old.dtype.kind != new.dtype.kind:
        return False
    if times.calendar_of(old) != times.calendar_of(new):
        return False
    return np.array_equal(old, new, equal_nan=old.dtype.kind in "fMm")


def positions_in(before: AxisLabels, after: AxisLabels) -> np.ndarray | slice | None:
    """Returns where each of the new labels is among the old ones, or None unless all are there."""
    old, new = np.asarray(before), np.atleast_1d(after)
    if same_labels(old, new):
        return slice(None)
    if not old.size or not (_numbers(old, new) or old.dtype.kind == new.dtype.kind):
        return None
    try:
        order = np.argsort(old, kind="stable")
        at = order[np.searchsorted(old, new, sorter=order).clip(max=old.size - 1)]
    except TypeError:  # Dates of two calendars, or labels of several types, have no order.
        return None
    return at if (old[at] == new).all() else None


def _of_graph(array: "dask.array.Array", source: str | None) -> Effect:
    """Returns the strongest effect of any layer that a dask array's values pass through.

    It is CHANGED unless they all come from one array, which must be `source` if that is given.
    """
    from beam_io.netcdf.compute.dask_internals import operation_of

    reads: set[str] = set()

    @functools.cache
    def of_layer(name: str) -> Effect:
        kind, inputs, method = operation_of(array, name)
        if kind == "read":
            reads.add(name)
        effects = [
            Effect(_LEVELS[kind], frozenset([method] if method else [])),
            *map(of_layer, inputs),
        ]
        methods = frozenset().union(*(effect.methods for effect in effects))
        return Effect(max(effect.level for effect in effects), methods)

    found = of_layer(array.name)
    is_own = reads == {source} if source else len(reads) == 1
    return found if is_own and array.dtype.kind != "b" else CHANGED
