"""Merging attributes: those that agree are kept, and the rest are listed."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from beam_io.planning.netcdf.description import Attrs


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
        # What UDUNITS cannot read, like "psu", can differ only in case and spacing.
        return len({"".join(spelling.lower().split()) for spelling in spellings}) == 1
    return all(unit == units[0] for unit in units)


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
