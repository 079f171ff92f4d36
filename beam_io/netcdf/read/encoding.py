"""Chooses the coding for a variable's values, and turns them into stored numbers."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from beam_io.engine import grid
from beam_io.engine.combiner import BLOCK_BYTES
from beam_io.engine.grid import Region
from beam_io.errors import SchemaConflict
from beam_io.netcdf.cf import times
from beam_io.netcdf.cf.coding import PACKING, TIME, Coding, plain_text, plain_time
from beam_io.netcdf.cf.epochs import respelled
from beam_io.values import item_bytes, native


def encode_variable(
    what: str, variable: xr.Variable
) -> tuple[Coding, Iterator[tuple[Region, np.ndarray]]]:
    """Returns a coding that holds every value exactly, and the stored numbers region by region.

    That is the variable's own encoding, unless arithmetic has carried the values beyond it. Values
    are read only where the choice depends on them, or as the regions are taken.
    """
    if not isinstance(variable.dtype, np.dtype):
        raise _unsupported(what, f"the type {variable.dtype}")
    most = BLOCK_BYTES // item_bytes(variable.dtype)
    regions = list(grid.bounded(grid.whole(variable.shape), most))

    @functools.lru_cache(maxsize=1)
    def block(region: Region) -> np.ndarray:
        whole = len(regions) <= 1
        return np.asarray((variable if whole else variable[grid.slices(region)[:-1]]).values)

    @functools.lru_cache(maxsize=1)
    def encoded(coding: Coding, region: Region) -> tuple[np.ndarray, np.ndarray]:
        return coding.encode(block(region))

    # Only objects must be seen to be known, as text or as dates of some calendar.
    sample = (
        block(regions[0]) if regions and variable.dtype == object else np.empty(0, variable.dtype)
    )
    coding = own_coding(variable.encoding, sample)
    holds_all = sample.dtype.kind in "iuf" and coding in (
        plain_number(sample.dtype),
        Coding.of(sample.dtype, {}),
    )
    if coding is None or (not holds_all and any(encoded(coding, r)[1].size for r in regions)):
        coding = _plain_coding(what, sample, map(block, regions))
    return coding, ((region, encoded(coding, region)[0]) for region in regions)


def own_coding(encoding: dict[str, Any], sample: np.ndarray) -> Coding | None:
    """Returns the coding that an xarray encoding states, or None if it does not suit such values.

    Only the type and the calendar of `sample` matter.
    """
    calendar, kind = times.calendar_of(sample), sample.dtype.kind
    timed = calendar is not None or kind == "m"
    attrs = {key: encoding.get(key) for key in (PACKING + TIME if timed else PACKING)}
    if isinstance(units := attrs.get("units"), str):
        attrs["units"] = respelled(units)
    try:
        stored = np.dtype(encoding.get("dtype", "f8" if timed else sample.dtype))
        if stored.kind not in "iuf" or not (timed or kind in "iuf"):
            return None
        if not timed:
            coding = Coding.of(stored, attrs)
            # A cast that happens to be exact must not change the type that readers get.
            return coding if coding.decoded == native(sample.dtype).str else None
        if kind == "m":
            attrs |= {"dtype": str(sample.dtype), "calendar": None}
        coding = Coding.of(stored, attrs, sample.dtype)
        if ("since" in coding.attrs["units"]) != (calendar is not None):
            return None
        times.scale(coding.attrs["units"], coding.calendar or "")
    except (KeyError, TypeError, ValueError):
        return None
    if kind == "M":
        # Before 1582 the standard calendar names days differently, which nanoseconds never reach.
        modern = coding.calendar == "standard" and sample.dtype == "M8[ns]"
        return coding if modern or coding.calendar == calendar else None
    return coding if coding.calendar == calendar else None


@functools.cache
def plain_number(dtype: np.dtype) -> Coding:
    """Returns the coding that stores numbers as they are, with NaN as the fill value of floats."""
    dtype = native(dtype)
    return Coding.of(dtype, {"_FillValue": dtype.type(np.nan)} if dtype.kind == "f" else {})


def _plain_coding(what: str, sample: np.ndarray, blocks: Iterator[np.ndarray]) -> Coding:
    """Returns an unpacked coding that holds all the values.

    It reads `blocks` only to find the resolution of times, or the type and width of text.
    """
    kind, calendar = sample.dtype.kind, times.calendar_of(sample)
    if kind in "biufc":
        return plain_number(sample.dtype)
    if calendar is not None or kind == "m":
        try:
            resolution = math.gcd(*(times.ticks(block).resolution() for block in blocks))
        except (AttributeError, TypeError, ValueError):
            raise _unsupported(what, "dates mixed with other objects") from None
        return plain_time(
            "time" if calendar else "duration", calendar, resolution, sample.dtype.str
        )
    if kind == "S":
        return plain_text(sample.dtype.itemsize, masked=False)
    if kind not in "OUT":
        raise _unsupported(what, f"the type {sample.dtype}")
    types, width, masked = set(), 0, False
    for block in blocks:
        items = block.astype(object).ravel()
        present = items[~pd.isna(items)]
        types |= set(map(type, present))
        if odd := [t.__name__ for t in types if not issubclass(t, str | bytes)]:
            raise _unsupported(what, f"Python objects of type {min(odd)}")
        width = max([width, *map(len, present)])
        masked |= present.size < items.size
    return plain_text(width if types and all(issubclass(t, bytes) for t in types) else None, masked)


def _unsupported(what: str, content: str) -> SchemaConflict:
    return SchemaConflict(
        f"{what} holds {content}, which Zarr cannot carry.\n"
        "Convert it in a step before the writer, or leave it out with drop_variables."
    )
