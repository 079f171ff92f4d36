"""Swaps two local folders in one step, so that a reader never finds either path empty."""

import ctypes
import errno
import os
from pathlib import Path

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def swap_folders(first: Path, second: Path) -> None:
    """Gives each folder the other's path, by Linux's `renameat2`.

    It raises `OSError` where the system or the filesystem cannot, and has then changed nothing.
    """
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if renameat2 is None:
        raise OSError(errno.ENOSYS, "no renameat2")
    if renameat2(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
