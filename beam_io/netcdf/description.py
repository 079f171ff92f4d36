"""What the planner is told about one dataset."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from numpy.typing import ArrayLike

from beam_io.engine import grid
from beam_io.engine.combiner import Block
from beam_io.engine.grid import Region, Shape
from beam_io.engine.inputs import Description
from beam_io.engine.layout import Note
from beam_io.engine.lazy_arrays import InMemory
from beam_io.engine.refusals import Refusal
from beam_io.netcdf.cf.coding import Coding
from beam_io.netcdf.cf.epochs import respelled
from beam_io.netcdf.compute.periods import Reduction
from beam_io.values import JSON, Compact, Values, compress_numbers, decompress_numbers

Role = Literal["data", "coordinate", "support"]
"""What a variable is for. Bounds and grid mappings are support."""
Attrs = tuple[tuple[str, str], ...]
"""Attributes as pairs of a name and its value in JSON, which unlike a dict can be hashed."""
T = TypeVar("T")
_LONG_INDEX = 2**14
GRIB_PARAMETER = (
    *("parameterNumber", "parameterCategory", "discipline"),
    *("indicatorOfParameter", "table2Version"),
)
"""GRIB keys that tell apart the parameters that ecCodes does not know, whose paramId is 0."""
GRIB_STATISTIC = (
    *("derivedForecast", "percentileValue", "probabilityType"),
    *("scaledValueOfLowerLimit", "scaledValueOfUpperLimit", "constituentType"),
)
"""GRIB keys that tell apart quantities of one parameter, such as an ensemble's mean and spread."""
GRIB_START = "_start"
"""What the name of the coordinate with the start of a GRIB field's periods adds to its own."""
GRIB_NAMES = {"GRIB_names": "full"}
"""The global attribute of a dataset whose GRIB fields have their full names."""


def as_attrs(attrs: Mapping[str, JSON]) -> Attrs:
    return tuple((key, json.dumps(value)) for key, value in attrs.items())


def base_name(name: str) -> str:
    """Returns a dimension's or a variable's name without its group."""
    return name.rpartition("/")[2]


def group_name(name: str) -> str:
    return name.rpartition("/")[0]


def match_dims(source: Sequence[str], target: Sequence[str]) -> list[int]:
    """Returns the source axis of each target dimension that the source has. A name may repeat."""
    free = list(enumerate(source))
    axes = []
    for dim in target:
        if match := next((pair for pair in free if pair[1] == dim), None):
            free.remove(match)
            axes.append(match[0])
    return axes


@dataclass(frozen=True)
class Variable:
    """One variable of a dataset, without its values or its shape."""

    name: str
    """Its name with its group, as "group/name". A group's own dimensions are named alike."""
    dims: tuple[str, ...]
    coding: Coding
    attrs: Attrs = ()
    role: Role = "data"
    coordinates: str | None = None
    """The value of its CF attribute `coordinates`."""
    source_chunks: Shape | None = None
    """The shape of the blocks that its source can only read whole."""
    read_as: Coding | None = None
    """How its file holds it, if user code has given it another encoding."""
    misread: bool = False
    """Whether its file spells the epoch in a way that xarray alone gets wrong."""
    workspace: int = 0
    """The bytes that dask takes to compute it, in the task that writes it."""
    from_name: bool = False
    """Whether its value is a field of its file's name."""
    left_out: Attrs = ()
    """The attributes that its file gave it, and that a step may have made untrue."""

    def attr(self, name: str) -> JSON:
        return next((json.loads(value) for key, value in self.attrs if key == name), None)

    @property
    def undecoded_time(self) -> bool:
        """Whether it holds plain numbers, though its units are those of a time."""
        return self.coding.kind == "number" and " since " in respelled(str(self.attr("units")))

    @property
    def is_time(self) -> bool:
        return self.coding.kind == "time" or self.undecoded_time

    @property
    def is_index(self) -> bool:
        return len(self.dims) == 1 and base_name(self.dims[0]) == base_name(self.name)


@dataclass(frozen=True)
class _IndexForm:
    """The types and shapes of an index's stored numbers and steps, which files can share."""

    raw: tuple[str, Shape]
    steps: tuple[str, Shape]
    resolution: int
    compressed: bool


@dataclass(frozen=True, slots=True)
class Index(Compact):
    """The values of a dimension coordinate or a scalar coordinate, which the planner needs.

    Each file has its own times, so all but their bytes is in a form that files can share. Long ones
    are compressed, since the planner's steps hold several copies of what they send each other.
    """

    name: str
    form: _IndexForm
    data: bytes
    """The stored numbers, unless they are the steps themselves, and then the steps."""
    steps_start: int
    """The offset of the steps in `data`."""

    @classmethod
    def of(cls, name: str, raw: ArrayLike, steps: ArrayLike, resolution: int = 0) -> "Index":
        a, b = Values.of(raw), Values.of(steps)
        parts = [b.data] if a.data == b.data else [a.data, b.data]
        if long := math.prod(b.shape) > _LONG_INDEX:
            parts = list(map(compress_numbers, parts))
        form = _IndexForm((a.dtype, a.shape), (b.dtype, b.shape), resolution, long)
        return cls(name, form, b"".join(parts), sum(map(len, parts[:-1])))

    @property
    def raw(self) -> Values:
        """The numbers as the file stores them."""
        return self._values(self.form.raw, self.data[: self.steps_start or None])

    @property
    def steps(self) -> Values:
        """The decoded values. Times are in microseconds."""
        return self._values(self.form.steps, self.data[self.steps_start :])

    def _values(self, form: tuple[str, Shape], data: bytes) -> Values:
        return Values(*form, decompress_numbers(data) if self.form.compressed else data)

    @property
    def resolution(self) -> int:
        """For times, the largest number of nanoseconds that divides them all."""
        return self.form.resolution


