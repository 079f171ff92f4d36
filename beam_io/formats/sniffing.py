"""Recognising a file by its content, and opening it for a reader."""

import contextlib
import functools
import io
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import BinaryIO, TypeVar

import h5py

from beam_io.errors import BeamIOError, UnreadableFile
from beam_io.storage import copies, peeking
from beam_io.storage.source import Source

T = TypeVar("T")

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_FETCH_AGAIN = "Fetch or write the file again, or take it off the list."
_OTHER_KINDS = {
    b"\x0e\x03\x13\x01": "an HDF4 file",
    b"PK\x03\x04": "a zip archive",
    b"BZh": "a bzip2 archive",
    b"version https://git-lfs": "a Git LFS pointer",
}


class File:
    """An open file, whole or in ranges."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self.stream, self.name = stream, name
        self.datasets: dict[str, h5py.Dataset] = {}

    @functools.cached_property
    def size(self) -> int:
        return self.stream.seek(0, io.SEEK_END)

    def read(self, start: int, count: int) -> bytes:
        self.stream.seek(start)
        return self.stream.read(count)

    @property
    def path(self) -> str | None:
        """None while the file is read by range."""
        return getattr(self.stream, "name", None)

    @functools.cached_property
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

    @functools.cached_property
    def kind(self) -> str:
        """ "hdf5", "classic", "grib" or "gzip". Anything else is refused."""
        head = self.read(0, 4096)
        # HDF5 allows a user block before its signature.
        if any(head.startswith(_HDF5_MAGIC, at) for at in (0, 512, 1024, 2048)):
            return "hdf5"
        if head[:4] in (b"CDF\x01", b"CDF\x02", b"CDF\x05"):
            return "classic"
        if head.startswith(copies.GZIP_MAGIC):
            return "gzip"
        if head.startswith(b"GRIB"):
            return "grib"
        raise UnreadableFile(f"{self.name} {_what_instead(head)}")

    def close(self) -> None:
        if "hdf5" in self.__dict__:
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


@contextlib.contextmanager
def opened(source: Source) -> Iterator[File]:
    """The whole file, staged on this machine if it is remote."""
    with _blaming(source), peeking.opened(source) as stream, _as_file(stream, source) as file:
        yield file


def peek(source: Source, read: Callable[[File], T], whole: bool = False) -> tuple[T, Source]:
    """Read a little of a file, which may be gzipped. See `peeking.peek`."""

    def unless_gzipped(stream: BinaryIO) -> list[T]:
        with _as_file(stream, source) as file:
            if file.kind == "gzip" and source.gzipped:
                raise UnreadableFile(f"{source.name} is gzipped twice.\nUnpack it first.")
            return [] if file.kind == "gzip" else [read(file)]

    with _blaming(source):
        found, source = peeking.peek(source, unless_gzipped, whole)
    return (found[0], source) if found else peek(replace(source, gzipped=True), read)
