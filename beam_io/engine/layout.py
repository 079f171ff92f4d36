"""A store as the writers see it: groups, arrays, and the pieces that fill them."""

import logging
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from beam_io.engine import grid
from beam_io.engine.byte_ranges import Filters
from beam_io.engine.compression import Compression
from beam_io.engine.footprint import Continuation, Footprint
from beam_io.engine.grid import ChunkIndex, Region, Shape
from beam_io.engine.inputs import Input
from beam_io.engine.lazy_arrays import Buffers, InMemory, LazyArray
from beam_io.engine.permutation import Permutation
from beam_io.manifest.schema import FilledGap
from beam_io.manifest.skipped import Skips
from beam_io.manifest.sources import Extent, SourceRecord
from beam_io.manifest.states import State
from beam_io.storage.referenced_files import ReferencedFile
from beam_io.storage.source import Origin
from beam_io.values import JSON, digest, item_bytes


@dataclass(frozen=True)
class ArraySpec:
    """One Zarr array of a store, without its values."""

    path: str
    shape: Shape
    dtype: np.dtype
    """The type of the stored values, where `object` means text."""
    chunks: Shape
    shards: Shape | None = None
    fill: complex | str | bytes | None = None
    """The value that marks missing data, if there is one."""
    attrs: Mapping[str, JSON] = field(default_factory=dict)
    dims: tuple[str, ...] | None = None
    compressor: Compression | None = None
    """The array's own compressor, if it does not use the store's."""
    filters: Filters | None = None
    """The codecs of the source files, for an array whose chunks stay there."""

    @property
    def virtual(self) -> bool:
        """Whether the store holds only references to the chunks, which stay in the sources."""
        return self.filters is not None

    @property
    def write_chunks(self) -> Shape:
        """The shape of one stored object: a shard, or else a chunk."""
        return self.shards or self.chunks

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * item_bytes(self.dtype)

    def padding(self) -> np.ndarray:
        """Gives the value that a chunk holds where there is no data."""
        if self.fill is not None:
            return np.array(self.fill, self.dtype)
        return np.array("", object) if self.dtype == object else np.zeros((), self.dtype)

    def padded(self, values: np.ndarray, shape: Shape) -> np.ndarray:
        """Extends values to a shape, with `padding` at the end of each axis."""
        if values.shape == shape:
            return values
        full = np.full(shape, self.padding())
        full[grid.slices(grid.whole(values.shape))] = values
        return full


class Derivation(Protocol):
    """Computes arrays, such as metrics, from summaries that tasks make of another array."""

    @property
    def path(self) -> str:
        """The array group whose pieces are summarised, with `LazyArray.summarise`."""

    def needs(self, region: Region) -> tuple[str, Region]:
        """Gives that path, and the part of the summarised arrays that `region` depends on."""

    def compute(self, region: Region, summaries: Iterator[bytes], outs: Buffers) -> None:
        """Fills one buffer for each derived array with its values in `region`."""


@dataclass(frozen=True)
class ArrayGroup:
    """Arrays on one grid that a task fills together, like CSR `data` and `indices`.

    A format describes them here, and `routes.choosing` decides from that how their values travel.
    """

    arrays: tuple[ArraySpec, ...]
    concat_axes: tuple[int, ...] = ()
    """The axes along which files follow each other, slowest first."""
    source_chunks: Shape | None = None
    """The box that the sources read as a whole, such as an HDF5 chunk."""
    file_shape: Shape | None = None
    """The largest box that comes from one file. Without it, nothing is rechunked in scratch."""
    workspace: int = 0
    """The bytes that reading one piece takes, beyond the task's buffers."""
    copies: float = 0
    """The number of further copies of a task's buffers that converting values takes."""
    computed: bool = False
    """Whether a user's function makes the values, in chunks of its own that tasks cut across."""
    derivation: Derivation | None = None
    """What computes the values, if no pieces bring them."""
    permutation: Permutation | None = None
    """What takes pieces from the sources' order to the store's, if the two differ."""
    continuation: Continuation | None = None
    """What the job adds to the store's arrays. Without it they are written anew, even if the store
    has arrays of their names."""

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
    def item_bytes(self) -> int:
        return sum(item_bytes(array.dtype) for array in self.arrays)

    @property
    def footprint(self) -> Footprint:
        return self.continuation or Footprint(self.shape)

    @property
    def unchanged(self) -> bool:
        return self.continuation is not None and self.continuation.unchanged

    def objects(self, region: Region | None = None) -> Iterator[tuple[ArraySpec, ChunkIndex]]:
        """Yields the chunks or shards that the job writes: all of them, or those in a region."""
        region = self.footprint.bounds if region is None else region
        indexes = list(self.footprint.boxes(region, self.write_chunks))
        return ((array, index) for array in self.arrays for index in indexes)

    def kept(self, index: ChunkIndex) -> list[Region]:
        """Lists the parts of a chunk or shard that keep the store's values, from its corner."""
        box = grid.chunk_region(index, self.write_chunks)
        return [grid.relative(part, box) for part in self.footprint.kept(box)]

    def keeping(
        self, stored_shape: Shape, overwritten: Sequence[tuple[int, int]] = ()
    ) -> "ArrayGroup":
        """Gives the group as one that keeps the store's values within `stored_shape`.

        The stretches that are `overwritten` lie along the group's last concat axis.
        """
        axis = self.concat_axes[-1] if overwritten else 0
        return replace(self, continuation=Continuation(self.shape, stored_shape, overwritten, axis))

    def continuing(self, stored: Mapping[str, ArraySpec]) -> "ArrayGroup":
        """Gives the group as a longer version of the store's arrays, if the store has them."""
        if self.path not in stored:
            return self
        arrays = tuple(
            replace(stored[array.path], shape=array.shape, attrs=array.attrs)
            for array in self.arrays
        )
        return replace(self, arrays=arrays).keeping(stored[self.path].shape)


