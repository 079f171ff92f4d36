"""A relay on loopback that counts the requests to a server, and holds each one back.

The kernel moves the bodies from socket to socket, so that it takes little from the job that shares
its cores. It needs Linux.
"""

import contextlib
import fcntl
import os
import re
import socket
import socketserver
import threading
import time
from collections.abc import Iterator
from urllib.parse import urlsplit

_PIPE_BYTES = 2**20


class Relay(socketserver.ThreadingTCPServer):
    """Serves at `url` what the server at `upstream` does, each round trip `latency` s later."""

    daemon_threads, request_queue_size = True, 512

    def __init__(self, upstream: str, latency: float) -> None:
        super().__init__(("127.0.0.1", 0), _Connection)
        self.upstream, self.latency = ("127.0.0.1", urlsplit(upstream).port), latency
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.requests: list[str] = []
        """The first line of each request."""
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()


class _Connection(socketserver.BaseRequestHandler):
    server: Relay

    def handle(self) -> None:
        client, relay = self.request, self.server
        with socket.create_connection(relay.upstream) as origin:
            for end in (client, origin):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            answers = threading.Thread(target=_pass_answers, args=(origin, client), daemon=True)
            answers.start()
            with _pipe(origin) as pipe:
                while head := _head(client):
                    relay.requests.append(head.partition(b"\r\n")[0].decode())
                    time.sleep(relay.latency)
                    origin.sendall(head)
                    if re.search(rb"(?im)^expect: 100", head):
                        time.sleep(relay.latency)  # Its body waits for a round trip of its own.
                    if length := re.search(rb"(?im)^content-length: *(\d+)", head):
                        _move(client, origin, pipe, int(length[1]))
            answers.join()


def _head(client: socket.socket) -> bytes:
    """Reads a request up to its body, or nothing if the client has hung up."""
    head = b""
    while not head.endswith(b"\r\n\r\n"):
        if not (waiting := client.recv(2**14, socket.MSG_PEEK)):
            return b""
        before, mark, _ = (head + waiting).partition(b"\r\n\r\n")
        head += client.recv(len(before + mark) - len(head))
    return head


def _pass_answers(origin: socket.socket, client: socket.socket) -> None:
    with _pipe(client) as pipe:
        _move(origin, client, pipe, 2**62)


@contextlib.contextmanager
def _pipe(receiver: socket.socket) -> Iterator[tuple[int, int]]:
    """Gives a pipe for the bytes to one socket, and hangs up on that socket afterwards."""
    ends = os.pipe()
    with contextlib.suppress(PermissionError):  # A user's pipes have a limit in all.
        fcntl.fcntl(ends[1], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    with contextlib.suppress(OSError):
        yield ends
    with contextlib.suppress(OSError):
        receiver.shutdown(socket.SHUT_RDWR)
    for end in ends:
        os.close(end)


def _move(sender: socket.socket, receiver: socket.socket, pipe: tuple[int, int], most: int) -> None:
    while most and (held := os.splice(sender.fileno(), pipe[1], min(most, _PIPE_BYTES))):
        most -= held
        while held:
            held -= os.splice(pipe[0], receiver.fileno(), held)
