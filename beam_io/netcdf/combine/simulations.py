"""The rule that keeps different simulations from becoming one time series.

CMIP and CORDEX files name their simulation in global attributes. Two simulations may follow each
other if they are of one model and member, or if one says that it branched from the other.
"""

import collections
import itertools
import json
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from beam_io.engine.combiner import Findings
from beam_io.engine.inputs import THE_STORE, Input, by_value
from beam_io.netcdf.combine.axis import Axis
from beam_io.netcdf.combine.existing import ExistingDataset
from beam_io.netcdf.description import Attrs, DatasetDescription

_MODEL = ("source_id", "model_id", "driving_source_id", "driving_model_id")
_RIP = ("realization", "initialization_method", "physics_version")
_MEMBER = ("variant_label", *_RIP, "driving_variant_label", "driving_model_ensemble_member")
_PARENT_MEMBER = ("parent_variant_label", "parent_experiment_rip")
_KEYS = {*_MODEL, *_MEMBER, "experiment_id", "parent_experiment_id", *_PARENT_MEMBER}
_SCENARIO = re.compile(r"(ssp|rcp)\d")


@dataclass
class _Simulation:
    """What some files say of where they came from."""

    attrs: Mapping[str, str]
    inputs: list[Input] = field(default_factory=list)
    variables: set[str] = field(default_factory=set)

    def says(self, key: str) -> str:
        """Returns an attribute in its plain spelling, or "" if it is absent."""
        return _plain(self.attrs.get(key, ""))

    @property
    def member(self) -> str:
        rip = (letter + self.says(key) for letter, key in zip("rip", _RIP, strict=True))
        return self.says("variant_label") or "".join(rip)

    @property
    def is_labelled(self) -> bool:
        """Whether it names a model or a member, and so is a simulation at all.

        Observations and forcings have a source_id too, which may change along one record.
        """
        return any(key != "source_id" and key in self.attrs for key in (*_MODEL, *_MEMBER))


def _plain(text: str) -> str:
    """Returns one spelling for names like "ACCESS1-0" and "access1.0", or "1" and "01"."""
    return "".join(re.findall(r"[^\W\d_]+|[1-9]\d*|0(?!\d)", text.lower()))


def _named(attrs: Attrs) -> dict[str, str]:
    """Returns those global attributes that identify a simulation, as text."""
    values = ((key, json.loads(text)) for key, text in attrs if key in _KEYS)
    return {key: f"{v:g}" if isinstance(v, float) else str(v).strip() for key, v in values}


def member_marks(attrs: Attrs) -> dict[str, str]:
    """Returns the model and the member that the global attributes name."""
    return {key: _plain(v) for key, v in _named(attrs).items() if key in (*_MODEL, *_MEMBER)}


def _series(
    files: Sequence[DatasetDescription], axes: Sequence[Axis]
) -> Iterable[Sequence[_Simulation]]:
    """Returns the simulations at each place along the concat dimensions other than time."""
    time = axes[-1].coordinate if axes else None
    named = {attrs: own for attrs in {file.attrs for file in files} if (own := _named(attrs))}
    if not (named and time and time.is_time):
        return ()
    outer = [axis for axis in axes if axis.name != axes[-1].name]
    series: dict[Hashable, dict[Hashable, _Simulation]] = collections.defaultdict(dict)
    for i, file in enumerate(files):
        if (attrs := named.get(file.attrs)) and axes[-1].runs[i]:
            there = series[tuple(axis.runs[i] for axis in outer)]
            simulation = there.setdefault(frozenset(attrs.items()), _Simulation(attrs))
            simulation.inputs.append(file.input)
            simulation.variables.update(v.name for v in file.variables if v.role == "data")
    return [list(there.values()) for there in series.values()]


def _in_store(existing: ExistingDataset | None) -> list[dict[str, str]]:
    """Returns the simulations that a store records, or else the one that its attributes name."""
    if existing is None:
        return []
    return existing.state.simulations or [_named(existing.as_file().attrs)]


def recorded_simulations(
    files: Sequence[DatasetDescription], axes: Sequence[Axis], existing: ExistingDataset | None
) -> list[dict[str, str]]:
    """Lists the simulations for the manifest, as the store's attributes lose their differences."""
    if len({axis.name for axis in axes}) > 1:
        return []  # Its members differ by design, so only its own attributes bind an append.
    new = [own.attrs for there in _series(files, axes) for own in there if own.is_labelled]
    distinct = {tuple(sorted(attrs.items())) for attrs in (*_in_store(existing), *new) if attrs}
    return list(map(dict, sorted(distinct))) if new else []


def check_one_simulation(
    files: Sequence[DatasetDescription],
    axes: Sequence[Axis],
    existing: ExistingDataset | None,
    findings: Findings,
) -> None:
    """Refuses files, and a store, of different simulations that would become one time series."""
    stored = [_Simulation(attrs, [THE_STORE]) for attrs in _in_store(existing)]
    for new in _series(files, axes):
        every = [*new, *stored]
        if not any(own.is_labelled for own in every):
            continue
        pairs = itertools.chain(itertools.combinations(new, 2), itertools.product(new, stored))
        if key := next(filter(None, (_difference(a, b, every) for a, b in pairs)), None):
            given = ((repr(s.attrs[key]), i) for s in every if key in s.attrs for i in s.inputs)
            findings.conflict(
                f"Different runs would become one series: {key} is {by_value(given)}.",
                "Write each to its own store, or give them a dimension in a new store: name the "
                'run with from_name, as in "tas_{member}_{}.nc", and set concat_dim=["member", '
                f'"{axes[-1].name}"] and missing="fill".',
                "spliced-members",
            )


def _difference(a: _Simulation, b: _Simulation, every: Sequence[_Simulation]) -> str | None:
    """Names the attribute that shows that the two do not belong in one series, if any does."""

    def differs(key: str) -> bool:
        return bool(a.says(key) and b.says(key)) and a.says(key) != b.says(key)

    if key := next(filter(differs, _MODEL), None):
        return key
    if _descends(a, b, every) or _descends(b, a, every):
        return None
    if key := next(filter(differs, _MEMBER), None):
        return key
    scenarios = all(_SCENARIO.search(own.says("experiment_id")) for own in (a, b))
    merged = a.variables and b.variables and not _variables(a, every) & _variables(b, every)
    return "experiment_id" if differs("experiment_id") and (scenarios or merged) else None


def _variables(own: _Simulation, every: Sequence[_Simulation]) -> set[str]:
    """Names the variables that any file of the simulation's experiment has."""
    experiment = own.says("experiment_id")
    return {name for s in every if s.says("experiment_id") == experiment for name in s.variables}


def _descends(child: _Simulation, ancestor: _Simulation, every: Sequence[_Simulation]) -> bool:
    """Whether the child branched from the ancestor, at once or by way of a third."""
    experiment = child.says("parent_experiment_id")
    member = next(filter(None, map(child.says, _PARENT_MEMBER)), child.member)
    others = [s for s in every if s.says("experiment_id") != child.says("experiment_id")]
    return bool(experiment) and any(
        parent is ancestor or _descends(parent, ancestor, others)
        for parent in others
        if (parent.says("experiment_id"), parent.member) == (experiment, member)
    )
