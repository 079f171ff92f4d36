"""Reviews a dataset as it reaches the writer, and removes what its steps have made untrue."""

from collections.abc import Hashable
from dataclasses import dataclass, field

import xarray as xr

from beam_io.engine.layout import Note
from beam_io.engine.refusals import Refusal
from beam_io.netcdf.compute.periods import PeriodOffsets, ReducedOffsets, Reduction
from beam_io.netcdf.inheritance.bounds import restore_support
from beam_io.netcdf.inheritance.effects import Level, since_opening
from beam_io.netcdf.inheritance.extents import follow_extents
from beam_io.netcdf.inheritance.lineage import Outline, axes_of, outline_of
from beam_io.netcdf.inheritance.pointers import follow_names
from beam_io.netcdf.inheritance.reductions import follow_reductions
from beam_io.netcdf.inheritance.value_attrs import doubtful_packing, untrue
from beam_io.netcdf.method import with_method
from beam_io.netcdf.provenance import DatasetProvenance, VariableProvenance
from beam_io.storage.source import Origin
from beam_io.text import listed


@dataclass
class Reviewed:
    """A dataset that is ready to be described, with all that its review has found."""

    dataset: xr.Dataset
    has_lineage: bool
    """Whether its past is known, which it is not if another opener gave it."""
    notes: list[Note]
    left_out: dict[str, dict[str, object]] = field(default_factory=dict)
    """The inherited attributes that were removed, by variable."""
    refusals: list[Refusal] = field(default_factory=list)
    reductions: list[Reduction] = field(default_factory=list)
    """The reductions along time that steps have made, which the planner must judge across files."""
    made_from: tuple[Origin, ...] = ()
    """The files behind the dataset, if it is several of them combined."""


def review(key: object, dataset: xr.Dataset) -> Reviewed:
    """Corrects or removes the bounds and attributes that steps have made untrue, in a copy.

    `key` tells which calendar period the dataset is, if it comes from `Rechunk` or `Reduce`.
    """
    periods = key.periods if isinstance(key, PeriodOffsets) else ()
    outline = outline_of(dataset)
    notes = (*(outline.notes if outline else ()), *DatasetProvenance.of(dataset).notes)
    found = Reviewed(dataset, outline is not None, list(dict.fromkeys(notes)))
    found.made_from = outline.made_from if outline else ()
    found.reductions += key.reductions if isinstance(key, ReducedOffsets) else ()
    if not periods and (outline is None or _untouched(dataset, outline)):
        return found
    found.dataset = dataset = dataset.copy()
    for item in follow_reductions(dataset, outline, periods):
        if isinstance(item, Refusal):
            found.refusals.append(item)
        elif not (outline and outline.is_combined):  # A whole archive has no borders to judge.
            found.reductions.append(item)
    if outline is None:
        return found
    with_method(dataset, "", **outline.depends_on)
    variables = {str(name): variable for name, variable in dataset.variables.items()}
    for name, replacement, note in list(restore_support(variables, outline)):
        found.notes.append(note)
        if replacement is None:
            del dataset[name]
        else:
            dataset[name] = replacement
    for label, variable in dataset.variables.items():
        found.refusals += filter(None, [doubtful_packing(str(label), variable)])
        found.left_out[str(label)] = {str(key): variable.attrs.pop(key) for key in untrue(variable)}
    for name, key in (*follow_extents(dataset, outline), *follow_names(dataset, outline)):
        found.left_out.setdefault(name, {})[str(key)] = None
    if keys := found.left_out.pop("", None):
        text = f"Left out {listed(keys, 20)}, as a step has changed the dataset's extent."
        found.notes.append(Note(text))
    return found


def _untouched(dataset: xr.Dataset, outline: Outline) -> bool:
    """Returns whether no step has changed the dataset. Most are so, and then need not be copied."""
    variables, axes = dataset.variables, axes_of(dataset)

    def is_as_opened(name: Hashable, variable: xr.Variable) -> bool:
        if name not in outline.names and VariableProvenance.of(variable).from_name:
            return not (outline.depends_on or variable.attrs)  # The opener itself has added it.
        return name in outline.axes or since_opening(variable) == Level.SAME

    return (
        dataset.sizes == outline.sizes
        and outline.names <= {*variables, *outline.sizes}
        and all(axes.get(dim) is labels for dim, labels in outline.axes.items())
        and all(is_as_opened(name, variable) for name, variable in variables.items())
    )
