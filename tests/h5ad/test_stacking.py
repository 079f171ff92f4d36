"""Stacking AnnData objects."""

import pickle
import re
import shutil
import subprocess
import sys
import warnings

import anndata
import h5py
import hdf5plugin
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr

from beam_io import BeamIOError, InvalidArgument, OpenH5AD
from beam_io.h5ad.rows import Rows
from beam_io.limits import LIMITS
from beam_io.storage.location import Location
from beam_io.targets.verify import verify
from tests.support import climate, serial, slow
from tests.support.cells import (
    assert_concatenation,
    assert_identical,
    assert_same_frame,
    cells_of,
    concatenated,
    dense,
    read,
    sample,
    save,
    save_all,
    stored,
)
from tests.support.command import beam_io


@pytest.fixture(params=["staged", slow("memory")])
def stack(request, tmp_path, target):
    """Gives the store as anndata reads it, with the notes as one text in `uns`."""

    def run(samples, like_concat=True, **options):
        files = save_all(samples, tmp_path)
        notes = serial.h5ad(files, target, materialize=request.param, **options).notes
        atlas = stored(target)
        if like_concat:
            assert_concatenation(atlas, concatenated(files, options.get("join", "outer")))
        return atlas, " ".join(notes)

    return run


@pytest.fixture
def refusal(tmp_path, target):
    def run(samples, **options):
        with pytest.raises(BeamIOError) as error:
            serial.h5ad(save_all(samples, tmp_path), target, **options)
        assert not target.parent.exists()
        return str(error.value)

    return run


@pytest.mark.parametrize("zarr_format", [3, 2])
def test_one_file_keeps_every_element(stack, tmp_path, zarr_format):
    data = sample(
        obs={
            "n": pd.array([1, None, 3, 4, 5], "Int8"),
            "kind": pd.Categorical(list("bbaab"), ["b", "a"], ordered=True),
        }
    )
    data.raw = sample(genes="ABCDEF", var={"symbol": list("abcdef")}, varm={"pcs": np.ones((6, 2))})
    data.layers["dense"], data.obsp["dense"] = dense(data.X), np.eye(5)
    data.obsm = {
        "cube": np.ones((5, 2, 3)),
        "frame": pd.DataFrame({"x": range(5)}, data.obs_names),
        "sparse": data.X.tocsc(),
    }
    data.varm["wide"], data.varp["near"] = (
        np.arange(8000.0).reshape(4, 2000),
        scipy.sparse.eye(4, format="csc"),
    )
    data.uns = {
        "nested": {"text": "é", "number": 1.5, "yes": True, "empty": {}, "none": None},
        "records": np.rec.fromarrays([["a", "bc"], [1.0, 2.0]], names="name,score"),
        "words": np.array([["a", "b"]], object),
        "table": pd.DataFrame(
            {"c": pd.Categorical(["x", None]), "b": pd.array([True, None])}, index=[3, 1]
        ),
        "nothing": np.empty((0, 2)),
    }
    atlas, notes = stack([data], like_concat=False, zarr_format=zarr_format)
    assert_identical(atlas, read(tmp_path / "s0.h5ad"))
    assert not notes


@pytest.mark.parametrize("layout", ["csr", "dense"])
@pytest.mark.parametrize(
    ("first", "value", "common"), [("i4", np.float32(0.5), "f8"), ("u1", np.int16(300), "i2")]
)
def test_the_common_type_changes_no_value(stack, layout, first, value, common):
    second = sample("b", layout=layout, dtype=value.dtype)
    second.X = second.X * value
    atlas, notes = stack([sample("a", layout=layout, dtype=first), second])
    assert atlas.X.dtype == common
    assert "X is widened" in notes


def test_layouts_mix_into_sorted_csr(stack, target):
    unsorted = scipy.sparse.csr_matrix((np.float32([1, 2, 3]), [3, 0, 2], [0, 3, 3]), shape=(2, 4))
    samples = [
        sample("a", 2, X=unsorted),
        sample("b", layout="csc"),
        sample("c", 0),
        sample("d", layout="dense"),
    ]
    atlas, _ = stack(
        [*samples, sample("e", 3, X=scipy.sparse.csr_matrix((3, 4), dtype="f4"))], chunk_rows=1
    )
    assert atlas.X.format == "csr"
    assert zarr.open_group(target)["X/indices"][:3].tolist() == [0, 2, 3]


