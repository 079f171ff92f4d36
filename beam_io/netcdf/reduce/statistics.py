"""The arithmetic of a reduction: partial results, how they merge, and what they finally give."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from beam_io.cached import cached_property
from beam_io.engine import grid
from beam_io.engine.grid import Shape
from beam_io.netcdf.cf import times
from beam_io.netcdf.reduce.request import How

Term = Literal["count", "sum", "squares", "exact", "min", "max"]
"""One array of a partial result. "squares" sums the squared deviations from the mean, and "exact"
is the sum of integers as an integer."""
Tally = dict[Term, np.ndarray]
"""What some steps contribute to the statistics of each cell."""

_AT_ONCE = 2**18
"""The number of values that are worked on at once, so that temporaries stay in the cache."""


@dataclass(frozen=True)
class Statistics:
    """Computes some statistics of values of one type, and skips missing values as xarray does.

    Times and durations count as microseconds in floats.
    """

    hows: tuple[How, ...]
    dtype: np.dtype
    has_empty_groups: bool = False
    """Whether some group has no step. Its results are missing, so all must have a type for that."""

    @cached_property
    def terms(self) -> dict[Term, np.dtype]:
        """The arrays of a partial result, with their types."""
        own = np.dtype("f8") if self.dtype.kind in "Mm" else self.dtype
        needs: dict[How, tuple[Term, ...]] = {
            "count": ("count",),
            "mean": ("count", "sum"),
            "std": ("count", "sum", "squares"),
            "sum": ("sum",) if own.kind == "f" else ("exact",),
            "min": ("min",),
            "max": ("max",),
        }
        types = {"count": "i8", "sum": "f8", "squares": "f8"}
        types["exact"] = "u8" if own.kind == "u" else "i8"
        return {term: np.dtype(types.get(term, own)) for how in self.hows for term in needs[how]}

    @property
    def cell_bytes(self) -> int:
        return sum(dtype.itemsize for dtype in self.terms.values())

    def result_type(self, how: How) -> np.dtype:
        """Returns the type that xarray gives the statistic."""
        dtype: np.dtype
        if how == "count":
            dtype = np.dtype("i8")
        elif self.dtype.kind in "fMm" or how in ("min", "max"):
            dtype = self.dtype
        else:
            dtype = self.terms["exact"] if how == "sum" else np.dtype("f8")
        if self.has_empty_groups and dtype.kind in "biu":
            return np.dtype("f4" if dtype.itemsize <= 2 else "f8")
        return dtype

    def of_nothing(self, shape: Shape) -> Tally:
        """Returns the partial result of no steps, which changes none that it is merged with."""
        return {
            term: np.full(shape, _extreme(term, dtype), dtype)
            if term in ("min", "max")
            else np.zeros(shape, dtype)
            for term, dtype in self.terms.items()
        }

    def add(self, total: Tally, steps: np.ndarray) -> None:
        """Adds decoded values, whose first axis runs along the steps, to `total` in place."""
        with np.errstate(all="ignore"):
            for region in grid.bounded(grid.whole(steps.shape[1:]), max(_AT_ONCE // len(steps), 1)):
                cells = grid.slices(region)
                part = self._of(_as_numbers(steps[(slice(None), *cells)]))
                _merge({term: array[cells] for term, array in total.items()}, part)

    def merge(self, total: Tally, arrays: Sequence[np.ndarray]) -> None:
        """Adds another partial result, given as its arrays in order, to `total` in place."""
        with np.errstate(all="ignore"):
            _merge(total, dict(zip(self.terms, arrays, strict=True)))

    def _of(self, values: np.ndarray) -> Tally:
        """Returns the partial result of a few steps."""
        terms, found = self.terms, Tally()
        if "min" in terms:
            found["min"] = np.fmin.reduce(values)
        if "max" in terms:
            found["max"] = np.fmax.reduce(values)
        if "exact" in terms:
            found["exact"] = np.add.reduce(values, dtype=terms["exact"])
        if "count" not in terms and "sum" not in terms:
            return found
        found["count"], found["sum"] = np.asarray(len(values)), np.add.reduce(values, dtype="f8")
        absent = np.isnan(values) if np.isnan(found["sum"]).any() else None
        if absent is not None:
            found["count"] = len(values) - absent.sum(0, "i4")
            found["sum"] = np.add.reduce(np.where(absent, 0, values), dtype="f8")
        if "squares" in terms:
            apart = values.astype("f8")
            apart -= found["sum"] / found["count"]
            if absent is not None:
                np.copyto(apart, 0, where=absent)
            found["squares"] = np.add.reduce(np.square(apart, out=apart))
        return found

    def result(self, total: Tally, how: How) -> np.ndarray:
        """Returns one statistic of all the steps that were added to `total`."""
        dtype = self.result_type(how)
        with np.errstate(all="ignore"):
            if how == "mean":
                values = total["sum"] / total["count"]
            elif how == "std":
                values = np.sqrt(total["squares"] / total["count"])
            else:
                values = total["exact" if how == "sum" and "exact" in total else how]
            if dtype.kind in "Mm":
                ticks = np.where(np.isnan(values), times.NAT, np.rint(values).astype("i8"))
                values = ticks.view(f"{dtype.kind}8[us]")
            return np.asarray(values).astype(dtype)


def _extreme(term: Term, dtype: np.dtype) -> float:
    """Returns the value that loses to any other as the "min" or the "max"."""
    if dtype.kind == "f":
        return np.nan
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return high if term == "min" else low


def _as_numbers(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind not in "Mm":
        return values
    ticks = times.ticks(values).microseconds()
    return np.where(ticks == times.NAT, np.nan, ticks)


def _merge(total: Tally, other: Tally) -> None:
    """Adds one partial result to another in place.

    Deviations merge by the formula of Chan, Golub and LeVeque, which subtracts no large squares.
    """
    if "squares" in total:
        had, more = total["count"], other["count"]
        apart = other["sum"] / more - total["sum"] / had
        weight = had * (more / (had + more))
        total["squares"] += np.where(weight > 0, apart * apart * weight, 0)
    for term, array in total.items():
        combine = np.fmin if term == "min" else np.fmax if term == "max" else np.add
        combine(array, other[term], out=array)
