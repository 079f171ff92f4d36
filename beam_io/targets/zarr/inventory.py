"""Which files in a target's folder belong to its store. A job deletes no others.

A file is the store's if it is a metadata document or a chunk of one of its groups and arrays.
Those are known from the store's metadata, and from lists that unfinished jobs keep in `.beam_io/`.
"""

import contextlib
import functools
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from beam_io.engine.layout import Layout
from beam_io.errors import DamagedStore, TargetConflict
from beam_io.storage.checks import PROBE_PREFIX
from beam_io.storage.folder import Folder, each
from beam_io.targets.metadata import read_consolidated
from beam_io.targets.zarr.fence import WORK
from beam_io.text import listed
from beam_io.values import digest

LISTS = f"{WORK}/nodes"
"""The folder in which unfinished jobs list the groups and arrays that they found or planned."""
_DOCUMENT = r"zarr\.json|\.z(group|array|attrs)|\.ncz(arr|group|array|attrs?)"
_MANIFEST = r"beam_io_manifest(\.next)?\.json"
_SUFFIX = r"(\.next|\.old)?"
_NUMBERED = re.compile(r"(c([./][0-9]+)*|[0-9]+([./][0-9]+)*)" + _SUFFIX)
_CHUNK = _NUMBERED.pattern + r"|refs\.[0-9]+\.parq"
_IN_GROUP = re.compile(f"{_DOCUMENT}|{_MANIFEST}")
_IN_ARRAY = re.compile(f"{_DOCUMENT}|{_MANIFEST}|{_CHUNK}")
_SYSTEM_FILE = re.compile(
    r"\.DS_Store|\._.*|Icon\r|Thumbs\.db|desktop\.ini|\.directory|\.(nfs|fuse_hidden)[0-9a-f]+",
    re.IGNORECASE,
)
"""Files that file managers and network filesystems leave in any folder. They go with the store."""
_LEFT_BY_WRITERS = re.compile(
    r"\.[0-9a-f]{32}\.(tmp|partial)$|\.__lock$|(^|/)beam-io-v[0-9]+-[0-9a-f]{12}/|(^|/)$"
)
"""Half-written files of beam_io, zarr and TensorStore, scratch, and a bucket's folder markers."""
VOLUME = re.compile(
    r"lost\+found|\.Trash(es|-[0-9]+)?|\.Spotlight-V100|\.fseventsd|\.TemporaryItems|\.snapshots?"
    r"|\$RECYCLE\.BIN|System Volume Information"
)
"""Folders that a system keeps at the top of a disk. A job ignores them and never deletes them."""


def contents(folder: Folder) -> list[str]:
    """Lists the names at the top of the target, except working files and the system's."""
    return sorted(n for n in folder.names() if not (is_aside(n) or _SYSTEM_FILE.fullmatch(n)))


def is_aside(name: str) -> bool:
    """Says whether a name at the top of the target is a working file of beam_io, or in `VOLUME`."""
    return name == WORK or name.startswith(PROBE_PREFIX) or bool(VOLUME.fullmatch(name))


