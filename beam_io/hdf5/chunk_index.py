"""Finds where an HDF5 dataset's bytes lie in its file, and how they are encoded.

No value is read. References and reads by range both go by this index.
"""

import math
import operator
from dataclasses import dataclass

import h5py
import numpy as np

from beam_io.engine import grid
from beam_io.engine.byte_ranges import Filters
from beam_io.engine.grid import Shape
from beam_io.hdf5.files import File
from beam_io.values import JSON, native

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


def filters_of(dataset: h5py.Dataset) -> Filters:
    """Returns how the dataset's numbers become bytes, or raises `Unreferable`."""
    dtype = dataset.dtype
    if dataset.id.get_type() != h5py.h5t.py_create(dtype, logical=True):
        raise Unreferable("has a type whose bits HDF5 rearranges as it reads")
    return Filters.of(_codecs(dataset.id.get_create_plist()), dtype.str.startswith(">"))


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


def read_chunked(file: File, path: str, shape: Shape, filters: Filters) -> Chunked:
    """Lists a dataset's chunks, and raises `Unreferable` if any is not encoded like the others.

    `shape` is that of its dimensions, than which the dataset itself may be shorter.
    """
    dataset = file.dataset(path)
    stored, chunks, dtype = dataset.shape, dataset.chunks, native(dataset.dtype)
    if any(n < full and n % c for n, full, c in zip(stored, shape, chunks, strict=True)):
        raise Unreferable("is shorter than its dimensions, and ends inside a chunk")
    found: list[h5py.h5d.StoreInfo] = []
    dataset.id.chunk_iter(found.append)
    if any(chunk.filter_mask for chunk in found):
        raise Unreferable("has chunks that were stored without some of its filters")
    if any(map(operator.mod, stored, chunks)) and filters.compresses:
        ends = ((c.size, map(operator.add, c.chunk_offset, chunks)) for c in found)
        at_edge = {size for size, end in ends if any(map(operator.gt, end, stored))}
        # HDF5 has an option to leave these unfiltered, which no mask records.
        if at_edge == {math.prod(chunks) * dtype.itemsize}:
            raise Unreferable("has chunks at its edge that were stored without its filters")
    counts = tuple(map(grid.ceil_div, shape, chunks))
    base = _offset_base(file, dataset, found[0]) if found else 0

    def number(corner: Shape) -> int:
        total = 0
        for start, size, count in zip(corner, chunks, counts, strict=True):
            total = total * count + start // size
        return total

    rows = sorted((number(c.chunk_offset), base + c.byte_offset, c.size) for c in found)
    check_within(file, path, max((offset + size for _, offset, size in rows), default=0))
    blank = dataset.fillvalue if len(rows) < math.prod(counts) else 0
    return Chunked(filters, chunks, counts, np.array(rows, np.int64), np.array(blank, dtype))


def plain_offset(file: File, dataset: h5py.Dataset, dtype: np.dtype) -> int | None:
    """Returns where the dataset's values start, if the file has them as an array of `dtype` would.

    That takes numbers in one block or one chunk, without filters.
    """
    raw, shape, properties = dataset.id, dataset.shape, dataset.id.get_create_plist()
    if dtype.kind not in "iuf" or properties.get_nfilters() or not file.head.startswith(b"\x89HDF"):
        return None
    if raw.get_type() != h5py.h5t.py_create(dtype):
        return None
    if properties.get_layout() != h5py.h5d.CHUNKED:
        is_whole = raw.get_storage_size() == math.prod(shape) * dtype.itemsize
        return raw.get_offset() if is_whole else None
    if (chunks := properties.get_chunk())[1:] != shape[1:] or chunks[0] < shape[0]:
        return None
    chunk = raw.get_chunk_info_by_coord((0,) * len(shape))
    return chunk.byte_offset if chunk.size == math.prod(chunks) * dtype.itemsize else None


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


def check_within(file: File, path: str, end: int) -> None:
    if end > file.size:
        raise ValueError(f"truncated: {path!r} ends at byte {end:,} of {file.size:,}")
