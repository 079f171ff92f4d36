"""The route of an array whose chunks stay in the source files, and the limits on their number."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from beam_io.engine import grid
from beam_io.engine.byte_ranges import ByteRanges, chunk_count, is_fill
from beam_io.engine.grid import Region
from beam_io.engine.layout import ArrayGroup, ArraySpec
from beam_io.engine.routes.route import Route, Work, check_covered
from beam_io.engine.target import ChunkWriter
from beam_io.errors import TooLarge
from beam_io.limits import LIMITS

MOST_REFERENCES = 20_000_000
"""A job makes no more than this, since one worker holds them all while it commits."""
_REFERENCE_BYTES = 256
"""The memory that one reference costs a task, whatever the size of its chunk."""
_TASK_REFERENCES, _FEWEST_TASKS = 2**16, 8


@dataclass(frozen=True)
class ByReference(Route):
    """A route whose pieces are `ByteRanges`, which tasks hand to the target unread."""

    copies_values = False

    @classmethod
    def of(cls, group: ArrayGroup) -> Self:
        chunks = group.write_chunks
        counts = tuple(max(n, 1) for n in map(grid.ceil_div, group.shape, chunks))
        # Where each file has one chunk, a task's time goes by files, so even a few are shared out.
        share = max(math.prod(counts) // _FEWEST_TASKS, LIMITS.task_references)
        box = grid.trailing_box(counts, min(share, _TASK_REFERENCES))
        return cls(group, tuple(n * size for n, size in zip(box, chunks, strict=True)))

    def work_bytes(self, region: Region) -> int:
        return chunk_count(grid.shape_of(region), self.group.write_chunks) * _REFERENCE_BYTES

    @property
    def memory(self) -> int:
        return self.work_bytes(grid.whole(self.box)) + self.group.workspace

    def _write(self, work: Work, writer: ChunkWriter) -> None:
        """A chunk that its file lacks is written out, unless Zarr's fill value reads the same."""
        (array,) = self.group.arrays
        check_covered(array.path, self.region(work.at, work.stage), work.pieces)
        for piece in work.pieces:
            ranges = piece.values
            assert isinstance(ranges, ByteRanges)
            writer.refer(array, piece.region, ranges)
            if not ranges.sizes.all() and not is_fill(ranges.blank, array.fill):
                blank = np.broadcast_to(ranges.blank, array.chunks)
                for index in ranges.blanks(piece.region).tolist():
                    writer.put(self.group, array, tuple(index), blank)


def check_count(arrays: Iterable[ArraySpec], most: int, holder: str, remedy: str) -> None:
    """Refuses more than `most` references. `holder` names what has that limit, for the message."""
    counts = {a.path: chunk_count(a.shape, a.chunks) for a in arrays if a.virtual}
    if (total := sum(counts.values())) > most:
        largest = max(counts, key=counts.__getitem__)
        raise TooLarge(
            f"There would be {total:,} references, {counts[largest]:,} of them for {largest!r}, "
            f"and {holder} holds at most {most:,}.\n{remedy}."
        )
