"""What the planner asks about values that it cannot see, and the answers."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import xxhash

from beam_io.planning import grid
from beam_io.planning.grid import Region
from beam_io.planning.inputs import Intern
from beam_io.planning.netcdf import times
from beam_io.planning.netcdf.coding import Coding
from beam_io.planning.values import Values, as_text


@dataclass(frozen=True)
class Question:
    along: str | None = None
    """Give one digest per step of this dimension, rather than one for the variable."""
    grid: bool = False
    """Also give the values, which may differ by rounding."""
    fits: Coding | None = None
    """Refuse values that this coding cannot hold."""
    as_numbers: bool = False
    """Leave times undecoded."""


@dataclass(frozen=True)
class Fingerprint:
    name: str
    region: Region
    start: int
    """The step of the first digest."""
    digests: Values
    values: Values | None = None
    resolution: int = 0
    earliest: int = 0


@dataclass(frozen=True)
class Answers:
    """The fingerprints of some of one input's blocks."""

    input_id: str
    fingerprints: tuple[Fingerprint, ...]

    def shared(self, intern: Intern) -> Self:
        return replace(self, fingerprints=intern(tuple(map(intern, self.fingerprints))))


def comparable(values: np.ndarray, coding: Coding) -> np.ndarray:
    """Decoded values in a form that does not depend on their encoding."""
    if coding.timed:
        return times.ticks(values).microseconds()
    if coding.kind == "text":
        texts = [as_text(v) if isinstance(v, str | bytes) else "" for v in values.ravel().tolist()]
        return np.array(texts, object).reshape(values.shape)
    return values


def fingerprint(
    name: str,
    dims: tuple[str, ...],
    region: Region,
    values: np.ndarray,
    coding: Coding,
    asked: Question,
) -> Fingerprint:
    steps = comparable(values, coding)
    start = region[dims.index(asked.along)][0] if asked.along in dims else 0
    found = Fingerprint(name, region, start, Values.of(digests(steps, dims, region, asked.along)))
    if asked.grid:
        found = replace(found, values=Values.of(steps, compress=True))
    if coding.timed:
        earliest = int(steps[steps != times.NAT].min(initial=0))
        found = replace(found, resolution=times.ticks(values).resolution(), earliest=earliest)
    return found


def digests(
    values: np.ndarray, dims: tuple[str, ...], region: Region, along: str | None
) -> np.ndarray:
    """Sums of a hash of each value and its position, one per step of `along`.

    Being sums, they add up over blocks however a variable was cut, and in any dimension order.
    """
    position = np.zeros((1,) * len(dims), np.uint64)
    for axis, (dim, (start, stop)) in enumerate(zip(dims, region, strict=True)):
        if dim != along:
            salt = np.uint64(xxhash.xxh3_64_intdigest(f"{dim}{dims[:axis].count(dim)}".encode()))
            place = _mix(np.arange(start, stop, dtype=np.uint64) + salt)
            position = position + place.reshape([-1 if a == axis else 1 for a in range(len(dims))])
    hashes = _mix(np.atleast_1d(_bits(values).reshape(grid.shape_of(region)) ^ position))
    if along not in dims:
        return hashes.sum(dtype=np.uint64).reshape(1)
    return hashes.sum(axis=tuple(a for a, dim in enumerate(dims) if dim != along), dtype=np.uint64)


def _bits(values: np.ndarray) -> np.ndarray:
    """Equal numbers give equal bits, whatever their type."""
    flat = values.reshape(-1)
    if flat.dtype == object:
        return np.array([xxhash.xxh3_64_intdigest(text.encode()) for text in flat], np.uint64)
    if flat.dtype.kind == "c":
        return _bits(flat.real) ^ _mix(_bits(flat.imag))
    numbers = flat.astype(np.float64) + 0.0
    numbers[np.isnan(numbers)] = np.nan
    if flat.dtype.kind in "iu":
        return np.where(np.abs(numbers) < 2**53, numbers.view(np.uint64), flat.astype(np.uint64))
    return numbers.view(np.uint64)


def _mix(x: np.ndarray) -> np.ndarray:
    """The SplitMix64 finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def differ_by_rounding(a: np.ndarray, b: np.ndarray) -> bool:
    """Within a few float32 steps of each other, and much closer than their own neighbours."""
    if (
        a.shape != b.shape
        or {a.dtype.kind, b.dtype.kind} - set("fiu")
        or "f" not in a.dtype.kind + b.dtype.kind
    ):
        return False
    a, b = a.astype(np.float64), b.astype(np.float64)
    tolerance = 8 * np.finfo(np.float32).eps * np.abs(a[np.isfinite(a)]).max(initial=0)
    steps = (np.abs(np.diff(a, axis=axis)) for axis in range(a.ndim))
    spacings = [np.median(step[step > 0]) for step in steps if (step > 0).any()]
    tolerance = min(tolerance, max(spacings, default=np.inf) / 20)
    return bool(np.allclose(a, b, rtol=0, atol=tolerance, equal_nan=True))
