"""Metrics, filters and the shuffle, against scanpy and anndata in memory."""

import collections
import warnings

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats
import zarr

from beam_io import BeamIOError, InvalidArgument, OpenH5AD, SchemaConflict, WriteToAnnDataZarr
from beam_io.engine.permutation import Permutation
from beam_io.h5ad.combine import arrays
from beam_io.limits import LIMITS
from beam_io.storage.folder import open_folder
from beam_io.storage.location import Location
from beam_io.targets.stored import Published
from beam_io.targets.verify import verify
from beam_io.transforms.steps import all_items
from tests.support import serial, slow
from tests.support.cells import (
    LAYOUTS,
    assert_concatenation,
    assert_identical,
    assert_same_frame,
    cells_of,
    concatenated,
    dense,
    read,
    sample,
    save_all,
    stored,
)

GENES = ["MT-1", "MT-2", *"ABCDEFGHIJ"]
EXPRESSIONS = (
    "n_genes_by_counts >= 3",
    "total_counts > 2 and age < 7",
    "kind in ['x', 'z'] or `is ok`",
    "pct_counts_mt < 40 and not kind.str.startswith('y')",
)


@pytest.fixture
def small_parts(monkeypatch):
    """Several bands, topics, slabs and tasks for a few dozen cells."""
    monkeypatch.setattr(LIMITS, "screened_cells", 9)
    monkeypatch.setattr(LIMITS, "counted_elements", 7)
    monkeypatch.setattr(LIMITS, "band_elements", 12)
    monkeypatch.setattr(LIMITS, "column_chunk_cells", 16)
    monkeypatch.setattr(LIMITS, "matrix_shard_bytes", 256)
    monkeypatch.setattr(LIMITS, "slab_bytes", 512)
    monkeypatch.setattr(LIMITS, "tile_bytes", 1)


def random_samples(random):
    layouts = [["csr"], ["dense"], list(LAYOUTS)][random.integers(3)]
    alike, pairwise, rates = random.random() < 0.3, random.random() < 0.5, random.random(12) ** 3
    for name in "abc"[: random.integers(1, 4)]:
        n = random.integers(6, 25)
        at = (
            np.arange(12)
            if alike
            else np.r_[0, 1 + random.permutation(11)[: random.integers(8, 12)]]
        )

        def counts(n=n, at=at):
            return LAYOUTS[random.choice(layouts)](
                random.poisson(3 * rates[at], (n, len(at))).astype("f4")
            )

        obs = {
            "age": random.integers(0, 10, n),
            "kind": pd.Categorical(random.choice(list("xyz"), n)),
            "is ok": random.random(n) < 0.3,
        }
        data = sample(name, n, np.array(GENES)[at], obs=obs, X=counts(), layers={"l": counts()})
        data.obsm = {"pca": random.random((n, 2)), "f": data.obs[["age"]], "s": counts(at=range(3))}
        if pairwise:
            data.obsp["near"] = scipy.sparse.csr_matrix(random.poisson(0.2, (n, n)))
        data.raw = sample(name, n, "PQR")
        yield data


def random_options(random):
    choices = {
        "join": "inner",
        "qc": True,
        "percent_top": [1, 3],
        "keep_cells": EXPRESSIONS[random.integers(4)],
        "min_cells": random.integers(1, 6),
        "genes": [*random.permutation(GENES)[:9], "none"],
        "shuffle": random.integers(100),
        "chunk_rows": 3,
        "zarr_format": 2,
        "materialize": "memory",
    }
    rarely = {"join", "percent_top", "genes", "zarr_format", "materialize"}
    options = {k: v for k, v in choices.items() if random.random() < (0.25 if k in rarely else 0.6)}
    return options | ({"qc_vars": {"mt": "^MT-"}} if "mt" in options.get("keep_cells", "") else {})


