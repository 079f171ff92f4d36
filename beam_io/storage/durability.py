"""Flushes what was written to a local disk, so that it outlasts a power cut."""

import ctypes
import errno
import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from beam_io.limits import LIMITS

_FILES_PER_THREAD = 16
"""Starting a thread takes longer than flushing a few small files."""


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
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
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
    syncfs = getattr(ctypes.CDLL(None, use_errno=True), "syncfs", None)
    if syncfs is None:
        os.sync()
        return
    descriptor = os.open(root, os.O_RDONLY)
    try:
        if syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    finally:
        os.close(descriptor)
