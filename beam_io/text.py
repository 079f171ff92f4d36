"""Reading and writing the words that people use: sizes, choices, names and lists."""

import dataclasses
import difflib
import numbers
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Literal, get_args, get_origin

from beam_io.errors import InvalidArgument

KiB, MiB, GiB = 2**10, 2**20, 2**30
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?)b?|b|bytes)?", re.IGNORECASE)


def parse_size(value: int | str, option: str) -> int:
    """Bytes from 1048576, "100MB", "100MiB" or "100 mb"."""
    size = 0
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        size = int(value)
    elif isinstance(value, str) and (match := _SIZE.fullmatch(value.strip())):
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = int(float(number) * (1024 if binary else 1000) ** power)
    if size <= 0:
        raise InvalidArgument(f"{option}={value!r} is not a size. Write it like 100MB or 2GiB.")
    return size


def optional_size(value: int | str | None, option: str) -> int | None:
    return None if value is None else parse_size(value, option)


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"


def check_choice(value: object, literal: object, option: str) -> None:
    """Raises unless the value is one of those in `literal`, which is the option's type."""
    if value not in (choices := get_args(literal)):
        raise InvalidArgument(
            f"{option}={value!r} is not one of {', '.join(map(repr, choices))}."
            + did_you_mean(str(value), map(str, choices))
        )


def check_choices(options: Any) -> None:
    """Checks each field of a dataclass whose type is a `Literal`."""
    for field in dataclasses.fields(options):
        if get_origin(field.type) is Literal:
            check_choice(getattr(options, field.name), field.type, field.name)


def check_positive(value: object, option: str) -> None:
    """Raises unless the value is a whole number from 1 up, or None for the option's default."""
    if value is not None and (
        not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < 1
    ):
        raise InvalidArgument(f"{option}={value!r} must be a whole number of at least 1.")


def did_you_mean(name: str, valid: Iterable[str]) -> str:
    """A sentence that suggests the nearest valid name, or nothing if none is near."""
    folded = {candidate.lower(): candidate for candidate in sorted(valid)}
    close = difflib.get_close_matches(name.lower(), folded, n=1, cutoff=0.5)
    return f" Did you mean {folded[close[0]]!r}?" if close else ""


def one_slip_apart(a: str, b: str) -> bool:
    """Whether the words are equal but for their letters' order, or one wrong or missing letter."""
    if a == b or (len(a) > 2 and sorted(a) == sorted(b)):
        return True
    shortened = [{word, *(word[:i] + word[i + 1 :] for i in range(len(word)))} for word in (a, b)]
    return min(len(a), len(b)) > 2 and bool(shortened[0] & shortened[1])


def unknown_name(name: str, valid: Collection[str], kind: str, option: str) -> str:
    """The message for an option that names a dimension or variable that is not there."""
    return (
        f"{option} names {name!r}, which is not a {kind} of these files."
        f"{did_you_mean(name, valid)} The {kind}s are: {listed(sorted(valid), 20) or 'none'}."
    )


def count(number: int, noun: str) -> str:
    """A number with its noun, like "1 file" or "2,000 files"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Iterable[str], most: int = 5) -> str:
    """The distinct items, like "a, b, c (and 7 more)"."""
    unique = list(dict.fromkeys(items))
    more = f" (and {len(unique) - most:,} more)" if len(unique) > most else ""
    return ", ".join(unique[:most]) + more


def bulleted(lines: Sequence[str], most: int = 20) -> str:
    """The first `most` lines, indented, and the number of the rest."""
    more = [f"(and {len(lines) - most:,} more)"] if len(lines) > most else []
    return "\n".join("  " + line.replace("\n", "\n  ") for line in [*lines[:most], *more])


def natural(name: str) -> str:
    """A sort key under which f9.nc comes before f10.nc."""

    def sortable(number: re.Match[str]) -> str:
        digits = number[0].lstrip("0")
        return f"{len(digits):03}{digits}"

    return re.sub(r"[0-9]+", sortable, name)


def as_utf8(name: str) -> str:
    """Escapes the bytes of a file's name that are not UTF-8, so that a store can hold it."""
    return name.encode(errors="backslashreplace").decode()
