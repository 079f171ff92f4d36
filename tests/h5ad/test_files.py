"""Damaged and odd h5ad files, and files that arrive under several names."""

import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from beam_io import SchemaConflict, UnreadableFile
from beam_io.storage.location import Location
from beam_io.targets.verify import verify
from tests.support import ROOT, cells, released, serial, slow
from tests.support.cells import assert_identical, read, sample, save, save_all, stored

MODES = pytest.mark.parametrize("materialize", ["staged", "memory"])


def annotated(name="a"):
    obs = {"kind": pd.Categorical(list("xyxyx")), "n": pd.array([1, None, 3, 4, 5], "Int8")}
    data = sample(name, obs=obs, uns={"near": scipy.sparse.eye(3, format="csr")})
    data.layers["counts"], data.raw = data.X, sample(name, genes="ABCDEF")
    return data


def without(attribute):
    return lambda h5, path: h5[path].attrs.__delitem__(attribute)


def removed(member):
    return lambda h5, path: h5.__delitem__(f"{path}/{member}")


def replaced(member, value):
    def damage(h5, path):
        del h5[path + member]
        h5[path + member] = value

    return damage


@MODES
@pytest.mark.parametrize(
    ("path", "damage"),
    [
        ("X", without("encoding-type")),
        ("X", replaced("", h5py.SoftLink("/gone"))),
        ("raw/X", without("encoding-type")),
        ("raw", removed("X")),
        ("layers/counts", without("encoding-type")),
        ("layers/counts", removed("indptr")),
        ("layers", replaced("", [1, 2])),
        ("obs", without("column-order")),
        ("obs/kind", replaced("/codes", [0, 1, 2, 0, 0])),
        ("obs/kind", replaced("/codes", [0, 1, -2, 0, 0])),
        ("obs/kind", replaced("/codes", [0, 1])),
        ("obs/kind", removed("codes")),
        ("obs/n", removed("mask")),
        ("uns/near", replaced("/indices", [0, 1, 7])),
    ],
)
def test_a_damaged_element_is_refused(tmp_path, target, path, damage, materialize):
    with h5py.File(file := save(annotated(), tmp_path / "s.h5ad"), "a") as h5:
        damage(h5, path)
    with pytest.raises(UnreadableFile, match=rf"^{path.split('/')[0]}\S* in \S+s\.h5ad is damaged"):
        serial.h5ad([file], target, materialize=materialize)
    assert not target.parent.exists()


@MODES
@pytest.mark.parametrize("kept", [["_index"], []])
def test_frames_without_encodings_keep_their_names_and_columns(tmp_path, target, materialize, kept):
    data = sample(obs={"n": range(5)}, var={"length": range(4)})
    data.raw = sample(genes="ABCDEF", var={"length": range(6)})
    expected = read(file := save(data, tmp_path / "a.h5ad"))
    with h5py.File(file, "a") as h5:
        for path in ("/", "obs", "var", "raw", "raw/var"):
            for attribute in set(h5[path].attrs) - set(kept):
                del h5[path].attrs[attribute]
    serial.h5ad([file], target, materialize=materialize)
    assert_identical(stored(target), expected)


def coloured(name, kinds):
    obs = {"kind": pd.Categorical(list(kinds))}
    return sample(name, 2, obs=obs, uns={"kind_colors": np.array(["red", "blue"], object)})


def test_a_palette_is_kept_only_with_its_categories(target):
    serial.atlas([(0, coloured("a", "xy")), (1, coloured("b", "yx"))], target)
    assert list(stored(target).uns["kind_colors"]) == ["red", "blue"]
    samples = [(0, coloured("a", "xy")), (1, coloured("b", "wx"))]
    (note,) = serial.atlas(samples, target, if_exists="replace").notes
    assert note.startswith("Left out uns/kind_colors")
    assert not stored(target).uns


@pytest.mark.parametrize("zarr_format", [3, 2])
def test_an_append_keeps_each_labels_colour(target, zarr_format):
    serial.atlas([(0, coloured("a", "xy"))], target, zarr_format=zarr_format)
    serial.atlas([(1, coloured("b", "wx"))], target, if_exists="append")
    atlas = stored(target)
    colours = dict(zip(atlas.obs["kind"].cat.categories, atlas.uns["kind_colors"], strict=True))
    assert colours == {"x": "red", "y": "blue", "w": "#808080"}
    assert verify(Location.of(target)).ok


@MODES
def test_an_index_named_like_a_column_keeps_its_name(tmp_path, target, materialize):
    samples = [sample("a"), sample("b", genes="ABE"), sample("c")]
    for data in samples:
        data.obs["barcode"], data.var["symbol"] = data.obs_names, data.var_names
        data.obs.index.name, data.var.index.name = "barcode", "symbol"
    files = save_all(samples, tmp_path)
    serial.h5ad(files[:2], target, materialize=materialize)
    serial.h5ad(files, target, materialize=materialize, if_exists="append")
    atlas = stored(target)
    assert (atlas.obs.index.name, atlas.var.index.name) == ("barcode", "symbol")
    assert (
        list(atlas.obs["barcode"])
        == list(atlas.obs_names)
        == [*cells.concatenated(files).obs_names]
    )
    assert list(atlas.var["symbol"]) == list(atlas.var_names) == list("ABCDE")

    (note,) = serial.h5ad(files[:1], target, index_unique="-", if_exists="replace").notes
    assert "The index of obs has no name" in note
    assert stored(target).obs["barcode"].to_dict()["a0-s0"] == "a0"


