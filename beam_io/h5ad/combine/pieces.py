"""This module turns an input's blocks into pieces of the store's arrays."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from beam_io.engine import grid
from beam_io.engine.combiner import Block
from beam_io.engine.grid import Region, Shape
from beam_io.engine.layout import Piece
from beam_io.engine.lazy_arrays import InMemory
from beam_io.engine.permutation import Permutation
from beam_io.h5ad.cells import metrics
from beam_io.h5ad.cells.normalisation import Treatment
from beam_io.h5ad.column_conversion import Conversion, Converted, blank, blank_cell
from beam_io.h5ad.combine import aligned
from beam_io.h5ad.combine.genes import GeneOrder
from beam_io.h5ad.combine.matrix_windows import Columns, DenseWindow, SparseWindow
from beam_io.h5ad.description import (
    NAMES,
    Column,
    ColumnBlock,
    ExtraBlock,
    Matrix,
    MatrixBlock,
    MetricsBlock,
    NamesBlock,
    RowsBlock,
)
from beam_io.h5ad.options import Options
from beam_io.h5ad.row_selection import take, take_rows
from beam_io.h5ad.rows import Rows, to_indptr
from beam_io.values import Values


class Slot(NamedTuple):
    """An input's place in the store, before any shuffle."""

    row: int
    """The row of its first cell."""
    label: str
    """The text that `index_unique` appends to its cell names."""
    code: int
    """The code of its label in the label column of obs."""
    keep: Values | None
    """A mask of the cells that stay, or None if all do."""


@dataclass(frozen=True)
class AtlasPlacement:
    """The `Placement` of an atlas: all that a worker needs to find where any block goes."""

    options: Options = field(default_factory=Options)
    rows: int = 0
    slots: Mapping[str, Slot] = field(default_factory=dict)
    """The slot of each input, by its ID."""
    genes: Mapping[str, GeneOrder] = field(default_factory=dict)
    matrices: Mapping[str, Matrix] = field(default_factory=dict)
    starts: Mapping[tuple[str, str, int], int] = field(default_factory=dict)
    """Where each sparse block begins in the store's `data`, by (input ID, path, first row)."""
    columns: Mapping[str, Column] = field(default_factory=dict)
    indexes: tuple[str, ...] = ()
    """The paths of the arrays that hold the cell names, in obs and in the frames of obsm."""
    extras: Mapping[str, tuple[str, Values | None]] = field(default_factory=dict)
    """For each array of uns, varm and varp, the ID of the input that supplies it, and the positions
    of the genes to take if the store has only some."""
    order: Permutation | None = None
    """The shuffle of the new cells, if there is one."""
    treatment: Treatment | None = None
    """What happens to the values of X, unless they are only copied."""

    def pieces(self, block: Block) -> Iterator[Piece]:
        if (slot := self.slots.get(block.input_id)) is None:
            return
        if isinstance(block, ExtraBlock):
            yield from self._extra(block)
        elif isinstance(block, RowsBlock):
            own, first = _kept(block, slot)
            if own.stop > own.start:
                yield from self._rows(own, slot, ((first, first + own.stop - own.start),))

    def _extra(self, block: ExtraBlock) -> Iterator[Piece]:
        supplier, genes = self.extras.get(block.path, (None, None))
        if supplier == block.input_id and genes is None:
            yield Piece(block.path, block.region, block.values)
        elif supplier == block.input_id and genes is not None:
            yield from aligned.take_pieces(block, genes.array())

    def _rows(self, block: RowsBlock, slot: Slot, region: Region) -> Iterator[Piece]:
        """Yields the pieces of a block whose kept cells go to `region` of the store's rows."""
        if isinstance(block, MatrixBlock) and block.matrix.path in self.matrices:
            yield from self._matrix(block, slot, region)
        elif isinstance(block, NamesBlock):
            yield from self._names(block, slot, region)
        elif isinstance(block, MetricsBlock):
            yield Piece(f"obs/{metrics.cell_columns(self.options)[0].name}", region, block.values)
        elif isinstance(block, ColumnBlock) and (
            column := self.columns.get(path := f"{block.frame}/{block.column.name}")
        ):
            conversion = Conversion.between(block.column, column, f"{path} in {block.file}")
            yield Piece(first_array(path, column), region, Converted.of(block.values, conversion))

    def _tail(self, matrix: Matrix) -> Shape:
        """Returns the shape of one row of the matrix in the store."""
        return (self.rows,) if matrix.pairwise else matrix.tail

    def _cell_columns(self, block: MatrixBlock, slot: Slot) -> Columns:
        """Maps the columns of an input's obsp to the rows that its cells get in the store."""
        if slot.keep is None and self.order is None:
            return Columns(self.rows, shift=slot.row)
        keep = slot.keep.array() if slot.keep else np.ones(block.width, bool)
        rows = slot.row + np.arange(keep.sum())
        return Columns.of_cells(self.rows, keep, self.order.places(rows) if self.order else rows)

    def _matrix(self, block: MatrixBlock, slot: Slot, region: Region) -> Iterator[Piece]:
        """Yields a block's dense rows, or its `data` and `indices` and then its part of `indptr`.
        With a shuffle, the planner supplies `indptr` instead."""
        matrix = self.matrices[path := block.matrix.path]
        ((first, last),), tail = region, self._tail(matrix)
        if matrix.pairwise:
            columns = self._cell_columns(block, slot)
        else:
            columns = Columns.of(block, tail, self.genes)
        rows, dtype, what = block.rows, np.dtype(matrix.dtype), f"{path} in {block.file}"
        treatment = self.treatment if path == "X" else None
        if not matrix.sparse:
            shape = (last - first, *tail)
            zeros = matrix.genes == "var" and self.options.genes is not None
            values = DenseWindow(
                shape, (dtype,), rows, columns, first, what, zeros, treatment=treatment
            )
            yield Piece(path, (*region, *grid.whole(tail)), values)
            return
        counts = block.counts
        if block.kept is not None:
            counts = Values.of(block.kept.counts_with(self.genes["var"].kept), compress=True)
        assert counts is not None
        indptr = self.starts[block.input_id, path, block.start] + to_indptr(counts.array())
        region = ((int(indptr[0]), int(indptr[-1])),)
        shape, dtypes = grid.shape_of(region), (dtype, np.dtype(np.int64))
        window = SparseWindow(
            shape, dtypes, rows, columns, first, what, counts, 0, treatment=treatment
        )
        yield Piece(f"{path}/data", region, window)
        if self.order is None:
            yield Piece.filled(f"{path}/indptr", ((first + 1, last + 1),), indptr[1:])

    def _names(self, block: NamesBlock, slot: Slot, region: Region) -> Iterator[Piece]:
        """Yields the cells' names and label, and blanks for each column and matrix that the input
        lacks."""
        options = self.options
        suffix = "" if options.index_unique is None else options.index_unique + slot.label
        conversion = Conversion.between(block.column, NAMES, f"a cell name in {block.file}")
        for path in self.indexes:
            yield Piece(path, region, Converted.of(block.values, conversion, suffix))
        if options.label is not None:
            yield Piece.filled(f"obs/{options.label}/codes", region, np.array(slot.code))
        for path in self.columns.keys() - block.present:
            yield absent_cells(path, self.columns[path], *region[0])
        for path in self.matrices.keys() - block.present:
            matrix, before = self.matrices[path], self.starts.get((block.input_id, path, 0), 0)
            if self.order is None or not matrix.sparse:
                yield absent_rows(matrix, self._tail(matrix), *region[0], before)


