"""Updates attributes that name variables or dimensions, after a step renames or drops those."""

import re
from collections.abc import Callable, Iterator, Mapping

import xarray as xr

from beam_io.netcdf.description import base_name
from beam_io.netcdf.inheritance.cf_links import POINTERS, in_group_of
from beam_io.netcdf.inheritance.lineage import (
    Inherited,
    Outline,
    inherited,
    inherited_keys,
    lineage_of,
)

Follow = Callable[[str], str | None]
"""A function that returns what a name has become, or None if it is gone."""
_WITH_ROLES = ("cell_measures", "formula_terms")
"""The attributes whose text is pairs like "area: cell_area"."""


def renamings(variables: Mapping[str, xr.Variable]) -> dict[str, str]:
    """Maps the old name of each renamed variable to its new one, where only one has its lineage."""
    found: dict[str, list[str]] = {}
    for name, variable in variables.items():
        if (lineage := lineage_of(variable)) and lineage.name and lineage.name not in variables:
            found.setdefault(lineage.name, []).append(name)
    return {old: new[0] for old, new in found.items() if len(new) == 1}


def follow_names(dataset: xr.Dataset, outline: Outline) -> Iterator[tuple[str, str]]:
    """Rewrites the attributes in place, and yields the variable and key of each that it removes.

    A name that the file itself lacked stays, as it may be that of a variable in another file.
    """
    variables = {str(name): variable for name, variable in dataset.variables.items()}
    if not (gone := outline.names - {*variables, *map(str, dataset.sizes)}):
        return
    renamed = renamings(variables)
    for name, variable in variables.items():

        def follow(word: str, owner: str = name) -> str | None:
            if (full := in_group_of(owner, word)) not in gone:
                return word
            return base_name(renamed[full]) if full in renamed else None

        yield from ((name, key) for key in rewrite(variable, follow))


def rewrite(variable: xr.Variable, follow: Follow) -> list[str]:
    """Rewrites the names in a variable's attributes in place, and returns any removed keys."""
    removed = []
    for place in (variable.attrs, variable.encoding):
        for key in [key for key in place if key in POINTERS or key == "cell_methods"]:
            if isinstance(old := place[key], str):
                if not (new := _rewritten(key, old, follow)):
                    removed += [key] if key != "coordinates" else []
                    del place[key]
                elif new.split() != old.split():
                    _set_keeping_lineage(place, key, new)
    return removed


def _set_keeping_lineage(attrs: dict[str, object], key: str, value: str) -> None:
    """Sets an attribute so that, if it was inherited, it still counts as inherited."""
    if isinstance(key, Inherited) and key in inherited_keys(attrs):
        del attrs[key]
        key = inherited(key, value, key.lineage, key.stale)
    attrs[key] = value


def _rewritten(key: str, text: str, follow: Follow) -> str | None:
    """Returns an attribute's text with its names followed and those that are gone left out.

    It returns None if the attribute means nothing without them.
    """
    if key == "cell_methods":
        # Before a colon stands a dimension, except within the comments in parentheses.
        parts = re.split(r"(\(.*?\)|[^\s:()]+(?=:))", text)
        names = [p if i % 2 == 0 or p[0] == "(" else follow(p) for i, p in enumerate(parts)]
        return None if None in names else "".join(map(str, names))
    if key in _WITH_ROLES:
        pairs = [(role, follow(word)) for role, word in re.findall(r"(\S+):\s*(\S+)", text)]
        if key == "formula_terms" and not all(word for _, word in pairs):
            return None
        return " ".join(f"{role}: {word}" for role, word in pairs if word) if pairs else text
    words = [(follow(word), colon) for word, colon in re.findall(r"([^\s:]+)(:?)", text)]
    if key == "grid_mapping" and not all(word for word, _ in words):
        return None
    return " ".join(word + colon for word, colon in words if word) if words else text
