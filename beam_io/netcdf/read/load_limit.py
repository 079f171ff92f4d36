"""The check that values fit in a worker's memory, before a user's step loads them."""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator

import numpy as np

from beam_io.engine.budget import check_room
from beam_io.text import MiB, format_size

_loaded: "weakref.WeakValueDictionary[int, np.ndarray]" = weakref.WeakValueDictionary()
_copies = contextvars.ContextVar("copies", default=2)
"""The values are held once more at the least: as a result, or as they are sent on."""


@contextlib.contextmanager
def computing() -> Iterator[None]:
    """Meanwhile, there must also be room for the temporaries of a function."""
    token = _copies.set(4)
    try:
        yield
    finally:
        _copies.reset(token)


def load(size: int, what: Callable[[], str], read: Callable[[], np.ndarray]) -> np.ndarray:
    """What `read` gives, unless its `size` bytes and those still in use would not fit."""
    if size < MiB:
        return read()
    size += sum(values.nbytes for values in list(_loaded.values()))
    check_room(f"A step that loads {format_size(size)} of {what()}", _copies.get() * size)
    values = read()
    _loaded[id(values)] = values
    return values
