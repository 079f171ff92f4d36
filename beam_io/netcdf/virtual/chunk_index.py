"""Finds where a variable's bytes lie in its file, and how they are encoded. No value is read."""

import collections
import functools
import math
import operator
import threading
from collections.abc import Iterable
from dataclasses import dataclass

import h5py
import numpy as np

from beam_io.engine import grid
from beam_io.engine.byte_ranges import Filters, chunk_count
from beam_io.engine.grid import Shape
from beam_io.hdf5.files import File, peek_file
from beam_io.hdf5.traces import Traces
from beam_io.netcdf.read.classic import ClassicArray
from beam_io.netcdf.read.header import SourceArray
from beam_io.storage.source import Source
from beam_io.values import JSON

_FEW_CHUNKS, _REMEMBERED_FILES = 1024, 128
_SHUFFLE, _FLETCHER32 = h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32
_CODECS: dict[int, dict[str, JSON]] = {
    # Decoding needs no level, so files that differ only there can share an array.
    h5py.h5z.FILTER_DEFLATE: {"id": "zlib", "level": 4},
    _FLETCHER32: {"id": "fletcher32"},
    307: {"id": "bz2", "level": 9},
    32001: {"id": "blosc", "cname": "lz4", "clevel": 5, "shuffle": 0, "blocksize": 0},
    32015: {"id": "zstd", "level": 3},
}
"""The numcodecs configuration that undoes each HDF5 filter."""


class Unreferable(Exception):
    """No byte range gives the variable's values. The message completes "in the file, it ..."."""


@dataclass(frozen=True)
class Strided:
    """The index of a variable without chunks, whose numbers lie at regular distances."""

    filters: Filters
    offset: int
    strides: Shape


