"""SciPy and scanpy work on what anndata reads from a store, which takes one type of index."""

import shutil
import warnings
from dataclasses import replace

import h5py
import numpy as np
import pytest
import scipy.sparse
import zarr

from beam_io import OpenH5AD, SchemaConflict, WriteToAnnDataZarr
from beam_io.h5ad import nodes
from tests.support import ROOT, climate, released, serial
from tests.support.cells import concatenated, dense, sample, save, save_all, stored

GENES = [f"{'MT-' * (i < 5)}g{i}" for i in range(60)]
ORDERS = pytest.mark.parametrize("shuffle", [None, 0])


def index_types(target, path="X"):
    group = zarr.open_group(target, mode="r")[path]
    return group["indices"].dtype, group["indptr"].dtype


@ORDERS
def test_scipy_works_on_every_sparse_element(target, shuffle):
    def rich(name):
        data, near = sample(name), scipy.sparse.eye(5, k=1, format="csr")
        data.raw, data.layers["l"], data.obsm["s"], data.obsp["p"] = data, data.X, data.X, near
        data.varp["p"], data.uns["u"] = near[:4, :4], near
        return data

    serial.atlas([("a", rich("a"))], target, shuffle=shuffle)
    serial.atlas([("b", rich("b"))], target, if_exists="append")
    for path in ("X", "raw/X", "layers/l", "obsm/s", "obsp/p", "varp/p", "uns/u"):
        assert index_types(target, path) == (np.int32, np.int32), path
    x = stored(target).X
    np.testing.assert_array_equal(x[::2].toarray(), x.toarray()[::2])
    x.eliminate_zeros()


@pytest.mark.slow
@ORDERS
def test_scanpys_standard_steps_give_what_they_give_on_the_files(tmp_path, target, shuffle):
    import scanpy

    def analysed(data):
        data.var["mt"] = data.var_names.str.startswith("MT-")
        options = {"qc_vars": ["mt"], "percent_top": None}
        scanpy.pp.calculate_qc_metrics(data, inplace=True, **options)
        scanpy.pp.filter_cells(data, min_genes=30)
        scanpy.pp.filter_genes(data, min_cells=3)
        scanpy.pp.normalize_total(data)
        scanpy.pp.log1p(data)
        scanpy.pp.highly_variable_genes(data, n_top_genes=20)
        scanpy.pp.pca(data, 3)
        return data

    files = save_all([sample(name, 50, GENES) for name in "ab"], tmp_path)
    serial.h5ad(files, target, shuffle=shuffle)
    with warnings.catch_warnings(action="ignore"):
        expected = analysed(concatenated(files))
        found = analysed(stored(target))[expected.obs_names]
    np.testing.assert_allclose(dense(found.X), dense(expected.X), 1e-5)
    np.testing.assert_allclose(found.obs["pct_counts_mt"], expected.obs["pct_counts_mt"], 1e-5)
    np.testing.assert_allclose(found.uns["pca"]["variance"], expected.uns["pca"]["variance"], 1e-3)


def huge(path):
    """2**31 values, in chunks that are not written and so take no room."""
    with h5py.File(save(sample("b", 2), path), "a") as h5:
        for name, dtype in (("data", "f4"), ("indices", "i4")):
            del h5[f"X/{name}"]
            h5.create_dataset(f"X/{name}", (2**31,), dtype, chunks=(2**12,))
        del h5["X/indptr"]
        h5["X/indptr"] = [0, 2**30, 2**31]
    return path


def planned(files, target, **options):
    opened = serial.Pipeline().create(list(map(str, files))) | OpenH5AD()
    routes = serial.Run(opened, WriteToAnnDataZarr(target, **options)).job.plan.routes
    return routes["X/data"].group.arrays[1].dtype, routes["X/indptr"].group.arrays[0].dtype


def test_an_append_beyond_what_int32_counts_is_refused_and_a_rebuild_widens(tmp_path, target):
    files = [save(sample(), tmp_path / "a.h5ad"), huge(tmp_path / "b.h5ad")]
    serial.h5ad(files[:1], target)
    before = climate.contents(target)
    with pytest.raises(SchemaConflict, match=r"(?s)2,147,483,6.. values.*int32 indptr.*replace"):
        serial.h5ad(files, target, if_exists="append")
    assert climate.contents(target) == before
    assert planned(files, target, if_exists="replace") == (np.int64, np.int64)


def test_a_released_store_keeps_its_types_and_loads_as_the_docs_say(tmp_path, target):
    shutil.unpack_archive(ROOT / "tests/stores/version-1-jobs.tar.xz", tmp_path, filter="data")
    shutil.copytree(tmp_path / "h5ad-staged-3", target)
    released.convert("h5ad-staged", released.sources(tmp_path, "h5ad"), target, if_exists="append")
    assert index_types(target) == (np.int32, np.int64)
    x = stored(target).X
    x = scipy.sparse.csr_matrix((x.data, x.indices, x.indptr), x.shape)
    np.testing.assert_array_equal(x[::2].toarray(), x.toarray()[::2])


def test_a_store_with_narrow_indices_takes_appends_as_far_as_they_count(target, monkeypatch):
    """The last release gave shuffled stores those."""

    def narrow(*arguments, sparse=nodes.sparse):
        group, data, indices, indptr = sparse(*arguments)
        return [group, data, replace(indices, dtype=np.dtype("u2")), indptr]

    with monkeypatch.context() as patch:
        patch.setattr(nodes, "sparse", narrow)
        serial.atlas([(0, sample("a"))], target, shuffle=0)
    serial.atlas([(1, new := sample("b"))], target, if_exists="append")
    assert index_types(target)[0] == np.uint16
    np.testing.assert_array_equal(dense(stored(target)[new.obs_names].X), dense(new.X))
    wide = sample("c", 1, [*"ABCD", *map(str, range(2**16 - 3))])
    with pytest.raises(SchemaConflict, match="65,537 columns, more than its uint16"):
        serial.atlas([(2, wide)], target, if_exists="append", new_genes="add")
