"""Buckets whose requests arrive late, or that lack an operation, behind a proxy."""

import collections
import json
import re
import uuid

import fsspec
import numpy as np
import pytest
import zarr
from fsspec.implementations.memory import MemoryFileSystem

from beam_io import BeamIOError, StorageCheckFailed, TargetConflict
from beam_io.limits import LIMITS
from beam_io.storage import conditional
from beam_io.storage.location import Location
from beam_io.targets.verify import verify
from tests.support import climate, references, serial, services, slow
from tests.support.climate import assert_equal, maps
from tests.support.marks import delete_marks
from tests.support.proxy import Proxy

OLD = maps(0, 3, ("tas", "pr"))


@pytest.fixture(scope="module", params=["gs", slow("s3")])
def service(request, tmp_path_factory):
    start = services.fake_gcs if request.param == "gs" else services.minio
    with start(tmp_path_factory.mktemp("service")) as options, Proxy(options) as proxy:
        yield request.param, options, proxy


class Bucket:
    def __init__(self, scheme, options, proxy):
        self.options, self.proxy = options, proxy
        proxy.before, proxy.requests = lambda request: None, []
        self.fs = fsspec.filesystem(scheme, use_listings_cache=False, **options)
        self.fs.mkdir(name := f"b{uuid.uuid4().hex}")
        self.url, self.target = f"{scheme}://{name}", f"{scheme}://{name}/a.zarr"

    def start(self, dataset, if_exists="fail", proxied=False, **options):
        reach = self.proxy.options if proxied else self.options
        options = {"chunks": {"time": 2}, "if_exists": if_exists, "target_options": reach} | options
        return serial.start_datasets([(0, dataset)], self.target, **options)

    def assert_holds(self, dataset):
        store = zarr.storage.FsspecStore.from_url(self.target, self.options, read_only=True)
        for consolidated in (True, False):
            assert_equal(climate.stored(store, consolidated=consolidated), dataset)
        assert verify(Location.of(self.target, self.options)).ok

    def deliver(self, request):
        """GCS and S3 check the condition of a deletion, which these two servers pass over."""
        if request.action == "delete" and request.version:
            info = self.fs.info(self.target + request.key.partition("a.zarr")[2])
            if request.version != (info.get("generation") or info["ETag"].strip('"')):
                return
        self.proxy.send(request)


@pytest.fixture
def bucket(service, monkeypatch):
    """As GCS or S3 itself, given that late deletions go through `deliver`."""
    monkeypatch.setattr(conditional.BY_BACKEND["S3"], "deletes_conditionally", lambda *_: True)
    return Bucket(*service)


def changing(name, actions=("put", "copy", "delete")):
    return lambda request: request.action in actions and re.search(name, request.key)


def overwriting(name):
    """Leaves out the requests that only create."""
    changes = changing(name)
    return lambda r: changes(r) and r.version != "0" and "if-none-match" not in r.headers


MORE, LESS = maps(3, 3, ("tas", "pr")), maps(9, 1)


@pytest.mark.parametrize(
    ("dataset", "if_exists", "stalls", "later"),
    [
        (MORE, "append", overwriting("a.zarr/tas/c/1/0/0"), maps(0, 4, ("tas", "pr")) + 50),
        slow(MORE, "append", changing("a.zarr/tas/c/2/0/0"), maps(0, 6, ("tas", "pr")) + 50),
        # In these the later store has the very bytes that the stalled request expects.
        slow(MORE, "append", overwriting("a.zarr/zarr.json"), OLD + 50),
        slow(MORE, "append", overwriting("a.zarr/tas/zarr.json"), OLD),
        slow(LESS, "replace", changing("a.zarr/zarr.json"), OLD),
        slow(LESS, "replace", changing("a.zarr/pr/c/0/0/0", ["delete"]), OLD),
        slow(LESS, "replace", changing("a.zarr/tas/c/0/0/0", ["copy"]), OLD),
    ],
    ids=["edge", "new chunk", "root", "array", "withdrawal", "deletion", "copy"],
)
def test_a_late_request_spares_the_store_of_a_later_replace(
    bucket, dataset, if_exists, stalls, later
):
    bucket.start(OLD).finish()
    held = bucket.proxy.stall(stalls)
    with pytest.raises(BeamIOError):
        bucket.start(dataset, if_exists, proxied=True).finish()
    bucket.start(later, "replace").finish()
    bucket.deliver(*held)
    bucket.assert_holds(later)