@dataclass(frozen=True)
class Clock:
    """The times along a dimension that has no coordinate, from an auxiliary one or from text."""

    name: str
    dim: str
    steps: Values
    calendar: str | None
    """The calendar of the times, or None if they are undecoded numbers and not microseconds."""

    @property
    def rises(self) -> bool:
        steps = self.steps.array()
        return bool((steps[1:] > steps[:-1]).all())


@dataclass(frozen=True, order=True)
class Ragged:
    """A variable that ties samples to instances, such as observations to stations."""

    name: str
    instance_dim: str
    sample_dim: str
    counts: bool
    """Whether it gives each instance's number of samples, and not each sample's instance."""
    unused: bool = False
    """Whether the counts fail to add up to the number of samples."""
    instances: str = ""
    """A digest of the variables that describe the instances, where samples name them."""


class GribVariable(NamedTuple):
    """What the messages of one variable are, in the terms of `FullName` in read/grib/naming.py."""

    name: str
    kind: str
    levels: tuple[str, ...]
    contested: str
    extra: bool
    periods: frozenset[tuple[float, float]]
    """The lead times in hours at which its accumulations or other periods start and end."""


@dataclass(frozen=True)
class GribFacts:
    """What is known of the messages behind a dataset, as far as its variables are still lazy."""

    variables: tuple[GribVariable, ...] = ()
    holes: tuple[tuple[str, Values], ...] = ()
    """For each variable that lacks some messages, a mask of the others. Its grid is one point."""
    with_full_names: "DatasetDescription | None" = None
    """The dataset under its full names, if it has the short ones."""
    with_starts: "DatasetDescription | None" = None
    """The dataset under its short names, with the coordinates that say where periods start."""
    with_older_names: "DatasetDescription | None" = None
    """The dataset under the full names of GRIB 1, if it has full names of GRIB 2 that differ."""


@dataclass(frozen=True, slots=True)
class DatasetDescription(Description, Compact):
    """One dataset's dimensions, variables, indexes and attributes."""

    sizes: tuple[tuple[str, int], ...]
    variables: tuple[Variable, ...]
    indexes: tuple[Index, ...]
    attrs: Attrs = ()
    groups: tuple[tuple[str, Attrs], ...] = ()
    """The path and the attributes of each group but the root."""
    unlimited: tuple[str, ...] = ()
    notes: tuple[Note, ...] = ()
    unmatched: tuple[str, ...] = ()
    """Names in `drop_variables` that the file did not have."""
    emptied: tuple[str, ...] = ()
    """Dimensions that had steps in the file, and have none now."""
    clocks: tuple[Clock, ...] = ()
    ragged: tuple[Ragged, ...] = ()
    refusals: tuple[Refusal, ...] = ()
    """What is wrong with this dataset by itself."""
    reductions: tuple[Reduction, ...] = ()
    grib: GribFacts | None = None

    @property
    def variables_id(self) -> int:
        """A key that is equal for descriptions that share one tuple of variables.

        Most of an archive's files do, so work on variables need not be repeated for each file.
        Hashing the tuple would cost as much as that work.
        """
        return id(self.variables)

    def size(self, dim: str) -> int | None:
        return next((size for name, size in self.sizes if name == dim), None)

    def attrs_of(self, group: str) -> Attrs:
        return dict(self.groups).get(group, ()) if group else self.attrs

    def index(self, name: str) -> Index | None:
        return next((index for index in self.indexes if index.name == name), None)

    def variable(self, name: str) -> Variable | None:
        return next((variable for variable in self.variables if variable.name == name), None)

    def index_blocks(self, name: str | None = None) -> Iterator["VariableBlock"]:
        """Yields its indexes, or the one of that name, as blocks like other variables'."""
        for index in self.indexes:
            if name in (None, index.name) and (v := self.variable(index.name)):
                raw, source = InMemory.of(index.raw.array()), self.input
                whole = grid.whole(raw.shape)
                yield VariableBlock(source.id, source.name, raw, v.name, v.dims, whole, v.coding)


def distinct_variables(files: Iterable[DatasetDescription]) -> Iterator[Variable]:
    """Yields the files' variables, but only once for files that share them."""
    for variables in {file.variables_id: file.variables for file in files}.values():
        yield from variables


def map_variables(
    function: Callable[[tuple[Variable, ...]], T], files: Iterable[DatasetDescription]
) -> Iterator[T]:
    """Yields `function(file.variables)` for each file. Files that share them share one result."""
    results: dict[int, T] = {}
    for file in files:
        if (key := file.variables_id) not in results:
            results[key] = function(file.variables)
        yield results[key]


@dataclass(frozen=True)
class VariableBlock(Block):
    """A region of one variable as stored numbers."""

    name: str
    dims: tuple[str, ...]
    region: Region
    coding: Coding

    @property
    def what(self) -> str:
        return f"{self.name!r} in {self.file}"
