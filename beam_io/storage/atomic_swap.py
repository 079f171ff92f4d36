"""Moves local folders in one step, so that a reader never finds a path empty or half filled."""

import ctypes
import errno
import os
from pathlib import Path

_AT_FDCWD, _RENAME_NOREPLACE, _RENAME_EXCHANGE = -100, 1, 2
_LIBC = ctypes.CDLL(None, use_errno=True)


def swap_folders(first: Path, second: Path) -> None:
    """Gives each folder the other's path, by Linux's `renameat2`.

    It raises `OSError` where the system or the filesystem cannot, and has then changed nothing.
    """
    _rename(first, second, _RENAME_EXCHANGE)


def rename_if_absent(folder: str, path: str) -> None:
    """Gives a folder that path, or raises `FileExistsError` if the path is taken."""
    try:
        _rename(folder, path, _RENAME_NOREPLACE)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EINVAL):
            raise
        # A plain rename takes the place of an empty folder, and of nothing else.
        if os.path.lexists(path):
            raise FileExistsError(path) from None
        try:
            os.rename(folder, path)
        except OSError as error:
            raise FileExistsError(path) if error.errno == errno.ENOTEMPTY else error from None


def _rename(old: str | Path, new: str | Path, how: int) -> None:
    if (renameat2 := getattr(_LIBC, "renameat2", None)) is None:
        raise OSError(errno.ENOSYS, "no renameat2")
    if renameat2(_AT_FDCWD, os.fsencode(old), _AT_FDCWD, os.fsencode(new), how):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
