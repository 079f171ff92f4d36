"""A small new store on a disk, which one worker builds aside and one rename publishes.

Nothing is at the target until then, and each try has a hidden folder of its own. So there is no
claim to check and no late write to fear. A resume redoes the little work, so no receipt is saved.
"""

import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field

from beam_io.engine.target import Outcome, Proposal, Receipt, WriteResult
from beam_io.errors import StorageCheckFailed, TargetConflict
from beam_io.manifest.schema import to_bytes
from beam_io.storage.folder.aside import AsideFolder, Filled
from beam_io.storage.location import Location
from beam_io.targets import metadata
from beam_io.targets.chunk_writer import (
    ChunkTransaction,
    ObjectWriter,
    Sink,
    check_complete,
    not_arrived,
)
from beam_io.targets.recording import manifest_of
from beam_io.targets.stored import manifest_key
from beam_io.targets.zarr import claim


@dataclass(frozen=True)
class SmallStore(ChunkTransaction):
    """The engine's `Aside` for plain Zarr. Its commit completes the store in the hidden folder."""

    folder: AsideFolder = field(kw_only=True)

    @contextmanager
    def building(self) -> Iterator[None]:
        try:
            try:
                yield
            except StorageCheckFailed:
                if not self.folder.is_overtaken:
                    raise
            # A try that outlasts its job's commit must take its own folder away.
            if self.folder.is_overtaken:
                raise _overtaken(self.location)
        except BaseException:
            self.folder.discard()
            raise

    def publication(self) -> Callable[[], None]:
        return functools.partial(_publish, self.folder.filled(), self.job)

    def _writer(self, pool: ThreadPoolExecutor | None) -> AbstractContextManager[ObjectWriter]:
        return nullcontext(_Writer(self))

    def _commit(self, proposal: Proposal, done: Receipt, result: WriteResult) -> Outcome:
        check_complete(self.location, proposal, self.key, self.folder.sizes)
        manifest = manifest_of(proposal, self.codec, done.objects, result)
        layout = proposal.layout
        members, root = metadata.documents(self.codec, layout.groups, layout.arrays)
        members[manifest_key(min(manifest.arrays, default=""))] = to_bytes(manifest)
        for key, data in (members | root).items():
            self.folder.put(key, data)
        return Outcome(tidy=False)


class _Writer(ObjectWriter):
    """Writes chunks straight into the hidden folder."""

    def __init__(self, store: SmallStore) -> None:
        super().__init__(store, None)
        self._folder = store.folder

    def _begin_task(self) -> Sink:
        return Sink(self._folder.put)


def _publish(store: Filled, job: str) -> None:
    """Puts the store at its target, unless another try of this step has."""
    location = store.location
    if not (store.publish() or claim.has_published(location, job)):
        is_taken = os.path.lexists(location.url) or not os.path.lexists(store.path)
        error = _overtaken(location) if is_taken else not_arrived(location, store.lost())
        store.discard()
        raise error
    store.settle()


def _overtaken(location: Location) -> TargetConflict:
    return TargetConflict(
        f"Another job has taken {location.name} over since this one began, or the path is not "
        "shared between workers, so this job commits nothing.\n"
        "Run one job per target, in a place that every worker sees."
    )
