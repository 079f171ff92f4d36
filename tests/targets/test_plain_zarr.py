"""if_exists, the commit, and verification."""

import itertools
import json
import os
import random
import re
import shutil
import signal
import time
import warnings

import numpy as np
import pytest
import xarray as xr
import zarr
from packaging.version import Version

from beam_io import BeamIOError, SchemaConflict, events
from beam_io.errors import DamagedStore, TargetConflict
from beam_io.limits import LIMITS
from beam_io.manifest import schema
from beam_io.storage.folder import intercepting
from beam_io.storage.location import Location
from beam_io.targets import version_check
from beam_io.targets.stores import open_store
from beam_io.targets.verify import verify
from beam_io.targets.zarr import commit, job_record
from beam_io.transforms.steps import only
from tests.support import ROOT, cells, climate, serial
from tests.support.climate import assert_equal, assert_no_store, contents, maps, save, stored
from tests.support.command import CONTEXT, beam_io
from tests.support.formats import Archive


@pytest.fixture
def archive(kind, tmp_path):
    return Archive.make(kind, tmp_path / "in")


def sound(target):
    return verify(Location.of(target)).ok


def start(target, first=0, steps=6, **options):
    return serial.start_datasets(
        [(first, maps(first, steps))], target, chunks={"time": 4}, **options
    )


def test_an_existing_store_is_kept_by_default_and_replaced_on_request(archive, target):
    archive.convert(archive.files, target, **archive.small_chunks)
    with pytest.raises(TargetConflict, match="already holds a store"):
        archive.convert(archive.files[:1], target)
    archive.assert_stored(target)
    archive.convert(archive.files[:1], target, if_exists="replace")
    archive.convert(archive.files[:1], fresh := target.with_name("fresh"))
    assert contents(target) == contents(fresh)


def test_replace_deletes_nothing_until_the_plan_has_passed(target):
    start(target).finish()
    with pytest.raises(SchemaConflict):
        serial.datasets([(0, maps(0)), (1, maps(1))], target, if_exists="replace")
    assert_equal(stored(target), maps(0, 6))


@pytest.mark.parametrize("if_exists", ["fail", "replace", "append", "resume"])
@pytest.mark.parametrize("name", ["thesis.tex", "zarr.json"])
def test_a_folder_that_is_no_store_is_never_touched(target, if_exists, name):
    target.mkdir(parents=True)
    (target / name).write_text("precious")
    with pytest.raises(TargetConflict, match="is not a Zarr store"):
        start(target, if_exists=if_exists)
    assert contents(target) == {name: b"precious"}


def test_replace_spares_sources_and_whatever_a_link_points_to(tmp_path, target):
    start(target).finish()
    (target / "link").symlink_to((outside := save(maps(), tmp_path / "kept" / "a.nc")).parent)
    inside = save(maps(), target / "a.nc")
    with pytest.raises(TargetConflict, match=r"more than a store: a\.nc, link\."):
        serial.netcdf([inside], target, lambda ds: ds * 2, if_exists="replace")
    (target / "link").unlink()
    os.renames(inside, disguised := target / "tas/c/9/0/0")
    with pytest.raises(TargetConflict, match="would delete the sources"):
        serial.netcdf([disguised], target, if_exists="replace")
    disguised.unlink()
    disguised.symlink_to(outside.parent)
    serial.netcdf([outside], target, if_exists="replace")
    assert outside.exists()


def test_a_target_that_cannot_be_written_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(BeamIOError, match=r"cannot be written.*Not a directory"):
        start(tmp_path / "file" / "a.zarr")


@pytest.mark.parametrize("zarr_format", [3, 2])
def test_each_object_is_written_once_and_the_root_last(archive, target, zarr_format):
    written = []

    def recording(call):
        if call.writes:
            if call.key.endswith(("zarr.json", ".zattrs")) and "/" in call.key:
                assert_no_store(target)
            written.append(call.key)
        return call.proceed()

    options = archive.small_chunks | {"zarr_format": zarr_format}
    with intercepting(recording):
        archive.convert(archive.files, target, **options)
    objects = [key for key in written if not key.startswith(".beam_io")]
    assert len(objects) == len(set(objects)) == len(contents(target)) + 1
    assert objects[-1] == ("zarr.json" if zarr_format == 3 else ".zgroup")


