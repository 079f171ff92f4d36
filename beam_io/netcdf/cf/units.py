"""Compares units as UDUNITS reads them. That library is imported only once spellings differ."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import cf_units


def one_unit(spellings: Sequence[str]) -> bool:
    """Returns whether these are all spellings of the same unit, like "m/s" and "m s-1"."""
    if all(spelling == spellings[0] for spelling in spellings):
        return True
    units = [unit for spelling in spellings if (unit := parse_unit(spelling)) is not None]
    if len(units) < len(spellings):
        # What UDUNITS cannot read may differ in spacing, or be all in one case, like "PSU".
        first, *others = ("".join(spelling.split()) for spelling in spellings)
        return all(
            o in (first, first.lower(), first.upper()) or first in (o.lower(), o.upper())
            for o in others
        )
    if units[0].is_dimensionless():
        # "kg kg-1" and "mol mol-1" both reduce to 1, and are different quantities.
        symbols = [parse_unit(m[0]) for s in spellings if (m := re.match(r"[A-Za-z]+", s.strip()))]
        ratios = [symbol for symbol in symbols if symbol and not symbol.is_dimensionless()]
        if not all(symbol.is_convertible(ratios[0]) for symbol in ratios):
            return False
    return all(unit == units[0] for unit in units)


def parse_unit(spelling: str) -> "cf_units.Unit | None":
    """Returns the unit, allowing for common spellings that UDUNITS gets wrong, or else None."""
    import cf_units

    spelling = " ".join(spelling.split())
    if spelling.lower() in ("", "-", "none", "unitless", "dimensionless", "(0 - 1)"):
        spelling = "1"
    if spelling == "mb":  # To UDUNITS this is a millibarn.
        spelling = "millibar"
    if spelling.lower().startswith(("deg ", "degree ", "degrees ")):
        spelling = spelling.replace(" ", "_", 1)
    try:
        with cf_units.suppress_errors():
            return cf_units.Unit(spelling)
    except ValueError:
        return None
