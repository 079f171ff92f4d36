"""Whether an input is one of the store's samples, by all that the store holds of X and obs.

Each cell becomes a hash of its name and values, which depends on no layout or type. So a filtered
or shuffled sample is compared without lining up its rows, and a band at a time.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse
from pandas.util import hash_array

from beam_io.engine import grid
from beam_io.engine.combiner import Block
from beam_io.engine.lazy_arrays import LazyArray
from beam_io.engine.permutation import Permutation
from beam_io.engine.target import ExistingStore
from beam_io.h5ad.column_conversion import Conversion, as_index, is_missing
from beam_io.h5ad.combine.existing import ExistingAtlas
from beam_io.h5ad.combine.matrix_windows import rows_of
from beam_io.h5ad.combine.pieces import first_array
from beam_io.h5ad.combine.stored_rows import StoredRows
from beam_io.h5ad.description import Column, ColumnBlock, MatrixBlock, NamesBlock, RowsBlock
from beam_io.h5ad.row_selection import take_rows
from beam_io.h5ad.rows import as_csr
from beam_io.limits import LIMITS
from beam_io.manifest.states import SavedSample
from beam_io.values import Values

_FIRST_CELLS, _CELLS_AT_ONCE = 64, 2**17
"""Another sample shows in its first cells, so the rest need not be read."""


@dataclass(frozen=True)
class Same:
    """The input has the cells of the store's sample at this position."""

    input_id: str
    sample: int


