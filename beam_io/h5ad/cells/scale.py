"""This module tells counts from normalised, logged and scaled values, by an excerpt of a matrix.

Fractions alone prove nothing, since many tools give fractional counts. So a matrix gets all the
kinds of value that it may hold, and only evidence takes a kind away.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from beam_io.engine import grid
from beam_io.engine.grid import Region, Shape
from beam_io.h5ad.rows import Rows, as_csr
from beam_io.limits import LIMITS

COUNTS, NORMALISED, SCALED, MIXED = "counts", "normalised", "scaled", "mixed"
_UNDO: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "natural logs": np.expm1,
    "logs to base 2": lambda logs: np.exp2(logs) - 1,
    "logs to base 10": lambda logs: 10**logs - 1,
}
"""The inverse of `log1p` in each base, by the words that messages use for it."""
LOGS = tuple(_UNDO)
_LARGEST_LOG = 25
"""A bound above the logarithm of any count, even of counts per million to base 2."""
_ROWS = 16
"""The number of neighbouring rows that are read in each place, and the fewest that show a trend."""
_FIXED_TOTALS, _OWN_TOTAL = (1, 10**4, 10**5, 10**6), 0
"""The totals that cells are customarily normalised to, and a marker for any other. Another total is
taken to follow from the file's depth, like scanpy's default of the median, which differs between
files that were treated alike."""
_ANY_TOTAL = (_OWN_TOTAL, *_FIXED_TOTALS)


@dataclass(frozen=True)
class Scale:
    """What the values of a matrix may be. Matrices can be stacked if their scales overlap."""

    kinds: tuple[str, ...]
    """The kinds of value that the evidence allows, such as `COUNTS` or one of `LOGS`."""
    words: str
    """A phrase for messages, which says what the values are and how that is known."""
    totals: tuple[int, ...] = _ANY_TOTAL
    """The totals that each cell may have been normalised to, before any logarithm."""


UNDECIDED = Scale((COUNTS, NORMALISED, *LOGS, SCALED, MIXED), "fractions")


@dataclass(frozen=True)
class Excerpt:
    """A few thousand values of one matrix, and a way to read some of its rows."""

    values: np.ndarray
    """Finite values other than zero, from the start, middle and end of the matrix."""
    rows: Callable[[], Rows]
    """A function that returns the lazy matrix. It is called only if the values have fractions."""

    @classmethod
    def of(
        cls, shape: Shape, read: Callable[[Region], np.ndarray], rows: Callable[[], Rows]
    ) -> "Excerpt":
        """Reads an excerpt through `read`. `shape` is that of a dense matrix, or of a sparse one's
        `data`."""
        length, tail = (16, [(0, min(shape[1], 512))]) if shape[1:] else (2048, [])
        spans = [(0, shape[0])]
        if (last := shape[0] - length) > 3 * length:
            spans = [(start, start + length) for start in (0, last // 2, last)]
        parts = [read(region).ravel() for span in spans if grid.volume(region := (span, *tail))]
        return cls(_finite_nonzero(np.concatenate([[], *parts])), rows)

    @property
    def whole(self) -> bool:
        """Whether all the values are whole numbers, and none is negative."""
        return bool((self.values >= 0).all() and _share_of_whole(self.values) == 1)


def infer_scales(excerpts: Mapping[str, Excerpt], log1p: bool) -> dict[str, Scale]:
    """Returns the scale of each matrix whose excerpt has any value. `log1p` says that uns has
    scanpy's mark of a logged X."""
    counts = [path for path, own in excerpts.items() if own.whole and (own.values > 1).any()]
    signs = ["uns has log1p"] * log1p
    signs += [f"whole counts are in {path.removesuffix('/X')}" for path in counts[:1]]
    return {
        path: _scale(own, signs if path == "X" else [])
        for path, own in excerpts.items()
        if own.values.size
    }


def _scale(excerpt: Excerpt, signs: Sequence[str]) -> Scale:
    """Infers the scale of one matrix. `signs` are phrases for whatever else in the file shows that
    this matrix does not hold its counts."""
    values, why = excerpt.values, f" ({', and '.join(signs)})" if signs else ""
    if excerpt.whole:
        return Scale((COUNTS,), "whole counts")
    if (values < 0).any():
        return Scale((SCALED,), f"negative values{why}")
    rows = _some_rows(matrix := excerpt.rows())
    counted = sum(_share_of_whole(row) == 1 and 1 in row and 2 in row for row in rows)
    rest = [row for row in rows if _share_of_whole(row) < 1]
    if min(counted, len(rest)) >= _ROWS / 2 and (found := _normalised(rest, matrix.width)):
        return Scale((MIXED,), f"counts for some cells and {found.words} for others")
    linear = values.max() > _LARGEST_LOG or _are_linear(rows)
    if found := _normalised(rows, matrix.width, linear):
        return replace(found, words=found.words + why)
    # Tools that share out reads leave most counts whole, and those that take away ambient RNA
    # leave the single counts a little below 1. So may normalising to the file's own median.
    whole = _share_of_whole(values) > 1 / 4
    if len(rows) >= _ROWS and (whole or (linear and 0.5 <= np.median(_single_counts(rows)) <= 1)):
        return Scale((COUNTS, NORMALISED), "fractional counts", (_OWN_TOTAL,))
    linear = linear or whole
    if signs:
        return Scale((NORMALISED, *(() if linear else LOGS)), f"normalised or logged values{why}")
    return Scale((COUNTS, NORMALISED), "fractional counts") if linear else UNDECIDED


