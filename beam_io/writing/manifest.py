"""The manifest: what a store was made from, and the checksum of each object.

It lies in the folder of the store's first array. Zarr warns about unknown files in a group's
folder, but never lists an array's.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from beam_io.errors import DamagedStore, TargetConflict
from beam_io.planning import grid
from beam_io.planning.grid import Cell
from beam_io.planning.inputs import Input
from beam_io.planning.layout import ArraySpec
from beam_io.storage.folder import Folder, each
from beam_io.writing.codec import Codec, checksum
from beam_io.writing.metadata import Consolidated, read_consolidated
from beam_io.writing.result import WriteResult

VERSION = 1
NAME = "beam_io_manifest.json"
NEXT = "beam_io_manifest.next.json"
"""An append's manifest, which counts from the moment that the root metadata matches it."""
BACKUP = ".old"
"""The suffix under which an append keeps an object that it swaps, until it has committed."""

Seal = tuple[int, int]
"""An object's size and CRC-32C."""


@dataclass(frozen=True)
class Manifest:
    format: str
    codec: Codec
    home: str
    job: str
    fingerprint: str
    options: Mapping[str, Any]
    sources: list[dict[str, Any]]
    arrays: dict[str, ArraySpec]
    objects: dict[str, Seal]
    state: Mapping[str, Any]
    result: WriteResult

    def key(self, name: str = NAME) -> str:
        return f"{self.home}/{name}".lstrip("/")

    def to_bytes(self) -> bytes:
        document = {
            "version": VERSION,
            "format": self.format,
            **asdict(self.codec),
            "job": self.job,
            "fingerprint": self.fingerprint,
            "options": self.options,
            "result": asdict(self.result),
            "sources": self.sources,
            "arrays": {path: _array_to_json(array) for path, array in self.arrays.items()},
            "state": self.state,
            "checksum": "crc32c",
            "objects": dict(sorted(self.objects.items())),
        }
        return json.dumps(document).encode()

    @classmethod
    def from_bytes(cls, data: bytes, home: str, store: str) -> "Manifest":
        try:
            saved = json.loads(data)
            if saved["version"] > VERSION:
                raise TargetConflict(f"{store} was written by a newer beam_io.\nUpgrade beam_io.")
            return cls(
                saved["format"],
                Codec(saved["zarr_format"], saved["compressor"]),
                home,
                saved["job"],
                saved["fingerprint"],
                saved["options"],
                saved["sources"],
                {path: _array_from_json(path, array) for path, array in saved["arrays"].items()},
                {key: (size, crc) for key, (size, crc) in saved["objects"].items()},
                saved["state"],
                WriteResult(**saved["result"] | {"notes": tuple(saved["result"]["notes"])}),
            )
        except (ValueError, KeyError, TypeError):
            raise DamagedStore(
                f"The manifest of {store} is damaged.\n"
                'Write the store again with if_exists="replace".'
            ) from None


def source_record(source: Input) -> dict[str, Any]:
    origin = source.origin
    return {
        "name": origin.name,
        "version": origin.version,
        "size": origin.size,
        "verified_by": origin.verified_by,
        "content": source.content,
    }


def _array_to_json(array: ArraySpec) -> dict[str, Any]:
    return {
        "shape": array.shape,
        "dtype": array.dtype.descr if array.dtype.names else array.dtype.str,
        "chunks": array.chunks,
        "shards": array.shards,
        "fill": None if array.fill is None else array.padding().tobytes().hex(),
        "dims": array.dims,
        "separator": array.separator,
    }


def _array_from_json(path: str, saved: Mapping[str, Any]) -> ArraySpec:
    spelled = saved["dtype"]
    dtype = np.dtype(spelled if isinstance(spelled, str) else [tuple(field) for field in spelled])
    fill = saved["fill"] and np.frombuffer(bytes.fromhex(saved["fill"]), dtype)[0].item()
    shards, dims = (None if saved[k] is None else tuple(saved[k]) for k in ("shards", "dims"))
    shape, chunks = tuple(saved["shape"]), tuple(saved["chunks"])
    return ArraySpec(path, shape, dtype, chunks, shards, fill, {}, dims, saved["separator"])


