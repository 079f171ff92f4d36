"""Parses the labels and ranges of `--sel`, and selects the steps that they name."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr

from beam_io.errors import InvalidArgument, SchemaConflict
from beam_io.netcdf.cf import times
from beam_io.text import listed, unknown_name
from beam_io.values import as_text

_DATE = re.compile(
    r"(\d{4})(?:[-/]?(\d\d?)(?:[-/]?(\d\d?)(?:[T ](\d\d?)(?::?(\d\d)(?::?(\d\d))?)?Z?)?)?)?", re.I
)
_FIELDS = {"year": 9999, "month": 12, "day": 31, "hour": 23, "minute": 59, "second": 59}
_EAST = re.compile(r"degrees?_?e(ast)?", re.IGNORECASE)


@dataclass(frozen=True)
class Labels:
    """What `--sel` gives for one coordinate: a label, a range, or several joined by slashes.

    A slash may also be part of a date or a text, which only the coordinate can tell.
    """

    whole: "_Range | None"
    """The text read as one label or range, if it can be."""
    parts: tuple["_Range", ...]
    """What stands between its slashes, if each of those can be read."""

    @classmethod
    def of(cls, text: str) -> Self:
        parts = [_Range.of(part) for part in text.split("/")] if "/" in text else []
        found = cls(_Range.of(text), tuple(filter(None, parts)) if all(parts) else ())
        if not (found.whole or found.parts):
            raise InvalidArgument(
                f"--sel cannot read {text!r}. Give a label, several like 500/850, or a range like "
                "30:60. With clock times, separate its ends with .., like "
                "2001-03-01T06:00..2001-03-02T18:00."
            )
        return found

    def __str__(self) -> str:
        return str(self.whole or "/".join(map(str, self.parts)))

    def select(
        self, dataset: xr.Dataset, dim: str, source: str
    ) -> tuple[xr.Dataset | None, frozenset[str]]:
        """Returns what the labels name along `dim`, or None, and those of several that it lacks.

        `source` is what messages call the dataset.
        """
        axes = [str(name) for name, v in dataset.coords.items() if v.ndim <= 1]
        if dim not in axes:
            raise SchemaConflict(f"{source}: {unknown_name(dim, axes, 'coordinate', '--sel')}")
        coordinate = dataset[dim]
        is_time = times.calendar_of(np.atleast_1d(coordinate.values)) is not None
        try:
            ranges = self._ranges(coordinate, is_time)
            found = [one.find(coordinate, is_time) for one in ranges]
        except ValueError:
            dates = "dates, like 2001-03-15, with the year first. Give several as 2001-03/2001-06"
            raise InvalidArgument(
                f"--sel {dim}={self} does not fit {dim!r} in {source}, which holds "
                f"{dates if is_time else f'{coordinate.dtype} values'}."
            ) from None
        empty = (str(one) for one, (own, _) in zip(ranges, found, strict=True) if not own.size)
        lacking = frozenset(empty if len(ranges) > 1 else ())
        steps = pd.unique(np.concatenate([own for own, _ in found]))
        if not steps.size:
            return None, lacking
        if not coordinate.dims:
            return dataset, lacking
        turns = np.zeros(coordinate.size)
        for own, shift in reversed(found):
            turns[own] = 0 if shift is None else shift[own]
        if turns.any():
            dataset = _shift_longitude(dataset, dim, turns)
        if is_time:
            # The order of times must not depend on how the archive is cut into files.
            return dataset.isel({coordinate.dims[0]: np.sort(steps)}), lacking
        # As in xarray, a single label takes its dimension away.
        single = len(ranges) == 1 and ranges[0].last is None and steps.size == 1
        return dataset.isel({coordinate.dims[0]: steps[0] if single else steps}), lacking

    def _ranges(self, coordinate: xr.DataArray, is_time: bool) -> tuple["_Range", ...]:
        """Returns the parts, unless the slashes belong to one date, or to a text of its own."""
        if not (self.whole and self.parts):
            return (self.whole,) if self.whole else self.parts
        if is_time:
            ends = (end for part in self.parts for end in (part.first, part.last) if end)
            several = all(_DATE.fullmatch(end) for end in ends)
        else:
            is_text = coordinate.dtype.kind not in "iufm"
            several = not (is_text and str(self.whole) in _texts(coordinate))
        return self.parts if several else (self.whole,)


@dataclass(frozen=True)
class _Range:
    """One label, or an inclusive range, as the user typed it. An empty end is open."""

    first: str
    last: str | None = None

    @classmethod
    def of(cls, text: str) -> Self | None:
        """Parses "30", "30:60" or "30..60". The colons of a clock time do not make a range."""
        text = text.strip()
        ends = text.split("..") if ".." in text or _DATE.fullmatch(text) else text.split(":")
        return None if len(ends) > 2 or not any(ends) else cls(*(end.strip() for end in ends))

    def __str__(self) -> str:
        return self.first if self.last is None else f"{self.first}..{self.last}"

    def find(self, coordinate: xr.DataArray, is_time: bool) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns what `_numbers` does, for any coordinate. A misfit raises ValueError."""
        values, ends = np.atleast_1d(coordinate.values), (self.first, self._end)
        if is_time:
            return self._between(_as_digits(coordinate), *map(_date, ends, (0, 99))), None
        if values.dtype.kind in "iuf":
            return self._numbers(values, is_longitude(str(coordinate.name), coordinate.attrs))
        if values.dtype.kind == "m":
            spans = (pd.Timedelta(end).to_numpy() if end else None for end in ends)
            return self._between(values, *spans), None
        return self._between(_texts(coordinate), *(end or None for end in ends)), None

    @property
    def _end(self) -> str:
        return self.first if self.last is None else self.last

    @staticmethod
    def _between(values: np.ndarray, low: object, high: object) -> np.ndarray:
        """Returns the positions of the values from `low` to `high` inclusive.

        None is an open end.
        """
        inside = np.ones(values.shape, bool)
        if low is not None:
            inside &= values >= low
        if high is not None:
            inside &= values <= high
        return np.flatnonzero(inside)

    def _numbers(self, values: np.ndarray, longitude: bool) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns the positions of the numbers in the range, allowing for the rounding of floats.

        If longitudes must move into the range, it also returns how many times 360 to add to each.
        """
        low, high = float(self.first or "-inf"), float(self._end or "inf")
        longitude = longitude and bool(self.first and self._end)
        if low > high:
            low, high = (low, high + 360) if longitude else (high, low)
        # A label is typed in decimal, and the coordinate holds the nearest float.
        ends = [abs(end) for end in (low, high) if np.isfinite(end)]
        slack = 0.0
        if values.dtype.kind == "f":
            slack = 2 * float(np.finfo(values.dtype).eps) * max([*ends, 360 * longitude])
        exact = values.astype(np.float64)
        steps = self._between(exact, low - slack, high + slack)
        if not longitude:
            return steps, None
        turns = np.ceil((low - slack - exact) / 360)
        turns[steps] = 0
        moved = self._between(exact + 360 * turns, low - slack, high + slack)
        if not turns[moved].any():
            return steps, None
        # Of a meridian that the grid has twice, as 0 and 360, the one that need not move is kept.
        moved = moved[np.argsort(np.abs(turns[moved]), kind="stable")]
        _, distinct = np.unique(np.round((exact + 360 * turns)[moved], 4), return_index=True)
        return moved[distinct], turns


def _texts(coordinate: xr.DataArray) -> np.ndarray:
    return np.array([as_text(text).strip() for text in coordinate.values.ravel().tolist()], object)


def _date(text: str, padding: int) -> int | None:
    """Returns a date as the number YYYYMMDDhhmmss, which compares alike in every calendar.

    `padding` fills the fields that are not given: 0 for the start of a period, and 99 for its end.
    """
    if not text:
        return None
    if (found := _DATE.fullmatch(text)) is None:
        raise ValueError(text)
    given = [int(part) for part in found.groups() if part is not None]
    if any(n > most for n, most in zip(given, _FIELDS.values(), strict=False)) or 0 in given[1:3]:
        raise ValueError(text)
    return int("".join(f"{n:02}" for n in [*given, *[padding] * (len(_FIELDS) - len(given))]))


def _as_digits(coordinate: xr.DataArray) -> np.ndarray:
    """Returns times as numbers like those of `_date`.

    A missing one is NaN, which is in no range.
    """
    digits = np.zeros(coordinate.size)
    for name in _FIELDS:
        digits = 100 * digits + getattr(coordinate.dt, name).values
    return digits


def is_longitude(name: str, attrs: Mapping[str, object]) -> bool:
    named = {name.lower(), str(attrs.get("standard_name"))}
    return bool(_EAST.fullmatch(str(attrs.get("units"))) or named & {"lon", "longitude"})


def _shift_longitude(dataset: xr.Dataset, name: str, turns: np.ndarray) -> xr.Dataset:
    """Returns the dataset with `turns` times 360 added to the longitude and to its bounds."""
    variable = dataset.variables[name]
    bounds = variable.attrs.get("bounds", variable.encoding.get("bounds"))
    dataset = dataset.copy()
    for own in {name, bounds} & dataset.variables.keys():
        old = dataset.variables[own].to_base_variable()
        shift = xr.Variable(variable.dims, (360 * turns).astype(np.result_type(old.dtype, "i2")))
        new = old + shift
        new.attrs, new.encoding = old.attrs, old.encoding
        dataset[own] = new
    return dataset


@dataclass(frozen=True)
class CoordinateEnds:
    """The lowest and the highest label of a coordinate, for a message."""

    ends: tuple[tuple[float | str, str], ...]
    """Each end as a key to sort by, and its text."""

    @classmethod
    def of(cls, coordinate: xr.DataArray) -> Self:
        values = np.atleast_1d(coordinate.values)
        values = values[~pd.isna(values)]
        if (calendar := times.calendar_of(values)) and values.size:
            ticks = times.ticks(values).microseconds()
            return cls(
                tuple(
                    (int(t), times.describe_step(t, calendar)) for t in (ticks.min(), ticks.max())
                )
            )
        ends = np.sort(values)[[0, -1]] if values.size else values
        return cls(
            tuple(
                (end.item() if values.dtype.kind in "iuf" else str(end), str(end)) for end in ends
            )
        )

    @classmethod
    def over(cls, many: Iterable[Self]) -> Self:
        """Returns the ends of several files' coordinates taken together."""
        ends = sorted(end for own in many for end in own.ends)
        return cls((*ends[:1], *ends[-1:]))

    def __str__(self) -> str:
        if len(set(self.ends)) < 2:
            return f"has only {listed(text for _, text in self.ends)}" if self.ends else "is empty"
        return f"runs from {self.ends[0][1]} to {self.ends[1][1]}"
