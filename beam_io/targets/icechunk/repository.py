"""A repository's branches and history, changed safely also in a local folder."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping

import icechunk

from beam_io.errors import DamagedStore, InvalidArgument
from beam_io.storage import durability
from beam_io.storage.faults import Fault
from beam_io.storage.folder import open_folder
from beam_io.storage.location import Location
from beam_io.targets.icechunk.native_storage import explained, open_storage, settings
from beam_io.targets.icechunk.session import Session
from beam_io.targets.icechunk.splits import Splits, manifest_settings
from beam_io.targets.repository_files import BEGUN, ROOTS, root_of
from beam_io.values import JSON

MAIN = "main"


def not_kept(location: Location, what: str) -> DamagedStore:
    return DamagedStore(
        f"{location.name} accepted {what} but did not keep it.\n"
        "Check the storage, and run the job again."
    )


class Repository:
    """An open Icechunk repository that raises beam_io's errors, and locks for local changes."""

    def __init__(self, location: Location, splits: Splits = ()) -> None:
        self.location, self.folder = location, open_folder(location)
        config = settings(location, manifest_settings(splits))
        with explained(location):
            self.native = icechunk.Repository.open(open_storage(location), config)

    @classmethod
    def open(cls, location: Location, splits: Splits = ()) -> "Repository | None":
        """Opens the repository, or returns None if there is none."""
        if (root := root_of(open_folder(location))) is None:
            return None
        if root == ROOTS[2] and icechunk.__version__.startswith("1."):
            raise InvalidArgument(
                f"{location.name} was made by icechunk 2, and {icechunk.__version__} is "
                'installed.\nRun: pip install "icechunk>=2.3", which needs Python 3.12.'
            )
        return cls(location, splits)

    @classmethod
    def create(cls, location: Location) -> "Repository":
        """Makes an empty repository elsewhere and copies it here, or finishes another job's copy.

        Icechunk itself refuses a folder that holds anything, such as a worker's probe or the first
        half of a repository.
        """
        folder = open_folder(location, durable=True)
        temporary = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        with temporary as empty, folder.exclusive(create=True):
            if root_of(folder) is None:
                with explained(Location(empty)):
                    icechunk.Repository.create(open_storage(Location(empty)))
                made = open_folder(Location(empty))
                keys = sorted(made.entries(), key=lambda key: (key in ROOTS.values(), key))
                for key in (BEGUN, *keys):
                    folder.create(key, made.get(key) or b"begun")
                    if not folder.get(key) and root_of(folder) is None:
                        raise not_kept(location, key)
        return cls(location)

    def tip(self) -> str:
        """Returns the id of the snapshot at the tip of main."""
        with explained(self.location):
            return self.native.lookup_branch(MAIN)

    def branches(self) -> set[str]:
        with explained(self.location):
            return self.native.list_branches()

    def history(self, snapshot: str) -> Iterator[icechunk.SnapshotInfo]:
        with explained(self.location):
            yield from self.native.ancestry(snapshot_id=snapshot)

    def reading(self, snapshot: str) -> Session:
        with explained(self.location):
            return Session(self.location, self.native.readonly_session(snapshot_id=snapshot))

    def writing(self, branch: str, fork: bool = False) -> Session:
        with explained(self.location):
            session = self.native.writable_session(branch)
            return Session(self.location, session.fork() if fork else session)

    def save(self, session: Session, message: str, metadata: Mapping[str, JSON]) -> Session:
        """Saves a session as a snapshot that no branch names yet, and returns a session on that.

        The repository is opened anew for it, so that no cache can hide a lost write.
        """
        if not session.native.has_uncommitted_changes and (root := session.get("zarr.json")):
            # icechunk 1 saves no snapshot without a change, and equal metadata is none.
            session.put("zarr.json", root[:-1] if root.endswith(b"\n") else root + b"\n")
        with self._changing():
            made = session.native.flush(message, metadata=dict(metadata))
        if (saved := Repository(self.location).reading(made)).get("zarr.json") is None:
            raise not_kept(self.location, "a snapshot")
        return saved

    def create_branch(self, branch: str, snapshot: str) -> None:
        """Creates a branch, unless another try has done so."""
        try:
            with self._changing():
                self.native.create_branch(branch, snapshot)
        except Fault:
            if branch not in self.branches():
                raise

    def delete_branch(self, branch: str) -> None:
        """Deletes a branch, unless another try has done so."""
        try:
            with self._changing():
                self.native.delete_branch(branch)
        except Fault:
            if branch in self.branches():
                raise

    def advance(self, base: str, snapshot: str) -> None:
        """Moves main to `snapshot` if it is still at `base`. This is what commits a job."""
        self.folder.sync()
        with self._changing():
            self.native.reset_branch(MAIN, snapshot, from_snapshot_id=base)
        if self.tip() == base:
            raise not_kept(self.location, "the commit")

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Locks the folder for a change, and flushes the root files afterwards.

        On a disk Icechunk compares and writes in two steps, so two jobs could both win, and it
        flushes nothing.
        """
        with self.folder.exclusive(), explained(self.location):
            yield
            for root in () if self.location.remote else ROOTS.values():
                for key in (root, root.rpartition("/")[0]):
                    durability.flush((self.location / key).url)
