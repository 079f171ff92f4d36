"""Checks that find a bad source or target before any bulk work."""

import collections
import contextlib
import os
import re
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from urllib.parse import urlsplit

from beam_io.errors import StorageCheckFailed, TargetConflict
from beam_io.storage import faults, machine
from beam_io.storage.backend import Pin
from beam_io.storage.bad_files import BadFile, refusal
from beam_io.storage.conditional import InBucket, conditional
from beam_io.storage.faults import Fault
from beam_io.storage.folder import Folder, open_folder
from beam_io.storage.location import Location
from beam_io.storage.marks import PROBE_PREFIX as PROBE_PREFIX
from beam_io.storage.marks import Marked
from beam_io.storage.secrets import DATA_SUFFIX
from beam_io.storage.source import Origin, Source, Staging
from beam_io.text import format_size

_THREADS = 64
_MOST_UNAVAILABLE = 32
"""After this many of a host's files are unavailable and none is found, the rest are not tried."""
_STORE_ROOTS = (
    *("zarr.json", ".zgroup", ".zarray", ".zmetadata"),
    *("repo", "refs/branch.main/ref.json"),
    *(".beam_io/claim.json", ".beam_io/repository"),
)
"""The files that make a folder a Zarr store, an Icechunk repository, or the beginnings of one."""


def pin_sources(
    locations: Sequence[Location], staging: Staging, max_concurrency: int | None = None
) -> list[Source | Fault]:
    """Pins each location, or gives the fault that prevents it. It reads no file's body."""
    unavailable: collections.Counter[str] = collections.Counter()
    answered: set[str] = set()

    def pin(location: Location) -> Source | Fault:
        host = urlsplit(location.name).netloc if location.remote else ""
        if unavailable[host] >= _MOST_UNAVAILABLE and host not in answered:
            return Fault.at(location, "unavailable", "not tried, as its host is down")
        try:
            described = faults.with_retries(location, location.backend.describe)
        except Fault as fault:
            if fault.kind != "unavailable":
                return _as_store(location, staging, max_concurrency) or fault
            unavailable[host] += 1
            return fault
        answered.add(host)
        # A folder may answer with its index page, or as an empty object.
        may_be_folder = described.is_page or (location.remote and described.pin.size == 0)
        if may_be_folder and (store := _as_store(location, staging, max_concurrency)):
            return store
        if not (found := described.pin).version:
            found = replace(found, nonce=uuid.uuid4().hex)
        checksum = found.checksum or found.of_parts
        verified_by = checksum[0] if checksum else "size" if found.size else "nothing"
        facts = found.version, found.size, verified_by, location.remote, max_concurrency
        return Source(location, found, Origin(location.name, *facts, found.stamp), staging)

    # Under a cap, the caller runs as many of these calls as it allows requests.
    if max_concurrency or not any(location.remote for location in locations):
        return list(map(pin, locations))
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(pin, locations))


def _as_store(location: Location, staging: Staging, cap: int | None) -> Source | Fault | None:
    """Returns the store at a location that is no file, or None if there is none.

    The source has no version yet. `stores.pinning` gives it one, which takes a knowledge of Zarr.
    """
    if location.remote:
        url, _, query = location.url.partition("?")
        if DATA_SUFFIX.search(url) or (query and not url.rstrip("/").endswith(".zarr")):
            return None
        # A token that signs the store's URL goes with the request for each key.
        secrets = "&".join(filter(None, (query, location.secrets)))
        location = replace(location, url=url.rstrip("/"), secrets=secrets)
    for key in _STORE_ROOTS:
        try:
            if not faults.with_retries(location, (location / key).backend.describe).is_page:
                origin = Origin(location.name, remote=location.remote, max_concurrency=cap)
                return Source(location, Pin(None, ""), origin, staging, is_store=True)
        except Fault as fault:
            if fault.kind == "unavailable":
                return fault
    return None


def raise_for(found: Sequence[Fault]) -> None:
    """Raises one error that names every bad source, if there is any."""
    if found:
        raise refusal([BadFile.of(fault, Location(fault.name)) for fault in found])


