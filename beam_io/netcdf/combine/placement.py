"""The rule that places a file.

Files are ordered by their coordinate, and the axis is the union of their steps. Times in an
auxiliary coordinate or in text stand in for one that is absent. Where the
coordinate cannot order them (there is none, or it is text, or it is not monotonic), each file
takes a whole slot, in the order of the keys and then of the names.
"""

import collections
import itertools
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from beam_io.engine.combiner import Findings
from beam_io.netcdf.cf import times
from beam_io.netcdf.combine.axis import Axis, Run, runs_of
from beam_io.netcdf.combine.key_order import take_slots
from beam_io.netcdf.combine.overlaps import FileSteps, Label, report_gaps, resolve_overlaps
from beam_io.netcdf.combine.survey import (
    Survey,
    data_variables,
    direction,
    oriented,
    survey,
    with_clock,
)
from beam_io.netcdf.combine.update.constraints import Update
from beam_io.netcdf.combine.update.positions import as_stored
from beam_io.netcdf.description import DatasetDescription, base_name
from beam_io.netcdf.options import Options
from beam_io.text import listed
from beam_io.values import Packed


def place_files(
    files: Sequence[DatasetDescription],
    names: Sequence[str],
    followers: Sequence[str],
    options: Options,
    findings: Findings,
    update: Update | None = None,
) -> list[Axis]:
    """Returns an axis for each concat dimension, its namesakes in groups, and its followers."""
    dims = sorted({dim for sizes in {f.sizes for f in files} for dim, _ in sizes})
    stored_steps = update.existing.steps if update else {}
    axes: list[Axis] = []
    for name in names:
        outer_slots = [tuple(axis.runs[i] for axis in axes) for i in range(len(files))]
        order = list(range(len(files)))
        own = sorted((d for d in dims if base_name(d) == name), key=len) or [name]
        for dim in own + [d for d in dims if base_name(d) in followers and name == names[-1]]:
            seen = survey(files, dim, name)
            if name != names[-1]:
                others = [other for other in names if other != name]
                axes.append(_place_outer(replace(seen, outer=True), others, findings))
                continue
            before = stored_steps.get(dim)
            if followers:
                seen, before = replace(seen, values={}, ragged=True), None
            elif seen.coordinate is None:
                seen = with_clock(seen, findings)
                before = before if seen.values else None
            if (
                update
                and not seen.values
                and seen.stacked
                and not any(update.existing.growing_in(file.variables) for file in files)
            ):
                # Files of static variables alone, which are no step.
                seen, before = replace(seen, lengths=[None] * len(files), stacked=False), None
            axis = _place_inner(seen, outer_slots, order, options, findings, before, update)
            extents = Packed(
                seen.extent(i, axis.start(i), axis.steps is not None) if length else None
                for i, length in enumerate(seen.lengths)
            )
            axes.append(replace(axis, extents=extents))
            # A group without a coordinate of its own follows the order found so far.
            order.sort(key=axis.start)
    if update and not any(axis.clashes for axis in axes):
        update.check_nothing_withdrawn(files, axes)
    return axes


def _place_outer(seen: Survey, others: Sequence[str], findings: Findings) -> Axis:
    """Places the files along a concat dimension other than the last, in whole slots."""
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
    runs = [
        None if n is None else (Run(0, starts[i], n),) if n else ()
        for i, n in enumerate(seen.lengths)
    ]
    return Axis(seen.dim, seen.name, size, runs, seen.stacked, seen.coordinate)


