"""The seam at which tests observe a folder's operations, or make them fail.

This test's disk fills up just before the root is written:

    def full_disk(call):
        if call.writes and call.key == "zarr.json":
            raise StorageCheckFailed("The disk is full.")
        return call.proceed()

    with intercepting(full_disk):
        ...
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from beam_io.storage.location import Location

Method = TypeVar("Method", bound=Callable[..., Any])


@dataclass(frozen=True)
class Call:
    """One operation that a folder is about to make."""

    location: Location
    operation: str
    """The name of the method: get, entries, put, create, copy, delete or delete_tree."""
    key: str
    """The key or prefix within the folder. For a copy, it is the destination."""
    proceed: Callable[[], Any]
    """Makes the operation, and returns its result."""

    @property
    def writes(self) -> bool:
        return self.operation in ("put", "create", "copy")


_interceptor: Callable[[Call], Any] | None = None


@contextlib.contextmanager
def intercepting(interceptor: Callable[[Call], Any]) -> Iterator[None]:
    """Has `interceptor` answer in the place of all folders of this process, open ones included."""
    global _interceptor
    before, _interceptor = _interceptor, interceptor
    try:
        yield
    finally:
        _interceptor = before


def interceptable(method: Method) -> Method:
    """Marks a folder's method, whose last string argument must be the key that it acts on."""

    @functools.wraps(method)
    def call(folder: Any, *args: object, **kwargs: object) -> object:
        if (interceptor := _interceptor) is None:
            return method(folder, *args, **kwargs)
        keys = ["", *(value for value in (*args, *kwargs.values()) if isinstance(value, str))]
        proceed = functools.partial(method, folder, *args, **kwargs)
        return interceptor(Call(folder.location, method.__name__, keys[-1], proceed))

    return cast(Method, call)
