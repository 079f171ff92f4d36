"""This module gathers what the planner must know of an input's values, reading very few of them."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from beam_io.engine.grid import Region
from beam_io.engine.lazy_arrays import InMemory
from beam_io.h5ad.cells import scale
from beam_io.h5ad.cells.scale import Excerpt, Scale
from beam_io.h5ad.description import Extra, HashesBlock
from beam_io.h5ad.read.elements import Elements
from beam_io.h5ad.read.lazy_elements import InFile
from beam_io.h5ad.rows import Band, Rows, as_csr
from beam_io.values import Values

_EXCERPT_ROWS, _EXCERPT_VALUES = 256, 2**15
"""At most so much of a loaded X travels with its cells' names, beyond the first few rows."""


class Evidence:
    """Collects excerpts of an input's matrices while it is described. They show whether the values
    are counts, and let its cells be compared with those of other inputs."""

    def __init__(self, elements: Elements) -> None:
        self._elements = elements
        self._excerpts: dict[str, Excerpt] = {}
        self._x: Rows | Band | None = None

    def add_matrix(self, path: str, matrix: Rows | Band) -> None:
        """Takes an excerpt of X, of raw's X or of a layer."""
        self._x = matrix if path == "X" else self._x
        rows = matrix if isinstance(matrix, Rows) else Rows.of(matrix)
        values = rows.file_data or rows.values

        def read(region: Region) -> np.ndarray:
            if isinstance(part := values.cut(region), InFile) and self._elements.staged:
                return part.read_from(self._elements.staged[1])[0]
            return part.read()[0]

        self._excerpts[path] = Excerpt.of(values.shape, read, lambda: rows)

    def scales(self) -> dict[str, Scale]:
        """Infers the scale of each matrix. `uns["log1p"]` counts only if X is the file's own X, and
        not a matrix that took its place."""
        return scale.infer_scales(
            self._excerpts, self._elements.log1p and self._elements.x in (None, "X")
        )

    def without_false_log1p(self, extras: Sequence[Extra], x: Scale | None) -> list[Extra]:
        """Returns the extras, without `uns["log1p"]` if another matrix became X and is not
        logged."""
        kept = [extra for extra in extras if not f"{extra.path}/".startswith("uns/log1p/")]
        if self._elements.x == "X" or x is None or len(kept) == len(extras):
            return list(extras)
        if scale.COUNTS not in x.kinds and x.kinds != (scale.NORMALISED,):
            return list(extras)
        self._elements.notes.append("Left out uns/log1p, as the matrix that is X is not logged.")
        return kept

    def hashes_block(
        self, owner: tuple[str, str], hashes: np.ndarray, genes: Values
    ) -> HashesBlock:
        """Builds the input's `HashesBlock` from the hash of each cell's name. `owner` is the
        input's ID and name."""
        rows = hashes.argsort()
        hashes = hashes[rows]
        again = np.flatnonzero(hashes[1:] == hashes[:-1])
        hashes, rows = np.delete(hashes, again), np.delete(rows, again)
        x = None
        if isinstance(self._x, Rows):
            x = replace(self._x, file_data=None)
        elif self._x is not None:
            first = as_csr(self._x[rows[:_EXCERPT_ROWS]])
            first = first[: max(first.indptr.searchsorted(_EXCERPT_VALUES), 4)]
            x, places = Rows.of(first), np.arange(len(rows))
            rows = np.where(places < first.shape[0], places, -1)
        edges = np.append(hashes.searchsorted(np.arange(256, dtype=np.uint64) << 56), hashes.size)
        values = InMemory.of(hashes, rows.astype(np.min_scalar_type(-1 - rows.max(initial=0))))
        return HashesBlock(*owner, values, Values.of(edges, compress=True), x, genes)