def in_memory(samples, join="outer", genes=None, shuffle=None, **options):
    import scanpy

    more = bool(options.get("qc_vars") or options.get("percent_top"))
    samples = [data.copy() for data in samples]
    for data in samples:
        data.X, data.layers["l"] = map(scipy.sparse.csr_matrix, (data.X, data.layers["l"]))
    atlas = anndata.concat(samples, join="outer", pairwise=True)
    atlas.X = dense(atlas.X)  # For sparse values, scanpy first compiles code for a minute.
    for name, pattern in options.get("qc_vars", {}).items():
        atlas.var[name] = atlas.var_names.str.contains(pattern)

    def measure(data):
        top, groups = options.get("percent_top"), list(options.get("qc_vars", ()))
        return scanpy.pp.calculate_qc_metrics(data, qc_vars=groups, percent_top=top, log1p=more)

    cells = measure(atlas)[0]
    if join == "inner" and not genes:
        atlas = atlas[:, anndata.concat(samples, join="inner").var_names].copy()
    if "keep_cells" in options:
        keep = atlas.obs.join(cells).eval(options["keep_cells"], engine="python")
        atlas, cells = atlas[keep.to_numpy(bool)].copy(), cells[keep.to_numpy(bool)]
    if genes:
        take = (atlas.var_names.to_numpy()[:, None] == np.array(genes)).astype("f4")
        x, layer = (dense(m @ take) for m in (atlas.X, atlas.layers["l"]))
        var = atlas.var.reindex(genes, fill_value=False)
        slots = {"obsm": atlas.obsm, "obsp": atlas.obsp, "raw": atlas.raw.to_adata()}
        atlas = anndata.AnnData(x, atlas.obs, var, layers={"l": layer}, **slots)
    if "min_cells" in options:
        scanpy.pp.filter_genes(atlas, min_cells=options["min_cells"])
    if options.get("qc") or more:
        atlas.obs = atlas.obs.join(cells)
        atlas.uns["genes"] = scanpy.pp.calculate_qc_metrics(atlas, percent_top=None, log1p=more)[1]
    if shuffle is not None:
        atlas = atlas[np.random.RandomState(shuffle).permutation(len(atlas)).argsort()].copy()
    return atlas


@pytest.mark.parametrize("seed", [*range(6), *(slow(n) for n in range(6, 80))])
def test_the_store_equals_scanpy_in_memory(tmp_path, target, small_parts, seed):
    random = np.random.default_rng(seed)
    samples, options = list(random_samples(random)), random_options(random)
    files = save_all(samples, tmp_path)
    try:
        serial.h5ad(files, target, **options)
    except SchemaConflict as error:
        assert "keeps none" in str(error)
        relaxed = {name: value for name, value in options.items() if name != "min_cells"}
        with warnings.catch_warnings(action="ignore"):
            left = in_memory(samples, **relaxed)
        assert (dense(left.X) > 0).sum(axis=0).max() < options.get("min_cells", 1)
        return
    with warnings.catch_warnings(action="ignore"):
        found, expected = stored(target), in_memory(samples, **options)

    assert list(found.var_names) == list(expected.var_names)
    assert list(found.obs) == list(expected.obs)
    assert_same_frame(found.obs.iloc[:, :3], expected.obs.iloc[:, :3], types=False)
    np.testing.assert_allclose(
        found.obs.iloc[:, 3:].to_numpy(float), expected.obs.iloc[:, 3:].to_numpy(float), 1e-5
    )
    genes = expected.uns.get("genes", expected.var[[]])
    assert list(found.var) == [*options.get("qc_vars", ()), *genes]
    np.testing.assert_allclose(
        found.var[list(genes)].to_numpy(float), genes.to_numpy(float), 1e-5, 1e-9
    )
    for ours, theirs in ((found.X, expected.X), (found.layers["l"], expected.layers["l"])):
        # Only a join leaves NaN in a dense matrix, where a file lacks a gene.
        ours = dense(ours) if "genes" in options else np.nan_to_num(dense(ours))
        np.testing.assert_array_equal(ours, dense(theirs))
    np.testing.assert_array_equal(dense(found.raw.X), dense(expected.raw.X))
    assert_same_frame(found.obsm.pop("f"), expected.obsm.pop("f"))
    for slot in ("obsm", "obsp"):
        assert set(getattr(found, slot)) == set(getattr(expected, slot))
        for name, values in getattr(expected, slot).items():
            np.testing.assert_array_equal(dense(getattr(found, slot)[name]), dense(values))
    owners = [set(data.var_names) for data in samples]
    measured = np.array([[gene in own for own in owners] for gene in found.var_names])
    np.testing.assert_array_equal(found.varm.get("measured", measured | True), measured)