class Published:
    """A store that beam_io has committed."""

    def __init__(self, folder: Folder, manifest: Manifest, root: Consolidated) -> None:
        self.folder, self.manifest = folder, manifest
        self.name, self.state = folder.location.name, manifest.state
        self.zarr_format = manifest.codec.zarr_format
        self.contents = frozenset(source["content"] for source in manifest.sources)
        # Attributes come from the store, so an append keeps any that were edited since.
        self.arrays = {p: replace(a, attrs=root.attrs[p]) for p, a in manifest.arrays.items()}
        self.groups = {p: attrs for p, attrs in root.attrs.items() if p not in root.shapes}
        self.foreign = sorted(root.shapes.keys() - manifest.arrays.keys())
        """Arrays that another tool has added."""

    @classmethod
    def open(cls, folder: Folder) -> "Published | None":
        """None where there is no store, or one that beam_io did not write."""
        if (root := read_consolidated(folder)) is None:
            return None
        homes = [*sorted(root.shapes), ""]
        name = folder.location.name

        def load(home: str) -> list[Manifest]:
            found = (folder.get(f"{home}/{file}".lstrip("/")) for file in (NEXT, NAME))
            return [Manifest.from_bytes(data, home, name) for data in found if data is not None]

        manifests = load(homes[0]) or [m for found in each(folder, load, homes[1:]) for m in found]
        for manifest in manifests:
            if all(root.shapes.get(p) == array.shape for p, array in manifest.arrays.items()):
                return cls(folder, manifest, root)
        if manifests:
            arrays = manifests[-1].arrays.items()
            path = next(p for p, array in arrays if root.shapes.get(p) != array.shape)
            raise DamagedStore(
                f"{name} no longer matches its manifest: {path!r} was resized or removed by "
                'another tool.\nWrite the store again with if_exists="replace".'
            )
        return None

    def settle(self) -> None:
        """Leave the manifest that counts under its final name, and no other."""
        if self.folder.get(self.manifest.key(NEXT)) is not None:
            data = self.manifest.to_bytes()
            self.folder.put(self.manifest.key(), data)
            if self.folder.get(self.manifest.key()) == data:
                self.folder.delete(self.manifest.key(NEXT))

    def read(self, path: str) -> np.ndarray:
        array, codec = self.arrays[path], self.manifest.codec
        values = np.empty(array.shape, array.dtype)
        parts = list(grid.split(grid.whole(array.shape), array.unit))

        def read_one(cell: Cell) -> np.ndarray:
            return read_object(
                self.folder, codec, array, cell, self.manifest.objects[codec.key(array, cell)]
            )

        for (_, region), part in zip(
            parts, each(self.folder, read_one, [c for c, _ in parts]), strict=True
        ):
            values[grid.slices(region)] = part
        return values


def read_object(
    folder: Folder, codec: Codec, array: ArraySpec, cell: Cell, seal: Seal
) -> np.ndarray:
    """The values of one object as they were committed, or an error."""
    key = codec.key(array, cell)
    for candidate in (key, key + BACKUP):
        data = folder.get(candidate)
        if data is not None and holds(codec, array, cell, data, seal):
            return codec.decode(array, cell, data)
    raise DamagedStore(
        f"{key} in {folder.location.name} is lost or altered.\n"
        'Run beam-io verify on the store, and write it again with if_exists="replace".'
    )


def holds(codec: Codec, array: ArraySpec, cell: Cell, data: bytes, seal: Seal) -> bool:
    """Whether the object holds the committed values.

    An append that failed may have added values beyond the array's edge, which no reader sees.
    """
    if (len(data), checksum(data)) == seal:
        return True
    if all(
        stop <= n
        for (_, stop), n in zip(grid.cell_region(cell, array.unit), array.shape, strict=True)
    ):
        return False
    try:
        within = codec.encode(array, codec.decode(array, cell, data))
    except Exception:  # Each codec has its own way to fail on bytes that are not its own.
        return False
    return (len(within), checksum(within)) == seal
