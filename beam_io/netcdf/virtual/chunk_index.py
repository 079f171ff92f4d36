"""Finds where a variable's bytes lie in its file, and how they are encoded. No value is read."""

import collections
import functools
import math
import threading
from collections.abc import Iterable
from dataclasses import dataclass

import h5py

from beam_io.engine.byte_ranges import Filters, chunk_count
from beam_io.engine.grid import Shape
from beam_io.hdf5.chunk_index import Chunked, Unreferable, check_within, filters_of, read_chunked
from beam_io.hdf5.files import File, peek_file
from beam_io.hdf5.traces import Traces
from beam_io.netcdf.read.classic import ClassicArray
from beam_io.netcdf.read.header import SourceArray
from beam_io.storage.source import Source

_FEW_CHUNKS, _REMEMBERED_FILES = 1024, 128


@dataclass(frozen=True)
class Strided:
    """The index of a variable without chunks, whose numbers lie at regular distances."""

    filters: Filters
    offset: int
    strides: Shape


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
    filters, offset = traces.read(
        file, ("storage", array.address, array.shape), functools.partial(_header, array)
    )
    if array.chunks is not None:
        return read_chunked(file, str(array.address), array.shape, filters)
    shape, size = array.shape, array.dtype.itemsize
    check_within(file, str(array.address), offset + math.prod(shape) * size)
    return Strided(
        filters, offset, tuple(math.prod(shape[a + 1 :]) * size for a in range(len(shape)))
    )


def _header(array: SourceArray, file: File) -> tuple[Filters, int]:
    """Returns an HDF5 dataset's filters, and its offset if it has no chunks."""
    dataset = file.dataset(str(array.address))
    filters = filters_of(dataset)
    if (layout := dataset.id.get_create_plist().get_layout()) == h5py.h5d.CHUNKED:
        return filters, 0
    if layout != h5py.h5d.CONTIGUOUS:
        raise Unreferable("lies within the header (HDF5's compact layout)")
    if dataset.shape != array.shape:
        raise Unreferable("is shorter than its dimensions")
    if not dataset.id.get_storage_size():
        raise Unreferable("was never written")
    return filters, dataset.id.get_offset()