@dataclass(frozen=True)
class Piece:
    """Values for a region of the array group at `path`."""

    path: str
    region: Region
    values: LazyArray

    @classmethod
    def filled(cls, path: str, region: Region, *values: np.ndarray) -> "Piece":
        """Makes a piece of loaded values, which repeat along axes that they lack or have once."""
        return cls(path, region, InMemory.of(*values, shape=grid.shape_of(region)))

    def split(self, box: Shape) -> Iterator[tuple[ChunkIndex, "Piece"]]:
        """Cuts the piece along a regular grid, and yields each part with the index of its box."""
        for index, part in grid.split(self.region, box):
            yield index, Piece(self.path, part, self.values.cut(grid.relative(part, self.region)))


WARNING = "Warning: "
"""This begins a warning among the notes of a plan or a result, which are plain text."""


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
    """The attributes of each group, by its path. That of the root is empty."""
    array_groups: tuple[ArrayGroup, ...]
    inputs: tuple[Input, ...]
    notes: tuple[Note, ...] = ()
    state: State | None = None
    """What a later append must know. With None, the manifest keeps what it has."""
    extents: Iterable[Extent | None] = ()
    """Where each input lies in the store, for the manifest. A format gives all or none."""
    kept: Sequence[SourceRecord] | None = None
    """In an append or update, the sources that the manifest lists before `inputs`. It is None
    if the store needs no change at all."""
    evidence: str = ""
    """A digest of a few computed values. A resume trusts no work that gave others."""
    referenced_files: Sequence[ReferencedFile] = ()
    """The files in which the chunks of virtual arrays stay."""
    filled: tuple[FilledGap, ...] = ()
    """The steps that the store holds only as missing values, for the result."""
    skips: Skips = Skips()  # noqa: RUF009
    """The files that are left out. The planner adds them, since no combiner sees them."""

    @property
    def files(self) -> list[Origin]:
        """The files behind the inputs. One that several inputs were made from is listed once."""
        behind = dict.fromkeys(file for source in self.inputs for file in source.made_from)
        return [*(source.origin for source in self.inputs if not source.made_from), *behind]

    @property
    def arrays(self) -> list[ArraySpec]:
        return [array for group in self.array_groups for array in group.arrays]

    @property
    def to_write(self) -> list[ArrayGroup]:
        """The array groups in which the job has any values to write."""
        return [g for g in self.array_groups if not g.unchanged and grid.volume(g.footprint.bounds)]

    @property
    def overwritten(self) -> dict[str, Sequence[tuple[int, int]]]:
        """The stretches that an update overwrites, by the path of each array group that has any."""
        found = ((group.path, group.continuation) for group in self.array_groups)
        return {path: own.overwritten for path, own in found if own and own.overwritten}


_RESERVED = re.compile(
    r"\.*|zarr\.json|\.z(array|attrs|group|metadata)|\.beam_io|beam_io_manifest.*"
)


def safe_name(name: str) -> str:
    """Makes a name one ordinary folder in any store, so that it cannot lead outside the target."""
    safe = re.sub(r"[/\\\x00-\x1f\ud800-\udfff]", "_", name)
    if _RESERVED.fullmatch(safe):
        safe = "_" + safe
    return safe if len(safe.encode()) <= 200 else f"{safe[:40]}_{digest(name)[:16]}"


def safe_names(names: Iterable[str], taken: Iterable[str] = ()) -> dict[str, str]:
    """Gives each name a distinct safe name. Those that are safe already keep theirs."""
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
