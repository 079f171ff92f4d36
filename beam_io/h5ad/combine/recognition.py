"""This module finds the inputs that are the same sample, whatever their names and keys.

Cells have no coordinate that would reveal a file's second arrival as an overlap.
"""

import collections
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from beam_io.engine.combiner import Findings
from beam_io.engine.inputs import Input
from beam_io.engine.same_method import OTHER_FUNCTION, SAME_STEPS, other_method
from beam_io.engine.target import ExistingStore
from beam_io.errors import TargetConflict
from beam_io.h5ad.cells import metrics
from beam_io.h5ad.combine.comparison import Comparison, Reissued, Same, Verdict
from beam_io.h5ad.combine.existing import ExistingAtlas
from beam_io.h5ad.combine.sample_labels import keeps_label
from beam_io.h5ad.description import SampleDescription, cells_of
from beam_io.h5ad.options import Options
from beam_io.manifest.sources import KnownSources, SourceRecord
from beam_io.text import count, listed

_OFF_THE_LIST = 'Take it off the list, or rebuild the store with if_exists="replace".'
_TWINS = 4
"""The most stored samples of one size and base name that a new file is compared with."""


@dataclass
class KnownSamples:
    """The `Recognition` of an atlas: which of the listed files the store has already. A sample and
    its source record have the same position."""

    files: list[SampleDescription]
    records: Sequence[SourceRecord]
    atlas: ExistingAtlas
    found: dict[str, int] = field(default_factory=dict)
    """The position of each input's record, by input ID, where no values were needed to find it."""
    witness: Input | None = None
    """The smallest unchanged file whose record has no view. Its values are compared with the store,
    as evidence that all such files are still read in the same way."""
    questions: Comparison | None = None

    @classmethod
    def of(
        cls, files: list[SampleDescription], stored: ExistingStore, options: Options
    ) -> "KnownSamples":
        """Looks the files up in the store, and prepares a comparison for those that remain in
        doubt."""
        atlas = ExistingAtlas.load(stored, options.new_genes == "add")
        self = cls(files, stored.sources, atlas)
        self._look_up()
        possible, reused = self._possible_matches(), self._reused_keys() | self._maybe_moved()
        if possible or reused:
            self.questions = Comparison.of(possible, reused, atlas, stored)
        return self

    def _reused_keys(self) -> dict[str, Sequence[int]]:
        """Returns, by input ID, the records that have the integer key of an unknown input. Such a
        key is only a position in one job, so it may stand for that sample or for a new one."""
        known = KnownSources(self.records)
        unknown = (f.input for f in self.files if f.rows and f.input.id not in self.found)
        return {s.id: own for s in unknown if s.anonymous and (own := known.named(s.name))}

    def _maybe_moved(self) -> dict[str, Sequence[int]]:
        """Returns, by input ID, the unlisted records with an unknown file's size, and with its base
        name or version. It may be such a file that has moved, and that a step now changes."""

        def traits(record: SourceRecord) -> list[tuple[int, str]]:
            own = record.name.rpartition("/")[2], record.version
            return [(record.size, trait) for trait in own if record.size and trait]

        unlisted, taken = collections.defaultdict(list), set(self.found.values())
        for at, record in enumerate(self.records):
            for trait in traits(record) if at not in taken else ():
                unlisted[trait].append(at)
        found: dict[str, Sequence[int]] = {}
        for file in (f for f in self.files if f.rows and f.input.id not in self.found):
            alike = (at for trait in traits(file.input.record()) for at in unlisted[trait][:_TWINS])
            if own := sorted(set(alike)):
                found[file.input.id] = own
        return found

    def _look_up(self) -> None:
        """Fills `found` with the files that are unchanged, and then with those that have a record's
        digest under a new name."""
        known, by_digest = KnownSources(self.records), collections.defaultdict(list)
        for file in self.files:
            if (at := known.unchanged(file.input.record())) is not None:
                self.found[file.input.id] = at
            elif file.is_stub:
                raise TargetConflict(
                    f"Another job changed the store while this one looked for {file.input.name} in "
                    "it.\nRun this job again."
                )
        taken = set(self.found.values())
        for at, record in enumerate(self.records):
            by_digest[record.digest].append(at)
        for file in self.files:
            source = file.input
            if source.id in self.found or (known.named(source.name) and not source.anonymous):
                continue
            # Files without cells may well be equal, and yet be samples of their own.
            alike = by_digest.get(source.digest, [])
            if alike := [at for at in alike if at not in taken] or (alike if file.rows else []):
                self.found[source.id] = alike[0]
                taken.add(alike[0])

    def _possible_matches(self) -> dict[str, list[int]]:
        """Returns, by input ID, the records without a digest that the input may be, going by name
        and size. Only values can settle those. It also chooses the witness."""
        unknown, possible = collections.defaultdict(list), {}
        for at, record in enumerate(self.records):
            for key in (record.name, record.size) if not record.digest else ():
                unknown[key].append(at)
        taken, without_view = set(self.found.values()), []
        for file in self.files:
            source = file.input
            if (own := self.found.get(source.id)) is not None:
                if not self.records[own].view and self.atlas.state.samples[own].cells_kept != 0:
                    without_view += [file] * bool(file.rows)
                continue
            named = unknown.get(source.name, [])
            sized = unknown.get(source.origin.size, []) if source.anonymous or not named else []
            fitting = [at for at in dict.fromkeys(named + sized) if self._fits(file, at, named)]
            base = source.name.rpartition("/")[2]
            fitting.sort(key=lambda at: (at in taken, not self.records[at].name.endswith(base)))
            if fitting and file.rows:
                possible[source.id] = fitting
            elif fitting and self.atlas.state.samples[fitting[0]].cells_read == 0:
                self.found[source.id] = fitting[0]
        if witness := min(without_view, key=lambda file: file.rows, default=None):
            self.witness, at = witness.input, self.found[witness.input.id]
            possible[witness.input.id] = [at] * self._fits(witness, at)
        return possible

    def _fits(self, file: SampleDescription, at: int, named: Collection[int] | None = None) -> bool:
        """Whether sample `at` may have come from the file: it had as many cells, and the store has
        every column and matrix that the file would give.

        If the sample's length is unknown, the file's size stands in. A sample of which no cell was
        kept has no values to compare, so it must be among the records `named` like the file.
        """
        atlas, state, sample = self.atlas, self.atlas.state, self.atlas.state.samples[at]
        if sample.cells_read is None:
            return self.records[at].size == file.input.origin.size
        if sample.cells_kept == 0 and named is not None and at not in named:
            return False
        made = [state.label, *metrics.stored_cell_metrics(atlas.options(Options()))]
        kept = {*made, *(column.name for column in state.frames["obs"]), *state.matrices, "raw/X"}
        own = [column.name for f in file.frames if f.path == "obs" for column in f.columns]
        whole = state.join == "inner" or kept.issuperset([*own, *(m.path for m in file.matrices)])
        return whole and sample.cells_read == file.rows

    def _matches(self, answers: Sequence[Verdict]) -> tuple[dict[str, int], bool]:
        """Returns the record of each known input, and whether the witness agrees with the store."""
        same = {answer.input_id: answer.sample for answer in answers if isinstance(answer, Same)}
        return self.found | same, self.witness is None or self.witness.id in same

    def _relabelled(self, found: Mapping[str, int]) -> list[str]:
        """Names the known files whose stored cells have a label that a new store would not give
        them."""
        state, stale, fitting = self.atlas.state, {}, set()
        if state.label is None and state.index_unique is None:
            return []
        for source in (file.input for file in self.files if file.input.id in found):
            sample = state.samples[at := found[source.id]]
            if sample.cells_kept == 0 or keeps_label(source, sample.label, self.records[at].name):
                fitting.add(at)
            else:
                stale[at] = f"{source.name} (as {sample.label!r})"
        return [text for at, text in stale.items() if at not in fitting]

    def holds_all(self, answers: Sequence[Verdict]) -> bool:
        found, agrees = self._matches(answers)
        every = {file.input.id for file in self.files} == found.keys()
        whole = sorted(found.values()) == list(range(len(self.records)))
        return agrees and every and whole and not self._relabelled(found)

    def separate_new(
        self, answers: Sequence[Verdict], findings: Findings
    ) -> tuple[list[SampleDescription], list[SourceRecord] | None]:
        """Returns the files that the store lacks, and its records under their present names and
        versions. The records are None if the job has nothing to commit."""
        found, agrees = self._matches(answers)
        if self.witness and not agrees:
            findings.conflict(
                f"{self.witness.name} has not changed, but this job reads other cells or values "
                "from it than the store has.",
                SAME_STEPS,
                OTHER_FUNCTION,
            )
        if relabelled := self._relabelled(found):
            findings.warn(
                f"The cells of {listed(relabelled)} keep their label, though the name or key has "
                'changed. To label them anew, rebuild the store with if_exists="replace".'
            )
        new = [file for file in self.files if file.input.id not in found]
        pairs = [(f.input, found[f.input.id]) for f in self.files if f.input.id in found]
        reissued = {own.input_id: own.shared for own in answers if isinstance(own, Reissued)}
        self._check_new(new, [source for source, _ in pairs], reissued, findings)
        records, skipped = list(self.records), []
        # A record follows its file, but not a copy of a file that is still listed.
        pairs.sort(key=lambda pair: pair[0].name == self.records[pair[1]].name)
        for source, at in pairs:
            record, now = self.records[at], source.record()
            if record.view or agrees:
                records[at] = record.seen_as(now)
            if record.name != now.name:
                skipped.append(f"{now.name} (as {record.name})")
            elif now.version and not record.is_same_file(now):
                skipped.append(f"{now.name} (touched, but the same)")
        if skipped:
            findings.note(f"Skipped what the store has already: {listed(skipped)}.")
        # What is newly known of an unchanged file is not worth a commit of its own.
        changes = zip(self.records, records, strict=True)
        moved = any(was != now and not was.is_same_file(now) for was, now in changes)
        return new, records if new or moved else None

    def _check_new(
        self,
        files: Sequence[SampleDescription],
        known: Sequence[Input],
        reissued: Mapping[str, int],
        findings: Findings,
    ) -> None:
        """Refuses new files that were read by another method than the store's, that reuse a stored
        name, or whose cells the store has already. `known` are the recognised inputs, and
        `reissued` has the answers of that name by input ID."""
        sources, reused, shown = KnownSources(self.records), [], {own.options for own in known}
        if refusal := other_method(
            sources, (f.input for f in files if f.input.options not in shown)
        ):
            findings.refuse(refusal)
        keyed = " If it is another sample, give it a key of its own."
        by_cells = {cells_of(record.digest): record for record in self.records}
        for source, rows in ((file.input, file.rows) for file in files):
            if (named := sources.named(source.name)) and not source.anonymous:
                findings.conflict(
                    f"The store has cells from {source.name}, and these are not the same: it "
                    f"{_what_differs(self.records[named[-1]], source.record())}.",
                    _OFF_THE_LIST + keyed * (source.name == source.label),
                )
            elif rows and (earlier := by_cells.get(cells_of(source.digest))):
                findings.conflict(
                    f"The store has the cells of {source.name} already, from {earlier.name}, but "
                    "read or annotated another way.",
                    _OFF_THE_LIST,
                )
            elif shared := reissued.get(source.id):
                findings.conflict(
                    f"The store has an earlier version of the sample under {source.name}: both "
                    f"have {count(shared, 'cell')} of the same names.",
                    _OFF_THE_LIST + keyed * source.anonymous,
                    "same-cells",
                )
            elif named:
                reused.append(source.name)
        findings.raise_conflicts()
        if reused:
            findings.warn(
                f"The store has other cells under {listed(reused)}. If that is an earlier version "
                "of the same sample, it now has both."
            )


