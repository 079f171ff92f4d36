"""Puts a worker's storage calls before its faults: system calls, bucket requests and downloads.

The hooks lie below the product's own retries and checks. Other threads pass straight through.
"""

import builtins
import contextlib
import errno
import fcntl
import functools
import io
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal
from unittest import mock

from beam_io.hdf5 import files
from beam_io.limits import LIMITS
from beam_io.storage import atomic_swap, buckets, checks, durability, http, machine
from beam_io.targets import metadata, version_check
from beam_io.targets.zarr import fence
from tests.faults import repository
from tests.faults.workers import Deferred, current

Place = Literal["target", "bucket", "staging", "source", "download"]
Effect = Literal["read", "allocate", "publish", "change"]
"""`allocate` needs room on a disk, and `publish` gives an object its bytes."""


@dataclass(frozen=True)
class Call:
    place: Place
    effect: Effect
    name: str
    path: str
    make: Callable[[], object]

    @property
    def lasting(self):
        """Whether it is a bucket request about an object whose name a later job may use."""
        unique = (checks.PROBE_PREFIX, fence.WAITING, "/next-", "/receipts-", "/nodes/")
        return self.place == "bucket" and not any(name in self.path for name in unique)


_SYSTEM: dict[str, Effect] = {
    "stat": "read",
    "listdir": "read",
    "scandir": "read",
    "mkdir": "allocate",
    "link": "publish",
    "replace": "publish",
    "rename": "publish",
    "unlink": "change",
    "remove": "change",
    "rmdir": "change",
}
_REQUESTS: dict[str, Effect] = {"pipe_file": "publish", "cp_file": "publish", "rm_file": "change"}
_REQUESTS |= {"copy": "publish", "delete": "change"}
_CONDITIONAL = {"POST": "copy", "DELETE": "delete"}


def _on_disk(root, real, name, effect_of):
    places = {"out": "target", "staging": "staging", "in": "source"}

    def hooked(*args, **kwargs):
        if (worker := current()) is None or not args or isinstance(args[0], int):
            return real(*args, **kwargs)
        effect = effect_of(*args, **kwargs)
        path = os.fsdecode(args[1] if effect == "publish" else args[0])
        if kwargs.get("dir_fd") is not None:  # Only shutil.rmtree, in the target or its scratch.
            path = f"{root}/out/.../{path}"
        place = path.startswith(root) and places.get(path[len(root) + 1 :].partition("/")[0])
        if not place or (name == "stat" and place != "source"):
            return real(*args, **kwargs)
        if effect == "publish" and os.path.isdir(args[0]):
            effect = "change"
        elif name == "mkdir" and os.path.isdir(path):
            effect = "read"
        make = functools.partial(real, *args, **kwargs)
        return worker.world.faults.call(Call(place, effect, name, path[len(root) + 1 :], make))

    return hooked


def _opening(_, mode="r", *args, **kwargs):
    writes = mode & os.O_CREAT if isinstance(mode, int) else set(mode) & set("wxa")
    return "allocate" if writes else "read"


class _Filesystem:
    def __init__(self, real):
        self._real = real

    def __getattr__(self, name):
        def request(*args, **kwargs):
            make, what = functools.partial(method, *args, **kwargs), name
            path = kwargs.get("prefix") or args[name == "cp_file"]
            if name == "call" and len(args) > 3:
                what, path = _CONDITIONAL.get(args[0], "stat"), "/".join(args[-2:])
            if generation := kwargs.get("ifGenerationMatch"):
                make = functools.partial(self._if_generation, generation, args[-2:], make)
            effect = _REQUESTS.get(what, "read")
            return current().world.faults.call(Call("bucket", effect, what, path, make))

        method = getattr(self._real, name)
        return request if callable(method) else method

    def _if_generation(self, generation, bucket_and_name, make):
        """GCS checks that on a copy and a deletion too, and fake-gcs-server does not."""
        try:
            found = self._real.call("GET", "b/{}/o/{}", *bucket_and_name, json_out=True)
        except FileNotFoundError:
            found = {"generation": "0"}
        if found["generation"] != generation:
            raise FileExistsError(bucket_and_name)
        return make()


