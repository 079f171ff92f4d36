"""A file server on loopback that records requests and misbehaves on demand."""

import base64
import gzip
import hashlib
import html
import http.server
import re
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit


@dataclass
class Request:
    """One request as the server recorded it, with the ways in which its answer is to go wrong."""

    method: str
    name: str
    query: str
    headers: dict
    raw: str
    # A `before` hook may set these.
    status: int | None = None
    page: str | None = None
    redirect: str | None = None
    extra_headers: dict | None = None
    hang_up: bool = False
    flip: int | None = None
    cut: float | None = None
    stall: float = 0
    stall_midway: float = 0
    # Set by the server.
    sent: int = 0


class Server:
    """Serves the files under `root`.

    Its attributes turn HTTP's features on and off, and `before` sees each request before it is
    answered.
    """

    def __init__(self, root):
        self.root = Path(root)
        self.requests = []
        self.before = lambda request: None
        self.ranges = self.head = self.length = self.etag = self.if_match = self.modified = True
        self.checksum = self.gzip = False
        self.longest_range = 2**62
        self.compress = lambda data: gzip.compress(data, 1)
        self.latency = 0
        self.most_at_once = self._at_once = 0
        self._lock = threading.Lock()
        self._stopped = threading.Event()

    def __enter__(self):
        self._http = _Listener(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        threading.Thread(target=self._http.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._http.shutdown()
        self._http.server_close()

    def url(self, path=""):
        name = Path(path).relative_to(self.root) if Path(path).is_absolute() else path
        return f"http://127.0.0.1:{self._http.server_port}/{quote(str(name), safe='/*')}"

    def urls(self, paths):
        return [self.url(path) for path in paths]

    @property
    def sent(self):
        return sum(request.sent for request in self.requests)

    def gets(self, name=None):
        return [r for r in self.requests if r.method == "GET" and name in (None, r.name)]


class _Listener(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        pass  # Clients hang up on purpose.


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        owner, address = self.server.owner, urlsplit(self.path)
        request = Request(
            self.command, unquote(address.path[1:]), address.query, dict(self.headers), self.path
        )
        with owner._lock:
            owner.requests.append(request)
            owner._at_once += 1
            owner.most_at_once = max(owner.most_at_once, owner._at_once)
        try:
            owner.before(request)
            if owner.latency or request.stall:
                owner._stopped.wait(owner.latency + request.stall)
        finally:
            with owner._lock:
                owner._at_once -= 1
        self._answer(owner, request)

    do_HEAD = do_GET

    def do_PUT(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_GET()

    def _answer(self, owner, request):
        path = owner.root / request.name
        if request.hang_up:
            self.close_connection = True
            return None
        if request.redirect:
            return self._send(request, 302, {"Location": request.redirect})
        if request.page is not None:
            page = request.page.encode()
            return self._send(request, request.status or 200, {"Content-Type": "text/html"}, page)
        if request.status or (request.method == "HEAD" and not owner.head):
            return self._send(request, request.status or 405)
        if request.name.startswith("moved/"):
            return self._send(request, 302, {"Location": self.path.removeprefix("/moved")})
        if path.is_dir():
            names = (quote(p.name) + "/" * p.is_dir() for p in sorted(path.iterdir()))
            links = "".join(f'<a href="{html.escape(name)}">x</a>' for name in ("../", *names))
            page = f"<html>{links}</html>".encode()
            return self._send(request, 200, {"Content-Type": "text/html"}, page)
        if not path.is_file():
            return self._send(request, 404)

        with path.open("rb") as file:
            info, headers = path.stat(), {}
            if owner.etag:
                headers["ETag"] = f'"{info.st_ino}-{info.st_mtime_ns}"'
            if owner.modified:
                headers["Last-Modified"] = time.ctime(info.st_mtime)
            if owner.if_match and self.headers.get("If-Match") not in (None, headers.get("ETag")):
                return self._send(request, 412)
            if owner.checksum:
                digest = base64.b64encode(hashlib.md5(path.read_bytes()).digest()).decode()
                headers["x-goog-hash"] = f"md5={digest}"
            if owner.gzip:
                return self._send(
                    request,
                    200,
                    headers | {"Content-Encoding": "gzip"},
                    owner.compress(file.read()),
                )
            span = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            if span and owner.ranges:
                start, last = int(span[1]), min(int(span[2]), info.st_size - 1)
                last = min(last, start + owner.longest_range - 1)
                if start > last:
                    return self._send(request, 416)
                file.seek(start)
                headers["Content-Range"] = f"bytes {start}-{last}/{info.st_size}"
                return self._send(request, 206, headers, file.read(last + 1 - start))
            body = file.read() if request.method == "GET" else b""
            return self._send(request, 200, headers, body, info.st_size)

    def _send(self, request, status, headers=(), body=b"", length=None):
        owner = self.server.owner
        self.send_response(status)
        for name, value in (dict(headers) | (request.extra_headers or {})).items():
            self.send_header(name, value)
        if owner.length:
            self.send_header("Content-Length", str(length or len(body)))
        else:
            self.send_header("Connection", "close")
        self.end_headers()
        if request.method == "HEAD":
            return
        if request.flip is not None and body:
            body = bytearray(body)
            body[request.flip % len(body)] ^= 0x10
        if request.cut is not None:
            body, self.close_connection = body[: int(len(body) * request.cut)], True
        middle = len(body) // 2 if request.stall_midway else len(body)
        for part, pause in ((body[:middle], request.stall_midway), (body[middle:], 0)):
            request.sent += len(part)
            self.wfile.write(part)
            owner._stopped.wait(pause)
