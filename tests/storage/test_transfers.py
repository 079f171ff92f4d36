"""Each byte is verified on its way to and from a bucket, once. A proxy alters them."""

import base64
import hashlib
import importlib.util
import random
import sys
import zlib

import pytest

from beam_io.errors import SourceChanged, StorageCheckFailed
from beam_io.limits import LIMITS
from beam_io.storage import checksums, copies, s3_checksums
from beam_io.storage.folder import open_folder
from beam_io.storage.location import Location
from beam_io.stores.objects import Unlisted
from tests.storage.test_buckets import bucket, only_gcs, only_s3, service  # noqa: F401
from tests.support import climate, require, serial
from tests.support.proxy import Proxy

# ruff: noqa: F811
MiB = 2**20
DATA = random.Random(0).randbytes(11 * MiB + 5)
CHECK_VALUES = {"crc32": "cbf43926", "crc32c": "e3069283", "crc64nvme": "ae8b14860a799888"}
"""Each CRC of b"123456789", as its specification gives it."""


def flipped(data):
    altered = bytearray(data)
    altered[len(data) // 2] ^= 0x10
    return bytes(altered)


def b64(raw):
    return base64.b64encode(raw).decode()


def needs(algorithm):
    require(algorithm != "crc64nvme" or importlib.util.find_spec("anycrc"), "anycrc")


@pytest.fixture
def proxy(bucket, monkeypatch):
    monkeypatch.setenv("BEAM_IO_ATTEMPTS", "2")
    with Proxy(bucket.options) as running:
        yield running


def alter_answers(proxy, alter):
    """`alter` takes the request and its answer's headers and body, and returns those two."""

    def send(request):
        status, headers, body = Proxy.send(proxy, request)
        return status, *alter(request, headers, body)

    proxy.send = send


def flip_downloads(proxy, times):
    left = iter(range(times))

    def alter(request, headers, body):
        spoil = len(body) > 1000 and next(left, None) is not None
        return headers, flipped(body) if spoil else body

    alter_answers(proxy, alter)


def staged(url, proxy):
    (source,) = serial.pinned([url], storage_options=proxy.options)
    copies.discard(source)
    with copies.local_path(source) as path, open(path, "rb") as file:
        return source.origin.verified_by, file.read()


def assert_a_flip_is_caught(url, proxy, data, algorithm):
    flip_downloads(proxy, times=99)
    with pytest.raises(StorageCheckFailed, match=f"do not match its {algorithm} checksum"):
        staged(url, proxy)
    flip_downloads(proxy, times=1)
    assert staged(url, proxy) == (algorithm, data)


def s3_place(bucket):
    return {"Bucket": bucket.url.partition("://")[2], "Key": "a.nc"}


@pytest.mark.parametrize("algorithm", CHECK_VALUES)
def test_a_crc_is_the_same_however_the_bytes_are_cut(algorithm):
    needs(algorithm)
    assert checksums.digest(algorithm, [b"1234", b"", b"56789"]).hex() == CHECK_VALUES[algorithm]


@pytest.mark.slow
@pytest.mark.parametrize("size", [5000, len(DATA)])
def test_a_byte_flipped_in_a_download_is_caught(bucket, proxy, monkeypatch, size):
    monkeypatch.setattr(LIMITS, "download_bytes", 2 * MiB)
    bucket.fs.pipe_file(url := f"{bucket.url}/a.nc", DATA[:size])
    assert_a_flip_is_caught(url, proxy, DATA[:size], "crc32c" if bucket.scheme == "gs" else "crc32")


@pytest.mark.slow
@only_s3
@pytest.mark.parametrize("algorithm", ["crc32c", "crc64nvme", "sha1", "sha256", "md5"])
def test_s3_verifies_by_whichever_checksum_the_object_has(bucket, proxy, algorithm):
    needs(algorithm)
    data, url = DATA[:5000], f"{bucket.url}/a.nc"
    plain = {"config_kwargs": {"request_checksum_calculation": "when_required"}}
    fs, _ = Location.of(url, bucket.options | plain).open()
    # MinIO refuses the upload unless it finds the same checksum.
    given = {f"Checksum{algorithm.upper()}": checksums.in_base64(algorithm, data)}
    fs.pipe_file(url, data, **({} if algorithm == "md5" else given))
    assert_a_flip_is_caught(url, proxy, data, algorithm)


@pytest.mark.slow
@only_s3
@pytest.mark.parametrize("status", [400, 403, 501])
def test_a_store_that_refuses_to_give_checksums_is_verified_by_its_etags(bucket, proxy, status):
    bucket.fs.pipe_file(url := f"{bucket.url}/a.nc", DATA[:5000])

    def before(request):
        asks = request.method == "HEAD" and "x-amz-checksum-mode" in request.headers
        return status if asks else None

    proxy.before = before
    assert_a_flip_is_caught(url, proxy, DATA[:5000], "md5")


def test_without_anycrc_the_next_cheapest_checksum_serves(monkeypatch):
    head = {"ETag": f'"{"ab" * 16}"', "ChecksumCRC64NVME": b64(bytes(8))}
    monkeypatch.setitem(sys.modules, "anycrc", None)
    monkeypatch.setattr(checksums, "_is_installed", checksums._is_installed.__wrapped__)
    assert s3_checksums.of_object(head, "bucket") == (("md5", "ab" * 16), None)


def upload_in_parts(bucket, cuts, **options):
    call, place, parts = bucket.fs.call_s3, s3_place(bucket), []
    place["UploadId"] = call("create_multipart_upload", **place, **options)["UploadId"]
    for number, (start, stop) in enumerate(zip([0, *cuts], [*cuts, None], strict=True), 1):
        part = call("upload_part", **place, **options, PartNumber=number, Body=DATA[start:stop])
        kept = ["ETag", *(f"Checksum{name}" for name in options.values())]
        parts.append({"PartNumber": number, **{name: part[name] for name in kept}})
    call("complete_multipart_upload", **place, MultipartUpload={"Parts": parts})
    return f"{bucket.url}/a.nc"


@pytest.mark.slow
@only_s3
@pytest.mark.parametrize(
    ("cuts", "algorithm", "heads"),
    [([5 * MiB, 10 * MiB], "crc32", 2), ([5 * MiB, 11 * MiB], "sha256", 5), ([], "crc32", 2)],
)
def test_an_object_in_parts_is_verified_by_their_checksums(bucket, proxy, cuts, algorithm, heads):
    url = upload_in_parts(bucket, cuts, ChecksumAlgorithm=algorithm.upper())
    assert staged(url, proxy) == (algorithm, DATA)
    assert sum(request.method == "HEAD" for request in proxy.requests) == heads
    assert_a_flip_is_caught(url, proxy, DATA, algorithm)


@pytest.mark.slow
@only_s3
def test_an_object_in_parts_without_a_checksum_says_so(bucket, proxy):
    assert staged(upload_in_parts(bucket, [5 * MiB]), proxy) == ("size", DATA)


@pytest.mark.slow
@only_s3
def test_a_store_that_may_not_be_listed_is_verified_too(bucket, proxy):
    bucket.fs.pipe_file(f"{bucket.url}/s/0", DATA[:5000])
    flip_downloads(proxy, times=1)
    assert Unlisted(Location.of(f"{bucket.url}/s", proxy.options), None).get("0") == DATA[:5000]
    assert sum(request.method == "GET" for request in proxy.requests) == 2


@pytest.mark.slow
@pytest.mark.parametrize("change", ["replaced", "deleted"])
def test_an_object_that_changes_after_its_pin_stops_the_job(bucket, change):
    bucket.fs.pipe_file(url := f"{bucket.url}/a.nc", DATA[:5000])
    (source,) = serial.pinned([url], storage_options=bucket.options)
    copies.discard(source)
    bucket.fs.pipe_file(url, DATA[1:5001]) if change == "replaced" else bucket.fs.rm_file(url)
    with pytest.raises(SourceChanged, match=r"a\.nc changed"), copies.local_path(source):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("times", [1, 99])
def test_a_byte_flipped_in_an_upload_never_reaches_a_store(bucket, proxy, times):
    left, maps = iter(range(times)), climate.maps(0, 3, ny=100, nx=200)

    def before(request):
        # The chunk of tas is the only large body, under whichever key it is sent.
        if len(request.body) > 100_000 and next(left, None) is not None:
            request.body = flipped(request.body)

    def convert():
        options = {"target_options": proxy.options, "compressor": "none", "chunks": {"time": 3}}
        serial.datasets([(0, maps)], f"{bucket.url}/a.zarr", **options)

    proxy.before = before
    if times == 1:
        convert()
        assert next(left, None) is None
        climate.assert_equal(climate.stored(bucket.store("a.zarr")), maps)
    else:
        with pytest.raises(StorageCheckFailed, match=r"is unavailable .*(not match|Mismatch)"):
            convert()
        assert not bucket.fs.exists(f"{bucket.url}/a.zarr/zarr.json")


@pytest.mark.slow
@only_gcs
def test_an_upload_in_several_requests_is_checked_too(bucket, proxy):
    """gcsfs sends 50 MiB or more so. The emulator names itself for the data, not the proxy."""
    data, folder = DATA * 5, open_folder(Location.of(f"{bucket.url}/x", proxy.options))
    folder.put("key", data)
    assert bucket.fs.cat_file(f"{bucket.url}/x/key") == data

    def alter(request, headers, body):
        return headers, body.replace(checksums.in_base64("crc32c", data).encode(), b"AAAAAA==")

    alter_answers(proxy, alter)
    with pytest.raises(StorageCheckFailed, match="do not match their crc32c"):
        folder.put("key", data)


def signed_uploads(bucket, proxy, **options):
    """Writes three objects, and says of each whether its SHA-256 was signed."""
    folder = open_folder(Location.of(f"{bucket.url}/x", proxy.options | options))
    for key in "abc":
        folder.put(key, DATA[:5000])
    sent = [request.headers for request in proxy.requests if request.method == "PUT"]
    assert {headers["x-amz-checksum-crc32"] for headers in sent} == {
        b64(zlib.crc32(DATA[:5000]).to_bytes(4))
    }
    return [h["x-amz-content-sha256"] == hashlib.sha256(DATA[:5000]).hexdigest() for h in sent]


@pytest.mark.slow
@only_s3
def test_an_upload_has_one_checksum_once_the_service_has_shown_that_it_checks_it(bucket, proxy):
    assert signed_uploads(bucket, proxy) == [True, False, False]


@pytest.mark.slow
@only_s3
def test_uploads_stay_signed_for_a_service_that_ignores_the_crc(bucket, proxy):
    alter_answers(proxy, lambda _, hs, body: ([h for h in hs if "crc" not in h[0].lower()], body))
    assert signed_uploads(bucket, proxy) == [True] * 3


@pytest.mark.slow
@only_s3
def test_uploads_stay_signed_if_the_user_says_so(bucket, proxy):
    config = {"s3": {"payload_signing_enabled": True}}
    assert signed_uploads(bucket, proxy, config_kwargs=config) == [True] * 3


def test_a_pin_a_read_and_a_write_take_one_request_each(bucket, proxy):
    place = Location.of(f"{bucket.url}/x", proxy.options)
    folder = open_folder(place)
    folder.put("a.nc", b"data")
    assert (folder.get("a.nc"), (place / "a.nc").pin().size) == (b"data", 4)
    assert len(proxy.requests) == 3


@pytest.mark.slow
@pytest.mark.parametrize("size", [0, 5000, len(DATA)])
def test_an_object_of_any_size_is_created_only_once(bucket, size):
    folder = bucket.folder("x")
    folder.put("first", b"data")
    assert [folder.create("key", data[:size]) for data in (DATA, DATA[1:])] == [True, False]
    assert bucket.fs.cat_file(f"{bucket.url}/x/key") == DATA[:size]
    assert (folder.location / "key").pin().size == size


@only_gcs
def test_a_folder_in_gcs_is_not_called_missing(bucket):
    bucket.fill("in/a.nc")
    for url in (bucket.url, f"{bucket.url}/in", f"{bucket.url}/in/"):
        with pytest.raises(StorageCheckFailed, match="it is a folder"):
            Location.of(url, bucket.options).pin()
