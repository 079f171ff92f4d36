"""1.3 million cells, from many files and from one, measured, and then filtered and shuffled."""

import json
import shutil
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
KEEP, MIN_CELLS, MITOCHONDRIAL = "n_genes_by_counts >= 200 and pct_counts_mt < 10", 3, "^MT-"
STORE = WORK / "atlas.zarr"
"""The whole job from many files is kept, for the benchmark of reports."""
WHOLE_JOB = [
    *("--x", "raw", "--drop", "obsp", "--qc", "--qc-vars", json.dumps({"mt": MITOCHONDRIAL})),
    *("--keep-cells", KEEP, "--min-cells", MIN_CELLS, "--shuffle", 0),
]
FOR_A_MODEL = [
    *("--x", "layers/counts,raw,X", "--var-index", "gene_ids,index"),
    *("--gene-symbols", "feature_name,index", "--qc-vars", json.dumps({"mt": MITOCHONDRIAL})),
    *("--keep-cells", "abs(mads(log1p_total_counts)) < 5 and pct_counts_mt < 10"),
    *("--normalize", "1e4", "--log1p", "--n-top-genes", 2000, "--shuffle", 0),
]


def _sample(number: int) -> anndata.AnnData:
    random = np.random.default_rng(number)
    # Random gaps between a cell's genes, of which those within the genes are kept.
    gaps = random.integers(1, 2 * GENES // MEAN_NONZEROS, (ROWS, MEAN_NONZEROS + 60), np.int32)
    columns = gaps.cumsum(axis=1, dtype=np.int32)
    kept = columns < GENES
    indptr = np.concatenate([[0], kept.sum(axis=1).cumsum()])
    counts = random.integers(1, 6, indptr[-1], np.int8).astype("f4")
    matrix = scipy.sparse.csr_matrix((counts, columns[kept], indptr), shape=(ROWS, GENES))
    cells = [f"d{number}_{i}" for i in range(ROWS)]
    # About 8% of the counts are mitochondrial, so the filter drops some cells.
    genes = [f"{'gene' if gene % 12 else 'MT-'}{gene}" for gene in range(GENES)]
    donor = pd.DataFrame({"donor": pd.Categorical([f"d{number}"] * ROWS)}, cells)
    return anndata.AnnData(matrix, donor, pd.DataFrame(index=genes))


def _add_raw(file: h5py.File) -> None:
    """As links to X and var, which take no room."""
    raw = file.create_group("raw")
    raw.attrs.update({"encoding-type": "raw", "encoding-version": "0.1.0"})
    raw["X"], raw["var"] = file["X"], file["var"]


def _make(folder: Path) -> None:
    (folder / "many").mkdir(parents=True, exist_ok=True)
    frames, paths = [], [f"many/d{number}.h5ad" for number in range(FILES)]
    with h5py.File(partial := folder / "partial.h5ad", "w") as one:
        for number, path in enumerate(paths):
            sample = _sample(number)
            sample.write_h5ad(folder / path)
            with h5py.File(folder / path, "a") as file:
                file.pop("raw", None)
                _add_raw(file)
            frames.append(sample.obs)
            if number:
                anndata.io.sparse_dataset(one["X"]).append(sample.X)
            else:
                anndata.io.write_elem(one, "X", sample.X, dataset_kwargs={"indptr_dtype": "int64"})
        anndata.io.write_elem(one, "obs", pd.concat(frames).astype("category"))
        anndata.io.write_elem(one, "var", sample.var)
        _add_raw(one)
    for name, own in {"many": paths, "one": ["one.h5ad"]}.items():
        pd.DataFrame({"path": own, "study": "trial"}).to_csv(folder / f"{name}.csv", index=False)
    partial.rename(folder / "one.h5ad")


def _check_against_scanpy(whole_job: bool) -> None:
    """The genes that are dropped here have no value, so cell metrics describe the store too."""
    import scanpy

    group = zarr.open_group(TARGET, mode="r")
    obs, var = (anndata.io.read_elem(group[name]) for name in ("obs", "var"))
    matrix = anndata.experimental.read_elem_lazy(group["X"], chunks=(20_000, -1))
    flags = pd.DataFrame({"mt": var.index.str.contains(MITOCHONDRIAL)}, var.index)
    options = {"qc_vars": ["mt"] * whole_job, "percent_top": None, "log1p": whole_job}
    metrics = scanpy.pp.calculate_qc_metrics(anndata.AnnData(matrix, obs[[]], flags), **options)
    for ours, theirs in zip((obs, var), metrics, strict=True):
        pd.testing.assert_frame_equal(ours[list(theirs)], theirs, check_dtype=False, rtol=1e-5)
    if whole_job:
        first = _sample(0)
        first.var["mt"] = first.var_names.str.contains(MITOCHONDRIAL)
        kept = scanpy.pp.calculate_qc_metrics(first, **options)[0].query(KEEP).index
        found = obs.index[obs["donor"] == "d0"]
        assert set(found) == set(kept) and list(found) != list(kept) and len(kept) < ROWS


def _check_normalised() -> None:
    group = zarr.open_group(TARGET, mode="r")
    totals = anndata.io.sparse_dataset(group["X"])[:ROWS].expm1().sum(axis=1)
    np.testing.assert_allclose(totals, 1e4, rtol=1e-4)
    assert anndata.io.read_elem(group["var"])["highly_variable"].sum() == 2000


def atlas() -> dict[str, Any]:
    if not ((folder := WORK / "atlas-with-raw") / "one.h5ad").exists():
        _make(folder)
    results = {}
    for name, sheet in {f"{FILES} files": "many.csv", "one file": "one.csv"}.items():
        for job, flags in {"`--qc`": ["--qc", "--drop", "raw"], "the whole job": WHOLE_JOB}.items():
            run = measure(
                [*BEAM_IO, "h5ad", "--samples", folder / sheet, "--target", TARGET, *flags]
            )
            _check_against_scanpy(flags is WHOLE_JOB)
            results[f"{name}, {job}"] = {"seconds": run.seconds, "memory": run.memory}
            if flags is WHOLE_JOB and sheet == "many.csv":
                shutil.rmtree(STORE, ignore_errors=True)
                TARGET.rename(STORE)
        run = measure(
            [*BEAM_IO, "h5ad", "--samples", folder / sheet, "--target", TARGET, *FOR_A_MODEL]
        )
        _check_normalised()
        results[f"{name}, for a model"] = {"seconds": run.seconds, "memory": run.memory}
    return results
