"""How a file's values change on their way into the store, beyond a change of encoding."""

from dataclasses import replace

from beam_io.netcdf.cf.coding import Coding
from beam_io.netcdf.cf.recoding import Adjustment
from beam_io.netcdf.cf.valid_range import RANGES, VALID, Limits
from beam_io.netcdf.combine.axis import Axis
from beam_io.netcdf.combine.draft import DatasetDraft
from beam_io.netcdf.combine.encodings import check_keepbits
from beam_io.netcdf.combine.merging_ranges import Changes, follow_values
from beam_io.netcdf.combine.variants import Variants
from beam_io.netcdf.description import base_name


def instance_axis(draft: DatasetDraft, held: Variants) -> Axis | None:
    """The growing axis that the variable's values index, in a ragged array."""
    dim = held.first.attr("instance_dimension") if draft.followers else None
    return next((axis for axis in draft.inner_axes if base_name(axis.dim) == dim), None)


def keepbits_of(draft: DatasetDraft, name: str) -> int | None:
    if draft.existing is not None:
        return draft.existing.state.keepbits.get(name)
    asked = draft.options.encoding.get(name, {}).get("keepbits")
    return None if asked is None else int(asked)


def adjustments(
    draft: DatasetDraft, held: Variants, coding: Coding
) -> tuple[Changes, dict[str, Adjustment]]:
    """The changes to a variable's attributes, and by input those to its values."""
    changes, by_variant = follow_values(draft, held, coding)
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
