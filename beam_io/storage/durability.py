"""Flushes what was written to a local disk, so that it outlasts a power cut."""

import collections
import contextlib
import ctypes
import errno
import itertools
import os
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from beam_io.limits import LIMITS

_FILES_PER_THREAD = 16
"""Starting a thread takes longer than flushing a few small files."""
_LIBC = ctypes.CDLL(None, use_errno=True)
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)
_WAIT_WRITE_WAIT = 7
"""The flags with which `sync_file_range` waits for all of a file, and reports any failed write."""
_lock = threading.Lock()
_synced: dict[int, float] = {}
"""When this process last began a sync of a whole filesystem that then succeeded, by device."""
_flushed: collections.deque[float] = collections.deque(maxlen=64)
"""When `sync_written` last flushed folders file by file."""


def flush(path: str | os.PathLike[str]) -> None:
    """Makes a file's bytes, or a folder's names, outlast a power cut."""
    # What is gone or is another user's was not written here. Some mounts cannot sync a folder.
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except (FileNotFoundError, PermissionError):
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def sync_tree(root: str, without: str | None = None) -> None:
    """Flushes all that lies under a folder, though it may pass over the subfolder `without`.

    A few files are flushed one by one, since syncing the whole filesystem would also write out
    scratch and staged copies.
    """
    os.stat(root)
    inside = _paths_in(root, without)
    if len(paths := list(itertools.islice(inside, LIMITS.flushed_files))) < LIMITS.flushed_files:
        paths.append(os.path.dirname(root))
        threads = min(-(-len(paths) // _FILES_PER_THREAD), 16)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(_flush_all, (paths[at::threads] for at in range(threads))))
    else:
        sync_filesystem(root)


def now() -> float:
    """Reads a clock that all processes of the machine share, and that is never set back."""
    return time.monotonic()


def sync_written(root: str, keys: Iterable[str], written: float) -> None:
    """Flushes a folder, in which this machine finished writing the files `keys` at `written`.

    Where many such folders wait, one sync of their filesystem serves them all.
    """
    if _sync_shared(root, written):
        # A failed write is reported to only one sync of the filesystem, which may be another's.
        for key in keys:
            _check_written(f"{root}/{key}")
    else:
        sync_tree(root)


def _sync_shared(root: str, written: float) -> bool:
    """Says whether the filesystem was synced after `written`, and syncs it if that is worthwhile.

    That also waits for what others have written, so the first few folders are not worth it.
    """
    device = os.stat(root).st_dev
    with _lock:
        if _synced.get(device, 0) > written:
            return True
        begun, earlier = now(), sum(at > written for at in _flushed)
        if earlier >= LIMITS.flushed_folders and hasattr(_LIBC, "sync_file_range"):
            with contextlib.suppress(OSError):  # The failed write may be none of this folder's.
                sync_filesystem(root)
                _synced[device] = begun
                return True
        _flushed.append(begun)
        return False


def _check_written(path: str) -> None:
    """Raises if the disk has failed to take a file's bytes."""
    descriptor, whole = os.open(path, os.O_RDONLY), ctypes.c_int64(0)
    try:
        if _LIBC.sync_file_range(descriptor, whole, whole, _WAIT_WRITE_WAIT):
            if (code := ctypes.get_errno()) not in _UNSUPPORTED:
                raise OSError(code, os.strerror(code))
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _paths_in(root: str, without: str | None) -> Iterator[str]:
    for at, folders, files in os.walk(root):
        if at == root and without in folders:
            folders.remove(without)
        yield from (os.path.join(at, name) for name in (*files, ""))


def _flush_all(paths: list[str]) -> None:
    for path in paths:
        flush(path)


def sync_filesystem(root: str) -> None:
    """Flushes the whole filesystem that holds a folder, or all of them if there is no `syncfs`."""
    syncfs = getattr(_LIBC, "syncfs", None)
    if syncfs is None:
        os.sync()
        return
    descriptor = os.open(root, os.O_RDONLY)
    try:
        if syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    finally:
        os.close(descriptor)
