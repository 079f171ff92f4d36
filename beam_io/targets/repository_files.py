"""Recognises an Icechunk repository by its files, without importing icechunk."""

from beam_io.errors import InvalidArgument
from beam_io.storage.folder import Folder
from beam_io.storage.location import Location
from beam_io.targets.zarr import claim

ROOTS = {1: "refs/branch.main/ref.json", 2: "repo"}
"""The file that makes a folder a repository, in each of Icechunk's formats. It is written last."""
BEGUN = f"{claim.WORK}/repository"
"""The file that is written first, so that half a repository is not taken for someone's files."""


def root_of(folder: Folder) -> str | None:
    """Returns the one of `ROOTS` that the folder has, or None."""
    return next((key for key in reversed(ROOTS.values()) if folder.get(key, (0, 1))), None)


def is_repository(folder: Folder) -> bool:
    """Says whether the folder is a repository, or one that a job has begun to create."""
    names = folder.names()
    if claim.WORK in names and folder.get(BEGUN) is not None:
        return True
    return "snapshots" in names and root_of(folder) is not None


def check_repository(location: Location, zarr_format: int) -> None:
    """Refuses what Icechunk cannot do, or not in the way that was asked. Touches no storage."""
    if zarr_format != 3:
        raise InvalidArgument(
            f"An Icechunk repository such as {location.name} holds only Zarr 3.\n"
            "Leave zarr_format (--zarr-format) out, or write plain Zarr to another target."
        )
    if location.remote and not location.backend.is_bucket:
        raise InvalidArgument(
            f"Icechunk cannot reach {location.name}.\nUse a path, gs:// or s3://."
        )
    if location.is_bucket_root:
        raise InvalidArgument(
            f"A repository cannot lie at the root of {location.name}.\nAdd a folder to the target."
        )
    ignored = "s3_additional_kwargs" if location.url.startswith("s3") else "requester_pays"
    if location.options.get(ignored):
        raise InvalidArgument(
            f"Icechunk would ignore the storage option {ignored}.\nRemove it, or write plain Zarr."
        )
