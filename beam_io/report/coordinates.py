"""This module presents a store's variables, and the coordinates that label their dimensions."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from beam_io.cached import cached_property
from beam_io.engine.layout import ArraySpec
from beam_io.manifest.states import DatasetState
from beam_io.netcdf.cf import times
from beam_io.netcdf.cf.coding import Coding
from beam_io.netcdf.description import base_name
from beam_io.report.charts import AxisScale, label
from beam_io.report.sampling import NotSampled, Sampler, Unreadable, cost
from beam_io.targets.stored import CommittedStore
from beam_io.values import as_text

MOST_STEPS = 2**23
"""The length of the longest coordinate that is read."""


@dataclass(frozen=True)
class Variable:
    """One variable of the store, with the means to decode and describe its stored values."""

    name: str
    dims: tuple[str, ...]
    role: str
    coding: Coding
    array: ArraySpec

    def attr(self, name: str) -> str:
        return str(self.array.attrs.get(name, ""))

    @property
    def title(self) -> str:
        return self.attr("long_name") or self.attr("standard_name").replace("_", " ")

    @property
    def units(self) -> str:
        own = self.attr("units") or str(self.coding.attrs.get("units", ""))
        return "" if self.coding.calendar else own

    @property
    def is_numeric(self) -> bool:
        return self.array.dtype.kind in "biufc"

    @property
    def is_quantity(self) -> bool:
        """Whether its values can be drawn. Text and dates are quoted instead."""
        return self.is_numeric and self.coding.calendar is None

    def numbers(self, raw: np.ndarray) -> np.ndarray:
        """Unpacks stored values to floats, with NaN for missing ones. Times stay in their units."""
        values = self.coding.without_time().decode(raw)
        if self.coding.timed and raw.dtype == np.int64:
            values = np.where(raw == times.NAT, np.nan, values)
        return np.abs(values) if values.dtype.kind == "c" else values.astype(float, copy=False)

    def steps(self, raw: np.ndarray) -> np.ndarray:
        """Returns the same as `numbers`, but with times as microseconds since 1970 in their
        calendar."""
        if (calendar := self.coding.calendar) is None:
            return self.numbers(raw)
        epoch, unit = times.scale(self.coding.attrs["units"], calendar)
        return self.numbers(raw) * (unit / times.MICROSECOND) + epoch / times.MICROSECOND

    def describe(self, raw: np.ndarray) -> str:
        """Formats one stored value for the page."""
        if self.is_numeric:
            value = self.steps(raw).item()
            return label(value, self.coding.calendar) if np.isfinite(value) else "missing"
        value = raw.item()
        return as_text(value) if isinstance(value, bytes | str) else str(value)


@dataclass(frozen=True, eq=False)
class Dimension:
    """One dimension of the store. `raw` has the stored values of its coordinate, if they were
    read."""

    name: str
    size: int
    coordinate: Variable | None = None
    raw: np.ndarray | None = None

    @cached_property
    def steps(self) -> np.ndarray | None:
        """The coordinate's values, if they are numbers that only rise or only fall."""
        if self.coordinate is None or self.raw is None or not self.coordinate.is_numeric:
            return None
        values = self.coordinate.steps(self.raw)
        ordered = (values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all()
        return values if ordered and np.isfinite(values).all() else None

    @property
    def calendar(self) -> str | None:
        return self.coordinate.coding.calendar if self.coordinate and self.has_steps else None

    @property
    def has_steps(self) -> bool:
        return self.steps is not None

    @property
    def units(self) -> str:
        return self.coordinate.units if self.coordinate else ""

    @property
    def title(self) -> str:
        units = self.units if self.has_steps else "position"
        return base_name(self.name) + (f" ({units})" if units else "")

    def places(self, picks: range) -> np.ndarray:
        """Returns where these positions are drawn: at their coordinate's values, or else at their
        numbers."""
        at = np.arange(picks.start, picks.stop, picks.step)
        return at.astype(float) if self.steps is None else self.steps[at]

    def scale(self, picks: range) -> AxisScale:
        places = self.places(picks)
        return AxisScale(places.min(), places.max(), self.calendar)

    def label(self, at: int) -> str:
        """Names one position by its coordinate's value, or else by its number."""
        if self.coordinate is None or self.raw is None:
            return f"position {at:,}"
        return f"{self.coordinate.describe(self.raw[at : at + 1])} {self.units}".strip()


class Dataset:
    """The variables and dimensions of a store made from datasets. Coordinates are read on first
    use."""

    def __init__(self, stored: CommittedStore, sampler: Sampler, warnings: list[str]) -> None:
        self.sampler, self.warnings = sampler, warnings
        state = stored.state
        assert isinstance(state, DatasetState)
        self.variables: Mapping[str, Variable] = {
            name: Variable(
                name, own.dims, own.role, Coding.from_json(own.coding), stored.arrays[own.path]
            )
            for name, own in state.variables.items()
        }
        self.sizes = {
            dim: size
            for v in self.variables.values()
            for dim, size in zip(v.dims, v.array.shape, strict=True)
        }
        self._coordinates = {
            v.dims[0]: v
            for v in self.variables.values()
            if len(v.dims) == 1 and base_name(v.name) == base_name(v.dims[0])
        }
        self.concat = state.concat
        last = self.concat[-1:]
        joined = [dim for dim in state.axes if base_name(dim) in last]
        timed = [d for d in self.sizes if self.is_time(d)]
        self.step_dims = list(dict.fromkeys([*joined, *timed]))
        """The dimensions along which a first, middle and last step can be shown, the likeliest
        first."""
        self._dimensions: dict[str, Dimension] = {}

    def is_time(self, dim: str) -> bool:
        coordinate = self._coordinates.get(dim)
        return "time" in base_name(dim).lower() or bool(coordinate and coordinate.coding.calendar)

    def dimension(self, dim: str) -> Dimension:
        if dim not in self._dimensions:
            coordinate, size = self._coordinates.get(dim), self.sizes[dim]
            raw = self._read(coordinate) if coordinate and 0 < size <= MOST_STEPS else None
            self._dimensions[dim] = Dimension(dim, size, coordinate, raw)
        return self._dimensions[dim]

    def _read(self, coordinate: Variable) -> np.ndarray | None:
        """Reads a coordinate, or returns None if it is too costly or unreadable. The dimension is
        then labelled by position."""
        array = coordinate.array
        if cost(array, [range(array.shape[0])]) > self.sampler.left // 2:
            return None
        try:
            return self.sampler.read(array.path)
        except NotSampled as error:
            self.warnings += [str(error)] * isinstance(error, Unreadable)
            return None
