"""This module holds the lazy rows of a dense or sparse matrix, and reads them in bounded bands."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np
import scipy.sparse

from beam_io.engine import grid
from beam_io.engine.grid import Shape
from beam_io.engine.lazy_arrays import InMemory, LazyArray
from beam_io.limits import LIMITS
from beam_io.values import Values

_CACHED = 2**16
_LONG_ROW = 32
Band: TypeAlias = np.ndarray | scipy.sparse.csr_matrix
"""A band is some consecutive rows of a matrix, loaded into memory."""


@dataclass(frozen=True)
class Rows:
    """Consecutive rows of a matrix, which are not read until they are needed. The values may lie in
    a source, in memory or in the store."""

    values: LazyArray
    """The dense rows, or the `data` and `indices` of a CSR matrix."""
    width: int
    """The number of columns, which is 0 for an array of one dimension."""
    counts: Values | None = None
    """The number of stored values in each row of a CSR matrix. It is None if the rows are dense."""
    first: int = 0
    """The position of the first dense row in its source, by which bands are aligned to chunks."""
    source_chunks: int = 1
    """The rows in one chunk of the source. Dense bands end where chunks do, so that no chunk is
    decompressed twice."""
    file_dtype: np.dtype | None = None
    """The type that the store should give a file's sparse matrix. It is not that of `values` for
    float16, which SciPy lacks."""
    file_data: LazyArray | None = None
    """The `data` of a whole sparse matrix in the file's own order, which needs no transposing."""

    @classmethod
    def of(cls, matrix: Band) -> Self:
        """Wraps a matrix that is already loaded."""
        if isinstance(matrix, np.ndarray):
            return cls.dense(InMemory.of(matrix))
        counts = Values.of(np.diff(matrix.indptr))
        return cls(InMemory.of(matrix.data, matrix.indices), matrix.shape[1], counts)

    @classmethod
    def dense(cls, values: LazyArray, source_chunks: int = 1) -> Self:
        return cls(values, values.shape[1] if values.shape[1:] else 0, source_chunks=source_chunks)

    @property
    def shape(self) -> Shape:
        return self.values.shape if self.counts is None else (*self.counts.shape, self.width)

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtypes[0] if self.file_dtype is None else self.file_dtype

    def cut(self, start: int, stop: int) -> Self:
        """Returns the rows from `start` to `stop`, without reading any values."""
        if self.counts is None:
            region = ((start, stop), *grid.whole(self.values.shape[1:]))
            return replace(self, values=self.values.cut(region), first=self.first + start)
        counts = self.counts.array()
        begin, end = (int(counts[:edge].sum(dtype=np.int64)) for edge in (start, stop))
        return self._sparse_part(begin, end, Values.of(counts[start:stop], compress=True))

    def split(self, spans: Iterable[tuple[int, int]]) -> Iterator[Self]:
        """Yields the rows of each (start, stop), summing `counts` only once for all of them."""
        if self.counts is None:
            yield from itertools.starmap(self.cut, spans)
            return
        indptr = to_indptr(counts := self.counts.array())
        for start, stop in spans:
            own = Values.of(counts[start:stop])
            yield self._sparse_part(int(indptr[start]), int(indptr[stop]), own)

    def _sparse_part(self, begin: int, end: int, counts: Values) -> Self:
        values = self.values.cut(((begin, end),))
        return replace(self, values=values, counts=counts, file_data=None)

    def load(self) -> Band:
        if self.counts is None:
            return self.values.read()[0]
        indptr = to_indptr(self.counts.array())
        return scipy.sparse.csr_matrix((*self.values.read(), indptr), self.shape)

    def bands(self, scale: int = 1) -> Iterator[Band]:
        """Loads the rows in order, about `scale * LIMITS.band_elements` values at a time."""
        most = scale * LIMITS.band_elements
        if self.counts is None:
            rows, *tail = self.values.shape
            step = max(most // max(math.prod(tail), 1) // self.source_chunks, 1)
            parts = grid.split(((self.first, self.first + rows),), (step * self.source_chunks,))
            spans = [(start - self.first, stop - self.first) for _, ((start, stop),) in parts]
        else:
            spans = band_edges(to_indptr(self.counts.array()), most)
        return (part.load() for part in self.split(spans))


def narrowed(counts: np.ndarray, compress: bool = False) -> Values:
    """Packs non-negative integers in the smallest type that holds them, as they travel with
    blocks."""
    return Values.of(counts.astype(np.min_scalar_type(counts.max(initial=0))), compress)


def as_csr(band: Band) -> scipy.sparse.csr_matrix:
    """Returns the band as CSR. Dense float16 becomes float32, since SciPy has no float16."""
    if not isinstance(band, np.ndarray):
        return band
    return scipy.sparse.csr_matrix(band.astype(np.float32) if band.dtype == np.float16 else band)


def to_indptr(counts: np.ndarray) -> np.ndarray:
    """Turns the number of stored values in each row into CSR's `indptr`."""
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def band_edges(indptr: np.ndarray, most: int | None = None) -> list[tuple[int, int]]:
    """Splits the rows into (start, stop) spans of at most `most` stored values. A row that has more
    gets a span of its own."""
    most = most or LIMITS.band_elements
    edges, rows = [0], len(indptr) - 1
    while (at := edges[-1]) < rows:
        fitting = int(np.searchsorted(indptr, int(indptr[at]) + most, "right")) - 1
        edges.append(min(max(fitting, at + 1), rows))
    return list(itertools.pairwise(edges))


def sorted_rows(band: scipy.sparse.csr_matrix) -> tuple[np.ndarray, np.ndarray]:
    """Returns a band's `data` and `indices` with each row in the order of its columns.

    NumPy sorts plain integers with vector instructions, which for long rows is ten times as fast
    as SciPy. So each column is packed into one integer with the position of its value.
    """
    if not band.has_sorted_indices and band.nnz < _LONG_ROW * band.shape[0]:
        band = band.sorted_indices()
    if band.has_sorted_indices:
        return band.data, band.indices
    data, indices = np.empty_like(band.data), np.empty_like(band.indices)
    for first, last in band_edges(band.indptr, _CACHED):
        edges = band.indptr[first : last + 1]
        part, size = slice(edges[0], edges[-1]), int(edges[-1] - edges[0])
        bits = (size - 1).bit_length()
        keys = band.indices[part].astype(np.uint32 if band.shape[1] << bits <= 2**32 else np.int64)
        keys <<= bits
        keys |= np.arange(size, dtype=keys.dtype)
        for start, stop in itertools.pairwise((edges - edges[0]).tolist()):
            keys[start:stop].sort()
        indices[part], data[part] = keys >> bits, band.data[part].take(keys & (1 << bits) - 1)
    return data, indices


def cached_parts(size: int) -> Iterator[slice]:
    """Cuts `size` values into slices so short that NumPy's temporaries fit the processor's
    cache."""
    return (slice(start, start + _CACHED) for start in range(0, size, _CACHED))


def look_up(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Returns `table[indices]` in half the time, as NumPy would first widen all indices to 64
    bits."""
    found = np.empty(indices.shape, table.dtype)
    for part in cached_parts(len(indices)):
        found[part] = table.take(indices[part])
    return found
