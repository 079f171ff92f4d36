"""Bucket to bucket, on fake-gcs-server and MinIO."""

import gzip
import json
import re
import tracemalloc
import uuid

import fsspec
import pytest
import zarr

from beam_io import BeamIOError
from beam_io.errors import SourceChanged, TargetConflict
from beam_io.limits import LIMITS
from beam_io.storage import buckets, copies
from beam_io.storage.folder import open_folder
from beam_io.storage.listing import list_files
from beam_io.storage.location import Location
from tests.support import climate, serial, services, slow
from tests.support.command import beam_io
from tests.support.formats import Archive


@pytest.fixture(scope="module", params=["gs", slow("s3")])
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

    def fill(self, *keys):
        for key in keys:
            self.fs.pipe_file(f"{self.url}/{key}", b"" if key.endswith("/") else key.encode())

    def folder(self, name):
        return open_folder(Location.of(f"{self.url}/{name}", self.options))

    def store(self, name):
        return zarr.storage.FsspecStore.from_url(f"{self.url}/{name}", self.options, read_only=True)


@pytest.fixture
def bucket(service):
    return Bucket(*service)


@pytest.mark.slow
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
    assert manifest.count(f'"verified_by": "{"crc32c" if bucket.scheme == "gs" else "crc32"}"') == 3
    assert "minio-secret" not in manifest


def test_a_rechunk_passes_through_scratch_in_the_bucket(bucket, monkeypatch):
    for limit in ("direct_bytes", "slab_bytes", "tile_bytes"):
        monkeypatch.setattr(LIMITS, limit, 48)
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
    monkeypatch.setattr(LIMITS, "download_bytes", 2**20)
    old, new = (
        Archive.make("netcdf", tmp_path / str(seed), 1, large=True, seed=seed) for seed in (0, 1)
    )
    (source,) = serial.pinned(bucket.upload(old.files), storage_options=bucket.options)
    read = copies.read

    def swapping(location, pin, span):
        if span[0] == window * 2**20:
            bucket.upload(new.files)
        return read(location, pin, span)

    monkeypatch.setattr(copies, "read", swapping)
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


def test_a_store_in_a_bucket_stays_until_the_commit_and_leaves_nothing(bucket):
    target, options = f"{bucket.url}/a.zarr", {"target_options": bucket.options}
    old, new = climate.maps(0, 3, ("tas", "pr")), climate.maps(5, 2)
    serial.datasets([(0, old)], target, chunks={"time": 1}, **options)
    run = serial.start_datasets([(0, new)], target, if_exists="replace", **options).write()
    climate.assert_equal(climate.stored(bucket.store("a.zarr")), old)
    run.commit()
    climate.assert_equal(climate.stored(bucket.store("a.zarr")), new)
    assert not [k for k in bucket.fs.find(target) if re.search(r"\.beam_io|/pr/|tas/c/1", k)]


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


only_gcs = pytest.mark.parametrize("service", ["gs"], indirect=True)
only_s3 = pytest.mark.parametrize("service", ["s3"], indirect=True)


@only_gcs
def test_a_gzip_encoded_object_is_inflated_in_bounded_memory(bucket):
    size, encoded = 2**26, {"content_encoding": "gzip"}
    url = f"{bucket.url}/a.nc"
    bucket.fs.pipe_file(url, gzip.compress(bytes(size), 1), fixed_key_metadata=encoded)
    (source,) = serial.pinned([url], storage_options=bucket.options)
    copies.discard(source)
    tracemalloc.start()
    try:
        with copies.staged(source) as copy:
            assert copy.size == size
        assert tracemalloc.get_traced_memory()[1] < size // 2
    finally:
        tracemalloc.stop()


