"""What the planner is told about one AnnData."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from beam_io.engine.combiner import Block
from beam_io.engine.grid import Region, Shape
from beam_io.engine.inputs import Description
from beam_io.h5ad.cells.scale import Scale
from beam_io.h5ad.rows import Rows, narrowed
from beam_io.values import Values

MEASURED = "measured"
"""The entry of varm that says which file measured which gene."""


@dataclass(frozen=True)
class Column:
    name: str
    dtype: str
    """Of its values, which for a categorical are those of the categories. "|O" is text."""
    categories: Values | None = None
    ordered: bool = False
    masked: bool = False
    """It is stored with a mask, whether or not any value is missing."""
    missing: bool = False
    empty: bool = False
    """It has no value at all, so it says nothing about the column's type."""

    @property
    def is_text(self) -> bool:
        return self.dtype == "|O"


NAMES = Column("", "|O")


@dataclass(frozen=True)
class Frame:
    """obs, or a data frame in obsm."""

    path: str
    index_name: str | None
    columns: tuple[Column, ...]
    index_is_column: bool = False
    """The column that is named like the index holds the same values."""


@dataclass(frozen=True)
class Matrix:
    """An array with a row per cell."""

    path: str
    sparse: bool
    dtype: str
    tail: Shape
    """The shape of one row. Empty for obsp, whose rows are as long as there are cells."""
    source_chunks: int = 1
    """The rows that its source reads as a whole."""

    @property
    def genes(self) -> str | None:
        """The frame that names its columns, if they are genes."""
        if self.path == "X" or self.path.startswith("layers/"):
            return "var"
        return "raw/var" if self.path == "raw/X" else None

    @property
    def pairwise(self) -> bool:
        return self.path.startswith("obsp/")


@dataclass(frozen=True)
class GeneColumn:
    column: Column
    values: Values
    missing: Values


@dataclass(frozen=True)
class Genes:
    path: str
    index_name: str | None
    names: Values
    columns: tuple[GeneColumn, ...]


@dataclass(frozen=True)
class Node:
    """A group, or with a dtype an array, of AnnData's on-disk layout."""

    path: str
    attrs: str
    """As JSON."""
    dtype: np.dtype | None = None
    shape: Shape = ()


@dataclass(frozen=True)
class Extra:
    """An element without a cell axis: an entry of uns, varm or varp."""

    path: str
    digest: str
    nodes: tuple[Node, ...]


def cells_of(digest: str) -> str:
    """The part of an input's digest that stays when its cells are read or annotated another way."""
    return digest.partition("-")[0]


@dataclass(frozen=True)
class SampleDescription(Description):
    """That of an input which the store has is a stub, with nothing but its `input`."""

    rows: int = 0
    genes: tuple[Genes, ...] = ()
    frames: tuple[Frame, ...] = ()
    matrices: tuple[Matrix, ...] = ()
    entries: tuple[tuple[str, int, int], ...] = ()
    """(path, first row, stored values) of each block of a sparse matrix."""
    extras: tuple[Extra, ...] = ()
    notes: tuple[str, ...] = ()
    scales: tuple[tuple[str, Scale], ...] = ()
    """By path, what the values of X, raw and the layers are."""

    @property
    def is_stub(self) -> bool:
        return not self.genes

    @property
    def var(self) -> Genes:
        return next(genes for genes in self.genes if genes.path == "var")


@dataclass(frozen=True)
class Tally:
    """The values that the store keeps of some rows of a sparse matrix."""

    counts: Values
    """In each row, if every gene stays."""
    rare: Values
    """The rows, and the genes, of the values whose genes may yet be dropped."""

    @classmethod
    def of(cls, counts: np.ndarray, rare: np.ndarray) -> Self:
        return cls(narrowed(counts, compress=True), narrowed(rare, compress=True))

    def summed(self) -> Self:
        """As one row, which takes little room."""
        genes = np.sort(self.rare.array()[1])
        return self.of(self.counts.array().sum(keepdims=True), np.stack([genes * 0, genes]))

    def counts_with(self, kept_genes: Values | None) -> np.ndarray:
        counts, (rows, genes) = self.counts.array(), self.rare.array()
        if kept_genes is None:
            return counts
        lost = np.bincount(rows[~kept_genes.array()[genes]], minlength=counts.size)
        return counts - lost.astype(counts.dtype)


@dataclass(frozen=True)
class RowsBlock(Block):
    """Values for the input's cells from `start` to `stop`."""

    start: int
    stop: int


@dataclass(frozen=True)
class MatrixBlock(RowsBlock):
    """Its values are dense rows, or the `data` and `indices` of CSR."""

    matrix: Matrix
    width: int
    genes: Values | None
    counts: Values | None
    """Of CSR: the values in each row."""
    kept: Tally | None = None
    """Of the rows that stay, if the block was screened."""

    @property
    def rows(self) -> Rows:
        return Rows(self.values, self.width, self.counts, self.start, self.matrix.source_chunks)


@dataclass(frozen=True)
class ColumnBlock(RowsBlock):
    """Its values are codes or plain values, and perhaps a mask of the missing ones."""

    frame: str
    column: Column


@dataclass(frozen=True)
class NamesBlock(RowsBlock):
    """Cell names. It also stands in for whatever the input lacks in these rows."""

    column: Column
    present: frozenset[str]


@dataclass(frozen=True)
class MetricsBlock(RowsBlock):
    """Its values are the columns that `qc` adds to obs."""


@dataclass(frozen=True)
class HashesBlock(Block):
    """The distinct `hash_names` of the input's cells, sorted, and each cell's row in `x` or -1."""

    edges: Values
    """How many lie below each value of the first byte, and then how many there are."""
    x: Rows | None = None
    """All of an X that is in a file, or a few rows of a loaded one."""
    genes: Values | None = None


@dataclass(frozen=True)
class ExtraBlock(Block):
    path: str
    region: Region
