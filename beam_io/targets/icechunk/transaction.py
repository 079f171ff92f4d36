"""One job's writes to a repository, which become one commit on main.

A chunk belongs to an array by an id that is drawn when the array is created. So the changes that
create the arrays, the schema, are made once and kept in the target. Tasks write on a branch that
has just those, and send their own changes with their receipts. The commit applies the schema and
the tasks' changes to main.
"""

import contextlib
import functools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Self

import icechunk

from beam_io.engine.layout import Layout
from beam_io.engine.target import Outcome, Proposal, Receipt, WriteResult, same_launch
from beam_io.errors import BeamIOError
from beam_io.storage import checks
from beam_io.storage.folder import Objects, each, open_folder
from beam_io.storage.page_cache import write_behind_unnamed
from beam_io.targets import metadata
from beam_io.targets.chunk_writer import ChunkTransaction, ObjectWriter, Sink, check_complete
from beam_io.targets.codec import Codec, checksum
from beam_io.targets.decision import Work, overtaken
from beam_io.targets.icechunk import snapshot, virtual_chunks
from beam_io.targets.icechunk.repository import MAIN, Repository
from beam_io.targets.icechunk.session import Session, are_changes
from beam_io.targets.icechunk.snapshot import Snapshot
from beam_io.targets.icechunk.splits import Splits
from beam_io.targets.icechunk.strict_json import Documents
from beam_io.targets.recording import all_arrays, manifest_of
from beam_io.targets.repository_files import BEGUN
from beam_io.targets.stored import CommittedStore
from beam_io.targets.virtual_arrays import check_referred
from beam_io.targets.zarr import claim
from beam_io.text import count
from beam_io.values import digest

VERSION = 1
_WORK_PREFIX = "beam_io-from-"
"""The start of the name of a job's branch and folder. The snapshot that it began from follows."""


def documents(codec: Codec, proposal: Proposal, base: CommittedStore | None) -> Documents:
    """Returns the metadata of every node that the store has once the job has committed."""
    arrays = all_arrays(proposal.layout, base)
    groups = {**(base.groups if base else {}), **proposal.layout.groups}
    members, root = metadata.documents(codec, groups, arrays.values())
    return Documents.of(members | root)


