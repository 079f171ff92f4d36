"""This module does what `normalize` and `log1p` ask of X, in the task that writes it.

A task reads whole rows and drops the genes that the store lacks, so it knows each cell's total. No
value is read twice. The sums for the metrics are made first, while the values are still counts.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from beam_io.h5ad.cells.summaries import NAN_COUNTS, DenseValues, SparseValues, Summary
from beam_io.h5ad.options import Options


def rescaled_type(dtype: DTypeLike) -> np.dtype:
    """Returns the type that an input's X has once it is normalised or logged."""
    dtype = np.dtype(dtype)
    return np.dtype(np.float32) if dtype.kind in "biu" or dtype == np.float16 else dtype


@dataclass(frozen=True)
class Treatment:
    """All that happens to the values of X between reading and writing them."""

    total: float | None
    """The total that each cell is scaled to."""
    log1p: bool
    metrics: bool
    """The counts are summed, for `qc`."""
    moments: bool
    """The genes' moments are summed, for `n_top_genes`."""
    log_base: float | None
    """The base of the logarithms that the inputs hold already, if they hold any."""
    refuses_nan: bool
    """The values are summed, and the user has not accepted that NaN counts as zero."""

    @classmethod
    def of(cls, options: Options, log_base: float | None) -> "Treatment | None":
        """Returns None if X is only copied."""
        wanted = options.normalize, options.log1p, options.qc, bool(options.n_top_genes)
        sums = bool(options.normalize or options.qc or options.n_top_genes)
        refuses_nan = sums and NAN_COUNTS not in options.accept
        return cls(*wanted, log_base, refuses_nan) if any(wanted) else None

    @property
    def rescales(self) -> bool:
        return self.total is not None or self.log1p

    def apply(
        self, values: SparseValues | DenseValues, first_row: int, totals: np.ndarray | None
    ) -> bytes:
        """Rescales the values in place, and returns their packed `Summary`. `totals` are the sums
        of the whole rows, which are needed if there is a `total`."""
        cells, genes = values.counts() if self.metrics else np.empty((2, 2, 0))
        if self.total is not None and totals is not None:
            # These are scanpy's operations in scanpy's type, which so round alike.
            divisors = totals.astype(values.data.dtype) / values.data.dtype.type(self.total)
            values.divide(np.where(divisors == 0, 1, divisors))
        linear = values.moments(self.log_base) if self.moments else np.empty((0, 0))
        if self.log1p:
            np.log1p(values.data, out=values.data)
        logged = self.moments and (self.log1p or self.log_base is not None)
        moments = np.concatenate([linear, values.moments() if logged else linear])
        return Summary(first_row, cells, genes, moments).pack()
