"""Icechunk as a target."""

import datetime
import json
import os
import pickle
import shutil
import sys
import uuid

import anndata
import apache_beam as beam
import fsspec
import gcsfs
import icechunk
import numpy as np
import pytest
import xarray as xr
import zarr
from google.oauth2.credentials import Credentials
from pangeo_forge_recipes.patterns import pattern_from_file_sequence

import beam_io
from beam_io import BeamIOError, recipes
from beam_io.errors import DamagedStore, InvalidArgument, SchemaConflict, TargetConflict
from beam_io.limits import LIMITS
from beam_io.storage.location import Location
from beam_io.targets.icechunk import native_storage, session, snapshot
from beam_io.targets.stores import open_store
from beam_io.targets.verify import verify
from tests.support import cells, climate, repositories, runners, serial, services
from tests.support.climate import assert_equal, contents, maps
from tests.support.command import Command
from tests.support.command import beam_io as command
from tests.support.formats import Archive
from tests.support.repositories import commits, dataset


def large(first=0, steps=6):
    """Its chunks are files. Icechunk keeps those of up to 512 bytes in its manifests."""
    return maps(first, steps, ny=8, nx=8)


def start(target, first=0, steps=6, **options):
    options = {"chunks": {"time": 4}, "compressor": "none", "icechunk": True} | options
    return serial.start_datasets([(first, large(first, steps))], target, **options)


def sound(target, options=None):
    return verify(Location.of(target, options)).ok


def assert_holds(archive, files, *where):
    if archive.kind == "netcdf":
        assert_equal(dataset(*where), climate.joined(files))
    else:
        cells.assert_concatenation(repositories.atlas(*where), cells.concatenated(files))


def live(archive, target, options=None):
    """Creates, appends and replaces. Only the first job has the flag."""
    files = archive.files
    small = {"chunks": {"time": 2}} if archive.kind == "netcdf" else {"chunk_rows": 2}

    def convert(sources, **more):
        return archive.convert(sources, target, target_options=options, **small, **more)

    created = convert(files[:1], icechunk=True)
    with pytest.raises(TargetConflict, match="already holds a store"):
        convert(files)
    appended = convert(files[:3], if_exists="append")
    assert sound(target, options)
    assert convert(files[:3], if_exists="append").snapshot == appended.snapshot
    replaced = convert(files[3:], if_exists="replace")
    assert sound(target, options)

    history = commits(target, options)
    assert [c.id for c in history] == [r.snapshot for r in (replaced, appended, created)]
    for commit, held in zip(history, (files[3:], files[:3], files[:1]), strict=True):
        assert_holds(archive, held, target, commit.id, options)
        manifest = json.loads(commit.metadata["beam_io"]["manifest"])
        assert [source["name"] for source in manifest["sources"]] == list(map(str, held))
    assert repositories.repository(target, options).list_branches() == {"main"}


def test_each_job_is_one_commit_and_earlier_ones_stay_readable(kind, tmp_path, target):
    live(Archive.make(kind, tmp_path / "in"), target)
    assert not (target / ".beam_io").exists()


def test_readers_see_the_old_store_until_the_commit_which_happens_once(target):
    first = start(target).finish()
    run = start(target, 6, if_exists="append").write()
    assert_equal(dataset(target), large())
    assert [commit.id for commit in commits(target)] == [first.snapshot]
    made = run.commit()
    assert run.commit() == made
    assert_equal(dataset(target), xr.concat([large(), large(6)], "time"))
    later = start(target, 20, if_exists="replace").finish()
    assert run.commit() == made
    assert [c.id for c in commits(target)] == [r.snapshot for r in (later, made, first)]


@pytest.mark.parametrize("if_exists", ["fail", "append", "replace"])
def test_of_two_racing_jobs_one_wins_and_the_other_says_so(target, if_exists):
    before = [] if if_exists == "fail" else [start(target).finish().snapshot]
    written, unwritten, winner = (start(target, n, if_exists=if_exists) for n in (6, 6, 12))
    written.write()
    made = winner.finish()
    for step in (written.commit, unwritten.write):
        with pytest.raises(TargetConflict, match="Another job has committed"):
            step()
    assert [commit.id for commit in commits(target)] == [made.snapshot, *before]
    assert_equal(dataset(target).isel(time=slice(-6, None)), large(12))


