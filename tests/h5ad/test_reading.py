"""Choosing what to read: Cell Ranger's matrices, x, drop, var_index, and indexing a handle."""

import warnings

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from beam_io import InvalidArgument, OpenH5AD, SchemaConflict, TooLarge, UnreadableFile
from beam_io.limits import LIMITS
from tests.support import serial, slow
from tests.support.cells import assert_identical, dense, read, sample, save, stored

MODES = pytest.mark.parametrize("materialize", ["staged", "memory"])


def opened(file, **options):
    ((_, value),) = serial.Pipeline().create([str(file)]) | OpenH5AD(**options)
    return value


def write(value, target, **options):
    return serial.atlas([(0, value)], target, **options)


def rich(layout="csr"):
    obs = {"n": range(6), "kind": pd.Categorical(list("xxxxxx"))}
    data = sample(
        "a", 6, "ABCD", layout, obs=obs, var={"id": list("abcd")}, uns={"a": {"b": 1, "c": 2}}
    )
    data.layers.update(counts=data.X * 2, scaled=dense(data.X) / 2)
    data.obsm = {"pca": np.arange(12.0).reshape(6, 2), "table": data.obs[["n"]]}
    data.obsp = {"near": sample("p", 6, "123456").X, "dense": np.arange(36).reshape(6, 6)}
    data.varm = {"pcs": np.arange(8.0).reshape(4, 2), "table": data.var[["id"]]}
    data.varp = {"near": sample("v", 4).X}
    data.raw = sample("r", 6, "ABCDEF", var={"id": list("abcdef")}, varm={"own": np.eye(6)})
    return data


def cell_ranger(path, groups, **features):
    counts = sample(rows=5, genes="ABC", dtype="i4").X
    with h5py.File(path, "w") as h5:
        for name in groups:
            arrays = {"data": counts.data, "indices": counts.indices, "indptr": counts.indptr}
            arrays |= {"shape": [3, 5], "barcodes": np.array([f"AC{i}-1" for i in range(5)], "S")}
            for key, values in (arrays | features).items():
                values = np.array(list(values), "S") if isinstance(values, str) else values
                h5.create_dataset(f"{name}/{key}", data=values, compression="gzip", shuffle=True)
    return path


V2 = {"genes": "123", "gene_names": "ABC"}
V3 = {"id": "123", "name": "ABC", "feature_type": "GGP", "genome": "hhm", "_all_tag_keys": "g"}
V3 = {f"features/{key}": value for key, value in V3.items()}
PROBES = V3 | {"features/gene_id": "778", "filtered_barcodes": [1, 0, 1, 1, 0]}


@pytest.mark.parametrize(("group", "features"), [("hg19", V2), ("matrix", V3), ("matrix", PROBES)])
def test_a_cell_ranger_matrix_equals_scanpys(tmp_path, target, group, features):
    import scanpy

    file = cell_ranger(tmp_path / "filtered.h5", [group], **features)
    expected = scanpy.read_10x_h5(file, gex_only=False)
    assert not write(opened(file), target).notes
    assert_identical(stored(target), expected)
    assert_identical(opened(file, materialize="memory"), expected)


def test_a_cell_ranger_file_of_several_genomes_is_refused(tmp_path):
    with pytest.raises(UnreadableFile, match="several genomes: hg19, mm10"):
        opened(cell_ranger(tmp_path / "filtered.h5", ["hg19", "mm10"], **V2)).to_memory()


def damaged(file, *paths):
    with h5py.File(file, "a") as h5:
        for path in paths:
            del h5[path]
            h5[path] = h5py.SoftLink("/gone")
    return file


@MODES
def test_raw_becomes_x_and_what_is_left_out_is_never_read(tmp_path, target, materialize):
    data = read(file := save(rich(), tmp_path / "a.h5ad"))
    damaged(file, "X", "layers/counts", "obs/kind", "obsp/near", "var/id")
    drop = ["obsp", "obs/kind", "uns/a/b", "layers/scaled", "obsm/typo"]
    notes = write(opened(file, materialize=materialize, x="raw", drop=drop), target).notes
    expected = data.raw.to_adata()
    del expected.obsp, expected.obs["kind"], expected.uns["a"]["b"]
    assert_identical(stored(target), expected)
    assert [note.split(",")[0] for note in notes] == [
        *(f"Left out {p}" for p in ("layers/counts", "varm/pcs", "varm/table", "varp/near")),
        "drop names 'obsm/typo'",
    ]