def _for_workers(owner, name):
    """Decorates a replacement, whose first argument is the real function."""

    def patch(replacement):
        real = getattr(owner, name)

        def either(*args, **kwargs):
            return replacement(real, *args, **kwargs) if current() else real(*args, **kwargs)

        return mock.patch.object(owner, name, either)

    return patch


def _reading(place, name):
    def read(real, owner, *args):
        make = functools.partial(real, owner, *args)
        return current().world.faults.call(Call(place, "read", name, "", make))

    return read


def _exchange(real, first, second):
    """Exchanges two folders, but fails in the half of the schedules whose system cannot."""
    if not current().world.exchanges:
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    make = functools.partial(real, first, second)
    return current().world.faults.call(Call("target", "change", "exchange", second.name, make))


def _rename(real, folder, path):
    make = functools.partial(real, folder, path)
    name = os.path.basename(path)
    return current().world.faults.call(Call("target", "change", "rename", name, make))


def _submit(_, pool, work, *args):
    vars(pool).setdefault("deferred", []).append(future := Deferred(lambda: work(*args)))
    return future


def _shutdown(_, pool, wait=True, cancel_futures=False):
    for future in vars(pool).pop("deferred", []):
        future.cancel() if cancel_futures else future.run()


def _flock(real, file, mode):
    """Waiting for a lock gives up the turn, since its holder needs one to release it."""
    while not mode & (fcntl.LOCK_NB | fcntl.LOCK_UN):
        with contextlib.suppress(BlockingIOError):
            return real(file, mode | fcntl.LOCK_NB)
        current().world.pass_turn()
    return real(file, mode)


def _remembering(real):
    known = {}

    def documents(codec, groups, arrays):
        arguments = codec, groups, list(arrays)
        if (key := repr(arguments)) not in known:
            known[key] = real(*arguments)
        return tuple(map(dict, known[key]))

    return documents


@contextlib.contextmanager
def installed(root, target):
    """Installs the hooks.

    A job's sources, staging and target must be in `in`, `staging` and `out` under `root`.
    """
    root, real_fs = str(root), buckets.Bucket.fs.fget
    patches = [
        *(
            mock.patch.object(
                os, name, _on_disk(root, getattr(os, name), name, lambda *_, e=e, **__: e)
            )
            for name, e in _SYSTEM.items()
        ),
        *(
            mock.patch.object(owner, "open", _on_disk(root, owner.open, "open", _opening))
            for owner in (builtins, io, os)
        ),
        mock.patch.object(
            buckets.Bucket,
            "fs",
            property(lambda b: _Filesystem(real_fs(b)) if current() else real_fs(b)),
        ),
        _for_workers(http.HTTP, "read")(_reading("download", "GET")),
        _for_workers(files.File, "read")(_reading("source", "read")),
        _for_workers(files.File, "dataset")(_reading("source", "read")),
        _for_workers(ThreadPoolExecutor, "submit")(_submit),
        _for_workers(ThreadPoolExecutor, "shutdown")(_shutdown),
        _for_workers(atomic_swap, "swap_folders")(_exchange),
        _for_workers(atomic_swap, "rename_if_absent")(_rename),
        _for_workers(fcntl, "flock")(_flock),
        _for_workers(time, "sleep")(lambda _, seconds: current().world.pass_turn()),
        *repository.patches(target, _for_workers, Call),
        # Processes die here, not machines. And a seed must give the same plan on any machine.
        mock.patch.object(durability, "sync_tree", lambda *_: None),
        mock.patch.object(durability, "sync_written", lambda *_: None),
        mock.patch.object(durability, "flush", lambda path: None),
        mock.patch.object(machine, "cores", lambda: 2),
        mock.patch.object(machine, "memory_limit", lambda: 2**33),
        mock.patch.object(machine, "filesystem_type", lambda path: "ext4"),
        # So that a few hundred bytes take two passes.
        LIMITS.using(direct_bytes=64, slab_bytes=64, tile_bytes=64),
        # These depend on their arguments alone.
        mock.patch.object(version_check, "version", functools.cache(version_check.version)),
        mock.patch.object(metadata, "documents", _remembering(metadata.documents)),
        mock.patch.dict(os.environ),
    ]
    with contextlib.ExitStack() as undo:
        for patch in patches:
            undo.enter_context(patch)
        yield
