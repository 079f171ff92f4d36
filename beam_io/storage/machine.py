"""The limits of the machine that this process runs on, containers included."""

import contextlib
import functools
import math
import os
import shutil
import socket
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from beam_io.text import GiB

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
OWN_DISKS = {"ext2", "ext3", "ext4", "xfs", "btrfs", "zfs", "overlay", "tmpfs", "apfs", "hfs"}
"""The types of filesystem that only one machine mounts."""


def host() -> str:
    return socket.gethostname()


def boot_id() -> str:
    """Returns an identifier that is the same for all processes and containers under one kernel."""
    return _read(Path("/proc/sys/kernel/random/boot_id")) or host()


def cores() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return _cores(usable or 1, OWN_CGROUPS, int(time.monotonic()))


@functools.lru_cache(maxsize=1)
def _cores(usable: int, _cgroups_file: Path, _second: int) -> int:
    """Reads the quota once a second, since a job with many stores asks for each of them."""
    limits = [usable]
    for folder in _cgroups("cpu"):
        quota, _, period = _read(folder / "cpu.max").partition(" ")
        quota = quota or _read(folder / "cpu.cfs_quota_us")
        period = period or _read(folder / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def memory_limit() -> int:
    return _memory_limit(OWN_CGROUPS, int(time.monotonic()))


@functools.lru_cache(maxsize=1)
def _memory_limit(_cgroups_file: Path, _second: int) -> int:
    """Reads the limit once a second, since a job with many stores asks for each of them."""
    limits = [psutil.virtual_memory().total]
    for folder in _cgroups("memory"):
        limit = _read(folder / "memory.max") or _read(folder / "memory.limit_in_bytes")
        if limit.isdigit():
            limits.append(int(limit))
    return min(limits)


def memory_share(processes: int | None = None) -> int:
    """Returns the bytes that one worker process may use.

    Runners start one process per core, and keep about 1 GiB for themselves.
    """
    limit = memory_limit()
    return max((limit - GiB) // (processes or cores()), min(limit, GiB))


def filesystem_type(path: str) -> str:
    try:
        mounts = _mounts_with(os.stat(path).st_dev, int(time.monotonic()))
    except OSError:
        mounts = _mounts()
    real = f"{os.path.realpath(path)}/"
    return mounts.get(max(filter(real.startswith, mounts), key=len, default=""), "")


def is_own_disk(path: str) -> bool:
    """Says whether a folder, which need not exist yet, is on a disk of just this machine."""
    while not os.path.exists(path):
        path = os.path.dirname(path)
    return _type_of_folder(path, int(time.monotonic())) in OWN_DISKS


@functools.lru_cache(maxsize=256)
def _type_of_folder(path: str, _second: int) -> str:
    """Looks once a second, since a job with many stores asks for each of them."""
    return filesystem_type(path)


def _mounts() -> dict[str, str]:
    """Returns each mount's type by its folder. Of several at one place, the last hides the rest."""
    return {f"{m.mountpoint.rstrip('/')}/": m.fstype for m in psutil.disk_partitions(all=True)}


@functools.lru_cache(maxsize=1)
def _mounts_with(_device: int, _second: int) -> dict[str, str]:
    """Reads the mounts once a second, and again for another device, which may be new."""
    return _mounts()


def is_in_memory(path: str) -> bool:
    return filesystem_type(path) in ("tmpfs", "ramfs")


def free_space(path: str, in_memory: bool) -> int:
    """Returns the bytes that can still be written. A tmpfs may take half the memory limit."""
    usage = shutil.disk_usage(path)
    if not in_memory:
        return usage.free
    spare = min(psutil.virtual_memory().available, memory_limit() // 2 - usage.used)
    return max(min(usage.free, spare), 0)


def _cgroups(controller: str) -> Iterator[Path]:
    """Yields the folders of this process's cgroup and its ancestors, in version 1 or 2."""
    for line in _read(OWN_CGROUPS).splitlines():
        _, controllers, own = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = CGROUP_ROOT / (controller if controllers else "")
            path = Path(own.lstrip("/"))
            yield from (root / ancestor for ancestor in (path, *path.parents))


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text().strip()
    return ""
