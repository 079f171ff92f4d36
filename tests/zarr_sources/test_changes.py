"""A store that changes, is damaged or cannot be reached never gives fill values for its chunks."""

import os
import shutil
import time
import uuid

import fsspec
import numpy as np
import pytest
import zarr
from xarray.testing import assert_equal

import beam_io
from beam_io import DamagedStore, SourceChanged, StorageCheckFailed, UnreadableFile
from tests.support import climate, serial, services, slow, stores
from tests.support.climate import maps, stored
from tests.support.command import beam_io as command

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CHUNK, UNWRITTEN = "tas/c/1/0/0", "tas/c/2/0/0"


def with_a_gap():
    dataset = maps(0, 6)
    dataset.tas[4:] = np.nan
    return dataset


@pytest.fixture
def source(tmp_path):
    """A store from an hour ago, whose last chunk was never written."""
    path = stores.save(with_a_gap(), tmp_path / "in.zarr", tas={"chunks": (2, 3, 4)})
    assert not (path / UNWRITTEN).exists()
    for file in path.rglob("*"):
        os.utime(file, (time.time() - 3600,) * 2)
    return path


@pytest.fixture
def ours(tmp_path):
    serial.datasets([("maps", maps(0, 6))], path := tmp_path / "ours.zarr", chunks={"time": 2})
    return path


@pytest.fixture(scope="module", params=["memory", slow("gs"), slow("s3"), slow("az")])
def service(request, tmp_path_factory):
    scheme, folder = request.param, tmp_path_factory.mktemp("service")
    if scheme == "memory":
        yield scheme, {}
    elif scheme == "az":
        with services.azurite(folder) as (port, options_for):
            yield scheme, options_for(port)
    else:
        with (services.fake_gcs if scheme == "gs" else services.minio)(folder) as options:
            yield scheme, options


def upload(path, service):
    scheme, options = service
    fs = fsspec.filesystem(scheme, use_listings_cache=False, **options)
    fs.mkdir(bucket := f"b{uuid.uuid4().hex}")
    for file in filter(os.path.isfile, path.rglob("*")):
        fs.pipe_file(f"{bucket}/in/{file.relative_to(path)}", file.read_bytes())
    return fs, f"{scheme}://{bucket}/in"


def planned(url, target, **options):
    return serial.start_datasets([("maps", serial.open_one(str(url), **options))], target)


CHANGES = {
    "deleted": lambda fs, url: fs.rm_file(f"{url}/{CHUNK}"),
    "replaced": lambda fs, url: fs.pipe_file(f"{url}/{CHUNK}", fs.cat_file(f"{url}/tas/c/0/0/0")),
    "added": lambda fs, url: fs.pipe_file(f"{url}/{UNWRITTEN}", fs.cat_file(f"{url}/{CHUNK}")),
    "gone": lambda fs, url: [fs.rm_file(file) for file in fs.find(url)],
}
WORKERS = pytest.mark.parametrize("worker", [lambda: None, slow(stores.on_a_new_worker)])


@WORKERS
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_on_a_disk_stops_the_job(source, target, change, worker):
    run = planned(source, target)
    CHANGES[change](fsspec.filesystem("file", auto_mkdir=True), str(source))
    worker()
    with pytest.raises(SourceChanged, match=r"in\.zarr changed"):
        run.finish()
    assert not (target / "zarr.json").exists()


@WORKERS
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.slow
def test_a_change_in_a_bucket_stops_the_job(source, target, service, change, worker):
    fs, url = upload(source, service)
    run = planned(url, target, storage_options=service[1])
    CHANGES[change](fs, url)
    worker()
    with pytest.raises(SourceChanged, match="/in changed"):
        run.finish()


def test_a_sharded_store_in_a_bucket_is_read_in_place_and_known_again(tmp_path, target, service):
    encoding = {"chunks": (1, 2, 2), "shards": (2, 4, 4)}
    _, url = upload(stores.save(with_a_gap(), tmp_path / "in", tas=encoding), service)
    run = planned(url, target, storage_options=service[1])
    stores.on_a_new_worker()
    assert run.finish().bytes_downloaded > 0
    assert_equal(stored(target), with_a_gap())
    assert serial.netcdf([url], target, storage_options=service[1], if_exists="append").files == 0


def test_links_are_followed_and_a_broken_one_is_no_unwritten_chunk(tmp_path, source, target):
    (source / "tas").symlink_to(shutil.move(source / "tas", tmp_path / "elsewhere"))
    (source / CHUNK).symlink_to(shutil.move(source / CHUNK, tmp_path / "chunk"))
    serial.netcdf([source], target)
    assert_equal(stored(target), with_a_gap())
    (tmp_path / "chunk").unlink()
    with pytest.raises(StorageCheckFailed, match="broken link"):
        serial.open_one(str(source))


