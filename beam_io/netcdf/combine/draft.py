"""The first half of planning: place the files, and ask about values that must be compared."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from beam_io.cached import cached_property
from beam_io.engine.budget import has_room
from beam_io.engine.combiner import Findings
from beam_io.engine.layout import safe_name
from beam_io.engine.same_method import OTHER_FUNCTION
from beam_io.errors import SchemaConflict
from beam_io.netcdf.cf.recoding import Adjustment
from beam_io.netcdf.combine.after_steps import (
    check_reductions,
    store_without_untrue_attrs,
    without_support_that_the_store_lacks,
    without_untrue_attrs,
)
from beam_io.netcdf.combine.axis import Axis
from beam_io.netcdf.combine.coverage import Cover
from beam_io.netcdf.combine.dimensions import concat_dims, moving_dims, single_times
from beam_io.netcdf.combine.existing import ExistingDataset
from beam_io.netcdf.combine.meanings import check_meanings, stored_meanings
from beam_io.netcdf.combine.merging_attrs import GRID_NAMES, merge_attrs
from beam_io.netcdf.combine.overlap_probe import OverlapProbe
from beam_io.netcdf.combine.pieces import StoreVariable
from beam_io.netcdf.combine.placement import place_files
from beam_io.netcdf.combine.questions import DatasetQuestions, Question
from beam_io.netcdf.combine.ragged import check_ragged
from beam_io.netcdf.combine.repeats import check_repeats_within
from beam_io.netcdf.combine.simulations import check_one_simulation
from beam_io.netcdf.combine.update.rules import Update
from beam_io.netcdf.combine.variants import (
    Holders,
    Variants,
    as_holders,
    check_global_projection,
    check_variants,
    gather,
    shared_sizes,
    squeeze,
    undecode,
    undecoded_times,
    without_empty_variables,
)
from beam_io.netcdf.description import DatasetDescription, Options, base_name
from beam_io.text import listed, one_slip_apart, unknown_name
from beam_io.values import JSON

_GRID_UNITS = ("degrees_n", "degrees_e", "degree_n", "degree_e", "degreen", "degreee")


@dataclass
class DatasetDraft:
    files: list[DatasetDescription]
    options: Options
    update: Update | None
    findings: Findings = field(default_factory=Findings)
    concat: list[str] = field(default_factory=list)
    followers: list[str] = field(default_factory=list)
    """The other dimensions of a ragged array, which grow with the last concat dimension."""
    squeezed: frozenset[str] = frozenset()
    """Dimensions of one step that move with time, and so become coordinates along it."""
    probe: OverlapProbe | None = None
    axes: list[Axis] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    """Of the store, once the files are in it."""
    variables: dict[str, Variants] = field(default_factory=dict)
    asked: dict[str, Question] = field(default_factory=dict)
    sampled: frozenset[str] = frozenset()
    """The inputs of which a few values are computed ahead, for `Layout.evidence`."""
    agreed: dict[str, dict[str, JSON]] = field(default_factory=dict)
    """By variable or "group/", what all of a continued store's files say, if all are listed."""
    _holders: dict[Holders, Holders] = field(default_factory=dict)
    _covers: dict[tuple[Holders, tuple[str, ...]], Cover] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, object]:
        """Covers that are made anew share the files' ids and runs. Unpickled ones would not."""
        return vars(self) | {"_covers": {}}

    @property
    def existing(self) -> ExistingDataset | None:
        return self.update.existing if self.update else None

    @property
    def questions(self) -> DatasetQuestions | OverlapProbe | None:
        """Descriptions hold the values of indexes, so no block need be read for those."""
        unseen = {
            name: question
            for name, question in self.asked.items()
            if not all(variant.is_index for variant in self.variables[name].variants)
        }
        questions = DatasetQuestions(unseen, self.squeezed, self.sampled)
        return self.probe or (questions if unseen or self.sampled else None)

    @cached_property
    def groups(self) -> list[str]:
        return sorted({group for file in self.files for group, _ in file.groups} | {""})

    @cached_property
    def coordinates(self) -> frozenset[str]:
        return frozenset(name for name, held in self.variables.items() if held.is_coordinate)

    def path(self, name: str) -> str:
        """In the store. A slash means a group only where the files declare one."""
        group = max((g for g in self.groups if not g or name.startswith(g + "/")), key=len)
        parts = [*group.split("/"), name[len(group) + 1 :]] if group else [name]
        return "/".join(map(safe_name, parts))

    def is_index(self, variable: StoreVariable) -> bool:
        return [base_name(self.path(dim)) for dim in variable.dims] == [base_name(variable.path)]

    def axes_for(self, held: Variants) -> list[Axis]:
        """For each concat dimension, the axis that the variable has or would gain."""

        def nearness(axis: Axis) -> tuple[bool, int]:
            group = axis.dim.removesuffix(base_name(axis.dim))
            return axis.dim in held.dims, len(group) if held.name.startswith(group) else -1

        return [
            max((axis for axis in self.axes if axis.name == name), key=nearness)
            for name in self.concat
        ]

    def needed_axes(self, held: Variants) -> list[Axis]:
        """Those it has, and those along which it is stacked whatever its values."""
        axes = self.axes_for(held)
        if self.existing is not None and held.name in self.existing.variables:
            return [axis for axis in axes if axis.dim in self.existing.variables[held.name].dims]
        is_field = bool(held.dims) and all(v.role == "data" for v in held.variants)
        return [
            axis
            for axis in axes
            if axis.dim in held.dims
            or axis.has_coordinate(held.name)
            or (is_field and (axis.stacked or self._all_single_steps(held, axis)))
        ]

    def _all_single_steps(self, held: Variants, axis: Axis) -> bool:
        """Its files lack the dimension that others have, yet each has a place along it."""
        return all(
            self.files[i].size(axis.dim) is None and axis.runs[i] is not None for i in held.holders
        )

    def holders(self, held: Variants) -> Holders:
        """The files that hold the variable and keep some steps, the preferred one first."""
        if held.holders not in self._holders:
            placed = [
                i
                for i in held.holders
                if not self.axes or any(a.runs[i] != () for a in self.inner_axes)
            ]
            ordered = sorted(placed or held.holders, key=lambda i: [a.start(i) for a in self.axes])
            self._holders[held.holders] = as_holders(
                ordered[:: -1 if self.options.overlap == "last" else 1]
            )
        return self._holders[held.holders]

    @property
    def inner_axes(self) -> list[Axis]:
        """Those along which files may overlap, and an append may follow."""
        return [axis for axis in self.axes if axis.name == self.concat[-1]]

    def cover(self, held: Variants, axes: Sequence[Axis]) -> Cover:
        key = held.holders, tuple(axis.dim for axis in axes)
        if key not in self._covers:
            self._covers[key] = Cover.of(self.files, self.holders(held), axes)
        return self._covers[key]

    def is_grid(self, held: Variants) -> bool:
        """A variable that says where the other variables' values lie, or the bounds of one."""
        first = held.first
        if not held.dims or self.needed_axes(held):
            return False
        if first.is_index or first.role == "support":
            return True
        units = str(first.attr("units")).lower()
        named = units.startswith(_GRID_UNITS) or base_name(first.name).lower() in GRID_NAMES
        return held.is_coordinate and named and not any(axis.stacked for axis in self.axes)


