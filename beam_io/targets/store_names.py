"""Where each of a job's many stores lies, and the checks that keep those places apart.

A store is named by a text that is the same on every worker. For a template that holds the texts of
its fields, so two groups stay two even where their paths come out the same.
"""

import collections
import contextlib
import datetime
import json
import os
import pickle
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import cloudpickle

from beam_io.cached import cached_property
from beam_io.errors import InvalidArgument, TargetConflict
from beam_io.from_name import Spelt
from beam_io.storage.folder import open_folder
from beam_io.storage.location import Location
from beam_io.storage.secrets import redact_if_in_doubt, scrub
from beam_io.text import listed

_FIELD = re.compile(r"\{([^\W\d][\w .-]*)(?::([^{}]*))?\}")
"""A field with an optional format. Any other brace is part of the path."""
_CREDENTIALS = re.compile(r"[^/]*://([^/]*@)?")
_SYNTAX = re.compile(r"[/\\\x00-\x1f\x7f]|::")
_URL_SYNTAX = re.compile(r"[?#*\[\]]|%2[EeFf]|%5[Cc]")


@dataclass(frozen=True)
class Template:
    """A target with fields, like "out/{model}/{variable}.zarr"."""

    root: Location
    """The folder above the first field. Every store lies inside it."""
    rest: str

    @classmethod
    def of(cls, target: object, options: Mapping[str, object] | None = None) -> Self | None:
        """Returns the template that a path or a URL is, or None if it has no field."""
        if not isinstance(target, str | os.PathLike) or hasattr(target, "fs"):
            return None
        text = os.fsdecode(target).rstrip("/")
        start = found.end() if (found := _CREDENTIALS.match(text)) else 0
        if (first := _FIELD.search(text, start)) is None:
            return None
        cut = text.rfind("/", 0, first.start()) + 1
        rest = "/".join(part for part in text[cut:].split("/") if part not in ("", "."))
        if (start and cut <= start and not text.startswith("file:")) or ".." in rest.split("/"):
            raise InvalidArgument(
                f"The stores of {redact_if_in_doubt(text)} would not lie in one folder.\n"
                'Put the fields after the bucket, and no ".." after a field.'
            )
        root = Location.of(text[:cut] or ".", options)
        return cls(replace(root, url=root.url.rstrip("/") or "/"), rest)

    @property
    def literal(self) -> Location:
        """The place that the text names, if its braces are taken as they stand."""
        return self.root / self.rest

    @cached_property
    def fields(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(field[1] for field in _FIELD.finditer(self.rest)))

    @property
    def grouping(self) -> object:
        """A value that two targets share if they give each element's store the same name."""
        return tuple(_FIELD.findall(self.rest))

    def store(self, fields: Mapping[str, Spelt]) -> str:
        """Names the store of a file with these fields. It does no harm until `check` has passed."""
        return json.dumps([_formatted(fields[n], spec) for n, spec in _FIELD.findall(self.rest)])

    def location(self, store: str) -> Location:
        texts = iter(json.loads(store))
        return self.root / _FIELD.sub(lambda _: next(texts)[0], self.rest)

    def label(self, store: str) -> str:
        """Words a store's fields for a message."""
        pairs = zip(_FIELD.findall(self.rest), json.loads(store), strict=True)
        return ", ".join(f"{name}={own[0]!r}" for (name, _), own in pairs)

    def check(self, store: str, files: Collection[str] = ()) -> None:
        """Refuses a store of these files whose fields give no path, or one outside the root."""
        location = self.location(store)
        parts = location.url[len(self.root.url) :].removeprefix("/").split("/")
        problems = [problem for _, problem in json.loads(store) if problem]
        if self.root.remote and any(_URL_SYNTAX.search(text) for text, _ in json.loads(store)):
            problems.append("has a character with a meaning in URLs")
        if any(not p.strip(". ") or p.startswith(".beam_io") or "::" in p for p in parts):
            problems.append("gives a name that no store or folder can have")
        if problems:
            where = f" for {listed(sorted(files))}" if files else ""
            raise TargetConflict(
                f"No store in {self.root.name} can be named by {self.label(store)}: a field "
                f"{problems[0]}{where}.\nChange the file's name or its row, or use other fields."
            )

    def check_inside(self, store: str) -> None:
        """Refuses a store that a link would lead out of the root."""
        location = self.location(store)
        places = location.name, f"{location.name}.scratch"
        # Following the links above the root too would take several times as long.
        below = (p for p in (*_with_parents(places[0]), places[1]) if len(p) > len(self.root.name))
        has_link = self.root.remote or any(map(os.path.islink, below))
        if has_link and not all(map(self.root.contains, places)):
            raise TargetConflict(
                f"A link leads {location.name} out of {self.root.name}.\nRemove the link, or "
                "write that store in a job of its own."
            )

    def existing(self) -> Iterator[Location]:
        """Yields the places in storage whose names fit the template, without opening any."""

        def below(folder: Location, parts: list[str]) -> Iterator[Location]:
            pattern = ".+".join(map(re.escape, parts[0].split("\0")))
            for name in sorted(open_folder(folder).names()):
                if re.fullmatch(pattern, name) and not name.startswith("."):
                    yield from below(folder / name, parts[1:]) if parts[1:] else [folder / name]

        blanks = _FIELD.sub(lambda field: "/".join("\0" * len(field[0].split("/"))), self.rest)
        return below(self.root, blanks.split("/"))


