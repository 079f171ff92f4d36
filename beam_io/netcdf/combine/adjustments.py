"""How a file's values change on their way into the store, beyond a change of encoding.

They may be rounded to `keepbits`, shifted if they index a ragged array's instances, or masked. What
a file marks as invalid stays so in the store, and nothing else: the store's valid range spans those
of all files, and a value that only its own file's range excludes is written as missing.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from beam_io.netcdf.cf import valid_range
from beam_io.netcdf.cf.coding import Coding
from beam_io.netcdf.cf.recoding import Adjustment
from beam_io.netcdf.cf.valid_range import RANGES, UNLIMITED, VALID, Limits
from beam_io.netcdf.combine.axis import Axis
from beam_io.netcdf.combine.draft import DatasetDraft
from beam_io.netcdf.combine.encodings import check_keepbits
from beam_io.netcdf.combine.older_stores import has_range_of_packed_values
from beam_io.netcdf.combine.variants import Variants
from beam_io.netcdf.description import Variable, base_name
from beam_io.text import listed
from beam_io.values import JSON

Changes = dict[str, JSON]
"""New values for attributes. None takes one away."""


def instance_axis(draft: DatasetDraft, held: Variants) -> Axis | None:
    """Returns the growing axis that the variable's values index, if it is a ragged array's."""
    dim = held.first.attr("instance_dimension") if draft.followers else None
    return next((axis for axis in draft.inner_axes if base_name(axis.dim) == dim), None)


def keepbits_of(draft: DatasetDraft, name: str) -> int | None:
    """Returns the bits of mantissa that a variable keeps: as in the store, or else as asked."""
    if draft.existing is not None and name in draft.existing.variables:
        return draft.existing.state.keepbits.get(name)
    asked = draft.options.encoding.get(name, {}).get("keepbits")
    return None if asked is None else int(asked)


def adjustments(
    draft: DatasetDraft, held: Variants, coding: Coding
) -> tuple[Changes, dict[str, Adjustment]]:
    """Returns the changes to a variable's attributes, and those to its values in each input."""
    changes, by_variant = _merge_ranges(draft, held, coding)
    if (keepbits := keepbits_of(draft, held.name)) is not None:
        check_keepbits(held.first, coding, keepbits, draft.findings)
        changes["keepbits"] = keepbits
        for v in held.variants:
            valid = Limits.of({key: v.attr(key) for key in VALID}, v.coding)
            by_variant[v] = replace(by_variant.get(v, Adjustment(valid, valid)), keepbits=keepbits)
    found = {
        draft.files[i].input.id: own for v, own in by_variant.items() for i in held.variants[v]
    }
    if axis := instance_axis(draft, held):
        placed = (i for i in held.holders if axis.runs[i])
        found = {draft.files[i].input.id: Adjustment(shift=axis.start(i)) for i in placed}
        changes |= dict.fromkeys(RANGES)
    return changes, found


def _merge_ranges(
    draft: DatasetDraft, held: Variants, coding: Coding
) -> tuple[Changes, dict[Variable, Adjustment]]:
    """Returns the changes to a variable's range attributes, and how each variant is masked."""
    old = draft.existing.variables.get(held.name) if draft.existing else None
    variants = [*held.variants, *([old] if old else [])]
    recoded = not all(v.coding.stores_like(coding) for v in variants)
    differing = {
        key for key in RANGES if any(v.attr(key) != held.first.attr(key) for v in variants)
    }
    if coding.kind == "text" or not (recoded or differing):
        return {}, {}
    given = {key for key in RANGES if any(v.attr(key) is not None for v in variants)}
    if held.first.is_time or coding.timed or draft.files[held.holders[0]].index(held.name):
        # No step of an axis can be missing, so its ranges mask nothing.
        return _leave_out(draft, held, given if recoded else differing), {}

    changes = _leave_out(draft, held, differing - set(VALID))
    actual = valid_range.numbers(held.first.attr("actual_range"), 2)
    if not changes and held.first.coding.packed and actual.size and actual.dtype.kind in "iu":
        ends = [
            end for v in held.variants for end in valid_range.decoded(actual, v.coding).tolist()
        ]
        changes["actual_range"] = None if old else [min(ends), max(ends)]
    own = {v: Limits.of(_valid(v), v.coding) for v in held.variants}
    if old is None:
        span = Limits(min(x.low for x in own.values()), max(x.high for x in own.values()))
        written: Mapping[str, JSON] = span.as_attrs(coding)
    elif has_range_of_packed_values(old, held.first):
        written = {}
    else:
        written = _valid(old)
    if given.intersection(VALID) and written != _valid(old or held.first):
        changes |= dict.fromkeys(VALID) | dict(written)
        now = listed(f"{key} {value}" for key, value in written.items()) or "no valid range"
        draft.findings.note(
            f"{held.name!r} has {now} in the store. Values that only their own file marks as "
            "invalid are stored as missing."
        )
    in_store = Limits.of(written, coding)
    return changes, {
        v: Adjustment(valid=own[v], valid_in_store=in_store, unwritten=unwritten)
        for v in held.variants
        if (unwritten := _default_fill(v.coding, coding)) is not None
        or own[v] != in_store
        or (coding.lossy and own[v] != UNLIMITED)
    }


def _valid(variable: Variable) -> dict[str, JSON]:
    """Returns the attributes that give the variable's valid range."""
    return {key: value for key in VALID if (value := variable.attr(key)) is not None}


def _default_fill(coding: Coding, stored: Coding) -> float | None:
    """Returns netCDF's default fill value, if recoding would make it pass for data.

    netCDF masks that number in a variable that has no `_FillValue`.
    """
    unmarked = "_FillValue" not in coding.attrs and np.dtype(coding.dtype).itemsize > 1
    if not (unmarked and (coding.packed or stored.packed)) or coding.stores_like(stored):
        return None
    import netCDF4

    return (
        None
        if (fill := netCDF4.default_fillvals.get(coding.dtype[1:])) is None
        else np.array(fill, coding.dtype).item()
    )


def _leave_out(draft: DatasetDraft, held: Variants, keys: set[str]) -> Changes:
    """Returns the changes that take these range attributes away, and notes that."""
    if keys:
        draft.findings.note(
            f"Left out {listed(f'{held.name}:{key}' for key in sorted(keys))}, which would not "
            "describe the store's numbers."
        )
    return dict.fromkeys(keys)
