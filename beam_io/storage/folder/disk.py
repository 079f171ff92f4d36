"""A folder on a disk. Each file is written under a temporary name and then moved into place."""

import contextlib
import errno
import fcntl
import itertools
import os
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from typing import TypeVar

import google_crc32c

from beam_io.errors import StorageCheckFailed, TargetConflict
from beam_io.storage import durability, faults, machine, marks
from beam_io.storage.backend import Entry
from beam_io.storage.folder.interception import interceptable
from beam_io.storage.folder.protocol import (
    BATCH,
    Buffer,
    Folder,
    as_prefix,
    checked_key,
    skip_none,
)
from beam_io.storage.location import Location
from beam_io.values import digest

T = TypeVar("T")
_LOCK_SECONDS = 900


class DiskFolder(Folder):
    """A folder on a mounted filesystem. `open_folder` explains its arguments."""

    def __init__(self, location: Location, temporary_folder: str | None, durable: bool) -> None:
        self.location, self._temporary, self._durable = location, temporary_folder, durable

    def _path(self, key: str) -> str:
        return os.path.join(self.location.url, checked_key(key))

    def let_write(self, temporary_folder: str) -> None:
        try:
            os.makedirs(self._path(temporary_folder), exist_ok=True)
        except OSError as error:
            raise unwritable(self._path(temporary_folder), error) from None

    @contextlib.contextmanager
    def exclusive(self, create: bool = False, marked: bool = False) -> Iterator[None]:
        if create:
            self.let_write("")
        deadline = time.monotonic() + _LOCK_SECONDS
        while time.monotonic() < deadline:
            with _unless_locked(self.location.url) as (free, scope):
                if free:
                    # Other machines do not see a folder's lock, not even over NFS.
                    with marks.lock(self, scope):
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
            raise unwritable(self.location.url, error) from None

    def keeps(self, key: str, crc32c: int) -> bool:
        # After a power cut, a file can have its size but not its bytes.
        return google_crc32c.value(self.get(key) or b"") == crc32c

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.location.url)

    @interceptable
    def get(self, key: str, span: tuple[int, int] | None = None) -> bytes | None:
        def read() -> bytes | None:
            try:
                with open(self._path(key), "rb") as file:
                    file.seek(span[0] if span else 0)
                    return file.read(span[1] - span[0] if span else -1)
            except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
                return None

        return faults.attempt(self.location / key, read)

    @interceptable
    def put(self, key: str, data: Buffer) -> None:
        self._write(key, data, os.replace)

    @interceptable
    def create(self, key: str, data: Buffer) -> bool:
        return self._write(key, data, _move_if_absent)

    @interceptable
    def copy(self, source_key: str, key: str) -> None:
        source = self._path(source_key)
        faults.attempt(self.location / source_key, lambda: os.stat(source))
        self._write(key, b"", lambda new, path: os.replace(shutil.copyfile(source, new), path))

    def sync(self, without: str | None = None) -> None:
        try:
            durability.sync_tree(self.location.url, without)
        except OSError as error:
            raise unwritable(self.location.url, error) from None

    def _write(self, key: str, data: Buffer, move: Callable[[str, str], None]) -> bool:
        """Writes a temporary file and has `move` put it in place.

        It returns False if `move` finds the name taken.
        """
        path = self._path(key)
        parent = os.path.dirname(path)
        temporary_folder = self._path(self._temporary) if self._temporary else parent
        temporary = os.path.join(temporary_folder, f".{uuid.uuid4().hex}.tmp")
        try:
            if not self._temporary:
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
            raise unwritable(path, error) from None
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
        return self._listed(prefix, _files(self._path(prefix), as_prefix(prefix)))

    def keys(self, prefix: str = "", skip: Callable[[str], bool] = skip_none) -> Iterator[str]:
        return self._listed(prefix, _leaves(self._path(prefix), as_prefix(prefix), skip))

    def _listed(self, prefix: str, found: Iterator[T]) -> Iterator[T]:
        place = self.location / prefix
        while batch := faults.attempt(place, lambda: list(itertools.islice(found, BATCH))):
            yield from batch

    @interceptable
    def delete(self, key: str) -> None:
        def unlink() -> None:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._path(key))

        faults.attempt(self.location / key, unlink)

    @interceptable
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
    """Tries to lock the folder itself, so that the lock ends if the process is killed.

    It gives False if another process has the lock, and the scope that `marks.lock` takes.
    """
    scope = None
    with contextlib.ExitStack() as held:
        try:
            held.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A fork may have a copy of it.
            # The last holder may have exchanged the folder for another.
            free = os.path.samestat(os.fstat(descriptor), os.stat(path))
            mount = machine.boot_id(), os.fstat(descriptor).st_dev
            own = machine.filesystem_type(path) in machine.OWN_DISKS
            scope = "disk" if own else digest(*mount)[:12]
        except BlockingIOError:
            free = False
        except OSError:  # There is no folder, or its filesystem locks none.
            free = True
        yield free, scope


def unwritable(path: str, error: OSError) -> StorageCheckFailed:
    """Returns the error for a write to a disk that has failed."""
    full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    remedy = "Free some space" if full else "Check that all workers can write there"
    return StorageCheckFailed(
        f"{path} cannot be written on worker {machine.host()} ({error.strerror}).\n"
        f"{remedy}, or choose another place."
    )


def _files(path: str, prefix: str) -> Iterator[tuple[str, Entry]]:
    """Yields the files below a path with their sizes, without following links to folders."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(path) as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                if not entry.is_dir():
                    yield prefix + entry.name, Entry(entry.stat().st_size)
                elif not entry.is_symlink():
                    yield from _files(entry.path, f"{prefix}{entry.name}/")


def _leaves(path: str, prefix: str, skip: Callable[[str], bool] = skip_none) -> Iterator[str]:
    """Yields the keys of all below a path that is no folder, links included."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(path) as entries:
        for entry in (entry for entry in entries if not skip(entry.name)):
            if entry.is_dir(follow_symlinks=False):
                yield from _leaves(entry.path, f"{prefix}{entry.name}/")
            else:
                yield prefix + entry.name


def _move_if_absent(temporary: str, path: str) -> None:
    """Gives the file that path, or raises `FileExistsError` if the path is taken."""
    try:
        os.link(temporary, path)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        # No hard links here, so take the name first and fill it after.
        open(path, "xb").close()
        os.replace(temporary, path)
