"""The second phase: what the compared values say of each listed file."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from beam_io.engine.combiner import Findings
from beam_io.engine.same_method import OTHER_FUNCTION, SAME_STEPS, other_method
from beam_io.manifest.sources import KnownSources, SourceRecord
from beam_io.netcdf.combine.update.comparison import Answer, Outcome, StoreComparison
from beam_io.netcdf.combine.update.constraints import OR_REPLACE_STORE, REPLACE_STORE, Update
from beam_io.netcdf.combine.update.matches import ListedFile, Matches
from beam_io.netcdf.combine.update.positions import Holding, Slot
from beam_io.netcdf.combine.update.records import RecordEditor
from beam_io.netcdf.combine.update.unordered import seems_moved
from beam_io.text import count, listed

_REPEATED = "repeated-steps"


@dataclass(frozen=True)
class Recognised:
    """The engine's `Recognition` for datasets: the matches, waiting for their answers."""

    matches: Matches | None
    """None for a store that no job can continue."""
    questions: StoreComparison | None = None
    answered: Sequence[Answer] = ()
    """The answers for indexes, whose values are in the descriptions."""
    same_versions: bool | None = None
    """Where values cannot be compared, whether the records show the files to be the store's."""

    def holds_all(self, answers: Sequence[Answer]) -> bool:
        """Whether the store has the values of all listed files, and none from any other."""
        if self.same_versions is not None:
            return self.same_versions
        assert self.matches is not None
        update = self.settle(answers)
        changed = {one.input.id for one in self.matches.files if not one.is_unchanged}
        all_held = changed <= update.equal.keys() and not update.differing
        return all_held and update.lists_all and not update.findings.conflicts

    def settle(self, answers: Sequence[Answer]) -> Update:
        assert self.matches is not None
        return _judge(self.matches, Outcome([*self.answered, *answers]))


def _judge(matches: Matches, outcome: Outcome) -> Update:
    known, findings = matches.known, matches.findings
    files = [_with_differences(one, matches, outcome) for one in matches.files]
    files = _with_runs_judged_whole(files, matches, outcome)
    files = _with_unreproduced(files, matches, outcome)
    records, renews_records = RecordEditor(matches), False
    sampled = {sample.input_id for sample in outcome.sampled}
    evidence = [o for o in files if o.input.id in sampled or (o.compared and not o.differing)]
    if _check_method(files, evidence, known, findings):
        # A function that has proved equal takes the recorded one's place.
        renews_records = other_method(known, (one.input for one in evidence)) is not None
        records.renew(files, even_if_read_otherwise=renews_records)
    _check_order(files, findings)

    drafted = [one for one in files if one.drafted]
    for one in drafted:
        records.enter(one)
    records.retire_superseded(drafted)
    _check_same_basis(files, records.kept.values(), findings)
    lists_all = records.are_all_listed(files)
    if lists_all and records.must_supply:
        _check_static_variables(files, records.must_supply, matches)
    differing = {(o.input.id, name): mask for o in drafted for name, mask in o.differing.items()}
    must_supply = records.must_supply
    if matches.overwrites and differing:
        must_supply = must_supply + [one.holding.within(matches.axes) for one in drafted]
    renamed = records.equal.keys() - records.already_recorded
    if names := [one.input.name for one in drafted if one.input.id in renamed]:
        findings.note(
            f"The store has the values of {count(len(names), 'file')} with a new name or "
            f"version already: {listed(names, 3)}."
        )
    return Update(
        matches.existing,
        findings,
        matches.overwrites,
        matches.axes,
        drafted={one.input.id for one in drafted},
        only_later_steps={one.input.id for one in files if one.only_later_steps},
        differing=differing,
        starts={(o.input.id, dim): at for o in files if o.starts for dim, at in o.starts.items()},
        must_supply=must_supply,
        kept=records.kept,
        already_recorded=records.already_recorded,
        equal=records.equal,
        renews_records=renews_records,
        reverses_overlap=matches.reverses_overlap,
        lists_all=lists_all,
    )


def _with_differences(one: ListedFile, matches: Matches, outcome: Outcome) -> ListedFile:
    """Returns the file with the steps at which it differs, or the place where it is equal."""
    if not one.places:
        return one
    if not one.holding.lengths:
        return replace(one, differing=dict(_differences(one, one.holding, matches, outcome)))
    if found := _at_equal_place(one, matches, outcome):
        return found
    _check_is_new(one, matches)
    return replace(one, earlier=(), compared={})


