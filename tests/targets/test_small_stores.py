"""A small new store, which one worker builds aside and one rename publishes."""

import errno
import json
import os
import shutil

import pytest
import scipy.sparse

from beam_io import events
from beam_io.errors import DamagedStore, StorageCheckFailed, TargetConflict
from beam_io.limits import LIMITS
from beam_io.storage import atomic_swap, durability, machine
from beam_io.storage.folder import intercepting
from beam_io.storage.location import Location
from beam_io.targets.verify import verify
from beam_io.transforms import each_store
from tests.support import cells, climate, serial, slow, small_stores
from tests.support.catalogues import Catalogue, failure
from tests.support.climate import assert_equal, maps, stored
from tests.support.formats import Archive


@pytest.fixture(autouse=True)
def allowed():
    with small_stores.allowed():
        yield


def start(target, first=0, small=True, **options):
    with small_stores.allowed(small):
        run = serial.start_datasets([(0, maps(first, 6))], target, chunks={"time": 4}, **options)
    assert (run.job is None) == small
    return run


def files_of(target):
    """Returns each file's bytes, and the manifest without the job's random name."""
    found = {p.relative_to(target): p.read_bytes() for p in target.rglob("*") if p.is_file()}
    (key,) = (key for key in found if key.name == "beam_io_manifest.json")
    return found | {key: json.loads(found[key]) | {"job": ""}}


def assert_alone(target, first=0):
    assert_equal(stored(target), maps(first, 6))
    assert verify(Location.of(target)).ok
    assert os.listdir(target.parent) == [target.name]


@pytest.mark.parametrize("zarr_format", [3, slow(2)])
def test_it_is_the_store_that_tasks_would_write(kind, tmp_path, target, server, zarr_format):
    archive = Archive.make(kind, tmp_path / "in")
    urls, found = [server.url(f"in/{file.name}") for file in archive.files], []
    for small in (True, False):
        shutil.rmtree(target, ignore_errors=True)
        keys, options = [], {"zarr_format": zarr_format, **archive.small_chunks}
        with (
            small_stores.allowed(small),
            intercepting(lambda call, keys=keys: keys.append(call.key) or call.proceed()),
        ):
            opened = serial.Pipeline().create(urls) | archive.opener()
            (result,) = opened | archive.writer(target, **options)
        assert any(key.startswith(".beam_io/receipts") for key in keys) != small
        archive.assert_stored(target)
        found.append((result, files_of(target), target.stat().st_mode))
    assert found[0] == found[1]
    assert result.bytes_downloaded


def test_blocks_that_the_planner_asks_about_are_written_too(target):
    parts = [maps(3 * at).assign(area=maps().tas[0].drop_vars("time") + 1) for at in range(2)]
    run = serial.start_datasets(list(enumerate(parts)), target)
    assert run.job is None and list(run.steps["Answer"].answers)
    run.finish()
    assert_equal(stored(target), maps(0, 6).assign(area=parts[0].area))


def test_nothing_is_at_the_target_before_the_commit_and_each_step_may_run_again(target):
    run = start(target)
    run.steps["Prepare"].again()
    assert not target.exists()
    result = run.finish()
    run.steps["Prepare"].again()
    assert run.commit() == result
    assert result.chunks == 5
    assert_alone(target)


def test_a_try_that_outlasts_the_commit_leaves_nothing(target):
    run, pending = start(target), [True]

    def commit_meanwhile(call):
        if call.key == "zarr.json" and pending and pending.pop():
            run.commit()
        return call.proceed()

    with intercepting(commit_meanwhile), pytest.raises(TargetConflict):
        run.steps["Prepare"].again()
    assert_alone(target)


@pytest.mark.parametrize("small", [True, False])
@pytest.mark.parametrize("if_exists", ["replace", "resume", slow("append")])
def test_a_later_job_is_refused_or_takes_the_target_over(target, if_exists, small):
    earlier = start(target)
    with pytest.raises(TargetConflict, match="unfinished"):
        start(target, 10, small)
    later = start(target, 10, small, if_exists=if_exists)
    with pytest.raises(TargetConflict, match="Another job has taken"):
        earlier.commit()
    later.finish()
    assert_alone(target, 10)


@pytest.mark.parametrize("has_renameat2", [True, False])
def test_a_folder_that_appears_meanwhile_is_kept(target, monkeypatch, has_renameat2):
    if not has_renameat2:
        monkeypatch.setattr(atomic_swap, "_LIBC", None)
    run = start(target)
    target.mkdir()
    with pytest.raises(TargetConflict):
        run.commit()
    assert os.listdir(target.parent) == [target.name] and not os.listdir(target)
    target.rmdir()
    start(target).finish()
    assert_alone(target)


def test_a_chunk_that_is_lost_before_the_commit_stops_it(target):
    run = start(target)
    (chunk,) = target.parent.glob(".*/*/tas/c/1/0/0")
    chunk.write_bytes(b"")
    with pytest.raises(DamagedStore, match="tas/c/1/0/0"):
        run.commit()
    assert not os.listdir(target.parent)
    start(target, if_exists="resume").finish()
    assert_alone(target)