@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 100)])
def test_a_harmed_chunk_stops_the_commit_and_a_resume_writes_it_again(target, harm):
    old = start(target, 20).finish()
    kept = set((target / "chunks").iterdir())
    run = start(target, if_exists="replace").write()
    harm(min(set((target / "chunks").iterdir()) - kept))
    with pytest.raises(DamagedStore, match=r"1 object .* tas/c/"):
        run.commit()
    assert commits(target)[0].id == old.snapshot
    resumed = start(target, if_exists="resume").finish()
    assert any(note.startswith("Resumed") for note in resumed.notes)
    assert 0 < resumed.chunks < old.chunks
    assert_equal(dataset(target), large())
    assert start(target, if_exists="resume").finish().snapshot == resumed.snapshot
    with pytest.raises(TargetConflict, match="is a finished store, but"):
        start(target, 1, if_exists="resume")


@pytest.mark.slow
def test_a_resume_trusts_no_chunk_whose_bytes_are_gone_and_runs_no_stored_code(target, tmp_path):
    class Planted:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    start(target).write()
    chunk = min((target / "chunks").iterdir())
    chunk.write_bytes(bytes(chunk.stat().st_size))
    start(target, if_exists="resume").finish()
    assert_equal(dataset(target), large())
    assert not session.are_changes(pickle.dumps(Planted()))
    assert not (tmp_path / "ran").exists()


def test_verify_finds_what_is_lost_or_altered(target):
    start(target, steps=12).finish()
    lost, cut, flipped = sorted((target / "chunks").iterdir())
    lost.unlink()
    os.truncate(cut, 9)
    flipped.write_bytes(flipped.read_bytes()[::-1])
    verdict = verify(Location.of(target))
    assert (len(verdict.lost), len(verdict.altered)) == (1, 2)


@pytest.mark.slow
def test_an_append_builds_on_the_commits_of_other_tools(target):
    start(target).finish()
    with repositories.repository(target).transaction("main", message="Sign") as store:
        zarr.open_group(store).attrs["licence"] = "CC0"
    start(target, 6, if_exists="append").finish()
    assert dataset(target).attrs["licence"] == "CC0"
    with repositories.repository(target).transaction("main", message="Cut") as store:
        zarr.open_group(store)["tas"].resize((3, 8, 8))
    with pytest.raises(DamagedStore, match="'tas' was resized"):
        start(target, 12, if_exists="append")


@pytest.mark.slow
def test_a_repository_of_another_tool_is_replaced_only_on_request(target):
    made = icechunk.Repository.create(icechunk.local_filesystem_storage(str(target)))
    with made.transaction("main", message="Theirs") as store:
        zarr.create_array(store, name="theirs", data=np.arange(3))
    for if_exists, why in (("fail", "already holds"), ("append", "has no beam_io manifest")):
        with pytest.raises(TargetConflict, match=why):
            start(target, if_exists=if_exists, icechunk=False)
    start(target, if_exists="replace", icechunk=False).finish()
    assert_equal(dataset(target), large())
    assert list(zarr.open_group(repositories.store(target, commits(target)[1].id), mode="r")) == [
        "theirs"
    ]


def test_attributes_that_are_no_strict_json_are_spelled_as_text(tmp_path, target):
    def odd(first):
        made = (
            maps(first).assign_attrs(bounds=[0.0, np.inf]).assign(c=("c", [1, 2]), none=("n", []))
        )
        made.tas.attrs["threshold"] = np.nan
        return climate.save(made, tmp_path / f"{first}.nc", tas={"missing_value": np.nan})

    result = serial.netcdf([odd(0)], target, concat_dim="time", icechunk=True)
    assert any("tas:threshold" in note for note in result.notes)
    serial.netcdf([odd(3)], target, if_exists="append")
    assert_equal(found := dataset(target), climate.joined([odd(0), odd(3)]))
    assert (found.tas.attrs["threshold"], found.attrs["bounds"]) == ("NaN", [0, "Infinity"])
    infinite = climate.save(
        maps(), tmp_path / "inf.nc", tas={"missing_value": np.inf, "_FillValue": None}
    )
    with pytest.raises(SchemaConflict, match="infinite missing_value of 'tas'"):
        serial.netcdf([infinite], target, if_exists="replace")


@pytest.mark.slow
def test_long_lists_stay_out_of_the_commit(target):
    with LIMITS.using(inline_manifest_bytes=0):
        start(target).finish()
        start(target, 6, if_exists="append").finish()
    assert "objects" not in json.loads(commits(target)[0].metadata["beam_io"]["manifest"])
    assert len(open_store(Location.of(target)).sources) == 2
    assert sound(target)
    shutil.rmtree(target / snapshot.LISTS)
    with pytest.raises(DamagedStore, match=r"manifest of .* is damaged"):
        sound(target)


