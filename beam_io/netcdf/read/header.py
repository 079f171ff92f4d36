"""The structure of a netCDF file, in one form for the classic formats, netCDF4 and Zarr."""

import copy
import pickle
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from beam_io.cached import cached_property
from beam_io.engine import grid
from beam_io.engine.grid import Region, Shape
from beam_io.stores.opening import Container

DESCRIPTIVE = frozenset(
    ("actual_range", "valid_range", "valid_min", "valid_max", "long_name", "comment", "history")
)
"""Attributes of a variable that often differ between files, and whose values decoding ignores."""


class SourceArray(Protocol):
    """Where a variable's stored numbers lie in its file. It is small and can be pickled."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def chunks(self) -> Shape | None: ...

    @property
    def address(self) -> str | int:
        """The path or the byte offset, which tells the array from the others in its file."""

    def read_into(self, container: Any, region: Region, out: np.ndarray, /) -> None:
        """Reads a region from the open file or store whose header gave this array."""

    def __hash__(self) -> int: ...


def read_whole(array: SourceArray, container: Container) -> np.ndarray:
    if (out := np.empty(array.shape, array.dtype)).size:
        array.read_into(container, grid.whole(array.shape), out)
    return out


@dataclass(frozen=True)
class RawVariable:
    """A variable as the header has it, undecoded.

    Files that are alike share one, so nothing in it may be changed.
    """

    dims: tuple[str, ...]
    attrs: dict[str, object]
    array: SourceArray
    unsupported: str | None = None
    """What it has that Zarr and xarray cannot carry, as words for an error message."""
    enum: dict[str, int] | None = None
    """The labels and numbers of its enum type, if it has one."""

    @cached_property
    def likeness(self) -> bytes:
        """A pickle by which to compare headers. Unlike ==, it tells 1 from 1.0.

        It has the names of all attributes, but not the values of `DESCRIPTIVE` ones or time units.
        """
        left_out = DESCRIPTIVE | {"units"} if has_time_units(self) else DESCRIPTIVE
        attrs = [key if key in left_out else (key, value) for key, value in self.attrs.items()]
        return pickle.dumps((self.dims, attrs, self.array, self.unsupported, self.enum))


def has_time_units(variable: RawVariable) -> bool:
    return "since" in str(variable.attrs.get("units", ""))


@dataclass
class Group:
    """A netCDF group without its subgroups. A classic file has only the root group."""

    attrs: dict[str, object]
    variables: dict[str, RawVariable] = field(default_factory=dict)
    dims: dict[str, str] = field(default_factory=dict)
    """The full name of each dimension in use, which says what group defines it."""
    unlimited: set[str] = field(default_factory=set)

    def with_attrs(self, attrs: dict[str, object]) -> "Group":
        """Returns a copy with these attributes, whose attributes and variables can be replaced."""
        return Group(copied(attrs), dict(self.variables), self.dims, self.unlimited)


def copied(attrs: dict[str, object]) -> dict[str, object]:
    """Returns a copy of the attributes that shares no array or list with them."""
    return {name: copy.copy(value) for name, value in attrs.items()}


def attribute(name: str, value: object) -> object:
    """Returns an attribute as the netCDF library does: text as str, and one number as a scalar."""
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
