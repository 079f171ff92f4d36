"""Bucket to bucket, on fake-gcs-server and MinIO."""

import gzip
import json
import uuid

import fsspec
import pytest
import zarr

from beam_io import BeamIOError
from beam_io.errors import SourceChanged, TargetConflict
from beam_io.planning import routes
from beam_io.storage import copies, origins
from beam_io.storage.folder import open_folder
from beam_io.storage.location import Location
from tests.support import climate, serial, services
from tests.support.command import beam_io
from tests.support.formats import Archive


@pytest.fixture(scope="module", params=["gs", "s3"])
def service(request, tmp_path_factory):
    start = services.fake_gcs if request.param == "gs" else services.minio
    with start(tmp_path_factory.mktemp("service")) as options:
        yield request.param, options


class Bucket:
    def __init__(self, scheme, options):
        self.scheme, self.options = scheme, options
        self.url = f"{scheme}://b{uuid.uuid4().hex}"
        self.fs = fsspec.filesystem(scheme, use_listings_cache=False, **options)
        self.fs.mkdir(self.url.partition("://")[2])

    def upload(self, files):
        for file in files:
            self.fs.pipe_file(f"{self.url}/in/{file.name}", file.read_bytes())
        return [f"{self.url}/in/{file.name}" for file in files]

    def store(self, name):
        return zarr.storage.FsspecStore.from_url(f"{self.url}/{name}", self.options, read_only=True)


@pytest.fixture
def bucket(service):
    return Bucket(*service)


def test_the_main_job_runs_from_bucket_to_bucket(kind, tmp_path, bucket):
    archive = Archive.make(kind, tmp_path, count=3, large=True)
    bucket.upload(archive.files[:2])
    target, options = f"{bucket.url}/out.zarr", ["--storage-options", json.dumps(bucket.options)]
    layout = (
        ["--chunks", "time=8,lat=50", "--shards", "time=16,lat=-1"]
        if kind == "netcdf"
        else ["--qc"]
    )
    arguments = kind, f"{bucket.url}/in/*", "--target", target, *layout, *options
    beam_io(*arguments)
    archive.assert_stored(bucket.store("out.zarr"), archive.files[:2])

    bucket.upload(archive.files[2:])
    beam_io(*arguments, "--if-exists", "append")
    archive.assert_stored(bucket.store("out.zarr"))
    assert zarr.open_group(bucket.store("out.zarr"), mode="r")[
        "tas" if kind == "netcdf" else "X/data"
    ].shards
    beam_io("verify", target, *options)
    keys = bucket.fs.find(bucket.url)
    assert not [key for key in keys if ".beam_io" in key or "scratch" in key]
    manifest = bucket.fs.cat_file(next(key for key in keys if "manifest" in key)).decode()
    assert manifest.count(f'"verified_by": "{"crc32c" if bucket.scheme == "gs" else "md5"}"') == 3
    assert "minio-secret" not in manifest


def test_a_rechunk_passes_through_scratch_in_the_bucket(bucket, monkeypatch):
    for limit in ("DIRECT_BYTES", "SLAB_BYTES", "TILE_BYTES"):
        monkeypatch.setattr(routes, limit, 48)
    for steps in (14, 12):
        options = {
            "chunks": {"lat": 1, "lon": 1},
            "if_exists": "replace",
            "target_options": bucket.options,
            "zarr_format": 2,
        }
        run = serial.start_datasets(
            [(0, climate.maps(0, steps))], f"{bucket.url}/a [1].zarr", **options
        )
        assert run.job.plan.scratch_bytes
        run.finish()
    climate.assert_equal(climate.stored(bucket.store("a [1].zarr")), climate.maps(0, 12))
    assert all("/a [1].zarr/" in key for key in bucket.fs.find(bucket.url))


@pytest.mark.parametrize("window", range(3))
def test_a_replaced_object_is_never_mixed_in(tmp_path, bucket, monkeypatch, window):
    monkeypatch.setattr(origins, "WINDOW", 2**20)
    old, new = (
        Archive.make("netcdf", tmp_path / str(seed), 1, large=True, seed=seed) for seed in (0, 1)
    )
    (source,) = serial.pinned(bucket.upload(old.files), storage_options=bucket.options)
    read_range = origins.read_range

    def swapping(location, pin, start, stop):
        if start == window * 2**20:
            bucket.upload(new.files)
        return read_range(location, pin, start, stop)

    monkeypatch.setattr(origins, "read_range", swapping)
    with pytest.raises(SourceChanged), copies.local_path(source):
        pass


def test_only_one_job_claims_a_bucket_target(bucket):
    folder = open_folder(Location.of(f"{bucket.url}/x", bucket.options))
    assert [folder.create("key", data) for data in (b"first", b"second")] == [True, False]
    target, elements = f"{bucket.url}/a.zarr", [(0, climate.maps())]
    first = serial.start_datasets(elements, target, target_options=bucket.options).write()
    serial.start_datasets(elements, target, target_options=bucket.options, if_exists="resume")
    with pytest.raises(TargetConflict):
        first.commit()


def test_missing_objects_and_buckets_are_told(bucket):
    with pytest.raises(BeamIOError, match=r"absent\.nc is missing"):
        serial.pinned([f"{bucket.url}/absent.nc"], storage_options=bucket.options)
    with pytest.raises(BeamIOError, match="cannot be written"):
        serial.datasets(
            [(0, climate.maps())], f"{bucket.url}-absent/a.zarr", target_options=bucket.options
        )


def test_a_bucket_serves_as_the_cache(tmp_path, server, bucket, target):
    archive = Archive.make("netcdf", tmp_path / "in", count=2)
    for run in "ab":
        cache = Location.of(f"{bucket.url}/cache", bucket.options)
        archive.convert(
            server.urls(archive.files),
            target,
            cache=cache,
            staging_dir=tmp_path / run,
            if_exists="replace",
        )
    archive.assert_stored(target)
    assert len(server.gets()) == 2


def test_a_gzip_encoded_object_is_read_whole(tmp_path, bucket, target):
    archive = Archive.make("netcdf", tmp_path, count=1, large=True)
    encoded = (
        {"fixed_key_metadata": {"content_encoding": "gzip"}}
        if bucket.scheme == "gs"
        else {"ContentEncoding": "gzip"}
    )
    bucket.fs.pipe_file(
        url := f"{bucket.url}/a.nc", gzip.compress(archive.files[0].read_bytes()), **encoded
    )
    archive.convert([url], target, storage_options=bucket.options)
    archive.assert_stored(target)
