"""The rule that a store holds each step once, where no rising coordinate shows that already.

Files with a rising coordinate can only overlap (overlaps.py). Unordered times can repeat anywhere,
and so can the steps of pieces from `Rechunk`, which their keys place.
"""

from collections.abc import Sequence

import numpy as np

from beam_io.engine.combiner import Findings
from beam_io.engine.inputs import THE_STORE
from beam_io.netcdf.cf import clocks, times
from beam_io.netcdf.combine.survey import Survey
from beam_io.netcdf.combine.variants import Datasets
from beam_io.netcdf.description import Index, base_name, map_variables
from beam_io.text import listed

_WORD = "repeated-steps"


def check_repeats_between(
    seen: Survey, members: Sequence[int], before: np.ndarray | None, findings: Findings
) -> None:
    """Refuses a value of an unordered coordinate that two files, or a file and the store, have.

    `members` has one file for each slot, and `before` the steps of an existing store.
    """
    # The coordinates of a ragged array start anew in each of the files that pieces were cut from.
    members = [i for i in members if i in seen.values and not seen.files[i].ragged]
    sources = [THE_STORE] * (before is not None) + [seen.files[i].input for i in members]
    arrays = ([] if before is None else [before]) + [seen.values[i] for i in members]
    if len(arrays) < 2:
        return
    steps = np.concatenate(arrays)
    order = np.argsort(steps, kind="stable")
    steps = steps[order]
    at = np.flatnonzero((steps[1:] == steps[:-1]) & clocks.are_known(steps[1:]))
    ends = np.cumsum(list(map(len, arrays)))
    a, b = (ends.searchsorted(order[at + shift], "right") for shift in (0, 1))
    if not (apart := np.flatnonzero(a != b)[:1000]).size:
        return
    name = seen.coordinate.name if seen.coordinate else seen.clock
    pairs = listed(f"{sources[a[n]].name} and {sources[b[n]].name}" for n in apart)
    first = times.describe_step(steps[at[apart[0]]], seen.calendar)
    if sources[-1].exact:
        remedy = (
            "If each piece was reduced on its own, cut the pieces at whole periods, as with "
            f'Rechunk({{"{seen.dim}": "MS"}}) for monthly means, or leave the dimension whole '
            "with the size -1."
        )
    else:
        remedy = (
            "No order of the steps allows a cut. Take one of each pair off the list, or sort the "
            f"files with sortby({name!r}) in a step before the writer and set overlap."
        )
    findings.conflict(f"Values of {name!r} repeat in {pairs}, first {first}.", remedy, _WORD)


def check_repeats_within(datasets: Datasets, findings: Findings) -> None:
    """Refuses a time axis that has a step twice in one file. Tables of observations may."""
    found: dict[tuple[str, str], list[tuple[str, str]]] = {}
    axes = map_variables(lambda own: [v for v in own if v.is_index and v.is_time], datasets.listed)
    for file, time_axes in zip(datasets.listed, axes, strict=True):
        if file.ragged:
            continue
        repeats = [
            (v.name, v.dims[0], step, v.coding.calendar)
            for v in time_axes
            if (file.size(v.dims[0]) or 0) > 1
            and (index := file.index(v.name))
            and (step := _repeated_time(index)) is not None
        ] + [
            (clock.name, clock.dim, step, clock.calendar)
            for clock in file.clocks
            if clocks.is_time_axis(clock.dim)
            and base_name(clock.dim) in datasets.growing
            and (step := clocks.first_repeat(clock.steps.array())) is not None
        ]
        for name, dim, step, calendar in repeats:
            where = times.describe_step(step, calendar), file.input.name
            found.setdefault((name, dim), []).append(where)
    for (name, dim), own in found.items():
        keep = f"ds.isel({{{dim!r}: np.unique(ds[{name!r}], return_index=True)[1]}})"
        findings.conflict(
            f"Values of {name!r} repeat within {listed(f'{file} ({step})' for step, file in own)}.",
            f"Correct the times, or keep the first of each in a step before the writer: {keep}.",
            _WORD,
        )


def _repeated_time(index: Index) -> float | None:
    """Returns the first time that the index has twice, if there is one."""
    step = clocks.first_repeat(index.steps.array())
    # Steps are whole microseconds, and the file's own numbers may be finer.
    finer = step is not None and index.resolution % times.MICROSECOND
    return None if finer and clocks.first_repeat(index.raw.array()) is None else step
