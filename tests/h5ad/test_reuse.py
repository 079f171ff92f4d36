"""Processed studies and atlases as sources, which bring statistics and labels of their own."""

import runpy

import anndata
import numpy as np
import pytest
import scanpy

from beam_io import OpenH5AD, errors
from tests.support import ROOT, cells, repositories, serial, studies
from tests.support.studies import convert

METRICS = ["n_cells_by_counts", "mean_counts", "pct_dropout_by_counts", "total_counts"]
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def measured(name):
    data = studies.counts_of(name)
    scanpy.pp.calculate_qc_metrics(data, percent_top=None, inplace=True)
    return data


def marked(name):
    data = measured(name)
    scanpy.pp.log1p(data)
    scanpy.pp.highly_variable_genes(data, n_top_genes=20)
    return data


@pytest.fixture
def atlas(tmp_path):
    files = cells.save_all([studies.counts_of("a"), studies.counts_of("b")], tmp_path / "in")
    convert(files, path := str(tmp_path / "atlas.zarr"), label="sample", qc=True, n_top_genes=20)
    return path


@pytest.mark.slow
def test_statistics_of_single_studies_do_not_pass_for_those_of_the_atlas(tmp_path, target):
    parts = [marked("a"), marked("b")]
    result = convert(cells.save_all(parts, tmp_path / "in"), target)
    store = cells.stored(target)
    assert list(store.var) == ["symbol", "kind"] and "hvg" not in store.uns
    (note,) = (note for note in result.notes if "Left out statistics" in note)
    assert all(name in note for name in parts[0].var.columns[2:])
    expected = scanpy.pp.pca(anndata.concat(parts), 2, copy=True).uns["pca"]["variance"]
    found = scanpy.pp.pca(store, 2, copy=True).uns["pca"]["variance"]
    np.testing.assert_allclose(found, expected, 1e-4)


def test_statistics_that_all_files_share_stay(tmp_path, target):
    whole = marked("a")
    convert(cells.save_all([whole[:9].copy(), whole[9:].copy()], tmp_path / "in"), target)
    cells.assert_same_frame(cells.stored(target).var, whole.var, types=False)


def test_columns_that_only_have_a_statistics_name_stay(tmp_path, target):
    data = cells.sample(var={"mean": [1.0, 2, 3, 4], "total_counts": [5, 6, 7, 8]})
    convert([cells.save(data, tmp_path / "a.h5ad")], target, keep_cells="index != ''")
    cells.assert_same_frame(cells.stored(target).var, data.var, types=False)


@pytest.mark.parametrize(
    ("options", "gone"),
    [
        ({"shuffle": 1}, []),
        ({"keep_cells": "sample != 's1'"}, [*METRICS, "mean", "std"]),
        ({"keep_cells": "sample != 's1'", "qc": True, "n_top_genes": 5}, []),
        ({"normalize": 1e4}, ["mean", "std"]),
    ],
)
def test_an_atlas_of_an_atlas_has_only_true_statistics(atlas, target, options, gone):
    convert([atlas], target, **options)
    before, store = cells.stored(atlas), cells.stored(target)
    assert set(store.var) == set(before.var) - set(gone)
    truth = scanpy.pp.calculate_qc_metrics(before[store.obs_names].copy(), percent_top=None)[1]
    truth["mean"] = cells.dense(store.X).mean(axis=0)
    for name in truth.columns.intersection(store.var.columns):
        np.testing.assert_allclose(store.var[name], truth[name], 1e-5, err_msg=name)


def test_a_scaled_x_keeps_the_moments_that_undo_it(tmp_path, target):
    scanpy.pp.scale(data := studies.counts_of("a", layout="dense"))
    convert([cells.save(data, tmp_path / "a.h5ad")], target, keep_cells="n > 5")
    cells.assert_same_frame(cells.stored(target).var, data.var, types=False)


@pytest.mark.parametrize("options", [{}, {"zarr_format": 2}, {"icechunk": True}])
def test_an_append_takes_out_the_statistics_that_it_makes_untrue(tmp_path, target, options):
    parts = [marked(name) for name in "abc"]
    parts[0].raw = parts[0]
    parts[1].raw, parts[2].raw = parts[1], parts[2]
    files = cells.save_all(parts, tmp_path / "in")
    read = repositories.atlas if "icechunk" in options else cells.stored
    convert(files[:1], target, **options)
    assert "highly_variable" in read(target).var
    result = convert(files[:2], target, if_exists="append", **options)
    (note,) = (note for note in result.notes if "store's var loses" in note)
    assert "new cells do not count" in note and "mean_counts" in note and "highly_variable" in note
    convert(files, target, if_exists="append", **options)
    store = read(target)
    assert list(store.var) == list(store.raw.var) == ["symbol", "kind"]
    expected = scanpy.pp.pca(anndata.concat(parts), 2, copy=True).uns["pca"]["variance"]
    found = scanpy.pp.pca(store, 2, copy=True).uns["pca"]["variance"]
    np.testing.assert_allclose(found, expected, 1e-4)


