"""The rule for a variable's dimensions.

A variable is written once along each concat dimension that it lacks, if the files agree on it.
Otherwise it gains the fewest dimensions that leave every file's value in place. A grid is the
exception: it may differ by rounding, and no more.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from beam_io.engine import grid
from beam_io.engine.target import REBUILD
from beam_io.netcdf.cf.times import TimeFacts
from beam_io.netcdf.combine import questions
from beam_io.netcdf.combine.axis import Axis
from beam_io.netcdf.combine.coverage import Cover, disagreements, files_at
from beam_io.netcdf.combine.draft import DatasetDraft
from beam_io.netcdf.combine.forecasts import may_lack
from beam_io.netcdf.combine.questions import Answers, Fingerprint, differ_by_rounding
from beam_io.netcdf.combine.variants import Variants
from beam_io.netcdf.description import Index, match_dims
from beam_io.text import listed


class Evidence:
    """What is known of the files' values: their indexes, and the answers to the questions."""

    def __init__(self, draft: DatasetDraft, answers: Iterable[Answers]) -> None:
        self._draft = draft
        self._answers: dict[str, list[dict[str, list[Fingerprint]]]] = {}
        self._index_digests = functools.cache(_index_digests)
        # Files that answer alike share one tuple.
        by_name: dict[int, dict[str, list[Fingerprint]]] = {}
        for answer in list(answers):
            if (key := id(answer.fingerprints)) not in by_name:
                by_name[key] = {}
                for one in answer.fingerprints:
                    by_name[key].setdefault(one.name, []).append(one)
            self._answers.setdefault(answer.input_id, []).append(by_name[key])

    def _fingerprints(self, name: str, i: int) -> list[Fingerprint]:
        answers = self._answers.get(self._draft.files[i].input.id, ())
        # By region, since a file that is listed twice answers twice.
        return list({one.region: one for own in answers for one in own.get(name, ())}.values())

    def digests(self, held: Variants, i: int) -> np.ndarray:
        """Returns the digests of a variable in file `i`: one for each step if that was asked."""
        along = self._draft.asked[held.name].along
        if index := self._draft.files[i].index(held.name):
            return self._index_digests(index, held.dims, along)
        parts = self._fingerprints(held.name, i)
        total = np.zeros(max((p.start + p.digests.shape[0] for p in parts), default=1), np.uint64)
        for part in parts:
            total[part.start :][: part.digests.shape[0]] += part.digests.array()
        return total

    def values(self, held: Variants, i: int) -> np.ndarray:
        """Returns the values of a grid in file `i`, in the variable's own dimension order."""
        file = self._draft.files[i]
        if index := file.index(held.name):
            return index.steps.array()
        variable = file.variable(held.name)
        assert variable is not None
        parts = [(p.region, p.values.array()) for p in self._fingerprints(held.name, i) if p.values]
        values = np.empty(
            [file.size(d) or 0 for d in variable.dims], parts[0][1].dtype if parts else "f8"
        )
        for region, part in parts:
            values[grid.slices(region)] = part
        return values.transpose(match_dims(variable.dims, held.dims))

    def time_facts(self, held: Variants) -> TimeFacts:
        """Returns the range and the resolution of a variable's times over all files."""
        facts = TimeFacts()
        holders = held.holders if held.first.coding.timed else ()
        indexes = filter(None, (self._draft.files[i].index(held.name) for i in holders))
        while some := list(itertools.islice(indexes, 1024)):
            steps = np.concatenate([index.steps.array() for index in some], axis=None)
            facts |= TimeFacts.of(steps, math.gcd(*(index.resolution for index in some)))
        for i in holders if self._answers else ():
            for part in self._fingerprints(held.name, i):
                facts |= part.time_facts
        return facts


def _index_digests(index: Index, dims: tuple[str, ...], along: str | None) -> np.ndarray:
    steps = index.steps.array()
    return questions.digests(steps, dims[: steps.ndim], grid.whole(steps.shape), along)


def resolve(draft: DatasetDraft, held: Variants, evidence: Evidence) -> Cover:
    """Decides along which concat axes a variable is stored, and which file supplies each part."""
    axes = draft.needed_axes(held)
    found = draft.cover(held, axes)
    ordered_by_it = any(a.has_coordinate(held.name) and a.steps is not None for a in axes)
    if held.in_store and not axes:
        _compare_with_store(draft, held, evidence)
    elif found.shared and not ordered_by_it:
        found = _settle_shared(draft, held, evidence, found)
    _check_present(draft, held, found)
    return found


def _settle_shared(draft: DatasetDraft, held: Variants, evidence: Evidence, found: Cover) -> Cover:
    """Returns the cover of a variable that several files hold at the same place.

    If their values differ, it gains the fewest axes that keep them apart. If none do, `overlap`
    chooses a file, or the job is refused.
    """
    name, holders, findings = held.name, draft.holders(held), draft.findings
    stepwise = draft.asked[name].along is not None

    def clashes(axes: Sequence[Axis]) -> Iterable[tuple[int, int]]:
        return disagreements(holders, axes, lambda i: evidence.digests(held, i), stepwise)

    if not any(clashes(found.axes)):
        return found
    if draft.is_grid(held) and (settled := _settle_grid(draft, held, evidence)):
        return settled
    every = draft.axes_for(held)
    spare = [] if held.in_store else [axis for axis in every if axis not in found.axes]
    axes = found.axes
    for gained in (c for n in range(len(spare)) for c in itertools.combinations(spare, n + 1)):
        axes = [axis for axis in every if axis in (*found.axes, *gained)]
        if not any(clashes(axes)):
            break
    else:
        pairs = listed(
            f"{draft.files[i].input.name} and {draft.files[j].input.name}" for i, j in clashes(axes)
        )
        message = f"{name!r} has different values at the same place in {pairs}."
        if held.is_coordinate and any(_are_merged(draft, *pair) for pair in clashes(axes)):
            findings.conflict(
                f"{message} Either value would be false of the other file's variables.",
                "Write these variables to separate stores, rename the coordinate per file in a "
                f"step before the writer, or {held.drop_it}.",
                "meanings",
            )
        elif draft.options.overlap == "error":
            findings.conflict(
                message,
                'Choose one with overlap="first" or "last" (--overlap), rename it per file in a '
                f"step before the writer, or {held.drop_it}.",
            )
        else:
            findings.note(f"{message} The {draft.options.overlap} is kept.")
    if len(axes) > len(found.axes):
        dims = " and ".join(repr(a.dim) for a in axes if a not in found.axes)
        findings.note(f"{name!r} differs between files, so it gains the dimension {dims}.")
    return draft.cover(held, axes)


