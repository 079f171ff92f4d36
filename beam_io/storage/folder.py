"""A folder of objects, on a disk or in a bucket, in which every write is whole or absent."""

import base64
import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from beam_io.errors import InvalidArgument, StorageCheckFailed
from beam_io.storage import faults, machine
from beam_io.storage.faults import Fault
from beam_io.storage.location import Location

T = TypeVar("T")
R = TypeVar("R")
Buffer = bytes | bytearray | memoryview


@dataclass(frozen=True)
class Entry:
    size: int
    crc32c: int | None = None
    """If the store lists one."""


class Folder(Protocol):
    location: Location

    def get(self, key: str, span: tuple[int, int] | None = None) -> bytes | None:
        """None if there is no such object."""

    def put(self, key: str, data: Buffer) -> None: ...

    def create(self, key: str, data: Buffer) -> bool:
        """Write only if there is no such object. False if there is."""

    def names(self, prefix: str = "") -> list[str]:
        """The objects and folders directly under a prefix."""

    def entries(self, prefix: str = "") -> dict[str, Entry]:
        """Every object under a prefix, by key."""

    def delete(self, key: str) -> None: ...

    def delete_tree(self, prefix: str) -> None:
        """Delete the object or the folder of that name."""


def open_folder(location: Location, workshop: str | None = None) -> Folder:
    """On a disk, files are written in `workshop` and then moved. Removing it stops a writer."""
    return _DiskFolder(location, workshop) if location.kind == "local" else _RemoteFolder(location)


def each(folder: Folder, work: Callable[[T], R], items: Iterable[T], threads: int = 16) -> list[R]:
    """`map`, in threads where the folder's latency calls for them."""
    if folder.location.kind == "local":
        return list(map(work, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))


def _checked(key: str) -> str:
    if key.startswith("/") or ".." in key.split("/"):
        raise InvalidArgument(f"The name {key!r} would lead outside the store. Rename it.")
    return key


class _DiskFolder:
    def __init__(self, location: Location, workshop: str | None) -> None:
        self.location, self._workshop = location, workshop

    def _path(self, key: str) -> str:
        return os.path.join(self.location.url, _checked(key))

    def get(self, key: str, span: tuple[int, int] | None = None) -> bytes | None:
        def read() -> bytes | None:
            try:
                with open(self._path(key), "rb") as file:
                    file.seek(span[0] if span else 0)
                    return file.read(span[1] - span[0] if span else -1)
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                return None

        return faults.attempt(self.location / key, read)

    def put(self, key: str, data: Buffer) -> None:
        self._write(key, data, os.replace)

    def create(self, key: str, data: Buffer) -> bool:
        return self._write(key, data, _move_if_absent)

    def _write(self, key: str, data: Buffer, move: Callable[[str, str], None]) -> bool:
        path = self._path(key)
        parent = os.path.dirname(path)
        workshop = self._path(self._workshop) if self._workshop else parent
        temporary = os.path.join(workshop, f".{uuid.uuid4().hex}.tmp")
        try:
            if not self._workshop:
                os.makedirs(parent, exist_ok=True)
            with open(temporary, "wb") as file:
                file.write(data)
            os.makedirs(parent, exist_ok=True)
            try:
                move(temporary, path)
            except FileExistsError:
                return False
            return True
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            remedy = "Free some space" if full else "Check that all workers can write there"
            raise StorageCheckFailed(
                f"{path} cannot be written on worker {machine.host()} ({error.strerror}).\n"
                f"{remedy}, or choose another place."
            ) from None
        finally:
            with contextlib.suppress(OSError):
                os.unlink(temporary)

    def names(self, prefix: str = "") -> list[str]:
        def listing() -> list[str]:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                return os.listdir(self._path(prefix))
            return []

        return faults.attempt(self.location / prefix, listing)

    def entries(self, prefix: str = "") -> dict[str, Entry]:
        found = {}
        for parent, _, names in os.walk(self._path(prefix)):
            folder = os.path.relpath(parent, self.location.url)
            for name in names:
                with contextlib.suppress(FileNotFoundError):
                    size = os.stat(os.path.join(parent, name)).st_size
                    found[name if folder == "." else f"{folder}/{name}"] = Entry(size)
        return found

    def delete(self, key: str) -> None:
        def unlink() -> None:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path(key))

        faults.attempt(self.location / key, unlink)

    def delete_tree(self, prefix: str) -> None:
        path = self._path(prefix).rstrip("/")
        if os.path.islink(path) or not os.path.isdir(path):
            return self.delete(prefix)
        # Twice, since a stopped job's worker may add a file while the first pass runs.
        shutil.rmtree(path, ignore_errors=True)
        if os.path.lexists(path):
            faults.attempt(self.location / prefix, lambda: shutil.rmtree(path))
        return None


