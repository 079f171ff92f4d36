"""This module computes scanpy's count metrics in bounded memory.

They come either from bands of cells (`Measure`), or from summaries that tasks make while they write
X. A stored zero counts as a zero, and so does a gene that a file lacks.
"""

import bisect
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numcodecs
import numpy as np
import scipy.sparse

from beam_io.engine import grid
from beam_io.engine.grid import Region, Shape
from beam_io.engine.lazy_arrays import Buffers
from beam_io.h5ad.description import Column
from beam_io.h5ad.options import Options
from beam_io.h5ad.rows import cached_parts, look_up
from beam_io.limits import LIMITS
from beam_io.values import Values

_ZSTD = numcodecs.Zstd(1)


def cell_columns(options: Options) -> list[Column]:
    """Returns the metrics that `qc` would add to obs under these options, in scanpy's order."""
    names = ["n_genes_by_counts", "log1p_n_genes_by_counts", "total_counts", "log1p_total_counts"]
    names += [f"pct_counts_in_top_{size}_genes" for size in options.percent_top or ()]
    for name in options.qc_vars or ():
        names += [f"total_counts_{name}", f"log1p_total_counts_{name}", f"pct_counts_{name}"]
    return _columns(names, "<i4", options)


def stored_cell_metrics(options: Options) -> list[str]:
    """Returns the names of the metrics that the job does add to obs, which are none without
    `qc`."""
    return [column.name for column in cell_columns(options)] if options.qc else []


def gene_columns(options: Options) -> list[Column]:
    """Returns the metrics that `qc` would add to var under these options, in scanpy's order."""
    names = ["n_cells_by_counts", "mean_counts", "log1p_mean_counts", "pct_dropout_by_counts"]
    return _columns([*names, "total_counts", "log1p_total_counts"], "<i8", options)


def _columns(names: Iterable[str], count_type: str, options: Options) -> list[Column]:
    """Gives the metrics their types. The logarithms are kept only with `options.more_metrics`."""
    wanted = (name for name in names if options.more_metrics or not name.startswith("log1p_"))
    return [Column(name, count_type if name.startswith("n_") else "<f8") for name in wanted]


