"""Opening a source for a reader: whole, or by range where that beats staging all of it."""

import collections
import contextlib
import io
import os
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import BinaryIO, Literal, TypeVar, cast

import h5py
import xxhash

from beam_io.cached import cached_property
from beam_io.errors import BeamIOError, UnreadableFile
from beam_io.storage import copies
from beam_io.storage.backend import NoRanges
from beam_io.storage.range_reader import BlockStream, open_ranges
from beam_io.storage.source import Source
from beam_io.text import KiB, MiB

T = TypeVar("T")

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_GRIB_BULLETIN = re.compile(rb"[\0-\x04\r\n -~]+GRIB...[\x01\x02]", re.DOTALL)
"""A GRIB message after the text with which weather services head a bulletin."""
_FETCH_AGAIN = "Fetch or write the file again, or take it off the list."
_OTHER_KINDS = {
    b"\x0e\x03\x13\x01": "an HDF4 file",
    b"PK\x03\x04": "a zip archive",
    b"BZh": "a bzip2 archive",
    b"version https://git-lfs": "a Git LFS pointer",
}

SMALL_FILE = 2 * MiB
"""Smaller files cost one request whole, so they are staged at once."""
_BLOCK = 64 * KiB
_MOST_REQUESTS = 24
_MOST_BYTES = 32 * MiB

_recent: collections.OrderedDict[Source, dict[int, bytes]] = collections.OrderedDict()
_recent_lock = threading.Lock()


class File:
    """An open file, whole or in ranges."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self.stream, self.name = stream, name
        self.datasets: dict[str, h5py.Dataset] = {}

    @cached_property
    def size(self) -> int:
        return self.stream.seek(0, io.SEEK_END)

    def read(self, start: int, count: int) -> bytes:
        self.stream.seek(start)
        return self.stream.read(count)

    @property
    def path(self) -> str | None:
        """None while the file is read by range."""
        return getattr(self.stream, "name", None)

    @cached_property
    def hdf5(self) -> h5py.File:
        if self.path is None:
            return h5py.File(self.stream, "r")
        return h5py.File(h5py.h5f.open(os.fsencode(self.path), h5py.h5f.ACC_RDONLY))

    def dataset(self, path: str) -> h5py.Dataset:
        if path not in self.datasets:
            self.datasets[path] = h5py.Dataset(
                h5py.h5d.open(self.hdf5.id, path.encode()), readonly=True
            )
        return self.datasets[path]

    @cached_property
    def kind(self) -> Literal["hdf5", "classic", "grib", "gzip"]:
        head = self.read(0, 4096)
        # HDF5 allows a user block before its signature.
        if any(head.startswith(_HDF5_MAGIC, at) for at in (0, 512, 1024, 2048)):
            return "hdf5"
        if head[:4] in (b"CDF\x01", b"CDF\x02", b"CDF\x05"):
            return "classic"
        if head.startswith(copies.GZIP_MAGIC):
            return "gzip"
        if head.startswith(b"GRIB") or _GRIB_BULLETIN.match(head):
            return "grib"
        raise UnreadableFile(f"{self.name} {_what_instead(head)}")

    def close(self) -> None:
        if "hdf5" not in self.__dict__:
            return
        self.datasets.clear()
        if h5py.h5f.get_obj_count(self.hdf5.id, h5py.h5f.OBJ_ALL | h5py.h5f.OBJ_LOCAL) == 1:
            # `close` visits every object that h5py knows, which takes longer than opening did.
            h5py.h5i.dec_ref(self.hdf5.id)
        else:
            self.hdf5.close()


def _what_instead(head: bytes) -> str:
    if not head:
        return f"is empty (0 bytes).\n{_FETCH_AGAIN}"
    if _HDF5_MAGIC.startswith(head) or b"CDF".startswith(head):
        return f"is truncated: it has only {len(head)} bytes.\n{_FETCH_AGAIN}"
    if any(tag in head.lower() for tag in (b"<html", b"<!doctype html", b"<?xml")):
        return (
            "is an HTML or XML page, not a data file. It may be a login or error page.\n"
            "Check the URL and the credentials, and fetch it again."
        )
    for magic, kind in _OTHER_KINDS.items():
        if head.startswith(magic):
            return f"is {kind}, not netCDF or h5ad.\nUnpack, fetch or convert it first."
    return "is neither netCDF nor HDF5, judging by its first bytes.\nTake it off the list."


@contextlib.contextmanager
def _as_file(stream: BinaryIO, source: Source) -> Iterator[File]:
    with contextlib.closing(File(stream, source.name)) as file:
        yield file


@contextlib.contextmanager
def _blaming(source: Source) -> Iterator[None]:
    """A library's complaint about the bytes becomes an error that names the file."""
    try:
        yield
    except UnreadableFile:
        copies.discard(source)
        raise
    except BeamIOError:
        raise
    except (OSError, KeyError, RuntimeError, ValueError) as error:
        # Where the store gave no checksum, the fault may lie in the copy.
        copies.discard(source)
        state = "truncated" if "truncated" in str(error) else "damaged, or cannot be read"
        raise UnreadableFile(f"{source.name} is {state} ({error}).\n{_FETCH_AGAIN}") from None


class _LastFile(contextlib.ExitStack):
    """Holds one file open, until it is closed or asked for another."""

    _held: tuple[Source, File] | None = None

    def file(self, source: Source) -> File:
        if self._held is None or self._held[0] is not source:
            self._held = None
            self.close()
            opened = open_ranges if stays_remote(source) else _opened
            stream = self.enter_context(opened(source))
            self._held = source, self.enter_context(_as_file(stream, source))
        return self._held[1]


