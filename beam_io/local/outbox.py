"""What a worker has to tell its host, in order."""

import threading
import time
from collections.abc import Callable

from beam_io.events import Kind

_SECONDS = 0.1


class Outbox:
    """Sends lists of messages. Events wait for up to a tenth of a second, and go together.

    Each sending wakes the host, which takes a core from the workers. A job with many small stores
    has thousands of events a second.
    """

    def __init__(self, send: Callable[[list[object]], None]) -> None:
        self._send, self._lock = send, threading.RLock()
        self._waiting: list[object] = []

    def add(self, kind: Kind, detail: object) -> None:
        with self._lock:
            self._waiting.append((kind, detail))

    def send(self, *messages: object) -> None:
        """Sends the events that wait, and then these messages."""
        with self._lock:
            waiting, self._waiting = [*self._waiting, *messages], []
            if waiting:
                self._send(waiting)

    def keep_sending(self) -> None:
        """Sends what waits, for as long as the process lives. It needs a thread of its own."""
        while True:
            time.sleep(_SECONDS)
            self.send()
