"""A folder of copies that all processes on a machine share.

A copy is written as `KEY.part` under an exclusive lock, and renamed to `KEY` once whole. Readers
hold a shared lock on it, which keeps eviction away. The kernel drops a dead process's locks, so
nothing needs cleaning up for the next process to carry on. `KEY.sum` holds the copy's digest.
"""

import atexit
import contextlib
import errno
import fcntl
import functools
import os
import shutil
import stat
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import xxhash

from beam_io.errors import StorageCheckFailed
from beam_io.storage import machine
from beam_io.storage.source import Staging
from beam_io.text import MiB, format_size

FORMAT = "v1"
_GROWTH = 16 * MiB
_WAIT_SECONDS = 900
_MORE_DISK = "Give workers more disk (Dataflow: --disk_size_gb) or set staging_dir."
_held = threading.local()


@dataclass(frozen=True)
class Copy:
    """A whole, verified file in the staging folder."""

    path: str
    size: int
    digest: str


class NewCopy:
    """A copy that is being written. It reserves its room in the folder as it grows."""

    def __init__(self, file: BinaryIO, reserve: Callable[[int, int], None]) -> None:
        self._file, self._reserve = file, reserve
        self._room = self.size = 0
        self._hash = xxhash.xxh3_64()
        self._hashed = 0  # The bytes in the hash, or -1 once a write was out of order.

    def expect(self, size: int) -> None:
        """Reserves room for `size` bytes in all."""
        if size > self._room:
            self._reserve(self._room, size)
            self._room = size

    def write(self, data: bytes, offset: int | None = None) -> None:
        offset = self.size if offset is None else offset
        end = offset + len(data)
        if end > self._room:
            self.expect(end + min(end // 8, _GROWTH))
        self._file.seek(offset)
        self._file.write(data)
        if offset == self._hashed:
            self._hash.update(data)
        self._hashed = end if offset == self._hashed else -1
        self.size = max(self.size, end)

    def read(self, offset: int, count: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(count)

    def restart(self) -> None:
        self.size = self._hashed = 0
        self._hash.reset()

    def digest(self) -> str:
        """Returns the finished file's digest. One that was written in order is not read again."""
        return self._hash.hexdigest() if self._hashed == self.size else file_digest(self._file)


class StagingArea:
    """One process's handle on a staging folder.

    The folder's file `usage` counts the bytes in it, and its lock guards reserving and evicting.
    """

    def __init__(self, folder: Path, limit: int | None) -> None:
        self.folder, self._limit = folder, limit
        self._in_memory = machine.is_in_memory(str(folder))
        self._sound: dict[str, tuple[tuple[int, ...], str]] = {}
        self._spared = ""

    def has(self, key: str) -> bool:
        return (self.folder / key).exists()

    def capacity(self) -> int:
        """Returns the bytes that may be staged, which without a limit is half the room."""
        return self._limit or (self._free() + self._usage()) // 2

    def check_room(self, name: str, size: int) -> None:
        """Refuses a file that would not fit even if every other copy were evicted."""
        self._check_limit(name, size)
        if size > (room := self._free() + self._usage()):
            raise self._no_room(name, size, room)

    @contextlib.contextmanager
    def hold(self, key: str, name: str, produce: Callable[[NewCopy], None]) -> Iterator[Copy]:
        """Gives a sound copy, which stays until the context ends. `produce` makes it if needed."""
        path = self.folder / key
        while True:
            with _locked(path, fcntl.LOCK_SH) as file:
                if file is not None and (copy := self._verified(path, file)):
                    _held.count = getattr(_held, "count", 0) + 1
                    try:
                        yield copy
                    finally:
                        _held.count -= 1
                    return
                damaged = os.fstat(file.fileno()).st_ino if file else None
            try:
                self._create(path, name, produce, damaged)
            except OSError as error:
                full = error.errno in (errno.ENOSPC, errno.EDQUOT)
                problem = "is full" if full else f"cannot be written ({error.strerror})"
                raise self._failure(f"{problem}, so {name} was not staged") from None

    def spare(self, path: str) -> None:
        """Lets this process evict one copy only if it must: an archive that it returns to."""
        self._spared = path

    def discard(self, key: str) -> None:
        (self.folder / key).unlink(missing_ok=True)

    def discard_if_idle(self, key: str) -> None:
        with _locked(self.folder / key, fcntl.LOCK_EX | fcntl.LOCK_NB) as idle:
            if idle is not None:
                self.discard(key)

    def clear(self) -> None:
        """Removes every copy that is not in use."""
        with _locked(self.folder / "usage", fcntl.LOCK_EX, create=True) as usage_file:
            assert usage_file is not None
            _record(usage_file, self._evict(down_to=0))

    def _verified(self, path: Path, file: BinaryIO) -> Copy | None:
        """Returns the copy if it matches its digest.

        Each process hashes a copy once, and again if it is touched.
        """
        info = os.fstat(file.fileno())
        identity, digest = self._sound.get(path.name, ((), ""))
        if identity != _identity(info):
            digest = file_digest(file)
            try:
                if path.with_suffix(".sum").read_bytes() != digest.encode():
                    return None
            except FileNotFoundError:
                return None
            self._sound[path.name] = _identity(info), digest
        return Copy(str(path), info.st_size, digest)

    def _create(
        self, path: Path, name: str, produce: Callable[[NewCopy], None], damaged: int | None
    ) -> None:
        """Makes the copy, unless another process has. `damaged` is the inode of one to replace."""
        part = path.with_suffix(".part")
        with _locked(part, fcntl.LOCK_EX, create=True) as file:
            assert file is not None
            try:
                with contextlib.suppress(FileNotFoundError):
                    if path.stat().st_ino != damaged or self._is_sound(path):
                        part.unlink()  # Another process made it while this one waited.
                        return
                    path.unlink()
                file.truncate(0)
                copy = NewCopy(file, functools.partial(self._reserve, file, name))
                produce(copy)
                file.truncate(copy.size)
                file.flush()
                digest = copy.digest()
                path.with_suffix(".sum").write_text(digest)
            except BaseException:
                part.unlink(missing_ok=True)
                raise
            part.rename(path)
            self._sound[path.name] = _identity(os.fstat(file.fileno())), digest

    def _is_sound(self, path: Path) -> bool:
        """Checks the copy again, since a fresh one may reuse the inode of a damaged one."""
        with path.open("rb") as file:
            return self._verified(path, file) is not None

    def _reserve(self, file: BinaryIO, name: str, have: int, size: int) -> None:
        """Grows the file to `size`, and evicts idle copies or waits for busy ones as needed."""
        self._check_limit(name, size)
        more = size - have
        # A thread that holds a copy may be what another waits for, so it gives up sooner.
        deadline = time.monotonic() + (10 if getattr(_held, "count", 0) else _WAIT_SECONDS)
        while True:
            with _locked(self.folder / "usage", fcntl.LOCK_EX, create=True) as usage_file:
                assert usage_file is not None
                # The count only overestimates. Eviction counts the files and corrects it.
                used, capacity = self._usage(), self.capacity()
                if used + more > capacity or more > self._free():
                    room = self._free() + used
                    used = self._evict(min(capacity, room) * 4 // 5 - more, self._spared)
                    if used + more > min(self._limit or room, room):
                        used = self._evict(down_to=0)
                free = self._free()
                fits = more <= free and used + more <= (self._limit or used + more)
                _record(usage_file, used + more * fits)
                if fits:
                    _allocate(file, size)
                    return
            if size > free + used or used <= have or time.monotonic() > deadline:
                break
            time.sleep(0.05)
        if more <= free:
            problem = f"has {format_size(used)} in use, and {name} needs {format_size(size)}"
            raise self._failure(problem, "Raise staging_limit, or run fewer workers per machine.")
        raise self._no_room(name, size, free + have)

    def _check_limit(self, name: str, size: int) -> None:
        if self._limit and size > self._limit:
            raise StorageCheckFailed(
                f"{name} needs {format_size(size)} of staging space, and staging_limit is "
                f"{format_size(self._limit)}.\nRaise staging_limit."
            )

    def _no_room(self, name: str, size: int, free: int) -> StorageCheckFailed:
        where = " (it is a tmpfs, so its files count as memory)" if self._in_memory else ""
        return self._failure(
            f"has {format_size(free)} free{where}, and {name} needs {format_size(size)}"
        )

    def _evict(self, down_to: int, spared: str = "") -> int:
        """Removes idle copies, oldest first, and returns the bytes that remain."""
        entries = []
        for path in self.folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                if path.suffix != ".sum" and path.name != "usage":
                    info = path.stat()
                    entries.append((path.suffix != ".part", info.st_mtime_ns, info.st_size, path))
        used = sum(size for _, _, size, _ in entries)
        for whole, _, size, path in sorted(entries):
            if whole and used <= down_to:
                break
            if str(path) == spared:
                continue
            with _locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB) as idle:
                if idle is not None:
                    if whole:
                        path.with_suffix(".sum").unlink(missing_ok=True)
                    path.unlink(missing_ok=True)
                    used -= size
        return used

    def _usage(self) -> int:
        with contextlib.suppress(OSError, ValueError):
            return int((self.folder / "usage").read_bytes())
        return 0

    def _free(self) -> int:
        return machine.free_space(str(self.folder), self._in_memory)

    def _failure(self, problem: str, remedy: str = _MORE_DISK) -> StorageCheckFailed:
        return StorageCheckFailed(f"{self.folder} on worker {machine.host()} {problem}.\n{remedy}")


@contextlib.contextmanager
def _locked(path: Path, mode: int, create: bool = False) -> Iterator[BinaryIO | None]:
    """Locks the file now at `path`. It gives None if there is none, or it is busy under LOCK_NB."""
    while True:
        try:
            descriptor = os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o600)
        except FileNotFoundError:
            if create:
                raise
            break
        with open(descriptor, "r+b") as file:
            try:
                fcntl.flock(file, mode)
                current = path.stat().st_ino == os.fstat(descriptor).st_ino
            except BlockingIOError:
                break
            except FileNotFoundError:
                current = False
            if current:
                yield file
                return
    yield None


def _identity(info: os.stat_result) -> tuple[int, ...]:
    return info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns


def file_digest(file: BinaryIO) -> str:
    file.seek(0)
    state = xxhash.xxh3_64()
    while block := file.read(MiB):
        state.update(block)
    return state.hexdigest()


def _record(usage_file: BinaryIO, used: int) -> None:
    usage_file.seek(0)
    usage_file.write(b"%20d" % used)
    usage_file.flush()


def _allocate(file: BinaryIO, size: int) -> None:
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(file.fileno(), 0, size)
    else:
        file.truncate(size)


_areas: dict[tuple[Path, int | None], StagingArea] = {}
_temporary: dict[Path, contextlib.ExitStack] = {}
_opening = threading.Lock()


def area(staging: Staging) -> StagingArea:
    """Returns this machine's staging area for these settings, which is made on first use."""
    root = Path(staging.folder or tempfile.gettempdir(), f"beam-io-{os.getuid()}")
    with _opening:
        known = _areas.get((root, staging.limit))
        joined = staging.folder is not None or root in _temporary
        if known is None or not joined or not known.folder.is_dir():
            try:
                _make_private(root)
                if not joined:
                    _join_temporary(root)
                (root / FORMAT).mkdir(exist_ok=True)
                tempfile.TemporaryFile(dir=root / FORMAT).close()
            except OSError as error:
                raise StorageCheckFailed(
                    f"{root} on worker {machine.host()} cannot be written ({error.strerror}).\n"
                    "Set staging_dir to a folder that the workers can write."
                ) from None
            known = _areas[root, staging.limit] = StagingArea(root / FORMAT, staging.limit)
        return known


def clear_temporary() -> None:
    """Drops idle copies from the default folder, for processes that outlive their job."""
    for (root, _), known in list(_areas.items()):
        if root in _temporary and known.folder.is_dir():
            known.clear()


def _make_private(root: Path) -> None:
    """Makes a folder that only this user can enter, and refuses one that another has put there."""
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    info = root.lstat()
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid():
        raise PermissionError(errno.EPERM, "it is a link, or belongs to another user")
    if info.st_mode & 0o077:
        root.chmod(0o700)


def _join_temporary(root: Path) -> None:
    """Takes a shared lock on the default folder, so that no other process removes it."""
    users = contextlib.ExitStack()
    while True:
        with contextlib.suppress(FileNotFoundError):
            users.enter_context(_locked(root / "users", fcntl.LOCK_SH, create=True))
            break
        _make_private(root)
    _temporary[root] = users


@atexit.register
def leave_temporary() -> None:
    """Gives up the default folder, and removes it if no other process is using it."""
    with _opening:
        while _temporary:
            root, users = _temporary.popitem()
            users.close()
            with _locked(root / "users", fcntl.LOCK_EX | fcntl.LOCK_NB) as last:
                if last is not None:
                    shutil.rmtree(root, ignore_errors=True)
