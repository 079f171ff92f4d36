"""What is known of each listed file and of the store, as recognition hands it to the verdicts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from beam_io.engine.combiner import Findings
from beam_io.engine.inputs import Input
from beam_io.manifest.sources import KnownSources
from beam_io.netcdf.combine.existing import ExistingDataset
from beam_io.netcdf.combine.update.positions import Holding, StepCounts, StoredAxis
from beam_io.netcdf.combine.update.unordered import Place
from beam_io.netcdf.description import DatasetDescription


@dataclass(frozen=True, eq=False)
class ListedFile:
    """One of the job's files, and how it relates to the store. Each phase fills in more."""

    description: DatasetDescription
    holding: Holding
    source: int | None = None
    """The number of the store's source that this file is, or None if it is new or changed."""
    earlier: Sequence[int] = ()
    """The numbers of the store's sources that are earlier versions of this changed file."""
    drafted: bool = False
    """Whether it is among the files that the job combines."""
    only_later_steps: bool = False
    """Whether it supplies only the steps after the store's last, and so need not be compared."""
    places: Sequence[Place] = ()
    """The places in the store with which its values are compared in full."""
    compared: Mapping[str, bool] = field(default_factory=dict)
    """The variables that are compared there, with False for one that cannot be equal."""
    is_witness: bool = False
    unreproduced: Sequence[str] = ()
    """The variables of which the job makes other values than the store has from this very file."""
    differing: Mapping[str, np.ndarray] = field(default_factory=dict)
    """For each compared variable that differs from the store, a mask of the steps that do."""
    starts: Mapping[str, int] | None = None
    """Where the store was found to have its values, along dimensions that no coordinate orders."""

    @property
    def input(self) -> Input:
        return self.description.input

    @property
    def is_unchanged(self) -> bool:
        return self.source is not None


@dataclass(frozen=True)
class Matches:
    """The listed files beside the store, before any value has been compared."""

    files: Sequence[ListedFile]
    known: KnownSources
    existing: ExistingDataset
    findings: Findings
    overwrites: bool
    """Whether the job is an update, and not an append."""
    reverses_overlap: bool
    """Whether `overlap` has gone from "first" to "last" or back, so that other files win."""
    axes: Mapping[str, StoredAxis] = field(default_factory=dict)
    unmatched: Mapping[int, Holding] = field(default_factory=dict)
    """The store's sources that no listed file is unchanged, by their numbers."""
    stored_steps: StepCounts = field(default_factory=lambda: StepCounts({}))
    """How many of the store's sources hold each step."""
    changed_steps: StepCounts = field(default_factory=lambda: StepCounts({}))
    """The steps whose values the job may change."""