@pytest.mark.slow
def test_a_late_root_does_not_open_a_later_jobs_unfinished_store(bucket):
    held = bucket.proxy.stall(changing("a.zarr/zarr.json"))
    with pytest.raises(BeamIOError):
        bucket.start(OLD, proxied=True).finish()
    later = bucket.start(LESS, "replace")
    bucket.deliver(*held)
    assert not bucket.fs.exists(f"{bucket.target}/zarr.json")
    later.finish()
    bucket.assert_holds(LESS)


@pytest.mark.slow
def test_late_references_spare_later_ones(bucket, tmp_path):
    files, target = climate.series(tmp_path), f"{bucket.url}/a.json"
    direct = {"if_exists": "replace", "target_options": bucket.options}
    references.write(files[:1], target, **direct)
    held = bucket.proxy.stall(changing("a.json"))
    with pytest.raises(BeamIOError):
        references.write(files[:2], target, **direct | {"target_options": bucket.proxy.options})
    references.write(files, target, **direct)
    bucket.deliver(*held)
    assert len(json.loads(bucket.fs.cat_file(target))["beam_io"]["sources"]) == 3


def test_a_new_chunk_takes_one_conditional_request(bucket):
    run = bucket.start(maps(0, 8), proxied=True)
    run.finish()
    chunks = [request for request in bucket.proxy.requests if "/tas/c/" in request.key]
    assert [(r.action, r.is_conditional) for r in chunks] == [("put", True)] * 4


@pytest.mark.slow
def test_a_task_that_runs_again_rewrites_nothing(bucket):
    run = bucket.start(OLD, proxied=True).write()
    bucket.proxy.requests.clear()
    run.finish()
    assert not list(filter(overwriting("/tas/c/"), bucket.proxy.requests))
    bucket.assert_holds(OLD)


def refusing(status, wanted):
    return lambda request: status if wanted(request) else None


@pytest.mark.parametrize("noticed", ["at launch", slow("in the commit")])
def test_a_bucket_that_cannot_copy_keeps_its_store(bucket, noticed):
    bucket.start(OLD).finish()
    run = bucket.start(LESS, "replace", proxied=True).write() if "commit" in noticed else None
    bucket.proxy.before = refusing(400, lambda request: request.action == "copy")
    with pytest.raises(StorageCheckFailed, match="does not copy"):
        run.commit() if run else bucket.start(LESS, "replace", proxied=True)
    bucket.assert_holds(OLD)


@pytest.mark.slow
def test_a_bucket_that_cannot_copy_takes_new_stores_and_appends(bucket):
    bucket.proxy.before = refusing(400, lambda request: request.action == "copy")
    bucket.start(OLD, "replace", proxied=True).finish()
    bucket.start(MORE, "append", proxied=True).finish()
    bucket.assert_holds(maps(0, 6, ("tas", "pr")))
    assert all(
        r.is_conditional for r in filter(changing("a.zarr/[^.]", ["put"]), bucket.proxy.requests)
    )


@pytest.mark.slow
@pytest.mark.parametrize("service", ["s3"], indirect=True)
def test_a_service_that_takes_conditions_only_on_writes_still_replaces(bucket):
    bucket.proxy.before = refusing(501, lambda r: r.action != "put" and r.is_conditional)
    bucket.start(OLD).finish()
    bucket.start(LESS, "replace", proxied=True).finish()
    bucket.assert_holds(LESS)


def assert_no_job_takes_over(bucket, stalled, later, monkeypatch):
    """The stalled request lands as it is, and then the refusal's remedy is followed."""
    monkeypatch.setenv("BEAM_IO_TIMEOUT", "1")
    with pytest.raises(TargetConflict, match=r"delete the files \.beam_io-probe-busy-\*"):
        later()
    bucket.proxy.send(*stalled)
    delete_marks(bucket.target, bucket.options | {"use_listings_cache": False})
    later()


@pytest.mark.slow
@pytest.mark.parametrize("service", ["s3"], indirect=True)
def test_no_job_takes_over_from_a_deletion_whose_condition_is_ignored(service, monkeypatch):
    (bucket := Bucket(*service)).start(OLD).finish()
    held = bucket.proxy.stall(changing("a.zarr/pr/c/0/0/0", ["delete"]))
    with pytest.raises(BeamIOError):
        bucket.start(LESS, "replace", proxied=True).finish()
    assert_no_job_takes_over(
        bucket, held, lambda: bucket.start(OLD, "replace").finish(), monkeypatch
    )
    bucket.assert_holds(OLD)


