"""The lazy arrays here select or reorder the rows and columns of other lazy arrays.

Positions are integers from 0, in any order, and may repeat. Reading takes the wanted rows in the
source's order, a band at a time, and skips long stretches that hold none.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy.sparse

from beam_io.engine import grid
from beam_io.engine.grid import Region
from beam_io.engine.lazy_arrays import Buffers, LazyArray
from beam_io.engine.permutation import copy_runs
from beam_io.h5ad.rows import Rows, as_csr, narrowed, to_indptr
from beam_io.limits import LIMITS
from beam_io.storage.excerpts import Spans
from beam_io.storage.source import Source


def take_rows(
    values: LazyArray, rows: np.ndarray, columns: np.ndarray | None = None, source_chunks: int = 1
) -> LazyArray:
    """Returns a lazy `values[rows][:, columns]`, for a dense matrix or a data frame's column."""
    tail = values.shape[1:] if columns is None else (len(columns), *values.shape[2:])
    rows = rows.astype(np.int64)
    return _TakenRows((len(rows), *tail), values.dtypes, values, rows, columns, source_chunks)


def take_entries(
    values: LazyArray,
    counts: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray | None = None,
    width: int = 0,
) -> tuple[LazyArray, np.ndarray]:
    """Selects rows and columns from the lazy `data` and `indices` of a CSR matrix.

    `counts` are the stored values in each row, and the result comes with its own. With `columns`,
    which needs the matrix's `width`, the rows are read once to count what stays.
    """
    spans = np.stack([to_indptr(counts)[rows], counts[rows].astype(np.int64)])
    taken = _TakenEntries((0,), values.dtypes, values, spans, spans[1], 0, columns, width)
    if columns is not None:
        taken = replace(taken, counts=np.zeros(len(rows), np.int64))
        for which, _, _, lengths in taken.bands():
            taken.counts[which] = lengths
    return replace(taken, shape=(int(taken.counts.sum()),)), taken.counts


def take(matrix: Rows, rows: np.ndarray | None, columns: np.ndarray | None = None) -> Rows:
    """Returns a lazy `matrix[rows][:, columns]`, where None stands for a whole axis."""
    rows = np.arange(matrix.shape[0]) if rows is None else rows
    if matrix.counts is None:
        return Rows.dense(take_rows(matrix.values, rows, columns, matrix.source_chunks))
    if columns is None and rows.size and (np.diff(rows) == 1).all():
        return matrix.cut(int(rows[0]), int(rows[-1]) + 1)
    values, counts = take_entries(matrix.values, matrix.counts.array(), rows, columns, matrix.width)
    width = matrix.width if columns is None else len(columns)
    return Rows(values, width, narrowed(counts), file_dtype=matrix.file_dtype)


def read_rows(matrix: Rows, rows: np.ndarray) -> scipy.sparse.csr_matrix:
    """Loads the rows at these positions as CSR. It is meant for a few rows."""
    return as_csr(take(matrix, rows).load())


