"""An append to an atlas leaves what a fresh job gives, or is refused."""

import json
import os

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import beam_io
from beam_io.errors import DamagedStore, SchemaConflict, TargetConflict
from tests.support import cells, serial

pytestmark = pytest.mark.slow


def full(name, genes="ABCDEF", layout="csr"):
    data = cells.sample(name, 6, genes, layout, obs={"age": np.arange(6.0)})
    data.raw = cells.sample(name, 6, "ABCDEFGH")
    data.layers["twice"] = data.X * 2
    data.obsm["pca"] = np.arange(12.0).reshape(6, 2)
    data.obsm["table"] = pd.DataFrame({"age": np.ones(6)}, data.obs_names)
    data.obsp["graph"] = scipy.sparse.csr_matrix(np.eye(6, k=1))
    return data


def forget_digests(store):
    """Earlier releases recorded none that can be made again."""
    (path,) = store.rglob("*manifest*")
    manifest = json.loads(path.read_bytes())
    for source in manifest["sources"]:
        del source["digest"], source["view"]
    path.write_text(json.dumps(manifest))


CORRECTIONS = {
    "layer": lambda data: data.layers.update(twice=data.X * 3),
    "no layer": lambda data: data.layers.pop("twice"),
    "raw": lambda data: setattr(data, "raw", cells.sample("other", 6, "ABCDEFGH")),
    "obsm": lambda data: data.obsm.update(pca=-data.obsm["pca"]),
    "table": lambda data: data.obsm.update(table=data.obsm["table"] * 2),
    "obsp": lambda data: data.obsp.update(graph=data.obsp["graph"].T.tocsr()),
    "no column": lambda data: data.obs.pop("age"),
}


@pytest.mark.parametrize("what", CORRECTIONS)
def test_a_store_without_digests_sees_a_correction_in_any_element(tmp_path, what):
    files, store = cells.save_all([full("a"), data := full("b")], tmp_path), tmp_path / "atlas"
    serial.h5ad(files, store)
    forget_digests(store)
    CORRECTIONS[what](data)
    cells.save(data, files[1])
    with pytest.raises(SchemaConflict, match=r"s1\.h5ad, and these are not the same"):
        serial.h5ad(files, store, if_exists="append")


@pytest.mark.parametrize("layout", ["csr", "dense"])
@pytest.mark.parametrize(
    "options", [{}, {"shuffle": 1}, {"keep_cells": "age > 1"}, {"join": "inner"}]
)
def test_a_store_without_digests_knows_moved_files_that_lack_elements(tmp_path, layout, options):
    bare = cells.sample("b", 4, "BCDEFG", layout, obs={"age": np.arange(4.0), "n": range(4)})
    bare.raw, bare.obs["note"] = cells.sample("b", 4, "BCDEFGHI"), list("wxyz")
    bare.obsm["pca"] = np.ones((4, 3))
    samples, store = [full("a", layout=layout), bare, full("c", layout=layout)], tmp_path / "atlas"
    serial.h5ad(cells.save_all(samples, tmp_path / "old"), store, **options)
    before = cells.stored(store)
    forget_digests(store)
    moved = sorted((tmp_path / "old").rename(tmp_path / "new").iterdir())
    result = serial.h5ad(moved, store, if_exists="append")
    assert "Skipped what the store has already" in result.notes[0]
    cells.assert_same_frame(cells.stored(store).obs, before.obs)


@pytest.mark.parametrize("options", [{"label": "sample"}, {"index_unique": "-"}])
def test_the_cells_of_a_renamed_file_keep_their_label(tmp_path, options):
    first, second, third = cells.save_all(map(cells.sample, "abc"), tmp_path)
    serial.h5ad([first, second], store := tmp_path / "atlas", **options)
    renamed = second.rename(tmp_path / "s1b.h5ad")
    with pytest.raises(TargetConflict, match="s1b"):
        serial.h5ad([first, renamed], store, if_exists="resume", **options)
    notes = serial.h5ad([first, renamed, third], store, if_exists="append").notes
    assert any("s1b.h5ad (as 's1') keep their label" in note for note in notes)
    expected = cells.concatenated([first, renamed.rename(second), third], **options)
    cells.assert_concatenation(cells.stored(store), expected)


def test_another_key_is_warned_of_by_an_append_and_stored_by_a_resume(tmp_path):
    file, store = str(cells.save(cells.sample(), tmp_path / "a.h5ad")), tmp_path / "atlas"
    serial.h5ad([("lung", file)], store, label="tissue")
    notes = serial.h5ad([("liver", file)], store, if_exists="append").notes
    assert any("(as 'lung') keep their label" in note for note in notes)
    serial.h5ad([("liver", file)], store, if_exists="resume", label="tissue")
    assert set(cells.stored(store).obs["tissue"]) == {"liver"}


@pytest.mark.parametrize("shuffle", [None, 1])
def test_an_append_takes_a_file_of_which_no_cell_is_kept(tmp_path, shuffle):
    failed = full("b")
    failed.obs["age"] = 0.0
    files = cells.save_all([full("a"), failed], tmp_path)
    options = {"keep_cells": "age > 1", "qc": True, "label": "sample", "shuffle": shuffle}
    serial.h5ad(files[:1], tmp_path / "atlas", **options)
    result = serial.h5ad(files, tmp_path / "atlas", if_exists="append")
    assert any("keeps no cell of" in note for note in result.notes)
    serial.h5ad(files, tmp_path / "fresh", **options)
    cells.assert_identical(cells.stored(tmp_path / "atlas"), cells.stored(tmp_path / "fresh"))


def test_a_manifest_that_has_lost_a_source_is_damaged(tmp_path):
    files, store = cells.save_all(map(cells.sample, "ab"), tmp_path), tmp_path / "atlas"
    serial.h5ad(files, store)
    (path,) = store.rglob("*manifest*")
    manifest = json.loads(path.read_bytes())
    path.write_text(json.dumps(manifest | {"sources": manifest["sources"][1:]}))
    with pytest.raises(DamagedStore, match="manifest"):
        serial.h5ad(files, store, if_exists="append")
    serial.h5ad(files, store, if_exists="replace")
    cells.assert_concatenation(cells.stored(store), cells.concatenated(files))


def test_a_name_that_is_not_utf8_gives_a_label(tmp_path):
    file = cells.save(cells.sample(), tmp_path / "a").rename(tmp_path / os.fsdecode(b"\xe9.h5ad"))
    opened = serial.Pipeline().create([str(file)]) | beam_io.OpenH5AD(from_name="{donor}.h5ad")
    serial.atlas(list(opened), tmp_path / "atlas", label="sample")
    obs = cells.stored(tmp_path / "atlas").obs
    assert set(obs["sample"]) == set(obs["donor"]) == {r"\udce9"}
