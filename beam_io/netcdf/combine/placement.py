"""The rule that places a file.

Files are ordered by their coordinate, and the axis is the union of their steps. Times in an
auxiliary coordinate or in text stand in for one that is absent. Where the
coordinate cannot order them (there is none, or it is text, or it is not monotonic), each file
takes a whole slot, in the order of the keys and then of the names.
"""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from beam_io.engine.combiner import Findings
from beam_io.manifest.sources import Extent
from beam_io.netcdf.cf import times
from beam_io.netcdf.combine.axis import Axis, Run, mask_of, runs_of, stretches
from beam_io.netcdf.combine.filling import absent_steps, beside_store, report_filled
from beam_io.netcdf.combine.forecasts import share_lead_times
from beam_io.netcdf.combine.key_order import take_outer_slots, take_slots
from beam_io.netcdf.combine.overlaps import FileSteps, Label, report_gaps, resolve_overlaps
from beam_io.netcdf.combine.shared_runs import without_false_overlaps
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
                axes.append(_place_outer(replace(seen, outer=True), others, findings, update))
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
            extents = Packed(_extents(seen, axis, [a for a in axes if a.name != name]))
            axes.append(replace(axis, extents=extents))
            # A group without a coordinate of its own follows the order found so far.
            order.sort(key=axis.start)
    axes = without_false_overlaps(files, axes, update, findings)
    if update and not any(axis.clashes for axis in axes):
        update.check_nothing_withdrawn(files, axes)
    return axes


def _extents(seen: Survey, axis: Axis, outer: Sequence[Axis]) -> Iterator[Extent | None]:
    """Yields each file's range along the last concat dimension, with its place along the others."""
    for i, length in enumerate(seen.lengths):
        extent = seen.extent(i, axis.start(i), axis.steps is not None) if length else None
        if extent and outer:
            slot = {own.dim: own.start(i) for own in outer if own.runs[i]}
            extent = structs.replace(extent, starts=slot | extent.starts)
        yield extent


def _place_outer(
    seen: Survey, others: Sequence[str], findings: Findings, update: Update | None
) -> Axis:
    """Places the files along a concat dimension other than the last, in whole slots."""
    stored = update.existing.sizes.get(seen.dim, 0) if update else 0
    if seen.dim == "step" and "time" in others and share_lead_times(seen.files):
        return _place_lead_times(seen, update)
    if update and stored:
        found = (update.starts.get((file.input.id, seen.dim)) for file in seen.files)
        starts, size = {i: at for i, at in enumerate(found) if at is not None}, stored
    else:
        starts, size = take_outer_slots(seen, others, findings)
    runs = [
        (Run(0, starts[i], n),) if n and i in starts else () if n == 0 else None
        for i, n in enumerate(seen.lengths)
    ]
    return Axis(seen.dim, seen.name, size, runs, seen.stacked, seen.coordinate, stored=stored)


def _place_lead_times(seen: Survey, update: Update | None) -> Axis:
    """Places runs with different lead times along all of those, or along the store's.

    A slot ends wherever some file's lead times begin or end, so that files share whole slots.
    """
    if update is None:
        union = _union(np.concatenate(list(seen.values.values())))
        whole = {i: runs_of(own, None, union) for i, own in seen.values.items()}
    else:
        union = update.existing.steps[seen.dim]
        starts = {i: update.starts[seen.files[i].input.id, seen.dim] for i in seen.values}
        whole = {i: (Run(0, at, seen.values[i].size),) for i, at in starts.items()}
    ends = sorted({r.target + n for own in whole.values() for r in own for n in (0, r.length)})

    def cut(run: Run) -> Iterator[Run]:
        within = (at for at in ends if run.target <= at <= run.target + run.length)
        return (Run(run.source + a - run.target, a, b - a) for a, b in itertools.pairwise(within))

    slots = {own: tuple(slot for run in own for slot in cut(run)) for own in set(whole.values())}
    runs = [slots[whole[i]] if i in whole else None for i in range(len(seen.files))]
    size, had = len(union), len(union) if update else 0
    return Axis(seen.dim, seen.name, size, runs, seen.stacked, seen.coordinate, union, stored=had)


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
    fills = options.gaps == "fill" or bool(update and update.existing.state.fills_gaps)
    has_gaps = seen.is_time or "time" in seen.dim.lower()
    fills = fills and has_gaps and seen.coordinate is not None
    # Times must order even the pieces of a rechunk, whose offsets leave no room for gaps.
    sign = direction(seen, np.empty(0, int) if fills and before is None else before)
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
    was_real = ~mask_of(update.existing.state.filled.get(seen.dim, ()) if update else (), size)
    union = real = _union(np.concatenate([*([stored[was_real]] if size else []), *written] or [[]]))
    absent, cadence = stored[~was_real], None
    if fills and sign:
        absent, cadence = absent_steps(real, stored, seen, sign, findings)
    filled = []
    if absent.size:
        union = _union(np.concatenate([real, absent]))
        filled = stretches(~np.isin(union, real, assume_unique=True))
    axis = Axis(
        seen.dim,
        seen.name,
        len(union),
        (),
        seen.stacked,
        seen.coordinate,
        oriented(union, sign) if sign else None,
        seen.calendar,
        clashes,
        filled=filled,
        cadence=cadence,
    )
    if update and size:
        axis = beside_store(axis, union, stored, was_real)
        names = (span.input.name for span in spans)
        update.check_insertion(axis, list(zip(names, written, strict=True)), stored, fills, label)
    report_filled(axis, union, stored, options.gaps, findings)
    if sign and options.gaps != "ignore" and has_gaps:
        report_gaps(union, axis.stored, spans, seen.dim, options.gaps, findings, label)
    del spans  # The runs take their place, at the peak of the planner's memory.
    runs: list[tuple[Run, ...] | None] = [None if n is None else () for n in seen.lengths]
    for i, own, keep in zip(present, written, kept, strict=True):
        runs[i] = runs_of(own, keep, union)
    return replace(axis, runs=runs)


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