def test_files_without_x_convert(stack):
    assert stack([sample("a", X=None), sample("b", X=None)], like_concat=False)[0].X is None


@pytest.mark.parametrize("join", ["outer", "inner"])
def test_a_file_without_x_is_not_stacked_with_one_that_has_it(refusal, join):
    message = refusal([sample("a", X=None), sample("b")], join=join)
    assert re.match(r"There is no X in \S+s0.h5ad, but there is one in \S+s1.h5ad", message)


@pytest.mark.parametrize("layout", ["csr", "dense"])
@pytest.mark.parametrize("join", ["outer", "inner"])
def test_genes_join_by_name(stack, layout, join):
    atlas, _ = stack(
        [
            sample("a", genes="DBA", layout=layout),
            sample("b", genes="ACD", layout=layout, dtype="i4"),
        ],
        join=join,
    )
    if join == "outer":
        assert atlas.varm["measured"].T.tolist() == [
            [True, True, False, True],
            [True, False, True, True],
        ]
        assert list(atlas.uns["measured_files"]) == ["s0", "s1"]


def test_joins_that_make_no_sense_are_refused(refusal, stack):
    assert "No gene in var is common" in refusal(
        [sample("a", genes="AB"), sample("b", genes="CD")], join="inner"
    )
    with warnings.catch_warnings(action="ignore"):
        assert "s0.h5ad (A)" in refusal([sample("a", genes="AAB"), sample("b", genes="AB")])
        assert list(
            stack([sample("a", genes="AAB"), sample("b", genes="AAB")], False)[0].var_names
        ) == list("AAB")


def test_var_takes_the_first_value_present(stack):
    first = sample("a", genes="12", var={"symbol": ["A", "B"], "length": [10, 20]})
    atlas, notes = stack(
        [
            first,
            sample("b", genes="23", var={"symbol": ["B", "C"]}),
            sample("c", genes="32", var={"symbol": ["Z", "B"]}),
        ]
    )
    assert list(atlas.var["symbol"]) == ["A", "B", "C"]
    assert cells_of(atlas.var["length"]) == [10, 20, None]
    assert "var['symbol'] has conflicting values, and the first is kept. Not kept: 3 in" in notes


def test_what_some_files_lack_is_kept_by_an_outer_join_and_listed_by_an_inner(stack):
    first = sample("a", obs={"age": range(5)}, obsm={"pca": np.ones((5, 2), "i4")})
    first.layers["sparse"], first.layers["dense"] = first.X, dense(first.X)
    atlas, _ = stack([sample("b"), first], like_concat=False)
    np.testing.assert_array_equal(
        dense(atlas.layers["sparse"]), np.vstack([np.zeros((5, 4)), dense(first.X)])
    )
    np.testing.assert_array_equal(
        atlas.layers["dense"], np.vstack([np.full((5, 4), np.nan), dense(first.X)])
    )
    np.testing.assert_array_equal(
        atlas.obsm["pca"], np.vstack([np.full((5, 2), np.nan), np.ones((5, 2))])
    )
    _, notes = stack([sample("b"), first], join="inner", if_exists="replace")
    assert all(
        f"Left out {what}" in notes
        for what in ("layers/sparse", "layers/dense", "obsm/pca", "obs['age']")
    )


def test_raw_joins_on_its_own_genes_and_obsp_is_block_diagonal(stack, tmp_path):
    samples = [
        sample(name, obsp={"near": scipy.sparse.eye(5, k=1, format="csr") * n})
        for n, name in enumerate("ab", 1)
    ]
    for data, name, genes in zip(samples, "ab", ("ABCDE", "FABCD"), strict=True):
        data.raw = sample(name, genes=genes, var={"symbol": list(genes.lower())})
    atlas, _ = stack(samples)
    expected = concatenated(sorted(tmp_path.glob("*.h5ad")), pairwise=True)
    np.testing.assert_array_equal(dense(atlas.raw.X), dense(expected.raw.X))
    np.testing.assert_array_equal(dense(atlas.obsp["near"]), dense(expected.obsp["near"]))
    assert list(atlas.raw.var["symbol"]) == list("abcdef")


