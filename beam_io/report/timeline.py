"""This module charts which steps a store has, which file gave them, and any gaps and overlaps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from beam_io.manifest.sources import Extent, SourceRecord
from beam_io.netcdf.cf.gaps import find_gaps
from beam_io.netcdf.description import base_name
from beam_io.report.charts import AxisScale, Chart, Row, depth, label, number, stretches
from beam_io.report.coordinates import MOST_STEPS, Dataset
from beam_io.text import count, listed

_MOST_ROWS = 40
Spans = Sequence[tuple[int, int]]
_MOST_LISTED = 20
_DURATIONS = {"day": 86400e6, "hour": 3600e6, "minute": 60e6, "second": 1e6}


@dataclass(frozen=True)
class Timeline:
    """The chart and the findings about the dimension along which the files were concatenated."""

    dim: str
    summary: str
    chart: Chart
    gaps: int
    gapless: bool
    """Gaps were looked for, and there are none."""
    overlaps: int
    findings: Sequence[tuple[str, str]]
    """The tone and the sentence for each of the first few gaps and overlaps."""
    remarks: Sequence[str]


def make_timeline(
    dataset: Dataset, sources: Sequence[SourceRecord], filled: Mapping[str, Spans]
) -> Timeline | None:
    """Builds the timeline from the coordinate and the sources' extents. It returns None if the
    store has fewer than two steps. Steps that are only `filled` show as gaps."""
    placed = [(source.name, source.extent) for source in sources if source.extent]
    dim = placed[0][1].dim if placed else next(iter(dataset.step_dims), "")
    if dataset.sizes.get(dim, 0) < 2:
        return None
    axis = _axis(dataset, dim, [extent for _, extent in placed], filled.get(dim, ()))
    files = _Files.of(placed)
    steps, size, remarks = axis.steps, dataset.sizes[dim], []
    gaps = find_gaps(steps) if axis.whole and axis.timed else np.empty(0, int)
    if not axis.whole:
        remarks.append("The axis is too long to read, so gaps were not looked for.")
    elif gaps is None:
        remarks.append("The steps are irregular, so no interval counts as a gap.")
    gapless = axis.whole and axis.timed and gaps is not None and not gaps.size and size > 2
    gaps = np.empty(0, int) if gaps is None else gaps
    if not placed and len(sources) > 1:
        remarks.append("The store does not record each file's span, so this is the axis alone.")
    elif unplaced := len(sources) - len(placed) if placed else 0:
        remarks.append(f"No span is recorded for {count(unplaced, 'file')}.")

    starts, stops = axis.nearest(files.lows), axis.nearest(files.highs) + 1
    holders = np.max(
        [depth(starts[own], stops[own], len(steps)) for own in files.by_variables], axis=0
    )
    # The files of an ensemble's members lie side by side, and do so at both ends.
    side_by_side = holders[holders > 0][[0, -1]].min() if placed and len(dataset.concat) > 1 else 1
    overlaps = stretches(holders > side_by_side)

    def names(start: int, stop: int) -> str:
        own = np.flatnonzero((starts < stop) & (stops > start))
        return listed((files.names[i] for i in own), 3)

    def end(at: int) -> str:
        return axis.label(at) + (f" ({own})" if (own := names(at, at + 1)) else "")

    findings = [
        ("gap", f"Nothing between {end(at)} and {end(at + 1)}.") for at in gaps[:_MOST_LISTED]
    ] + [
        ("overlap", f"{axis.range(start, stop)} is in {names(start, stop)}.")
        for start, stop in overlaps[:_MOST_LISTED]
    ]
    if max(len(gaps), len(overlaps)) > _MOST_LISTED:
        remarks.append(f"Only the first {_MOST_LISTED} gaps and overlaps are listed.")

    half = axis.interval / 2
    scale = AxisScale(steps[0] - half, steps[-1] + half, axis.calendar)
    bars = [
        *scale.bars(steps[:1] - half, steps[-1:] + half, "held"),
        *scale.bars(steps[overlaps[:, 0]] - half, steps[overlaps[:, 1] - 1] + half, "overlap"),
        *scale.bars(steps[gaps] + half, steps[gaps + 1] - half, "gap"),
    ]
    rows = [Row("The store", count(size, "step"), bars)]
    if 1 < len(placed) <= _MOST_ROWS:
        for i in np.argsort(files.lows, kind="stable"):
            own = scale.bars(files.lows[[i]] - half, files.highs[[i]] + half, "held")
            rows.append(Row(files.names[i], count(placed[i][1].steps, "step"), own))
    ticks = [tick for tick in scale.placed_ticks(5) if not (axis.by_position and "." in tick[1])]
    chart = Chart("", rows, ticks)
    summary = f"{axis.range(0, len(steps))}, {count(size, 'step')}{axis.pace}"
    return Timeline(
        base_name(dim), summary, chart, len(gaps), gapless, len(overlaps), findings, remarks
    )


@dataclass(frozen=True)
class _Files:
    """The sources whose extents are recorded, with the lowest and highest step of each."""

    names: list[str]
    lows: np.ndarray
    highs: np.ndarray
    by_variables: list[np.ndarray]
    """For each set of variables, a mask of the files that have it. Only those can overlap each
    other."""

    @classmethod
    def of(cls, placed: Sequence[tuple[str, Extent]]) -> "_Files":
        ends = np.array([(e.first, e.last) for _, e in placed], float).reshape(-1, 2)
        kinds: dict[frozenset[str] | None, int] = {}
        held = (None if e.variables is None else frozenset(e.variables) for _, e in placed)
        codes = np.array([kinds.setdefault(own, len(kinds)) for own in held], int)
        by_variables = [
            np.isin(codes, [n for b, n in kinds.items() if b is None or (a is not None and a <= b)])
            for a in kinds or [None]
        ]
        return cls([name for name, _ in placed], ends.min(axis=1), ends.max(axis=1), by_variables)


@dataclass(frozen=True)
class _Axis:
    """The steps of the timeline."""

    steps: np.ndarray
    """The steps in rising order. With a calendar they are microseconds since 1970."""
    calendar: str | None
    timed: bool = False
    """The steps are times, so gaps between them are worth looking for."""
    by_position: bool = False
    """The steps are positions in the store, and not a coordinate's values."""
    whole: bool = True
    """Every step is listed. Otherwise `steps` holds only the ends of the files."""

    @property
    def interval(self) -> float:
        """The median distance between neighbouring steps."""
        intervals = np.diff(self.steps)
        return float(np.quantile(intervals, 0.5, method="lower")) if intervals.size else 1

    @property
    def pace(self) -> str:
        """The clause of the summary that says how far apart times usually are, or ""."""
        if self.calendar is None or len(self.steps) < 2 or not self.whole:
            return ""
        interval = self.interval
        unit = next((u for u, length in _DURATIONS.items() if interval >= length), "second")
        length = interval / _DURATIONS[unit]
        usual = f"{number(length)} {unit}{'s' * (number(length) != '1')}"
        if unit == "day" and (28 <= length <= 31 or 360 <= length <= 366):
            usual = "a month" if length < 360 else "a year"
        return f", usually {usual} apart ({self.calendar} calendar)"

    def nearest(self, values: np.ndarray) -> np.ndarray:
        """Returns the position of the step that is closest to each value."""
        return np.searchsorted((self.steps[1:] + self.steps[:-1]) / 2, values)

    def label(self, at: int) -> str:
        return "position " * self.by_position + label(self.steps[at], self.calendar)

    def range(self, start: int, stop: int) -> str:
        return self.label(start) + (f" to {self.label(stop - 1)}" if stop - start > 1 else "")


def _axis(dataset: Dataset, dim: str, extents: Sequence[Extent], filled: Spans) -> _Axis:
    """Takes the steps from the coordinate if it can be used, and otherwise from the files'
    extents."""
    dimension = dataset.dimension(dim)
    by_position = any(extent.by_position for extent in extents)
    if dimension.steps is not None and not by_position:
        real = np.delete(dimension.steps, [at for span in filled for at in range(*span)])
        return _Axis(np.sort(real), dimension.calendar, dataset.is_time(dim))
    ends = [end for extent in extents for end in (extent.first, extent.last)]
    if by_position or not extents:
        return _Axis(np.unique([0.0, *ends, dimension.size - 1]), None, by_position=True)
    calendar = extents[0].calendar
    if sum(extent.steps for extent in extents) > MOST_STEPS:
        return _Axis(np.unique(np.array(ends, float)), calendar, whole=False)
    steps = np.concatenate([np.linspace(e.first, e.last, e.steps) for e in extents])
    return _Axis(np.unique(steps), calendar, calendar is not None or dataset.is_time(dim))
