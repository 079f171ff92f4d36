"""Tells lazy arrays where their chunks lie in a large remote file, if tasks may need only a part.

The chunk index is read once, by the worker that describes the file, and each piece carries its own
part of it. A header and an index may have no checksum. So what came by range is fetched a second
time and compared, and an index counts only if it lists each chunk once, in a place of its own.
"""

import collections
import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import BinaryIO, TypeVar

import h5py
import numpy as np

from beam_io.engine.byte_ranges import chunk_count
from beam_io.engine.combiner import Block
from beam_io.engine.inputs import Description, Input
from beam_io.engine.lazy_arrays import LazyArray
from beam_io.hdf5.checked_chunks import CheckedChunks, FromDatasets, chunk_numbers, has_checksum
from beam_io.hdf5.chunk_index import Unreferable, filters_of, read_chunked
from beam_io.hdf5.files import File
from beam_io.limits import LIMITS
from beam_io.storage import copies, excerpts, range_reader
from beam_io.storage.backend import NoRanges
from beam_io.storage.source import Source
from beam_io.text import MiB

T = TypeVar("T")

_MOST_CHUNKS = 2**19
"""The most chunks of a file that are listed, which takes about 200 MB meanwhile."""
_CHUNKS_PER_REQUEST = 50
"""A node of an index lists about this many, and HDF5 asks for one node at a time."""
_LEAST_REQUESTS, _MOST_REQUESTS, _BYTES_PER_REQUEST = 16, 4096, MiB
"""An index may take a request for each MiB of its file. More would outlast the download."""


def with_located_chunks(described: Iterable[T]) -> Iterator[T | Block | Description]:
    """Passes on what a combiner yields for one input, with chunks located wherever that may pay.

    The description, which comes last, then says whether tasks can fetch all they need in parts.
    """
    held: list[Block] = []
    for item in described:
        if isinstance(item, Block) and any(source.remote for source in item.values.sources):
            held.append(item)
        elif isinstance(item, Description) and held:
            # The files of a combined dataset had their turn when they were described themselves.
            name = None if item.input.made_from else item.input.name
            arrays = _locate([block.values for block in held], name)
            yield from (replace(b, values=own) for b, own in zip(held, arrays, strict=True))
            yield replace(item, input=_with_downloads(item.input, arrays))
            held = []
        else:
            yield item
    yield from held


def _with_downloads(described: Input, arrays: Sequence[LazyArray]) -> Input:
    """Returns the input with what the planner must know of how its arrays will be fetched."""
    needs = [need for array in arrays for need in array.bytes_needed() if need[0].remote]
    sizes = {source: source.pin.size or 1 for source, _ in needs}
    whole = {source for source, spans in needs if spans is None}
    # What must be staged whole may be next to nothing, as a mask from another file is.
    in_parts = 100 * sum(sizes[source] for source in whole) <= sum(sizes.values())
    parts = (own for own in excerpts.plan(needs).values() if not _was_staged(own.source))
    unfetched = sum(sizes[own.source] - own.size for own in parts)
    return replace(described, in_parts=in_parts, unfetched=unfetched)


def _was_staged(source: Source) -> bool:
    return any(seen[:2] == (0, source.pin.size) for seen in source.seen)


def _locate(arrays: Sequence[LazyArray], name: str | None) -> list[LazyArray]:
    """Returns the lazy arrays with what can be located in the file of that name."""
    readers = collections.defaultdict(list)
    for leaf in (leaf for array in arrays for leaf in array.leaves()):
        if isinstance(leaf, FromDatasets) and leaf.datasets and leaf.located is None:
            readers[leaf.sources[0]].append(leaf)
    found = {
        source: _checked_chunks(source, own)
        for source, own in readers.items()
        if source.name == name and excerpts.are_possible(source)
    }
    if not any(found.values()):
        return list(arrays)

    def located(leaf: LazyArray) -> LazyArray:
        if not isinstance(leaf, FromDatasets) or not leaf.datasets:
            return leaf
        chunks = found.get(leaf.sources[0], {})
        return leaf.at(chunks) if all(_covers(chunks.get(p), leaf) for p in leaf.datasets) else leaf

    return [array.with_leaves(located) for array in arrays]


def _covers(chunks: CheckedChunks | None, leaf: FromDatasets) -> bool:
    """Says whether the dataset has all these indices. It may be shorter than its dimensions."""
    if chunks is None:
        return False
    along = zip(leaf.chosen, chunks.shape, strict=True)
    return all(chunk_numbers(own, max(size, 1)).max(initial=0) == 0 for own, size in along)


