"""AnnData stores as sources. The reference is `anndata.read_zarr` of the source."""

import shutil

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import zarr

from beam_io import DamagedStore, TargetConflict, UnreadableFile
from beam_io.limits import LIMITS
from beam_io.stores.nodes import Array
from tests.support import cells, climate, serial, slow, stores
from tests.support.cells import assert_identical, sample, stored
from tests.support.command import beam_io as command

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def rich(layout):
    obs = {
        "type": pd.Categorical(["B", None, "T", "B", "T"], ["T", "B"], ordered=True),
        "age": pd.array([1, None, 3, 4, 5], "Int64"),
        "note": np.array(["a", "ü", "c", "d", "e"], object),
        ".id": np.arange(5) > 2,
    }
    data = sample(layout=layout, obs=obs, var={"length": np.arange(4.0)})
    data.raw = sample("a", genes="ABCDEF")
    data.layers["counts"] = scipy.sparse.csr_matrix(data.X) * 2
    data.obsm = {"X_pca": np.ones((5, 2)), "table": pd.DataFrame({"x": range(5)}, data.obs_names)}
    data.varm["PCs"], data.obsp["near"] = np.ones((4, 2)), scipy.sparse.eye(5, format="csr")
    data.uns = {
        "name": "atlas",
        "params": {"k": 15, "colours": np.array(["red", "blue"], object)},
        "large": np.arange(5000.0),
        "ranks": np.rec.fromarrays([[1.0, 2.0], ["x", "yy"]], names="score,gene"),
        "frame": pd.DataFrame({"a": [1, 2]}, ["p", "q"]),
    }
    return data


@pytest.mark.parametrize(
    ("layout", "zarr_format"), [("csr", 3), slow("csc", 2), slow("dense", 3), slow("csr", 2)]
)
def test_every_element_of_anndata_s_store_is_kept(tmp_path, target, layout, zarr_format):
    source = stores.save_cells(rich(layout), tmp_path / "in.zarr", zarr_format)
    serial.h5ad([source], target)
    expected = stored(source)
    expected.uns["params"]["colours"] = expected.uns["params"]["colours"].astype(object)
    assert_identical(stored(target), expected)


@pytest.mark.parametrize("options", [{}, {"zarr_format": 2}, {"icechunk": True}])
@pytest.mark.slow
def test_every_element_of_our_own_store_is_kept(tmp_path, target, options):
    file = cells.save(rich("csr"), tmp_path / "in.h5ad")
    serial.h5ad([file], source := tmp_path / "in.zarr", **options)
    serial.h5ad([source], target, materialize="memory" if options else "staged")
    assert_identical(stored(target), cells.read(file))


@pytest.mark.parametrize("zarr_format", [3, 2])
@pytest.mark.slow
def test_empty_elements_and_pandas_strings_come_over_http(tmp_path, target, server, zarr_format):
    data = sample(obs={"note": pd.array(["a", "b", "c", "d", "e"], "string")})
    data.obs_names = data.obs_names.astype("string")
    data.layers["none"], data.obsm["flat"] = scipy.sparse.csr_matrix((5, 4)), np.ones((5, 0))
    source = stores.save_cells(data, tmp_path / "in.zarr", zarr_format)
    serial.h5ad([server.url(source)], target)
    assert_identical(stored(target), stored(source))
    assert serial.h5ad([server.url(source)], target, if_exists="append").files == 0


@pytest.fixture
def atlas(tmp_path):
    """A store of three samples in many shards, whose files are gone."""
    files = cells.save_all([sample(name, 40, "ABCDEFGH") for name in "abc"], tmp_path / "files")
    with LIMITS.using(matrix_shard_bytes=400, column_chunk_cells=50):
        serial.h5ad(files, tmp_path / "atlas.zarr", label="sample")
    shutil.rmtree(tmp_path / "files")
    return tmp_path / "atlas.zarr"


def test_a_sample_is_dropped_and_the_rest_is_filtered_and_shuffled(atlas, target):
    before = stored(atlas)
    keep = "sample != 's1' and total_counts > 4"
    with LIMITS.using(screened_cells=32, band_elements=50):
        serial.h5ad([atlas], target, keep_cells=keep, shuffle=1)
    expected = before[(before.obs["sample"] != "s1") & (np.ravel(before.X.sum(axis=1)) > 4)]
    found = stored(target)
    assert sorted(found.obs_names) == sorted(expected.obs_names)
    assert list(found.obs_names) != list(expected.obs_names)
    found = found[expected.obs_names]
    np.testing.assert_array_equal(found.X.toarray(), expected.X.toarray())
    assert list(found.obs["sample"]) == list(expected.obs["sample"])