def _place_inner(
    seen: Survey,
    outer_slots: Sequence[Hashable],
    order: list[int],
    options: Options,
    findings: Findings,
    before: np.ndarray | None,
    update: Update | None,
) -> Axis:
    """Places the files along the last concat dimension, and settles overlaps and gaps there.

    `outer_slots` has each file's place along the other concat dimensions, and `before` the
    coordinate of an existing store.
    """
    present = [i for i in order if seen.lengths[i]]
    sign = direction(seen, before)
    size = update.existing.sizes.get(seen.dim, 0) if update else 0
    stored = oriented(before, sign) if sign and before is not None else np.arange(size)
    if sign and len(stored) == size:
        steps = [oriented(seen.values[i], sign) for i in present]
        steps = list(as_stored(steps, stored, seen.calendar)) if size else steps
    else:
        found = update.starts if update else {}
        starts = {
            i: found[key] for i in present if (key := (seen.files[i].input.id, seen.dim)) in found
        }
        new = [i for i in present if i not in starts]
        slots, _ = take_slots(seen, outer_slots, new, findings, before=before)
        starts |= {i: size + start for i, start in slots.items()}
        sign, steps = 0, [starts[i] + np.arange(seen.lengths[i] or 0) for i in present]

    def label(step: float) -> str:
        if not sign:
            return f"position {step}"
        return times.describe_step(oriented(np.asarray(step), sign), seen.calendar)

    fields = data_variables(seen)
    spans = [
        FileSteps(seen.files[i].input, own, outer_slots[i], fields[i])
        for i, own in zip(present, steps, strict=True)
    ]
    if sign:
        _check_keys(seen, spans, present, findings, label)
    kept, clashes = resolve_overlaps(spans, seen.dim, options.overlap, findings, label)
    if update and size:
        update.drop_stored_steps(spans, kept, stored[-1], seen.dim)
    written = [own if keep is None else own[keep] for own, keep in zip(steps, kept, strict=True)]
    if update and size:
        names = (span.input.name for span in spans)
        update.check_no_insertion(list(zip(names, written, strict=True)), stored, seen.dim, label)
    union = _union(np.concatenate([*([stored] if size else []), *written] or [np.empty(0)]))
    if sign and options.gaps != "ignore" and (seen.is_time or "time" in seen.dim.lower()):
        known = np.concatenate([stored, union[union > stored[-1]]]) if size else union
        report_gaps(known, size, spans, seen.dim, options.gaps, findings, label)
    del spans  # The runs take their place, at the peak of the planner's memory.
    runs: list[tuple[Run, ...] | None] = [None if n is None else () for n in seen.lengths]
    for i, own, keep in zip(present, written, kept, strict=True):
        runs[i] = runs_of(own, keep, union)
    values = oriented(union, sign) if sign else None
    return Axis(
        seen.dim,
        seen.name,
        len(union),
        runs,
        seen.stacked,
        seen.coordinate,
        values,
        seen.calendar,
        clashes,
        stored=size,
    )


def _union(steps: np.ndarray) -> np.ndarray:
    """Returns the distinct steps, sorted in place.

    `np.unique` would take tens of bytes for each.
    """
    steps.sort(kind="stable")
    repeated = np.flatnonzero(steps[1:] == steps[:-1])
    return np.delete(steps, repeated) if repeated.size else steps


def _check_keys(
    seen: Survey, spans: list[FileSteps], present: list[int], findings: Findings, label: Label
) -> None:
    """Refuses explicit keys that order the files otherwise than their coordinate does."""
    series: dict[Hashable, list[tuple[int, FileSteps]]] = {}
    for i, span in zip(present, spans, strict=True):
        key = span.input.ordinal if seen.position(i) is None else seen.position(i)
        if key is not None:
            series.setdefault((span.outer_slot, span.fields), []).append((key, span))
    wrong = []
    for keyed in series.values():
        keyed.sort(key=lambda item: (item[0], item[1].steps[0]))
        wrong += [
            f"{a.input.name} (key {i}, from {label(a.steps[0])}) comes before "
            f"{b.input.name} (key {j}, from {label(b.steps[0])})"
            for (i, a), (j, b) in itertools.pairwise(keyed)
            if a.steps[0] > b.steps[0]
        ]
    if wrong:
        findings.conflict(
            f"The keys contradict the {seen.dim!r} coordinate: {listed(wrong)}.",
            "Correct the keys, or pass bare URLs so that the coordinate orders the files.",
        )
