"""What the manifest will record of each source, and whether the job changes the store at all."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from beam_io.engine.layout import Layout
from beam_io.manifest.sources import Extent, SourceRecord, contradictions
from beam_io.netcdf.combine.draft import DatasetDraft
from beam_io.netcdf.combine.filling import filled_gaps
from beam_io.netcdf.combine.pieces import StoreVariable
from beam_io.netcdf.combine.update.matches import ListedFile, Matches
from beam_io.netcdf.combine.update.partial_periods import reduced_from
from beam_io.netcdf.combine.update.positions import Holding, StepCounts
from beam_io.netcdf.description import Variable, map_variables
from beam_io.values import Packed


class RecordEditor:
    """Edits a copy of the store's list of sources, as the verdicts on the listed files come in.

    Its public attributes become the fields of `Update` that have the same names.
    """

    def __init__(self, matches: Matches) -> None:
        self._matches, self._known = matches, matches.known
        self._unmatched = dict(matches.unmatched)
        self.kept = dict(enumerate(matches.known.records))
        self.already_recorded: set[str] = set()
        self.equal: dict[str, int] = {}
        self.must_supply: list[Holding] = []

    def renew(self, files: Sequence[ListedFile], even_if_read_otherwise: bool) -> None:
        """Brings the records of unchanged files up to date with what this job knows of them."""
        for one in files:
            if (at := one.source) is not None and len(self._known.named(one.input.name)) == 1:
                record, now = self._known.records[at], one.input.record()
                if even_if_read_otherwise or not any(contradictions(record, now)):
                    self.kept[at] = record.seen_as(now)

    def enter(self, one: ListedFile) -> None:
        """Decides whether a drafted file needs a new record, and drops those that it replaces."""
        key, own = one.input.id, one.holding
        if one.is_unchanged:
            self.already_recorded.add(key)
            return
        is_in_store = own.is_placed and own.lies_within(self._matches.axes)
        is_in_store &= not self._matches.existing.lacks_data_of(one.description)
        if is_in_store and (own.positions or one.earlier) and not one.differing:
            self.equal[key] = len(self._known.records) + len(self.equal)
        for at in one.earlier:
            self._replace_version(at, one)

    def _replace_version(self, at: int, one: ListedFile) -> None:
        """Lets a file take over from source number `at`, which is an earlier version of it."""
        key, now = one.input.id, one.input.record()
        record, old = self._known.records[at], self._unmatched[at]
        if record.extent and not one.differing:
            old = self._unmatched[at] = old.narrowed_to(one.holding, record.extent)
        if key in self.equal and record.seen_as(now) == record and not record.outdated:
            self.already_recorded.add(key)
            return
        # A rolling window that has moved on leaves its past behind, like a file off the list.
        still_covered = old.from_start_of(one.holding)
        if still_covered is None and at in self.kept:
            del self.kept[at]
            if key in self.equal:
                self.equal[key] = at
        # The same version with fewer steps or variables is the user's selection.
        if not record.is_same_file(now):
            self.must_supply.append(still_covered or old)

    def retire_superseded(self, drafted: Sequence[ListedFile]) -> None:
        """Drops the unmatched sources whose steps all come from other files now.

        Those of which only some steps are overwritten stay, marked as outdated.
        """
        axes, overwrites = self._matches.axes, self._matches.overwrites
        supplied, overwritten = StepCounts(axes), StepCounts(axes)
        for one in drafted:
            supplies_all = not one.only_later_steps and (overwrites or not one.differing)
            if supplies_all and one.input.id not in self.already_recorded:
                supplied.add_files([one.holding])
            if overwrites and one.differing:
                overwritten.add_files([replace(one.holding, variables=frozenset(one.differing))])
        for at, old in self._unmatched.items() if supplied or overwritten else ():
            if at in self.kept and supplied.covers(old):
                del self.kept[at]
            elif at in self.kept and overwritten.meets(old, old.variables):
                self.kept[at] = self.kept[at].as_outdated()

    def are_all_listed(self, files: Sequence[ListedFile]) -> bool:
        """Whether the files give every step and variable that the store took from any source."""
        if {record.name for record in self.kept.values()} - {one.input.name for one in files}:
            return False
        given = StepCounts(self._matches.axes, [one.holding for one in files])
        return all(given.covers(old) for old in self._unmatched.values() if old.positions)


def with_sources(
    layout: Layout, draft: DatasetDraft, stored: Mapping[str, StoreVariable]
) -> Layout:
    """Returns the layout with the inputs that it writes and the store's sources that it keeps.

    If the job would change nothing, the layout is empty, and no commit is made.
    """
    inputs, extents = (file.input for file in draft.files), _extents(draft, stored)
    if (update := draft.update) is None:
        return replace(layout, inputs=tuple(inputs), extents=Packed(extents))
    arrival = max((source.arrival for source in update.kept.values()), default=0)
    written, kept = [], dict(update.kept)
    had = update.existing.growing_in(update.existing.variables.values())
    if _growing(draft, stored) != had:
        kept = {at: _with_variables(record, had) for at, record in kept.items()}
    for source, extent in zip(inputs, extents, strict=True):
        if source.id in update.already_recorded:
            continue
        if extent is not None and source.id in draft.not_overwriting:
            extent = structs.replace(extent, outdated=True)
        if source.id in update.equal:
            kept[update.equal[source.id]] = structs.replace(source.record(extent), arrival=arrival)
        else:
            written.append((source, extent))
    old = {array.path: array for array in update.existing.arrays.values()}
    # Attributes are compared by repr, since they may hold NaN.
    is_idle = (
        not (written or layout.to_write or update.renews_records or update.reverses_overlap)
        and len(kept) == len(update.kept)
        and repr(layout.groups) == repr(dict(update.existing.groups))
        and all(repr(array.attrs) == repr(old[array.path].attrs) for array in layout.arrays)
    )
    if is_idle:
        return Layout({}, (), (), layout.notes, filled=layout.filled)
    return replace(
        layout,
        inputs=tuple(source for source, _ in written),
        extents=[extent for _, extent in written],
        kept=[kept[at] for at in sorted(kept)],
    )


def layout_without_files(draft: DatasetDraft) -> Layout:
    """Returns the layout of a job that drafts no file, yet may renew records or set `attrs`."""
    idle = Layout({}, (), (), tuple(draft.findings.notes))
    if (update := draft.update) is None:
        return idle
    spans = update.existing.state.filled
    gaps = (filled_gaps(dim, spans.get(dim, ()), axis.label) for dim, axis in update.axes.items())
    idle = replace(idle, filled=tuple(itertools.chain(*gaps)))
    groups, kept = dict(update.existing.groups), list(update.kept.values())
    if repr(root := {**groups[""], **draft.options.attrs}) != repr(groups[""]):
        return replace(idle, groups=groups | {"": root}, kept=kept)
    return replace(idle, kept=kept) if update.renews_records else idle


def _growing(draft: DatasetDraft, stored: Mapping[str, StoreVariable]) -> frozenset[str]:
    """Names the data variables that have a concat dimension once the job has committed."""
    new = (
        n for n, held in draft.variables.items() if not held.in_store and held.first.role == "data"
    )
    had = draft.existing.growing_in(draft.existing.variables.values()) if draft.existing else ()
    return frozenset(name for name in new if stored[name].axes).union(had)


def _with_variables(record: SourceRecord, names: frozenset[str]) -> SourceRecord:
    """Names the variables of a source that had all the store's, which is about to gain some."""
    if record.extent is None or record.extent.variables is not None:
        return record
    extent = structs.replace(record.extent, variables=tuple(sorted(names)))
    return structs.replace(record, extent=extent)


def _extents(draft: DatasetDraft, stored: Mapping[str, StoreVariable]) -> Iterator[Extent | None]:
    """Yields for each file what the manifest records of its steps, or None if it has none."""
    growing = _growing(draft, stored)

    def names_unless_all(variables: Sequence[Variable]) -> tuple[str, ...] | None:
        names = growing.intersection(v.name for v in variables)
        return None if names == growing else tuple(sorted(names))

    names = map_variables(names_unless_all, draft.files)
    by_axis = (axis.extents for axis in draft.axes if axis.extents)
    for file, variables, *along in zip(draft.files, names, *by_axis, strict=True):
        if not (own := list(filter(None, along))):
            yield None
            continue
        starts = {dim: start for extent in own for dim, start in extent.starts.items()}
        yield structs.replace(
            own[0], variables=variables, starts=starts, reduced_from=reduced_from(file)
        )
