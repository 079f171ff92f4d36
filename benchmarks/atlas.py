"""1.3 million cells, from many files and from one, with metrics checked against scanpy's."""

from pathlib import Path
from typing import Any

import anndata
import h5py
import numpy as np
import pandas as pd
import scipy.sparse
import zarr

from benchmarks.measure import BEAM_IO, TARGET, WORK, measure

FILES, ROWS, GENES, MEAN_NONZEROS = 65, 20_000, 20_000, 300


def _sample(number: int) -> anndata.AnnData:
    random = np.random.default_rng(number)
    # Random gaps between a cell's genes, of which those within the genes are kept.
    gaps = random.integers(1, 2 * GENES // MEAN_NONZEROS, (ROWS, MEAN_NONZEROS + 60), np.int32)
    columns = gaps.cumsum(axis=1, dtype=np.int32)
    kept = columns < GENES
    indptr = np.concatenate([[0], kept.sum(axis=1).cumsum()])
    counts = random.integers(1, 6, indptr[-1], np.int8).astype("f4")
    return anndata.AnnData(
        scipy.sparse.csr_matrix((counts, columns[kept], indptr), shape=(ROWS, GENES)),
        pd.DataFrame(
            {"donor": pd.Categorical([f"d{number}"] * ROWS)},
            [f"d{number}_{i}" for i in range(ROWS)],
        ),
        pd.DataFrame(index=[f"gene{gene}" for gene in range(GENES)]),
    )


def _make(folder: Path) -> None:
    (folder / "many").mkdir(parents=True, exist_ok=True)
    frames = []
    with h5py.File(partial := folder / "partial.h5ad", "w") as one:
        for number in range(FILES):
            sample = _sample(number)
            sample.write_h5ad(folder / "many" / f"d{number}.h5ad")
            frames.append(sample.obs)
            if number:
                anndata.io.sparse_dataset(one["X"]).append(sample.X)
            else:
                anndata.io.write_elem(one, "X", sample.X, dataset_kwargs={"indptr_dtype": "int64"})
        anndata.io.write_elem(one, "obs", pd.concat(frames).astype("category"))
        anndata.io.write_elem(one, "var", sample.var)
    partial.rename(folder / "one.h5ad")


def _check_against_scanpy() -> None:
    import scanpy

    group = zarr.open_group(TARGET, mode="r")
    obs, var = (anndata.io.read_elem(group[name]) for name in ("obs", "var"))
    matrix = anndata.experimental.read_elem_lazy(group["X"], chunks=(20_000, GENES))
    metrics = scanpy.pp.calculate_qc_metrics(
        anndata.AnnData(matrix, obs[[]], var[[]]), percent_top=None, log1p=False
    )
    for ours, theirs in zip((obs, var), metrics, strict=True):
        pd.testing.assert_frame_equal(ours[list(theirs)], theirs, check_dtype=False, rtol=1e-6)


def atlas() -> dict[str, Any]:
    if not ((folder := WORK / "atlas") / "one.h5ad").exists():
        _make(folder)
    results = {}
    for name, source in {
        f"{FILES} files": folder / "many",
        "one file": folder / "one.h5ad",
    }.items():
        result = measure([*BEAM_IO, "h5ad", source, "--target", TARGET, "--qc"])
        _check_against_scanpy()
        results[name] = {"seconds": result.seconds, "memory": result.memory}
    return results
