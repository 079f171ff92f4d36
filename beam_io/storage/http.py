"""Pinned reads over HTTP, on fsspec's session.

fsspec's own HTTP file pins no version and takes a whole file for the range it asked for.
"""

import asyncio
import calendar
import contextlib
import email.utils
import glob
import re
import zlib
from collections.abc import Awaitable, Callable, Generator, Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

import aiohttp
from fsspec.asyn import sync
from yarl import URL

from beam_io.storage import checksums, faults, index_pages, service_errors
from beam_io.storage.backend import (
    Backend,
    Child,
    Description,
    NoRanges,
    Options,
    Pin,
    Span,
    changed,
    split_glob,
    timeout,
)
from beam_io.storage.faults import Fault
from beam_io.text import KiB, MiB

_BLOCK = 4 * MiB
_REASON_BYTES = 8 * KiB
_MODIFIED = "modified "
_DIGESTS = {"crc32c": "crc32c", "md5": "md5", "sha-256": "sha256"}


def limits() -> aiohttp.ClientTimeout:
    """Returns timeouts that limit a connection's silence, but not the length of a download."""
    return aiohttp.ClientTimeout(sock_connect=timeout(), sock_read=timeout())


def range_header(span: Span) -> dict[str, str]:
    return {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}


async def next_blocks(read: Callable[[], Awaitable[bytes]]) -> list[bytes]:
    """Reads a few MiB of a body, or less at its end. They stay in the blocks that they came in."""
    blocks, size = [], 0
    while size < _BLOCK and (block := await read()):
        blocks.append(block)
        size += len(block)
    return blocks


def streamed(
    loop: asyncio.AbstractEventLoop, read: Callable[[], Awaitable[bytes]], blocks: list[bytes]
) -> Iterator[bytes]:
    """Yields a body that is read on fsspec's loop, given what `next_blocks` first read of it."""
    yield from blocks
    while sum(map(len, blocks)) >= _BLOCK:
        yield from (blocks := sync(loop, next_blocks, read))


class _Request(aiohttp.ClientRequest):
    """A request that quotes only what cannot be sent as it is, so that a signed URL stays valid."""

    def __init__(self, method: str, url: URL, **options: object) -> None:
        def sendable(part: str) -> str:
            part = re.sub("%(?![0-9A-Fa-f]{2})", "%25", part)
            return quote(part, safe="%/?:@!$&'()*+,;=", errors="surrogateescape")

        origin = URL(f"{url.scheme}://{url.raw_authority}")
        path, query = sendable(url.raw_path), sendable(url.raw_query_string)
        if "/../" in path or "/./" in path:
            path = urlsplit(urljoin(str(origin), path)).path
        url = URL.build(
            scheme=url.scheme,
            authority=origin.raw_authority,
            path=path,
            query_string=query,
            encoded=True,
        )
        super().__init__(method, url, **options)  # type: ignore[arg-type]


async def _session(**options: Any) -> aiohttp.ClientSession:
    """Opens a session that, like a browser, returns cookies unchanged and also to an IP address."""
    options.setdefault("cookie_jar", aiohttp.CookieJar(unsafe=True, quote_cookie=False))
    return aiohttp.ClientSession(**options)


