"""The target: all that the engine asks of the place where a store goes.

`begin` gives a transaction. Workers put chunks through it and return receipts, and one step
commits. A transaction that is never committed leaves no store, and a later one may resume it.
"""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np

from beam_io.engine.byte_ranges import ByteRanges
from beam_io.engine.exchange import Exchange
from beam_io.engine.grid import ChunkIndex, Region
from beam_io.engine.layout import ArrayGroup, ArraySpec, Layout
from beam_io.engine.lazy_arrays import LazyArray
from beam_io.manifest.schema import Checksum as Checksum
from beam_io.manifest.schema import WriteResult as WriteResult
from beam_io.manifest.sources import SourceRecord
from beam_io.manifest.states import State
from beam_io.storage.location import Location
from beam_io.values import JSON

IfExists = Literal["fail", "replace", "append", "update", "resume"]
CONTINUING = ("append", "update")
"""These build on the store that is there, and finish their own failed jobs."""
REBUILD = (
    "No append or update can change that. "
    'Rebuild the store from all its files, with if_exists="replace".'
)


@dataclass(frozen=True)
class Receipt:
    """What one step of a job did."""

    objects: dict[str, Checksum] = field(default_factory=dict)
    chunks: int = 0
    written: int = 0
    downloaded: int = 0
    changes: tuple[bytes, ...] = ()
    """What else the target's writers must tell its commit. Only the target reads them."""
    referred: int = 0
    """Chunks of virtual arrays that were dealt with, also those that no file stores."""

    @classmethod
    def total(cls, receipts: Iterable["Receipt"]) -> "Receipt":
        objects: dict[str, Checksum] = {}
        changes: list[bytes] = []
        chunks = written = downloaded = referred = 0
        for receipt in receipts:
            objects |= receipt.objects
            changes += receipt.changes
            chunks += receipt.chunks
            written += receipt.written
            downloaded += receipt.downloaded
            referred += receipt.referred
        return cls(objects, chunks, written, downloaded, tuple(changes), referred)


class Outcome(NamedTuple):
    """Of a commit."""

    tidy: bool
    """No unfinished job is left that could need scratch."""
    snapshot: str | None = None


def name_job(launch: str) -> str:
    """A runner that loses a worker may start a pipeline over, as another job of the same launch."""
    return f"{launch}-{uuid.uuid4().hex[-16:]}"


def launch_of(job: str) -> str:
    return job.partition("-")[0]


def same_launch(job: str, other: str) -> bool:
    return launch_of(job) == launch_of(other)


@dataclass(frozen=True)
class Proposal:
    """What a job means to write."""

    job: str
    format: str
    settings: Mapping[str, JSON]
    layout: Layout
    base: str | None
    """In an append, the `version` of the store that it continues."""
    found_in: str | None = None
    """In a resume, the `version` of a finished store that proved to hold all these inputs' values,
    and no other source."""


class ExistingStore(Protocol):
    """A committed store that a job appends to, updates or resumes."""

    name: str
    version: str
    zarr_format: int
    groups: Mapping[str, Mapping[str, Any]]
    arrays: dict[str, ArraySpec]
    state: State
    """The `Layout.state` that it was written with."""
    sources: Sequence[SourceRecord]

    def read(self, path: str) -> np.ndarray: ...

    def lazy(self, path: str) -> LazyArray:
        """The same, for any worker to read a part at a time."""


class ChunkWriter(Protocol):
    def put(
        self, group: ArrayGroup, array: ArraySpec, index: ChunkIndex, values: np.ndarray
    ) -> None:
        """One chunk or shard. The store's values stay in the parts that are `group.kept`."""

    def refer(self, array: ArraySpec, region: Region, ranges: ByteRanges) -> None:
        """Whole chunks. Those that the file does not store stay absent, unless they are `put`."""

    def end_task(self, name: str) -> None:
        """Lets a resumed job skip what was put since the last call."""

    def receipt(self) -> Receipt: ...


class Transaction(Protocol):
    """Small, since every worker gets it."""

    @property
    def fingerprint(self) -> str:
        """The same for two jobs that would write the same store."""

    @property
    def idle(self) -> bool:
        """There is nothing to write: a dry run, or the store has it all already."""

    @property
    def notes(self) -> tuple[str, ...]: ...

    @property
    def zarr_format(self) -> int: ...

    def key(self, group: ArrayGroup, array: ArraySpec, index: ChunkIndex) -> str:
        """What receipts call that chunk or shard."""

    def finished(self) -> Receipt:
        """What earlier tries of this job wrote, and is still sound."""

    def writer(self) -> AbstractContextManager[ChunkWriter]: ...

    def commit(self, proposal: Proposal, done: Receipt, result: WriteResult) -> Outcome:
        """Publishes the store if it is whole. Safe to run twice."""


class Target(Protocol):
    @property
    def location(self) -> Location: ...

    @property
    def if_exists(self) -> IfExists: ...

    def exchange(self, scratch: object) -> Exchange:
        """Through the place that the user gave, or else one beside the target."""

    def for_dry_run(self) -> Self:
        """One that is checked and planned for, but never changed."""

    @property
    def watcher(self) -> str:
        """The name of a command that waits for the job. The job's own name starts with it."""

    def watched_by(self, watcher: str) -> Self: ...

    def report_idle(self, result: WriteResult) -> None:
        """Tells a watcher that the job ran and had nothing to commit."""

    def take_idle_report(self) -> WriteResult | None:
        """What `report_idle` has left for this watcher. It is removed."""

    def checked_at_launch(self) -> "Target":
        """Of another kind, if what is there calls for that."""

    def check(self) -> None:
        """This worker can write there."""

    def existing(self, format: str) -> ExistingStore | None:
        """The store that an append or update continues, or the finished one that a resume finds.

        Refuses a target that the job may not change.
        """

    def known_sources(self) -> Sequence[SourceRecord]:
        """Those of the store that an append would continue. Any worker may ask, at any time."""

    def commit_bytes(self, layout: Layout) -> int:
        """The memory that the commit needs, where that can be more than a task's."""

    def begin(self, proposal: Proposal) -> Transaction:
        """The first change to the target. Safe to run twice."""
