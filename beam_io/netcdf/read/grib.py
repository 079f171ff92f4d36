"""Opens GRIB files through cfgrib, and accounts for every message.

cfgrib skips a message that it cannot read and a variable that does not fit beside the others, and
of several messages for one place it keeps one. So the messages are listed first, and a file is
refused unless each is in the dataset or was left out by the user.
"""

import collections
import json
import math
import os
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
import xarray as xr

from beam_io.engine.layout import Note
from beam_io.errors import SchemaConflict, UnreadableFile
from beam_io.netcdf.description import GRIB_PARAMETER, GRIB_STATISTIC
from beam_io.netcdf.read.other_backends import check_installed, local_copy, open_with_engine
from beam_io.storage.source import Source
from beam_io.text import KiB, bulleted, count, listed
from beam_io.values import digest

if TYPE_CHECKING:
    import cfgrib

_OF_DATASET = ("edition", "centre", "subCentre")
"""The keys of which cfgrib demands one value throughout a dataset."""
_OF_VARIABLE = (
    *("typeOfLevel", "stepType", "paramId", "dataType", "gridType", "numberOfPoints"),
    *("stepUnits", "uvRelativeToGrid"),
)
"""The keys of which cfgrib demands one value throughout a variable."""
_UNSEEN = (
    *("startStep", "topLevel", "bottomLevel", *GRIB_STATISTIC),
    *("productDefinitionTemplateNumber", "md5GridSection", "offset"),
)
"""The keys that may tell apart messages that cfgrib takes for one, the most telling first."""
_KEYS = (*_OF_DATASET, *_OF_VARIABLE, *GRIB_PARAMETER, *_UNSEEN)
_SECTIONS = re.compile(rb"\x01(\x02?\x03?\x04\x05\x06\x07)+")
"""The orders in which the numbered sections of a GRIB 2 message may come."""
_TEXT = re.compile(rb"[\0-\x04\t\r\n -~]*")
_MOST_PADDING = 32 * KiB
_MOST_FRAMING = 64
"""The most bytes between messages that are neither text nor zeros, as Fortran's record markers."""

_Filter = dict[str, Any]


@dataclass(frozen=True)
class _Message:
    """One field of a GRIB file, without its values."""

    name: str
    """The name of the variable that cfgrib puts it in."""
    keys: Mapping[str, Any]
    place: tuple[Hashable, ...]
    """Its position in that variable: its ensemble member, level and times."""
    grid: str
    """A digest of its grid, or "" if all the messages have the same grid section."""
    content: str
    """A digest of its bytes."""

    @property
    def quantity(self) -> dict[str, Any]:
        """The keys that say what it holds, beyond those that cfgrib makes attributes."""
        keys = (*(() if self.keys["paramId"] else GRIB_PARAMETER), *GRIB_STATISTIC)
        return {key: self.keys[key] for key in keys if self.keys[key] != "undef"}

    @property
    def variable(self) -> Hashable:
        """A value that is equal for all messages that can form one variable."""
        shared = (self.keys[key] for key in (*_OF_DATASET, *_OF_VARIABLE))
        return self.grid, *shared, *self.quantity.items()


def open_grib(
    source: Source, kwargs: Mapping[str, Any], drop: Collection[str]
) -> tuple[xr.Dataset, tuple[Note, ...]]:
    """Returns the file's dataset, and warnings about places in it that no message fills.

    If any wanted message would be lost, it refuses the file and lists filters that do work.
    """
    check_installed("cfgrib", source, "beam-io's grib extra")
    options = {**kwargs, **kwargs.get("backend_kwargs", {})}
    options = {key: options[key] for key in options.keys() - {"backend_kwargs", "group"}}
    # cfgrib would otherwise write an index beside the file, and log what is refused here.
    options |= {"engine": "cfgrib", "indexpath": "", "errors": "ignore"}
    chosen = dict(options.get("filter_by_keys") or {})
    with local_copy(source) as path:
        selected = _read_messages(path, source.name, chosen, options)
    if not selected:
        raise SchemaConflict(
            f"No message of {source.name} matches filter_by_keys={chosen}.\n"
            "Correct the filter, or take the file off the list."
        )
    wanted = [message for message in selected if message.name not in drop]
    attempts = [chosen]
    if len(wanted) < len(selected):
        # cfgrib drops variables only after they have pushed others out.
        attempts.append(chosen | {"paramId": sorted({m.keys["paramId"] for m in wanted})})
    variables = _grouped(wanted, lambda message: message.name)
    lost = [name for name, own in variables.items() if _clash(own)]
    for attempt in () if lost else attempts:
        try:
            dataset = open_with_engine(source, options | {"filter_by_keys": attempt}, drop)
        except UnreadableFile:
            if attempt is attempts[-1] and len(_filters(wanted)) < 2:
                raise
            lost = list(variables)
            continue
        if not (lost := [name for name in variables if name not in dataset.data_vars]):
            # It has the time of opening and the path of the copy.
            dataset.attrs.pop("history", None)
            for name, (first, *_) in variables.items():
                dataset[name].attrs |= {f"GRIB_{key}": v for key, v in first.quantity.items()}
            return dataset, tuple(_holes(variables))
    raise SchemaConflict(_refusal(source.name, wanted, lost, chosen))


