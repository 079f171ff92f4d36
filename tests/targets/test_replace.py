"""A replace never loses the old store before the new one is whole."""

import errno
import itertools
import json
import os
import shutil
import stat
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import zarr

import beam_io
from beam_io import BeamIOError
from beam_io.errors import DamagedStore, TargetConflict
from beam_io.limits import LIMITS
from beam_io.storage import atomic_swap, durability
from beam_io.storage.folder import intercepting, open_folder
from beam_io.storage.location import Location
from beam_io.targets.verify import verify
from beam_io.targets.zarr import swap
from tests.support import climate, serial, slow
from tests.support.climate import assert_equal, contents, maps, stored
from tests.support.marks import delete_marks

OLD, NEW = maps(0, 3, ("tas", "pr")), maps(10, 2)


def start(target, dataset=NEW, if_exists="replace", **options):
    options |= {"chunks": {"time": 1}, "if_exists": if_exists}
    return serial.start_datasets([(0, dataset)], target, **options)


def assert_replaced(target):
    assert_equal(stored(target), NEW)
    assert verify(Location.of(target)).ok
    assert not [path for path in Path(target).parent.rglob("*") if ".beam_io" in path.name]
    assert not (Path(target) / "pr").exists()


def refuse(*_):
    raise OSError(errno.EINVAL, "Invalid argument")


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    start(path := tmp_path_factory.mktemp("old") / "old.zarr", OLD).finish()
    return path


@pytest.fixture
def old(template, target):
    return shutil.copytree(template, target)


def test_a_replace_that_fails_leaves_the_old_store(tmp_path, old):
    before, source = contents(old), climate.save(NEW + 1000, tmp_path / "a.nc")
    with pytest.raises(BeamIOError):
        serial.netcdf([source], old, if_exists="replace", encoding={"tas": {"dtype": "i1"}})
    assert before.items() <= contents(old).items()
    assert verify(Location.of(old)).ok
    serial.datasets([(1, maps(3, 1, ("tas", "pr")))], old, if_exists="append")
    assert_equal(stored(old), maps(0, 4, ("tas", "pr")))
    assert not (old / ".beam_io").exists()


@pytest.mark.parametrize("zarr_format", [3, 2])
def test_another_tools_store_stays_until_the_commit(target, zarr_format):
    OLD.to_zarr(target, zarr_format=zarr_format, consolidated=zarr_format == 2)
    start(target).write()
    assert zarr.open_group(target, mode="r")["pr"][:].tolist() == OLD.pr.values.tolist()
    with pytest.raises(TargetConflict, match="cannot be resumed"):
        start(target, maps(20), "resume")
    assert start(target, if_exists="resume").finish().chunks == 0
    assert_replaced(target)


def test_a_store_with_a_damaged_manifest_is_replaced(old):
    next(old.rglob("*manifest.json")).write_text("{")
    start(old).finish()
    assert_replaced(old)


def test_a_link_stays_a_link_and_the_folder_keeps_its_mode(old):
    old.chmod(0o2750)
    (link := old.with_name("latest")).symlink_to(old)
    (run := start(link)).finish()
    run.steps["Prepare"].again()
    run.steps["SharePlan"].again()
    run.commit()
    assert link.is_symlink()
    assert stat.S_IMODE(old.stat().st_mode) == 0o2750
    assert_replaced(old)


@pytest.mark.parametrize("obstacle", [errno.EXDEV, errno.EACCES, "working folder"])
def test_a_folder_that_cannot_be_exchanged_is_replaced_from_within(old, monkeypatch, obstacle):
    """A mount point gives the first error, and a parent that cannot be written the second."""
    inode, rename = old.stat().st_ino, Path.rename

    def guarded(self, to):
        if Path(to).parent == old.parent:
            raise OSError(obstacle, os.strerror(obstacle))
        return rename(self, to)

    if obstacle == "working folder":
        monkeypatch.chdir(old)
    else:
        monkeypatch.setattr(Path, "rename", guarded)
    start(old).finish()
    assert old.stat().st_ino == inode
    assert_replaced(old)


