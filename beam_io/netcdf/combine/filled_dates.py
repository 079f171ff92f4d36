"""The times of filled steps: their coordinate, their bounds, and others that move with them."""

from dataclasses import replace

import numpy as np

from beam_io.engine import grid
from beam_io.engine.lazy_arrays import InMemory
from beam_io.netcdf.cf import recoding, times
from beam_io.netcdf.cf.cadence import alongside
from beam_io.netcdf.cf.coding import Coding, comparable
from beam_io.netcdf.combine.axis import Axis, mask_of
from beam_io.netcdf.combine.coverage import Cover
from beam_io.netcdf.combine.draft import DatasetDraft
from beam_io.netcdf.combine.pieces import StoreVariable
from beam_io.netcdf.combine.variable_dims import Evidence
from beam_io.netcdf.combine.variants import Variants
from beam_io.netcdf.description import VariableBlock, base_name


def dates_at_filled_steps(
    draft: DatasetDraft, held: Variants, dims: tuple[str, ...], cover: Cover, evidence: Evidence
) -> np.ndarray | None:
    """Returns all of a variable that dates the steps, or None if it is missing at filled ones.

    That is the coordinate, and times such as its bounds wherever the steps on both sides of a gap
    have them alike. Times are in microseconds.
    """
    if not (cover.axes and (axis := cover.axes[-1]).filled):
        return None
    if axis.has_coordinate(held.name):
        return axis.steps if len(dims) == 1 else None
    if axis.cadence is None or not axis.is_dated_by(held.first):
        return None
    assert axis.steps is not None and axis.coordinate is not None
    values = _gathered(draft, held, dims, cover, evidence)
    steps = np.moveaxis(values, dims.index(axis.dim), 0)
    are_bounds = base_name(held.name) == axis.coordinate.attr("bounds")
    for start, stop in axis.filled:
        sides, wanted = [start - 1, stop], axis.steps[start:stop]
        for at in np.ndindex(steps.shape[1:]):
            known = [side for side in sides if not _absent(steps[side][at])]
            own = steps[(known, *at)]
            found = alongside(axis.cadence, axis.steps[known], own, wanted, are_bounds)
            if found is not None:
                steps[(slice(start, stop), *at)] = found
    return values


def lacks_values(axis: Axis, dims: tuple[str, ...], dates: np.ndarray | None) -> bool:
    """Whether a variable with these `dates` is missing at some of the axis's filled steps."""
    if dates is None:
        return bool(axis.filled)
    filled = mask_of(axis.filled, axis.size)
    return bool(_absent(dates.compress(filled, dims.index(axis.dim))).any())


def _gathered(
    draft: DatasetDraft, held: Variants, dims: tuple[str, ...], cover: Cover, evidence: Evidence
) -> np.ndarray:
    """Returns the values that the store and the files have of a small variable, in their places."""
    axis, shape = cover.axes[-1], tuple(draft.sizes[dim] for dim in dims)
    values = np.full(shape, times.NAT if held.first.coding.timed else np.nan)
    if draft.existing is not None and held.in_store:
        coding, along = draft.existing.variables[held.name].coding, dims.index(axis.dim)
        old = comparable(coding.decode(*draft.existing.values[held.name].read()), coding)
        real = np.moveaxis(old, along, 0)[axis.stored_at()[axis.in_store]]
        np.moveaxis(values, along, 0)[axis.in_store] = real
    plain, axes = Coding.of(values.dtype, {}), tuple(own.dim for own in cover.axes)
    placed = StoreVariable("", dims, shape, plain, axes, cover.parts)
    for i in (i for i in held.holders if draft.files[i].input.id in cover.parts):
        file, own = draft.files[i], evidence.values(held, i).astype(values.dtype)
        has = tuple(dim for dim in held.dims if file.size(dim) is not None)[: own.ndim]
        block = VariableBlock(
            file.input.id, "", InMemory.of(own), held.name, has, grid.whole(own.shape), plain
        )
        for piece in placed.pieces(block):
            (values[grid.slices(piece.region)],) = piece.values.read()
    return values


def _absent(values: np.ndarray) -> np.ndarray:
    return np.isnan(values) if values.dtype.kind == "f" else values == times.NAT


def encode_dates(dates: np.ndarray, coding: Coding, what: str) -> np.ndarray:
    """Returns the stored numbers of times in microseconds, or of plain numbers."""
    raw = np.full(dates.shape, 0 if coding.missing is None else coding.missing, coding.dtype)
    values = dates[known := ~_absent(dates)]
    if coding.decoded == "|O":
        values = np.asarray(times.cftime_dates(values, str(coding.calendar)), object)
    elif coding.timed:
        values = values.view(f"{np.dtype(coding.decoded).kind}8[us]")
    if coding.timed and coding.dtype == "<f8":
        # Such floats hold every time as nearly as the files' own do.
        raw[known] = replace(coding, lossy=True).encode(values)[0]
    else:
        raw[known] = recoding.encode(values, coding, what)
    return raw