@only_s3
def test_the_version_that_a_url_names_is_the_one_converted(tmp_path, bucket, target):
    name, enabled = bucket.url.partition("://")[2], {"Status": "Enabled"}
    bucket.fs.call_s3("put_bucket_versioning", Bucket=name, VersioningConfiguration=enabled)
    old, new = (Archive.make("netcdf", tmp_path / str(seed), 1, seed=seed) for seed in (0, 1))
    (url,) = bucket.upload(old.files)
    url += "?versionId=" + bucket.fs.info(url)["VersionId"]
    bucket.upload(new.files)
    old.convert(list_files([url], bucket.options), target, storage_options=bucket.options)
    old.assert_stored(target)


@only_s3
@pytest.mark.parametrize("pattern", ["in", "in/*/*.nc"])
def test_a_forbidden_prefix_is_an_error(bucket, pattern):
    bucket.fill("in/2020/a.nc", "in/2021/b.nc")
    name = bucket.url.partition("://")[2]
    rule = {"Principal": "*", "Action": "s3:ListBucket", "Resource": f"arn:aws:s3:::{name}"}
    closed = {"Effect": "Deny", "Condition": {"StringLike": {"s3:prefix": "in/2021/*"}}}
    policy = {"Version": "2012-10-17", "Statement": [rule | {"Effect": "Allow"}, rule | closed]}
    bucket.fs.call_s3("put_bucket_policy", Bucket=name, Policy=json.dumps(policy))
    anonymous = {"anon": True, "endpoint_url": bucket.options["endpoint_url"]}
    with pytest.raises(BeamIOError, match="in/2021/ is forbidden"):
        list_files([f"{bucket.url}/{pattern}"], anonymous)


def test_a_bucket_is_listed_like_a_disk(bucket, monkeypatch):
    monkeypatch.setattr(buckets, "PAGE", 3)
    data = ["in/a.nc", "in/b/1.nc", "in/b/2.nc", "in/c/3.nc"]
    bucket.fill(*data, "in/out/zarr.json", "in/out/tas/c/0", "in/d/", "inn/x.nc")
    for pattern in ("in", "in/", "in/**", "i[n]/**/*.nc"):
        listing = list_files([f"{bucket.url}/{pattern}"], bucket.options)
        assert listing == [f"{bucket.url}/{key}" for key in data]
        assert [(s.name, s.reason) for s in listing.skipped] == [
            (f"{bucket.url}/in/out", "Zarr store")
        ]
    assert list_files([store := f"{bucket.url}/in/out"], bucket.options) == [store]
    assert serial.pinned([store], storage_options=bucket.options)[0].is_store


def test_a_scan_asks_for_each_page_when_it_is_reached(bucket, monkeypatch):
    monkeypatch.setattr(buckets, "PAGE", 2)
    bucket.fill("s/a/0", "s/a/1", "s/a/2", "s/a/3", "s/ab")
    scan = bucket.folder("s").scan("a")
    key, entry = next(scan)
    assert (key, entry.size) == ("a/0", 5)
    assert (entry.crc32c is not None) == (bucket.scheme == "gs")
    bucket.fill("s/a/4")
    assert [key for key, _ in scan] == ["a/1", "a/2", "a/3", "a/4"]


def test_deleting_a_tree_leaves_no_placeholder(bucket):
    bucket.fill("s/tas/", "s/tas/c/0", "s/tas/empty/", "s/tasmax/0", "s/zarr.json")
    folder = bucket.folder("s")
    assert set(folder.entries()) == {"tas/c/0", "tasmax/0", "zarr.json"}
    folder.delete_tree("tas")
    folder.delete_tree("zarr.json")
    assert folder.names() == ["tasmax"]


def test_an_object_is_copied_within_its_bucket(bucket):
    bucket.fill("s/new [1]/a", "s/a")
    folder = bucket.folder("s")
    folder.copy("new [1]/a", "a")
    assert folder.get("a") == folder.get("new [1]/a") == b"s/new [1]/a"
    with pytest.raises(BeamIOError, match="absent is missing"):
        folder.copy("absent", "a")
