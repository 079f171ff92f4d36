"""Restores or drops bounds and grid mappings that a step has computed on as if they were data."""

from collections.abc import Iterator, Mapping

import numpy as np
import xarray as xr

from beam_io.engine.layout import Note
from beam_io.netcdf.cf import times
from beam_io.netcdf.compute.label_ranges import is_longitude
from beam_io.netcdf.inheritance.effects import Level, positions_in, since_opening
from beam_io.netcdf.inheritance.lineage import Outline, lineage_of
from beam_io.netcdf.inheritance.pointers import renamings
from beam_io.netcdf.provenance import VariableProvenance
from beam_io.netcdf.read.lazy_variables import find_selection

Replacement = tuple[str, xr.Variable | None, Note]
"""A variable's name, what takes its place (None to drop it), and the note that says why."""


def restore_support(
    variables: Mapping[str, xr.Variable], outline: Outline
) -> Iterator[Replacement]:
    """Yields a replacement for each of the file's bounds and grid mappings that is no longer true.

    The file's own variable is put back where it still fits, bounds follow a longitude that has
    moved by 360 degrees, and the rest are dropped.
    """
    renamed = renamings(variables) if outline.support else {}
    owners = {name: owner for owner, name in outline.bounds.items()}
    for old, original in outline.support.items():
        found = variables.get(name := renamed.get(old, old))
        if found is None or VariableProvenance.of(found).made_bounds:
            continue
        if old not in owners:
            # The attributes of a grid mapping are what counts, and a step may have set them.
            if lineage_of(found) and not original.ndim and (found.ndim or _computed(found)):
                scalar = xr.Variable((), original.data, found.attrs, original.encoding)
                yield name, scalar, _undone(name)
        elif (owner := variables.get(renamed.get(owners[old], owners[old]))) is None:
            if _computed(found):
                yield name, None, _left_out(name)
        elif _coarsened(found, original, owner, variables):
            yield name, None, _left_out(name)
        elif _computed(owner) or _computed(found) or _repeated(found, original, owner, outline):
            wraps = is_longitude(owners[old], owner.attrs)
            true = None if _computed(owner) else _as_in_file(original, owner, owners[old], outline)
            if _may_be_bounds(found, owner, wraps, true):
                continue
            if true is not None:
                yield name, true, _undone(name)
            elif wraps and (turned := _wrapped(found, owner)) is not None:
                yield (
                    name,
                    turned,
                    Note(f"{name!r} has moved by whole turns, as its longitude did."),
                )
            else:
                yield name, None, _left_out(name)


def _computed(variable: xr.Variable) -> bool:
    """Returns whether steps have done more to the variable than select from it."""
    return since_opening(variable) > Level.SELECTED


def _repeated(
    found: xr.Variable, original: xr.Variable, owner: xr.Variable, outline: Outline
) -> bool:
    """Returns whether bounds have been broadcast along another of the file's own axes.

    flox does that to all that lacks the axis which it reduces.
    """
    gained = set(found.dims) - {*original.dims, *owner.dims}
    return found.ndim > owner.ndim + 1 and not gained.isdisjoint(outline.axes)


def _may_be_bounds(
    found: xr.Variable, owner: xr.Variable, wraps: bool, true: xr.Variable | None
) -> bool:
    """Returns whether `found` can be meant as the bounds of `owner`, as a step may correct those.

    `true` are the file's bounds for the same labels, if it has any, and `wraps` says that they are
    longitudes.
    """
    if found.ndim != owner.ndim + 1 or not set(owner.dims) <= set(found.dims):
        return False
    centres, edges = _as_floats(owner.values), _as_floats(found.transpose(*owner.dims, ...).values)
    if true is not None and true.shape == edges.shape:
        if np.array_equal(before := _as_floats(true.values), edges, equal_nan=True):
            return True
        if owner.dtype.kind in "iuf" and _is_arithmetic(before, edges, centres):
            return False
    return _enclose(edges, centres, wraps and owner.ndim > 1)