def check_writable(location: Location, role: str) -> None:
    """Writes an object, reads it back and deletes it. `role` names the place in the error."""
    if location.backend.is_web:
        raise StorageCheckFailed(
            f"The {role} {location.name} cannot be written over HTTP.\nUse a path, gs:// or s3://."
        )
    remedy = "Check that its bucket or disk exists, and that this account may do all three."
    try:
        (_probe_remote if location.remote else _probe_disk)(location)
    except OSError as error:
        detail = f"{error.filename or location.name}: {error.strerror}"
    except Fault as fault:
        detail = f"{fault.kind}: {fault.detail}"
        remedy = remedy if fault.remedy in faults.REMEDIES.values() else fault.remedy
    else:
        return
    raise StorageCheckFailed(
        f"The {role} {location.name} cannot be written, read back and deleted from on "
        f"{machine.host()} ({detail}).\n{remedy}"
    )


def check_apart(origin: Origin, place: Location | None, role: str) -> None:
    """Refuses a target or scratch that is, holds or lies in a store that the job reads."""
    if place is None or not origin.is_store:
        return
    source, own = (Location(_canonical(name)) for name in (origin.name, place.name))
    holds = role == "target" and own.contains(source.url)
    if source.remote == own.remote and ((inside := source.contains(own.url)) or holds):
        relation = "is" if inside and holds else "holds" if holds else "lies in"
        raise TargetConflict(
            f"The {role} {place.name} {relation} the source {origin.name}, which a job must not "
            f"change while it reads it.\nChoose another {role}. If a pattern matched that store by "
            "accident, narrow the pattern."
        )


def _canonical(name: str) -> str:
    """Spells a bucket's URL with the usual one of its schemes."""
    return re.sub("^s3a:", "s3:", re.sub("^gcs:", "gs:", name)).rstrip("/")


def check_conditional(location: Location) -> None:
    """Proves that the storage takes a conditional write, and refuses one that should fail."""
    if not location.remote:
        return
    folder = open_folder(location)
    remedy = "Without that, two jobs could mix their stores. Write to a disk, and upload the store."
    with _proving(folder, "write conditionally", remedy) as key:
        folder.create(key, b"first")
        folder.create(key, b"second")
        conditional(folder).put(key, b"third", version="1")
        if (kept := folder.get(key)) != b"first":
            detail = "it ignores the condition" if kept else "an object read back differently"
            raise Fault.at(location, "unusable", detail)


def check_copies(location: Location) -> None:
    """Proves that the storage copies and deletes, as a replace needs where it cannot rename."""
    if not location.remote:
        return
    folder = open_folder(location)
    remedy = (
        "A replace needs that, and the store there is as it was. Write to a new target, or delete "
        "this one first."
    )
    what = "copy and delete objects"
    with _proving(folder, what, remedy) as source, _proving(folder, what, remedy) as key:
        folder.put(source, b"probe")
        folder.copy(source, key)
        if folder.get(key) != b"probe":
            raise Fault.at(location, "unusable", "a copy read back differently")
        objects = conditional(folder)
        objects.delete(key, objects.version(key) or "")
        if folder.get(key) is not None:
            raise Fault.at(location, "unusable", "a deleted object is still there")


def needed_marks(location: Location) -> Marked:
    """Finds out which late changes the storage cannot make fail, and so need marker files."""
    if not isinstance(objects := conditional(folder := open_folder(location)), InBucket):
        return Marked(commits=location.remote, tasks=location.remote)
    what, remedy = "answer a probe", "Check that this account may write, read and delete there."
    with _proving(folder, what, remedy) as source, _proving(folder, what, remedy) as key:
        folder.put(source, b"probe")
        try:
            objects.copy(source, key, None)
        except Fault as fault:
            if fault.kind == "unavailable":
                raise
        if folder.get(key) != b"probe":
            return Marked(commits=True, tasks=True)
        return Marked(commits=not objects.deletes_conditionally(key))