@pytest.mark.slow
def test_a_large_matrix_is_read_only_in_bands(tmp_path, target, monkeypatch):
    source = stores.save_cells(sample(rows=20_000, genes="ABCDEFGHIJ"), tmp_path / "in.zarr")
    sizes, read_into = [], Array.read_into

    def recorded(array, region, out):
        sizes.append(out.size * (array.path == "X/indices"))
        read_into(array, region, out)

    monkeypatch.setattr(Array, "read_into", recorded)
    with LIMITS.using(screened_cells=5000, band_elements=5000):
        serial.h5ad([source], target, keep_cells="total_counts > 8")
    before = stored(source)
    assert stored(target).n_obs == (before.X.sum(axis=1) > 8).sum()
    assert 0 < max(sizes) < before.X.nnz / 5


def test_stores_join_files_and_are_known_again_when_moved(tmp_path, target):
    samples = [sample(name) for name in "abc"]
    sources = [stores.save_cells(samples[0], tmp_path / "a.zarr")]
    serial.h5ad([*sources, file := cells.save(samples[1], tmp_path / "b.h5ad")], target, label="s")
    sources += [file, stores.save_cells(samples[2], tmp_path / "c.zarr", 2)]
    assert serial.h5ad(sources, target, label="s", if_exists="append").files == 1
    sources[0] = shutil.copytree(sources[0], tmp_path / "copy" / "a.zarr")
    assert serial.h5ad(sources, target, label="s", if_exists="append").files == 0
    cells.assert_concatenation(found := stored(target), anndata.concat(samples))
    assert list(found.obs["s"].cat.categories) == ["a", "b", "c"]


@pytest.mark.slow
def test_an_altered_shard_of_our_own_store_is_refused(atlas, target):
    array = zarr.open_array(atlas / "X" / "data")
    array[3] += 1
    with pytest.raises(DamagedStore, match=r"X/data/c.0 is altered") as error:
        serial.h5ad([atlas], target)
    (atlas / str(error.value).split("delete ")[1].split(",")[0]).unlink()
    serial.h5ad([atlas], target, if_exists="replace")
    assert stored(target).X.data[3] == array[3]


def test_an_atlas_is_not_rewritten_in_place(atlas):
    with pytest.raises(TargetConflict, match="is the source"):
        serial.h5ad([atlas], atlas, shuffle=1, if_exists="replace")


@pytest.mark.slow
def test_what_is_no_anndata_is_named(tmp_path, target):
    with pytest.raises(UnreadableFile, match=r"(?s)not an AnnData store.*beam-io netcdf"):
        serial.h5ad([stores.save(climate.maps(), tmp_path / "maps.zarr")], target)
    zarr.open_group(source := tmp_path / "both.zarr").create_group("mod")
    stores.save_cells(sample(), source / "mod" / "rna")
    with pytest.raises(UnreadableFile, match="is a MuData store, with an AnnData for each of: rna"):
        serial.h5ad([source], target)
    serial.h5ad([source / "mod" / "rna"], target)
    assert_identical(stored(target), sample())


@pytest.mark.slow
def test_the_command_reshuffles_an_atlas(atlas, target):
    command("h5ad", atlas, "--target", target, "--shuffle", "1")
    before = stored(atlas)
    cells.assert_concatenation(stored(target)[before.obs_names], before)


@pytest.mark.slow
def test_a_measured_atlas_without_a_sample_equals_a_fresh_one_without_it(tmp_path, target):
    samples = [sample(name, 20, ["MT-1", "B", "C", "D"]) for name in "abc"]
    files, options = cells.save_all(samples, tmp_path), {"qc_vars": {"mt": "^MT-"}}
    serial.h5ad(files, source := tmp_path / "all.zarr", label="sample", **options)
    serial.h5ad(files[::2], fresh := tmp_path / "fresh.zarr", label="sample", **options)
    serial.h5ad([source], target, keep_cells="sample != 's1'", **options)
    found, expected = stored(target), stored(fresh)
    cells.assert_concatenation(found, expected)
    cells.assert_same_frame(found.var, expected.var)