@pytest.mark.parametrize("ranges", [True, slow(False)])
@pytest.mark.parametrize("absent", [404, 403])
def test_a_web_server_needs_no_index_and_no_ranges(tmp_path, target, server, ranges, absent):
    source = stores.save(
        maps(0, 6), tmp_path / "in", tas={"chunks": (1, 2, 2), "shards": (2, 4, 4)}
    )

    def before(request):
        request.status = None if (tmp_path / request.name).is_file() else absent

    server.before, server.ranges = before, ranges
    run = planned(server.url(source), target)
    stores.on_a_new_worker()
    run.finish()
    assert_equal(stored(target), maps(0, 6))


@pytest.mark.slow
def test_a_signed_url_signs_each_request_and_is_not_recorded(source, target, server):
    server.before = lambda r: setattr(r, "status", None if r.query == "sig=hush" else 403)
    serial.netcdf([f"{server.url(source)}?sig=hush"], target)
    assert_equal(stored(target), with_a_gap())
    assert not any(b"hush" in file.read_bytes() for file in target.rglob("*.json"))


@pytest.mark.parametrize(("status", "word"), [(403, "forbidden"), (503, "unavailable")])
@pytest.mark.parametrize("key", [CHUNK, "tas/zarr.json"])
def test_a_refusal_is_never_a_missing_chunk(source, target, server, monkeypatch, key, status, word):
    monkeypatch.setenv("BEAM_IO_ATTEMPTS", "1")
    server.before = lambda r: setattr(r, "status", status if r.name.endswith(key) else None)
    with pytest.raises(StorageCheckFailed, match=f"{key} is {word}"):
        serial.netcdf([server.url(source)], target)


@WORKERS
@pytest.mark.parametrize("change", ["replaced", "added", "gone"])
def test_a_change_that_a_web_server_shows_stops_the_job(source, target, server, change, worker):
    run = planned(server.url(source), target)
    CHANGES[change](fsspec.filesystem("file", auto_mkdir=True), str(source))
    for file in (source / CHUNK, source / UNWRITTEN):
        if file.exists() and file.stat().st_mtime > time.time() - 60:
            os.utime(file, (time.time() + 2,) * 2)  # HTTP has only whole seconds.
    worker()
    with pytest.raises(SourceChanged):
        run.finish()


@pytest.mark.slow
def test_a_store_that_a_web_server_cannot_list_needs_consolidating(tmp_path, target, server):
    source = stores.save(maps(), tmp_path / "in", consolidated=False)
    server.before = lambda r: setattr(r, "status", 404 if (tmp_path / r.name).is_dir() else None)
    with pytest.raises(UnreadableFile, match=r"zarr\.consolidate_metadata"):
        serial.netcdf([server.url(source)], target)
    zarr.consolidate_metadata(source)
    serial.netcdf([server.url(source)], target)
    assert_equal(stored(target), maps())


@pytest.mark.slow
def test_max_concurrency_holds_for_a_store(source, target, server):
    server.latency = 0.003
    serial.netcdf([server.url(source)], target, max_concurrency=1)
    assert server.most_at_once == 1


@pytest.mark.parametrize("served", [False, slow(True)])
@pytest.mark.parametrize(("change", "word"), [("deleted", "lost"), ("replaced", "altered")])
def test_our_own_store_is_held_to_its_manifest(ours, target, server, served, change, word):
    CHANGES[change](fsspec.filesystem("file"), str(ours))
    with pytest.raises(DamagedStore, match=f"{CHUNK} is {word}"):
        serial.netcdf([server.url(ours) if served else ours], target)


def test_our_own_store_must_have_all_its_arrays(ours, target):
    shutil.rmtree(ours / "tas")
    with pytest.raises(DamagedStore, match="'tas' was resized or removed"):
        serial.netcdf([ours], target)


def test_values_that_a_failed_append_left_beyond_the_edge_are_no_damage(tmp_path, target):
    serial.datasets([("maps", maps(0, 3))], source := tmp_path / "in", chunks={"time": 2})
    serial.datasets([("maps", maps(0, 4))], longer := tmp_path / "longer", chunks={"time": 2})
    shutil.copy(longer / CHUNK, source / CHUNK)
    serial.netcdf([source], target)
    assert_equal(stored(target), maps(0, 3))


