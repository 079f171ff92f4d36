"""kerchunk references as they are stored, and read back with their manifest."""

import base64
import contextlib
import importlib.util
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from beam_io.engine.layout import Layout
from beam_io.errors import InvalidArgument, TargetConflict
from beam_io.manifest.schema import Manifest, as_json, read_manifest
from beam_io.storage.backend import Options
from beam_io.storage.conditional import conditional
from beam_io.storage.folder import Objects, open_folder
from beam_io.storage.location import Location
from beam_io.targets import metadata
from beam_io.targets.codec import Codec
from beam_io.targets.stored import CommittedStore, Published
from beam_io.targets.zarr import fence
from beam_io.values import JSON

if TYPE_CHECKING:
    import zarr

ROOT = ".zmetadata"
"""The consolidated metadata, which is also the root file of Parquet references."""
REFS = "refs"
_MANIFEST = "beam_io"
"""The manifest's key in JSON references, beside `REFS`. Other readers ignore it."""

Ref = str | list[str | int]
"""One of kerchunk's references: the data itself as text, or a URL, an offset and a size."""
Document = Mapping[str, JSON]


class Inline(NamedTuple):
    """A chunk whose bytes are stored among the references."""

    key: str
    data: bytes


class Ranges(NamedTuple):
    """Chunks of the array at `path` that lie in the file at `url`."""

    path: str
    url: str
    chunks: np.ndarray
    """The chunks' indexes in the array, with one row for each chunk."""
    offsets: np.ndarray
    sizes: np.ndarray


Entries = Sequence[Inline | Ranges]


def check_extra() -> None:
    if absent := [n for n in ("kerchunk", "fastparquet") if importlib.util.find_spec(n) is None]:
        raise InvalidArgument(
            f"kerchunk references need {' and '.join(absent)}.\n"
            'Run: pip install "beam-io[references]"'
        )


def _chunk_refs(codec: Codec, layout: Layout, entries: Entries) -> Iterator[tuple[str, Ref]]:
    """Yields each chunk's key and reference, in an order that does not depend on the tasks'."""
    for key, data in sorted(entry for entry in entries if isinstance(entry, Inline)):
        yield key, f"base64:{base64.b64encode(data).decode()}"
    arrays = {array.path: array for array in layout.arrays}
    ranges = (entry for entry in entries if isinstance(entry, Ranges))
    for entry in sorted(ranges, key=lambda entry: (entry.path, entry.chunks[:1].tolist())):
        columns = (entry.chunks.tolist(), entry.offsets.tolist(), entry.sizes.tolist())
        for index, offset, size in zip(*columns, strict=True):
            yield codec.key(arrays[entry.path], index), [entry.url, offset, size]


def _documents(codec: Codec, layout: Layout) -> dict[str, str]:
    members, root = metadata.documents(codec, layout.groups, layout.arrays)
    return {key: json.dumps(json.loads(data)) for key, data in (root | members).items()}


def as_refs(codec: Codec, layout: Layout, entries: Entries) -> dict[str, Ref]:
    """Returns the `refs` of a JSON file: the metadata, and a reference for each chunk."""
    return {**_documents(codec, layout), **dict(_chunk_refs(codec, layout, entries))}


def canonical(refs: JSON) -> bytes:
    """Serialises references for their checksum, so that a reformatted file still verifies."""
    return json.dumps(refs, sort_keys=True).encode()


def parquet_root(codec: Codec, layout: Layout, records: int) -> bytes:
    """Returns the root file of Parquet references whose tables have `records` rows."""
    documents = {k: json.loads(text) for k, text in _documents(codec, layout).items() if k != ROOT}
    # The format marks the folder as a store, which a later job may replace.
    root = {"metadata": documents, "record_size": records, "zarr_format": codec.zarr_format}
    return json.dumps(root).encode()


