"""The rule for a variable's dimensions.

A variable is written once along each concat dimension that it lacks, if the files agree on it.
Otherwise it gains the fewest dimensions that leave every file's value in place. A grid is the
exception: it may differ by rounding, and no more.
"""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from beam_io.planning import grid
from beam_io.planning.netcdf import fingerprints, times
from beam_io.planning.netcdf.base import REBUILD
from beam_io.planning.netcdf.coverage import Cover, Part, disagreements, files_at
from beam_io.planning.netcdf.draft import Draft
from beam_io.planning.netcdf.encodings import TimeFacts
from beam_io.planning.netcdf.fingerprints import Answers, Fingerprint, differ_by_rounding
from beam_io.planning.netcdf.holdings import Holding
from beam_io.planning.netcdf.placement import Axis
from beam_io.planning.values import Values
from beam_io.text import listed


class Evidence:
    """What is known of the files' values: their indexes, and the answers to the questions."""

    def __init__(self, draft: Draft, answers: Iterable[Answers]) -> None:
        self._draft = draft
        self._answers: dict[str, list[tuple[Fingerprint, ...]]] = {}
        self._by_name: dict[int, dict[str, list[Fingerprint]]] = {}
        self._of_index: dict[tuple[Values, str], np.ndarray] = {}
        for answer in answers:
            self._answers.setdefault(answer.input_id, []).append(answer.fingerprints)

    def _fingerprints(self, name: str, i: int) -> list[Fingerprint]:
        found: dict[grid.Region, Fingerprint] = {}
        for group in self._answers.get(self._draft.files[i].input.id, ()):
            if id(group) not in self._by_name:
                self._by_name[id(group)] = {}
                for one in group:
                    self._by_name[id(group)].setdefault(one.name, []).append(one)
            # By region, since a file that is listed twice answers twice.
            found |= {one.region: one for one in self._by_name[id(group)].get(name, ())}
        return [found[region] for region in sorted(found)]

    def digests(self, holding: Holding, i: int) -> np.ndarray:
        along = self._draft.questions[holding.name].along
        if index := self._draft.files[i].index(holding.name):
            if (key := (index.steps, holding.name)) not in self._of_index:
                steps = index.steps.array()
                dims = holding.dims[: steps.ndim]
                self._of_index[key] = fingerprints.digests(
                    steps, dims, grid.whole(steps.shape), along
                )
            return self._of_index[key]
        parts = self._fingerprints(holding.name, i)
        total = np.zeros(max((p.start + p.digests.shape[0] for p in parts), default=1), np.uint64)
        for part in parts:
            total[part.start :][: part.digests.shape[0]] += part.digests.array()
        return total

    def values(self, holding: Holding, i: int) -> np.ndarray:
        """Of a grid, in the variable's own dimension order."""
        file = self._draft.files[i]
        if index := file.index(holding.name):
            return index.steps.array()
        variable = file.variable(holding.name)
        assert variable is not None
        parts = [
            (p.region, p.values.array()) for p in self._fingerprints(holding.name, i) if p.values
        ]
        values = np.empty(
            [file.size(d) or 0 for d in variable.dims], parts[0][1].dtype if parts else "f8"
        )
        for region, part in parts:
            values[grid.slices(region)] = part
        return values.transpose(match_dims(variable.dims, holding.dims))

    def time_facts(self, holding: Holding) -> TimeFacts:
        facts = TimeFacts()
        for i in holding.holders if holding.first.coding.timed else ():
            if index := self._draft.files[i].index(holding.name):
                steps = index.steps.array()
                facts |= TimeFacts(index.resolution, int(steps[steps != times.NAT].min(initial=0)))
            for part in self._fingerprints(holding.name, i):
                facts |= TimeFacts(part.resolution, part.earliest)
        return facts


def match_dims(source: Sequence[str], target: Sequence[str]) -> list[int]:
    """The source axis of each target dimension that the source has. A name may repeat."""
    free = list(enumerate(source))
    axes = []
    for dim in target:
        if match := next((pair for pair in free if pair[1] == dim), None):
            free.remove(match)
            axes.append(match[0])
    return axes


@dataclass(frozen=True)
class Resolution:
    axes: list[Axis]
    cover: Cover


def resolve(draft: Draft, holding: Holding, evidence: Evidence) -> Resolution:
    axes = draft.needed_axes(holding)
    found = Resolution(axes, draft.cover(holding, axes))
    ordered_by_it = any(a.coordinate == holding.name and a.steps is not None for a in axes)
    if draft.base is not None and not axes:
        _compare_with_store(draft, holding, evidence)
    elif found.cover.shared and not ordered_by_it:
        found = _settle(draft, holding, evidence, found)
    _check_present(draft, holding, found)
    return found


