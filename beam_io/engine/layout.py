"""A store as the writers see it: groups, arrays, and the pieces that fill them."""

import bisect
import itertools
import logging
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from beam_io.engine import grid
from beam_io.engine.byte_ranges import REFERENCE_BYTES, Filters, chunk_count
from beam_io.engine.compression import Compression
from beam_io.engine.grid import ChunkIndex, Region, Shape
from beam_io.engine.inputs import Input
from beam_io.engine.lazy_arrays import Buffers, InMemory, LazyArray
from beam_io.engine.permutation import Permutation
from beam_io.manifest.sources import Extent, SourceRecord
from beam_io.manifest.states import State
from beam_io.storage.referenced_files import ReferencedFile
from beam_io.values import JSON, digest, item_bytes


@dataclass(frozen=True)
class ArraySpec:
    path: str
    shape: Shape
    dtype: np.dtype
    """Object means text."""
    chunks: Shape
    shards: Shape | None = None
    fill: complex | str | bytes | None = None
    """The value that marks missing data, if there is one."""
    attrs: Mapping[str, JSON] = field(default_factory=dict)
    dims: tuple[str, ...] | None = None
    compressor: Compression | None = None
    """In place of the store's."""
    filters: Filters | None = None
    """Those of the source files, for an array whose chunks stay there."""

    @property
    def virtual(self) -> bool:
        return self.filters is not None

    @property
    def write_chunks(self) -> Shape:
        """The shape of one stored object: a shard, or else a chunk."""
        return self.shards or self.chunks

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * item_bytes(self.dtype)

    def padding(self) -> np.ndarray:
        """What a chunk holds where there is no data."""
        if self.fill is not None:
            return np.array(self.fill, self.dtype)
        return np.array("", object) if self.dtype == object else np.zeros((), self.dtype)


class Derivation(Protocol):
    """How arrays follow from summaries that tasks make while they write another array."""

    def needs(self, region: Region) -> tuple[str, Region]:
        """The summarised array, and the part of it that `region` depends on."""

    def compute(self, region: Region, summaries: Iterator[bytes], outs: Buffers) -> None: ...


@dataclass(frozen=True)
class ArrayGroup:
    """Arrays on one grid that a task fills together, like CSR `data` and `indices`."""

    arrays: tuple[ArraySpec, ...]
    concat_axes: tuple[int, ...] = ()
    """The axes along which files follow each other, slowest first."""
    source_chunks: Shape | None = None
    """The box that the sources read as a whole, such as an HDF5 chunk."""
    file_shape: Shape | None = None
    """The largest box that comes from one file. Only a group with one may go through scratch."""
    workspace: int = 0
    """Bytes that reading one piece takes, beyond the task's buffers."""
    copies: float = 0
    """Further copies of a task's buffers that converting values takes."""
    summarised: bool = False
    derivation: Derivation | None = None
    existing_shape: Shape | None = None
    """In an append, the part that the store already holds."""
    overwritten: Sequence[tuple[int, int]] = ()
    """In an update, the stretches of that along the one concat axis that pieces fill, in order."""
    permutation: Permutation | None = None
    """Pieces lie in the sources' order, and this takes them to the store's."""

    @property
    def path(self) -> str:
        return self.arrays[0].path

    @property
    def shape(self) -> Shape:
        return self.arrays[0].shape

    @property
    def write_chunks(self) -> Shape:
        return self.arrays[0].write_chunks

    @property
    def virtual(self) -> bool:
        """Its pieces are `ByteRanges`."""
        return self.arrays[0].virtual

    def work_bytes(self, region: Region) -> int:
        if self.virtual:
            return chunk_count(grid.shape_of(region), self.write_chunks) * REFERENCE_BYTES
        return self.volume(region) * self.item_bytes

    @property
    def item_bytes(self) -> int:
        return sum(item_bytes(array.dtype) for array in self.arrays)

    @property
    def new(self) -> Region:
        """The smallest region around what pieces fill. Only in an update do they leave some."""
        if self.existing_shape is None:
            return grid.whole(self.shape)
        if self.overwritten:
            (axis,), whole = self.concat_axes, grid.whole(self.shape)
            stop = self.overwritten[-1][1] if self.existing_shape == self.shape else whole[axis][1]
            return grid.along(whole, axis, (self.overwritten[0][0], stop))
        sizes = zip(self.existing_shape, self.shape, strict=True)
        return tuple((old if old < size else 0, size) for old, size in sizes)

    @property
    def unchanged(self) -> bool:
        return self.existing_shape == self.shape and not self.overwritten

    def filled(self, region: Region) -> list[Region]:
        """The parts of the region that pieces fill, in order."""
        parts = [region := grid.intersect(region, self.new)]
        if self.overwritten and self.existing_shape:
            (axis,), stretches = self.concat_axes, self.overwritten
            first = bisect.bisect_right(stretches, region[axis][0], key=lambda own: own[1])
            last = bisect.bisect_left(stretches, region[axis][1], key=lambda own: own[0])
            near = [*stretches[first:last], (self.existing_shape[axis], self.shape[axis])]
            parts = [grid.intersect(region, grid.along(region, axis, own)) for own in near]
        return list(filter(grid.volume, parts))

    def around(self, region: Region) -> Region:
        """The region, shrunk to what pieces fill of it."""
        if not (self.overwritten and (parts := self.filled(region))):
            return grid.intersect(region, self.new)
        return tuple((first[0], last[1]) for first, last in zip(parts[0], parts[-1], strict=True))

    def volume(self, region: Region) -> int:
        """How many values pieces put in the region."""
        return sum(map(grid.volume, self.filled(region)))

    def touched(self, region: Region, box: Shape) -> list[Sequence[int]]:
        """Along each axis, the boxes of a grid in which pieces fill some of the region."""
        ranges: list[Sequence[int]] = [*grid.index_ranges(region, box)]
        if self.overwritten:
            (axis,) = self.concat_axes
            each = (grid.index_ranges(part, box)[axis] for part in self.filled(region))
            ranges[axis] = list(dict.fromkeys(itertools.chain.from_iterable(each)))
        return ranges

    def boxes(self, region: Region, box: Shape) -> Iterator[ChunkIndex]:
        return itertools.product(*self.touched(region, box))

    def objects(self, region: Region) -> Iterator[tuple[ArraySpec, ChunkIndex]]:
        """The chunks or shards that pieces touch within the region."""
        indexes = list(self.boxes(region, self.write_chunks))
        return ((array, index) for array in self.arrays for index in indexes)

    def kept(self, index: ChunkIndex) -> list[Region]:
        """The parts of a chunk or shard that keep the store's values, as seen from its corner."""
        if self.existing_shape is None:
            return []
        box = grid.chunk_region(index, self.write_chunks)
        parts = [stored := grid.intersect(box, grid.whole(self.existing_shape))]
        if self.overwritten:
            (axis,) = self.concat_axes
            edges = [edge for part in self.filled(stored) for edge in part[axis]]
            edges = [stored[axis][0], *edges, stored[axis][1]]
            stretches = zip(edges[::2], edges[1::2], strict=True)
            parts = [grid.along(stored, axis, stretch) for stretch in stretches]
        return [grid.relative(part, box) for part in parts if grid.volume(part)]

    def continuing(self, stored: Mapping[str, ArraySpec]) -> "ArrayGroup":
        """The group as a longer version of arrays that are in the store already."""
        if self.path not in stored:
            return self
        arrays = tuple(
            replace(stored[array.path], shape=array.shape, attrs=array.attrs)
            for array in self.arrays
        )
        return replace(self, arrays=arrays, existing_shape=stored[self.path].shape)


