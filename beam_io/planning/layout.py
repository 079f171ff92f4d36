"""A store as the writers see it: groups, arrays, and the pieces that fill them."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import numpy as np

from beam_io.errors import SchemaConflict
from beam_io.planning import grid
from beam_io.planning.grid import Region, Shape
from beam_io.planning.inputs import Input
from beam_io.planning.values import digest, item_bytes
from beam_io.text import bulleted


@dataclass(frozen=True)
class ArraySpec:
    path: str
    shape: Shape
    dtype: np.dtype
    """Object means text."""
    chunks: Shape
    shards: Shape | None = None
    fill: Any = None
    """The value that marks missing data, if there is one."""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    dims: tuple[str, ...] | None = None
    separator: str = "/"
    """Of Zarr 3 chunk keys. An append switches it to rewrite an array beside its old chunks."""

    @property
    def unit(self) -> Shape:
        """The shape of one stored object."""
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

    def compute(
        self, region: Region, summaries: Iterator[bytes], outs: Sequence[np.ndarray]
    ) -> None: ...


@dataclass(frozen=True)
class Family:
    """Arrays on one grid that a task fills together, like CSR `data` and `indices`."""

    arrays: tuple[ArraySpec, ...]
    lead: tuple[int, ...] = ()
    """The axes along which files follow each other, slowest first."""
    grain: Shape | None = None
    """The box that the sources read as a whole, such as an HDF5 chunk."""
    file_shape: Shape | None = None
    """The largest box that comes from one file. Only a family with one may go through scratch."""
    workspace: int = 0
    """Bytes that reading one piece takes, beyond the task's buffers."""
    copies: float = 0
    """Further copies of a task's buffers that converting values takes."""
    summarised: bool = False
    derivation: Derivation | None = None
    kept: Shape | None = None
    """In an append, the part that the store already holds."""
    swapped: bool = False
    """In an append, the objects replace those in the store during the commit."""

    @property
    def path(self) -> str:
        return self.arrays[0].path

    @property
    def shape(self) -> Shape:
        return self.arrays[0].shape

    @property
    def unit(self) -> Shape:
        return self.arrays[0].unit

    @property
    def item_bytes(self) -> int:
        return sum(item_bytes(array.dtype) for array in self.arrays)

    @property
    def new(self) -> Region:
        """The region that pieces fill."""
        if self.kept is None:
            return grid.whole(self.shape)
        sizes = zip(self.kept, self.shape, strict=True)
        return tuple((old if old < size else 0, size) for old, size in sizes)

    @property
    def unchanged(self) -> bool:
        return self.kept == self.shape

    def continuing(self, stored: Mapping[str, ArraySpec]) -> "Family":
        """The family as a longer version of arrays that are in the store already."""
        if self.path not in stored:
            return self
        arrays = tuple(
            replace(stored[array.path], shape=array.shape, attrs=array.attrs)
            for array in self.arrays
        )
        return replace(self, arrays=arrays, kept=stored[self.path].shape)


class Payload(Protocol):
    """Values for one region of a family: loaded, or a reference that reads them."""

    @property
    def source(self) -> Any:
        """The file that reading will need, or None."""

    def cut(self, region: Region) -> "Payload":
        """A part of the payload. Does no I/O."""

    def read_into(self, outs: Sequence[np.ndarray]) -> bytes | None:
        """Fill one buffer per array. A summarised family's payload returns its summary."""


@dataclass(frozen=True)
class Loaded:
    """Values in memory. A 0-d array stands for every element."""

    arrays: tuple[np.ndarray, ...]
    source = None

    def cut(self, region: Region) -> Self:
        index = grid.slices(region)
        return replace(self, arrays=tuple(a[index] if a.ndim else a for a in self.arrays))

    def read_into(self, outs: Sequence[np.ndarray]) -> None:
        for out, array in zip(outs, self.arrays, strict=True):
            out[...] = array


@dataclass(frozen=True)
class Piece:
    family: str
    region: Region
    payload: Payload


@dataclass(frozen=True)
class Note:
    """A decision that changes how data is stored, or a warning about the inputs."""

    text: str
    warning: bool = False

    def __str__(self) -> str:
        return f"Warning: {self.text}" if self.warning else self.text


@dataclass
class Findings:
    """Collects notes and conflicts, so that one refusal lists everything that is wrong."""

    notes: list[Note] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)

    def note(self, text: str) -> None:
        self.notes.append(Note(text))

    def warn(self, text: str) -> None:
        self.notes.append(Note(text, warning=True))

    def conflict(self, what: str, remedy: str) -> None:
        self.conflicts.append(f"{what}\n{remedy}")

    def raise_conflicts(self) -> None:
        found = list(dict.fromkeys(self.conflicts))
        if len(found) > 1:
            raise SchemaConflict(f"{len(found)} conflicts:\n{bulleted(found, 10)}")
        if found:
            raise SchemaConflict(found[0])


@dataclass(frozen=True)
class Layout:
    """Everything that a format decides about a store."""

    groups: Mapping[str, Mapping[str, Any]]
    """Attributes by path; the root is ""."""
    families: tuple[Family, ...]
    inputs: tuple[Input, ...]
    notes: tuple[Note, ...] = ()
    state: Mapping[str, Any] = field(default_factory=dict)
    """What a later append must know. It goes into the manifest as JSON."""

    @property
    def arrays(self) -> list[ArraySpec]:
        return [array for family in self.families for array in family.arrays]


class Stored(Protocol):
    """A published store that a job appends to."""

    @property
    def name(self) -> str: ...

    @property
    def zarr_format(self) -> int: ...

    @property
    def groups(self) -> Mapping[str, Mapping[str, Any]]: ...

    @property
    def arrays(self) -> Mapping[str, ArraySpec]: ...

    @property
    def state(self) -> Mapping[str, Any]: ...

    @property
    def contents(self) -> frozenset[str]:
        """`Input.content` of everything in the store."""

    def read(self, path: str) -> np.ndarray: ...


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