def test_an_append_keeps_the_statistics_that_its_files_share(tmp_path, target):
    whole = marked("a")
    files = cells.save_all([whole[:9].copy(), whole[9:, ::-1].copy()], tmp_path / "in")
    convert(files[:1], target)
    convert(files, target, if_exists="append")
    cells.assert_same_frame(cells.stored(target).var, whole.var, types=False)


def test_marks_do_not_keep_an_append_from_adding_genes(tmp_path, target):
    parts = [marked("a")[:, :100].copy(), marked("b")]
    files = cells.save_all(parts, tmp_path / "in")
    convert(files[:1], target)
    convert(files, target, if_exists="append", new_genes="add")
    assert list((store := cells.stored(target)).var) == ["symbol", "kind"]
    assert set(store.var_names) == set(parts[1].var_names)


@pytest.mark.parametrize("remedy", [{"qc": True}, {"drop": "obs/log1p_total_counts"}])
def test_a_filter_can_go_by_fresh_metrics_where_one_file_has_old_ones(tmp_path, target, remedy):
    truths = [measured("a")[:, 60:].copy(), studies.counts_of("b")[:, 60:].copy()]
    files = cells.save_all(truths, tmp_path / "in")
    keep = "abs(mads(log1p_total_counts)) <= 1.5"
    with pytest.raises(errors.SchemaConflict, match="--drop obs/log1p_total_counts"):
        convert(files, target, keep_cells=keep)
    convert(files, target, keep_cells=keep, **remedy)
    totals = [np.log1p(cells.dense(truth.X).sum(axis=1, dtype=float)) for truth in truths]
    odd = np.concatenate([studies.is_outlier(own, 1.5) for own in totals])
    store = cells.stored(target)
    assert list(store.obs_names) == list(anndata.concat(truths).obs_names[~odd])
    assert "log1p_total_counts" not in {*store.obs, *store.var}


def test_a_label_does_not_replace_the_samples_of_an_atlas(atlas, target):
    with pytest.raises(errors.SchemaConflict, match=r"tells apart in .*atlas.zarr \(s0, s1\)"):
        convert([atlas], target, label="sample", keep_cells="sample != 's1'")
    convert([atlas], target, label="study")
    assert list(cells.stored(target).obs["sample"]) == ["s0"] * 40 + ["s1"] * 40
    convert([atlas], target, label="sample", drop="obs/sample", if_exists="replace")
    assert set(cells.stored(target).obs["sample"]) == {"atlas"}


def test_an_append_does_not_replace_the_samples_of_an_atlas(atlas, tmp_path, target):
    first = cells.save_all([studies.counts_of("c")], tmp_path / "first")
    convert(first, target, label="sample", qc=True)
    with pytest.raises(errors.SchemaConflict, match="tells apart"):
        convert([atlas], target, if_exists="append")
    convert([atlas], target, drop="obs/sample", if_exists="append")
    assert list(cells.stored(target).obs["sample"]) == ["s0"] * 40 + ["atlas"] * 80


def test_a_misspelt_category_is_a_warning(atlas, target):
    result = convert([atlas], target, keep_cells="sample not in ['S1', 's0']")
    (note,) = (note for note in result.notes if "which no cell has" in note)
    assert "'S1'" in note


def test_an_append_takes_the_same_choices_with_spaces(tmp_path, target):
    truths = [studies.counts_of("a"), studies.counts_of("b")]
    files = cells.save_all([studies.published(own, "layer") for own in truths], tmp_path / "in")
    convert(files[:1], target, **studies.READING)
    spaced = {name: text.replace(",", ", ") for name, text in studies.READING.items()}
    convert(files, target, if_exists="append", **spaced)
    assert (cells.stored(target).X != anndata.concat(truths).X).nnz == 0


def test_a_choice_in_another_letter_case_is_not_passed_over(tmp_path, target):
    data = studies.published(truth := studies.counts_of("a"), "layer")
    files = [cells.save(data, tmp_path / "a.h5ad")]
    with pytest.raises(errors.SchemaConflict, match="spells 'layers/counts'"):
        convert(files, target, x="layers/Counts,X")
    for x, wanted in (
        ("layers/Counts,layers/counts,X", truth),
        ("layers/Counts,X,layers/counts", data),
    ):
        convert(files, target, x=x, if_exists="replace")
        np.testing.assert_array_equal(cells.dense(cells.stored(target).X), cells.dense(wanted.X))


def test_the_pseudobulk_example_sums_counts_and_never_logs(tmp_path):
    example = runpy.run_path(str(ROOT / "pipelines/pseudobulk.py"))
    truth = studies.counts_of("a")
    truth.obs["cell_type"] = "T"
    file = str(cells.save(studies.published(truth, "raw"), tmp_path / "a.h5ad"))
    (counts,) = serial.Pipeline().create([file]) | OpenH5AD(x=example["COUNTS"])
    np.testing.assert_array_equal(example["sums"](*counts)[1].X.toarray(), truth.X.sum(axis=0))
    (logs,) = serial.Pipeline().create([file]) | OpenH5AD()
    with pytest.raises(ValueError, match="holds no whole counts"):
        example["sums"](*logs)