def _read_messages(
    path: str, name: str, chosen: _Filter, options: Mapping[str, Any]
) -> list[_Message]:
    """Lists the messages that pass the filter `chosen`, one for each field that a message holds."""
    import cfgrib
    import eccodes

    encoded = options.get("encode_cf", ("parameter", "time"))
    cf_names, timed = "parameter" in encoded, "time" in encoded
    clock = options.get("time_dims", ("time", "step"))
    axes = ["number", "level:float", "directionNumber", "frequencyNumber"]
    axes += clock if timed else ("dataDate", "dataTime", "endStep")
    sections: dict[str, cfgrib.Message] = {}
    found = []
    try:
        unread = _count_fields(path)
        for _, message in cfgrib.FileStream(path, errors="raise").items():
            unread -= 1
            if not all(_matches(_get(message, key), value) for key, value in chosen.items()):
                continue
            keys = {key: _get(message, key) for key in (*_KEYS, "shortName")}
            if eccodes.codes_get_size(message.codes_id, "values") != keys["numberOfPoints"]:
                raise ValueError(f"the values at byte {keys['offset']:,.0f} do not fit their grid")
            sections.setdefault(section := keys["md5GridSection"], message)
            variable = _get(message, "cfVarName") if cf_names else "undef"
            variable = keys["shortName"] if variable in ("undef", "unknown") else variable
            place = tuple(_get(message, key) for key in axes)
            content = digest(eccodes.codes_get_message(message.codes_id))
            found.append(_Message(variable, keys, place, section, content))
        if unread:
            raise ValueError("ecCodes passes over some of its messages")
        grids = {key: _grid(one) or key for key, one in sections.items() if len(sections) > 1}
    except (eccodes.GribInternalError, EOFError, KeyError, ValueError) as error:
        state = "truncated" if isinstance(error, eccodes.PrematureEndOfFileError) else "damaged"
        raise UnreadableFile(
            f"{name} is {state} ({error}).\nFetch or write the file again, or take it off the list."
        ) from None
    return [replace(message, grid=grids.get(message.grid, "")) for message in found]


def _count_fields(path: str) -> int:
    """Counts the file's fields, checking the framing of each message on the way.

    ecCodes trusts the framing, and may crash where it is damaged.
    """
    import eccodes

    eccodes.codes_grib_multi_support_off()
    spans = list(eccodes.codes_extract_offsets_sizes(path, eccodes.CODES_PRODUCT_GRIB))
    with open(path, "rb") as file:
        _check_between(file, spans)
        return sum(_fields_in(file, start, size) for start, size in spans)


def _fields_in(file: BinaryIO, start: int, size: int) -> int:
    """Counts the fields of one message, and raises ValueError if its sections do not add up.

    A GRIB 2 message is a chain of numbered sections, and each section 7 ends a field.
    """
    file.seek(start)
    if file.read(8)[7] != 2:
        return 1
    at, end, numbers = start + 16, start + size - 4, b""
    while at < end:
        file.seek(at)
        head = file.read(5)
        at, numbers = at + max(int.from_bytes(head[:4]), 5), numbers + head[4:]
    if at != end or not _SECTIONS.fullmatch(numbers):
        raise ValueError(f"the sections of the message at byte {start:,} do not add up")
    return numbers.count(7)