class HTTP(Backend):
    """A web server. Its folders are listed from their index pages."""

    is_web = True
    folder_pattern = "*"

    def options(self) -> Options:
        client = self._with_defaults(
            "client_kwargs", requote_redirect_url=False, request_class=_Request
        )
        defaults = {"timeout": limits(), "encoded": True, "get_client": _session}
        return {**defaults, **super().options(), **client}

    def stat(self) -> Pin:
        return self.describe().pin

    def describe(self) -> Description:
        with _Response(self, "HEAD", {}, read=False) as head:
            # Signed URLs and some servers refuse HEAD, yet allow GET. Others give it a length of 0.
            if head.status not in (400, 401, 403, 405, 501) and head.checked().pin().size != 0:
                return head.description()
        with _Response(self, "GET", range_header((0, 1)), read=False) as response:
            if response.status == 416:
                return Description(Pin(0, ""))
            return response.checked().description()

    def read(self, pin: Pin, span: Span) -> Iterator[bytes]:
        # A server may cap the length of a range, and says so in its answer.
        while rest := (yield from self._read_part(pin, span)):
            span = rest

    def _read_part(self, pin: Pin, span: Span) -> Generator[bytes, None, Span]:
        """Yields the bytes of one answer, and returns the part of the range that it left out."""
        condition = {"If-Match": pin.version} if pin.version.startswith('"') else {}
        with _Response(self, "GET", range_header(span) | condition, read=True) as response:
            if response.status in (412, 416):
                raise changed(self.location, f"it is no longer version {pin.version}")
            now = response.checked().pin()
            # Not every server honours If-Match, so the answer is compared too.
            version = response.modified if pin.version.startswith(_MODIFIED) else response.etag
            if version and pin.version and _bare(version) != _bare(pin.version):
                raise changed(self.location, f"version {pin.version} became {version}")
            if None not in (now.size, pin.size) and now.size != pin.size:
                raise changed(self.location, f"{pin.size:,} bytes became {now.size:,}")
            if not span:
                yield from response.body()
                return None
            sent = re.match(rf"bytes {span[0]}-(\d+)", response.headers.get("Content-Range", ""))
            if response.status != 206 or response.encoded or not sent:
                raise NoRanges
            yield from response.body()
            stop = int(sent[1]) + 1
            return (stop, span[1]) if span[0] < stop < span[1] else None

    def stream(self, headers: dict[str, str]) -> Iterator[bytes]:
        """Yields the whole body, for a URL that itself names the version."""
        with _Response(self, "GET", headers, read=True) as response:
            yield from response.checked().body()

    def is_one_file(self) -> bool:
        url = self.location.url
        return not _is_pattern(url.partition("?")[0]) and ("?" in url or not url.endswith("/"))

    def search(self) -> tuple[str, str | None]:
        url = self.location.url
        if not _is_pattern(url):
            return url, None
        host = url.index("/", url.index("://") + 3)
        folder, pattern = split_glob(url[host:])
        # A wildcard that is quoted stands for itself.
        pattern = re.sub(r"(%\w\w)+", lambda quoted: glob.escape(unquote(quoted[0])), pattern)
        return url[:host] + folder, pattern + "*" * pattern.endswith("/")

    def url_of(self, path: str) -> str:
        return path

    def children(self, path: str, start: str = "") -> list[Child]:
        return index_pages.children(self.at(path), self._page)

    def _page(self, url: str) -> index_pages.Page:
        place = self.at(url)

        def fetch() -> index_pages.Page:
            with _Response(HTTP(place), "GET", {}, read=True) as response:
                headers = response.checked().headers
                if "html" not in headers.get("Content-Type", "html"):
                    raise index_pages.not_an_index(place)
                text = b"".join(response.body()).decode(errors="replace")
                framed = "Content-Length" in headers or "Transfer-Encoding" in headers
                if not framed and index_pages.is_cut_short(text):
                    raise Fault.at(place, "unavailable", "its index page was cut short")
                return index_pages.Page(response.url, text, response.link("next"))

        return faults.with_retries(place, fetch)


def _is_pattern(url: str) -> bool:
    """Says whether the URL has a wildcard after its host. A star in a password is none."""
    return "*" in url.partition("://")[2].partition("/")[2]


def _seconds(date: str | None) -> int | None:
    """Returns an HTTP date in seconds since 1970, or None if it is no date."""
    parts = email.utils.parsedate(date)
    return calendar.timegm(parts) if parts else None


def _bare(version: str) -> str:
    """Returns an ETag without the signs that servers add when they compress a file on the way."""
    return re.sub(r'^W/|-gzip(?="$)', "", version)


