"""What comparing values says of each listed file, and of the sources that a store records."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from beam_io.engine.same_method import OTHER_FUNCTION, SAME_STEPS, other_method
from beam_io.manifest.sources import KnownSources, SourceRecord, contradictions
from beam_io.netcdf.combine.update.comparison import Answer, Outcome, StoreComparison
from beam_io.netcdf.combine.update.positions import Holders, Located, is_stored
from beam_io.netcdf.combine.update.rules import REBUILD, Update
from beam_io.netcdf.combine.update.unordered import Place
from beam_io.netcdf.description import DatasetDescription
from beam_io.text import count, listed

_REPEATED = "repeated-steps"


@dataclass(eq=False)
class Listed:
    """A file of the job. Sources of the store are named by their place in its manifest."""

    file: DatasetDescription
    located: Located
    record: int | None = None
    """The source that it is, unchanged."""
    earlier: list[int] = field(default_factory=list)
    """Otherwise, the sources that are earlier versions of it."""
    places: list[Place] = field(default_factory=list)
    compared: dict[str, bool] = field(default_factory=dict)
    """The variables that are compared in full. False for one that cannot be the store's."""
    differing: dict[str, np.ndarray] = field(default_factory=dict)
    """Of those that differ, a mask of the steps that do."""
    witness: bool = False
    unlike: list[str] = field(default_factory=list)
    """The variables of which the job makes something else, though the file has not changed."""

    @classmethod
    def by_version(cls, file: DatasetDescription, known: KnownSources) -> Self:
        """For a store whose values cannot be compared."""
        source = file.input
        return cls(file, Located(source.name, frozenset()), known.unchanged(source.record()))

    @property
    def id(self) -> str:
        return self.file.input.id


@dataclass
class Recognised:
    """The `Recognition` of datasets."""

    known: KnownSources
    listed: list[Listed]
    update: Update | None
    questions: StoreComparison | None = None
    answered: Sequence[Answer] = ()
    """What the descriptions alone could answer."""
    unclaimed: dict[int, Located] | None = None
    """The sources that are not listed unchanged. None if values cannot be compared."""
    holders: Holders = field(default_factory=lambda: Holders({}))
    """Of the store's steps, before this job."""
    touched: Holders = field(default_factory=lambda: Holders({}))
    """The steps that new and changed files hold, or held."""

    def holds_all(self, answers: Sequence[Answer]) -> bool:
        records = self.known.records
        if self.update is None or self.unclaimed is None:
            return (
                {one.record for one in self.listed} == set(range(len(records)))
                and not other_method(self.known, (one.file.input for one in self.listed))
                and not any(v.workspace for one in self.listed for v in one.file.variables)
                and all(
                    records[o.record or 0].view or not o.file.input.carried for o in self.listed
                )
            )
        update = self.settle(answers)
        held = {one.id for one in self.listed if one.record is not None} | update.equal.keys()
        all_held = all(one.id in held and not one.differing for one in self.listed)
        return all_held and update.lists_all and not update.findings.conflicts

    def settle(self, answers: Sequence[Answer]) -> Update:
        assert self.update is not None
        return _Verdicts(self, self.update, Outcome([*self.answered, *answers])).run()