def test_categories_unite(stack):
    few, many = pd.Categorical(["z", "c7"]), pd.Categorical([f"c{i}" for i in range(200)])
    atlas, _ = stack([sample("a", 2, obs={"kind": few}), sample("b", 200, obs={"kind": many})])
    assert len(atlas.obs["kind"].cat.categories) == 201


@pytest.mark.parametrize("order", [1, -1])
def test_an_all_nan_column_takes_the_other_files_type(stack, order):
    samples = [
        sample("a", 2, obs={"kind": [np.nan] * 2}),
        sample("b", 2, obs={"kind": pd.Categorical(["x", "y"])}),
    ]
    assert list(stack(samples[::order])[0].obs["kind"].cat.categories) == ["x", "y"]


def test_bool_and_int_columns_become_nullable(stack):
    first = sample("a", 1, obs={"id": [2**53 + 1], "ok": [True], "name": ["x"]})
    obs = stack([first, sample("b", 1)], like_concat=False)[0].obs
    assert [cells_of(obs[name]) for name in ("id", "ok", "name")] == [
        [2**53 + 1, None],
        [True, None],
        ["x", None],
    ]
    assert (obs["id"].dtype, obs["ok"].dtype) == ("Int64", "boolean")


def test_numbers_and_text_in_one_column_are_refused(refusal):
    message = refusal(
        [sample("a", 2, obs={"age": [1, 2]}), sample("b", 2, obs={"age": ["old", "young"]})]
    )
    assert all(
        text in message for text in ("obs['age']", "numbers in", "s0.h5ad", "text in", "s1.h5ad")
    )


def test_one_repeat_is_found_among_many_ranges_of_names(target, monkeypatch):
    monkeypatch.setattr(LIMITS, "compared_names", 1000)
    samples = {name: sample(name, 10_000, "A") for name in "abcd"}
    samples["b"].obs_names = ["a17", *samples["b"].obs_names[1:]]
    (note,) = serial.atlas([(name, samples[name]) for name in "abc"], target).notes
    assert "Cell names repeat across files, in a, b." in note
    samples["e"] = sample("e", 10_000, "A")
    samples["e"].obs_names = [*samples["e"].obs_names[1:], "c9999"]
    (note,) = serial.atlas([(n, samples[n]) for n in "de"], target, if_exists="append").notes
    assert "Cell names repeat across files, in e." in note


def test_repeated_cell_names_point_at_index_unique(stack, tmp_path):
    _, notes = stack([sample("a", 1), sample("b"), sample("a", 3)])
    assert "Warning: Cell names repeat" in notes
    assert ["s0.h5ad" in notes, "s1.h5ad" in notes, "index_unique" in notes] == [True, False, True]
    atlas, notes = stack(
        [sample("a", 1), sample("a", 1, X=sample("b", 1).X)],
        False,
        index_unique="_",
        label="file",
        if_exists="replace",
    )
    assert (list(atlas.obs_names), list(atlas.obs["file"]), notes) == (
        ["a0_s0", "a0_s1"],
        ["s0", "s1"],
        "",
    )


def test_labels_are_keys_or_the_shortest_unique_names(tmp_path, target):
    files = [
        save(sample(name, 1), tmp_path / path)
        for name, path in zip("abc", ("x/data.h5ad", "y/data.h5ad", "z.h5ad"), strict=True)
    ]
    serial.h5ad([*files[:2], ("zebra", files[2])], target, label="file")
    assert list(stored(target).obs["file"]) == ["x/data", "y/data", "zebra"]


def test_a_slash_in_a_name_is_replaced_and_reported(tmp_path, target):
    with h5py.File(file := save(sample(obs={"x": range(5)}), tmp_path / "a.h5ad"), "a") as h5:
        h5["obs"].move("x", "CD4/CD8")
        h5["obs"].attrs["column-order"] = ["CD4/CD8"]
    assert serial.h5ad([file], target).notes == ("obs['CD4/CD8'] is renamed 'CD4_CD8'.",)
    assert list(stored(target).obs["CD4_CD8"]) == list(range(5))


def test_no_key_leads_outside_the_target(tmp_path, target):
    serial.atlas([(0, sample(uns={"../../../out": 1, "..": {"zarr.json": 2}}))], target)
    assert stored(target).uns == {".._.._.._out": 1, "_..": {"_zarr.json": 2}}
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.slow
def test_a_filter_from_hdf5plugin_is_read(tmp_path, target):
    file = save(sample(rows=500), tmp_path / "a.h5ad", compression=hdf5plugin.FILTERS["zstd"])

    beam_io("h5ad", file, "--target", target)
    assert_identical(stored(target), read(file))


