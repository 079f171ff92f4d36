"""This module reads a few rows of a matrix in the store, so that new files can be compared with
it."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy.sparse

from beam_io.engine.grid import Region
from beam_io.engine.lazy_arrays import Buffers, LazyArray
from beam_io.engine.target import ExistingStore
from beam_io.h5ad.cells.scale import Excerpt
from beam_io.h5ad.description import Matrix
from beam_io.h5ad.row_selection import read_rows
from beam_io.h5ad.rows import Rows
from beam_io.values import Values

_RUN = 1024
"""Rows within one stretch of this length are read together."""


@dataclass(frozen=True, eq=False)
class _DataAndIndices(LazyArray):
    """Joins the store's separate `data` and `indices` into the one lazy array that `Rows`
    expects."""

    parts: tuple[LazyArray, ...]

    def _cut(self, region: Region) -> Self:
        return replace(self, parts=tuple(part.cut(region) for part in self.parts))

    def read_into(self, outs: Buffers) -> None:
        for part, out in zip(self.parts, outs, strict=True):
            out[...] = part.read()[0]


@dataclass(frozen=True)
class StoredMatrix:
    """A matrix in the store, which gives `Rows` for a range of cells. It is not `Rows` itself,
    since that would need all of `indptr` in memory."""

    count: int
    """The number of rows."""
    width: int
    values: LazyArray
    """The dense matrix, or the `data` of a sparse one."""
    indices: LazyArray | None = None
    indptr: LazyArray | None = None

    @classmethod
    def of(cls, stored: ExistingStore, matrix: Matrix, rows: int) -> Self:
        parts = ("/data", "/indices", "/indptr") if matrix.sparse else ("",)
        arrays = (stored.lazy(matrix.path + part) for part in parts)
        return cls(rows, rows if matrix.pairwise else matrix.tail[0], *arrays)

    def between(self, start: int, stop: int) -> Rows:
        """Returns the lazy rows from `start` to `stop`, reading only their part of `indptr`."""
        if self.indices is None or self.indptr is None:
            return Rows.dense(self.values).cut(start, stop)
        (ends,) = self.indptr.cut(((start, stop + 1),)).read()
        dtypes = self.values.dtypes[0], np.dtype(np.int64)
        entries = _DataAndIndices(self.values.shape, dtypes, (self.values, self.indices))
        return Rows(
            entries.cut(((int(ends[0]), int(ends[-1])),)), self.width, Values.of(np.diff(ends))
        )

    def read_rows(self, rows: np.ndarray) -> scipy.sparse.csr_matrix:
        """Loads the rows at these positions as CSR, in the order given."""
        bands, runs = [], rows // _RUN
        for run in np.unique(runs):
            own = rows[runs == run]
            near = self.between(int(own.min()), int(own.max()) + 1)
            bands.append(read_rows(near, own - own.min()))
        return scipy.sparse.vstack(bands, "csr")[runs.argsort(kind="stable").argsort()]

    def excerpt(self) -> Excerpt:
        return Excerpt.of(
            self.values.shape,
            lambda part: self.values.cut(part).read()[0],
            lambda: self.between(0, min(self.count, _RUN)),
        )