@pytest.mark.parametrize("zarr_format", [3, 2])
@pytest.mark.parametrize("consolidated", [True, False])
def test_readers_give_no_warning(target, zarr_format, consolidated):
    start(target, zarr_format=zarr_format).finish()
    with warnings.catch_warnings(action="error"):
        assert len(zarr.open_group(target, mode="r", use_consolidated=consolidated).members()) == 4
        xr.open_zarr(target, consolidated=consolidated).load()


def test_of_two_jobs_only_one_publishes(target):
    first = start(target)
    with pytest.raises(TargetConflict, match="Another job is writing"):
        start(target, 10)
    first.write()
    second = start(target, 10, if_exists="replace").write()
    for late_step in (first.write, first.commit):
        with pytest.raises(TargetConflict, match="another job has taken it over"):
            late_step()
    assert_no_store(target)
    second.commit()
    assert_equal(stored(target), maps(10, 6))


def test_a_writer_that_cannot_see_the_prepared_store_writes_nothing(target):
    run = start(target)
    target.parent.rename(target.parent.with_name("elsewhere"))
    with pytest.raises(
        BeamIOError, match=r"cannot see .*the store that the job prepared is not there"
    ):
        run.write()
    assert not target.parent.exists()


def test_of_two_appends_only_one_publishes(target):
    start(target).finish()
    first, second = (
        start(target, 6, if_exists="append").write(),
        start(target, 20, if_exists="append"),
    )
    second.finish()
    with pytest.raises(TargetConflict):
        first.commit()
    assert_equal(stored(target), xr.concat([maps(0, 6), maps(20, 6)], "time"))


@pytest.mark.parametrize("victim", ["tas/c/1/0/0", "tas/zarr.json", "zarr.json"])
def test_a_write_that_the_store_drops_is_caught(target, victim):
    def dropping(call):
        return (call.writes and call.key == victim) or call.proceed()

    with intercepting(dropping), pytest.raises(DamagedStore, match=victim):
        start(target).finish()
    assert_no_store(target)
    start(target, if_exists="resume").finish()
    assert_equal(stored(target), maps(0, 6))


def convert_and_die(archive, target, options, at, log):
    """Runs in a process of its own, and is killed just before its `at`-th change to storage."""
    LIMITS.direct_bytes = LIMITS.slab_bytes = LIMITS.tile_bytes = 64
    changes = itertools.count()

    def mortal(call):
        if call.writes or call.operation in ("delete", "delete_tree"):
            if next(changes) == at:
                os.kill(os.getpid(), signal.SIGKILL)
            with log.open("a") as file:
                print(call.operation, call.key, file=file)
        return call.proceed()

    with intercepting(mortal):
        archive.convert(archive.files, target, **options)


def run_in_process(archive, target, options, at=-1):
    """Gives the keys that were changed."""
    (log := target.with_suffix(".log")).unlink(missing_ok=True)
    log.touch()
    process = CONTEXT.Process(target=convert_and_die, args=(archive, target, options, at, log))
    process.start()
    process.join(100)
    assert process.exitcode == (0 if at < 0 else -signal.SIGKILL)
    return [line.partition(" ")[2] for line in log.read_text().splitlines()]


JOBS = {
    "blocks": ("netcdf", {"chunks": {"time": 2}, "zarr_format": 2}),
    "series": ("netcdf", {"chunks": {"time": -1, "lat": 1, "lon": 1}}),
    "cells": ("h5ad", {"chunk_rows": 2, "zarr_format": 2, "qc": True}),
}


@pytest.mark.slow
@pytest.mark.parametrize("job", JOBS)
def test_a_job_killed_anywhere_resumes_to_the_same_store(tmp_path, job):
    kind, options = JOBS[job]
    archive = Archive.make(kind, tmp_path / "in")
    changes = run_in_process(archive, whole := tmp_path / "whole.zarr", options)
    assert any(key.startswith("slab") for key in changes) == (job == "series")
    root = max(i for i, key in enumerate(changes) if key in ("zarr.json", ".zgroup"))
    for at in {
        *random.Random(0).sample(range(root), 5),
        root - 1,
        root,
        root + 1,
        len(changes) - 1,
    }:
        target = tmp_path / f"{at}.zarr"
        done = run_in_process(archive, target, options, at)
        archive.assert_stored(target) if at > root else assert_no_store(target)
        redone = run_in_process(archive, target, options | {"if_exists": "resume"})
        assert contents(target) == contents(whole)
        assert not target.with_suffix(".zarr.scratch").exists()
        finished = {key for key in done if "receipts" in key or key.startswith("slab")}
        assert not finished & set(redone)