@pytest.mark.parametrize("materialize", ["staged", "memory"])
@pytest.mark.parametrize("options", [{"min_cells": 1}, {"genes": list("DAC")}])
def test_every_element_of_one_file_follows(tmp_path, target, materialize, options):
    random, x = np.random.default_rng(0), scipy.sparse.csr_matrix(np.ones((6, 1)) * [1, 0, 2, 3])
    data = sample(rows=6, X=x, obs={"n": range(6)}, var={"k": pd.Categorical(list("uvwu"))})
    data.obsp["dense"], data.uns["same"] = random.random((6, 6)), np.arange(4)
    data.varm = {"wide": random.random((4, 2000)), "frame": data.var, "sparse": x.T.tocsr()}
    data.varp = {"dense": random.random((4, 4)), "sparse": (x.T @ x).tocsr()}
    (file,) = save_all([data], tmp_path)
    serial.h5ad([file], target, keep_cells="n != 2", shuffle=1, materialize=materialize, **options)
    found = stored(target)
    assert sorted(found.obs["n"]) == [0, 1, 3, 4, 5] != list(found.obs["n"])
    with anndata.settings.override(remove_unused_categories=False):
        expected = read(file)[found.obs_names, options.get("genes", list("ACD"))].copy()
    assert_identical(found, expected)


def test_what_some_files_lack_follows_too(target):
    first = sample("a", obs={"age": range(5)}, obsm={"pca": np.ones((5, 2))})
    first.layers["l"] = first.X
    elements = [("a", first), ("b", sample("b", X=0 * first.X)), ("c", sample("c", 0))]
    keep = "age >= 3 or (file == 'b' and index != 'b0')"
    options = {"label": "file", "shuffle": 0, "qc": True, "accept": "missing-column"}
    serial.atlas(elements, target, keep_cells=keep, **options)
    found = stored(target)[["a3", "a4", "b1", "b2", "b3", "b4"]]
    assert stored(target).n_obs == 6
    assert cells_of(found.obs["age"]) == [3, 4, *[None] * 4]
    expected = np.vstack([dense(first.X)[3:], np.zeros((4, 4))])
    np.testing.assert_array_equal(dense(found.layers["l"]), expected)
    np.testing.assert_array_equal(found.obs["total_counts"], expected.sum(axis=1))
    assert np.isnan(found.obsm["pca"][:, 0]).tolist() == [False] * 2 + [True] * 4


def test_min_cells_counts_values_above_zero_across_files(target):
    x = scipy.sparse.csr_matrix(([1.0, 0, -1, 1], [0, 1, 2, 3], [0, 4]), shape=(1, 4))
    samples = [sample("a", 1, X=x), sample("b", 1, "ABCE", X=x)]
    notes = serial.atlas(list(enumerate(samples)), target, min_cells=2).notes
    assert stored(target).to_df().to_dict("list") == {"A": [1, 1]}
    assert "min_cells=2 keeps 1 of 5 genes." in notes


def test_every_order_is_as_likely():
    orders = collections.Counter(tuple(Permutation(seed, 4).ranks) for seed in range(1200))
    assert len(orders) == 24
    assert scipy.stats.chisquare(list(orders.values())).pvalue > 0.01


