"""The record of what a dataset was when it was opened, which travels with it through any step.

Arithmetic drops a variable's encoding and keeps its attributes, so the record is held by both. In
the attributes it is held by the keys. The values stay the plain objects that libraries expect.
"""

import copy
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from beam_io.engine.layout import Note
from beam_io.netcdf.cf.coding import PACKING
from beam_io.netcdf.inheritance.cf_links import (
    EXTENTS,
    POINTERS,
    Direction,
    directions_of,
    is_index,
    support_names,
)
from beam_io.netcdf.inheritance.sketch import Sketch
from beam_io.netcdf.read.lazy_variables import sketch_of

NOTES = "beam_io_notes"
"""The key in `Dataset.encoding` for the `Note`s of earlier steps, which a writer takes over."""
LINEAGE = "beam_io_lineage"
"""The key in `Variable.encoding`."""
Labels: TypeAlias = pd.Index | np.ndarray
_CODING = frozenset({*PACKING, "calendar", "dtype", "_Encoding"})
_STRUCTURE = frozenset({"axis", "cf_role", "compress", "instance_dimension", "sample_dimension"})
"""Attributes that say which part a variable plays, whatever its values are."""


class _Shared:
    """Deep copies of a dataset have the same past."""

    def __deepcopy__(self, memo: object) -> Self:
        return self


@dataclass(eq=False, repr=False)
class Outline(_Shared):
    """A dataset as it was opened, without the values of its fields."""

    names: frozenset[str]
    """Of variables and dimensions, also of those that the opener was told to leave out."""
    sizes: Mapping[str, int]
    axes: Mapping[str, Labels]
    """The values of the dimension coordinates."""
    handed: Mapping[str, Labels]
    """Those of their values that the last `Apply` was given, of which it may have made fewer."""
    support: Mapping[str, xr.Variable]
    """Bounds and grid mappings."""
    bounds: Mapping[str, str]
    """For each coordinate that has bounds, their name."""
    notes: tuple[Note, ...] = ()
    """Of what came before. A dataset's own encoding, which also has them, is easily lost."""
    directions: Mapping[str, tuple[Direction, ...]] = field(default_factory=dict)
    """Of the dimension coordinates, if an attribute states any extent."""


@dataclass(eq=False, repr=False)
class Lineage(_Shared):
    """A variable as it was opened, or as the last `Apply` left it."""

    outline: Outline
    name: str | None
    """In its file."""
    size: int
    seen: Sketch
    """Of those of its values that have been loaded."""
    labels: Labels | None = None
    """Its values, if it is a dimension coordinate."""
    earlier: int = 0
    """The highest `Level` of what earlier steps have done to it."""

    def __repr__(self) -> str:
        return f"Lineage({self.name!r})"


class Inherited(str):
    """The key of an attribute that came with the dataset.

    It knows the very object that was its value. So an equal value that a step sets can be told from
    the inherited one. Only a text of one character cannot, once the dataset has been pickled.
    """

    __slots__ = ("lineage", "stale", "value")
    lineage: Lineage
    value: object
    stale: bool
    """An earlier step has made it untrue."""

    def __reduce__(self) -> tuple[Callable[..., "Inherited"], tuple[object, ...]]:
        return inherited, (str(self), self.value, self.lineage, self.stale)

    def __deepcopy__(self, memo: dict[int, object]) -> "Inherited":
        return inherited(self, copy.deepcopy(self.value, memo), self.lineage, self.stale)


class _Attrs(dict[Any, Any]):
    """A value that is looked up by its key is an equal new object.

    So `assign_attrs(units=ds.tas.units)` sets the attribute, whereas xarray hands on the items.
    """

    def __getitem__(self, key: Hashable) -> Any:
        return _anew(super().__getitem__(key))

    def get(self, key: Hashable, default: Any = None) -> Any:
        return _anew(super().get(key)) if key in self else default


def _anew(value: object) -> object:
    """An equal object that is not this one, nor any literal in a user's step."""
    if isinstance(value, np.ndarray | np.number):
        return value.view() if isinstance(value, np.ndarray) else value.copy()
    return "".join((value, "")) if type(value) is str else value


