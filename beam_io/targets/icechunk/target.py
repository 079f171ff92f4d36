"""An Icechunk repository as a target: what is found there, and how a job begins."""

from dataclasses import dataclass, replace
from typing import Self

from beam_io.engine.budget import check_room
from beam_io.engine.target import Proposal
from beam_io.errors import TargetConflict
from beam_io.storage.folder import open_folder
from beam_io.targets.base import StoreTarget, look
from beam_io.targets.decision import Store
from beam_io.targets.icechunk import snapshot, splits, virtual_chunks
from beam_io.targets.icechunk.native_storage import open_storage
from beam_io.targets.icechunk.repository import Repository
from beam_io.targets.icechunk.snapshot import Snapshot
from beam_io.targets.icechunk.transaction import IcechunkTransaction, documents
from beam_io.targets.recording import recipe_of
from beam_io.targets.repository_files import is_repository
from beam_io.targets.zarr import claim, inventory
from beam_io.text import listed


@dataclass(frozen=True)
class IcechunkTarget(StoreTarget):
    """The main branch of an Icechunk repository, to which each job adds one commit."""

    def _as_found(self) -> Self:
        # This refuses unusable storage at launch, even if there is no repository yet.
        open_storage(self.location)
        self._check_at_launch()
        return self

    def _repository(self) -> Repository | None:
        """Opens the repository, or returns None if the place is empty. It refuses anything else."""
        folder = open_folder(self.location)
        names, claimed = inventory.contents(folder), claim.read(folder) is not None
        if (names or claimed) and not is_repository(folder):
            what = "a plain Zarr store" if claimed or claim.holds_store(folder) else listed(names)
            raise TargetConflict(
                f"{self.location.name} is not an Icechunk repository: it holds {what}.\n"
                "Nothing there is ever deleted. Choose another target."
            )
        return Repository.open(self.location)

    def _holds_store(self) -> bool:
        repository = self._repository()
        return repository is not None and bool(repository.reading(repository.tip()).nodes())

    def _open(self) -> Snapshot | None:
        repository = Repository.open(self.location)
        return Snapshot.open(repository, repository.tip()) if repository else None

    def _begin(self, proposal: Proposal) -> IcechunkTransaction:
        commit_bytes = splits.commit_bytes(proposal.layout)
        check_room("Committing all the references at once", commit_bytes)
        virtual_chunks.check_reachable(proposal.layout)
        repository = self._repository()
        if repository is None and not self.dry_run:
            repository = Repository.create(self.location)
        base = None
        if repository is not None and proposal.base is not None:
            base = Snapshot.open(repository, proposal.base)
        codec = base.codec if base else self.codec
        recipe = recipe_of(proposal, codec)
        transaction = IcechunkTransaction(
            self.location, codec, proposal.job, recipe.fingerprint, self.dry_run
        )
        transaction = replace(
            transaction, commit_bytes=commit_bytes, splits=splits.splits_of(proposal.layout)
        )
        store = work = None
        if repository is not None:
            store = _store(repository, tip := repository.tip(), base)
            transaction = replace(transaction, tip=tip)
            work = transaction.unfinished(repository)
        decided = self._decide(proposal, recipe, store, work)
        if (transaction := self._apply_decision(transaction, decided, proposal)).idle:
            return transaction
        schema = documents(codec, proposal, base)
        transaction = replace(transaction, notes=(*transaction.notes, *schema.notes))
        if repository is None or self.dry_run:
            return replace(transaction, idle=True)
        if self.if_exists in ("fail", "replace"):
            transaction.forget_other_launches()
        transaction = transaction.prepared(repository, schema)
        return transaction.continuing(base, proposal.layout) if base else transaction


def _store(repository: Repository, tip: str, base: Snapshot | None) -> Store | None:
    """Describes the store at `tip` for `decide`, or returns None if the snapshot is empty.

    Its job is empty if another tool made the last commit.
    """
    if not repository.reading(tip).nodes():
        return None
    found = look(lambda: base if base and base.version == tip else Snapshot.open(repository, tip))
    job = snapshot.job_of(next(repository.history(tip)).metadata) or ""
    return replace(found, version=tip, job=job, has_history=True)
