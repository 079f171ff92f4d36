"""This module holds charts with a labelled row for each file or sample. The page's template draws
them, so that names stay text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import cftime
import numpy as np
from matplotlib.ticker import MaxNLocator

from beam_io.netcdf.cf import times

Tone = Literal["held", "dropped", "gap", "overlap"]
Tick = tuple[float, str]
"""The position and the label of a tick on an axis."""
_PLACES = 1000
"""The resolution of a row. Bars that are closer than one part in this many are drawn as one."""
_SINCE = "microseconds since 1970-01-01"
_DAY = times.DAY // times.MICROSECOND


class Bar(NamedTuple):
    """One coloured stretch of a row."""

    start: float
    """The left edge in percent of the row, which is also the unit of `width`."""
    width: float
    tone: Tone


@dataclass(frozen=True)
class Row:
    """One line of a chart: a label, a value in words, and either bars or a violin."""

    label: str
    value: str = ""
    bars: Sequence[Bar] = ()
    outline: str = ""
    """The points of a violin, in a box of 100 by 20."""
    median: float | None = None
    flagged: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    rows: Sequence[Row]
    ticks: Sequence[Tick] = ()
    """The ticks of the axis, with their positions in percent."""
    caption: str = ""


def number(value: float) -> str:
    if 1000 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.4g}"


def percent(share: float) -> str:
    """Formats a fraction, and never rounds it to 0% or 100%."""
    if 0 < share < 0.001 or 0.999 < share < 1:
        return "under 0.1%" if share < 0.5 else "over 99.9%"
    return f"{100 * share:.1f}%".replace(".0%", "%")


@dataclass(frozen=True)
class AxisScale:
    """The range of a chart's axis. With a calendar, its ends are microseconds since 1970."""

    low: float
    high: float
    calendar: str | None = None

    def place(self, values: np.ndarray | float) -> np.ndarray:
        """Returns the positions of values in percent of the axis."""
        if self.high == self.low:
            return np.full(np.shape(values), 50.0)
        return 100 * (np.asarray(values, float) - self.low) / (self.high - self.low)

    def bars(self, starts: np.ndarray, stops: np.ndarray, tone: Tone) -> list[Bar]:
        """Returns bars that cover the stretches. Close ones merge, so there are a few hundred at
        most."""
        first, last = (self.place(ends) * _PLACES / 100 for ends in (starts, stops))
        first = first.round().astype(int).clip(0, _PLACES - 1)
        last = np.maximum(last.round().astype(int), first + 1).clip(None, _PLACES)
        edges = stretches(depth(first, last, _PLACES) > 0) * 100 / _PLACES
        return [Bar(round(a, 1), round(b - a, 1), tone) for a, b in edges.tolist()]

    def ticks(self, most: int = 4) -> list[Tick]:
        """Returns round values within the range, with their labels."""
        if self.calendar is None:
            locator = MaxNLocator(most, steps=[1, 2, 5, 10])
            found = [(at, number(at)) for at in locator.tick_values(self.low, self.high)]
        else:
            found = self._dates(self.calendar, most)
        within = [tick for tick in found if self.low <= tick[0] <= self.high]
        return within or [(self.low, label(self.low, self.calendar))]

    def placed_ticks(self, most: int = 4) -> list[Tick]:
        """Returns the same as `ticks`, with positions in percent of the axis."""
        return [(round(float(self.place(at)), 1), text) for at, text in self.ticks(most)]

    def _dates(self, calendar: str, most: int) -> list[Tick]:
        """Returns about `most` ticks at round times, days, months or years of the calendar."""
        days = (self.high - self.low) / _DAY
        if days < 15 * most:
            seconds = (1, 5, 15, 60, 300, 900, 3600, 3 * 3600, 6 * 3600, 12 * 3600)
            lengths = [n * 10**6 for n in seconds] + [n * _DAY for n in (1, 2, 5, 10, 15)]
            step = next(n for n in lengths if self.high - self.low <= most * n)
            places = np.arange(np.ceil(self.low / step), self.high // step + 1) * step
            shown = "%Y-%m-%d" if step >= _DAY else "%m-%d %H:%M" if step >= 6e7 else "%H:%M:%S"
            return [(at, cftime.num2date(at, _SINCE, calendar).strftime(shown)) for at in places]
        lengths = [1, 2, 3, 6, *(12 * n * 10**power for power in range(6) for n in (1, 2, 5))]
        step = next(n for n in lengths if days / 30.5 <= most * n)
        first, last = cftime.num2date([self.low, self.high], _SINCE, calendar)
        months = range(12 * first.year // step * step, 12 * last.year + 12, step)
        dates = [
            first.replace(year=n // 12, month=n % 12 + 1, day=1, hour=0, minute=0, second=0)
            for n in months
            if n // 12 or first.has_year_zero
        ]
        shown = "%Y-%m" if step < 12 else "%Y"
        return [(cftime.date2num(date, _SINCE, calendar), date.strftime(shown)) for date in dates]


def label(value: float, calendar: str | None) -> str:
    """Formats a value of an axis as a number, or as a date if there is a calendar."""
    if calendar is None:
        return f"{value:,.0f}" if value == round(value) and abs(value) < 1e15 else f"{value:.7g}"
    text = times.describe_step(round(value, -3), calendar)
    return text.removesuffix(":00") if text.count(":") == 2 else text


def depth(starts: np.ndarray, stops: np.ndarray, size: int) -> np.ndarray:
    """Returns, for each position below `size`, how many of the ranges contain it."""
    changes = np.bincount(starts, minlength=size + 1) - np.bincount(stops, minlength=size + 1)
    return changes.cumsum()[:size]


def stretches(mask: np.ndarray) -> np.ndarray:
    """Returns a row of (start, stop) for each run of true values."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