def _check_between(file: BinaryIO, spans: Sequence[tuple[int, int]]) -> None:
    """Raises ValueError if the bytes between messages look like the remains of another.

    ecCodes passes over a message that has lost its first bytes, as it does over padding.
    """
    ends = [0, *(start + size for start, size in spans)]
    starts = [*(start for start, _ in spans), file.seek(0, os.SEEK_END)]
    for end, start in zip(ends, starts, strict=True):
        file.seek(end)
        gap = file.read(min(start - end, _MOST_PADDING + 1))
        binary = b"" if _TEXT.fullmatch(gap) else gap.strip(b"\0")
        remains = len(binary) > _MOST_FRAMING or b"7777" in binary
        begun = gap.lstrip(b"\0") in (b"G", b"GR", b"GRI") or b"GRIB" in gap[-8:]
        if len(gap) > _MOST_PADDING or remains or begun:
            raise ValueError(f"bytes {end:,} to {start:,} are no whole message")


def _get(message: "cfgrib.Message", key: str) -> Any:
    """Returns a key's value as cfgrib sees it, or "undef" if the message has none."""
    import cfgrib
    import eccodes

    computed = cfgrib.COMPUTED_KEYS.get(key)
    try:
        value = computed[0](message) if computed else message[key]
    except (eccodes.GribInternalError, KeyError, TypeError, ValueError):
        value = None
    if isinstance(value, np.ndarray | list):
        return tuple(value)
    return "undef" if value is None else value


def _matches(value: object, wanted: object) -> bool:
    return value in wanted if isinstance(wanted, list | tuple) else value == wanted


def _grid(message: "cfgrib.Message") -> str | None:
    """Returns a digest of where a message's points lie, as one grid has many notations."""
    import eccodes

    try:
        return digest(*(np.round(message[key], 5) + 0.0 for key in ("latitudes", "longitudes")))
    except (eccodes.GribInternalError, KeyError):
        return None


def _grouped(
    messages: Iterable[_Message], by: Callable[[_Message], Hashable]
) -> dict[Any, list[_Message]]:
    groups = collections.defaultdict(list)
    for message in messages:
        groups[by(message)].append(message)
    return groups


def _clash(messages: Sequence[_Message]) -> tuple[_Message, _Message] | None:
    """Returns two messages that cannot be in one variable, if there are any. Exact copies can."""
    places: dict[Hashable, _Message] = {}
    for message in messages:
        if message.variable != messages[0].variable:
            return messages[0], message
    for message in messages:
        if (other := places.setdefault(message.place, message)).content != message.content:
            return other, message
    return None


def _axes(messages: Sequence[_Message]) -> tuple[frozenset[Hashable], ...]:
    """Returns the distinct members, levels and times of the messages, as one set for each axis."""
    return tuple(map(frozenset, zip(*(message.place for message in messages), strict=True)))


def _holes(variables: Mapping[str, Sequence[_Message]]) -> Iterator[Note]:
    """Yields a warning for each variable whose messages leave some of its places empty."""
    for name, own in variables.items():
        if len({message.place for message in own}) < math.prod(map(len, _axes(own))):
            text = f"{name!r} has missing values for members, steps or levels that have no message."
            yield Note(text, warning=True)


def _filters(messages: Sequence[_Message]) -> list[_Filter]:
    """Returns `filter_by_keys` values that each give a whole dataset, and together all fields."""

    def parts(own: list[_Message], chosen: _Filter) -> Iterator[tuple[_Filter, list[_Message]]]:
        """Splits the messages by the first key in which two clash, until none do."""
        a, b = _clash(own) or (own[0], own[0])
        if (key := next((key for key in _KEYS if a.keys[key] != b.keys[key]), None)) is None:
            yield chosen, own
            return
        for value, some in _grouped(own, lambda message: message.keys[key]).items():
            yield from parts(some, chosen | {key: value})

    datasets: dict[Hashable, _Filter] = {}
    kinds = _grouped(messages, lambda m: (m.keys["shortName"], m.keys["typeOfLevel"]))
    for (name, level), own in kinds.items():
        for chosen, some in parts(own, {"typeOfLevel": level}):
            shared = (some[0].keys[key] for key in _OF_DATASET)
            alike = (*chosen.items(), *shared, some[0].grid, _axes(some))
            datasets.setdefault(alike, chosen | {"shortName": []})["shortName"].append(name)
    return list(datasets.values())


def _refusal(name: str, wanted: Sequence[_Message], lost: Sequence[str], chosen: _Filter) -> str:
    filters = [json.dumps({"filter_by_keys": chosen | own}) for own in _filters(wanted)]
    return (
        f"The {count(len(wanted), 'message')} of {name} do not make one dataset, and some of "
        f"{listed(map(repr, lost))} would be lost.\nWrite one store for each of these values of "
        "open_kwargs (xarray_open_kwargs in a recipe). On the command line, put it in single "
        f"quotes after --open-kwargs:\n{bulleted(filters, 100)}"
    )
