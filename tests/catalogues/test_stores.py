"""One job writes many stores, and what becomes of one is nothing to the others."""

import errno
import pickle

import fsspec
import pandas as pd
import pytest
import xarray as xr

import beam_io
from beam_io import errors
from beam_io.storage.checks import PROBE_PREFIX
from beam_io.storage.faults import Fault
from beam_io.storage.folder import intercepting
from beam_io.transforms.steps import Step
from tests.support import cells, climate, repositories, serial, services
from tests.support.catalogues import Catalogue, failure, finish


@pytest.fixture
def catalogue(kind, tmp_path):
    return Catalogue.make(kind, tmp_path)


@pytest.fixture
def maps(tmp_path):
    return Catalogue.make("netcdf", tmp_path)


def test_each_group_gets_its_store_and_a_rerun_does_only_what_is_left(catalogue):
    spoilt = catalogue.archives["b"].files[-1]
    good = spoilt.read_bytes()
    catalogue.spoil("b")
    error = failure(catalogue.opened() | catalogue.writer(), beam_io.SchemaConflict)
    assert error.startswith(f"1 of 3 stores failed.\n{catalogue.out}/b.zarr\n  SchemaConflict: ")
    assert spoilt.name in error
    assert sorted(path.name for path in catalogue.out.iterdir()) == ["a.zarr", "c.zarr"]

    spoilt.write_bytes(good)
    before = climate.contents(catalogue.out / "a.zarr")
    results = catalogue.write(if_exists="resume")
    assert {name: bool(own.chunks) for name, own in results.items()} == {"a": 0, "b": 1, "c": 0}
    assert climate.contents(catalogue.out / "a.zarr") == before
    for model in "abc":
        catalogue.assert_stored(model)


def test_if_exists_is_judged_for_each_store(catalogue):
    early = [*catalogue.archives["a"].files[:2], *catalogue.archives["b"].files]
    catalogue.write(early[:2])
    error = failure(catalogue.opened(early) | catalogue.writer(), beam_io.TargetConflict)
    assert "1 of 2 stores failed" in error
    results = catalogue.write(if_exists="append")
    assert {name: own.files for name, own in results.items()} == {"a": 1, "b": 0, "c": 3}
    for model in "abc":
        catalogue.assert_stored(model)


@pytest.mark.parametrize(
    ("key", "kind"),
    [
        ("claim.json", "DamagedStore"),
        ("tas/c/1/0/0", "TooLarge"),
        ("b.zarr/zarr.json", "JobFailed"),
    ],
)
def test_a_store_that_fails_at_any_step_is_not_committed(maps, key, kind):
    def failing(call):
        path = f"{call.location.name}/{call.key}"
        if call.writes and "b.zarr" in path and path.endswith(key):
            raise ValueError("No.") if kind == "JobFailed" else getattr(errors, kind)("No.")
        return call.proceed()

    with intercepting(failing):
        error = failure(maps.opened() | maps.writer(chunks={"time": 2}), getattr(errors, kind))
    assert f"b.zarr\n  {kind}: " in error
    climate.assert_no_store(maps.out / "b.zarr")
    maps.assert_stored("a"), maps.assert_stored("c")
    maps.write(chunks={"time": 2}, if_exists="resume")
    maps.assert_stored("b")


@pytest.mark.parametrize("error", ["unavailable", errno.ESTALE])
def test_a_fault_that_may_pass_is_left_to_the_runners_retry(maps, error):
    def failing(call):
        if call.writes and "b.zarr" in call.location.name and call.key.startswith("tas/c"):
            raise Fault.at(call.location, error, "503") if error == "unavailable" else stale
        return call.proceed()

    stale = OSError(errno.ESTALE, "Stale file handle")
    results = maps.opened() | maps.writer()
    with intercepting(failing), pytest.raises((Fault, OSError)):
        list(results)
    assert sorted(finish(results)) == ["a", "b", "c"]
    maps.assert_stored("b")


def test_a_bad_file_fails_only_its_store_and_skips_count_over_the_job(catalogue):
    catalogue.archives["a"].files[-1].write_bytes(b"Not found")
    catalogue.archives["b"].files[-1].unlink()
    error = failure(catalogue.opened(max_skipped=1) | catalogue.writer())
    assert "2 of 3 stores failed" in error
    assert "max_skipped=2" in error
    assert [path.name for path in catalogue.out.iterdir()] == ["c.zarr"]
    results = finish(catalogue.opened(max_skipped=2) | catalogue.writer(if_exists="resume"))
    assert {name: len(own.skipped) for name, own in results.items()} == {"a": 1, "b": 1, "c": 0}
    catalogue.assert_stored("a", catalogue.archives["a"].files[:-1])


def test_a_damaged_archive_may_belong_to_any_store(maps):
    (archive := maps.folder / "more.zip").write_bytes(b"PK\3\4 and no more")
    error = failure(maps.opened([*maps.files, archive]) | maps.writer())
    assert "3 of 3 stores failed" in error
    assert error.count("more.zip") == 1


