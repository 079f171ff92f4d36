"""Where and how a job writes, and whether the target's present state allows it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from beam_io.errors import InvalidArgument, TargetConflict
from beam_io.storage import checks
from beam_io.storage.checks import Landmark
from beam_io.storage.folder import Folder, open_folder
from beam_io.storage.location import Location
from beam_io.text import check_choice, listed, parse_size
from beam_io.writing import claim
from beam_io.writing.codec import COMPRESSORS, Codec
from beam_io.writing.metadata import ROOT_KEYS


@dataclass(frozen=True)
class Destination:
    location: Location
    codec: Codec
    if_exists: str
    max_memory: int | None
    scratch: Location
    landmark: Landmark | None = None
    dry_run: bool = False

    @classmethod
    def of(
        cls,
        target: Any,
        zarr_format: int = 3,
        compressor: str = "zstd",
        max_memory: int | str | None = None,
        if_exists: str = "fail",
        storage_options: Mapping[str, Any] | None = None,
        scratch: Any = None,
    ) -> "Destination":
        """Checks the options as users give them, and touches no storage."""
        check_choice(zarr_format, (3, 2), "zarr_format")
        check_choice(compressor, tuple(COMPRESSORS), "compressor")
        check_choice(if_exists, ("fail", "replace", "append", "resume"), "if_exists")
        location = Location.of(target, storage_options)
        location = replace(location, url=location.url.rstrip("/") or "/")
        if scratch is None:
            # Nothing lies beside a bucket's root.
            is_bucket = location.kind in ("gcs", "s3") and location.url.count("/") == 2
            suffix = f"/{claim.WORK}/scratch" if is_bucket else ".scratch"
            scratch = replace(location, url=location.url + suffix)
        scratch = Location.of(scratch)
        if scratch.kind == location.kind and not scratch.options:
            scratch = replace(scratch, options=location.options)
        if location.kind == "local" and f"{scratch.url}/".startswith(location.url + "/"):
            raise InvalidArgument("scratch must lie outside the target.")
        budget = None if max_memory is None else parse_size(max_memory, "max_memory")
        return cls(location, Codec(zarr_format, compressor), if_exists, budget, scratch)

    def checked_at_launch(self) -> "Destination":
        self.check_access()
        self.check_state()
        return replace(self, landmark=Landmark.at(self.location))

    def check_access(self) -> None:
        if self.landmark is not None:
            self.landmark.check(self.location)
        checks.check_writable(self.location, "target")

    def check_state(self) -> "TargetState":
        """Refuse a target that `if_exists` does not allow this job to change."""
        state = TargetState.of(open_folder(self.location))
        name = self.location.name
        if state.foreign:
            raise TargetConflict(
                f"{name} is not empty, and is not a Zarr store: it holds {listed(state.names)}.\n"
                "Nothing there is ever deleted. Choose another target."
            )
        if self.if_exists == "fail" and state.published:
            raise TargetConflict(
                f"{name} already holds a store.\n"
                'Choose another target, or set if_exists to "replace" '
                'or "append" (--if-exists).'
            )
        if self.if_exists == "fail" and state.claimed:
            raise claim.unfinished(name)
        return state


@dataclass(frozen=True)
class TargetState:
    names: list[str]
    published: bool
    claimed: bool

    @classmethod
    def of(cls, folder: Folder) -> "TargetState":
        names = claim.contents(folder)
        claimed = folder.get(claim.KEY) is not None
        roots = [key for key in ROOT_KEYS if key in names and key != ".zmetadata"]
        return cls(names, any(_is_zarr(folder.get(key)) for key in roots), claimed)

    @property
    def foreign(self) -> bool:
        return bool(self.names) and not self.published and not self.claimed


def _is_zarr(document: bytes | None) -> bool:
    try:
        return "zarr_format" in json.loads(document or b"")
    except (ValueError, TypeError):
        return False