@pytest.mark.slow
@pytest.mark.parametrize("zarr_format", [3, 2])
def test_an_append_killed_anywhere_leaves_the_old_store_or_the_new(archive, tmp_path, zarr_format):
    options = archive.small_chunks | {"zarr_format": zarr_format, "if_exists": "append"}
    archive.convert(archive.files[:1], base := tmp_path / "base.zarr", **options)
    changes = run_in_process(archive, shutil.copytree(base, tmp_path / "whole.zarr"), options)
    root = max(i for i, key in enumerate(changes) if key in ("zarr.json", ".zmetadata"))
    for at in {*random.Random(0).sample(range(root), 3), root, root + 1, root + 2}:
        run_in_process(
            archive, target := shutil.copytree(base, tmp_path / f"{at}.zarr"), options, at
        )
        archive.assert_stored(target, archive.files if at > root else archive.files[:1])
        assert sound(target)
        archive.convert(archive.files, target, **options)
        archive.assert_stored(target)
        assert sound(target)
        assert not (target / ".beam_io").exists()


@pytest.mark.slow
def test_a_replace_killed_anywhere_leaves_the_old_store_or_the_new(tmp_path):
    archive, options = Archive.make("netcdf", tmp_path / "in", 2), {"if_exists": "replace"}
    archive.convert(archive.files[:1], base := tmp_path / "base.zarr")
    changes = run_in_process(archive, whole := shutil.copytree(base, tmp_path / "w.zarr"), options)
    root = next(i for i, key in enumerate(changes) if re.search(r"next-\w+/zarr.json", key))
    claimed = changes.index(".beam_io/claim.json") + 1
    for at in (claimed, root // 2, root, root + 1):
        target = shutil.copytree(base, tmp_path / f"{at}.zarr")
        run_in_process(archive, target, options, at)
        archive.assert_stored(target, archive.files if at > root else archive.files[:1])
        archive.convert(archive.files, target, if_exists="resume")
        assert contents(target) == contents(whole)
    assert not list(tmp_path.rglob("*.beam_io*"))


@pytest.mark.parametrize(("name", "found"), [("xarray", "2025.1.1"), ("zarr", "3.0.10")])
def test_a_writer_refuses_a_library_that_is_too_old(archive, target, monkeypatch, name, found):
    lines = (ROOT / "tests/oldest.txt").read_text().splitlines()[1:]
    versions = dict(line.split("==") for line in lines)
    assert {n: Version(v) for n, v in versions.items()} == {
        n: Version(v) for n, v in version_check.OLDEST.items()
    }
    monkeypatch.setattr(version_check, "version", versions.get)
    archive.writer(target)
    versions[name] = found
    with pytest.raises(BeamIOError, match=rf"needs {name} \S+ or newer \({found} is installed"):
        archive.writer(target)


def test_resume_refuses_changed_sources_or_options(tmp_path, target):
    files = climate.series(tmp_path)
    serial.start_datasets([(str(f), serial.open_one(f)) for f in files], target).write()
    with pytest.raises(TargetConflict, match=r"compressor was 'zstd' and is now 'lz4'"):
        serial.netcdf(files, target, if_exists="resume", compressor="lz4")
    with pytest.raises(TargetConflict, match=r"these sources are changed: .*f0.nc"):
        serial.netcdf(files, target, if_exists="resume", step=lambda ds: ds + 1)
    save(maps(3, 4) + 1, files[1])
    with pytest.raises(
        TargetConflict, match=r"changed: \S*f1.nc; these sources are gone: \S*f2.nc"
    ):
        serial.netcdf(files[:2], target, if_exists="resume")


def test_resume_refuses_other_values_that_no_file_holds(target):
    start(target).write()
    with pytest.raises(TargetConflict, match="these sources are changed: key 0"):
        serial.datasets([(0, maps(0, 6) + 1)], target, chunks={"time": 4}, if_exists="resume")


def test_resume_in_icechunk_keeps_nothing_that_another_step_wrote(tmp_path, target):
    file = save(maps(), tmp_path / "a.nc")
    serial.start_datasets([(str(file), serial.open_one(file))], target, icechunk=True).write()
    result = serial.netcdf([file], target, if_exists="resume", step=lambda ds: ds + 1)
    assert any(note.startswith("Redone in full: ") for note in result.notes)
    store = open_store(Location.of(target)).zarr_store()
    np.testing.assert_array_equal(xr.open_zarr(store, consolidated=False).tas, maps().tas + 1)


def test_a_later_try_of_prepare_writes_the_same_record(target, monkeypatch):
    start(target)
    first, now = (target / job_record.KEY).read_bytes(), time.time()
    monkeypatch.setattr(time, "time", lambda: now + 10)
    start(target, if_exists="resume")
    assert (target / job_record.KEY).read_bytes() == first


@pytest.mark.parametrize("kept", [0, 5, 40, -1])
def test_a_job_whose_record_is_cut_is_resumed_only_as_it_was(target, kept):
    start(target).write()
    (path := target / job_record.KEY).write_bytes(path.read_bytes()[:kept])
    with pytest.raises(TargetConflict, match="had other sources or options"):
        start(target, if_exists="resume", compressor="lz4")
    assert start(target, if_exists="resume").finish().chunks == 0
    assert_equal(stored(target), maps(0, 6))


@pytest.mark.parametrize("passes", [1, 2])
def test_the_work_that_is_announced_is_the_work_that_is_done(target, monkeypatch, passes, request):
    for limit in ("direct_bytes", "slab_bytes", "tile_bytes") * (passes - 1):
        monkeypatch.setattr(LIMITS, limit, 48)
    heard = []
    events.listen(lambda *event: heard.append(event))
    request.addfinalizer(lambda: events.listen(None))

    def job(files, **options):
        heard.clear()
        elements = [(number, maps(3 * number, 3)) for number in range(files)]
        run = serial.start_datasets(elements, target, chunks={"time": 8, "lat": 1}, **options)
        (plan,) = (detail for kind, detail in heard if kind == "plan")
        run.write()
        steps = [detail for kind, detail in heard if kind == "advance"]
        assert plan["work_bytes"] == sum(size for phase, size in steps if phase == "Writing")
        return run, plan["work_bytes"]

    _, whole = job(5)
    (target / "tas/c/0/0/0").unlink()
    resumed, rest = job(5, if_exists="resume")
    resumed.commit()
    assert 0 < rest < whole
    assert job(7, if_exists="append")[1] > 0


def test_resume_rewrites_a_chunk_that_was_altered_meanwhile(target):
    start(target).write()
    chunk = target / "tas/c/0/0/0"
    chunk.write_bytes(bytes(chunk.stat().st_size))
    assert start(target, if_exists="resume").finish().notes == (
        "Resumed: 3 of 4 tasks were finished.",
    )
    assert_equal(stored(target), maps(0, 6))


@pytest.mark.parametrize("options", [{}, {"shards": {"time": 8}}, {"zarr_format": 2}], ids=str)
def test_appends_fill_the_last_chunk_and_skip_what_is_there(tmp_path, target, options):
    files = [
        save(maps(3 * i), tmp_path / f"{i}.nc", time={"units": f"days since 200{i}-01-01"})
        for i in range(4)
    ]
    for count, new in ((1, 1), (3, 2), (4, 1), (4, 0)):
        before = contents(target)
        assert (
            serial.netcdf(
                files[:count], target, if_exists="append", chunks={"time": 4}, **options
            ).files
            == new
        )
        assert_equal(stored(target), maps(0, 3 * count))
        assert sound(target)
    assert contents(target) == before
    assert zarr.open_group(target)["time"].chunks == ((3,) if "zarr_format" in options else (12,))


PACKED = {"dtype": "i2", "scale_factor": 0.125, "_FillValue": -1}


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (maps(3) + 0.01, "the store's encoding .* cannot hold"),
        (maps(3) + 5000, "the store's encoding .* cannot hold"),
        (maps(2) + 1, r"has 1 step \(2000-01-03\) .* already, with other values"),
        (maps(3, ny=4), "has the size 3 in the store"),
        (maps(3).assign_coords(lat=[1.0, 2, 3]), "one value of 'lat' for all steps"),
        (maps(3, names=("tas", "pr")), "'pr' is in .* but not in the store"),
        (maps(3).drop_vars("tas"), "'tas' is in the store but not in"),
        (
            maps(3).assign(tas=lambda ds: ds.tas.assign_attrs(units="m")),
            "has units 'K' in the store",
        ),
    ],
)
def test_an_append_that_does_not_fit_changes_nothing(tmp_path, target, new, message):
    serial.netcdf([save(maps(), tmp_path / "a.nc", tas=PACKED)], target, chunks={"time": 4})
    before = contents(target)
    with pytest.raises(SchemaConflict, match=message):
        serial.netcdf([save(new, tmp_path / "b.nc")], target, if_exists="append")
    assert contents(target) == before