def let_steps_copy_attrs(dataset: xr.Dataset) -> xr.Dataset:
    """Changes the dataset in place. Its copies and selections have plain attributes again."""
    for variable in dataset.variables.values():
        variable._attrs = _Attrs(variable.attrs)  # The public setter would make a plain dict of it.
    return dataset


def inherited(key: str, value: object, lineage: Lineage, stale: bool = False) -> Inherited:
    marked = Inherited(key)
    marked.value, marked.lineage, marked.stale = value, lineage, stale
    return marked


def inherited_keys(attrs: Mapping[Any, object]) -> Iterator[Inherited]:
    """Those whose value no step has set."""
    for key, value in attrs.items():
        # Pickles do not preserve the identity of Python's own numbers.
        if isinstance(key, Inherited) and (
            value is key.value
            or (type(value) is type(key.value) in (int, float) and value == key.value)
        ):
            yield key


def is_about_values(key: Hashable) -> bool:
    """Whether the attribute may become untrue when a variable's values change."""
    return not (key in _CODING or key in _STRUCTURE or key in POINTERS or key in EXTENTS)


def lineage_of(variable: xr.Variable) -> Lineage | None:
    from_attrs = (key.lineage for key in variable.attrs if isinstance(key, Inherited))
    return variable.encoding.get(LINEAGE) or next(from_attrs, None)


def outline_of(dataset: xr.Dataset) -> Outline | None:
    found = filter(None, map(lineage_of, dataset.variables.values()))
    return next((lineage.outline for lineage in found), None)


def record(dataset: xr.Dataset, dropped: Collection[str] = ()) -> Outline:
    """Marks all that the dataset now has as inherited. `dropped` are variables that it lacks."""
    variables = {str(name): variable for name, variable in dataset.variables.items()}
    sizes = {str(dim): size for dim, size in dataset.sizes.items()}
    support = support_names(variables)
    axes = axes_of(dataset)
    outline = Outline(
        frozenset((*variables, *sizes, *dropped)),
        sizes,
        axes,
        axes,
        {name: _snapshot(variables[name]) for name in support if name in variables},
        {owner: name for name, owner in support.items() if owner and name in variables},
        tuple(dataset.encoding.get(NOTES, ())),
    )
    for name, variable in variables.items():
        lineage = Lineage(outline, name, variable.size, sketch_of(variable), outline.axes.get(name))
        variable.encoding[LINEAGE] = lineage
        variable.attrs = marked(variable.attrs, lineage, lambda key: key not in _CODING)
    let_steps_copy_attrs(dataset)
    every = (dataset.attrs, *(variable.attrs for variable in variables.values()))
    if not all(map(EXTENTS.keys().isdisjoint, every)):
        whole = Lineage(outline, None, 0, Sketch())
        dataset.attrs = marked(dataset.attrs, whole, EXTENTS.__contains__)
        outline.directions = {name: directions_of(name, variables[name]) for name in axes}
    return outline


def marked(
    attrs: Mapping[Any, object], lineage: Lineage, chosen: Callable[[str], bool]
) -> dict[Any, object]:
    """The attributes, with those of the chosen keys marked as inherited."""
    found = {}
    for key, value in attrs.items():
        if isinstance(key, str) and chosen(key):
            key = inherited(key, value := _anew(value), lineage)
        found[key] = value
    return found


def axes_of(dataset: xr.Dataset) -> dict[str, Labels]:
    """The labels of each dimension coordinate. An index is one object until a step changes it."""
    indexes = {name: getattr(index, "index", None) for name, index in dataset.xindexes.items()}
    return {
        str(name): index if isinstance(index := indexes.get(name), pd.Index) else labels_of(v)
        for name, v in dataset.variables.items()
        if is_index(str(name), v)
    }


def labels_of(index: xr.Variable) -> Labels:
    """What a dimension coordinate holds, as that very object, so that a pickle has it only once."""
    return index.to_index() if isinstance(index, xr.IndexVariable) else index.values


def _snapshot(variable: xr.Variable) -> xr.Variable:
    """A copy that no change in place reaches, and that loads nothing."""
    return variable.to_base_variable().copy(deep=True)
