"""An append knows the samples that a store has, and reads no more than it needs to tell."""

import functools
import json
import os
import shutil

import apache_beam as beam
import numpy as np
import pandas as pd
import pytest

from beam_io import OpenH5AD, SchemaConflict, TargetConflict, WriteToAnnDataZarr
from beam_io.h5ad.read import digests, opening
from beam_io.limits import LIMITS
from beam_io.storage.access import Access
from tests.support import serial, slow
from tests.support.cells import dense, read, sample, save, save_all, stored
from tests.support.climate import contents

GENES = [f"g{i}" for i in range(60)]


def donor(name, rows=40, genes=GENES, **more):
    obs = {"kind": pd.Categorical(["T", None] * (rows // 2)), "n": range(rows)}
    return sample(name, rows, genes, obs=obs, **more)


def append(files, target, **options):
    return serial.h5ad(files, target, if_exists="append", **options)


@pytest.fixture
def files(tmp_path):
    return save_all(map(donor, "abcd"), tmp_path / "old")


@pytest.fixture
def opened(monkeypatch):
    """The names of the files that are opened or digested."""
    names = []

    def spy(real, source, *args, **options):
        names.append(os.path.basename(source.name))
        return real(source, *args, **options)

    for module, name in ((opening, "peek_container"), (digests, "of_file")):
        monkeypatch.setattr(module, name, functools.partial(spy, getattr(module, name)))
    return names


def touch(files):
    for file in files:
        os.utime(file, (1e9, 1e9))
    return files


def move(files):
    folder = files[0].parent.rename(files[0].parent.with_name("new"))
    return [folder / file.name for file in files]


@pytest.mark.parametrize("change", [touch, move])
def test_a_record_follows_its_file(files, target, opened, change):
    serial.h5ad(files[:2], target, label="file")
    files = change(files)
    result = append(files[:2], target)
    assert result.files == 0
    assert "Skipped what the store has already" in " ".join(result.notes)
    opened.clear()
    before = contents(target)
    assert append(files[:2], target).files == 0
    assert (opened, contents(target)) == ([], before)
    assert append(files[:3], target).files == 1
    assert set(opened) == {"s2.h5ad"}
    assert list(stored(target).obs["file"].unique()) == ["s0", "s1", "s2"]


def test_a_copy_beside_its_original_changes_nothing(files, target):
    serial.h5ad(files[:2], target)
    before, copy = contents(target), shutil.copy(files[0], files[0].with_name("z.h5ad"))
    assert append([*files[:2], copy], target).files == 0
    assert contents(target) == before


def test_a_refusal_says_whether_the_file_or_the_reading_has_changed(files, target):
    serial.h5ad(files[:2], target)
    with pytest.raises(SchemaConflict, match="is read another way, though the file is unchanged"):
        append(files[:1], target, step=lambda handle: handle[1:])
    save(donor("x"), files[0])
    with pytest.raises(SchemaConflict, match=r"it has changed since\."):
        append(files, target)


def test_a_corrected_file_under_a_new_name_is_not_skipped(tmp_path, target):
    data = donor("a", 20_000)
    serial.h5ad([first := save(data, tmp_path / "a.h5ad")], target)
    data.X.data[300_001] += 1
    second = save(data, tmp_path / "b.h5ad")
    assert first.stat().st_size == second.stat().st_size > 4 * 2**20
    with pytest.raises(SchemaConflict, match="same-cells"):
        append([second], target)


@pytest.mark.parametrize("materialize", ["staged", "memory"])
def test_new_files_must_be_read_like_the_stores(files, target, materialize):
    def run(files, opener, **options):
        elements = serial.Pipeline().create(list(map(str, files))) | OpenH5AD(materialize, **opener)
        return serial.atlas(list(elements), target, if_exists="append", **options)

    run(files[:1], {"drop": "obs/n"})
    with pytest.raises(SchemaConflict, match=r"(?s)drop=None, and the store had.*other-function"):
        run(files[1:2], {})
    assert run(files[1:2], {"drop": "obs/n"}).files == 1
    assert run(files[2:3], {}, accept="other-function").files == 1


def test_a_sheet_may_grow_though_a_column_changes_its_type(files, target):
    for ages in [61], [61, 63.5]:
        sheet = pd.DataFrame({"path": files[: len(ages)], "age": ages})
        first = min(serial.Pipeline() | OpenH5AD(samples=sheet))
        assert serial.atlas([first], target, if_exists="append").files == (len(ages) == 1)


def test_a_store_that_changes_under_a_job_stops_it(files, target):
    serial.h5ad(files[:1], target)
    elements = serial.Pipeline().create([str(files[0])]) | OpenH5AD()
    results = elements | WriteToAnnDataZarr(target, if_exists="append")
    results.pipeline.steps["Describe"].once()
    serial.h5ad(files[1:2], target, if_exists="replace")
    with pytest.raises(TargetConflict, match="Run this job again"):
        list(results)


def test_a_digest_does_not_depend_on_the_size_of_a_band(monkeypatch, target):
    def elements():
        return [(0, donor("a", obsm={"p": np.arange(400.0).reshape(10, 40).T}))]

    serial.atlas(elements(), target)
    monkeypatch.setattr(LIMITS, "band_elements", 7)
    assert serial.atlas(elements(), target, if_exists="append").files == 0


@pytest.mark.slow
def test_only_new_files_are_downloaded_and_those_ahead(tmp_path, target, server, monkeypatch):
    """The 48 files reach the opener in groups of six, and each shows a need at its second."""
    urls = server.urls(save_all((donor(f"d{n}") for n in range(48)), tmp_path))
    serial.h5ad(urls[::2], target, staging_dir=tmp_path / "first")
    ahead, ready = [], Access.ready

    def spy(self, sources, whole):
        ahead.extend(source.name for source in sources)
        return ready(self, sources, whole)

    monkeypatch.setattr(Access, "ready", spy)
    server.requests.clear()
    with beam.Pipeline("FnApiRunner") as p:
        opened = p | beam.Create(urls, reshuffle=False) | OpenH5AD(staging_dir=tmp_path / "second")
        _ = opened | WriteToAnnDataZarr(target, if_exists="append")
    assert sorted(get.name for get in server.gets() if get.sent > 1000) == sorted(
        f"s{n}.h5ad" for n in range(1, 48, 2)
    )
    ahead.sort(key=lambda url: urls.index(url) // 6)
    assert ahead == [url for n, url in enumerate(urls) if n % 6 in (3, 5)]
    assert stored(target).n_obs == 48 * 40


def forget(target, lengths=False):
    """Leaves a manifest that says nothing of the content of its sources."""
    manifest = json.loads((path := next(target.rglob("beam_io_manifest.json"))).read_text())
    for record in manifest["sources"]:
        for fact in ("view", "digest", "options"):
            record.pop(fact)
    if lengths:
        state = manifest["state"]
        state["rows_after_job"] = [state["rows"]]
        for own in state["samples"]:
            own |= {"cells_read": None, "cells_kept": None}
    path.write_text(json.dumps(manifest))


def in_x(data):
    data.X = data.X.copy()
    values = data.X.reshape(-1) if isinstance(data.X, np.ndarray) else data.X.data
    values[-1] += 1


def in_obs(data):
    data.obs.loc[data.obs_names[-1], "kind"] = "T"


STORES = {
    "filtered": ("csr", {"shuffle": 1, "keep_cells": "n % 3 == 0", "index_unique": "-"}, False),
    "dense": ("dense", {"label": "file"}, False),
    "of unknown lengths": ("csc", {}, True),
}


@pytest.mark.parametrize("kind", ["filtered", slow("dense"), slow("of unknown lengths")])
@pytest.mark.parametrize("correct", [in_x, in_obs])
def test_a_file_without_a_digest_is_known_by_its_values(tmp_path, target, opened, kind, correct):
    layout, options, lengths = STORES[kind]
    samples = [donor(n, 400, GENES[i:], layout=layout) for i, n in enumerate("abc")]
    for data in samples:
        data.obs_names = samples[0].obs_names
    files = save_all(samples, tmp_path / "old")
    serial.h5ad(files[:1], target, **options)
    append(files, target)
    forget(target, lengths)
    before, corrected = dense(stored(target).X), read(files[1])
    shutil.copy(files[1], kept := tmp_path / "kept.h5ad")
    correct(corrected)
    with pytest.raises(SchemaConflict, match=r"s1.h5ad, and these are not the same"):
        append([save(corrected, files[1])], target)
    kept.replace(files[1])
    files = move(files)
    assert append(files, target).files == 0
    np.testing.assert_array_equal(dense(stored(target).X), before)
    opened.clear()
    assert append(files, target).files == 0
    assert not opened


@pytest.mark.parametrize("lengths", [False, slow(True)])
def test_an_unchanged_file_without_a_view_shows_how_it_was_read(files, target, opened, lengths):
    def doubled(handle):
        data = handle.to_memory()
        data.X *= 2
        return data

    serial.h5ad(files[:2], target)
    forget(target, lengths)
    before = contents(target)
    for step in doubled, lambda handle: handle[1:]:
        with pytest.raises(SchemaConflict, match=r"(?s)reads other cells or val.*other-function"):
            append(files, target, step=step)
    assert append(files[:2], target).files == 0
    assert contents(target) == before
    assert append(files[:3], target).files == 1
    opened.clear()
    assert append(files[:3], target).files == 0
    assert not opened