def test_what_a_repository_cannot_be_is_refused(target, tmp_path):
    for place, options, why in (
        (target, {"zarr_format": 2}, "only Zarr 3"),
        ("memory://store", {}, "cannot reach"),
        ("s3://bucket", {}, "at the root"),
        ("s3://bucket/a", {"storage_options": {"s3_additional_kwargs": {"ACL": "x"}}}, "ignore"),
    ):
        with pytest.raises(InvalidArgument, match=why):
            beam_io.WriteToZarr(place, icechunk=True, **options)
    start(target).finish()
    with pytest.raises(InvalidArgument, match="only Zarr 3"):
        start(target, icechunk=False, zarr_format=2, if_exists="replace")
    start(plain := tmp_path / "plain", icechunk=False).finish()
    before = contents(plain)
    with pytest.raises(TargetConflict, match="it holds a plain Zarr store"):
        start(plain, if_exists="replace")
    assert contents(plain) == before


def test_without_the_extra_the_message_says_what_to_install(target, monkeypatch):
    start(target).finish()
    monkeypatch.setitem(sys.modules, "icechunk", None)
    for ask in (
        lambda: beam_io.WriteToZarr(target, icechunk=True),
        lambda: start(target, icechunk=False, if_exists="replace"),
        lambda: sound(target),
    ):
        with pytest.raises(InvalidArgument, match=r'pip install "beam-io\[icechunk\]"'):
            ask()


def test_a_dry_run_creates_nothing(target):
    writer = beam_io.WriteToZarr(target, icechunk=True)
    writer.target = writer.target.for_dry_run()
    assert serial.Run(serial.Pipeline().create([(0, maps())]), writer).finish().snapshot is None
    assert not target.exists()


def test_on_gcs_icechunk_gets_the_token_of_gcsfs(monkeypatch):
    """Icechunk cannot be pointed at an emulator, so this stops short of it."""
    options = {"token": Credentials("token-for-tests"), "project": "test"}
    location = Location.of("gs://bucket/a/b", options)
    with pytest.raises(InvalidArgument, match="another endpoint than Google's"):
        native_storage.open_storage(location)
    monkeypatch.setattr(gcsfs.GCSFileSystem, "on_google", True)
    monkeypatch.setattr(icechunk, "gcs_storage", dict)
    monkeypatch.setattr(icechunk, "GcsBearerCredential", lambda bearer, expires_after: bearer)
    asked = native_storage.open_storage(location)
    assert (asked["bucket"], asked["prefix"]) == ("bucket", "a/b")
    assert asked["get_credentials"]() == "token-for-tests"


def test_a_gcs_token_is_lent_for_as_long_as_icechunk_and_gcsfs_need(monkeypatch):
    """Icechunk keeps a token only while it has over 180 s left."""
    monkeypatch.setattr(gcsfs.GCSFileSystem, "on_google", True)
    monkeypatch.setattr(icechunk, "gcs_storage", dict)
    location = Location.of("gs://bucket/a", {"token": Credentials("token"), "project": "test"})
    lent = native_storage.open_storage(location)["get_credentials"]()
    left = (lent.expires_after - datetime.datetime.now(datetime.UTC)).total_seconds()
    assert 180 + 60 < left < gcsfs.credentials.LOCAL_REFRESH_BUFFER


def test_an_icechunk_whose_forks_look_like_commits_is_refused(target, monkeypatch):
    monkeypatch.setattr(icechunk, "__version__", "2.2.2")
    with pytest.raises(InvalidArgument, match=r"icechunk>=2\.3"):
        serial.datasets([(0, maps())], target, icechunk=True)
    assert not target.exists()


@pytest.mark.slow
def test_an_atlas_with_metrics_and_shards_grows_and_opens_lazily(tmp_path, target):
    files = Archive.make("h5ad", tmp_path / "in", count=3).files
    for place, flag in ((target, True), (plain := tmp_path / "plain", False)):
        serial.h5ad(files[:1], place, qc=True, icechunk=flag)
        serial.h5ad(files, place, qc=True, if_exists="append")
    cells.assert_identical(repositories.atlas(target), cells.stored(plain))
    assert anndata.experimental.read_lazy(repositories.store(target)).shape == (15, 4)
    assert sound(target)


