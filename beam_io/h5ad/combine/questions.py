"""This module routes blocks to the questions that an atlas's draft asks about values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from beam_io.engine import grid
from beam_io.engine.combiner import Block
from beam_io.h5ad.cells.screening import Screened, Screening
from beam_io.h5ad.combine.aligned import Loaded
from beam_io.h5ad.combine.cell_names import NameCheck, Repeating
from beam_io.h5ad.description import ExtraBlock, HashesBlock, MatrixBlock, RowsBlock
from beam_io.limits import LIMITS
from beam_io.values import Values

Answer = Repeating | Screened | Loaded


@dataclass(frozen=True)
class AtlasQuestions:
    """All questions of a draft: repeated names, screening, and the values of sparse varm and
    varp."""

    names: NameCheck
    screening: Screening
    undivided: frozenset[str]
    """The IDs of the filtered inputs that are screened whole, because `mads`, or what stays of
    one row of obsp, depends on all their cells."""
    loaded: frozenset[tuple[str, str]]
    """The (input ID, path) of each array whose values the planner must see."""

    def ask(self, block: Block) -> Iterator[tuple[str, Block]]:
        """Sends each block that is needed to a topic: a range of name hashes, the extras, or a
        range of one input's cells."""
        if isinstance(block, HashesBlock):
            yield from ((f"names {n}", part) for n, part in enumerate(self.names.ranges(block)))
        elif isinstance(block, ExtraBlock) and (block.input_id, block.path) in self.loaded:
            yield "extras", block
        elif isinstance(block, RowsBlock) and self.screening.needs(block):
            if block.input_id in self.undivided:
                yield block.input_id, block
                return
            for (n,), (span,) in grid.split(((block.start, block.stop),), (LIMITS.screened_cells,)):
                yield f"{block.input_id} {n}", _cut(block, *span)

    def answer(self, blocks: Sequence[Block]) -> Iterator[Answer | Block]:
        """Answers one topic, whose kind shows in the type of its blocks."""
        if isinstance(blocks[0], HashesBlock):
            yield self.names.compare([block for block in blocks if isinstance(block, HashesBlock)])
        for block in blocks:
            if isinstance(block, ExtraBlock):
                yield Loaded(block.path, block.region[0][0], Values.of(block.values.read()[0]))
        if cells := [block for block in blocks if isinstance(block, RowsBlock)]:
            yield from self.screening.run(cells)


def _cut(block: RowsBlock, start: int, stop: int) -> RowsBlock:
    """Returns the part of a block for the input's cells from `start` to `stop`."""
    if (start, stop) == (block.start, block.stop):
        return block
    span = start - block.start, stop - block.start
    if isinstance(block, MatrixBlock):
        rows = block.rows.cut(*span)
        return replace(block, values=rows.values, counts=rows.counts, start=start, stop=stop)
    return replace(block, values=block.values.cut((span,)), start=start, stop=stop)
