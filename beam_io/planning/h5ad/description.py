"""What the planner is told about one AnnData, and the options that steer it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np

from beam_io.planning.grid import Region, Shape
from beam_io.planning.inputs import Input, Intern
from beam_io.planning.layout import Payload
from beam_io.planning.values import Values

BAND_ELEMENTS = 2**20
"""A matrix is read in bands of rows with about this many stored values."""


@dataclass(frozen=True)
class Options:
    join: str = "outer"
    label: str | None = None
    index_unique: str | None = None
    chunk_rows: int | None = None
    qc: bool = False
    sharded: bool = True
    max_memory: int | None = None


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


@dataclass(frozen=True)
class Frame:
    """obs, or a data frame in obsm."""

    path: str
    index_name: str | None
    columns: tuple[Column, ...]


@dataclass(frozen=True)
class Matrix:
    """An array with a row per cell."""

    path: str
    sparse: bool
    dtype: str
    tail: Shape
    """The shape of one row. Empty for obsp, whose rows are as long as there are cells."""
    grain: int = 1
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


@dataclass(frozen=True)
class Description:
    input: Input
    rows: int
    genes: tuple[Genes, ...]
    frames: tuple[Frame, ...]
    matrices: tuple[Matrix, ...]
    entries: tuple[tuple[str, int, int], ...] = ()
    """(path, first row, stored values) of each block of a sparse matrix."""
    extras: tuple[Extra, ...] = ()
    notes: tuple[str, ...] = ()
    names: Any = None
    """A NameSample, until the pool takes it."""

    def shared(self, intern: Intern) -> Self:
        def columns(owner: Any) -> Any:
            return intern(tuple(map(intern, owner.columns)))

        return replace(
            self,
            genes=tuple(
                intern(replace(g, names=intern(g.names), columns=columns(g))) for g in self.genes
            ),
            frames=tuple(intern(replace(frame, columns=columns(frame))) for frame in self.frames),
            matrices=intern(self.matrices),
            extras=intern(tuple(map(intern, self.extras))),
            notes=intern(self.notes),
        )


class Rows(Protocol):
    """Some rows of a matrix, loaded or by reference."""

    @property
    def source(self) -> Any: ...

    def cut(self, start: int, stop: int) -> "Rows": ...

    def bands(self) -> Iterator[Any]:
        """The rows in order, as NumPy arrays or CSR matrices of bounded size."""


class Cells(Protocol):
    """Some rows of a column, loaded or by reference."""

    @property
    def source(self) -> Any: ...

    def cut(self, start: int, stop: int) -> "Cells": ...

    def read(self) -> tuple[np.ndarray, np.ndarray]:
        """The values (codes, for a categorical), and which of them are missing."""


@dataclass(frozen=True)
class MatrixBlock:
    matrix: Matrix
    start: int
    stop: int
    rows: Rows
    genes: Values | None
    counts: Values | None
    """Stored values per row, if known."""


@dataclass(frozen=True)
class ColumnBlock:
    frame: str
    column: Column
    start: int
    stop: int
    cells: Cells


@dataclass(frozen=True)
class NamesBlock:
    """Cell names. It also stands in for whatever the input lacks in these rows."""

    column: Column
    start: int
    stop: int
    cells: Cells
    present: frozenset[str]


@dataclass(frozen=True)
class ExtraBlock:
    path: str
    region: Region
    payload: Payload


@dataclass(frozen=True)
class Counted:
    """Stored values of blocks that had to be read to know them."""

    input_id: str
    entries: tuple[tuple[str, int, int], ...]

    def shared(self, intern: Intern) -> Self:
        return self
