"""Decides which of the attributes that describe a variable's values are still true of them."""

import re

import numpy as np
import xarray as xr

from beam_io.engine.refusals import Refusal
from beam_io.netcdf.cf.valid_range import VALID
from beam_io.netcdf.inheritance.effects import Effect, Level, effect_on, since_opening
from beam_io.netcdf.inheritance.lineage import (
    SCALING,
    Inherited,
    Lineage,
    inherited_keys,
    is_about_values,
)
from beam_io.text import listed

_EXTREMES = re.compile(r"actual_(range|min|max)|data_(min|max)")
_OF_THE_QUANTITY = ("units", "standard_name", "long_name", "positive")
"""The attributes that are also true of a mean, an extreme or a quantile of the values."""


def untrue(variable: xr.Variable, effect: Effect | None = None) -> list[Inherited]:
    """Returns the keys of the inherited attributes that may no longer be true.

    `effect` is what the last step did, if the caller knows that.
    """
    effects: dict[Lineage, Effect] = {}
    found = []
    for key in inherited_keys(variable.attrs):
        if is_about_values(key) and not is_grid_mapping(key.lineage):
            if key.lineage not in effects:
                effects[key.lineage] = effect or effect_on(variable, key.lineage)
            if key.stale or not _holds(key, effects[key.lineage]):
                found.append(key)
    return found


def doubtful_packing(name: str, variable: xr.Variable) -> Refusal | None:
    """Refuses computed floats that still have their file's packing among their attributes.

    Under `mask_and_scale=False` a step may have unpacked them, and readers would do so again.
    """
    scaling = [
        str(key)
        for key in inherited_keys(variable.attrs)
        if key in SCALING and np.any(key.value != SCALING[key])
    ]
    if not scaling or variable.dtype.kind != "f" or since_opening(variable) != Level.CHANGED:
        return None
    return Refusal(
        f"A step has computed {name!r} from packed numbers, and left it {listed(scaling)}. Readers "
        "would unpack it, though the step may have done so already.",
        "Leave mask_and_scale on, so that the step gets unpacked values. Or have the step unpack "
        "them, and delete these attributes.",
    )


def is_grid_mapping(lineage: Lineage) -> bool:
    """Returns whether the variable was a grid mapping, whose attributes hold whatever its value."""
    outline = lineage.outline
    return lineage.name in outline.support and lineage.name not in outline.bounds.values()


def _holds(key: Inherited, effect: Effect) -> bool:
    """Returns whether an attribute is still true of values that have undergone `effect`."""
    if effect.level == Level.SAME:
        return True
    if _EXTREMES.fullmatch(key):
        return False
    if key in VALID:
        return effect.level == Level.SELECTED
    if effect.level != Level.SUMMARISED:
        return effect.level != Level.CHANGED
    if key == "cell_methods":
        # A mean of means is still a mean, and likewise for extremes.
        stated = re.findall(r":\s+(\w+)\b(?!:)", re.sub(r"\(.*?\)", "", str(key.value)))
        return len(effect.methods) == 1 and set(stated) == effect.methods != {"median"}
    return key in _OF_THE_QUANTITY
