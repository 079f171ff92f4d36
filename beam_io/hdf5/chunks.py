"""Reading a region of an HDF5 dataset into a buffer.

Chunks under deflate, with or without shuffle, are taken raw and inflated by libdeflate, which is
about twice as fast as zlib and runs outside HDF5's global lock. All else goes through h5py.
"""

import contextlib
import itertools
import math
import struct
from collections.abc import Iterator
from typing import Any

import deflate
import h5py
import hdf5plugin
import numcodecs
import numpy as np

from beam_io.engine import grid
from beam_io.engine.grid import Region, Shape
from beam_io.text import KiB, MiB
from beam_io.values import as_text, item_bytes, native

MIN_TUNED_CHUNK = 4 * KiB
"""For chunks smaller than this, the cost per chunk in Python outweighs the faster inflate."""
_LIBRARY_BYTES = 8 * MiB
_UNSHUFFLED_AT_ONCE = 2**16
"""The number of values that are unshuffled at once, which fit in the processor's cache."""
_BLOSC_SHUFFLED, _BLOSC_UNSPLIT = 0x01, 0x10
_DEFLATE, _SHUFFLE = h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE

# Importing hdf5plugin is not enough, since the filters that netCDF4 puts on HDF5's path then come
# first. Their zstd refuses data that was written at the default level.
for _name in hdf5plugin.FILTERS:
    with contextlib.suppress(RuntimeError):  # The caller has a dataset open that uses it.
        hdf5plugin.register(_name)


def read_into(dataset: h5py.Dataset, region: Region, out: np.ndarray) -> None:
    """Fills `out`, which has the region's shape, with that region of the dataset."""
    if not grid.volume(region):
        return
    if (deflated := _Deflated.of(dataset)) is None:
        _read_with_library(dataset, region, out)
        return
    for corner, part, place in chunks_in(region, deflated.chunks):
        if not deflated.read(corner, part, view := out[place]):
            spans = ((at + own.start, at + own.stop) for at, own in zip(corner, part, strict=True))
            _read_with_library(dataset, tuple(spans), view)


def chunks_in(region: Region, chunks: Shape) -> Iterator[Iterator[tuple[Any, ...]]]:
    """Yields each chunk's corner, its part of the region, and that part's place in the region."""
    return (zip(*cuts, strict=True) for cuts in itertools.product(*map(_cuts, region, chunks)))


def _cuts(span: tuple[int, int], size: int) -> Iterator[tuple[int, slice, slice]]:
    """Yields each chunk's start along one axis, its part of the span, and that part's place.

    `grid.split` would take half as long again as inflating does, for anndata's small chunks.
    """
    start, stop = span
    for at in range(start - start % size, stop, size):
        low, high = max(at, start), min(at + size, stop)
        yield at, slice(low - at, high - at), slice(low - start, high - start)


def read(dataset: h5py.Dataset) -> np.ndarray:
    out = np.empty(dataset.shape, loaded_type(dataset))
    read_into(dataset, grid.whole(dataset.shape), out)
    return out


def loaded_type(dataset: h5py.Dataset) -> np.dtype:
    """Returns the dtype that values are read as: in native byte order, and `object` for strings."""
    return np.dtype(object) if dataset.dtype.kind == "S" else native(dataset.dtype)


def _read_with_library(dataset: h5py.Dataset, region: Region, out: np.ndarray) -> None:
    if out.shape == dataset.shape and out.flags.c_contiguous and out.dtype.kind in "iuf":
        out.fill(0)  # HDF5 skips what was never written, if the dataset has no fill.
        dataset.id.read(h5py.h5s.ALL, h5py.h5s.ALL, out)
        return
    # Whole source chunks at a time, so that none is inflated twice.
    box = dataset.chunks or (1,) * len(region)
    most = _LIBRARY_BYTES // item_bytes(dataset.dtype)
    box = grid.grow(box, dataset.shape, reversed(range(len(box))), most)
    as_stored = out.dtype.kind in "iuf" and out.dtype == dataset.dtype
    for _, part in grid.split(region, box):
        view = out[grid.slices(grid.relative(part, region))]
        if as_stored and view.flags.c_contiguous:  # This saves a copy.
            view.fill(0)
            space = dataset.id.get_space()
            space.select_hyperslab(tuple(start for start, _ in part), view.shape)
            dataset.id.read(h5py.h5s.create_simple(view.shape), space, view)
        else:
            values = dataset[grid.slices(part)[:-1]]
            view[...] = _decode(values) if out.dtype == object else values


