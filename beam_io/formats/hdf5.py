"""Reading a region of an HDF5 dataset into a buffer.

Chunks under deflate, with or without shuffle, are taken raw and inflated by libdeflate, which is
about twice as fast as zlib and runs outside HDF5's global lock. All else goes through h5py.
"""

from dataclasses import dataclass

import deflate
import h5py
import numpy as np

from beam_io.planning import grid
from beam_io.planning.grid import Region, Shape
from beam_io.planning.values import as_text, item_bytes, native
from beam_io.text import KiB, MiB

MIN_TUNED_CHUNK = 4 * KiB
"""For smaller chunks, the cost per chunk in Python outweighs the faster inflate."""
_LIBRARY_BYTES = 8 * MiB
_DEFLATE, _SHUFFLE = h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE
_BUILT_IN = {_DEFLATE, _SHUFFLE, h5py.h5z.FILTER_FLETCHER32, h5py.h5z.FILTER_LZF}


@dataclass(frozen=True)
class _Tuned:
    chunks: Shape
    dtype: np.dtype
    shuffled: bool


def read_into(dataset: h5py.Dataset, region: Region, out: np.ndarray) -> None:
    if not grid.volume(region):
        return
    tuned = _tuned(dataset)
    if tuned is None:
        read_with_library(dataset, region, out)
        return
    for cell, part in grid.split(region, tuned.chunks):
        chunk = grid.cell_region(cell, tuned.chunks)
        view = out[grid.slices(grid.relative(part, region))]
        if not _read_chunk(dataset, tuned, chunk, part, view):
            read_with_library(dataset, part, view)


def read(dataset: h5py.Dataset, start: int, stop: int) -> np.ndarray:
    """Whole rows."""
    region = ((start, stop), *grid.whole(dataset.shape[1:]))
    out = np.empty(grid.shape_of(region), loaded_type(dataset))
    read_into(dataset, region, out)
    return out


def loaded_type(dataset: h5py.Dataset) -> np.dtype:
    """Strings of either kind become text."""
    return np.dtype(object) if dataset.dtype.kind == "S" else native(dataset.dtype)


def read_with_library(dataset: h5py.Dataset, region: Region, out: np.ndarray) -> None:
    if out.shape == dataset.shape and out.flags.c_contiguous and out.dtype.kind in "iuf":
        dataset.id.read(h5py.h5s.ALL, h5py.h5s.ALL, out)
        return
    if not region:
        out[...] = _decoded(np.asarray(dataset[()], dataset.dtype), out)
        return
    # Whole source chunks at a time, so that none is inflated twice.
    box = dataset.chunks or (1,) * len(region)
    most = _LIBRARY_BYTES // item_bytes(dataset.dtype)
    box = grid.grow(box, dataset.shape, reversed(range(len(box))), most)
    for _, part in grid.split(region, box):
        values = dataset[grid.slices(part)[:-1]]
        out[grid.slices(grid.relative(part, region))] = _decoded(values, out)


def _decoded(values: np.ndarray, out: np.ndarray) -> np.ndarray:
    if out.dtype != object:
        return values
    return np.array([as_text(text) for text in values.ravel().tolist()], object).reshape(
        values.shape
    )


def load_filter_plugins() -> None:
    """Registers zstd, blosc, bzip2 and others with HDF5."""
    import hdf5plugin  # noqa: F401


def _tuned(dataset: h5py.Dataset) -> _Tuned | None:
    properties = dataset.id.get_create_plist()
    if properties.get_layout() != h5py.h5d.CHUNKED:
        return None
    filters = [properties.get_filter(i)[0] for i in range(properties.get_nfilters())]
    if not _BUILT_IN.issuperset(filters):
        load_filter_plugins()
    dtype, chunks = dataset.dtype, properties.get_chunk()
    if filters not in ([_DEFLATE], [_SHUFFLE, _DEFLATE]) or dtype.kind not in "iuf":
        return None
    # A type with padding bits or an unusual layout is converted by HDF5 as it reads.
    if dataset.id.get_type() != h5py.h5t.py_create(np.dtype(dtype.str)):
        return None
    large = grid.volume(grid.whole(chunks)) * dtype.itemsize >= MIN_TUNED_CHUNK
    return _Tuned(chunks, dtype, len(filters) == 2) if large else None


def _read_chunk(
    dataset: h5py.Dataset, tuned: _Tuned, chunk: Region, part: Region, view: np.ndarray
) -> bool:
    """False for a chunk that is unwritten or not as expected, which the library then judges."""
    size = grid.volume(chunk) * tuned.dtype.itemsize
    try:
        # Without a buffer, h5py asks for a random amount of memory if no chunk is written.
        buffer = np.empty(size + size // 8, np.uint8)
        skipped, data = dataset.id.read_direct_chunk(tuple(start for start, _ in chunk), out=buffer)
        # Each bit of the mask is a filter that this chunk did without.
        if not skipped & (2 if tuned.shuffled else 1):
            data = deflate.zlib_decompress(data, size)
    except (OSError, RuntimeError, ValueError, deflate.DeflateError):
        return False
    if len(data) != size:
        return False
    if tuned.shuffled and not skipped & 1 and tuned.dtype.itemsize > 1:
        direct = part == chunk and view.dtype == tuned.dtype and view.flags.c_contiguous
        values = view if direct else np.empty(tuned.chunks, tuned.dtype)
        _unshuffle(data, values)
        if direct:
            return True
    else:
        values = np.frombuffer(data, tuned.dtype).reshape(tuned.chunks)
    view[...] = values[grid.slices(grid.relative(part, chunk))]
    return True


def _unshuffle(data: bytes, out: np.ndarray) -> None:
    planes = np.frombuffer(data, np.uint8).reshape(out.itemsize, -1)
    target = out.reshape(-1).view(np.uint8).reshape(-1, out.itemsize)
    for byte, plane in enumerate(planes):
        target[:, byte] = plane
