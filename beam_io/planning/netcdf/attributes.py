"""Merging attributes: those that agree are kept, and the rest are listed."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from beam_io.planning.netcdf.description import Attrs

_MEANINGS = {"flag_values", "flag_masks", "flag_meanings", "enum", "grid_mapping_name"}


def merge_attrs(variants: Iterable[Attrs]) -> tuple[dict[str, Any], list[str]]:
    """The attributes on which all files that have them agree, and the names of the others."""
    values: dict[str, dict[str, None]] = {}
    for attrs in variants:
        for name, value in attrs:
            values.setdefault(name, {})[value] = None
    kept, left_out = {}, []
    for name, spellings in values.items():
        first, *others = spellings
        # 1 and 1.0 agree.
        if all(json.loads(other) == json.loads(first) for other in others):
            kept[name] = json.loads(first)
        else:
            left_out.append(name)
    return kept, sorted(left_out)


def one_unit(spellings: Sequence[Any]) -> bool:
    """Whether these are all spellings of the same unit, like "m/s" and "m s-1"."""
    if all(spelling == spellings[0] for spelling in spellings):
        return True
    if not all(isinstance(spelling, str) for spelling in spellings):
        return False
    units = [_parse(spelling) for spelling in spellings]
    if None in units:
        # What UDUNITS cannot read may differ in spacing, or be all in one case, like "PSU".
        first, *others = ("".join(spelling.split()) for spelling in spellings)
        return all(
            o in (first, first.lower(), first.upper()) or first in (o.lower(), o.upper())
            for o in others
        )
    if units[0].is_dimensionless():
        # "kg kg-1" and "mol mol-1" both reduce to 1, and are different quantities.
        symbols = [_parse(m[0]) for s in spellings if (m := re.match(r"[A-Za-z]+", s.strip()))]
        ratios = [symbol for symbol in symbols if symbol and not symbol.is_dimensionless()]
        if not all(symbol.is_convertible(ratios[0]) for symbol in ratios):
            return False
    return all(unit == units[0] for unit in units)


def conflicting_meanings(variants: Sequence[Attrs]) -> list[str]:
    """Attributes that say what the numbers mean, and differ: flags, and a projection's terms."""
    values: dict[str, dict[str, None]] = {}
    for attrs in variants:
        for name, value in attrs:
            values.setdefault(name, {})[value] = None
    conflicts = []
    for name, spellings in values.items():
        if len(spellings) > 1 and (name in _MEANINGS or "grid_mapping_name" in values):
            first, *others = (np.asarray(json.loads(spelling)) for spelling in spellings)
            if all(value.dtype.kind in "if" for value in (first, *others)):
                differ = any(
                    o.shape != first.shape or not np.allclose(o, first, 1e-6, 0) for o in others
                )
            else:
                differ = (
                    name in _MEANINGS and len({tuple(s.strip('"').split()) for s in spellings}) > 1
                )
            conflicts += [name] * differ
    return conflicts


def _parse(spelling: str) -> Any:
    import cf_units

    spelling = " ".join(spelling.split())
    if spelling.lower() in ("", "-", "none", "unitless", "dimensionless"):
        spelling = "1"
    if spelling.lower().startswith(("deg ", "degree ", "degrees ")):
        spelling = spelling.replace(" ", "_", 1)
    try:
        with cf_units.suppress_errors():
            return cf_units.Unit(spelling)
    except ValueError:
        return None
