"""The rule for continuing a store. An append is an update that overwrites nothing.

The files that are new or have changed are combined as in a new store, together with the unchanged
ones that share steps with them. What they then supply is written where the store lacks it or has
other values. No step can be inserted, and none removed.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from beam_io.engine.combiner import Findings
from beam_io.manifest.sources import SourceRecord
from beam_io.netcdf.combine.axis import Axis
from beam_io.netcdf.combine.coverage import Cover
from beam_io.netcdf.combine.existing import ExistingDataset
from beam_io.netcdf.combine.overlaps import FileSteps, Label, step_range
from beam_io.netcdf.combine.update.positions import Holders, Located, StoredAxis
from beam_io.netcdf.description import DatasetDescription, Overlap
from beam_io.text import count, listed

REBUILD = 'Rebuild the store from all its files, with if_exists="replace" (--if-exists replace)'
REVISED = "revised-steps"


@dataclass
class Update:
    """What comparing the listed files with a store has shown. Inputs are named by their ids."""

    existing: ExistingDataset
    overwrites: bool = False
    findings: Findings = field(default_factory=Findings)
    overlap: Overlap = "error"
    axes: dict[str, StoredAxis] = field(default_factory=dict)
    kept: dict[int, SourceRecord] = field(default_factory=dict)
    """The sources that stay in the manifest, by their place in it."""
    refreshes: bool = False
    """The manifest changes even if no value does."""
    lists_all: bool = False
    """The listed files give every step and variable that the store took from any file."""
    drafted: set[str] = field(default_factory=set)
    recorded: set[str] = field(default_factory=set)
    """Those of them that are among `kept` as they are."""
    equal: dict[str, int] = field(default_factory=dict)
    """Those of them that have nothing to write, with a free place for their record."""
    starts: dict[tuple[str, str], int] = field(default_factory=dict)
    """By input and dimension, where the store has its values though no coordinate orders them."""
    differing: dict[tuple[str, str], np.ndarray] = field(default_factory=dict)
    """By input and variable, a mask of its steps for which the store has other values."""
    later_only: set[str] = field(default_factory=set)
    """Inputs that give up the steps up to the store's last."""
    promised: list[Located] = field(default_factory=list)
    """What the store took from files that are listed, and so must not keep unless one gives it."""
    unrevised: set[str] = field(default_factory=set)
    """Inputs whose values an append has left out, with the user's consent."""

    @property
    def changes_overlap(self) -> bool:
        return {self.overlap, self.existing.state.overlap} == {"first", "last"}

    def without_stored_steps(
        self, spans: Sequence[FileSteps], kept: list[np.ndarray | None], last: float, dim: str
    ) -> None:
        for i in (i for i, span in enumerate(spans) if span.input.id in self.later_only):
            later, before = spans[i].steps > last, kept[i]
            kept[i] = later if before is None else before & later
            self.findings.note(
                f"Left out {count(int((~later).sum()), 'overlapping step')} along {dim!r} of "
                f"{spans[i].input.name}, as overlap is 'first'."
            )

    def check_no_insertion(
        self,
        written: Sequence[tuple[str, np.ndarray]],
        stored: np.ndarray,
        dim: str,
        label: Label,
    ) -> None:
        """Up to the store's last step, the files may hold only steps that it has."""
        early = ((name, steps[steps <= stored[-1]]) for name, steps in written)
        lacked = ((name, own[stored[stored.searchsorted(own)] != own]) for name, own in early)
        if inserted := [f"{_some(steps, label)} of {name}" for name, steps in lacked if steps.size]:
            self.findings.conflict(
                f"The store reaches {label(stored[-1])} along {dim!r}, and would have to insert "
                f"{listed(inserted)}.",
                f"An append or update can only add later steps. {REBUILD}, or take those files "
                'off the list. gaps="error" keeps a job from passing over a late file.',
            )

    def check_nothing_withdrawn(
        self, files: Sequence[DatasetDescription], axes: Sequence[Axis]
    ) -> None:
        """Values that no listed file gives any more must not stay as if one did."""
        supplied = Holders(self.axes)
        for axis in axes if self.promised else ():
            for file, runs in zip(files, axis.runs, strict=True):
                variables = self.existing.growing_in(file.variables)
                for run in runs or ():
                    positions = np.arange(run.target, min(run.target + run.length, axis.stored))
                    supplied.add(axis.dim, variables, positions)
        for old in self.promised:
            for dim, positions in old.positions.items():
                lacks = {n: supplied.count(dim, positions, n) == 0 for n in sorted(old.variables)}
                if names := [name for name, mask in lacks.items() if mask.any()]:
                    steps = positions[np.any(list(lacks.values()), axis=0)]
                    self.findings.conflict(
                        f"{old.name} no longer gives {listed(map(repr, names))} for "
                        f"{_some(steps, self.axes[dim].label)} that the store took from it: it has "
                        "changed, or lost those steps to a file that lacks them.",
                        f"An update removes nothing. {REBUILD}, or take the file off the list to "
                        "keep its steps.",
                    )

    def to_write(
        self, covers: Mapping[str, Cover], files: Sequence[DatasetDescription]
    ) -> dict[str, Cover]:
        """By variable, the parts that the store lacks or has otherwise."""
        changes = {name: self._changes(name, cover) for name, cover in covers.items()}
        if not (revised := {n: cover for n, cover in changes.items() if cover.overwritten}):
            return changes
        ids = {key for cover in revised.values() for key in _overwriting(cover)}
        names = listed(file.input.name for file in files if file.input.id in ids)
        dim = next(iter(revised.values())).axes[0].dim
        spans = (span for c in revised.values() if c.axes[0].dim == dim for span in c.overwritten)
        steps = _some(
            np.unique(np.concatenate([np.arange(*s) for s in spans])), self.axes[dim].label
        )
        if self.overwrites:
            self.findings.note(f"Overwrites {steps} from {names}.")
            return changes
        self.findings.conflict(
            f"The store has {steps} along {dim!r} already, with other values of "
            f"{listed(map(repr, revised))} than in {names}.",
            'An append overwrites nothing. On Icechunk, if_exists="update" does. To keep the '
            f"store's values, take those files off the list. Or {REBUILD.lower()}.",
            REVISED,
        )
        self.unrevised = ids
        return {name: cover.only({}) for name, cover in covers.items()}

    def _changes(self, name: str, cover: Cover) -> Cover:
        masks = {
            key: self.differing[key, name] for key in cover.parts if (key, name) in self.differing
        }
        return cover.only(masks)


def _overwriting(cover: Cover) -> Iterator[str]:
    stored = cover.axes[0].stored
    return (key for key, own in cover.parts.items() if any(run.target < stored for (run,) in own))


def _some(steps: np.ndarray, label: Label) -> str:
    return f"{count(steps.size, 'step')} ({step_range(steps[0], steps[-1], label)})"