def make_draft(
    every: list[DatasetDescription], options: Options, update: Update | None
) -> DatasetDraft:
    draft = DatasetDraft(every, options, update, Findings(options.accept))
    if update is not None:
        update.findings.raise_conflicts()
        update.existing = store_without_untrue_attrs(update, every)
        draft.files = [file for file in every if file.input.id in update.drafted]
        draft.findings = update.findings
    if not draft.files:
        return draft
    findings, existing, files = draft.findings, draft.existing, without_empty_variables(draft.files)
    for refusal in sorted({refusal for file in files for refusal in file.refusals}):
        findings.refuse(refusal)
    check_reductions(files, findings)
    files = without_untrue_attrs(files, findings)
    if existing is not None:
        files = without_support_that_the_store_lacks(files, existing, findings)
    _check_not_emptied(every, findings)

    mixed = undecoded_times(files, existing.variables.values() if existing else ())
    draft.files = files = undecode(files, mixed)
    draft.variables = gather(files)
    _check_names(draft)
    _choose_dims(draft)
    for name in draft.variables.keys() & (existing.variables if existing else ()):
        draft.variables[name] = replace(draft.variables[name], in_store=True)
    files, growing = draft.files, draft.concat + draft.followers
    draft.sizes = shared_sizes(files, growing, findings)
    for held in draft.variables.values():
        check_variants(held, files, growing, findings)
        if existing is None:
            check_meanings(held, files, growing, findings)
    check_repeats_within(files, growing, findings)
    check_ragged(files, growing, draft.followers, findings)
    store = existing.as_file() if existing else None
    check_global_projection(files + ([store] if store else []), growing, findings)
    if existing is not None:
        existing.check(draft.variables, draft.sizes, files, growing, findings)
    if update and update.lists_all and OTHER_FUNCTION not in options.accept:
        draft.agreed = _agreed_attrs(every, growing)
    findings.raise_conflicts()

    draft.axes = place_files(files, draft.concat, draft.followers, options, findings, update)
    grown = {axis.dim: axis.size for axis in draft.axes}
    draft.sizes = (existing.sizes if existing else {}) | draft.sizes | grown
    check_one_simulation(files, draft.axes, existing, findings)
    if axis := next((axis for axis in draft.axes if axis.clashes), None):
        # The refusal waits for the values, which decide its remedy.
        draft.probe = OverlapProbe(axis.dim, axis.clashes, frozenset(mixed))
        return draft
    findings.raise_conflicts()
    for name, held in draft.variables.items():
        if (question := _question(draft, held, name in mixed)) is not None:
            draft.asked[name] = question
    draft.sampled = _to_sample(files)
    return draft


