"""Reading a committed store: its manifest, and values that are checked against that."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import zarr

from beam_io.engine import grid
from beam_io.engine.compression import default_in_small_blocks
from beam_io.engine.grid import ChunkIndex, Region, Shape
from beam_io.engine.layout import ArraySpec
from beam_io.engine.lazy_arrays import Buffers, LazyArray
from beam_io.errors import DamagedStore, InvalidArgument
from beam_io.manifest.schema import Checksum, Manifest, damaged, read_manifest
from beam_io.manifest.skipped import SkippedFile
from beam_io.manifest.sources import SourceRecord
from beam_io.storage.backend import Options
from beam_io.storage.folder import Folder, Objects, each, open_folder
from beam_io.targets.codec import Codec, checksum
from beam_io.targets.metadata import read_consolidated
from beam_io.targets.recording import array_spec, saved_codec
from beam_io.values import JSON

NAME = "beam_io_manifest.json"
NEXT = "beam_io_manifest.next.json"
"""An append's manifest, which counts from the moment that the root metadata matches it."""
BACKUP = ".old"
"""The suffix under which an append keeps an object that it swaps, until it has committed."""


def manifest_key(home: str, name: str = NAME) -> str:
    """Returns the manifest's key in the folder of the array `home`.

    It lies there because Zarr warns about unknown files in a group's folder.
    """
    return f"{home}/{name}".lstrip("/")


def _mismatched_arrays(manifest: Manifest, shapes: Mapping[str, Shape]) -> list[str]:
    """Lists the manifest's arrays that are absent from `shapes`, or have another shape there."""
    return [path for path, array in manifest.arrays.items() if shapes.get(path) != array.shape]


class CommittedStore(ABC):
    """A store of any kind that beam_io has committed. It implements `ExistingStore`."""

    is_versioned = False

    def __init__(
        self,
        objects: Objects,
        reopen: Callable[[], Objects],
        version: str,
        manifest: Manifest,
        attrs: Mapping[str, Mapping[str, JSON]],
        shapes: dict[str, Shape],
    ) -> None:
        """`reopen` gives the same objects on any worker."""
        self.objects, self._reopen, self.manifest = objects, reopen, manifest
        self.name, self.version = objects.location.name, version
        if changed := _mismatched_arrays(manifest, shapes):
            raise DamagedStore(
                f"{self.name} no longer matches its manifest: {changed[0]!r} was resized or "
                'removed by another tool.\nWrite the store again with if_exists="replace".'
            )
        self.state = manifest.state
        self.sources: Sequence[SourceRecord] = manifest.sources
        self.skipped: Sequence[SkippedFile] = manifest.skipped
        self.zarr_format: int = manifest.zarr_format
        self.codec = saved_codec(manifest)
        try:
            # Attributes come from the store, so an append keeps any that were edited since.
            self.arrays = {p: array_spec(p, a, attrs[p]) for p, a in manifest.arrays.items()}
        except (ValueError, LookupError, TypeError, InvalidArgument):
            raise damaged(self.name) from None
        self.groups: Mapping[str, Mapping[str, Any]] = {
            p: attrs[p] for p in attrs if p not in shapes
        }
        self.foreign = sorted(shapes.keys() - manifest.arrays.keys())
        """Arrays that another tool has added."""

    @abstractmethod
    def zarr_store(self, source_options: Options | None = None) -> "zarr.abc.store.Store":
        """Returns the store for zarr, xarray or anndata to read.

        `source_options` are the storage options for the files that references name.
        """

    def read(self, path: str) -> np.ndarray:
        return self.lazy(path).read()[0]

    def lazy(self, path: str) -> LazyArray:
        """Returns a stored array that any worker can read, checked against the manifest."""
        array, codec, objects = self.arrays[path], self.codec, self.manifest.objects
        whole = grid.whole(array.shape)
        committed = {
            i: objects[codec.key(array, i)] for i in grid.indexes(whole, array.write_chunks)
        }
        return _InStore(array.shape, (array.dtype,), self._reopen, codec, array, committed, whole)