class _Verdicts:
    def __init__(self, found: Recognised, update: Update, outcome: Outcome) -> None:
        self.found, self.update, self.outcome = found, update, outcome
        self.findings, self.axes, self.listed = update.findings, update.axes, found.listed
        self.records: list[SourceRecord | None] = list(found.known.records)
        self.unclaimed = found.unclaimed or {}
        if found.unclaimed is None:
            update.drafted = {one.id for one in self.listed if one.record is None}

    def run(self) -> Update:
        update, taken = self.update, set[tuple[str, int]]()
        for one in (one for one in self.listed if one.places):
            self._choose_place(one, taken)
        self._check_method()
        self._check_order()
        drafted = [one for one in self.listed if one.id in update.drafted]
        for one in drafted:
            self._sort(one)
        if update.overwrites and update.differing:
            update.promised += [one.located.within(self.axes) for one in drafted]
        self._retire(drafted)
        update.kept = {at: record for at, record in enumerate(self.records) if record}
        update.lists_all = self._lists_all()
        if again := [
            one.located.name for one in drafted if one.id in update.equal.keys() - update.recorded
        ]:
            self.findings.note(
                f"The store has the values of {count(len(again), 'file')} with a new name or "
                f"version already: {listed(again, 3)}."
            )
        return update

    def _lists_all(self) -> bool:
        files = [one.located for one in self.listed]
        if {own.name for own in self.update.kept.values()} - {file.name for file in files}:
            return False
        given = Holders(self.axes, files)
        return all(given.covers(old) for old in self.unclaimed.values() if old.positions)

    def _differing(self, one: Listed, located: Located) -> Iterator[tuple[str, np.ndarray]]:
        for name, asked in one.compared.items():
            dims = self.update.existing.variables[name].dims
            dim = next((dim for dim in dims if dim in located.positions), None)
            positions = np.zeros(1, int) if dim is None else located.positions[dim]
            mask = self.outcome.differing(one.id, name, positions) if asked else positions > -2
            if dim is not None:
                mask &= is_stored(positions, self.axes[dim])
                # Elsewhere an unchanged file may have lost to one that is not in the draft.
                mask &= one.record is None or self.found.touched.count(dim, positions) > 0
            if mask.any():
                yield name, mask

    def _choose_place(self, one: Listed, taken: set[tuple[str, int]]) -> None:
        """Where no coordinate orders the steps, a file is the store's only if it is equal."""
        if not (lengths := one.located.lengths):
            one.differing = dict(self._differing(one, one.located))
            return
        for place in (p for p in one.places if p.file.positions.keys() >= lengths.keys()):
            starts = {dim: int(place.file.positions[dim][0]) for dim in lengths}
            if taken & starts.items() or any(self._differing(one, place.file)):
                continue
            if not place.likely and place.record is not None:
                self.findings.conflict(
                    f"{one.located.name} has the very values of "
                    f"{self.found.known.records[place.record].name} in the store, and no "
                    "coordinate tells whether they are the same steps.",
                    "If it is that file under a new name, take it off the list.",
                    _REPEATED,
                )
                break
            taken |= starts.items()
            one.located, one.earlier = place.file, [] if place.record is None else [place.record]
            self.update.starts |= {(one.id, dim): start for dim, start in starts.items()}
            return
        spans = one.located.positions.items()
        overlaps = any(is_stored(own, self.axes[dim]).any() for dim, own in spans)
        if overlaps or (one.earlier and not one.file.input.anonymous):
            self.findings.conflict(
                f"The store already has steps from {one.located.name}, with other values. No "
                f"rising or falling coordinate along {next(iter(lengths))!r} tells which they are, "
                "so these would be added after those.",
                f"To keep the store's values, take the file off the list. Or {REBUILD.lower()}.",
                None if overlaps else _REPEATED,
            )
        one.earlier, one.compared = [], {}

    def _check_method(self) -> None:
        """Values decide. Without any to go by, the recorded options and function do."""
        by_id, known = {one.id: one for one in self.listed}, self.found.known
        proving = [by_id[sample.input_id] for sample in self.outcome.sampled]
        proving += [one for one in self.listed if one.compared and not one.differing]
        for sample in (sample for sample in self.outcome.sampled if not sample.equal):
            by_id[sample.input_id].unlike.append(sample.name)
        for one in (one for one in self.listed if one.differing and one.record is None):
            one.unlike = list(self._made_otherwise(one))
            if one.unlike and not self.update.overwrites:
                self.update.drafted.remove(one.id)
        if failed := [one for one in self.listed if one.unlike]:
            names = sorted({name for one in failed for name in one.unlike})
            differs = other_method(known, (one.file.input for one in failed))
            self.findings.conflict(
                f"{listed((one.located.name for one in failed), 3)} has not changed, but this job "
                f"makes other values of {listed(map(repr, names))} from it than the store has. "
                + (
                    differs.what
                    if differs
                    else "A step, or something that it reads, has changed, "
                    "or it does not give the same result each time."
                ),
                SAME_STEPS,
                OTHER_FUNCTION,
            )
            return
        proved = {(one.file.input.options, one.file.input.token) for one in proving}
        inputs = (one.file.input for one in self.listed)
        if refusal := other_method(
            known, (s for s in inputs if (s.options, s.token) not in proved)
        ):
            self.findings.refuse(refusal)
            return
        # A function that has proved equal takes the recorded one's place.
        renewed = self.update.refreshes = bool(other_method(known, (o.file.input for o in proving)))
        for one in self.listed:
            if (at := one.record) is not None and len(known.named(one.located.name)) == 1:
                record, now = known.records[at], one.file.input.record()
                if renewed or not any(contradictions(record, now)):
                    self.records[at] = record.seen_as(now)

    def _made_otherwise(self, one: Listed) -> Iterator[str]:
        """Where the store took its values from this very version of the file, and they differ."""
        records, now = self.found.known.records, one.file.input.record()
        if any(records[at].is_same_file(now) and not records[at].outdated for at in one.earlier):
            for name in one.located.variables & one.differing.keys():
                dims = self.update.existing.variables[name].dims
                for dim in one.located.positions.keys() & dims:
                    positions = one.located.positions[dim][one.differing[name]]
                    if (self.found.holders.count(dim, positions, name) <= 1).any():
                        yield name

    def _check_order(self) -> None:
        """Files without labels lie in the order of their keys or names, as in a new store."""
        new: dict[frozenset[str], str] = {}
        for one in (one for one in self.listed if one.located.lengths and not one.located.labels):
            own = one.located
            if one.record is None and not own.positions.keys() & own.lengths.keys():
                new.setdefault(own.variables, own.name)
            elif own.variables in new:
                self.findings.conflict(
                    f"{new[own.variables]} comes before {own.name}, which the store has, but can "
                    f"only be added at the end of {next(iter(own.lengths))!r}. No coordinate would "
                    "show that.",
                    f"{REBUILD}.",
                    "out-of-order",
                )
                return

    def _sort(self, one: Listed) -> None:
        """Says what the draft is to do with a file, and what becomes of its earlier records."""
        update, own, now = self.update, one.located, one.file.input.record()
        update.differing |= {(one.id, name): mask for name, mask in one.differing.items()}
        if one.record is not None:
            update.recorded.add(one.id)
            return
        stored = [is_stored(at, self.axes[dim]).all() for dim, at in own.positions.items()]
        placed = own.positions.keys() >= own.lengths.keys() and bool(stored or one.earlier)
        if placed and all(stored) and not one.differing:
            update.equal[one.id] = len(self.records) + len(update.equal)
        for at in one.earlier:
            record, old = self.found.known.records[at], self.unclaimed[at]
            if record.extent and not one.differing:
                old = self.unclaimed[at] = old.narrowed_to(own, record.extent)
            if one.id in update.equal and record.seen_as(now) == record and not record.outdated:
                update.recorded.add(one.id)
                continue
            # A window that has moved on leaves its past behind, like a file off the list.
            if (rest := old.from_start_of(own)) is None:
                if one.id in update.equal and self.records[at]:
                    update.equal[one.id] = at
                self.records[at] = None
            # The same version with fewer steps or variables is the user's selection.
            if not record.is_same_file(now):
                update.promised.append(rest or old)

    def _retire(self, drafted: Sequence[Listed]) -> None:
        """Sources that are not listed leave the manifest once other files give all their steps."""
        update = self.update
        giving, revised = Holders(self.axes), Holders(self.axes)
        for one in drafted:
            is_whole = one.id not in update.later_only and (update.overwrites or not one.differing)
            if is_whole and one.id not in update.recorded:
                giving.add_files([one.located])
            if update.overwrites and one.differing:
                revised.add_files([replace(one.located, variables=frozenset(one.differing))])
        for at, old in self.unclaimed.items() if giving or revised else ():
            if (record := self.records[at]) is not None and giving.covers(old):
                self.records[at] = None
            elif record is not None and revised.meets(old, list(old.variables)):
                self.records[at] = record.as_outdated()