def moved(file):
    return file.rename(file.with_name("moved.h5ad"))


def copied(file):
    return shutil.copyfile(file, file.with_name("copied.h5ad"))


def linked(file):
    (link := file.with_name("linked.h5ad")).symlink_to(file)
    return link


def keyed(file):
    return "other", str(file)


@MODES
@pytest.mark.parametrize("again", [moved, copied, linked, keyed])
def test_a_file_is_not_appended_twice(tmp_path, target, again, materialize):
    serial.h5ad([file := save(sample(), tmp_path / "a.h5ad")], target, materialize=materialize)
    result = serial.h5ad([again(file)], target, materialize=materialize, if_exists="append")
    assert (result.files, len(stored(target))) == (0, 5)
    assert again is keyed or any(f"(as {file})" in note for note in result.notes)


def test_the_same_cells_with_other_annotations_are_refused(tmp_path, target):
    serial.h5ad([file := save(sample(), tmp_path / "a.h5ad")], target)

    def step(handle):
        handle.obs["batch"] = 1
        return handle

    with pytest.raises(SchemaConflict, match=r"moved.h5ad already, from \S+a.h5ad"):
        serial.h5ad([moved(file)], target, step, if_exists="append")


def test_a_file_is_not_listed_twice(tmp_path, target):
    file = save(sample(), tmp_path / "a.h5ad")
    for again in (linked(file), keyed(file), file):
        with pytest.raises(SchemaConflict, match="listed twice"):
            serial.h5ad([file, again], target)
    with pytest.raises(SchemaConflict, match=r"a.h5ad, \S+copied.h5ad hold the same cells"):
        serial.h5ad([file, copied(file)], target, index_unique="-")


def test_samples_that_differ_only_in_their_counts_are_both_kept(tmp_path, target):
    files = save_all([sample(X=np.full((5, 4), n)) for n in (1, 2)], tmp_path)
    serial.h5ad(files[:1], target)
    assert serial.h5ad(files, target, if_exists="append").files == 1


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(ROOT / "tests/stores/version-1-jobs.tar.xz", folder, filter="data")
    return folder


@pytest.mark.parametrize("job", ["h5ad-staged", slow("h5ad-memory"), slow("h5ad-filtered")])
def test_a_released_store_knows_a_file_that_has_moved(first_release, tmp_path, target, job):
    shutil.copytree(first_release / f"{job}-3", target)
    labels, files = list(stored(target).obs["file"]), released.sources(first_release, job)
    again = shutil.copyfile(files[0], tmp_path / "moved.h5ad")
    assert released.convert(job, [again, files[2]], target, if_exists="append").files == 1
    assert released.convert(job, [again], target, if_exists="append").files == 0
    assert list(stored(target).obs["file"])[: len(labels)] == labels


def test_a_released_store_skips_a_copy(first_release, target):
    before = stored(shutil.copytree(first_release / "h5ad-staged-3", target))
    files = released.sources(first_release, "h5ad")[:1]
    assert serial.h5ad(files, target, if_exists="append").files == 0
    assert list(stored(target).obs_names) == list(before.obs_names)


@pytest.mark.parametrize("before", [1, 2])
def test_an_appended_file_has_the_label_that_one_job_gives_it(tmp_path, target, before):
    files = [save(sample(n, 1), tmp_path / n / "outs/filtered.h5ad") for n in ("S1", "S2", "S3")]
    serial.h5ad(files[:before], target, label="file")
    serial.h5ad(files, target, if_exists="append")
    first = "filtered" if before == 1 else "S1/outs/filtered"
    assert list(stored(target).obs["file"]) == [first, "S2/outs/filtered", "S3/outs/filtered"]


def test_files_with_one_key_share_it_as_their_label(tmp_path, target):
    samples = [sample("a", 1), sample("b", 1), sample("c", 1), sample("a", 2)]
    keys = ["D1/lung", "S1", "S1", "D1/lung"]
    files = list(zip(keys, map(str, save_all(samples, tmp_path)), strict=True))
    serial.h5ad(files[:3], target, label="file", index_unique="_")
    serial.h5ad(files, target, if_exists="append")
    obs = stored(target).obs
    assert list(obs["file"].cat.categories) == ["D1/lung", "S1"]
    assert obs["file"].to_dict() == {
        "a0_D1/lung": "D1/lung",
        "b0_S1": "S1",
        "c0_S1": "S1",
        "a0_D1/lung-2": "D1/lung",
        "a1_D1/lung-2": "D1/lung",
    }
