"""What only all datasets together can tell of the steps that ran on each of them alone."""

import collections
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from beam_io.engine.combiner import Findings
from beam_io.engine.inputs import by_value
from beam_io.netcdf.cf import times
from beam_io.netcdf.combine.existing import ExistingDataset
from beam_io.netcdf.combine.meanings import contradictions
from beam_io.netcdf.combine.update.rules import Update
from beam_io.netcdf.compute.periods import Reduction, Rule, Steps
from beam_io.netcdf.description import DatasetDescription, Variable
from beam_io.netcdf.inheritance.cf_links import in_group_of
from beam_io.text import count, listed

_WORD = "per-file-reduction"


def without_untrue_attrs(
    files: list[DatasetDescription], findings: Findings
) -> list[DatasetDescription]:
    """An attribute that a step has made untrue in one dataset is not true of the store.

    The step may well have left the others as they were: zeros stay zeros in any unit.
    """
    kinds = {id(file.variables): file.variables for file in files}
    untrue: dict[str, set[str]] = collections.defaultdict(set)
    for variable in (v for own in kinds.values() for v in own if v.left_out):
        untrue[variable.name].update(key for key, _ in variable.left_out)
    if not untrue:
        return files
    for name, keys in untrue.items():
        _check_alike_before(name, files, findings)
        findings.note(
            f"Left out {listed(sorted(keys), 20)} of {name!r}, which may not hold after a step "
            "before the writer. To keep one, set it in that step."
        )

    def without(v: Variable) -> Variable:
        keys = untrue.get(v.name, ())
        return replace(v, attrs=tuple(pair for pair in v.attrs if pair[0] not in keys), left_out=())

    settled = {key: tuple(map(without, own)) for key, own in kinds.items()}
    return [replace(file, variables=settled[id(file.variables)]) for file in files]


def store_without_untrue_attrs(
    update: Update, files: Sequence[DatasetDescription]
) -> ExistingDataset:
    """A store may say what the files said before their step, and yet have been through it too.

    That it has shows in its function's token, or in a listed file whose values it has already.
    """
    existing, tokens = update.existing, {source.function for source in update.kept.values()} - {""}
    new = update.drafted - update.equal.keys() - update.recorded
    alike = [file for file in files if file.input.token in tokens or file.input.id not in new]
    variables, arrays = dict(existing.variables), dict(existing.arrays)
    kinds = {id(file.variables): file.variables for file in alike}
    for v in (v for own in kinds.values() for v in own if v.left_out and v.name in variables):
        old = variables[v.name]
        # What the user has set in the store since is not the files' word.
        keys = {key for key, text in v.left_out if old.attr(key) == json.loads(text)}
        variables[v.name] = replace(old, attrs=tuple(p for p in old.attrs if p[0] not in keys))
        attrs = {key: value for key, value in arrays[v.name].attrs.items() if key not in keys}
        arrays[v.name] = replace(arrays[v.name], attrs=attrs)
    return replace(existing, variables=variables, arrays=arrays)


def without_support_that_the_store_lacks(
    files: list[DatasetDescription], existing: ExistingDataset, findings: Findings
) -> list[DatasetDescription]:
    """A store that names bounds or a grid mapping, and lacks them, goes on without them.

    A step like `ds[["tas"]]` used to drop them, and now keeps or remakes them.
    """
    named = {
        in_group_of(v.name, str(v.attr(key)))
        for v in existing.variables.values()
        for key in ("bounds", "grid_mapping")
    }
    computed = {id(file.variables): file for file in files if file.input.token or file.reductions}
    absent = named.difference(existing.variables).intersection(
        v.name for file in computed.values() for v in file.variables if v.role == "support"
    )
    if not absent:
        return files
    findings.note(f"Left out {listed(map(repr, sorted(absent)))}, which the store never had.")
    kinds = {id(file.variables): file.variables for file in files}
    kept = {key: tuple(v for v in own if v.name not in absent) for key, own in kinds.items()}
    dims = {key: {dim for v in own for dim in v.dims} for key, own in kept.items()}
    return [
        replace(
            file,
            variables=kept[id(file.variables)],
            sizes=tuple(pair for pair in file.sizes if pair[0] in dims[id(file.variables)]),
        )
        for file in files
    ]


def _check_alike_before(name: str, files: Sequence[DatasetDescription], findings: Findings) -> None:
    """The same arithmetic on kelvin and on Celsius does not make them one unit."""
    held = [(v, file.input) for file in files if (v := file.variable(name))]
    before = {v: replace(v, attrs=v.attrs + v.left_out) for v, _ in held}
    for key in contradictions(list(before.values())):
        values = by_value((repr(before[v].attr(key)), source) for v, source in held)
        findings.conflict(
            f"Before a step changed it, {name!r} had {key} {values}.",
            f"Convert each file to one {key} in that step, and set the attribute there.",
            "meanings",
        )


