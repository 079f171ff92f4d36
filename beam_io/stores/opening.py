"""Pins the stores among the sources, and opens a source that is either a file or a store."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from beam_io.hdf5.files import File, open_file, peek_file
from beam_io.storage.bad_files import BadFile
from beam_io.storage.faults import Fault
from beam_io.storage.source import Source

if TYPE_CHECKING:
    from beam_io.stores.store import Store

T = TypeVar("T")
_THREADS = 8
Container: TypeAlias = "File | Store"
"""An open source. Both kinds have a `name`, and give an array by its path with `dataset`."""


def pin_stores(found: list[Source | Fault]) -> Sequence[Source | Fault | BadFile]:
    """Gives a version to each store that `Access.pin` has recognised, or says why it has none."""
    stores = [s for s in found if isinstance(s, Source) and s.is_store and not s.pin.version]
    if not stores:
        return found
    from beam_io.stores import pinning  # A job on files need not load what reads stores.

    at_once = _THREADS if stores[0].remote and not stores[0].origin.max_concurrency else 1
    with ThreadPoolExecutor(at_once) as pool:
        pinned = dict(zip(map(id, stores), pool.map(pinning.pin, stores), strict=True))
    return [pinned.get(id(own), own) for own in found]


def open_store(source: Source) -> "Store":
    from beam_io.stores import pinning

    return pinning.open_store(source)


def open_container(source: Source) -> AbstractContextManager[Container]:
    """Opens a store in place, and a file as `open_file` does."""
    return contextlib.nullcontext(open_store(source)) if source.is_store else open_file(source)


def peek_container(
    source: Source, read: Callable[[Container], T], whole: bool = False
) -> tuple[T, Source]:
    """Runs `read` on a store, or on a file as `peek_file` does."""
    return (read(open_store(source)), source) if source.is_store else peek_file(source, read, whole)
