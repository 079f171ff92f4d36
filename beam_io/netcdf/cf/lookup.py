"""Converts packed values through a table, which has the result for each integer of 8 or 16 bits."""

import numpy as np

from beam_io.engine import grid

_AT_ONCE = 2**15
"""The number of elements that go through a table at once, which fit in the processor's cache."""


def pays(raw: np.ndarray) -> bool:
    """Says whether these are narrow integers, and several times as many as their type has."""
    return raw.dtype.kind in "iu" and raw.itemsize <= 2 and raw.size >= 4 * 256**raw.itemsize


def all_numbers(dtype: np.dtype) -> np.ndarray:
    """Returns each number of the type, in the order that a table must have."""
    return np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype)


def look_up(table: np.ndarray, raw: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """Returns the table's entry for each number, in `out` if that is given."""
    out = np.empty(raw.shape, table.dtype) if out is None else out
    places = raw.view(f"u{raw.itemsize}")
    for part in map(grid.slices, grid.bounded(grid.whole(raw.shape), _AT_ONCE)):
        table.take(places[part], out=out[part], mode="wrap")  # "raise" would copy `out`.
    return out
