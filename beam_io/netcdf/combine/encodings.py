"""The rule that chooses a variable's encoding.

An encoding that all files share is kept, and their numbers are copied. Otherwise the values are
stored plainly, in a type that holds every one of them.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from beam_io.engine.combiner import Findings
from beam_io.engine.compression import Compression
from beam_io.errors import InvalidArgument
from beam_io.netcdf.cf import times
from beam_io.netcdf.cf.coding import PACKING, TIME, Coding, plain_text, plain_time
from beam_io.netcdf.cf.epochs import respelled
from beam_io.netcdf.cf.times import TimeFacts
from beam_io.netcdf.combine.chunking import parse_variable_chunks
from beam_io.netcdf.description import Variable
from beam_io.netcdf.options import Encoding
from beam_io.text import did_you_mean

_CODING = ("dtype", *PACKING, *TIME)
_SETTABLE = (*_CODING, "chunks", "compressor", "keepbits")
_SYNONYMS = {"chunksizes": "chunks", "compressors": "compressor"}
_ELSEWHERE = {
    "shards": "Use the shards option, which applies to the whole store.",
    "filters": "No filter is applied here. For BitRound, set 'keepbits'.",
    "zlib": "Set 'compressor'.",
    "complevel": "Set 'compressor'.",
}


def choose_coding(
    name: str, codings: Sequence[Coding], facts: TimeFacts, holes: bool, findings: Findings
) -> Coding:
    """Returns the files' shared encoding, or else a plain one, with a note that says why.

    With `holes`, it must be able to mark missing values.
    """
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
        finer = chosen.lossy and facts.resolution % times.MICROSECOND
        rounded = ", to the nearest microsecond" if finer else ""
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
    """Returns the type that holds the decoded values of all these encodings."""
    types = {coding.decoded for coding in codings}
    if len(types) > 1 and codings[0].timed:
        # Times are cftime objects if any file's are. Otherwise microseconds are used, since they
        # reach further than nanoseconds.
        return "|O" if "|O" in types else f"<{np.dtype(min(types)).kind}8[us]"
    return np.result_type(*sorted(types)).str


def _choose_time(codings: Sequence[Coding], facts: TimeFacts) -> Coding:
    """Returns an encoding whose unit is fine enough for all the files' times."""
    decoded = _common_type(codings)
    calendar = min((coding.calendar for coding in codings), key=str)
    # Only nanoseconds hold finer times, and they reach no further than the years 1678 to 2262.
    finer = facts.resolution % times.MICROSECOND
    if finer and decoded.endswith("[ns]"):
        return plain_time(codings[0].kind, calendar, facts.resolution, decoded)
    chosen = plain_time(
        codings[0].kind, calendar, times.MICROSECOND if finer else facts.resolution, decoded
    )
    return replace(chosen, lossy=bool(finer) or any(coding.is_float for coding in codings))


def one_calendar(calendars: set[str | None], facts: TimeFacts) -> bool:
    """Whether the calendars agree on these times, as the Gregorian ones do after 1582."""
    gregorian = calendars <= set(times.GREGORIAN) and facts.earliest >= times.GREGORIAN_START
    return len(calendars) == 1 or gregorian


def parse_requests(encoding: Encoding) -> Encoding:
    """Returns the `encoding` option in one spelling, checked as far as it can be without files."""
    return {name: _parse_request(f"encoding[{name!r}]", own) for name, own in encoding.items()}


