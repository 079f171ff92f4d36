"""Progress reports. They go nowhere unless the command line listens in this process."""

from collections.abc import Callable
from typing import Any

Listener = Callable[[str, Any], None]
_listener: Listener | None = None


def listen(listener: Listener | None) -> None:
    global _listener
    _listener = listener


def emit(kind: str, detail: Any) -> None:
    if _listener is not None:
        _listener(kind, detail)
