"""Finds calendar periods along a time axis, as xarray's `resample` does.

Times here are microseconds since 1970 in their own calendar.
"""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr

from beam_io.engine.inputs import Offsets
from beam_io.errors import InvalidArgument
from beam_io.netcdf.cf import times
from beam_io.quiet import quiet
from beam_io.values import Values

Partial = Literal["error", "drop", "keep"]
Side = Literal["left", "right"] | None

_HOUR = 3600 * 10**6
_DAY = 24 * _HOUR
_MONTH = 30.4 * _DAY
_DRIFT_DAYS = 3
"""How far the day varies on which monthly steps are stamped, as that of a month's middle does."""
_LABELLED_BY_END = re.compile(r"\d*(B?[MQY]E|W)")
_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_MONTHS_IN = {"MS": 1, "ME": 1, "QS": 3, "QE": 3, "YS": 12, "YE": 12}
_WEEKDAYS = ("MON", "TUE", "WED", "THU", "FRI", "SAT", "SUN")
_UNITS = ((_DAY, "D"), (_HOUR, "h"), (10**6, "s"), (1, "us"))
_ENDS: tuple[Side, Side] = ("left", "right")
_USUAL = ("YS", "MS", "D")
_SIDES: tuple[tuple[Side, Side], ...] = (
    *((None, None), ("right", None), ("right", "right")),
    *((None, "right"), ("left", "left"), (None, "left")),
)
"""The pairs of `closed` and `label` to try for a frequency, the likeliest first."""


def check_frequency(dim: str, frequency: str) -> None:
    """Refuses a chunk size that is text but no pandas frequency."""
    try:
        pd.tseries.frequencies.to_offset(frequency)
    except ValueError:
        raise InvalidArgument(
            f"chunks gives {dim!r} the size {frequency!r}. Use a positive whole number, or a "
            'pandas frequency such as "MS", "YS" or "D".'
        ) from None


class Rule(NamedTuple):
    """The arguments of `resample`."""

    frequency: str
    closed: Side = None
    label: Side = None


class Bins(NamedTuple):
    """The periods of a resampling that have at least one step."""

    labels: np.ndarray
    edges: np.ndarray
    """The position of each period's first step, and then the number of steps."""

    def spans(self, labels: np.ndarray) -> np.ndarray:
        """Returns the start and stop position of the period of each label.

        One without steps is empty.
        """
        sides = [np.searchsorted(self.labels, labels, side) for side in ("left", "right")]
        return self.edges[np.transpose(sides)]


