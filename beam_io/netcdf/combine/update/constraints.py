"""What an append or update may do to a store's steps.

The files that are new or have changed are combined as in a new store, together with the unchanged
ones that share steps with them. What they then supply is written where the store lacks it or has
other values. No step that a file gave is ever removed. One can be inserted only in a versioned
store that fills gaps.
"""

from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field

import numpy as np

from beam_io.engine.combiner import Findings
from beam_io.manifest.sources import SourceRecord
from beam_io.netcdf.combine.axis import Axis, mask_of
from beam_io.netcdf.combine.coverage import Cover
from beam_io.netcdf.combine.existing import ExistingDataset
from beam_io.netcdf.combine.overlaps import FileSteps, Label, step_range
from beam_io.netcdf.combine.update.positions import Holding, StepCounts, StoredAxis
from beam_io.netcdf.description import DatasetDescription
from beam_io.text import count, listed

REPLACE_STORE = (
    'Rebuild the store from all its files, with if_exists="replace" (--if-exists replace)'
)
OR_REPLACE_STORE = f"Or {REPLACE_STORE.lower()}."


@dataclass(frozen=True)
class Update:
    """What comparing the listed files with a store has shown. Inputs are named by their ids."""

    existing: ExistingDataset
    findings: Findings = field(default_factory=Findings)
    overwrites: bool = False
    """Whether the job is an update, and not an append."""
    axes: Mapping[str, StoredAxis] = field(default_factory=dict)

    drafted: Set[str] = frozenset()
    """The inputs to combine: the new and changed ones, and those that share steps with them."""
    only_later_steps: Set[str] = frozenset()
    """The inputs that supply only the steps after the store's last."""
    differing: Mapping[tuple[str, str], np.ndarray] = field(default_factory=dict)
    """For an input and a variable, a mask of the steps at which the store has other values."""
    starts: Mapping[tuple[str, str], int] = field(default_factory=dict)
    """For an input and a dimension that no coordinate orders, where the store has its values."""
    must_supply: Sequence[Holding] = ()
    """The steps that the store took from listed files, which some listed file must still give."""

    kept: Mapping[int, SourceRecord] = field(default_factory=dict)
    """The sources that stay in the manifest, by their numbers."""
    already_recorded: Set[str] = frozenset()
    """The drafted inputs that are among `kept` as they are."""
    equal: Mapping[str, int] = field(default_factory=dict)
    """The changed inputs whose values the store has, each with a free number for its record."""
    renews_records: bool = False
    """Whether the sources have proved equal under other options or another function."""
    reverses_overlap: bool = False
    """Whether `overlap` has gone from "first" to "last" or back, which the manifest records."""
    lists_all: bool = False
    """Whether the listed files give every step and variable that the store took from any file."""

    def drop_stored_steps(
        self, spans: Sequence[FileSteps], kept: list[np.ndarray | None], last: float, dim: str
    ) -> None:
        """Narrows the masks in `kept`, for the inputs that supply only the steps after `last`."""
        for i in (i for i, span in enumerate(spans) if span.input.id in self.only_later_steps):
            later, before = spans[i].steps > last, kept[i]
            kept[i] = later if before is None else before & later
            self.findings.note(
                f"Left out {count(int((~later).sum()), 'overlapping step')} along {dim!r} of "
                f"{spans[i].input.name}, as overlap is 'first'."
            )

    def check_insertion(
        self,
        axis: Axis,
        written: Sequence[tuple[str, np.ndarray]],
        stored: np.ndarray,
        fills: bool,
        label: Label,
    ) -> None:
        """Notes or refuses what changes the steps before the store's last one.

        That is a late file, and an axis that proves to have other gaps than the store has filled.
        """
        real = stored[~self.axes[axis.dim].filled[:-1]]
        early = ((name, steps[steps <= real[-1]]) for name, steps in written)
        lacked = ((name, own[real[real.searchsorted(own)] != own]) for name, own in early)
        late = [f"{_describe_steps(own, label)} of {name}" for name, own in lacked if own.size]
        moved = stored[axis.stored :]
        if fills and self.existing.is_versioned:
            if late:
                self.findings.note(f"Puts in their place {listed(late)}.")
            if moved.size:
                self.findings.warn(
                    f"The new files change which steps {axis.dim!r} has, so the store is written "
                    f"again for {_describe_steps(moved, label)}."
                )
        elif late or moved.size:
            what = f"insert {listed(late)}" if late else "fill other gaps than it has"
            other = 'Rebuilt with gaps="fill" (--gaps fill), it takes late files.'
            if not self.existing.is_versioned:
                other = 'Only an Icechunk repository takes late files, with gaps="fill".'
            self.findings.conflict(
                f"The store reaches {label(stored[-1])} along {axis.dim!r}, and would have to "
                f"{what}.",
                f"This store can only gain later steps. {other} {REPLACE_STORE}, or take the new "
                'files off the list. gaps="error" keeps a job from passing over a late file.',
            )

    def check_new_variables(self, lacking: Mapping[str, str]) -> None:
        """Notes the variables that an update adds, given their files, and refuses any in an append.

        No job adds the coordinate of a concat dimension, which would relabel the stored steps.
        """
        for name, where in lacking.items():
            if self.overwrites and name not in self.existing.state.axes:
                self.findings.note(f"Adds {name!r}, from {where}.")
                continue
            update = "" if self.overwrites else ' On Icechunk, if_exists="update" adds it.'
            self.findings.conflict(
                f"{name!r} is in {where} but not in the store.",
                'Rebuild the store from all its files, with if_exists="replace" and '
                'missing="fill", or leave it out with drop_variables '
                f"(--drop-variables {name}).{update}",
            )

    def check_nothing_withdrawn(
        self, files: Sequence[DatasetDescription], axes: Sequence[Axis]
    ) -> None:
        """Refuses to keep values that a listed file once gave, and that none gives any more."""
        supplied = StepCounts(self.axes)
        outer = [axis for axis in axes if axis.name != axes[-1].name]
        for axis in (axis for axis in axes if self.must_supply and axis.dim in self.axes):
            stored_at = axis.stored_at()
            for i, file in enumerate(files):
                variables = self.existing.growing_in(file.variables)
                slot = tuple((own.dim, own.start(i)) for own in outer if own.runs[i])
                supplied.add_files(
                    Holding("", variables, {axis.dim: stored_at[at : at + length]}, slot=slot)
                    for _, at, length in axis.runs[i] or ()
                )
        for old in self.must_supply:
            for dim, positions in old.positions.items():
                lacks = {
                    name: supplied.count(dim, positions, name, old.slot) == 0
                    for name in sorted(old.variables)
                }
                if names := [name for name, mask in lacks.items() if mask.any()]:
                    steps = positions[np.any(list(lacks.values()), axis=0)]
                    which = _describe_steps(steps, self.axes[dim].label)
                    self.findings.conflict(
                        f"{old.name} no longer gives {listed(map(repr, names))} for {which} that "
                        "the store took from it: it has changed, or lost those steps to a file "
                        "that lacks them.",
                        f"An update removes nothing. {REPLACE_STORE}, or take the file off the "
                        "list to keep its steps.",
                    )

    def to_write(
        self, covers: Mapping[str, Cover], files: Sequence[DatasetDescription]
    ) -> tuple[dict[str, Cover], set[str]]:
        """Cuts each variable's cover down to the parts that the store lacks, or that differ.

        An append is refused if any differ. If the user accepts that, those parts are left out too,
        and the second result names the inputs that they belong to.
        """
        changes = {name: self._changes(name, cover) for name, cover in covers.items()}
        if not (revised := {n: cover for n, cover in changes.items() if cover.overwritten}):
            return changes, set()
        ids = {key for cover in revised.values() for key in _overwriting_inputs(cover)}
        names = listed(file.input.name for file in files if file.input.id in ids)
        if shared := [name for name, cover in revised.items() if self._is_shared(cover)]:
            self.findings.conflict(
                f"The store has one value of {listed(map(repr, shared))} for files that are not "
                f"all rewritten, and it differs in {names}.",
                f"{REPLACE_STORE}.",
            )
            return changes, set()
        axis = next(iter(revised.values())).axes[-1]
        spans = (span for c in revised.values() if c.axes[-1] is axis for span in c.overwritten)
        dim, positions = axis.dim, np.flatnonzero(mask_of(spans, axis.size))
        steps = _describe_steps(positions, lambda at: axis.label(int(at)))
        if self.overwrites:
            self.findings.note(f"Overwrites {steps} from {names}.")
            return changes, set()
        self.findings.conflict(
            f"The store has {steps} along {dim!r} already, with other values of "
            f"{listed(map(repr, revised))} than in {names}.",
            'An append overwrites nothing. On Icechunk, if_exists="update" does. To keep the '
            f"store's values, take those files off the list. {OR_REPLACE_STORE}",
            "revised-steps",
        )
        return {name: cover.without_stored_steps({}) for name, cover in covers.items()}, ids

    def _is_shared(self, cover: Cover) -> bool:
        """Whether the variable also holds for other steps, or for members that are not listed."""
        lacks_an_axis = len(cover.axes) < len(self.existing.state.concat)
        return cover.axes[-1].dim not in self.axes or (lacks_an_axis and not self.lists_all)

    def _changes(self, name: str, cover: Cover) -> Cover:
        masks = {
            key: self.differing[key, name] for key in cover.parts if (key, name) in self.differing
        }
        return cover.without_stored_steps(masks)


def _overwriting_inputs(cover: Cover) -> Iterator[str]:
    """Yields the inputs that supply some step that the store has already."""
    in_store = cover.axes[-1].in_store
    for key, own in cover.parts.items():
        if any(in_store[run.target :][: run.length].any() for *_, run in own):
            yield key


def _describe_steps(steps: np.ndarray, label: Label) -> str:
    return f"{count(steps.size, 'step')} ({step_range(steps[0], steps[-1], label)})"