@MODES
def test_a_layer_becomes_x_and_a_column_names_the_genes(tmp_path, target, materialize):
    file = save(data := rich(), tmp_path / "a.h5ad")
    options = {"x": "layers/counts", "drop": "layers", "var_index": "id"}
    assert not write(opened(file, materialize=materialize, **options), target).notes
    atlas = stored(target)
    np.testing.assert_array_equal(dense(atlas.X), dense(data.layers["counts"]))
    assert not set(atlas.layers) - {None}
    assert atlas.var["former_name"].to_dict() == dict(zip("abcd", "ABCD", strict=True))
    assert list(atlas.raw.var_names) == list("abcdef")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": "counts"}, InvalidArgument, "layers/NAME"),
        ({"drop": "layer/scaled"}, InvalidArgument, "Did you mean 'layers'"),
        ({"x": "layers/count"}, SchemaConflict, "a.h5ad has no such .* layers/counts"),
        ({"var_index": "ID"}, SchemaConflict, "Did you mean 'id'"),
    ],
)
def test_a_choice_that_does_not_fit_is_refused(tmp_path, options, error, message):
    with pytest.raises(error, match=message):
        opened(save(rich(), tmp_path / "a.h5ad"), **options).to_memory()


def test_a_file_that_is_read_another_way_is_not_taken_for_the_same(tmp_path, target):
    data = sample(layers={"a": np.ones((5, 4)), "b": np.zeros((5, 4))})
    file = save(data, tmp_path / "a.h5ad")
    write(opened(file, x="layers/a", drop="layers"), target)
    assert write(opened(file, x="layers/a", drop="layers"), target, if_exists="append").files == 0
    with pytest.raises(SchemaConflict, match="read another way"):
        write(opened(file, x="layers/b", drop="layers"), target, if_exists="append")


@pytest.mark.parametrize(
    ("layout", "index"),
    [
        ("csr", np.array([1, 0, 1, 1, 0, 1], bool)),
        slow("csr", ([5, -6, 2], ["D", "A"])),
        ("csc", (slice(None, None, -2), [True, False, True, True])),
        ("dense", (["a4", "a1"], slice("B", "C"))),
        slow("dense", (slice(None), 2)),
    ],
)
def test_an_indexed_handle_equals_the_indexed_anndata(tmp_path, target, server, layout, index):
    expected = read(file := save(rich(layout), tmp_path / "a.h5ad"))[index].copy()
    part = serial.shuffled(opened(server.url(file))[index])
    assert part.shape == expected.shape
    assert list(part.obs_names) == list(expected.obs_names)
    write(part, target)
    assert_identical(stored(target), expected)
    write(part.to_memory(), target, if_exists="replace")
    assert_identical(stored(target), expected)


def test_changes_and_selections_follow_each_other(tmp_path, target):
    def step(data):
        data.obs["twice"] = data.obs["n"] * 2
        data = data[data.obs["n"] > 1, 1:]
        data.var = data.var.assign(place=range(3))
        return data[::-1, [2, 0]]

    file = save(rich(), tmp_path / "a.h5ad")
    nothing = opened(save(sample("b"), tmp_path / "b.h5ad"))[[]]
    write(step(opened(file)), target)
    with warnings.catch_warnings(action="ignore"):
        assert_identical(stored(target), step(read(file)).copy())
    assert nothing.to_memory().shape == (0, 4)
    write(nothing, target, if_exists="replace")
    assert stored(target).shape == (0, 4)


def test_only_the_selected_part_is_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr(LIMITS, "element_bytes", 100_000)
    matrix = scipy.sparse.csr_matrix(np.ones((500, 100)))
    handle = opened(
        save(sample(rows=500, genes=[*map(str, range(100))], X=matrix), tmp_path / "a.h5")
    )
    with pytest.raises(TooLarge):
        handle.to_memory()
    assert handle[::50].to_memory().X.sum() == 1000


@pytest.mark.parametrize(
    "index", [[True, False], 9, ["a0", "nope"], 1.5, pd.array([True, None] * 3), (0, 0, 0)]
)
def test_an_index_that_does_not_fit_is_refused(tmp_path, index):
    with pytest.raises(InvalidArgument, match=r"Cannot select cells of \S+a.h5ad|3 indexes"):
        opened(save(sample(rows=6), tmp_path / "a.h5ad"))[index]


def test_reordered_rows_are_refused(tmp_path, target):
    handle = opened(save(rich(), tmp_path / "a.h5ad"))
    with pytest.raises(InvalidArgument, match=r"var of \S+ was reordered"):
        handle.var = handle.var[::-1]
    with pytest.raises(InvalidArgument, match="the mask has them in another order"):
        handle[(handle.obs["n"] > 2)[::-1]]
    with warnings.catch_warnings(action="ignore"):
        handle.obs.sort_values("n", ascending=False, inplace=True)
    with pytest.raises(InvalidArgument, match=r"obs of \S+ was reordered"):
        write(handle, target)


def test_gene_names_can_be_made_unique(tmp_path, target):
    with warnings.catch_warnings(action="ignore"):
        data = sample(genes="AABA")
        data.raw = data
    handle = opened(save(data, tmp_path / "a.h5ad"))
    handle.var_names_make_unique()
    write(handle, target)
    atlas = stored(target)
    assert list(atlas.var_names) == list(atlas.raw.var_names) == ["A", "A-1", "B", "A-2"]