def _read_groups(
    starts: np.ndarray, stops: np.ndarray, band: int, gap: int
) -> Iterator[np.ndarray]:
    """Yields the indexes of the spans that one read should cover, in the source's order. A new read
    begins at each multiple of `band`, and after more than `gap` unwanted items."""
    order = starts.argsort(kind="stable")
    starts, stops = starts[order], stops[order]
    apart = (np.diff(starts // band) > 0) | (starts[1:] - stops[:-1] > gap)
    return filter(len, np.split(order, np.flatnonzero(apart) + 1))


def _needs(own: LazyArray, starts: np.ndarray) -> Iterator[tuple[Source, Spans | None]]:
    """Asks for whole files if the rows are out of order, so that the plan shares those among few
    batches. Each part of such rows may draw on all of a file."""
    in_order = (starts[1:] >= starts[:-1]).all()
    return own.bytes_needed() if in_order else ((source, None) for source in own.sources)


@dataclass(frozen=True, eq=False)
class _TakenRows(LazyArray):
    """The lazy result of `take_rows`, which is `own[rows][:, columns]`."""

    own: LazyArray
    rows: np.ndarray
    columns: np.ndarray | None
    source_chunks: int

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.own.sources

    def bytes_needed(self) -> Iterator[tuple[Source, Spans | None]]:
        return _needs(self.own, self.rows)

    def _cut(self, region: Region) -> Self:
        """Keeps only the stretch of `own` that the part needs, since loaded values travel with
        it."""
        rows, tail, columns = self.rows[slice(*region[0])], list(region[1:]), self.columns
        if columns is not None:
            columns, tail[0] = columns[slice(*tail[0])], (0, self.own.shape[1])
        first, last = (int(rows.min()), int(rows.max()) + 1) if rows.size else (0, 0)
        first -= first % self.source_chunks
        own = self.own.cut(((first, last), *tail))
        return replace(self, own=own, rows=rows - first, columns=columns)

    def read_into(self, outs: Buffers) -> None:
        tail, chunk = self.own.shape[1:], self.source_chunks
        size = max(math.prod(tail), 1)
        band = max(LIMITS.band_elements // size // chunk, 1) * chunk
        for which in _read_groups(
            self.rows, self.rows + 1, band, max(LIMITS.gap_elements // size, chunk)
        ):
            rows = self.rows[which]
            part = self.own.cut(((int(rows[0]), int(rows[-1]) + 1), *grid.whole(tail)))
            for out, values in zip(outs, part.read(), strict=True):
                values = values if self.columns is None else values[:, self.columns]
                out[which] = values[rows - rows[0]]


@dataclass(frozen=True, eq=False)
class _TakenEntries(LazyArray):
    """The lazy result of `take_entries`: the `data` and `indices` of the chosen rows of `own`."""

    own: LazyArray
    spans: np.ndarray
    """Two rows, which give where each chosen row starts in `own` and how long it is there."""
    counts: np.ndarray
    """The length of each chosen row once `columns` have been selected."""
    skip: int
    """The values of the first row that are cut off, since a cut may fall within a row."""
    columns: np.ndarray | None
    width: int

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.own.sources

    def bytes_needed(self) -> Iterator[tuple[Source, Spans | None]]:
        return _needs(self.own, self.spans[0])

    def _cut(self, region: Region) -> Self:
        """Keeps the rows that the region touches, and only the stretch of `own` that holds them."""
        indptr = to_indptr(self.counts)
        start, stop = (self.skip + edge for edge in region[0])
        rows = slice(indptr.searchsorted(start, "right") - 1, indptr.searchsorted(stop))
        starts, lengths = self.spans[:, rows]
        first, last = (int(starts.min()), int((starts + lengths).max())) if starts.size else (0, 0)
        return replace(
            self,
            own=self.own.cut(((first, last),)),
            spans=np.stack([starts - first, lengths]),
            counts=self.counts[rows],
            skip=start - int(indptr[rows.start]),
        )

    def bands(self) -> Iterator[tuple[np.ndarray, Buffers, np.ndarray, np.ndarray]]:
        """Reads the chosen rows in the source's order. For each read it yields which rows it
        covers, the loaded `data` and `indices`, and each row's start and length in those."""
        filled = np.flatnonzero(self.spans[1])
        begins, ends = self.spans[:, filled].cumsum(axis=0)
        for which in _read_groups(begins, ends, 2 * LIMITS.band_elements, LIMITS.gap_elements):
            first, last = int(begins[which[0]]), int(ends[which[-1]])
            arrays = self.own.cut(((first, last),)).read()
            starts, stops = begins[which] - first, ends[which] - first
            if self.columns is not None:
                # What lies between wanted rows counts as rows too, so that nothing is copied.
                indptr = np.union1d(starts, stops)
                band = scipy.sparse.csr_matrix((*arrays, indptr), (len(indptr) - 1, self.width))
                band, at = band[:, self.columns], indptr.searchsorted(starts)
                arrays = [band.data, band.indices]
                starts, stops = band.indptr[at], band.indptr[at + 1]
            yield filled[which], arrays, starts, stops - starts

    def read_into(self, outs: Buffers) -> None:
        """Copies each row from the read that holds it to its place, clipped to this part's ends."""
        indptr = to_indptr(self.counts) - self.skip
        for which, arrays, starts, lengths in self.bands():
            low, high = np.stack([indptr[which], indptr[which] + lengths]).clip(0, self.shape[0])
            for out, values in zip(outs, arrays, strict=True):
                copy_runs(values, starts + low - indptr[which], out, low, high - low)
