"""The rule that chooses a variable's encoding.

An encoding that all files share is kept, and their numbers are copied. Otherwise the values are
stored plainly, in a type that holds every one of them.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from beam_io.errors import InvalidArgument
from beam_io.planning.layout import Findings
from beam_io.planning.netcdf import times
from beam_io.planning.netcdf.coding import PACKING, TIME, Coding, plain_text, plain_time
from beam_io.text import did_you_mean

_SETTABLE = ("dtype", *PACKING, *TIME)
_ELSEWHERE = {
    "chunks": "chunks",
    "chunksizes": "chunks",
    "shards": "shards",
    "compressor": "compressor",
    "compressors": "compressor",
}


@dataclass(frozen=True)
class TimeFacts:
    resolution: int = 0
    earliest: int = 0

    def __or__(self, other: "TimeFacts") -> "TimeFacts":
        return TimeFacts(
            math.gcd(self.resolution, other.resolution), min(self.earliest, other.earliest)
        )


def choose_coding(
    name: str, codings: Sequence[Coding], facts: TimeFacts, holes: bool, findings: Findings
) -> Coding:
    first = codings[0]
    alike = all(coding.stores_like(first) for coding in codings)
    if alike and not (holes and first.missing is None):
        return replace(first, decoded=_common_type(codings))
    why = "files lack it in places" if alike else "its encoding differs between files"
    if first.kind == "text":
        wide = any(coding.dtype == "|O" for coding in codings)
        width = None if wide else max(np.dtype(coding.dtype).itemsize for coding in codings)
        if wide and any(coding.dtype != "|O" for coding in codings):
            findings.note(f"{name!r} is stored as Unicode text, as some files hold it as bytes.")
        return plain_text(width, holes or any(coding.missing is not None for coding in codings))
    if first.timed:
        chosen = _choose_time(codings, facts)
        rounded = ", to the nearest microsecond" if chosen.lossy else ""
        findings.note(f"{name!r} is stored as {chosen.attrs['units']}{rounded}, as {why}.")
        return chosen
    dtype = np.dtype(_common_type(codings))
    if holes and dtype.kind in "biu":
        dtype = np.result_type(dtype, np.float32)
    if any(coding.packed for coding in codings):
        findings.note(f"{name!r} is unpacked to {dtype}, as {why}.")
    elif any(coding.dtype != dtype.str for coding in codings):
        findings.note(f"{name!r} is widened to {dtype}, as {why}.")
    elif any(coding.missing is not None and not np.isnan(coding.missing) for coding in codings):
        findings.note(f"{name!r} marks missing values with NaN, as {why}.")
    return Coding.of(dtype, {"_FillValue": dtype.type(np.nan)} if dtype.kind == "f" else {})


def _common_type(codings: Sequence[Coding]) -> str:
    types = {coding.decoded for coding in codings}
    if len(types) > 1 and codings[0].timed:
        return "|O" if "|O" in types else f"<{np.dtype(min(types)).kind}8[us]"
    return np.result_type(*sorted(types)).str


def _choose_time(codings: Sequence[Coding], facts: TimeFacts) -> Coding:
    decoded = _common_type(codings)
    calendar = min((coding.calendar for coding in codings), key=str)
    # Only nanoseconds hold finer times, and they reach no further than the years 1678 to 2262.
    if facts.resolution % times.MICROSECOND and not decoded.endswith("[ns]"):
        return replace(
            plain_time(codings[0].kind, calendar, times.MICROSECOND, decoded), lossy=True
        )
    return plain_time(codings[0].kind, calendar, facts.resolution, decoded)


def one_calendar(calendars: set[str | None], facts: TimeFacts) -> bool:
    gregorian = calendars <= set(times.GREGORIAN) and facts.earliest >= times.GREGORIAN_START
    return len(calendars) == 1 or gregorian


def check_requests(encoding: Mapping[str, Mapping[str, Any]]) -> None:
    """The `encoding` option, as far as it can be checked without the files."""
    for name, request in encoding.items():
        if not isinstance(request, Mapping):
            raise InvalidArgument(f"encoding[{name!r}] must be a mapping, like {{'dtype': 'f4'}}.")
        for key in request:
            if key in _ELSEWHERE:
                raise InvalidArgument(
                    f"encoding[{name!r}] sets {key!r}, which applies to the whole store here. "
                    f"Use the {_ELSEWHERE[key]} option."
                )
            if key not in _SETTABLE:
                raise InvalidArgument(
                    f"encoding[{name!r}] sets {key!r}, which is not one of {', '.join(_SETTABLE)}."
                    + did_you_mean(key, _SETTABLE)
                )
        try:
            numeric = np.dtype(request.get("dtype", "f8")).kind in "biufc"
        except TypeError:
            numeric = False
        if not numeric:
            raise InvalidArgument(f"encoding[{name!r}]: {request['dtype']!r} is no numeric type.")


def requested_coding(
    name: str, chosen: Coding, request: Mapping[str, Any], holes: bool, findings: Findings
) -> Coding:
    """The user's encoding, completed from the chosen one. Numbers may round; times may not."""
    request = dict(request)
    retyped = "dtype" in request or any(key in request for key in ("scale_factor", "add_offset"))
    dtype = np.dtype(request.pop("dtype", chosen.dtype))
    inherited = {k: v for k, v in chosen.attrs.items() if k not in PACKING or not retyped}
    if "_FillValue" in request:
        inherited.pop("missing_value", None)
    attrs = inherited | request
    problem = _unfit(chosen, request)
    if problem is None:
        if chosen.timed:
            coding = Coding.of(dtype, attrs, chosen.decoded)
        else:
            coding = replace(Coding.of(dtype, attrs), lossy=True)
        if not (holes and coding.missing is None):
            findings.note(f"{name!r} is stored as {dtype}, as the encoding option asks.")
            return coding
        problem = "it has no _FillValue for the places that files lack"
    findings.conflict(f"The encoding given for {name!r} cannot be used: {problem}.", "Change it.")
    return chosen


def _unfit(chosen: Coding, request: Mapping[str, Any]) -> str | None:
    if chosen.kind == "text":
        return "the variable holds text"
    if not chosen.timed:
        return "the variable holds no decoded times" if set(request) & set(TIME) else None
    calendar = times.canonical(request.get("calendar", chosen.calendar or ""))
    if chosen.calendar and not one_calendar({calendar, chosen.calendar}, TimeFacts()):
        return f"the files use the {chosen.calendar} calendar"
    try:
        times.scale(request.get("units", chosen.attrs["units"]), calendar)
    except (KeyError, ValueError):
        return f"{request['units']!r} are no units of time"
    return None