def _formatted(field: Spelt, spec: str) -> tuple[str, str]:
    """Returns a field's text in the target, and what is wrong with that, if anything is."""
    if not field.text.strip():
        return field.text, "is empty"
    text = field.text
    for value in _readings(field, spec):
        with contextlib.suppress(ValueError, TypeError):
            text = format(value, spec)
            if isinstance(value, datetime.datetime):
                return text, ""  # Its slashes are those of the format.
            break
    else:
        if spec:
            return text, f"does not take the format {spec!r}"
    return text, "has a slash, two colons or a control character" if _SYNTAX.search(text) else ""


def _readings(field: Spelt, spec: str) -> Iterator[object]:
    """Yields the values to which a format may apply. Text is also read as a number or a date."""
    if re.search("%[A-Za-z]", spec):
        with contextlib.suppress(ValueError):
            is_date = isinstance(field.value, datetime.datetime)
            yield field.value if is_date else datetime.datetime.fromisoformat(field.text)
    elif spec:
        # A date takes any format, and would give that format back.
        yield field.text if isinstance(field.value, datetime.datetime) else field.value
        for number in (int, float):
            with contextlib.suppress(ValueError):
                yield number(field.text)


@dataclass(frozen=True)
class KeyFunction:
    """A target that is a function from an element's key to a path or a URL."""

    pickled: bytes
    folder: str
    """The launcher's working folder, where a relative path starts."""
    options: Mapping[str, object] | None
    root = None
    fields = ()

    @classmethod
    def of(cls, function: Callable[[Any], object], options: Mapping[str, object] | None) -> Self:
        try:
            return cls(cloudpickle.dumps(function), os.getcwd(), options)
        except (pickle.PicklingError, TypeError) as error:
            raise InvalidArgument(
                f"The target cannot be sent to the workers: {error}. Make that object inside it."
            ) from None

    @property
    def grouping(self) -> object:
        return self.pickled

    @cached_property
    def function(self) -> Callable[[object], object]:
        return pickle.loads(self.pickled)

    def __reduce__(self) -> tuple[object, ...]:
        return KeyFunction, (self.pickled, self.folder, self.options)

    def store(self, key: object) -> str:
        place = self.function(key)
        if not isinstance(place, str | os.PathLike) or not (url := os.fsdecode(place)).strip():
            raise InvalidArgument(
                f"The target must give a path or a URL for each key, but gave {scrub(repr(place))}."
                "\nTo leave elements out, put a beam.Filter before the writer."
            )
        url = url if "://" in url else os.path.join(self.folder, os.path.expanduser(url))
        return json.dumps(Location.of(url).url.rstrip("/") or "/")

    def location(self, store: str) -> Location:
        return Location.of(json.loads(store), self.options)

    def label(self, store: str) -> str:
        return self.location(store).name

    def check(self, store: str, files: Collection[str] = ()) -> None:
        if "\0" in (location := self.location(store)).url:
            raise TargetConflict(f"{location.name!r} is no path.\nChange the target's function.")

    def check_inside(self, store: str) -> None:
        """A function has no root that its stores must stay in."""


def clashes(
    names: Template | KeyFunction, stores: Iterable[str], sources: Iterable[str] = ()
) -> Iterator[tuple[str, TargetConflict]]:
    """Yields each store that would share a place with another, or with a source that is a store.

    Names that differ only in letter case or Unicode form count as the same, since they are on some
    disks, and a catalogue may be copied to one.
    """
    paths = {store: _comparable(names.location(store).name) for store in stores}
    owners = collections.defaultdict(list)
    for store, path in paths.items():
        folder, _, name = path.rpartition("/")
        aside = f"{folder}/.{name}.beam_io"
        for place in (path, f"{path}.scratch", aside, f"{aside}-old", f"{aside}-new"):
            owners[place].append(store)
    others = collections.defaultdict(list)
    for store, path in paths.items():
        for place in _with_parents(path):
            # A few are enough for a message, and every owner finds one for itself.
            for other in [own for own in owners.get(place, ())[:4] if own != store]:
                others[store].append(other)
                others[other].append(store)
    for store, own in others.items():
        message = (
            f"The store for {names.label(store)} would share a place with that for "
            f"{listed(map(names.label, own[:3]))}, at least on a disk that ignores letter case.\n"
            "Make their names differ by more, or put a separator between the target's fields."
        )
        yield store, TargetConflict(message)

    read = {_comparable(source): source for source in sources}
    touched = {
        store: read[place]
        for store, path in paths.items()
        for place in _with_parents(path)
        if place in read
    }
    for path, source in read.items():
        touched |= {own: source for place in _with_parents(path) for own in owners.get(place, ())}
    for store, source in touched.items():
        message = (
            f"The target {names.location(store).name} shares a place with the source {source}, "
            "which a job must not change while it reads it.\nChoose another target."
        )
        yield store, TargetConflict(message)


def _comparable(name: str) -> str:
    """Returns one spelling for all the names that some storage takes for the same place."""
    name = re.sub("^s3a:", "s3:", re.sub("^gcs:", "gs:", name))
    name = name.rstrip("/") if "://" in name else os.path.realpath(name)
    return unicodedata.normalize("NFD", unicodedata.normalize("NFD", name).casefold())


def _with_parents(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition("/")[0]
