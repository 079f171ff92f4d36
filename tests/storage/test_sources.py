"""Whatever a server does, the store is right or there is none."""

import gzip
import itertools
import json
import logging
import pickle
import shutil
import traceback

import apache_beam as beam
import fsspec
import pytest
import xxhash

from beam_io import BeamIOError, StorageCheckFailed
from beam_io.errors import SourceChanged
from beam_io.hdf5 import chunks
from beam_io.limits import LIMITS
from beam_io.storage import cache, copies, listing
from beam_io.storage.backend import Pin
from beam_io.storage.faults import Fault
from beam_io.storage.folder import intercepting
from beam_io.storage.location import Location
from beam_io.storage.secrets import redact
from beam_io.storage.source import Origin, Source, Staging
from tests.support import climate, serial, slow
from tests.support.command import beam_io
from tests.support.formats import Archive


@pytest.fixture
def archive(tmp_path):
    return Archive.make("netcdf", tmp_path / "in", count=2)


@pytest.fixture
def large(tmp_path, monkeypatch):
    """One file whose header is read by range, and whose copy takes several requests."""
    monkeypatch.setattr(LIMITS, "download_bytes", 2**19)
    return Archive.make("netcdf", tmp_path / "in", count=1, large=True)


@pytest.mark.slow
@pytest.mark.parametrize("if_match", [True, False])
def test_a_source_replaced_at_any_request_never_mixes(
    kind, tmp_path, server, monkeypatch, if_match
):
    monkeypatch.setattr(LIMITS, "download_bytes", 2**19)
    old, new = (
        Archive.make(kind, tmp_path / str(seed), 1, large=True, seed=seed) for seed in (0, 1)
    )
    server.if_match, outcomes = if_match, []
    for point in itertools.count(1):
        served, target, seen = (
            tmp_path / f"{point}.data",
            tmp_path / f"{point}.zarr",
            itertools.count(1),
        )
        shutil.copy(old.files[0], served)

        def swap(request, point=point, served=served, seen=seen):
            if next(seen) == point:
                shutil.copy(new.files[0], tmp_path / "next").replace(served)

        server.before = swap
        try:
            old.convert([server.url(served)], target)
        except SourceChanged as error:
            outcomes.append(f"{point}.data changed" in str(error))
            climate.assert_no_store(target)
        else:
            (new if point == 1 else old).assert_stored(target)
            if point > 1:
                break
    assert outcomes == [True] * (point - 2)
    assert point > 6


def test_a_local_source_overwritten_mid_read_is_noticed(kind, tmp_path, target, monkeypatch):
    old, new = (
        Archive.make(kind, tmp_path / str(seed), 1, large=True, seed=seed) for seed in (0, 1)
    )
    read_into = chunks.read_into

    def overwriting(dataset, region, out):
        if dataset.name in ("/tas", "/X/data"):
            with old.files[0].open("r+b") as file:
                file.write(new.files[0].read_bytes())
        read_into(dataset, region, out)

    monkeypatch.setattr(chunks, "read_into", overwriting)
    with pytest.raises(SourceChanged):
        old.convert(old.files, target)
    climate.assert_no_store(target)


def on_get(server, fault, times):
    remaining = iter(range(times))

    def before(request):
        if request.method == "GET" and next(remaining, None) is not None:
            vars(request).update(fault)

    server.before = before


FAULTS = [
    {"flip": -9},
    {"cut": 0.5},
    {"status": 429},
    {"status": 503},
    {"stall": 30},
    {"stall_midway": 30},
]


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_a_passing_fault_is_retried_and_a_lasting_one_stops_the_job(
    archive, server, target, monkeypatch, fault
):
    monkeypatch.setenv("BEAM_IO_TIMEOUT", "0.5")
    server.checksum = True
    on_get(server, fault, times=99)
    with pytest.raises(StorageCheckFailed, match=r"\.nc is unavailable") as raised:
        archive.convert(server.urls(archive.files), target)
    assert [request.name in str(raised.value) for request in server.gets()] == [True] * 3
    climate.assert_no_store(target)

    on_get(server, fault, times=1)
    archive.convert(server.urls(archive.files), target)
    archive.assert_stored(target)


@pytest.mark.parametrize(
    ("status", "message"), [(403, "is forbidden"), (404, "the pinned version is gone")]
)
def test_a_permanent_fault_is_not_retried(archive, server, target, status, message):
    on_get(server, {"status": status}, times=99)
    with pytest.raises(BeamIOError, match=message):
        archive.convert(server.urls(archive.files), target)
    assert len(server.gets()) == 1