def _wrapped(found: xr.Variable, owner: xr.Variable) -> xr.Variable | None:
    """Returns the bounds moved by multiples of 360 to enclose these longitudes, or else None."""
    if _computed(found) or owner.ndim != 1 or found.dims[:-1] != owner.dims:
        return None
    centres, edges = _as_floats(owner.values), _as_floats(found.values)
    edges += 360 * np.round((centres - edges.mean(-1)) / 360)[:, None]
    if not _enclose(edges, centres, wraps=False):
        return None
    return xr.Variable(found.dims, edges.astype(np.result_type(found.dtype, "f4")), found.attrs)


def _as_in_file(
    original: xr.Variable, owner: xr.Variable, owner_was: str, outline: Outline
) -> xr.Variable | None:
    """Returns the file's bounds for the coordinate's present labels, or None if it lacks any.

    `owner_was` is the coordinate's name in the file.
    """
    if owner_was in outline.axes and owner.ndim <= 1 and owner_was in original.dims:
        at = positions_in(outline.axes[owner_was], owner.values)
        if at is None:
            return None
        original = original.isel({owner_was: at}).transpose(owner_was, ...)
        original = original if owner.ndim else original[0]
    elif original.shape[:-1] != owner.shape:
        return None
    bounds = original.copy(deep=False)
    bounds.dims = (*owner.dims, *original.dims[owner.ndim :])
    return bounds


def _as_floats(values: np.ndarray) -> np.ndarray:
    """Returns numbers as floats, times as microseconds, and anything else as NaN."""
    values = np.asarray(values)
    if times.calendar_of(values) or values.dtype.kind == "m":
        return times.ticks(values).microseconds().astype(float)
    return values.astype(float) if values.dtype.kind in "biuf" else np.full(values.shape, np.nan)


def _enclose(edges: np.ndarray, centres: np.ndarray, wraps: bool) -> bool:
    """Returns whether the cells' edges enclose their centres. With `wraps` they are angles."""
    offsets = edges - centres[..., None]
    offsets = (offsets + 180) % 360 - 180 if wraps else offsets
    low, high = offsets.min(-1), offsets.max(-1)
    slack = 1e-3 * (high - low)
    inside = (low <= slack) & (high >= -slack)
    # The corners of a curvilinear cell need not enclose its centre along each axis near a pole.
    return bool(inside.all() if centres.ndim <= 1 else inside.mean() > 0.5)


def _is_arithmetic(before: np.ndarray, after: np.ndarray, centres: np.ndarray) -> bool:
    """Returns whether all edges were scaled or shifted alike, off the cells' centres."""
    if not np.isfinite([before, after]).all() or not np.ptp(before):
        return False
    slope, shift = np.polyfit(before.ravel(), after.ravel(), 1)
    alike = np.allclose(slope * before + shift, after, rtol=0, atol=1e-5 * np.abs(after).max())
    old, new = (np.abs(edges.mean(-1) - centres).sum() for edges in (before, after))
    return bool(alike and new > old + 1e-6 * np.abs(before).sum())


def _coarsened(
    found: xr.Variable,
    original: xr.Variable,
    owner: xr.Variable,
    variables: Mapping[str, xr.Variable],
) -> bool:
    """Returns whether `coarsen` has averaged these bounds along with the data.

    That shows as gaps between all the cells, where those of the file met.
    """
    if not (
        owner.ndim == 1 and found.ndim == original.ndim == 2 and 2 < found.size < original.size
    ):
        return False
    fields = (v for v in variables.values() if v is not owner and owner.dims[0] in v.dims)
    if not any(since_opening(field) >= Level.SUMMARISED for field in fields):
        return False
    if find_selection(found) and not _computed(found):
        return False

    def meet(bounds: xr.Variable) -> np.ndarray:
        """Returns, for each pair of neighbouring cells, whether they share an edge."""
        edges = np.sort(np.sort(_as_floats(bounds.values)), axis=0)
        return np.abs(edges[1:, 0] - edges[:-1, -1]) <= 1e-3 * np.ptp(edges[1:], axis=-1)

    return bool(meet(original).all() and not meet(found).any())


def _left_out(name: str) -> Note:
    return Note(f"Left out {name!r}, as after a step it no longer bounds its coordinate's cells.")


def _undone(name: str) -> Note:
    return Note(
        f"{name!r} is stored as its file has it: it is not data, yet a step computed on it."
    )
