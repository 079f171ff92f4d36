"""This module reads the options that list entries, of which each file takes the first that it
has."""

import re
from collections.abc import Collection, Iterable

from beam_io.errors import InvalidArgument, SchemaConflict
from beam_io.h5ad.read.elements import Elements

Entries = str | tuple[str, ...]
"""The entries of which each file takes the first that it has. Text has commas between them."""
Given = str | Iterable[str] | None
_LISTS = re.compile(r"(^|,)\s*(X|raw|index)\s*(,|$)|,\s*layers/")
"""Finds an entry by which text is surely a list, and not one name with a comma and a space."""


def checked(given: Given, option: str, must: str) -> Entries | None:
    """Returns the entries as text with commas, unless one of a list holds a comma itself. A store
    records this text, so a list loses the spaces around its commas."""
    if given is None or isinstance(given, str):
        return re.sub(r"\s*,\s*", ",", given.strip()) if given and _LISTS.search(given) else given
    entries = tuple(given) if isinstance(given, Iterable) else ()
    if not entries or not all(isinstance(entry, str) for entry in entries):
        raise InvalidArgument(f"{option}={given!r} must {must}, or list several.")
    return entries if any("," in entry for entry in entries) else ",".join(entries)


def in_order(entries: Entries | None) -> tuple[str, ...]:
    """Returns the entries in their order. Text with commas may also be one name, which goes
    first."""
    if not isinstance(entries, str):
        return entries or ()
    return (entries, *map(str.strip, entries.split(","))) if "," in entries else (entries,)


def first_of(
    elements: Elements, option: str, entries: Entries, known: Collection[str]
) -> str | None:
    """Returns the first entry that is `known`. If there was a choice, it records that for the
    plan.

    It refuses to pass over an entry that the file has in another letter case, unless that spelling
    is listed too. The next one would quietly give other values or names.
    """
    spelled = ["raw" if (option, own) == ("x", "raw/X") else own for own in in_order(entries)]
    chosen = next((entry for entry in spelled if entry in known), None)
    unlisted = {own.lower(): own for own in known if isinstance(own, str) and own not in spelled}
    for entry in spelled[: spelled.index(chosen)] if chosen is not None else ():
        if own := unlisted.get(entry.lower()):
            raise SchemaConflict(
                f"{option} lists {entry!r}, which {elements.name} spells {own!r}.\n"
                f"List that spelling too: before {chosen!r} to take it, or after to pass over it."
            )
    if chosen is not None and in_order(entries)[1:] and chosen != entries:
        elements.chosen[option] = chosen
    return chosen
