"""A proxy on loopback before a bucket's server, which can refuse, alter or hold back requests."""

import contextlib
import http.client
import http.server
import re
import threading
from dataclasses import dataclass
from urllib.parse import parse_qs, unquote, urlsplit


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: bytes

    @property
    def query(self):
        return {name: values[0] for name, values in parse_qs(urlsplit(self.path).query).items()}

    @property
    def action(self):
        if "/rewriteTo/" in self.path or "x-amz-copy-source" in self.headers:
            return "copy"
        return {"PUT": "put", "POST": "put", "DELETE": "delete"}.get(self.method, "read")

    @property
    def key(self):
        """A path that ends with the name of the object that the request reads or changes."""
        if self.path.startswith("/upload/"):
            return re.search(rb'"name": "(.*?)"', self.body)[1].decode()
        return unquote(urlsplit(self.path).path)

    @property
    def version(self):
        """The version that the request requires the object to have."""
        return self.query.get("ifGenerationMatch") or self.headers.get("if-match")

    @property
    def is_conditional(self):
        return bool(self.version) or "if-none-match" in self.headers


class Proxy(contextlib.ExitStack):
    """`before` sees each request. If it returns a status, that is the answer."""

    def __init__(self, options):
        super().__init__()
        self.before, self.requests = lambda request: None, []
        self._upstream = urlsplit(options["endpoint_url"]).netloc
        server = self.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler))
        server.proxy = self
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.callback(server.shutdown)
        self.options = options | {"endpoint_url": f"http://127.0.0.1:{server.server_port}"}

    def send(self, request):
        with contextlib.closing(http.client.HTTPConnection(self._upstream)) as connection:
            connection.request(request.method, request.path, request.body, request.headers)
            answer = connection.getresponse()
            return answer.status, answer.getheaders(), answer.read()

    def stall(self, wanted):
        """Gives a list that will hold the first such request. Its sender gets no further."""
        held = []

        def before(request):
            if not held and wanted(request):
                held.append(request)
            return 403 if held else None

        self.before = before
        return held


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def relay(self):
        proxy, sent = self.server.proxy, {k.lower(): v for k, v in self.headers.items()}
        sent.pop("expect", None)
        body = self.rfile.read(int(sent.get("content-length", 0)))
        proxy.requests.append(request := Request(self.command, self.path, sent, body))
        refusal = proxy.before(request)
        status, headers, data = (refusal, [], b"") if refusal else proxy.send(request)
        headers = {name.lower(): value for name, value in headers}
        headers.pop("transfer-encoding", None)
        self.send_response_only(status)
        for name, value in ({"content-length": len(data)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay
