"""Instants and durations of any CF calendar as integer ticks."""

import functools
import math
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
"""In microseconds. From here on, the two Gregorian calendars name every day alike."""
_ALIASES = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_TICKS = "microseconds since 1970-01-01"


class Ticks(NamedTuple):
    counts: np.ndarray
    """Since 1970-01-01 in the values' own calendar, with NAT for missing ones."""
    length: int
    """Of one tick, in nanoseconds."""

    def microseconds(self) -> np.ndarray:
        if self.length == MICROSECOND:
            return self.counts
        return np.where(self.counts == NAT, NAT, (self.counts + 500) // 1000)

    def resolution(self) -> int:
        """The longest time, in nanoseconds, that divides all of them."""
        return int(np.gcd.reduce(self.counts[self.counts != NAT], axis=None)) * self.length


class TimeFacts(NamedTuple):
    """What the choice of an encoding must know of some times."""

    resolution: int = 0
    earliest: int = 0
    """In microseconds, and 1970 at the latest."""

    @classmethod
    def of(cls, microseconds: np.ndarray, resolution: int) -> "TimeFacts":
        return cls(resolution, int(microseconds[microseconds != NAT].min(initial=0)))

    def __or__(self, other: "TimeFacts") -> "TimeFacts":
        resolution = math.gcd(self.resolution, other.resolution)
        return TimeFacts(resolution, min(self.earliest, other.earliest))


def canonical(calendar: str) -> str:
    return _ALIASES.get(calendar.lower(), calendar.lower())


def calendar_of(values: np.ndarray) -> str | None:
    """The calendar of datetime64 or cftime values, and None for anything else."""
    if values.dtype.kind == "M":
        return "proleptic_gregorian"
    first = values.flat[0] if values.dtype == object and values.size else None
    return canonical(first.calendar) if isinstance(first, cftime.datetime) else None


def ticks(values: np.ndarray) -> Ticks:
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
    """The epoch and the length of one unit, in nanoseconds, as xarray reads them."""
    if "since" not in units:
        return 0, NANOSECONDS_IN[units]
    fine = units.strip().lower().startswith("nano")
    sample = xr.Variable("n", np.arange(2), {"units": units, "calendar": calendar})
    with quiet():
        coder = xr.coders.CFDatetimeCoder(
            use_cftime=None if fine or calendar in GREGORIAN else True
        )
        found = ticks(coder.decode(sample).values)
    zero, one = (int(count) * found.length for count in found.counts)
    return zero, one - zero


def cftime_dates(microseconds: ArrayLike, calendar: str) -> Any:
    """The date of each count since 1970, or of a single one."""
    return cftime.num2date(microseconds, _TICKS, calendar)


def describe_step(step: float | np.ndarray, calendar: str | None) -> str:
    """A coordinate value for a message. Times are in microseconds."""
    if calendar is None:
        return str(step)
    return str(cftime_dates(int(step), calendar)).removesuffix(" 00:00:00")
