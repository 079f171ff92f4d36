"""Steps that two files both hold, and steps that none holds."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from beam_io.planning.inputs import Input
from beam_io.planning.layout import Findings
from beam_io.text import count, listed

Label = Callable[[Any], str]


@dataclass(frozen=True)
class Span:
    input: Input
    steps: np.ndarray
    """Rising."""
    lane: Hashable
    """The file's place along the other concat dimensions."""
    fields: frozenset[str]


def resolve_overlaps(
    spans: Sequence[Span],
    dim: str,
    policy: str,
    findings: Findings,
    label: Label,
    stored_until: Any,
) -> list[Any]:
    """Per span, an index of the steps that it keeps.

    Two files overlap when their ranges meet, unless each has a data variable that the other
    lacks: those are merged. The loser gives up every step within the winner's range.
    """
    masks: dict[int, np.ndarray] = {}
    clashes = []

    def give_up(i: int, first: Any, last: Any) -> None:
        steps = spans[i].steps
        masks[i] = masks.get(i, True) & ((steps < first) | (steps > last))

    active: dict[Hashable, dict[frozenset[str], list[int]]] = {}
    rivals = _rivals({span.fields for span in spans})
    for i in sorted(range(len(spans)), key=lambda i: spans[i].steps[0]):
        span, lane = spans[i], active.setdefault(spans[i].lane, {})
        first, last = span.steps[0], span.steps[-1]
        for fields in rivals[span.fields]:
            lane[fields] = [j for j in lane.get(fields, ()) if spans[j].steps[-1] >= first]
            for j in lane[fields]:
                other = spans[j]
                until = min(last, other.steps[-1])
                clashes.append(
                    f"{other.input.name} is listed twice"
                    if other.input.content == span.input.content
                    else f"{other.input.name} and {span.input.name} ({_range(first, until, label)})"
                )
                if policy == "last":
                    give_up(j, first, last)
                else:
                    give_up(i, other.steps[0], other.steps[-1])
            lane[fields] = [j for j in lane[fields] if j not in masks or masks[j].any()]
        if i not in masks or masks[i].any():
            lane[span.fields].append(i)

    if stored_until is not None:
        early = [i for i, span in enumerate(spans) if span.steps[0] <= stored_until]
        for i in early:
            give_up(i, spans[i].steps[0], stored_until)
        if early and policy != "first":
            findings.conflict(
                f"The store reaches {label(stored_until)} along {dim!r}, and "
                f"{listed(spans[i].input.name for i in early)} would not come after that.",
                'An append only adds later steps. Use overlap="first" (--overlap first) to add '
                'just those, or rebuild the store with if_exists="replace".',
            )
    if clashes and policy == "error":
        findings.conflict(
            f"Files overlap along {dim!r}: {listed(clashes, 10)}.",
            'Choose which file wins with overlap="first" or "last" (--overlap), '
            "or take one off the list.",
        )
    elif masks:
        dropped = sum(int((~mask).sum()) for mask in masks.values())
        findings.note(
            f"Left out {count(dropped, 'overlapping step')} along {dim!r} of "
            f"{listed(spans[i].input.name for i in sorted(masks))}, as overlap is {policy!r}."
        )
    return [masks.get(i, slice(None)) for i in range(len(spans))]


def _rivals(kinds: set[frozenset[str]]) -> dict[frozenset[str], list[frozenset[str]]]:
    ordered = sorted(kinds, key=sorted)
    return {a: [b for b in ordered if a <= b or b <= a] for a in ordered}


def _range(first: Any, last: Any, label: Label) -> str:
    return label(first) if first == last else f"{label(first)} to {label(last)}"


def report_gaps(
    steps: np.ndarray,
    stored: int,
    spans: Sequence[Span],
    dim: str,
    policy: str,
    findings: Findings,
    label: Label,
) -> None:
    """An axis is regular when at least half its intervals are alike and none is shorter.

    Alike means within 15%, which lets months and years pass.
    """
    intervals = np.diff(steps).astype(np.float64)
    if intervals.size < 2:
        return
    usual = np.sort(intervals)[(intervals.size - 1) // 2]
    gaps = intervals > 1.5 * usual
    if (np.abs(intervals[~gaps] - usual) > 0.15 * usual).any():
        return
    found = [at for at in np.flatnonzero(gaps).tolist() if at + 1 >= stored]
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
