"""Attributes that name other variables or dimensions follow a renaming, and never name nothing."""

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
"""Gives what a name has become, or None if it is gone."""
_WITH_ROLES = ("cell_measures", "formula_terms")


def renamings(variables: Mapping[str, xr.Variable]) -> dict[str, str]:
    """The new names of the variables that are no longer there under their old ones."""
    found: dict[str, list[str]] = {}
    for name, variable in variables.items():
        if (lineage := lineage_of(variable)) and lineage.name and lineage.name not in variables:
            found.setdefault(lineage.name, []).append(name)
    return {old: new[0] for old, new in found.items() if len(new) == 1}


def follow_names(dataset: xr.Dataset, outline: Outline) -> Iterator[tuple[str, str]]:
    """Rewrites the attributes in place, and yields each variable and key that had to go.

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
    """Changes the variable's attributes in place, and gives the keys of those that are gone."""
    removed = []
    for place in (variable.attrs, variable.encoding):
        for key in [key for key in place if key in POINTERS or key == "cell_methods"]:
            if isinstance(old := place[key], str):
                if not (new := _rewritten(key, old, follow)):
                    removed += [key] if key != "coordinates" else []
                    del place[key]
                elif new.split() != old.split():
                    _replace(place, key, new)
    return removed


def _replace(attrs: dict[str, object], key: str, value: str) -> None:
    """An inherited attribute is still that after its names have changed."""
    if isinstance(key, Inherited) and key in inherited_keys(attrs):
        del attrs[key]
        key = inherited(key, value, key.lineage, key.stale)
    attrs[key] = value


def _rewritten(key: str, text: str, follow: Follow) -> str | None:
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
