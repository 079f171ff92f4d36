"""Small arrays as hashable values, compact forms for many records, and exact casts."""

import functools
import itertools
import json
import math
import operator
import pickle
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeAlias, TypeVar

import numpy as np
import xxhash
from numcodecs import Shuffle, Zstd
from numpy.typing import ArrayLike, DTypeLike

JSON: TypeAlias = "Mapping[str, JSON] | Sequence[JSON] | str | float | None"
T = TypeVar("T")
TEXT_ITEM_BYTES = 128
"""What one Python string is assumed to take in memory."""


class Compact:
    """A base for dataclasses with slots, of which the planner holds several for each file.

    They pickle as their fields' values, which is several times faster than the default for slots.
    """

    __slots__ = ()
    __match_args__: ClassVar[tuple[str, ...]]

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), _getter(self.__match_args__)(self)


@functools.cache
def _getter(fields: tuple[str, ...]) -> Callable[[object], tuple[object, ...]]:
    return operator.attrgetter(*fields)


@dataclass(frozen=True, slots=True)
class Values(Compact):
    """An array that can be compared, hashed and shared. Object arrays hold text."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes
    compressed: bool = False

    @classmethod
    def of(cls, array: ArrayLike, compress: bool = False) -> "Values":
        array = np.asarray(array)
        data = _as_bytes(array)
        data = zlib.compress(data, 1) if compress else data
        return cls(sys.intern(array.dtype.str), array.shape, data, compress)

    def plain(self) -> bytes:
        """The array's bytes, decompressed."""
        return zlib.decompress(self.data) if self.compressed else self.data

    def array(self) -> np.ndarray:
        data = self.plain()
        if self.dtype == "|O":
            return np.array(json.loads(data), dtype=object).reshape(self.shape)
        return np.ndarray(self.shape, self.dtype, data)


class Packed(Generic[T]):
    """Records that are only ever gone through in order, held as compressed pickles."""

    PART = 4096
    """The number of records in one pickle."""

    def __init__(self, records: Iterable[T]) -> None:
        self._parts, rest = [], iter(records)
        while part := list(itertools.islice(rest, self.PART)):
            self._parts.append(Zstd(1).encode(pickle.dumps(part, pickle.HIGHEST_PROTOCOL)))

    def __iter__(self) -> Iterator[T]:
        return (one for part in self._parts for one in pickle.loads(Zstd().decode(part)))


def compress_numbers(data: bytes) -> bytes:
    """Compresses an array's bytes, so that evenly spaced numbers shrink to almost nothing.

    Equal bytes give equal results, so they can be compared without being decompressed.
    """
    return Zstd(1).encode(_shuffle(data).encode(data))


def decompress_numbers(data: bytes) -> bytes:
    shuffled = Zstd().decode(data)
    return bytes(_shuffle(shuffled).decode(shuffled))


def _shuffle(data: bytes) -> Shuffle:
    return Shuffle(math.gcd(len(data), 8))


def _as_bytes(array: np.ndarray) -> bytes:
    return json.dumps(array.ravel().tolist()).encode() if array.dtype == object else array.tobytes()


def digest(*parts: "np.ndarray | Values | bytes | JSON | tuple[object, ...]") -> str:
    """A digest of arrays, bytes, and built-in values, which count by their `repr`.

    Caches and manifests hold some, so the algorithm is fixed.
    """
    state = xxhash.xxh3_128()
    for part in parts:
        if isinstance(part, np.ndarray):
            state.update(f"{part.dtype.descr}{part.shape}".encode())
            part = _as_bytes(part)
        elif isinstance(part, Values):
            part = part.plain()
        state.update(part if isinstance(part, bytes) else repr(part).encode())
    return state.hexdigest()


def item_bytes(dtype: DTypeLike | None) -> int:
    """The memory that one item of this type is assumed to take."""
    dtype = np.dtype(dtype)
    return TEXT_ITEM_BYTES if dtype.kind in "OT" else max(dtype.itemsize, 1)


def native(dtype: DTypeLike) -> np.dtype:
    """The type in this machine's byte order, without h5py's metadata."""
    dtype = np.dtype(dtype)
    return np.dtype(dtype.str).newbyteorder("=") if dtype.kind in "biufcSUO" else dtype


def flattened(array: np.ndarray) -> np.ndarray:
    """`ravel`, but twice as fast on a box with short rows, by copying each row as one item."""
    rows = array.ndim > 1 and array.size and array.strides[-1] == array.itemsize
    if not rows or array.dtype.kind not in "iufc" or array.flags.c_contiguous:
        return array.ravel()
    return array.view(f"V{array.shape[-1] * array.itemsize}").ravel().view(array.dtype)


def exact_cast(values: np.ndarray, dtype: DTypeLike) -> tuple[np.ndarray, np.ndarray]:
    """The values as `dtype`, and those among them that the cast changed."""
    dtype = np.dtype(dtype)
    # NumPy calls int64 to float64 safe, though it rounds above 2**53.
    rounds = values.dtype.kind in "iu" and values.itemsize == 8 and dtype.kind in "fc"
    if np.can_cast(values.dtype, dtype) and not rounds:
        return values.astype(dtype, copy=False), np.empty(0, values.dtype)
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(dtype)
        back = (cast.real if values.dtype.kind != "c" else cast).astype(values.dtype)
    changed = (cast != values) | (back != values)
    if values.dtype.kind in "fc" and dtype.kind in "fc":
        changed &= ~np.isnan(values)
    return cast, values[changed]


def as_text(value: str | bytes) -> str:
    """Decodes text from a file. Bytes that are not UTF-8 are read as Latin-1, which loses none."""
    if isinstance(value, str):
        value = value.encode(errors="surrogateescape")
    try:
        return value.decode()
    except UnicodeDecodeError:
        return value.decode("latin-1")