def test_an_append_follows_the_dimensions_that_variables_gained(corpus, target):
    files = sorted((corpus / "netcdf/series/arm_met_daily").iterdir())
    serial.netcdf(files[:2], target)
    serial.netcdf(files[2:], target, if_exists="append")
    for file in files:
        climate.assert_holds(stored(target), climate.read(file))


def test_an_append_can_skip_overlapping_steps_and_fill_holes(target):
    serial.datasets([(0, maps(0, 3, ("tas", "pr")))], target)
    serial.datasets([(1, maps(1, 4))], target, if_exists="append", overlap="first", missing="fill")
    assert_equal(stored(target), xr.merge([maps(0, 5), maps(0, 3, ("tas", "pr")).pr], join="outer"))


def test_a_store_from_another_tool_is_not_appended_to(target):
    maps().to_zarr(target, zarr_format=2)
    with pytest.raises(TargetConflict, match="has no beam_io manifest"):
        start(target, 3, if_exists="append")


@pytest.mark.parametrize("shards", [None, {"time": 2}])
def test_verify_names_every_lost_or_altered_chunk(target, shards):
    dataset = maps(0, 9).where(lambda ds: ds.time > ds.time[3])
    serial.datasets([(0, dataset)], target, chunks={"time": 1}, shards=shards, compressor="none")
    assert "matches its manifest" in beam_io("verify", target).out
    (target / "tas/c/0/0/0").unlink()
    (target / "tas/c/3/0/0").unlink()
    (chunk := target / "tas/c/4/0/0").write_bytes(b"\1" + chunk.read_bytes()[1:])
    report = json.loads(beam_io("verify", target, "--json", status=1).out)
    assert (report["lost"], report["altered"]) == (["tas/c/0/0/0", "tas/c/3/0/0"], ["tas/c/4/0/0"])


