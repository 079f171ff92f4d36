"""Counts the dates and durations of any CF calendar as integer ticks."""

import functools
import math
import re
from typing import Any, NamedTuple

import cftime
import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from beam_io.quiet import quiet

NAT = np.iinfo(np.int64).min
MICROSECOND, SECOND = 10**3, 10**9
DAY = 86400 * SECOND
NANOSECONDS_IN = {
    "days": DAY,
    "hours": 3600 * SECOND,
    "minutes": 60 * SECOND,
    "seconds": SECOND,
    "milliseconds": 10**6,
    "microseconds": MICROSECOND,
    "nanoseconds": 1,
}
GREGORIAN = ("standard", "proleptic_gregorian")
GREGORIAN_START = int(np.datetime64("1582-10-15", "us").astype(np.int64))
"""The time, in microseconds, from which the two Gregorian calendars name every day alike."""
PLAIN_UNITS = re.compile(
    r"(?P<unit>days|hours|minutes|seconds) since (?P<date>(?:1[7-9]|2[01])\d\d-\d\d-\d\d)"
    r"(?:[ T](?P<clock>\d\d:\d\d(?::\d\d)?)(?:Z| UTC)?)?",
    re.ASCII,
)
"""Matches time units whose epoch is in ISO form, in UTC, and in the range of datetime64[ns]."""
_ALIASES = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_FEW_TIMES = 64
_NANOSECONDS_AROUND_1970 = 9 * 10**18
_TICKS = "microseconds since 1970-01-01"


class Ticks(NamedTuple):
    """Times or durations as whole counts of nanoseconds or of microseconds."""

    counts: np.ndarray
    """The ticks since 1970-01-01 in the values' own calendar, with NAT for missing ones."""
    length: int
    """The length of one tick, in nanoseconds."""

    def microseconds(self) -> np.ndarray:
        """Returns the counts, rounded to microseconds."""
        if self.length == MICROSECOND:
            return self.counts
        return np.where(self.counts == NAT, NAT, (self.counts + 500) // 1000)

    def resolution(self) -> int:
        """Returns the longest time, in nanoseconds, that divides all the times."""
        return int(np.gcd.reduce(self.counts[self.counts != NAT], axis=None)) * self.length


class TimeFacts(NamedTuple):
    """What must be known of some times to choose their encoding.

    `|` joins the facts of two sets.
    """

    resolution: int = 0
    """The longest time, in nanoseconds, that divides them all."""
    earliest: int = 0
    """The earliest time in microseconds since 1970, or 0 if none is before that."""

    @classmethod
    def of(cls, microseconds: np.ndarray, resolution: int) -> "TimeFacts":
        return cls(resolution, int(microseconds[microseconds != NAT].min(initial=0)))

    def __or__(self, other: "TimeFacts") -> "TimeFacts":
        resolution = math.gcd(self.resolution, other.resolution)
        return TimeFacts(resolution, min(self.earliest, other.earliest))


def canonical(calendar: str) -> str:
    """Returns the one name that stands for all of a calendar's aliases."""
    return _ALIASES.get(calendar.lower(), calendar.lower())


def calendar_of(values: np.ndarray) -> str | None:
    """Returns the calendar of datetime64 or cftime values, and None for anything else."""
    if values.dtype.kind == "M":
        return "proleptic_gregorian"
    first = values.flat[0] if values.dtype == object and values.size else None
    return canonical(first.calendar) if isinstance(first, cftime.datetime) else None


def ticks(values: np.ndarray) -> Ticks:
    """Counts datetime64, timedelta64 or cftime values, in nanoseconds if that is their unit."""
    if values.dtype.kind in "Mm":
        if np.datetime_data(values.dtype)[0] == "ns":
            return Ticks(values.view(np.int64), 1)
        return Ticks(values.astype(f"{values.dtype.kind}8[us]").view(np.int64), MICROSECOND)
    if not values.size:
        return Ticks(np.empty(values.shape, np.int64), MICROSECOND)
    counts = cftime.date2num(values.ravel(), _TICKS, values.flat[0].calendar)
    return Ticks(np.asarray(counts, np.int64).reshape(values.shape), MICROSECOND)


@functools.lru_cache(maxsize=1024)
def scale(units: str, calendar: str) -> tuple[int, int]:
    """Returns the epoch and the length of one unit, in nanoseconds, as xarray reads the units."""
    if "since" not in units:
        return 0, NANOSECONDS_IN[units]
    if calendar in GREGORIAN and (plain := PLAIN_UNITS.fullmatch(units)):
        # An archive may have an epoch for each file, and xarray takes 0.3 ms to read one.
        epoch = np.datetime64(f"{plain['date']}T{plain['clock'] or '00'}", "s")
        return int(epoch.astype(np.int64)) * SECOND, NANOSECONDS_IN[plain["unit"]]
    fine = units.strip().lower().startswith("nano")
    sample = xr.Variable("n", np.arange(2), {"units": units, "calendar": calendar})
    with quiet():
        coder = xr.coders.CFDatetimeCoder(
            use_cftime=None if fine or calendar in GREGORIAN else True
        )
        found = ticks(coder.decode(sample).values)
    zero, one = (int(count) * found.length for count in found.counts)
    return zero, one - zero


def whole_times(raw: np.ndarray, units: str, calendar: str) -> np.ndarray | None:
    """Decodes a few whole numbers to datetime64[ns], or returns None for any others.

    There is nothing to round, and xarray takes 0.3 ms however few they are.
    """
    if not 0 < raw.size <= _FEW_TIMES:
        return None
    numbers = raw.ravel().tolist()
    if not all(abs(n) < 2**31 and n == int(n) for n in numbers):
        return None
    epoch, unit = scale(units, canonical(calendar))
    counts = [epoch + int(n) * unit for n in numbers]
    if max(map(abs, counts)) > _NANOSECONDS_AROUND_1970:
        return None
    return np.array(counts, "M8[ns]").reshape(raw.shape)


def cftime_dates(microseconds: ArrayLike, calendar: str) -> Any:
    """Returns the cftime date of each count of microseconds since 1970, or of a single one."""
    return cftime.num2date(microseconds, _TICKS, calendar)


def describe_step(step: float | np.ndarray, calendar: str | None) -> str:
    """Formats a coordinate value for a message. With a calendar, it is a time in microseconds."""
    if calendar is None:
        return str(step)
    return str(cftime_dates(int(step), calendar)).removesuffix(" 00:00:00")
