"""An Icechunk repository as a source, pinned to the snapshot that `main` had."""

from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, SuffixByteRequest

from beam_io.cached import cached_property
from beam_io.errors import DamagedStore, UnreadableFile
from beam_io.manifest.schema import Manifest
from beam_io.storage import download_meter
from beam_io.storage.faults import Fault
from beam_io.storage.location import Location
from beam_io.stores.objects import Objects
from beam_io.targets.icechunk.repository import Repository
from beam_io.targets.icechunk.snapshot import Snapshot, job_of


class InSnapshot(Objects):
    """The objects of one snapshot, which later commits leave as they are."""

    def __init__(self, location: Location, snapshot: str | None = None) -> None:
        super().__init__(location)
        repository = Repository.open(location)
        self._snapshot = snapshot or (repository.tip() if repository else "")
        if repository is None or not (session := repository.reading(self._snapshot)).get(
            "zarr.json"
        ):
            raise UnreadableFile(
                f"{location.name} is an Icechunk repository with nothing on its main branch.\n"
                "If a job is writing it, let that finish, or resume it (--if-exists resume)."
            )
        self._repository, self._session = repository, session
        self.version = f"snapshot {self._snapshot}"

    def manifest(self) -> Manifest | None:
        """Returns the snapshot's manifest, unless another tool than beam_io committed it."""
        if not job_of(next(self._repository.history(self._snapshot)).metadata):
            return None
        stored = Snapshot.open(self._repository, self._snapshot)
        return stored.manifest if stored else None

    @cached_property
    def _paths(self) -> set[str]:
        return set(self._session.nodes())

    def names(self, path: str) -> list[str]:
        splits = (own.rpartition("/") for own in self._paths if own)
        return [f"{name}/" for parent, _, name in splits if parent == path]

    def find(self, key: str) -> bytes | None:
        path, _, name = key.rpartition("/")
        return self.get(key) if name == "zarr.json" and path in self._paths else None

    def token(self, key: str) -> object:
        return self.version

    def get(self, key: str, part: slice | None = None) -> bytes | None:
        try:
            data = self._session.read(key, part and _request(part))
        except Fault as fault:
            if "virtual" in fault.detail.lower():
                # Following them would send this job's credentials wherever the repository says.
                raise UnreadableFile(
                    f"{key} in {self.location.name} is a reference to another file.\n"
                    "Give the files that the repository refers to as the sources."
                ) from None
            if fault.kind == "missing":
                raise DamagedStore(
                    f"{key} in {self.location.name} is lost ({fault.detail}).\n"
                    "Restore the repository. Collect no garbage in it while a job reads it."
                ) from None
            raise
        download_meter.add(len(data or b"") if self.location.remote else 0)
        return data


def _request(part: slice) -> ByteRequest:
    if part.stop is not None:
        return RangeByteRequest(part.start or 0, part.stop)
    return SuffixByteRequest(-part.start) if part.start < 0 else OffsetByteRequest(part.start)