def test_a_shuffle_resumes_with_the_slabs_that_it_has(tmp_path, target, small_parts):
    elements = [(name, sample(name, 40, obs={"n": range(40)})) for name in "ab"]
    options = {"shuffle": 3, "qc": True, "chunk_rows": 4}
    serial.atlas(elements, whole := tmp_path / "whole.zarr", shuffle=3, qc=True)
    writer = WriteToAnnDataZarr(target, **options)
    job = serial.Run(serial.Pipeline().create(elements), writer).write_first().job
    with pytest.raises(BeamIOError, match=r"cannot be resumed: .*shuffle"):
        serial.atlas(elements, target, if_exists="resume", **options | {"shuffle": 4})
    slabs = sorted(tmp_path.glob("out/*.scratch/*/*/slab-*"))
    assert len(slabs) > len(job.plan.routes)
    slabs[0].unlink()
    (note,) = serial.atlas(elements, target, if_exists="resume", **options).notes
    assert note.startswith(f"Resumed: {len(list(job.plan.tasks(1))) - 1} of")
    assert_identical(stored(target), stored(whole))


def test_a_shuffled_store_is_laid_out_for_minibatches(target):
    x = scipy.sparse.csr_matrix(np.ones((300, 500), "f4"))
    serial.atlas([(0, sample(rows=300, genes=list(map(str, range(500))), X=x))], target, shuffle=0)
    data = zarr.open_group(target)["X/data"]
    assert data.chunks == (arrays.SHUFFLED_CHUNK_ROWS * 500,) < data.shards
    assert "lz4" in str(data.compressors[0].cname)


def state_of(target):
    return Published.open(open_folder(Location.of(target))).state


def test_the_cells_kept_are_told_by_file(tmp_path, target):
    elements = [(f"s{i}", sample(f"s{i}_", 4, obs={"n": np.arange(4) + i})) for i in range(22)]
    notes = serial.atlas(elements[:3], target, keep_cells="n >= 4").notes
    assert notes == (
        "keep_cells keeps 3 of 12 cells. By file: s0 0 of 4; s1 1 of 4; s2 2 of 4.",
        "Warning: keep_cells keeps no cell of s0.",
    )
    counts = [(own.cells_read, own.cells_kept) for own in state_of(target).samples]
    assert counts == [(4, 0), (4, 1), (4, 2)]
    (note, _) = serial.atlas(elements, tmp_path / "all.zarr", keep_cells="n < 21").notes
    assert "The 20 that lose the largest share: s21 0 of 4; s20 1 of 4;" in note


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"keep_cells": "agee > 1"},
            "uses 'agee', .* Did you mean 'age'.*n_genes_by_counts, .*age",
        ),
        ({"keep_cells": "pct_counts_mt < 5"}, "(?s)uses 'pct_counts_mt'.*qc_vars"),
        ({"keep_cells": "age > 99"}, "keeps none of 5 cells"),
        ({"keep_cells": "age > age.median()"}, "cannot use 'age.median'"),
        ({"keep_cells": "age in age"}, "cannot use"),
        ({"keep_cells": "age = 3"}, "is no expression"),
        ({"keep_cells": ""}, "is no expression"),
        ({"keep_cells": "age + 1"}, "is not true or false"),
        ({"keep_cells": "True"}, "is not true or false"),
        ({"keep_cells": "age > 'x'"}, "does not fit its columns"),
        ({"keep_cells": "age != '3'"}, "'age' holds values like"),
        ({"keep_cells": "index != 3"}, "(?s)'index' holds text.*Put 3 in quotes"),
        ({"keep_cells": "`index` not in [3, 4]"}, "Put 3 in quotes"),
        ({"keep_cells": "~index.isin([3])"}, "Put 3 in quotes"),
        ({"keep_cells": "percent.mt < 5"}, "in backticks: `percent.mt`"),
        ({"keep_cells": "age > 1 / 0"}, "division by zero"),
        ({"min_cells": 6}, "keeps none of 4 genes"),
        ({"min_cells": 0}, "at least 1"),
        ({"genes": ["a", "b"]}, "No file has any of genes"),
        ({"genes": ["A", "A"]}, "lists A twice"),
        ({"genes": []}, "at least one"),
        ({"qc_vars": {"mt": "("}}, "not a regular expression"),
        ({"qc_vars": ["mt"]}, "must map names"),
        ({"qc_vars": {"../x": "A"}}, "not a name"),
        ({"percent_top": [0]}, "at least 1"),
        ({"shuffle": True}, "must be a seed"),
        ({"shuffle": -1}, "must be a seed"),
        ({"new_genes": "ad"}, "Did you mean 'add'"),
    ],
)
def test_what_cannot_work_is_refused_before_any_write(target, options, message):
    with pytest.raises(BeamIOError, match=message):
        serial.atlas([(0, sample(obs={"age": range(5)}))], target, **options)
    assert not target.parent.exists()


