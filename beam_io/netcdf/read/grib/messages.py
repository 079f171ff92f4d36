"""Reads the keys of GRIB messages through ecCodes, with the values that cfgrib gives them."""

import contextlib
import functools
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from beam_io.hdf5.files import File
from beam_io.netcdf.read.grib.framing import Span, read_field, read_headers, without_times
from beam_io.values import digest

UNDEFINED = "undef"
"""What cfgrib calls the value of a key that a message lacks."""
UNSET = 2**31 - 1
"""The number that ecCodes gives for a key that a message marks as missing."""
MISSING = float(np.finfo(np.float32).max)
"""The number that ecCodes is told to give for a point without a value."""
SWAPPED_ROWS = ("jPointsAreConsecutive", "alternativeRowScanning")
"""The keys that say that the values do not come row by row, in one direction."""

_TYPES = {"float": float, "int": int, "str": str}
_OF_PRODUCT = frozenset(
    """edition centre subCentre paramId shortName cfVarName dataType typeOfLevel stepType number
    level:float topLevel:float bottomLevel:float directionNumber frequencyNumber gridType
    numberOfPoints uvRelativeToGrid md5GridSection jPointsAreConsecutive
    alternativeRowScanning scaledValueOfFirstFixedSurface:int
    scaleFactorOfFirstFixedSurface:int""".split()  # noqa: SIM905
)
"""Keys that do not depend on a message's times or values. Some take ecCodes a millisecond."""
_WHOLE_NUMBERS = (
    *("dataDate", "dataTime", "validityDate", "validityTime", "numberOfValues", "bitmapPresent"),
    *("bitsPerValue", "binaryScaleFactor", "decimalScaleFactor", "offsetBeforeData"),
)
_OF_HEADERS = {
    **{
        key: key for key in (*_OF_PRODUCT, "level", "startStep:int", "endStep:int", "stepUnits:int")
    },
    **{key: f"{key}:int" for key in _WHOLE_NUMBERS},
    "referenceValue": "referenceValue:float",
    "packingType": "packingType:str",
}
"""How to ask for the keys that need no packed values. Naming a type saves three calls in four."""
_PRODUCT_SECTION = ("productDefinitionTemplateNumber", "section5Length")
_NO_QUALITY = re.compile(
    r"parameter(Category|Number)|.*(Generating|background)Process.*|generating.*|.*FixedSurface"
    r"|perturbationNumber|typeOfEnsembleForecast|(total)?numberOf.*|pv|.*(Time|Date|Cutoff).*"
    r"|(year|month|day|hour|minute|second).*|typeOfStatisticalProcessing|nlev|.*padding.*"
    r"|.*VGrid.*"
    r"|.*(Direction|Frequency)Number|.*Wave(Directions|Frequencies).*|forecastProbabilityNumber",
    re.IGNORECASE,
)
"""The keys of the product section that give the parameter, the place, or how a run was made."""

# ecCodes is thread-safe only if it was built so.
_lock = threading.RLock()


@contextlib.contextmanager
def opened(message: bytes) -> Iterator[int]:
    """Gives the ecCodes handle of a message. Its errors become ValueError, like other damage."""
    import eccodes

    with _lock, contextlib.ExitStack() as stack:
        try:
            handle = eccodes.codes_new_from_message(message)
            stack.callback(eccodes.codes_release, handle)
            eccodes.codes_set(handle, "missingValue", MISSING)
            yield handle
        except eccodes.GribInternalError as error:
            raise ValueError(f"ecCodes says: {error}") from None


def read_key(handle: int, key: str) -> Any:
    """Returns the value of a key, which may name a type as in "level:float", or else None."""
    import eccodes

    name, _, kind = key.partition(":")
    try:
        if kind:
            return eccodes.codes_get(handle, name, _TYPES[kind])
        if not eccodes.codes_is_defined(handle, name):
            return None
        many = eccodes.codes_get_size(handle, name) > 1
        return (eccodes.codes_get_array if many else eccodes.codes_get)(handle, name)
    except eccodes.GribInternalError:
        return None


@functools.lru_cache(maxsize=2**14)
def _product(signature: str) -> dict[Any, Any]:
    """Returns the dictionary that is shared by messages that differ only in times and values."""
    return {}