def _differences(
    one: ListedFile, place: Holding, matches: Matches, outcome: Outcome
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each variable that differs from the store at that place, with a mask of the steps."""
    for name, may_be_equal in one.compared.items():
        dim = place.dim_among(matches.existing.variables[name].dims)
        positions = np.zeros(1, int) if dim is None else place.positions[dim]
        mask = np.ones(len(positions), bool)
        if may_be_equal:
            mask = outcome.differing(one.input.id, name, positions)
        if dim is not None:
            mask &= matches.axes[dim].has(positions)
            if one.is_unchanged:
                # At other steps it may have lost to a file that is not in the draft.
                mask &= matches.changed_steps.count(dim, positions) > 0
        if mask.any():
            yield name, mask


def _with_runs_judged_whole(
    files: Sequence[ListedFile], matches: Matches, outcome: Outcome
) -> list[ListedFile]:
    """Takes back the differences at the steps that GRIB files give only together."""
    sharers: dict[tuple[str, str, int, Slot], dict[str, int]] = collections.defaultdict(dict)
    for one in files:
        for name, _ in one.description.grib.holes if one.description.grib else ():
            if name not in one.differing or not one.compared[name]:
                continue
            if dim := one.holding.dim_among(matches.existing.variables[name].dims):
                for at in np.flatnonzero(one.differing[name]).tolist():
                    position = int(one.holding.positions[dim][at])
                    sharers[name, dim, position, one.holding.slot][one.input.id] = at
    masks = {one.input.id: one.differing for one in files}
    for (name, dim, position, _), steps in sharers.items():
        variable = matches.existing.variables[name]
        if len(steps) > 1 and outcome.equal_together(steps, variable, dim, position):
            for key, at in steps.items():
                rest = masks[key][name] & (np.arange(len(masks[key][name])) != at)
                masks[key] = {n: m for n, m in {**masks[key], name: rest}.items() if m.any()}
    return [
        replace(o, differing=masks[o.input.id]) if sharers and o.differing else o for o in files
    ]


def _at_equal_place(one: ListedFile, matches: Matches, outcome: Outcome) -> ListedFile | None:
    """Finds a file that no coordinate places: at the first place that has all its values."""
    for place in (place for place in one.places if place.holding.is_placed):
        if any(_differences(one, place.holding, matches, outcome)):
            continue
        if not place.likely and place.source is not None:
            matches.findings.conflict(
                f"{one.input.name} has the very values of "
                f"{matches.known.records[place.source].name} in the store, and no "
                "coordinate tells whether they are the same steps.",
                "If it is that file under a new name, take it off the list.",
                _REPEATED,
            )
            return None
        starts = {dim: int(place.holding.positions[dim][0]) for dim in one.holding.lengths}
        earlier = () if place.source is None else (place.source,)
        return replace(one, holding=place.holding, earlier=earlier, starts=starts)
    return None


def _check_is_new(one: ListedFile, matches: Matches) -> None:
    """Refuses to append a changed file whose earlier steps cannot be found to overwrite them."""
    overlaps = one.holding.reaches_into(matches.axes)
    if overlaps or (one.earlier and not one.input.anonymous):
        matches.findings.conflict(
            f"The store already has steps from {one.input.name}, with other values. No rising or "
            f"falling coordinate along {next(iter(one.holding.lengths))!r} tells which they are, "
            "so these would be added after those.",
            f"To keep the store's values, take the file off the list. {OR_REPLACE_STORE}",
            None if overlaps else _REPEATED,
        )
        return
    stored = (matches.known.records[p.source] for p in one.places if p.source is not None)
    if twin := next((r for r in stored if seems_moved(r, one.input.record())), None):
        matches.findings.conflict(
            f"{one.input.name} seems to be {twin.name} under a new name, but this job makes other "
            "values from it than the store has. No coordinate tells whether they are the same "
            "steps, so they would be added again.",
            f"If it is that file, use the steps that made the store. {OR_REPLACE_STORE}",
            _REPEATED,
        )


def _with_unreproduced(
    files: Sequence[ListedFile], matches: Matches, outcome: Outcome
) -> list[ListedFile]:
    """Marks the files that have not changed, and yet give other values than the store has."""
    unequal = collections.defaultdict(list)
    for sample in (sample for sample in outcome.sampled if not sample.equal):
        unequal[sample.input_id].append(sample.name)

    def marked(one: ListedFile) -> ListedFile:
        if one.input.id in unequal:
            return replace(one, unreproduced=[*one.unreproduced, *unequal[one.input.id]])
        if one.differing and not one.is_unchanged and (names := _made_otherwise(one, matches)):
            # If the user accepts that, an update overwrites the values and an append keeps them.
            return replace(one, unreproduced=names, drafted=matches.overwrites)
        return one

    return list(map(marked, files))


def _made_otherwise(one: ListedFile, matches: Matches) -> list[str]:
    """Names the variables that differ at steps which can only have come from this very file."""
    own, now = one.holding, one.input.record()
    earlier = (matches.known.records[at] for at in one.earlier)
    if not any(record.is_same_file(now) and not record.outdated for record in earlier):
        return []
    return [
        name
        for name in own.variables & one.differing.keys()
        for dim in own.positions.keys() & matches.existing.variables[name].dims
        if (
            matches.stored_steps.count(dim, own.positions[dim][one.differing[name]], name, own.slot)
            <= 1
        ).any()
    ]


def _check_method(
    files: Sequence[ListedFile],
    evidence: Sequence[ListedFile],
    known: KnownSources,
    findings: Findings,
) -> bool:
    """Refuses a job that computes otherwise than the store was made. Returns whether it passed.

    Values decide, where a file in `evidence` was read the same way. Without one, the recorded
    options and function do.
    """
    if failed := [one for one in files if one.unreproduced]:
        names = sorted({name for one in failed for name in one.unreproduced})
        recorded = other_method(known, (one.input for one in failed))
        unknown = (
            "A step, or something that it reads, has changed, or it does not give the same result "
            "each time."
        )
        findings.conflict(
            f"{listed((one.input.name for one in failed), 3)} has not changed, but this job makes "
            f"other values of {listed(map(repr, names))} from it than the store has. "
            f"{recorded.what if recorded else unknown}",
            SAME_STEPS,
            OTHER_FUNCTION,
        )
        return False
    proved = {(one.input.options, one.input.token) for one in evidence}
    unproved = (one.input for one in files if (one.input.options, one.input.token) not in proved)
    if refusal := other_method(known, unproved):
        findings.refuse(refusal)
    return refusal is None


def _check_same_basis(
    files: Sequence[ListedFile], kept: Iterable[SourceRecord], findings: Findings
) -> None:
    """Refuses to keep values that were computed from something else than this job's are.

    A function of a combined dataset may use all its steps, and one with further arguments those.
    """
    ways = {one.input.options: one.input for one in files}
    bases = [source.record().depends_on for source in ways.values()]
    if not (stale := [record for record in kept if record.depends_on not in bases]):
        return

    def seen(basis: dict[str, str]) -> str:
        start = basis.get("combined_from")
        return f"the files combined from {start} on" if start else "each file on its own"

    was, now = seen(stale[0].depends_on), seen(bases[0])
    cause = f"{was}, and this job has {now}"
    findings.conflict(
        f"The store would keep values of {listed((record.name for record in stale), 3)} that were "
        f"computed from {'other further arguments of Apply' if was == now else cause}.",
        f"List all the files that the store was made from. {OR_REPLACE_STORE}",
        OTHER_FUNCTION,
    )


def _check_static_variables(
    files: Sequence[ListedFile], reissued: Sequence[Holding], matches: Matches
) -> None:
    """Refuses to keep a static variable that none of the store's files has any more.

    The manifest does not say which file gave it, so this needs all of them to be listed.
    """
    given = {variable.name for one in files for variable in one.description.variables}
    if gone := sorted(matches.existing.constants.keys() - given):
        matches.findings.conflict(
            f"The store has {listed(map(repr, gone))}, which no file gives any more since the "
            f"reissue of {listed((old.name for old in reissued), 3)}.",
            f"An update removes nothing. {REPLACE_STORE}, or take the file off the list to "
            "keep its steps.",
        )


def _check_order(files: Sequence[ListedFile], findings: Findings) -> None:
    """Refuses a new file that sorts before a stored one, where only keys or names order them."""
    first_new: dict[frozenset[str], str] = {}
    for one in (one for one in files if one.holding.lengths and not one.holding.labels):
        own = one.holding
        if not one.is_unchanged and not own.positions.keys() & own.lengths.keys():
            first_new.setdefault(own.variables, own.name)
        elif own.variables in first_new:
            findings.conflict(
                f"{first_new[own.variables]} comes before {own.name}, which the store has, but can "
                f"only be added at the end of {next(iter(own.lengths))!r}. No coordinate would "
                "show that.",
                f"{REPLACE_STORE}.",
                "out-of-order",
            )
            return
