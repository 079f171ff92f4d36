"""Chooses the kind of target for a job, and opens a finished store of any kind.

The kinds are plain Zarr, the main branch of an Icechunk repository, and kerchunk references.
"""

import importlib.util
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from beam_io.engine.target import IfExists
from beam_io.errors import InvalidArgument, TargetConflict
from beam_io.storage.folder import open_folder
from beam_io.storage.location import Location
from beam_io.targets.base import StoreTarget
from beam_io.targets.codec import Compressor, ZarrFormat
from beam_io.targets.decision import unfinished
from beam_io.targets.kerchunk import formats
from beam_io.targets.kerchunk.formats import JsonFile, StoredReferences
from beam_io.targets.kerchunk.target import JsonTarget, ParquetTarget
from beam_io.targets.repository_files import check_repository, is_repository
from beam_io.targets.stored import CommittedStore, Published
from beam_io.targets.zarr import claim, zarr2_lock
from beam_io.targets.zarr.target import ZarrTarget


def choose_target(
    target: object,
    zarr_format: ZarrFormat | None = None,
    compressor: Compressor = "zstd",
    if_exists: IfExists = "fail",
    storage_options: Mapping[str, object] | None = None,
    icechunk: bool = False,
    plain_format: ZarrFormat = 3,
) -> StoreTarget:
    """Checks the options as users give them, and touches no storage.

    `plain_format` is for a plain store, if `zarr_format` is None.
    """
    if not isinstance(icechunk, bool):
        raise InvalidArgument(f"icechunk must be True or False, not {icechunk!r}.")
    given = plain_format if zarr_format is None else zarr_format
    either = EitherTarget.of(target, given, compressor, if_exists, storage_options)
    either = replace(either, repository_format=zarr_format or 3)
    return either.as_repository() if icechunk else either


def reference_target(
    target: object,
    icechunk: bool,
    if_exists: IfExists,
    storage_options: Mapping[str, object] | None,
) -> StoreTarget:
    """Gives the target for references: by its suffix one of kerchunk's, or else a repository.

    It checks the options as users give them, and touches no storage.
    """
    if if_exists in ("append", "update"):
        raise InvalidArgument(
            f"References cannot take if_exists={if_exists!r}. Give all the sources, with "
            'if_exists="replace" (--if-exists replace): only their headers are read.'
        )
    if not isinstance(icechunk, bool):
        raise InvalidArgument(f"icechunk must be True or False, not {icechunk!r}.")
    # kerchunk's readers take Zarr 2.
    given = _ExistingRepositoryTarget.of(target, 2, "zstd", if_exists, storage_options)
    given = replace(given, appendable=False)
    url = given.location.url
    if icechunk:
        return given.as_repository()
    if not url.endswith((".json", ".parquet", ".parq")):
        return given
    formats.check_extra()
    if ".json" in url and not url.endswith(".json"):
        raise InvalidArgument(
            f"fsspec would read {given.location.name} as JSON.\nTake .json out of its path."
        )
    kind = JsonTarget if url.endswith(".json") else ParquetTarget
    return kind(given.location, given.codec, if_exists, appendable=False)


@dataclass(frozen=True)
class EitherTarget(ZarrTarget):
    """Plain Zarr, unless a repository is asked for or the launch finds one there.

    Only the launch imports icechunk. That starts threads, after which no worker can be forked.
    """

    repository_format: ZarrFormat = 3
    icechunk: bool = False

    def as_repository(self) -> Self:
        """Returns this target as one that must be an Icechunk repository."""
        _check_extra("icechunk=True")
        check_repository(self.location, self.repository_format)
        return replace(self, icechunk=True)

    def is_vacant(self) -> bool:
        return not self.icechunk and super().is_vacant()

    def _as_found(self) -> StoreTarget:
        if not self.icechunk and not is_repository(open_folder(self.location)):
            return super()._as_found()
        _check_extra(f"{self.location.name} is an Icechunk repository, which")
        check_repository(self.location, self.repository_format)
        from beam_io.targets.icechunk.target import IcechunkTarget

        codec = replace(self.codec, zarr_format=3)
        found = IcechunkTarget(self.location, codec, self.if_exists, watcher=self.watcher)
        return replace(found, dry_run=self.dry_run, appendable=self.appendable)._as_found()


@dataclass(frozen=True)
class _ExistingRepositoryTarget(EitherTarget):
    """A target for references whose format was not given, so it must be a repository already."""

    def _as_found(self) -> StoreTarget:
        if not self.icechunk and not is_repository(open_folder(self.location)):
            raise InvalidArgument(
                f"{self.location.name} does not say how to store the references.\nEnd it in "
                ".json or .parquet for kerchunk, or set icechunk=True (--icechunk)."
            )
        return super()._as_found()


def find_store(location: Location, snapshot: str | None = None) -> CommittedStore | None:
    """Opens a store of any kind, or returns None if there is none that beam_io wrote."""
    folder = open_folder(location)
    if (file := JsonFile.at(location)) is not None:
        return file.stored(file.references() or {})
    if not is_repository(folder):
        found = Published.open(folder)
        in_parquet = found and next(iter(found.manifest.objects), "").endswith(".parq")
        return StoredReferences.in_parquet(found) if found and in_parquet else found
    _check_extra(f"{location.name} is an Icechunk repository, which")
    from beam_io.targets.icechunk.repository import Repository
    from beam_io.targets.icechunk.snapshot import Snapshot

    if (repository := Repository.open(location)) is None:
        return None
    return Snapshot.open(repository, snapshot or repository.tip())


def open_store(location: Location, snapshot: str | None = None) -> CommittedStore:
    """Opens a finished store of any kind, or raises an error that says what is there instead."""
    folder = open_folder(location)
    if JsonFile.at(location) is not None:
        stored, what = find_store(location), "has no beam_io manifest"
    elif is_repository(folder):
        stored, what = find_store(location, snapshot), "has no store by beam_io on its main branch"
    elif claim.holds_store(folder):
        stored, what = find_store(location), "has no beam_io manifest"
        zarr2_lock.check_open(folder)
    else:
        stored, what = None, "holds no Zarr store"
    if stored is None and claim.read(folder):
        raise unfinished(location.name)
    if stored is None:
        raise TargetConflict(f"{location.name} {what}.\nGive the target of a finished job.")
    return stored


def _check_extra(subject: str) -> None:
    if importlib.util.find_spec("icechunk") is None:
        raise InvalidArgument(
            f'{subject} needs the icechunk package.\nRun: pip install "beam-io[icechunk]"'
        )
