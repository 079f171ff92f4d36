"""This module computes scanpy's count metrics in bounded memory.

They come either from bands of cells (`Measure`), or from the `Summary` that tasks make while they
write X. A stored zero counts as a zero, and so does a gene that a file lacks.
"""

import bisect
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from beam_io.engine import grid
from beam_io.engine.grid import Region, Shape
from beam_io.engine.lazy_arrays import Buffers
from beam_io.h5ad.cells.summaries import Summary, nonzeros, row_sums, without_nan
from beam_io.h5ad.description import Column, Genes
from beam_io.h5ad.options import Options
from beam_io.h5ad.rows import look_up
from beam_io.values import Values


def cell_metrics(options: Options) -> list[str]:
    """Returns the metrics that `keep_cells` may use under these options, in scanpy's order."""
    names = ["n_genes_by_counts", "log1p_n_genes_by_counts", "total_counts", "log1p_total_counts"]
    names += [f"pct_counts_in_top_{size}_genes" for size in options.percent_top or ()]
    for name in options.qc_vars or ():
        names += [f"total_counts_{name}", f"log1p_total_counts_{name}", f"pct_counts_{name}"]
    return names


def cell_columns(options: Options) -> list[Column]:
    """Returns the metrics that `qc` would add to obs under these options."""
    return _columns(cell_metrics(options), "<i4", options)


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


@functools.lru_cache(maxsize=32)
def matching(pattern: str, *lists: Values) -> Values:
    """Returns a mask of the genes in whose names the regular expression is found. It goes by the
    first of the lists that has any such name."""
    for names in lists:
        if (
            found := np.fromiter(map(bool, map(re.compile(pattern).search, names.array())), bool)
        ).any():
            break
    return Values.of(found, compress=True)


def members(pattern: str, var: Genes) -> Values:
    """Returns a mask of an input's genes whose symbols fit a pattern of `qc_vars`."""
    return matching(pattern, *(var.symbols or [var.names]))


class Measure:
    """Computes the metrics of one input's cells, over all of that input's genes. `groups` has the
    `members` of each of `qc_vars`."""

    def __init__(self, options: Options, groups: Mapping[str, Values]) -> None:
        self._top = options.percent_top or []
        self._groups = {name: mask.array() for name, mask in groups.items()}

    def cells(self, band: scipy.sparse.csr_matrix) -> dict[str, np.ndarray]:
        """Returns each metric by name, with a value for each row of the band."""
        data, indptr = band.data, band.indptr
        totals = row_sums(data, indptr)
        found, shares = {"n_genes_by_counts": nonzeros(data, indptr), "total_counts": totals}, {}
        for name, group in self._groups.items():
            at = np.flatnonzero(look_up(group, band.indices))
            own = row_sums(data[at], at.searchsorted(indptr))
            found[f"total_counts_{name}"] = shares[f"pct_counts_{name}"] = own
        for size, own in zip(self._top, self._top_sums(data, indptr), strict=True):
            shares[f"pct_counts_in_top_{size}_genes"] = own
        with np.errstate(invalid="ignore", divide="ignore"):
            return _with_logs(found) | {name: own / totals * 100 for name, own in shares.items()}

    def _top_sums(self, data: np.ndarray, indptr: np.ndarray) -> np.ndarray:
        """Sums each cell's n largest values, for each n in `percent_top`."""
        sums, sizes = np.zeros((len(self._top), len(indptr) - 1)), np.array(self._top)
        data = without_nan(data) if self._top else data
        for row, (start, stop) in enumerate(
            itertools.pairwise(indptr.tolist() if self._top else ())
        ):
            if stop > start:
                largest = np.sort(data[start:stop])[::-1][: sizes[-1]].cumsum(dtype=np.float64)
                sums[:, row] = largest.take(sizes - 1, mode="clip")
        return sums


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
        for first_row, cells, _, _ in map(Summary.unpack, summaries):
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
        for summary in map(Summary.unpack, summaries):
            totals += summary.genes[:, own]
        cells, sums = totals
        with np.errstate(invalid="ignore"):
            means, dropout = sums / self.cells, (1 - cells / self.cells) * 100
        found = _with_logs({"mean_counts": means, "total_counts": sums})
        found |= {"n_cells_by_counts": cells, "pct_dropout_by_counts": dropout}
        for out, name in zip(outs, self.names, strict=True):
            out[...] = found[name]