def _move_if_absent(temporary: str, path: str) -> None:
    try:
        os.link(temporary, path)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        # No hard links here, so take the name first and fill it after.
        open(path, "xb").close()
        os.replace(temporary, path)


class _RemoteFolder:
    def __init__(self, location: Location) -> None:
        self.location = location
        self._fs, root = faults.attempt(location, location.open)
        self._root = root.rstrip("/")

    def _path(self, key: str) -> str:
        return f"{self._root}/{_checked(key)}".rstrip("/")

    def _unless_missing(self, key: str, operation: Callable[[], T]) -> T | None:
        try:
            return faults.persist(self.location / key, operation)
        except Fault as fault:
            if fault.kind != faults.MISSING:
                raise
            return None

    def get(self, key: str, span: tuple[int, int] | None = None) -> bytes | None:
        start, end = span or (None, None)
        return self._unless_missing(
            key, lambda: self._fs.cat_file(self._path(key), start=start, end=end)
        )

    def put(self, key: str, data: Buffer) -> None:
        self._write(key, data, "overwrite")

    def create(self, key: str, data: Buffer) -> bool:
        return self._write(key, data, "create")

    def _write(self, key: str, data: Buffer, mode: str) -> bool:
        path = self._path(key)
        # gcsfs checks an upload only when asked. botocore always does.
        checks = {"consistency": "md5"} if self.location.kind == "gcs" else {}

        def write() -> bool:
            if self.location.kind == "other":
                self._fs.makedirs(path.rpartition("/")[0], exist_ok=True)
            try:
                self._fs.pipe_file(path, bytes(data), mode=mode, **checks)
            except Exception as error:
                if isinstance(error, FileExistsError) or faults.status_of(error) == 412:
                    return False
                raise
            return True

        return faults.persist(self.location / key, write)

    def _listing(self, prefix: str, operation: Callable[[str], Any]) -> Any:
        self._fs.invalidate_cache(self._path(prefix))
        return self._unless_missing(prefix, lambda: operation(self._path(prefix)))

    def names(self, prefix: str = "") -> list[str]:
        paths = self._listing(prefix, lambda path: self._fs.ls(path, detail=False)) or []
        own = self._path(prefix).strip("/")
        return [p.rstrip("/").rpartition("/")[2] for p in paths if p.strip("/") != own]

    def entries(self, prefix: str = "") -> dict[str, Entry]:
        found = self._listing(prefix, lambda path: self._fs.find(path, detail=True)) or {}
        start = len(self._root.lstrip("/")) + 1
        return {
            path.lstrip("/")[start:]: Entry(info["size"], _listed_crc32c(info))
            for path, info in found.items()
            if not path.endswith("/")
        }

    def delete(self, key: str) -> None:
        self._unless_missing(key, lambda: self._fs.rm_file(self._path(key)))

    def delete_tree(self, prefix: str) -> None:
        # Not `rm(recursive=True)`, which reads brackets and stars in a path as a pattern.
        # A listing of an object's own name gives that object.
        inside = [key for key in self.entries(prefix) if f"{key}/".startswith(f"{prefix}/")]
        each(self, self.delete, inside)
        if self.location.kind == "other":
            found = self._listing(prefix, lambda path: self._fs.find(path, withdirs=True)) or []
            for path in sorted({*found, self._path(prefix)}, reverse=True):
                with contextlib.suppress(OSError):
                    self._fs.rmdir(path)


def _listed_crc32c(info: dict[str, Any]) -> int | None:
    return int.from_bytes(base64.b64decode(info["crc32c"])) if info.get("crc32c") else None
