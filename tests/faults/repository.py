"""Icechunk in the campaign. Its storage calls are Rust's, so faults strike the calls into it."""

import functools
import os
from pathlib import Path
from unittest import mock

import icechunk
from zarr.buffer.cpu import buffer_prototype
from zarr.core.sync import sync

from beam_io.targets.icechunk import native_storage, repository, session
from tests.faults.judge import Wrong
from tests.faults.workers import current, outside
from tests.support import repositories


def patches(target, for_workers, call_of):
    def call(effect, name, make):
        try:
            return current().world.faults.call(call_of("target", effect, name, "icechunk", make))
        except OSError as error:
            raise icechunk.IcechunkError(str(error)) from None

    def simple(effect, name):
        return lambda real, *args, **kwargs: call(
            effect, name, functools.partial(real, *args, **kwargs)
        )

    def making_files(name, folders):
        """Icechunk names the new files, one of which may then be lost, or the disk be full."""

        def files():
            return [p for f in folders for p in sorted(Path(target, f).glob("*"), key=_size)]

        def hooked(real, *args, **kwargs):
            def make():
                before = set(outside(files))
                return real(*args, **kwargs), [p for p in outside(files) if p not in before]

            made, new = call("allocate", name, make)
            for path in new:
                if not call("publish", "keep", lambda: True):
                    outside(functools.partial(os.unlink, path))
            return made

        return hooked

    def reset_branch(real, self, branch, snapshot, from_snapshot_id):
        """On a disk it compares and then writes, and another process may come between."""
        if self.lookup_branch(branch) != from_snapshot_id:
            raise icechunk.IcechunkError("branch update conflict")
        call("publish", "reset_branch", lambda: real(self, branch, snapshot))

    def put(real, self, key, data):
        with native_storage.explained(self.location):  # As the real one does.
            making_files("set", ["chunks"])(real, self, key, data)

    own = icechunk.Repository
    return [
        for_workers(session.Session, "put")(put),
        for_workers(icechunk.Session, "flush")(making_files("flush", ["manifests", "snapshots"])),
        for_workers(own, "reset_branch")(reset_branch),
        *(
            for_workers(own, name)(simple(effect, name))
            for name, effect in {
                "create_branch": "publish",
                "delete_branch": "change",
                "lookup_branch": "read",
                "list_branches": "read",
                "writable_session": "read",
            }.items()
        ),
        # Or the tiny chunks would lie in the manifests.
        mock.patch.object(
            repository,
            "settings",
            lambda *_: icechunk.RepositoryConfig(inline_chunk_threshold_bytes=0),
        ),
    ]


def _size(path):
    return path.stat().st_size


def history(target):
    """Returns the commits on main, the latest first."""
    exists = os.path.isdir(target) and icechunk.Repository.exists(
        icechunk.local_filesystem_storage(target)
    )
    return repositories.commits(target) if exists else []


def objects(target, snapshot):
    """Returns the snapshot's objects by their Zarr keys."""
    store = repositories.store(target, snapshot)

    async def read():
        return {key: await store.get(key, buffer_prototype) async for key in store.list()}

    try:
        return {key: found.to_bytes() for key, found in sync(read()).items()}
    except icechunk.IcechunkError as error:
        raise Wrong(f"a snapshot cannot be read: {error}") from None
