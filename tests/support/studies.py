"""Studies as they are published, and what scanpy makes of them in memory."""

import warnings

import anndata
import numpy as np
import pandas as pd

from beam_io import OpenH5AD
from tests.support import serial
from tests.support.cells import LAYOUTS, dense

GENES = 160
SYMBOLS = np.array([f"{'MT-' * (i < 6)}G{i}" for i in range(GENES)], object)
IDS = np.array([f"ENSG{i:011}" for i in range(GENES)], object)
STYLES = ("ranger", "layer", "raw")
READING = {
    "x": "layers/counts,raw,X",
    "var_index": "gene_ids,index",
    "gene_symbols": "feature_name,index",
}
HVG = ["highly_variable", "means", "dispersions", "dispersions_norm", "mean", "std"]


def counts_of(name, cells=40, genes=None, layout="csr", dtype="f4"):
    """The truth about a study: its counts, by gene ID."""
    random = np.random.default_rng(list(name.encode()))
    rates = np.random.default_rng(0).gamma(0.7, 2, GENES) * random.lognormal(0, 0.5, (cells, 1))
    x = random.poisson(rates * random.gamma(2, 0.5, (cells, GENES)))
    genes = np.arange(GENES) if genes is None else genes
    var = {"symbol": SYMBOLS[genes], "kind": np.where(genes % 20 == 19, "antibody", "gene")}
    obs = pd.DataFrame({"n": np.arange(cells)}, [f"{name}-{i}" for i in range(cells)])
    x = LAYOUTS[layout](x[:, genes].astype(dtype))
    return anndata.AnnData(x, obs, pd.DataFrame(var, IDS[genes]))


def published(truth, style):
    """Cell Ranger names genes by symbol and has counts in X. The others name them by ID, have logs
    in X, and keep the counts in a layer or in raw."""
    kinds, symbols = truth.var["kind"].to_numpy(object), truth.var["symbol"].to_numpy(object)
    if style == "ranger":
        var = pd.DataFrame({"gene_ids": truth.var_names.to_numpy(object), "kind": kinds}, symbols)
        return anndata.AnnData(truth.X.copy(), truth.obs.copy(), var)
    var = pd.DataFrame({"feature_name": symbols, "kind": kinds}, truth.var_names)
    counts = dense(truth.X).astype("f4")
    logs = np.log1p(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1) * 1e4)
    data = anndata.AnnData(logs, truth.obs.copy(), var, uns={"log1p": {"base": None}})
    if style == "layer":
        data.layers["counts"] = truth.X.copy()
        return data
    data.raw = anndata.AnnData(truth.X.copy(), var=var)
    return data[:, ::2].copy()


def convert(files, target, step=lambda data: data, **options):
    reading = serial.take(options, (*READING, "keep_genes", "drop", "materialize"))
    opened = serial.Pipeline().create(list(map(str, files))) | OpenH5AD(**reading)
    return serial.atlas([(key, step(data)) for key, data in opened], target, **options)


def is_outlier(values, most):
    """As in the book of single-cell best practices."""
    from scipy.stats import median_abs_deviation

    return abs(values - np.median(values)) > most * median_abs_deviation(values)


def in_memory(truths, mads=None, genes_only=False, join="outer", min_cells=None, **options):
    """Runs scanpy. `mads` stands for the filter that `keep_cells` gives."""
    import scanpy

    with warnings.catch_warnings(action="ignore"):
        parts = []
        for truth in truths:
            data = truth[:, (truth.var["kind"] == "gene") | (not genes_only)].copy()
            data.X = LAYOUTS["csr"](data.X, dtype="f8" if data.X.dtype == "f8" else "f4")
            data.var["mt"] = data.var["symbol"].str.startswith("MT-")
            scanpy.pp.calculate_qc_metrics(data, qc_vars=["mt"], percent_top=None, inplace=True)
            if mads:
                odd = is_outlier(np.log1p(data.obs["total_counts"].astype(float)), mads)
                data = data[~odd & (data.obs["pct_counts_mt"] < 9.01)]
            parts.append(data)
        atlas = anndata.concat(parts, join=join)
        if min_cells:
            scanpy.pp.filter_genes(atlas, min_cells=min_cells)
        atlas.var = scanpy.pp.calculate_qc_metrics(atlas, percent_top=None)[1]
        if options.get("normalize"):
            scanpy.pp.normalize_total(atlas, target_sum=options["normalize"])
        if options.get("log1p"):
            scanpy.pp.log1p(atlas)
        if wanted := options.get("n_top_genes"):
            logged = atlas.copy() if options.get("log1p") else scanpy.pp.log1p(atlas, copy=True)
            scanpy.pp.highly_variable_genes(logged, n_top_genes=wanted)
            scaled = scanpy.pp.scale(atlas, copy=True)
            atlas.var = logged.var.assign(mean=scaled.var["mean"], std=scaled.var["std"])
            atlas.uns["hvg"] = logged.uns["hvg"]
    return atlas


def keep_cells(mads):
    return f"abs(mads(log1p_total_counts)) <= {mads} and pct_counts_mt < 9.01"


def assert_same_genes(found, expected, tolerance=1e-4):
    """Compares what `n_top_genes` adds to var. Rounding decides between genes that tie for last."""
    for name in HVG[1:]:
        loose = tolerance * (30 if name == "dispersions_norm" else 1)
        np.testing.assert_allclose(found[name], expected[name], loose, loose / 10, err_msg=name)
    last = expected["dispersions_norm"][expected["highly_variable"]].min()
    clear = ~np.isclose(expected["dispersions_norm"], last, tolerance)
    assert list(found["highly_variable"][clear]) == list(expected["highly_variable"][clear])
    assert found["highly_variable"][~clear].any()