def _what_differs(stored: SourceRecord, now: SourceRecord) -> str:
    """Says, for a message, why a file does not match the record of the same name."""
    if stored.is_same_file(now):
        return "is read another way, though the file is unchanged"
    if stored.view == now.view:
        return "has changed since"
    return "has changed since, or is read another way"


def check_distinct(files: Sequence[SampleDescription], findings: Findings) -> None:
    """Refuses inputs with identical cells. One file listed twice, as through a link, is always an
    error. Copies can be accepted, since they may be meant, as in a trial at scale."""
    alike = collections.defaultdict(list)
    for file in files:
        alike[cells_of(file.input.digest) if file.rows else file.input.id].append(file.input)
    for inputs in (inputs for inputs in alike.values() if len(inputs) > 1):
        names = listed(dict.fromkeys(source.name for source in inputs))
        if len({source.origin.version or source.id for source in inputs}) < len(inputs):
            findings.conflict(f"One file is listed twice: {names}.", "List each file once.")
        else:
            findings.conflict(f"{names} hold the same cells.", "List only one.", "same-cells")


def check_twins(twins: Sequence[tuple[str, str]], findings: Findings) -> None:
    """Refuses the named pairs of inputs, which share some cells by their barcodes and values."""
    if twins:
        findings.conflict(
            "Some of the same cells, by their names and values, are in "
            f"{listed(f'both {first} and {second}' for first, second in twins)}.",
            "Take one of each pair off the list, or select the other cells in a step, as in "
            "handle[~handle.obs_names.isin(names)]. To put a new issue of a file in the place of "
            'one in the store, rebuild it with if_exists="replace".',
            "same-cells",
        )
