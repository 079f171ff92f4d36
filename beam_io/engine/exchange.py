"""The exchange: the one way in which bulk values pass between workers.

They go through scratch. Where there is none, or they are few, they stay in the element and cross
the shuffle. Either way the receiver gets a lazy array.

A scratch object is a table of offsets and then its tiles, each of which ends in a checksum. So a
receiver fetches and checks only its own tiles. Tiles of values are compressed with lz4.
"""

import contextlib
import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numcodecs
import numpy as np
import xxhash

from beam_io.engine import grid
from beam_io.engine.grid import Region, Shape
from beam_io.engine.lazy_arrays import SMALL_BYTES, Buffers, InMemory, LazyArray
from beam_io.errors import BeamIOError, DamagedStore, InvalidArgument, StorageCheckFailed
from beam_io.storage import checks
from beam_io.storage.checks import Mount
from beam_io.storage.folder import Folder, open_folder
from beam_io.storage.location import Location
from beam_io.text import KiB, MiB
from beam_io.values import digest, flattened, item_bytes

VERSION = 2
LOADED_TILE_BYTES = 256 * KiB
_CHECKSUM = 8
_BLOSC_HEADER = 56
_LOADED, _MARKER = "loaded", "ready"
_LZ4 = numcodecs.Blosc("lz4", 5, numcodecs.Blosc.SHUFFLE)


