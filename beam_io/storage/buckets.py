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
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, ClassVar
from urllib.parse import quote

from fsspec import AbstractFileSystem
from fsspec.asyn import sync

from beam_io.storage import checksums, faults, http, s3_checksums, service_errors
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
from beam_io.text import KiB

PAGE = 1000
_RENEWAL_SECONDS = 60
_CONNECTIONS = 64
"""botocore's default of 10 would queue the requests of the threads that share a filesystem."""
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
        bucket, key, _ = fs.split_path(path := path.rstrip("/"))
        try:
            info = self._resource(path)
        except FileNotFoundError:
            inside = self._page(bucket, f"{key}/".lstrip("/"), "/", None)
            if inside.objects or inside.prefixes:
                raise self._is_a_folder() from None
            raise
        if info.get("contentEncoding") == "gzip":
            # GCS inflates such objects on the way, so their size and checksum do not apply.
            return Pin(None, str(info["generation"]), ranges=False)
        checksum = checksums.cheapest([("crc32c", info.get("crc32c") or "")])
        return Pin(int(info.get("size", 0)), str(info["generation"]), checksum)

    def _resource(self, path: str) -> dict[str, Any]:
        """Asks for an object's metadata. gcsfs's `info` would also list it as a folder."""
        bucket, key, generation = (fs := self.fs).split_path(path)
        if not key:
            raise FileNotFoundError(path)
        return fs.call("GET", "b/{}/o/{}", bucket, key, json_out=True, generation=generation)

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
        # gcsfs's own check takes MD5, or a CRC-32C that is as slow.
        answer = self.fs.pipe_file(path, data, mode=mode)
        if answer is None:
            return  # It went by gRPC, as to a zonal bucket, where each message has a checksum.
        # Only an upload in one request is answered with the object's metadata.
        kept = answer if isinstance(answer, dict) else self._resource(path)
        if kept["crc32c"] != checksums.in_base64("crc32c", data):
            detail = "the bytes that it received do not match their crc32c checksum"
            raise Fault.at(self.at(path), "unavailable", detail)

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
        limits = {"connect_timeout": timeout(), "read_timeout": timeout()}
        config = self._with_defaults("config_kwargs", max_pool_connections=_CONNECTIONS, **limits)
        return {"use_listings_cache": False, **super().options(), **config}

    def stat(self) -> Pin:
        fs, path = self.open()
        request = self._request(fs, path)
        asked = {"ChecksumMode": "ENABLED"} if s3_checksums.are_taken(fs) else {}
        try:
            head = fs.call_s3("head_object", **request, **asked)
        except OSError as error:
            if faults.status_of(error) not in (400, 403, 501):
                raise
            head = self._plain_head(fs, request)
        tier = head.get("ArchiveStatus") or head.get("StorageClass", "")
        if tier in _ARCHIVES and 'ongoing-request="false"' not in head.get("Restore", ""):
            detail = f"it is archived in {tier}"
            raise Fault.at(self.location, "unusable", detail, remedy=service_errors.ARCHIVED)
        whole, of_parts = s3_checksums.of_object(head, request["Bucket"])
        return Pin(head["ContentLength"], head["ETag"], whole, of_parts=of_parts)

    @staticmethod
    def _plain_head(fs: AbstractFileSystem, request: dict[str, str]) -> dict[str, Any]:
        """Asks again without checksums, which a store or a key's policy may refuse to give."""
        try:
            return fs.call_s3("head_object", **request)
        except OSError as error:
            if faults.status_of(error) in (400, 403):
                # The answer to HEAD has no body, and so no reason. This one raises with it.
                fs.call_s3("get_object", **request, **http.range_header((0, 1)))["Body"].close()
            raise

    def read(self, pin: Pin, span: Span) -> Iterator[bytes]:
        if span is None and pin.checksum and pin.size:
            # The caller checks these bytes. botocore would do so too, unless they are a range.
            span = 0, pin.size
        loop = self.fs.loop
        body = self._pinned("get_object", pin, **http.range_header(span))["Body"]
        read = functools.partial(body.read, 256 * KiB)
        try:
            yield from http.streamed(loop, read, sync(loop, http.next_blocks, read))
        finally:
            loop.call_soon_threadsafe(body.close)

    def part_sizes(self, pin: Pin) -> Iterator[list[int]]:
        assert pin.of_parts is not None and pin.size is not None

        def size_of(part: int) -> int:
            head = functools.partial(self._pinned, "head_object", pin, PartNumber=part)
            return faults.with_retries(self.location, head)["ContentLength"]

        count = pin.of_parts[2]
        # Most tools make all parts alike but the last.
        usual = [size_of(1)] * (count - 1)
        yield [*usual, pin.size - sum(usual)]
        with ThreadPoolExecutor(self.threads) as pool:
            yield list(pool.map(size_of, range(1, count + 1)))

    def _pinned(self, method: str, pin: Pin, **more: object) -> Any:
        """Makes a request that only the pinned version may answer."""
        fs, path = self.open()
        try:
            answer = fs.call_s3(method, IfMatch=pin.version, **self._request(fs, path), **more)
        except Exception as error:
            if faults.status_of(error) == 412:
                raise changed(self.location, f"it is no longer version {pin.version}") from None
            raise
        if answer["ETag"] != pin.version:
            raise changed(self.location, f"version {pin.version} became {answer['ETag']}")
        return answer

    def get(self, path: str, span: Span) -> bytes:
        # Without this option, s3fs first asks for the object's size.
        start, end = span or (None, None)
        return self.fs.cat_file(path, start=start, end=end, max_concurrency=1)

    def write(self, path: str, data: bytes, mode: Mode) -> None:
        s3_checksums.upload(self.fs, path, data, mode)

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
