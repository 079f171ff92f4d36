"""Prepares a dataset for the function of an `Apply`, and updates the lineage of its result."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

import xarray as xr

from beam_io.netcdf.inheritance.cf_links import is_index, support_names
from beam_io.netcdf.inheritance.effects import CHANGED, Effect, Level, effect_on, since_opening
from beam_io.netcdf.inheritance.lineage import (
    Lineage,
    Outline,
    inherited,
    is_about_values,
    labels_of,
    lineage_of,
    marked,
    outline_of,
    record,
)
from beam_io.netcdf.inheritance.reductions import is_remade
from beam_io.netcdf.inheritance.value_attrs import untrue
from beam_io.netcdf.provenance import VariableProvenance
from beam_io.netcdf.read.lazy_variables import sample_of


def prepare_for_step(dataset: xr.Dataset) -> tuple[xr.Dataset, Outline, set[str]]:
    """Returns a copy in which bounds and grid mappings are coordinates, so arithmetic skips them.

    With it come its outline, and the names of the variables that have become coordinates.
    """
    given = dataset.copy()
    outline = outline_of(given) or record(given)
    selected = {
        name: labels_of(variable)
        for label, variable in given.variables.items()
        if is_index(str(label), variable) and (lineage := lineage_of(variable))
        if (name := lineage.name or "") in outline.axes
        and not is_remade(given, variable, outline.given_axes.get(name))
    }
    update_lineage(
        given.variables,
        outline := replace(outline, given_axes={**outline.given_axes, **selected}),
        {},
    )
    support = support_names({str(name): v for name, v in given.variables.items()})
    # The time of a cycle from `Reduce` is a data variable, and names its bounds like a coordinate.
    demoted = {name for name in (*support, *support.values()) if name and name in given.data_vars}
    return given.set_coords(sorted(demoted)), outline, demoted


def lost_support(result: xr.Dataset) -> set[str]:
    """Returns the grid mappings and bounds that attributes name but the dataset lacks.

    Bounds count only if their coordinate is at most adjusted, so that they could still be true.
    """
    variables = {str(name): variable for name, variable in result.variables.items()}
    return {
        name
        for name, owner in support_names(variables).items()
        if name not in variables
        and (owner is None or since_opening(variables[owner]) <= Level.ADJUSTED)
    }


def update_lineage(
    variables: Mapping[Hashable, xr.Variable], outline: Outline, effects: Mapping[Hashable, Effect]
) -> None:
    """Gives each variable a new lineage that includes what the last step has done to it.

    An untrue attribute is only marked as stale. Later steps still see it, as they would in xarray.
    `effects` has what is known of the step beyond what the variables show.
    """
    for name, variable in variables.items():
        old = lineage_of(variable)
        effect = effects.get(name) or (effect_on(variable, old) if old else CHANGED)
        stale = set(untrue(variable, effect))
        labels = labels_of(variable) if is_index(str(name), variable) else None
        was, level = (old.name, max(old.earlier, effect.level)) if old else (None, effect.level)
        new = Lineage(outline, was, variable.size, sample_of(variable), labels, level)
        replace(VariableProvenance.of(variable), lineage=new).attach(variable)
        variable.attrs = {
            inherited(key, value, new, stale=True) if key in stale else key: value
            for key, value in marked(variable.attrs, new, is_about_values).items()
        }
