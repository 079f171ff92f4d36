"""From studies as they are published to a model's input: the edges that the laws' tests do not
reach."""

import warnings

import numpy as np
import pandas as pd
import pytest

from beam_io import InvalidArgument, OpenH5AD, SchemaConflict, WriteToAnnDataZarr
from beam_io.limits import LIMITS
from tests.support import serial, slow, studies
from tests.support.cells import dense, read, sample, save, save_all, stored
from tests.support.studies import IDS, READING, STYLES, convert, counts_of, published

MT, APPEND = {"qc_vars": {"mt": "^MT-"}}, {"if_exists": "append"}
LOGNORM = {"normalize": 1e4, "log1p": True}


def handle_of(file, **options):
    ((_, handle),) = serial.Pipeline().create([str(file)]) | OpenH5AD(**options)
    return handle


def lognorm(counts):
    return np.log1p(counts / np.maximum(np.nansum(counts, axis=1, keepdims=True), 1) * 1e4)


def test_each_file_takes_the_first_that_it_has_and_the_plan_says_which(tmp_path, target):
    truths = [counts_of(name, 5) for name in "abc"]
    files = save_all(map(published, truths, STYLES), tmp_path)
    lists = {name: own.split(",") for name, own in READING.items()}
    notes = convert(files, target, **lists, **MT).notes
    assert "x is X in s0; layers/counts in s1; raw in s2." in notes
    assert "var_index is gene_ids in s0; index in s1, s2." in notes
    assert "gene_symbols is index in s0; feature_name in s1, s2." in notes
    counts, atlas = np.vstack([dense(truth.X) for truth in truths]), stored(target)
    np.testing.assert_array_equal(dense(atlas.X), counts)
    np.testing.assert_array_equal(atlas.obs["total_counts_mt"], counts[:, :6].sum(axis=1))
    assert "log1p" not in atlas.uns
    assert convert(files, target, **READING, **APPEND).files == 0


@pytest.mark.parametrize("column", ["id, stable", "index"])
def test_a_name_with_a_comma_or_a_column_named_index_is_still_found(tmp_path, column):
    data = sample(var={column: list("abcd"), "id": list("wxyz")}, layers={"a,raw": np.eye(5, 4)})
    file = save(data, tmp_path / "a.h5ad")
    loaded = handle_of(file, x="layers/a,raw", var_index=column).to_memory()
    assert list(loaded.var_names) == list("abcd")
    np.testing.assert_array_equal(loaded.X, np.eye(5, 4))
    assert list(handle_of(file, var_index=["no,such", "index"]).var_names) == list("ABCD")


@pytest.mark.parametrize(
    ("style", "options", "step"),
    [
        ("ranger", {"var_index": "gene_ids", "drop": "var"}, lambda handle: handle[:, ::-1]),
        ("ranger", {"var_index": "gene_ids"}, lambda handle: handle.to_memory().copy()),
        ("ranger", {"var_index": "gene_ids", "qc_vars": {"mt": "0{10}[0-5]$"}}, None),
        ("layer", {"x": "layers/counts", "var_index": "feature_name"}, None),
        ("raw", {"x": "raw", "gene_symbols": "feature_name", "drop": "var/feature_name"}, None),
    ],
)
def test_qc_vars_finds_the_symbols(tmp_path, target, style, options, step):
    file = save(published(truth := counts_of("a", 5), style), tmp_path / "a.h5ad")
    convert([file], target, step or (lambda handle: handle), **MT | options)
    atlas = stored(target)
    np.testing.assert_array_equal(atlas.obs["total_counts_mt"], dense(truth.X)[:, :6].sum(axis=1))
    assert atlas.var["mt"].sum() == 6


def test_the_refusal_of_a_pattern_on_ids_names_the_column_of_symbols(tmp_path, target):
    file = save(counts_of("a", 5), tmp_path / "a.h5ad")
    with pytest.raises(SchemaConflict, match="--gene-symbols symbol,index"):
        convert([file], target, **MT)
    convert([file], target, gene_symbols="symbol,index", **MT)
    assert list(stored(target).var.query("mt").index) == list(IDS[:6])


@pytest.mark.parametrize("materialize", ["staged", "memory"])
def test_keep_genes_reaches_layers_and_varm_but_not_raw(tmp_path, target, materialize):
    data = sample(var={"kind": list("gagg"), "id": list("wxyz")}, varm={"m": np.eye(4)})
    data.layers["l"], data.raw = dense(data.X) * 2, sample()
    options = {"keep_genes": "kind == 'g' and index != 'D'", "drop": "var/kind", "var_index": "id"}
    file = save(data, tmp_path / "a.h5ad")
    convert([file], target, lambda own: own[1:, ::-1], materialize=materialize, qc=True, **options)
    atlas, expected = stored(target), data[1:, ["C", "A"]]
    assert (list(atlas.var_names), list(atlas.raw.var_names)) == (["y", "w"], list("wxyz"))
    np.testing.assert_array_equal(atlas.obs["total_counts"], dense(expected.X).sum(axis=1))
    np.testing.assert_array_equal(atlas.layers["l"], expected.layers["l"])
    np.testing.assert_array_equal(atlas.varm["m"], expected.varm["m"])