def _to_sample(files: Sequence[DatasetDescription]) -> frozenset[str]:
    """The first and the middle computed file. None if the plan will refuse them as too large."""
    computed = [file for file in files if any(v.workspace for v in file.variables)]
    chosen = computed[:1] + computed[len(computed) // 2 :][:1]
    fits = all(has_room(v.workspace) for file in chosen for v in file.variables)
    return frozenset(file.input.id for file in chosen if fits)


def _agreed_attrs(
    every: list[DatasetDescription], growing: Sequence[str]
) -> dict[str, dict[str, JSON]]:
    """Without those that say what the numbers mean, which have rules of their own."""
    files = without_untrue_attrs(without_empty_variables(every), Findings())
    groups = {group for file in files for group, _ in file.groups} | {""}
    agreed = {f"{g}/": merge_attrs(file.attrs_of(g) for file in files)[0] for g in groups}
    for name, held in gather(files).items():
        attrs = merge_attrs(variant.attrs for variant in held.variants)[0]
        meanings = stored_meanings(list(held.variants), growing)
        agreed[name] = {key: value for key, value in attrs.items() if key not in meanings}
    return agreed


def _check_not_emptied(files: Sequence[DatasetDescription], findings: Findings) -> None:
    """A selection may leave some files without steps, but not all."""
    for dim in sorted({dim for file in files for dim in file.emptied}):
        if not any(file.size(dim) for file in files):
            names = listed(file.input.name for file in files if dim in file.emptied)
            findings.conflict(
                f"The dimension {dim!r} has steps in {names}, and a step before the writer left "
                "none.",
                "Select within its range, and in the order of its axis: slice(60, 0) where it "
                "falls, and slice(0, 60) where it rises.",
            )
            findings.raise_conflicts()


def _check_names(draft: DatasetDraft) -> None:
    for name in draft.options.encoding:
        if name not in draft.variables and not (
            draft.existing and name in draft.existing.variables
        ):
            raise SchemaConflict(unknown_name(name, draft.variables, "variable", "encoding"))
    for name in sorted(set.intersection(*map(set, {file.unmatched for file in draft.files}))):
        message = unknown_name(name, draft.variables, "variable", "drop_variables")
        # A list that serves several archives may well name variables that this one lacks.
        if any(one_slip_apart(name.lower(), known.lower()) for known in draft.variables):
            raise SchemaConflict(message)
        draft.findings.warn(message)


def _choose_dims(draft: DatasetDraft) -> None:
    files, existing = draft.files, draft.existing
    if existing is None:
        draft.concat, draft.followers = concat_dims(files, draft.options.concat_dims)
        last = draft.variables.get(draft.concat[-1]) if draft.concat else None
        moving = moving_dims(files) if last and last.first.is_time else set()
    else:
        draft.concat, draft.followers = existing.concat_for(files)
        moving = single_times(files) & (existing.variables.keys() - existing.sizes.keys())
    draft.squeezed = frozenset(dim for dim in moving if base_name(dim) not in draft.concat)
    if draft.squeezed:
        draft.files = squeeze(files, draft.squeezed)
        draft.variables = gather(draft.files)


def _question(draft: DatasetDraft, held: Variants, as_numbers: bool) -> Question | None:
    axes, codings, existing = draft.needed_axes(held), held.codings, draft.existing
    in_store = existing.variables[held.name].coding if existing else None
    compared = draft.cover(held, axes).shared or (in_store is not None and not axes)
    mixed = not all(coding.stores_like(in_store or codings[0]) for coding in codings)
    timed = codings[0].timed and (mixed or draft.options.missing == "fill")
    fits = in_store if mixed and axes else None
    if not (compared or timed or fits):
        return None
    stepwise = axes and axes[-1].dim in held.dims and axes[-1].name == draft.concat[-1]
    rounded = None
    if (
        existing
        and in_store
        and not axes
        and ((in_store.lossy and not in_store.timed) or held.name in existing.state.keepbits)
    ):
        rounded = in_store, Adjustment(keepbits=existing.state.keepbits.get(held.name))
    along = axes[-1].dim if stepwise else None
    return Question(along, draft.is_grid(held), fits, as_numbers, rounded)
