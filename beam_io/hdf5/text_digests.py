"""Digests a dataset of variable-length text from the file's own bytes, without making any string.

HDF5 keeps each string as an object in a heap, and the dataset holds only references to those. It
follows them one at a time, which for a table of genes takes longer than all else in a small file.
"""

import os
import struct

import deflate
import h5py
import numpy as np

from beam_io.values import digest

_REFERENCE = np.dtype([("size", "<u4"), ("heap", "<u8"), ("index", "<u4")])
_HEAP = struct.Struct("<8sQ")
"""A heap begins with a signature and version, and with its size."""
_OBJECT = struct.Struct("<H6xQ")
"""An object begins with its index and size. Its bytes follow, padded to whole words of 8."""


def text_digest(dataset: h5py.Dataset) -> str | None:
    """Returns a digest that only datasets with the same strings share, wherever in their files
    those lie. It returns None for a dataset that is not laid out as one plain write leaves it."""
    file = h5py.h5i.get_file_id(dataset.id)
    properties = file.get_create_plist()
    plain = properties.get_sizes() == (8, 8) and not properties.get_userblock()
    if not (plain and dataset.ndim == 1 and file.get_access_plist().get_driver() == h5py.h5fd.SEC2):
        return None
    try:
        handle = file.get_vfd_handle()
        references = np.frombuffer(_references(dataset, handle), _REFERENCE, len(dataset))
        return digest(_objects(references, handle))
    except (OSError, OverflowError, RuntimeError, ValueError, struct.error, deflate.DeflateError):
        return None


def _references(dataset: h5py.Dataset, handle: int) -> bytes:
    """Reads the dataset as it is stored, or raises `ValueError` if that needs another filter."""
    if (offset := dataset.id.get_offset()) is not None:
        return os.pread(handle, len(dataset) * _REFERENCE.itemsize, offset)
    properties = dataset.id.get_create_plist()
    filters = [properties.get_filter(i)[0] for i in range(properties.get_nfilters())]
    if not dataset.chunks or filters not in ([], [h5py.h5z.FILTER_DEFLATE]):
        raise ValueError
    size, parts = dataset.chunks[0] * _REFERENCE.itemsize, []
    # Without a buffer, h5py asks for a random amount of memory if no chunk is written.
    buffer = np.empty(2 * size + 64, np.uint8)
    for start in range(0, len(dataset), dataset.chunks[0]):
        skipped, data = dataset.id.read_direct_chunk((start,), out=buffer)
        parts.append(
            deflate.zlib_decompress(data, size) if filters and not skipped else bytes(data)
        )
        if len(parts[-1]) != size:
            raise ValueError
    return b"".join(parts)


def _objects(references: np.ndarray, handle: int) -> np.ndarray:
    """Returns the words of each reference's object in turn, with zero for its index. It raises
    `ValueError` unless the objects that share a heap follow each other there."""
    order = (references["heap"] << 16 | references["index"]).argsort(kind="stable")
    heaps, sizes, indexes = (references[field][order] for field in ("heap", "size", "index"))
    lengths = 2 + ((sizes.astype(np.int64) + 7) >> 3)
    starts = lengths.cumsum() - lengths
    firsts = np.flatnonzero(np.append(True, heaps[1:] != heaps[:-1]))
    runs = heaps[firsts], indexes[firsts], np.add.reduceat(lengths, firsts) * 8
    parts = (_run(handle, *run) for run in zip(*(own.tolist() for own in runs), strict=True))
    words = np.frombuffer(bytearray().join(parts), "<u8")
    if (words[starts] & 0xFFFF != indexes).any() or (words[starts + 1] != sizes).any():
        raise ValueError
    words[starts] = 0
    starts[order], lengths[order] = starts.copy(), lengths.copy()
    return words[np.repeat(starts - lengths.cumsum() + lengths, lengths) + np.arange(len(words))]


def _run(handle: int, heap: int, index: int, length: int) -> bytes:
    """Returns `length` bytes of a heap, from where the object with that index begins."""
    signature, size = _HEAP.unpack(os.pread(handle, _HEAP.size, heap))
    if not signature.startswith(b"GCOL\x01") or heap + size > os.fstat(handle).st_size:
        raise ValueError
    data, at = os.pread(handle, size, heap), _HEAP.size
    while (found := _OBJECT.unpack_from(data, at))[0] != index:
        at += _OBJECT.size + (found[1] + 7 & -8)
    if at + length > len(data):
        raise ValueError
    return data[at : at + length]
