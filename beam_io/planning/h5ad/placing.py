"""From an input's blocks to pieces of the store's arrays."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from beam_io.planning import grid
from beam_io.planning.grid import Region, Shape
from beam_io.planning.h5ad import qc
from beam_io.planning.h5ad.columns import ColumnPayload, Conversion, blank
from beam_io.planning.h5ad.description import (
    Column,
    ColumnBlock,
    ExtraBlock,
    Matrix,
    MatrixBlock,
    NamesBlock,
    Options,
)
from beam_io.planning.h5ad.matrices import Columns, DenseWindow, RowEnds, SparseWindow
from beam_io.planning.layout import Layout, Loaded, Piece
from beam_io.planning.values import Values


class Slot(NamedTuple):
    row: int
    label: str
    code: int


@dataclass(frozen=True)
class Schema:
    layout: Layout
    options: Options = field(default_factory=Options)
    rows: int = 0
    slots: Mapping[str, Slot] = field(default_factory=dict)
    """By input."""
    genes: Mapping[str, Values] = field(default_factory=dict)
    matrices: Mapping[str, Matrix] = field(default_factory=dict)
    starts: Mapping[tuple[str, str, int], int] = field(default_factory=dict)
    """The stored values that come before each (input, sparse matrix, first row of a block)."""
    columns: Mapping[str, Column] = field(default_factory=dict)
    indexes: tuple[str, ...] = ()
    extras: Mapping[str, str] = field(default_factory=dict)
    """The input that supplies each array."""

    def place(self, input_id: str, name: str, block: Any) -> Iterator[Piece]:
        if input_id not in self.slots:
            return
        if isinstance(block, ExtraBlock):
            if self.extras.get(block.path) == input_id:
                yield Piece(block.path, block.region, block.payload)
        elif isinstance(block, MatrixBlock):
            if block.matrix.path in self.matrices:
                yield from self._matrix(input_id, name, block)
        elif isinstance(block, ColumnBlock):
            if column := self.columns.get(path := f"{block.frame}/{block.column.name}"):
                conversion = Conversion.between(block.column, column, f"{path} in {name}")
                payload = ColumnPayload(block.cells, conversion)
                yield Piece(_family(path, column), self._region(input_id, block), payload)
        else:
            yield from self._names(input_id, name, block)

    def _region(self, input_id: str, block: Any) -> Region:
        row = self.slots[input_id].row
        return ((row + block.start, row + block.stop),)

    def _tail(self, matrix: Matrix) -> Shape:
        return (self.rows,) if matrix.pairwise else matrix.tail

    def _matrix(self, input_id: str, name: str, block: MatrixBlock) -> Iterator[Piece]:
        matrix = self.matrices[path := block.matrix.path]
        ((first, last),), tail = self._region(input_id, block), self._tail(matrix)
        shift = self.slots[input_id].row if matrix.pairwise else 0
        columns = Columns.of(
            block, tail[0] if tail else 0, self.genes.get(matrix.genes or ""), shift
        )
        summarised, what = self.options.qc and path == "X", f"{path} in {name}"
        if not matrix.sparse:
            yield Piece(
                path,
                ((first, last), *grid.whole(tail)),
                DenseWindow(block.rows, columns, first, summarised, what),
            )
            return
        assert block.counts is not None
        start, length = (
            self.starts[input_id, path, block.start],
            int(block.counts.array().sum(dtype=np.int64)),
        )
        window = SparseWindow(block.rows, columns, block.counts, 0, length, first, summarised, what)
        yield Piece(f"{path}/data", ((start, start + length),), window)
        yield Piece(f"{path}/indptr", ((first + 1, last + 1),), RowEnds(start, block.counts))

    def _names(self, input_id: str, name: str, block: NamesBlock) -> Iterator[Piece]:
        slot, region, options = self.slots[input_id], self._region(input_id, block), self.options
        suffix = "" if options.index_unique is None else options.index_unique + slot.label
        conversion = Conversion.between(block.column, Column("", "|O"), f"a cell name in {name}")
        for path in self.indexes:
            yield Piece(path, region, ColumnPayload(block.cells, conversion, suffix))
        if options.label is not None:
            yield Piece(f"obs/{options.label}/codes", region, Loaded((np.array(slot.code),)))
        for path in self.columns.keys() - block.present:
            yield absent_cells(path, self.columns[path], *region[0])
        for path in self.matrices.keys() - block.present:
            matrix, before = self.matrices[path], self.starts.get((input_id, path, 0), 0)
            yield from absent_rows(
                matrix, self._tail(matrix), *region[0], before, options.qc and path == "X"
            )


def _family(path: str, column: Column) -> str:
    if column.categories is not None:
        return f"{path}/codes"
    return f"{path}/values" if column.masked else path


def absent_cells(path: str, column: Column, start: int, stop: int) -> Piece:
    categorical = column.categories is not None
    arrays = blank("<i4" if categorical else column.dtype, categorical), np.array(True)
    return Piece(_family(path, column), ((start, stop),), Loaded(arrays[: 1 + column.masked]))


def absent_rows(
    matrix: Matrix, tail: Shape, start: int, stop: int, before: int, summarised: bool
) -> Iterator[Piece]:
    if matrix.sparse:
        yield Piece(f"{matrix.path}/indptr", ((start + 1, stop + 1),), Loaded((np.array(before),)))
    else:
        yield Piece(matrix.path, ((start, stop), *grid.whole(tail)), _BlankRows(start, summarised))


@dataclass(frozen=True)
class _BlankRows:
    first_row: int
    summarised: bool
    source = None

    def cut(self, region: Region) -> Self:
        return replace(self, first_row=self.first_row + region[0][0])

    def read_into(self, outs: Sequence[np.ndarray]) -> bytes | None:
        outs[0][...] = blank(outs[0].dtype)
        return qc.summarise_dense(self.first_row, outs[0]) if self.summarised else None
