"""Cell Ranger's mtx samples, held against scanpy's reader."""

import gzip

import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy

import beam_io
from beam_io import errors
from beam_io.limits import LIMITS
from tests.support import cells, climate, serial, slow
from tests.support.packing import mtx, pack


def listed(*patterns):
    return list(serial.Pipeline() | beam_io.ListFiles(*patterns))


def load(source):
    ((_, data),) = serial.Pipeline().create(listed(source)) | beam_io.OpenH5AD("memory")
    return data


def by_scanpy(folder, **options):
    data = scanpy.read_10x_mtx(folder, gex_only=False, make_unique=False, **options)
    data.var_names = data.var_names.fillna("NA")  # scanpy 1.11 takes that gene for a missing name.
    return data


def assert_same(found, expected):
    assert found.X.dtype == expected.X.dtype
    np.testing.assert_array_equal(found.X.toarray(), expected.X.toarray())
    assert list(found.obs_names) == list(expected.obs_names)
    assert list(found.var_names) == list(expected.var_names)
    assert found.var.astype(str).to_dict("list") == expected.var.astype(str).to_dict("list")


def labels(target):
    return list(cells.stored(target).obs["sample"].unique())


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("gzipped", [False, True])
def test_a_folder_equals_scanpys_reading(tmp_path, server, version, gzipped):
    matrix, *tables = mtx(tmp_path / "s", version=version, gzipped=gzipped)
    mtx(tmp_path / "usual", version=version, gzipped=version == 3)
    expected = by_scanpy(tmp_path / "usual")
    for source in (matrix.parent, matrix, tmp_path / "s/*", server.url("s/"), server.url(matrix)):
        assert_same(load(source), expected)
    assert listed(matrix, *tables) == listed(matrix)


@pytest.mark.slow
def test_the_real_folder_equals_scanpys_reading(corpus, target):
    serial.h5ad(listed(folder := corpus / "mtx/filtered_feature_bc_matrix"), target)
    assert_same(cells.stored(target), by_scanpy(folder))


@pytest.mark.parametrize("where", ["folder", slow("tar"), "web tar"])
def test_samples_are_told_apart_by_their_prefixes(tmp_path, server, target, where):
    names = [("GSM1_a_", ""), ("GSM2_matrix_b.", ""), ("GSM3-", ""), ("GSM4_", "_d")]
    files = [mtx(tmp_path / "in", *name, seed=seed) for seed, name in enumerate(names)]
    files.append(mtx(tmp_path / "in", "GSM5_", seed=4))
    files[-1][0] = files[-1][0].rename(tmp_path / "in/GSM5.mtx.gz")
    packed = pack(tmp_path / "GSE1_RAW.tar", [file for own in files for file in own])
    source = {"folder": tmp_path / "in", "tar": packed, "web tar": server.url(packed)}[where]
    serial.h5ad(listed(source), target, label="sample")
    assert labels(target) == ["GSM1_a", "GSM2_matrix_b", "GSM3", "GSM4_d", "GSM5"]
    each = [by_scanpy(mtx(tmp_path / str(seed), seed=seed)[0].parent) for seed in range(5)]
    assert_same(cells.stored(target), anndata.concat(each, merge="same"))


def test_samples_in_folders_are_labelled_by_them(tmp_path, target):
    for seed, name in enumerate(["liver", "lung"]):
        mtx(tmp_path / "in" / name, seed=seed)
    pack(tmp_path / "in/skin.tar.gz", mtx(tmp_path, seed=2))
    serial.h5ad(listed(tmp_path / "in"), target, label="sample")
    assert labels(target) == ["liver", "lung", "skin"]


@pytest.mark.parametrize("remote", [False, slow(True)])
def test_a_sheet_names_a_sample_by_folder_matrix_or_prefix(tmp_path, server, target, remote):
    for seed, (folder, prefix) in enumerate([("a", ""), ("b", "x_"), ("c", "y_"), ("c", "z.")]):
        mtx(tmp_path / folder, prefix, seed=seed)
    pack(tmp_path / "d.tar", mtx(tmp_path / "d", "w_", seed=4) + mtx(tmp_path / "d", "v_", seed=5))
    paths = ["a/", "b/", "c/y_matrix.mtx.gz", "c/z", "d.tar/w_matrix.mtx.gz", "d.tar/v"]
    pd.DataFrame({"path": paths, "donor": range(6)}).to_csv(tmp_path / "s.csv", index=False)
    sheet = server.url("s.csv") if remote else tmp_path / "s.csv"
    serial.atlas(list(serial.Pipeline() | beam_io.OpenH5AD(samples=sheet)), target, label="sample")
    assert labels(target) == ["a", "x", "y", "z", "w", "v"]
    assert list(cells.stored(target).obs["donor"].unique()) == list(range(6))