def test_an_old_store_that_cannot_be_moved_is_put_back(old, monkeypatch):
    rename = Path.rename
    monkeypatch.setattr(atomic_swap, "swap_folders", refuse)
    monkeypatch.setattr(Path, "rename", lambda p, to: (refuse if p.name == "pr" else rename)(p, to))
    with pytest.raises(BeamIOError, match="could not take the place"):
        start(old).finish()
    assert_equal(stored(old), OLD)


def test_a_job_that_was_taken_over_just_before_its_exchange_changes_nothing(old, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    lockless = Mock(flock=no_locks, LOCK_EX=0, LOCK_NB=0)
    monkeypatch.setattr("beam_io.storage.folder.disk.fcntl", lockless)
    first, exchange, later = start(old, maps(20)).write(), atomic_swap.swap_folders, []

    def overtaken(*folders):
        delete_marks(old)  # By someone who takes the job for dead.
        later.append(start(old))
        exchange(*folders)

    with monkeypatch.context() as patch, pytest.raises(TargetConflict):
        patch.setattr(atomic_swap, "swap_folders", overtaken)
        first.commit()
    assert_equal(stored(old), OLD)
    later[0].finish()
    assert_replaced(old)


class Killed(BaseException):
    pass


def commit_until(run, at, monkeypatch):
    """Nothing changes from the swap's `at`-th change on. False if the commit has fewer."""
    changes, begun = itertools.count(), []

    def mortal(function):
        def change(*arguments, **options):
            if begun and next(changes) >= at:
                raise Killed
            return function(*arguments, **options)

        return change

    def remotely(call):
        changing = call.location.remote and (call.writes or call.operation == "delete")
        return (mortal(call.proceed) if changing else call.proceed)()

    with monkeypatch.context() as patch, intercepting(remotely):
        patch.setattr(swap, "swap", lambda *a, real=swap.swap: (begun.append(1), real(*a)))
        for owner, names in {
            Path: ["rename"],
            shutil: ["rmtree"],
            atomic_swap: ["swap_folders"],
        }.items():
            for name in names:
                patch.setattr(owner, name, mortal(getattr(owner, name)))
        try:
            run.commit()
        except Killed:
            return True
    return False


def seen(target):
    """What a reader finds: one whole store, or none."""
    try:
        zarr.open_group(target, mode="r")
    except FileNotFoundError:
        return "none"
    dataset = stored(target)
    assert_equal(dataset, OLD if "pr" in dataset else NEW)
    return "old" if "pr" in dataset else "new"


@pytest.mark.parametrize(
    ("way", "zarr_format", "every"),
    [
        ("exchange", 3, 1),
        ("move", 3, 5),
        ("copy", 2, 13),
        *(slow(w, f, 1) for w in ("move", "copy") for f in (3, 2)),
    ],
)
def test_a_commit_killed_anywhere_is_finished(
    template, tmp_path, monkeypatch, way, zarr_format, every
):
    if way == "move":
        monkeypatch.setattr(atomic_swap, "swap_folders", refuse)
    states = []
    for at in itertools.count(0, every):
        target = tmp_path / str(at) / "a.zarr"
        place = str(target) if way != "copy" else f"memory:/{target}"
        store = open_folder(Location.of(place))
        for file in (file for file in template.rglob("*") if file.is_file()):
            store.put(str(file.relative_to(template)), file.read_bytes())
        killed = commit_until(start(place, zarr_format=zarr_format).write(), at, monkeypatch)
        states.append(seen(place))
        if way == "copy":
            delete_marks(place)
        again = start(place, if_exists=("resume", "replace")[at % 2], zarr_format=zarr_format)
        assert seen(place) != "none"
        again.finish()
        assert seen(place) == "new"
        assert not {".beam_io", "pr"} & set(store.names())
        assert way == "copy" or os.listdir(target.parent) == ["a.zarr"]
        if not killed:
            break
    order = ["old", "new"] if way == "exchange" else ["old", "none", "new"]
    assert [state for state, _ in itertools.groupby(states)] == order


def test_a_copy_that_is_dropped_publishes_nothing(tmp_path):
    start(target := f"memory:/{tmp_path}/a.zarr", OLD).finish()

    def dropping(call):
        return (call.operation, call.key) == ("copy", "tas/c/1/0/0") or call.proceed()

    with intercepting(dropping), pytest.raises(DamagedStore, match="tas/c/1/0/0"):
        start(target).finish()
    assert seen(target) == "none"
    start(target, if_exists="resume").finish()
    assert seen(target) == "new"


@pytest.mark.parametrize("few", [True, False])
def test_every_file_is_on_the_disk_before_the_root_exists(target, monkeypatch, few):
    run, before, after = start(target).write(), set(), set()

    def record(*inodes):
        (after if (target / "zarr.json").exists() else before).update(inodes)

    def everything():
        return {path.stat().st_ino for path in target.rglob("*")}

    monkeypatch.setattr(os, "fsync", lambda descriptor: record(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(durability, "sync_filesystem", lambda _: record(*everything()))
    with LIMITS.using(flushed_files=1000 if few else 2):
        run.commit()
    assert everything() <= before
    assert target.stat().st_ino in after


def test_the_commit_and_a_resume_never_hold_a_whole_listing(target):
    with intercepting(lambda call: refuse() if call.operation == "entries" else call.proceed()):
        start(target).write()
        assert start(target, if_exists="resume").finish().chunks == 0


def applying(function, source, target, if_exists, **options):
    opened = serial.Pipeline().create([str(source)]) | beam_io.OpenNetCDF()
    changed = opened | beam_io.Apply(function) if function else opened
    return serial.Run(changed, beam_io.WriteToZarr(target, if_exists=if_exists, **options)).write()


def adding(amount):
    return lambda dataset: dataset + amount


@pytest.mark.parametrize("finished", [False, True])
def test_a_resume_under_another_function_redoes_the_work(tmp_path, target, finished):
    source = climate.save(NEW, tmp_path / "a.nc")
    run = applying(adding(1), source, target, "fail")
    if finished:
        run.commit()
    run = applying(adding(2), source, target, "resume")
    if finished:
        np.testing.assert_array_equal(stored(target).tas, NEW.tas + 1)
    assert any("Apply has another function" in note for note in run.commit().notes)
    np.testing.assert_array_equal(stored(target).tas, NEW.tas + 2)
    again = applying(adding(2), source, target, "resume").commit()
    assert "The store was complete already." in again.notes
    climate.save(NEW + 5, source)
    with pytest.raises(TargetConflict, match="these sources are changed"):
        applying(adding(3), source, target, "resume")


def test_an_append_under_another_function_is_refused(tmp_path, target):
    def append(step, function, **options):
        source = climate.save(maps(step, 1), tmp_path / f"{step}.nc")
        return applying(function, source, target, "append", **options).commit()

    append(0, adding(1))
    append(1, adding(1))
    for function in (adding(2), None):
        with pytest.raises(beam_io.SchemaConflict, match=r"were not read like .*Apply"):
            append(2, function)
    assert stored(target).sizes["time"] == 2
    assert any(
        note.startswith("Warning") for note in append(2, adding(2), accept="other-function").notes
    )
    assert not any(note.startswith("Warning") for note in append(3, adding(2)).notes)
    np.testing.assert_array_equal((stored(target).tas - maps(0, 4).tas)[:, 0, 0], [1, 1, 2, 2])
    (manifest,) = target.rglob("beam_io_manifest.json")
    assert json.loads(manifest.read_text())["options"]["accept"] == ["other-function"]