def _some_rows(rows: Rows) -> list[np.ndarray]:
    """Reads rows from the start, middle and end of a matrix. Returns the sorted non-zero values of
    each, leaving out empty and repeated rows."""
    if rows.counts is None:
        total, count = rows.values.shape[0], min(_ROWS, max(LIMITS.band_elements // rows.width, 1))
        starts = [0, (total - count) // 2, total]
    else:
        ends = rows.counts.array().cumsum(dtype=np.int64)
        total, count = int(ends.searchsorted(ends[-1])) + 1, _ROWS
        starts = [*ends.searchsorted([1, ends[-1] // 2]).tolist(), total]
    starts = sorted({max(min(start, total - count), 0) for start in starts})
    parts = (rows.cut(start, min(start + count, total)) for start in starts)
    bands = (as_csr(band.astype(np.float64)) for part in parts for band in part.bands())
    found = [
        np.sort(_finite_nonzero(row)) for b in bands for row in np.split(b.data, b.indptr[1:-1])
    ]
    return list({row.tobytes(): row for row in found if row.size}.values())


def _normalised(rows: Sequence[np.ndarray], genes: int, linear: bool = False) -> Scale | None:
    """Returns the scale of rows that show signs of being normalised or logged, or else None.
    `linear` says that logarithms are already ruled out."""
    units = {row[0] for row in rows}
    if _sum_alike(rows) or (_are_multiples(rows) and len(units) > max(len(rows), _ROWS) / 2):
        return _with_totals(NORMALISED, "normalised values", rows, genes)
    linear = linear or _are_linear(rows)
    for kind, undo in _UNDO.items() if not linear else ():
        if _sum_alike(undone := list(map(undo, rows))) or _are_multiples(undone):
            return _with_totals(kind, kind, undone, genes)
    if _fall_with_depth(rows):
        return Scale((NORMALISED, *(() if linear else LOGS)), "values that fall with cells' depth")
    return None


def _with_totals(kind: str, words: str, rows: Sequence[np.ndarray], genes: int) -> Scale:
    """Returns a scale of this kind, with the totals that the rows may have been normalised to. The
    rows are not logged. If their sums differ, genes were dropped after normalising."""
    sums, units = [row.sum() for row in rows], np.array([row[0] for row in rows])
    if _sum_alike(rows):
        return Scale((kind,), f"{words} with a total of {sums[0]:,.0f}", (total_of(sums[0]),))
    if len(rows) < _ROWS:
        return Scale((kind,), words)
    if np.median(abs(units - 1)) < 1e-3:
        return Scale((kind,), f"{words} of plain counts", (_OWN_TOTAL,))
    # A thousand genes hold more than a fiftieth of some cell, and a file's own total leaves a
    # single count at about 1.
    least, most = np.median(sums) / 2, 50 * max(sums) if genes >= 1000 else np.inf
    totals = [_OWN_TOTAL] if np.median(units) <= 30 else []
    totals += [total for total in _FIXED_TOTALS if least <= total <= most]
    words += f" with totals of about {np.median(sums):,.0f}"
    return Scale((kind,), words, tuple(totals) or _ANY_TOTAL)


def total_of(number: float) -> int:
    """Returns the entry of `Scale.totals` for cells whose values sum to this number."""
    return next((total for total in _FIXED_TOTALS if abs(number / total - 1) < 1e-3), _OWN_TOTAL)


def _share_of_whole(values: np.ndarray) -> float:
    """Returns the fraction of the values that are whole numbers."""
    return 1 - np.count_nonzero(values != values.round()) / max(values.size, 1)


def _single_counts(rows: Sequence[np.ndarray]) -> np.ndarray:
    """Estimates what a count of 1 has become in each sorted row. Most of a cell's counts are 1, so
    the lower quartile is one of them."""
    return np.array([row[len(row) // 4] for row in rows])


def _fall_with_depth(rows: Sequence[np.ndarray]) -> bool:
    """Whether single counts are smaller in cells with more genes, as dividing by depth makes them.

    That also shows in rounded values, and in those that were fractional from the start.
    """
    rows = [row for row in rows if len(row) >= 50 and _share_of_whole(row) < 1 / 4]
    sizes, singles = np.log([len(row) for row in rows]), np.log(_single_counts(rows))
    if len(rows) < _ROWS or not np.ptp(sizes) or not np.ptp(singles):
        return False
    fit = np.corrcoef(sizes, singles)[0, 1]
    return bool(fit < -0.8 and fit * singles.std() / sizes.std() < -0.25)


def _finite_nonzero(values: np.ndarray) -> np.ndarray:
    return values[np.isfinite(values) & (values != 0)]


def _are_linear(rows: Sequence[np.ndarray]) -> bool:
    """Whether sorted rows cannot be logarithms, being too large or multiples of one unit."""
    return any(row[-1] > _LARGEST_LOG for row in rows) or _are_multiples(rows)


def _sum_alike(rows: Sequence[np.ndarray]) -> bool:
    """Whether all rows have the same sum, and there are enough of them to rule out chance."""
    sums = np.array([row.sum() for row in rows])
    return len(sums) >= 3 and sum(map(len, rows)) >= 12 and bool(np.ptp(sums) < 1e-4 * sums.mean())


def _are_multiples(rows: Sequence[np.ndarray]) -> bool:
    """Whether each row's smallest values are as 1, 2 and 3 to each other, like counts.

    That outlasts any normalisation and any selection of genes.
    """
    ratios = np.concatenate([[], *(np.unique(row)[1:4] / row[0] for row in rows)])
    whole = (ratios > 1.5) & (ratios < 50) & (abs(ratios - ratios.round()) < 0.002 * ratios)
    return len(ratios) >= 4 and bool(whole.mean() >= 0.8)
