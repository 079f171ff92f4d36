"""Fields that only a file's name holds, such as its date or its ensemble member."""

import contextlib
import datetime
import functools
import re
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import unquote

import parse

from beam_io.errors import InvalidArgument, SchemaConflict
from beam_io.storage.member_names import possible_archives

Field = str | int | float | datetime.datetime


class Spelt(NamedTuple):
    """A field's value, and the text that the user has for it."""

    value: object
    text: str


@dataclass(frozen=True)
class NamePattern:
    """A pattern like "sst_{time:%Y%m%d}.nc". With slashes, it matches that many folders too."""

    pattern: str

    def __post_init__(self) -> None:
        try:
            parser = parse.compile(self.pattern)
            parser.parse("")  # A pattern is checked at its first use.
            problem = "" if parser.named_fields else "it names no field"
        except (ValueError, TypeError, KeyError, NotImplementedError) as error:
            problem = str(error)
        if problem:
            raise InvalidArgument(
                f"from_name={self.pattern!r} cannot be used: {problem}. "
                'Write it like "sst_{time:%Y%m%d}.nc" or "run{member:d}_{}.nc", or leave '
                "from_name out."
            )

    @property
    def names(self) -> list[str]:
        return list(_compiled(self.pattern).named_fields)

    def date_format(self, field: str) -> str:
        """The `strftime` format that shows how precise a field's dates are. By default, a day."""
        found = re.search(rf"{{{re.escape(field)}:([^}}]*%[^}}]*)}}", self.pattern)
        return found[1] if found else "%Y-%m-%d"

    def fields(self, source: str) -> dict[str, Field]:
        """The values of the pattern's fields in a path or a URL, or else in that of its archive."""
        return {field: _plain(own.value) for field, own in self.spelt(source).items()}

    def spelt(self, source: str) -> dict[str, Spelt]:
        """The same values, each with the part of the name that it was read from."""
        try:
            return self._fields(source)
        except SchemaConflict:
            for archive, _ in reversed(list(possible_archives(source))):
                with contextlib.suppress(SchemaConflict):
                    return self._fields(archive)
            raise

    def _fields(self, source: str) -> dict[str, Spelt]:
        path = unquote(source.partition("?")[0]) if source.startswith("http") else source
        name = "/".join(path.split("/")[-1 - self.pattern.count("/") :])
        try:
            found, why = _parsed(self.pattern, name), ""
        except ValueError as error:  # Digits in the right places, which are no date.
            found, why = None, f" ({error})"
        if found is None:
            raise SchemaConflict(
                f"The name of {source} does not match from_name={self.pattern!r}{why}.\n"
                "Change the pattern, in which {} stands for any text, or take the file off "
                "the list."
            )
        return dict(found)


_compiled = functools.lru_cache(maxsize=16)(parse.compile)


@functools.lru_cache(maxsize=256)
def _parsed(pattern: str, name: str) -> dict[str, Spelt] | None:
    """Reads a name once for the steps that follow each other on a worker."""
    if (found := _compiled(pattern).parse(name)) is None:
        return None
    return {
        field: Spelt(_plain(value), name[slice(*found.spans.get(field, (0, 0)))])
        for field, value in found.named.items()
    }


def _plain(value: object) -> Field:
    """The value as a number, text, or a datetime in UTC without a zone."""
    if isinstance(value, datetime.datetime):
        return value.astimezone(datetime.UTC).replace(tzinfo=None) if value.tzinfo else value
    if isinstance(value, datetime.date):
        return datetime.datetime(value.year, value.month, value.day)
    return value if isinstance(value, int | float) else str(value)