def test_a_fault_keeps_its_class_and_message_when_rebuilt_and_pickled():
    fault = Fault.at(Location.of("http://h/a.nc"), "forbidden", "HTTP 403")
    rebuilt = type(fault)(fault.args[0] + " [while running 'Open']", *fault.args[1:])
    received = pickle.loads(pickle.dumps(rebuilt))
    assert (type(received), received.kind, received.line) == (Fault, "forbidden", fault.line)
    assert str(fault).startswith("http://h/a.nc is forbidden (HTTP 403).\nGive the workers")
    assert str(received) == f"{fault} [while running 'Open']"


def test_a_fault_after_the_checks_reaches_a_pipeline_whole(archive, server):
    on_get(server, {"status": 403}, times=99)
    pipeline = beam.Pipeline("FnApiRunner")
    _ = pipeline | beam.Create(server.urls(archive.files[:1])) | archive.opener()
    with pytest.raises(StorageCheckFailed, match=r"f0\.nc is forbidden \(HTTP 403\)\.\nGive"):
        pipeline.run()
    assert [request.method for request in server.requests] == ["HEAD", "GET"]


def test_secrets_join_the_query_of_an_http_url_only():
    location = Location.of("https://h/a.nc?v=1").with_query({"token": "a b"})
    assert location.full_url == "https://h/a.nc?v=1&token=a+b"
    assert "token" not in location.name
    with pytest.raises(BeamIOError, match=r"gs://b/a\.nc is no HTTP URL"):
        Location.of("gs://b/a.nc").with_query({"token": "t"})


@pytest.mark.parametrize(
    ("target", "sources", "option", "accepted"),
    [
        ("gs://b/t", ["gs://b/a", "/a"], "token", True),
        ("gs://b/t", ["s3://b/a"], "anon", False),
        ("gs://b/t", [], "headers", False),
        ("s3://b/t", None, "key", True),
        ("memory://t", None, "key", False),
    ],
)
def test_a_target_takes_the_options_that_may_be_meant_for_it(target, sources, option, accepted):
    sources = sources and [Location.of(source) for source in sources]
    assert Location.of(target).accepts_options_for(sources, {option: "x"}) == accepted


def test_a_bit_flipped_in_a_header_range_is_caught_by_the_copy(large, server, target):
    server.checksum = True
    at = large.files[0].read_bytes().index(climate.maps(ny=100).lat.values.tobytes())
    on_get(server, {"flip": at + 9}, times=1)
    with pytest.raises(SourceChanged, match="two reads of the same bytes differ"):
        large.convert(server.urls(large.files), target)
    climate.assert_no_store(target)


def test_a_cut_download_without_a_length_is_refused_and_not_kept(kind, tmp_path, server, target):
    archive = Archive.make(kind, tmp_path / "in", count=1)
    server.length = False
    on_get(server, {"cut": 0.9}, times=1)
    with pytest.raises(BeamIOError, match="is truncated"):
        archive.convert(server.urls(archive.files), target)
    archive.convert(server.urls(archive.files), target)
    archive.assert_stored(target)


@pytest.mark.parametrize(
    "quirks",
    [
        {"ranges": False},
        {"head": False},
        {"head": False, "ranges": False},
        {"length": False},
        {"gzip": True},
        {"longest_range": 50_000},
        {"etag": False},
        {"etag": False, "modified": False},
        {},
    ],
    ids=str,
)
def test_servers_of_every_kind_work(large, server, target, quirks):
    vars(server).update(quirks)
    large.convert([server.url("moved/in/f0.nc")], target)
    large.assert_stored(target)


@pytest.mark.parametrize("padding", [b"", bytes(5)])
def test_a_gzip_body_of_several_members_is_read_whole(archive, server, target, padding):
    server.gzip = True
    server.compress = lambda data: gzip.compress(data[:999]) + gzip.compress(data[999:]) + padding
    archive.convert(server.urls(archive.files), target)
    archive.assert_stored(target)


def test_a_gzip_body_that_is_cut_in_its_second_member_is_refused(archive, server, monkeypatch):
    monkeypatch.setenv("BEAM_IO_ATTEMPTS", "1")
    server.gzip = True
    server.compress = lambda data: gzip.compress(data[:999]) + gzip.compress(data[999:])[:-3]
    with pytest.raises(StorageCheckFailed, match="gzip stream was cut"):
        serial.open_one(server.url(archive.files[0]))


