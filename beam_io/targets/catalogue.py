"""The many stores of one job, each of which is a target of its own."""

import functools
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Self

import msgspec

from beam_io.engine.exchange import Exchange
from beam_io.engine.failures import FailedStore
from beam_io.engine.target import CONTINUING, Aside, IfExists, Proposal, WriteResult
from beam_io.errors import InvalidArgument, SchemaConflict
from beam_io.manifest.sources import SourceRecord
from beam_io.storage import checks, machine
from beam_io.storage.checks import PROBE_PREFIX, Mount
from beam_io.storage.folder import open_folder
from beam_io.storage.location import Location
from beam_io.storage.marks import Marked
from beam_io.targets.base import StoreTarget
from beam_io.targets.chunk_writer import ChunkTransaction
from beam_io.targets.store_names import KeyFunction, Template
from beam_io.targets.stored import CommittedStore
from beam_io.text import did_you_mean, listed
from beam_io.values import digest


@dataclass(frozen=True)
class Outcomes:
    """What has become of each store of a job."""

    results: list[WriteResult]
    failed: list[FailedStore]


@dataclass(frozen=True)
class Catalogue:
    """A target that names a store for each group of inputs. It offers what `StoreTarget` does
    to the launcher and the command, and `at` gives the engine each store's own target."""

    names: Template | KeyFunction
    make: Callable[..., StoreTarget]
    """A function from a place to its target, with the options that all stores share."""
    example: StoreTarget
    """The target at the template's own text, which has had those options checked."""
    scratch: Exchange = Exchange()  # noqa: RUF009
    """The user's scratch, if any is given."""
    mount: Mount | None = None
    probed: Marked | None = None
    launcher: str = ""
    """The boot ID of the launcher's machine."""
    vet: Callable[[CommittedStore], None] | None = None
    """The command's own check of each store that a job continues."""
    by_sheet: Callable[[str], set[str]] | None = None
    """A function from a source's name to the stores that this job's sample sheets give it."""

    @classmethod
    def or_single(
        cls,
        target: object,
        options: Mapping[str, object] | None,
        make: Callable[..., StoreTarget],
    ) -> Self | StoreTarget:
        """Returns a catalogue for a template or a function, or else the one store's target."""
        make = functools.partial(make, storage_options=options)
        if callable(target) and not hasattr(target, "fs"):
            return cls(KeyFunction.of(target, options), make, make("the target's function"))
        if template := Template.of(target, options):
            return cls(template, make, make(template.literal))
        return make(target)

    @property
    def location(self) -> Location:
        return self.example.location

    @property
    def if_exists(self) -> IfExists:
        return self.example.if_exists

    @property
    def dry_run(self) -> bool:
        return self.example.dry_run

    def for_dry_run(self) -> Self:
        return replace(self, example=self.example.for_dry_run())

    def watched_by(self, watcher: str) -> Self:
        return replace(self, example=self.example.watched_by(watcher))

    def exchange(self, scratch: object) -> Exchange:
        """Gives the exchange from which each store's own is made."""
        place = None if scratch is None else Location.of(scratch).with_options_of(self.location)
        return Exchange(place, digest(self.location.name)[:12])

    def given(self, fields: Collection[str]) -> Self | StoreTarget:
        """Holds the template against the fields that the files have.

        Its braces are part of one store's path only if that path exists, and names no such field.
        """
        if not self.names.fields:
            return self
        unknown = [name for name in self.names.fields if name not in fields]
        above, _, name = self.location.url.rpartition("/")
        if name in open_folder(replace(self.location, url=above or "/")).names():
            if len(unknown) == len(self.names.fields):
                return self.example
            raise InvalidArgument(
                f"{self.location.name} exists under that very name, and its braces now stand for "
                "fields, so the job would write elsewhere.\nMove it to a path without braces, and "
                "give that as the target to go on with it."
            )
        if unknown:
            raise InvalidArgument(
                f"The target names {listed(map(repr, unknown))}, which neither from_name nor a "
                f"sample sheet gives.{did_you_mean(unknown[0], fields)} The fields are: "
                f"{listed(fields, 20) or 'none'}.\nName it in from_name (--from-name). If the "
                "braces are part of one store's path, create that folder first."
            )
        return self

    def checked_at_launch(self) -> Self:
        """Proves what the storage of the root can do, once for all the stores in it."""
        launched = replace(self, launcher=machine.boot_id())
        if (root := self.names.root) is None:
            return launched
        self.check()
        checks.check_conditional(root)
        return replace(launched, mount=Mount.at(root), probed=checks.needed_marks(root))

    def check(self) -> None:
        """Proves that this worker sees the launcher's root, and can write to it."""
        if (root := self.names.root) is not None:
            if self.mount is not None:
                self.mount.check(root)
            checks.check_writable(root, "target's folder")

    def known_sources(self) -> Sequence[SourceRecord]:
        """Lists none, since only each store has sources."""
        return ()

    def name_of(self, store: str) -> str:
        """Returns a store's name for messages, whatever its fields hold."""
        name = self.names.location(store).name
        return name if name.isprintable() else ascii(name)[1:-1]

    def at(self, store: str) -> tuple["Member", Exchange]:
        """Gives one store's target and exchange, and touches no storage."""
        self.names.check(store)
        target = self.make(self.names.location(store))
        target = replace(target, dry_run=self.dry_run, probed=self.probed)
        exchange = target.exchange(self.scratch.scratch)
        mount = self.mount if exchange.by_default else self.scratch.mount
        return Member(self, store, target), replace(exchange, mount=mount)

    # A command that waits for a job on a cluster learns the outcomes from a file in the root.

    def leave_outcomes(self, outcomes: Outcomes) -> None:
        if self.example.watcher and self.names.root is not None:
            data = json.dumps(asdict(outcomes)).encode()
            open_folder(self.names.root).put(PROBE_PREFIX + self.example.watcher, data)

    def take_outcomes(self) -> Outcomes | None:
        """Reads the outcomes and removes their file. It gives None if no job has left one."""
        assert self.names.root is not None
        folder, key = open_folder(self.names.root), PROBE_PREFIX + self.example.watcher
        if (data := folder.get(key)) is None:
            return None
        folder.delete(key)
        return msgspec.convert(json.loads(data), Outcomes)


