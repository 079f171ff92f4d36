"""On storage that cannot make a late change fail, a job waits for those who may still make one."""

import fcntl
import os

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from beam_io import BeamIOError, TargetConflict
from beam_io.storage import atomic_swap, machine
from tests.support import climate, serial
from tests.support.climate import assert_equal, maps
from tests.support.marks import delete_marks

OLD, NEW, LATER = maps(0, 3, ("tas", "pr")), maps(9, 1), maps(4, 2, ("tas", "pr"))
REFUSAL = r"Another job is changing(.|\n)*delete the files \.beam_io-probe-busy-\*"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setenv("BEAM_IO_TIMEOUT", "0")
    monkeypatch.setenv("BEAM_IO_ATTEMPTS", "1")


def write(dataset, target, if_exists="replace"):
    return serial.datasets([(0, dataset)], target, if_exists=if_exists)


def before_first(monkeypatch, owner, name, wanted, action):
    """Gives a list that holds the call's arguments once the action has been taken."""
    real, taken = getattr(owner, name), []

    def stalling(*args, **kwargs):
        if not taken and wanted(*args):
            taken.append(args)
            action()
        return real(*args, **kwargs)

    monkeypatch.setattr(owner, name, stalling)
    return taken


def is_refused(target):
    with pytest.raises(TargetConflict, match=REFUSAL):
        write(LATER, target)


@pytest.mark.parametrize(("call", "key"), [("pipe_file", "/tas/c/"), ("rm_file", ".zarr/pr/c/")])
def test_no_job_takes_over_from_a_stalled_request(tmp_path, monkeypatch, call, key):
    write(OLD, target := f"memory:/{tmp_path}/a.zarr")
    stalled = before_first(
        monkeypatch, MemoryFileSystem, call, lambda _, p, *a: key in p, lambda: is_refused(target)
    )
    write(NEW, target)
    assert stalled
    assert_equal(climate.stored(target), NEW)
    write(LATER, target)
    assert_equal(climate.stored(target), LATER)


def test_an_unanswered_request_keeps_jobs_out_until_its_mark_is_deleted(tmp_path, monkeypatch):
    def time_out():
        raise TimeoutError

    target = f"memory:/{tmp_path}/a.zarr"
    before_first(monkeypatch, MemoryFileSystem, "pipe_file", lambda *a: "/tas/c/" in a[1], time_out)
    with pytest.raises(BeamIOError):
        write(NEW, target)
    is_refused(target)
    delete_marks(target)
    write(NEW, target, "resume")
    assert_equal(climate.stored(target), NEW)


def test_a_commit_on_another_machine_keeps_jobs_out(tmp_path, monkeypatch):
    """As on NFS, where each machine's lock on a folder is its own."""

    def from_elsewhere():
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(machine, "boot_id", lambda: "another")
            is_refused(target)

    monkeypatch.setattr(machine, "filesystem_type", lambda path: "nfs4")
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)
    write(OLD, target := tmp_path / "a.zarr")
    stalled = before_first(
        monkeypatch, atomic_swap, "swap_folders", lambda *_: True, from_elsewhere
    )
    write(NEW, target)
    assert stalled
    assert_equal(climate.stored(target), NEW)


@pytest.mark.parametrize(
    ("filesystem", "rebooted", "refused"),
    [("ext4", True, False), ("nfs4", False, False), ("nfs4", True, True)],
)
def test_a_killed_commit_is_in_the_way_only_where_its_lock_was_unseen(
    tmp_path, monkeypatch, filesystem, rebooted, refused
):
    def note():
        marks.extend(target.glob(".beam_io-probe-busy-*"))

    monkeypatch.setattr(machine, "filesystem_type", lambda path: filesystem)
    write(OLD, target := tmp_path / "a.zarr")
    marks = []
    before_first(monkeypatch, atomic_swap, "swap_folders", lambda *_: True, note)
    write(NEW, target)
    (mark,) = marks
    mark.touch()
    if rebooted:
        monkeypatch.setattr(machine, "boot_id", lambda: "another")
    if refused:
        is_refused(target)
        delete_marks(target)
    write(LATER, target)
    assert_equal(climate.stored(target), LATER)
    assert not [name for name in os.listdir(target) if name.startswith(".beam_io")]
