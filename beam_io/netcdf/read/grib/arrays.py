"""The lazy arrays of a GRIB file. A message is a chunk, and is decoded where it is read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from beam_io.engine import grid
from beam_io.engine.grid import Region, Shape
from beam_io.hdf5.files import File
from beam_io.netcdf.read.grib.framing import Span, read_field
from beam_io.netcdf.read.grib.grids import grid_of, in_rows
from beam_io.netcdf.read.grib.messages import MISSING, Message, opened
from beam_io.netcdf.read.grib.naming import Field, FullName
from beam_io.netcdf.read.lazy_variables import FileVariable
from beam_io.stores.opening import Container

_COLUMNS = [
    ("name", "i4"),
    ("start", "f8"),
    ("plain", [("offset", "i8"), ("scale", "f4"), ("reference", "f4")]),
]


@dataclass(frozen=True, eq=False)
class MessageArray:
    """A `SourceArray` whose last axes are a grid, with at most one message at each other place."""

    shape: Shape
    dtype: np.dtype
    address: str
    """The name that the variable was opened with."""
    table: np.ndarray
    """What `Field` says of the message at each place. `name` counts in `names`, and -1 is none."""
    names: tuple[FullName, ...]
    corner: Shape
    """The place of the table's first entry. A part of the array carries only its part of it."""

    @classmethod
    def of(
        cls, name: str, placed: dict[Shape, Field], places: Shape, points: Shape, dtype: np.dtype
    ) -> Self:
        most = max(len(field.message.spans) for field in placed.values())
        table = np.zeros(places, [("spans", "i8", (most, 2)), *_COLUMNS])
        table["name"], table["start"] = -1, np.nan
        names: dict[FullName, int] = {}
        for place, field in placed.items():
            spans = [*field.message.spans, *[(0, 0)] * most][:most]
            number = names.setdefault(field.name, len(names))
            table[place] = spans, number, field.start, field.plain_packing or (0, 0, 0)
        return cls((*places, *points), dtype, name, table, tuple(names), (0,) * len(places))

    @property
    def chunks(self) -> Shape:
        return (1,) * self.table.ndim + self.shape[self.table.ndim :]

    def entries(self, region: Region) -> np.ndarray:
        """Returns the part of the table for a region of the array."""
        spans = zip(region, self.corner, strict=False)
        return self.table[grid.slices(tuple((a - at, b - at) for (a, b), at in spans))]

    def read_into(self, file: Container, region: Region, out: np.ndarray) -> None:
        assert isinstance(file, File)
        entries, axes = self.entries(region), self.table.ndim
        for place in np.ndindex(entries.shape):
            entry, part = entries[place], out[place]
            if entry["name"] < 0:
                part[...] = np.nan
            elif entry["plain"]["offset"] and part.dtype == np.float32:
                _unpack(file, entry["plain"].item(), self.shape[axes:], region[axes:], part)
            else:
                _decode(
                    read_field(file, entry["spans"].tolist()),
                    self.shape[axes:],
                    region[axes:],
                    part,
                )


def _decode(message: bytes, shape: Shape, region: Region, out: np.ndarray) -> None:
    """Fills `out` with a region of a message's grid."""
    import eccodes

    with opened(message) as handle:
        out[...] = in_rows(eccodes.codes_get_values(handle), handle, shape)[grid.slices(region)]
    if not out.max() < MISSING:
        out[out == MISSING] = np.nan


def _unpack(
    file: File, packing: tuple[int, float, float], shape: Shape, region: Region, out: np.ndarray
) -> None:
    """Does what `_decode` does for `Message.plain_packing`, from only the rows that are needed."""
    offset, scale, low = packing
    (first, last), row = region[0], 2 * math.prod(shape[1:])
    packed = np.frombuffer(file.read(offset + first * row, (last - first) * row), ">u2")
    np.multiply(packed.reshape(-1, *shape[1:])[:, *grid.slices(region[1:])], np.float32(scale), out)
    out += low


@dataclass(frozen=True, eq=False)
class Messages(FileVariable):
    """A selection from a `MessageArray`."""

    array: MessageArray

    def _cut(self, region: Region) -> Self:
        """Also cuts the table, or else each of a file's many pieces would carry all of it."""
        part = super()._cut(region)
        if not grid.volume(region):
            return part
        chosen = [np.atleast_1d(own) for own in part.selection[: self.array.table.ndim]]
        box = tuple((int(own.min()), int(own.max()) + 1) for own in chosen)
        table, corner = self.array.entries(box), tuple(start for start, _ in box)
        return replace(part, array=replace(self.array, table=table, corner=corner))

    def column(self, name: str) -> np.ndarray:
        """Returns a column of the table with this array's axes, in which the grid is one point."""
        table = self.array.table[name]
        values = table.reshape(table.shape + (1,) * (len(self.selection) - table.ndim))
        for axis, at in enumerate(self.array.corner):
            values = values.take(np.atleast_1d(self.selection[axis]) - at, axis)
        taken = [axis for axis in range(values.ndim) if axis not in self.axes]
        return values.transpose(*self.axes, *taken).reshape([values.shape[a] for a in self.axes])


@dataclass(frozen=True)
class PointArray:
    """A `SourceArray` of the latitude or the longitude of each point of a message's grid."""

    shape: Shape
    address: str
    """Which of the two it is."""
    spans: Sequence[Span]
    dtype = np.dtype(np.float64)
    chunks = None

    def read_into(self, file: Container, region: Region, out: np.ndarray) -> None:
        assert isinstance(file, File)
        message = Message(file, self.spans)
        with message.handle():
            found = grid_of(message, geography=len(self.shape) > 1)
        out[...] = found.coordinates[self.address][grid.slices(region)]