def test_raw_borrows_the_columns_of_var_for_the_same_genes(tmp_path):
    file = save(sample(var={"kind": list("gagg")}, raw=sample("r")), tmp_path / "a.h5ad")
    loaded = handle_of(file, x="raw", keep_genes="kind == 'g'").to_memory()
    np.testing.assert_array_equal(dense(loaded.X), dense(sample("r").X)[:, [0, 2, 3]])


def test_a_file_that_keep_genes_does_not_fit_is_refused_unless_accepted(tmp_path, target):
    files = save_all([sample("a", var={"kind": list("gagg")}), sample("b")], tmp_path)
    for materialize in ("staged", "memory"):
        with pytest.raises(SchemaConflict, match=r"(?s)'kind', which is no.*s1.*missing-column"):
            convert(files, target, keep_genes="kind == 'g'", materialize=materialize)
    with pytest.raises(SchemaConflict, match="keeps no gene of"):
        convert(files, target, keep_genes="kind == 'G'")
    convert(files, target, keep_genes="kind == 'g'", accept=["missing-column"])
    assert stored(target).varm["measured"].sum(axis=0).tolist() == [3, 4]


def test_an_append_must_keep_the_same_genes(tmp_path, target):
    files = save_all([sample(name, var={"kind": list("gagg")}) for name in "ab"], tmp_path)
    convert(files[:1], target, keep_genes="kind == 'g'")
    with pytest.raises(SchemaConflict, match="keep_genes=None"):
        convert(files[1:], target, new_genes="add", **APPEND)


def test_a_handle_tells_what_it_has(tmp_path):
    data = sample(layers={"a": np.eye(5, 4), "b": np.eye(5, 4)}, raw=sample())
    handle = handle_of(file := save(data, tmp_path / "a.h5ad"))
    assert (handle.n_obs, handle.n_vars, handle.layers, handle.has_raw) == (5, 4, ("a", "b"), True)
    handle = handle_of(file, x="layers/a", drop="raw", keep_genes="index != 'A'")[:2]
    assert (handle.n_obs, handle.n_vars, handle.layers, handle.has_raw) == (2, 3, ("b",), False)


@pytest.mark.parametrize(
    ("values", "expression", "kept"),
    [
        ([1, 2, 3, 4, 100, np.nan], "mads(`a b`) > -1.5", [1, 2, 3, 4]),
        ([1, 2, 3, 4, 100, np.nan], "mads( `a b` ) == 97 or index == 'mads(x)'", [4]),
        (pd.array([1, 2, 3, 4, 100, None], "Int64"), "abs(mads(`a b`)) <= 1", [1, 2, 3]),
        ([0, 0, 0, 0, 1, -1], "mads(`a b`) < 1e9", [0, 1, 2, 3, 5]),
    ],
)
def test_mads_over_a_file_that_is_cut_into_tasks(target, values, expression, kept):
    with LIMITS.using(screened_cells=2):
        result = serial.atlas(
            [(0, sample("", 6, obs={"a b": values}))], target, keep_cells=expression
        )
    assert list(map(int, stored(target).obs_names)) == kept
    assert any("mads is infinite" in note for note in result.notes) == (values[0] == 0)


def test_each_sample_of_one_file_has_its_own_median(tmp_path, target):
    data = sample("", 6, obs={"depth": [1, 2, 4, 101, 102, 104]})
    handle = handle_of(save(data, tmp_path / "a.h5ad"))
    serial.atlas([("x", handle[:3]), ("y", handle[3:])], target, keep_cells="abs(mads(depth)) <= 1")
    assert list(stored(target).obs["depth"]) == [1, 2, 101, 102]


def test_mads_of_text_is_refused(target):
    data = sample(obs={"cluster": pd.Categorical(list("12312"))})
    with pytest.raises(InvalidArgument, match="mads needs numbers"):
        serial.atlas([(0, data)], target, keep_cells="mads(cluster) < 2")


@pytest.mark.parametrize(
    "options",
    [
        *({"normalize": value} for value in (True, 0, "1e4", float("nan"))),
        *({"keep_cells": f"mads({what}) < 5"} for what in ("a + b", "", "mads(a)")),
        {"n_top_genes": 0},
        {"n_top_genes": 5, "qc_vars": {"mean": "^M"}},
        *({"x": value} for value in ([], "raw,counts", ["X", "layers/"])),
        {"gene_symbols": 3},
        {"keep_genes": "mads(length) < 5"},
    ],
)
def test_wrong_options_are_refused_before_the_job(options):
    reads = options.keys() <= {*READING, "keep_genes"}
    with pytest.raises(InvalidArgument, match=list(options)[-1]):
        OpenH5AD(**options) if reads else WriteToAnnDataZarr("unused.zarr", **options)


