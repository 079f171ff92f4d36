"""Google Cloud Storage and Amazon S3."""

import abc
import base64
import contextlib
import functools
import math
import re
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar
from urllib.parse import quote

from fsspec import AbstractFileSystem
from fsspec.asyn import sync

from beam_io.storage import faults, http, service_errors
from beam_io.storage.backend import (
    Backend,
    Child,
    ClientSettings,
    Entry,
    Mode,
    Options,
    Pin,
    Span,
    changed,
    timeout,
)
from beam_io.storage.faults import Fault

PAGE = 1000
_RENEWAL_SECONDS = 60
_ARCHIVES = ("GLACIER", "DEEP_ARCHIVE", "ARCHIVE_ACCESS", "DEEP_ARCHIVE_ACCESS")
"""The storage classes in which S3 answers HEAD for an object, but not GET."""
_connecting = threading.RLock()
_failed: dict[type, tuple[float, Options, Exception]] = {}
"""The last failure to open each service's filesystem: its time, the options and the error."""


@dataclass(frozen=True)
class _Page:
    """One answer to a request for a listing."""

    objects: dict[str, Entry]
    prefixes: list[str]
    next_token: str | None


class Bucket(Backend, abc.ABC):
    """What GCS and S3 have in common.

    It lists page by page, since gcsfs and s3fs gather a whole listing before they return it.
    """

    is_bucket = True
    threads = 32
    version_mark: re.Pattern[str]
    """Matches the end of a URL that names one version of an object."""
    renewed_at: ClassVar[float] = -math.inf
    """The time at which this process last dropped the service's filesystems, to log in again."""

    @abc.abstractmethod
    def _page(self, bucket: str, prefix: str, delimiter: str, token: str | None) -> _Page:
        """Requests one page of a listing, once."""

    @abc.abstractmethod
    def _found_no_credentials(self, detail: str) -> bool:
        """Says whether a refusal came about because the library found no credentials to send."""

    def open(self) -> tuple[AbstractFileSystem, str]:
        """Opens the filesystem.

        Threads that arrive together share one lookup of credentials, and its failure.
        """
        asked = time.monotonic()
        with _connecting:
            if failure := _failed.get(type(self)):
                when, options, error = failure
                if when > asked and options == self.location.options:
                    raise error
            try:
                return super().open()
            except Exception as error:
                _failed[type(self)] = time.monotonic(), self.location.options, error
                raise

    @property
    def fs(self) -> AbstractFileSystem:
        """The filesystem. It is not kept, so that renewed credentials reach an open folder."""
        return self.open()[0]

    def renews_credentials(self, detail: str, since: float) -> bool:
        # fsspec keeps a filesystem for good, even if its lookup of credentials failed.
        with _connecting, contextlib.suppress(Exception):
            due = min(since, time.monotonic() - _RENEWAL_SECONDS)
            if self.renewed_at < due and self._found_no_credentials(detail):
                self.fs.clear_instance_cache()
                type(self).renewed_at = time.monotonic()
        return self.renewed_at >= since

    def make_parent(self, path: str) -> None:
        """A prefix needs no making."""

    def is_one_file(self) -> bool:
        return bool(self.version_mark.search(self.location.url)) or super().is_one_file()

    def url_of(self, path: str) -> str:
        return f"{self.location.url.partition('://')[0]}://{path}"

    def children(self, path: str, start: str = "") -> list[Child]:
        if not path:
            raise Fault.at(self.location, "unusable", "a bucket's name cannot hold a wildcard")
        found = []
        for own, page in self._pages(path, start, "/"):
            for key in (*page.prefixes, *page.objects):
                if name := key[len(own) :]:  # Not the folder's own placeholder.
                    inside = f"{path.partition('/')[0]}/{key}"
                    found.append(Child(name.rstrip("/"), inside, key.endswith("/"), inside))
        return found

    def objects(self, path: str) -> Iterator[tuple[str, Entry]]:
        for own, page in self._pages(path, "", ""):
            yield from ((key[len(own) :], entry) for key, entry in page.objects.items())

    def _pages(self, path: str, start: str, delimiter: str) -> Iterator[tuple[str, _Page]]:
        """Yields the folder's own prefix with each page. Each page is retried by itself."""
        bucket, _, own = (path if path.endswith("/") else path + "/").partition("/")
        token = None
        while True:
            fetch = functools.partial(self._page, bucket, own + start, delimiter, token)
            page = faults.with_retries(self.at(path), fetch)
            yield own, page
            if not (token := page.next_token):
                return


