"""The lazy array of a formula over the variables of one file, such as `tas - 273.15`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr

from beam_io.engine import grid
from beam_io.engine.grid import Region, Shape
from beam_io.engine.lazy_arrays import Buffers, LazyArray
from beam_io.limits import LIMITS
from beam_io.netcdf.cf.coding import Coding
from beam_io.netcdf.compute.chunk_graph import Read
from beam_io.netcdf.read.lazy_variables import ArraySelection, Derived, LazyValues
from beam_io.netcdf.xarray_internals import innermost_array
from beam_io.storage.source import Source
from beam_io.text import MiB
from beam_io.values import digest, item_bytes

_CACHED_ELEMENTS = 2**16
"""So many values are computed at a time, so that temporaries stay in the processor's cache."""
_WORKSPACE = 16 * MiB
"""The room for those temporaries, and for a box of any loaded operands."""


class Operation(NamedTuple):
    """One of Python's binary operators, with its operands."""

    operator: Callable[[Any, Any], Any]
    left: "Term"
    right: "Term"


Term = Operation | str | complex | np.generic | np.ndarray
"""An operation, the name of an input, or a single number."""


def evaluate(term: Term, inputs: Mapping[str, np.ndarray]) -> Any:
    """Returns the term's values, and leaves the inputs as they are."""
    if not isinstance(term, Operation):
        return inputs[term] if isinstance(term, str) else term
    left, right = evaluate(term.left, inputs), evaluate(term.right, inputs)
    is_in_place = term.operator.__name__.startswith("i")
    with np.errstate(all="ignore"):
        return term.operator(left.copy() if is_in_place else left, right)


def _spelled(term: Term) -> str | tuple[object, ...]:
    """Returns what identifies the term, which includes the types of its numbers."""
    if isinstance(term, Operation):
        return term.operator.__name__, _spelled(term.left), _spelled(term.right)
    return term if isinstance(term, str) else (type(term).__name__, digest(np.asarray(term)))


@dataclass(frozen=True, eq=False)
class Formula(LazyArray):
    """A region of the values of a term, each of which depends only on the inputs at its place."""

    term: Term
    inputs: Mapping[str, Read]
    """The same region of each input, by its name. An input repeats along an axis of length 1."""
    region: Region
    box: Shape
    """The inputs are read in boxes of this shape, which hold whole chunks of the file."""

    @property
    def inner(self) -> Sequence[LazyArray]:
        return [read.values for read in self.inputs.values()]

    def _with_inner(self, change: Callable[[LazyArray], LazyArray]) -> Self:
        inputs = self.inputs.items()
        return replace(self, inputs={k: replace(r, values=change(r.values)) for k, r in inputs})

    @property
    def sources(self) -> tuple[Source, ...]:
        return tuple(dict.fromkeys(source for part in self.inner for source in part.sources))

    @property
    def workspace(self) -> int:
        # Decoding may hold an input's values twice, beside its stored numbers.
        codings = [read.coding for read in self.inputs.values() if read.coding]
        each = sum(item_bytes(own.dtype) + 2 * item_bytes(own.decoded) for own in codings)
        earlier = max(part.workspace for part in self.inner)
        return grid.round_up(each * math.prod(self.box) + earlier + _WORKSPACE, _WORKSPACE)

    def _cut(self, region: Region) -> Self:
        part = self._with_inner(lambda values: values.cut(_within(region, values.shape)))
        return replace(part, region=grid.absolute(region, self.region))

    def read_into(self, outs: Buffers) -> None:
        for _, box in grid.split(self.region, self.box):
            region = grid.relative(box, self.region)
            inputs = {name: read() for name, read in self.cut(region).inputs.items()}
            out = outs[0][grid.slices(region)]
            for part in grid.bounded(grid.whole(out.shape), _CACHED_ELEMENTS):
                own = {k: v[grid.slices(_within(part, v.shape))] for k, v in inputs.items()}
                out[grid.slices(part)] = evaluate(self.term, own)


def _within(region: Region, shape: Shape) -> Region:
    """Returns the part of an input that a region of the result needs."""
    return tuple((0, 1) if size == 1 else span for span, size in zip(region, shape, strict=True))


class FormulaValues(LazyValues):
    """The values of a whole formula as xarray sees them."""

    def __init__(
        self,
        term: Term,
        inputs: Mapping[str, Read],
        dtype: np.dtype,
        field: ArraySelection,
        length: int,
    ) -> None:
        """`field` is an unread operand, whose shape and chunks they have."""
        shape, most = field.shape, LIMITS.dask_chunk_bytes // dtype.itemsize
        box = grid.grow(field.chunks or (1,) * len(shape), shape, range(len(shape))[::-1], most)
        self.formula = Formula(shape, (dtype,), term, inputs, grid.whole(shape), box)
        self.length = length
        """The number of operations that each value takes."""
        whole = Derived.of(self.formula, field.chunks, digest(_spelled(term)))
        super().__init__(whole, Coding.of(dtype, {}), {})

    def __bool__(self) -> bool:
        """Is true, where Python would go by the length, which a scalar lacks."""
        return True


def formula_of(variable: xr.Variable) -> FormulaValues | None:
    """Returns the formula that the variable selects from, unless it has been loaded."""
    return data if isinstance(data := innermost_array(variable), FormulaValues) else None
