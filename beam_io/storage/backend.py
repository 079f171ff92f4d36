"""What differs between kinds of storage. Any filesystem of fsspec's works, and a disk is here too.

HTTP and the buckets have their own files. `Location.backend` chooses among them.
"""

import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NotRequired, TypedDict

import fsspec
import xxhash
from fsspec import AbstractFileSystem

from beam_io.cached import cached_property
from beam_io.errors import BeamIOError, InvalidArgument, SourceChanged
from beam_io.storage import faults
from beam_io.storage.base_location import BaseLocation
from beam_io.storage.faults import Fault
from beam_io.storage.secrets import DATA_SUFFIX
from beam_io.text import MiB

Options = Mapping[str, object]
Span = tuple[int, int] | None
"""The start and stop of a range of bytes, or None for the whole file."""
Mode = Literal["create", "overwrite"]


@dataclass(frozen=True)
class Pin:
    """What identifies one version of a file, so that every read can ask for that version."""

    size: int | None
    version: str
    """A generation, an ETag or a modification time; empty if the server gives none."""
    checksum: tuple[str, str] | None = None
    """The algorithm and the hex digest that the store gives."""
    ranges: bool = True
    """Whether parts of the file may be readable on their own. False is certain."""
    nonce: str = ""
    """A random stand-in for a missing version, so that no job trusts an earlier job's copy."""
    stamp: int | None = field(default=None, compare=False)
    """A hash of the inode and change time of a file on a disk. Machines may see different ones."""
    of_parts: tuple[str, str, int] | None = None
    """For a file that was uploaded in parts and has no `checksum`: the algorithm, the hex digest of
    its parts' digests, and the number of parts."""


@dataclass(frozen=True)
class Description:
    """A file's pin, with what else a web server says of it."""

    pin: Pin
    is_page: bool = False
    """Whether it is HTML, as the index of a folder is."""
    modified: int | None = None
    now: int | None = None
    """This and `modified` are seconds since 1970, by the server's clock."""


@dataclass(frozen=True)
class Entry:
    """What a listing says of one object."""

    size: int
    crc32c: int | None = None
    """The object's checksum, if the store lists one."""
    version: str = field(default="", compare=False)
    """The version that `stat` would give, if the listing has it."""
    encoded: bool = field(default=False, compare=False)
    """Whether it is inflated on the way, so that its size and checksum do not apply to a read."""


@dataclass(frozen=True)
class Child:
    """A file or folder that a listing shows."""

    name: str
    """The path from the listed folder. An index page may link further down than one level."""
    path: str
    is_folder: bool
    real: str
    """The path with its links resolved, which is the same for all paths that lead to it."""
    is_link: bool = False


@dataclass(frozen=True)
class ClientSettings:
    """What a client other than fsspec must be told to reach a bucket, apart from credentials."""

    endpoint: str = ""
    """The URL of the server, or an empty string for the service's own."""
    region: str = ""
    anonymous: bool = False
    requester_pays: bool = False


class _Info(TypedDict):
    name: str
    type: str
    size: int
    etag: NotRequired[str]


class NoRanges(BeamIOError):
    """The server answered a request for a range with the whole file."""


def changed(location: BaseLocation, detail: str) -> SourceChanged:
    """Returns the error for a source that is no longer the version that was pinned."""
    return SourceChanged(
        f"{location.name} changed while the job was reading it ({detail}).\n"
        "Run the job again once the file has settled, or set cache to keep a fixed copy."
    )


def stamp_of(numbers: Iterable[int | None]) -> int | None:
    """Returns one number that changes with any of these, and that a JSON float holds exactly."""
    known = [number for number in numbers if number is not None]
    return xxhash.xxh3_64_intdigest(repr(known).encode()) >> 11 if known else None


def timeout() -> float:
    """Returns the seconds that a network call may stay silent."""
    return float(os.environ.get("BEAM_IO_TIMEOUT", 30))


def has_wildcard(text: str) -> bool:
    return re.search(r"[*?\[]", text) is not None


