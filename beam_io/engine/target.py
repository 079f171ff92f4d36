"""The target: all that the engine asks of the place where a store goes.

    find     `Target.existing` gives the store that is there already
    begin    `Target.begin` gives a transaction, of which every worker gets a copy
    put      workers put chunks through `Transaction.writer`, and return receipts
    commit   one step hands all receipts to `Transaction.commit`

A small store in a vacant place needs less. One worker puts all its chunks in the `Aside` that
`Target.begin_aside` gives and commits there, and the last step only publishes the store.

A transaction that is never committed leaves no store, and a later one may resume it. What only the
launcher and the command need, such as dry runs, is in `targets.base.StoreTarget`.
"""

import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np

from beam_io.engine.blosc_blocks import Blocks
from beam_io.engine.byte_ranges import ByteRanges
from beam_io.engine.exchange import Exchange
from beam_io.engine.grid import ChunkIndex, Region
from beam_io.engine.layout import ArrayGroup, ArraySpec, Layout
from beam_io.engine.lazy_arrays import LazyArray
from beam_io.manifest.schema import Checksum as Checksum
from beam_io.manifest.schema import WriteResult as WriteResult
from beam_io.manifest.skipped import SkippedFile
from beam_io.manifest.sources import SourceRecord
from beam_io.manifest.states import State
from beam_io.storage.location import Location
from beam_io.values import JSON

IfExists = Literal["fail", "replace", "append", "update", "resume"]
CONTINUING = ("append", "update")
"""These modes build on the store that is there, and finish their own failed jobs."""
REBUILD = (
    "No append or update can change that. "
    'Rebuild the store from all its files, with if_exists="replace".'
)


@dataclass(frozen=True)
class Receipt:
    """What some tasks report as written, and how many bytes they downloaded and wrote."""

    objects: dict[str, Checksum] = field(default_factory=dict)
    """The size and checksum of each chunk or shard, by its `Transaction.key`."""
    chunks: int = 0
    written: int = 0
    downloaded: int = 0
    changes: tuple[bytes, ...] = ()
    """What else the target's writers must tell its commit. Only the target reads them."""
    referred: int = 0
    """The number of chunks given to `ChunkWriter.refer`, including those that no file stores."""
    absent: tuple[tuple[str, str], ...] = ()
    """The chunks of source stores that were read as fill values, as `absent_chunks` has them."""

    @classmethod
    def total(cls, receipts: Iterable["Receipt"]) -> "Receipt":
        objects: dict[str, Checksum] = {}
        changes: list[bytes] = []
        absent: set[tuple[str, str]] = set()
        chunks = written = downloaded = referred = 0
        for receipt in receipts:
            objects |= receipt.objects
            changes += receipt.changes
            chunks += receipt.chunks
            written += receipt.written
            downloaded += receipt.downloaded
            referred += receipt.referred
            absent.update(receipt.absent)
        return cls(objects, chunks, written, downloaded, tuple(changes), referred, tuple(absent))


class Outcome(NamedTuple):
    """What a commit reports back."""

    tidy: bool
    """Whether scratch may be removed, since no unfinished job is left that could need it."""
    snapshot: str | None = None
    """The ID of the commit, in a target that keeps a history."""


def name_job(launch: str) -> str:
    """Draws a new name for a job. It starts with `launch`, which names the submitted pipeline.

    A runner that loses a worker may start a pipeline over, as another job of the same launch.
    """
    return f"{launch}-{uuid.uuid4().hex[-16:]}"


def launch_of(job: str) -> str:
    return job.partition("-")[0]


def same_launch(job: str, other: str) -> bool:
    return launch_of(job) == launch_of(other)


@dataclass(frozen=True)
class Proposal:
    """What a job means to write."""

    job: str
    """The job's name, from `name_job`."""
    format: str
    """The name of the combiner."""
    settings: Mapping[str, JSON]
    layout: Layout
    base: str | None
    """In an append or update, the `version` of the store that the job continues."""
    found_in: str | None = None
    """In a resume, the `version` of a finished store that proved to hold all these inputs' values,
    and no other source."""


