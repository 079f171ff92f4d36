"""This module screens cells: it reads them once before the layout is fixed, to learn which cells
stay and how many values each leaves in the store.

Whether a gene is in `min_cells` cells is known only once every input has been read. But a gene that
is in that many cells here will stay, so it is enough to note the few values of the others.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import scipy.sparse

from beam_io.engine import grid
from beam_io.engine.lazy_arrays import InMemory
from beam_io.h5ad.cells import metrics
from beam_io.h5ad.cells.expression import INDEX, Expression, mads
from beam_io.h5ad.cells.summaries import NAN_COUNTS, refuse_nan
from beam_io.h5ad.column_conversion import Conversion, as_pandas, distinct
from beam_io.h5ad.combine.genes import GeneOrder
from beam_io.h5ad.combine.matrix_windows import Columns
from beam_io.h5ad.description import (
    NAMES,
    Column,
    ColumnBlock,
    Matrix,
    MatrixBlock,
    MetricsBlock,
    NamesBlock,
    RowsBlock,
    Tally,
)
from beam_io.h5ad.options import Options
from beam_io.h5ad.rows import as_csr, look_up
from beam_io.limits import LIMITS
from beam_io.values import Values


@dataclass(frozen=True)
class Screened:
    """The result of screening one range of an input's cells, which begins at `start`."""

    input_id: str
    start: int
    keep: Values | None
    """A mask of the cells that stay, or None without `keep_cells`."""
    seen: Values | None
    """The number of kept cells that have each gene, counted only up to `min_cells`."""
    tallies: tuple[tuple[str, int, Tally], ...]
    """The path, first row and tally of each block of a sparse matrix."""
    distinct: tuple[tuple[str, Values], ...]
    """The path and distinct values of each plain column that is categorical in the store."""
    without_spread: tuple[str, ...] = ()
    """The columns under `mads` whose deviation is 0, though some cells are off their median."""


@dataclass(frozen=True)
class Screening:
    """The question that asks workers to screen cells. `needs` picks the blocks, and `run` reads
    them."""

    options: Options
    matrices: Mapping[str, Matrix]
    genes: Mapping[str, GeneOrder]
    may_lose_genes: bool
    """The store may lack some of an input's genes, as after an inner join."""
    measures_first: bool
    """The cell metrics are computed here. Otherwise they are summed while X is written."""
    expression: Expression | None
    columns: Mapping[str, Column]
    """The columns of obs that the expression uses, by name."""
    labels: Mapping[str, str]
    """The label of each input, by its ID. It is empty unless the expression uses the labels."""
    categorical: frozenset[str]
    """The paths of the store's categorical columns."""
    groups: Mapping[str, Mapping[str, Values]]
    """For each input ID, a mask of its genes for each of `qc_vars`."""

    @property
    def measures(self) -> bool:
        """Whether metrics must be computed here, either to be stored or for the expression."""
        used = set(self.expression.names) if self.expression else set()
        return self.measures_first or bool(used - {*self.columns, self.options.label, INDEX})

    @property
    def _reads_x(self) -> bool:
        return self.measures or self.options.min_cells is not None

    def needs(self, block: RowsBlock) -> bool:
        """Whether the block must be screened before it can be placed."""
        if isinstance(block, NamesBlock):
            return self.expression is not None or self.measures_first
        if isinstance(block, ColumnBlock):
            used = block.frame == "obs" and block.column.name in self.columns
            return used or self._brings_categories(block)
        if not isinstance(block, MatrixBlock) or block.matrix.path not in self.matrices:
            return False
        if block.matrix.path == "X" and self._reads_x:
            return True
        every = self.expression is not None or self.options.shuffle is not None
        return self.matrices[block.matrix.path].sparse and (every or self.must_read(block))

    def _brings_categories(self, block: ColumnBlock) -> bool:
        """Whether the block's plain values go into a categorical column, which may need new
        categories."""
        plain = block.column.categories is None and not block.column.empty
        return plain and f"{block.frame}/{block.column.name}" in self.categorical

    def must_read(self, block: MatrixBlock) -> bool:
        """Whether the block's values must be read to count how many of them the store gets.
        Otherwise its own `counts` tell."""
        stored = self.matrices[block.matrix.path]
        if block.counts is None or (stored.genes == "var" and self.options.min_cells):
            return True
        if stored.pairwise:
            return self.expression is not None
        if block.genes is None or stored.genes is None:
            return block.width > stored.tail[0]
        return self.may_lose_genes and self.genes[stored.genes].loses(block.genes)

    def run(self, blocks: Sequence[RowsBlock]) -> Iterator[RowsBlock | Screened]:
        """Screens the blocks of one range of cells, which under `mads` or with obsp is the whole
        input.

        It yields each block again, with a tally if its matrix is sparse, then any metrics as a new
        block, and last the `Screened` for the planner.
        """
        blocks = sorted(blocks, key=lambda block: block.start)
        first, rows = blocks[0], max(block.stop for block in blocks) - blocks[0].start
        matrices = [block for block in blocks if isinstance(block, MatrixBlock)]
        x = [block for block in matrices if block.matrix.path == "X" and self._reads_x]
        cells = _CellRange(self, self._obs(blocks, rows), self.groups.get(first.input_id, {}))
        found = {("X", block.start): own for block, own in cells.decide(x, first.start)}

        tallies, offered = [], []
        for block in blocks:
            if isinstance(block, MatrixBlock) and self.matrices[path := block.matrix.path].sparse:
                parts = found.get((path, block.start)) or cells.count(
                    block, block.start - first.start
                )
                block = replace(block, kept=(tally := cells.tally(parts)))
                whole = self.options.shuffle is not None
                tallies.append((path, block.start, tally if whole else tally.summed()))
            elif isinstance(block, ColumnBlock) and self._brings_categories(block):
                own = cells.keep[block.start - first.start : block.stop - first.start]
                arrays = (array[own] for array in block.values.read())
                offered.append((f"{block.frame}/{block.column.name}", distinct(*arrays)))
            yield block
        if self.measures_first:
            values = InMemory.of(*cells.all_metrics())
            for _, (span,) in grid.split(((0, rows),), (LIMITS.screened_cells,)):
                start, stop = (first.start + edge for edge in span)
                yield MetricsBlock(first.input_id, first.file, values.cut((span,)), start, stop)
        keep = Values.of(cells.keep, compress=True) if self.expression else None
        seen, flat = cells.seen_so_far(), tuple(cells.without_spread)
        yield Screened(
            first.input_id, first.start, keep, seen, tuple(tallies), tuple(offered), flat
        )

    def _obs(self, blocks: Sequence[RowsBlock], rows: int) -> pd.DataFrame:
        """Loads the columns of obs that the expression uses, in the types that the store gives
        them."""
        first, obs = blocks[0], {}

        def read(own: Sequence[ColumnBlock | NamesBlock], merged: Column) -> pd.Series:
            what, masked = f"obs/{merged.name} in {first.file}", replace(merged, masked=True)
            parts = [
                Conversion.between(b.column, masked, what).apply(*b.values.read()) for b in own
            ]
            return as_pandas(merged, rows, *map(np.concatenate, zip(*parts, strict=True)))

        in_obs = [b for b in blocks if isinstance(b, ColumnBlock) and b.frame == "obs"]
        for name, column in self.columns.items():
            own = [b for b in in_obs if b.column.name == name]
            if any(map(self._brings_categories, own)):
                column = replace(column, categories=None)
            obs[name] = read(own, column)
        if self.labels:
            obs[str(self.options.label)] = pd.Series(self.labels[first.input_id], range(rows))
        if self.expression and INDEX in self.expression.names and INDEX not in obs:
            obs[INDEX] = read([b for b in blocks if isinstance(b, NamesBlock)], NAMES)
        return pd.DataFrame(obs, range(rows))


