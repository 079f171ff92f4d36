"""The staging folder, shared by all processes on a machine."""

import os
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from beam_io import BeamIOError, SourceChanged, StorageCheckFailed, UnreadableFile
from beam_io.hdf5.files import open_file
from beam_io.netcdf.read.opening import OpenOptions, open_netcdf
from beam_io.storage import copies, machine, page_cache
from beam_io.storage.access import Access
from beam_io.storage.checks import pin_sources
from beam_io.storage.location import Location
from beam_io.storage.prefetch import staging_ahead
from beam_io.storage.source import Staging
from beam_io.storage.streams import keeping_open
from tests.support import climate, runners
from tests.support.command import CONTEXT, beam_io
from tests.support.formats import Archive

SIZE = 100_000


@pytest.fixture
def sources(tmp_path, server):
    def make(count=1, limit=None):
        for i in range(count):
            (tmp_path / f"{i}.bin").write_bytes(bytes([i]) * SIZE)
        locations = [Location.of(server.url(f"{i}.bin")) for i in range(count)]
        return pin_sources(locations, Staging(str(tmp_path / "staging"), limit))

    return make


def read_copy(source):
    with copies.local_path(source) as path:
        return Path(path).read_bytes()


def exit_with_check(source):
    sys.exit(read_copy(source) != bytes(SIZE))


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.slow
def test_eight_processes_share_one_download_though_the_first_is_killed(sources, server):
    (source,) = sources()
    server.before = lambda request: setattr(
        request, "stall_midway", 60 if len(server.gets()) == 1 else 0.2
    )
    first, *others = (CONTEXT.Process(target=exit_with_check, args=(source,)) for _ in range(8))
    first.start()
    wait_until(lambda: server.sent)
    for process in others:
        process.start()
    time.sleep(0.5)
    assert len(server.gets()) == 1
    first.kill()
    for process in (first, *others):
        process.join(60)
    assert [process.exitcode for process in others] == [0] * 7
    assert len(server.gets()) == 2


@pytest.mark.parametrize("damage", [lambda data: data[:-1], lambda data: b"x" + data[1:]])
def test_a_damaged_copy_heals(sources, server, damage):
    (source,) = sources()
    with copies.local_path(source) as path:
        copy = Path(path)
    time.sleep(0.02)  # Beyond the tick of the file system's clock.
    copy.write_bytes(damage(copy.read_bytes()))
    assert read_copy(source) == read_copy(source) == bytes(SIZE)
    assert len(server.gets()) == 2


def test_the_limit_holds_and_a_copy_in_use_stays(sources, tmp_path):
    first, *others = sources(6, limit=int(2.5 * SIZE))
    with copies.local_path(first) as held:
        for i, source in enumerate(others, 1):
            assert read_copy(source) == bytes([i]) * SIZE
            assert (
                sum(f.stat().st_size for f in (tmp_path / "staging").rglob("*") if f.is_file())
                <= 2.5 * SIZE
            )
        assert Path(held).read_bytes() == bytes(SIZE)


def test_a_copy_leaves_the_page_cache_after_its_last_use_but_stays_staged(
    sources, server, monkeypatch
):
    first, second = sources(2)
    advised = []
    monkeypatch.setattr(page_cache, "write_behind", lambda path, _: advised.append(Path(path)))
    with staging_ahead([first, second, first]) as using:
        for source, done in [(first, []), (second, [1]), (first, [1, 0])]:
            with using([source]):
                read_copy(source)
            assert [path.read_bytes()[0] for path in advised] == done
    assert read_copy(second) == bytes([1]) * SIZE
    assert len(server.gets()) == 2


def test_a_file_is_kept_open_for_its_next_part_and_is_closed_for_the_next_file(sources):
    opened = []
    first, second = sources(2, limit=SIZE)
    with keeping_open():
        for source in (first, first, second):
            with open_file(source) as file:
                opened.append((file, file.read(0, 1)))
    files, values = zip(*opened, strict=True)
    assert values == (b"\0", b"\0", b"\1")
    assert files[0] is files[1]
    assert all(file.stream.closed for file in files)


def test_a_kept_file_outlasts_another_that_is_opened_while_it_is_read(sources):
    first, second = sources(2)
    with keeping_open(), open_file(first) as outer:
        with open_file(second) as inner:
            assert inner.read(0, 1) == b"\1"
        assert outer.read(0, 1) == b"\0"


