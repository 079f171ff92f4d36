"""The first look at a store: which listed files it has, and which must be compared with it.

A name and a version settle most files at no cost. The values of the others are asked for wherever
the store has steps of theirs. verdicts.py reads the answers.
"""

import collections
import contextlib
from collections.abc import Iterator

import numpy as np

from beam_io.engine.combiner import Findings
from beam_io.engine.same_method import other_method
from beam_io.engine.target import ExistingStore
from beam_io.errors import SchemaConflict
from beam_io.manifest.sources import KnownSources, contradictions
from beam_io.netcdf.combine.existing import ExistingDataset
from beam_io.netcdf.combine.update.comparison import ComparisonBuilder
from beam_io.netcdf.combine.update.partial_periods import check_in_phase, gives_way
from beam_io.netcdf.combine.update.positions import Holders, is_stored, locate_files, locate_sources
from beam_io.netcdf.combine.update.rules import Update
from beam_io.netcdf.combine.update.unordered import Place, Places
from beam_io.netcdf.combine.update.verdicts import Listed, Recognised
from beam_io.netcdf.combine.update.witnesses import ask_witness, choose_witnesses
from beam_io.netcdf.combine.variants import undecode, undecoded_times
from beam_io.netcdf.description import DatasetDescription, Options


def recognise(
    files: list[DatasetDescription],
    stored: ExistingStore,
    options: Options,
    continues: bool,
    overwrites: bool,
) -> Recognised:
    known = KnownSources(stored.sources)
    existing = None
    if not any(array.virtual for array in stored.arrays.values()):
        with contextlib.nullcontext() if continues else contextlib.suppress(SchemaConflict):
            existing = ExistingDataset.load(stored, options, files)
    findings = Findings(options.accept if continues else ())
    update = Update(existing, overwrites, findings, options.overlap) if existing else None
    if update is None or len(update.existing.state.concat) > 1:
        return Recognised(known, [Listed.by_version(file, known) for file in files], update)
    return _FirstLook(files, stored, known, update, continues).run()


