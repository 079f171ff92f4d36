"""Rows of a dense or sparse matrix, read in bands of bounded size."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np
import scipy.sparse

from beam_io.engine import grid
from beam_io.engine.lazy_arrays import InMemory, LazyArray
from beam_io.limits import LIMITS
from beam_io.values import Values

_CACHED = 2**16
Band: TypeAlias = np.ndarray | scipy.sparse.csr_matrix


@dataclass(frozen=True)
class Rows:
    values: LazyArray
    """Dense rows, or the `data` and `indices` of CSR."""
    width: int
    counts: Values | None = None
    """Of CSR: the stored values in each row."""
    first: int = 0
    source_chunks: int = 1
    """Dense bands end where the source's chunks do, so that none is inflated twice."""

    @classmethod
    def of(cls, matrix: Band) -> Self:
        """The rows of a loaded matrix."""
        if isinstance(matrix, np.ndarray):
            return cls(InMemory.of(matrix), matrix.shape[1])
        counts = Values.of(np.diff(matrix.indptr))
        return cls(InMemory.of(matrix.data, matrix.indices), matrix.shape[1], counts)

    def cut(self, start: int, stop: int) -> Self:
        if self.counts is None:
            region = ((start, stop), *grid.whole(self.values.shape[1:]))
            return replace(self, values=self.values.cut(region), first=self.first + start)
        counts = self.counts.array()
        begin, end = (int(counts[:edge].sum(dtype=np.int64)) for edge in (start, stop))
        values = self.values.cut(((begin, end),))
        return replace(self, values=values, counts=Values.of(counts[start:stop], compress=True))

    def bands(self, scale: int = 1) -> Iterator[Band]:
        """`scale` makes them so many times as large."""
        most = scale * LIMITS.band_elements
        if self.counts is None:
            rows, *tail = self.values.shape
            step = max(most // max(math.prod(tail), 1) // self.source_chunks, 1)
            for _, ((start, stop),) in grid.split(
                ((self.first, self.first + rows),), (step * self.source_chunks,)
            ):
                yield from self.cut(start - self.first, stop - self.first).values.read()
            return
        indptr = to_indptr(self.counts.array())
        for start, stop in band_edges(indptr, most):
            own = indptr[start : stop + 1]
            data, indices = self.values.cut(((int(own[0]), int(own[-1])),)).read()
            yield scipy.sparse.csr_matrix((data, indices, own - own[0]), (stop - start, self.width))


def as_csr(band: Band) -> scipy.sparse.csr_matrix:
    if not isinstance(band, np.ndarray):
        return band
    return scipy.sparse.csr_matrix(band.astype(np.float32) if band.dtype == np.float16 else band)


def to_indptr(counts: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(counts, dtype=np.int64)])


def band_edges(indptr: np.ndarray, most: int | None = None) -> list[tuple[int, int]]:
    """Runs of rows with at most `most` stored values each, or one row if that has more."""
    most = most or LIMITS.band_elements
    edges, rows = [0], len(indptr) - 1
    while (at := edges[-1]) < rows:
        fitting = int(np.searchsorted(indptr, int(indptr[at]) + most, "right")) - 1
        edges.append(min(max(fitting, at + 1), rows))
    return list(itertools.pairwise(edges))


def cached_parts(size: int) -> Iterator[slice]:
    """Of so many values, such that what NumPy makes on the way stays in the processor's cache."""
    return (slice(start, start + _CACHED) for start in range(0, size, _CACHED))


def look_up(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """`table[indices]` in half the time: NumPy would first widen all the indices to 64 bits."""
    found = np.empty(indices.shape, table.dtype)
    for part in cached_parts(len(indices)):
        found[part] = table.take(indices[part])
    return found