def test_a_pattern_that_matches_no_gene_is_a_warning(target):
    (note,) = serial.atlas([("a", sample("a"))], target, qc_vars={"mt": "^MT-", "w": "^A"}).notes
    assert note.startswith("Warning: The pattern '^MT-' matches no gene of a")


@pytest.mark.parametrize(
    "data", [b"C\nA", b'\xef\xbb\xbf"C",,\r\n\r\n A \r\n,,\r\n', "# mine\rC\rA\r".encode("utf-16")]
)
def test_a_file_of_genes_is_read_as_people_save_it(tmp_path, target, data):
    (file := tmp_path / "genes.txt").write_bytes(data)
    assert not serial.atlas([(0, sample())], target, genes=file).notes
    assert list(stored(target).var_names) == ["C", "A"]
    file.write_text("ENSG1\tC\n")
    with pytest.raises(InvalidArgument, match="several columns"):
        WriteToAnnDataZarr(target, genes=str(file))


def ones(name, counts, genes, **more):
    """Each gene is in as many of five cells as `counts` says."""
    x = scipy.sparse.csr_matrix((np.arange(5)[:, None] < np.array(counts)).astype("f4"))
    return name, sample(name, 5, genes, X=x, **more)


@pytest.mark.parametrize("zarr_format", [3, slow(2)])
def test_an_append_adds_genes_but_not_those_that_were_dropped(target, zarr_format):
    def var(genes):
        return {
            "symbol": list(genes.lower()),
            "k": pd.Categorical(list(genes)),
            "n": range(len(genes)),
        }

    options = {"qc_vars": {"z": "Z|A"}, "min_cells": 2, "keep_cells": "total_counts > 0"}
    first = [ones("a", [4, 1, 3], "ABC", var=var("ABC")), ones("b", [2], "A", var=var("A"))]
    serial.atlas(first, target, zarr_format=zarr_format, **options)
    new = [ones("c", [3, 3, 1, 2], "BZYA", var=var("BZYA"))]
    with pytest.raises(SchemaConflict, match=r"(?s)lacks: c \(Y, Z\).*new_genes"):
        serial.atlas(new, target, if_exists="append")
    serial.atlas(new, target, if_exists="append", new_genes="add")
    serial.atlas([ones("d", [1, 1, 1], "YBZ")], target, if_exists="append")
    serial.atlas([ones("e", [1, 1], "CW")], target, if_exists="append", new_genes="drop")
    found = stored(target)
    assert found.var[["symbol", "k", "n", "z", "n_cells_by_counts"]].to_dict("split") == {
        "index": list("ACZ"),
        "columns": ["symbol", "k", "n", "z", "n_cells_by_counts"],
        "data": [["a", "A", 0, True, 8], ["c", "C", 2, False, 4], ["z", "Z", 1, True, 4]],
    }
    assert dense(found.X).sum(axis=0).tolist() == [8, 4, 4]
    assert list(found.obs["total_counts"]) == [3, 2, 2, 1, 1, 1, 4, 3, 2, 3, 2]
    assert found.varm["measured"].T.astype(int).tolist() == [
        [1, 1, 0],
        [1, 0, 0],
        [1, 0, 1],
        [0, 0, 1],
        [0, 1, 0],
    ]
    assert [own.cells_kept for own in state_of(target).samples] == [4, 2, 3, 1, 1]
    assert verify(Location.of(target)).ok