@dataclass(frozen=True)
class IcechunkTransaction(ChunkTransaction):
    """Writes a job's chunks through forks of its own branch, and merges them at the commit."""

    tip: str | None = field(default=None, kw_only=True)
    """The snapshot at which main was when the job began."""
    branch: str = field(default="", kw_only=True)
    splits: Splits = field(default=(), kw_only=True)

    @property
    def work(self) -> str:
        """The folder for the schema and receipts, shared by jobs that can use each other's work."""
        same = digest(VERSION, icechunk.__version__, self.fingerprint, *self.splits)[:16]
        return f"{claim.WORK}/{_WORK_PREFIX}{self.tip}-{same}"

    @property
    def receipts(self) -> str:
        return f"{self.work}/receipts"

    def unfinished(self, repository: Repository) -> Work | None:
        """Describes uncommitted work that began from the same snapshot, or returns None.

        Work that this job can resume is preferred to any other.
        """
        if repository.folder.names(self.work):
            return Work("", self.fingerprint, replaces=True, exclusive=False)
        names = repository.folder.names(claim.WORK)
        others = any(name.startswith(f"{_WORK_PREFIX}{self.tip}-") for name in names)
        return Work("", "", exclusive=False) if others else None

    def forget_other_launches(self) -> None:
        """Deletes other launches' receipts, so that a job which starts afresh trusts none."""
        folder, key = open_folder(self.location), f"{self.work}/job"
        if not same_launch((folder.get(key) or b"").decode(errors="replace"), self.job):
            saved = [name for name in folder.entries(self.receipts) if name.endswith(".json")]
            each(folder, folder.delete, saved)
            folder.put(key, self.job.encode())

    def prepared(self, repository: Repository, schema: Documents) -> Self:
        """Saves the schema, creates the job's branch, and returns the transaction with that branch.

        Two tries may run at once: the first schema to be saved stays, and both name the branch
        after it.
        """
        folder, key = open_folder(self.location, durable=True), f"{self.work}/schema"
        repository = self._repository() if self.splits else repository
        with self._unless_overtaken(repository):
            if not are_changes(changes := folder.get(key) or b""):
                fork = self._on_main(repository, fork=True)
                if self.replaces:
                    fork.clear()
                # Icechunk commits only a change, and an append may change just the manifest.
                fork.put("zarr.json", schema.by_key["zarr.json"] + b" ")
                for name, document in schema.by_key.items():
                    fork.put(name, document)
                (folder.put if changes else folder.create)(key, fork.changes())
            changes = self._schema(repository)
            branch = f"{_WORK_PREFIX}{self.tip}-{digest(changes)[:16]}"
            if branch not in repository.branches():
                (session := self._on_main(repository)).merge([changes])
                empty = repository.save(session, "The arrays of an unfinished beam_io job", {})
                repository.create_branch(branch, empty.native.snapshot_id)
        return replace(self, branch=branch)

    def _schema(self, repository: Repository) -> bytes:
        """Reads the saved changes that create the job's arrays."""
        if not are_changes(changes := repository.folder.get(f"{self.work}/schema") or b""):
            raise checks.not_shared(self.location, "what the job prepared there is lost or altered")
        return changes

    def _on_main(self, repository: Repository, fork: bool = False) -> Session:
        """Opens a writable session on main, or raises if another job has committed meanwhile."""
        session = repository.writing(MAIN, fork)
        if session.native.snapshot_id != self.tip:
            raise overtaken(self.location.name)
        return session

    @contextlib.contextmanager
    def _unless_overtaken(self, repository: Repository) -> Iterator[None]:
        """Reports any error as a lost race if main has moved.

        The winner deletes the loser's branch, so the loser would otherwise report only a missing
        branch.
        """
        try:
            yield
        except BeamIOError:
            if repository.tip() != self.tip:
                raise overtaken(self.location.name) from None
            raise

    def _repository(self) -> Repository:
        if (repository := Repository.open(self.location, self.splits)) is None:
            raise checks.not_shared(self.location, "the repository is not there")
        return repository

    def finished(self) -> Receipt:
        """Returns the changes in earlier receipts, and those of their chunks that are intact."""
        repository = self._repository()
        saved = self.saved_receipts(repository.folder)
        if not (sound := [r for r in saved if r.changes and all(map(are_changes, r.changes))]):
            return Receipt()
        promised = Receipt.total(sound)
        with self._unless_overtaken(repository):
            (session := repository.writing(self.branch)).merge(promised.changes)
            there = {key: promised.objects[key] for key in session.present(promised.objects)}
            # After a power cut, a file can have the right size and the wrong bytes.
            if not self.location.remote:
                there = {
                    k: own for k, own in there.items() if checksum(session.get(k) or b"") == own
                }
        return Receipt(there, changes=promised.changes)

    @contextlib.contextmanager
    def _writer(self, pool: ThreadPoolExecutor | None) -> Iterator[ObjectWriter]:
        repository = self._repository()
        with self._unless_overtaken(repository):
            self._on_main(repository)
            yield _Writer(self, repository, pool)

    def _commit(self, proposal: Proposal, done: Receipt, result: WriteResult) -> Outcome:
        if self.dry_run or self.tip is None:
            return Outcome(tidy=False)
        repository = self._repository()
        try:
            with self._unless_overtaken(repository):
                made = self.tip if self.idle else self._publish(repository, proposal, done, result)
        except BeamIOError:
            # Another try of this step may have committed, or this one without hearing so.
            if (own := self._own_commit(repository)) is None:
                raise
            made = own
        return Outcome(_clean_up(repository), made)

    def _own_commit(self, repository: Repository) -> str | None:
        """Returns the id of the commit that this job has made on main, or None."""
        for commit in repository.history(repository.tip()):
            if commit.id == self.tip:
                break
            if snapshot.job_of(commit.metadata) == self.job:
                return commit.id
        return None

    def _publish(
        self, repository: Repository, proposal: Proposal, done: Receipt, result: WriteResult
    ) -> str:
        """Merges all changes into a snapshot, checks that it is complete, and moves main to it."""
        session = self._on_main(repository)
        tip = session.native.snapshot_id
        session.merge([self._schema(repository), *done.changes])
        check_referred(self.location, proposal.layout, done)
        virtual_chunks.save_containers(repository, proposal.layout)
        base = Snapshot.open(repository, tip) if proposal.base else None
        earlier = base.manifest if base else None
        manifest = manifest_of(proposal, self.codec, done.objects, result, earlier)
        record = snapshot.metadata(
            repository.folder, manifest, documents(self.codec, proposal, base)
        )
        made = repository.save(session, self._message(proposal.layout, base), record)
        check_complete(self.location, proposal, self.key, set(made.present(done.objects)))
        repository.advance(tip, made.native.snapshot_id)
        return made.native.snapshot_id

    def _message(self, layout: Layout, base: CommittedStore | None) -> str:
        sources = count(len(layout.inputs), "source")
        if base is None:
            return f"{'Replace the store with' if self.replaces else 'Write'} {sources}"
        if not layout.inputs:
            return "Record the sources' new names and versions"
        dropped = layout.kept is not None and len(layout.kept) < len(base.sources)
        updates = dropped or layout.overwritten
        return f"{'Update the store from' if updates else 'Add'} {sources}"


def _clean_up(repository: Repository) -> bool:
    """Deletes the branches and folders of jobs that began from an earlier snapshot.

    Those can no longer commit. It returns False if there is work of a job that still can.
    """
    folder = repository.folder
    folders, branches = (
        {name for name in names if name.startswith(_WORK_PREFIX)}
        for names in (folder.names(claim.WORK), repository.branches())
    )
    # Looked up after the listings, so that a job which began meanwhile is not among them.
    current = f"{_WORK_PREFIX}{repository.tip()}-"
    # The job has committed, so it must not fail over litter that the next one will remove.
    with contextlib.suppress(BeamIOError):
        for branch in (name for name in branches if not name.startswith(current)):
            repository.delete_branch(branch)
        for name in (name for name in folders if not name.startswith(current)):
            folder.delete_tree(f"{claim.WORK}/{name}")
        folder.delete(BEGUN)
        open_folder(repository.location / claim.WORK).remove_if_empty()
    return not any(name.startswith(current) for name in folders)


class _Writer(ObjectWriter):
    """Writes each task's chunks through a new fork, whose changes go into the task's receipt."""

    def __init__(
        self,
        transaction: IcechunkTransaction,
        repository: Repository,
        pool: ThreadPoolExecutor | None,
    ) -> None:
        super().__init__(transaction, pool)
        self._repository, self._branch, self._tip = repository, transaction.branch, transaction.tip

    def _begin_task(self) -> Sink:
        fork = self._repository.writing(self._branch, fork=True)

        def put(key: str, data: bytes) -> None:
            fork.put(key, data)
            if not fork.location.remote:
                write_behind_unnamed(fork.location / "chunks", len(data))

        return Sink(put, lambda: (fork.changes(),), functools.partial(virtual_chunks.refer, fork))

    def _committed(self) -> Objects:
        assert self._tip is not None
        return self._repository.reading(self._tip)

    def _save(self, key: str, data: bytes) -> None:
        self._repository.folder.put(key, data)
