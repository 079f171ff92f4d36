"""A folder in a bucket, or in any other filesystem of fsspec's. Each request is retried."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TypeVar

from beam_io.storage import faults, marks
from beam_io.storage.backend import Entry, Mode
from beam_io.storage.folder.interception import interceptable
from beam_io.storage.folder.protocol import (
    BATCH,
    Buffer,
    Folder,
    as_prefix,
    checked_key,
    each,
    skip_none,
)
from beam_io.storage.location import Location

T = TypeVar("T")


class RemoteFolder(Folder):
    def __init__(self, location: Location) -> None:
        self.location, self._backend = location, location.backend
        self._root = faults.with_retries(location, location.open)[1].rstrip("/")

    def _path(self, key: str) -> str:
        return f"{self._root}/{checked_key(key)}".rstrip("/")

    def let_write(self, temporary_folder: str) -> None:
        """Does nothing, since objects appear whole without a temporary folder."""

    def exclusive(
        self, create: bool = False, marked: bool = False
    ) -> AbstractContextManager[object]:
        return marks.lock(self) if marked else contextlib.nullcontext()

    def touch(self, name: str) -> None:
        self.put(name, b"")

    def keeps(self, key: str, crc32c: int) -> bool:
        return True

    def remove_if_empty(self) -> None:
        """Does nothing, since an empty prefix is no object."""

    def sync(self, without: str | None = None) -> None:
        """Does nothing, since an object is durable once its write returns."""

    def _unless_missing(self, key: str, operation: Callable[[], T]) -> T | None:
        return faults.unless_missing(lambda: faults.with_retries(self.location / key, operation))

    @interceptable
    def get(self, key: str, span: tuple[int, int] | None = None) -> bytes | None:
        return self._unless_missing(key, lambda: self._backend.get(self._path(key), span))

    @interceptable
    def put(self, key: str, data: Buffer) -> None:
        self._write(key, data, "overwrite")

    @interceptable
    def create(self, key: str, data: Buffer) -> bool:
        return self._write(key, data, "create")

    def _write(self, key: str, data: Buffer, mode: Mode) -> bool:
        def write() -> bool:
            try:
                self._backend.write(self._path(key), bytes(data), mode)
            except Exception as error:
                if isinstance(error, FileExistsError) or faults.status_of(error) == 412:
                    return False
                raise
            return True

        return faults.with_retries(self.location / key, write)

    @interceptable
    def copy(self, source_key: str, key: str) -> None:
        def copy() -> None:
            self._backend.make_parent(self._path(key))
            self._backend.fs.cp_file(self._path(source_key), self._path(key))

        faults.with_retries(self.location / source_key, copy)

    def names(self, prefix: str = "") -> list[str]:
        found = faults.unless_missing(lambda: self._backend.children(self._path(prefix)))
        return list(dict.fromkeys(child.name for child in found or []))

    def scan(self, prefix: str = "") -> Iterator[tuple[str, Entry]]:
        return ((key, e) for key, e in self._objects(prefix) if key and not key.endswith("/"))

    def keys(self, prefix: str = "", skip: Callable[[str], bool] = skip_none) -> Iterator[str]:
        start, keys = len(as_prefix(prefix)), (key for key, _ in self._objects(prefix))
        return (key for key in keys if key and not skip(key[start:].partition("/")[0]))

    def _objects(self, prefix: str) -> Iterator[tuple[str, Entry]]:
        """Yields all objects under a prefix, and the `dir/` placeholders that consoles make."""
        found = self._backend.objects(self._path(prefix))
        # Only a listing that never began is an empty one.
        if first := faults.unless_missing(lambda: next(found, None)):
            for key, entry in itertools.chain([first], found):
                yield as_prefix(prefix) + key, entry

    @interceptable
    def delete(self, key: str) -> None:
        path = f"{self._root}/{checked_key(key)}"
        self._unless_missing(key, lambda: self._backend.fs.rm_file(path))

    @interceptable
    def delete_tree(self, prefix: str) -> None:
        # Not `rm(recursive=True)`, which reads brackets and stars in a path as a pattern.
        keys = (key for key, _ in self._objects(prefix))
        while batch := list(itertools.islice(keys, BATCH)):
            each(self, self.delete, batch)
        if not (self._backend.is_bucket or self._backend.fs.isfile(self._path(prefix))):
            self.prune(prefix)
        elif prefix:
            self.delete(prefix)

    def prune(self, prefix: str) -> None:
        if self._backend.is_bucket:
            if all(key.endswith("/") for key in self.keys(prefix)):
                each(self, self.delete, [key for key in self.keys(prefix) if key.endswith("/")])
            return
        path, fs = self._path(prefix), self._backend.fs
        if self._unless_missing(prefix, lambda: fs.isfile(path)):
            return
        found = self._unless_missing(prefix, lambda: fs.find(path, withdirs=True, detail=True))
        # Some filesystems' rmdir removes a folder with all that it holds.
        if all(info["type"] == "directory" for info in (found or {}).values()):
            for empty in sorted({*(found or ()), path}, reverse=True):
                with contextlib.suppress(OSError):
                    fs.rmdir(empty)
