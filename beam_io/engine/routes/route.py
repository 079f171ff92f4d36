"""The ordinary route, on which tasks copy their pieces into chunks in one pass or two."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple, TypeVar

import numpy as np

from beam_io.cached import cached_property
from beam_io.engine import grid
from beam_io.engine.exchange import Exchange
from beam_io.engine.grid import ChunkIndex, Region, Shape
from beam_io.engine.layout import ArrayGroup, Piece
from beam_io.engine.lazy_arrays import Buffers, InMemory
from beam_io.engine.target import ChunkWriter
from beam_io.errors import DamagedStore
from beam_io.storage.folder import each, open_folder
from beam_io.text import MiB
from beam_io.values import digest

T = TypeVar("T")
Stage = Literal[1, 2, 3]
"""A job's passes. Each works on what earlier ones have sent, and only `Reduce` has a third."""
Message = Literal["slab", "summary"]
"""The kinds of object that a first-pass task may put in scratch."""
Reader = Callable[[Piece, Buffers], None]
"""A function that reads a piece into buffers, from sources that were staged ahead."""


class Work(NamedTuple):
    """All that a route needs in order to run one of its tasks."""

    at: ChunkIndex
    stage: Stage
    pieces: Sequence[Piece]
    read: Reader
    exchange: Exchange
    routes: Mapping[str, "Route"]
    """The routes of the job's array groups, by path."""