@dataclass(frozen=True, eq=False)
class Chunked:
    """The index of a chunked HDF5 dataset."""

    filters: Filters
    chunks: Shape
    counts: Shape
    """The number of chunks along each axis."""
    written: np.ndarray
    """A sorted row for each chunk in the file: its number in C order, its offset and its size."""
    blank: np.ndarray
    """The value that unwritten chunks read as."""

    @property
    def blanks(self) -> int:
        """The number of chunks that were never written."""
        return math.prod(self.counts) - len(self.written)

    def find(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the offsets and sizes of those chunks, with zeros for unwritten ones."""
        if not len(self.written):
            return np.zeros_like(numbers), np.zeros_like(numbers)
        at = np.minimum(np.searchsorted(self.written[:, 0], numbers), len(self.written) - 1)
        rows = self.written[at]
        there = rows[..., 0] == numbers
        return np.asarray(rows[..., 1] * there), np.asarray(rows[..., 2] * there)


ChunkIndex = Strided | Chunked
Indexes = dict[str | int, ChunkIndex | str]
"""The index of each array by its address, or else the reason why it has none."""

_remembered: collections.OrderedDict[Source, Indexes] = collections.OrderedDict()
_remembered_lock = threading.Lock()


def remember_indexes(
    file: File, source: Source, arrays: Iterable[SourceArray], traces: Traces
) -> None:
    """Reads chunk indexes while the opener has the file open, and keeps them for `read_indexes`.

    That usually runs in the same process. Only short indexes are read, since a step may yet drop
    the variable.
    """
    if file.path is not None and file.is_hdf5:
        few = (a for a in arrays if not a.chunks or chunk_count(a.shape, a.chunks) <= _FEW_CHUNKS)
        found = _read_indexes([a for a in few if a.dtype.kind not in "OS"], traces, file)
        with _remembered_lock:
            _remembered[source] = found
            if len(_remembered) > _REMEMBERED_FILES:
                _remembered.popitem(last=False)


def read_indexes(source: Source, arrays: Iterable[SourceArray]) -> Indexes:
    """Returns the arrays' indexes, and opens the source only for those that were not remembered."""
    with _remembered_lock:
        found = _remembered.pop(source, {})
    if others := [array for array in arrays if array.address not in found]:
        found |= peek_file(source, functools.partial(_read_indexes, others, Traces()))[0]
    return found


def _read_indexes(arrays: list[SourceArray], traces: Traces, file: File) -> Indexes:
    found: Indexes = {}
    for array in arrays:
        try:
            found[array.address] = _read_index(file, array, traces)
        except Unreferable as obstacle:
            found[array.address] = str(obstacle)
    return found


def _read_index(file: File, array: SourceArray, traces: Traces) -> ChunkIndex:
    """Returns an array's index, or raises `Unreferable` if no byte ranges give its values."""
    if isinstance(array, ClassicArray):
        return Strided(Filters((), array.dtype.itemsize > 1), array.address, array.strides)
    filters, stored, offset = traces.read(
        file, ("storage", array.address, array.shape), functools.partial(_header, array)
    )
    if array.chunks is not None:
        return _chunked(file, array, filters, stored, array.chunks)
    shape, size = array.shape, array.dtype.itemsize
    _check_within(file, array, offset + math.prod(shape) * size)
    return Strided(
        filters, offset, tuple(math.prod(shape[a + 1 :]) * size for a in range(len(shape)))
    )


def _header(array: SourceArray, file: File) -> tuple[Filters, Shape, int]:
    """Returns an HDF5 dataset's filters, its own shape, and its offset if it has no chunks."""
    dataset = file.dataset(str(array.address))
    properties, dtype = dataset.id.get_create_plist(), dataset.dtype
    if dataset.id.get_type() != h5py.h5t.py_create(dtype, logical=True):
        raise Unreferable("has a type whose bits HDF5 rearranges as it reads")
    filters = Filters.of(_codecs(properties), dtype.str.startswith(">"))
    if (layout := properties.get_layout()) == h5py.h5d.CHUNKED:
        return filters, dataset.shape, 0
    if layout != h5py.h5d.CONTIGUOUS:
        raise Unreferable("lies within the header (HDF5's compact layout)")
    if dataset.shape != array.shape:
        raise Unreferable("is shorter than its dimensions")
    if not dataset.id.get_storage_size():
        raise Unreferable("was never written")
    return filters, dataset.shape, dataset.id.get_offset()


def _codecs(properties: h5py.h5p.PropDCID) -> list[dict[str, JSON]]:
    """Translates an HDF5 filter pipeline to numcodecs configurations, or raises `Unreferable`."""
    codecs: list[dict[str, JSON]] = []
    for position in range(properties.get_nfilters()):
        code, _, settings, name = properties.get_filter(position)
        if code in _CODECS:
            codecs.append(_CODECS[code])
        elif code != _SHUFFLE:
            known = name.decode(errors="replace").partition(";")[0] or code
            raise Unreferable(f"uses the HDF5 filter {known}, for which Zarr has no codec")
        elif (width := settings[0]) > 1:
            # HDF5 leaves over the bytes that make no whole number, and numcodecs refuses them.
            if codecs and (codecs != [_CODECS[_FLETCHER32]] or 4 % width):
                raise Unreferable(f"is shuffled after {codecs[-1]['id']}, which Zarr cannot undo")
            codecs.append({"id": "shuffle", "elementsize": width})
    return codecs


def _chunked(
    file: File, array: SourceArray, filters: Filters, stored: Shape, chunks: Shape
) -> Chunked:
    """Lists a dataset's chunks, and raises `Unreferable` if any is not encoded like the others.

    `stored` is the dataset's own shape, which may be shorter than its dimensions.
    """
    if any(n < full and n % c for n, full, c in zip(stored, array.shape, chunks, strict=True)):
        raise Unreferable("is shorter than its dimensions, and ends inside a chunk")
    found: list[h5py.h5d.StoreInfo] = []
    (dataset := file.dataset(str(array.address))).id.chunk_iter(found.append)
    if any(chunk.filter_mask for chunk in found):
        raise Unreferable("has chunks that were stored without some of its filters")
    if any(map(operator.mod, stored, chunks)) and filters.compresses:
        ends = ((c.size, map(operator.add, c.chunk_offset, chunks)) for c in found)
        at_edge = {size for size, end in ends if any(map(operator.gt, end, stored))}
        # HDF5 has an option to leave these unfiltered, which no mask records.
        if at_edge == {math.prod(chunks) * array.dtype.itemsize}:
            raise Unreferable("has chunks at its edge that were stored without its filters")
    counts = tuple(map(grid.ceil_div, array.shape, chunks))
    base = _offset_base(file, dataset, found[0]) if found else 0

    def number(corner: Shape) -> int:
        total = 0
        for start, size, count in zip(corner, chunks, counts, strict=True):
            total = total * count + start // size
        return total

    rows = sorted((number(c.chunk_offset), base + c.byte_offset, c.size) for c in found)
    _check_within(file, array, max((offset + size for _, offset, size in rows), default=0))
    blank = dataset.fillvalue if len(rows) < math.prod(counts) else 0
    return Chunked(filters, chunks, counts, np.array(rows, np.int64), np.array(blank, array.dtype))


def _offset_base(file: File, dataset: h5py.Dataset, chunk: h5py.h5d.StoreInfo) -> int:
    """Returns what to add to chunk offsets to get offsets in the file, by trying one chunk.

    Releases of HDF5 differ in whether a chunk's offset counts the user block.
    """
    if file.read(0, 4) == b"\x89HDF":
        return 0
    _, data = dataset.id.read_direct_chunk(chunk.chunk_offset)
    bases = (0, file.hdf5.userblock_size)
    fitting = [base for base in bases if file.read(chunk.byte_offset + base, chunk.size) == data]
    if len(fitting) != 1:
        raise Unreferable("lies after a user block, at an offset that cannot be confirmed")
    return fitting[0]


def _check_within(file: File, array: SourceArray, end: int) -> None:
    if end > file.size:
        raise ValueError(f"truncated: {array.address!r} ends at byte {end:,} of {file.size:,}")
