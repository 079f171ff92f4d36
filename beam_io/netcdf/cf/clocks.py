"""Finds a `Clock`: the times along a dimension that has no index, as in WRF's `Times(Time)`."""

import datetime
import re
from collections.abc import Collection, Iterable

import numpy as np

from beam_io.netcdf.cf import times
from beam_io.netcdf.cf.coding import comparable
from beam_io.netcdf.description import Clock, Variable, base_name
from beam_io.values import Values

MOST_STEPS = 2**16
"""The most steps per file, unless the dimension is named for time.

A longer one is a table of observations.
"""
TABLE_ROWS = 256
"""The length beyond which a dimension whose times repeat is taken for a table of observations."""
_USUAL_NAMES = ("time", "times", "xtime", "valid_time", "datetime")
_OTHER_TIMES = re.compile("ref|init|base|creat|proc")


def candidates(variables: Iterable[Variable], unlimited: Collection[str]) -> list[Variable]:
    """Returns the variables that may say when each step is valid, the likeliest first."""

    def may_be(v: Variable) -> bool:
        named = re.search("time|date", f"{v.name} {v.dims[0]}".lower())
        return (
            (v.is_time or v.coding.kind == "text")
            and v.attr("standard_name") in (None, "time")
            and not _OTHER_TIMES.search(base_name(v.name).lower())
            and bool(named or v.dims[0] in unlimited or (v.is_time and v.role == "coordinate"))
        )

    vectors = [v for v in variables if len(v.dims) == 1]
    indexed = {v.dims for v in vectors if v.is_index}
    return sorted((v for v in vectors if v.dims not in indexed and may_be(v)), key=_rank)


def _rank(v: Variable) -> tuple[int, str]:
    """Returns a sort key that puts the standard name "time" first, and then the usual names."""
    name = base_name(v.name).lower()
    usual = _USUAL_NAMES.index(name) if name in _USUAL_NAMES else len(_USUAL_NAMES)
    return -1 if v.attr("standard_name") == "time" else usual, v.name


def is_time_axis(dim: str) -> bool:
    """Returns whether a dimension is named for time.

    Along others, such as the rows of a table of observations, times may repeat.
    """
    return "time" in base_name(dim).lower()


def are_known(steps: np.ndarray) -> np.ndarray:
    """Returns a mask of the steps that are neither NaN nor a missing time."""
    return (steps == steps) & (steps != times.NAT)


def first_repeat(steps: np.ndarray) -> float | None:
    """Returns the lowest value that occurs twice, or None if none does."""
    if (steps[1:] > steps[:-1]).all():
        return None
    steps = np.sort(steps)
    twice = (steps[1:] == steps[:-1]) & are_known(steps[1:])
    return steps.item(int(twice.argmax())) if twice.any() else None


def as_steps(variable: Variable, values: np.ndarray) -> np.ndarray | None:
    """Returns decoded times, or dates as text, as numbers that order them.

    It returns None if all are missing, or if most of the text is not dates.
    """
    steps = comparable(values, variable.coding)
    if variable.coding.kind == "text":
        steps = np.array(list(map(_parsed, steps)), "M8[us]").view(np.int64)
        # Other text, such as a serial number, may read as a date here and there.
        return steps if 2 * are_known(steps).sum() >= steps.size else None
    return steps if are_known(steps).any() else None


def _parsed(text: str) -> datetime.datetime | None:
    """Parses an ISO date and time into UTC, or returns None for other text."""
    try:
        moment = datetime.datetime.fromisoformat(text.strip(" \0"))
    except ValueError:
        return None
    return moment.replace(tzinfo=None) - (moment.utcoffset() or datetime.timedelta())


def read_clock(variable: Variable, values: np.ndarray) -> Clock | None:
    """Returns the clock that a candidate's values make, or None if they do not label the steps."""
    if (steps := as_steps(variable, values)) is None:
        return None
    if is_time_axis(variable.dims[0]):
        # Another time that repeats, such as the date of each hour, is not that of the steps.
        doubtful = _rank(variable)[0] == len(_USUAL_NAMES)
    else:
        doubtful = steps.size > TABLE_ROWS
    if doubtful and first_repeat(steps) is not None:
        return None
    calendar = "proleptic_gregorian" if variable.coding.kind == "text" else variable.coding.calendar
    return Clock(variable.name, variable.dims[0], Values.of(steps), calendar)