def _are_merged(draft: DatasetDraft, i: int, j: int) -> bool:
    """Whether each of two files has data variables that the other lacks."""
    a, b = ({v.name for v in draft.files[k].variables if v.role == "data"} for k in (i, j))
    return bool(a - b and b - a)


def _settle_grid(draft: DatasetDraft, held: Variants, evidence: Evidence) -> Cover | None:
    """Keeps one file's grid if the others differ only by rounding, and otherwise refuses.

    Returns None for bounds that differ, which can gain a dimension like any variable.
    """
    variants: dict[bytes, list[int]] = {}
    for i in draft.holders(held):
        variants.setdefault(evidence.digests(held, i).tobytes(), []).append(i)
    groups = list(variants.values())
    # The most precise grid is kept. Of equally precise ones, that which most files have.
    kept = max(groups, key=lambda group: (evidence.values(held, group[0]).itemsize, len(group)))
    values = evidence.values(held, kept[0])
    others = [g for g in groups if g is not kept]
    different = [g for g in others if not differ_by_rounding(values, evidence.values(held, g[0]))]
    name, source = held.name, draft.files[kept[0]].input.name
    if not different:
        draft.findings.note(
            f"{name!r} differs between files by rounding only. That of {source} is kept."
        )
    elif held.first.role == "support":
        return None
    else:
        flipped = all(
            np.array_equal(np.flip(evidence.values(held, g[0])), values) for g in different
        )
        files = listed((draft.files[i].input.name for group in different for i in group), 10)
        draft.findings.conflict(
            f"The grid differs: {name!r} {'is flipped' if flipped else 'has other values'} in "
            f"{files}, compared with {source}.",
            f"{'Sort' if flipped else 'Regrid'} the files in a step before the writer"
            + (
                f", or add {name!r} to concat_dim if they follow each other along it."
                if held.first.is_index
                else f", or make it a data variable there with reset_coords({name!r})."
            ),
        )
    return Cover([], {draft.files[kept[0]].input.id: ((),)}, [], shared=True)


def _compare_with_store(draft: DatasetDraft, held: Variants, evidence: Evidence) -> None:
    """Refuses files whose static variable has other values than the store's."""
    assert draft.existing is not None
    stored = draft.existing.constants[held.name]
    differing = [
        i
        for i in draft.holders(held)
        if not np.array_equal(evidence.digests(held, i), stored.digests.array())
    ]
    if differing and draft.is_grid(held) and stored.values is not None:
        values = stored.values.array().transpose(
            match_dims(draft.existing.variables[held.name].dims, held.dims)
        )
        differing = [
            i for i in differing if not differ_by_rounding(values, evidence.values(held, i))
        ]
        if not differing:
            draft.findings.note(f"{held.name!r} differs from the store's by rounding only.")
    if differing:
        draft.findings.conflict(
            f"The store has one value of {held.name!r} for all steps, and it differs in "
            f"{listed(draft.files[i].input.name for i in differing)}.",
            REBUILD,
        )


def _check_present(draft: DatasetDraft, held: Variants, found: Cover) -> None:
    """Refuses or notes places at which no file has the variable, even if it is written once."""
    axes = found.axes or draft.axes_for(held)
    holes = draft.cover(held, axes).holes if axes else []
    if not holes:
        return
    there = sorted({i for hole in holes[:50] for i in files_at(hole, axes)} - set(held.holders))
    where = (
        f"from {listed((draft.files[i].input.name for i in there), 10)}"
        if there
        else "where no file lies"
    )
    first = (f"{a.dim} {a.label(run.target)}" for a, run in zip(axes, holes[0], strict=True))
    message = f"{held.name!r} is absent {where}, first at {', '.join(first)}."
    # A variable that joins a store is not expected at the steps that the store has.
    refused = draft.options.missing == "error" and not all(
        axes[-1].in_store[run.target :][: run.length].all() for *_, run in holes
    )
    having, others = ([draft.files[i] for i in own] for own in (held.holders, there))
    if refused and may_lack(held.name, having, others, draft.concat):
        if held.first.role == "data":
            draft.findings.warn(f"{message} It has missing values there.")
    elif refused:
        draft.findings.conflict(
            message,
            "If each variable has its own files, their coordinates disagree or a file is missing. "
            f'Fill the holes with missing="fill" (--missing fill), or {held.drop_it}.',
        )
    elif found.axes:
        is_asked_for = draft.options.missing == "fill"
        say = draft.findings.note if is_asked_for else draft.findings.warn
        say(f"{message} It is filled with missing values there.")
    else:
        draft.findings.note(f"{message} The other files' value is written once.")