class ExistingStore(Protocol):
    """A committed store that a job appends to, updates or resumes."""

    name: str
    version: str
    """A text that changes with every commit."""
    zarr_format: int
    is_versioned: bool
    """Whether readers keep the old chunks until a job commits, so that it may rewrite any."""
    groups: Mapping[str, Mapping[str, Any]]
    """The attributes of each group, by its path."""
    arrays: dict[str, ArraySpec]
    state: State
    """The `Layout.state` that the store was written with."""
    sources: Sequence[SourceRecord]
    skipped: Sequence[SkippedFile]
    """The files that jobs left out, and that have not arrived since."""

    def read(self, path: str) -> np.ndarray:
        """Loads all of an array."""

    def lazy(self, path: str) -> LazyArray:
        """Gives an array that any worker can read, a part at a time."""


class ChunkWriter(Protocol):
    """Writes the chunks of one batch of tasks, on one worker."""

    def put(
        self, group: ArrayGroup, array: ArraySpec, index: ChunkIndex, values: np.ndarray
    ) -> None:
        """Writes one chunk or shard. The store's values stay in the parts that are `group.kept`."""

    def blocks(self, array: ArraySpec) -> Blocks | None:
        """Gives the array's compressor, if its chunks can be compressed in parts and joined."""

    def put_encoded(self, array: ArraySpec, index: ChunkIndex, data: bytes) -> None:
        """Writes one whole chunk, from the bytes that `put` would make of its values."""

    def refer(self, array: ArraySpec, region: Region, ranges: ByteRanges) -> None:
        """Records where a region's chunks lie in a file. Those that it lacks stay absent."""

    def end_task(self, name: str) -> None:
        """Saves a receipt, so that a resumed job can skip what was put since the last call."""

    def receipt(self) -> Receipt:
        """Reports all that was written. It is complete once the writer's context has ended."""


class Transaction(Protocol):
    """One job's writes to a target. It must be small, since every worker gets it."""

    @property
    def fingerprint(self) -> str:
        """A digest that is the same for two jobs that would write the same store."""

    @property
    def idle(self) -> bool:
        """Whether there is nothing to write, as in a dry run or if the store has it all already."""

    @property
    def notes(self) -> tuple[str, ...]:
        """What the target has to tell the user, for the plan and the result."""

    @property
    def zarr_format(self) -> int: ...

    @property
    def commit_bytes(self) -> int:
        """The memory that the commit needs, where that can be more than a task's."""

    def key(self, array: ArraySpec, index: ChunkIndex) -> str:
        """Gives the name that a chunk or shard has in receipts."""

    def finished(self) -> Receipt:
        """Finds what earlier tries of this job wrote, as far as it is still sound."""

    def writer(self) -> AbstractContextManager[ChunkWriter]: ...

    def commit(self, proposal: Proposal, done: Receipt, result: WriteResult) -> Outcome:
        """Publishes the store if it is whole. It is safe to run twice."""


class Aside(Transaction, Protocol):
    """A transaction of one worker alone, which commits to a place where no reader looks."""

    def building(self) -> AbstractContextManager[None]:
        """Gives the context of the writes and the commit. An error in it leaves nothing behind."""

    def publication(self) -> Callable[[], None]:
        """Gives the function by which any worker then publishes the store. It may run twice."""


class Destination(Protocol):
    """What a writer is given, which is one `Target` or names many."""

    @property
    def location(self) -> Location: ...

    @property
    def if_exists(self) -> IfExists: ...

    @property
    def dry_run(self) -> bool:
        """Whether the job is only planned, and writes nothing."""

    def check(self) -> None:
        """Raises an error unless this worker can write there."""

    def known_sources(self) -> Sequence[SourceRecord]:
        """Lists the sources of the store that is there.

        Unlike `existing`, it refuses and repairs nothing, so any worker may ask at any time.
        """


@runtime_checkable
class Stores(Destination, Protocol):
    """Many stores, of which the job learns as it describes its inputs."""

    def at(self, store: str) -> tuple["Target", Exchange]:
        """Gives one store's target and exchange, and touches no storage."""


class Target(Destination, Protocol):
    """The place where a store goes, and what a job may do with a store that is there."""

    def existing(self, format: str) -> ExistingStore | None:
        """Finds the store that an append or update continues, or that a resume finds finished.

        It refuses a target that the job may not change.
        """

    def begin(self, proposal: Proposal) -> Transaction:
        """Makes the first change to the target. It is safe to run twice."""

    def is_vacant(self) -> bool:
        """Says whether nothing is there, and a store that was built aside could be put there."""

    def begin_aside(self, proposal: Proposal) -> Aside | None:
        """Begins a new store in a vacant place, or gives None if the job must use `begin`.

        Each try gets a transaction of its own.
        """
