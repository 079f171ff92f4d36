"""This module tells whether an input is one of the store's samples, by comparing their cells.

Each cell becomes a hash of its name and values, which depends on no layout or type. So a filtered
or shuffled sample is compared without lining up its rows, and a band at a time.
"""

import itertools
import re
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
from beam_io.h5ad.cells.barcodes import is_among
from beam_io.h5ad.column_conversion import as_index, as_names, is_missing
from beam_io.h5ad.combine.existing import ExistingAtlas
from beam_io.h5ad.combine.pieces import first_array
from beam_io.h5ad.combine.stored_matrix import StoredMatrix
from beam_io.h5ad.description import Column, ColumnBlock, Matrix, MatrixBlock, NamesBlock, RowsBlock
from beam_io.h5ad.row_selection import take_rows
from beam_io.h5ad.rows import as_csr
from beam_io.limits import LIMITS
from beam_io.manifest.states import SavedSample
from beam_io.values import Values

_FIRST_CELLS, _CELLS_AT_ONCE = 64, 2**17
"""The number of stored cells that are compared first, and then at a time. A different sample shows
in its first cells, so the rest need not be read."""
_PLACE = re.compile(r"(?i:(cell|obs|spot|barcode)[ _.-]?)?\d+|[A-P]\d\d?")
"""Matches a name that only says where a cell is: its number in a file, or its well on a plate."""
_OTHER_SAMPLES = 3
"""The number of other samples that are asked whether all samples name their cells alike."""
_DROPLETS = 2**19
"""Samples with so many cells may be unfiltered, and then both have every barcode there is."""


@dataclass(frozen=True)
class Same:
    """The answer that an input has the cells of the store's sample at position `sample`."""

    input_id: str
    sample: int


@dataclass(frozen=True)
class Reissued:
    """The answer that an input is another version of a stored sample, since `shared` of its cells
    have the names of that sample's."""

    input_id: str
    shared: int


Verdict = Same | Reissued


