"""Converts stored numbers to another coding or dimension order, as a task reads them."""

from dataclasses import dataclass, replace
from typing import Self

import numcodecs
import numpy as np

from beam_io.engine import grid
from beam_io.engine.grid import Region, Shape
from beam_io.engine.lazy_arrays import Buffers, LazyArray
from beam_io.errors import SchemaConflict
from beam_io.netcdf.cf import lookup
from beam_io.netcdf.cf.coding import Coding
from beam_io.netcdf.cf.valid_range import UNLIMITED, Limits
from beam_io.storage.source import Source

RECODE_ELEMENTS = 2**19
"""The most elements that are recoded at once, which bounds the temporaries."""


@dataclass(frozen=True)
class Adjustment:
    """The only ways in which a file's values change on their way into the store."""

    valid: Limits = UNLIMITED
    """The file's valid range."""
    valid_in_store: Limits = UNLIMITED
    """The store's valid range. What only the file's range excludes becomes missing."""
    unwritten: float | None = None
    """A stored number that marks a missing value, though no attribute says so."""
    shift: int = 0
    """The number to add to indexes into a dimension along which other files come first."""
    keepbits: int | None = None
    """The number of mantissa bits to round floats to, if the user asked for that."""


UNCHANGED = Adjustment()


@dataclass(frozen=True, eq=False)
class Recoded(LazyArray):
    """A lazy array that gives the numbers of `raw` in the store's coding and axis order."""

    raw: LazyArray
    axes: tuple[int | None, ...]
    """The axis of `raw` behind each of this array's axes, or None where the values repeat.

    An axis of `raw` that is not among them has a single step.
    """
    coding: Coding
    """The coding of `raw`."""
    stored: Coding
    """The coding to convert to."""
    what: str
    """The variable and its file, as words for an error message."""
    adjustment: Adjustment

    @classmethod
    def of(
        cls,
        raw: LazyArray,
        coding: Coding,
        stored: Coding,
        what: str,
        axes: tuple[int | None, ...],
        shape: Shape,
        adjustment: Adjustment = UNCHANGED,
    ) -> LazyArray:
        """Returns the recoded array, or `raw` itself if nothing would change."""
        copied = coding.stores_like(stored) and adjustment == UNCHANGED
        if copied and axes == tuple(range(len(raw.shape))):
            return raw
        return cls(shape, (np.dtype(stored.dtype),), raw, axes, coding, stored, what, adjustment)

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.raw.sources

    @property
    def light(self) -> bool:
        return self.raw.light

    @property
    def workspace(self) -> int:
        return self.raw.workspace

    def _cut(self, region: Region) -> Self:
        spans = dict(zip(self.axes, region, strict=True))
        own = tuple(spans.get(axis, (0, 1)) for axis in range(len(self.raw.shape)))
        return replace(self, raw=self.raw.cut(own))

    def read_into(self, outs: Buffers) -> None:
        """Fills the first step of each repeated axis from `raw`, and copies it to the others."""
        (out,) = outs
        first = out[(*(slice(0, 1) if axis is None else slice(None) for axis in self.axes), ...)]
        view = first[(*(0 if axis is None else slice(None) for axis in self.axes), ...)]
        view = view.transpose(np.argsort([axis for axis in self.axes if axis is not None]))
        view = np.expand_dims(view, tuple(set(range(len(self.raw.shape))) - set(self.axes)))
        if self.coding.stores_like(self.stored) and self.adjustment == UNCHANGED:
            self.raw.read_into([view])
        else:
            self._recode_into(self.raw.read()[0], view)
        if first.shape != out.shape:
            out[...] = first.copy()

    def _recode_into(self, raw: np.ndarray, out: np.ndarray) -> None:
        if (table := self._table(raw)) is None:
            for part in map(grid.slices, grid.bounded(grid.whole(raw.shape), RECODE_ELEMENTS)):
                out[part] = self._recode(raw[part])
        else:
            lookup.look_up(table, raw, out)

    def _recode(self, raw: np.ndarray) -> np.ndarray:
        return recode(raw, self.coding, self.stored, self.what, self.adjustment)

    def _table(self, raw: np.ndarray) -> np.ndarray | None:
        """Recodes every number of a narrow integer type, if `raw` has several times as many.

        There is no table if any would be refused, since only those that the file has may count.
        """
        if self.coding.kind != "number" or not lookup.pays(raw):
            return None
        try:
            table = self._recode(lookup.all_numbers(raw.dtype))
        except SchemaConflict:
            return None
        return table.astype(self.stored.dtype, copy=False)


