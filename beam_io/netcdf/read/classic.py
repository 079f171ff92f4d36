"""Reads netCDF's classic, 64-bit offset and CDF5 formats.

The netCDF library reads a truncated classic file without complaint, opens CDF5 only by path, and is
not thread-safe. The format is simple enough to read directly, by range too.
"""

import math
from dataclasses import dataclass

import numpy as np

from beam_io.engine import grid
from beam_io.engine.grid import Region, Shape
from beam_io.errors import UnreadableFile
from beam_io.hdf5.files import File
from beam_io.netcdf.read.header import Group, RawVariable, attribute
from beam_io.text import KiB, MiB
from beam_io.values import as_text

_TYPES = dict(enumerate(["i1", "S1", "i2", "i4", "f4", "f8", "u1", "u2", "u4", "i8", "u8"], 1))
_DIMENSIONS, _VARIABLES, _ATTRIBUTES = 10, 11, 12
"""The tags that start the header's lists of dimensions, variables and attributes."""
_LONGEST_NAME = 256


@dataclass(frozen=True)
class ClassicArray:
    """The `SourceArray` of a classic variable: big-endian numbers from byte `address` on."""

    shape: Shape
    dtype: np.dtype
    address: int
    strides: Shape
    chunks = None

    def read_into(self, file: File, region: Region, out: np.ndarray) -> None:
        corner = zip(region, self.strides, strict=True)
        if out.size:
            self._read(file, self.address + sum(at * step for (at, _), step in corner), out)

    def _read(self, file: File, start: int, out: np.ndarray) -> None:
        """Reads the bytes that span a box, in halves if they are many or many are not wanted.

        Between a variable's records lie those of the others, which on a disk are cheap to skip.
        """
        wanted = out.size * self.dtype.itemsize
        span = sum((n - 1) * step for n, step in zip(out.shape, self.strides, strict=True))
        span += self.dtype.itemsize
        most, tolerated = (MiB, wanted + wanted // 4) if file.path else (8 * MiB, 4 * wanted)
        if span > min(most, tolerated + 32 * KiB):
            axis = next(axis for axis, n in enumerate(out.shape) if n > 1)
            half, before = out.shape[axis] // 2, (slice(None),) * axis
            self._read(file, start, out[*before, :half])
            self._read(file, start + half * self.strides[axis], out[*before, half:])
            return
        stored = self.dtype.newbyteorder(">")
        out[...] = np.ndarray(out.shape, stored, file.read(start, span), strides=self.strides)


def read_header(file: File) -> dict[str, Group]:
    """Returns the file's one group, after checking that no variable overlaps another or the end."""
    cursor = _Cursor(file)
    records = cursor.count()
    dims = [(cursor.name(), cursor.count()) for _ in cursor.items(_DIMENSIONS)]
    group = Group(cursor.attrs(), dims={name: name for name, _ in dims})
    group.unlimited = {name for name, size in dims if size == 0}
    if len(group.dims) < len(dims) or len(group.unlimited) > 1:
        raise cursor.damaged()

    found = []
    for _ in cursor.items(_VARIABLES):
        name, ids = cursor.name(), [cursor.count() for _ in range(cursor.bounded_count())]
        attrs, dtype = cursor.attrs(), cursor.type()
        cursor.count()  # The variable's size, which overflows for large ones.
        offset = cursor.integer(4 if cursor.version == 1 else 8)
        if any(i >= len(dims) for i in ids) or any(dims[i][1] == 0 for i in ids[1:]):
            raise cursor.damaged()
        found.append((name, [dims[i] for i in ids], attrs, dtype, offset))

    fixed: list[tuple[int, int]] = []
    per_record: list[tuple[int, int]] = []
    for _, own, _, dtype, offset in found:
        size = math.prod(size or 1 for _, size in own) * dtype.itemsize
        (per_record if own and own[0][1] == 0 else fixed).append((offset, size))
    # No checksum guards an offset. One that is wrong would give another variable's bytes.
    free = cursor.at
    for offset, size in (*fixed, *per_record):
        if offset < free:
            raise cursor.damaged()
        free = offset + grid.round_up(size, 4)
    # Records are padded to four bytes, except those of a lone variable.
    record = (
        per_record[0][1]
        if len(per_record) == 1
        else sum(grid.round_up(size, 4) for _, size in per_record)
    )
    if records == cursor.streaming:
        records = max(file.size - per_record[0][0], 0) // record if record else 0

    end = 0
    for name, own, attrs, dtype, offset in found:
        shape = tuple(size or records for _, size in own)
        strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
        if own and own[0][1] == 0:
            strides[0] = record
        array = ClassicArray(shape, dtype, offset, tuple(strides))
        group.variables[name] = RawVariable(tuple(dim for dim, _ in own), attrs, array)
        if math.prod(shape):
            last = sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
            end = max(end, offset + last + dtype.itemsize)
    if len(group.variables) < len(found):
        raise cursor.damaged()
    if end > file.size:
        raise _truncated(file, f"its header describes {end:,}")
    return {"": group}


def _truncated(file: File, but: str) -> UnreadableFile:
    return UnreadableFile(
        f"{file.name} is truncated: it has {file.size:,} bytes, but {but}.\n"
        "Fetch or write the file again, or take it off the list."
    )


class _Cursor:
    """Reads the fields of a classic header one after the other."""

    def __init__(self, file: File) -> None:
        self._file, self.at = file, 4
        self._head = file.read(0, 32 * KiB)
        self.version = self._head[3]
        self._width = 8 if self.version == 5 else 4
        self.streaming = 256**self._width - 1
        """The record count by which a writer says that it did not know the number."""

    def damaged(self) -> UnreadableFile:
        return UnreadableFile(
            f"{self._file.name} has a damaged netCDF header.\nFetch or write the file again."
        )

    def _take(self, size: int) -> bytes:
        """Returns the next `size` bytes, and moves past their padding to a multiple of four."""
        start, self.at = self.at, self.at + grid.round_up(size, 4)
        if start + size > self._file.size:
            raise _truncated(self._file, "its header goes on beyond them")
        if start + size > len(self._head):
            self._head = self._file.read(0, 2 * (start + size))
        return self._head[start : start + size]

    def integer(self, width: int) -> int:
        return int.from_bytes(self._take(width))

    def count(self) -> int:
        return self.integer(self._width)

    def bounded_count(self) -> int:
        """Reads a count of things in the header, and refuses one that no real header could hold."""
        if (count := self.count()) > 64 * MiB:
            raise self.damaged()
        return count

    def items(self, tag: int) -> range:
        """Reads the start of a list that must have this tag, and returns a range over its items."""
        found, count = self.integer(4), self.bounded_count()
        if count and found != tag:
            raise self.damaged()
        return range(count)

    def name(self) -> str:
        """Reads a name, without the closing zero byte that some writers count as part of it."""
        size = self.count()
        if size > _LONGEST_NAME or not (name := self._take(size).partition(b"\0")[0]):
            raise self.damaged()
        return as_text(name)

    def type(self) -> np.dtype:
        if (code := self.integer(4)) not in _TYPES:
            raise self.damaged()
        return np.dtype(_TYPES[code])

    def attrs(self) -> dict[str, object]:
        attrs: dict[str, object] = {}
        for _ in self.items(_ATTRIBUTES):
            name, dtype = self.name(), self.type()
            data = self._take(self.bounded_count() * dtype.itemsize)
            value = data if dtype.kind == "S" else np.frombuffer(data, dtype.newbyteorder(">"))
            attrs.setdefault(name, attribute(name, value))
        return attrs
