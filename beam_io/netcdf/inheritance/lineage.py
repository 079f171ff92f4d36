"""Records what a dataset was when it was opened, in a way that lasts through any step.

Arithmetic drops a variable's encoding and keeps its attributes, so a lineage is held by both. In
the attributes it is held by the keys. The values stay the plain objects that libraries expect.
"""

import copy
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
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
from beam_io.netcdf.inheritance.value_sample import ValueSample
from beam_io.netcdf.provenance import DatasetProvenance, VariableProvenance
from beam_io.netcdf.read.lazy_variables import sample_of
from beam_io.netcdf.xarray_internals import set_attrs_object
from beam_io.storage.source import Origin

AxisLabels: TypeAlias = pd.Index | np.ndarray
"""The values of a dimension coordinate."""
_CODING = frozenset({*PACKING, "calendar", "dtype", "_Encoding"})
"""The attributes that say how values are stored, and nothing of what they mean."""
SCALING = {"scale_factor": 1, "add_offset": 0}
"""Those of them by which readers unpack values, each with the value that changes nothing."""
_STRUCTURE = frozenset({"axis", "cf_role", "compress", "instance_dimension", "sample_dimension"})
"""Attributes that say which part a variable plays, whatever its values are."""


class _Shared:
    """A base for records that deep copies of a dataset share, since they have the same past."""

    def __deepcopy__(self, memo: object) -> Self:
        return self


@dataclass(eq=False, repr=False)
class Outline(_Shared):
    """A dataset as it was opened, without the values of its fields."""

    names: frozenset[str]
    """The names of its variables and dimensions, and of those that the opener was told to drop."""
    sizes: Mapping[str, int]
    axes: Mapping[str, AxisLabels]
    """The labels of each dimension coordinate."""
    given_axes: Mapping[str, AxisLabels]
    """Those of the labels that the last `Apply` was given, which it may have reduced to fewer."""
    support: Mapping[str, xr.Variable]
    """Copies of its support variables, which are bounds and grid mappings."""
    bounds: Mapping[str, str]
    """The name of the bounds of each coordinate that has some."""
    notes: tuple[Note, ...] = ()
    """The notes that the dataset had. Its provenance has them too, but arithmetic drops that."""
    directions: Mapping[str, tuple[Direction, ...]] = field(default_factory=dict)
    """The directions of each dimension coordinate, if any attribute states an extent."""
    made_from: tuple[Origin, ...] = ()
    """The files behind the dataset, if it is several of them combined."""
    depends_on: Mapping[str, str] = field(default_factory=dict)
    """What computed values depend on besides their own steps, as in `SourceRecord.depends_on`."""

    @property
    def is_combined(self) -> bool:
        """Whether the dataset is a whole archive, from `CombineDatasets`."""
        return "combined_from" in self.depends_on


@dataclass(eq=False, repr=False)
class Lineage(_Shared):
    """A variable as it was opened, or as the last `Apply` left it."""

    outline: Outline
    name: str | None
    """Its name in its file, or None if it had none there."""
    size: int
    seen: ValueSample
    """A sample of those of its values that have been loaded."""
    labels: AxisLabels | None = None
    """Its values, if it is a dimension coordinate."""
    earlier: int = 0
    """The highest `Level` of what earlier steps have done to it."""

    def __repr__(self) -> str:
        return f"Lineage({self.name!r})"


class Inherited(str):
    """The key of an attribute that came with the dataset, and was not set by a step.

    It knows the very object that was its value. So an equal value that a step sets can be told from
    the inherited one. Only a text of one character cannot, once the dataset has been pickled.
    """

    __slots__ = ("lineage", "stale", "value")
    lineage: Lineage
    value: object
    stale: bool
    """Whether an earlier step has made the attribute untrue."""

    def __reduce__(self) -> tuple[Callable[..., "Inherited"], tuple[object, ...]]:
        return inherited, (str(self), self.value, self.lineage, self.stale)

    def __deepcopy__(self, memo: dict[int, object]) -> "Inherited":
        return inherited(self, copy.deepcopy(self.value, memo), self.lineage, self.stale)


class _CopyingAttrs(dict[Any, Any]):
    """Attributes that return an equal new object whenever a value is looked up by its key.

    So `assign_attrs(units=ds.tas.units)` counts as setting the attribute, whereas the attributes
    that xarray copies item by item stay inherited.
    """

    def __getitem__(self, key: Hashable) -> Any:
        return _equal_copy(super().__getitem__(key))

    def get(self, key: Hashable, default: Any = None) -> Any:
        return _equal_copy(super().get(key)) if key in self else default


