"""Keeps the arithmetic of any user's step lazy, so that the task that writes a value computes it.

A step such as `beam.MapTuple` cannot be given dask arrays, as `Apply`'s function is: it runs only
once, and may change values in place or call code that takes only NumPy's. So it gets the dataset
as opened, in which large variables are of a subclass whose operators return a formula. Whatever
else the step does loads the values, as it does those of any file.
"""

import math
import operator
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from beam_io.engine import grid
from beam_io.engine.inputs import identify
from beam_io.engine.lazy_arrays import SMALL_BYTES, InMemory
from beam_io.netcdf.compute.chunk_graph import Read
from beam_io.netcdf.compute.formulas import FormulaValues, Operation, Term, evaluate, formula_of
from beam_io.netcdf.provenance import DatasetProvenance
from beam_io.netcdf.read.lazy_variables import (
    ArraySelection,
    LazyValues,
    SourceSelection,
    find_selection,
)
from beam_io.netcdf.xarray_internals import (
    UnreadResult,
    count_as_loaded,
    overwrite_unread,
    read_in_parts,
)
from beam_io.values import digest

Operator = Callable[[Any, Any], Any]
Unread = tuple[ArraySelection, LazyValues]
_LONGEST = 32
"""The most operations in a formula. A loop could otherwise make one of any length."""
_MOST_HELD = 1 / 4
"""A formula holds loaded operands of up to this share of its values."""
_PROBED = 2**16
"""About so many values of two fields are read, to tell whether one is a mask for the other."""
_ORDINARY = 107.7, 43.3
"""Values for a left and a right operand that any real arithmetic changes, also as integers."""


def _operators(name: str) -> tuple[Operator, Operator, Operator]:
    """Returns the plain, the reflected and the in-place method for one of Python's operators."""
    plain, in_place = getattr(operator, name), getattr(operator, f"i{name}")
    eager, eager_reflected, eager_in_place = (
        getattr(xr.Variable, f"__{prefix}{name}__") for prefix in ("", "r", "i")
    )

    def forward(left: Any, right: Any) -> Any:
        result = _formula(plain, left, right)
        return eager(left, right) if result is None else result

    def reflected(right: Any, left: Any) -> Any:
        if isinstance(left, xr.Variable):  # Python asks a subclass first.
            return forward(left, right)
        result = _formula(plain, left, right)
        return eager_reflected(right, left) if result is None else result

    def update(left: Any, right: Any) -> Any:
        result = _formula(in_place, left, right) if _unread(left) else None
        if result is not None and (values := formula_of(result)) and overwrite_unread(left, values):
            return left
        return eager_in_place(left, right)

    return forward, reflected, update


