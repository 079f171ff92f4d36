"""Flushes what was written to a local disk, so that it outlasts a power cut."""

import ctypes
import errno
import itertools
import os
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


def sync_tree(root: str) -> None:
    """Flushes all that lies under a folder.

    A few files are flushed one by one, since syncing the whole filesystem would also write out
    scratch and staged copies.
    """
    os.stat(root)
    inside = (os.path.join(at, name) for at, _, files in os.walk(root) for name in (*files, ""))
    if len(paths := list(itertools.islice(inside, LIMITS.flushed_files))) < LIMITS.flushed_files:
        paths.append(os.path.dirname(root))
        threads = min(-(-len(paths) // _FILES_PER_THREAD), 16)
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(_flush_all, (paths[at::threads] for at in range(threads))))
    else:
        sync_filesystem(root)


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