@pytest.mark.parametrize(("layout", "dtype"), [("csr", "i8"), ("dense", "u1"), ("csc", "f8")])
def test_normalising_changes_only_x_and_leaves_an_empty_cell_empty(tmp_path, target, layout, dtype):
    counts = np.array([[1, 0, 3, 0], [0, 0, 0, 0], [200, 100, 0, 1]], dtype)
    data = sample(rows=3, X=studies.LAYOUTS[layout](counts), layers={"l": counts})
    data.uns["log1p"] = {"base": 2}
    convert([save(data, tmp_path / "a.h5ad")], target, qc=True, **LOGNORM)
    atlas = stored(target)
    assert atlas.X.dtype == ("f8" if dtype == "f8" else "f4")
    np.testing.assert_allclose(dense(atlas.X), lognorm(counts.astype(float)), 1e-6)
    np.testing.assert_array_equal(atlas.layers["l"], counts, strict=True)
    assert (list(atlas.obs["total_counts"]), atlas.uns["log1p"]) == ([4, 0, 301], {"base": None})


@pytest.mark.parametrize("options", [{"normalize": 1e4}, {"log1p": True}])
def test_logs_are_not_normalised_or_logged_again(tmp_path, target, options):
    file = save(published(counts_of("a", 20), "layer"), tmp_path / "a.h5ad")
    with pytest.raises(SchemaConflict, match=r"(?s)holds natural logs.*with x.*not-counts"):
        convert([file], target, **options)
    convert([file], target, x="layers/counts", **options)


def test_an_append_never_mixes_scales(tmp_path, target):
    first, second, linear = (
        counts_of("a", 20),
        counts_of("b", 20),
        counts_of("c", 20, layout="dense"),
    )
    logs, linear.X = linear.copy(), np.expm1(lognorm(linear.X))
    logs.X = lognorm(logs.X)
    files = save_all([first, second, linear, logs], tmp_path)
    convert(files[:1], target, **LOGNORM)
    convert(files[:1], plain := tmp_path / "plain")
    for store, file, options, message in (
        (target, files[2], {}, "mixed-scales"),
        (target, files[3], {}, "neither logged nor scaled"),
        (target, files[1], {"normalize": 1e6}, "has normalize=10000.0"),
        (plain, files[1], {"log1p": True}, "has log1p=False"),
    ):
        with pytest.raises(SchemaConflict, match=message):
            convert([file], store, **options, **APPEND)
    convert(files[1:2], target, **APPEND)
    counts = np.vstack([dense(first.X), dense(second.X)])
    np.testing.assert_allclose(dense(stored(target).X), lognorm(counts), 1e-6)


def test_a_normalised_store_knows_its_cells_in_a_reissue(target):
    serial.atlas([("first", data := counts_of("a", 4))], target, **LOGNORM)
    with pytest.raises(SchemaConflict, match="same cells"):
        serial.atlas([("again", data[:3].copy())], target, **APPEND)


@pytest.mark.parametrize("base", [slow(None), slow(2)])
def test_variable_genes_of_files_that_are_logged_already(tmp_path, target, base):
    import scanpy

    data = counts_of("a", 60)
    scanpy.pp.normalize_total(data, target_sum=1e4)
    scanpy.pp.log1p(data, base=base)
    data.var["highly_variable"] = "stale"
    files = save_all([data[:30].copy(), data[30:].copy()], tmp_path)
    convert(files[:1], target, n_top_genes=20)
    convert(files, target, **APPEND)
    np.testing.assert_array_equal(dense(stored(target).X)[30:], dense(read(files[1]).X))
    scanpy.pp.highly_variable_genes(data, n_top_genes=20)
    with warnings.catch_warnings(action="ignore"):
        scanpy.pp.scale(data)
    studies.assert_same_genes(stored(target).var, data.var)


def test_genes_that_do_not_vary_are_not_marked_also_after_an_append(target):
    x = np.array([[3, 0, 1, 7], [3, 0, 2, 0], [3, 0, 5, 1]], "f4")
    serial.atlas([("a", sample("a", 1, X=x[:1]))], target, log1p=True, n_top_genes=9)
    assert not stored(target).var["highly_variable"].any()
    serial.atlas([("b", sample("b", 2, X=x[1:]))], target, **APPEND)
    var = stored(target).var
    assert list(var["highly_variable"]) == [False, False, True, True]
    np.testing.assert_allclose(var["std"], [1, 1, *np.log1p(x[:, 2:]).std(axis=0, ddof=1)], 1e-6)


def test_scaled_values_have_no_variable_genes(target):
    with pytest.raises(SchemaConflict, match="n_top_genes needs counts"):
        serial.atlas([(0, sample(X=np.eye(5, 4) - 0.3))], target, n_top_genes=2)
