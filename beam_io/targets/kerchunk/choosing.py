"""Which target takes references: by the suffix one of kerchunk's, or else a repository."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from beam_io.engine.target import IfExists, Target
from beam_io.errors import InvalidArgument
from beam_io.storage.folder import open_folder
from beam_io.targets.base import StoreTarget
from beam_io.targets.kerchunk.formats import check_extra
from beam_io.targets.kerchunk.target import JsonTarget, ParquetTarget
from beam_io.targets.repository_files import is_repository
from beam_io.targets.stores import EitherTarget


def reference_target(
    target: object,
    icechunk: bool,
    if_exists: IfExists,
    storage_options: Mapping[str, object] | None,
) -> Target:
    """Checks the options as users give them, and touches no storage."""
    if if_exists in ("append", "update"):
        raise InvalidArgument(
            f"References cannot take if_exists={if_exists!r}. Give all the sources, with "
            'if_exists="replace" (--if-exists replace): only their headers are read.'
        )
    if not isinstance(icechunk, bool):
        raise InvalidArgument(f"icechunk must be True or False, not {icechunk!r}.")
    # kerchunk's readers take Zarr 2.
    given = replace(_Unnamed.of(target, 2, "zstd", if_exists, storage_options), appendable=False)
    url = given.location.url
    if icechunk:
        return given.as_repository()
    if not url.endswith((".json", ".parquet", ".parq")):
        return given
    check_extra()
    if ".json" in url and not url.endswith(".json"):
        raise InvalidArgument(
            f"fsspec would read {given.location.name} as JSON.\nTake .json out of its path."
        )
    kind = JsonTarget if url.endswith(".json") else ParquetTarget
    return kind(given.location, given.codec, if_exists, appendable=False)


@dataclass(frozen=True)
class _Unnamed(EitherTarget):
    """Without a suffix or the flag, only a repository that is there already will do."""

    def _as_found(self) -> StoreTarget:
        if not self.icechunk and not is_repository(open_folder(self.location)):
            raise InvalidArgument(
                f"{self.location.name} does not say how to store the references.\nEnd it in "
                ".json or .parquet for kerchunk, or set icechunk=True (--icechunk)."
            )
        return super()._as_found()