@dataclass(frozen=True)
class Inventory:
    """The paths of a store's groups and arrays, which tell the store's files from all others."""

    groups: frozenset[str] = frozenset()
    arrays: frozenset[str] = frozenset()

    @classmethod
    def of(cls, groups: Iterable[str], arrays: Iterable[str]) -> "Inventory":
        """Makes an inventory of these nodes and of every group above them."""
        groups, arrays = set(groups), frozenset(arrays)
        above = {parent for path in groups | arrays for parent, _ in _ancestors(path)}
        return cls(frozenset(groups | above), arrays)

    @classmethod
    def planned(cls, layout: Layout) -> "Inventory":
        return cls.of(layout.groups, (array.path for array in layout.arrays))

    @classmethod
    def recorded(cls, folder: Folder) -> "Inventory":
        """Reads the nodes that unfinished jobs found in the target, or set out to write there."""
        found = cls()
        for key in folder.keys(LISTS):
            saved = _document(folder, key)
            found |= cls.of(saved.get("groups", ()), saved.get("arrays", ()))
        return found

    @classmethod
    def found(cls, folder: Folder) -> "Inventory":
        """Collects the nodes in the target, from its metadata and from unfinished jobs' lists."""
        if known := _from_metadata(folder) | cls.recorded(folder):
            return known
        # A job of an earlier release kept a record of its sources, but no list.
        begun = any(name.startswith("job.json") for name in folder.names(WORK))
        return _from_file_names(folder) if begun else cls()

    def __bool__(self) -> bool:
        return bool(self.groups or self.arrays)

    def __or__(self, other: "Inventory") -> "Inventory":
        return Inventory(self.groups | other.groups, self.arrays | other.arrays)

    def record(self, job: str) -> tuple[str, bytes]:
        """Returns the key and the bytes of a file that lists these nodes.

        A job saves it before it writes chunks or removes metadata. If the job is then killed, the
        next one can still tell which files it may delete.
        """
        data = json.dumps({"groups": sorted(self.groups), "arrays": sorted(self.arrays)}).encode()
        return f"{LISTS}/{digest(job, data)}.json", data

    def owns(self, key: str) -> bool:
        """Says whether a file may be deleted with the store.

        That is true of its nodes' metadata and chunks, and of what systems and interrupted writers
        leave behind.
        """
        parent, _, name = key.rpartition("/")
        return bool(
            any(path in self.arrays and _IN_ARRAY.fullmatch(rest) for path, rest in _ancestors(key))
            or (parent in self.groups and (_IN_GROUP.fullmatch(name) or key == ".zmetadata"))
            or _SYSTEM_FILE.fullmatch(name)
            or _LEFT_BY_WRITERS.search(key)
        )

    def own_keys(self, folder: Folder) -> Iterator[str]:
        """Yields the files in the target that may be deleted with the store."""
        return (k for k in folder.keys(skip=is_aside) if self.owns(k) and not k.endswith("/"))

    def other_keys(self, folder: Folder) -> Iterator[str]:
        """Yields the files in the target that are no part of the store.

        If the store is complete, that includes files whose names look like chunks but do not fit
        their array, such as `tas/2020.01`.
        """
        whole = any(_node_type(folder, "", zarr_format) for zarr_format in (3, 2))
        chunk_names = functools.cache(functools.partial(_chunk_names, folder))

        def is_misnamed(key: str) -> bool:
            path, rest = next(
                (split for split in _ancestors(key) if split[0] in self.arrays), ("", "")
            )
            return bool(_NUMBERED.fullmatch(rest) and not chunk_names(path).fullmatch(rest))

        keys = folder.keys(skip=is_aside)
        return (key for key in keys if not self.owns(key) or (whole and is_misnamed(key)))

    def check_alone(self, folder: Folder, then: str = "run the job again") -> None:
        """Refuses a folder that holds anything besides the store."""
        if others := sorted({self._name_to_report(key) for key in self.other_keys(folder)}):
            raise TargetConflict(
                f"{folder.location.name} holds more than a store: {listed(others, 20)}.\n"
                f"Only a store's own files are ever deleted. Move these away and {then}, or "
                "choose another target. If they are variables that were added to the store, "
                "zarr.consolidate_metadata makes them its own."
            )

    def _name_to_report(self, key: str) -> str:
        """Returns the outermost folder above a file that is no part of the store, or else the file.

        An error then names one folder instead of all the files in it.
        """
        for path, _ in _ancestors(key):
            if path in self.arrays:
                break
            if path and path not in self.groups:
                return f"{path}/"
        return key


def _ancestors(key: str) -> Iterator[tuple[str, str]]:
    """Yields each folder above the key, from the root down, with the key's path from there."""
    yield "", key
    at = -1
    while (at := key.find("/", at + 1)) >= 0:
        yield key[:at], key[at + 1 :]


