"""Steps that two files both hold, and steps that none holds."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from beam_io.engine.combiner import Findings
from beam_io.engine.inputs import Input
from beam_io.netcdf.cf.gaps import find_gaps
from beam_io.netcdf.description import Gaps, Overlap
from beam_io.text import count, listed

Label = Callable[[float], str]
_COMPARED = 4


class FileSteps(NamedTuple):
    input: Input
    steps: np.ndarray
    """Rising."""
    outer_slot: Hashable
    """The file's place along the other concat dimensions."""
    fields: frozenset[str]


@dataclass(frozen=True)
class Clash:
    """Two files that overlap."""

    text: str
    fields: frozenset[str]
    steps: dict[str, list[int]]
    """By input: where the first few steps that they share lie in it."""

    @classmethod
    def of(cls, a: FileSteps, b: FileSteps, label: Label) -> "Clash":
        if a.input.is_twin(b.input):
            return cls(f"{a.input.name} is listed twice", frozenset(), {})
        shared = step_range(b.steps[0], min(a.steps[-1], b.steps[-1]), label)
        _, *places = np.intersect1d(a.steps, b.steps, assume_unique=True, return_indices=True)
        steps = {s.input.id: at[:_COMPARED].tolist() for s, at in zip((a, b), places, strict=True)}
        return cls(f"{a.input.name} and {b.input.name} ({shared})", a.fields & b.fields, steps)


def resolve_overlaps(
    spans: Sequence[FileSteps],
    dim: str,
    policy: Overlap,
    findings: Findings,
    label: Label,
) -> tuple[list[np.ndarray | None], list[Clash]]:
    """Per span, a mask of the steps that it keeps, or None for all. And the forbidden overlaps.

    Two files overlap when their ranges meet, unless each has a data variable that the other
    lacks: those are merged. The loser gives up every step within the winner's range.
    """
    masks: dict[int, np.ndarray] = {}
    clashes = []

    def give_up(i: int, first: float, last: float) -> None:
        steps = spans[i].steps
        masks[i] = masks.get(i, True) & ((steps < first) | (steps > last))

    active: dict[Hashable, dict[frozenset[str], list[int]]] = {}
    rivals = _rivals({span.fields for span in spans})
    for i in sorted(range(len(spans)), key=lambda i: spans[i].steps[0]):
        span, outer_slot = spans[i], active.setdefault(spans[i].outer_slot, {})
        first, last = span.steps[0], span.steps[-1]
        for fields in rivals[span.fields]:
            outer_slot[fields] = [
                j for j in outer_slot.get(fields, ()) if spans[j].steps[-1] >= first
            ]
            for j in outer_slot[fields]:
                other = spans[j]
                if policy == "error":
                    clashes.append(Clash.of(other, span, label))
                if policy == "last":
                    give_up(j, first, last)
                else:
                    give_up(i, other.steps[0], other.steps[-1])
            outer_slot[fields] = [j for j in outer_slot[fields] if j not in masks or masks[j].any()]
        if i not in masks or masks[i].any():
            outer_slot[span.fields].append(i)

    if masks and not clashes:
        dropped = sum(int((~mask).sum()) for mask in masks.values())
        findings.note(
            f"Left out {count(dropped, 'overlapping step')} along {dim!r} of "
            f"{listed(spans[i].input.name for i in sorted(masks))}, as overlap is {policy!r}."
        )
    return [masks.get(i) for i in range(len(spans))], clashes


def _rivals(kinds: set[frozenset[str]]) -> dict[frozenset[str], list[frozenset[str]]]:
    ordered = sorted(kinds, key=sorted)
    return {a: [b for b in ordered if a <= b or b <= a] for a in ordered}


def step_range(first: float, last: float, label: Label) -> str:
    return label(first) if first == last else f"{label(first)} to {label(last)}"


def report_gaps(
    steps: np.ndarray,
    stored: int,
    spans: Sequence[FileSteps],
    dim: str,
    policy: Gaps,
    findings: Findings,
    label: Label,
) -> None:
    gaps = find_gaps(steps)
    found = [] if gaps is None else [at for at in gaps.tolist() if at + 1 >= stored]
    if not found:
        return

    def neighbour(at: int) -> str:
        holders = (s.input.name for s in spans if s.steps[0] <= steps[at] <= s.steps[-1])
        return f"{label(steps[at])} ({'the store' if at < stored else next(holders)})"

    places = [f"between {neighbour(at)} and {neighbour(at + 1)}" for at in found[:10]]
    more = f" (and {len(found) - 10:,} more)" if len(found) > 10 else ""
    message = f"{dim!r} has {count(len(found), 'gap')}: {'; '.join(places)}{more}."
    if policy == "error":
        findings.conflict(message, 'Add the missing files, or accept gaps with gaps="warn".')
    else:
        findings.warn(message)
