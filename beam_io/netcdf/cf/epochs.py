"""Rewrites time units, in any spelling that UDUNITS allows, so that all readers agree on them.

xarray reads "2020-02-05 10:08:25 0:00" as midnight, and cftime does so with "2020-02-05 10".
UDUNITS cannot do the parsing for us: it knows one calendar, and turns 30 February into March.
"""

import functools
import re

from beam_io.netcdf.cf import times
from beam_io.netcdf.cf.units import parse_unit

_SPELLED = re.compile(
    r"""\s*(?P<unit>\S.*?)(?:\s+(?P<since>since|after|from|ref)\s+|\s*@\s*)
    (?P<date>[+-]?\d{1,4}-\d\d?(?:-\d\d?)?|\d{4}(?:\d\d){0,2})
    (?:(?:\s+|T)(?P<clock>\d\d?:\d\d?(?::\d\d?(?:\.\d*)?)?|\d{6}\.\d*|\d\d?|\d{4}|\d{6}))?
    (?:\s*(?:Z|UTC|GMT)|(?:\s*(?P<sign>[+-])|\s+)(?P<zone>\d\d?:\d\d?|\d{1,4}))?\s*""",
    re.VERBOSE | re.IGNORECASE,
)
"""Matches every spelling of time units that UDUNITS allows."""
_AGREED = re.compile(
    r""".*\ since\ -?\d{1,4}-\d\d?-\d\d?
    ([ T]\d\d?:\d\d?(:\d\d?(\.\d+)?)?(\ ?(Z|UTC|GMT|[+-](\d\d?(:\d\d)?|\d{4})))?
    |([ T][0:.]+)?(\ ?(Z|UTC|GMT)|[ +]+[0:]+)?)\s*""",
    re.VERBOSE,
)
"""Matches the spellings that all readers take alike: a full clock time, or midnight in UTC."""


@functools.lru_cache(maxsize=1024)
def respelled(units: str) -> str:
    """Returns the same units, rewritten only if they are of time and readers may differ on them."""
    if _AGREED.fullmatch(units) or not (found := _SPELLED.fullmatch(units)):
        return units
    # The other words also shift quantities, as in "K @ 273".
    if (found["since"] or "").lower() != "since":
        unit = parse_unit(found["unit"])
        if unit is None or not unit.is_convertible("s"):
            return units
    date, clock, zone = found["date"], found["clock"] or "0", found["zone"] or "0"
    fields = re.findall(r"^\d{4}|\d\d" if date.isdigit() else r"^[+-]?\d+|\d+", date)
    year, month, day = map(int, [*fields, "1", "1"][:3])
    clock, _, fraction = clock.partition(".")
    hour, minute, second = map(int, [*re.findall(r"\d\d?", clock), "0", "0"][:3])
    zone = zone.zfill(4) if zone.isdigit() and len(zone) == 3 else zone
    hours, minutes = map(int, [*re.findall(r"\d\d?", zone), "0"][:2])
    return (
        f"{found['unit']} since {year:0{4 + (year < 0)}}-{month:02}-{day:02} "
        f"{hour:02}:{minute:02}:{second:02}"
        + (f".{fraction}" if fraction.strip("0") else "")
        + (f" {found['sign'] or '+'}{hours:02}:{minutes:02}" if hours or minutes else "")
    )


def misread(units: str, calendar: str | None) -> bool:
    """Returns whether xarray, left to itself, takes these units for others."""
    if (meant := respelled(units)) == units:
        return False
    try:
        return times.scale(units, calendar or "standard") != times.scale(
            meant, calendar or "standard"
        )
    except (KeyError, ValueError, OverflowError):
        return False
