"""What the planner is told about one dataset, and the options that steer it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from beam_io.planning.chunking import Chunking, base_name
from beam_io.planning.grid import Region, Shape
from beam_io.planning.inputs import Input, Intern
from beam_io.planning.layout import Payload
from beam_io.planning.netcdf.coding import Coding
from beam_io.planning.values import Values

Attrs = tuple[tuple[str, str], ...]
"""Names with values as JSON."""


@dataclass(frozen=True)
class Options:
    concat_dims: tuple[str, ...] = ()
    chunks: Chunking = None
    shards: Chunking = None
    encoding: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    attrs: Mapping[str, Any] = field(default_factory=dict)
    overlap: str = "error"
    gaps: str = "warn"
    missing: str = "error"


@dataclass(frozen=True)
class Variable:
    name: str
    """With its group, as "group/name". So are dimensions that a group defines."""
    dims: tuple[str, ...]
    coding: Coding
    attrs: Attrs = ()
    role: str = "data"
    """ "data", "coordinate", or "support" for bounds and grid mappings."""
    coordinates: str | None = None
    """The CF attribute of that name."""
    grain: Shape | None = None
    """The box that its source reads as a whole."""

    @property
    def undecoded_time(self) -> bool:
        return self.coding.kind == "number" and " since " in dict(self.attrs).get("units", "")

    @property
    def is_time(self) -> bool:
        return self.coding.kind == "time" or self.undecoded_time

    @property
    def is_index(self) -> bool:
        return len(self.dims) == 1 and base_name(self.dims[0]) == base_name(self.name)


@dataclass(frozen=True)
class Index:
    """The values of a dimension coordinate or a scalar coordinate, which the planner needs."""

    name: str
    raw: Values
    steps: Values
    """Decoded. Times are in microseconds."""
    resolution: int = 0
    """Of times: the nanoseconds that divide them all."""


@dataclass(frozen=True)
class Description:
    input: Input
    sizes: tuple[tuple[str, int], ...]
    variables: tuple[Variable, ...]
    indexes: tuple[Index, ...]
    attrs: tuple[tuple[str, Attrs], ...] = (("", ()),)
    """By group."""
    unlimited: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    unmatched: tuple[str, ...] = ()
    """Names in `drop_variables` that the file did not have."""

    def shared(self, intern: Intern) -> Self:
        return replace(
            self,
            sizes=intern(self.sizes),
            variables=intern(tuple(map(intern, self.variables))),
            indexes=tuple(map(intern, self.indexes)),
            attrs=intern(tuple((group, tuple(map(intern, a))) for group, a in self.attrs)),
            unlimited=intern(self.unlimited),
            notes=intern(self.notes),
        )

    def size(self, dim: str) -> int | None:
        return next((size for name, size in self.sizes if name == dim), None)

    def index(self, name: str) -> Index | None:
        return next((index for index in self.indexes if index.name == name), None)

    def variable(self, name: str) -> Variable | None:
        return next((variable for variable in self.variables if variable.name == name), None)


@dataclass(frozen=True)
class Block:
    """A region of one variable as stored numbers, loaded or by reference."""

    name: str
    dims: tuple[str, ...]
    region: Region
    coding: Coding
    payload: Payload
