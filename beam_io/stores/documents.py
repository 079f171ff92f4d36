"""Finds the groups and arrays of a store, and reads the metadata of each.

Consolidated metadata goes stale whenever a tool changes a store without renewing it. So it serves
only to suggest names, and to stand in for the metadata of an array that has chunks and none of its
own.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from beam_io.errors import UnreadableFile
from beam_io.stores.objects import Objects

Parsed = dict[str, Any]
Each = Callable[[Callable[[str], Any], Iterable[str]], list[Any]]
"""A function that maps another over keys, perhaps in threads."""


@dataclass(frozen=True)
class Document:
    """The metadata of one group or array, in either format."""

    files: dict[str, Parsed]
    """The contents of zarr.json, or of .zgroup or .zarray and .zattrs, by name."""

    @property
    def zarr_format(self) -> int:
        return 3 if "zarr.json" in self.files else 2

    @property
    def metadata(self) -> Parsed:
        return next(own for name, own in self.files.items() if name != ".zattrs")

    @property
    def attrs(self) -> Parsed:
        return self.files.get(".zattrs") or self.metadata.get("attributes") or {}

    @property
    def is_array(self) -> bool:
        return "shape" in self.metadata


def joined(path: str, name: str) -> str:
    return f"{path}/{name}" if path else name


def read_documents(objects: Objects, each: Each) -> dict[str, Document]:
    """Returns the metadata of every node by its path, which is "" for the root."""
    return _Walk(objects).run(each)


class _Walk:
    """Reads the metadata of a store, one level of groups at a time."""

    def __init__(self, objects: Objects) -> None:
        self._objects, self._name = objects, objects.location.name
        self._consolidated: dict[str, Parsed] = {}
        """The files that the root's consolidated metadata has copies of, by key."""
        if (root := self._parsed("zarr.json")) is not None:
            self._names: tuple[str, ...] = ("zarr.json",)
            nodes = (root.get("consolidated_metadata") or {}).get("metadata") or {}
            self._consolidated = {f"{path}/zarr.json": own for path, own in nodes.items()}
        else:
            self._names = (".zarray", ".zgroup")
            if "record_size" in (root := self._parsed(".zmetadata") or {}):
                raise UnreadableFile(
                    f"{self._name} holds kerchunk references, and no values.\n"
                    "Give the files that it refers to as the sources."
                )
            self._consolidated = root.get("metadata") or {}
        self._suggested: dict[str, set[str]] = {}
        for path in filter(None, (key.rpartition("/")[0] for key in self._consolidated)):
            parent, _, name = path.rpartition("/")
            self._suggested.setdefault(parent, set()).add(name)

    def run(self, each: Each) -> dict[str, Document]:
        found, paths = dict[str, Document](), [""]
        while paths:
            level = {p: d for p, d in zip(paths, each(self._node, paths), strict=True) if d}
            found |= level
            groups = [path for path, document in level.items() if not document.is_array]
            paths = [path for members in each(self._members, groups) for path in members]
        if not found:
            raise UnreadableFile(f"{self._name} has no Zarr metadata.\nTake it off the list.")
        return dict(sorted(found.items()))

    def _parsed(self, key: str) -> Parsed | None:
        try:
            data = self._objects.find(key)
            if data is None and key in self._consolidated:
                data = self._objects.get(key)  # It should be there, so a refusal is no absence.
            if data is None or isinstance(parsed := json.loads(data), dict):
                return None if data is None else parsed
        except ValueError:
            pass
        raise UnreadableFile(
            f"{key} in {self._name} is not valid Zarr metadata.\nFetch or write the store again."
        )

    def _members(self, path: str) -> list[str]:
        listed = self._objects.names(path)
        if listed is None and not self._consolidated:
            raise UnreadableFile(
                f"{self._name} cannot be listed, and has no consolidated metadata to name its "
                "arrays.\nRun zarr.consolidate_metadata on it, or give a copy that can be listed."
            )
        names = {name[:-1] for name in listed or () if name.endswith("/")}
        return [joined(path, name) for name in names | self._suggested.get(path, set())]

    def _node(self, path: str) -> Document | None:
        """Reads a node's own metadata, or returns None if the folder is no node, or no longer."""
        if document := self._from(path, self._parsed):
            return document
        document = self._from(path, self._consolidated.get)
        if document and path and not self._has_content(path):
            return None
        return document

    def _from(self, path: str, get: Callable[[str], Parsed | None]) -> Document | None:
        for name in self._names:
            if (metadata := get(joined(path, name))) is not None:
                files = {name: {k: v for k, v in metadata.items() if k != "consolidated_metadata"}}
                if name != "zarr.json":
                    files[".zattrs"] = get(joined(path, ".zattrs")) or {}
                return Document(files)
        return None

    def _has_content(self, path: str) -> bool:
        """Says whether a node that only the consolidated metadata knows is still in the store."""
        if self._objects.names("") is not None:
            return bool(self._objects.names(path))
        raise UnreadableFile(
            f"The consolidated metadata of {self._name} names {path!r}, which has no metadata of "
            "its own.\nRun zarr.consolidate_metadata on the store, or give a copy that can be "
            "listed."
        )
