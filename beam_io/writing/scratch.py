"""Scratch objects, which carry values and summaries from the first pass to the second.

A slab is stored as consecutive tiles, one per second-pass task that it meets, in C order. Each
tile ends in a checksum. Offsets follow from the two grids, so no index is needed.
"""

import contextlib
import math
import os
import struct
from collections.abc import Iterator, Sequence

import numpy as np
import xxhash

from beam_io.errors import DamagedStore
from beam_io.planning import grid
from beam_io.planning.grid import Cell, Region
from beam_io.planning.routes import Route
from beam_io.planning.values import digest
from beam_io.storage import checks
from beam_io.storage.folder import each, open_folder
from beam_io.storage.location import Location
from beam_io.storage.prefetch import ahead
from beam_io.text import MiB

FORMAT = "v1"
_SEAL = 8
_MARKER = "ready"


class Scratch:
    def __init__(self, place: Location, target: Location, fingerprint: str) -> None:
        self._place = place
        self._all = f"beam-io-{FORMAT}-{digest(target.name)[:12]}"
        self._own = fingerprint
        self._folder = open_folder(place / self._all / fingerprint)

    def prepare(self) -> None:
        outer = open_folder(self._place / self._all)
        for name in set(outer.names()) - {self._own}:
            outer.delete_tree(name)
        self._folder.put(_MARKER, b"")

    def check_visible(self) -> None:
        if self._folder.get(_MARKER) is None:
            raise checks.not_shared(
                self._place, "the scratch folder that the job prepared is not there"
            )

    def existing(self) -> set[str]:
        return set(self._folder.entries())

    def size(self) -> int:
        """Bytes that earlier jobs on this target have left, which this one reuses or removes."""
        return sum(entry.size for entry in open_folder(self._place).entries(self._all).values())

    def remove(self) -> None:
        open_folder(self._place).delete_tree(self._all)
        if self._place.kind == "local" and self._place.url.endswith(".scratch"):
            with contextlib.suppress(OSError):
                os.rmdir(self._place.url)

    @staticmethod
    def key(kind: str, route: Route, cell: Cell) -> str:
        """Both grids are in the name, since a resumed job may have chosen others."""
        return f"{kind}-{digest(route.family.path, route.slab, route.box)[:12]}.{'.'.join(map(str, cell))}"

    def write_slab(self, route: Route, cell: Cell, values: np.ndarray) -> None:
        slab = route.region(cell, route.first_box)
        data = np.empty(values.nbytes + _SEAL * grid.count_cells(slab, route.box), np.uint8)
        for _, tile in grid.split(slab, route.box):
            start, stop = _span(route, slab, tile)
            body = data[start : stop - _SEAL]
            body.view(values.dtype).reshape(grid.shape_of(tile))[...] = values[
                grid.slices(grid.relative(tile, slab))
            ]
            data[stop - _SEAL : stop] = np.frombuffer(_seal(body.data, tile), np.uint8)
        self._folder.put(self.key("slab", route, cell), data.data)

    def read_box(self, route: Route, region: Region, out: np.ndarray) -> None:
        def read_tile(part: tuple[Cell, Region]) -> None:
            cell, tile = part
            span = _span(route, route.region(cell, route.first_box), tile)
            body = self._unsealed(self.key("slab", route, cell), span, tile)
            values = np.frombuffer(body, out.dtype).reshape(grid.shape_of(tile))
            out[grid.slices(grid.relative(tile, region))] = values

        threads = min(max(32 * MiB // (math.prod(route.tile) * out.itemsize), 1), 32)
        each(self._folder, read_tile, grid.split(region, route.first_box), threads)

    def write_summaries(self, route: Route, cell: Cell, summaries: Sequence[bytes]) -> None:
        body = b"".join(struct.pack("<Q", len(summary)) + summary for summary in summaries)
        self._folder.put(self.key("summary", route, cell), body + _seal(body, cell))

    def read_summaries(self, route: Route, region: Region) -> Iterator[bytes]:
        def read(cell: Cell) -> memoryview:
            return self._unsealed(self.key("summary", route, cell), None, cell)

        cells = grid.cells(grid.intersect(region, route.family.new), route.first_box)
        for body in ahead(read, cells, lambda _: 2 * MiB):
            while body:
                (size,) = struct.unpack_from("<Q", body)
                yield bytes(body[8 : 8 + size])
                body = body[8 + size :]

    def _unsealed(self, key: str, span: tuple[int, int] | None, place: object) -> memoryview:
        data = memoryview(self._folder.get(key, span) or b"")
        if data[-_SEAL:] != _seal(data[:-_SEAL], place):
            self.check_visible()
            self._folder.delete(key)
            raise DamagedStore(
                f"The scratch object {self._folder.location.name}/{key} is lost or altered.\n"
                'Run the job again with if_exists="resume", which makes it anew.'
            )
        return data[:-_SEAL]


def _seal(body: bytes | memoryview, place: object) -> bytes:
    return xxhash.xxh3_64_digest(body, seed=xxhash.xxh3_64_intdigest(repr(place).encode()))


def _span(route: Route, slab: Region, tile: Region) -> tuple[int, int]:
    """Where a tile and its checksum lie in the slab's object."""
    slab_shape, tile_shape = grid.shape_of(slab), grid.shape_of(tile)
    elements = tiles = 0
    for axis, cells in enumerate(grid.cell_ranges(slab, route.box)):
        before = tile[axis][0] - slab[axis][0]
        elements += math.prod(tile_shape[:axis]) * before * math.prod(slab_shape[axis + 1 :])
        tiles = tiles * len(cells) + tile[axis][0] // route.box[axis] - cells.start
    start = elements * route.family.item_bytes + tiles * _SEAL
    return start, start + math.prod(tile_shape) * route.family.item_bytes + _SEAL
