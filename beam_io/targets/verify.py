"""Checking a published store against its manifest."""

from dataclasses import dataclass, field

from beam_io import events
from beam_io.engine import grid
from beam_io.engine.grid import ChunkIndex
from beam_io.engine.layout import ArraySpec
from beam_io.storage.backend import Options
from beam_io.storage.location import Location
from beam_io.storage.prefetch import ahead
from beam_io.targets.codec import checksum
from beam_io.targets.kerchunk.formats import StoredReferences
from beam_io.targets.stored import CommittedStore, holds
from beam_io.targets.stores import open_store
from beam_io.text import MiB


@dataclass(frozen=True)
class Verdict:
    """What `verify` found: how much it checked, and the keys that are lost or altered."""

    target: str
    objects: int
    bytes: int
    lost: list[str]
    altered: list[str]
    changed: dict[str, str] = field(default_factory=dict)
    """For a store of references, how each source that has changed differs, by its URL."""

    @property
    def ok(self) -> bool:
        return not (self.lost or self.altered or self.changed)


def verify(location: Location, source_options: Options | None = None) -> Verdict:
    """Reads every object, and asks for the version of every source that references name."""
    stored = open_store(location)
    found = _check_files(stored) if isinstance(stored, StoredReferences) else _check_chunks(stored)
    files = stored.manifest.referenced_files
    asked = ahead(lambda file: file.change(location, source_options), files, lambda _: 0)
    changes = events.tracked("Checking", asked, len(files))
    return Verdict(
        location.name,
        len(stored.manifest.objects),
        sum(size for size, _ in stored.manifest.objects.values()),
        [key for key, sound in found.items() if sound is None],
        [key for key, sound in found.items() if sound is False],
        {file.url: change for file, change in zip(files, changes, strict=True) if change},
    )


def _check_files(stored: StoredReferences) -> dict[str, bool | None]:
    """Maps each file of references to True if it is intact, False if altered, and None if lost."""

    def judge(key: str) -> tuple[str, bool | None]:
        data = stored.objects.get(key)
        return key, None if data is None else checksum(data) == checksums[key]

    checksums = stored.manifest.objects
    return dict(ahead(judge, checksums, lambda key: checksums[key][0]))


def _check_chunks(stored: CommittedStore) -> dict[str, bool | None]:
    """Maps each chunk's key to True if it is intact, False if altered, and None if lost.

    Chunks of only fill values are written too, so an absent one is always a loss. Lost metadata
    files are included.
    """
    folder = stored.objects
    codec, checksums = stored.codec, stored.manifest.objects

    def judge(item: tuple[ArraySpec, ChunkIndex]) -> tuple[str, bool | None]:
        key = codec.key(*item)
        data = folder.get(key)
        return key, None if data is None else holds(codec, *item, data, checksums[key])

    items = [
        (a, index)
        for a in stored.arrays.values()
        if not a.virtual
        for index in grid.indexes(grid.whole(a.shape), a.write_chunks)
    ]
    judged = ahead(judge, items, lambda item: checksums[codec.key(*item)][0], most=256 * MiB)
    found = dict(events.tracked("Verifying", judged, len(items)))
    documents = ["zarr.json"] if codec.zarr_format == 3 else [".zarray", ".zattrs"]
    described = [f"{path}/{name}" for path in stored.arrays for name in documents]
    return found | {key: None for key in described if folder.get(key) is None}