@dataclass(frozen=True)
class Comparison:
    suspects: Mapping[str, Sequence[int]]
    """By input, the positions of the samples that it may be, the likeliest first."""
    samples: Sequence[SavedSample]
    jobs: Sequence[int]
    shuffle: int | None
    separator: str | None
    names: LazyArray
    columns: Mapping[str, tuple[Column, Sequence[LazyArray]]]
    x: StoredRows | None
    genes: Values

    @classmethod
    def of(
        cls, suspects: Mapping[str, Sequence[int]], atlas: ExistingAtlas, stored: ExistingStore
    ) -> "Comparison":
        state, columns = atlas.state, {}
        for column in atlas.frames["obs"].columns:
            path = f"obs/{column.name}"
            paths = [first_array(path, column), *[f"{path}/mask"] * column.masked]
            columns[column.name] = column, [stored.lazy(own) for own in paths]
        order = state.samples, state.rows_after_job, state.shuffle, state.index_unique
        return cls(suspects, *order, atlas.cell_names, columns, atlas.x, atlas.genes["var"].names)

    def ask(self, block: Block) -> Iterator[tuple[str, Block]]:
        if block.input_id in self.suspects and (
            isinstance(block, NamesBlock)
            or (isinstance(block, MatrixBlock) and block.matrix.path == "X" and self.x)
            or (
                isinstance(block, ColumnBlock)
                and block.frame == "obs"
                and block.column.name in self.columns
            )
        ):
            yield block.input_id, block

    def answer(self, blocks: Sequence[RowsBlock]) -> Iterator[Same]:
        hashes = np.zeros(max(block.stop for block in blocks), np.uint64)
        first, columns, measured = "", set(), np.zeros(self.genes.shape, bool)
        # An input that is listed twice sends each block twice.
        for block in {_what(block): block for block in blocks}.values():
            own = hashes[block.start : block.stop]
            if isinstance(block, NamesBlock):
                as_text = Conversion.between(block.column, Column("", "|O"), "a name")
                (names,) = as_text.apply(*block.values.read())
                own += hash_array(names, categorize=False)
                first = first if block.start else names[0]
            elif isinstance(block, ColumnBlock):
                own += _of_column(block.column, *block.values.read())
                columns.add(block.column.name)
            elif isinstance(block, MatrixBlock) and block.genes:
                places = self._places(block.genes)
                own += _of_rows(map(as_csr, rows_of(block).bands()), places)
                measured[places[places >= 0]] = True
        hashes.sort()
        for at in self.suspects[blocks[0].input_id]:
            for rows in self._rows(at, first, len(hashes)):
                parts = np.split(rows, range(_FIRST_CELLS, len(rows), _CELLS_AT_ONCE))
                found = (self._hashes(at, part, columns, measured) for part in parts)
                if all((hashes[hashes.searchsorted(h) % len(hashes)] == h).all() for h in found):
                    yield Same(blocks[0].input_id, at)
                    return

    def _places(self, genes: Values) -> np.ndarray:
        """Of each gene in the store, or -1. A name that repeats there fits only the same list."""
        if genes == self.genes:
            return np.arange(genes.shape[0])
        if not (index := as_index(self.genes)).is_unique:
            return np.full(genes.shape, -1)
        return index.get_indexer(genes.array())

    def _suffixes(self, at: int) -> list[str]:
        own, separator = self.samples[at], self.separator
        return [""] if separator is None else [separator + own.numbered, separator + own.label]

    def _rows(self, at: int, first: str, cells: int) -> Iterator[np.ndarray]:
        """Where a sample is. Samples of unknown length come first, unfiltered and in order."""
        if (kept := self.samples[at].cells_kept) is None:
            last, end = sum(own.cells_kept is None for own in self.samples) - 1, self.jobs[0]
            for _, (span,) in grid.split(((0, end),), (_CELLS_AT_ONCE,)):
                (names,) = self.names.cut((span,)).read()
                for n in span[0] + np.flatnonzero(names == first + self._suffixes(at)[0]):
                    if (at > 0 or n == 0) and (n + cells <= end if at < last else n + cells == end):
                        yield np.arange(n, n + cells)
            return
        start = self.jobs[0] + sum(own.cells_kept or 0 for own in self.samples[:at])
        rows = np.arange(start, start + kept)
        for begin, end in itertools.pairwise(self.jobs):
            if self.shuffle is not None and begin <= start < end:
                rows = np.sort(Permutation(self.shuffle, end - begin, begin).places(rows))
        yield rows

    def _hashes(
        self, at: int, rows: np.ndarray, columns: Iterable[str], measured: np.ndarray
    ) -> np.ndarray:
        """Of the store's cells in these rows."""
        (names,), ends = take_rows(self.names, rows).read(), self._suffixes(at)
        end = next((end for end in ends if all(name.endswith(end) for name in names)), "")
        hashes = hash_array(
            np.array([n.removesuffix(end) for n in names], object), categorize=False
        )
        for column, arrays in (self.columns[name] for name in columns):
            hashes += _of_column(column, *(take_rows(own, rows).read()[0] for own in arrays))
        if (x := self.x) is not None and rows.size:
            step = max(LIMITS.band_elements * x.count // max(int(np.prod(x.values.shape)), 1), 1)
            bands = [rows[n : n + step] for n in range(0, len(rows), step)]
            hashes += _of_rows(
                (_filled(x.read_rows(band), measured) for band in bands), np.arange(x.width)
            )
        return hashes


def _what(block: RowsBlock) -> tuple[object, ...]:
    return type(block), getattr(block, "column", None), block.start


def _filled(band: scipy.sparse.csr_matrix, measured: np.ndarray) -> scipy.sparse.csr_matrix:
    """Without the NaN that a dense store has for the genes that a file lacks."""
    band.data[np.isnan(band.data) & ~measured[band.indices]] = 0
    return band


def _of_values(values: np.ndarray) -> np.ndarray:
    if values.dtype == object:
        return hash_array(values, categorize=False)
    # Zero and NaN each have several forms.
    numbers = np.where(np.isnan(values), np.nan, values.astype(np.result_type(values, float)) + 0)
    return hash_array(numbers.real) + (
        3 * hash_array(numbers.imag) if values.dtype.kind == "c" else 0
    )


def _of_column(column: Column, values: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    there = ~is_missing(values, mask, codes=column.categories is not None)
    known = column.categories.array()[values[there]] if column.categories else values[there]
    hashes = np.zeros(len(values), np.uint64)
    hashes[there] = hash_array(_of_values(known) + hash_array(np.array([column.name], object)))
    return hashes


def _of_rows(bands: Iterable[scipy.sparse.csr_matrix], places: np.ndarray) -> np.ndarray:
    """`places` are those of the columns among the store's genes."""
    found = []
    for band in bands:
        band.sum_duplicates()
        genes = places[band.indices]
        each = hash_array(_of_values(band.data) + hash_array(genes + 1))
        each[(genes < 0) | (band.data == 0)] = 0
        found.append(np.diff(np.insert(each.cumsum(), 0, 0)[band.indptr]))
    return np.concatenate(found)