class FileField(xr.Variable):
    """A variable of a file, whose operators read nothing as long as it is not loaded."""

    __slots__ = ()
    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("sub")
    __mul__, __rmul__, __imul__ = _operators("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operators("truediv")
    __pow__, __rpow__, __ipow__ = _operators("pow")

    def chunk(self, *args: Any, **kwargs: Any) -> Any:
        """Loads a formula's values first, or else each of dask's tasks would load them all."""
        return xr.Variable.chunk(self.load() if formula_of(self) else self, *args, **kwargs)


def defer_arithmetic(dataset: xr.Dataset) -> None:
    """Makes each large numeric variable of an opened dataset a `FileField`, in place."""
    for variable in dataset.variables.values():
        is_numeric = type(variable) is xr.Variable and variable.dtype.kind in "iuf"
        if is_numeric and variable.nbytes >= SMALL_BYTES:
            variable.__class__ = FileField


def after_last_step(key: object, dataset: xr.Dataset, concat_dims: Collection[str]) -> xr.Dataset:
    """Returns the dataset as a writer needs it, which is a copy if it has formulas.

    Arithmetic on a whole dataset drops the record of its file, and a formula gives that back. But
    where no coordinate orders its steps, a store knows it by its values, so those are loaded.
    """
    formulas = {name: own for name, v in dataset.variables.items() if (own := formula_of(v))}
    if not formulas:
        return dataset
    dataset, known = dataset.copy(), DatasetProvenance.of(dataset)
    along = {*concat_dims, *dict(identify(key, None, "").positions)} or {"time"} & {*dataset.dims}
    for name, values in formulas.items():
        read_in_parts(variable := dataset.variables[name])
        if known.origin is None and along <= dataset.variables.keys():
            (known := replace(known, origin=values.formula.sources[0].origin)).attach(dataset)
        elif known.origin is None:
            variable.load()
    return dataset


def _unread(operand: object) -> Unread | None:
    """Returns what a large variable would read, if that is a file's numbers or a formula."""
    if not isinstance(operand, xr.Variable) or operand.dtype.kind not in "iuf":
        return None
    if operand.nbytes < SMALL_BYTES or not (found := find_selection(operand)):
        return None
    return found if isinstance(found[0], SourceSelection) or formula_of(operand) else None


def _formula(operate: Operator, left: object, right: object) -> FileField | None:
    """Returns the operation's result unread, or None if xarray is to compute it now."""
    variables = [own for own in (left, right) if isinstance(own, xr.Variable)]
    sizes = {dim: size for own in variables for dim, size in own.sizes.items()}
    if any(own.shape != tuple(sizes[dim] for dim in own.dims) for own in variables):
        return None
    fields = [
        _unread(own) if getattr(own, "dims", None) == tuple(sizes) else None
        for own in (left, right)
    ]
    unread = [found for found in fields if found]
    length = 1 + sum(lazy.length for _, lazy in unread if isinstance(lazy, FormulaValues))
    if len({source for own, _ in unread for source in own.sources}) != 1 or length > _LONGEST:
        return None
    first, second = (
        _unread_operand(*found, ordinary) if found else _loaded_operand(own, sizes)
        for own, found, ordinary in zip((left, right), fields, _ORDINARY, strict=True)
    )
    if first is None or second is None:
        return None
    # xarray decides the type and the attributes, and raises what it would for the real operands.
    like = operate(_one_value(left), _one_value(right))
    if like.dtype.kind not in "iuf" or _may_only_mask(operate, first, second):
        return None
    for variable in filter(_unread, variables):
        count_as_loaded(variable)
    for _, lazy in unread:
        if lazy.seen is not None:
            lazy.seen.mark_as_read()
    term, inputs = Operation(operate, first.term, second.term), {**first.inputs, **second.inputs}
    values = FormulaValues(term, inputs, like.dtype, unread[0][0], length)
    return FileField(like.dims, UnreadResult(values.as_lazy_data()), like.attrs)


def _one_value(operand: Any) -> Any:
    """Returns an operand of the same kind and type, with a single value."""
    if not np.ndim(operand):
        return operand.to_base_variable().copy() if isinstance(operand, xr.Variable) else operand
    values = np.ones((1,) * operand.ndim, operand.dtype)
    is_variable = isinstance(operand, xr.Variable)
    return xr.Variable(operand.dims, values, operand.attrs) if is_variable else values


class _Operand(NamedTuple):
    """One side of an operator, as a part of a formula."""

    term: Term
    inputs: Mapping[str, Read]
    values: Any
    """Its values, or one ordinary value in place of unread ones."""
    unread: Read | None = None


def _unread_operand(selection: ArraySelection, lazy: LazyValues, ordinary: float) -> _Operand:
    """Returns a field as an operand. A whole formula is continued, and so reads its inputs once."""
    read, values = Read(selection, lazy.coding), np.full(1, ordinary).astype(lazy.dtype)
    if isinstance(lazy, FormulaValues) and selection.token() == lazy.whole.token():
        return _Operand(lazy.formula.term, lazy.formula.inputs, values, read)
    name = digest(selection.token(), lazy.coding.to_json())
    return _Operand(name, {name: read}, values, read)


def _loaded_operand(given: Any, sizes: Mapping[Hashable, int]) -> _Operand | None:
    """Returns a number or a small array as an operand, and None for anything else."""
    if isinstance(given, np.number) or type(given) in (int, float):
        return _Operand(given, {}, given)
    dims, shape = tuple(sizes), tuple(sizes.values())
    if type(given) is np.ndarray and given.shape == shape[len(shape) - given.ndim :]:
        given = xr.Variable(dims[len(dims) - given.ndim :], given)
    if not isinstance(given, xr.Variable) or given.dtype.kind not in "biuf":
        return None
    if given.size > _MOST_HELD * math.prod(shape) or not isinstance(given.data, np.ndarray):
        return None
    # It is copied, since the step may yet change it in place.
    if not given.ndim:
        return _Operand(values := np.array(given.data), {}, values)
    values = given.to_base_variable().set_dims(dims).values.copy()
    return _Operand(name := digest(values), {name: Read(InMemory.of(values))}, values)


def _may_only_mask(operate: Operator, *operands: _Operand) -> bool:
    """Returns whether the operation seems to leave each value as it is, or make it zero or NaN.

    A formula is taken to make the attributes untrue. After `tas * mask` they still hold, which only
    the loaded values can show.
    """
    values = [operand.values for operand in operands]
    reads = [operand.unread for operand in operands if operand.unread]
    if len(reads) == 2 and operate in (operator.mul, operator.imul):
        shape = reads[0].values.shape
        sides = zip(shape, grid.trailing_box(shape, _PROBED), strict=True)
        middle = tuple(((size - side) // 2, (size + side) // 2) for size, side in sides)
        values = [replace(read, values=read.values.cut(middle))() for read in reads]
    if operands[0].unread:  # An operator like `-=` cannot broadcast its left side.
        values[0] = np.broadcast_to(values[0], np.broadcast_shapes(*map(np.shape, values)))
    result = evaluate(Operation(operate, *values), {})
    is_new = np.abs(result) > 0
    for own, operand in zip(values, operands, strict=True):
        is_new &= result != own if operand.unread else True
    return not is_new.any()