def test_a_store_that_cannot_be_written_leaves_nothing_and_the_others_whole(tmp_path):
    catalogue = Catalogue.make("netcdf", tmp_path, "ab", count=1)

    def full_disk(call):
        if call.key == "zarr.json" and call.location.name.endswith("a.zarr"):
            raise StorageCheckFailed("The disk is full.")
        return call.proceed()

    with intercepting(full_disk):
        assert "1 of 2 stores" in failure(catalogue.opened() | catalogue.writer())
    assert os.listdir(catalogue.out) == ["b.zarr"]
    catalogue.assert_stored("b")


def test_an_error_that_ends_the_try_leaves_none_of_the_stores_that_took_turns(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(each_store, "_LANES", 1)
    catalogue, written = Catalogue.make("netcdf", tmp_path, "abc", count=1), set()

    def interrupt(call):
        if call.key == "zarr.json" and call.writes:
            raise KeyboardInterrupt
        if call.location.name.endswith(".zarr") and call.writes:
            written.add(call.location.name)
        return call.proceed()

    with intercepting(interrupt), pytest.raises(KeyboardInterrupt):
        list(catalogue.opened() | catalogue.writer())
    assert len(written) == 3
    assert not os.listdir(catalogue.out)
    list(catalogue.opened() | catalogue.writer())
    for name in "abc":
        catalogue.assert_stored(name)


def test_the_progress_counts_stores_that_are_still_to_be_planned(tmp_path, monkeypatch):
    catalogue, left = Catalogue.make("netcdf", tmp_path, "abc", count=1), [0]

    def hear(kind, detail):
        if kind == "plan":
            left.append(left[-1] + detail["work_bytes"])
        elif kind in ("expect", "advance") and detail[0] == "Writing":
            left.append(left[-1] + (detail[1] if kind == "expect" else -detail[1]))

    monkeypatch.setattr(events, "_listener", hear)
    list(catalogue.opened() | catalogue.writer())
    assert min(left[1:-1]) > 0 and left[-1] == 0


@pytest.mark.parametrize("why", ["bytes", "chunks", "folder", "long name", "network"])
def test_any_other_store_is_written_by_tasks(target, monkeypatch, why):
    dataset = maps(0, 6)
    limits = {"bytes": {"small_store_bytes": dataset.nbytes}, "chunks": {"small_store_parts": 6}}
    if why == "folder":
        target.mkdir(parents=True)
    elif why == "long name":
        target = target.with_name("x" * 243)
    elif why == "network":
        monkeypatch.setattr(machine, "filesystem_type", lambda path: "nfs4")
        machine._type_of_folder.cache_clear()
    with LIMITS.using(**limits.get(why, {})):
        run = serial.start_datasets([(0, dataset)], target, chunks={"time": 1})
    assert run.job is not None
    run.finish()
    assert_alone(target)


def test_an_atlas_without_any_count_gets_its_metrics(target):
    empty = cells.sample(rows=2, X=scipy.sparse.csr_matrix((2, 4), dtype="f4"))
    serial.atlas([("a", empty)], target, qc=True)
    assert cells.stored(target).obs["total_counts"].tolist() == [0, 0]


@pytest.fixture
def flushes(monkeypatch):
    """The paths that were flushed and the names that were given, in order. None is for all."""
    seen = []

    def noting(owner, name, note):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: seen.append(note(*args)) or real(*args))

    noting(durability, "flush", lambda path: os.path.normpath(path))
    noting(atomic_swap, "rename_if_absent", lambda *paths: paths)
    monkeypatch.setattr(durability, "sync_filesystem", lambda _: seen.append(None))
    return seen


def test_each_file_is_flushed_before_the_rename_and_the_new_name_after_it(target, flushes):
    start(target).finish()
    *before, (hidden, _), last = flushes
    inside = {os.path.join(hidden, path.relative_to(target)) for path in target.rglob("*")}
    assert set(before) >= {hidden, *inside}
    assert last == str(target.parent)


@pytest.mark.skipif(not hasattr(durability._LIBC, "sync_file_range"), reason="needs Linux")
def test_one_sync_serves_the_stores_that_were_written_before_it(tmp_path, flushes, monkeypatch):
    runs = [start(tmp_path / name) for name in "abcd"]
    with LIMITS.using(flushed_folders=1):
        runs[0].commit()
        assert None not in flushes
        flushes.clear()
        runs[1].commit(), runs[2].commit()
        assert [type(one) for one in flushes] == [type(None), tuple, str, tuple, str]
        flushes.clear()
        start(tmp_path / "later").commit()
        assert len(flushes) > len(list((tmp_path / "later").rglob("*")))

        # Another process may have been told of a failed write, in place of this one.
        monkeypatch.setattr(durability._LIBC, "sync_file_range", lambda *_: -1)
        monkeypatch.setattr(durability.ctypes, "get_errno", lambda: errno.EIO)
        with pytest.raises(StorageCheckFailed, match="Input/output"):
            runs[3].commit()
    climate.assert_no_store(tmp_path / "d")
