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
from beam_io.netcdf.combine.after_steps import check_reductions, without_untrue_attrs
from beam_io.netcdf.combine.axis import Axis
from beam_io.netcdf.combine.coverage import Cover
from beam_io.netcdf.combine.dimensions import concat_dims, moving_dims, single_times
from beam_io.netcdf.combine.existing import ExistingDataset
from beam_io.netcdf.combine.forecasts import are_grib, check_same_run
from beam_io.netcdf.combine.meanings import stored_meanings
from beam_io.netcdf.combine.merging_attrs import GRID_NAMES, merge_attrs
from beam_io.netcdf.combine.older_stores import (
    store_without_untrue_attrs,
    without_support_that_the_store_lacks,
)
from beam_io.netcdf.combine.overlaps import OverlapProbe
from beam_io.netcdf.combine.pieces import StoreVariable
from beam_io.netcdf.combine.placement import place_files
from beam_io.netcdf.combine.questions import DatasetQuestions, Question
from beam_io.netcdf.combine.rules import RULES
from beam_io.netcdf.combine.simulations import check_one_simulation
from beam_io.netcdf.combine.update.constraints import Update
from beam_io.netcdf.combine.variants import (
    Datasets,
    FileNumbers,
    Variants,
    compact_numbers,
    gather,
    squeeze,
    undecode,
    undecoded_times,
    without_empty_variables,
)
from beam_io.netcdf.description import GRIB_START, DatasetDescription, base_name, distinct_variables
from beam_io.netcdf.options import Options
from beam_io.text import listed, one_slip_apart, unknown_name
from beam_io.values import JSON

_GRID_UNITS = ("degrees_n", "degrees_e", "degree_n", "degree_e", "degreen", "degreee")