@dataclass(frozen=True)
class Comparison:
    """The question of whether inputs are samples of the store, where no digest settles it."""

    possible: Mapping[str, Sequence[int]]
    """For each input ID, the positions of the samples that it may be, the likeliest first."""
    reused: Mapping[str, Sequence[int]]
    """For each input ID, the positions of the samples with its integer key, or of a like file."""
    samples: Sequence[SavedSample]
    jobs: Sequence[int]
    """The store's number of rows after each job, as in `AtlasState.rows_after_job`."""
    shuffle: int | None
    separator: str | None
    """The store's `index_unique`."""
    names: LazyArray
    columns: Mapping[str, tuple[Column, Sequence[LazyArray]]]
    """The type and lazy arrays of each stored column, by path."""
    matrices: Mapping[str, tuple[Matrix, StoredMatrix]]
    """The stored matrices that can be compared, by path. Any matrix or column that an input lacks
    must be blank in the sample's rows."""
    genes: Mapping[str, Values]

    @classmethod
    def of(
        cls,
        possible: Mapping[str, Sequence[int]],
        reused: Mapping[str, Sequence[int]],
        atlas: ExistingAtlas,
        stored: ExistingStore,
    ) -> "Comparison":
        """Gathers lazy arrays for all that the store holds of each cell and that can be
        compared."""
        state, columns = atlas.state, {}
        for frame in atlas.frames.values():
            for column in frame.columns:
                path = f"{frame.path}/{column.name}"
                paths = [first_array(path, column), *[f"{path}/mask"] * column.masked]
                columns[path] = column, [stored.lazy(own) for own in paths]
        matrices = {
            path: (matrix, StoredMatrix.of(stored, matrix, state.rows))
            for path, matrix in atlas.matrices.items()
            # A filter takes values out of the rows of obsp that it keeps.
            if (state.keep_cells is None if matrix.pairwise else len(matrix.tail) == 1)
            and matrix.dtype != "|O"
        }
        order = state.samples, state.rows_after_job, state.shuffle, state.index_unique
        genes = {path: own.names for path, own in atlas.genes.items()}
        return cls(possible, reused, *order, atlas.cell_names, columns, matrices, genes)

    def ask(self, block: Block) -> Iterator[tuple[str, Block]]:
        if isinstance(block, NamesBlock):
            wanted = block.input_id in self.possible or block.input_id in self.reused
        else:
            stored = self.columns.keys() | self.matrices
            wanted = block.input_id in self.possible and _path(block) in stored
        if wanted:
            yield block.input_id, block

    def answer(self, blocks: Sequence[RowsBlock]) -> Iterator[Verdict]:
        if blocks[0].input_id in self.possible:
            yield from self._same(blocks)
        if blocks[0].input_id in self.reused:
            yield from self._reissued([block for block in blocks if isinstance(block, NamesBlock)])

    def _reissued(self, blocks: Sequence[NamesBlock]) -> Iterator[Reissued]:
        """Yields an answer if the input and one of those `reused` share most names of the smaller
        one. Names that any two samples would share are no evidence. That shows in their form, or in
        the store's other samples having them too."""
        blocks = sorted(blocks, key=lambda block: block.start)
        names = np.concatenate([as_names(block.column, *block.values.read()) for block in blocks])
        telling = {name for name in names if not _PLACE.fullmatch(name)}

        def shared(at: int) -> int:
            for rows in self._stored_positions(at, names[0], len(names)):
                common = len(telling.intersection(self._stored_names(at, np.sort(rows))))
                smaller = min(len(rows), len(names))
                if smaller / 2 < common and smaller < _DROPLETS:
                    return common
            return 0

        own = self.reused[blocks[0].input_id]
        others = [at for at in range(len(self.samples)) if at not in own][:_OTHER_SAMPLES]
        if (most := max(map(shared, own))) and not (others and all(map(shared, others))):
            yield Reissued(blocks[0].input_id, most)

    def _stored_names(self, at: int, rows: np.ndarray) -> np.ndarray:
        """Reads the names in some rows of sample `at`, as they were before `index_unique`."""
        (names,) = take_rows(self.names, rows).read()
        ends = self._suffixes(at)
        end = next((end for end in ends if all(name.endswith(end) for name in names)), "")
        return np.array([name.removesuffix(end) for name in names], object)

    def _same(self, blocks: Sequence[RowsBlock]) -> Iterator[Same]:
        """Hashes every cell of one input, and yields the first possible sample all of whose stored
        cells are among them."""
        hashes, first, places = np.zeros(max(block.stop for block in blocks), np.uint64), "", {}
        # An input that is listed twice sends each block twice.
        for (path, _), block in {(_path(b), b.start): b for b in blocks}.items():
            own = hashes[block.start : block.stop]
            if isinstance(block, NamesBlock):
                names = as_names(block.column, *block.values.read())
                own += hash_array(names, categorize=False)
                first = first if block.start else names[0]
            elif isinstance(block, ColumnBlock):
                own += _tied_to_path(path, _hash_column(block.column, *block.values.read()))
            elif isinstance(block, MatrixBlock):
                places[path] = self._column_positions(block)
                own += _tied_to_path(
                    path, _hash_rows(map(as_csr, block.rows.bands()), places[path])
                )
        hashes.sort()
        for at in self.possible[blocks[0].input_id]:
            for rows in self._stored_positions(at, first, len(hashes)):
                found = self._stored_hashes(at, rows, places)
                if all(is_among(part, hashes).all() for part in found):
                    yield Same(blocks[0].input_id, at)
                    return

    def _column_positions(self, block: MatrixBlock) -> np.ndarray:
        """Returns the store's position for each of the block's columns, or -1. If gene names repeat
        in the store, only an identical list of genes can be matched."""
        genes = self.genes.get(block.matrix.genes or "")
        if genes is None or block.genes is None or genes == block.genes:
            own = np.arange(block.width)
            return np.where(own < self.matrices[block.matrix.path][1].width, own, -1)
        if not (index := as_index(genes)).is_unique:
            return np.full(block.width, -1)
        return index.get_indexer(block.genes.array())

    def _suffixes(self, at: int) -> list[str]:
        """Returns the suffixes that `index_unique` may have given the cell names of sample `at`."""
        own, separator = self.samples[at], self.separator
        return [""] if separator is None else [separator + own.numbered, separator + own.label]

    def _stored_positions(self, at: int, first: str, cells: int) -> Iterator[np.ndarray]:
        """Yields each array of rows that sample `at` may occupy in the store.

        There is one if the manifest records its length. Samples of unknown length come first,
        unfiltered and in order, and are sought by their `first` cell's name and number of `cells`.
        """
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
                rows = Permutation(self.shuffle, end - begin, begin).places(rows)
        yield rows

    def _stored_hashes(
        self, at: int, sample: np.ndarray, places: Mapping[str, np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Yields the hashes of the stored cells in the rows `sample`, a part at a time. `places`
        gives, for each matrix, the store's columns that the input has."""
        for rows in np.split(np.sort(sample), range(_FIRST_CELLS, len(sample), _CELLS_AT_ONCE)):
            hashes = hash_array(self._stored_names(at, rows), categorize=False)
            for path, (column, arrays) in self.columns.items():
                values = (take_rows(own, rows).read()[0] for own in arrays)
                hashes += _tied_to_path(path, _hash_column(column, *values))
            for path, (matrix, x) in self.matrices.items() if rows.size else ():
                step = max(
                    LIMITS.band_elements * x.count // max(int(np.prod(x.values.shape)), 1), 1
                )
                bands = (x.read_rows(rows[n : n + step]) for n in range(0, len(rows), step))
                if matrix.pairwise:
                    bands = (band[:, sample] for band in bands)
                columns = np.arange(len(sample) if matrix.pairwise else x.width)
                measured = np.isin(columns, places.get(path, ()))
                hashes += _tied_to_path(
                    path, _hash_rows((_without_padding(b, measured) for b in bands), columns)
                )
            yield hashes


def _path(block: Block) -> str:
    """Returns the path of a block's column or matrix, or "" for any other block."""
    if isinstance(block, ColumnBlock):
        return f"{block.frame}/{block.column.name}"
    return block.matrix.path if isinstance(block, MatrixBlock) else ""


def _tied_to_path(path: str, hashes: np.ndarray) -> np.ndarray:
    """Multiplies hashes by an odd hash of the path, so that equal values in two elements hash
    differently. Zero, which stands for a blank, stays zero."""
    return hashes * (hash_array(np.array([path], object)) | np.uint64(1))


def _without_padding(
    band: scipy.sparse.csr_matrix, measured: np.ndarray
) -> scipy.sparse.csr_matrix:
    """Zeroes, in place, the NaN that a dense store holds for columns that the file did not have."""
    band.data[np.isnan(band.data) & ~measured[band.indices]] = 0
    return band


def _hash_values(values: np.ndarray) -> np.ndarray:
    """Hashes each value, so that equal numbers hash alike in any dtype."""
    if values.dtype == object:
        return hash_array(values, categorize=False)
    # Zero and NaN each have several forms.
    numbers = np.where(np.isnan(values), np.nan, values.astype(np.result_type(values, float)) + 0)
    return hash_array(numbers.real) + (
        3 * hash_array(numbers.imag) if values.dtype.kind == "c" else 0
    )


def _hash_column(column: Column, values: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    """Hashes each cell of a column by its value and not its code. A missing value gives zero."""
    there = ~is_missing(values, mask, codes=column.categories is not None)
    known = column.categories.array()[values[there]] if column.categories else values[there]
    hashes = np.zeros(len(values), np.uint64)
    hashes[there] = hash_array(_hash_values(known) + np.uint64(1))
    return hashes


def _hash_rows(bands: Iterable[scipy.sparse.csr_matrix], places: np.ndarray) -> np.ndarray:
    """Hashes each row as the sum over its non-zero values, each hashed with its column in the
    store. `places` gives those columns, and a value whose place is -1 does not count."""
    found = []
    for band in bands:
        band.sum_duplicates()
        genes = places[band.indices]
        each = hash_array(_hash_values(band.data) + hash_array(genes + 1))
        each[(genes < 0) | (band.data == 0)] = 0
        found.append(np.diff(np.insert(each.cumsum(), 0, 0)[band.indptr]))
    return np.concatenate(found)
