"""These values describe one AnnData to the planner, and these blocks carry its values."""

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
"""The name of the entry in varm that says which file measured which gene."""


@dataclass(frozen=True)
class Column:
    """The name and type of a data frame's column, without its values."""

    name: str
    dtype: str
    """The type of its values, or of its categories if it has any. "|O" means text."""
    categories: Values | None = None
    ordered: bool = False
    masked: bool = False
    """It is stored with a mask, whether or not any value is missing."""
    missing: bool = False
    """At least one of its values is missing."""
    empty: bool = False
    """It has no value at all, so it says nothing about the column's type."""

    @property
    def is_text(self) -> bool:
        return self.dtype == "|O"


NAMES = Column("", "|O")
"""The column type that the names of cells and genes are converted to, which is plain text."""


@dataclass(frozen=True)
class Frame:
    """The columns of a data frame with a row for each cell: obs, or an entry of obsm."""

    path: str
    index_name: str | None
    columns: tuple[Column, ...]
    index_is_column: bool = False
    """The column that is named like the index holds the same values."""


@dataclass(frozen=True)
class Matrix:
    """The type of an array with a row for each cell: X, raw's X, or an entry of layers, obsm or
    obsp."""

    path: str
    sparse: bool
    dtype: str
    tail: Shape
    """The shape of one row. It is empty for obsp, whose rows are as long as there are cells."""
    source_chunks: int = 1
    """The number of rows in one chunk of its source."""

    @property
    def genes(self) -> str | None:
        """The path of the frame that names its columns, or None if they are not genes."""
        if self.path == "X" or self.path.startswith("layers/"):
            return "var"
        return "raw/var" if self.path == "raw/X" else None

    @property
    def pairwise(self) -> bool:
        """Whether its columns are cells too, as in obsp."""
        return self.path.startswith("obsp/")


@dataclass(frozen=True)
class GeneColumn:
    """A column of var with its values, or codes, and a mask of the missing ones."""

    column: Column
    values: Values
    missing: Values


@dataclass(frozen=True)
class Genes:
    """The whole of var or raw/var. It is small enough to travel to the planner with its values."""

    path: str
    index_name: str | None
    names: Values
    columns: tuple[GeneColumn, ...]
    symbols: tuple[Values, ...] = ()
    """The lists of symbols in which a pattern of `qc_vars` is sought in turn, until one has a
    match. Without any, it is sought in the names."""


@dataclass(frozen=True)
class Node:
    """A group of AnnData's on-disk layout, or an array if it has a `dtype`."""

    path: str
    attrs: str
    """The node's attributes, as JSON text."""
    dtype: np.dtype | None = None
    shape: Shape = ()


@dataclass(frozen=True)
class Extra:
    """An element without a cell axis: an entry of uns, varm or varp."""

    path: str
    digest: str
    nodes: tuple[Node, ...]


def cells_of(digest: str) -> str:
    """Returns the part of an input's digest that identifies its cells. That part stays the same
    when they are read with other options or annotated differently."""
    return digest.partition("-")[0]


@dataclass(frozen=True)
class SampleDescription(Description):
    """The description of one AnnData. For an input that the store has already, it is a stub that
    holds only `input`."""

    rows: int = 0
    genes: tuple[Genes, ...] = ()
    frames: tuple[Frame, ...] = ()
    matrices: tuple[Matrix, ...] = ()
    entries: tuple[tuple[str, int, int], ...] = ()
    """The (path, first row, number of stored values) of each block of a sparse matrix."""
    extras: tuple[Extra, ...] = ()
    notes: tuple[str, ...] = ()
    scales: tuple[tuple[str, Scale], ...] = ()
    """The path and the `Scale` of X, of raw's X and of each layer."""
    x: str | None = None
    """The file's matrix that became X, if that is known."""
    chosen: tuple[tuple[str, str], ...] = ()
    """Each option that listed several entries, with the one that this input took."""
    unfiltered: str = ""
    """A sentence on why `keep_genes` could not be applied, if it could not."""

    @property
    def is_stub(self) -> bool:
        return not self.genes

    @property
    def var(self) -> Genes:
        return next(genes for genes in self.genes if genes.path == "var")


@dataclass(frozen=True)
class Tally:
    """How many values of a sparse block the store will keep. The planner needs this to place the
    block, but learns only later which genes `min_cells` drops."""

    counts: Values
    """The number of values in each kept row, if every gene stays."""
    rare: Values
    """Two rows, which give the row and the gene of each value whose gene may yet be dropped."""

    @classmethod
    def of(cls, counts: np.ndarray, rare: np.ndarray) -> Self:
        return cls(narrowed(counts, compress=True), narrowed(rare, compress=True))

    def summed(self) -> Self:
        """Returns the tally as if all rows were one, which is far smaller to send."""
        genes = np.sort(self.rare.array()[1])
        return self.of(self.counts.array().sum(keepdims=True), np.stack([genes * 0, genes]))

    def counts_with(self, kept_genes: Values | None) -> np.ndarray:
        """Returns the number of values in each row, given the mask of the genes that stay."""
        counts, (rows, genes) = self.counts.array(), self.rare.array()
        if kept_genes is None:
            return counts
        lost = np.bincount(rows[~kept_genes.array()[genes]], minlength=counts.size)
        return counts - lost.astype(counts.dtype)


@dataclass(frozen=True)
class RowsBlock(Block):
    """A block with values for the input's cells from `start` to `stop`."""

    start: int
    stop: int


@dataclass(frozen=True)
class MatrixBlock(RowsBlock):
    """Some rows of a matrix. Its values are dense rows, or the `data` and `indices` of CSR."""

    matrix: Matrix
    width: int
    genes: Values | None
    """The input's own names for the columns, if they are genes."""
    counts: Values | None
    """The number of stored values in each row, or None if the rows are dense."""
    kept: Tally | None = None
    """The tally of the rows that the filters keep, if the block has been screened."""

    @property
    def rows(self) -> Rows:
        return Rows(self.values, self.width, self.counts, self.start, self.matrix.source_chunks)


@dataclass(frozen=True)
class ColumnBlock(RowsBlock):
    """Some rows of a column. Its values are codes or plain values, and perhaps a mask of the
    missing ones."""

    frame: str
    column: Column


@dataclass(frozen=True)
class NamesBlock(RowsBlock):
    """The names of some cells. Every cell is in one such block, so it also fills these rows of the
    columns and matrices that the input lacks."""

    column: Column
    present: frozenset[str]
    """The paths of the columns and matrices that the input has."""


@dataclass(frozen=True)
class MetricsBlock(RowsBlock):
    """The metrics of some cells. Its values are the columns that `qc` adds to obs."""


@dataclass(frozen=True)
class HashesBlock(Block):
    """What is needed to find an input's cells in other inputs. Its values are the distinct
    `hash_names` of its cells, sorted, and each cell's row in `x`, or -1 if it is not there."""

    edges: Values
    """The position at which each value of the hashes' first byte begins, and then their number."""
    x: Rows | None = None
    """All of X if it is in a file, or a few of its rows if it is loaded."""
    genes: Values | None = None
    """The names of the columns of `x`. They may be left out if they equal the store's."""


@dataclass(frozen=True)
class ExtraBlock(Block):
    """One region of an array in uns, varm or varp."""

    path: str
    region: Region
