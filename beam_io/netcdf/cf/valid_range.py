"""Converts `valid_range`, `valid_min` and `valid_max`, which CF gives in stored numbers."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from beam_io.netcdf.cf.coding import Coding

VALID = ("valid_range", "valid_min", "valid_max")
RANGES = (*VALID, "actual_range")


class Limits(NamedTuple):
    """The lowest and the highest valid value, decoded."""

    low: float = -np.inf
    high: float = np.inf

    @classmethod
    def of(cls, attrs: Mapping[str, object], coding: Coding) -> "Limits":
        """Reads the limits from attributes. As in the netCDF library, `valid_range` comes first."""
        ends = list(numbers(attrs.get("valid_range"), 2)) or [
            next(iter(numbers(attrs.get(key), 1)), None) for key in VALID[1:]
        ]
        # A negative scale_factor turns the stored order round.
        if _falls(coding) and all(end is None or is_stored(end, coding) for end in ends):
            ends.reverse()
        low, high = (None if end is None else decoded(end, coding).item() for end in ends)
        return cls(-np.inf if low is None else low, np.inf if high is None else high)

    def exclude(self, values: np.ndarray) -> np.ndarray:
        """Returns a mask of the values that lie outside the limits."""
        return (values < np.float64(self.low)) | (values > np.float64(self.high))

    def as_attrs(self, coding: Coding) -> dict[str, float | list[float]]:
        """Returns the attributes that state these limits in the stored numbers of `coding`."""
        ends = self[:: -1 if _falls(coding) else 1]
        found = {
            key: _stored(end, coding)
            for key, end in zip(VALID[1:], ends, strict=True)
            if np.isfinite(end)
        }
        return {"valid_range": list(found.values())} if len(found) == 2 else dict(found)


UNLIMITED = Limits()


def numbers(value: object, size: int) -> np.ndarray:
    """Returns an attribute's numbers, or an empty array if it is text or has another size."""
    array = np.asarray(value).ravel()
    return array if array.dtype.kind in "iuf" and array.size == size else np.empty(0)


def is_stored(value: ArrayLike, coding: Coding) -> bool:
    """Returns whether an attribute is in stored numbers.

    Floats that describe packed integers are in the unpacked units already.
    """
    return np.asarray(value).dtype.kind in "iu" or coding.is_float


def decoded(value: ArrayLike, coding: Coding) -> np.ndarray:
    """Returns the values that an attribute's numbers stand for, rounded like the variable's."""
    raw, dtype = np.asarray(value), np.dtype(coding.dtype)
    if dtype.kind not in "iuf" or not is_stored(raw, coding):
        return raw
    if dtype.kind != "f":
        own, meant = np.iinfo(dtype), np.iinfo(coding.meant_dtype)
        raw = raw.clip(min(own.min, meant.min), max(own.max, meant.max))
    terms = {k: v for k, v in coding.attrs.items() if k not in ("_FillValue", "missing_value")}
    with np.errstate(over="ignore"):
        return Coding.of(dtype, terms).decode(raw.astype(dtype))


def _falls(coding: Coding) -> bool:
    """Returns whether values fall as the stored numbers rise."""
    return bool(coding.attrs.get("scale_factor", 1) < 0)


def _stored(value: float, coding: Coding) -> float:
    """Returns the stored number that is nearest to a value, within the range of the stored type."""
    if coding.packed:
        offset, factor = coding.attrs.get("add_offset", 0), coding.attrs.get("scale_factor", 1)
        value = (value - float(offset)) / float(factor)
    meant = coding.meant_dtype
    if meant.kind not in "iu":
        return float(meant.type(np.clip(value, np.finfo(meant).min, np.finfo(meant).max)))
    held = min(max(round(value), np.iinfo(meant).min), np.iinfo(meant).max)
    return int(np.array(held, meant).view(coding.dtype))