class GCS(Bucket):
    version_mark = re.compile(r"(#|\?generation=)[0-9]+$")

    def options(self) -> Options:
        return {"use_listings_cache": False, "requests_timeout": http.limits(), **super().options()}

    def stat(self) -> Pin:
        fs, path = self.open()
        if (info := fs.info(path))["type"] == "directory":
            raise self._is_a_folder()
        if info.get("contentEncoding") == "gzip":
            # GCS inflates such objects on the way, so their size and checksum do not apply.
            return Pin(None, str(info["generation"]), ranges=False)
        crc32c = base64.b64decode(info.get("crc32c") or "").hex()
        return Pin(info["size"], str(info["generation"]), ("crc32c", crc32c) if crc32c else None)

    def read(self, pin: Pin, span: Span) -> Iterator[bytes]:
        fs, path = self.open()
        if pin.size is None:
            yield from self._read_encoded(fs, fs.url(path, generation=pin.version))
        else:
            start, stop = span or (None, None)
            yield fs.cat_file(path, start=start, end=stop, generation=pin.version)

    def _read_encoded(self, fs: AbstractFileSystem, url: str) -> Iterator[bytes]:
        """Streams an object that is stored gzipped, since gcsfs would inflate it all at once."""
        headers = {"Accept-Encoding": "gzip"}
        fs.credentials.apply(headers)
        if payer := fs.requester_pays:
            url += "&userProject=" + quote(payer if isinstance(payer, str) else fs.project)
        download = replace(self.location, url=url, options={"client_kwargs": fs.session_kwargs})
        try:
            yield from http.HTTP(download).stream(headers)
        except Fault as fault:
            raise Fault.at(
                self.location, fault.kind, fault.detail, fault.pause, fault.remedy
            ) from None

    def client_settings(self) -> ClientSettings:
        endpoint = str(self.location.options.get("endpoint_url") or "")
        return ClientSettings(endpoint, anonymous=self.fs.credentials.credentials is None)

    def write(self, path: str, data: bytes, mode: Mode) -> None:
        # gcsfs checks an upload only when asked. botocore always does.
        self.fs.pipe_file(path, data, mode=mode, consistency="md5")

    def _page(self, bucket: str, prefix: str, delimiter: str, token: str | None) -> _Page:
        query = {"prefix": prefix, "delimiter": delimiter or None, "pageToken": token}
        page = self.fs.call("GET", "b/{}/o", bucket, json_out=True, maxResults=PAGE, **query)
        objects = {
            item["name"]: Entry(
                int(item.get("size", 0)),
                _crc32c(item.get("crc32c")),
                str(item.get("generation", "")),
                item.get("contentEncoding") == "gzip",
            )
            for item in page.get("items", [])
        }
        return _Page(objects, page.get("prefixes", []), page.get("nextPageToken"))

    def _found_no_credentials(self, detail: str) -> bool:
        credentials = self.fs.credentials
        return credentials.token is None and credentials.method == "anon"


def _crc32c(text: str | None) -> int | None:
    return int.from_bytes(base64.b64decode(text)) if text else None


