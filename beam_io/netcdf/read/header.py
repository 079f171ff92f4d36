"""A netCDF file's structure, the same for the classic formats and netCDF4."""

import copy
import pickle
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from beam_io.cached import cached_property
from beam_io.engine import grid
from beam_io.engine.grid import Region, Shape
from beam_io.hdf5.files import File


class SourceArray(Protocol):
    """Where a variable's numbers lie in its file. Small, and picklable."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def chunks(self) -> Shape | None: ...

    @property
    def address(self) -> str | int:
        """Tells the array from the others in its file."""

    def read_into(self, file: File, region: Region, out: np.ndarray) -> None: ...

    def __hash__(self) -> int: ...


def read_whole(array: SourceArray, file: File) -> np.ndarray:
    if (out := np.empty(array.shape, array.dtype)).size:
        array.read_into(file, grid.whole(array.shape), out)
    return out


@dataclass(frozen=True)
class RawVariable:
    """Files that are alike share one, so nothing in it may be changed."""

    dims: tuple[str, ...]
    attrs: dict[str, object]
    array: SourceArray
    unsupported: str | None = None
    """What it is, if Zarr and xarray cannot carry it."""
    enum: dict[str, int] | None = None

    @cached_property
    def exactly(self) -> bytes:
        """Equal pickles mean equal types too, where == takes 1 for 1.0."""
        return pickle.dumps((self.dims, self.attrs, self.array, self.unsupported, self.enum))


@dataclass
class Group:
    attrs: dict[str, object]
    variables: dict[str, RawVariable] = field(default_factory=dict)
    dims: dict[str, str] = field(default_factory=dict)
    """The full name of each dimension in use, which says what group defines it."""
    unlimited: set[str] = field(default_factory=set)

    def with_attrs(self, attrs: dict[str, object]) -> "Group":
        """A copy whose attributes and set of variables can be changed."""
        return Group(copied(attrs), dict(self.variables), self.dims, self.unlimited)


@dataclass(frozen=True)
class Contents:
    """All that is read of a file to open it."""

    groups: dict[str, Group]
    preloaded: dict[tuple[str, str], np.ndarray]
    """The variables that xarray reads while it opens a file."""
    spelled: dict[tuple[str, str], str]
    """The file's own spelling of the units that were respelled."""
    unmatched: frozenset[str]
    complete: bool
    """No variable that xarray looks into was too large to preload."""

    @property
    def steps(self) -> int:
        """The length of the longest variable that is preloaded."""
        return max((values.size for values in self.preloaded.values()), default=0)


def copied(attrs: dict[str, object]) -> dict[str, object]:
    """With arrays and lists of its own."""
    return {name: copy.copy(value) for name, value in attrs.items()}


def attribute(name: str, value: object) -> object:
    """An attribute as the netCDF library presents it: text as str, and one number as a scalar."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OS" and all(isinstance(v, str | bytes) for v in value.flat):
            texts = [attribute(name, text) for text in value.flat]
            return texts[0] if len(texts) == 1 else texts
        value = value.astype(value.dtype.newbyteorder("="))
        return value.flat[0] if value.size == 1 else value
    if isinstance(value, bytes) and name == "_FillValue":
        return bytes(value)
    if isinstance(value, str):
        value = value.encode(errors="surrogateescape")
    return value.decode(errors="replace").replace("\0", "") if isinstance(value, bytes) else value
