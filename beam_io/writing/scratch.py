"""Scratch objects, which carry values and summaries from the first pass to the second.

A slab is stored as a table of offsets, and then one tile for each second-pass task that it meets,
in C order. Each tile is compressed with lz4, and ends in a checksum.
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
from beam_io.writing.codec import compress, decompress

FORMAT = "v1"
_SEAL = 8
_TILE_OVERHEAD = 64
"""More than the seal and Blosc's header."""
_MARKER = "ready"
_SPILL = "spill"


class Scratch:
    def __init__(self, place: Location, target: Location, fingerprint: str) -> None:
        self._place = place
        self._all = f"beam-io-{FORMAT}-{digest(target.name)[:12]}"
        self._own = fingerprint
        self._folder = open_folder(place / self._all / fingerprint)

    @property
    def spill(self) -> Location:
        """For loaded values, which are set aside before the job has a fingerprint."""
        return self._place / self._all / _SPILL

    def remove_spill(self) -> None:
        outer = open_folder(self._place / self._all)
        outer.delete_tree(_SPILL)
        if not outer.names():
            self.remove()

    def prepare(self) -> None:
        outer = open_folder(self._place / self._all)
        for name in set(outer.names()) - {self._own, _SPILL}:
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
        entries = open_folder(self._place).entries(self._all)
        return sum(entry.size for key, entry in entries.items() if f"/{_SPILL}/" not in key)

    def remove(self) -> None:
        open_folder(self._place).delete_tree(self._all)
        if self._place.kind == "local" and self._place.url.endswith(".scratch"):
            with contextlib.suppress(OSError):
                os.rmdir(self._place.url)

    @staticmethod
    def key(kind: str, route: Route, cell: Cell) -> str:
        """Both grids are in the name, since a resumed job may have chosen others."""
        grids = digest(route.family.path, route.slab, route.box)[:12]
        return f"{kind}-{grids}.{'.'.join(map(str, cell))}"

    def write_slab(self, route: Route, cell: Cell, values: np.ndarray) -> None:
        slab = route.region(cell, route.first_box)
        tiles = [tile for _, tile in grid.split(slab, route.box)]
        offsets = [8 * (len(tiles) + 1)]
        data = np.empty(offsets[0] + values.nbytes + _TILE_OVERHEAD * len(tiles), np.uint8).data
        for tile in tiles:
            body = compress("lz4", values[grid.slices(grid.relative(tile, slab))])
            offsets.append(end := offsets[-1] + len(body) + _SEAL)
            data[offsets[-2] : end - _SEAL], data[end - _SEAL : end] = body, _seal(body, tile)
        data[: offsets[0]] = np.array(offsets, "<u8").tobytes()
        self._folder.put(self.key("slab", route, cell), data[: offsets[-1]])

    def read_box(self, route: Route, region: Region, out: np.ndarray) -> None:
        def read_tile(part: tuple[Cell, Region]) -> None:
            cell, tile = part
            key, at = self.key("slab", route, cell), 8 * _ordinal(route, cell, tile)
            start, stop = struct.unpack(
                "<QQ", (self._folder.get(key, (at, at + 16)) or b"").ljust(16, b"\0")
            )
            # If the table is damaged, reading the wrong bytes fails the checksum.
            sane = start < stop <= start + grid.volume(tile) * out.itemsize + _TILE_OVERHEAD < 2**48
            body = self._unsealed(key, (start, stop) if sane else (0, 1), tile)
            values = np.frombuffer(decompress(body), out.dtype).reshape(grid.shape_of(tile))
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


def _ordinal(route: Route, cell: Cell, tile: Region) -> int:
    """The tile's place among those of the slab at `cell`."""
    ranges = grid.cell_ranges(route.region(cell, route.first_box), route.box)
    index = [
        start // size - own.start
        for (start, _), size, own in zip(tile, route.box, ranges, strict=True)
    ]
    return int(np.ravel_multi_index(index, [len(own) for own in ranges]))
