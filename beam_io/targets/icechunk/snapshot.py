"""A store that beam_io has committed to a repository, and what its commit says about it."""

import functools
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numcodecs
import zarr
from msgspec import structs

from beam_io.errors import DamagedStore, TargetConflict
from beam_io.limits import LIMITS
from beam_io.manifest.schema import Manifest, as_json, damaged, read_manifest
from beam_io.storage.backend import Options
from beam_io.storage.folder import Folder
from beam_io.storage.location import Location
from beam_io.targets.icechunk import virtual_chunks
from beam_io.targets.icechunk.repository import Repository
from beam_io.targets.icechunk.session import Session
from beam_io.targets.icechunk.strict_json import Documents, restored
from beam_io.targets.stored import CommittedStore
from beam_io.values import JSON, digest

VERSION = 1
KEY = "beam_io"
"""The key of beam_io's entry in a commit's metadata."""
LISTS = "beam_io_lists"
"""The folder for the long lists of large manifests."""
_LONG_LISTS = ("sources", "referenced_files", "objects")


def metadata(folder: Folder, manifest: Manifest, documents: Documents) -> dict[str, JSON]:
    """Returns the metadata for a commit, with the manifest as JSON text.

    It is text since Icechunk keeps neither NaN nor the order of keys. A large manifest's long lists
    are written to a file of their own, since Icechunk 2 holds the metadata of all commits in one
    file, which every reader loads and every commit rewrites.
    """
    own: dict[str, JSON] = {"version": VERSION, "job": manifest.job}
    if len(text := json.dumps(document := as_json(manifest))) > LIMITS.inline_manifest_bytes:
        lists = json.dumps({name: document.pop(name) for name in _LONG_LISTS}).encode()
        own["lists"] = key = f"{LISTS}/{digest(lists)}.json.zst"
        folder.put(key, packed := numcodecs.Zstd(checksum=True).encode(lists))
        if folder.get(key) != packed:
            raise DamagedStore(
                f"{folder.location.name} accepted {key} but did not keep it.\n"
                "Check the storage, and run the job again."
            )
        text = json.dumps(document)
    return {KEY: own | {"manifest": text, "attributes": json.dumps(documents.originals)}}


def job_of(metadata: Mapping[str, Any]) -> str | None:
    """Returns the job that made a commit, or None if another tool made it."""
    own = metadata.get(KEY)
    return own.get("job") if isinstance(own, dict) else None


def _read(folder: Folder, own: Mapping[str, Any]) -> tuple[Manifest, dict[str, Any]]:
    """Reads back what `metadata` saved: the manifest, and the attributes' original values."""
    name = folder.location.name
    try:
        if own["version"] > VERSION:
            raise TargetConflict(f"{name} was written by a newer beam_io.\nUpgrade beam_io.")
        document, originals = json.loads(own["manifest"]), json.loads(own["attributes"])
        if "lists" in own:
            document |= json.loads(numcodecs.Zstd().decode(folder.get(own["lists"]) or b""))
    except (ValueError, KeyError, TypeError, RuntimeError):
        raise damaged(name) from None
    return read_manifest(document, name), originals


class Snapshot(CommittedStore):
    """The tip of main, with the manifest of the latest commit that beam_io made."""

    objects: Session
    is_versioned = True

    @classmethod
    def open(cls, repository: Repository, tip: str) -> "Snapshot | None":
        """Opens the store at the snapshot `tip`, or returns None if beam_io wrote none there."""
        commit = next((c for c in repository.history(tip) if job_of(c.metadata)), None)
        session = repository.reading(tip)
        if commit is None or not (nodes := session.nodes()):
            return None
        manifest, originals = _read(repository.folder, commit.metadata[KEY])
        manifest = structs.replace(manifest, result=replace(manifest.result, snapshot=commit.id))
        attrs = {
            path: restored(path, node.get("attributes", {}), originals.get(path, {}))
            for path, node in nodes.items()
        }
        shapes = {path: tuple(node["shape"]) for path, node in nodes.items() if "shape" in node}
        reopen = functools.partial(_reading, repository.location, tip)
        return cls(session, reopen, tip, manifest, attrs, shapes)

    def zarr_store(self, source_options: Options | None = None) -> "zarr.abc.store.Store":
        if files := self.manifest.referenced_files:
            return virtual_chunks.reading(
                self.objects.location, self.version, files, source_options
            ).store
        return self.objects.store


def _reading(location: Location, snapshot: str) -> Session:
    return Repository(location).reading(snapshot)