@dataclass
class DatasetDraft:
    """The files with their places in the store, and the questions that the schema waits for."""

    files: list[DatasetDescription]
    """The files to write, in order. Elsewhere a file is known by its number in this list."""
    options: Options
    update: Update | None
    findings: Findings = field(default_factory=Findings)
    concat: list[str] = field(default_factory=list)
    """The concat dimensions. Only along the last may files overlap or be appended."""
    followers: list[str] = field(default_factory=list)
    """The other dimensions of a ragged array, which grow with the last concat dimension."""
    squeezed: frozenset[str] = frozenset()
    """Dimensions of one step that move with time, and so become coordinates along it."""
    probe: OverlapProbe | None = None
    """Set if the files overlap, so that the job only compares a few values and is refused."""
    axes: list[Axis] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    """The sizes of the store's dimensions, once the files are in it."""
    variables: dict[str, Variants] = field(default_factory=dict)
    asked: dict[str, Question] = field(default_factory=dict)
    """The question on each variable whose values the planner must know about."""
    sampled: frozenset[str] = frozenset()
    """The inputs of which a few values are computed ahead, for `Layout.evidence`."""
    before_steps: dict[str, dict[str, str]] = field(default_factory=dict)
    """What the files said of each variable before a step changed it, as `DatasetState` has it."""
    agreed: dict[str, dict[str, JSON]] = field(default_factory=dict)
    """The attributes that all of a continued store's files agree on, by variable or "group/".

    It is empty unless all those files are listed.
    """
    not_overwriting: set[str] = field(default_factory=set)
    """The inputs whose revised values an append leaves out, since the user accepts that."""
    _holders: dict[FileNumbers, FileNumbers] = field(default_factory=dict)
    _covers: dict[tuple[FileNumbers, tuple[str, ...], bool], Cover] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, object]:
        """Leaves out the cached covers, which unpickled would not share the files' ids and runs."""
        return vars(self) | {"_covers": {}}

    @property
    def existing(self) -> ExistingDataset | None:
        return self.update.existing if self.update else None

    @property
    def growing(self) -> list[str]:
        """All dimensions along which the files follow each other."""
        return self.concat + self.followers

    @property
    def questions(self) -> DatasetQuestions | OverlapProbe | None:
        """What workers must find out. Indexes need no question, as descriptions hold them."""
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
        """Returns a name's path in the store. A slash means a group only if files declare one."""
        group = max((g for g in self.groups if not g or name.startswith(g + "/")), key=len)
        parts = [*group.split("/"), name[len(group) + 1 :]] if group else [name]
        return "/".join(map(safe_name, parts))

    def is_index(self, variable: StoreVariable) -> bool:
        """Whether the variable is the coordinate of its only dimension in the store."""
        return [base_name(self.path(dim)) for dim in variable.dims] == [base_name(variable.path)]

    def axes_for(self, held: Variants) -> list[Axis]:
        """Returns for each concat dimension the axis that the variable has or would gain.

        Where groups have dimensions of the same name, that is the one of its nearest group.
        """

        def nearness(axis: Axis) -> tuple[bool, int]:
            group = axis.dim.removesuffix(base_name(axis.dim))
            return axis.dim in held.dims, len(group) if held.name.startswith(group) else -1

        return [
            max((axis for axis in self.axes if axis.name == name), key=nearness)
            for name in self.concat
        ]

    def needed_axes(self, held: Variants) -> list[Axis]:
        """Returns the axes that the variable has, or gains whatever its values are."""
        axes = self.axes_for(held)
        if self.existing is not None and held.name in self.existing.variables:
            return [axis for axis in axes if axis.dim in self.existing.variables[held.name].dims]
        is_field = bool(held.dims) and all(v.role == "data" for v in held.variants)
        return [
            axis
            for axis in axes
            if axis.dim in held.dims
            or axis.has_coordinate(held.name)
            or self._may_move_with(held, axis)
            or (is_field and (axis.stacked or self._all_single_steps(held, axis)))
            or self._starts_periods_of(held, axis)
        ]

    def _may_move_with(self, held: Variants, axis: Axis) -> bool:
        """Whether it is a time, like a forecast's valid time, in a store of a single run so far.

        Nothing shows yet that it changes from run to run, and a later job could not store that.
        """
        is_time = held.is_coordinate and held.first.is_time and not held.first.is_index
        if not (is_time and axis.size == 1 and axis.calendar is not None):
            return False
        return len(self.concat) > 1 or self.options.gaps == "fill" or are_grib(self.files)

    def _starts_periods_of(self, held: Variants, axis: Axis) -> bool:
        """Whether it says where a GRIB field's periods start, and the axis where they end."""
        is_start = held.is_coordinate and held.name.endswith(GRIB_START)
        return is_start and axis.name == "step" and are_grib(self.files)

    def _all_single_steps(self, held: Variants, axis: Axis) -> bool:
        """Whether its files lack the dimension that others have, yet each has a place along it."""
        return all(
            self.files[i].size(axis.dim) is None and axis.runs[i] is not None for i in held.holders
        )

    def holders(self, held: Variants) -> FileNumbers:
        """Returns the files that have the variable and keep some steps, the preferred first."""
        if held.holders not in self._holders:
            placed = [
                i
                for i in held.holders
                if not self.axes or any(a.runs[i] != () for a in self.inner_axes)
            ]
            ordered = sorted(placed or held.holders, key=lambda i: [a.start(i) for a in self.axes])
            self._holders[held.holders] = compact_numbers(
                ordered[:: -1 if self.options.overlap == "last" else 1]
            )
        return self._holders[held.holders]

    @property
    def inner_axes(self) -> list[Axis]:
        """The axes of the last concat dimension, where files may overlap or be appended."""
        return [axis for axis in self.axes if axis.name == self.concat[-1]]

    def cover(self, held: Variants, axes: Sequence[Axis]) -> Cover:
        """Returns which file supplies each part of the variable, if it is stored along `axes`."""
        key = held.holders, tuple(axis.dim for axis in axes), self.adds(held)
        if key not in self._covers:
            self._covers[key] = Cover.of(self.files, self.holders(held), axes, self.adds(held))
        return self._covers[key]

    def adds(self, held: Variants) -> bool:
        """Whether the job continues a store that lacks the variable."""
        return self.existing is not None and not held.in_store

    def is_grid(self, held: Variants) -> bool:
        """Whether the variable says where other variables' values lie, or is the bounds of one."""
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
    """Checks the files against the rules, places them, and decides what to ask about values."""
    if update is None:
        draft = DatasetDraft(every, options, None, Findings(options.accept))
    else:
        update.findings.raise_conflicts()
        update = replace(update, existing=store_without_untrue_attrs(update, every))
        drafted = [file for file in every if file.input.id in update.drafted]
        draft = DatasetDraft(drafted, options, update, update.findings)
    if not draft.files:
        return draft
    findings, existing, files = draft.findings, draft.existing, without_empty_variables(draft.files)
    for refusal in sorted({refusal for file in files for refusal in file.refusals}):
        findings.refuse(refusal)
    check_reductions(files, findings)
    draft.before_steps = {v.name: dict(v.left_out) for v in distinct_variables(files) if v.left_out}
    unchanged = [file for file in every if file.input.id not in update.drafted] if update else []
    stored = [existing.as_file(), *unchanged] if existing else []
    files = without_untrue_attrs(files, findings, stored)
    if existing is not None:
        files = without_support_that_the_store_lacks(files, existing, findings)
    _check_not_emptied(every, findings)

    undecoded = undecoded_times(files, existing.variables.values() if existing else ())
    draft.files = undecode(files, undecoded)
    draft.variables = gather(draft.files)
    _check_names(draft)
    _choose_dims(draft)
    for name in draft.variables.keys() & (existing.variables if existing else ()):
        draft.variables[name] = replace(draft.variables[name], in_store=True)
    _apply_rules(draft)
    if update and update.lists_all and OTHER_FUNCTION not in options.accept:
        draft.agreed = _agreed_attrs(every, draft.growing)
    findings.raise_conflicts()

    files = draft.files
    draft.axes = place_files(files, draft.concat, draft.followers, options, findings, update)
    grown = {axis.dim: axis.size for axis in draft.axes}
    draft.sizes = (existing.sizes if existing else {}) | draft.sizes | grown
    check_one_simulation(files, draft.axes, existing, findings)
    if axis := next((axis for axis in draft.axes if axis.clashes), None):
        # The refusal waits for the values, which decide its remedy.
        draft.probe = OverlapProbe(axis.dim, axis.clashes, frozenset(undecoded))
        return draft
    findings.raise_conflicts()
    for name, held in draft.variables.items():
        if (question := _question(draft, held, name in undecoded)) is not None:
            draft.asked[name] = question
    draft.sampled = _to_sample(files)
    return draft


