"""Ignoring a library's warnings in this thread, and in the coroutines that it waits for.

`warnings.catch_warnings` swaps the filters of the whole process. Of two threads that overlap, the
later puts back the earlier one's "ignore", and the user's warnings are gone for good.
"""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator

_is_quiet = contextvars.ContextVar("is_quiet", default=False)


class _WhileQuiet(type):
    """A metaclass whose classes have every class as a subclass, but only within `quiet`."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        return _is_quiet.get()


class _Quieted(Warning, metaclass=_WhileQuiet):
    """Every warning is of this category within `quiet`, and none is otherwise."""


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    if not warnings.filters or warnings.filters[0][2] is not _Quieted:
        warnings.simplefilter("ignore", _Quieted)
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)
