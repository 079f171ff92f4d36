"""scanpy's count metrics, from summaries that tasks make while they write X."""

import bisect
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from beam_io.planning import grid
from beam_io.planning.grid import Region, Shape
from beam_io.planning.h5ad.description import BAND_ELEMENTS, Column

CELL_COLUMNS = (Column("n_genes_by_counts", "<i4"), Column("total_counts", "<f8"))
GENE_COLUMNS = (
    Column("n_cells_by_counts", "<i8"),
    Column("mean_counts", "<f8"),
    Column("pct_dropout_by_counts", "<f8"),
    Column("total_counts", "<f8"),
)


def summarise_sparse(
    first_row: int, data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, width: int
) -> bytes:
    cells, genes = np.zeros((2, len(indptr) - 1)), np.zeros((2, width))
    for start in range(0, len(data), BAND_ELEMENTS):
        values = data[start : start + BAND_ELEMENTS].astype(np.float64)
        columns = indices[start : start + BAND_ELEMENTS].astype(np.intp)
        edges = (indptr - start).clip(0, len(values))
        rows = np.flatnonzero(np.diff(edges))
        # Like scanpy, count a stored zero as a zero.
        nonzero = values != 0
        cells[0, rows] += np.add.reduceat(nonzero, edges[rows], dtype=np.int64)
        cells[1, rows] += np.add.reduceat(values, edges[rows])
        genes[0] += np.bincount(columns if nonzero.all() else columns[nonzero], minlength=width)
        genes[1] += np.bincount(columns, values, width)
    return _pack(first_row, cells, genes)


def summarise_dense(first_row: int, values: np.ndarray) -> bytes:
    nonzero = values != 0
    cells, genes = (np.stack([nonzero.sum(axis), values.sum(axis, np.float64)]) for axis in (1, 0))
    return _pack(first_row, cells, genes)


def _pack(first_row: int, cells: np.ndarray, genes: np.ndarray) -> bytes:
    numbers = np.concatenate([[first_row, cells.shape[1]], cells.ravel(), genes.ravel()])
    return zlib.compress(numbers.astype("<f8").tobytes(), 1)


def _unpack(summary: bytes) -> tuple[int, np.ndarray, np.ndarray]:
    """The first row, and (non-zeros, sums) per cell and per gene."""
    numbers = np.frombuffer(zlib.decompress(summary), "<f8")
    split = 2 + 2 * int(numbers[1])
    return int(numbers[0]), numbers[2:split].reshape(2, -1), numbers[split:].reshape(2, -1)


@dataclass(frozen=True)
class CellMetrics:
    path: str
    shape: Shape
    marks: Sequence[tuple[int, int]] | None
    """For sparse X: rising (row, stored values before it), from the first new row to the end."""

    def needs(self, region: Region) -> tuple[str, Region]:
        if self.marks is None:
            return self.path, (region[0], *grid.whole(self.shape[1:]))
        first = bisect.bisect_right(self.marks, region[0][0], key=lambda mark: mark[0]) - 1
        last = bisect.bisect_left(self.marks, region[0][1], key=lambda mark: mark[0])
        return self.path, ((self.marks[first][1], self.marks[last][1]),)

    def compute(
        self, region: Region, summaries: Iterator[bytes], outs: Sequence[np.ndarray]
    ) -> None:
        totals = np.zeros((2, grid.volume(region)))
        for first_row, cells, _ in map(_unpack, summaries):
            own = ((first_row, first_row + cells.shape[1]),)
            if grid.volume(both := grid.intersect(own, region)):
                here, there = grid.relative(both, region)[0], grid.relative(both, own)[0]
                totals[:, slice(*here)] += cells[:, slice(*there)]
        outs[0][...], outs[1][...] = totals


@dataclass(frozen=True)
class GeneMetrics:
    path: str
    shape: Shape
    cells: int
    earlier: np.ndarray | None = None
    """In an append, the store's (non-zeros, sums)."""

    def needs(self, region: Region) -> tuple[str, Region]:
        return self.path, grid.whole(self.shape)

    def compute(
        self, region: Region, summaries: Iterator[bytes], outs: Sequence[np.ndarray]
    ) -> None:
        own = slice(*region[0])
        totals = (
            np.zeros((2, grid.volume(region)))
            if self.earlier is None
            else self.earlier[:, own].copy()
        )
        for _, _, genes in map(_unpack, summaries):
            totals += genes[:, own]
        nonzeros, sums = totals
        with np.errstate(invalid="ignore"):
            metrics = nonzeros, sums / self.cells, (1 - nonzeros / self.cells) * 100, sums
        for out, values in zip(outs, metrics, strict=True):
            out[...] = values
