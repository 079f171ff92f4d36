"""An open store: the metadata of its nodes, and its chunks as they were when it was pinned."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from beam_io.engine import grid
from beam_io.errors import DamagedStore, UnreadableFile
from beam_io.storage import absent_chunks
from beam_io.storage.backend import NoRanges
from beam_io.stores.checksums import Checksums, check_finished
from beam_io.stores.chunks import READ_BYTES
from beam_io.stores.documents import read_documents
from beam_io.stores.nodes import Array, Group
from beam_io.stores.objects import Objects, changed
from beam_io.targets.codec import checksum
from beam_io.text import MiB
from beam_io.values import digest

T = TypeVar("T")
R = TypeVar("R")

_THREADS, _DISK_THREADS = 16, 3
"""The requests that are under way at once. On a disk, a few let reading and decoding overlap."""
_SAMPLED = 1024
_KEPT_BYTES = 48 * MiB
"""A process keeps this much of the shards that it had to read whole, and at least the last two."""

_kept: collections.OrderedDict[tuple["Store", str], bytes] = collections.OrderedDict()
_kept_lock = threading.Lock()


class Store:
    """One version of a store, as the readers see it. Several threads may use it at once."""

    def __init__(self, objects: Objects, capped: bool) -> None:
        """Reads all metadata. If `capped`, it makes one request at a time."""
        self.objects, self.name = objects, objects.location.name
        self._threads = 1 if capped else _THREADS if objects.location.remote else _DISK_THREADS
        self._turn = threading.Lock() if capped else contextlib.nullcontext()
        check_finished(objects)
        self.documents = read_documents(objects, self.each)
        if self.documents[""].is_array:
            raise UnreadableFile(
                f"{self.name} is a single Zarr array, and not a group.\n"
                "Give the store that holds it, or save it as a dataset with xarray's to_zarr."
            )
        self.checksums = Checksums.find(objects, self.documents, self.each)
        self.nodes: dict[str, Array | Group] = {
            path: (Array if document.is_array else Group)(self, path, document)
            for path, document in self.documents.items()
        }
        self.members: dict[str, list[str]] = collections.defaultdict(list)
        """The names in each group, by its path."""
        for parent, _, name in (path.rpartition("/") for path in self.nodes if path):
            self.members[parent].append(name)

    @property
    def root(self) -> Group:
        root = self.nodes[""]
        assert isinstance(root, Group)
        return root

    def dataset(self, path: str) -> Array:
        array = self.nodes[path.lstrip("/")]
        assert isinstance(array, Array)
        return array

    def each(self, work: Callable[[T], R], items: Iterable[T], size: int = 0) -> list[R]:
        """Maps `work` over items of that many bytes, in as many threads as are worth it and fit."""
        items, room = list(items), max(READ_BYTES // max(size, 1), 2)
        worthwhile = self.objects.location.remote or size >= MiB // 2
        if not worthwhile or (threads := min(self._threads, room, len(items))) < 2:
            return list(map(work, items))
        pool = ThreadPoolExecutor(threads, thread_name_prefix="beam-io")
        try:
            return list(pool.map(work, items))
        finally:
            pool.shutdown(cancel_futures=True)

    def is_checked(self, key: str) -> bool:
        """Says whether the manifest has the object's checksum, so that it must be read whole."""
        return self.checksums is not None and self.checksums.covers(key)

    def get(self, key: str, part: slice | None = None) -> bytes | memoryview | None:
        """Returns a chunk or a shard, or a part of one. None says that it was never written."""
        if part is None:
            return self._fetch(key, None)
        with _kept_lock:
            if (data := _kept.get((self, key))) is not None:
                _kept.move_to_end((self, key))
        if data is None:
            if not self.is_checked(key):
                with contextlib.suppress(NoRanges):
                    return self._fetch(key, part)
            if (data := self._fetch(key, None)) is None:
                return None
            _keep(self, key, data)
        return memoryview(data)[part]

    def _fetch(self, key: str, part: slice | None) -> bytes | None:
        with self._turn:
            data = self.objects.get(key, part)
            if data is None and not self.objects.version:
                self._check_still_there()
                if self.checksums is None:
                    absent_chunks.add(self.name, key)
        if self.checksums is not None and self.checksums.covers(key):
            self.checksums.check(key, data)
        return data

    def _check_still_there(self) -> None:
        """Raises if the whole store is gone, where nothing tells whether one chunk has gone."""
        roots = (*self.documents[""].files, ".zmetadata")
        if all(self.objects.find(key) is None for key in roots):
            raise changed(self.objects.location, "it is gone")

    def outline(self) -> str:
        """Digests the metadata, and the checksums of a store that beam_io wrote."""
        objects = self.checksums.manifest.objects if self.checksums else {}
        return digest(repr(self.documents), objects)

    def content_digest(self) -> str:
        """Digests all of the store. It reads only chunks for which nothing else can stand."""
        tokens = (self.each(self._token, a.chunk_keys(), a.object_bytes) for a in self._readable())
        return digest(repr(self.documents), *(digest(repr(own)) for own in tokens))

    def sample_digest(self) -> str:
        """Digests a few values from the middle of each array, the same in any copy of the store."""
        parts = []
        for array in (array for array in self._readable() if array.dtype.kind in "biufc"):
            box = grid.trailing_box(array.shape, _SAMPLED)
            index = tuple(n // 2 // size for n, size in zip(array.shape, box, strict=True))
            region = grid.intersect(grid.chunk_region(index, box), grid.whole(array.shape))
            with contextlib.suppress(UnreadableFile, DamagedStore):  # The job may have dropped it.
                array.read_into(region, values := np.empty(grid.shape_of(region), array.dtype))
                parts.append(digest(values))
        return digest(*parts)

    def _readable(self) -> Iterator[Array]:
        """Yields the arrays that zarr can open. A job must have dropped any other."""
        for node in self.nodes.values():
            if isinstance(node, Array) and node.refusal is None:
                yield node

    def _token(self, key: str) -> object:
        """Returns what stands for an object's bytes, which is their checksum if nothing cheaper."""
        if self.checksums is not None and self.checksums.covers(key):
            return self.checksums.manifest.objects[key]
        if (known := self.objects.token(key)) is not None:
            return known
        return "absent" if (data := self._fetch(key, None)) is None else checksum(data)

    def metadata_file(self, key: str) -> object:
        """Returns the contents of the metadata file with that key, or None."""
        path, _, name = key.rpartition("/")
        document = self.documents.get(path)
        return document.files.get(name) if document else None


def _keep(store: Store, key: str, data: bytes) -> None:
    with _kept_lock:
        _kept[store, key] = data
        while len(_kept) > 2 and sum(map(len, _kept.values())) > _KEPT_BYTES:
            _kept.popitem(last=False)