def test_a_damaged_scratch_object_is_caught_and_made_anew(target, monkeypatch):
    for limit in ("direct_bytes", "slab_bytes", "tile_bytes"):
        monkeypatch.setattr(LIMITS, limit, 48)
    elements, chunks = [(0, maps(0, 12))], {"lat": 1, "lon": 1}
    run = serial.start_datasets(elements, target, chunks=chunks, max_memory="2GB")
    run.write_first()
    slab = next(target.parent.rglob("slab*"))
    slab.write_bytes(slab.read_bytes()[::-1])
    with pytest.raises(DamagedStore, match="scratch object"):
        run.write_second()
    serial.datasets(elements, target, chunks=chunks, if_exists="resume")
    assert_equal(stored(target), maps(0, 12))


@pytest.mark.parametrize("name", ["netcdf-3", "netcdf-2", "h5ad-3", "h5ad-2"])
def test_a_store_with_a_version_1_manifest_still_verifies_and_grows(tmp_path, name):
    """The stores in the archive are never regenerated. A new format version adds its own."""
    shutil.unpack_archive(ROOT / "tests/stores/version-1.tar.xz", tmp_path, filter="data")
    target = tmp_path / name
    assert sound(target)
    if name.startswith("netcdf"):
        assert (
            serial.datasets([(0, maps(0, 6)), (1, maps(6))], target, if_exists="append").files == 1
        )
        assert_equal(stored(target), maps(0, 9))
    else:
        both = [(name, cells.sample(name)) for name in "ab"]
        assert serial.atlas(both, target, if_exists="append").files == 1
        expected = np.vstack([cells.dense(cells.sample(name).X) for name in "ab"])
        np.testing.assert_array_equal(cells.dense(cells.stored(target).X), expected)
        np.testing.assert_array_equal(
            cells.stored(target).var["total_counts"], expected.sum(axis=0)
        )


def test_a_manifest_from_the_future_is_refused(target):
    start(target).finish()
    (path,) = target.rglob("*manifest.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": schema.VERSION + 1}))
    with pytest.raises(BeamIOError, match="newer beam_io"):
        sound(target)


def test_a_stalled_try_of_prepare_spares_the_finished_store(target):
    (run := start(target, if_exists="replace")).finish()
    run.steps["Prepare"].again()
    run.steps["SharePlan"].again()
    assert only(list(run.steps["SharePlan"].job)).transaction.idle
    assert_equal(stored(target), maps(0, 6))