@dataclass(frozen=True)
class Piece:
    """Values for a region of the array group at `path`."""

    path: str
    region: Region
    values: LazyArray

    @classmethod
    def filled(cls, path: str, region: Region, *values: np.ndarray) -> "Piece":
        """From loaded values, which repeat along any axis that they lack or have once."""
        return cls(path, region, InMemory.of(*values, shape=grid.shape_of(region)))

    def split(self, box: Shape) -> Iterator[tuple[ChunkIndex, "Piece"]]:
        """The piece cut along a regular grid."""
        for index, part in grid.split(self.region, box):
            yield index, Piece(self.path, part, self.values.cut(grid.relative(part, self.region)))


WARNING = "Warning: "
"""Begins a warning among the notes of a plan or a result, which are plain text."""


@dataclass(frozen=True)
class Note:
    """A decision that changes how data is stored, or a warning about the inputs."""

    text: str
    warning: bool = False

    def __str__(self) -> str:
        return WARNING + self.text if self.warning else self.text

    def log(self) -> None:
        logging.getLogger("beam_io").log(
            logging.WARNING if self.warning else logging.INFO, self.text
        )


@dataclass(frozen=True)
class Layout:
    """Everything that a combiner decides about a store."""

    groups: Mapping[str, Mapping[str, JSON]]
    """Attributes by path; the root is ""."""
    array_groups: tuple[ArrayGroup, ...]
    inputs: tuple[Input, ...]
    notes: tuple[Note, ...] = ()
    state: State | None = None
    """What a later append must know. With None, the manifest keeps what it has."""
    extents: Iterable[Extent | None] = ()
    """For the manifest: one for each input, or else none at all."""
    kept: Sequence[SourceRecord] | None = None
    """In an append or update, the sources that the manifest lists before `inputs`. None if the
    store needs no change at all."""
    evidence: str = ""
    """A digest of a few computed values. A resume trusts no work that gave others."""
    referenced_files: Sequence[ReferencedFile] = ()
    """The files in which the chunks of virtual arrays stay."""

    @property
    def arrays(self) -> list[ArraySpec]:
        return [array for group in self.array_groups for array in group.arrays]

    @property
    def to_write(self) -> list[ArrayGroup]:
        return [g for g in self.array_groups if not g.unchanged and grid.volume(g.new)]


_RESERVED = re.compile(
    r"\.*|zarr\.json|\.z(array|attrs|group|metadata)|\.beam_io|beam_io_manifest.*"
)


def safe_name(name: str) -> str:
    """A name that is one ordinary folder in any store, so it cannot lead outside the target."""
    safe = re.sub(r"[/\\\x00-\x1f\ud800-\udfff]", "_", name)
    if _RESERVED.fullmatch(safe):
        safe = "_" + safe
    return safe if len(safe.encode()) <= 200 else f"{safe[:40]}_{digest(name)[:16]}"


def safe_names(names: Iterable[str], taken: Iterable[str] = ()) -> dict[str, str]:
    """A distinct safe name for each name. Those that are safe already keep theirs."""
    names, used = list(names), set(taken)
    chosen = {name: name for name in names if safe_name(name) == name and name not in used}
    used.update(chosen)
    for name in sorted(set(names) - set(chosen)):
        safe = safe_name(name)
        while safe in used:
            safe += "_"
        used.add(safe)
        chosen[name] = safe
    return chosen
