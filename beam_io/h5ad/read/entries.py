"""This module reads the options that list entries, of which each file takes the first that it
has."""

from collections.abc import Collection, Iterable

from beam_io.errors import InvalidArgument
from beam_io.h5ad.read.elements import Elements

Entries = str | tuple[str, ...]
"""The entries of which each file takes the first that it has. Text has commas between them."""
Given = str | Iterable[str] | None


def checked(given: Given, option: str, must: str) -> Entries | None:
    """Returns the entries as text with commas, unless one of a list holds a comma itself."""
    if given is None or isinstance(given, str):
        return given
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
    plan."""
    spelled = ("raw" if (option, own) == ("x", "raw/X") else own for own in in_order(entries))
    chosen = next((entry for entry in spelled if entry in known), None)
    if chosen is not None and in_order(entries)[1:] and chosen != entries:
        elements.chosen[option] = chosen
    return chosen