class _Offered(threading.local):
    """What `open_file` may use. Nothing while it is in use, since another file would close it."""

    last: _LastFile | None = None


_offered = _Offered()


@contextlib.contextmanager
def _offering(last: _LastFile | None) -> Iterator[None]:
    before, _offered.last = _offered.last, last
    try:
        yield
    finally:
        _offered.last = before


@contextlib.contextmanager
def keeping_open() -> Iterator[None]:
    """For a reader that comes back to a file for each of its parts: it is opened only once.

    What was read is known to be of the pinned version only when the context ends without an error.
    """
    with _LastFile() as last, _offering(last):
        yield


@contextlib.contextmanager
def open_file(source: Source) -> Iterator[File]:
    """The whole file, staged on this machine if it is remote and may be."""
    last = _offered.last
    with _blaming(source), _LastFile() as own, _offering(None):
        yield (last or own).file(source)


def peek_file(source: Source, read: Callable[[File], T], whole: bool = False) -> tuple[T, Source]:
    """Read a little of a file, which may be gzipped. See `_peek`."""

    def unless_gzipped(stream: BinaryIO) -> list[T]:
        with _as_file(stream, source) as file:
            if file.kind == "gzip" and source.gzipped:
                raise UnreadableFile(f"{source.name} is gzipped twice.\nUnpack it first.")
            return [] if file.kind == "gzip" else [read(file)]

    with _blaming(source):
        found, source = _peek(source, unless_gzipped, whole)
    return (found[0], source) if found else peek_file(replace(source, gzipped=True), read)


def _peek(source: Source, read: Callable[[BinaryIO], T], whole: bool) -> tuple[T, Source]:
    """Run `read` on the file. Returns its result, and a source that is bound to the bytes read.

    `read` may run several times. Only a whole copy can be checked against the store's checksum,
    so the digests of the ranges go with the source, and each copy is compared with them.
    """
    if not whole and by_range(source):
        with contextlib.suppress(NoRanges):
            return _peek_by_range(source, read)
    if not whole and stays_remote(source):
        with contextlib.suppress(NoRanges), open_ranges(source) as stream:
            return read(stream), source
        source = replace(source, pin=replace(source.pin, ranges=False))
    if source.remote and not source.gzipped:
        source = copies.bound_to_its_bytes(source)
    with _opened(source) as file:
        return read(file), source


@contextlib.contextmanager
def _opened(source: Source) -> Iterator[BinaryIO]:
    """The whole file on this machine."""
    with copies.local_path(source) as path, open(path, "rb") as file:
        yield file


def by_range(source: Source) -> bool:
    large = source.pin.ranges and (source.pin.size or 0) > SMALL_FILE
    return source.remote and large and not source.gzipped and not copies.is_staged(source)


def stays_remote(source: Source) -> bool:
    return source.ranged and by_range(source)


def _peek_by_range(source: Source, read: Callable[[BinaryIO], T]) -> tuple[T, Source]:
    """HDF5 holds a global lock while it reads, and waiting for the network under it can deadlock.

    So the reader sees only blocks that are here already. When it asks for another, it is
    abandoned, the block is fetched, and the reader starts again.
    """
    size = source.pin.size or 0
    with _recent_lock:
        blocks = dict(_recent.get(source, {}))
    for _ in range(_MOST_REQUESTS):
        file = _KnownBlocks(blocks, size)
        try:
            result = read(cast(BinaryIO, file))
        except Exception:
            if file.missed is None:
                raise
        if file.missed is None:
            _remember(source, blocks)
            return result, replace(source, seen=_with_digests(source.seen, blocks))
        first, last = file.missed
        if (len(blocks) + last + 1 - first) * _BLOCK > min(size // 4, _MOST_BYTES):
            break
        stop = min((last + 1) * _BLOCK, size)
        data = copies.read_range(source.location, source.pin, first * _BLOCK, stop)
        for index in range(first, last + 1):
            blocks.setdefault(index, data[(index - first) * _BLOCK :][:_BLOCK])
    raise NoRanges


def _remember(source: Source, blocks: dict[int, bytes]) -> None:
    """The steps that follow an opener usually run in its process, and read the same header."""
    with _recent_lock:
        _recent[source] = blocks
        _recent.move_to_end(source)
        while sum(map(len, _recent.values())) * _BLOCK > 16 * MiB:
            _recent.popitem(last=False)


def _with_digests(
    seen: tuple[tuple[int, int, str], ...], blocks: dict[int, bytes]
) -> tuple[tuple[int, int, str], ...]:
    new = {
        (index * _BLOCK, index * _BLOCK + len(block), xxhash.xxh3_64_hexdigest(block))
        for index, block in blocks.items()
    }
    return tuple(sorted(new.union(seen)))


class _KnownBlocks(BlockStream):
    def __init__(self, blocks: dict[int, bytes], size: int) -> None:
        super().__init__(size, _BLOCK)
        self._blocks = blocks
        self.missed: tuple[int, int] | None = None

    def fetch(self, first: int, end: int) -> bytes:
        if absent := [index for index in range(first, end) if index not in self._blocks]:
            self.missed = self.missed or (absent[0], absent[-1])
            raise OSError("these bytes have not been fetched yet")
        return b"".join(self._blocks[index] for index in range(first, end))
