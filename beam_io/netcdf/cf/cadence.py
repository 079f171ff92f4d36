"""Finds the rule by which the steps of a regular axis follow each other, to label absent ones.

A rule must give every label that the axis has. Where two rules do, and disagree on an absent step,
neither is used.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import cftime
import numpy as np

from beam_io.netcdf.cf import times

_DAY = times.DAY // times.MICROSECOND
_MILLISECOND = 1000


@dataclass(frozen=True)
class Fixed:
    """Steps at equal distances."""

    first: int
    length: int

    def numbers(self, labels: np.ndarray) -> np.ndarray:
        """Counts the steps from the first to each label."""
        return (labels.astype(np.int64) - self.first + self.length // 2) // self.length

    def labels(self, numbers: np.ndarray) -> np.ndarray:
        return self.first + self.length * numbers


@dataclass(frozen=True)
class Monthly:
    """Steps every so many calendar months, such as 1, 3 or 12."""

    calendar: str
    first: int
    """The month of the first step, counted from January of the year 0."""
    months: int
    anchor: Literal["start", "middle", "middle day"]
    """What a label is measured from: its month's start, or the middle of the months around it."""
    offset: int = 0
    """The microseconds from there to the label."""

    def numbers(self, labels: np.ndarray) -> np.ndarray:
        """Counts the steps from the first to each label."""
        return (
            _months(labels - self.offset + _DAY // 2, self.calendar) - self.first
        ) // self.months

    def labels(self, numbers: np.ndarray) -> np.ndarray:
        months = self.first + self.months * numbers
        if self.anchor == "start":
            return _starts(months, self.calendar) + self.offset
        begin = months - self.months // 2
        middle = (_starts(begin, self.calendar) + _starts(begin + self.months, self.calendar)) // 2
        return middle if self.anchor == "middle" else middle - middle % _DAY


Cadence = Fixed | Monthly


def find_cadence(steps: np.ndarray, calendar: str | None) -> Cadence | None:
    """Returns the rule of two or more rising steps, or None if they are irregular.

    With a calendar they are microseconds, and otherwise they must be whole numbers. The shortest
    interval is one step. It must be that of half the intervals, or leave the axis half full, since
    any times at all lie on some fine grid.
    """
    if (whole := _whole(steps, calendar)) is None:
        return None
    rules: list[Cadence] = []
    if calendar is not None and np.diff(whole).min() >= 28 * _DAY:
        rules += [rule for rule in _monthly(whole, calendar) if _gives(rule, whole)]
    if not rules and _gives(fixed := Fixed(int(whole[0]), int(np.diff(whole).min())), whole):
        rules.append(fixed)
    if not rules:
        return None
    numbers = rules[0].numbers(whole)
    is_evident = 2 * np.count_nonzero(np.diff(numbers) == 1) >= numbers.size - 1
    if not (is_evident or numbers[-1] < 2 * numbers.size):
        return None
    # Four years show every length of a month.
    some = np.arange(min(numbers[-1], 49))
    agree = all(np.array_equal(rule.labels(some), rules[0].labels(some)) for rule in rules[1:])
    return rules[0] if agree else None


def _whole(steps: np.ndarray, calendar: str | None) -> np.ndarray | None:
    """Returns the steps as integers, or None if they have fractions."""
    if steps.dtype.kind == "f" and not ((steps % 1 == 0) & (np.abs(steps) < 2**53)).all():
        return None
    is_coarse = calendar is not None and (np.diff(steps) > 100 * _MILLISECOND).all()
    return _steadied(steps) if is_coarse else steps.astype(np.int64)


def _steadied(microseconds: np.ndarray) -> np.ndarray:
    """Returns times without the jitter that comes of storing them as floats."""
    near = (microseconds + _MILLISECOND // 2) // _MILLISECOND * _MILLISECOND
    return near if (np.abs(near - microseconds) <= 100).all() else microseconds


def alongside(
    cadence: Cadence, known: np.ndarray, values: np.ndarray, wanted: np.ndarray, are_bounds: bool
) -> np.ndarray | None:
    """Continues `values` from the `known` labels to the `wanted` ones, if they move with those.

    They do if they keep their distance, or if they are bounds that lie at the turn of a month.
    """
    if not known.size:
        return None
    if values.dtype.kind == "i":
        known, values = _steadied(known), _steadied(values)
    if are_bounds and isinstance(cadence, Monthly):
        month = _months(values[:1] + _DAY, cadence.calendar)
        offset = int(values[0] - _starts(month, cadence.calendar)[0])
        numbers = cadence.numbers(known)
        first = int(month[0] - cadence.months * numbers[0])
        rule = Monthly(cadence.calendar, first, cadence.months, "start", offset)
        if abs(offset) <= _DAY and np.array_equal(rule.labels(numbers), values):
            return rule.labels(cadence.numbers(wanted))
        if np.abs(values - known).max() > _DAY:
            return None
    offsets = values - known
    return wanted + offsets[0] if (offsets == offsets[0]).all() else None


def _monthly(steps: np.ndarray, calendar: str) -> Iterator[Monthly]:
    """Yields the monthly rules that might give these times."""
    months = _months(steps, calendar)
    if not (length := int(np.diff(months).min())):
        return
    first = int(months[0])
    start, end = _starts(np.array([first, first + 1]), calendar).tolist()
    if steps[0] - start < 28 * _DAY:
        yield Monthly(calendar, first, length, "start", int(steps[0]) - start)
    if end - steps[0] <= _DAY:
        yield Monthly(calendar, first + 1, length, "start", int(steps[0]) - end)
    yield Monthly(calendar, first, length, "middle")
    yield Monthly(calendar, first, length, "middle day")


def _gives(rule: Cadence, steps: np.ndarray) -> bool:
    return np.array_equal(rule.labels(rule.numbers(steps)), steps)


def _months(microseconds: np.ndarray, calendar: str) -> np.ndarray:
    """Counts the months from January of the year 0 to that of each time."""
    dates = times.cftime_dates(microseconds, calendar)
    return np.array([12 * date.year + date.month - 1 for date in dates], np.int64)


def _starts(months: np.ndarray, calendar: str) -> np.ndarray:
    """Returns the time at which each month begins, in microseconds."""
    pairs = (divmod(month, 12) for month in months.tolist())
    dates = [cftime.datetime(year, month + 1, 1, calendar=calendar) for year, month in pairs]
    return times.ticks(np.array(dates, object)).counts
