"""This module builds the tables of arrays and sources, from the manifest alone."""

import collections
import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import structs

from beam_io.engine.compression import Compression
from beam_io.engine.layout import ArraySpec
from beam_io.manifest.schema import Manifest
from beam_io.manifest.sources import SourceRecord
from beam_io.targets.stored import CommittedStore
from beam_io.text import format_size

MOST_ARRAYS = 500
MOST_SOURCES = 1000


def source_files(records: Sequence[SourceRecord]) -> tuple[str, list[SourceRecord]]:
    """Returns the folder that all sources share, and their records with names relative to it."""
    paths = [record.name.partition("?")[0] for record in records]
    # What the first and the last in order share, all of them do.
    ends = (path.split("/")[:-1] for path in (min(paths, default=""), max(paths, default="")))
    shared = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*ends, strict=False))
    folder = "".join(f"{part}/" for part, _ in shared)
    return folder, [structs.replace(own, name=own.name.removeprefix(folder)) for own in records]


@dataclass(frozen=True)
class ArrayRow:
    """One row of the table of arrays, formatted for the page."""

    path: str
    dtype: str
    shape: str
    chunks: str
    shards: str
    codec: str
    size: str
    stored: str
    ratio: str


def array_rows(store: CommittedStore) -> list[ArrayRow]:
    """Returns the rows of the table of arrays, the largest first."""
    manifest = store.manifest
    stored = stored_bytes(manifest)
    arrays = sorted(store.arrays.values(), key=lambda array: (-array.nbytes, array.path))
    rows = []
    for array in arrays[:MOST_ARRAYS]:
        text, size = array.dtype == object, 0 if array.virtual else stored[array.path]
        rows.append(
            ArrayRow(
                array.path,
                "text" if text else "record" if array.dtype.names else str(array.dtype),
                _shape(array.shape, array.dims),
                _shape(array.chunks),
                _shape(array.shards) if array.shards else "",
                _codec(array, manifest),
                "" if text else format_size(array.nbytes),
                "in the sources" if array.virtual else format_size(size) if size else "",
                f"{array.nbytes / size:,.1f}" if size and not text else "",
            )
        )
    return rows


def stored_bytes(manifest: Manifest) -> collections.Counter[str]:
    """Sums the sizes of the stored objects by array. An object's key begins with its array's
    path."""
    sizes = collections.Counter[str]()
    for key, (size, _) in manifest.objects.items():
        while key and key not in manifest.arrays:
            key = key.rpartition("/")[0]
        sizes[key] += size
    return sizes


def _shape(sizes: Sequence[int], dims: Sequence[str] | None = None) -> str:
    parts = (f"{dims[i]}\N{NO-BREAK SPACE}{n:,}" if dims else f"{n:,}" for i, n in enumerate(sizes))
    return " \N{MULTIPLICATION SIGN} ".join(parts) or "scalar"


def _codec(array: ArraySpec, manifest: Manifest) -> str:
    """Names an array's compression in a few words."""
    if array.filters is not None:
        return str(array.filters)
    own = array.compressor or Compression.of(manifest.compressor)
    if (config := json.loads(own.in_zarr(manifest.zarr_format).config)) is None:
        return "none"
    if config["id"] == "blosc":
        return f"Blosc {config['cname']} {config['clevel']}"
    return f"{config['id']} {config['level']}"
