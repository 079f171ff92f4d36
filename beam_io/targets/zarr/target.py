"""A plain Zarr store as a target: what is found there, and how a job begins."""

from dataclasses import dataclass, field, replace

from beam_io.engine.target import Proposal, same_launch
from beam_io.errors import InvalidArgument, TargetConflict
from beam_io.storage import checks
from beam_io.storage.folder import Folder, aside, open_folder
from beam_io.storage.folder.aside import AsideFolder
from beam_io.storage.marks import Marked
from beam_io.targets.base import StoreTarget, look
from beam_io.targets.decision import Work, unfinished
from beam_io.targets.recording import recipe_of
from beam_io.targets.stored import CommittedStore, Published
from beam_io.targets.zarr import claim, inventory, job_record, rewritten, swap
from beam_io.targets.zarr.claim import Claim
from beam_io.targets.zarr.inventory import Inventory
from beam_io.targets.zarr.small_store import SmallStore
from beam_io.targets.zarr.takeover import take_over
from beam_io.targets.zarr.transaction import ZarrTransaction
from beam_io.text import listed
from beam_io.values import digest


@dataclass(frozen=True)
class ZarrTarget(StoreTarget):
    """A folder on a disk or in a bucket that holds a plain Zarr store, or is to hold one."""

    marked: Marked = field(default=Marked(), kw_only=True)
    """The steps that must leave marker files, since this storage cannot stop late requests."""

    def _as_found(self) -> StoreTarget:
        claimed = claim.read(open_folder(self.location)) is not None
        published = self._check_at_launch(claimed or bool(aside.owners(self.location)))
        if published and self.if_exists == "update":
            raise TargetConflict(
                f"{self.location.name} is plain Zarr, where readers would see an update half done."
                "\nWrite it to another target with icechunk=True (--icechunk), and update that. "
                'Here, if_exists="append" adds later steps and "replace" rebuilds the store.'
            )
        if self.if_exists == "update":
            raise InvalidArgument(
                'if_exists="update" needs an Icechunk repository, where it is one commit.\n'
                f"Create one at {self.location.name} with icechunk=True (--icechunk)."
            )
        self._check_storage_can_commit(replaces=published and self.if_exists == "replace")
        if self.if_exists == "replace":
            self._check_alone()
        return replace(self, marked=self.probed or checks.needed_marks(self.location))

    def _check_storage_can_commit(self, replaces: bool) -> None:
        """Tries the operations that the commit will need, so that a job fails before its work."""
        if self.probed is None:
            checks.check_conditional(self.location)
        if replaces:
            checks.check_copies(self.location)

    def _check_alone(self) -> None:
        """Refuses a target that holds files besides a store, which a replace would delete."""
        folder = open_folder(self.location)
        before = claim.read(folder)
        try:
            Inventory.found(folder).check_alone(folder)
        except TargetConflict:
            if claim.read(folder) != before:  # The files may be those of a job that has just begun.
                raise unfinished(self.location.name) from None
            raise

    def _holds_store(self) -> bool:
        folder = open_folder(self.location)
        names, claimed = inventory.contents(folder), claim.read(folder) is not None
        published = bool(names) and claim.holds_store(folder)
        if names and not published and not claimed:
            raise TargetConflict(
                f"{self.location.name} is not empty, and is not a Zarr store: it holds "
                f"{listed(names)}.\nNothing there is ever deleted. Choose another target."
            )
        return published

    def _open(self) -> Published | None:
        return Published.open(open_folder(self.location))

    def existing(self, format: str) -> CommittedStore | None:
        """Finishes a swap that a killed job left half done, and then opens the store."""
        if not self.dry_run:
            with open_folder(self.location).exclusive(marked=self.marked.commits):
                swap.recover(self.location)
        return super().existing(format)

    def is_vacant(self) -> bool:
        # References are not appendable, and an update is refused here.
        is_plain = self.appendable and self.if_exists != "update"
        return is_plain and not self.dry_run and aside.is_vacant(self.location)

    def begin_aside(self, proposal: Proposal) -> SmallStore | None:
        if proposal.base is not None or not self.is_vacant():
            return None
        proposal = replace(proposal, job=self.watcher + proposal.job)
        self._check_none_aside(proposal.job)
        if (folder := AsideFolder.make(self.location, proposal.job)) is None:
            return None
        return SmallStore(self.location, self.codec, proposal.job, "", False, folder=folder)

    def _check_none_aside(self, job: str) -> None:
        """Refuses a target for which another job has begun a small store, if `if_exists` does."""
        others = (not same_launch(owner, job) for owner in aside.owners(self.location))
        if self.if_exists == "fail" and any(others):
            raise unfinished(self.location.name)

    def _begin(self, proposal: Proposal) -> ZarrTransaction:
        self._check_none_aside(proposal.job)
        if self.dry_run:
            return self._try_to_begin(proposal)
        # Hold the lock from the checks to the deletions. Otherwise a stalled try could delete a
        # newer job's chunks.
        with open_folder(self.location).exclusive(create=True, marked=self.marked.commits):
            try:
                return self._try_to_begin(proposal)
            except TargetConflict:
                # Where there is no lock, another try of this step may have got ahead.
                found = claim.read(open_folder(self.location))
                ahead = found is not None and found.job == proposal.job and found.begun
                if not (ahead or claim.has_published(self.location, proposal.job)):
                    raise
                return self._try_to_begin(proposal)

    def _try_to_begin(self, proposal: Proposal) -> ZarrTransaction:
        """Looks at the target, decides what to do, and takes it over unless an earlier try has."""
        folder = open_folder(self.location)
        found = claim.read(folder)
        if self.if_exists == "replace" and found and found.job != proposal.job and not self.dry_run:
            swap.recover(self.location)
            found = claim.read(folder)
        base = self._open() if proposal.base else None
        codec = rewritten.with_other_keys(base, proposal) if base else self.codec
        recipe = recipe_of(proposal, codec)
        store = look(lambda: base or self._open()) if self._holds_store() else None
        work = _unfinished_work(folder, found, proposal.job, recipe.fingerprint) if found else None
        decided = self._decide(proposal, recipe, store, work)
        transaction = ZarrTransaction(
            self.location, codec, proposal.job, recipe.fingerprint, self.dry_run, marked=self.marked
        )
        if base is not None:
            transaction = replace(transaction, swapped=rewritten.swapped_keys(base, proposal))
        if (transaction := self._apply_decision(transaction, decided, proposal)).idle:
            return transaction

        mine = _own_claim(transaction, found if decided.resumes else None, appends=base is not None)
        if not mine.begun:
            self._check_storage_can_commit(mine.replaces)
            if mine.replaces or (found is not None and not mine.ready):
                self._check_no_source_inside(proposal)
                self._check_alone()
        if self.dry_run:
            return replace(transaction, idle=True)
        if not mine.begun:
            take_over(self.location, found, mine, proposal, recipe, self.marked)
        transaction = replace(transaction, work=mine.work)
        return transaction.continuing(base, proposal.layout) if base else transaction

    def _check_no_source_inside(self, proposal: Proposal) -> None:
        """Refuses to clear a target in which some of the job's own sources lie."""
        names = (source.name for source in proposal.layout.inputs if not source.anonymous)
        if doomed := list(filter(self.location.contains, names)):
            raise TargetConflict(
                f"Replacing {self.location.name} would delete the sources in it: "
                f"{listed(doomed)}.\nMove them, or choose another target."
            )


def _unfinished_work(folder: Folder, found: Claim, job: str, fingerprint: str) -> Work:
    """Describes, for `decide`, the work of the job that holds the claim `found`."""
    if found.job == job:
        return Work(job, found.fingerprint, replaces=found.replaces)
    # Until a claim is ready, the record may be an earlier job's.
    recipe = job_record.read(folder) if found.ready and found.fingerprint != fingerprint else None
    return Work(found.job, found.fingerprint, recipe, found.replaces or not found.ready)


def _own_claim(transaction: ZarrTransaction, resumed: Claim | None, appends: bool) -> Claim:
    """Returns the claim under which the job takes the target over, or that it holds already.

    A job that resumes another inherits its claim, and with it the folders of its chunks and
    receipts. Any other job gets a new `origin`.
    """
    job, replaces = transaction.job, transaction.replaces
    if resumed is not None and resumed.job == job:
        return resumed
    if resumed is not None and resumed.ready and resumed.replaces == replaces:
        return replace(resumed, job=job, begun=False)
    return Claim(job, transaction.fingerprint, appends, replaces, digest(job)[:12], begun=False)
