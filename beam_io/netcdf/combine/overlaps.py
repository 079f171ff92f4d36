"""Steps that two files both hold, and steps that none holds."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from beam_io.engine import grid
from beam_io.engine.combiner import Findings
from beam_io.engine.grid import Region
from beam_io.engine.inputs import Input
from beam_io.netcdf.cf.gaps import find_gaps
from beam_io.netcdf.combine.questions import Answers, DatasetQuestions, Question
from beam_io.netcdf.description import VariableBlock
from beam_io.netcdf.options import Gaps, Overlap
from beam_io.text import count, listed

Label = Callable[[float], str]
"""A function that describes a step for a message."""
_PROBED_STEPS = 4
_PROBED_PAIRS = 3


class FileSteps(NamedTuple):
    """One file's steps along the last concat dimension."""

    input: Input
    steps: np.ndarray
    """Its coordinate, turned so that it rises, or else its positions."""
    outer_slot: Hashable
    """The file's place along the other concat dimensions."""
    fields: frozenset[str]
    """The names of its data variables."""


@dataclass(frozen=True)
class Clash:
    """Two files that overlap."""

    text: str
    fields: frozenset[str]
    """The data variables that both have."""
    steps: dict[str, list[int]]
    """For each of the two inputs, where the first few steps that they share lie in it."""

    @classmethod
    def of(cls, a: FileSteps, b: FileSteps, label: Label) -> "Clash":
        if a.input.is_twin(b.input):
            return cls(f"{a.input.name} is listed twice", frozenset(), {})
        shared = step_range(b.steps[0], min(a.steps[-1], b.steps[-1]), label)
        _, *places = np.intersect1d(a.steps, b.steps, assume_unique=True, return_indices=True)
        steps = {
            s.input.id: at[:_PROBED_STEPS].tolist() for s, at in zip((a, b), places, strict=True)
        }
        return cls(f"{a.input.name} and {b.input.name} ({shared})", a.fields & b.fields, steps)


def resolve_overlaps(
    spans: Sequence[FileSteps],
    dim: str,
    policy: Overlap,
    findings: Findings,
    label: Label,
) -> tuple[list[np.ndarray | None], list[Clash]]:
    """Returns for each file a mask of the steps it keeps (None for all), and forbidden overlaps.

    Two files overlap when their ranges meet, unless each has a data variable that the other lacks:
    those are merged. The loser drops every step within the winner's range.
    """
    masks: dict[int, np.ndarray] = {}
    clashes = []

    def drop_steps(i: int, first: float, last: float) -> None:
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
                if _lies_in_gap(span, other):
                    continue
                if policy == "error":
                    clashes.append(Clash.of(other, span, label))
                if policy == "last":
                    drop_steps(j, first, last)
                else:
                    drop_steps(i, other.steps[0], other.steps[-1])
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


def _lies_in_gap(late: FileSteps, other: FileSteps) -> bool:
    """Whether a file lies within one gap of a source store, which was written without it."""
    if not other.input.origin.is_store:
        return False
    before = int(other.steps.searchsorted(late.steps[0])) - 1
    gaps = find_gaps(other.steps)
    return gaps is not None and before in gaps and late.steps[-1] < other.steps[before + 1]


def _rivals(kinds: set[frozenset[str]]) -> dict[frozenset[str], list[frozenset[str]]]:
    """Returns for each set of variables those that it can overlap: its subsets and supersets."""
    ordered = sorted(kinds, key=sorted)
    return {a: [b for b in ordered if a <= b or b <= a] for a in ordered}


def step_range(first: float, last: float, label: Label) -> str:
    return label(first) if first == last else f"{label(first)} to {label(last)}"


