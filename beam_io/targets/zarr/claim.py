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
ROOT_KEYS = (".zmetadata", ".zgroup", ".zarray", "zarr.json")
"""What makes a folder a store, in the order of writing."""


@dataclass(frozen=True)
class Claim:
    job: str
    fingerprint: str
    ready: bool
    """No other job's chunks are in the way, so what is written here can be resumed."""
    replaces: bool = False
    """The target holds a store, which stays until this job's is whole."""
    origin: str = ""
    """Differs for each job that starts afresh. A job that resumes another keeps it."""
    begun: bool = True
    """The job has finished taking the target over, so its tasks may write."""
    version: int = VERSION

    @property
    def work(self) -> str:
        """Names the job's folders. Late requests of a job that it does not resume miss them."""
        return self.fingerprint + self.origin

    @property
    def prefix(self) -> str:
        return prefix(self.work, self.replaces)

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()


def read(folder: Folder) -> Claim | None:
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
    """Writes the new claim only in the place of the old one. True if it is then there."""
    objects = conditional(folder)
    version = None if old is None else objects.version(KEY)
    if old is None or (version is not None and read(folder) == old):
        if new is None:
            objects.delete(KEY, version or "")
        elif new != old:
            objects.put(KEY, new.to_bytes(), version)
    return read(folder) == new


def while_it_is(folder: Folder, expected: Claim | None) -> Fence:
    """For changes that are right only until the claim changes in any way."""

    def check() -> None:
        if read(folder) != expected:
            raise unfinished(folder.location.name)

    return Fence(folder, check)


def has_published(location: Location, job: str) -> bool:
    with contextlib.suppress(DamagedStore, TargetConflict):  # Those are not this job's stores.
        stored = Published.open(folder := open_folder(location))
        # A Zarr 2 root is two objects, and an earlier try may have written only the first.
        return stored is not None and stored.version == job and holds_store(folder)
    return False


def holds_store(folder: Folder) -> bool:
    """Whether Zarr opens it, whoever wrote it."""
    return any(_is_zarr(folder.get(key)) for key in ROOT_KEYS)


def _is_zarr(document: bytes | None) -> bool:
    try:
        return "zarr_format" in json.loads(document or b"")
    except (ValueError, TypeError):
        return False


def prefix(work: str, replaces: bool) -> str:
    """Where in the target a job writes its store."""
    return f"{NEXT}{work}/" if replaces else ""


def receipts(work: str) -> str:
    return f"{WORK}/receipts-{work}"


def temporary_folder(job: str) -> str:
    return f"{WORK}/writing-{job}"


class ClaimedFolder:
    """The target as one job writes it."""

    def __init__(self, location: Location, job: str, durable: bool = False) -> None:
        self.folder, self.job = open_folder(location, temporary_folder(job), durable), job
        self.fence = Fence(self.folder, self.check)

    def check(self) -> None:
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
        """A chunk or a receipt, in one request unless the key is taken.

        If that request arrives late, it finds the key taken or outside every array of a later
        store, since a store has all its chunks.
        """
        try:
            if not (self.folder.create(key, data) or self.folder.get(key) == data):
                self.fence.put(key, data)
        except StorageCheckFailed:
            self.check()
            raise

    def publish(self, key: str, data: bytes) -> None:
        """Metadata, which is read back. It must not arrive late even where its key is free."""
        if fence.has_preconditions(self.folder):
            if self.folder.get(key) != data:
                self.fence.put(key, data)
            return
        self.write(key, data)
        if self.folder.get(key) != data:
            self.check()
            raise fence.not_kept(self.folder, key)

    def before_publishing(self, job: str) -> Fence:
        """For changes that would spoil that job's store, once another try has published it."""

        def check() -> None:
            self.check()
            if has_published(self.folder.location, job):
                raise TargetConflict(f"Another try has committed {self.folder.location.name}.")

        return Fence(self.folder, check)
