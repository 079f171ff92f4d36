"""Turning values that are in memory back into stored numbers."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from beam_io.errors import SchemaConflict
from beam_io.formats.protocol import BLOCK_BYTES
from beam_io.planning import grid
from beam_io.planning.grid import Region
from beam_io.planning.netcdf import times
from beam_io.planning.netcdf.coding import PACKING, TIME, Coding, plain_text, plain_time
from beam_io.planning.values import item_bytes, native


def encode_variable(
    what: str, variable: xr.Variable
) -> tuple[Coding, Iterator[tuple[Region, np.ndarray]]]:
    """The variable's own encoding if that still holds every value exactly, and else a plain one.

    Arithmetic may have carried the values beyond the encoding that they came with.
    """
    if not isinstance(variable.dtype, np.dtype):
        raise _unsupported(what, f"the type {variable.dtype}")
    most = BLOCK_BYTES // item_bytes(variable.dtype)
    regions = list(grid.bounded(grid.whole(variable.shape), most))
    only = np.asarray(variable.values) if len(regions) <= 1 else None

    def blocks() -> Iterator[np.ndarray]:
        if only is not None:
            return iter([only])
        return (np.asarray(variable[grid.slices(region)[:-1]].values) for region in regions)

    sample = (
        only if only is not None else np.asarray(variable[(slice(0, 1),) * variable.ndim].values)
    )
    own = _own_coding(variable.encoding, sample)
    if own is not None and only is not None:
        raw, lost = own.encode(only)
        if not lost.size:
            return own, zip(regions, [raw], strict=False)
    elif own is not None and not any(own.encode(block)[1].size for block in blocks()):
        return own, zip(regions, (own.encode(block)[0] for block in blocks()), strict=False)
    plain = _plain_coding(what, sample, blocks())
    return plain, zip(regions, (plain.encode(block)[0] for block in blocks()), strict=False)


def _own_coding(encoding: dict[Any, Any], sample: np.ndarray) -> Coding | None:
    calendar, kind = times.calendar_of(sample), sample.dtype.kind
    timed = calendar is not None or kind == "m"
    attrs = {key: encoding.get(key) for key in (PACKING + TIME if timed else PACKING)}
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


def _plain_coding(what: str, sample: np.ndarray, blocks: Iterator[np.ndarray]) -> Coding:
    kind, calendar = sample.dtype.kind, times.calendar_of(sample)
    if kind in "biufc":
        dtype = native(sample.dtype)
        return Coding.of(dtype, {"_FillValue": dtype.type(np.nan)} if kind == "f" else {})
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
