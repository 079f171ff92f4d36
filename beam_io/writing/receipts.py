"""Receipts: what each task wrote. The commit checks them, and a resumed job trusts them."""

import json
from dataclasses import dataclass, field

from beam_io.planning.plan import Task
from beam_io.planning.values import digest
from beam_io.storage.folder import Entry, Folder, each
from beam_io.writing import claim
from beam_io.writing.codec import checksum
from beam_io.writing.manifest import Seal

VERSION = 1


@dataclass(frozen=True)
class Receipt:
    objects: dict[str, Seal] = field(default_factory=dict)
    chunks: int = 0
    downloaded: int = 0
    earlier: bool = False
    """The work of a job that this one resumes."""

    @property
    def written(self) -> int:
        return 0 if self.earlier else sum(size for size, _ in self.objects.values())

    def to_bytes(self) -> bytes:
        return json.dumps({"version": VERSION, "objects": self.objects}).encode()


def prefix(fingerprint: str) -> str:
    return f"{claim.WORK}/receipts-{fingerprint}"


def key(fingerprint: str, task: Task, box: tuple[int, ...]) -> str:
    return f"{prefix(fingerprint)}/{digest(task.family, task.cell, box)}.json"


def matches(entry: Entry | None, seal: Seal) -> bool:
    return entry is not None and entry.size == seal[0] and entry.crc32c in (None, seal[1])


def finished_objects(folder: Folder, fingerprint: str) -> dict[str, Seal]:
    """The objects that earlier runs of this job wrote, and that are still as they were."""

    def load(name: str) -> dict[str, Seal]:
        try:
            saved = json.loads(folder.get(name) or b"")
            return {key: (size, crc) for key, (size, crc) in saved["objects"].items()}
        except (ValueError, KeyError, TypeError):
            return {}

    promised: dict[str, Seal] = {}
    for objects in each(folder, load, folder.entries(prefix(fingerprint))):
        promised |= objects
    entries = folder.entries() if promised else {}
    found = {key: seal for key, seal in promised.items() if matches(entries.get(key), seal)}
    if folder.location.kind != "local":
        return found
    # After a power cut, a file can have its size but not its bytes.
    return {key: seal for key, seal in found.items() if checksum(folder.get(key) or b"") == seal[1]}
