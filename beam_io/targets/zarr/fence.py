"""Overwrites and deletes objects so that a request which arrives late cannot harm a later store.

A job may check that it holds the claim, stall, and have its request arrive after another job has
taken over. A bucket has no locks, and a precondition on the object's version is not enough: it also
holds if the later job has not touched the object yet, or, in S3, has written the same bytes.

So a change takes three steps. The job uploads the bytes to a waiting folder, checks that it may
still act, and has the service copy them into place if the object is still the version that it saw.
A job that takes the target over first empties the waiting folder, so every earlier job's copy fails
for lack of a source.

A deletion first overwrites the object in that way, with a placeholder that no store holds, and then
deletes just that version.

On a disk, the folder's lock and `claim.temporary_folder` give the same protection. Storage that
offers neither makes a later job wait instead: see `storage/marks.py`.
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
"""The folder in a bucket where new bytes lie until the service copies them into place."""
_PLACEHOLDER = b"beam_io is replacing or deleting this object. "
_TRIES = 5
_BATCH = 1000
_THREADS = 64


def has_preconditions(folder: Folder) -> bool:
    """Says whether the storage can make a change depend on an object's version."""
    return isinstance(conditional(folder), InBucket)


def stop_earlier_changes(folder: Folder) -> None:
    """Empties the waiting folder, so that each fenced change that is under way fails.

    A job that still passes its check simply makes its change again.
    """
    if has_preconditions(folder):
        each(folder, folder.delete, folder.entries(WAITING))


def placeholder() -> bytes:
    """Returns unique bytes that no reader takes for metadata.

    Being unique, they get an ETag that no other object has, so a deletion of that version can hit
    nothing else.
    """
    return _PLACEHOLDER + uuid.uuid4().hex.encode()


def is_placeholder(data: bytes | None) -> bool:
    return data is not None and data.startswith(_PLACEHOLDER)


def _batches(keys: Iterable[str]) -> Iterator[list[str]]:
    remaining = iter(keys)
    return iter(lambda: list(itertools.islice(remaining, _BATCH)), [])


class Fence:
    """Changes a folder's objects only while the job is allowed to.

    `check` raises once the job may no longer act. The module's docstring says how a change that
    passed the check is kept from landing much later.
    """

    def __init__(self, folder: Folder, check: Callable[[], None]) -> None:
        self.folder, self.check, self._objects = folder, check, conditional(folder)

    def put(self, key: str, data: bytes) -> None:
        """Creates or overwrites an object, and reads it back.

        In a bucket it tries several times, since another try of the same step may cancel the copy
        or change the object's version.
        """
        for _ in range(_TRIES if isinstance(self._objects, InBucket) else 1):
            self._put_once(key, data)
            if self.folder.get(key) == data:
                return
        self.check()
        raise not_kept(self.folder, key)

    def _put_once(self, key: str, data: bytes) -> None:
        """Makes one attempt to write.

        In a bucket it may have no effect, and then raises nothing.
        """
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
        """Deletes objects that a later store may have too, even with the same bytes."""
        for batch in _batches(keys):
            if isinstance(self._objects, InBucket):
                self._delete_from_bucket(self._objects, batch)
            else:
                self.check()
                each(self.folder, self.folder.delete, batch, _THREADS)

    def _delete_from_bucket(self, objects: InBucket, keys: list[str]) -> None:
        """Overwrites each object with a placeholder, and deletes the version that this made.

        A late deletion therefore cannot match a later job's object. Keys whose copy or deletion
        failed are tried again.
        """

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
        """Deletes an object whose bytes name their job, such as a manifest.

        No later job writes the same bytes, so a condition on the version is enough and no
        placeholder is needed.
        """
        if (version := self._objects.version(key)) is not None:
            self.check()
            self._objects.delete(key, version)

    def clear_work(self, keep: Callable[[str], bool]) -> None:
        """Deletes the entries of `.beam_io/` for whose path `keep` is false.

        No later job relies on these keys, so a plain deletion after the check will do.
        """
        folder = self.folder
        names = sorted(itertools.filterfalse(keep, (f"{WORK}/{n}" for n in folder.names(WORK))))
        if has_preconditions(folder):
            # Each batch is listed before the check, so it has nothing that a later job wrote.
            for batch in _batches(itertools.chain(*map(folder.keys, names), names)):
                self.check()
                each(folder, folder.delete, batch, _THREADS)
            return
        for name in names:
            self.check()
            folder.delete_tree(name)

    @contextlib.contextmanager
    def _put_aside_and_check(self, data: bytes) -> Iterator[str]:
        """Uploads the bytes to the waiting folder, runs the check, and yields their key.

        The order matters: a job that takes over after the check is sure to find the upload and
        delete it.
        """
        self.folder.put(key := f"{WAITING}/{uuid.uuid4().hex}", data)
        try:
            self.check()
            yield key
        finally:
            self.folder.delete(key)


def _copy_or(copy: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """Calls `copy`, or `otherwise` if the bucket refuses copies on the server.

    In such a bucket only the precondition and the job's marker file protect the object.
    """
    try:
        return copy()
    except Fault as fault:
        if fault.kind == "unavailable":
            raise
    return otherwise()


def not_kept(folder: Folder, what: str) -> DamagedStore:
    """Returns the error for a change that the storage acknowledged but does not show."""
    return DamagedStore(
        f"{folder.location.name} accepted {what} but did not keep it.\n"
        'Check the storage, and run the job again with if_exists="resume".'
    )