class StoredReferences(CommittedStore):
    """A committed store whose objects are the files of references, not the chunks they name."""

    @classmethod
    def in_parquet(cls, found: Published) -> "StoredReferences":
        attrs = {**found.groups, **{path: array.attrs for path, array in found.arrays.items()}}
        return cls._of(found.objects, found.manifest, attrs)

    @classmethod
    def _of(
        cls, objects: Objects, manifest: Manifest, attrs: Mapping[str, Document]
    ) -> "StoredReferences":
        shapes = {path: array.shape for path, array in manifest.arrays.items() if path in attrs}
        return cls(objects, lambda: objects, manifest.job, manifest, attrs, shapes)

    def zarr_store(self, source_options: Options | None = None) -> "zarr.abc.store.Store":
        """Opens the references with kerchunk.

        By default, sources that lie beside the store are reached with its storage options.
        """
        check_extra()
        from kerchunk.utils import refs_as_store

        location = self.objects.location
        files = (file.location(location, source_options) for file in self.manifest.referenced_files)
        first = next(files, location)
        return refs_as_store(
            location.url,
            read_only=True,
            remote_protocol=first.url.partition("://")[0] if first.remote else "file",
            remote_options=dict(first.options),
            target_options=dict(location.options),
            skip_instance_cache=True,
        )


@dataclass(frozen=True)
class JsonFile:
    """The file at which JSON references are stored, or are to be."""

    location: Location

    @classmethod
    def at(cls, location: Location) -> "JsonFile | None":
        """Returns the JSON file at a location, or None. A folder named `*.json` is not one."""
        file = cls(location)
        named = location.url.endswith(".json")
        return file if named and open_folder(file.parent).get(file._key, (0, 1)) else None

    @property
    def parent(self) -> Location:
        return replace(self.location, url=self.location.url.rpartition("/")[0] or "/")

    @property
    def _key(self) -> str:
        return self.location.url.rpartition("/")[2]

    def references(self) -> Document | None:
        """Reads any tool's references, or returns None if nothing is there.

        It refuses any other file or folder, so that a job never overwrites one.
        """
        folder = open_folder(self.parent)
        if (data := folder.get(self._key)) is None and not folder.names(self._key):
            return None
        with contextlib.suppress(ValueError):
            if _are_references(found := json.loads(data or b"")):
                return found
        raise TargetConflict(
            f"{self.location.name} exists, and is no file of references.\n"
            "It is never overwritten. Choose another target."
        )

    def stored(self, document: Document) -> StoredReferences | None:
        """Opens the document as a store, or returns None if beam_io did not write it."""
        if _MANIFEST not in document or not isinstance(refs := document.get(REFS), dict):
            return None
        manifest = read_manifest(document[_MANIFEST], self.location.name)
        texts = {key: text.encode() for key, text in refs.items() if key == ROOT}
        objects = _ObjectsInMemory(self.location, texts | {REFS: canonical(refs)})
        attrs, _ = metadata.read_consolidated(objects) or ({}, {})
        return StoredReferences._of(objects, manifest, attrs)

    def version(self) -> str | None:
        return conditional(open_folder(self.parent)).version(self._key)

    def write(self, refs: Mapping[str, Ref], manifest: Manifest, version: str | None) -> bool:
        """Writes the file if it is still at `version`, and says whether it then has these bytes.

        A version of None means that there must be no file.
        """
        document = {"version": 1, REFS: refs, _MANIFEST: as_json(manifest)}
        data = json.dumps(document, separators=(",", ":")).encode()
        folder = open_folder(self.parent, durable=True)
        marked = self.location.remote and not fence.has_preconditions(folder)
        with folder.exclusive(marked=marked) if version or marked else contextlib.nullcontext():
            conditional(folder).put(self._key, data, version)
            return folder.get(self._key) == data


def _are_references(document: object) -> bool:
    """Says whether a JSON document holds only references, in kerchunk's version 0 or 1."""
    if not isinstance(document, dict):
        return False
    if REFS not in document:
        return ".zgroup" in document and all("/" in key or key[:2] == ".z" for key in document)
    refs, known = document[REFS], {"version", "templates", "gen", REFS, _MANIFEST}
    names = {key.rpartition("/")[2] for key in refs} if isinstance(refs, dict) else set()
    return document.keys() <= known and bool(names & {".zgroup", ".zarray", "zarr.json"})


@dataclass
class _ObjectsInMemory:
    location: Location
    objects: Mapping[str, bytes]

    def get(self, key: str) -> bytes | None:
        return self.objects.get(key)
