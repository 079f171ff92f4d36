"""The pieces that no file's blocks supply: indexes, and missing values for holes."""

from collections.abc import Iterator, Mapping

import numpy as np

from beam_io.planning import grid
from beam_io.planning.layout import Loaded, Piece
from beam_io.planning.netcdf.arrays import rewrites
from beam_io.planning.netcdf.coverage import Cover
from beam_io.planning.netcdf.description import Block
from beam_io.planning.netcdf.draft import Draft
from beam_io.planning.netcdf.pieces import Target


def constants(
    draft: Draft, targets: Mapping[str, Target], covers: Mapping[str, Cover]
) -> Iterator[Piece]:
    for name, target in targets.items():
        if draft.base is not None and not target.axes:
            continue
        if draft.base is not None and rewrites(draft, name, target):
            old = draft.base.raw_steps[name]
            yield Piece(target.path, grid.whole(old.shape), Loaded((old,)))
        cover = covers[name]
        if (joined := _joined_index(draft, name, target, cover)) is not None:
            yield Piece(target.path, ((target.starts[0], target.shape[0]),), Loaded((joined,)))
            continue
        for hole in cover.holes:
            assert target.coding.missing is not None
            yield Piece(target.path, target.region(hole), Loaded((target.coding.missing,)))
        for file in (draft.files[i] for i in cover.parts):
            if (index := file.index(name)) and (variable := file.variable(name)):
                region, raw = grid.whole(index.raw.shape), Loaded((index.raw.array(),))
                block = Block(name, variable.dims, region, variable.coding, raw)
                yield from target.pieces(file.input.id, block, file.input.name)


def _joined_index(draft: Draft, name: str, target: Target, cover: Cover) -> np.ndarray | None:
    """A concat coordinate that needs no recoding, as one piece rather than one per file."""
    holding = draft.holdings.get(name)
    if holding is None or cover.holes or target.dims != target.axes or len(target.axes) != 1:
        return None
    if not all(v.is_index and v.coding.stores_like(target.coding) for v in holding.variants):
        return None
    joined = np.empty(target.shape[0] - target.starts[0], target.coding.dtype)
    for i, parts in cover.parts.items():
        index = draft.files[i].index(name)
        assert index is not None
        for (run,) in parts:
            joined[run.target :][: run.length] = index.raw.array()[run.source :][: run.length]
    return joined