def _decode(values: np.ndarray | bytes) -> np.ndarray:
    """Applies `as_text` to each value. Where all are UTF-8, one call decodes them together."""
    with contextlib.suppress(TypeError, ValueError):
        texts = b"\0".join(np.ravel(values).tolist()).decode().split("\0")
        return np.array(texts, object).reshape(np.shape(values))
    return np.asarray(np.frompyfunc(as_text, 1, 1)(values), object)


class _Deflated:
    """Reads the raw chunks of a dataset, and inflates them with libdeflate."""

    def __init__(
        self, raw: h5py.h5d.DatasetID, chunks: Shape, dtype: np.dtype, shuffled: bool
    ) -> None:
        self._id, self.chunks, self._dtype, self._shuffled = raw, chunks, dtype, shuffled
        self._size = math.prod(chunks) * dtype.itemsize
        # Without a buffer, h5py asks for a random amount of memory if no chunk is written.
        self._buffer = np.empty(self._size + self._size // 8, np.uint8)

    @classmethod
    def of(cls, dataset: h5py.Dataset) -> "_Deflated | None":
        """Returns None for a dataset whose filters, type or chunk size call for h5py."""
        properties = dataset.id.get_create_plist()
        if properties.get_layout() != h5py.h5d.CHUNKED:
            return None
        filters = [properties.get_filter(i)[0] for i in range(properties.get_nfilters())]
        if filters not in ([_DEFLATE], [_SHUFFLE, _DEFLATE]):
            return None
        dtype, chunks = (stored := dataset.id.get_type()).dtype, properties.get_chunk()
        # A type with padding bits or an unusual layout is converted by HDF5 as it reads.
        if dtype.kind not in "iuf" or stored != h5py.h5t.py_create(np.dtype(dtype.str)):
            return None
        large = math.prod(chunks) * dtype.itemsize >= MIN_TUNED_CHUNK
        return cls(dataset.id, chunks, dtype, len(filters) == 2) if large else None

    def read(self, corner: Shape, part: tuple[slice, ...], view: np.ndarray) -> bool:
        """Copies a part of the chunk at `corner` into `view`.

        It returns False for a chunk that is unwritten or not as expected, which h5py then judges.
        """
        try:
            skipped, data = self._id.read_direct_chunk(corner, out=self._buffer)
            # Each bit of the mask is a filter that this chunk did without.
            if not skipped & (2 if self._shuffled else 1):
                data = deflate.zlib_decompress(data, self._size)
        except (OSError, RuntimeError, ValueError, deflate.DeflateError):
            return False
        if len(data) != self._size:
            return False
        copy_part(data, self.chunks, self._dtype, self._shuffled and not skipped & 1, part, view)
        return True


def copy_part(
    data: bytes,
    shape: Shape,
    dtype: np.dtype,
    shuffled: bool,
    part: tuple[slice, ...],
    view: np.ndarray,
) -> None:
    """Copies a part of an inflated chunk, which may still be shuffled, into `view`."""
    if not shuffled or dtype.itemsize == 1:
        view[...] = np.ndarray(shape, dtype, data)[part]
    elif view.shape == shape and view.dtype == dtype and view.flags.c_contiguous:
        _unshuffle(data, view)
    else:
        _unshuffle(data, values := np.empty(shape, dtype))
        view[...] = values[part]


def _unshuffle(data: bytes, out: np.ndarray) -> None:
    """Has Blosc unshuffle the bytes, with vector instructions that NumPy lacks.

    Its chunk format allows one block that is shuffled and not compressed: a header, where the block
    starts, its size, and its bytes.
    """
    planes = np.frombuffer(data, np.uint8).reshape(out.itemsize, -1)
    target = out.reshape(-1).view(np.uint8).reshape(-1, out.itemsize)
    for start in range(0, out.size, _UNSHUFFLED_AT_ONCE):
        part = slice(start, start + _UNSHUFFLED_AT_ONCE)
        size, flags = target[part].size, _BLOSC_SHUFFLED | _BLOSC_UNSPLIT
        head = struct.pack("<4B5i", 2, 1, flags, out.itemsize, size, size, 24 + size, 20, size)
        numcodecs.blosc.decompress(b"".join([head, *planes[:, part]]), target[part])