@pytest.mark.slow
@pytest.mark.parametrize("service", ["gs"], indirect=True)
@pytest.mark.parametrize("stalls_at", ["a.zarr/tas/c/1/0/0", "a.zarr/tas/zarr.json"])
def test_no_job_takes_over_from_a_write_to_a_bucket_that_cannot_copy(
    bucket, monkeypatch, stalls_at
):
    def append(dataset):
        return bucket.start(dataset, "append", proxied=True).finish()

    bucket.start(OLD).finish()
    held = bucket.proxy.stall(overwriting(stalls_at))
    stall, no_copies = bucket.proxy.before, refusing(400, lambda r: r.action == "copy")
    bucket.proxy.before = lambda request: no_copies(request) or stall(request)
    with pytest.raises(BeamIOError):
        append(MORE + 50)
    bucket.proxy.before = no_copies
    assert_no_job_takes_over(bucket, held, lambda: append(MORE), monkeypatch)
    bucket.assert_holds(maps(0, 6, ("tas", "pr")))


def drop_the_condition(request):
    request.path = re.sub(r"&ifGenerationMatch=\d+", "", request.path)


@pytest.mark.parametrize("service", ["gs"], indirect=True)
@pytest.mark.parametrize("flaw", [drop_the_condition, refusing(400, lambda r: r.is_conditional)])
def test_a_bucket_without_conditional_writes_is_refused_at_launch(bucket, flaw):
    bucket.proxy.before = flaw
    with pytest.raises(StorageCheckFailed, match="does not write conditionally"):
        bucket.start(OLD, proxied=True)
    assert not bucket.fs.find(bucket.url)


def test_a_filesystem_that_cannot_copy_keeps_its_store(tmp_path, monkeypatch):
    """As fsspec's sftp, ftp and smb."""
    monkeypatch.setattr(MemoryFileSystem, "cp_file", fsspec.AbstractFileSystem.cp_file)
    serial.datasets([(0, OLD)], target := f"memory:/{tmp_path}/a.zarr")
    with pytest.raises(StorageCheckFailed, match=r"does not copy(.|\n)*Write to a new target"):
        serial.start_datasets([(0, LESS)], target, if_exists="replace")
    assert_equal(climate.stored(target), OLD)
    serial.datasets([(0, LESS)], other := f"memory:/{tmp_path}/b.zarr", if_exists="replace")
    assert_equal(climate.stored(other), LESS)


@pytest.mark.slow
def test_a_replace_in_a_bucket_deletes_only_the_store(bucket):
    bucket.start(OLD).finish()
    bucket.fs.pipe({f"{bucket.target}/{key}": b"" for key in ("pr/", ".DS_Store")})
    run = bucket.start(LESS, "replace", proxied=True).write()
    bucket.fs.pipe_file(notes := f"{bucket.target}/pr/notes.txt", b"mine")
    with pytest.raises(TargetConflict, match=r"pr/notes\.txt"):
        run.commit()
    bucket.fs.rm_file(notes)
    last = f"{bucket.target}/tas/last.txt"
    copies = changing("a.zarr/tas/", ["copy"])
    bucket.proxy.before = lambda r: copies(r) and bucket.fs.pipe_file(last, b"mine") and None
    run.commit()
    assert bucket.fs.cat_file(last) == b"mine"
    assert not [key for key in bucket.fs.find(bucket.url) if re.search(r"/pr\b|/\.", key)]


def test_no_name_is_written_again_and_again(bucket, monkeypatch):
    """GCS allows one write a second to a name. Every loaded dataset has the same grid."""
    monkeypatch.setattr(LIMITS, "shuffled_bytes", 0)
    grid = {"area": (("y", "x"), np.arange(10_000.0).reshape(100, 100))}
    elements = [(step, maps(step, 1).assign(grid)) for step in range(6)]
    serial.datasets(elements, bucket.target, target_options=bucket.proxy.options)
    writes = collections.Counter(r.key for r in bucket.proxy.requests if r.action == "put")
    assert {n for key, n in writes.items() if "/loaded/" in key} == {1}
    assert max(n for key, n in writes.items() if "probe" not in key) <= 2
    bucket.assert_holds(maps(0, 6).assign(grid))