class Published(CommittedStore):
    """A committed plain Zarr store."""

    objects: Folder
    home: str
    """The array in whose folder the manifest lies."""

    @classmethod
    def open(cls, folder: Folder) -> "Published | None":
        """Opens the store, or returns None if there is none that beam_io wrote.

        An interrupted append leaves two manifests, and the one that matches the root's shapes
        counts.
        """
        if (root := read_consolidated(folder)) is None:
            return None
        (attrs, shapes), name = root, folder.location.name
        homes = [*sorted(shapes), ""]

        def load(home: str) -> list[tuple[str, Manifest]]:
            found = (folder.get(manifest_key(home, file)) for file in (NEXT, NAME))
            return [(home, read_manifest(data, name)) for data in found if data is not None]

        found = load(homes[0]) or [one for own in each(folder, load, homes[1:]) for one in own]
        if not found:
            return None
        home, manifest = next(
            (one for one in found if not _mismatched_arrays(one[1], shapes)), found[-1]
        )
        reopen = functools.partial(open_folder, folder.location)
        stored = cls(folder, reopen, manifest.job, manifest, attrs, shapes)
        stored.home = home
        return stored

    def zarr_store(self, source_options: Options | None = None) -> "zarr.abc.store.Store":
        if not (location := self.objects.location).remote:
            return zarr.storage.LocalStore(location.url, read_only=True)
        fs, path = location.open()
        return zarr.storage.FsspecStore.from_mapper(fs.get_mapper(path), read_only=True)


@dataclass(frozen=True, eq=False)
class _InStore(LazyArray):
    """A region of a committed array, whose chunks are checked against their checksums when read."""

    reopen: Callable[[], Objects]
    codec: Codec
    array: ArraySpec
    committed: Mapping[ChunkIndex, Checksum]
    region: Region

    def _cut(self, region: Region) -> Self:
        region = grid.absolute(region, self.region)
        own = {i: self.committed[i] for i in grid.indexes(region, self.array.write_chunks)}
        return replace(self, region=region, committed=own)

    def read_into(self, outs: Buffers) -> None:
        folder, box = self.reopen(), self.array.write_chunks

        def fill(found: tuple[ChunkIndex, Region]) -> None:
            index, part = found
            values = read_object(folder, self.codec, self.array, index, self.committed[index])
            own = values[grid.slices(grid.relative(part, grid.chunk_region(index, box)))]
            outs[0][grid.slices(grid.relative(part, self.region))] = own

        each(folder, fill, grid.split(self.region, box))


def read_object(
    folder: Objects, codec: Codec, array: ArraySpec, index: ChunkIndex, committed: Checksum
) -> np.ndarray:
    """Reads the committed values of one chunk or shard, from its backup if an append replaced it.

    It raises if they are lost or altered.
    """
    key = codec.key(array, index)
    for candidate in (key, key + BACKUP):
        data = folder.get(candidate)
        if data is not None and holds(codec, array, index, data, committed):
            return codec.decode(array, index, data)
    raise DamagedStore(
        f"{key} in {folder.location.name} is lost or altered.\n"
        'Run beam-io verify on the store, and write it again with if_exists="replace".'
    )


def holds(
    codec: Codec, array: ArraySpec, index: ChunkIndex, data: bytes, committed: Checksum
) -> bool:
    """Says whether an object holds the committed values.

    An append that failed may have added values beyond the array's edge. No reader sees those, so
    they are left out of the comparison.
    """
    if checksum(data) == committed:
        return True
    region = grid.chunk_region(index, array.write_chunks)
    if grid.intersect(region, grid.whole(array.shape)) == region:
        return False
    try:
        within = codec.decode(array, index, data)
    except Exception:  # Each codec has its own way to fail on bytes that are not its own.
        return False
    encodings = array, replace(array, compressor=default_in_small_blocks())
    return any(checksum(codec.encode(own, within)) == committed for own in encodings)