def decode(raw: np.ndarray, coding: Coding, what: str) -> np.ndarray:
    """Decodes stored numbers, or refuses with an error that names `what` they are."""
    try:
        return coding.decode(raw)
    except (ValueError, OverflowError) as error:
        raise SchemaConflict(
            f"{what} cannot be decoded ({str(error).partition('. ')[0]}), and its encoding is not "
            "that of the store.\nLeave it out with drop_variables."
        ) from None


def recode(
    raw: np.ndarray, coding: Coding, stored: Coding, what: str, adjustment: Adjustment
) -> np.ndarray:
    """Returns the adjusted values as stored numbers of `stored`, or refuses if any is lost."""
    if coding.timed and not stored.timed:
        coding = coding.without_time()
    if adjustment.shift:
        values = decode(raw, coding, what)
        raw = encode(
            np.where(values >= 0, values + np.int64(adjustment.shift), values), stored, what
        )
    elif replace(adjustment, keepbits=None) != UNCHANGED:
        raw = _keep_invalid(raw, coding, stored, what, adjustment)
    elif not coding.stores_like(stored):
        raw = encode(decode(raw, coding, what), stored, what)
    return raw if adjustment.keepbits is None else _round_bits(raw, stored, adjustment)


def _keep_invalid(
    raw: np.ndarray, coding: Coding, stored: Coding, what: str, adjustment: Adjustment
) -> np.ndarray:
    """Recodes numbers so that the same ones are invalid in the store as in the file.

    An invalid value that the store's range would let pass becomes missing. A valid value that it
    would exclude is refused.
    """
    values, in_store = decode(raw, coding, what), adjustment.valid_in_store
    invalid = adjustment.valid.exclude(values)
    if adjustment.unwritten is not None:
        invalid |= raw == adjustment.unwritten
    hidden = invalid if stored.lossy else invalid & ~in_store.exclude(values)
    if hidden.any() and stored.missing is None:
        raise SchemaConflict(
            f"{what} has the invalid value {values[hidden][0]}, and the store's encoding has no "
            "way to mark it.\nWrite a new store, with a _FillValue for it in the encoding option."
        )
    out = np.full(raw.shape, 0 if stored.missing is None else stored.missing, stored.dtype)
    kept = ~hidden
    out[kept] = raw[kept] if coding.stores_like(stored) else encode(values[kept], stored, what)
    if (
        masked := ~invalid & in_store.exclude(stored.decode(out) if stored.lossy else values)
    ).any():
        raise SchemaConflict(
            f"{what} has the value {values[masked][0]}, outside the store's valid range of "
            f"{in_store.low} to {in_store.high}.\nWrite a new store with all the files."
        )
    return out


def _round_bits(raw: np.ndarray, stored: Coding, adjustment: Adjustment) -> np.ndarray:
    """Rounds floats to `keepbits`, except any that are or would become missing or invalid."""
    codec = numcodecs.BitRound(adjustment.keepbits)
    rounded = np.asarray(codec.encode(raw.flatten())).view(raw.dtype).reshape(raw.shape)
    before, after, valid = stored.decode(raw), stored.decode(rounded), adjustment.valid_in_store
    safe = np.isfinite(before) & np.isfinite(after) & ~valid.exclude(before) & ~valid.exclude(after)
    return np.where(safe, rounded, raw)


def encode(values: np.ndarray, stored: Coding, what: str, remedy: str = "") -> np.ndarray:
    """Encodes values, or refuses with the first that the store's coding cannot hold."""
    raw, lost = stored.encode(values)
    if lost.size:
        details = ", ".join(
            [str(np.dtype(stored.dtype)), *(f"{k}={v}" for k, v in stored.attrs.items())]
        )
        raise SchemaConflict(
            f"{what} has the value {lost[0]}, which the store's encoding ({details}) cannot hold.\n"
            + (remedy or "Write a new store with all the files, and with a wider encoding or none.")
        )
    return raw