def test_gene_metrics_survive_two_interrupted_appends(target, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    def stop_before_the_root(call):
        return stop() if (call.operation, call.key) == ("put", "zarr.json") else call.proceed()

    samples = [(name, cells.sample(name)) for name in "abc"]
    serial.atlas(samples[:1], target, qc=True)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(commit, "clean_up", stop)
        serial.atlas(samples[:2], target, if_exists="append")
    with intercepting(stop_before_the_root), pytest.raises(KeyboardInterrupt):
        serial.atlas(samples, target, if_exists="append")
    serial.atlas(samples, target, if_exists="append")
    expected = sum(cells.dense(sample.X).sum(axis=0) for _, sample in samples)
    np.testing.assert_array_equal(cells.stored(target).var["total_counts"], expected)


@pytest.mark.parametrize("zarr_format", [3, 2])
@pytest.mark.parametrize("last", ["var/total_counts", ".zmetadata zarr.json"])
def test_no_reader_sees_gene_metrics_of_other_cells(target, zarr_format, last):
    def put_and_die(call):
        result, key = call.proceed(), call.key
        if call.operation == "put" and (key in last.split() or key.startswith(f"{last}/")):
            raise KeyboardInterrupt
        return result

    def check(cell_counts):
        atlas = cells.stored(target)
        assert atlas.n_obs in cell_counts
        np.testing.assert_array_equal(atlas.var["total_counts"], cells.dense(atlas.X).sum(axis=0))

    samples = [(name, cells.sample(name)) for name in "ab"]
    old, new = np.cumsum([sample.n_obs for _, sample in samples])
    serial.atlas(samples[:1], target, qc=True, zarr_format=zarr_format)
    with intercepting(put_and_die), pytest.raises(KeyboardInterrupt):
        serial.atlas(samples, target, if_exists="append")
    if zarr_format == 3:
        check([old, new])
    else:
        with pytest.raises(ValueError, match="closed until beam_io has finished an append"):
            cells.stored(target)
        with pytest.raises(TargetConflict, match="run that append again"):
            sound(target)
    if (zarr_format, last) == (2, "var/total_counts"):
        with pytest.raises(TargetConflict, match="run that append again"):
            serial.atlas(samples[:1], target, if_exists="append")
    serial.atlas(samples, target, if_exists="append")
    check([new])
    assert sound(target)


def touch(file):
    os.utime(file, ns=(0, file.stat().st_mtime_ns + 10**9))


def versions(target):
    return {source.name: source.version for source in open_store(Location.of(target)).sources}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"zarr_format": 2}, {"icechunk": True}], ids=str)
def test_an_append_of_a_touched_file_commits_only_its_version(archive, target, options):
    archive.convert(archive.files, target, **options)
    touch(archive.files[0])
    first, second = (archive.convert(archive.files, target, if_exists="append") for _ in "12")
    assert (first.files, first.chunks, second.snapshot) == (0, 0, first.snapshot)
    assert "The store already has every source." in second.notes
    assert versions(target) == {str(f): f"mtime {f.stat().st_mtime_ns}" for f in archive.files}
    assert sound(target)


@pytest.mark.parametrize("zarr_format", [3, 2])
def test_a_manifest_that_fits_the_old_root_is_written_last(tmp_path, target, zarr_format):
    def put_or_die(call):
        if call.writes and "manifest" in call.key:
            raise KeyboardInterrupt
        return call.proceed()

    files = climate.series(tmp_path)
    serial.netcdf(files, target, zarr_format=zarr_format)
    before, options = versions(target), {"if_exists": "append", "attrs": {"title": "New"}}
    touch(files[0])
    with intercepting(put_or_die), pytest.raises(KeyboardInterrupt):
        serial.netcdf(files, target, **options)
    assert (versions(target), stored(target).attrs["title"]) == (before, "New")
    serial.netcdf(files, target, **options)
    assert versions(target) != before
    assert sound(target)


def test_an_append_with_no_cells_opens_a_closed_store_as_it_was(tmp_path, target):
    def put_and_die(call):
        result = call.proceed()
        if call.operation == "put" and call.key.startswith("var/total_counts/"):
            raise KeyboardInterrupt
        return result

    archive = Archive.make("h5ad", tmp_path / "in")
    archive.convert(archive.files[:1], target, qc=True, zarr_format=2)
    with intercepting(put_and_die), pytest.raises(KeyboardInterrupt):
        archive.convert(archive.files, target, if_exists="append")
    touch(archive.files[0])
    archive.convert(archive.files[:1], target, if_exists="append")
    atlas = cells.stored(target)
    np.testing.assert_array_equal(atlas.var["total_counts"], cells.dense(atlas.X).sum(axis=0))
    assert sound(target)