class S3(Bucket):
    version_mark = re.compile(r"\?versionId=")
    package = "beam-io's s3 extra"

    def options(self) -> Options:
        config = self._with_defaults(
            "config_kwargs", connect_timeout=timeout(), read_timeout=timeout()
        )
        return {"use_listings_cache": False, **super().options(), **config}

    def stat(self) -> Pin:
        fs, path = self.open()
        request = self._request(fs, path)
        try:
            head = fs.call_s3("head_object", **request)
        except OSError as error:
            if faults.status_of(error) in (400, 403):
                # The answer to HEAD has no body, and so no reason. This one raises with it.
                fs.call_s3("get_object", **request, **http.range_header((0, 1)))["Body"].close()
            raise
        tier = head.get("ArchiveStatus") or head.get("StorageClass", "")
        if tier in _ARCHIVES and 'ongoing-request="false"' not in head.get("Restore", ""):
            detail = f"it is archived in {tier}"
            raise Fault.at(self.location, "unusable", detail, remedy=service_errors.ARCHIVED)
        # An ETag is no MD5 after an upload in parts, under a key, or in a directory bucket.
        keyed = "kms" in head.get("ServerSideEncryption", "") or "SSECustomerAlgorithm" in head
        opaque = keyed or request["Bucket"].endswith("--x-s3")
        md5 = None if opaque else re.fullmatch(r'"([0-9a-f]{32})"', head["ETag"])
        return Pin(head["ContentLength"], head["ETag"], ("md5", md5[1]) if md5 else None)

    def read(self, pin: Pin, span: Span) -> Iterator[bytes]:
        fs, path = self.open()
        request = self._request(fs, path) | http.range_header(span)
        try:
            answer = fs.call_s3("get_object", IfMatch=pin.version, **request)
        except Exception as error:
            if faults.status_of(error) == 412:
                raise changed(self.location, f"it is no longer version {pin.version}") from None
            raise
        if answer["ETag"] != pin.version:
            raise changed(self.location, f"version {pin.version} became {answer['ETag']}")
        yield sync(fs.loop, answer["Body"].read)

    def client_settings(self) -> ClientSettings:
        fs, path = self.open()
        endpoint = fs.s3.meta.endpoint_url
        region = _region(fs, fs.split_path(path)[0]) or fs.s3.meta.region_name
        return ClientSettings(
            "" if re.search(r"//s3[.\w-]*\.amazonaws\.com$", endpoint) else endpoint,
            "us-east-1" if region in (None, "aws-global") else region,
            anonymous=bool(fs.anon),
            requester_pays=bool(fs.req_kw),
        )

    @staticmethod
    def _request(fs: AbstractFileSystem, path: str) -> dict[str, str]:
        bucket, key, version = fs.split_path(path)
        request = {"Bucket": bucket, "Key": key, **fs.req_kw}
        return request | {"VersionId": version} if version else request

    def _page(self, bucket: str, prefix: str, delimiter: str, token: str | None) -> _Page:
        fs, query = self.fs, {"Prefix": prefix, "Delimiter": delimiter, "ContinuationToken": token}
        given = {name: value for name, value in query.items() if value}
        page = fs.call_s3("list_objects_v2", Bucket=bucket, MaxKeys=PAGE, **given, **fs.req_kw)
        objects = {
            item["Key"]: Entry(item["Size"], version=item.get("ETag", ""))
            for item in page.get("Contents", [])
        }
        prefixes = [item["Prefix"] for item in page.get("CommonPrefixes", [])]
        return _Page(objects, prefixes, page.get("NextContinuationToken"))

    def _found_no_credentials(self, detail: str) -> bool:
        return "Unable to locate credentials" in detail


@functools.lru_cache(maxsize=256)
def _region(fs: AbstractFileSystem, bucket: str) -> str | None:
    """Returns a bucket's region, which S3 names even to a caller who may not list the bucket."""
    try:
        answer = fs.call_s3("head_bucket", Bucket=bucket)
    except OSError as error:
        if faults.kind_of_status(faults.status_of(error) or 503) == "unavailable":
            raise
        answer = getattr(error.__cause__, "response", {})
    return answer.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("x-amz-bucket-region")
