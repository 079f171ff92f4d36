"""The habits of real services, played by the tests' own server, and the remedies for them."""

import base64
import gzip
import hashlib
import json

import pytest

from beam_io import StorageCheckFailed
from beam_io.storage import checks
from beam_io.storage.folder import open_folder
from beam_io.storage.location import Location
from tests.support import serial
from tests.support.formats import Archive

SECRET = "s3cr3t-t0ken"


@pytest.fixture
def archive(tmp_path):
    return Archive.make("netcdf", tmp_path / "bucket", 1)


@pytest.fixture
def s3(server):
    return {"key": "tester", "secret": SECRET, "endpoint_url": server.url().rstrip("/")}


def refuse(request, status, code, message):
    request.status = status
    request.page = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"


def test_an_object_that_gcs_inflates_on_the_way_is_read(archive, server, target):
    stored = gzip.compress(archive.files[0].read_bytes())
    headers = {
        "x-goog-hash": f"md5={base64.b64encode(hashlib.md5(stored).digest()).decode()}",
        "x-goog-stored-content-encoding": "gzip",
    }
    server.ranges = False
    server.before = lambda request: setattr(request, "extra_headers", headers)
    archive.convert(server.urls(archive.files), target)
    archive.assert_stored(target)


@pytest.mark.parametrize("host", ["localhost", "127.0.0.1"])
def test_a_login_cookie_goes_back_as_it_came(archive, server, target, host):
    cookie = f"login{server.url().split(':')[2][:-1]}=a+b/c=="

    def before(request):
        if cookie not in request.headers.get("Cookie", "").split("; "):
            request.redirect, request.extra_headers = request.raw, {"Set-Cookie": cookie}

    server.before = before
    archive.convert([server.url(archive.files[0]).replace("127.0.0.1", host)], target)
    archive.assert_stored(target)


def test_a_redirect_loop_is_called_one(archive, server, tmp_path, monkeypatch):
    def before(request):
        if "Authorization" not in request.headers:
            request.redirect = f"{request.raw.partition('?')[0]}?state={SECRET}"

    server.before, url = before, server.url(archive.files[0])
    with pytest.raises(StorageCheckFailed, match=r"without end, by way of 127.*\n.*netrc") as error:
        Location.of(url).pin()
    assert SECRET not in str(error.value)
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password word")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    for name in ("http_proxy", "HTTP_PROXY"):
        monkeypatch.delenv(name, raising=False)
    assert Location.of(url, {"client_kwargs": {"trust_env": True}}).pin().size


@pytest.mark.parametrize(
    "page",
    [
        "<Error><Code>Expired</Code><Message>{}</Message><Signed>x</Signed></Error>",
        "<html><title>Expired: {}</title>",
        '{{"error": {{"message": "Expired: {}"}}}}',
        "Expired:\x1b {}\nand more",
    ],
)
def test_a_web_servers_reason_is_given_without_the_secret(server, page):
    page = page.format(f"{SECRET} is too old.")
    server.before = lambda request: vars(request).update(status=403, page=page)
    with pytest.raises(StorageCheckFailed, match=r"\(HTTP 403, Expired: \*\*\* is too old\)"):
        Location.of(f"{server.url('a.nc')}?sig={SECRET}").pin()


@pytest.mark.parametrize(
    "message",
    ["Access Denied", "Anonymous users cannot invoke requests against Requester Pays buckets."],
)
def test_s3_says_that_the_requester_pays(archive, server, s3, message):
    def before(request):
        if "x-amz-request-payer" not in map(str.lower, request.headers):
            refuse(request, 403, "AccessDenied", message)

    server.before = before
    with pytest.raises(StorageCheckFailed, match=f'{message[:20]}.*\n.*"requester_pays": True'):
        Location.of("s3://bucket/f0.nc", s3).pin()
    assert Location.of("s3://bucket/f0.nc", s3 | {"requester_pays": True}).pin().size


@pytest.mark.parametrize(
    ("status", "message", "remedy"),
    [
        (400, "Bucket is a requester pays bucket but no user project provided", "requester_pays"),
        (403, "The billing account for the owning project is disabled", "credentials"),
    ],
)
def test_gcs_gives_its_reason(server, status, message, remedy):
    page = json.dumps({"error": {"code": status, "message": message}})
    server.before = lambda request: vars(request).update(status=status, page=page)
    options = {"token": "anon", "project": "test", "endpoint_url": server.url().rstrip("/")}
    with pytest.raises(StorageCheckFailed, match=f"{message}.*\n.*{remedy}"):
        Location.of("gs://bucket/a.nc", options).pin()


@pytest.mark.parametrize(
    "headers",
    [
        {"x-amz-storage-class": "GLACIER"},
        {"x-amz-storage-class": "DEEP_ARCHIVE", "x-amz-restore": 'ongoing-request="true"'},
        {"x-amz-storage-class": "INTELLIGENT_TIERING", "x-amz-archive-status": "ARCHIVE_ACCESS"},
    ],
)
def test_an_archived_object_is_refused_before_any_download(archive, server, s3, headers):
    server.before = lambda request: setattr(request, "extra_headers", headers)
    with pytest.raises(StorageCheckFailed, match=r"it is archived in .*\nRestore it"):
        Location.of("s3://bucket/f0.nc", s3).pin()
    assert not server.gets()
    restored = {"x-amz-storage-class": "GLACIER", "x-amz-restore": 'ongoing-request="false"'}
    for headers in (restored, {"x-amz-storage-class": "GLACIER_IR"}):  # noqa: B007
        assert serial.pinned(["s3://bucket/f0.nc"], True, storage_options=s3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "answer",
    [
        (400, "XAmzContentSHA256Mismatch", "The Content-SHA256 did not match"),
        (400, "InvalidArgument", "Unsupported header 'x-amz-sdk-checksum-algorithm' received"),
        (501, "NotImplemented", "Header 'x-amz-checksum-crc32' not implemented"),
    ],
)
def test_a_store_that_refuses_botocores_checksums_gets_the_remedy(server, s3, answer):
    def before(request):
        request.page = ""
        if any("checksum" in name.lower() for name in request.headers):
            refuse(request, *answer)

    server.before = before
    with pytest.raises(StorageCheckFailed, match=f"is unusable .*{answer[1]}") as error:
        open_folder(Location.of("s3://bucket/out", s3)).put("key", b"data")
    remedy = json.loads(str(error.value).partition("storage_options=")[2].rstrip("."))
    open_folder(Location.of("s3://bucket/out", s3 | remedy)).put("key", b"data")


@pytest.mark.slow
def test_a_job_passes_the_remedy_on(server, s3, target):
    def before(request):
        request.extra_headers = {"x-amz-storage-class": "GLACIER"}
        request.page = ""
        if request.method == "PUT":
            refuse(request, 400, "XAmzContentSHA256Mismatch", "It did not match")

    server.before = before
    with pytest.raises(StorageCheckFailed, match=r"archived in GLACIER\)\nRestore it"):
        serial.netcdf(["s3://bucket/f0.nc"], target, storage_options=s3)
    with pytest.raises(StorageCheckFailed, match="when_required"):
        checks.check_writable(Location.of("s3://bucket/out", s3), "target")