def _unscaled(keys: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields the keys, with one number for each pair of a scaled value and its scale factor."""
    for name, value in keys.items():
        what = name.removeprefix("scaledValueOf").removeprefix("scaleFactorOf")
        pair = [keys.get(part + what) for part in ("scaledValueOf", "scaleFactorOf")]
        if what == name or not all(isinstance(number, int) for number in pair):
            yield name, value
        elif name.startswith("scaledValueOf"):
            yield what[0].lower() + what[1:], value * 10.0 ** -keys[f"scaleFactorOf{what}"]


class Message(Mapping[str, Any]):
    """One field of an open file, as a mapping of its keys. Each is read once, on demand."""

    def __init__(self, file: File, spans: Sequence[Span]) -> None:
        self.file, self.spans = file, spans
        self.product: dict[Any, Any] = {}
        """What is known of all messages that differ from this one only in times and values."""
        self._own: dict[str, Any] = {}
        self._handle: int | None = None
        self._headers: int | None = None

    @contextlib.contextmanager
    def headers(self) -> Iterator[None]:
        """Lets the keys that are read within the block share a handle that lacks the values."""
        data = read_headers(self.file, self.spans)
        self.product = _product(digest(without_times(data)))
        with opened(data) as self._headers:
            try:
                self._check_size(self._headers)
                yield
            finally:
                self._headers = None

    @contextlib.contextmanager
    def handle(self) -> Iterator[int]:
        """Gives the ecCodes handle. Keys that are read within the block share it."""
        if self._handle is not None:
            yield self._handle
            return
        with opened(read_field(self.file, self.spans)) as self._handle:
            try:
                yield self._handle
            finally:
                self._handle = None

    def __getitem__(self, key: str) -> Any:
        known = self.product if key in _OF_PRODUCT else self._own
        if key not in known and self._headers is not None and key in _OF_HEADERS:
            known[key] = read_key(self._headers, _OF_HEADERS[key])
        elif key not in known:
            with self.handle() as handle:
                known[key] = read_key(handle, key)
        if known[key] is None:
            raise KeyError(key)
        return self._exact_level(known[key]) if key == "level:float" else known[key]

    def _exact_level(self, level: float) -> float:
        """Restores the fraction of a pressure such as 7.5 hPa, which ecCodes cuts off."""
        if self["edition"] != 2 or self.get("typeOfLevel") != "isobaricInhPa":
            return level
        scaled, factor = (
            self[f"{p}OfFirstFixedSurface:int"] for p in ("scaledValue", "scaleFactor")
        )
        return level if UNSET in (scaled, factor) else float(f"{scaled}e{-factor - 2}")

    def __iter__(self) -> Iterator[str]:
        """Names the keys that are coded in the message, in their order there."""
        import eccodes

        names = []
        with self.handle() as handle:
            keys = eccodes.codes_keys_iterator_new(handle)
            eccodes.codes_skip_computed(keys)
            eccodes.codes_skip_duplicates(keys)
            while eccodes.codes_keys_iterator_next(keys):
                names.append(eccodes.codes_keys_iterator_get_name(keys))
            eccodes.codes_keys_iterator_delete(keys)
        return iter(names)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def value(self, key: str, **options: str) -> Any:
        """Returns a key's value in a hashable form. The key may be one that cfgrib computes."""
        import cfgrib

        computed = cfgrib.COMPUTED_KEYS.get(key)
        try:
            value = computed[0](self, **options) if computed else self[key]
        except (KeyError, IndexError, TypeError, ValueError):
            return UNDEFINED
        return tuple(np.asarray(value).tolist()) if isinstance(value, np.ndarray | list) else value

    @property
    def content(self) -> str:
        """A digest of its bytes."""
        return digest(read_field(self.file, self.spans))

    @property
    def qualities(self) -> dict[str, Any]:
        """The keys that narrow down its parameter, such as a percentile or a wavelength.

        They are all those of the product section that are not known to mean something else.
        """
        if "qualities" not in self.product:
            names = list(self) if self["edition"] == 2 else list(_PRODUCT_SECTION)
            first, last = map(names.index, _PRODUCT_SECTION)
            own = (name for name in names[first + 1 : last] if not _NO_QUALITY.fullmatch(name))
            found = {name: value for name in own if (value := self.value(name)) != UNSET}
            self.product["qualities"] = dict(_unscaled(found))
        return self.product["qualities"]

    def is_at_surface_in_first_edition(self) -> bool:
        """Whether its level is part of its parameter, which ECMWF's GRIB 1 puts at the surface."""
        import eccodes

        if self["edition"] != 2 or self.get("centre") != "ecmf":
            return False
        with opened(read_headers(self.file, self.spans)) as handle:
            eccodes.codes_set(handle, "typeOfLevel", "surface")
            return read_key(handle, "paramId") != self.get("paramId")

    def _check_size(self, handle: int) -> None:
        """Raises ValueError unless it has a value or a mark for each point of its grid."""
        import eccodes

        room = sum(size for _, size in self.spans) - 4 - self.get("offsetBeforeData", 0)
        simple = self.get("packingType") == "grid_simple"
        short = simple and self["bitsPerValue"] * self["numberOfValues"] > 8 * room
        if short or eccodes.codes_get_size(handle, "values") != self["numberOfPoints"]:
            raise ValueError(f"the values at byte {self.spans[0][0]:,} do not fit their grid")

    def plain_packing(self) -> tuple[int, float, float] | None:
        """Returns the offset, scale and reference of values that are just rows of 16-bit integers.

        Scaling those in float32 is exact up to the final rounding, and so gives what ecCodes does.
        """
        others = ("decimalScaleFactor", "bitmapPresent", *SWAPPED_ROWS)
        if self.get("packingType") != "grid_simple" or self["bitsPerValue"] != 16:
            return None
        if len(self.spans) > 1 or any(map(self.get, others)):
            return None
        exponent, reference = self["binaryScaleFactor"], self["referenceValue"]
        offset = self.spans[0][0] + int(self["offsetBeforeData"])
        exact = abs(exponent) < 100 and float(np.float32(reference)) == reference
        return (offset, 2.0**exponent, reference) if exact else None

    def fits_float32(self) -> bool:
        """Returns whether float32 tells apart all the values that its packing can hold."""
        if (bits := self.get("bitsPerValue")) is None or "ieee" in self["packingType"]:
            return self.get("precision", 1) == 1
        # Values are (reference + n * 2**binary) / 10**decimal, and dividing may cost one bit.
        low = self.get("referenceValue", 0) * 2.0 ** -self.get("binaryScaleFactor", 0)
        most = 2**23 if self.get("decimalScaleFactor") else 2**24
        return not bits or max(abs(low), abs(low + 2**bits - 1)) <= most