@dataclass(frozen=True)
class Exchange:
    """One job's folder in scratch, through which its workers send each other values."""

    scratch: Location | None = None
    """A place that all workers share. Without one, values cross the shuffle."""
    owner: str = ""
    """The name of the folder in scratch that all jobs on one target share."""
    job: str = _LOADED
    """The name of the job's folder in that. Loaded values are sent before the job has one."""
    by_default: bool = False
    """Whether nobody asked for this scratch. Then a job that can do without it does not fail."""
    mount: Mount | None = None
    """The filesystem on which the launcher saw scratch, which workers must see too."""

    @classmethod
    def for_target(cls, target: Location, scratch: object, inside: str) -> "Exchange":
        """Uses the user's `scratch`, or else a folder beside the target.

        Nothing is beside the root of a bucket, so there it uses the target's folder `inside`.
        """
        beside = (
            target / inside
            if target.is_bucket_root
            else replace(target, url=f"{target.url}.scratch")
        )
        place = Location.of(beside if scratch is None else scratch).with_options_of(target)
        if not target.remote and target.contains(place.name):
            raise InvalidArgument("scratch must lie outside the target.")
        return cls(place, digest(target.name)[:12], by_default=scratch is None)

    def at_launch(self) -> Self:
        return replace(self, mount=Mount.at(self.scratch) if self.scratch else None)

    def _folder(self, *parts: str) -> Folder:
        assert self.scratch is not None
        return open_folder(self.scratch / "/".join([f"beam-io-v{VERSION}-{self.owner}", *parts]))

    # Sending and receiving

    def send(self, name: str, values: InMemory, region: Region, tile: Shape) -> LazyArray:
        """Sends a region's values in tiles on the grid `tile`, and gives them as a lazy array."""
        if self.scratch is None:
            return values
        parts = [grid.relative(part, region) for _, part in grid.split(region, tile)]
        tiles = (array[grid.slices(part)] for array in values.arrays for part in parts)
        self.put_values(name, tiles, len(parts) * len(values.arrays), values.arrays)
        return self.sent(name, values.dtypes, region, tile)

    def sent(
        self, name: str, dtypes: tuple[np.dtype, ...], region: Region, tile: Shape
    ) -> LazyArray:
        """Gives the lazy array that `send` gave another worker for the same arguments."""
        return _InScratch(grid.shape_of(region), dtypes, self, name, region, tile, region)

    def carry(self, values: InMemory) -> LazyArray:
        """Moves a block of loaded values to scratch, unless it is small or there is no scratch."""
        if self.scratch is None or values.nbytes < SMALL_BYTES:
            return values
        tile = grid.trailing_box(values.shape, LOADED_TILE_BYTES // item_bytes(values.dtypes[0]))
        return self.send(digest(*values.arrays), values, grid.whole(values.shape), tile)

    def put(self, name: str, tiles: Sequence[bytes]) -> None:
        """Puts one scratch object, whose tiles are these bytes as they are."""
        self._put(name, tiles, len(tiles), sum(map(len, tiles)))

    def put_values(
        self, name: str, tiles: Iterable[np.ndarray], count: int, whole: Sequence[np.ndarray]
    ) -> None:
        """Puts `count` tiles that were cut from `whole`, whose size bounds theirs but for text."""
        if any(array.dtype.kind == "O" for array in whole):
            self.put(name, list(map(_compress, tiles)))
        else:
            most = sum(array.nbytes for array in whole) + _BLOSC_HEADER * count
            self._put(name, map(_compress, tiles), count, most)

    def get_values(self, name: str, first: int, dtypes: Sequence[np.dtype]) -> Iterator[np.ndarray]:
        """Gets consecutive tiles from `put_values` as flat arrays, one for each of the types."""
        return map(_decompress, self.get(name, range(first, first + len(dtypes))), dtypes)

    def _put(self, name: str, tiles: Iterable[bytes], count: int, most: int) -> None:
        """Packs tiles of `most` bytes in all. They are made one by one, so none is held twice."""
        offsets = [8 * (count + 1)]
        data = np.empty(offsets[0] + most + _CHECKSUM * count, np.uint8).data
        for number, tile in enumerate(tiles):
            offsets.append((end := offsets[-1] + len(tile)) + _CHECKSUM)
            data[offsets[-2] : end] = tile
            data[end : offsets[-1]] = _checksum(tile, name, number)
        data[: offsets[0]] = np.array(offsets, "<u8").tobytes()
        folder = self._folder(self.job)
        if self.job == _LOADED and folder.location.remote:
            _put_once(folder, name, data[: offsets[-1]])
        else:
            folder.put(name, data[: offsets[-1]])

    def get(self, name: str, wanted: range | None = None, most: int = 2**31) -> list[memoryview]:
        """Gets and checks consecutive tiles, by default all. None may exceed `most` bytes."""
        folder = self._folder(self.job)

        def offsets(first: int, count: int) -> list[int]:
            table = folder.get(name, (8 * first, 8 * (first + count))) or b""
            return np.frombuffer(table.ljust(8 * count, b"\0"), "<u8").tolist()

        if wanted is None:
            if not 8 <= (table_size := offsets(0, 1)[0]) < MiB:
                raise self._damaged(name)
            if not (wanted := range(table_size // 8 - 1)):
                return []
        edges = offsets(wanted.start, len(wanted) + 1)
        spans = list(itertools.pairwise(edges))
        if not all(a + _CHECKSUM <= b <= a + most + _CHECKSUM < 2**48 for a, b in spans):
            raise self._damaged(name)
        data = memoryview(folder.get(name, (edges[0], edges[-1])) or b"")
        tiles = [data[a - edges[0] : b - edges[0]] for a, b in spans]
        for number, tile in zip(wanted, tiles, strict=True):
            if tile[-_CHECKSUM:] != _checksum(tile[:-_CHECKSUM], name, number):
                raise self._damaged(name)
        return [tile[:-_CHECKSUM] for tile in tiles]

    def _damaged(self, name: str) -> DamagedStore:
        """Deletes a damaged object, so that a resume sends it again, and gives the error."""
        if self.job != _LOADED:
            self.check_visible()
        (folder := self._folder(self.job)).delete(name)
        return DamagedStore(
            f"The scratch object {folder.location.name}/{name} is lost or altered.\nSee that all "
            'workers share scratch, and run the job again with if_exists="resume", which makes it '
            "anew."
        )

    # Checking and tidying

    def usable(self) -> "Exchange":
        """Gives this exchange if the worker reaches its scratch, or else one without scratch."""
        try:
            if self.scratch is not None:
                if self.mount is not None:
                    self.mount.check(self.scratch)
                checks.check_writable(self.scratch, "scratch folder")
        except StorageCheckFailed as error:
            if not self.by_default:
                raise
            logging.getLogger("beam_io").warning("Loaded values cross the shuffle. %s", error)
            return Exchange()
        return self

    def check_room(self, size: int) -> None:
        if self.scratch is not None:
            checks.check_writable(self.scratch, "scratch folder")
            # What earlier jobs on this target have left is reused or removed.
            left = self._folder().entries().items()
            size -= sum(entry.size for key, entry in left if not key.startswith(_LOADED))
            checks.check_scratch_room(self.scratch, size)

    def prepare(self) -> set[str]:
        """Removes what other jobs have left, and gives the names that this one has sent."""
        if self.scratch is None:
            return set()
        for name in set(self._folder().names()) - {self.job, _LOADED}:
            self._folder().delete_tree(name)
        self._folder(self.job).put(_MARKER, b"")
        return set(self._folder(self.job).entries())

    def check_visible(self) -> None:
        """Raises an error unless this worker sees the folder that `prepare` made."""
        if self.scratch is not None and self._folder(self.job).get(_MARKER) is None:
            raise checks.not_shared(
                self.scratch,
                "the scratch folder that the job prepared is not there, or another job on this "
                "target has taken it over",
            )

    def remove(self) -> None:
        """Removes all that any job on this target has left in scratch."""
        if self.scratch is not None:
            folder = open_folder(self.scratch)
            for version in range(1, VERSION + 1):
                folder.delete_tree(f"beam-io-v{version}-{self.owner}")
            if self.by_default:
                folder.remove_if_empty()

    def release(self, job: str, reader: int, readers: int) -> None:
        """Says that one of a job's readers has finished. The last of them removes all."""
        if self.scratch is not None and readers > 1:
            (folder := self._folder(f"released-{job}")).put(str(reader), b"")
            if not set(map(str, range(readers))) <= set(folder.names()):
                return
        self.remove()

    def remove_loaded(self) -> None:
        """Tidies up after a job that does not commit, and keeps what a resume may still use."""
        if self.scratch is not None:
            with contextlib.suppress(BeamIOError):
                self._folder().delete_tree(_LOADED)
                if not self._folder().names():
                    self.remove()


@dataclass(frozen=True, eq=False)
class _InScratch(LazyArray):
    """The part `region` of values that were sent for the region `whole`."""

    exchange: Exchange
    name: str
    whole: Region
    tile: Shape
    region: Region

    def _cut(self, region: Region) -> Self:
        return replace(self, region=grid.absolute(region, self.region))

    def read_into(self, outs: Buffers) -> None:
        for at, (out, dtype) in enumerate(zip(outs, self.dtypes, strict=True)):
            for tile, data in self._tiles(at):
                part = grid.intersect(tile, self.region)
                values = _decompress(data, dtype).reshape(grid.shape_of(tile))
                out[grid.slices(grid.relative(part, self.region))] = values[
                    grid.slices(grid.relative(part, tile))
                ]

    def _tiles(self, at: int) -> Iterator[tuple[Region, memoryview]]:
        """Yields the tiles of array `at` that meet the region. Neighbours come in one request."""
        ranges, dtype = grid.index_ranges(self.whole, self.tile), self.dtypes[at]
        most = 2**31 if dtype.kind == "O" else math.prod(self.tile) * dtype.itemsize + _BLOSC_HEADER
        numbered = []
        for index in grid.indexes(self.region, self.tile):
            number = at
            for i, own in zip(index, ranges, strict=True):
                number = number * len(own) + i - own.start
            numbered.append(
                (number, grid.intersect(grid.chunk_region(index, self.tile), self.whole))
            )
        for _, run in itertools.groupby(enumerate(numbered), lambda item: item[1][0] - item[0]):
            numbers, tiles = zip(*(pair for _, pair in run), strict=True)
            wanted = range(numbers[0], numbers[-1] + 1)
            yield from zip(tiles, self.exchange.get(self.name, wanted, most), strict=True)


def _put_once(folder: Folder, name: str, data: memoryview) -> None:
    """Puts an object unless it is there, since GCS allows one write a second to a name.

    Loaded values are named by their digest, so all workers send a grid that all files have.
    """
    if folder.get(name, (0, 1)) is None:
        try:
            folder.create(name, data)
        except StorageCheckFailed:  # Scratch may lie where there are no conditional writes.
            folder.put(name, data)


def _compress(values: np.ndarray) -> bytes:
    if not (flat := flattened(values)).size:
        return b""
    if flat.dtype == object:
        return _LZ4.encode(numcodecs.VLenUTF8().encode(flat))
    return _LZ4.encode(flat if flat.dtype.kind in "iufc" else flat.view(np.uint8))


def _decompress(data: memoryview, dtype: np.dtype) -> np.ndarray:
    if not data:
        return np.empty(0, dtype)
    plain = _LZ4.decode(data)
    return numcodecs.VLenUTF8().decode(plain) if dtype.kind == "O" else np.frombuffer(plain, dtype)


def _checksum(tile: bytes | memoryview, name: str, number: int) -> bytes:
    return xxhash.xxh3_64_digest(tile, seed=xxhash.xxh3_64_intdigest(f"{name} {number}".encode()))