@pytest.mark.parametrize("icechunk", [False, slow(True)])
def test_an_unfinished_store_is_refused_until_it_is_resumed(tmp_path, target, icechunk):
    file, source = climate.save(maps(), tmp_path / "in.nc"), tmp_path / "in.zarr"
    opened = serial.Pipeline().create([str(file)]) | beam_io.OpenNetCDF()
    serial.Run(opened, beam_io.WriteToZarr(source, icechunk=icechunk)).write()
    with pytest.raises(UnreadableFile, match="--if-exists resume"):
        serial.netcdf([source], target)
    serial.netcdf([file], source, icechunk=icechunk, if_exists="resume")
    serial.netcdf([source], target)
    assert_equal(stored(target), maps())


def test_a_repository_is_read_at_the_snapshot_that_was_pinned(tmp_path, target):
    encoding = {"tas": {"chunks": (1, 2, 2), "shards": (2, 4, 4)}}
    run = planned(source := stores.commit(with_a_gap(), tmp_path / "in", encoding=encoding), target)
    stores.commit(maps(10, 2), source, mode="w")
    stores.on_a_new_worker()
    run.finish()
    assert_equal(stored(target), with_a_gap())


def test_a_repository_s_lost_chunk_is_not_read_as_fill(tmp_path, target):
    run = planned(source := stores.commit(maps(), tmp_path / "in"), target)
    shutil.rmtree(source / "chunks")
    stores.on_a_new_worker()
    with pytest.raises(DamagedStore, match=r"tas/c/0/0/0 in .* is lost"):
        run.finish()


@pytest.mark.slow
def test_a_repository_s_virtual_chunks_are_not_followed(tmp_path, target):
    file = climate.save(maps(0, 30, ny=100, nx=100), tmp_path / "in.nc")
    opened = serial.Pipeline().create([str(file)]) | beam_io.OpenNetCDF("ranges")
    serial.Run(opened, beam_io.WriteReferences(tmp_path / "in", icechunk=True)).finish()
    with pytest.raises(UnreadableFile, match="is a reference to another file"):
        serial.netcdf([tmp_path / "in"], target)


@pytest.mark.slow
def test_a_repository_in_a_bucket_is_read(tmp_path, target):
    with services.minio(tmp_path) as options:
        _, url = upload(stores.commit(with_a_gap(), tmp_path / "in"), ("s3", options))
        run = planned(url, target, storage_options=options)
        stores.on_a_new_worker()
        run.finish()
    assert_equal(stored(target), with_a_gap())


@pytest.mark.parametrize(
    ("key", "served"), [("lat/c/0", True), ("time/c/3", False), slow("time/c/5", True)]
)
def test_a_coordinate_that_has_lost_a_chunk_is_refused(tmp_path, target, server, key, served):
    (whole := maps(0, 6)).lat.attrs["units"] = "degrees_north"
    source = stores.save(whole, tmp_path / "in", time={"chunks": (1,)})
    assert not (source / "time/c/0").exists()  # Its one value is the fill value.
    (source / key).unlink()
    url, name = server.url(source) if served else source, key.partition("/")[0]
    with pytest.raises(UnreadableFile, match=f"(?s)lacks .*{key}.*--drop-variables {name}"):
        serial.netcdf([url], target)
    serial.netcdf([url], target, drop_variables=[name])
    assert_equal(stored(target), whole.drop_vars(name))


@pytest.mark.slow
def test_coordinates_may_leave_out_chunks_of_fill_values(tmp_path, target):
    whole = maps(0, 2).assign_coords(nv=[0, 0], station=[7, 0, 9, 3], lon=[180, 270, 0, 90])
    ones = {name: {"chunks": (1,)} for name in ("time", "station", "lon")}
    serial.netcdf([stores.save(whole, tmp_path / "in", **ones)], target)
    assert_equal(stored(target), whole)


def test_the_result_counts_the_chunks_that_a_web_server_lacks(source, target, server):
    (source / CHUNK).unlink()
    (note,) = serial.netcdf([server.url(source)], target, chunks={"time": 1}).notes
    assert note.startswith(
        f"Warning: Read fill values for 2 chunks that {server.url(source)} lacks"
    )


@pytest.mark.slow
def test_the_command_counts_those_chunks_in_a_copy_and_in_a_reduction(source, tmp_path, server):
    job, said = ("netcdf", server.url(source), "--workers", "1"), "Read fill values for 1 chunk"
    assert said in command(*job, "--target", tmp_path / "copy").out
    assert said in command(*job, "--target", tmp_path / "mean", "--reduce", "time").err