def test_zstd_is_read_where_netcdf4_has_put_its_own_filters_first(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("X", data=np.ones(2048), compression=hdf5plugin.FILTERS["zstd"])
    code = (
        "import sys, netCDF4, hdf5plugin, h5py; from beam_io.hdf5 import chunks;"
        "print(chunks.read(h5py.File(sys.argv[1])['X']).sum())"
    )
    assert float(subprocess.check_output([sys.executable, "-c", code, path])) == 2048


def test_what_cannot_be_carried_is_listed(target):
    first = sample(
        "a",
        obs={"day": pd.date_range("2000", periods=5)},
        uns={"same": 1, "seed": 1, "code": print},
    )
    first.raw, first.varm["pcs"] = first, np.ones((4, 2))
    notes = " ".join(
        serial.atlas([(0, first), (1, sample("b", uns={"same": 1, "seed": 2}))], target).notes
    )
    assert all(
        what in notes for what in ("obs['day']", "uns/code", "uns/seed", "varm/pcs", "Left out raw")
    )
    assert stored(target).uns == {"same": 1}


def test_a_handle_is_small_and_carries_its_edits(tmp_path, target, server):
    file = save(sample(rows=5000, obs={"n": range(5000)}), tmp_path / "a.h5ad")
    ((_, handle),) = serial.Pipeline().create([server.url(file)]) | OpenH5AD()
    assert handle.shape == (5000, 4)
    assert_same_frame(handle.obs, read(file).obs)
    assert_same_frame(handle.var, read(file).var)
    assert_identical(handle.to_memory(), read(file))
    assert len(pickle.dumps(handle)) < 2000

    handle.obs["even"] = handle.obs["n"] % 2 == 0
    serial.atlas([(0, serial.shuffled(handle))], target)
    assert stored(target).obs["even"].sum() == 2500


def test_user_code_may_filter_cells(tmp_path, target):
    def filtered(handle):
        return handle.to_memory()[handle.obs["n"] > 2] if handle.shape[0] == 5 else handle

    files = save_all(
        [sample("a", obs={"n": range(5)}), sample("b", 2, obs={"n": [0, 1]})], tmp_path
    )
    serial.h5ad(files, target, step=filtered)
    assert_concatenation(stored(target), concatenated(files)[3:])


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["csr", "csc", "dense"])
def test_a_large_matrix_is_read_in_bounded_bands(tmp_path, target, monkeypatch, layout):
    sizes, bands = [], Rows.bands

    def recorded(rows):
        for band in bands(rows):
            sizes.append(band.size)
            yield band

    monkeypatch.setattr(Rows, "bands", recorded)
    file = save(
        sample(rows=6000, genes=list(map(str, range(1000))), layout=layout), tmp_path / "a.h5ad"
    )
    serial.h5ad([file], target, chunk_rows=700, zarr_format=2)
    np.testing.assert_array_equal(dense(stored(target).X), dense(read(file).X))
    assert max(sizes) <= 2**20 < sum(sizes) / 3


def test_an_index_beyond_the_shape_is_refused(tmp_path, target):
    with h5py.File(file := save(sample(), tmp_path / "a.h5ad"), "a") as h5:
        h5["X/indices"][0] = 4
    with pytest.raises(BeamIOError, match=r"a\.h5ad has an index beyond its shape"):
        serial.h5ad([file], target)
    climate.assert_no_store(target)


def test_each_format_refuses_the_other(tmp_path, target):
    with pytest.raises(BeamIOError, match="is an h5ad file"):
        serial.netcdf([save(sample(), tmp_path / "a.h5ad")], target)
    with pytest.raises(BeamIOError, match="is not an h5ad file"):
        serial.h5ad(climate.series(tmp_path), target)


