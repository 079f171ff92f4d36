"""The rules for continuing a store of reduced values, such as means, once early files are gone."""

from collections.abc import Iterable, Sequence

import numpy as np

from beam_io.engine.combiner import Findings
from beam_io.manifest.sources import Extent, SourceRecord
from beam_io.netcdf.cf import times
from beam_io.netcdf.combine.update.constraints import OR_REPLACE_STORE
from beam_io.netcdf.description import DatasetDescription
from beam_io.text import count


def reduced_from(file: DatasetDescription) -> tuple[int, int, int] | None:
    """Returns the first, the last and the number of the times that a step reduced to this input."""
    if (one := next((one for one in file.reductions if not one.is_finer), None)) is None:
        return None
    ticks = one.steps.ticks
    ends = ticks if ticks.size else one.labels.array()
    return int(ends[0]), int(ends[-1]), ticks.size


def lacks_reduced_steps(
    file: DatasetDescription, stored: Sequence[Extent], is_latest: bool, findings: Findings
) -> bool:
    """Whether the input was reduced from fewer steps than the store's value, which then stays.

    That is only noted if its first steps have left the list. Any other loss is refused. `stored`
    are the extents of the sources with which it shares steps, and `is_latest` says that no listed
    input ends later.
    """
    if (made := reduced_from(file)) is None:
        return False
    (first, last, steps), one = made, next(one for one in file.reductions if not one.is_finer)
    partial, labels = bool(one.period and one.period.lacks_steps), one.labels.array()
    for extent in stored:
        if not (one.period or (extent.first, extent.last) == (labels[0], labels[-1])):
            continue
        if extent.reduced_from is None:
            # Only the store's last period can have grown, and then it still has its beginning.
            ticks = one.steps.ticks
            begins_late = first - labels[0] > (ticks[1] - first if steps > 1 else 0)
            fewer, only_lost_its_start = partial and (begins_late or not is_latest), not is_latest
        else:
            had_first, had_last, had = extent.reduced_from
            ticks = one.steps.ticks
            # New steps at the end must not make up for one that is lost in the middle.
            kept = np.count_nonzero((ticks >= had_first) & (ticks <= had_last))
            shrunk = first > had_first or last < had_last or kept < had
            fewer = steps < had or (partial and had > 0 and shrunk)
            only_lost_its_start = had_first < first and last <= had_last
        what = f"{file.input.name} now gives only {count(steps, 'step')}"
        if one.period:
            what = f"the period {one.period.name} now has only {count(steps, 'step')}"
            what += f", from {file.input.name}" if steps else ""
        if fewer and only_lost_its_start:
            findings.note(f"The store keeps what it made from more steps, where {what}.")
        elif fewer:
            findings.conflict(
                f"The store's value was made from steps that are not listed: {what}.",
                'List the files that are missing. Or use partial="drop", so that a period '
                f"is stored only once it is whole. {OR_REPLACE_STORE}",
            )
        if fewer:
            return True
    return False


def check_join(
    files: Iterable[DatasetDescription], stored: Sequence[SourceRecord], findings: Findings
) -> None:
    """Refuses to pass over a period that is dropped since its first files are not listed.

    An earlier job may have dropped it for want of its end, so that no job would ever store it.
    """
    period = next((one.period for file in files for one in file.reductions if one.period), None)
    ends = [s.extent.reduced_from[1] for s in stored if s.extent and s.extent.reduced_from]
    if period is None or period.dropped_start is None or not ends:
        return
    if period.dropped_start > max(ends):
        start, end = (
            times.describe_step(tick, period.calendar) for tick in (period.dropped_start, max(ends))
        )
        findings.conflict(
            f"The store was made from steps up to {end}, and the listed files begin at {start}, "
            f"within a period of {period.frequency!r}. The store would go on without that period.",
            f"List also the files that have the steps after {end}.",
            "per-file-reduction",
        )


def check_in_phase(
    files: Iterable[DatasetDescription], stored: Sequence[SourceRecord], findings: Findings
) -> None:
    """Refuses periods that do not line up with the store's.

    Periods such as "5D" count from the first step listed, which may have moved since.
    """
    made = ((file, one) for file in files for one in file.reductions if one.period)
    extents = [s.extent for s in stored if s.extent and s.extent.reduced_from]
    file, one = next(made, (None, None))
    if file is None or one is None or (period := one.period) is None or not extents:
        return
    if one.by_reduce:
        # The store's first step does not tell the phase, if a period before it was dropped.
        index = file.index(extents[0].dim)
        labels = index.steps.array().ravel()[:1].tolist() if index and extents[0].calendar else ()
        in_phase = all(period.are_in_phase(label, int(extents[0].first)) for label in labels)
    else:
        # A step may have labelled the store's periods anyhow, but each must still be one period.
        spans = (e.reduced_from[:2] for e in extents if e.reduced_from and e.first == e.last)
        in_phase = all(period.share_a_period(*span) for span in spans)
    if not in_phase:
        findings.conflict(
            f"Periods of {period.frequency!r} count from the first step that is listed, and that "
            f"of {period.name} is out of phase with the store's.",
            f"List files from the start of one of the store's periods on. {OR_REPLACE_STORE}",
            "per-file-reduction",
        )
