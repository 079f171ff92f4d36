"""Finds which listed files the store has already, and which must be compared with it.

A name and a version settle most files at no cost. The values of the others are asked for wherever
the store has steps of theirs. This is the first phase of an append, an update or a resume.
"""

import collections
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from beam_io.engine.combiner import Findings
from beam_io.engine.same_method import other_method
from beam_io.engine.target import ExistingStore
from beam_io.errors import SchemaConflict
from beam_io.manifest.sources import KnownSources
from beam_io.netcdf.combine.existing import ExistingDataset
from beam_io.netcdf.combine.older_stores import refuse_misread_times
from beam_io.netcdf.combine.update.comparison import ComparisonBuilder
from beam_io.netcdf.combine.update.constraints import REPLACE_STORE
from beam_io.netcdf.combine.update.matches import ListedFile, Matches
from beam_io.netcdf.combine.update.partial_periods import (
    check_in_phase,
    check_join,
    lacks_reduced_steps,
)
from beam_io.netcdf.combine.update.positions import (
    Holding,
    StepCounts,
    StoredAxis,
    locate_files,
    locate_sources,
)
from beam_io.netcdf.combine.update.slots import find_slots
from beam_io.netcdf.combine.update.unordered import Place, PlaceFinder
from beam_io.netcdf.combine.update.verdicts import Recognised
from beam_io.netcdf.combine.update.witnesses import with_witnesses
from beam_io.netcdf.combine.variants import undecode, undecoded_times
from beam_io.netcdf.description import DatasetDescription
from beam_io.netcdf.options import Options


def recognise(
    files: list[DatasetDescription],
    stored: ExistingStore,
    options: Options,
    continues: bool,
    overwrites: bool,
) -> Recognised:
    """Matches the files with the store's sources, and asks for the values that must be compared.

    `continues` is true in an append or an update, and `overwrites` only in an update. Any other job
    is a resume, which only wants to know whether the store is its finished work, and so refuses
    nothing.
    """
    known = KnownSources(stored.sources)
    if (existing := _load(stored, options, files, continues)) is None:
        return Recognised(None, same_versions=_lists_same_versions(files, known))
    findings = Findings(options.accept if continues else ())
    reverses_overlap = {options.overlap, existing.state.overlap} == {"first", "last"}
    matches = Matches((), known, existing, findings, overwrites, reverses_overlap)
    is_other_method = other_method(known, (file.input for file in files)) is not None
    store_wins = continues and not overwrites and options.overlap == "first"
    files = undecode(files, undecoded_times(files, existing.variables.values()))
    unplaced = Findings(findings.accept)
    axes, holdings = locate_files(files, find_slots(files, existing, known, unplaced), existing)
    if existing.outer_dims and (unordered := [dim for dim in axes if not axes[dim].sign]):
        unplaced.conflict(
            f"No rising or falling coordinate orders the steps along {unordered[0]!r}, which a "
            "store with several concat dimensions needs in order to grow.",
            f"{REPLACE_STORE}.",
        )
    if unplaced.conflicts:
        # Nothing can be compared, yet a job with only the store's own files has nothing to do.
        matches = replace(matches, files=[_matched_by_version(file, known) for file in files])
        findings.conflicts += unplaced.conflicts * any(one.drafted for one in matches.files)
        return Recognised(matches, same_versions=_lists_same_versions(files, known))

    matches, finder = _match_unchanged(
        replace(matches, axes=axes), files, holdings, is_other_method
    )
    matches = _draft_changed(matches, finder, store_wins)
    matches = _draft_neighbours(matches)

    builder = ComparisonBuilder(files, [own.slot for own in holdings], stored, existing)
    listed = [_compared(one, matches, builder, continues) for one in matches.files]
    listed = with_witnesses(listed, matches, builder, is_other_method)
    asked = (one.description for one in listed if one.compared or one.is_witness)
    return Recognised(replace(matches, files=listed), *builder.finish(asked))