@pytest.mark.parametrize("options", [{"genes": ["B", "A"]}, {"join": "inner"}])
def test_genes_that_a_list_or_a_join_dropped_are_not_new(target, options):
    serial.atlas([ones("a", [1, 2, 3], "BAC"), ones("b", [1, 1], "AB")], target, **options)
    serial.atlas([ones("c", [5, 4], "CA")], target, if_exists="append")
    assert stored(target).to_df().sum().to_dict() == {"B": 2, "A": 7}


@pytest.mark.parametrize(
    ("first", "options", "message"),
    [
        (sample(layout="dense"), {"new_genes": "add"}, "cannot be added .*: X"),
        (
            sample(varm={"pcs": np.ones((4, 2))}),
            {"new_genes": "add"},
            "cannot be added .*: varm/pcs",
        ),
        (sample(var={"n": range(4)}), {"new_genes": "add"}, r"lack values for var\['n'\]"),
        (sample(), {"shuffle": 0}, "has shuffle=None, not 0"),
        (sample(), {"min_cells": 2}, "has min_cells=None, not 2"),
    ],
)
def test_an_append_refuses_what_the_store_cannot_follow(target, first, options, message):
    serial.atlas([("a", first)], target)
    with pytest.raises(SchemaConflict, match=message):
        serial.atlas([("b", sample("b", genes="AZ"))], target, if_exists="append", **options)


def test_plain_text_extends_a_categorical_column(target):
    first = sample(rows=2, obs={"kind": pd.Categorical(["y", "x"])})
    serial.atlas([("a", first)], target, keep_cells="kind != 'bad'")
    new = sample("b", 4, obs={"kind": ["new", "bad", None, "x"]})
    serial.atlas([("b", new)], target, if_exists="append")
    kind = stored(target).obs["kind"]
    assert (cells_of(kind), list(kind.cat.categories)) == (
        ["y", "x", "new", None, "x"],
        ["x", "y", "new"],
    )


@pytest.mark.parametrize("layout", ["csr", "dense"])
def test_an_append_shuffles_its_own_cells_after_the_stores(tmp_path, target, small_parts, layout):
    near = scipy.sparse.eye(30, k=1, format="csr")
    old = sample("a", 21, layout=layout)
    new = sample(
        "b", 30, layout=layout, obs={"n": range(30)}, obsp={"near": near}, obsm={"p": np.eye(30)}
    )
    serial.atlas([("a", old)], target, shuffle=0, chunk_rows=2)
    before = stored(target)
    (note,) = (
        n for n in serial.atlas([("b", new)], target, if_exists="append").notes if "shuffled" in n
    )
    assert note.startswith("Warning: The new cells are shuffled among themselves")
    found, expected = stored(target), new[np.random.RandomState(0).permutation(30).argsort()]
    assert list(found.obs_names) == [*before.obs_names, *expected.obs_names]
    assert cells_of(found.obs["n"]) == [*[None] * 21, *expected.obs["n"]]
    np.testing.assert_array_equal(dense(found.X), np.vstack([dense(before.X), dense(expected.X)]))
    np.testing.assert_array_equal(dense(found[21:].obsp["near"]), dense(expected.obsp["near"]))
    np.testing.assert_array_equal(found.obsm["p"][21:], expected.obsm["p"])


def test_only_the_matrices_of_a_remote_file_are_left_for_the_writers(tmp_path, target, server):
    samples = [sample(name, obs={"n": range(5)}, obsm={"pca": np.eye(5)}) for name in "ab"]
    files = save_all(samples, tmp_path)
    opened = serial.Pipeline().create(server.urls(files)) | OpenH5AD()
    run = serial.Run(opened, WriteToAnnDataZarr(target))
    pieces = [assigned.piece for assigned in all_items(run.steps["Place"].first)]
    assert {piece.path for piece in pieces if piece.values.sources} == {"X/data"}
    run.finish()
    assert_concatenation(stored(target), concatenated(files))
