"""One job's writes to a plain Zarr store: chunks, and the receipts that a resumed job trusts."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

from beam_io.engine.grid import ChunkIndex
from beam_io.engine.layout import ArraySpec
from beam_io.engine.target import Outcome, Proposal, Receipt, WriteResult
from beam_io.storage import marks
from beam_io.storage.folder import Objects, open_folder
from beam_io.storage.marks import Marked
from beam_io.storage.page_cache import write_behind
from beam_io.targets.chunk_writer import ChunkTransaction, ObjectWriter, Sink
from beam_io.targets.zarr import claim, commit, rewritten, zarr2_lock
from beam_io.targets.zarr.claim import ClaimedFolder


@dataclass(frozen=True)
class ZarrTransaction(ChunkTransaction):
    """Writes a job's chunks to a plain store, which stay unseen until the commit's metadata."""

    work: str = field(default="", kw_only=True)
    """The suffix of the job's folders, from `Claim.work`."""
    marked: Marked = field(default=Marked(), kw_only=True)
    swapped: tuple[str, ...] = field(default=(), kw_only=True)
    """The keys of the store's chunks that the commit swaps for new ones."""

    @property
    def receipts(self) -> str:
        return claim.receipts(self.work)

    @property
    def prefix(self) -> str:
        return claim.prefix(self.work, self.replaces)

    def key(self, array: ArraySpec, index: ChunkIndex) -> str:
        """Returns where a chunk is written, which may be aside until the commit."""
        key = super().key(array, index)
        return self.prefix + key + (rewritten.WAITING if key in self.swapped else "")

    def finished(self) -> Receipt:
        """Returns the chunks that earlier receipts name and that the storage still holds intact."""
        folder = open_folder(self.location)
        promised = Receipt.total(self.saved_receipts(folder)).objects
        there = commit.present(folder, self.prefix, promised) if promised else ()
        return Receipt({key: promised[key] for key in there if folder.keeps(key, promised[key][1])})

    @contextmanager
    def writer(self) -> Iterator[ObjectWriter]:
        mark = marks.task(open_folder(self.location)) if self.marked.tasks else nullcontext()
        with mark, super().writer() as writer:
            yield writer

    def _writer(self, pool: ThreadPoolExecutor | None) -> AbstractContextManager[ObjectWriter]:
        return nullcontext(_Writer(self, pool))

    def _commit(self, proposal: Proposal, done: Receipt, result: WriteResult) -> Outcome:
        if self.dry_run:
            return Outcome(tidy=False)
        folder = open_folder(self.location)
        if not self.idle:
            store = self.location, self.prefix, self.codec, self.key
            with folder.exclusive(marked=self.marked.commits):
                complete = functools.partial(
                    commit.complete, *store, proposal, done.objects, result
                )
                commit.publish(self.location, self.job, self.prefix, complete)
        # Locked anew, since a replace has put another folder there.
        with folder.exclusive(marked=self.marked.commits):
            cleaned = commit.clean_up(self.location, self.swapped)
            if self.idle:
                zarr2_lock.check_open(folder)
        return Outcome(cleaned)


class _Writer(ObjectWriter):
    """Writes chunks straight into the target, and checks the claim before each task."""

    def __init__(self, transaction: ZarrTransaction, pool: ThreadPoolExecutor | None) -> None:
        super().__init__(transaction, pool)
        self._claimed = ClaimedFolder(transaction.location, transaction.job)
        self._claimed.check()
        self._await_check: Callable[[], None] = lambda: None

    def _begin_task(self) -> Sink:
        if self._pool is None:
            self._claimed.check()
            return Sink(self._save)
        # The task's uploads wait for this round trip, and its thread does not.
        checked = self._pool.submit(self._claimed.check)
        self._await_check = checked.result

        def put(key: str, data: bytes) -> None:
            checked.result()
            self._save(key, data)

        def changes() -> tuple[bytes, ...]:
            checked.result()  # The receipt must wait too, if the task has put nothing.
            return ()

        return Sink(put, changes)

    def _committed(self) -> Objects:
        self._await_check()  # Another job's chunks would be taken for damage.
        return self._claimed.folder

    def _save(self, key: str, data: bytes) -> None:
        self._claimed.write(key, data)
        if not self._transaction.location.remote:
            write_behind((self._transaction.location / key).url, len(data))
