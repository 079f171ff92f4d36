"""This module finds the highly variable genes from the sums that tasks make while they write X.

The columns are those of `scanpy.pp.highly_variable_genes` in its default flavour, "seurat", and
then `mean` and `std` of `scanpy.pp.scale`. A gene that a file lacks counts as zero.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from beam_io.engine import grid
from beam_io.engine.grid import Region, Shape
from beam_io.engine.lazy_arrays import Buffers
from beam_io.h5ad.cells.summaries import Summary
from beam_io.h5ad.description import Column
from beam_io.h5ad.options import Options

FLAVOUR = "seurat"
_TYPES = {"highly_variable": "|b1", "means": "<f8", "dispersions": "<f8", "dispersions_norm": "<f4"}
_TYPES |= {"mean": "<f8", "std": "<f8"}
_BINS = 20
_ABSENT = 1e-12
"""The mean that scanpy gives a gene that no cell has."""
_ROUNDING = 1e-11
"""A variance below this share of the squared mean is what rounding leaves of a variance of 0."""


def columns(options: Options) -> list[Column]:
    """Returns the columns that `n_top_genes` adds to var, which are none without it."""
    return [Column(*pair) for pair in _TYPES.items()] if options.n_top_genes else []


@dataclass(frozen=True)
class VariableGenes:
    """The `Derivation` of those columns from the summaries of all of X."""

    path: str
    shape: Shape
    cells: int
    wanted: int
    """The number of genes to mark."""
    earlier: np.ndarray
    """The `Summary.moments` of the cells that the store has already."""

    def needs(self, region: Region) -> tuple[str, Region]:
        return self.path, grid.whole(self.shape)

    def compute(self, region: Region, summaries: Iterator[bytes], outs: Buffers) -> None:
        sums = self.earlier.copy()
        for summary in map(Summary.unpack, summaries):
            sums += summary.moments
        with np.errstate(all="ignore"):
            found = self._columns(sums)
        for out, name in zip(outs, _TYPES, strict=True):
            out[...] = found[name][slice(*region[0])]

    def _columns(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        mean, variance = self._mean_and_variance(*sums[:2])
        mean = np.where(mean == 0, _ABSENT, mean)
        means, dispersions = np.log1p(mean), np.log(np.where(variance, variance / mean, np.nan))
        # Genes are ranked as they are stored, so that no last digit of a sum decides between two.
        scores = _within_bins(means, dispersions).astype(np.float32)
        ranked = np.sort(scores[~np.isnan(scores)])[-self.wanted :]
        marked = scores >= ranked.min(initial=np.inf)
        mean, variance = self._mean_and_variance(*sums[2:])
        std = np.sqrt(np.where(variance == 0, 1, variance))
        return dict(zip(_TYPES, (marked, means, dispersions, scores, mean, std), strict=True))

    def _mean_and_variance(
        self, sums: np.ndarray, squares: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        mean = sums / max(self.cells, 1)
        variance = (squares - sums * mean) / max(self.cells - 1, 1)
        return mean, np.where(variance <= _ROUNDING * mean**2, 0, variance)


def _within_bins(means: np.ndarray, dispersions: np.ndarray) -> np.ndarray:
    """Returns the z-score of each dispersion among those of the genes with a similar mean. A gene
    that is alone in its bin gets 1."""
    if not (finite := np.isfinite(means)).any():
        return np.full(means.shape, np.nan)
    bins = pd.Series(dispersions).groupby(
        pd.cut(np.where(finite, means, np.nan), _BINS, labels=False)
    )
    usual, spread = (bins.transform(how).to_numpy() for how in ("mean", "std"))
    return np.where(np.isnan(spread), dispersions / usual, (dispersions - usual) / spread)


def moments(read: Callable[[str], np.ndarray], cells: int) -> np.ndarray:
    """Recovers the `Summary.moments` of a store's cells from the columns of its var, by their
    names. So an append reads none of the stored X."""
    mean, dispersions = read("mean"), read("dispersions")
    linear = np.where(mean == 0, 0, np.expm1(read("means")))
    # Only a gene without any variance lacks a dispersion, and its std is given as 1.
    variances = np.where(np.isnan(dispersions), 0, [np.exp(dispersions) * linear, read("std") ** 2])
    return np.stack(
        [
            sums
            for own, variance in zip((linear, mean), variances, strict=True)
            for sums in (own * cells, variance * max(cells - 1, 1) + own**2 * cells)
        ]
    )