def _load(
    stored: ExistingStore, options: Options, files: Sequence[DatasetDescription], continues: bool
) -> ExistingDataset | None:
    """Reads the store, or returns None if the files cannot be compared with its values.

    That is so for a store of references, and in a resume for one that an append would refuse.
    """
    if any(array.virtual for array in stored.arrays.values()):
        return None
    try:
        existing = ExistingDataset.load(stored, files)
        refuse_misread_times(existing, files)
        existing.check_concat_dims(options.concat_dims)
    except SchemaConflict:
        if continues:
            raise
        return None
    return existing


def _lists_same_versions(files: Sequence[DatasetDescription], known: KnownSources) -> bool:
    """Whether the records alone show that the files are the store's sources, and read alike.

    They cannot where dask computes values, or where values were loaded and no view records them.
    """
    sources = [known.unchanged(file.input.record()) for file in files]
    return (
        set(sources) == set(range(len(known.records)))
        and not other_method(known, (file.input for file in files))
        and not any(v.workspace for file in files for v in file.variables)
        and all(
            known.records[at or 0].view or not file.input.carried
            for at, file in zip(sources, files, strict=True)
        )
    )


def _matched_by_version(file: DatasetDescription, known: KnownSources) -> ListedFile:
    source = known.unchanged(file.input.record())
    return ListedFile(file, Holding(file.input.name, frozenset()), source, drafted=source is None)


def _match_unchanged(
    matches: Matches,
    files: Sequence[DatasetDescription],
    holdings: Sequence[Holding],
    is_other_method: bool,
) -> tuple[Matches, PlaceFinder]:
    """Locates the store's sources, and pairs off those that are the same as listed files."""
    known, axes = matches.known, matches.axes
    sources = [
        None
        if matches.overwrites and matches.existing.lacks_data_of(file)
        else _unchanged_source(file, holding, known, axes, is_other_method)
        for file, holding in zip(files, holdings, strict=True)
    ]
    matched = {at for at in sources if at is not None}
    unmatched = locate_sources(known.records, matched, axes, matches.existing, holdings)
    finder = PlaceFinder(known.records, axes, holdings, matched)
    listed = [
        ListedFile(
            file,
            holding if at is None else finder.of_unchanged(holding, at),
            at,
            starts=dict(holding.slot),
        )
        for file, holding, at in zip(files, holdings, sources, strict=True)
    ]
    held = StepCounts(axes, [*(o.holding for o in listed if o.is_unchanged), *unmatched.values()])
    return replace(matches, files=listed, unmatched=unmatched, stored_steps=held), finder


def _unchanged_source(
    file: DatasetDescription,
    holding: Holding,
    known: KnownSources,
    axes: Mapping[str, StoredAxis],
    is_other_method: bool,
) -> int | None:
    """Finds the source that the file is, if at most the job's options or function have changed."""
    now, records = file.input.record(), known.records
    at = known.unchanged(now)
    if at is not None and records[at].view == now.view:
        return at
    if at is None and is_other_method:
        # A few witnesses tell soon what comparing every file would.
        at = next((at for at in known.named(now.name) if records[at].is_same_file(now)), None)
    return at if holding.lies_within(axes) else None


def _draft_changed(matches: Matches, finder: PlaceFinder, store_wins: bool) -> Matches:
    """Drafts the new and the changed files, and finds where the store may have each."""
    changed = [one for one in matches.files if not one.is_unchanged]
    for check in (check_in_phase, check_join):
        check((one.description for one in changed), matches.known.records, matches.findings)
    left_out = _reduced_from_fewer_steps(changed, matches)

    def drafted(one: ListedFile) -> ListedFile:
        one = replace(one, drafted=True, earlier=_earlier_versions(one.holding, matches))
        # A GRIB file may have messages that the store lacks at a step that the store has.
        has_holes = one.description.grib and one.description.grib.holes
        if store_wins and not has_holes and _continues_the_last_file(one, matches):
            return replace(one, only_later_steps=True)
        return replace(one, places=finder.candidates(one.holding, one.input.record()))

    files = [one if one.is_unchanged or one in left_out else drafted(one) for one in matches.files]
    return replace(matches, files=files)


