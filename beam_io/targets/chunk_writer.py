"""What the transactions of all targets share: encoding chunks, and saving the tasks' receipts."""

import base64
import collections
import contextlib
import itertools
import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from beam_io.cached import cached_property
from beam_io.engine import grid
from beam_io.engine.blosc_blocks import Blocks
from beam_io.engine.byte_ranges import ByteRanges
from beam_io.engine.grid import ChunkIndex, Region
from beam_io.engine.layout import ArrayGroup, ArraySpec, Layout
from beam_io.engine.target import Checksum, Outcome, Proposal, Receipt, WriteResult
from beam_io.errors import DamagedStore
from beam_io.storage.folder import Folder, Objects, each
from beam_io.storage.location import Location
from beam_io.targets.codec import Codec, checksum
from beam_io.targets.idle_report import IdleReport
from beam_io.targets.stored import CommittedStore, read_object
from beam_io.text import MiB, count, listed

RECEIPT_VERSION = 1

KeyOf = Callable[[ArraySpec, ChunkIndex], str]
"""A transaction's `key` method."""


@dataclass(frozen=True)
class ChunkTransaction(ABC):
    """One job's writes to a target. It is pickled and sent to every worker."""

    location: Location
    codec: Codec
    job: str
    fingerprint: str
    dry_run: bool
    replaces: bool = False
    idle: bool = False
    """Whether the job has nothing to write or publish."""
    notes: tuple[str, ...] = ()
    edges: Mapping[str, Checksum] = field(default_factory=dict)
    """The checksums of stored chunks that an append or update overwrites only in part."""
    commit_bytes: int = 0
    """The memory that the commit is expected to need."""
    idle_report: IdleReport | None = None
    """Where the result goes if there is nothing to commit, and a command waits for the job."""

    @property
    def zarr_format(self) -> int:
        return self.codec.zarr_format

    @property
    def receipts(self) -> str:
        """The folder in the target where tasks save their receipts, if a resume can use any."""
        return ""

    def key(self, array: ArraySpec, index: ChunkIndex) -> str:
        return self.codec.key(array, index)

    def finished(self) -> Receipt:
        """Returns what earlier tries have written and this job need not write again."""
        return Receipt()

    def commit(self, proposal: Proposal, done: Receipt, result: WriteResult) -> Outcome:
        # The target has put its watcher's name before that of the job.
        outcome = self._commit(replace(proposal, job=self.job), done, result)
        if self.idle and self.idle_report is not None:
            self.idle_report.leave(replace(result, snapshot=outcome.snapshot))
        return outcome

    @abstractmethod
    def _commit(self, proposal: Proposal, done: Receipt, result: WriteResult) -> Outcome:
        """Publishes the store unless the transaction is idle, and tidies up."""

    @abstractmethod
    def _writer(
        self, pool: ThreadPoolExecutor | None
    ) -> contextlib.AbstractContextManager["ObjectWriter"]:
        """Returns this kind of target's writer, which uploads on `pool` if there is one."""

    def continuing(self, base: CommittedStore, layout: Layout) -> Self:
        """Returns the transaction with its `edges`, for a job that continues the store `base`."""
        grown = (group for group in layout.to_write if group.continuation is not None)
        keys = (
            self.codec.key(array, index)
            for group in grown
            for array, index in group.objects()
            if group.kept(index)
        )
        objects = base.manifest.objects
        return replace(self, edges={key: objects[key] for key in keys if key in objects})

    @contextlib.contextmanager
    def writer(self) -> Iterator["ObjectWriter"]:
        """Yields a writer for a batch of tasks, and waits for its uploads at the end."""
        pool = ThreadPoolExecutor(16) if self.location.remote else None
        try:
            with self._writer(pool) as writer:
                yield writer
                writer.wait()
        finally:
            if pool is not None:
                pool.shutdown(cancel_futures=True)

    def saved_receipts(self, folder: Folder) -> Iterator[Receipt]:
        """Yields the receipts that earlier tries saved. A damaged one counts as empty."""

        def load(name: str) -> Receipt:
            try:
                saved = json.loads(folder.get(name) or b"")
                objects = {key: (size, crc) for key, (size, crc) in saved["objects"].items()}
                changes = tuple(map(base64.b64decode, saved.get("changes", ())))
                return Receipt(objects, changes=changes)
            except (ValueError, KeyError, TypeError, AttributeError):
                return Receipt()

        names = (name for name, _ in folder.scan(self.receipts))
        while batch := list(itertools.islice(names, 1000)):
            yield from each(folder, load, batch)


def check_complete(
    location: Location, proposal: Proposal, key: KeyOf, there: Container[str]
) -> None:
    """Raises unless every object that the layout plans is among the keys `there`.

    Zarr reads a lost chunk as fill values, so no reader would notice one.
    """
    groups = (group for group in proposal.layout.to_write if not group.arrays[0].virtual)
    planned = (key(*each) for g in groups for each in g.objects())
    if lost := [name for name in planned if name not in there]:
        raise not_arrived(location, lost, continues=bool(proposal.base))


