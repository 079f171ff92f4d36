"""A folder of objects, on a disk or in a bucket, in which every write is whole or absent."""

import contextlib
import errno
import fcntl
import itertools
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

import google_crc32c

from beam_io.errors import InvalidArgument, StorageCheckFailed, TargetConflict
from beam_io.storage import durability, faults, machine, marks
from beam_io.storage.backend import Entry, Mode
from beam_io.storage.location import Location
from beam_io.values import digest

T = TypeVar("T")
R = TypeVar("R")
Buffer = bytes | bytearray | memoryview
_BATCH = 1000
_LOCK_SECONDS = 900


def _never(name: str) -> bool:
    return False


class Objects(Protocol):
    location: Location

    def get(self, key: str) -> bytes | None:
        """None if there is no such object."""


class Folder(Objects, marks.Markable, Protocol):
    def let_write(self, temporary_folder: str) -> None:
        """Lets folders that were opened with this workshop write, until it is deleted."""

    def exclusive(
        self, create: bool = False, marked: bool = False
    ) -> AbstractContextManager[object]:
        """Waits for, and keeps out, all others who ask for this. If remote, only with `marked`."""

    def keeps(self, key: str, crc32c: int) -> bool:
        """Whether an object that is listed with the right size has its bytes too."""

    def remove_if_empty(self) -> None: ...

    def get(self, key: str, span: tuple[int, int] | None = None) -> bytes | None: ...

    def put(self, key: str, data: Buffer) -> None: ...

    def create(self, key: str, data: Buffer) -> bool:
        """Write only if there is no such object. False if there is."""

    def names(self, prefix: str = "") -> list[str]:
        """The objects and folders directly under a prefix."""

    def scan(self, prefix: str = "") -> Iterator[tuple[str, Entry]]:
        """Every object under a prefix with its key, in no set order and in bounded memory."""

    def keys(self, prefix: str = "", skip: Callable[[str], bool] = _never) -> Iterator[str]:
        """Like `scan`, with links and folder markers. `skip` judges the prefix's own entries."""

    def entries(self, prefix: str = "") -> dict[str, Entry]:
        return dict(self.scan(prefix))

    def copy(self, source_key: str, key: str) -> None:
        """Like `put`. In a bucket, the bytes stay on the server."""

    def sync(self) -> None:
        """Make all that was written, moved or deleted under the folder outlast a power cut."""

    def delete(self, key: str) -> None: ...

    def delete_tree(self, prefix: str) -> None:
        """Delete the object or the folder of that name."""

    def prune(self, prefix: str) -> None:
        """Remove a folder that holds no file, however deep its empty folders go."""


def open_folder(
    location: Location, temporary_folder: str | None = None, durable: bool = False
) -> Folder:
    """On a disk, files are written in a temporary folder and then moved. Removing it stops them.

    With `durable`, each write outlasts a power cut once it returns.
    """
    return (
        _RemoteFolder(location)
        if location.remote
        else _DiskFolder(location, temporary_folder, durable)
    )


def each(folder: Objects, work: Callable[[T], R], items: Iterable[T], threads: int = 16) -> list[R]:
    """`map`, in threads where the folder's latency calls for them."""
    if not folder.location.remote:
        return list(map(work, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))


def _checked(key: str) -> str:
    if key.startswith("/") or ".." in key.split("/"):
        raise InvalidArgument(f"The name {key!r} would lead outside the store. Rename it.")
    return key


def _as_prefix(key: str) -> str:
    return key.rstrip("/") + "/" if key else ""


