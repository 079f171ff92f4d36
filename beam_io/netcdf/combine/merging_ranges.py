"""The rule for valid ranges: what a file marks as invalid stays so in the store, and nothing else.

The store's range spans those of all files, in its own encoding. A value that only its own file's
range excludes is written as missing.
"""

from collections.abc import Mapping

import numpy as np

from beam_io.netcdf.cf import valid_range
from beam_io.netcdf.cf.coding import Coding
from beam_io.netcdf.cf.recoding import Adjustment
from beam_io.netcdf.cf.valid_range import RANGES, UNLIMITED, VALID, Limits
from beam_io.netcdf.combine.draft import DatasetDraft
from beam_io.netcdf.combine.variants import Variants
from beam_io.netcdf.description import Variable
from beam_io.text import listed
from beam_io.values import JSON

Changes = dict[str, JSON]
"""To attributes. None takes one away."""


def follow_values(
    draft: DatasetDraft, held: Variants, coding: Coding
) -> tuple[Changes, dict[Variable, Adjustment]]:
    """What must change in the attributes and in each variant's values, given the store's coding."""
    old = draft.existing.variables[held.name] if draft.existing else None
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
    elif held.first.coding.packed and not coding.packed and _was_left_packed(old, held.first):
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
    return {key: value for key in VALID if (value := variable.attr(key)) is not None}


def _was_left_packed(old: Variable, new: Variable) -> bool:
    """The first release unpacked values and kept the range of their integers."""
    integers = all(np.asarray(value).dtype.kind == "i" for value in _valid(old).values())
    return integers and _valid(old) == _valid(new)


def _default_fill(coding: Coding, stored: Coding) -> float | None:
    """Without a `_FillValue`, netCDF masks this number. Recoded, it would pass for a value."""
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
    if keys:
        draft.findings.note(
            f"Left out {listed(f'{held.name}:{key}' for key in sorted(keys))}, which would not "
            "describe the store's numbers."
        )
    return dict.fromkeys(keys)