def _equal_copy(value: object) -> object:
    """Returns an equal text, array or NumPy number that is a new object, and anything else as is.

    So `is` tells it from the original, and from any literal in a user's step.
    """
    if isinstance(value, np.ndarray | np.number):
        return value.view() if isinstance(value, np.ndarray) else value.copy()
    return "".join((value, "")) if type(value) is str else value


def let_steps_copy_attrs(dataset: xr.Dataset) -> xr.Dataset:
    """Gives the dataset's variables `_CopyingAttrs`, in place.

    Its copies and selections have plain attributes again.
    """
    for variable in dataset.variables.values():
        set_attrs_object(variable, _CopyingAttrs(variable.attrs))
    return dataset


def inherited(key: str, value: object, lineage: Lineage, stale: bool = False) -> Inherited:
    """Returns `key` marked as inherited with this value."""
    marked = Inherited(key)
    marked.value, marked.lineage, marked.stale = value, lineage, stale
    return marked


def inherited_keys(attrs: Mapping[Any, object]) -> Iterator[Inherited]:
    """Yields the inherited keys whose values no step has set since."""
    for key, value in attrs.items():
        # Pickles do not preserve the identity of Python's own numbers.
        if isinstance(key, Inherited) and (
            value is key.value
            or (type(value) is type(key.value) in (int, float) and value == key.value)
        ):
            yield key


def is_about_values(key: Hashable) -> bool:
    """Returns whether the attribute may become untrue when a variable's values change."""
    return not (key in _CODING or key in _STRUCTURE or key in POINTERS or key in EXTENTS)


def lineage_of(variable: xr.Variable) -> Lineage | None:
    """Returns the variable's lineage from its encoding, or else from an inherited attribute."""
    from_attrs = (key.lineage for key in variable.attrs if isinstance(key, Inherited))
    return VariableProvenance.of(variable).lineage or next(from_attrs, None)


def outline_of(dataset: xr.Dataset) -> Outline | None:
    """Returns the outline from the first variable that has a lineage, or None if none has."""
    found = filter(None, map(lineage_of, dataset.variables.values()))
    return next((lineage.outline for lineage in found), None)


def record(dataset: xr.Dataset, dropped: Collection[str] = ()) -> Outline:
    """Gives each variable a lineage and marks its attributes as inherited, all in place.

    It returns the dataset's outline. `dropped` names the variables that the opener left out.
    """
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
        DatasetProvenance.of(dataset).notes,
    )
    for name, variable in variables.items():
        lineage = Lineage(outline, name, variable.size, sample_of(variable), outline.axes.get(name))
        replace(VariableProvenance.of(variable), lineage=lineage).attach(variable)
        variable.attrs = marked(variable.attrs, lineage, lambda k: k in SCALING or k not in _CODING)
    let_steps_copy_attrs(dataset)
    every = (dataset.attrs, *(variable.attrs for variable in variables.values()))
    if not all(map(EXTENTS.keys().isdisjoint, every)):
        whole = Lineage(outline, None, 0, ValueSample())
        dataset.attrs = marked(dataset.attrs, whole, EXTENTS.__contains__)
        outline.directions = {name: directions_of(name, variables[name]) for name in axes}
    return outline


def marked(
    attrs: Mapping[Any, object], lineage: Lineage, chosen: Callable[[str], bool]
) -> dict[Any, object]:
    """Returns the attributes, with the keys that `chosen` accepts marked as inherited."""
    found = {}
    for key, value in attrs.items():
        if isinstance(key, str) and chosen(key):
            key = inherited(key, value := _equal_copy(value), lineage)
        found[key] = value
    return found


def axes_of(dataset: xr.Dataset) -> dict[str, AxisLabels]:
    """Returns the labels of each dimension coordinate.

    An index stays the same object until a step changes it, so `is` shows that none has.
    """
    indexes = {name: getattr(index, "index", None) for name, index in dataset.xindexes.items()}
    return {
        str(name): index if isinstance(index := indexes.get(name), pd.Index) else labels_of(v)
        for name, v in dataset.variables.items()
        if is_index(str(name), v)
    }


def labels_of(index: xr.Variable) -> AxisLabels:
    """Returns the very object that a dimension coordinate holds, so a pickle has it only once."""
    return index.to_index() if isinstance(index, xr.IndexVariable) else index.values


def _snapshot(variable: xr.Variable) -> xr.Variable:
    """Returns a copy that no change in place can reach, without loading anything."""
    return variable.to_base_variable().copy(deep=True)
