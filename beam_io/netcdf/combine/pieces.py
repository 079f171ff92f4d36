"""Where each variable lies in the store, and where each file's blocks go in it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from beam_io.engine import grid
from beam_io.engine.grid import Region, Shape
from beam_io.engine.layout import Piece
from beam_io.netcdf.cf.coding import Coding
from beam_io.netcdf.cf.recoding import UNCHANGED, Adjustment, Recoded
from beam_io.netcdf.combine.coverage import Part
from beam_io.netcdf.description import VariableBlock, match_dims
from beam_io.values import item_bytes


@dataclass(frozen=True)
class StoreVariable:
    """One variable's array in the store, and the parts of it that each input supplies."""

    path: str
    dims: tuple[str, ...]
    shape: Shape
    coding: Coding
    axes: tuple[str, ...]
    """The concat dimensions that `parts` run along."""
    parts: Mapping[str, Sequence[Part]]
    """The parts that each input supplies, by its id."""
    adjustments: Mapping[str, Adjustment] = field(default_factory=dict)
    """The changes to values, by the id of each input that needs some."""

    @property
    def item_bytes(self) -> int:
        return item_bytes(self.coding.dtype)

    def region(self, part: Part) -> Region:
        """Returns the region of the array that a part fills."""
        runs = zip(self.axes, part, strict=True)
        spans = {dim: (run.target, run.target + run.length) for dim, run in runs}
        return tuple(spans.get(dim, (0, n)) for dim, n in zip(self.dims, self.shape, strict=True))

    def pieces(self, block: VariableBlock) -> Iterator[Piece]:
        """Yields what the store takes from a block, lazily transposed and recoded."""
        matched = iter(match_dims(block.dims, self.dims))
        axes = tuple(next(matched) if dim in block.dims else None for dim in self.dims)
        adjustment = self.adjustments.get(block.input_id, UNCHANGED)
        for part in self.parts.get(block.input_id, ()):
            sources = {dim: run.source for dim, run in zip(self.axes, part, strict=True)}
            region, wanted = list(self.region(part)), list(block.region)
            for at, (dim, axis) in enumerate(zip(self.dims, axes, strict=True)):
                if axis is not None:
                    shift = region[at][0] - sources.get(dim, 0)
                    offered = (block.region[axis][0] + shift, block.region[axis][1] + shift)
                    ((start, stop),) = grid.intersect((region[at],), (offered,))
                    region[at], wanted[axis] = (start, stop), (start - shift, stop - shift)
            if grid.volume(there := tuple(region)):
                raw, what = block.values.cut(grid.relative(tuple(wanted), block.region)), block.what
                values = Recoded.of(
                    raw, block.coding, self.coding, what, axes, grid.shape_of(there), adjustment
                )
                yield Piece(self.path, there, values)


@dataclass(frozen=True)
class DatasetPlacement:
    """The engine's `Placement` for datasets, which sends each block to its variable's array."""

    variables: Mapping[str, StoreVariable]
    coordinates: frozenset[str] = frozenset()
    sizes: Mapping[str, int] = field(default_factory=dict)
    chunks: Mapping[str, int] = field(default_factory=dict)

    def pieces(self, block: VariableBlock) -> Iterator[Piece]:
        if block.name in self.variables:
            yield from self.variables[block.name].pieces(block)