@pytest.mark.parametrize("redirected", [False, True])
@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ("/a%3Ab%7E.nc?sig=x%2Fy%3A%27z%2B&d=a+b", "/a%3Ab%7E.nc?sig=x%2Fy%3A%27z%2B&d=a+b"),
        ("/x/../é 100%.nc?q=a b", "/%C3%A9%20100%25.nc?q=a%20b"),
    ],
)
def test_a_url_is_sent_as_it_was_signed(server, given, sent, redirected):
    def before(request):
        if request.name == "door":
            request.redirect = given.encode().decode("latin-1")
        else:
            request.page = "text"

    server.before = before
    url = server.url("door") if redirected else server.url()[:-1] + given
    assert listing.read_text(url) == "text"
    assert [r.raw for r in server.requests if r.name != "door"] == [sent, sent]


def test_a_gzipped_file_is_inflated_on_the_worker(large, server, target):
    (packed := server.root / "a.nc.gz").write_bytes(gzip.compress(large.files[0].read_bytes(), 0))
    large.convert([server.url(packed)], target)
    large.assert_stored(target)


def test_a_source_with_no_version_is_fetched_anew_by_each_job(tmp_path, server, target):
    server.etag = server.modified = False
    for seed in (0, 1):
        archive = Archive.make("netcdf", tmp_path / "in", count=1, seed=seed)
        archive.convert(
            server.urls(archive.files), target, staging_dir=tmp_path / "kept", if_exists="replace"
        )
        archive.assert_stored(target)


@pytest.mark.parametrize(("checksum", "method"), [(True, "md5"), (False, "size")])
def test_the_manifest_says_how_each_copy_was_verified(archive, server, target, checksum, method):
    server.checksum = checksum
    archive.convert(server.urls(archive.files), target)
    assert next(target.rglob("*manifest.json")).read_text().count(f'"verified_by": "{method}"') == 2


def test_any_fsspec_filesystem_is_a_source_and_a_target(archive, tmp_path):
    memory, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    for file in archive.files:
        memory.put_file(str(file), f"{root}/in/{file.name}")
    urls = listing.list_files([f"{root}/in"])
    with fsspec.open(urls[0]) as already_open:
        archive.convert([("a", already_open), ("b", fsspec.open(urls[1]))], f"{root}/out.zarr")
    archive.convert(urls, f"{root}/out.zarr", if_exists="replace", chunks={"time": 1})
    archive.assert_stored(f"{root}/out.zarr")


@pytest.mark.slow
def test_all_bad_sources_among_a_thousand_are_named_before_any_download(archive, server, target):
    statuses = {"n=17": 404, "n=500": 403, "n=999": 503}
    server.before = lambda request: setattr(
        request, "status", statuses.get(request.query.removesuffix(".nc"))
    )
    (listed := server.root / "urls.txt").write_text(
        "\n".join(f"{server.url(archive.files[0])}?n={n}.nc" for n in range(1000))
    )
    error = beam_io("netcdf", f"@{listed}", "--target", target, status=1).err
    for line in (
        "n=17.nc is missing (HTTP 404)",
        "n=500.nc is forbidden (HTTP 403)",
        "n=999.nc is unavailable (HTTP 503)",
    ):
        assert line in error
    assert "3 sources cannot be read" in error
    assert len({request.query for request in server.requests}) == 1000
    assert server.sent == 0


@pytest.mark.parametrize("materialize", ["staged", slow("memory")])
def test_max_concurrency_holds_across_workers(tmp_path, server, target, materialize):
    archive = Archive.make("netcdf", tmp_path / "in", count=6, large=True)
    server.latency = 0.03
    flags = (
        "--max-concurrency",
        2,
        "--workers",
        4,
        "--chunks",
        "time=10",
        "--materialize",
        materialize,
    )
    beam_io("netcdf", *server.urls(archive.files), "--target", target, *flags)
    archive.assert_stored(target)
    assert server.most_at_once <= 2


@pytest.mark.slow
@pytest.mark.parametrize("remote", [False, True])
def test_with_a_cache_the_origin_is_fetched_once(kind, tmp_path, server, remote):
    archive = Archive.make(kind, tmp_path / "in", count=2, large=True)
    place = f"memory://{tmp_path.name}" if remote else tmp_path / "cache"
    for run in "ab":
        archive.convert(
            server.urls(archive.files),
            tmp_path / run,
            cache=place,
            staging_dir=tmp_path / f"staging-{run}",
        )
        archive.assert_stored(tmp_path / run)
    assert server.sent == sum(file.stat().st_size for file in archive.files)