def not_arrived(location: Location, lost: Sequence[str], continues: bool = False) -> DamagedStore:
    """Returns the error for objects that the storage has lost or altered."""
    how = "as it was" if continues else 'with if_exists="resume"'
    return DamagedStore(
        f"{count(len(lost), 'object')} of {location.name} did not arrive as written: "
        f"{listed(lost, 10)}.\nNothing was published. Check the storage, and run the job "
        f"again {how}."
    )


@dataclass(frozen=True)
class Sink:
    """The functions through which one task's objects reach the target."""

    put: Callable[[str, bytes], None]
    changes: Callable[[], tuple[bytes, ...]] = tuple
    """Returns what the commit needs besides the checksums, once all objects are put."""
    refer: Callable[[ArraySpec, Region, ByteRanges], None] | None = None
    """Records references to chunks in a source file. It is None if the target takes none."""


class ObjectWriter(ABC):
    """Writes a batch's objects. Uploads to a remote target overlap the next task."""

    def __init__(self, transaction: ChunkTransaction, pool: ThreadPoolExecutor | None) -> None:
        self._transaction, self._pool = transaction, pool
        self._objects: dict[str, Checksum] = {}
        self._of_task: dict[str, Checksum] = {}
        self._changes: list[bytes] = []
        self._chunks = self._referred = 0
        self._uploads: collections.deque[tuple[Future[None], int]] = collections.deque()

    @abstractmethod
    def _begin_task(self) -> Sink:
        """Returns the sink for a new task, or raises if the job can no longer commit."""

    def _committed(self) -> Objects:
        """Returns the objects of the store that an append continues, if the target takes any."""
        raise NotImplementedError

    def _save(self, key: str, data: bytes) -> None:
        """Writes a receipt into the target's folder, if the transaction has `receipts`."""
        raise NotImplementedError

    @cached_property
    def _sink(self) -> Sink:
        return self._begin_task()

    def put(
        self, group: ArrayGroup, array: ArraySpec, index: ChunkIndex, values: np.ndarray
    ) -> None:
        """Encodes and uploads one chunk or shard, with the stored values that an append keeps."""
        sink, codec, edges = self._sink, self._transaction.codec, self._transaction.edges
        key = self._transaction.key(array, index)
        if group.continuation is not None and key in edges:
            stored = replace(array, shape=group.continuation.stored_shape)
            old = read_object(self._committed(), codec, stored, index, edges[key])
            for part in map(grid.slices, group.kept(index)):
                values[part] = old[part]
        self._put(sink, key, codec.encode(array, values), values.size // math.prod(array.chunks))

    def blocks(self, array: ArraySpec) -> Blocks | None:
        return self._transaction.codec.blocks(array)

    def put_encoded(self, array: ArraySpec, index: ChunkIndex, data: bytes) -> None:
        self._put(self._sink, self._transaction.key(array, index), data, 1)

    def _put(self, sink: Sink, key: str, data: bytes, chunks: int) -> None:
        self._of_task[key] = checksum(data)
        self._chunks += chunks
        self.wait(most=63, most_bytes=32 * MiB - len(data))
        self._upload(lambda: sink.put(key, data), len(data))

    def refer(self, array: ArraySpec, region: Region, ranges: ByteRanges) -> None:
        """Records where in a source file the chunks of a region lie."""
        self._referred += ranges.sizes.size
        if stored := int(np.count_nonzero(ranges.sizes)):
            assert self._sink.refer is not None
            self._sink.refer(array, region, ranges)
            self._chunks += stored

    def end_task(self, name: str) -> None:
        """Saves the task's receipt after its uploads, so that it never names an unwritten chunk."""
        sink, objects, earlier = self._sink, self._of_task, [future for future, _ in self._uploads]

        def save() -> None:
            for future in earlier:
                future.result()
            receipt = {"version": RECEIPT_VERSION, "objects": objects}
            if changes := sink.changes():
                self._changes.extend(changes)
                receipt["changes"] = [base64.b64encode(data).decode() for data in changes]
            if folder := self._transaction.receipts:
                self._save(f"{folder}/{name}.json", json.dumps(receipt).encode())

        self._upload(save, 0)
        self._objects |= objects
        self._of_task = {}
        del self._sink

    def receipt(self) -> Receipt:
        """Returns one receipt for all the tasks that this writer has ended."""
        written = sum(size for size, _ in self._objects.values())
        changes = tuple(self._changes)
        return Receipt(self._objects, self._chunks, written, 0, changes, self._referred)

    def wait(self, most: int = 0, most_bytes: int = 0) -> None:
        """Waits until at most `most` uploads, of `most_bytes` in all, are under way."""
        while self._uploads and (
            len(self._uploads) > most or sum(size for _, size in self._uploads) > most_bytes
        ):
            self._uploads.popleft()[0].result()

    def _upload(self, write: Callable[[], None], size: int) -> None:
        if self._pool is None:
            write()
        else:
            self._uploads.append((self._pool.submit(write), size))