@pytest.mark.parametrize("layout", ["csr", slow("dense")])
def test_qc_equals_scanpy_reading_the_store_through_dask(tmp_path, target, layout):
    import scanpy

    samples = [sample(name, 230, list(map(str, range(30))), layout) for name in "abc"]
    serial.h5ad(save_all(samples, tmp_path), target, qc=True, chunk_rows=10, zarr_format=2)
    group = zarr.open_group(target)
    obs, var = (anndata.io.read_elem(group[name]) for name in ("obs", "var"))
    lazy = anndata.AnnData(
        anndata.experimental.read_elem_lazy(group["X"], chunks=(10, 30)), obs[[]], var[[]]
    )
    assert lazy.X.numblocks[0] > 64
    for ours, theirs in zip(
        (obs, var), scanpy.pp.calculate_qc_metrics(lazy, percent_top=None, log1p=False), strict=True
    ):
        pd.testing.assert_frame_equal(ours, theirs[list(ours)], check_dtype=False, rtol=1e-6)
        assert set(ours) == set(theirs)


def test_qc_takes_a_stored_zero_for_a_zero(target):
    matrix = scipy.sparse.csr_matrix(([0.0, 2, 0], [0, 1, 1], [0, 2, 3]), shape=(2, 4))
    serial.atlas([(0, sample(rows=2, X=matrix))], target, qc=True)
    assert list(stored(target).obs["n_genes_by_counts"]) == [1, 0]
    assert list(stored(target).var["n_cells_by_counts"]) == [0, 1, 0, 0]


@pytest.mark.parametrize("zarr_format", [3, slow(2)])
@pytest.mark.parametrize("layout", ["csr", "dense"])
def test_an_append_equals_one_job(tmp_path, target, zarr_format, layout):
    samples = [
        sample(
            "a",
            5,
            "ABCD",
            layout,
            obs={"kind": pd.Categorical(list("xxyyx"))},
            obsp={"near": scipy.sparse.eye(5, format="csr")},
        ),
        sample(
            "b", 3, "ABCD", layout, "i4", {"kind": pd.Categorical(list("yww")), "age": [1, 2, 3]}
        ),
        sample(
            "c",
            4,
            "DB",
            layout,
            obsm={"pca": np.ones((4, 2))},
            obsp={"near": scipy.sparse.eye(4, format="csr")},
        ),
    ]
    files = save_all(samples, tmp_path)
    options = {"zarr_format": zarr_format, "chunk_rows": 2}
    serial.h5ad(files[:1], target, label="file", qc=True, **options)
    for count, new in ((2, 1), (3, 1), (3, 0)):
        assert serial.h5ad(files[:count], target, if_exists="append").files == new
        assert verify(Location.of(target)).ok
    serial.h5ad(files, whole := tmp_path / "whole.zarr", label="file", qc=True, **options)
    found, expected = stored(target), stored(whole)
    assert_concatenation(found, expected)
    assert_same_frame(found.var, expected.var)
    np.testing.assert_array_equal(found.varm["measured"], expected.varm["measured"])


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (
            sample("b", genes="ABZ", dtype="i4", obs={"n": range(5)}),
            r"genes that the store's var lacks: .*s1.h5ad \(Z\)",
        ),
        (sample("b", dtype="i4"), "not nullable in the store"),
        (
            sample("b", X=scipy.sparse.csr_matrix(np.full((5, 4), 2.7)), obs={"n": range(5)}),
            "has the value 2.7",
        ),
    ],
)
def test_an_append_that_does_not_fit_leaves_the_store_whole(tmp_path, target, new, message):
    files = save_all([sample("a", dtype="i4", obs={"n": range(5)}), new], tmp_path)
    serial.h5ad(files[:1], target)
    with pytest.raises(BeamIOError, match=message):
        serial.h5ad(files, target, if_exists="append")
    assert_identical(stored(target), read(files[0]))
    assert verify(Location.of(target)).ok


def test_a_changed_sample_is_not_appended_in_silence(target):
    serial.atlas([("donor", sample("a")), (0, sample("b"))], target, index_unique="-")
    with pytest.raises(BeamIOError, match="The store has cells from donor"):
        serial.atlas([("donor", sample("a")[:3])], target, if_exists="append")
    changed = sample("b", var={"length": range(4)})[:3]
    with pytest.raises(BeamIOError, match="earlier version of the sample under key 0"):
        serial.atlas([(0, changed)], target, if_exists="append")
    result = serial.atlas([(0, changed)], target, if_exists="append", accept=["same-cells"])
    notes = " ".join(result.notes)
    assert "Warning: The store has an earlier version of the sample under key 0" in notes
    assert "keeps the store's var, not the new files' length" in notes