def check_reductions(files: Sequence[DatasetDescription], findings: Findings) -> None:
    """Each dataset's periods must be whole ones of those that `resample` finds in all steps."""
    series: dict[object, dict[Reduction, str]] = collections.defaultdict(dict)
    for file in files:
        for one in file.reductions:
            fields = frozenset(v.name for v in file.variables if v.role == "data")
            series[one.dim, one.steps.calendar, fields].setdefault(one, file.input.name)
    for named in series.values():
        ordered = sorted(named, key=lambda one: one.steps.ticks[0])
        for pair in itertools.pairwise(ordered):
            if seam := _broken_seam(*pair, listed(map(named.__getitem__, pair))):
                findings.conflict(*seam, _WORD)
                return
        if not (ordered := [one for one in ordered if not one.is_finer]):
            continue
        whole = ordered[0].steps.at(np.unique(np.concatenate([r.steps.ticks for r in ordered])))
        faults = []
        for rule in _rules(ordered):
            if not (fault := _fault({one: named[one] for one in ordered}, whole, rule)):
                break
            faults.append(fault)
        else:
            if faults:
                findings.conflict(*faults[0], _WORD)


def _broken_seam(one: Reduction, then: Reduction, names: str) -> tuple[str, str] | None:
    """What is wrong and its remedy, if a step did not carry on from one dataset into the next."""
    steps, labels, dim = one.steps.ticks, one.labels.array(), one.dim
    if steps.size < 2 or not 0 < then.steps.ticks[0] - steps[-1] <= 1.5 * np.diff(steps).max():
        return None
    if one.is_finer:
        intervals = np.diff(labels)
        if np.ptp(intervals) or then.labels.array()[0] - labels[-1] <= 1.5 * intervals[0]:
            return None
        return (
            f"A step has resampled {dim!r} more finely in each dataset on its own, which leaves "
            f"out the times between {names}.",
            f'Gather all steps first: Rechunk({{"{dim}": -1}}), with sizes for other dimensions.',
        )
    if (size := one.steps.window(labels)) and steps.size % size:
        return (
            f"A step has coarsened {dim!r} by {size} in each dataset on its own, which gives other "
            f"windows than in the whole archive: one lies across {names}.",
            f'Gather whole windows first: Rechunk({{"{dim}": N}}), with N a multiple of {size}.',
        )
    return None


def _rules(reductions: Sequence[Reduction]) -> list[Rule]:
    """Those that the step may have used, judged by a few datasets."""
    first, *others = (reductions[i] for i in sorted({0, len(reductions) // 2, len(reductions) - 1}))
    likely = [first.period.frequency] if first.period else []
    labels = first.steps.at(np.unique(np.concatenate([one.labels.array() for one in reductions])))
    if labels.ticks.size > 2 and len(set(np.diff(labels.ticks).tolist())) <= labels.ticks.size // 2:
        likely += labels.as_labels()
    return [
        rule
        for rule in first.steps.rules_that_give(first.labels.array(), *likely)
        if all(one.steps.gives(rule, one.labels.array()) for one in others)
    ]


def _fault(names: Mapping[Reduction, str], whole: Steps, rule: Rule) -> tuple[str, str] | None:
    """What is wrong and its remedy, if the step used this rule."""
    dim, period = (first := next(iter(names))).dim, first.period
    frequency = rule.frequency
    gather = f'Rechunk({{"{dim}": "{frequency}"}})'
    if period and rule == Rule(period.frequency):
        # Rechunk has seen the whole archive, also the periods that it has left out.
        cut = [name for one, name in names.items() if not _is_its_period(one)]
        partial: list[int] = []
        regather = f"Reduce each piece whole, like ds.mean({dim!r}). It gets its period's label."
    else:
        cut, partial = _compared(names, whole, rule)
        gather = f'Rechunk({{"{dim}": -1}})' if rule.closed else gather
        regather = f"Gather whole periods first: {gather}, then Apply."
    if cut:
        return (
            f"A step has resampled {dim!r} at {frequency!r} in each dataset on its own, which "
            f"gives other periods than in the whole archive: {listed(cut)}.",
            regather,
        )
    if partial:
        steps = listed(times.describe_step(label, whole.calendar) for label in partial)
        drop = f'put {gather[:-1]}, partial="drop") before that step to leave such periods out'
        return (
            f"A step has reduced {count(len(set(partial)), 'period')} of {frequency!r} along "
            f"{dim!r} that the files only partly cover: {steps}.",
            "Add the files that are missing, or "
            f"{'select whole periods before that step' if rule.closed else drop}.",
        )
    return None


def _is_its_period(one: Reduction) -> bool:
    return one.period is not None and one.labels.array().tolist() == [one.period.label]


def _compared(
    names: Mapping[Reduction, str], whole: Steps, rule: Rule
) -> tuple[list[str], list[int]]:
    """The datasets with a part of a period or another label, and the periods that lack steps."""
    ticks, (labels, edges), lacking = whole.ticks, whole.bins(rule), whole.lacking(rule)
    cut, partial = [], []
    for one, name in names.items():
        in_bin = edges.searchsorted(ticks.searchsorted(one.steps.ticks), "right") - 1
        bins, sizes = np.unique(in_bin, return_counts=True)
        labelled = np.isin(labels[bins], one.labels.array()).all()
        if not labelled or (sizes < edges[bins + 1] - edges[bins]).any():
            cut.append(name)
        if not (one.period and one.period.partial == "keep"):
            partial += labels[bins[lacking[bins]]].tolist()
    return cut, partial