class _DiskFolder(Folder):
    def __init__(self, location: Location, temporary_folder: str | None, durable: bool) -> None:
        self.location, self._workshop, self._durable = location, temporary_folder, durable

    def _path(self, key: str) -> str:
        return os.path.join(self.location.url, _checked(key))

    def let_write(self, temporary_folder: str) -> None:
        try:
            os.makedirs(self._path(temporary_folder), exist_ok=True)
        except OSError as error:
            raise _unwritable(self._path(temporary_folder), error) from None

    @contextlib.contextmanager
    def exclusive(self, create: bool = False, marked: bool = False) -> Iterator[None]:
        if create:
            self.let_write("")
        deadline = time.monotonic() + _LOCK_SECONDS
        while time.monotonic() < deadline:
            with _unless_locked(self.location.url) as (free, circle):
                if free:
                    # Other machines do not see a folder's lock, not even over NFS.
                    with marks.lock(self, circle):
                        yield
                    return
            time.sleep(0.05)
        raise TargetConflict(
            f"Another process has kept {self.location.name} locked for {_LOCK_SECONDS // 60} "
            'minutes.\nLet it finish or stop it, and run the job again with if_exists="resume".'
        )

    def touch(self, name: str) -> None:
        try:
            open(self._path(name), "wb").close()
        except (FileNotFoundError, NotADirectoryError):
            return  # Where there is no folder, there is nothing to keep others from.
        except OSError as error:
            raise _unwritable(self.location.url, error) from None

    def keeps(self, key: str, crc32c: int) -> bool:
        # After a power cut, a file can have its size but not its bytes.
        return google_crc32c.value(self.get(key) or b"") == crc32c

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.location.url)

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

    def copy(self, source_key: str, key: str) -> None:
        source = self._path(source_key)
        faults.attempt(self.location / source_key, lambda: os.stat(source))
        self._write(key, b"", lambda new, path: os.replace(shutil.copyfile(source, new), path))

    def sync(self) -> None:
        try:
            durability.sync_tree(self.location.url)
        except OSError as error:
            raise _unwritable(self.location.url, error) from None

    def _write(self, key: str, data: Buffer, move: Callable[[str, str], None]) -> bool:
        path = self._path(key)
        parent = os.path.dirname(path)
        temporary_folder = self._path(self._workshop) if self._workshop else parent
        temporary = os.path.join(temporary_folder, f".{uuid.uuid4().hex}.tmp")
        try:
            if not self._workshop:
                os.makedirs(parent, exist_ok=True)
            with open(temporary, "wb") as file:
                file.write(data)
            if self._durable:
                durability.flush(temporary)
            os.makedirs(parent, exist_ok=True)
            try:
                move(temporary, path)
            except FileExistsError:
                return False
            if self._durable:
                durability.flush(parent)
            return True
        except OSError as error:
            raise _unwritable(path, error) from None
        finally:
            with contextlib.suppress(OSError):
                os.unlink(temporary)

    def names(self, prefix: str = "") -> list[str]:
        def listing() -> list[str]:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                return os.listdir(self._path(prefix))
            return []

        return faults.attempt(self.location / prefix, listing)

    def scan(self, prefix: str = "") -> Iterator[tuple[str, Entry]]:
        return self._listed(prefix, _files(self._path(prefix), _as_prefix(prefix)))

    def keys(self, prefix: str = "", skip: Callable[[str], bool] = _never) -> Iterator[str]:
        return self._listed(prefix, _leaves(self._path(prefix), _as_prefix(prefix), skip))

    def _listed(self, prefix: str, found: Iterator[T]) -> Iterator[T]:
        place = self.location / prefix
        while batch := faults.attempt(place, lambda: list(itertools.islice(found, _BATCH))):
            yield from batch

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

    def prune(self, prefix: str) -> None:
        if not os.path.islink(path := self._path(prefix)):
            for empty, _, _ in os.walk(path, topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(empty)


@contextlib.contextmanager
def _unless_locked(path: str) -> Iterator[tuple[bool, str | None]]:
    """Locks the folder itself, so that a kill releases it.

    Gives False if another has the lock, and a name for the processes that see this one.
    """
    circle = None
    with contextlib.ExitStack() as held:
        try:
            held.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A fork may have a copy of it.
            # The last holder may have exchanged the folder for another.
            free = os.path.samestat(os.fstat(descriptor), os.stat(path))
            mount = machine.boot_id(), os.fstat(descriptor).st_dev
            own = machine.filesystem_type(path) in machine.OWN_DISKS
            circle = "disk" if own else digest(*mount)[:12]
        except BlockingIOError:
            free = False
        except OSError:  # There is no folder, or its filesystem locks none.
            free = True
        yield free, circle


def _unwritable(path: str, error: OSError) -> StorageCheckFailed:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    remedy = "Free some space" if full else "Check that all workers can write there"
    return StorageCheckFailed(
        f"{path} cannot be written on worker {machine.host()} ({error.strerror}).\n"
        f"{remedy}, or choose another place."
    )


def _files(path: str, prefix: str) -> Iterator[tuple[str, Entry]]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(path) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                if not entry.is_dir():
                    yield prefix + entry.name, Entry(entry.stat().st_size)
                elif not entry.is_symlink():
                    yield from _files(entry.path, f"{prefix}{entry.name}/")


def _leaves(path: str, prefix: str, skip: Callable[[str], bool] = _never) -> Iterator[str]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(path) as entries:
        for entry in (entry for entry in entries if not skip(entry.name)):
            if entry.is_dir(follow_symlinks=False):
                yield from _leaves(entry.path, f"{prefix}{entry.name}/")
            else:
                yield prefix + entry.name


def _move_if_absent(temporary: str, path: str) -> None:
    try:
        os.link(temporary, path)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        # No hard links here, so take the name first and fill it after.
        open(path, "xb").close()
        os.replace(temporary, path)


class _RemoteFolder(Folder):
    def __init__(self, location: Location) -> None:
        self.location, self._backend = location, location.backend
        self._root = faults.with_retries(location, location.open)[1].rstrip("/")

    def _path(self, key: str) -> str:
        return f"{self._root}/{_checked(key)}".rstrip("/")

    def let_write(self, temporary_folder: str) -> None:
        """Objects appear whole without one."""

    def exclusive(
        self, create: bool = False, marked: bool = False
    ) -> AbstractContextManager[object]:
        return marks.lock(self) if marked else contextlib.nullcontext()

    def touch(self, name: str) -> None:
        self.put(name, b"")

    def keeps(self, key: str, crc32c: int) -> bool:
        return True

    def remove_if_empty(self) -> None:
        """An empty prefix is no object."""

    def sync(self) -> None:
        """An object is durable once its write returns."""

    def _unless_missing(self, key: str, operation: Callable[[], T]) -> T | None:
        return faults.unless_missing(lambda: faults.with_retries(self.location / key, operation))

    def get(self, key: str, span: tuple[int, int] | None = None) -> bytes | None:
        start, end = span or (None, None)
        return self._unless_missing(
            key, lambda: self._backend.fs.cat_file(self._path(key), start=start, end=end)
        )

    def put(self, key: str, data: Buffer) -> None:
        self._write(key, data, "overwrite")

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

    def keys(self, prefix: str = "", skip: Callable[[str], bool] = _never) -> Iterator[str]:
        start, keys = len(_as_prefix(prefix)), (key for key, _ in self._objects(prefix))
        return (key for key in keys if key and not skip(key[start:].partition("/")[0]))

    def _objects(self, prefix: str) -> Iterator[tuple[str, Entry]]:
        """With the `dir/` placeholders that consoles and mounts make."""
        found = self._backend.objects(self._path(prefix))
        # Only a listing that never began is an empty one.
        if first := faults.unless_missing(lambda: next(found, None)):
            for key, entry in itertools.chain([first], found):
                yield _as_prefix(prefix) + key, entry

    def delete(self, key: str) -> None:
        path = f"{self._root}/{_checked(key)}"
        self._unless_missing(key, lambda: self._backend.fs.rm_file(path))

    def delete_tree(self, prefix: str) -> None:
        # Not `rm(recursive=True)`, which reads brackets and stars in a path as a pattern.
        keys = (key for key, _ in self._objects(prefix))
        while batch := list(itertools.islice(keys, _BATCH)):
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