def _apply_rules(draft: DatasetDraft) -> None:
    """Runs `RULES`, and takes the sizes of the dimensions that do not grow from the files."""
    store = draft.existing.as_file() if draft.existing else None
    datasets = Datasets(
        draft.files, draft.variables, store, draft.growing, draft.followers, draft.options
    )
    for rule in RULES:
        rule(datasets, draft.findings)
    draft.sizes = {dim: sizes[0] for dim, sizes in datasets.fixed_sizes.items()}


def _to_sample(files: Sequence[DatasetDescription]) -> frozenset[str]:
    """Names the first and the middle computed file, unless the plan will find them too large.

    No other job trusts the work on an input whose content nothing vouches for, so it needs none.
    """
    computed = [f for f in files if any(v.workspace for v in f.variables) and f.input.content]
    chosen = computed[:1] + computed[len(computed) // 2 :][:1]
    fits = all(has_room(v.workspace) for file in chosen for v in file.variables)
    return frozenset(file.input.id for file in chosen if fits)


def _agreed_attrs(
    every: list[DatasetDescription], growing: Sequence[str]
) -> dict[str, dict[str, JSON]]:
    """Returns the attributes on which the files agree, by variable or "group/".

    Those that say what the numbers mean are left out, since they have rules of their own.
    """
    files = without_untrue_attrs(without_empty_variables(every), Findings())
    groups = {group for file in files for group, _ in file.groups} | {""}
    agreed = {f"{g}/": merge_attrs(file.attrs_of(g) for file in files)[0] for g in groups}
    for name, held in gather(files).items():
        attrs = merge_attrs(variant.attrs for variant in held.variants)[0]
        meanings = stored_meanings(list(held.variants), growing)
        agreed[name] = {key: value for key, value in attrs.items() if key not in meanings}
    return agreed


def _check_not_emptied(files: Sequence[DatasetDescription], findings: Findings) -> None:
    """Refuses a selection that has left no file with steps along some dimension."""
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
    """Refuses names in `encoding`, and typos in `drop_variables`, that no file has."""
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
    """Sets the concat dimensions, and squeezes out those of one step that move with time."""
    files, existing = draft.files, draft.existing
    if existing is None:
        draft.concat, draft.followers = concat_dims(files, draft.options.concat_dims)
        last = draft.variables.get(draft.concat[-1]) if draft.concat else None
        moving = moving_dims(files) if last and last.first.is_time else set()
    else:
        check_same_run(files, existing.constants.get("time"), existing.state.concat)
        draft.concat, draft.followers = existing.concat_for(files)
        moving = single_times(files) & (existing.variables.keys() - existing.sizes.keys())
    draft.squeezed = frozenset(dim for dim in moving if base_name(dim) not in draft.concat)
    if draft.squeezed:
        draft.files = squeeze(files, draft.squeezed)
        draft.variables = gather(draft.files)


def _question(draft: DatasetDraft, held: Variants, as_numbers: bool) -> Question | None:
    """Returns what the planner must know of a variable's values, or None if nothing.

    It must compare values that several files or the store supply for one place, learn the range of
    times that need a new encoding, and see that recoded values fit the store's encoding. It needs
    the very values of a grid, and of times that it must continue into filled steps.
    """
    axes, codings, existing = draft.needed_axes(held), held.codings, draft.existing
    in_store = existing.variables[held.name].coding if existing and held.in_store else None
    compared = draft.cover(held, axes).shared or (in_store is not None and not axes)
    recoded = not all(coding.stores_like(in_store or codings[0]) for coding in codings)
    may_lack = draft.options.missing == "fill" or draft.adds(held) or any(a.filled for a in axes)
    timed = codings[0].timed and (recoded or may_lack)
    dated = any(axis.is_dated_by(held.first) for axis in axes)
    fits = in_store if recoded and axes else None
    if not (compared or timed or dated or fits):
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
    return Question(along, draft.is_grid(held) or dated, fits, as_numbers, rounded)
