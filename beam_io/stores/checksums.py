"""Holds a store that beam_io wrote against its manifest."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from beam_io.errors import DamagedStore, UnreadableFile
from beam_io.manifest.schema import Manifest, read_manifest
from beam_io.stores.documents import Document, Each
from beam_io.stores.objects import Objects
from beam_io.targets.codec import checksum
from beam_io.targets.recording import array_spec, saved_codec
from beam_io.targets.stored import holds, manifest_key
from beam_io.targets.zarr import claim


def check_finished(objects: Objects) -> None:
    """Refuses a store that a job has claimed, since its chunks and metadata may not agree."""
    if objects.find(claim.KEY) is not None:
        raise UnreadableFile(
            f"A job is writing {objects.location.name}, or has left it unfinished.\n"
            "Let that job finish. If it has stopped, run it again with --if-exists resume, or "
            "with append or update if it had that."
        )


@dataclass(frozen=True)
class Checksums:
    """The manifest of a source, by which each chunk is checked before it is decoded."""

    store: str
    manifest: Manifest
    remedy: str = "Restore it, or write it again."

    @classmethod
    def find(
        cls, objects: Objects, documents: Mapping[str, Document], each: Each
    ) -> "Checksums | None":
        """Reads a plain store's manifest, or returns None if another program wrote the store."""
        name = objects.location.name
        arrays = [path for path, document in documents.items() if document.is_array]
        found = zip(arrays, each(objects.find, map(manifest_key, arrays)), strict=True)
        for home, data in ((home, data) for home, data in found if data is not None):
            # A group of a store may hold the manifest of the whole, whose keys do not apply.
            if home in (manifest := read_manifest(data, name)).arrays:
                remedy = (
                    f"{cls.remedy} If you changed it on purpose, delete "
                    f"{manifest_key(home)}, and it is read like any other store."
                )
                return cls(name, manifest, remedy)._matching(documents)
        return None

    def _matching(self, documents: Mapping[str, Document]) -> "Checksums":
        for path, array in self.manifest.arrays.items():
            if path not in documents or documents[path].metadata.get("shape") != [*array.shape]:
                raise self._damaged(f"{path!r} was resized or removed")
        return self

    def covers(self, key: str) -> bool:
        return key in self.manifest.objects

    def check(self, key: str, data: bytes | None) -> None:
        """Raises unless these are the bytes that were committed under the key."""
        if data is None:
            raise self._damaged(f"{key} is lost")
        if checksum(data) != self.manifest.objects[key] and not self._same_within_edge(key, data):
            raise self._damaged(f"{key} is altered")

    def _same_within_edge(self, key: str, data: bytes) -> bool:
        """Says whether it differs only beyond its array's edge, where a failed append wrote."""
        path = next(path for path in self.manifest.arrays if key.startswith(f"{path}/"))
        array = array_spec(path, self.manifest.arrays[path], {})
        index = tuple(map(int, re.findall("[0-9]+", key[len(path) :])))[: len(array.shape)]
        return holds(saved_codec(self.manifest), array, index, data, self.manifest.objects[key])

    def _damaged(self, what: str) -> DamagedStore:
        return DamagedStore(f"{self.store} does not match its manifest: {what}.\n{self.remedy}")