def _with_logs(found: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Adds the `log1p_` form of each metric."""
    with np.errstate(invalid="ignore", divide="ignore"):
        return found | {f"log1p_{name}": np.log1p(values) for name, values in found.items()}


def matching(pattern: str, genes: Values) -> np.ndarray:
    """Returns a mask of the genes in whose names the regular expression is found."""
    return np.fromiter(map(bool, map(re.compile(pattern).search, genes.array())), bool)


class Measure:
    """Computes the metrics of one input's cells, over all of that input's genes."""

    def __init__(self, options: Options, genes: Values | None) -> None:
        genes, self._top = genes or Values.of(np.empty(0, object)), options.percent_top or []
        self._groups = {
            name: matching(pattern, genes) for name, pattern in (options.qc_vars or {}).items()
        }

    def cells(self, band: scipy.sparse.csr_matrix) -> dict[str, np.ndarray]:
        """Returns each metric by name, with a value for each row of the band."""
        data, indptr = band.data, band.indptr
        totals = _row_sums(data, indptr)
        found, shares = {"n_genes_by_counts": _nonzeros(data, indptr), "total_counts": totals}, {}
        for name, members in self._groups.items():
            at = np.flatnonzero(look_up(members, band.indices))
            own = _row_sums(data[at], at.searchsorted(indptr))
            found[f"total_counts_{name}"] = shares[f"pct_counts_{name}"] = own
        for size, own in zip(self._top, self._top_sums(data, indptr), strict=True):
            shares[f"pct_counts_in_top_{size}_genes"] = own
        with np.errstate(invalid="ignore", divide="ignore"):
            return _with_logs(found) | {name: own / totals * 100 for name, own in shares.items()}

    def _top_sums(self, data: np.ndarray, indptr: np.ndarray) -> np.ndarray:
        """Sums each cell's n largest values, for each n in `percent_top`."""
        sums, sizes = np.zeros((len(self._top), len(indptr) - 1)), np.array(self._top)
        for row, (start, stop) in enumerate(
            itertools.pairwise(indptr.tolist() if self._top else ())
        ):
            if stop > start:
                largest = np.sort(data[start:stop])[::-1][: sizes[-1]].cumsum(dtype=np.float64)
                sums[:, row] = largest.take(sizes - 1, mode="clip")
        return sums


def _row_sums(values: np.ndarray, indptr: np.ndarray) -> np.ndarray:
    """Sums the values of each CSR row in float64. Empty rows, which `reduceat` gets wrong, give
    0."""
    sums, rows = np.zeros(len(indptr) - 1), np.flatnonzero(np.diff(indptr))
    sums[rows] = np.add.reduceat(values, indptr[rows], dtype=np.float64)
    return sums


def _nonzeros(values: np.ndarray, indptr: np.ndarray) -> np.ndarray:
    """Counts the values of each CSR row that are not zero."""
    nonzero = values != 0
    return np.diff(indptr) if nonzero.all() else _row_sums(nonzero, indptr).astype(np.int32)


def summarise_sparse(
    first_row: int, data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, width: int
) -> bytes:
    """Returns the summary of some CSR rows: the number of non-zeros and the sum, for each cell and
    for each gene. The summaries of all tasks add up to the metrics."""
    cells, genes = np.zeros((2, len(indptr) - 1)), np.zeros((2, width))
    for start in range(0, len(data), LIMITS.band_elements):  # Summing makes a copy in float64.
        values = data[start : start + LIMITS.band_elements]
        edges = (indptr - start).clip(0, len(values))
        cells += _nonzeros(values, edges), _row_sums(values, edges)
    for part in cached_parts(len(data)):
        values, columns = data[part].astype(np.float64), indices[part].astype(np.intp)
        np.add.at(genes[0], columns if data[part].all() else columns[values != 0], 1.0)
        np.add.at(genes[1], columns, values)
    return _pack(first_row, cells, genes)


def summarise_dense(first_row: int, values: np.ndarray, measured: np.ndarray) -> bytes:
    """Returns the same summary as `summarise_sparse` for dense rows. Only the `measured` genes
    count, since the others may hold NaN."""
    values = values if measured.all() else np.where(measured, values, 0)
    nonzero = values != 0
    cells, genes = (np.stack([nonzero.sum(axis), values.sum(axis, np.float64)]) for axis in (1, 0))
    return _pack(first_row, cells, genes)


def _pack(first_row: int, cells: np.ndarray, genes: np.ndarray) -> bytes:
    """Encodes a summary as compressed bytes, which `_unpack` reads."""
    numbers = np.concatenate([[first_row, cells.shape[1]], cells.ravel(), genes.ravel()])
    return _ZSTD.encode(numbers.astype("<f8"))


def _unpack(summary: bytes) -> tuple[int, np.ndarray, np.ndarray]:
    """Returns a summary's first row, its (non-zeros, sums) by cell, and the same by gene."""
    numbers = np.frombuffer(_ZSTD.decode(summary), "<f8")
    split = 2 + 2 * int(numbers[1])
    return int(numbers[0]), numbers[2:split].reshape(2, -1), numbers[split:].reshape(2, -1)


@dataclass(frozen=True)
class CellMetrics:
    """The `Derivation` of each cell's number of genes and total count from the summaries of X."""

    path: str
    shape: Shape
    marks: Sequence[tuple[int, int]] | None
    """For a sparse X, rising pairs of a row and the number of stored values before it, from the
    first new row to the end. They tell which part of `data` holds which cells."""

    def needs(self, region: Region) -> tuple[str, Region]:
        if self.marks is None:
            return self.path, (region[0], *grid.whole(self.shape[1:]))
        first = bisect.bisect_right(self.marks, region[0][0], key=lambda mark: mark[0]) - 1
        last = bisect.bisect_left(self.marks, region[0][1], key=lambda mark: mark[0])
        return self.path, ((self.marks[first][1], self.marks[last][1]),)

    def compute(self, region: Region, summaries: Iterator[bytes], outs: Buffers) -> None:
        """Adds up the summaries for the cells in `region`. A sparse row may be split over two
        tasks."""
        totals = np.zeros((2, grid.volume(region)))
        for first_row, cells, _ in map(_unpack, summaries):
            own = ((first_row, first_row + cells.shape[1]),)
            if grid.volume(both := grid.intersect(own, region)):
                here, there = grid.relative(both, region)[0], grid.relative(both, own)[0]
                totals[:, slice(*here)] += cells[:, slice(*there)]
        outs[0][...], outs[1][...] = totals


@dataclass(frozen=True)
class GeneMetrics:
    """The `Derivation` of the metrics in var from the summaries of all of X."""

    path: str
    shape: Shape
    cells: int
    names: Sequence[str]
    earlier: np.ndarray
    """The (non-zeros, sums) of each gene over the cells that the store has already."""

    def needs(self, region: Region) -> tuple[str, Region]:
        return self.path, grid.whole(self.shape)

    def compute(self, region: Region, summaries: Iterator[bytes], outs: Buffers) -> None:
        """Adds all summaries to the store's earlier totals, and derives each metric from the
        sums."""
        own = slice(*region[0])
        totals = self.earlier[:, own].astype(np.float64)
        for _, _, genes in map(_unpack, summaries):
            totals += genes[:, own]
        nonzeros, sums = totals
        with np.errstate(invalid="ignore"):
            means, dropout = sums / self.cells, (1 - nonzeros / self.cells) * 100
        found = _with_logs({"mean_counts": means, "total_counts": sums})
        found |= {"n_cells_by_counts": nonzeros, "pct_dropout_by_counts": dropout}
        for out, name in zip(outs, self.names, strict=True):
            out[...] = found[name]