def split_glob(path: str) -> tuple[str, str]:
    """Splits a path after the last slash before its first wildcard."""
    end = re.split(r"[*?\[]", path)[0].rfind("/") + 1
    return path[:end], path[end:]


class Backend:
    """Reaches one location. A method makes one attempt, and may raise its library's errors."""

    is_bucket = False
    is_web = False
    package = "its fsspec package"
    """What the user is told to install if the filesystem is missing."""
    threads = 1
    """The number of folders that are listed at once."""
    folder_pattern = "**/*"
    """The glob that is searched in a folder that is given as a source."""

    def __init__(self, location: BaseLocation) -> None:
        self.location = location

    def options(self) -> Options:
        """Returns the user's options, over defaults with timeouts and without listing caches."""
        return self.location.options

    def open(self) -> tuple[AbstractFileSystem, str]:
        """Returns the filesystem, and the location's path within it."""
        if self.location.filesystem is not None:
            return self.location.filesystem, self.location.url
        try:
            return fsspec.url_to_fs(self.location.full_url, **self.options())
        except ImportError:
            raise InvalidArgument(
                f"{self.location.name} needs a filesystem that is not installed. "
                f"Install {self.package}."
            ) from None

    @property
    def fs(self) -> AbstractFileSystem:
        return self._opened[0]

    @cached_property
    def _opened(self) -> tuple[AbstractFileSystem, str]:
        return self.open()

    def renews_credentials(self, detail: str, since: float) -> bool:
        """Says whether a request made at `since`, and refused with `detail`, should be repeated."""
        return False

    def client_settings(self) -> ClientSettings:
        return ClientSettings()

    def stat(self) -> Pin:
        """Returns the file's current version, without reading its body."""
        fs, path = self.open()
        if (info := fs.info(path))["type"] == "directory":
            raise self._is_a_folder()
        keys = (
            "etag",
            "ETag",
            "mtime",
            "LastModified",
            "last_modified",
            "modify",
            "created",
            "CRC",
        )
        version = next((f"{key} {info[key]}" for key in keys if info.get(key)), "")
        return Pin(info["size"], version, ranges=False)

    def describe(self) -> Description:
        """Returns what `stat` does, with anything more that the same request tells."""
        return Description(self.stat())

    def read(self, pin: Pin, span: Span) -> Iterator[bytes]:
        """Yields the bytes of a range of the pinned version, or with None all of them."""
        if span:
            raise NoRanges
        fs, path = self.open()
        with fs.open(path, "rb") as file:
            yield from iter(lambda: file.read(16 * MiB), b"")
        self.check_unchanged(pin)

    def part_sizes(self, pin: Pin) -> Iterator[list[int]]:
        """Yields the likely sizes of the parts that `pin.of_parts` covers, then the true ones."""
        raise NotImplementedError

    def check_unchanged(self, pin: Pin) -> None:
        """Checks the size and modification time, for stores that cannot pin a request."""
        now = faults.unless_missing(lambda: faults.attempt(self.location, self.stat))
        if now is None:
            raise changed(self.location, "it is gone, or this worker cannot see it")
        # Azure quotes an ETag in its answer for one blob, and not in a listing.
        if (now.size, now.version.replace('"', "")) != (pin.size, pin.version.replace('"', "")):
            raise changed(self.location, "its size or modification time is new")

    def get(self, path: str, span: Span) -> bytes:
        """Returns the bytes of a path in this filesystem, whichever version is there."""
        start, end = span or (None, None)
        return self.fs.cat_file(path, start=start, end=end)

    def write(self, path: str, data: bytes, mode: Mode) -> None:
        self.make_parent(path)
        self.fs.pipe_file(path, data, mode=mode)

    def upload(self, local_path: str) -> None:
        fs, path = self.open()
        self.make_parent(path)
        fs.put_file(local_path, path)

    def make_parent(self, path: str) -> None:
        self.fs.makedirs(path.rpartition("/")[0], exist_ok=True)

    def is_one_file(self) -> bool:
        """Says whether the location is plainly no folder and no pattern. It asks no server."""
        return not has_wildcard(self.location.url) and bool(DATA_SUFFIX.search(self.location.url))

    def search(self) -> tuple[str, str | None] | None:
        """Returns the folder to list and any glob below it, or None for a plain name."""
        fs, path = self._opened
        if fs.isdir(path):
            return path, None
        return split_glob(path) if has_wildcard(path) and not fs.isfile(path) else None

    def url_of(self, path: str) -> str:
        """Returns a listed path's URL, with the scheme, host and chain as the user spelt them."""
        before, _, after = self.location.url.partition(self._opened[1].rstrip("/"))
        return before + path + after.lstrip("/")

    def children(self, path: str, start: str = "") -> list[Child]:
        """Lists a folder, with retries. Names that do not begin with `start` may be left out."""
        found = []
        for info in self._list(path):
            inside, kind = info["name"].rstrip("/"), info["type"]
            is_folder = kind == "directory" or (kind == "link" and self.fs.isdir(inside))
            found.append(Child(inside.rpartition("/")[2], inside, is_folder, inside))
        return found

    def objects(self, path: str) -> Iterator[tuple[str, Entry]]:
        """Yields every object below a folder by its path from there, with retries."""
        for info in self._list(path):
            name = info["name"].rstrip("/").rpartition("/")[2]
            if info["type"] == "directory":
                yield from ((f"{name}/{key}", e) for key, e in self.objects(info["name"]))
            else:
                etag = info.get("etag")
                yield name, Entry(info["size"], version=f"etag {etag}" if etag else "")

    def at(self, path: str) -> BaseLocation:
        """Returns the location of a listed path, with the same options."""
        return replace(self.location, url=self.url_of(path))

    def _list(self, path: str) -> list[_Info]:
        # Not fsspec's find or glob, which pass over a folder that cannot be listed.
        self.fs.invalidate_cache(path)
        found = faults.with_retries(self.at(path), lambda: self.fs.ls(path, detail=True))
        return [info for info in found if info["name"].strip("/") != path.strip("/")]

    def _with_defaults(self, option: str, **defaults: object) -> Options:
        """Returns an option that is itself a mapping, with defaults for what the user left out."""
        given = self.location.options.get(option)
        return {option: {**defaults, **given} if isinstance(given, Mapping) else defaults}

    def _is_a_folder(self) -> Fault:
        return Fault.at(self.location, "unusable", "it is a folder; list its files with ListFiles")


