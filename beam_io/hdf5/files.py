"""An open source as the readers see it: its bytes, its format, and its h5py handle."""

import contextlib
import io
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import BinaryIO, TypeVar

import h5py

from beam_io.cached import cached_property
from beam_io.errors import BeamIOError, UnreadableFile
from beam_io.storage import archives, compressed, copies, members, streams
from beam_io.storage.bad_files import BadFile, WebPage, refusal
from beam_io.storage.member_names import member_name
from beam_io.storage.source import Source

T = TypeVar("T")

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_FETCH_AGAIN = "Fetch or write the file again, or take it off the list."
_OTHER_KINDS = {
    b"\x0e\x03\x13\x01": "an HDF4 file",
    b"7z\xbc\xaf": "a 7-Zip archive",
    b"Rar!": "a RAR archive",
    b"version https://git-lfs": "a Git LFS pointer",
}


class File:
    """An open source of any format. HDF5 opens it only when `hdf5` is first used."""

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
        """The file's path on this machine, or None if it is read by range."""
        return getattr(self.stream, "name", None)

    @cached_property
    def hdf5(self) -> h5py.File:
        if self.path is None:
            return h5py.File(self.stream, "r")
        return h5py.File(h5py.h5f.open(os.fsencode(self.path), h5py.h5f.ACC_RDONLY))

    def dataset(self, path: str) -> h5py.Dataset:
        """Returns the dataset at that path, which stays open as long as the file does."""
        if path not in self.datasets:
            self.datasets[path] = h5py.Dataset(
                h5py.h5d.open(self.hdf5.id, path.encode()), readonly=True
            )
        return self.datasets[path]

    @cached_property
    def head(self) -> bytes:
        """The first bytes, by which a reader recognises its own files."""
        return self.read(0, 4096)

    @cached_property
    def is_hdf5(self) -> bool:
        # HDF5 allows a user block before its signature.
        return any(self.head.startswith(_HDF5_MAGIC, at) for at in (0, 512, 1024, 2048))

    def of_no_known_kind(self) -> UnreadableFile:
        """Returns the error for a file that no reader recognises."""
        if any(tag in self.head.lower() for tag in (b"<html", b"<!doctype html", b"<?xml")):
            return WebPage(
                f"{self.name} is an HTML or XML page, not a data file. It may be a login or error "
                "page.\nCheck the URL and the credentials, and fetch it again."
            )
        return UnreadableFile(f"{self.name} {_what_instead(self.head)}")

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
    """Says what a file of no known format seems to be, in words that follow its name."""
    if not head:
        return f"is empty (0 bytes).\n{_FETCH_AGAIN}"
    if _HDF5_MAGIC.startswith(head) or b"CDF".startswith(head):
        return f"is truncated: it has only {len(head)} bytes.\n{_FETCH_AGAIN}"
    if head.startswith(b"%%MatrixMarket"):
        return "is an mtx matrix.\nOpenH5AD and beam-io h5ad read it, if it is named *.mtx[.gz]."
    for magic, kind in _OTHER_KINDS.items():
        if head.startswith(magic):
            return f"is {kind}, not netCDF or h5ad.\nUnpack, fetch or convert it first."
    return "is neither netCDF nor HDF5, judging by its first bytes.\nTake it off the list."


@contextlib.contextmanager
def _naming_damage(source: Source) -> Iterator[None]:
    """Turns a library's complaint about the bytes into an error that names the file."""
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
def open_file(source: Source) -> Iterator[File]:
    """Opens all of a source. A remote one is staged, unless it must stay remote."""
    with _naming_damage(source), streams.open_source(source, File) as file:
        yield file


def peek_file(
    source: Source,
    read: Callable[[File], T],
    whole: bool = False,
    is_known: Callable[[File], bool] = lambda file: file.is_hdf5,
) -> tuple[T, Source]:
    """Runs `read`, which needs only a little of the file and may run several times.

    It returns the result, and a source that accepts only the bytes that were read and knows whether
    it is compressed. Such a file is inflated only if `is_known` accepts its first bytes. With
    `whole`, a remote file is staged however large it is, and an archive of one file is that file.
    """

    def unless_packed(stream: BinaryIO) -> list[T]:
        with contextlib.closing(File(stream, source.name)) as file:
            # The first member of a tar lies where HDF5 would after a user block.
            if archives.is_archive(file.head):
                return []
            return [] if compressed.is_compressed(file.head) and not file.is_hdf5 else [read(file)]

    with _naming_damage(source):
        found, source = streams.peek(source, unless_packed, whole)
    if found:
        return found[0], source
    return peek_file(_unpacked(source, whole, is_known), read, whole, is_known)


def _unpacked(source: Source, may_be_archive: bool, is_known: Callable[[File], bool]) -> Source:
    """Returns the one file that a compressed file or an archive holds."""
    if archive := archives.as_archive(source):
        found = members.members(archive) if may_be_archive else []
        if len(found) == 1 and isinstance(only := found[0], Source):
            return replace(only, origin=source.origin)
        if len(found) == 1 and isinstance(only := found[0], BadFile):
            raise refusal([only])
        raise members.HoldsMembers(
            f"{source.name} is an archive of several files, though its name does not say so.\n"
            f"List it as {member_name(source.name, '**')}."
        )
    start = File(io.BytesIO(copies.inflated_head(source)), source.name)
    if compressed.is_compressed(start.head):
        raise UnreadableFile(f"{source.name} is gzipped twice.\nUnpack it first.")
    if not is_known(start):
        raise start.of_no_known_kind()
    return replace(source, gzipped=True)