def report_gaps(
    steps: np.ndarray,
    stored: int,
    spans: Sequence[FileSteps],
    dim: str,
    policy: Gaps | None,
    findings: Findings,
    label: Label,
) -> None:
    """Warns of or refuses gaps in a regular axis, except among its first `stored` steps."""
    gaps = find_gaps(steps)
    found = [] if gaps is None else [at for at in gaps.tolist() if at + 1 >= stored]
    if policy != "error" and len(spans) == 1 and spans[0].input.made_from:
        # The transform that combined the files has told of theirs, as its own `gaps` asked.
        found = [at for at in found if steps[at] < spans[0].steps[0]]
    if not found:
        return

    def neighbour(at: int) -> str:
        holders = (s.input.name for s in spans if s.steps[0] <= steps[at] <= s.steps[-1])
        return f"{label(steps[at])} ({'the store' if at < stored else next(holders, 'the store')})"

    places = [f"between {neighbour(at)} and {neighbour(at + 1)}" for at in found[:10]]
    more = f" (and {len(found) - 10:,} more)" if len(found) > 10 else ""
    message = f"{dim!r} has {count(len(found), 'gap')}: {'; '.join(places)}{more}."
    if policy == "error":
        findings.conflict(message, 'Add the missing files, or accept gaps with gaps="warn".')
    else:
        findings.warn(message)


@dataclass(frozen=True)
class OverlapProbe:
    """The `Questions` of a job that will be refused for overlapping files.

    It compares a few of the steps that they share, since the remedy depends on whether those agree.
    """

    dim: str
    clashes: Sequence[Clash]
    as_numbers: frozenset[str]
    """The times that are compared undecoded."""

    def ask(self, block: VariableBlock) -> Iterator[tuple[str, VariableBlock]]:
        steps = {
            step
            for clash in self.clashes[:_PROBED_PAIRS]
            if block.name in clash.fields
            for step in clash.steps.get(block.input_id, ())
        }
        for step in sorted(steps):
            region = grid.intersect(block.region, self._step(block, step))
            if grid.volume(region):
                values = block.values.cut(grid.relative(region, block.region))
                yield block.input_id, replace(block, region=region, values=values)

    def _step(self, block: VariableBlock, step: int) -> Region:
        spans = zip(block.dims, block.region, strict=True)
        return tuple((step, step + 1) if dim == self.dim else span for dim, span in spans)

    def answer(self, blocks: Sequence[VariableBlock]) -> Iterator[Answers]:
        asked = {b.name: Question(self.dim, as_numbers=b.name in self.as_numbers) for b in blocks}
        yield DatasetQuestions(asked).measure(blocks)

    def conflict(self, answers: Sequence[Answers]) -> tuple[str, str]:
        """Returns the refusal's message and its remedy."""
        parts: dict[tuple[str, str, int], dict[Region, int]] = {}
        for answer in answers:
            for one in answer.fingerprints:
                own = parts.setdefault((answer.input_id, one.name, one.start), {})
                own[one.region] = one.digests.array().item()
        digests = {key: sum(own.values()) % 2**64 for key, own in parts.items()}
        differing = {
            n for c in self.clashes[:_PROBED_PAIRS] for n in c.fields if _differ(c, n, digests)
        }
        message = f"Files overlap along {self.dim!r}: {listed((c.text for c in self.clashes), 10)}."
        if not differing:
            return message, (
                'Choose which file wins with overlap="first" or "last" (--overlap), '
                "or take one off the list."
            )
        return (
            f"{message} The steps that they share hold different values of "
            f"{listed(map(repr, sorted(differing)))}.",
            "If they are members of an ensemble, give them a dimension: "
            f'concat_dim=["member", "{self.dim}"] (--concat-dim member,{self.dim}). '
            "If each file was reduced on its own, as with a monthly mean of daily files, use "
            'Reduce("MS") (--reduce MS) in place of that step. Only if one file '
            "supersedes the other, choose it with overlap (--overlap).",
        )


def _differ(clash: Clash, name: str, digests: Mapping[tuple[str, str, int], int]) -> bool:
    """Whether the two files have different values of the variable at the probed steps."""
    found = (tuple(digests.get((id_, name, s)) for s in own) for id_, own in clash.steps.items())
    return len(set(found)) > 1