@pytest.mark.slow
def test_a_recipe_writes_zarr_3_and_emits_the_snapshot(tmp_path, target):
    def check(store):
        assert zarr.open_group(store, mode="r")["tas"].shape[0] == steps
        (tmp_path / f"seen-{steps}").touch()
        return store

    files = list(map(str, climate.series(tmp_path / "in")))
    for sources, steps, options in (  # noqa: B007
        (files[:2], 7, {"icechunk": True}),
        (files, 10, {"append_dim": "time"}),
    ):
        pattern = pattern_from_file_sequence(sources, "time")
        with runners.pipeline(()) as p:
            _ = (
                p
                | beam.Create(pattern.items())
                | recipes.OpenWithXarray()
                | recipes.StoreToZarr(
                    pattern.combine_dim_keys, target.name, target.parent, **options
                )
                | recipes.ConsolidateMetadata()
                | beam.Map(check)
            )
    assert_equal(dataset(target), climate.joined(files))
    assert len(list(tmp_path.glob("seen-*"))) == 2


@pytest.mark.slow
def test_commands_that_race_on_a_local_folder_lose_no_commit(tmp_path, target):
    files = climate.series(tmp_path / "in")
    flags = "--target", target, "--icechunk", "--if-exists", "replace", "--workers", 1, "--json"
    racing = [Command("netcdf", file, *flags) for file in files[:2]]
    won = {}
    for file, outcome in zip(files, [job.wait() for job in racing], strict=False):
        if outcome.status:
            assert "TargetConflict: Another job has committed" in outcome.err
        else:
            won[json.loads(outcome.out)["snapshot"]] = file
    assert won and set(won) == {commit.id for commit in commits(target)}
    for made, file in won.items():
        assert_equal(dataset(target, made), climate.read(file))
    assert not command("verify", target).err


@pytest.mark.slow
def test_on_the_local_runner_whose_caller_has_imported_icechunk(tmp_path, target):
    archive = Archive.make("netcdf", tmp_path / "in")
    with beam.Pipeline(beam_io.LocalRunner(2)) as p:
        datasets = p | beam.Create(list(map(str, archive.files))) | archive.opener()
        _ = datasets | archive.writer(target, icechunk=True, **archive.small_chunks)
    assert_holds(archive, archive.files, target)
    assert len(commits(target)) == 1


@pytest.fixture(scope="module")
def minio(tmp_path_factory):
    with services.minio(tmp_path_factory.mktemp("minio")) as options:
        yield options


@pytest.fixture
def in_minio(minio):
    fsspec.filesystem("s3", **minio).mkdir(bucket := f"b{uuid.uuid4().hex}")
    return f"s3://{bucket}/stores/a"


@pytest.mark.slow
def test_on_minio(kind, tmp_path, minio, in_minio):
    live(Archive.make(kind, tmp_path / "in"), in_minio, minio)


@pytest.mark.slow
def test_on_minio_jobs_race_and_resume_and_store_no_secret(minio, in_minio, monkeypatch):
    fs = fsspec.filesystem("s3", use_listings_cache=False, **minio)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", minio["key"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", minio["secret"])
    from_environment = {"endpoint_url": minio["endpoint_url"]}
    run = start(in_minio, steps=12, target_options=from_environment).write()
    lost, cut, _ = fs.ls(f"{in_minio}/chunks")
    fs.rm_file(lost), fs.pipe_file(cut, b"short")
    with pytest.raises(DamagedStore, match="2 objects"):
        run.commit()
    loser = start(in_minio, 20, target_options=minio).write()
    assert not any(minio["secret"].encode() in data for data in fs.cat(fs.find(in_minio)).values())

    resumed = start(in_minio, steps=12, if_exists="resume", target_options=minio).finish()
    assert any(note.startswith("Resumed") for note in resumed.notes)
    with pytest.raises(TargetConflict, match="Another job has committed"):
        loser.commit()
    assert_equal(dataset(in_minio, options=minio), large(0, 12))
    assert not fs.find(f"{in_minio}/.beam_io")

    wrong = Location.of(in_minio, minio | {"secret": "a-wrong-secret"})
    # Version 1 does not pass the status on.
    kind = "unusable" if icechunk.__version__.startswith("1.") else "forbidden"
    with pytest.raises(BeamIOError, match=kind) as refused, native_storage.explained(wrong):
        icechunk.Repository.open(native_storage.open_storage(wrong), native_storage.settings(wrong))
    assert "a-wrong-secret" not in str(refused.value)