@dataclass(frozen=True)
class Steps:
    """A strictly rising series of times in one calendar."""

    values: Values
    calendar: str

    @classmethod
    def of(cls, dates: np.ndarray) -> Self | None:
        """Returns the dates as steps, or None unless they are decoded times that rise."""
        if (calendar := times.calendar_of(dates)) is None or not dates.size:
            return None
        ticks = times.ticks(dates).microseconds()
        rising = (ticks != times.NAT).all() and (np.diff(ticks) > 0).all()
        return cls(Values.of(ticks), calendar) if rising else None

    @property
    def ticks(self) -> np.ndarray:
        return self.values.array()

    def at(self, ticks: np.ndarray) -> Self:
        """Returns other times in the same calendar."""
        return replace(self, values=Values.of(ticks))

    def _resampled(self, rule: Rule) -> tuple[np.ndarray, np.ndarray]:
        """Returns the labels that `resample` gives, as dates, and the number of each step's."""
        axis = xr.DataArray(dates := as_dates(self.ticks, self.calendar), {"t": dates}, "t")["t"]
        with quiet():
            groups = xr.groupers.TimeResampler(*rule).factorize(axis)
        return np.asarray(groups.full_index), groups.codes.values

    def bins(self, rule: Rule) -> Bins:
        """Returns the periods into which `resample` sorts the steps.

        It raises ValueError if xarray has no such frequency in this calendar.
        """
        labels, codes = self._resampled(rule)
        used, starts = np.unique(codes, return_index=True)
        return Bins(times.ticks(labels[used]).microseconds(), np.append(starts, codes.size))

    def periods(self, rule: Rule) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the labels and the bounds of all periods, also empty ones, and each step's."""
        (left, codes), (right, _) = (self._resampled(rule._replace(label=s)) for s in _ENDS)
        bounds = times.ticks(np.c_[left, right]).microseconds()
        by_end = bool(_LABELLED_BY_END.match(rule.frequency))
        labels = bounds[:, _ENDS.index(rule.label) if rule.label else int(by_end)]
        return labels.copy(), bounds + _DAY * (by_end and rule.closed != "left"), codes

    def lacking(self, rule: Rule) -> np.ndarray:
        """Returns for each period whether it has room for one more step, at an end or in a gap."""
        ticks, bins = self.ticks, self.bins(rule)
        if ticks.size < 2:
            return np.zeros(1, bool)
        usual = self.usual_interval()
        gaps = np.flatnonzero(np.diff(ticks) > usual + usual // 2)
        before, after = self.neighbours()
        absent = [after[gaps], before[gaps + 1], after[-1:]]
        more = self.at(np.unique(np.concatenate([ticks, *absent]))).bins(rule)
        room = np.diff(more.edges)[np.searchsorted(more.labels, bins.labels)]
        lacks = room > np.diff(bins.edges)
        lacks[0] |= self.begins_late(rule)
        return lacks

    def begins_late(self, rule: Rule) -> bool:
        """Returns whether the first period has room for a step before the first one."""
        if self.ticks.size < 2:
            return False
        # An earlier step cannot simply be added, since periods such as "5D" count from the first.
        start = self.at(self.ticks[:1]).bins(rule._replace(label="left")).labels[0]
        if _LABELLED_BY_END.match(rule.frequency) and rule.closed != "left":
            start += _DAY
        elif rule.closed == "right":
            start += 1
        return bool(self.neighbours()[0][0] >= start)

    def dropped_start(self, rule: Rule, partial: Partial) -> int | None:
        """Returns the first step, if `partial` drops its period for want of earlier ones."""
        return int(self.ticks[0]) if partial == "drop" and self.begins_late(rule) else None

    def neighbours(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns when the step before each would be, and when the step after it.

        Months, seasons and years go by the calendar. Any fixed length would at times skip a month.
        """
        ticks, usual = self.ticks, self.usual_interval()
        if usual >= 28 * _DAY:
            dates = times.cftime_dates(ticks, self.calendar)
            if np.ptp([min(date.day, 28) for date in dates]) <= _DRIFT_DAYS:
                months = round(usual / _MONTH)
                with quiet():  # cftime warns of the year before the year 1.
                    return _moved(dates, -months), _moved(dates, months)
        elif 10 * _DAY <= usual <= 16 * _DAY:
            # Dekads and half months begin on the same days of every month, however long that is.
            dates = times.cftime_dates(ticks, self.calendar)
            days, lengths = np.array([(date.day, date.daysinmonth) for date in dates]).T
            if np.unique(days).size == round(_MONTH / usual) < days.size:
                to_next_month = (lengths - days + days.min()) * _DAY
                return ticks - usual, ticks + np.where(days == days.max(), to_next_month, usual)
        return ticks - usual, ticks + usual

    def reach(self, rule: Rule) -> tuple[np.ndarray, np.ndarray]:
        """Returns when each step begins and when it ends, for steps that have no bounds.

        A daily or monthly step stands for its day or month, wherever in that it is stamped.
        """
        (before, after), usual = self.neighbours(), self.usual_interval()
        if rule.closed == "right" and not _LABELLED_BY_END.match(rule.frequency):
            return before, self.ticks
        if usual == _DAY or 28 * _DAY <= usual <= 31 * _DAY:
            _, bounds, codes = self.periods(Rule("D" if usual == _DAY else "MS"))
            return bounds[codes, 0], bounds[codes, 1]
        return self.ticks, after

    def usual_interval(self) -> int:
        """Returns the median interval between steps. For months and years it is the longest one."""
        if not (intervals := np.sort(np.diff(self.ticks))).size:
            return 0
        usual = int(intervals[(intervals.size - 1) // 2])
        if 28 * _DAY <= usual <= 31 * _DAY and self.calendar != "360_day":
            return 31 * _DAY
        return int(intervals[intervals <= usual * 1.01].max())

    def gives(self, rule: Rule, labels: np.ndarray) -> bool:
        """Returns whether resampling by `rule` gives these labels, empty periods aside."""
        try:
            own = self.bins(rule).labels
        except ValueError:
            return False
        return bool((own[[0, -1]] == labels[[0, -1]]).all() and np.isin(own, labels).all())

    def rules_that_give(self, labels: np.ndarray, *likely: str) -> Iterator[Rule]:
        """Yields rules by which `resample` gives these labels, at most one for each frequency.

        The `likely` frequencies are tried first.
        """
        for frequency in dict.fromkeys((*likely, *self.at(labels).as_labels())):
            if not _may_span(frequency, labels.size, int(np.ptp(self.ticks))):
                continue
            rules = (Rule(frequency, *sides) for sides in _SIDES)
            yield from itertools.islice((r for r in rules if self.gives(r, labels)), 1)

    def window(self, labels: np.ndarray) -> int | None:
        """Returns the window size with which `coarsen` gives these labels, or else None."""
        ticks = self.ticks
        size = round(2 * np.interp(labels[0], ticks, np.arange(ticks.size)) + 1)
        starts = np.arange(0, ticks.size, size)[: labels.size]
        if min(size, labels.size) < 2 or not ticks.size // size <= starts.size == labels.size:
            return None
        stops = (starts + size).clip(max=ticks.size)
        means = np.add.reduceat(ticks[: stops[-1]].astype(float), starts) / (stops - starts)
        return size if np.allclose(means, labels, rtol=0, atol=10**6) else None

    def sources(self, labels: np.ndarray) -> np.ndarray | None:
        """Returns the start and stop position of the steps that each label was reduced from.

        It tries `resample`, a mean of all and `coarsen`, and returns None if nothing explains the
        labels.
        """
        if rule := next(self.rules_that_give(labels), None):
            return self.bins(rule).spans(labels)
        if labels.size == 1:
            return np.array([[0, self.ticks.size]]) if self._is_middle(int(labels[0])) else None
        if size := self.window(labels):
            return (np.arange(labels.size)[:, None] * size + [0, size]).clip(max=self.ticks.size)
        # The step has also kept only some periods, or moved the labels within them.
        for rule in map(Rule, _USUAL):
            bins, own = self.bins(rule), self.at(labels).bins(rule).labels
            first = int(np.searchsorted(bins.labels, own[0]))
            if own.size == labels.size and np.array_equal(own, bins.labels[first:][: own.size]):
                return bins.spans(own)
        return None

    def _is_middle(self, label: int) -> bool:
        """Returns whether a label lies near the middle of the steps, and so stands for them all.

        The start or end of a month does not count, as it may stand for that month.
        """
        first, last = self.ticks[[0, -1]].tolist()
        of_month = any(f in ("MS", "ME") for f in self.at(np.array([label])).as_labels())
        return not of_month and abs(label - (first + last) / 2) <= (last - first) / 10

    def as_labels(self) -> Iterator[str]:
        """Yields the frequencies for which `resample` could have made these times as its labels."""
        ticks = self.ticks
        date = times.cftime_dates(ticks[0], self.calendar)
        if ticks.size > 1:
            spacing = int(np.median(np.diff(ticks)))
            months, lengths = [round(spacing / _MONTH)], [spacing]
        else:
            months, lengths = [1, 3, 12], [_DAY, _HOUR]
        if not ticks[0] % _DAY and date.day in (1, date.daysinmonth):
            end, month = "S" if date.day == 1 else "E", _MONTHS[date.month - 1]
            named = {1: f"M{end}", 3: f"Q{end}-{month}", 12: f"Y{end}-{month}"}
            yield from (named.get(n, f"{n}M{end}") for n in months if n)
        for length in lengths:
            if not length % (7 * _DAY):
                weeks = length // (7 * _DAY)
                yield f"{weeks if weeks > 1 else ''}W-{_WEEKDAYS[date.dayofwk]}"
            unit, name = next(pair for pair in _UNITS if not length % pair[0])
            yield f"{length // unit if length > unit else ''}{name}"


def _moved(dates: np.ndarray, months: int) -> np.ndarray:
    """Returns the times so many months later. The last day of a month stays the last."""
    moved = []
    for date in dates:
        year, month = divmod(12 * date.year + date.month - 1 + months, 12)
        first = date.replace(year=year, month=month + 1, day=1)
        day = first.daysinmonth if date.day == date.daysinmonth else date.day
        moved.append(first.replace(day=min(day, first.daysinmonth)))
    return times.ticks(np.array(moved, object)).microseconds()


def _may_span(frequency: str, periods: int, span: int) -> bool:
    """Returns False if so many hours or days are too few to cover `span` microseconds.

    That spares resampling a year by the hour, which is slow, to explain a single label.
    """
    length = {"h": _HOUR, "D": _DAY}.get(frequency)
    return length is None or periods * length >= span


def as_dates(ticks: np.ndarray, calendar: str) -> np.ndarray:
    """Turns microseconds into datetime64 values, or into cftime dates for other calendars."""
    if calendar == "proleptic_gregorian":
        return ticks.astype("M8[us]")
    return np.asarray(times.cftime_dates(ticks, calendar))


@dataclass(frozen=True)
class Period:
    """The calendar period of the whole archive that one dataset holds, or was reduced from."""

    dim: str
    frequency: str
    calendar: str
    label: int
    """The time with which `resample` labels it on the whole archive."""
    size: int
    """The number of steps in it."""
    lacks_steps: bool
    partial: Partial
    """What the user wants done with it if it lacks steps."""
    dropped_start: int | None = None
    """The archive's first step, if that lies part of the way into a period which is dropped."""

    @property
    def rule(self) -> Rule:
        return Rule(self.frequency)

    def are_in_phase(self, label: int, other: int) -> bool:
        """Returns whether two labels lie a whole number of such periods apart."""
        offset = pd.tseries.frequencies.to_offset(self.frequency)
        if months := _MONTHS_IN.get(offset.rule_code.partition("-")[0].lstrip("B")):
            a, b = times.cftime_dates([label, other], self.calendar)
            return not (12 * (a.year - b.year) + a.month - b.month) % (months * offset.n)
        if isinstance(offset, pd.offsets.Week):
            return not (label - other) % (7 * _DAY * offset.n)
        is_fixed = isinstance(offset, pd.offsets.Tick | pd.offsets.Day)
        return not is_fixed or not (label - other) * times.MICROSECOND % offset.nanos

    def share_a_period(self, first: int, last: int) -> bool:
        """Returns whether two times lie in one period, if such periods go on from this one."""
        offset = pd.tseries.frequencies.to_offset(self.frequency)
        ticks, by_end = np.array([first, last]), bool(_LABELLED_BY_END.match(self.frequency))
        start = self.label + _DAY * by_end
        if months := _MONTHS_IN.get(offset.rule_code.partition("-")[0]):
            dates = times.cftime_dates([start, first, last], self.calendar)
            start, *own = (12 * date.year + date.month for date in dates)
            ticks, length = np.array(own), months * offset.n
        elif isinstance(offset, pd.offsets.Week):
            length = 7 * _DAY * offset.n
        elif isinstance(offset, pd.offsets.Tick | pd.offsets.Day):
            length = max(offset.nanos // times.MICROSECOND, 1)
        else:
            return True
        return not np.ptp((ticks - start) // length)

    @property
    def name(self) -> str:
        return times.describe_step(self.label, self.calendar)


@dataclass(frozen=True, eq=False)
class PeriodOffsets(Offsets):
    """The key of a dataset that holds a period.

    It carries the period because, unlike the dataset, it reaches the writer unchanged.
    """

    periods: tuple[Period, ...] = field(default=(), repr=False)


@dataclass(frozen=True)
class Reduction:
    """A record that a user's step has made new times of a dataset's, seeing that dataset alone."""

    dim: str
    steps: Steps
    """The times that the user's step was given."""
    labels: Values
    """The times that it made of them."""
    period: Period | None
    """The period that the dataset held, if it came from `Rechunk` or `Reduce`."""
    by_reduce: bool = False
    """Whether `Reduce` made it instead, which has seen the whole archive. It may have no steps."""

    @property
    def is_finer(self) -> bool:
        """Whether the user's step has made more times, and not fewer."""
        return not self.by_reduce and self.labels.array().size > self.steps.ticks.size


@dataclass(frozen=True, eq=False)
class ReducedOffsets(Offsets):
    """The key of a period that `Reduce` has made, which tells the writer from which steps."""

    reductions: tuple[Reduction, ...] = field(default=(), repr=False)
