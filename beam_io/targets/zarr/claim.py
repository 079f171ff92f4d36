"""The claim: a small object in the target that names the one job allowed to write there.

A writer reads it before every task. That proves that it sees the store that was prepared, and
stops it once another job has taken the target over.
"""

import contextlib
import json
from dataclasses import asdict, dataclass

from beam_io.errors import DamagedStore, StorageCheckFailed, TargetConflict
from beam_io.storage import checks
from beam_io.storage.conditional import conditional
from beam_io.storage.folder import Folder, open_folder
from beam_io.storage.location import Location
from beam_io.targets.decision import unfinished
from beam_io.targets.stored import Published
from beam_io.targets.zarr import fence
from beam_io.targets.zarr.fence import WORK as WORK
from beam_io.targets.zarr.fence import Fence
from beam_io.targets.zarr.inventory import contents

VERSION = 4
KEY = f"{WORK}/claim.json"
SCRATCH = f"{WORK}/scratch"
NEXT = f"{WORK}/next-"
"""The start of the name of a folder in which a job builds a store that will replace the target's.
"""
ROOT_KEYS = (".zmetadata", ".zgroup", ".zarray", "zarr.json")
"""The metadata files that make a folder a Zarr store, in the order in which they are written."""


@dataclass(frozen=True)
class Claim:
    """The claim file's contents: which job may write the target, and how far it has come."""

    job: str
    fingerprint: str
    """A digest of the job's sources and options. Only a job with the same one may resume it."""
    ready: bool
    """Whether other jobs' chunks have been cleared away, so that this work can be resumed."""
    replaces: bool = False
    """Whether the target holds an old store, which stays until this job's store is complete."""
    origin: str = ""
    """A token that is new for each job that starts afresh, and is kept by one that resumes."""
    begun: bool = True
    """Whether the job has finished taking the target over, so that its tasks may write."""
    version: int = VERSION

    @property
    def work(self) -> str:
        """The suffix of the job's folders in `.beam_io/`.

        A job that starts afresh gets another suffix, so an earlier job's late writes cannot land in
        its folders.
        """
        return self.fingerprint + self.origin

    @property
    def prefix(self) -> str:
        return prefix(self.work, self.replaces)

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()


def read(folder: Folder) -> Claim | None:
    """Reads the target's claim, or returns None if there is none.

    A damaged claim is returned as that of an unknown job, whose work cannot be resumed.
    """
    if (data := folder.get(KEY)) is None:
        return None
    try:
        saved = json.loads(data)
        if saved["version"] > VERSION:
            raise TargetConflict(f"A newer beam_io is writing {folder.location.name}.\nUpgrade.")
        later = {name: saved[name] for name in ("replaces", "origin") if name in saved}
        begun = saved.get("begun", saved["ready"])
        return Claim(saved["job"], saved["fingerprint"], saved["ready"], **later, begun=begun)
    except (ValueError, KeyError, TypeError):
        return Claim("", "", ready=False)


def change(folder: Folder, old: Claim | None, new: Claim | None) -> bool:
    """Replaces the claim `old` with `new`, and says whether `new` is there afterwards.

    None stands for no claim. The change is conditional, so that of two jobs that race for a target
    only one wins. The answer comes from reading back, since another try may have made the same
    change.
    """
    objects = conditional(folder)
    version = None if old is None else objects.version(KEY)
    if old is None or (version is not None and read(folder) == old):
        if new is None:
            objects.delete(KEY, version or "")
        elif new != old:
            objects.put(KEY, new.to_bytes(), version)
    return read(folder) == new


def while_it_is(folder: Folder, expected: Claim | None) -> Fence:
    """Returns a fence that allows changes only while the claim equals `expected` in every field.

    That stops a stalled try once another job, or another try of the same job, has moved on.
    """

    def check() -> None:
        if read(folder) != expected:
            raise unfinished(folder.location.name)

    return Fence(folder, check)


def has_published(location: Location, job: str) -> bool:
    """Says whether the target holds a store that opens and that `job` committed."""
    # A damaged store, or a newer release's, is not this job's.
    with contextlib.suppress(DamagedStore, TargetConflict):
        stored = Published.open(folder := open_folder(location))
        # A Zarr 2 root is two objects, and an earlier try may have written only the first.
        return stored is not None and stored.version == job and holds_store(folder)
    return False


def holds_store(folder: Folder) -> bool:
    """Says whether the folder has valid root metadata, whichever program wrote it."""
    return any(_is_zarr(folder.get(key)) for key in ROOT_KEYS)


def _is_zarr(document: bytes | None) -> bool:
    try:
        return "zarr_format" in json.loads(document or b"")
    except (ValueError, TypeError):
        return False


def prefix(work: str, replaces: bool) -> str:
    """Returns where in the target a job writes: the top, or aside if it replaces a store."""
    return f"{NEXT}{work}/" if replaces else ""


def receipts(work: str) -> str:
    """Returns the folder for the receipts of the job whose claim has this `work`."""
    return f"{WORK}/receipts-{work}"


def temporary_folder(job: str) -> str:
    """Returns the folder in which a job writes local files before it moves them into place.

    A job that takes the target over deletes it, which makes the earlier job's writes fail.
    """
    return f"{WORK}/writing-{job}"


class ClaimedFolder:
    """The target's folder as one job writes it, so that it cannot spoil a later job's store."""

    def __init__(self, location: Location, job: str, durable: bool = False) -> None:
        self.folder, self.job = open_folder(location, temporary_folder(job), durable), job
        self.fence = Fence(self.folder, self.check)

    def check(self) -> None:
        """Raises unless the claim names this job.

        That fails if another job has taken the target over, or if this worker sees another disk
        than the one on which the job began.
        """
        location = self.folder.location
        found = read(self.folder)
        if found is None and not contents(self.folder):
            raise checks.not_shared(location, "the store that the job prepared is not there")
        if found is None or found.job != self.job:
            raise TargetConflict(
                f"{location.name} is not the store that this job prepared: another job has taken "
                "it over, or the path is not shared between workers.\n"
                "Run one job per target, in a place that every worker sees."
            )

    def write(self, key: str, data: bytes) -> None:
        """Writes a chunk or a receipt, in one request unless the key holds other bytes.

        The first request only creates, so it needs no fence. If it arrives after a later job has
        committed, the key is either taken, since a store has all its chunks, or outside every
        array. Only overwriting goes through the fence.
        """
        try:
            if not (self.folder.create(key, data) or self.folder.get(key) == data):
                self.fence.put(key, data)
        except StorageCheckFailed:
            self.check()
            raise

    def publish(self, key: str, data: bytes) -> None:
        """Writes a metadata file, and reads it back to see that the storage kept it.

        In a bucket even a new key goes through the fence. Unlike a stray chunk, metadata that
        arrives late could make a later job's unfinished store open.
        """
        if fence.has_preconditions(self.folder):
            if self.folder.get(key) != data:
                self.fence.put(key, data)
            return
        self.write(key, data)
        if self.folder.get(key) != data:
            self.check()
            raise fence.not_kept(self.folder, key)

    def before_publishing(self, job: str) -> Fence:
        """Returns a fence that allows changes only until `job` has published its store.

        It is for changes that make a store unreadable, which a stalled try must not repeat after
        another try has finished the commit.
        """

        def check() -> None:
            self.check()
            if has_published(self.folder.location, job):
                raise TargetConflict(f"Another try has committed {self.folder.location.name}.")

        return Fence(self.folder, check)
