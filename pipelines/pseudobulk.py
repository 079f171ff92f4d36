"""Sum the counts of each cell type in each h5ad sample, into a store with a row for each such pair.

python pipelines/pseudobulk.py samples/ cell_type pseudobulk.zarr [BEAM OPTIONS]
"""

import sys
from typing import Any

import anndata
import apache_beam as beam
import numpy as np
import pandas as pd
import scipy.sparse

import beam_io

CELLS_AT_ONCE = 10_000
COUNTS = "layers/counts,raw,X"
"""Each file's counts are the first of these that it has."""


def sums(key: str, sample: Any, column: str = "cell_type") -> tuple[str, anndata.AnnData]:
    """Loads a sample a part at a time. Cells without a type are left out."""
    members = pd.get_dummies(sample.obs[column].astype(object))
    counts = scipy.sparse.csr_matrix((members.shape[1], sample.n_vars))
    for start in range(0, sample.n_obs, CELLS_AT_ONCE):
        cells = slice(start, start + CELLS_AT_ONCE)
        weights = scipy.sparse.csr_matrix(members.iloc[cells].to_numpy(np.float64).T)
        values = scipy.sparse.csr_matrix(sample[cells].to_memory().X)
        # The writer sees only the sums, and cannot tell those of logs from those of counts.
        if (values.data != values.data.round()).any():
            raise ValueError(f"{key} holds no whole counts. Name the matrix that does in COUNTS.")
        counts += weights @ values
    types = members.columns.map(str)
    obs = pd.DataFrame({column: pd.Categorical(types), "n_cells": members.sum().array}, types)
    return key, anndata.AnnData(counts, obs, sample.var)


def run(sources: str, column: str, target: str, *beam_options: str) -> None:
    runner = None if beam_options else beam_io.LocalRunner()
    with beam.Pipeline(runner, argv=list(beam_options)) as pipeline:
        (
            pipeline
            | beam_io.ListFiles(sources)
            | beam_io.OpenH5AD(x=COUNTS, drop=["raw", "layers", "obsm", "obsp"])
            | beam.MapTuple(sums, column=column)
            | beam_io.WriteToAnnDataZarr(target, label="sample", index_unique="-")
            | beam.Map(print)
        )


if __name__ == "__main__":
    run(*sys.argv[1:])