@dataclass(frozen=True)
class Route:
    """Each task owns a `box` of whole chunks or shards, and reads its pieces from the sources.

    With a `slab`, a first pass sends the sources through the exchange in slabs of that shape, and
    the second fills the boxes from there. A tile is what one slab has for one box.
    """

    group: ArrayGroup
    box: Shape
    slab: Shape | None = None
    summarised: bool = field(default=False, kw_only=True)
    """Whether first-pass tasks also send summaries of their pieces, for a `Derivation`."""
    copies_values: ClassVar[bool] = True
    """Whether the chunks are written to the target, where a resumed job can find them."""

    # The tasks

    @property
    def stages(self) -> tuple[Stage, ...]:
        """The passes in which the route has tasks. Those of the last one write the chunks."""
        return (1, 2) if self.slab else (1,)

    @property
    def first_box(self) -> Shape:
        """The grid of the first pass."""
        return self.slab or self.box

    def box_in(self, stage: Stage) -> Shape:
        return self.box if stage == 2 else self.first_box

    @cached_property
    def first_boxes(self) -> list[Sequence[int]]:
        """For each axis, the boxes of the first pass that have work."""
        footprint = self.group.footprint
        return footprint.touched(footprint.bounds, self.first_box)

    def region(self, at: ChunkIndex, stage: Stage) -> Region:
        """Gives a task's box, shrunk to what the job fills of it."""
        return self.group.footprint.around(grid.chunk_region(at, self.box_in(stage)))

    @property
    def receives(self) -> tuple[str, Message]:
        """The array group whose first pass this route's second pass depends on, and for what."""
        return self.group.path, "slab"

    def scratch_name(self, message: Message, at: ChunkIndex) -> str:
        """Names what a first-pass task sends. A resumed job with other grids gets other names."""
        grids = digest(self.group.path, self.slab, self.box)[:12]
        return f"{message}-{grids}.{'.'.join(map(str, at))}"

    # What they cost

    def work_bytes(self, region: Region) -> int:
        """Measures the work in a region, for progress and for sharing tasks out."""
        return self.group.footprint.volume(region) * self.group.item_bytes

    @property
    def tile(self) -> Shape:
        return tuple(map(min, self.first_box, self.box, self.group.shape))

    @property
    def tile_bytes(self) -> int:
        return math.prod(self.tile) * self.group.item_bytes

    @property
    def memory(self) -> int:
        """The bytes that the largest task holds at once."""
        group = self.group
        box = self._padded_bytes(self.box)
        chunk = math.prod(group.arrays[0].chunks) * group.item_bytes
        stored = self._padded_bytes(group.write_chunks)
        # A contiguous copy of one chunk, its compressed form, and an object being uploaded.
        encoding = chunk + (3 if group.arrays[0].shards else 2) * stored
        if self.slab is None:
            return int(box * (1 + group.copies)) + group.workspace + encoding
        slab = math.prod(map(min, self.slab, group.shape)) * group.item_bytes
        return max(int(slab * (2 + group.copies)) + group.workspace, box + encoding)

    def _padded_bytes(self, box: Shape) -> int:
        padded = map(grid.round_up, self.group.shape, self.group.arrays[0].chunks)
        return math.prod(map(min, box, padded)) * self.group.item_bytes

    # Running them

    def run(self, work: Work, writer: ChunkWriter) -> None:
        """Runs one task. It writes the same bytes however often it runs."""
        if work.stage == self.stages[-1]:
            self._write(work, writer)
            self._end_task(work, writer)
        else:
            self._send(work)

    def _end_task(self, work: Work, writer: ChunkWriter) -> None:
        writer.end_task(digest(self.group.path, work.at, self.box))

    def _write(self, work: Work, writer: ChunkWriter) -> None:
        """Fills a task's box in memory, and puts each of its chunks or shards."""
        group, region = self.group, self.region(work.at, work.stage)
        frame = self._frame(region)
        buffers = [np.empty(grid.shape_of(frame), array.dtype) for array in group.arrays]
        outs = [buffer[grid.slices(grid.relative(region, frame))] for buffer in buffers]
        fill = self._read if work.stage == 1 else self._receive
        fill(work, region, outs)
        self._put(region, buffers, writer)

    def _frame(self, region: Region) -> Region:
        """Widens a region to whole objects, but only to a shard's chunks that the array reaches."""
        group = self.group
        return tuple(
            (start - start % size, min(grid.round_up(stop, size), grid.round_up(end, chunk)))
            for (start, stop), size, end, chunk in zip(
                region, group.write_chunks, group.shape, group.arrays[0].chunks, strict=True
            )
        )

    def _put(self, region: Region, buffers: Buffers, writer: ChunkWriter) -> None:
        """Pads the buffers for a region's frame, and puts each chunk or shard in them."""
        group, frame = self.group, self._frame(region)
        for array, buffer in zip(group.arrays, buffers, strict=True):
            for axis, ((_, stop), (start, _)) in enumerate(zip(region, frame, strict=True)):
                buffer[(slice(None),) * axis + (slice(stop - start, None),)] = array.padding()
            for index in group.footprint.boxes(region, group.write_chunks):
                box = grid.intersect(grid.chunk_region(index, group.write_chunks), frame)
                writer.put(group, array, index, buffer[grid.slices(grid.relative(box, frame))])

    def _read(self, work: Work, region: Region, outs: Buffers) -> None:
        """Reads the pieces of a first-pass task, and sends any summaries of them."""
        volume = self.group.footprint.volume(region)
        parts = views(self.group.path, region, work.pieces, outs, volume)
        for part in parts:
            work.read(*part)
        if self.summarised:
            summaries = [piece.values.summarise(own) for piece, own in parts]
            work.exchange.put(self.scratch_name("summary", work.at), summaries)

    def _read_slab(self, work: Work) -> Buffers:
        region = self.region(work.at, 1)
        # An update may skip steps of a slab, and what this memory held before must not be sent.
        blank = np.zeros if self.group.footprint.volume(region) < grid.volume(region) else np.empty
        slab = [blank(grid.shape_of(region), array.dtype) for array in self.group.arrays]
        self._read(work, region, slab)
        return slab

    def send_slab(self, work: Work) -> Piece:
        """Reads a slab and sends it in tiles. The piece that results reads them back."""
        slab, region = InMemory.of(*self._read_slab(work)), self.region(work.at, 1)
        sent = work.exchange.send(self.scratch_name("slab", work.at), slab, region, self.box)
        return Piece(self.group.path, region, sent)

    def _send(self, work: Work) -> None:
        """Runs a task of the first of two passes."""
        self.send_slab(work)

    def _receive(self, work: Work, region: Region, outs: Buffers) -> None:
        """Fills the buffers of a second-pass task from scratch."""
        self._each_slab(work, region, lambda at: self._receive_tile(work, at, region, outs))

    def _each_slab(self, work: Work, region: Region, receive: Callable[[ChunkIndex], T]) -> list[T]:
        """Calls `receive` for each slab with values for a region, in threads if scratch is remote.

        Slabs are found by name, so that those of an earlier try serve as well.
        """
        assert work.exchange.scratch is not None
        threads = min(max(32 * MiB // max(self.tile_bytes, 1), 1), 32)
        slabs = self.group.footprint.boxes(self._comes_from(region), self.first_box)
        return each(open_folder(work.exchange.scratch), receive, slabs, threads)

    def _comes_from(self, region: Region) -> Region:
        """Gives the part of the slabs that may have values for a region of the store."""
        return region

    def _receive_tile(self, work: Work, slab_at: ChunkIndex, region: Region, outs: Buffers) -> None:
        """Copies what one slab has for a task into the buffers for the task's region."""
        tile = grid.intersect(slab := self.region(slab_at, 1), region)
        name, dtypes = self.scratch_name("slab", slab_at), tuple(out.dtype for out in outs)
        values = work.exchange.sent(name, dtypes, slab, self.box)
        parts = [out[grid.slices(grid.relative(tile, region))] for out in outs]
        values.cut(grid.relative(tile, slab)).read_into(parts)


def views(
    path: str, region: Region, pieces: Sequence[Piece], outs: Buffers, volume: int | None = None
) -> list[tuple[Piece, Buffers]]:
    """Pairs each piece with its part of the buffers for a region, which they must cover."""
    check_covered(path, region, pieces, volume)
    parts = (grid.slices(grid.relative(piece.region, region)) for piece in pieces)
    return [(piece, [out[part] for out in outs]) for piece, part in zip(pieces, parts, strict=True)]


def check_covered(
    path: str, region: Region, pieces: Sequence[Piece], volume: int | None = None
) -> None:
    """Raises an error unless the pieces hold `volume` values, by default as many as the region."""
    volume = grid.volume(region) if volume is None else volume
    if (got := sum(grid.volume(piece.region) for piece in pieces)) != volume:
        raise DamagedStore(
            f"{got:,} of {volume:,} values arrived for {path!r} at {region}.\n"
            "The steps before the writer must give the same result each time they run."
        )
