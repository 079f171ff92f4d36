"""From an input's rows to a window of the store's matrix."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy.sparse

from beam_io.errors import DamagedStore
from beam_io.planning import grid
from beam_io.planning.grid import Region
from beam_io.planning.h5ad import qc
from beam_io.planning.h5ad.columns import blank, cast
from beam_io.planning.h5ad.description import MatrixBlock, Rows
from beam_io.planning.h5ad.genes import positions
from beam_io.planning.values import Values


@dataclass(frozen=True)
class Columns:
    """Where an input's columns go among the store's."""

    width: int
    moved: Values | None = None
    """The new position of each, or -1. Otherwise they keep their order, after `shift` others."""
    shift: int = 0

    @classmethod
    def of(cls, block: MatrixBlock, width: int, genes: Values | None, shift: int = 0) -> "Columns":
        if block.genes is not None and genes is not None:
            moved = positions(block.genes, genes)
        elif block.matrix.tail and block.matrix.tail[0] > width:
            own = np.arange(block.matrix.tail[0], dtype=np.int32)
            moved = np.where(own < width, own, -1)
        else:
            moved = None
        return cls(width, None if moved is None else Values.of(moved, compress=True), shift)


def sparse_bands(rows: Rows, columns: Columns) -> Iterator[Any]:
    """The rows as the store holds them, except that their indices may be unsorted."""
    moved = columns.moved.array() if columns.moved else None
    for band in rows.bands():
        if isinstance(band, np.ndarray):
            band = scipy.sparse.csr_matrix(
                band.astype(np.float32) if band.dtype == np.float16 else band
            )
        if moved is None and not columns.shift:
            yield band
            continue
        data, indptr = band.data, band.indptr
        indices = (
            band.indices.astype(np.int64) + columns.shift if moved is None else moved[band.indices]
        )
        if not (kept := indices >= 0).all():
            data, indices = data[kept], indices[kept]
            indptr = np.concatenate([[0], np.cumsum(kept)])[indptr]
        yield scipy.sparse.csr_matrix((data, indices, indptr), shape=(band.shape[0], columns.width))


@dataclass(frozen=True)
class SparseWindow:
    """`length` stored values of some rows, after the first `skip`. It may end within a row."""

    rows: Rows
    columns: Columns
    counts: Values
    skip: int
    length: int
    first_row: int
    summarised: bool
    what: str

    @property
    def source(self) -> Any:
        return self.rows.source

    def cut(self, region: Region) -> Self:
        counts = self.counts.array()
        ends = np.cumsum(counts, dtype=np.int64)
        start, stop = (self.skip + edge for edge in region[0])
        first, last = (
            int(np.searchsorted(ends, start, "right")),
            int(np.searchsorted(ends, stop)) + 1,
        )
        return replace(
            self,
            rows=self.rows.cut(first, last),
            counts=Values.of(counts[first:last], compress=True),
            skip=start - int(ends[first] - counts[first]),
            length=stop - start,
            first_row=self.first_row + first,
        )

    def read_into(self, outs: Sequence[np.ndarray]) -> bytes | None:
        data, indices = outs
        counts = self.counts.array()
        row, at = 0, -self.skip
        for band in sparse_bands(self.rows, self.columns):
            if not np.array_equal(np.diff(band.indptr), counts[row : row + band.shape[0]]):
                raise DamagedStore(
                    f"{self.what} is not what it was when the job was planned.\nRun the job again."
                )
            if not band.has_sorted_indices:
                band = band.sorted_indices()
            start, stop = max(at, 0), min(at + band.nnz, self.length)
            if stop > start:
                data[start:stop] = cast(band.data[start - at : stop - at], data.dtype, self.what)
                indices[start:stop] = band.indices[start - at : stop - at]
            row, at = row + band.shape[0], at + band.nnz
        if not self.summarised:
            return None
        indptr = np.concatenate([[0], np.cumsum(counts, dtype=np.int64)]) - self.skip
        return qc.summarise_sparse(
            self.first_row, data, indices, indptr.clip(0, self.length), self.columns.width
        )


@dataclass(frozen=True)
class RowEnds:
    """A part of indptr."""

    before: int
    counts: Values
    source = None

    def cut(self, region: Region) -> Self:
        ((start, stop),), counts = region, self.counts.array()
        before = self.before + int(counts[:start].sum(dtype=np.int64))
        return replace(self, before=before, counts=Values.of(counts[start:stop], compress=True))

    def read_into(self, outs: Sequence[np.ndarray]) -> None:
        outs[0][...] = self.before + np.cumsum(self.counts.array(), dtype=np.int64)


@dataclass(frozen=True)
class DenseWindow:
    """Whole rows. Columns that the input lacks are NaN."""

    rows: Rows
    columns: Columns
    first_row: int
    summarised: bool
    what: str

    @property
    def source(self) -> Any:
        return self.rows.source

    def cut(self, region: Region) -> Self:
        return replace(
            self, rows=self.rows.cut(*region[0]), first_row=self.first_row + region[0][0]
        )

    def read_into(self, outs: Sequence[np.ndarray]) -> bytes | None:
        (out,) = outs
        moved = self.columns.moved.array() if self.columns.moved else None
        row = 0
        for band in self.rows.bands():
            for start, stop in (part[0] for part in _dense_parts(band)):
                values = band[start:stop]
                values = cast(
                    values if isinstance(values, np.ndarray) else values.toarray(),
                    out.dtype,
                    self.what,
                )
                view = out[row + start : row + stop]
                if moved is None and values.shape == view.shape:
                    view[...] = values
                    continue
                at = np.arange(values.shape[1]) if moved is None else moved
                view[...] = blank(out.dtype)
                view[:, at[at >= 0]] = values[:, at >= 0]
            row += band.shape[0]
        return qc.summarise_dense(self.first_row, out) if self.summarised else None


def _dense_parts(band: Any) -> Iterator[Region]:
    """A sparse band that joins a dense store may be far larger once expanded."""
    width = max(int(np.prod(band.shape[1:])), 1)
    return grid.bounded(((0, band.shape[0]),), max(2**20 // width, 1))


@dataclass(frozen=True)
class Frozen:
    """Values that stay compressed in the shuffle, repeated along any axis of length one."""

    values: Values
    source = None

    def cut(self, region: Region) -> Self:
        values = self.values.array()
        index = tuple(
            slice(*span) if n > 1 else slice(None)
            for span, n in zip(region, values.shape, strict=True)
        )
        return replace(self, values=Values.of(values[index], compress=True))

    def read_into(self, outs: Sequence[np.ndarray]) -> None:
        outs[0][...] = self.values.array()
