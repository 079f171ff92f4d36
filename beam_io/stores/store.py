"""An open store: the metadata of its nodes, and its chunks as they were when it was pinned."""

import collections
import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from beam_io.errors import UnreadableFile
from beam_io.storage.backend import NoRanges
from beam_io.stores.checksums import Checksums, check_finished
from beam_io.stores.documents import read_documents
from beam_io.stores.nodes import Array, Group
from beam_io.stores.objects import Objects, changed
from beam_io.targets.codec import checksum
from beam_io.text import MiB
from beam_io.values import digest

T = TypeVar("T")
R = TypeVar("R")

_THREADS = 16
_KEPT_BYTES = 48 * MiB
"""A process keeps this much of the shards that it had to read whole, and at least the last two."""

_kept: collections.OrderedDict[tuple["Store", str], bytes] = collections.OrderedDict()
_kept_lock = threading.Lock()


class Store:
    """One version of a store, as the readers see it. Several threads may use it at once."""

    def __init__(self, objects: Objects, capped: bool) -> None:
        """Reads all metadata. If `capped`, it makes one request at a time."""
        self.objects, self.name = objects, objects.location.name
        self._threads = _THREADS if objects.location.remote and not capped else 1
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

    def each(self, work: Callable[[T], R], items: Iterable[T], most: int = _THREADS) -> list[R]:
        """Maps `work` over the items, in up to `most` threads if the store is remote."""
        items = list(items)
        if (threads := min(self._threads, most, len(items))) < 2:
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
        parts = (digest(repr(self.each(self._token, a.chunk_keys()))) for a in self._readable())
        return digest(repr(self.documents), *parts)

    def sample_digest(self) -> str:
        """Digests the chunk in the middle of each array, the same in every copy of the store."""
        keys = (array.chunk_keys() for array in self._readable() if array.size)
        middles = [own[len(own) // 2] for own in keys]
        return digest(self.each(lambda key: digest(self._first_bytes(key)), middles))

    def _first_bytes(self, key: str) -> bytes:
        return bytes(self.get(key, slice(0, MiB)) or b"")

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
