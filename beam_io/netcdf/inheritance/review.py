"""A dataset as it reaches the writer, without what its steps have made untrue."""

from dataclasses import dataclass, field

import xarray as xr

from beam_io.engine.layout import Note
from beam_io.engine.refusals import Refusal
from beam_io.netcdf.compute.periods import PeriodOffsets, Reduction
from beam_io.netcdf.inheritance.bounds import mend_support
from beam_io.netcdf.inheritance.effects import Level, since_opening
from beam_io.netcdf.inheritance.extents import follow_extents
from beam_io.netcdf.inheritance.lineage import NOTES, Outline, axes_of, outline_of
from beam_io.netcdf.inheritance.pointers import follow_names
from beam_io.netcdf.inheritance.reductions import follow_reductions
from beam_io.netcdf.inheritance.value_attrs import untrue
from beam_io.text import listed


@dataclass
class Reviewed:
    dataset: xr.Dataset
    has_lineage: bool
    """Nothing is known of the past of a dataset that another opener gave."""
    notes: list[Note]
    left_out: dict[str, dict[str, object]] = field(default_factory=dict)
    """By variable, the inherited attributes that are gone."""
    refusals: list[Refusal] = field(default_factory=list)
    reductions: list[Reduction] = field(default_factory=list)


def review(key: object, dataset: xr.Dataset) -> Reviewed:
    periods = key.periods if isinstance(key, PeriodOffsets) else ()
    outline = outline_of(dataset)
    notes = (*(outline.notes if outline else ()), *dataset.encoding.get(NOTES, ()))
    found = Reviewed(dataset, outline is not None, list(dict.fromkeys(notes)))
    if not periods and (outline is None or _untouched(dataset, outline)):
        return found
    found.dataset = dataset = dataset.copy()
    for item in follow_reductions(dataset, outline, periods):
        if isinstance(item, Refusal):
            found.refusals.append(item)
        else:
            found.reductions.append(item)
    if outline is None:
        return found
    variables = {str(name): variable for name, variable in dataset.variables.items()}
    for name, replacement, note in list(mend_support(variables, outline)):
        found.notes.append(note)
        if replacement is None:
            del dataset[name]
        else:
            dataset[name] = replacement
    for label, variable in dataset.variables.items():
        found.left_out[str(label)] = {str(key): variable.attrs.pop(key) for key in untrue(variable)}
    for name, key in (*follow_extents(dataset, outline), *follow_names(dataset, outline)):
        found.left_out.setdefault(name, {})[str(key)] = None
    if keys := found.left_out.pop("", None):
        text = f"Left out {listed(keys, 20)}, as a step has changed the dataset's extent."
        found.notes.append(Note(text))
    return found


def _untouched(dataset: xr.Dataset, outline: Outline) -> bool:
    """Most datasets are, and then need not be copied."""
    variables, axes = dataset.variables, axes_of(dataset)
    return (
        dataset.sizes == outline.sizes
        and outline.names <= {*variables, *outline.sizes}
        and all(axes.get(dim) is labels for dim, labels in outline.axes.items())
        and all(
            name in outline.axes or since_opening(v) == Level.SAME for name, v in variables.items()
        )
    )