def _document(folder: Folder, key: str) -> dict[str, Any]:
    """Reads a JSON object. A file that is absent or holds anything else gives an empty one."""
    with contextlib.suppress(ValueError):
        if isinstance(found := json.loads(folder.get(key.lstrip("/")) or b""), dict):
            return found
    return {}


def _node_type(folder: Folder, path: str, zarr_format: int) -> str | None:
    """Returns "group" or "array" by the path's metadata in that format, or None if it has none."""
    if zarr_format == 3:
        return _document(folder, f"{path}/zarr.json").get("node_type")
    kinds = ("group", "array")
    return next((k for k in kinds if "zarr_format" in _document(folder, f"{path}/.z{k}")), None)


def _chunk_names(folder: Folder, path: str) -> re.Pattern[str]:
    """Returns a pattern for an array's chunk keys, from its dimensions and its key encoding.

    If the array has no metadata, the pattern matches any numbered name.
    """
    document = _document(folder, f"{path}/zarr.json") or _document(folder, f"{path}/.zarray")
    if not isinstance(shape := document.get("shape"), list):
        return _NUMBERED
    encoding = document.get("chunk_key_encoding", "v2")
    default = (encoding.get("name") if isinstance(encoding, dict) else encoding) == "default"
    parts = ["c"] * default + ["[0-9]+"] * len(shape)
    return re.compile(("[./]".join(parts) or "0") + _SUFFIX)


def _from_metadata(folder: Folder) -> Inventory:
    """Lists a store's nodes from its consolidated metadata, or else from each node's own."""
    with contextlib.suppress(DamagedStore):
        nodes, arrays = read_consolidated(folder) or ({}, {})
        if nodes.keys() - {""}:
            return _without_nested_stores(
                folder, Inventory.of(nodes.keys() - arrays.keys(), arrays)
            )
    return _from_node_documents(folder, "", 3) | _from_node_documents(folder, "", 2)


def _from_node_documents(folder: Folder, path: str, zarr_format: int) -> Inventory:
    """Lists the node at `path` and all below it, by reading each one's metadata.

    It skips other stores that someone has put inside this one, so that they are not deleted with
    it.
    """
    kind = None if path.endswith(".zarr") else _node_type(folder, path, zarr_format)
    if kind == "array":
        return Inventory.of((), [path])
    if kind != "group" or (path and _is_nested_store(folder, path)):
        return Inventory()
    names = folder.names(path) if path else contents(folder)
    members = [f"{path}/{name}".lstrip("/") for name in names if not _IN_GROUP.fullmatch(name)]
    below = each(folder, lambda member: _from_node_documents(folder, member, zarr_format), members)
    return Inventory.of(
        [path, *(p for found in below for p in found.groups)],
        (p for found in below for p in found.arrays),
    )


def _from_file_names(folder: Folder) -> Inventory:
    """Infers the arrays from the names of the files, for an unfinished job that kept no list.

    That is safe because the folder was empty when the job claimed it.
    """
    splits = (
        next((path for path, rest in _ancestors(key) if path and _IN_ARRAY.fullmatch(rest)), None)
        for key in folder.keys(skip=is_aside)
    )
    return _without_nested_stores(folder, Inventory.of([""], filter(None, splits)))


def _is_nested_store(folder: Folder, path: str) -> bool:
    """Says whether a group has consolidated metadata of its own, as the root of a store has."""
    own = _document(folder, f"{path}/zarr.json").get("consolidated_metadata")
    own = own if isinstance(own, dict) else _document(folder, f"{path}/.zmetadata")
    return bool(own.get("metadata"))


def _without_nested_stores(folder: Folder, found: Inventory) -> Inventory:
    """Leaves out the nodes of other stores that lie inside this one, which must not be deleted."""
    groups = sorted(found.groups - {""})
    verdicts = each(folder, lambda path: _is_nested_store(folder, path), groups)
    stores = tuple(f"{path}/" for path, is_store in zip(groups, verdicts, strict=True) if is_store)
    return Inventory(
        *(
            frozenset(path for path in paths if not f"{path}/".startswith(stores))
            for paths in (found.groups, found.arrays)
        )
    )