def test_a_users_error_fails_only_its_store(maps):
    def picky(dataset):
        if dataset.model.item() == "b":
            raise KeyError("no such thing")
        return dataset.drop_vars("model")

    error = failure(maps.opened() | beam_io.Apply(picky) | maps.writer(), errors.JobFailed)
    assert "1 of 3 stores failed" in error
    assert "no such thing" in error
    maps.assert_stored("a"), maps.assert_stored("c")
    with pytest.raises(KeyError):
        list(maps.opened() | beam_io.Apply(picky) | maps.writer(maps.out / "one"))


def test_fields_outlast_a_step_that_makes_new_data_and_keys(catalogue):
    def anew(element):
        _, data = element
        yield 0, (data + 0 if catalogue.kind == "netcdf" else data.to_memory().copy())

    first = [archive.files[0] for archive in catalogue.archives.values()]
    finish(catalogue.opened(first) | "Anew" >> Step(anew) | catalogue.writer())
    for model, file in zip("abc", first, strict=True):
        catalogue.assert_stored(model, [file])


def test_a_sample_sheet_names_the_stores(tmp_path):
    atlases = Catalogue.make("h5ad", tmp_path, "ab", 2)
    sheet = pd.DataFrame({"path": atlases.files, "model": ["lung", "lung", "gut", None]})
    writer = atlases.writer(atlases.out / "{model}" / "atlas.zarr")
    error = failure(atlases.opened(from_name=None, samples=sheet) | writer, beam_io.TargetConflict)
    assert "1 of 3 stores failed" in error
    assert f"is empty for {atlases.files[-1]}." in error and error.count("is empty") == 1
    atlases.assert_stored("a", place=atlases.out / "lung/atlas.zarr")
    assert set(cells.stored(atlases.out / "gut/atlas.zarr").obs["model"]) == {"gut"}


def test_a_function_of_the_key_names_the_stores(maps, monkeypatch):
    monkeypatch.chdir(maps.folder)
    writer = maps.writer(lambda url: f"out/{url.rpartition('/')[2][0]}.zarr")
    results = maps.opened(from_name=None) | writer
    monkeypatch.chdir("/")
    assert sorted(finish(results)) == ["a", "b", "c"]
    maps.assert_stored("b")


def test_repositories_are_updated_each_in_one_commit(maps):
    early = [file for file in maps.files if not file.name.endswith(("a_f2.nc", "c_f2.nc"))]
    maps.write(early, icechunk=True, if_exists="update")
    maps.write(if_exists="update")
    for model, commits in {"a": 2, "b": 1, "c": 2}.items():
        maps.assert_stored(model, icechunk=True)
        assert len(repositories.commits(maps.out / f"{model}.zarr")) == commits


@pytest.mark.parametrize("suffix", ["json", pytest.param("parquet", marks=pytest.mark.slow)])
def test_references_are_written_for_each_group(maps, suffix):
    writer = beam_io.WriteReferences(maps.out / f"{{model}}.{suffix}")
    finish(maps.opened(materialize="ranges") | writer)
    for model, archive in maps.archives.items():
        with xr.open_dataset(str(maps.out / f"{model}.{suffix}"), engine="kerchunk") as found:
            climate.assert_equal(found.drop_vars("model"), climate.joined(archive.files))


@pytest.mark.slow
def test_every_later_step_sees_the_same_try_of_a_decision(maps):
    maps.spoil("b")
    assert "1 of 3" in failure(maps.opened(pipeline=serial.Forgetful()) | maps.writer())
    maps.assert_stored("a")


def test_the_stores_together_keep_to_the_cap_on_requests(maps):
    results = maps.opened(max_concurrency=2) | maps.writer()
    finish(results)
    assert 1 <= len(list(results.pipeline.steps["GroupFirstRelease"]._elements)) <= 2
    maps.assert_stored("c")


def test_the_launch_looks_at_no_store(maps):
    def calls():
        seen = []
        with intercepting(lambda call: seen.append(call.location.name) or call.proceed()):
            results = maps.opened() | maps.writer(if_exists="append")
        return list(results.pipeline.steps), seen

    before = calls()
    maps.write()
    assert calls() == before


def test_a_task_unpickles_only_its_own_stores_plan(maps):
    steps = (maps.opened() | maps.writer()).pipeline.steps
    (first, *_), jobs = steps["FirstPass"]._elements, list(steps["SharePlan"].job)
    broken = [(key, data if key[0] == first[0][0] else b"no plan") for key, data in jobs]
    step = pickle.loads(pickle.dumps(steps["FirstPass"]._step.dofn._function))
    (receipt,) = step(first, broken, [])
    assert len(jobs) == 3
    assert receipt.item.chunks


@pytest.mark.slow
def test_a_bucket_is_probed_once_for_all_stores(maps):
    probed = set()

    def noting(call):
        if call.writes and call.key.startswith(PROBE_PREFIX) and "busy" not in call.key:
            probed.add(call.location.name)
        return call.proceed()

    with services.fake_gcs(maps.folder) as options:
        fsspec.filesystem("gs", **options).mkdir("bucket")
        with intercepting(noting):
            maps.write(target="gs://bucket/out/{model}.zarr", storage_options=options)
        found = xr.open_zarr("gs://bucket/out/b.zarr", storage_options=options).load()
    climate.assert_equal(found.drop_vars("model"), climate.joined(maps.archives["b"].files))
    assert probed == {"gs://bucket/out"}