def _settle(draft: Draft, holding: Holding, evidence: Evidence, found: Resolution) -> Resolution:
    name, holders, findings = holding.name, draft.holders(holding), draft.findings
    stepwise = draft.questions[name].along is not None

    def clashes(axes: Sequence[Axis]) -> Iterable[tuple[int, int]]:
        return disagreements(holders, axes, lambda i: evidence.digests(holding, i), stepwise)

    if not any(clashes(found.axes)):
        return found
    if draft.is_grid(holding) and (settled := _settle_grid(draft, holding, evidence)):
        return settled
    every = draft.axes_for(holding)
    spare = [] if draft.base else [axis for axis in every if all(axis is not a for a in found.axes)]
    axes = found.axes
    for gained in (c for n in range(len(spare)) for c in itertools.combinations(spare, n + 1)):
        axes = [axis for axis in every if any(axis is a for a in (*found.axes, *gained))]
        if not any(clashes(axes)):
            break
    else:
        pairs = listed(
            f"{draft.files[i].input.name} and {draft.files[j].input.name}" for i, j in clashes(axes)
        )
        message = f"{name!r} has different values at the same place in {pairs}."
        if draft.options.overlap == "error":
            findings.conflict(
                message,
                'Choose one with overlap="first" or "last" (--overlap), rename it per file in a '
                f"step before the writer, or {holding.drop_it}.",
            )
        else:
            findings.note(f"{message} The {draft.options.overlap} is kept.")
    if len(axes) > len(found.axes):
        dims = " and ".join(repr(a.dim) for a in axes if all(a is not b for b in found.axes))
        findings.note(f"{name!r} differs between files, so it gains the dimension {dims}.")
    return Resolution(axes, draft.cover(holding, axes))


def _settle_grid(draft: Draft, holding: Holding, evidence: Evidence) -> Resolution | None:
    """None for bounds that differ, which can gain a dimension like any variable."""
    variants: dict[bytes, list[int]] = {}
    for i in draft.holders(holding):
        variants.setdefault(evidence.digests(holding, i).tobytes(), []).append(i)
    groups = list(variants.values())
    # The most precise grid is kept. Of equally precise ones, that which most files have.
    kept = max(groups, key=lambda group: (evidence.values(holding, group[0]).itemsize, len(group)))
    values = evidence.values(holding, kept[0])
    others = [g for g in groups if g is not kept]
    different = [
        g for g in others if not differ_by_rounding(values, evidence.values(holding, g[0]))
    ]
    name, source = holding.name, draft.files[kept[0]].input.name
    if not different:
        draft.findings.note(
            f"{name!r} differs between files by rounding only. That of {source} is kept."
        )
    elif holding.first.role == "support":
        return None
    else:
        flipped = all(
            np.array_equal(np.flip(evidence.values(holding, g[0])), values) for g in different
        )
        files = listed((draft.files[i].input.name for group in different for i in group), 10)
        draft.findings.conflict(
            f"The grid differs: {name!r} {'is flipped' if flipped else 'has other values'} in "
            f"{files}, compared with {source}.",
            f"{'Sort' if flipped else 'Regrid'} the files in a step before the writer"
            + (
                f", or add {name!r} to concat_dim if they follow each other along it."
                if holding.first.is_index
                else f", or make it a data variable there with reset_coords({name!r})."
            ),
        )
    return Resolution([], Cover({kept[0]: [()]}, [], True))


def _compare_with_store(draft: Draft, holding: Holding, evidence: Evidence) -> None:
    assert draft.base is not None
    stored = draft.base.constants[holding.name]
    differing = [
        i
        for i in draft.holders(holding)
        if not np.array_equal(evidence.digests(holding, i), stored.digests.array())
    ]
    if differing and draft.is_grid(holding) and stored.values is not None:
        values = stored.values.array().transpose(
            match_dims(draft.base.dims[holding.name], holding.dims)
        )
        differing = [
            i for i in differing if not differ_by_rounding(values, evidence.values(holding, i))
        ]
        if not differing:
            draft.findings.note(f"{holding.name!r} differs from the store's by rounding only.")
    if differing:
        draft.findings.conflict(
            f"The store has one value of {holding.name!r} for all steps, and it differs in "
            f"{listed(draft.files[i].input.name for i in differing)}.",
            REBUILD,
        )


def _check_present(draft: Draft, holding: Holding, found: Resolution) -> None:
    """Every place must have the variable in some file, even if it is written once."""
    axes = found.axes or draft.axes_for(holding)
    holes: list[Part] = draft.cover(holding, axes).holes if axes else []
    if not holes:
        return
    there = sorted({i for hole in holes[:50] for i in files_at(hole, axes)} - set(holding.holders))
    where = (
        f"from {listed((draft.files[i].input.name for i in there), 10)}"
        if there
        else "where no file lies"
    )
    message = f"{holding.name!r} is absent {where}, first at {_describe(holes[0], axes)}."
    if draft.options.missing == "error":
        draft.findings.conflict(
            message,
            "If each variable has its own files, their coordinates disagree or a file is missing. "
            f'Fill the holes with missing="fill" (--missing fill), or {holding.drop_it}.',
        )
    elif found.axes:
        draft.findings.note(f"{message} It is filled with missing values there.")
    else:
        draft.findings.note(f"{message} The other files' value is written once.")


def _describe(part: Part, axes: Sequence[Axis]) -> str:
    return ", ".join(
        f"{axis.dim} position {run.target}"
        if axis.steps is None
        else f"{axis.dim} {times.describe_step(axis.steps[run.target], axis.calendar)}"
        for axis, run in zip(axes, part, strict=True)
    )
