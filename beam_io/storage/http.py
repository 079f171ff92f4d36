"""Pinned reads over HTTP, on fsspec's session.

fsspec's own HTTP file pins no version and takes a whole file for the range it asked for.
"""

import base64
import contextlib
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from fsspec.asyn import sync

from beam_io.storage import faults
from beam_io.storage.faults import Fault
from beam_io.storage.location import Location
from beam_io.storage.source import NoRanges, Pin, changed
from beam_io.text import MiB

_BLOCK = 4 * MiB
_MODIFIED = "modified "
_DIGESTS = {"crc32c": ("crc32c", 4), "md5": ("md5", 16), "sha-256": ("sha256", 32)}


def stat(location: Location) -> Pin:
    with _Response(location, "HEAD", {}, read=False) as response:
        # Signed URLs and some servers refuse HEAD, yet allow GET. Others give it no length but 0.
        if response.status not in (400, 401, 403, 405, 501) and response.checked().pin().size != 0:
            return response.pin()
    with _Response(location, "GET", {"Range": "bytes=0-0"}, read=False) as response:
        return Pin(0, "") if response.status == 416 else response.checked().pin()


def read(location: Location, pin: Pin, span: tuple[int, int] | None) -> Iterator[bytes]:
    headers = {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}
    if pin.version.startswith('"'):
        headers["If-Match"] = pin.version
    with _Response(location, "GET", headers, read=True) as response:
        if response.status in (412, 416):
            raise changed(location, f"it is no longer version {pin.version}")
        now = response.checked().pin()
        # Not every server honours If-Match, so the answer is compared too.
        version = response.modified if pin.version.startswith(_MODIFIED) else response.etag
        if version and pin.version and _bare(version) != _bare(pin.version):
            raise changed(location, f"version {pin.version} became {version}")
        if None not in (now.size, pin.size) and now.size != pin.size:
            raise changed(location, f"{pin.size:,} bytes became {now.size:,}")
        if span and (response.status != 206 or response.encoded):
            raise NoRanges
        if span and not response.headers.get("Content-Range", "").startswith(f"bytes {span[0]}-"):
            raise NoRanges
        yield from _inflated(response.blocks(), location) if response.encoded else response.blocks()


def _bare(version: str) -> str:
    """Servers mark the ETag of a file that they compress on the way."""
    return re.sub(r'^W/|-gzip(?="$)', "", version)


def _inflated(blocks: Iterator[bytes], location: Location) -> Iterator[bytes]:
    inflater = zlib.decompressobj(wbits=47)
    with contextlib.suppress(zlib.error):
        for block in blocks:
            while block:
                yield inflater.decompress(block, _BLOCK)
                block = inflater.unconsumed_tail
        yield inflater.flush()
    if not inflater.eof:
        raise Fault(faults.UNAVAILABLE, location.name, "the gzip stream was cut or damaged")


class _Response:
    def __init__(self, location: Location, method: str, headers: dict[str, str], read: bool):
        self._location = location
        self._fs, url = location.open()
        self._first = b""
        self._response = sync(self._fs.loop, self._request, method, url, headers, read)
        self.status: int = self._response.status
        self.headers: Mapping[str, str] = self._response.headers
        self.etag, modified = self.headers.get("ETag", ""), self.headers.get("Last-Modified")
        self.modified = _MODIFIED + modified if modified else ""
        self.encoded = self.headers.get("Content-Encoding", "identity").lower() != "identity"

    async def _request(self, method: str, url: str, headers: dict[str, str], read: bool) -> Any:
        session = await self._fs.set_session()
        options = {"allow_redirects": True, **self._fs.kwargs, "auto_decompress": False}
        options["headers"] = {
            **options.get("headers", {}),
            "Accept-Encoding": "identity",
            **headers,
        }
        response = await session.request(method, self._fs.encode_url(url), **options)
        if read and response.status == (206 if "Range" in headers else 200):
            # Saves a small file a second trip to the event loop.
            self._first = await self._read(response)
        return response

    @staticmethod
    async def _read(response: Any) -> bytes:
        parts, size = [], 0
        while size < _BLOCK and (part := await response.content.readany()):
            parts.append(part)
            size += len(part)
        return b"".join(parts)

    def blocks(self) -> Iterator[bytes]:
        block = self._first
        while block:
            yield block
            ended = len(block) < _BLOCK
            block = b"" if ended else sync(self._fs.loop, self._read, self._response)

    def __enter__(self) -> "_Response":
        return self

    def __exit__(self, *_: object) -> None:
        if not self._response.closed:
            self._fs.loop.call_soon_threadsafe(self._response.release)

    def checked(self) -> "_Response":
        if self.status not in (200, 206):
            wait = self.headers.get("Retry-After", "")
            kind = faults.kind_of_status(self.status)
            pause = int(wait) if wait.isdigit() else 0
            raise Fault(kind, self._location.name, f"HTTP {self.status}", pause)
        return self

    def pin(self) -> Pin:
        version = self.etag or self.modified
        if self.encoded:
            # The length and the checksum describe the compressed bytes.
            return Pin(None, version, ranges=False)
        partial = self.status == 206
        length = self.headers.get("Content-Range" if partial else "Content-Length", "")
        length = length.rpartition("/")[2]
        size = int(length) if length.isdigit() else None
        ranges = size is not None and self.headers.get("Accept-Ranges") != "none"
        return Pin(size, version, self._checksum(partial), ranges)

    def _checksum(self, partial: bool) -> tuple[str, str] | None:
        names = ("x-goog-hash", "Repr-Digest", "Digest")
        fields = [value for name in names for value in self._response.headers.getall(name, [])]
        if not partial and "Content-MD5" in self.headers:
            fields.append("md5=" + self.headers["Content-MD5"])
        for name, value in re.findall(r"([\w-]+)=:?([\w+/=]+)", ",".join(fields)):
            algorithm, length = _DIGESTS.get(name.lower(), ("", -1))
            with contextlib.suppress(ValueError):
                if len(raw := base64.b64decode(value)) == length:
                    return algorithm, raw.hex()
        return None