def _kept(block: RowsBlock, slot: Slot) -> tuple[RowsBlock, int]:
    """Returns the block without the cells that are filtered out, and its first row in the store."""
    if slot.keep is None:
        return block, slot.row + block.start
    keep = slot.keep.array()
    rows = np.flatnonzero(keep[block.start : block.stop])
    if not isinstance(block, MatrixBlock):
        block = replace(block, values=take_rows(block.values, rows))
    else:
        taken = take(block.rows, rows)
        block = replace(block, values=taken.values, counts=taken.counts)
    first = slot.row + int(np.count_nonzero(keep[: block.start]))
    return replace(block, stop=block.start + len(rows)), first


def first_array(path: str, column: Column) -> str:
    """Returns the path of a column's codes or values, by which its array group is known."""
    if column.categories is not None:
        return f"{path}/codes"
    return f"{path}/values" if column.masked else path


def absent_cells(path: str, column: Column, start: int, stop: int) -> Piece:
    """Returns the piece that marks a column as missing in the rows from `start` to `stop`."""
    arrays = blank_cell(column), np.array(True)
    return Piece.filled(first_array(path, column), ((start, stop),), *arrays[: 1 + column.masked])


def absent_rows(matrix: Matrix, tail: Shape, start: int, stop: int, before: int) -> Piece:
    """Returns the piece for rows that lack a matrix. Dense rows are blank. Sparse rows are empty,
    so their `indptr` repeats `before`, the number of stored values that precede them."""
    if matrix.sparse:
        return Piece.filled(f"{matrix.path}/indptr", ((start + 1, stop + 1),), np.array(before))
    blanks = InMemory.of(blank(matrix.dtype), shape=(stop - start, *tail))
    rows = Rows.dense(blanks)
    window = DenseWindow(blanks.shape, blanks.dtypes, rows, Columns(rows.width), start, "")
    return Piece(matrix.path, ((start, stop), *grid.whole(tail)), window)