@pytest.mark.parametrize("packed", [False, True])
def test_a_sheet_takes_scanpys_prefix_and_a_name_keeps_its_minus(tmp_path, target, packed):
    prefixes = ["CD45-_", "CD45_"]
    files = [own for i, p in enumerate(prefixes) for own in mtx(tmp_path / "d", p, seed=i)]
    pack(tmp_path / "d.tar", files)
    paths = [tmp_path / ("d.tar" if packed else "d") / prefix for prefix in prefixes]
    opener = beam_io.OpenH5AD(samples=pd.DataFrame({"path": paths, "donor": [1, 2]}))
    serial.atlas(list(serial.Pipeline() | opener), target, label="sample")
    assert labels(target) == ["CD45-", "CD45"]
    store = cells.stored(target)
    for donor, prefix in enumerate(prefixes, 1):
        assert_same(store[store.obs["donor"] == donor], by_scanpy(tmp_path / "d", prefix=prefix))


def test_a_glob_of_folders_gives_their_samples_if_each_has_one(tmp_path, target):
    folders = [tmp_path / f"runs/{name}/outs/filtered" for name in "ab"]
    for seed, folder in enumerate(folders):
        mtx(folder, seed=seed)
        mtx(folder.with_name("raw"), seed=seed + 2)
    serial.h5ad(listed(pattern := tmp_path / "runs/*/outs/filtered"), target)
    expected = anndata.concat([by_scanpy(folder) for folder in folders], merge="same")
    assert_same(cells.stored(target), expected)
    (tmp_path / "runs/c/outs/filtered").mkdir(parents=True)
    with pytest.raises(errors.StorageCheckFailed, match="No file matches"):
        listed(pattern)


def test_from_name_matches_the_samples_name(tmp_path):
    matrix, *_ = mtx(tmp_path, "GSM1_lung_")
    opener = beam_io.OpenH5AD(from_name="{gsm}_{tissue}")
    ((key, handle),) = serial.Pipeline().create([matrix]) | opener
    assert key == str(tmp_path / "GSM1_lung")
    assert handle.obs.iloc[0].to_dict() == {"gsm": "GSM1", "tissue": "lung"}


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("lost", range(3))
def test_a_missing_file_is_named_before_any_is_read(tmp_path, lost, packed, gzipped):
    files = mtx(tmp_path / "in", "a_", gzipped=gzipped) + mtx(tmp_path / "in", "b_")
    (absent := files.pop(lost)).unlink()
    source = pack(tmp_path / "all.tar", files) if packed else tmp_path / "in"
    with pytest.raises(errors.StorageCheckFailed, match=f"{source / absent.name} is missing"):
        list(serial.Pipeline().create(listed(source)) | beam_io.OpenH5AD())


def test_a_matrix_that_is_also_there_unzipped_is_one_sample(tmp_path):
    matrix, *_ = mtx(tmp_path)
    mtx(tmp_path, gzipped=False)
    assert listed(tmp_path) == listed(matrix)


def test_the_row_of_one_matrix_is_not_that_of_its_neighbours(tmp_path):
    sheet = pd.DataFrame({"path": mtx(tmp_path)[:1], "donor": ["x"]})
    mtx(tmp_path, "other_", seed=1)
    with pytest.raises(errors.SchemaConflict, match=r"has no row for \S+other\."):
        list(serial.Pipeline().create(listed(tmp_path)) | beam_io.OpenH5AD(samples=sheet))


def test_tables_beside_other_files_stay_documents(tmp_path):
    mtx(tmp_path, gzipped=False)[0].unlink()
    file = str(cells.save(cells.sample(), tmp_path / "a.h5ad"))
    assert listed(tmp_path) == [(file, file)]


@pytest.mark.slow
@pytest.mark.parametrize("changed", range(3))
def test_each_of_the_three_files_counts_in_a_samples_identity(tmp_path, target, changed):
    files = mtx(tmp_path / "in/a", gzipped=False)
    serial.h5ad(listed(tmp_path / "in"), target, label="sample")
    before = climate.contents(target)
    serial.h5ad(listed(tmp_path / "in"), target, label="sample", if_exists="append")
    assert climate.contents(target) == before
    text = files[changed].read_text()
    files[changed].write_text(text[:-1] + "7\n")
    with pytest.raises(errors.BeamIOError, match=r"in/a, .* has changed"):
        serial.h5ad(listed(tmp_path / "in"), target, label="sample", if_exists="append")
    files[changed].write_text(text)
    mtx(tmp_path / "in/b", gzipped=False, seed=1)
    serial.h5ad(listed(tmp_path / "in"), target, label="sample", if_exists="append")
    assert labels(target) == ["a", "b"]
    assert cells.stored(target).n_obs == 14


def rewrite(path, change):
    path.write_bytes(gzip.compress(change(gzip.decompress(path.read_bytes()))))