def _parse_request(option: str, given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise InvalidArgument(f"{option} must be a mapping, like {{'dtype': 'f4'}}.")
    request = {_SYNONYMS.get(str(key), str(key)): value for key, value in given.items()}
    if len(request) < len(given):
        twice = next(key for key in _SYNONYMS if {key, _SYNONYMS[key]} <= given.keys())
        raise InvalidArgument(f"{option} sets both {twice!r} and {_SYNONYMS[twice]!r}. Keep one.")
    for key in [key for key in ("chunks", "keepbits", "filters") if request.get(key, 0) is None]:
        del request[key]
    if isinstance(request.get("compressor"), str) and request["compressor"] == "auto":
        del request["compressor"]
    for key in request.keys() - _SETTABLE:
        raise InvalidArgument(
            f"{option} sets {key!r}, which is not one of {', '.join(_SETTABLE)}."
            + (f" {_ELSEWHERE[key]}" if key in _ELSEWHERE else did_you_mean(key, _SETTABLE))
        )
    try:
        numeric = np.dtype(request.get("dtype", "f8")).kind in "biufc"
    except TypeError:
        numeric = False
    if not numeric:
        raise InvalidArgument(f"{option}: {request['dtype']!r} is no numeric type.")
    bits = request.get("keepbits", 0)
    if isinstance(bits, bool) or not isinstance(bits, int | np.integer) or bits < 0:
        raise InvalidArgument(f"{option}: keepbits must be a whole number from 0, not {bits!r}.")
    if "compressor" in request:
        try:
            request["compressor"] = json.loads(Compression.of(request["compressor"]).config)
        except InvalidArgument as error:
            raise InvalidArgument(f"{option}: {error}") from None
    if "chunks" in request:
        request["chunks"] = parse_variable_chunks(request["chunks"], f"{option}['chunks']")
    return request


def check_keepbits(variable: Variable, coding: Coding, keepbits: int, findings: Findings) -> None:
    """Refuses `keepbits` where it cannot apply, and otherwise notes the rounding."""
    dtype, what = np.dtype(coding.dtype), f"keepbits cannot apply to {variable.name!r}"
    if variable.is_index or variable.is_time or coding.timed:
        findings.conflict(f"{what}, since rounding could merge its steps.", "Leave it out.")
    elif dtype.kind != "f":
        findings.conflict(
            f"{what}, which is stored as {'text' if coding.kind == 'text' else dtype}.",
            "Leave it out, or store floats: add 'dtype': 'float32' to its encoding.",
        )
    elif keepbits > (most := np.finfo(dtype).nmant):
        findings.conflict(f"{what}: {dtype} has {most} bits to keep.", f"Give at most {most}.")
    else:
        findings.note(f"{variable.name!r} is rounded to {keepbits} bits of its mantissa.")


def holding_indexes(coding: Coding, size: int) -> Coding:
    """Returns the encoding, or a wider one if it cannot hold every index below `size`."""
    if not coding.encode(np.arange(size))[1].size:
        return coding
    return Coding.of("i8", {} if coding.missing is None else {"_FillValue": np.int64(-1)})


def requested_coding(
    name: str, chosen: Coding, request: Mapping[str, Any], holes: bool, findings: Findings
) -> Coding:
    """Completes the user's encoding from the chosen one. Numbers may round, and times may not."""
    if not (request := {key: value for key, value in request.items() if key in _CODING}):
        return chosen
    if "units" in request:
        request["units"] = respelled(str(request["units"]))
    retyped = "dtype" in request or any(key in request for key in ("scale_factor", "add_offset"))
    dtype = np.dtype(request.pop("dtype", chosen.dtype))
    inherited = {k: v for k, v in chosen.attrs.items() if k not in PACKING or not retyped}
    if "_FillValue" in request:
        inherited.pop("missing_value", None)
    attrs = inherited | request
    problem = _why_unfit(chosen, request)
    if problem is None:
        if chosen.timed:
            coding = Coding.of(dtype, attrs, chosen.decoded)
        else:
            coding = replace(Coding.of(dtype, attrs), lossy=True)
        if not (holes and coding.missing is None):
            findings.note(f"{name!r} is stored as {dtype}, as the encoding option asks.")
            return coding
        problem = "it has no _FillValue for the places that files lack"
    findings.conflict(
        f"The encoding given for {name!r} cannot be used: {problem}.",
        "Correct it, or take the variable out of the encoding option.",
    )
    return chosen


def _why_unfit(chosen: Coding, request: Mapping[str, Any]) -> str | None:
    """Says why the requested encoding does not suit the variable, or returns None if it does."""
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