_Counted = tuple[np.ndarray, np.ndarray]
"""The number of values in each kept row of a band, and the rows and genes of those values that
`min_cells` may yet drop."""


class _CellRange:
    """The state of screening one range of cells. X must be read first, since it decides which cells
    stay and which genes are rare."""

    def __init__(
        self, screening: Screening, obs: pd.DataFrame, groups: Mapping[str, Values]
    ) -> None:
        self.screening, self.obs, self.options = screening, obs, screening.options
        self.keep = np.ones(len(obs), bool)
        self.metrics: list[dict[str, np.ndarray]] = []
        self.measure = metrics.Measure(self.options, groups)
        self.without_spread: list[str] = []
        self.seen = np.zeros(screening.genes["var"].names.shape, np.int64)

    def decide(
        self, x: Sequence[MatrixBlock], first: int
    ) -> list[tuple[MatrixBlock, list[_Counted]]]:
        """Decides which cells stay, and returns those blocks of X that it has counted meanwhile.
        The range begins at the input's row `first`.

        One reading of X does both, unless `mads` must see every cell's metrics first.
        """
        expression = self.screening.expression
        if x and not (expression and expression.compared):
            return [(block, self._filter_x(block, block.start - first, True)) for block in x]
        for block in x if self.screening.measures else ():
            self.metrics += (self._measured(block, as_csr(b)) for b in block.rows.bands(scale=3))
        names = self.metrics[0] if self.metrics else ()
        wanted = [name for name in names if expression and name in expression.names]
        found = {name: np.concatenate([own[name] for own in self.metrics]) for name in wanted}
        self._judge(slice(None), found)
        counted = x if self.options.min_cells is not None else ()
        return [(block, self._filter_x(block, block.start - first, False)) for block in counted]

    def _measured(self, block: MatrixBlock, band: scipy.sparse.csr_matrix) -> dict[str, np.ndarray]:
        if NAN_COUNTS not in self.options.accept:
            refuse_nan(band.data, f"X in {block.file}")
        return self.measure.cells(band)

    def _judge(self, rows: slice, found: Mapping[str, np.ndarray]) -> None:
        """Evaluates the expression for some rows, whose metrics were `found`."""
        if (expression := self.screening.expression) is not None:
            own = {**found, **{name: column.array[rows] for name, column in self.obs.items()}}
            used = pd.DataFrame({name: own[name] for name in expression.names}, copy=False)
            self.keep[rows] = expression.holds(used)
            self.without_spread += [n for n in expression.compared if np.isinf(mads(used[n])).any()]

    def _columns(self, block: MatrixBlock) -> Columns:
        """Returns where the block's columns go in the store."""
        stored = self.screening.matrices[block.matrix.path]
        if stored.pairwise and self.screening.expression is not None:
            return Columns.of_cells(block.width, self.keep)
        return Columns.of(block, stored.tail or (block.width,), self.screening.genes)

    def _filter_x(self, block: MatrixBlock, start: int, judge: bool) -> list[_Counted]:
        """Reads a block of X, and counts the values and genes of the cells that stay. With `judge`,
        it measures each band first and decides which those are."""
        columns, counted = self._columns(block), []
        # Each band opens the file, and has pandas evaluate the expression.
        for band in map(as_csr, block.rows.bands(scale=3)):
            rows = slice(start, start := start + band.shape[0])
            if judge:
                self.metrics += [self._measured(block, band)] if self.screening.measures else []
                self._judge(rows, self.metrics[-1] if self.metrics else {})
            keep = self.keep[rows]
            band = columns.place(band if keep.all() else band[keep])
            at = self._count_genes(band)
            counted.append(self._count(band, at if self.screening.matrices["X"].sparse else at[:0]))
        return counted

    def count(self, block: MatrixBlock, start: int) -> list[_Counted]:
        """Counts the values that the kept rows of a block leave in the store, reading it only if
        needed."""
        if block.counts is not None and not self.screening.must_read(block):
            return [
                (block.counts.array()[self.keep[start:][: block.stop - block.start]], _NO_VALUES)
            ]
        columns, counted = self._columns(block), []
        for band in map(as_csr, block.rows.bands()):
            keep, start = self.keep[start : start + band.shape[0]], start + band.shape[0]
            band = columns.place(band if keep.all() else band[keep])
            at = self._rare(band.indices) if block.matrix.genes == "var" else _NO_VALUES[0]
            counted.append(self._count(band, at))
        return counted

    def _count_genes(self, band: scipy.sparse.csr_matrix) -> np.ndarray:
        """Adds the band's cells to the count of each gene that is still below `min_cells`, and
        returns the positions of those genes' values in the band."""
        places = [_NO_VALUES[0]]
        for ((start, stop),) in grid.bounded(((0, band.nnz),), LIMITS.counted_elements):
            places.append(at := start + self._rare(band.indices[start:stop]))
            # scanpy counts values above zero.
            self.seen += np.bincount(band.indices[at[band.data[at] > 0]], minlength=self.seen.size)
        return np.concatenate(places)

    def _rare(self, genes: np.ndarray) -> np.ndarray:
        """Returns the positions in `genes` of those that have not yet reached `min_cells`."""
        rare = self.seen < (self.options.min_cells or 0)
        return np.flatnonzero(look_up(rare, genes)) if rare.any() else _NO_VALUES[0]

    def _count(self, band: scipy.sparse.csr_matrix, rare: np.ndarray) -> _Counted:
        """Counts a band. `rare` are the positions of values whose genes were rare when it was
        read."""
        at = rare[self.seen[band.indices[rare]] < (self.options.min_cells or 0)]
        rows = band.indptr.searchsorted(at, "right") - 1
        return np.diff(band.indptr), np.stack([rows, band.indices[at]])

    def tally(self, bands: Sequence[_Counted]) -> Tally:
        """Joins the counts of a block's bands, forgetting the genes that have since reached
        `min_cells`."""
        counts, rare, row = [], [], 0
        for own, (rows, genes) in bands:
            still = self.seen[genes] < (self.options.min_cells or 0)
            rare.append(np.stack([rows[still] + row, genes[still]]))
            counts.append(own)
            row += len(own)
        return Tally.of(np.concatenate(counts), np.concatenate(rare, axis=1))

    def all_metrics(self) -> Iterator[np.ndarray]:
        """Yields each metric for the whole range, in the order of `metrics.cell_columns`."""
        for column in metrics.cell_columns(self.options):
            yield np.concatenate([found[column.name] for found in self.metrics], dtype=column.dtype)

    def seen_so_far(self) -> Values | None:
        """Returns the number of kept cells that have each gene, up to `min_cells`, if that is
        set."""
        if (enough := self.options.min_cells) is None:
            return None
        return Values.of(self.seen.clip(0, enough).astype(np.min_scalar_type(enough)), True)


_NO_VALUES = np.empty((2, 0), np.int64)
