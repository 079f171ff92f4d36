"""Checking a published store against its manifest."""

from dataclasses import dataclass

from beam_io.errors import TargetConflict
from beam_io.planning import grid
from beam_io.planning.grid import Cell
from beam_io.planning.layout import ArraySpec
from beam_io.storage.folder import open_folder
from beam_io.storage.location import Location
from beam_io.storage.prefetch import ahead
from beam_io.text import MiB
from beam_io.writing import claim
from beam_io.writing.destination import TargetState
from beam_io.writing.manifest import Published, holds


@dataclass(frozen=True)
class Verdict:
    target: str
    objects: int
    bytes: int
    lost: list[str]
    altered: list[str]

    @property
    def ok(self) -> bool:
        return not self.lost and not self.altered


def verify(location: Location) -> Verdict:
    """Read every object. All-fill chunks are written too, so an absent one is always a loss."""
    folder = open_folder(location)
    state = TargetState.of(folder)
    stored = Published.open(folder) if state.published else None
    if stored is None and state.claimed:
        raise claim.unfinished(location.name)
    if stored is None:
        what = "has no beam_io manifest" if state.published else "holds no Zarr store"
        raise TargetConflict(f"{location.name} {what}.\nGive the target of a finished job.")
    codec, seals = stored.manifest.codec, stored.manifest.objects

    def judge(item: tuple[ArraySpec, Cell]) -> tuple[str, bool | None]:
        key = codec.key(*item)
        data = folder.get(key)
        return key, None if data is None else holds(codec, *item, data, seals[key])

    items = [
        (a, cell)
        for a in stored.arrays.values()
        for cell in grid.cells(grid.whole(a.shape), a.unit)
    ]
    found = dict(ahead(judge, items, lambda item: seals[codec.key(*item)][0], most=256 * MiB))
    described = [key for array in stored.arrays.values() for key in codec.documents(array)]
    found |= {key: None for key in described if folder.get(key) is None}
    return Verdict(
        location.name,
        len(items),
        sum(size for size, _ in seals.values()),
        [key for key, sound in found.items() if sound is None],
        [key for key, sound in found.items() if sound is False],
    )
