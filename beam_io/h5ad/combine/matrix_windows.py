"""The lazy arrays here are windows: an input's rows, converted to the form of the store's
matrix."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import scipy.sparse

from beam_io.engine import grid
from beam_io.engine.grid import Region, Shape
from beam_io.engine.lazy_arrays import Buffers, LazyArray
from beam_io.errors import DamagedStore
from beam_io.h5ad.cells.normalisation import Treatment
from beam_io.h5ad.cells.summaries import DenseValues, SparseValues, refuse_nan, row_sums
from beam_io.h5ad.column_conversion import blank, cast
from beam_io.h5ad.combine.genes import GeneOrder
from beam_io.h5ad.description import MatrixBlock
from beam_io.h5ad.rows import Rows, as_csr, look_up, sorted_rows, to_indptr
from beam_io.limits import LIMITS
from beam_io.storage.excerpts import Spans
from beam_io.storage.source import Source
from beam_io.values import Values


@dataclass(frozen=True)
class Columns:
    """A mapping from an input's columns to the `width` columns of the store's matrix."""

    width: int
    moved: Values | None = None
    """The store's position for each column, or -1 if it is dropped. If this is None, the columns
    keep their order and start at `shift`."""
    shift: int = 0

    @classmethod
    def of(cls, block: MatrixBlock, tail: Shape, genes: Mapping[str, GeneOrder]) -> Self:
        """Maps a block's columns by gene name, or else by position. `tail` is the shape of a stored
        row."""
        width, moved = tail[0] if tail else 0, None
        if block.genes is not None and block.matrix.genes is not None:
            moved = genes[block.matrix.genes].positions(block.genes)
        elif block.width > width:
            own = np.arange(block.width, dtype=np.int32)
            moved = np.where(own < width, own, -1)
        return cls(width, None if moved is None else Values.of(moved, compress=True))

    @classmethod
    def of_cells(cls, width: int, keep: np.ndarray, rows: np.ndarray | None = None) -> Self:
        """Maps the columns of obsp, which are cells. The kept ones go to `rows`, or else are
        numbered from 0."""
        moved = np.full(len(keep), -1, np.int32 if width < 2**31 else np.int64)
        moved[keep] = np.arange(keep.sum()) if rows is None else rows
        return cls(width, Values.of(moved))

    def place(self, band: scipy.sparse.csr_matrix) -> scipy.sparse.csr_matrix:
        """Moves a band's values to the store's columns. The indices of the result may be
        unsorted."""
        if self.moved is None and not self.shift:
            return band
        data, indptr = band.data, band.indptr
        if self.moved is None:
            indices = band.indices.astype(np.int64) + self.shift
        else:
            indices = look_up(self.moved.array(), band.indices)
        if (lost := np.flatnonzero(indices < 0)).size:
            data, indices = np.delete(data, lost), np.delete(indices, lost)
            indptr = indptr - lost.searchsorted(indptr)
        return scipy.sparse.csr_matrix((data, indices, indptr), shape=(band.shape[0], self.width))


@dataclass(frozen=True, eq=False)
class _Window(LazyArray):
    """What the two kinds of window share."""

    rows: Rows
    columns: Columns
    first_row: int
    """The store's position for the first row, before any shuffle."""
    what: str
    """The words that name the matrix and its file in an error."""
    treatment: Treatment | None = field(default=None, kw_only=True)
    _summary: list[bytes] = field(default_factory=list, init=False)
    """The summary from the last read. It is made then, since the buffers do not keep the counts."""

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.rows.values.sources

    def bytes_needed(self) -> Iterator[tuple[Source, Spans | None]]:
        return self.rows.values.bytes_needed()

    def summarise(self, outs: Buffers) -> bytes:
        return self._summary.pop()

    def _cast(self, values: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Converts values to the store's type. Only those that are to be rescaled may be
        rounded."""
        if self.treatment is not None and self.treatment.rescales:
            return values.astype(dtype, copy=False)
        return cast(values, dtype, self.what)


@dataclass(frozen=True, eq=False)
class SparseWindow(_Window):
    """A stretch of the store's `data` and `indices`, computed from an input's rows as it is read.
    It may start and end within a row."""

    counts: Values
    """The number of values that the plan expects each row to leave in the store."""
    skip: int
    """The number of values in the first row that come before the window."""

    def _cut(self, region: Region) -> Self:
        """Keeps the rows that the region touches, and skips what precedes it in the first of
        them."""
        counts = self.counts.array()
        ends = np.cumsum(counts, dtype=np.int64)
        start, stop = (self.skip + edge for edge in region[0])
        first, last = int(ends.searchsorted(start, "right")), int(ends.searchsorted(stop)) + 1
        return replace(
            self,
            rows=self.rows.cut(first, last),
            counts=Values.of(counts[first:last], compress=True),
            skip=start - int(ends[first] - counts[first]),
            first_row=self.first_row + first,
        )

    def read_into(self, outs: Buffers) -> None:
        """Converts the rows a band at a time. A row of another length than planned is refused,
        since it would shift all later ones."""
        data, indices = outs
        counts = self.counts.array()
        row, at = 0, -self.skip
        totals = np.zeros(len(counts)) if self.treatment and self.treatment.total else None
        for band in map(self.columns.place, map(as_csr, self.rows.bands())):
            if not np.array_equal(np.diff(band.indptr), counts[row : row + band.shape[0]]):
                raise DamagedStore(
                    f"{self.what} is not what it was when the job was planned.\nRun the job again."
                )
            values, columns = sorted_rows(band)
            if self.treatment and self.treatment.refuses_nan:
                refuse_nan(values, self.what)
            if totals is not None:
                totals[row : row + band.shape[0]] = row_sums(values, band.indptr)
            start, stop = max(at, 0), min(at + band.nnz, self.shape[0])
            if stop > start:
                data[start:stop] = self._cast(values[start - at : stop - at], data.dtype)
                indices[start:stop] = columns[start - at : stop - at]
            row, at = row + band.shape[0], at + band.nnz
        if self.treatment is not None:
            indptr = (to_indptr(counts) - self.skip).clip(0, self.shape[0])
            own = SparseValues(data, indices, indptr, self.columns.width)
            self._summary[:] = [self.treatment.apply(own, self.first_row, totals)]


@dataclass(frozen=True, eq=False)
class DenseWindow(_Window):
    """Whole rows of the store's dense matrix, computed from an input's rows as they are read."""

    zeros: bool = False
    """Columns that the input lacks are zero, and not NaN."""

    def _cut(self, region: Region) -> Self:
        return replace(
            self, rows=self.rows.cut(*region[0]), first_row=self.first_row + region[0][0]
        )

    def read_into(self, outs: Buffers) -> None:
        """Converts the rows a band at a time, and fills the columns that the input lacks."""
        (out,) = outs
        moved = self.columns.moved.array() if self.columns.moved else None
        row = 0
        # A sparse band that joins a dense store may be far larger once expanded.
        step = max(LIMITS.band_elements // max(self.rows.width, 1), 1)
        for band in self.rows.bands():
            for ((start, stop),) in grid.bounded(((0, band.shape[0]),), step):
                part = band[start:stop]
                values = part if isinstance(part, np.ndarray) else part.toarray()
                values = self._cast(values, out.dtype)
                view = out[row + start : row + stop]
                if moved is None and values.shape == view.shape:
                    view[...] = values
                else:
                    at = np.arange(values.shape[1]) if moved is None else moved
                    view[...] = 0 if self.zeros else blank(out.dtype)
                    view[:, at[at >= 0]] = values = values[:, at >= 0]
                if self.treatment and self.treatment.refuses_nan:
                    refuse_nan(values, self.what)
            row += band.shape[0]
        if self.treatment is not None:
            own = DenseValues(out)
            totals = own.totals() if self.treatment.total else None
            self._summary[:] = [self.treatment.apply(own, self.first_row, totals)]