def settled(target: StoreTarget | Catalogue, fields: Collection[str]) -> StoreTarget | Catalogue:
    """Returns what a writer's target stands for, once the fields of its files are known."""
    return target.given(fields) if isinstance(target, Catalogue) else target


@dataclass(frozen=True)
class Member:
    """The engine's `Target` for one store of a catalogue.

    The launcher does not know the stores, so what it would look at is looked at on each use.
    """

    catalogue: Catalogue
    store: str
    target: StoreTarget

    @property
    def location(self) -> Location:
        return self.target.location

    @property
    def if_exists(self) -> IfExists:
        return self.target.if_exists

    @property
    def dry_run(self) -> bool:
        return self.target.dry_run

    def check(self) -> None:
        """Checks a place that a function gave. A template's root is checked once by each worker."""
        if self.catalogue.names.root is None:
            here = Mount.at(self.target.folder)
            mount = here and replace(here, boot_id=self.catalogue.launcher)
            replace(self.target, mount=mount).check()

    def existing(self, format: str) -> CommittedStore | None:
        stored = self._found().existing(format)
        if stored is not None and self.if_exists in CONTINUING:
            if self.catalogue.vet is not None:
                self.catalogue.vet(stored)
            self._check_none_moved(stored)
        return stored

    def known_sources(self) -> Sequence[SourceRecord]:
        return self._found().known_sources()

    def begin(self, proposal: Proposal) -> ChunkTransaction:
        return self._found().begin(proposal)

    def is_vacant(self) -> bool:
        return self.target.is_vacant()

    def begin_aside(self, proposal: Proposal) -> Aside | None:
        self.catalogue.names.check_inside(self.store)
        return self.target.begin_aside(proposal)

    def _check_none_moved(self, stored: CommittedStore) -> None:
        """Refuses to keep samples that the sheet now gives to another store."""
        if (by_sheet := self.catalogue.by_sheet) is None:
            return
        moved = [
            f"{source.name} ({self.catalogue.names.label(min(stores))})"
            for source in stored.sources
            if (stores := by_sheet(source.name)) and self.store not in stores
        ]
        if moved:
            raise SchemaConflict(
                f"{stored.name} has samples that the sheet now gives to another store: "
                f"{listed(moved)}.\nAn append removes nothing. Rebuild the store from all its "
                'files, with if_exists="replace" (--if-exists replace).'
            )

    def _found(self) -> StoreTarget:
        self.catalogue.names.check_inside(self.store)
        return self.target.found_by_worker()
