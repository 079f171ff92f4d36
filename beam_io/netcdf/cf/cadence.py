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
    if (whole := rounded(steps, calendar)) is None:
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


def rounded(steps: np.ndarray, calendar: str | None) -> np.ndarray | None:
    """Returns the steps as integers, without the jitter of times that were stored as floats."""
    if steps.dtype.kind == "f" and not ((steps % 1 == 0) & (np.abs(steps) < 2**53)).all():
        return None
    whole = steps.astype(np.int64)
    if calendar is None:
        return whole
    near = (whole + _MILLISECOND // 2) // _MILLISECOND * _MILLISECOND
    is_jitter = (np.abs(near - whole) <= 100).all() and (np.diff(whole) > 100 * _MILLISECOND).all()
    return near if is_jitter else whole


def alongside(
    cadence: Cadence, known: np.ndarray, values: np.ndarray, wanted: np.ndarray
) -> np.ndarray | None:
    """Continues times that move with the steps, such as bounds, or returns None if they do not.

    `values` has a row for each of the `known` labels, and the result one for each that is `wanted`.
    """
    numbers, missing = cadence.numbers(known), cadence.numbers(wanted)
    result = np.empty((wanted.size, values.shape[1]), values.dtype)
    for column, own in enumerate(values.T):
        rules: list[Cadence] = []
        if isinstance(cadence, Monthly):
            # The start or the end of a period lies at or just before the start of a month.
            month = int(_months(own[:1] + _DAY, cadence.calendar)[0])
            offset = int(own[0] - _starts(np.array([month]), cadence.calendar)[0])
            first = month - cadence.months * int(numbers[0])
            rules += [Monthly(cadence.calendar, first, cadence.months, "start", offset)] * (
                abs(offset) <= _DAY
            )
        if rules and np.array_equal(rules[0].labels(numbers), own):
            result[:, column] = rules[0].labels(missing)
        elif np.ptp(offsets := own - known) == 0:
            result[:, column] = wanted + offsets[0]
        else:
            return None
    return result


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
