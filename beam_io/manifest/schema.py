"""The manifest: what a store was made from, and the checksum of each object.

msgspec checks the types, and `json` makes the text. Only it keeps the NaN that an attribute may be,
and the lone surrogates that a file's name may hold.
"""

import json
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct

from beam_io.errors import DamagedStore, TargetConflict
from beam_io.manifest import migration
from beam_io.manifest.sources import SourceRecord
from beam_io.manifest.states import AtlasState, State
from beam_io.storage.referenced_files import ReferencedFile

VERSION = 3
Checksum = tuple[int, int]
"""An object's size and CRC-32C."""


@dataclass(frozen=True)
class WriteResult:
    """A store that has been committed. The figures count only what this job did.

    results | beam.Map(lambda result: print(result.target, *result.notes))
    """

    target: str
    files: int
    bytes_downloaded: int
    bytes_written: int
    """Of chunks and shards, after compression."""
    chunks: int
    notes: tuple[str, ...] = ()
    """Every decision that changed how data is stored, and every warning."""
    snapshot: str | None = None
    """In an Icechunk repository, the snapshot that holds the store."""


class SavedArray(Struct, frozen=True, omit_defaults=True):
    """An `ArraySpec` without its attributes, which the store's own metadata holds."""

    shape: tuple[int, ...]
    dtype: str | list[tuple[Any, ...]]
    chunks: tuple[int, ...]
    shards: tuple[int, ...] | None
    fill: str | None
    """The value's bytes, in hexadecimal."""
    dims: tuple[str, ...] | None
    separator: str
    compressor: dict[str, Any] | msgspec.UnsetType | None = msgspec.UNSET
    """Unset for the store's own, and None for no compression."""
    filters: dict[str, Any] | None = None


class Recipe(Struct, frozen=True, kw_only=True):
    """What a job makes its store from. An unfinished job leaves one too."""

    fingerprint: str
    """The same for two jobs that would write the same values. Empty if it is not known."""
    outline: str = ""
    """A digest of all arrays' and groups' metadata. Empty unless one job is known to have made
    it all."""
    evidence: str = ""
    """As in `Layout`."""
    options: dict[str, Any]
    sources: list[SourceRecord]
    arrays: dict[str, SavedArray] = {}


class Manifest(Recipe, frozen=True, kw_only=True):
    """The recipe of a committed store, with what verifying it and appending to it take."""

    version: int = VERSION
    format: str
    zarr_format: Literal[2, 3]
    compressor: Literal["zstd", "lz4", "none"]
    job: str
    result: WriteResult
    state: State
    referenced_files: list[ReferencedFile] = []
    """The files that references name."""
    checksum: Literal["crc32c"] = "crc32c"
    objects: dict[str, Checksum]

    def __post_init__(self) -> None:
        if isinstance(self.state, AtlasState) and len(self.state.samples) != len(self.sources):
            raise ValueError("An atlas has one sample for each source.")


def as_json(record: Struct) -> dict[str, Any]:
    """A record as the dictionaries and lists that `json.dumps` takes."""
    return msgspec.to_builtins(record, enc_hook=lambda scalar: np.asarray(scalar).item())


def to_bytes(record: Struct) -> bytes:
    return json.dumps(as_json(record)).encode()


def read_manifest(saved: object, store: str) -> Manifest:
    """The manifest that any release wrote for that store, given as bytes or as parsed JSON."""
    try:
        document: Any = json.loads(saved) if isinstance(saved, bytes) else saved
        if document["version"] > VERSION:
            raise TargetConflict(f"{store} was written by a newer beam_io.\nUpgrade beam_io.")
        if document["version"] < VERSION:
            document = migration.manifest(document) | {"version": VERSION}
        return msgspec.convert(document, Manifest)
    except (ValueError, LookupError, TypeError, AttributeError, msgspec.ValidationError):
        raise damaged(store) from None


def damaged(store: str) -> DamagedStore:
    return DamagedStore(
        f'The manifest of {store} is damaged.\nWrite the store again with if_exists="replace".'
    )