def test_a_damaged_cache_entry_is_fetched_again(archive, tmp_path, server, target):
    serial.pinned(server.urls(archive.files), cache=tmp_path / "cache")
    for entry in (tmp_path / "cache").rglob("data*"):
        entry.write_bytes(entry.read_bytes()[:-4] + b"oops")
    archive.convert(server.urls(archive.files), target, cache=tmp_path / "cache")
    archive.assert_stored(target)


def test_a_second_attempt_leaves_the_cached_copy_that_the_first_pinned(archive, tmp_path, server):
    (source,) = serial.pinned(server.urls(archive.files[:1]))
    place, first = Location.of(tmp_path / "cache"), []

    def overtaken(call):
        """The other attempt does all its work just after this one's last look."""
        found = call.proceed()
        if call.operation == "get" and not first and copies.is_staged(source):
            with intercepting(lambda call: call.proceed()):
                first.append(cache.cached(source, place))
        return found

    copies.discard(source)
    with intercepting(overtaken):
        second = cache.cached(source, place)
    assert copies.is_sound(first[0])
    assert second == first[0]
    assert len(list((tmp_path / "cache").rglob("data*"))) == 1


def test_a_cache_with_version_1_entries_is_used(tmp_path):
    """The folder's name and its files are as the first release wrote them."""
    (folder := tmp_path / "v1/1f37142d50dc9dcdc339a27b80d5bf11").mkdir(parents=True)
    name, data = "memory://archive/a.nc", b"released"
    entry = {"version": 1, "source": name, "size": 8, "xxh3": xxhash.xxh3_64_hexdigest(data)}
    (folder / "entry.json").write_text(json.dumps(entry))
    (folder / "data").write_bytes(data)
    source = Source(Location.of(name), Pin(8, "first"), Origin(name, remote=True), Staging())
    with copies.local_path(cache.cached(source, Location.of(tmp_path))) as path:
        assert path == str(folder / "data")


SECRET = "s3cr3t-t0ken"


@pytest.mark.parametrize("fault", [None, {"status": 403}, {"cut": 0.5}, "refused"], ids=str)
@pytest.mark.parametrize("carrier", ["query", "odd query", "password", "header"])
def test_a_token_reaches_no_log_error_or_manifest(
    archive, server, target, caplog, monkeypatch, carrier, fault
):
    monkeypatch.setenv("BEAM_IO_ATTEMPTS", "1")
    caplog.set_level(logging.INFO)
    url, options = server.url(archive.files[0]), {}
    url = {
        "query": f"{url}?token={SECRET}",
        "odd query": f"{url}?x={SECRET}",
        "password": url.replace("//", f"//me:{SECRET}@"),
    }.get(carrier, url)
    if carrier == "header":
        options = {"headers": {"Authorization": f"Bearer {SECRET}"}}
    if fault == "refused":
        server.__exit__()
    elif fault:
        on_get(server, fault, times=99)
    if fault:
        with pytest.raises(StorageCheckFailed) as error:
            archive.convert([url], target, storage_options=options)
        shown = "".join(traceback.format_exception(error.value)) + repr(error.value.__context__)
    else:
        dataset = serial.open_one(url, storage_options=options)
        shown = repr((serial.datasets([(url, dataset * 2)], target), dataset, dataset.encoding))
        assert SECRET in server.requests[0].query or "Authorization" in server.requests[0].headers
        shown += "".join(path.read_text() for path in target.rglob("*.json"))
    assert "f0.nc" in shown
    assert SECRET not in shown + caplog.text


@pytest.mark.slow
def test_the_command_prints_no_token(archive, server, target):
    urls = [f"{url}?sig={SECRET}" for url in server.urls([*archive.files, "absent.nc"])]
    outputs = (
        beam_io("netcdf", *urls, "--target", target, status=1),
        beam_io("netcdf", *urls[:2], "--target", target, "--json"),
    )
    assert "absent.nc?sig=*** is missing" in outputs[0].err
    assert SECRET not in repr(outputs)


def test_urls_that_differ_only_in_their_query_keep_different_names():
    assert redact("https://h/get?id=1") != redact("https://h/get?id=2")
    assert redact(redact("https://u:p@h/get?id=1&file=a.nc&key=k")) == redact(
        "https://h/get?id=1&file=a.nc&key=j"
    )
