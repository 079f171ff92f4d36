"""This module finds cells that two inputs both hold, as when a sample is issued again.

A name is no evidence, since barcodes repeat between samples by chance. So the names only point to
the few pairs of inputs that share more than chance explains, and some of their rows are compared.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse

from beam_io.h5ad.cells.barcodes import barcode_keys
from beam_io.values import Values

_BARCODES = 737_280
"""The length of 10x's shortest list of barcodes, which sets how often two cells share one by
chance."""
_SIZES = 100
"""About one in this many pairs of unrelated cells has the same number of stored values."""
_MOST_PAIRS, _MOST_CELLS = 32, 16
"""The most pairs of inputs whose values are compared, and the most cells compared in each pair."""
_MOST_CHANGED = 8
"""The most further pairs that are compared in case their values, and so their sizes, were
changed."""
_PAIR_BYTES = 8
"""The size of a column and its value, as `_value_set` packs them."""
_MOST_MATCHES = 2**22
"""The most pairs of equal names that are counted, which matters where all files have the same
names."""


@dataclass(frozen=True)
class Candidates:
    """Some cells of an input or of the store, which may be duplicates of cells elsewhere."""

    name: str
    total: int
    """The number of cells in the whole input or store."""
    read: Callable[[np.ndarray], scipy.sparse.csr_matrix]
    """A function that loads rows of its X."""
    genes: Values
    hashes: np.ndarray
    rows: np.ndarray
    sizes: np.ndarray | None
    """The number of stored values of each cell, or None if X is dense."""
    rescaled: bool = False
    """Its values were normalised or logged, which leaves only their order within a cell."""

    def keys(self, sized: bool) -> tuple[np.ndarray, np.ndarray]:
        """Returns a key for each cell that its duplicate would share, and each cell's row. The key
        stands for the barcode and, if `sized`, for the number of stored values too."""
        keys = barcode_keys(self.hashes)
        if self.sizes is None:
            return (keys[:0], self.rows[:0]) if sized else (keys, self.rows)
        # Empty droplets are all alike.
        telling = self.sizes > min(self.genes.shape[0] // 100, 20)
        keys = keys + self.sizes.astype(np.uint64) if sized else keys
        return keys[telling], self.rows[telling]


def find_duplicates(inputs: Sequence[Candidates]) -> list[tuple[str, str]]:
    """Returns the names of the pairs of inputs that hold some of the same cells."""
    by_size = _likely_pairs(inputs, sized=True)
    by_name = _likely_pairs(inputs, sized=False)
    # In sparse matrices over the same genes, duplicates have one size unless their values changed.
    lists = {own.genes: n for n, own in enumerate(inputs)}
    form = np.array([-1 if own.sizes is None else lists[own.genes] for own in inputs])
    alike = (form[by_name["i"]] == form[by_name["j"]]) & (form[by_name["i"]] >= 0)
    first = np.sort(np.concatenate([by_size[:_MOST_PAIRS], by_name[~alike][:_MOST_PAIRS]]))
    found: dict[tuple[int, int], None] = {}
    for _, unsized, i, j in first[:_MOST_PAIRS].tolist() + by_name[alike][:_MOST_CHANGED].tolist():
        if (i, j) not in found and _share_cells(inputs[i], inputs[j], not unsized):
            found[i, j] = None
    return [(inputs[i].name, inputs[j].name) for i, j in sorted(found)]


def _likely_pairs(inputs: Sequence[Candidates], sized: bool) -> np.ndarray:
    """Finds the pairs of inputs that share more keys than chance explains. Returns records of
    (rank, unsized, i, j), with the pairs that share the most first."""
    keys = [own.keys(sized)[0] for own in inputs]
    owners = np.arange(len(inputs)).repeat([len(own) for own in keys])
    _, codes, uses = np.unique(np.concatenate(keys), return_inverse=True, return_counts=True)
    # Hashes are in random order, so the first ones are a fair sample.
    matches = np.minimum(uses, len(inputs)) ** 2
    matches[matches > _MOST_MATCHES // _MOST_CELLS] = 0
    taken = ((matches > 0) & (matches.cumsum() <= _MOST_MATCHES))[codes]
    has = scipy.sparse.csr_matrix(
        (np.ones(taken.sum()), (owners[taken], codes[taken])), (len(inputs), len(uses))
    ).sign()
    pairs, sampled = scipy.sparse.triu(has @ has.T, 1).tocoo(), np.diff(has.indptr)
    i, j, totals = pairs.row, pairs.col, np.array([own.total for own in inputs])
    share = pairs.data / np.where(totals[i] < totals[j], sampled[i], sampled[j])
    chance = np.maximum(totals[i], totals[j]) / (_BARCODES * (_SIZES if sized else 1))
    found = np.rec.fromarrays([-share, np.full(len(i), not sized), i, j], names="rank,unsized,i,j")
    found = found[share >= np.minimum(3 * chance, 0.5)]
    return found[found["rank"].argsort(kind="stable")]


def _share_cells(first: Candidates, second: Candidates, sized: bool) -> bool:
    """Whether cells with the same key in two inputs also agree in their values. It reads a few such
    cells, and compares them over the genes that both inputs have."""
    (keys, own_rows), (other_keys, other_rows) = first.keys(sized), second.keys(sized)
    # A barcode may come more than once in a file of several samples, and in the store.
    keys, once = np.unique(keys, return_index=True)
    at = keys.searchsorted(other_keys) % len(keys)
    pairs = np.stack([own_rows[once][at], other_rows], axis=1)[keys[at] == other_keys]
    pairs = pairs[pairs[:, 1].argsort()]
    # Real duplicates lie close together, unlike chance matches, and neighbours are cheap to read.
    spans = pairs[_MOST_CELLS - 1 :, 1] - pairs[: 1 - _MOST_CELLS, 1]
    pairs = pairs[spans.argmin() if spans.size else 0 :][:_MOST_CELLS]
    rows, others = first.read(pairs[:, 0]), second.read(pairs[:, 1])
    if first.genes != second.genes:
        names = first.genes.array(), second.genes.array()
        _, here, there = np.intersect1d(*names, return_indices=True)
        rows, others = rows[:, here], others[:, there]
    ranked = first.rescaled or second.rescaled
    sets = ([_value_set(row, ranked) for row in side] for side in (rows, others))
    equal = [own for own, other in zip(*sets, strict=True) if own == other]
    # A handful of small counts can agree by chance, but not many, and not in every cell.
    evidence = sum(map(len, set(equal))) // _PAIR_BYTES
    return evidence >= (4 if len(equal) == len(pairs) else 32) or _resemble(rows, others)


def _resemble(rows: scipy.sparse.csr_matrix, others: scipy.sparse.csr_matrix) -> bool:
    """Whether most rows have nearly the same genes as the matching row of `others`, and as no
    other.

    Which genes a cell shows is largely chance, and survives a new alignment or a correction.
    """
    if rows.shape[0] < _MOST_CELLS // 2:
        return False
    own, other = ((side != 0).astype(float) for side in (rows, others))
    apart = np.add.outer(own.getnnz(axis=1), other.getnnz(axis=1)) - 2 * (own @ other.T).toarray()
    paired = apart.diagonal().copy()
    np.fill_diagonal(apart, np.inf)
    nearest = np.minimum(apart.min(axis=0), apart.min(axis=1))
    return bool(((nearest >= 50) & (paired < nearest / 3)).mean() > 1 / 2)


def _value_set(row: scipy.sparse.csr_matrix, ranked: bool) -> bytes:
    """Packs a row's non-zero (column, value) pairs, alike for any layout and type of its matrix.
    If `ranked`, each value's rank in the row stands for it."""
    values = np.nan_to_num(row.data.real.astype(np.float32))
    columns, values = row.indices[values != 0], values[values != 0]
    values = np.unique(values, return_inverse=True)[1] if ranked else values
    return np.sort(columns.astype(np.int64) << 32 | values.astype(np.float32).view("u4")).tobytes()