class _Response:
    """One request on fsspec's event loop, and its answer. Only with `read` is the body fetched."""

    def __init__(self, http: HTTP, method: str, headers: dict[str, str], read: bool):
        self._location = http.location
        self._fs, url = http.open()
        self._first: list[bytes] = []
        self._reason = b""
        self._response = sync(self._fs.loop, self._request, method, url, headers, read)
        self.url = str(self._response.url)
        self.status: int = self._response.status
        self.headers: Mapping[str, str] = self._response.headers
        self.etag, modified = self.headers.get("ETag", ""), self.headers.get("Last-Modified")
        self.modified = _MODIFIED + modified if modified else ""
        self.encoded = self.headers.get("Content-Encoding", "identity").lower() != "identity"

    def link(self, relation: str) -> str | None:
        """Returns a URL from the Link headers. aiohttp's own `links` would quote it anew."""
        links = re.findall(r"<([^>]*)>([^<]*)", ",".join(self._response.headers.getall("Link", [])))
        wanted = rf';\s*rel\s*=\s*("([^"]*\s)?)?{relation}(?![\w-])'
        return next((url for url, about in links if re.search(wanted, about, re.I)), None)

    async def _request(
        self, method: str, url: str, headers: dict[str, str], read: bool
    ) -> aiohttp.ClientResponse:
        session = await self._fs.set_session()
        options = {"allow_redirects": True, **self._fs.kwargs, "auto_decompress": False}
        headers = {"Accept-Encoding": "identity", **headers}
        options["headers"] = {**options.get("headers", {}), **headers}
        response = await session.request(method, self._fs.encode_url(url), **options)
        if read and response.status == (206 if "Range" in headers else 200):
            # Saves a small file a second trip to the event loop.
            try:
                self._first = await next_blocks(response.content.readany)
            except BaseException:
                response.close()
                raise
        elif response.status >= 400 and "Content-Encoding" not in response.headers:
            # The status stands, whether or not its explanation arrives.
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                self._reason = await response.content.read(_REASON_BYTES)
        return response

    def _blocks(self) -> Iterator[bytes]:
        return streamed(self._fs.loop, self._response.content.readany, self._first)

    def body(self) -> Iterator[bytes]:
        return self._inflated() if self.encoded else self._blocks()

    def _inflated(self) -> Iterator[bytes]:
        inflater = zlib.decompressobj(wbits=47)
        with contextlib.suppress(zlib.error):
            for block in self._blocks():
                # A gzip stream may have several members, and zeros after them.
                while block := block.lstrip(b"\0") if inflater.eof else block:
                    if inflater.eof:
                        inflater = zlib.decompressobj(wbits=47)
                    yield inflater.decompress(block, _BLOCK)
                    block = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
            if not inflater.eof:
                yield inflater.flush()
        if not inflater.eof:
            raise Fault.at(self._location, "unavailable", "the gzip stream was cut or damaged")

    def __enter__(self) -> "_Response":
        return self

    def __exit__(self, *_: object) -> None:
        if not self._response.closed:
            self._fs.loop.call_soon_threadsafe(self._response.release)

    def checked(self) -> "_Response":
        """Returns this response, or raises the fault that its status stands for."""
        if self.status not in (200, 206):
            wait = self.headers.get("Retry-After", "")
            reason = service_errors.of_page(self._reason.decode(errors="replace"))
            pause = int(wait) if wait.isdigit() else 0
            raise faults.refusal(self._location, self.status, reason, pause)
        return self

    def description(self) -> Description:
        modified, now = (_seconds(self.headers.get(name)) for name in ("Last-Modified", "Date"))
        is_page = "html" in self.headers.get("Content-Type", "")
        return Description(self.pin(), is_page, modified, now)

    def pin(self) -> Pin:
        """Returns the version of the file that the headers describe."""
        version = self.etag or self.modified
        if self.encoded or self.headers.get("x-goog-stored-content-encoding") == "gzip":
            # The checksum is of the compressed bytes, also where GCS inflates them on the way.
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
        found = re.findall(r"([\w-]+)=:?([\w+/=]+)", ",".join(fields))
        return checksums.cheapest((_DIGESTS.get(name.lower(), ""), text) for name, text in found)