@pytest.mark.slow
@pytest.mark.parametrize("with_sparse", [False, True])
@pytest.mark.parametrize("metrics", [{"qc": True}, {"percent_top": [5], "min_cells": 1}])
def test_the_gaps_of_a_dense_atlas_may_count_as_zero(tmp_path, target, with_sparse, metrics):
    truths = [
        studies.counts_of("a", layout="dense"),
        studies.counts_of("b", 40, np.arange(120), "dense"),
    ]
    convert(cells.save_all(truths, tmp_path / "in"), atlas := tmp_path / "atlas.zarr")
    truths += [studies.counts_of("c")] * with_sparse
    sources = [atlas, *(cells.save(truth, tmp_path / "c.h5ad") for truth in truths[2:])]
    options = {"normalize": 1e4, "log1p": True, "n_top_genes": 20}
    convert(sources, target, accept=["nan-counts"], **options, **metrics)
    store = cells.stored(target)
    expected = studies.in_memory(truths, min_cells=metrics.get("min_cells"), **options)
    np.testing.assert_allclose(np.nan_to_num(cells.dense(store.X)), cells.dense(expected.X), 1e-6)
    studies.assert_same_genes(store.var, expected.var)
    for found, truth in (store.obs, expected.obs), (store.var, expected.var):
        for name in found.columns.intersection([*METRICS, "n_genes_by_counts"]):
            np.testing.assert_allclose(found[name], truth[name], 1e-6, err_msg=name)
    if "percent_top" in metrics:
        counts = np.sort(cells.dense(studies.in_memory(truths).X))
        share = counts[:, -5:].sum(axis=1) / counts.sum(axis=1) * 100
        np.testing.assert_allclose(store.obs["pct_counts_in_top_5_genes"], share, 1e-6)


def with_nan(tmp_path, layout):
    """A sample whose fourth cell has NaN for one gene, that gene's name, and the file."""
    data = studies.counts_of("a", layout=layout)
    data.X = data.X.astype(np.float32)
    gene = np.flatnonzero(cells.dense(data.X)[3])[0]
    data.X[3, gene] = np.nan
    return data, data.var_names[gene], cells.save(data, tmp_path / "a.h5ad")


@pytest.mark.parametrize("layout", ["csr", "dense"])
@pytest.mark.parametrize(
    "options",
    [
        {"qc": True},
        {"normalize": 1e4},
        {"n_top_genes": 2e1},
        {"keep_cells": "n_genes_by_counts > 1"},
        {"keep_cells": "mads(total_counts) < 5"},
    ],
)
def test_nan_is_not_summed_as_zero_unasked(tmp_path, target, layout, options):
    *_, file = with_nan(tmp_path, layout)
    with pytest.raises(errors.SchemaConflict, match=r"(?s)X in \S*a.h5ad holds NaN.*nan-counts"):
        convert([file], target, **options)
    result = convert([file], target, accept=["nan-counts"], if_exists="replace", **options)
    assert any("NaN in X counts as zero" in note for note in result.notes)


def test_an_append_that_nan_has_stopped_can_be_run_again(tmp_path, target):
    data, _, file = with_nan(tmp_path, "csr")
    files = [cells.save(first := studies.counts_of("b"), tmp_path / "b.h5ad"), file]
    convert(files[:1], target, qc=True)
    with pytest.raises(errors.SchemaConflict, match="nan-counts"):
        convert(files, target, if_exists="append")
    convert(files, target, if_exists="append", accept=["nan-counts"])
    totals = np.nansum(np.vstack([cells.dense(first.X), cells.dense(data.X)]), axis=1)
    np.testing.assert_array_equal(cells.stored(target).obs["total_counts"], totals)


@pytest.mark.parametrize("layout", ["csr", "dense"])
def test_nan_that_is_replaced_dropped_or_not_summed_converts(tmp_path, layout):
    def replaced(handle):
        loaded = handle.to_memory()
        np.nan_to_num(loaded.X if layout == "dense" else loaded.X.data, copy=False)
        return loaded

    data, gene, file = with_nan(tmp_path, layout)
    serial.h5ad([file], tmp_path / "replaced", replaced, qc=True)
    totals = np.nansum(cells.dense(data.X), axis=1)
    np.testing.assert_array_equal(cells.stored(tmp_path / "replaced").obs["total_counts"], totals)

    convert([file], tmp_path / "logged", log1p=True)
    logged = cells.dense(cells.stored(tmp_path / "logged").X)
    np.testing.assert_allclose(logged, np.log1p(cells.dense(data.X)), 1e-6)

    rest = data[:, data.var_names != gene].copy()
    convert([file], tmp_path / "dropped", genes=list(rest.var_names), normalize=1e4)
    scanpy.pp.normalize_total(rest, target_sum=1e4)
    dropped = cells.dense(cells.stored(tmp_path / "dropped").X)
    np.testing.assert_allclose(dropped, cells.dense(rest.X), 1e-6)