class _FirstLook:
    def __init__(
        self,
        files: list[DatasetDescription],
        stored: ExistingStore,
        known: KnownSources,
        update: Update,
        continues: bool,
    ) -> None:
        self.known, self.update, self.continues = known, update, continues
        self.existing = existing = update.existing
        self.other_method = other_method(known, (file.input for file in files)) is not None
        files = undecode(files, undecoded_times(files, existing.variables.values()))
        update.axes, located = locate_files(files, existing)
        self.listed = [Listed(file, own) for file, own in zip(files, located, strict=True)]
        for one in self.listed:
            one.record = self._record_of(one)
        self.unchanged = [one for one in self.listed if one.record is not None]
        claimed = {one.record for one in self.unchanged if one.record is not None}
        self.unclaimed = locate_sources(known.records, claimed, update.axes, existing)
        self.places = Places(known.records, update.axes, located, claimed)
        self.builder = ComparisonBuilder(files, stored, existing)

    def run(self) -> Recognised:
        update, axes = self.update, self.update.axes
        for one in (one for one in self.unchanged if one.located.lengths):
            assert one.record is not None
            one.located = self.places.known(one.located, one.record) or one.located
        holders = Holders(axes, [*(o.located for o in self.unchanged), *self.unclaimed.values()])
        touched = Holders(axes)
        for one in self._changed():
            update.drafted.add(one.id)
            one.earlier = list(self._earlier_versions(one))
            if self._adds_only_later_steps(one):
                update.later_only.add(one.id)
                continue
            if one.located.lengths:
                one.places = self.places.candidates(one.located, one.file.input.record())
            self._compare(one)
            touched.add_files([one.located, *(self.unclaimed[at] for at in one.earlier)])
        if update.changes_overlap:
            touched.add_files(
                one.located for one in self.unchanged if holders.contests(one.located)
            )
        for one in self.unchanged if touched else ():
            if touched.meets(one.located):
                update.drafted.add(one.id)
            if touched.meets(one.located, list(one.located.variables)):
                self._compare(one)
        self._ask_witnesses(holders)
        found = self.builder.finish(one.file for one in self.listed if one.compared or one.witness)
        return Recognised(self.known, self.listed, update, *found, self.unclaimed, holders, touched)

    def _record_of(self, one: Listed) -> int | None:
        """The source that it is, if nothing but the function could have changed."""
        listed, records = one.file.input.record(), self.known.records
        at = self.known.unchanged(listed)
        if at is not None and records[at].view == listed.view:
            return at
        if at is None and self.other_method:
            # A few witnesses tell soon what comparing every file would.
            same = (at for at in self.known.named(listed.name) if records[at].is_same_file(listed))
            at = next(same, None)
        spans = one.located.positions.items()
        has_all = all(is_stored(own, self.update.axes[dim]).all() for dim, own in spans)
        return at if has_all else None

    def _changed(self) -> Iterator[Listed]:
        """The new and the changed files, but for those that the store has from more steps."""
        changed = [one for one in self.listed if one.record is None]
        check_in_phase((one.file for one in changed), self.known.records, self.update.findings)
        by_step = collections.defaultdict(list)
        for at, old in self.unclaimed.items() if any(o.file.reductions for o in changed) else ():
            for step in old.steps():
                by_step[step].append(at)
        latest = max((step for one in self.listed for step in one.located.ends()), default=None)
        for one in changed:
            met = {at for step in one.located.steps() for at in by_step[step]} if by_step else ()
            shared = (at for at in met if self.unclaimed[at].variables & one.located.variables)
            extents = [own for at in sorted(shared) if (own := self.known.records[at].extent)]
            if not gives_way(one.file, extents, latest in one.located.ends(), self.update.findings):
                yield one

    def _earlier_versions(self, one: Listed) -> Iterator[int]:
        """A name whose steps are all others now, like latest.nc, is another file."""
        for at in filter(self.unclaimed.__contains__, self.known.named(one.located.name)):
            old, new = self.unclaimed[at].positions, one.located.positions
            if all(np.intersect1d(old[dim], new[dim]).size for dim in old.keys() & new.keys()):
                yield at

    def _adds_only_later_steps(self, one: Listed) -> bool:
        """With overlap="first", an append lets the store's files win, whether listed or not."""
        update, spans = self.update, one.located.positions.items()
        if update.overwrites or update.overlap != "first" or not (self.continues and spans):
            return False
        if not all(0 <= own[0] < own[-1] == update.axes[dim].size for dim, own in spans):
            return False
        others = [*(o.located for o in self.unchanged), *(self.unclaimed[a] for a in one.earlier)]
        return all(
            own[0] > other.positions[dim][:1].max(initial=-1)
            for dim, own in spans
            for other in others
            if dim in other.positions
        )

    def _compare(self, one: Listed) -> None:
        """Asks for all its values that the store may have. The draft checks static ones."""
        existing, axes = self.existing, self.update.axes
        one.places = one.places or [Place(one.located, None, likely=True)]
        places = [place.file.positions for place in one.places]
        has_steps = any(is_stored(at, axes[dim]).any() for dim, at in places[0].items())
        for name in (variable.name for variable in one.file.variables):
            if name in existing.variables and name not in existing.raw_steps:
                grows = bool(axes.keys() & existing.variables[name].dims)
                if has_steps if grows else not self.continues:
                    one.compared[name] = self.builder.hash(one.file, name, places)

    def _ask_witnesses(self, holders: Holders) -> None:
        def may_testify(one: Listed) -> bool:
            """A view covers all that is loaded or only selected, so such a file needs no sample."""
            assert one.record is not None
            record, listed = self.known.records[one.record], one.file.input.record()
            if one.compared or one.located.lengths.keys() - one.located.positions.keys():
                return False
            unseen = not record.view or any(variable.workspace for variable in one.file.variables)
            return self.other_method or (unseen and not any(contradictions(record, listed)))

        candidates = list(filter(may_testify, self.unchanged))
        for one in choose_witnesses(candidates, holders, many=self.other_method):
            one.witness = True
            one.unlike = list(ask_witness(self.builder, one, holders, self.existing))
