"""This module defines the manifest: what a store was made from, and the checksum of each object.

msgspec checks the types, but `json` makes the text. Only `json` keeps the NaN that an attribute may
be, and the lone surrogates that a file's name may hold.
"""

import json
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
import numpy as np
from msgspec import Struct

from beam_io.errors import DamagedStore, TargetConflict
from beam_io.manifest import migration
from beam_io.manifest.skipped import SkippedFile
from beam_io.manifest.sources import SourceRecord
from beam_io.manifest.states import AtlasState, State
from beam_io.storage.referenced_files import ReferencedFile

VERSION = 3
Checksum = tuple[int, int]
"""An object's size and CRC-32C."""


@dataclass(frozen=True)
class FilledGap:
    """Consecutive steps that no source has, and that the store holds as missing values."""

    dim: str
    first: str
    last: str
    steps: int


@dataclass(frozen=True)
class WriteResult:
    """A store that has been committed. The figures count only what this job did.

    results | beam.Map(lambda result: print(result.target, *result.notes))
    """

    target: str
    files: int
    bytes_downloaded: int
    bytes_written: int
    """The size of the chunks and shards that were written, after compression."""
    chunks: int
    notes: tuple[str, ...] = ()
    """Every decision that changed how data is stored, and every warning."""
    snapshot: str | None = None
    """In an Icechunk repository, the snapshot that holds the store."""
    filled: tuple[FilledGap, ...] = ()
    """All gaps that the store has filled and still waits for, whichever job filled them."""
    skipped: tuple[SkippedFile, ...] = ()
    """The missing and unreadable files that this job left out, each with its cause."""


class SavedArray(Struct, frozen=True, omit_defaults=True):
    """An `ArraySpec` without its attributes, which the store's own metadata holds."""

    shape: tuple[int, ...]
    dtype: str | list[tuple[Any, ...]]
    chunks: tuple[int, ...]
    shards: tuple[int, ...] | None
    fill: str | None
    """The bytes of the fill value, in hexadecimal."""
    dims: tuple[str, ...] | None
    separator: str
    compressor: dict[str, Any] | msgspec.UnsetType | None = msgspec.UNSET
    """The array's compressor. It is unset if that is the store's, and None for no compression."""
    filters: dict[str, Any] | None = None


class Recipe(Struct, frozen=True, kw_only=True):
    """The sources and options that a job makes its store from. An unfinished job leaves one too, so
    that a later job can tell whether to resume it."""

    fingerprint: str
    """A digest that two jobs share if they would write the same values. It is empty if unknown."""
    outline: str = ""
    """A digest of the metadata of all arrays and groups. It is empty unless one job is known to
    have made them all."""
    evidence: str = ""
    """The `Layout.evidence` of the job."""
    options: dict[str, Any]
    sources: list[SourceRecord]
    arrays: dict[str, SavedArray] = {}


class Manifest(Recipe, frozen=True, kw_only=True):
    """The recipe of a committed store, with what is needed to verify it and to append to it."""

    version: int = VERSION
    format: str
    zarr_format: Literal[2, 3]
    compressor: Literal["zstd", "lz4", "none"]
    job: str
    result: WriteResult
    state: State
    referenced_files: list[ReferencedFile] = []
    """The files that the store's references point into."""
    skipped: tuple[SkippedFile, ...] = ()
    """The files that any job left out, and that have not arrived since."""
    checksum: Literal["crc32c"] = "crc32c"
    objects: dict[str, Checksum]
    """The checksum of each object that jobs wrote, by its key."""

    def __post_init__(self) -> None:
        if isinstance(self.state, AtlasState) and len(self.state.samples) != len(self.sources):
            raise ValueError("An atlas has one sample for each source.")


def as_json(record: Struct) -> dict[str, Any]:
    """Returns a record as the dictionaries and lists that `json.dumps` takes."""
    return msgspec.to_builtins(record, enc_hook=lambda scalar: np.asarray(scalar).item())


def to_bytes(record: Struct) -> bytes:
    return json.dumps(as_json(record)).encode()


def read_manifest(saved: object, store: str) -> Manifest:
    """Reads a manifest of any release, from bytes or parsed JSON. `store` names it in errors."""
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