def with_entries(change):
    def changed(text):
        lines = text.splitlines()
        entries = change(lines[3:])
        sizes = b"%s %d" % (lines[2].rpartition(b" ")[0], len(entries))
        return b"\n".join([*lines[:2], sizes, *entries, b""])

    return changed


@pytest.mark.parametrize(
    "change",
    [
        with_entries(lambda lines: list(np.random.default_rng(0).permutation(lines))),
        with_entries(lambda lines: lines + lines[:9]),
        with_entries(lambda lines: []),
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"integer", b"real").replace(b" 1\n", b" 2.5e-1\n"),
        lambda text: text.replace(b" 1\n", b"\t1 \n\n"),
    ],
    ids=["shuffled", "repeated", "empty", "crlf", "real", "blank lines"],
)
def test_entries_in_any_order_are_read_in_blocks(tmp_path, change):
    rewrite(mtx(tmp_path, cells=30, genes=9)[0], change)
    with LIMITS.using(band_elements=16):
        assert_same(load(tmp_path), by_scanpy(tmp_path))


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        (0, lambda text: text[: text.rindex(b"\n", 0, -1)], r"states \d+ entries, but has only"),
        (0, lambda text: text + b"1 1 1\n", "entries, but has more"),
        (0, lambda text: text[:-3], "truncated or damaged"),
        (0, with_entries(lambda lines: [*lines, b"6 1 1"]), "out of bounds"),
        (0, with_entries(lambda lines: [*lines, b"1 0 1"]), "out of bounds"),
        (0, with_entries(lambda lines: [*lines, b"1 1 1,5"]), "among its numbers"),
        (0, lambda text: text.replace(b"\n5 7 ", b"\n7 5 "), "a row for each gene"),
        (0, lambda text: text.replace(b"general", b"symmetric"), "not like Cell Ranger's"),
        (0, lambda text: b"", "not like Cell Ranger's"),
        (1, lambda text: b"barcode\n" + text, r"7 columns, but .*barcodes\.tsv\.gz has 8"),
        (2, lambda text: text.partition(b"\n")[2], r"5 rows .*features\.tsv\.gz has 4 lines"),
        (2, lambda text: text.replace(b"\t", b","), "without tabs"),
    ],
)
def test_files_that_disagree_are_refused(tmp_path, part, change, message):
    rewrite(mtx(tmp_path)[part], change)
    with pytest.raises(errors.UnreadableFile, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: (text + "\n\n").encode("utf-16"),
        lambda text: ('"' + text.replace("\t", '"\t"').replace("\n", '"\n"')[:-1]).encode(),
    ],
    ids=["windows", "utf-16", "quoted"],
)
def test_tables_are_read_as_people_save_them(tmp_path, encode):
    _, *tables = mtx(tmp_path)
    rewrite(tables[1], lambda text: text.replace(b"G2", "β2".encode()))
    expected = by_scanpy(tmp_path)
    for table in tables:
        rewrite(table, lambda text: encode(text.decode()))
    assert_same(load(tmp_path), expected)


def sharing_features(folder, name):
    files = [mtx(folder, f"GSM{seed}_", seed=seed) for seed in range(2)]
    files[0][2].unlink()
    return [*files[0][:2], *files[1][:2], files[1][2].rename(folder / name)]


@pytest.mark.parametrize("where", ["folder", "tar", slow("glob"), slow("matrices"), slow("web")])
@pytest.mark.parametrize("name", ["GSE1_features.tsv.gz", slow("features.tsv.gz")])
def test_samples_may_share_one_table_of_features(tmp_path, server, target, caplog, where, name):
    caplog.set_level("INFO", "beam_io")
    files = sharing_features(folder := tmp_path / "in", name)
    sources = {"folder": folder, "glob": folder / "*", "matrices": folder / "*.mtx.gz"}
    sources |= {"tar": pack(tmp_path / "GSE1_RAW.tar", files), "web": server.url("in/")}
    serial.h5ad(listed(sources[where]), target, label="sample")
    assert labels(target) == ["GSM0", "GSM1"] and "Skipped" not in caplog.text
    each = [by_scanpy(mtx(tmp_path / str(seed), seed=seed)[0].parent) for seed in range(2)]
    assert_same(cells.stored(target), anndata.concat(each, merge="same"))


def test_no_table_of_features_is_chosen_among_several(tmp_path):
    *_, table = sharing_features(tmp_path, "GSE1_features.tsv.gz")
    (tmp_path / "GSE2_features.tsv.gz").write_bytes(table.read_bytes())
    with pytest.raises(errors.StorageCheckFailed, match=r"GSM0_features\.tsv\.gz is missing"):
        list(serial.Pipeline().create(listed(tmp_path)) | beam_io.OpenH5AD())
