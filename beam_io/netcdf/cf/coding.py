"""How stored numbers stand for values under CF: packing, missing values and time units."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike, DTypeLike

from beam_io.cached import cached_property
from beam_io.netcdf.cf import lookup, times
from beam_io.netcdf.xarray_internals import decode_variables
from beam_io.quiet import quiet
from beam_io.values import Values, as_text, exact_cast, native

PACKING = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned")
TIME = ("units", "calendar")
Kind = Literal["number", "text", "time", "duration"]
_KINDS: dict[str, Kind] = {"M": "time", "O": "time", "m": "duration"}


@dataclass(frozen=True)
class Coding:
    """A stored type, with the CF attributes that say which values its numbers stand for.

    xarray does the decoding. Encoding is done here, so as to report each value that would not
    decode to itself.
    """

    dtype: str
    """The stored type, in which "|O" is text."""
    frozen_attrs: tuple[tuple[str, Values], ...]
    """The attributes in a hashable form, sorted by name."""
    decoded: str
    """The type that xarray decodes to. With time units, "|O" means cftime."""
    lossy: bool = field(default=False, compare=False)
    """Whether rounding is allowed, because the user asked for this encoding."""

    @classmethod
    def of(
        cls, dtype: DTypeLike, attrs: Mapping[str, Any], decoded: DTypeLike | None = None
    ) -> "Coding":
        """Makes a coding of the attributes that are not None.

        For numbers, xarray supplies `decoded` if it is not given.
        """
        frozen = tuple((k, Values.of(v)) for k, v in sorted(attrs.items()) if v is not None)
        return _coding(np.dtype(dtype), frozen, None if decoded is None else np.dtype(decoded))

    def __reduce__(self) -> tuple[object, ...]:
        return Coding, (self.dtype, self.frozen_attrs, self.decoded, self.lossy)

    @cached_property
    def attrs(self) -> dict[str, Any]:
        values = {name: frozen.array()[()] for name, frozen in self.frozen_attrs}
        return {name: str(v) if isinstance(v, np.str_) else v for name, v in values.items()}

    @cached_property
    def kind(self) -> Kind:
        if np.dtype(self.dtype).kind in "OS":
            return "text"
        return _KINDS.get(np.dtype(self.decoded).kind, "number")

    @property
    def timed(self) -> bool:
        return self.kind in ("time", "duration")

    @property
    def calendar(self) -> str | None:
        if self.kind != "time":
            return None
        return times.canonical(self.attrs.get("calendar", "standard"))

    @property
    def is_float(self) -> bool:
        return np.dtype(self.dtype).kind == "f"

    @property
    def packed(self) -> bool:
        return "scale_factor" in self.attrs or "add_offset" in self.attrs

    @property
    def meant_dtype(self) -> np.dtype:
        """The stored type, with the sign that `_Unsigned` gives it."""
        stored = np.dtype(self.dtype)
        sign = {"true": "u", "false": "i"}.get(self.attrs.get("_Unsigned", ""))
        return np.dtype(f"{sign}{stored.itemsize}") if sign and stored.kind in "iu" else stored

    def stores_like(self, other: "Coding") -> bool:
        """Returns whether the same stored numbers mean the same values in both codings."""
        return (self.dtype, self.frozen_attrs) == (other.dtype, other.frozen_attrs)

    @cached_property
    def missing(self) -> np.ndarray | None:
        """A stored value that decodes as missing, if there is one."""
        dtype = np.dtype(self.dtype)
        for name in ("_FillValue", "missing_value"):
            for value in np.ravel(self.attrs.get(name, ())):
                if self.kind == "text":
                    return np.array(value.item(), dtype)
                if (held := representable(value, dtype)) is not None:
                    return held
        return np.array(np.nan, dtype) if dtype.kind in "fc" else None

    def without_time(self) -> "Coding":
        """Returns the coding that only unpacks the numbers, and leaves times undecoded."""
        return Coding.of(self.dtype, {k: v for k, v in self.attrs.items() if k in PACKING})

    def decode(self, raw: np.ndarray) -> np.ndarray:
        """Returns the values that xarray gives for these stored numbers."""
        if not self.frozen_attrs:
            return raw
        if self.kind == "text":
            return np.where(raw == self.missing, np.nan, raw.astype(object))
        if not raw.size:
            return np.empty(raw.shape, self.decoded)
        if self.kind == "time" and self.decoded == "|O":
            numbers = self.without_time().decode(raw)
            if numbers.dtype.kind == "f" and np.isnan(numbers).any():
                raise ValueError("cftime cannot represent missing times")
        if self.kind == "number" and lookup.pays(raw):
            return lookup.look_up(_decoded_numbers(self, raw.dtype), raw)
        if self._is_plain_time:
            units, calendar = self.attrs["units"], self.calendar or ""
            if (dates := times.whole_times(raw, units, calendar)) is not None:
                return dates
        with quiet():
            decoded = decode_variables(
                {"values": xr.Variable("n", raw.reshape(-1), self.attrs)},
                {},
                decode_times=self._time_coder(),
                decode_timedelta=self.kind == "duration",
                decode_coords=False,
            )
            return decoded.variables["values"].values.reshape(raw.shape)

    @cached_property
    def _is_plain_time(self) -> bool:
        """Whether each number counts units from a plain epoch, and stands for a datetime64[ns]."""
        others = {name: value for name, value in self.attrs.items() if name not in TIME}
        return (
            np.dtype(self.decoded) == "M8[ns]"
            and self.calendar in times.GREGORIAN
            and times.PLAIN_UNITS.fullmatch(str(self.attrs.get("units"))) is not None
            and all(name == "_FillValue" and pd.isna(own) is True for name, own in others.items())
        )

    def _time_coder(self) -> bool | xr.coders.CFDatetimeCoder:
        """Returns the `decode_times` argument with which xarray gives the decoded type."""
        if self.kind != "time":
            return False
        if self.decoded == "|O":
            return xr.coders.CFDatetimeCoder(use_cftime=True)
        unit: Any = np.datetime_data(self.decoded)[0]
        return True if unit == "ns" else xr.coders.CFDatetimeCoder(time_unit=unit)

    def encode(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the stored numbers, and those of the given values that they fail to hold."""
        flat = values.reshape(-1)
        with np.errstate(all="ignore"):
            if self.kind == "text":
                raw, lost = self._encode_text(flat)
            elif self.timed:
                raw, lost = self._encode_times(flat)
            else:
                raw, lost = self._encode_numbers(flat)
        return raw.reshape(values.shape), lost

    def _encode_numbers(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Packs and casts numbers, and decodes them again to find the lost ones.

        A lossy coding loses only values that overflow, or that become or cease to be missing.
        """
        stored = np.dtype(self.dtype)
        only_nan = self.attrs.keys() == {"_FillValue"} and pd.isna(self.attrs["_FillValue"]) is True
        if (only_nan or not self.attrs) and not self.lossy:
            return exact_cast(values, stored)
        absent = np.isnan(values) if values.dtype.kind in "fc" else np.zeros(values.shape, bool)
        scaled = values
        if self.packed:
            offset, factor = self.attrs.get("add_offset", 0), self.attrs.get("scale_factor", 1)
            scaled = (values.astype(np.float64) - offset) / factor
        if stored.kind in "iu" and scaled.dtype.kind == "f":
            scaled = np.rint(scaled)
        raw = scaled.astype(self.meant_dtype)
        overflow = raw != scaled if stored.kind in "iub" else np.isinf(raw) != np.isinf(scaled)
        if scaled.dtype.kind in "iu" and not self.lossy:
            overflow |= raw.astype(scaled.dtype) != scaled
        raw = raw.view(stored)
        if self.missing is not None:
            raw[absent] = self.missing
        back = self.decode(raw)
        lost = (np.isnan(back) != absent) | (~absent & overflow)
        return raw, values[lost if self.lossy else lost | (~absent & (back != values))]

    def _encode_times(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Counts times in the coding's units with integers, and returns the lost ones too.

        Unless all are whole counts that fit the type, it decodes them again to find those.
        """
        found = times.ticks(values)
        absent = found.counts == times.NAT
        epoch, unit = times.scale(self.attrs["units"], self.calendar or "")
        if self.lossy and unit >= times.MICROSECOND:
            found = times.Ticks(found.microseconds(), times.MICROSECOND)
        counts, length = found
        if unit % length or epoch % length:
            counts, length = counts * length, 1
            absent_or_safe = absent | (np.abs(found.counts) < 2**63 // found.length)
            if not absent_or_safe.all():
                return np.zeros(values.shape, self.dtype), values[~absent_or_safe]
        # Whole units and remainders go apart, since the difference in ticks can overflow.
        units, remainder = np.divmod(counts, unit // length)
        epoch_units, epoch_remainder = divmod(epoch // length, unit // length)
        units, remainder = units - epoch_units, remainder - epoch_remainder
        units[absent] = remainder[absent] = 0
        whole = not remainder.any()
        raw, lost = exact_cast(units if whole else units + remainder / (unit // length), self.dtype)
        fill = self.missing
        if fill is not None:
            whole = whole and not (raw[~absent] == fill).any()
            raw[absent] = fill
        if whole and not lost.size and not self.packed and (fill is not None or not absent.any()):
            return raw, values[:0]
        try:
            back = times.ticks(self.decode(raw))
        except (ValueError, OverflowError):
            return raw, values
        if back.length == found.length:
            return raw, values[back.counts != found.counts]
        return raw, values[back.microseconds() != found.microseconds()]

    def _encode_text(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Encodes text. A value is lost if it is too long, or is missing and there is no marker."""
        absent = pd.isna(values) if values.dtype.kind in "OT" else np.zeros(values.shape, bool)
        marker = "" if self.missing is None else self.missing.item()
        items = [
            marker if gone else item for item, gone in zip(values.tolist(), absent, strict=True)
        ]
        lost = absent if self.missing is None else np.zeros(values.shape, bool)
        if self.dtype == "|O":
            return np.array([as_text(item) for item in items], object), values[lost]
        encoded = np.array([i.encode() if isinstance(i, str) else i for i in items], "S")
        raw = encoded.astype(self.dtype)
        return raw, values[lost | (raw != encoded)]

    def to_json(self) -> dict[str, Any]:
        attrs = {name: [v.dtype, v.shape, v.data.hex()] for name, v in self.frozen_attrs}
        return {"dtype": self.dtype, "attrs": attrs, "decoded": self.decoded, "lossy": self.lossy}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> "Coding":
        attrs = tuple(
            (name, Values(dtype, tuple(shape), bytes.fromhex(data)))
            for name, (dtype, shape, data) in sorted(saved["attrs"].items())
        )
        return cls(saved["dtype"], attrs, saved["decoded"], saved["lossy"])


@functools.lru_cache(maxsize=1024)
def _coding(
    dtype: np.dtype, attrs: tuple[tuple[str, Values], ...], decoded: np.dtype | None
) -> Coding:
    """Makes a coding once for all the variables that have it, and so also what it works out."""
    coding = Coding(native(dtype).str, attrs, native(dtype if decoded is None else decoded).str)
    if decoded is None and coding.kind == "number" and attrs:
        return replace(coding, decoded=coding.decode(np.zeros(1, dtype)).dtype.str)
    return coding


@functools.lru_cache(maxsize=8)
def _decoded_numbers(coding: Coding, dtype: np.dtype) -> np.ndarray:
    return coding.decode(lookup.all_numbers(dtype))


def resolution(values: np.ndarray, coding: Coding) -> int:
    """Returns the longest time, in nanoseconds, that divides all these times.

    xarray truncates floats, so that a sixth of an hour can come out a nanosecond short. Such times
    are first rounded to microseconds.
    """
    found = times.ticks(values)
    if (
        coding.is_float
        and found.length == 1
        and ((found.counts[found.counts != times.NAT] + 1) % 1000 <= 2).all()
    ):
        found = times.Ticks(found.microseconds(), times.MICROSECOND)
    return found.resolution()


def comparable(values: np.ndarray, coding: Coding) -> np.ndarray:
    """Returns decoded values in one form for all codings: times as microseconds, text as str."""
    if coding.timed:
        return times.ticks(values).microseconds()
    if coding.kind == "text":
        texts = [as_text(v) if isinstance(v, str | bytes) else "" for v in values.ravel().tolist()]
        return np.array(texts, object).reshape(values.shape)
    return values


def representable(value: ArrayLike, dtype: np.dtype) -> np.ndarray | None:
    """Returns a fill value in the stored type, or None if no stored number can equal it."""
    value = np.asarray(value)
    if value.dtype.kind not in "biufc" or value.size != 1:
        return None
    held, lost = exact_cast(value.reshape(1), dtype)
    rounded = dtype.kind == "f" and np.isfinite(held[0])
    return held.reshape(()) if rounded or not lost.size else None


def plain_time(kind: Kind, calendar: str | None, resolution: int, decoded: str) -> Coding:
    """Returns a coding of int64 counts, from 1970 for dates, whose unit divides `resolution`.

    The unit is a second at the coarsest, so that finer steps can be appended.
    """
    unit = next(
        u for u, n in times.NANOSECONDS_IN.items() if n <= times.SECOND and resolution % n == 0
    )
    attrs: dict[str, Any] = {"_FillValue": np.int64(times.NAT)}
    if kind == "duration":
        return Coding.of("i8", attrs | {"units": unit, "dtype": str(np.dtype(decoded))}, decoded)
    # A fill value makes xarray read the numbers as floats before it hands them to cftime.
    attrs = attrs if decoded != "|O" else {}
    return Coding.of(
        "i8", attrs | {"units": f"{unit} since 1970-01-01", "calendar": calendar}, decoded
    )


def plain_text(width: int | None, masked: bool) -> Coding:
    """Returns the coding for Unicode text or, given a width, for bytes.

    With `masked`, it has a marker for missing values.
    """
    if width is None:
        return Coding.of(object, {"missing_value": "NaN"} if masked else {})
    # xarray would join an array of single bytes into strings, and change its shape.
    return Coding.of(f"S{max(width, 2)}", {"_FillValue": b""} if masked else {})