def _checked_chunks(source: Source, readers: Sequence[FromDatasets]) -> dict[str, CheckedChunks]:
    """Lists the chunks of the datasets that can be read by range. It gives none if in doubt."""
    seen = {own for reader in readers for own in reader.sources[0].seen}
    size, is_staged = source.pin.size or 0, copies.is_staged(source)
    requests = min(max(size // _BYTES_PER_REQUEST, _LEAST_REQUESTS), _MOST_REQUESTS)

    def choose(stream: BinaryIO) -> list[str]:
        most = _MOST_CHUNKS if is_staged else requests * _CHUNKS_PER_REQUEST
        with contextlib.closing(File(stream, source.name)) as file:
            return _worth_listing(file, readers, most)

    def read(stream: BinaryIO) -> dict[str, CheckedChunks]:
        with contextlib.closing(File(stream, source.name)) as file:
            return _list_chunks(file, paths)

    # What HDF5 cannot read here, it will refuse in the task, with the file's name.
    with contextlib.suppress(NoRanges, OSError, KeyError, RuntimeError, ValueError):
        if is_staged:
            with copies.local_path(source) as path, open(path, "rb") as stream:
                found = read(stream) if (paths := choose(stream)) else {}
        elif paths := range_reader.peek_by_range(source, choose)[0]:
            with range_reader.open_ranges(source, seen) as ranges:
                found = read(ranges)
        if paths and found and excerpts.reads_alike(source, seen):
            return found
    return {}


def _worth_listing(file: File, readers: Sequence[FromDatasets], most_chunks: int) -> list[str]:
    """Returns the datasets whose chunks have checksums, if tasks are likely to need only a part.

    That is so if there is work for several batches to share, or if most of the file is left out.
    """
    datasets = {path: file.dataset(path) for reader in readers for path in reader.datasets}
    paths = [path for path, dataset in datasets.items() if _is_checked(dataset)]
    listed = sum(chunk_count(datasets[path].shape, datasets[path].chunks) for path in paths)
    if not 0 < listed <= most_chunks:
        return []
    needed = dict.fromkeys(datasets, 0)
    for reader in readers:
        for path in reader.datasets:
            chunks = datasets[path].chunks or datasets[path].shape
            along = (len(chunk_numbers(*own)) for own in zip(reader.chosen, chunks, strict=True))
            needed[path] += math.prod(along) * math.prod(chunks) * datasets[path].dtype.itemsize
    work = sum(min(size, datasets[path].nbytes) for path, size in needed.items())
    is_large = 4 * work >= LIMITS.remote_batch_bytes
    return paths if is_large or 2 * work <= sum(_sizes(file.hdf5.id, set())) else []


def _is_checked(dataset: h5py.Dataset) -> bool:
    with contextlib.suppress(Unreferable):
        is_numeric = dataset.dtype.kind in "iuf" and dataset.size
        return bool(is_numeric and dataset.chunks and has_checksum(filters_of(dataset)))
    return False


def _sizes(group: h5py.h5g.GroupID, visited: set[h5py.h5g.GroupID]) -> Iterator[int]:
    """Yields the bytes of each dataset below a group. h5py's `visit` may walk their indexes."""
    visited.add(group)
    for name in group:
        if group.links.get_info(name).type == h5py.h5l.TYPE_HARD:
            child = h5py.h5o.open(group, name)
            if isinstance(child, h5py.h5d.DatasetID):
                yield math.prod(child.shape or ()) * child.get_type().get_size()
            elif isinstance(child, h5py.h5g.GroupID) and child not in visited:
                yield from _sizes(child, visited)


def _list_chunks(file: File, paths: Sequence[str]) -> dict[str, CheckedChunks]:
    """Reads the indexes, and leaves out any by which a chunk is unwritten or is another's.

    A damaged index would look like that, and no chunk's checksum would show it.
    """
    found = {}
    for path in paths:
        dataset = file.dataset(path)
        with contextlib.suppress(Unreferable):
            index = read_chunked(file, path, dataset.shape, filters_of(dataset))
            if not index.blanks and _is_checked(dataset):
                numbers, starts, sizes = index.written.T
                if np.array_equal(numbers, np.arange(len(numbers))):
                    spans = np.stack([starts, starts + sizes], -1).reshape(*index.counts, 2)
                    facts = index.filters, dataset.dtype, dataset.shape, index.chunks
                    found[path] = CheckedChunks(*facts, tuple(map(np.arange, index.counts)), spans)
    if not found:
        return {}
    spans = np.concatenate([own.spans.reshape(-1, 2) for own in found.values()])
    edges = spans[spans[:, 0].argsort()].ravel()
    return found if (np.diff(edges) >= 0).all() and (spans[:, 1] > spans[:, 0]).all() else {}
