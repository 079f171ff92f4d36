"""This module sums the values of X while tasks write them. The sums of all tasks add up to the
count metrics, and to the moments from which highly variable genes are found.

In a dense store NaN stands for a gene that a file lacks, and counts as zero. A NaN that an input
brings along does so only if the user accepts that.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numcodecs
import numpy as np

from beam_io.engine.refusals import Refusal
from beam_io.errors import SchemaConflict
from beam_io.h5ad.rows import cached_parts
from beam_io.limits import LIMITS

_ZSTD = numcodecs.Zstd(1)
NAN_COUNTS = "nan-counts"
"""The word for `accept` under which an input's NaN counts as zero."""


class Summary(NamedTuple):
    """The sums over one piece of X. An array has no rows if the job does not need it."""

    first_row: int
    cells: np.ndarray
    """The number of non-zero counts and their sum, for each cell from `first_row` on."""
    genes: np.ndarray
    """The same for each gene."""
    moments: np.ndarray
    """For each gene, the sum and the sum of squares of the values without any logarithm, and then
    those of the values as they are stored."""

    def pack(self) -> bytes:
        head = [self.first_row, self.cells.shape[1]]
        numbers = np.concatenate([head, self.cells.ravel(), self.genes.ravel()], dtype="<f8")
        if len(self.moments):
            # No first row is negative, so this marks the longer form.
            numbers = np.concatenate([[-self.moments.size], self.moments.ravel(), numbers])
        return _ZSTD.encode(numbers)

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        numbers, moments = np.frombuffer(_ZSTD.decode(packed), "<f8"), np.empty(0)
        if numbers[0] < 0:
            moments, numbers = np.split(numbers[1:], [-int(numbers[0])])
        cells, genes = np.split(numbers[2:], [2 * int(numbers[1])])
        return cls(
            int(numbers[0]), cells.reshape(2, -1), genes.reshape(2, -1), moments.reshape(4, -1)
        )


@dataclass(frozen=True)
class SparseValues:
    """Some stored values of a CSR matrix. The first and the last row may be incomplete."""

    data: np.ndarray
    indices: np.ndarray
    indptr: np.ndarray
    width: int

    def bands(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields views of a bounded number of values, each with its own `indptr` over all rows."""
        for start in range(0, len(self.data), LIMITS.band_elements):
            values = self.data[start : start + LIMITS.band_elements]
            yield values, (self.indptr - start).clip(0, len(values))

    def counts(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the `cells` and the `genes` of a summary."""
        cells, genes = np.zeros((2, len(self.indptr) - 1)), np.zeros((2, self.width))
        for values, edges in self.bands():  # Summing makes a copy in float64.
            cells += nonzeros(values, edges), row_sums(values, edges)
        for values, columns in self._parts():
            np.add.at(genes[0], columns if values.all() else columns[values != 0], 1.0)
            np.add.at(genes[1], columns, values)
        return cells, genes

    def moments(self, log_base: float | None = None) -> np.ndarray:
        """Returns each gene's sum and sum of squares, after undoing any logarithm to `log_base`."""
        sums = np.zeros((2, self.width))
        for values, columns in self._parts():
            values = _without_logarithm(values, log_base)
            np.add.at(sums[0], columns, values)
            np.add.at(sums[1], columns, values * values)
        return sums

    def divide(self, divisors: np.ndarray) -> None:
        """Divides each row by its number, in place."""
        for values, edges in self.bands():
            values /= divisors.repeat(np.diff(edges))

    def _parts(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for part in cached_parts(len(self.data)):
            yield (
                without_nan(self.data[part]).astype(np.float64),
                self.indices[part].astype(np.intp),
            )


@dataclass(frozen=True)
class DenseValues:
    """Some whole rows of a dense matrix, with the same methods as `SparseValues`."""

    data: np.ndarray

    @property
    def width(self) -> int:
        return self.data.shape[1]

    def totals(self) -> np.ndarray:
        return np.concatenate([band.sum(axis=1, dtype=np.float64) for band in self._bands()])

    def counts(self) -> tuple[np.ndarray, np.ndarray]:
        cells, genes = [], np.zeros((2, self.width))
        for band in self._bands():
            cells.append(np.count_nonzero(band, axis=1))
            genes += np.count_nonzero(band, axis=0), band.sum(axis=0, dtype=np.float64)
        return np.stack([np.concatenate(cells), self.totals()]), genes

    def moments(self, log_base: float | None = None) -> np.ndarray:
        sums = np.zeros((2, self.width))
        for band in self._bands():
            values = _without_logarithm(band.astype(np.float64), log_base)
            sums += values.sum(axis=0), np.square(values).sum(axis=0)
        return sums

    def divide(self, divisors: np.ndarray) -> None:
        np.divide(self.data, divisors[:, None], out=self.data)

    def _bands(self) -> Iterator[np.ndarray]:
        step = max(LIMITS.band_elements // max(self.width, 1), 1)
        for start in range(0, len(self.data), step):
            yield without_nan(self.data[start : start + step])


def _has_nan(values: np.ndarray) -> bool:
    return values.dtype.kind == "f" and bool(np.isnan(values.max(initial=0)))


def refuse_nan(values: np.ndarray, what: str) -> None:
    """Refuses values that are about to be summed if any is NaN. `what` names their matrix."""
    if _has_nan(values):
        refusal = Refusal(
            f"{what} holds NaN, so scanpy's sums over those cells and genes would be NaN too.",
            'If this job has begun a new store, run it again with if_exists="replace". '
            "Set NaN to a number in a step before the writer, or have it count as zero.",
            NAN_COUNTS,
        )
        raise SchemaConflict(str(refusal))


def without_nan(values: np.ndarray) -> np.ndarray:
    """Returns the values with zero for NaN. It makes no copy if there is none."""
    return np.where(np.isnan(values), 0, values) if _has_nan(values) else values


def _without_logarithm(values: np.ndarray, base: float | None) -> np.ndarray:
    return values if base is None else np.expm1(values * np.log(base))


def row_sums(values: np.ndarray, indptr: np.ndarray) -> np.ndarray:
    """Sums the values of each CSR row in float64. Empty rows, which `reduceat` gets wrong, give
    0."""
    sums, rows = np.zeros(len(indptr) - 1), np.flatnonzero(np.diff(indptr))
    sums[rows] = np.add.reduceat(without_nan(values), indptr[rows], dtype=np.float64)
    return sums


def nonzeros(values: np.ndarray, indptr: np.ndarray) -> np.ndarray:
    """Counts the values of each CSR row that are not zero."""
    nonzero = without_nan(values) != 0
    return np.diff(indptr) if nonzero.all() else row_sums(nonzero, indptr).astype(np.int32)
