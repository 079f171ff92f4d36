"""Placing files that no coordinate can order.

Each takes a slot: a stretch of the axis that it shares only with files of other variables, or at
other places along the other concat dimensions.
"""

import collections
from collections.abc import Hashable, Sequence

import numpy as np

from beam_io.engine.combiner import Findings
from beam_io.netcdf.cf import times
from beam_io.netcdf.combine.members import check_names_match
from beam_io.netcdf.combine.repeats import check_repeats_between
from beam_io.netcdf.combine.survey import Survey, data_variables
from beam_io.text import listed, natural
from beam_io.values import digest

_SPELLED = 64
_SortKey = tuple[float | str, str]


def take_slots(
    seen: Survey,
    outer_slots: Sequence[Hashable],
    present: list[int],
    findings: Findings,
    before: np.ndarray | None = None,
) -> tuple[dict[int, int], int]:
    """Returns where each of the `present` files starts, and the length of the axis.

    `outer_slots` has each file's place along the other concat dimensions, and `before` the
    coordinate of an existing store.
    """
    slots: dict[_SortKey, list[int]] = {}
    for i, slot in zip(present, _slot_keys(seen, outer_slots, present, findings), strict=True):
        slots.setdefault(slot, []).append(i)
    starts: dict[int, int] = {}
    size = 0
    for slot in sorted(slots):
        first = slots[slot][0]
        odd = [i for i in slots[slot] if not _same_steps(seen, first, i)]
        if odd:
            findings.conflict(
                f"{seen.files[first].input.name} and "
                f"{listed(seen.files[i].input.name for i in odd)} "
                f"take the same place along {seen.dim!r}, but their steps along it differ.",
                "Convert them to separate stores, or correct their keys.",
            )
        starts |= dict.fromkeys(slots[slot], size)
        size += seen.lengths[first] or 0
    check_repeats_between(seen, [slots[slot][0] for slot in sorted(slots)], before, findings)
    return starts, size


def take_outer_slots(
    seen: Survey, others: Sequence[str], findings: Findings
) -> tuple[dict[int, int], int]:
    """Does the same along a concat dimension that is not the last. `others` are all the rest."""
    # Where only names can place the files, each period's are counted through on their own.
    periods = [tuple(x.steps for x in f.indexes if x.name in others) for f in seen.files]
    starts, size = take_slots(seen, periods, seen.present, findings)
    if any(i not in seen.values and seen.position(i) is None for i in seen.present):
        fields, filled = data_variables(seen), collections.defaultdict(set)
        for i in seen.present:
            for name in fields[i]:
                filled[periods[i], name].add(starts[i])
        most = max(map(len, filled.values()), default=0)
        if short := [
            i for i in seen.present if any(len(filled[periods[i], n]) < most for n in fields[i])
        ]:
            findings.conflict(
                f"Nothing says where along {seen.dim!r} these files belong, as their period has "
                f"fewer files than others: {listed(seen.files[i].input.name for i in short)}.",
                f"Give each dataset a {seen.dim!r} coordinate in a step before the writer.",
            )
    return starts, size


def _slot_keys(
    seen: Survey, outer_slots: Sequence[Hashable], present: list[int], findings: Findings
) -> Sequence[_SortKey]:
    """Returns a sort key for each file, equal for files that share a slot.

    It comes from their keys' positions, or else their coordinates, or else their order in the list.
    """
    positions = [(at, "") for i in present if (at := seen.position(i)) is not None]
    if len(positions) == len(present):
        return positions
    arrays = [seen.values[i] for i in present if i in seen.values]
    if len(arrays) == len(present):
        labels = [_label(values) for values in arrays]
        if all(seen.files[i].input.ordinal is not None for i in present):
            firsts: dict[str, int] = {}
            return [(firsts.setdefault(label, len(firsts)), "") for label in labels]
        if any(values.dtype.kind not in "iuf" for values in arrays):
            return [(natural(label), label) for label in labels]
        falling = any(v.size > 1 for v in arrays) and all((v[1:] < v[:-1]).all() for v in arrays)
        lows = [np.sort(v[v != times.NAT])[:1].tolist() or [0] for v in arrays]
        return [
            (-low if falling else low, label) for (low,), label in zip(lows, labels, strict=True)
        ]
    ranks = _ranks(seen, outer_slots, present)
    check_names_match(seen, outer_slots, dict(zip(present, ranks, strict=True)), findings)
    return [(rank, "") for rank in ranks]


def _label(values: np.ndarray) -> str:
    """Returns a short text that is equal for equal values, and sorts by the first few."""
    return repr(values[:_SPELLED].tolist()) + "".join(
        digest(values[at : at + 2**16].tolist()) for at in range(_SPELLED, len(values), 2**16)
    )


def _ranks(seen: Survey, outer_slots: Sequence[Hashable], present: list[int]) -> list[int]:
    """Numbers the slots: each file takes the first that none of its variables has filled."""
    fields = data_variables(seen)
    taken: dict[Hashable, int] = {}
    twins: dict[Hashable, int] = {}
    ranks = []
    for i in present:
        file = seen.files[i]
        uses = [(outer_slots[i], name) for name in fields[i] or [""]]
        # A file that is listed twice takes one slot, and so shows up as an overlap.
        twin = (outer_slots[i], file.input.origin, file.input.view)
        rank = twins.setdefault(twin, max(taken.get(use, 0) for use in uses))
        taken |= {use: max(taken.get(use, 0), rank + 1) for use in uses}
        ranks.append(rank)
    return ranks


def _same_steps(seen: Survey, i: int, j: int) -> bool:
    """Whether two files have equal coordinates, or without those equal lengths."""
    a, b = seen.values.get(i), seen.values.get(j)
    if a is None or b is None:
        return seen.lengths[i] == seen.lengths[j]
    return bool(np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind == "f"))
