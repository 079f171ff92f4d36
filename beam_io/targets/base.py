"""What all kinds of target share: their options, and the way from what is there to a decision."""

import contextlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Self, TypeVar

from beam_io.engine.exchange import Exchange
from beam_io.engine.layout import Layout, Note
from beam_io.engine.target import CONTINUING, IfExists, Proposal, Transaction, WriteResult
from beam_io.errors import BeamIOError, DamagedStore, TargetConflict
from beam_io.manifest.schema import Recipe
from beam_io.manifest.sources import SourceRecord
from beam_io.storage import checks
from beam_io.storage.checks import Mount
from beam_io.storage.folder import open_folder
from beam_io.storage.location import Location
from beam_io.targets import decision
from beam_io.targets.chunk_writer import ChunkTransaction
from beam_io.targets.codec import Codec, Compressor, ZarrFormat
from beam_io.targets.decision import Decision, Request, Store, Work
from beam_io.targets.stored import CommittedStore
from beam_io.targets.zarr import claim
from beam_io.text import check_choice

T = TypeVar("T", bound=ChunkTransaction)

_LOCAL_SOURCES = Note(
    "The references name local paths, so only machines with those paths can read them.",
    warning=True,
)


@dataclass(frozen=True)
class StoreTarget(ABC):
    location: Location
    codec: Codec
    if_exists: IfExists
    mount: Mount | None = None
    dry_run: bool = False
    appendable: bool = True
    """False for references, which are made anew instead."""
    watcher: str = ""

    @classmethod
    def of(
        cls,
        target: object,
        zarr_format: ZarrFormat = 3,
        compressor: Compressor = "zstd",
        if_exists: IfExists = "fail",
        storage_options: Mapping[str, object] | None = None,
    ) -> Self:
        """Checks the options as users give them, and touches no storage."""
        check_choice(zarr_format, ZarrFormat, "zarr_format")
        check_choice(compressor, Compressor, "compressor")
        check_choice(if_exists, IfExists, "if_exists")
        location = Location.of(target, storage_options)
        location = replace(location, url=location.url.rstrip("/") or "/")
        return cls(location, Codec(zarr_format, compressor), if_exists)

    def exchange(self, scratch: object) -> Exchange:
        return Exchange.for_target(self.location, scratch, inside=claim.SCRATCH)

    def commit_bytes(self, layout: Layout) -> int:
        return 0

    def for_dry_run(self) -> Self:
        return replace(self, dry_run=True)

    def watched_by(self, watcher: str) -> Self:
        return replace(self, watcher=watcher)

    @property
    def folder(self) -> Location:
        """The folder that the job writes in."""
        return self.location

    def report_idle(self, result: WriteResult) -> None:
        if self.watcher:
            data = json.dumps(asdict(result)).encode()
            open_folder(self.folder).create(checks.PROBE_PREFIX + self.watcher, data)

    def take_idle_report(self) -> WriteResult | None:
        folder, key = open_folder(self.folder), checks.PROBE_PREFIX + self.watcher
        if (data := folder.get(key)) is None:
            return None
        folder.delete(key)
        saved = json.loads(data)
        return WriteResult(**saved | {"notes": tuple(saved["notes"])})

    @abstractmethod
    def _as_found(self) -> "StoreTarget":
        """The target for what is there. Refuses what `if_exists` does not allow."""

    @abstractmethod
    def _holds_store(self) -> bool:
        """Whether a store is there, whoever wrote it. Refuses a place that holds other things."""

    @abstractmethod
    def _open(self) -> CommittedStore | None:
        """None where there is no store, or one that beam_io did not write."""

    def existing(self, format: str) -> CommittedStore | None:
        if not self.appendable or not self._holds_store():
            return None
        if self.if_exists in CONTINUING:
            store = summary(stored := self._open())
            decision.continuable(self.location.name, store, format)
            decision.check_whole(self.location.name, store, "an append would leave behind")
            return stored
        with contextlib.suppress(DamagedStore, TargetConflict):  # The decision is `begin`'s.
            if (stored := self._open()) is not None and stored.manifest.format == format:
                return stored
        return None

    def known_sources(self) -> Sequence[SourceRecord]:
        with contextlib.suppress(BeamIOError):
            if (stored := self._open()) is not None:
                return stored.sources
        return ()

    @abstractmethod
    def begin(self, proposal: Proposal) -> Transaction: ...

    def checked_at_launch(self) -> "StoreTarget":
        self.check()
        return replace(self._as_found(), mount=Mount.at(self.folder))

    def check(self) -> None:
        if self.mount is not None:
            self.mount.check(self.folder)
        role = "target" if self.folder == self.location else "target's folder"
        checks.check_writable(self.folder, role)

    def _check_at_launch(self, has_work: bool = False) -> bool:
        """Refuses early what the decision is sure to refuse. True if there is a store."""
        has_store = self._holds_store()
        if self.if_exists == "fail":
            decision.check_free(self.location.name, has_store, has_work, self.appendable)
        return has_store

    def _decide(
        self, proposal: Proposal, recipe: Recipe, store: Store | None, work: Work | None = None
    ) -> Decision:
        job = self.location.name, self.if_exists, proposal.job, proposal.format, recipe
        idle = not proposal.layout.inputs and proposal.layout.kept is None
        request = Request(*job, proposal.base, proposal.found_in, idle, self.appendable)
        return decision.decide(request, store, work)

    def _following(self, transaction: T, decided: Decision, proposal: Proposal) -> T:
        """The transaction as the decision has it, with its notes."""
        notes, idle = [decided.note], decided.action == "nothing"
        if self.location.remote and any(file.local for file in proposal.layout.referenced_files):
            _LOCAL_SOURCES.log()
            notes.append(str(_LOCAL_SOURCES))
        if (codec := transaction.codec) != self.codec and not idle:
            kept = f"Zarr {codec.zarr_format} and {codec.compressor}"
            notes.append(f"An append keeps the store's format: {kept}.")
        replaces = decided.action == "replace"
        return replace(transaction, idle=idle, replaces=replaces, notes=tuple(filter(None, notes)))


def summary(stored: CommittedStore | None) -> Store:
    if stored is None:
        return Store()
    return Store(stored.version, stored.manifest.job, stored.manifest, None, tuple(stored.foreign))


def look(open_store: Callable[[], CommittedStore | None]) -> Store:
    """The facts about a store that is there. A replace does not mind that it is damaged."""
    try:
        return summary(open_store())
    except (DamagedStore, TargetConflict) as error:
        return Store(error=error)
