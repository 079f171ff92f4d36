"""Writes the samples of cells that the everyday jobs read. They are seeded and synthetic.

Each function fills a folder, and `scale` multiplies the number of files.
"""

from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import scipy.sparse


def _counts(random: np.random.Generator, cells: int, genes: int, per_cell: int) -> dict:
    """Returns the arrays of a CSR matrix of counts, with about `per_cell` genes in each cell."""
    gaps = random.integers(1, 2 * genes // per_cell, (cells, per_cell * 11 // 10), np.int32)
    columns = gaps.cumsum(axis=1, dtype=np.int32)
    kept = columns < genes
    indptr = np.concatenate([[0], kept.sum(axis=1).cumsum()])
    data = random.geometric(0.45, indptr[-1]).astype("i4")
    return {"data": data, "indices": columns[kept].astype("i8"), "indptr": indptr}


def ranger(out: Path, scale: float) -> None:
    """Cell Ranger's .h5 files, each with 8,000 cells and 36,000 genes."""
    cells, genes = 8000, 36_000
    features = {
        "id": [f"ENSG{gene:011}" for gene in range(genes)],
        "name": [f"GENE{gene}" for gene in range(genes)],
        "feature_type": ["Gene Expression"] * genes,
        "genome": ["GRCh38"] * genes,
    }
    for number in range(round(6 * scale)):
        random = np.random.default_rng(number)
        letters = random.choice(np.frombuffer(b"ACGT", "u1"), (cells, 16)).view("S16").ravel()
        with h5py.File(out / f"sample_{number:03}.h5", "w") as file:
            for name, values in _counts(random, cells, genes, 2000).items():
                chunk = (min(len(values), 80_000),)
                packing = {"compression": 1, "shuffle": True, "chunks": chunk}
                file.create_dataset(f"matrix/{name}", data=values, **packing)
            file["matrix/barcodes"] = np.char.add(np.sort(letters), b"-1")
            file["matrix/shape"] = np.array([genes, cells], "i4")
            for name, values in features.items():
                file[f"matrix/features/{name}"] = np.array(values, "S")


def count_matrix(random: np.random.Generator, cells: int, genes: int, per_cell: int) -> object:
    data, indices, indptr = _counts(random, cells, genes, per_cell).values()
    arrays = data.astype("f4"), indices.astype("i4"), indptr.astype("i4")
    return scipy.sparse.csr_matrix(arrays, (cells, genes))


def studies(out: Path, scale: float) -> None:
    """Uncompressed h5ad files, each with its own genes in its own order, a layer and 40 columns."""
    cells = 12_000
    for number in range(round(4 * scale)):
        random = np.random.default_rng(number)
        genes = random.permutation(30_000)[: random.integers(18_000, 26_000)]
        columns = {f"score_{at}": random.random(cells) for at in range(20)}
        for at in range(20):
            kinds = [f"kind {kind}" for kind in range(number, number + 3 + at)]
            columns[f"label_{at}"] = pd.Categorical(random.choice(kinds, cells))
        logged = (counts := count_matrix(random, cells, len(genes), 1200)).log1p()
        anndata.AnnData(
            logged,
            pd.DataFrame(columns, [f"study{number}_{cell}" for cell in range(cells)]),
            pd.DataFrame(index=[f"ENSG{gene:011}" for gene in genes]),
            layers={"counts": counts},
        ).write_h5ad(out / f"study_{number:03}.h5ad")


def wells(out: Path, scale: float) -> None:
    """Gzipped h5ad files of 200 cells, each with the same table of 36,000 genes."""
    cells, genes = 200, 36_000
    var = pd.DataFrame(
        {
            "symbol": [f"GENE{gene}" for gene in range(genes)],
            "feature_types": pd.Categorical(["Gene Expression"] * genes),
        },
        [f"ENSG{gene:011}" for gene in range(genes)],
    )
    for number in range(round(96 * scale)):
        names = [f"well{number}_{cell}" for cell in range(cells)]
        obs = pd.DataFrame({"well": pd.Categorical([f"well{number}"] * cells)}, names)
        counts = count_matrix(np.random.default_rng(number), cells, genes, 1500)
        anndata.AnnData(counts, obs, var).write_h5ad(
            out / f"well_{number:04}.h5ad", compression="gzip"
        )
