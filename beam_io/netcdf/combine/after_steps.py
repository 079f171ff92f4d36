"""Checks on the user's steps, which ran on each dataset alone, that need all datasets together."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from beam_io.engine.combiner import Findings
from beam_io.engine.inputs import by_value
from beam_io.netcdf.cf import times
from beam_io.netcdf.combine.meanings import contradictions
from beam_io.netcdf.compute.periods import Reduction, Rule, Steps
from beam_io.netcdf.description import (
    DatasetDescription,
    Variable,
    distinct_variables,
    map_variables,
)
from beam_io.text import count, listed

_WORD = "per-file-reduction"
_COMBINE = "Put CombineDatasets() before that step (--apply-combined)"


def without_untrue_attrs(
    files: list[DatasetDescription], findings: Findings, stored: Sequence[DatasetDescription] = ()
) -> list[DatasetDescription]:
    """Takes from all files each attribute that a step has made untrue in any of them.

    The step may well have left the others as they were: zeros stay zeros in any unit. In an
    append, `stored` are the store and its unchanged files, which say what its values meant before.
    """
    untrue: dict[str, set[str]] = collections.defaultdict(set)
    for variable in (v for v in distinct_variables(files) if v.left_out):
        untrue[variable.name].update(key for key, _ in variable.left_out)
    if not untrue:
        return files
    for name, keys in untrue.items():
        knowing = [file for file in stored if (own := file.variable(name)) and own.left_out]
        _check_alike_before(name, [*knowing, *files], findings)
        findings.note(
            f"Left out {listed(sorted(keys), 20)} of {name!r}, which may not hold after a step "
            "before the writer. To keep one, set it in that step."
        )

    def without(v: Variable) -> Variable:
        keys = untrue.get(v.name, ())
        return replace(v, attrs=tuple(pair for pair in v.attrs if pair[0] not in keys), left_out=())

    kept = map_variables(lambda own: tuple(map(without, own)), files)
    return [replace(file, variables=own) for file, own in zip(files, kept, strict=True)]


def _check_alike_before(name: str, files: Sequence[DatasetDescription], findings: Findings) -> None:
    """Refuses a variable whose meaning differed between files before a step changed it.

    The same arithmetic on kelvin and on Celsius does not make them one unit.
    """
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
    """Refuses datasets that were resampled one by one, unless the whole archive gives the same.

    Each dataset's periods must be whole ones of those that `resample` finds in all steps.
    """
    series: dict[object, dict[Reduction, str]] = collections.defaultdict(dict)
    for file in files:
        for one in (one for one in file.reductions if not one.by_reduce):
            fields = frozenset(v.name for v in file.variables if v.role == "data")
            series[one.dim, one.steps.calendar, fields].setdefault(one, file.input.name)
    for named in series.values():
        if all(map(_is_its_period, named)):
            continue  # Rechunk has found these periods on the whole archive.
        ordered = sorted(named, key=lambda one: one.steps.ticks[0])
        for pair in itertools.pairwise(ordered):
            if found := _fault_between(*pair, listed(map(named.__getitem__, pair))):
                findings.conflict(*found, _WORD)
                return
        if not (ordered := [one for one in ordered if not one.is_finer]):
            continue
        whole = ordered[0].steps.at(np.unique(np.concatenate([r.steps.ticks for r in ordered])))
        faults = []
        for rule in _possible_rules(ordered):
            if not (fault := _fault_under({one: named[one] for one in ordered}, whole, rule)):
                break
            faults.append(fault)
        else:
            if faults:
                findings.conflict(*faults[0], _WORD)


def _fault_between(one: Reduction, then: Reduction, names: str) -> tuple[str, str] | None:
    """Returns a fault and its remedy, if a step did not carry on from one dataset into the next."""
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
            f"{_COMBINE}.",
        )
    if (size := one.steps.window(labels)) and steps.size % size:
        return (
            f"A step has coarsened {dim!r} by {size} in each dataset on its own, which gives other "
            f"windows than in the whole archive: one lies across {names}.",
            f'{_COMBINE}, or Rechunk({{"{dim}": N}}) with N a multiple of {size}.',
        )
    return None


def _possible_rules(reductions: Sequence[Reduction]) -> list[Rule]:
    """Lists the resampling rules that the step may have used, judged by a few datasets."""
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


def _fault_under(
    names: Mapping[Reduction, str], whole: Steps, rule: Rule
) -> tuple[str, str] | None:
    """Returns a fault and its remedy, if there is one supposing that the step used this rule."""
    dim, period = (first := next(iter(names))).dim, first.period
    frequency = rule.frequency
    sides = {key: side for key in ("closed", "label") if (side := getattr(rule, key))}
    arguments = "".join(f', {key}="{side}"' for key, side in sides.items())
    flags = "".join(f" --{key} {side}" for key, side in sides.items())
    reduce = f'Reduce("{frequency}", how{arguments}) (--reduce {frequency}:HOW{flags})'
    if period and rule == Rule(period.frequency):
        # Rechunk has seen the whole archive, also the periods that it has left out.
        cut = [name for one, name in names.items() if not _is_its_period(one)]
        partial: list[int] = []
        remedy = (
            f"Use {reduce} in place of both steps. Or reduce each piece whole, like "
            f"ds.mean({dim!r}). It gets its period's label."
        )
    else:
        cut, partial = _cut_and_partial(names, whole, rule)
        remedy = (
            f"For a mean, sum, extreme, deviation or count, use {reduce} in place of that step. "
            "For any other, put CombineDatasets() before it (--apply-combined)."
        )
    if cut:
        return (
            f"A step has resampled {dim!r} at {frequency!r} in each dataset on its own, which "
            f"gives other periods than in the whole archive: {listed(cut)}.",
            remedy,
        )
    if partial:
        steps = listed(times.describe_step(label, whole.calendar) for label in partial)
        gather = f'put Rechunk({{"{dim}": "{frequency}"}}, partial="drop") before it'
        return (
            f"A step has reduced {count(len(set(partial)), 'period')} of {frequency!r} along "
            f"{dim!r} that the files only partly cover: {steps}.",
            f"Add the files that are missing. To leave such periods out, use {reduce} with "
            'partial="drop" (--partial drop) in place of that step, or '
            f"{'select whole periods before it' if rule.closed else gather}.",
        )
    return None


def _is_its_period(one: Reduction) -> bool:
    """Whether the dataset was reduced to one step, with the label of its `Rechunk` period."""
    return one.period is not None and one.labels.array().tolist() == [one.period.label]


def _cut_and_partial(
    names: Mapping[Reduction, str], whole: Steps, rule: Rule
) -> tuple[list[str], list[int]]:
    """Returns the datasets that cut or mislabel a period, and the periods that lack steps."""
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
