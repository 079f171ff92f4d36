"""This module finds the cell names that repeat between inputs, or between an input and the store.
Names are compared by their hashes, and each worker takes one range of hashes."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from beam_io.engine import grid
from beam_io.engine.inputs import THE_STORE
from beam_io.engine.lazy_arrays import LazyArray
from beam_io.h5ad.cells.barcodes import barcode_keys, hash_names, is_among
from beam_io.h5ad.combine.duplicate_cells import Candidates, find_duplicates
from beam_io.h5ad.combine.stored_matrix import StoredMatrix
from beam_io.h5ad.description import HashesBlock
from beam_io.h5ad.row_selection import read_rows
from beam_io.limits import LIMITS
from beam_io.values import Values

_STORED_AT_ONCE = 2**17
_MOST_CANDIDATES = 2**21
"""The most cells of the store that are kept as possible duplicates. If every file numbers its
cells, all of them would qualify."""


@dataclass(frozen=True)
class Repeating:
    """The answer for one range of hashes."""

    inputs: frozenset[str]
    """The IDs of the inputs with a cell name that another input, or the store, has too."""
    twins: tuple[tuple[str, str], ...] = ()
    """The names of the pairs of inputs that hold the same cells, by their values as well."""


@dataclass(frozen=True)
class StoredCells:
    """The cells of the store that an append continues."""

    names: LazyArray
    suffixes: Collection[str]
    """Every suffix that `index_unique` has added to the stored names."""
    shared: Collection[str]
    """The suffixes that new names may get too. A name with any other cannot be repeated."""
    x: StoredMatrix | None
    genes: Values
    rescaled: bool
    """X was normalised or logged on its way into the store."""

    def matching(self, ordered: np.ndarray) -> tuple[np.ndarray, Candidates | None]:
        """Scans the store's names for the sorted hashes of the new ones. Returns the hashes that
        would be repeated, and the stored cells that share a barcode with a new cell."""
        repeated, found, room = [ordered[:0]], [], _MOST_CANDIDATES
        keys = np.sort(barcode_keys(ordered))
        lengths = sorted({len(suffix) for suffix in self.suffixes}, reverse=True)
        for _, (span,) in grid.split(grid.whole(self.names.shape), (_STORED_AT_ONCE,)):
            (names,) = self.names.cut((span,)).read()
            bare, shared = names, np.ones(len(names), bool)
            if lengths:
                ends = [self._suffix(name, lengths) for name in names]
                bare = np.array(list(map(str.removesuffix, names, ends)), object)
                shared = np.array([end in self.shared for end in ends])
            hashes = hash_names(bare)
            repeated.append(hashes[shared & is_among(hashes, ordered)])
            at = np.flatnonzero(is_among(barcode_keys(hashes), keys))
            room -= at.size
            if self.x is not None and at.size and room >= 0:
                counts = self.x.between(*span).counts
                found.append((hashes[at], span[0] + at, counts.array()[at] if counts else at[:0]))
        if self.x is None or not found:
            return np.concatenate(repeated), None
        hashes, rows, sizes = map(np.concatenate, zip(*found, strict=True))
        whose = THE_STORE.name, self.x.count, self.x.read_rows, self.genes
        return np.concatenate(repeated), Candidates(
            *whose, hashes, rows, sizes if sizes.size else None, self.rescaled
        )

    def _suffix(self, name: str, lengths: Sequence[int]) -> str:
        """Returns the longest known suffix that the name ends with, or ""."""
        return next((end for n in lengths if (end := name[-n:]) in self.suffixes), "")


@dataclass(frozen=True)
class NameCheck:
    """The question of whether cell names repeat, and whether whole cells do."""

    cells: int
    """The number of cells in all new inputs."""
    genes: Values
    """The store's genes. A block that has the same ones need not carry them."""
    stored: StoredCells | None = None

    def ranges(self, block: HashesBlock) -> Iterator[HashesBlock]:
        """Cuts a block into ranges of hashes, the same for every input. Only the first range keeps
        X, so duplicate cells are sought in a fair sample of about a million."""
        step = max(256 * LIMITS.compared_names // max(self.cells, 1), 1)
        edges = block.edges.array()[[*range(0, 256, step), 256]].tolist()
        block = replace(block, genes=None) if block.genes == self.genes else block
        for span in itertools.pairwise(edges):
            yield replace(block, values=block.values.cut((span,)))
            block = replace(block, x=None, genes=None)

    def compare(self, blocks: Sequence[HashesBlock]) -> Repeating:
        """Compares one range of hashes across all inputs and the store."""
        blocks = sorted(blocks, key=lambda block: (block.file, block.input_id))
        cells = {block.input_id: block.values.read() for block in blocks}
        ordered = np.concatenate([hashes for hashes, _ in cells.values()])
        ordered.sort()
        repeats, in_store = np.append(ordered[1:] == ordered[:-1], False), None
        wanted = self.stored and (self.stored.shared or any(block.x for block in blocks))
        if self.stored and wanted and ordered.size:
            stored, in_store = self.stored.matching(ordered)
            repeats[ordered.searchsorted(stored)] = True
        keys = np.sort(barcode_keys(ordered))
        if not (keys[1:] == keys[:-1]).any() and in_store is None and not repeats.any():
            return Repeating(frozenset())
        found = (key for key, (own, _) in cells.items() if repeats[ordered.searchsorted(own)].any())
        inputs = [own for b in blocks if (own := self._candidates(b, *cells[b.input_id]))]
        inputs += [in_store] if in_store else []
        return Repeating(frozenset(found), tuple(find_duplicates(inputs)) if inputs else ())

    def _candidates(
        self, block: HashesBlock, hashes: np.ndarray, rows: np.ndarray
    ) -> Candidates | None:
        """Returns those of a block's cells whose rows of X can be read, or None if it has no X."""
        if (x := block.x) is None:
            return None
        hashes, rows = hashes[rows >= 0], rows[rows >= 0].astype(np.int64)
        whose = block.file, int(block.edges.array()[-1]), partial(read_rows, x)
        sizes = x.counts.array()[rows] if x.counts else None
        return Candidates(*whose, block.genes or self.genes, hashes, rows, sizes)