class Disk(Backend):
    """A filesystem that is mounted on this machine."""

    def stat(self) -> Pin:
        info = os.stat(self.location.url)
        if stat.S_ISDIR(info.st_mode):
            raise self._is_a_folder()
        if not stat.S_ISREG(info.st_mode):
            raise Fault.at(self.location, "unusable", "it is not a regular file")
        if not os.access(self.location.url, os.R_OK):
            raise Fault.at(self.location, "forbidden", "no permission to read")
        stamp = stamp_of([info.st_ino, info.st_ctime_ns])
        return Pin(info.st_size, f"mtime {info.st_mtime_ns}", stamp=stamp)

    def is_one_file(self) -> bool:
        return os.path.isfile(self.location.url)

    def url_of(self, path: str) -> str:
        return path

    def children(self, path: str, start: str = "") -> list[Child]:
        real = os.path.realpath(path)

        def child(entry: os.DirEntry[str]) -> Child:
            if not entry.is_symlink():
                return Child(entry.name, entry.path, entry.is_dir(), os.path.join(real, entry.name))
            # A broken link may stand for a disk that is not mounted. Entering it is the error.
            broken = not os.path.exists(entry) and not re.search(r"^\.|\.[A-Za-z]\w*$", entry.name)
            is_folder = broken or os.path.isdir(entry)
            return Child(entry.name, entry.path, is_folder, os.path.realpath(entry), is_link=True)

        def listing() -> list[Child]:
            with os.scandir(path) as entries:
                return list(map(child, entries))

        return faults.with_retries(self.at(path), listing)