def _reduced_from_fewer_steps(changed: Sequence[ListedFile], matches: Matches) -> set[ListedFile]:
    """Finds the inputs, such as monthly means, that are made from fewer steps than the store's."""
    if not any(one.description.reductions for one in changed):
        return set()
    sources_at = collections.defaultdict(list)
    for at, old in matches.unmatched.items():
        for step in old.steps():
            sources_at[step].append(at)
    latest = max((end for one in matches.files for end in one.holding.ends()), default=None)

    def has_fewer(one: ListedFile) -> bool:
        own = one.holding
        met = sorted({at for step in own.steps() for at in sources_at[step]})
        shared = (at for at in met if matches.unmatched[at].variables & own.variables)
        extents = [extent for at in shared if (extent := matches.known.records[at].extent)]
        return lacks_reduced_steps(one.description, extents, latest in own.ends(), matches.findings)

    return set(filter(has_fewer, changed))


def _earlier_versions(file: Holding, matches: Matches) -> list[int]:
    """Finds the sources of the file's name with which it shares steps.

    A source that shares only the name, like yesterday's latest.nc, is another file.
    """

    def shares_steps(old: Holding) -> bool:
        dims = old.positions.keys() & file.positions.keys()
        shared = (np.intersect1d(old.positions[dim], file.positions[dim]).size for dim in dims)
        return old.slot == file.slot and all(shared)

    named = (at for at in matches.known.named(file.name) if at in matches.unmatched)
    return [at for at in named if shares_steps(matches.unmatched[at])]


def _continues_the_last_file(one: ListedFile, matches: Matches) -> bool:
    """Whether it begins within the store, after all files known to be there, and ends beyond it.

    With overlap="first", it then loses all the steps that the store has, even to unlisted files.
    """
    spans = one.holding.positions.items()
    if not (spans and all(0 <= at[0] < at[-1] == matches.axes[dim].size for dim, at in spans)):
        return False
    others = [other.holding for other in matches.files if other.is_unchanged]
    others += [matches.unmatched[at] for at in one.earlier]
    return all(
        at[0] > other.positions[dim][:1].max(initial=-1)
        for dim, at in spans
        for other in others
        if dim in other.positions and other.slot == one.holding.slot
    )


def _draft_neighbours(matches: Matches) -> Matches:
    """Drafts the unchanged files that share steps with changed ones, as either may win there."""
    steps = StepCounts(matches.axes)
    for one in matches.files:
        if one.drafted and not one.only_later_steps:
            steps.add_files([one.holding, *(matches.unmatched[at] for at in one.earlier)])
    if matches.reverses_overlap:
        unchanged = (one.holding for one in matches.files if one.is_unchanged)
        steps.add_files(filter(matches.stored_steps.has_rival_of, unchanged))

    late = [one.holding for one in matches.files if one.drafted and one.holding.late]
    late = list({tuple(own.late.items()): own for own in late}.values())

    def drafted(one: ListedFile) -> ListedFile:
        if not one.is_unchanged:
            return one
        if not (steps.meets(one.holding) or any(map(one.holding.spans, late))):
            return one
        competes = steps.meets(one.holding, one.holding.variables)
        return replace(one, drafted=True, places=[Place(one.holding)] if competes else ())

    files = list(map(drafted, matches.files)) if steps or late else matches.files
    return replace(matches, files=files, changed_steps=steps)


def _compared(
    one: ListedFile, matches: Matches, builder: ComparisonBuilder, continues: bool
) -> ListedFile:
    """Asks for all the file's values that the store may have at its `places`.

    A variable with no concat dimension is compared only in a resume, since otherwise the draft
    checks it.
    """
    if not one.places:
        return one
    existing, axes, compared = matches.existing, matches.axes, {}
    places = [place.holding.positions for place in one.places]
    has_stored_steps = one.places[0].holding.reaches_into(axes)
    for name in (variable.name for variable in one.description.variables):
        if name in existing.variables and name not in existing.raw_steps:
            dims = existing.variables[name].dims
            is_static = name in existing.constants or not existing.state.axes
            if has_stored_steps if axes.keys() & dims else not (is_static and continues):
                compared[name] = builder.compare_all(one.description, name, places)
    return replace(one, compared=compared)
