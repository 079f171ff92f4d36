"""Overwriting and deleting, so that a request which arrives late cannot harm a later job's store.

A bucket has no locks, and a precondition alone is not enough: it also holds if the later job has
not touched the object yet, or, in S3, has written the same bytes. So a change takes three steps.
Its bytes are put in a waiting folder, the job checks that it may still act, and the service copies
them into place if the object is still the version that was seen. A job that takes the target over
first empties the waiting folder, after which no earlier job's copy can succeed.

A deletion first overwrites the object in that way, with bytes that no store holds. It then deletes
just that version.

On a disk, the folder's lock and the job's own folder for new files do the same work. Storage
that can do only a part of this, or none, makes a later job wait: see `storage/marks.py`.
"""

import contextlib
import functools
import itertools
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from beam_io.errors import DamagedStore
from beam_io.storage.conditional import InBucket, conditional
from beam_io.storage.faults import Fault
from beam_io.storage.folder import Folder, each

T = TypeVar("T")
WORK = ".beam_io"
"""The folder in a target for all that is no part of the store. The commit removes it."""
WAITING = f"{WORK}/waiting"
_PLACEHOLDER = b"beam_io is replacing or deleting this object. "
_TRIES = 5
_BATCH = 1000
_THREADS = 64


def has_preconditions(folder: Folder) -> bool:
    return isinstance(conditional(folder), InBucket)


def stop_earlier_changes(folder: Folder) -> None:
    """No change that passed its check before now takes effect later. Its job may check again."""
    if has_preconditions(folder):
        each(folder, folder.delete, folder.entries(WAITING))


def placeholder() -> bytes:
    """Bytes that no reader takes for metadata, and whose ETag no other object has."""
    return _PLACEHOLDER + uuid.uuid4().hex.encode()


def is_placeholder(data: bytes | None) -> bool:
    return data is not None and data.startswith(_PLACEHOLDER)


def _batches(keys: Iterable[str]) -> Iterator[list[str]]:
    remaining = iter(keys)
    return iter(lambda: list(itertools.islice(remaining, _BATCH)), [])


class Fence:
    """Changes a folder for as long as `check` does not raise."""

    def __init__(self, folder: Folder, check: Callable[[], None]) -> None:
        self.folder, self.check, self._objects = folder, check, conditional(folder)

    def put(self, key: str, data: bytes) -> None:
        """Creates or overwrites the object, and reads it back."""
        for _ in range(_TRIES if isinstance(self._objects, InBucket) else 1):
            self._put_once(key, data)
            if self.folder.get(key) == data:
                return
        self.check()
        raise not_kept(self.folder, key)

    def _put_once(self, key: str, data: bytes) -> None:
        if not isinstance(objects := self._objects, InBucket):
            self.check()
            self.folder.put(key, data)
            return
        version = objects.version(key)
        with self._put_aside_and_check(data) as source:
            _copy_or(
                lambda: objects.copy(source, key, version), lambda: objects.put(key, data, version)
            )

    def delete(self, keys: Iterable[str]) -> None:
        """For objects that a later store may have too, even with the same bytes."""
        for batch in _batches(keys):
            if isinstance(self._objects, InBucket):
                self._delete_from_bucket(self._objects, batch)
            else:
                self.check()
                each(self.folder, self.folder.delete, batch, _THREADS)

    def _delete_from_bucket(self, objects: InBucket, keys: list[str]) -> None:
        def delete(source: str, found: tuple[str, str]) -> bool:
            key, version = found
            doomed = _copy_or(lambda: objects.copy(source, key, version), lambda: version)
            return doomed is not None and objects.delete(key, doomed)

        for _ in range(_TRIES):
            versions = each(self.folder, objects.version, keys, _THREADS)
            if not (there := [(k, v) for k, v in zip(keys, versions, strict=True) if v]):
                return
            with self._put_aside_and_check(placeholder()) as source:
                done = each(self.folder, functools.partial(delete, source), there, _THREADS)
            if not (keys := [key for (key, _), gone in zip(there, done, strict=True) if not gone]):
                return
        raise not_kept(self.folder, f"the deletion of {keys[0]}")

    def delete_unique(self, key: str) -> None:
        """For an object whose bytes name their job, so that its version tells it from others."""
        if (version := self._objects.version(key)) is not None:
            self.check()
            self._objects.delete(key, version)

    def clear_work(self, keep: Callable[[str], bool]) -> None:
        """Deletes the entries of the work folder that are not kept. No later job needs them."""
        folder = self.folder
        names = [f"{WORK}/{name}" for name in folder.names(WORK)]
        for name in sorted(itertools.filterfalse(keep, names)):
            if has_preconditions(folder):
                # Only what was there before the check, since a later job may be writing by now.
                for batch in _batches(itertools.chain(folder.keys(name), [name])):
                    self.check()
                    each(folder, folder.delete, batch, _THREADS)
            else:
                self.check()
                folder.delete_tree(name)

    @contextlib.contextmanager
    def _put_aside_and_check(self, data: bytes) -> Iterator[str]:
        self.folder.put(key := f"{WAITING}/{uuid.uuid4().hex}", data)
        try:
            self.check()
            yield key
        finally:
            self.folder.delete(key)


def _copy_or(copy: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """Where a bucket refuses to copy, the precondition and the job's mark protect the object."""
    try:
        return copy()
    except Fault as fault:
        if fault.kind == "unavailable":
            raise
    return otherwise()


def not_kept(folder: Folder, what: str) -> DamagedStore:
    return DamagedStore(
        f"{folder.location.name} accepted {what} but did not keep it.\n"
        'Check the storage, and run the job again with if_exists="resume".'
    )
