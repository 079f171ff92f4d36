"""What all kinds of target share: their options, and the way from what is there to a decision."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

from beam_io.engine.exchange import Exchange
from beam_io.engine.target import CONTINUING, Aside, IfExists, Proposal, WriteResult
from beam_io.errors import BeamIOError, DamagedStore, TargetConflict
from beam_io.manifest.schema import Recipe
from beam_io.manifest.sources import SourceRecord
from beam_io.storage import checks
from beam_io.storage.checks import Mount
from beam_io.storage.location import Location
from beam_io.storage.marks import Marked
from beam_io.targets import decision, virtual_arrays
from beam_io.targets.chunk_writer import ChunkTransaction
from beam_io.targets.codec import Codec, Compressor, ZarrFormat
from beam_io.targets.decision import Decision, Request, Store, Work
from beam_io.targets.idle_report import IdleReport
from beam_io.targets.stored import CommittedStore
from beam_io.targets.zarr import claim
from beam_io.text import check_choice

T = TypeVar("T", bound=ChunkTransaction)


@dataclass(frozen=True)
class StoreTarget(ABC):
    """The engine's `Target`, with what the launcher and the command need besides."""

    location: Location
    codec: Codec
    if_exists: IfExists
    mount: Mount | None = None
    dry_run: bool = False
    appendable: bool = True
    """Whether a store here can be appended to. References cannot, and are made anew."""
    watcher: str = ""
    """The name of a command that waits for the job. The job's own name starts with it."""
    probed: Marked | None = None
    """What the launch found out about the storage, if it did so once for many stores."""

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

    @property
    def folder(self) -> Location:
        """The folder that the job writes in."""
        return self.location

    # For the launcher and the command

    def exchange(self, scratch: object) -> Exchange:
        """Gives an exchange through the user's `scratch`, or else through one beside the target."""
        return Exchange.for_target(self.location, scratch, inside=claim.SCRATCH)

    def for_dry_run(self) -> Self:
        """Gives a target that is checked and planned for, but never changed."""
        return replace(self, dry_run=True)

    def watched_by(self, watcher: str) -> Self:
        return replace(self, watcher=watcher)

    def take_idle_report(self) -> WriteResult | None:
        """Takes the result that a job with nothing to commit has left for the watcher."""
        return IdleReport(self.folder, self.watcher).take()

    def checked_at_launch(self) -> "StoreTarget":
        """Checks the place, and gives the kind of target that what is there calls for."""
        self.check()
        return replace(self._as_found(), mount=Mount.at(self.folder))

    def found_by_worker(self) -> "StoreTarget":
        """Gives the kind of target for one of many stores, at which the launcher could not look.

        What is there may be this job's own work, so `begin` alone judges `if_exists="fail"`.
        """
        lenient = replace(self, if_exists="resume") if self.if_exists == "fail" else self
        return replace(lenient._as_found(), if_exists=self.if_exists)

    # For the engine

    def check(self) -> None:
        """Proves that this worker sees the same storage as the launcher, and can write to it."""
        if self.mount is not None:
            self.mount.check(self.folder)
        role = "target" if self.folder == self.location else "target's folder"
        checks.check_writable(self.folder, role)

    def existing(self, format: str) -> CommittedStore | None:
        """Opens the store that is there, if beam_io made it from files of this format.

        An append or update raises if it cannot continue the store. Other jobs get None.
        """
        if not self.appendable or not self._holds_store():
            return None
        if self.if_exists in CONTINUING:
            store = summary(stored := self._open())
            decision.continuable(self.location.name, store, format)
            decision.check_whole(self.location.name, store, "an append would leave behind")
            return stored
        # `begin` decides whether a damaged store stops the job.
        with contextlib.suppress(DamagedStore, TargetConflict):
            if (stored := self._open()) is not None and stored.manifest.format == format:
                return stored
        return None

    def known_sources(self) -> Sequence[SourceRecord]:
        """Returns the sources that the store's manifest records, or none if it cannot be read."""
        with contextlib.suppress(BeamIOError):
            if (stored := self._open()) is not None:
                return stored.sources
        return ()

    def begin(self, proposal: Proposal) -> ChunkTransaction:
        """Prepares the target for the planned job, and returns the transaction for its writes."""
        transaction = self._begin(replace(proposal, job=self.watcher + proposal.job))
        report = IdleReport(self.folder, self.watcher) if self.watcher else None
        return replace(transaction, idle_report=report)

    def is_vacant(self) -> bool:
        return False

    def begin_aside(self, proposal: Proposal) -> Aside | None:
        return None

    # For each kind of target

    @abstractmethod
    def _as_found(self) -> "StoreTarget":
        """Returns the kind of target that fits what is there, or refuses as `if_exists` demands."""

    @abstractmethod
    def _holds_store(self) -> bool:
        """Says whether any program's store is there. It refuses a place that holds other things."""

    @abstractmethod
    def _open(self) -> CommittedStore | None:
        """Opens the store, or returns None if there is none that beam_io wrote."""

    @abstractmethod
    def _begin(self, proposal: Proposal) -> ChunkTransaction:
        """Decides what the job does with what is there, and prepares the place for that."""

    def _check_at_launch(self, has_work: bool = False) -> bool:
        """Refuses early what `decide` is sure to refuse, and says whether a store is there."""
        has_store = self._holds_store()
        if self.if_exists == "fail":
            decision.check_free(self.location.name, has_store, has_work, self.appendable)
        return has_store

    def _decide(
        self, proposal: Proposal, recipe: Recipe, store: Store | None, work: Work | None = None
    ) -> Decision:
        """Asks `decision.decide` what the job does with the store and the unfinished work found."""
        job = self.location.name, self.if_exists, proposal.job, proposal.format, recipe
        layout = proposal.layout
        idle = not layout.inputs and layout.kept is None and not layout.skips.is_news
        request = Request(*job, proposal.base, proposal.found_in, idle, self.appendable)
        return decision.decide(request, store, work)

    def _apply_decision(self, transaction: T, decided: Decision, proposal: Proposal) -> T:
        """Returns the transaction with the decided action, and with the notes for the user."""
        notes, idle = [decided.note], decided.action == "nothing"
        notes += virtual_arrays.warnings(self.location, proposal.layout)
        if (codec := transaction.codec).options != self.codec.options and not idle:
            kept = f"Zarr {codec.zarr_format} and {codec.compressor}"
            notes.append(f"An append keeps the store's format: {kept}.")
        replaces = decided.action == "replace"
        return replace(transaction, idle=idle, replaces=replaces, notes=tuple(filter(None, notes)))


def summary(stored: CommittedStore | None) -> Store:
    """Gathers what `decide` needs to know of a store. None stands for another program's store."""
    if stored is None:
        return Store()
    return Store(stored.version, stored.manifest.job, stored.manifest, None, tuple(stored.foreign))


def look(open_store: Callable[[], CommittedStore | None]) -> Store:
    """Opens a store and summarises it.

    An error is kept in the summary instead of being raised, since a replace may go on over a
    damaged store.
    """
    try:
        return summary(open_store())
    except (DamagedStore, TargetConflict) as error:
        return Store(error=error)