@pytest.mark.parametrize(
    ("changes", "reads_on", "error", "said"),
    [
        (True, False, SourceChanged, r"a\.nc changed"),
        (True, True, SourceChanged, r"a\.nc changed"),
        (False, True, UnreadableFile, r"a\.nc"),
    ],
)
def test_a_kept_file_is_checked_for_a_change_even_if_it_looks_damaged(
    tmp_path, changes, reads_on, error, said
):
    (path := tmp_path / "a.nc").write_bytes(b"no netCDF")
    (source,) = pin_sources([Location.of(str(path))], Staging())

    def read():
        with keeping_open():
            with open_file(source):
                pass
            if changes:
                path.write_bytes(b"something else")
            if reads_on:
                with open_file(source) as file:
                    _ = file.hdf5

    with pytest.raises(error, match=said):
        read()


def test_a_file_above_the_limit_is_refused_before_its_download(sources, server):
    with pytest.raises(
        StorageCheckFailed, match=r"needs 97.7 KiB of staging space, and staging_limit is 1000 B"
    ):
        read_copy(sources(limit=1000)[0])
    assert not server.gets()


def test_opening_many_files_evicts_no_copy_before_it_is_loaded(tmp_path, server):
    files = climate.series(tmp_path / "in")
    limit = max(file.stat().st_size for file in files) + 1
    found = Access.of(staging_limit=limit).pin(server.urls(files), stages=True)
    assert len(list(open_netcdf(found, OpenOptions(load=True)))) == len(files)
    assert server.sent == sum(file.stat().st_size for file in files)


def test_the_folder_is_private_and_no_link_is_followed(sources, tmp_path):
    (source,) = sources()
    (tmp_path / "staging").mkdir()
    (root := tmp_path / "staging" / f"beam-io-{os.getuid()}").symlink_to(tmp_path)
    with pytest.raises(StorageCheckFailed, match="it is a link"):
        read_copy(source)
    root.unlink()
    read_copy(source)
    assert stat.S_IMODE(root.stat().st_mode) == 0o700


@pytest.mark.slow
def test_a_local_run_leaves_nothing_unless_asked(tmp_path, server, target, temporary):
    urls = server.urls(Archive.make("netcdf", tmp_path / "in").files)
    beam_io("netcdf", *urls, "--target", target)
    assert not list(temporary.iterdir())
    for _ in range(2):
        beam_io(
            "netcdf",
            *urls,
            "--target",
            target,
            "--if-exists",
            "replace",
            "--staging-dir",
            tmp_path / "kept",
        )
    assert len(server.gets()) == 2 * len(urls)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("small", "length", "message"),
    [
        (
            "staging",
            True,
            "has 1.0 MiB free (it is a tmpfs, so its files count as memory), and http",
        ),
        ("staging", False, "--disk_size_gb"),
        ("out", True, "No space left on device"),
    ],
)
def test_a_full_disk_stops_the_job_with_the_reason(
    tmp_path, server, target, small, length, message
):
    runners.require_namespaces()
    server.length = length
    urls = server.urls(Archive.make("netcdf", tmp_path / "in", 1, large=True).files)
    (tmp_path / small).mkdir()
    script = f'{runners.private(tmp_path / small, "1m")} && "$@"; echo status $?; ls {target}'
    flags = ["--target", target, "--staging-dir", tmp_path / "staging", "--compressor", "none"]
    command = [
        "unshare",
        "-Urm",
        "sh",
        "-c",
        script,
        "sh",
        sys.executable,
        "-m",
        "beam_io",
        "netcdf",
        *urls,
        *flags,
    ]
    outcome = subprocess.run(command, capture_output=True, text=True)
    assert "status 1" in outcome.stdout
    assert "zarr.json" not in outcome.stdout
    assert message in outcome.stderr


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        (
            "0::/jobs/one",
            {
                "jobs/memory.max": "314572800",
                "jobs/one/memory.max": "max",
                "jobs/cpu.max": "50000 100000",
            },
        ),
        (
            "4:memory:/one\n3:cpu,cpuacct:/",
            {
                "memory/one/memory.limit_in_bytes": "314572800",
                "cpu/cpu.cfs_quota_us": "1",
                "cpu/cpu.cfs_period_us": "1",
            },
        ),
    ],
)
def test_a_cgroup_limit_refuses_a_plan_that_does_not_fit(
    tmp_path, target, monkeypatch, membership, limits
):
    for name, text in {"self": membership, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "self")
    assert machine.cores() == 1
    archive = Archive.make("netcdf", tmp_path / "in")
    with pytest.raises(BeamIOError, match=r"max_memory is 300\.0 MiB"):
        archive.convert(archive.files, target)
    climate.assert_no_store(target)