@contextlib.contextmanager
def _proving(folder: Folder, ability: str, remedy: str) -> Iterator[str]:
    """Gives a key for a probe and deletes it afterwards.

    A fault becomes an error that says which ability the storage lacks.
    """
    key = PROBE_PREFIX + uuid.uuid4().hex
    try:
        yield key
    except Fault as fault:
        remedy = (
            f"If it is only down, try again. {remedy}" if fault.kind == "unavailable" else remedy
        )
        raise StorageCheckFailed(
            f"The storage of {folder.location.name} does not {ability} ({fault.detail}).\n{remedy}"
        ) from None
    finally:
        with contextlib.suppress(Fault):
            folder.delete(key)


def check_scratch_room(location: Location, needed: int) -> None:
    """Refuses a scratch folder on a disk that has fewer than `needed` bytes free."""
    if not location.remote:
        folder = _nearest_existing(location.url)
        if needed > (free := machine.free_space(folder, machine.is_in_memory(folder))):
            raise StorageCheckFailed(
                f"{location.name} has {format_size(free)} free, and this rechunk needs "
                f"{format_size(needed)} of scratch.\nSet scratch (--scratch) to a larger place."
            )


def _probe_disk(location: Location) -> None:
    # A folder that can be written can be given subfolders, so the missing ones can wait.
    folder = _nearest_existing(location.url)
    try:
        with tempfile.NamedTemporaryFile(dir=folder, prefix=PROBE_PREFIX, buffering=0) as file:
            file.write(b"probe")
            with open(file.name, "rb") as again:
                if again.read() != b"probe":
                    raise Fault.at(location, "unusable", "a file read back differently")
    except OSError as error:
        raise OSError(error.errno, error.strerror, folder) from None


def _probe_remote(location: Location) -> None:
    folder, token = open_folder(location), uuid.uuid4().hex
    key = PROBE_PREFIX + token
    folder.put(key, token.encode())
    returned = folder.get(key)
    folder.delete(key)
    if returned != token.encode():
        raise Fault.at(location, "unusable", "an object read back differently")
    if folder.get(key) is not None:
        raise Fault.at(location, "unusable", "a deleted object is still there")


def _nearest_existing(path: str) -> str:
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    return path


@dataclass(frozen=True)
class Mount:
    """The folder that the launcher found at or above a local target, for workers to recognise.

    A worker with a disk of its own at that path could otherwise run a small job all alone, and
    report a store that nobody else can see.
    """

    path: str
    boot_id: str
    identity: tuple[int, int]
    """The folder's device and inode."""
    filesystem: str
    parent: tuple[int, int] | None
    """The identity of the folder above, on the same disk. A replace gives the target a new one."""

    @classmethod
    def at(cls, location: Location) -> "Mount | None":
        return None if location.remote else cls._of(_nearest_existing(location.url))

    @classmethod
    def _of(cls, path: str) -> "Mount":
        own, above = (
            (info.st_dev, info.st_ino)
            for info in map(os.stat, (path, os.path.dirname(os.path.realpath(path))))
        )
        parent = above if above[0] == own[0] else None
        return cls(path, machine.boot_id(), own, machine.filesystem_type(path), parent)

    def check(self, location: Location) -> None:
        """Raises unless this worker sees the folder that the launcher saw."""
        here = self._of(self.path) if os.path.exists(self.path) else None
        if here is not None and here.boot_id == self.boot_id:
            replaced = self.path == location.url and self.parent and here.parent == self.parent
            shared = here.identity == self.identity or bool(replaced)
        else:
            disks = machine.OWN_DISKS
            shared = here is not None and not {here.filesystem, self.filesystem} <= disks
        if not shared:
            raise not_shared(location, f"its {self.path} is not the launcher's")


def not_shared(location: Location, evidence: str) -> StorageCheckFailed:
    """Returns the error for a worker that cannot see the target."""
    return StorageCheckFailed(
        f"Worker {machine.host()} cannot see {location.name}: {evidence}.\n"
        "Use a bucket, or a path that is shared and mounted on every worker."
    )
