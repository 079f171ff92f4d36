"""Opening a source as a stream of bytes: from a whole copy, or by range where that costs less."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import BinaryIO, Protocol, TypeVar, cast

from beam_io.storage import copies, range_reader
from beam_io.storage.backend import NoRanges
from beam_io.storage.source import Source


class Reader(Protocol):
    """A format's object for an open file. It is made from a stream and the source's name."""

    def __init__(self, stream: BinaryIO, name: str) -> None: ...

    def close(self) -> None: ...


T = TypeVar("T")
R = TypeVar("R", bound=Reader)


@contextlib.contextmanager
def open_source(source: Source, reader: type[R]) -> Iterator[R]:
    """Opens all of a source with `reader`. A remote one is staged, unless it must stay remote."""
    kept = _kept.file
    with _LastFile() as own, _keeping(None):
        yield (kept or own).open(source, reader)


@contextlib.contextmanager
def keeping_open() -> Iterator[None]:
    """Lets `open_source` leave its last file open, for a caller that returns for each part of it.

    What was read is known to be of the pinned version only when the context ends without an error.
    """
    with _LastFile() as last, _keeping(last):
        yield


def peek(source: Source, read: Callable[[BinaryIO], T], whole: bool) -> tuple[T, Source]:
    """Runs `read` on the file, and returns its result with a source bound to the bytes read.

    `read` may run several times. Unless `whole` is set, it may be given ranges of the file in place
    of a copy. Only a whole copy can be checked against the checksum that the storage service keeps,
    so the digests of the ranges go with the source, and each copy is compared with them.
    """
    if not whole and range_reader.by_range(source):
        with contextlib.suppress(NoRanges):
            return range_reader.peek_by_range(source, read)
    if not whole and range_reader.stays_remote(source):
        with contextlib.suppress(NoRanges), range_reader.open_ranges(source) as stream:
            return read(stream), source
        source = replace(source, pin=replace(source.pin, ranges=False))
    if source.remote and not source.gzipped:
        source = copies.bound_to_its_bytes(source)
    with _open_local(source) as stream:
        return read(stream), source


@contextlib.contextmanager
def _open_local(source: Source) -> Iterator[BinaryIO]:
    with copies.local_path(source) as path, open(path, "rb") as stream:
        yield stream


class _LastFile(contextlib.ExitStack):
    """Holds one file open, until it is closed or asked for another."""

    _held: tuple[Source, Reader] | None = None

    def open(self, source: Source, reader: type[R]) -> R:
        if self._held is None or self._held[0] is not source or type(self._held[1]) is not reader:
            self._held = None
            self.close()
            opened = range_reader.open_ranges if range_reader.stays_remote(source) else _open_local
            file = reader(self.enter_context(opened(source)), source.name)
            self._held = source, self.enter_context(contextlib.closing(file))
        return cast(R, self._held[1])


class _Kept(threading.local):
    """Where `open_source` keeps its file on this thread.

    It is None while that file is in use, since opening another would close it.
    """

    file: _LastFile | None = None


_kept = _Kept()


@contextlib.contextmanager
def _keeping(file: _LastFile | None) -> Iterator[None]:
    before, _kept.file = _kept.file, file
    try:
        yield
    finally:
        _kept.file = before