@pytest.mark.parametrize(
    "options", [{}, {"index_unique": "-", "shuffle": 1, "keep_cells": "n > 3"}]
)
def test_a_corrected_sample_under_an_integer_key_is_refused_until_a_rebuild(target, options):
    first, second = (sample(name, obs={"n": range(5)}) for name in "ab")
    serial.atlas([(0, first), (1, second)], target, **options)
    second.X = second.X * 2 + sample("noise").X
    with pytest.raises(BeamIOError, match=r"(?s)under key 1.*replace.*same-cells"):
        serial.atlas([(0, first), (1, second)], target, if_exists="append")
    serial.atlas([(0, first), (1, second)], target, if_exists="replace")
    np.testing.assert_array_equal(dense(stored(target).X)[5:], dense(second.X))


@pytest.mark.parametrize(
    ("pattern", "earlier"), [("{name}{n}", "a"), ("{n}", "a"), ("Cell_{n}", "a"), ("bead{n}", "ab")]
)
def test_new_samples_may_reuse_integer_keys_and_names_that_tell_nothing(target, pattern, earlier):
    samples = [sample(name) for name in (*earlier, "z")]
    for name, data in zip((*earlier, "z"), samples, strict=True):
        data.obs_names = [pattern.format(name=name, n=n) for n in range(5)]
    serial.atlas(list(enumerate(samples[:-1])), target, index_unique="-")
    serial.atlas([(0, samples[-1])], target, if_exists="append")
    np.testing.assert_array_equal(dense(stored(target).X), np.vstack([dense(s.X) for s in samples]))


def test_a_handle_refuses_a_change_that_it_cannot_carry(tmp_path):
    file = save(sample(), tmp_path / "a.h5ad")
    ((_, handle),) = serial.Pipeline().create([str(file)]) | OpenH5AD()
    with pytest.raises(BeamIOError, match=r"Call to_memory\(\)"):
        handle.X = np.ones(handle.shape)


@pytest.mark.parametrize("mistake", [lambda obs: obs["k"], lambda obs: obs[1:], lambda obs: None])
def test_a_mistake_on_a_handle_is_not_blamed_on_the_file(tmp_path, target, mistake):
    def step(handle):
        handle.obs = mistake(handle.obs)
        return handle

    with pytest.raises(
        InvalidArgument, match=r"obs of \S+ (must be a DataFrame|was given another)"
    ):
        serial.h5ad([save(sample(obs={"k": range(5)}), tmp_path / "a.h5ad")], target, step)


@pytest.mark.parametrize("first", [[True, False], [1.0, 0.5]])
def test_categories_of_different_number_types_keep_their_cells(target, first):
    samples = [sample(n, 2, obs={"k": pd.Categorical(v)}) for n, v in (("a", first), ("b", [0, 1]))]
    serial.atlas(list(enumerate(samples)), target)
    assert cells_of(stored(target).obs["k"]) == [*first, 0, 1]


def test_pandas_results_in_uns_keep_their_labels_or_are_listed(target):
    frame = pd.DataFrame({"a": ["x", "x", "y"], "b": [1, 2, 3], "c": 1})
    uns = {"counts": frame["a"].value_counts(), "sums": frame.groupby(["a", "b"]).sum()}
    notes = serial.atlas([(0, sample(uns=uns))], target).notes
    assert stored(target).uns["counts"]["count"].to_dict() == {"x": 2, "y": 1}
    assert "Left out uns/sums: it has an index of several levels." in notes


def test_a_moved_file_that_a_step_now_changes_is_not_stored_again(tmp_path, target):
    def loaded(folder, factor):
        for key, handle in serial.Pipeline().create(map(str, folder.iterdir())) | OpenH5AD():
            data = handle.to_memory()
            data.X = data.X * factor
            yield key, data

    files = save_all([sample("a")], tmp_path / "first")
    serial.atlas(list(loaded(tmp_path / "first", 1)), target)
    moved = shutil.copytree(tmp_path / "first", tmp_path / "second", copy_function=shutil.copy)
    with pytest.raises(BeamIOError, match="earlier version of the sample"):
        serial.atlas(list(loaded(moved, 2)), target, if_exists="append")
    np.testing.assert_array_equal(stored(target).X.toarray(), read(files[0]).X.toarray())
