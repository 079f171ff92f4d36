"""What is known of any input, whatever its format: where it came from and where it goes."""

import functools
import json
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from beam_io.errors import SchemaConflict
from beam_io.manifest.sources import Extent, SourceRecord
from beam_io.storage.location import Location
from beam_io.storage.secrets import DATA_SUFFIX, scrub
from beam_io.storage.source import Origin
from beam_io.text import listed, natural
from beam_io.values import Compact, digest


@dataclass(frozen=True)
class Offsets(Mapping[str, int]):
    """The key of a piece from `Rechunk`: where it starts along each dimension.

    pieces | beam.Filter(lambda element: element[0]["time"] == 0)
    """

    starts: tuple[tuple[str, int], ...]
    store: str = field(default="", kw_only=True, repr=False)
    """Which store it is for, if a writer that follows makes many."""

    def __getitem__(self, dim: str) -> int:
        return dict(self.starts)[dim]

    def __iter__(self) -> Iterator[str]:
        return (dim for dim, _ in self.starts)

    def __len__(self) -> int:
        return len(self.starts)

    def __eq__(self, other: object) -> bool:
        return Mapping.__eq__(self, other)

    def __hash__(self) -> int:
        return hash(self.starts)


@dataclass(frozen=True, slots=True)
class Input(Compact):
    """One element that reached a writer."""

    id: str
    """A digest that tells elements apart within a job, and is the same in a retried bundle."""
    origin: Origin
    order: tuple[int, ...] = ()
    """The numbers in its key that say where it comes among the inputs."""
    sorted_as: tuple[str, str] | None = field(default=None, repr=False)
    """The text that orders it and the one that breaks a tie, unless its name does both."""
    ordinal: int | None = None
    """Its key, if that is an integer."""
    positions: tuple[tuple[str, int], ...] = ()
    """The dimensions along which its key gives a place, each with that place."""
    exact: bool = False
    """Whether the positions are offsets from Rechunk, which no coordinate can contradict."""
    label: str | None = None
    """The key, when it is a name that the user chose."""
    carried: int = 0
    """The bytes of its loaded values, which pass through the exchange."""
    referenced: bool = False
    """Whether some of its blocks are lazy, so that tasks will read the source itself."""
    view: str = ""
    """This and `digest` are as in `SourceRecord`. Neither depends on the file's name or version."""
    digest: str = ""
    options: str = "{}"
    """The options of its opener and its selection, as JSON."""
    token: str = ""
    """A digest of the functions that `Apply` ran on it, which are no part of `view`."""
    planning: int = 0
    """The bytes that the planner needs for its steps, beyond what it keeps about any input."""
    made_from: tuple[Origin, ...] = ()
    """The files behind its origin, if it is several of them combined."""
    in_parts: bool = False
    """Whether a task can fetch just the chunks that it needs of it, whichever block it reads."""
    unfetched: int = 0
    """The bytes of its remote files that the job has no need to download."""

    @property
    def files(self) -> tuple[Origin, ...]:
        return self.made_from or (self.origin,)

    @property
    def name(self) -> str:
        return self.origin.name

    @property
    def rank(self) -> tuple[tuple[int, ...], str, str]:
        """The key that sorts inputs: by `order`, and then by name in natural order."""
        text, tie = self.sorted_as or (self.origin.name, "")
        return self.order, natural(text), tie and natural(tie)

    @property
    def anonymous(self) -> bool:
        """Whether nothing but an integer key names it."""
        return self.name == f"key {self.ordinal}"

    @property
    def content(self) -> tuple[object, ...] | None:
        """What shows that two jobs got the same values, or None if only the values could."""
        origin = self.origin
        if self.digest:
            return self.digest, self.view
        return (origin.version, origin.size, origin.stamp, self.view) if origin.version else None

    def is_twin(self, other: "Input") -> bool:
        """Tells whether the two are one element that is listed twice, perhaps under two keys."""
        return (self.origin, self.view) == (other.origin, other.view)

    def record(self, extent: Extent | None = None) -> SourceRecord:
        origin = self.origin
        file = origin.name, origin.version, origin.size, origin.verified_by, origin.stamp
        how = _parsed(self.options), self.token
        files = tuple((own.name, own.version, own.size) for own in self.made_from)
        return SourceRecord(*file, self.view, self.digest, *how, extent=extent, made_from=files)


_parsed = functools.lru_cache(maxsize=64)(json.loads)


THE_STORE = Input("", Origin("the store"))
"""This stands for the store among the inputs of an append, in messages."""


@dataclass(frozen=True, slots=True)
class Description:
    """What a combiner is told about one input. A format's subclass says the rest."""

    input: Input


D = TypeVar("D", bound=Description)


def identify(key: object, origin: Origin | None, outline: str) -> Input:
    """Makes the input for a key. `outline` digests all of the element but its values."""
    ordinal = None
    positions: tuple[tuple[str, int], ...] = ()
    order: tuple[int, ...] = ()
    if isinstance(key, os.PathLike):
        key = os.fsdecode(key)
    if isinstance(key, numbers.Integral):
        text, ordinal, order = f"key {key}", int(key), (int(key),)
    elif isinstance(key, Offsets):
        text, positions, order = f"the piece at {dict(key)}", key.starts, tuple(key.values())
    elif isinstance(key, Mapping) and all(hasattr(dim, "operation") for dim in key):
        # A pangeo-forge index. Its merge dimensions need no place: variables have names.
        places = sorted((d.operation.name, d.name, int(p.value)) for d, p in key.items())
        positions = tuple((dim, at) for operation, dim, at in places if operation == "CONCAT")
        order = tuple(at for _, _, at in places)
        text = f"the file at {', '.join(f'{dim}={at}' for _, dim, at in places)}"
    elif isinstance(key, str):
        text = Location.of(key).name if "://" in key else key
    else:
        text = scrub(_stable_text(key))
    origin = origin or Origin(text)
    is_source = isinstance(key, str) and (not key.strip() or Location.of(key).name == origin.name)
    is_path = isinstance(key, str) and (
        "://" in key or key.startswith(("/", "./", "../")) or DATA_SUFFIX.search(key)
    )
    chosen = isinstance(key, str) and not is_source and not is_path
    ranked = origin.name if order or is_source else text
    tie = key if isinstance(key, str) and "?" in key else ""
    if ranked != origin.name:  # The members of an archive share its key.
        tie += origin.name
    return Input(
        id=digest(text, origin.name, origin.version, origin.size, outline),
        origin=origin,
        order=order,
        sorted_as=(ranked, tie) if tie or ranked != origin.name else None,
        ordinal=ordinal,
        positions=positions,
        exact=isinstance(key, Offsets),
        label=str(key) if chosen else None,
    )


def _stable_text(key: object) -> str:
    """Names a key the same on every worker, which the `repr` of an open file does not."""
    if hasattr(key, "fs") and hasattr(key, "path"):
        return Location.of(key).name
    return repr(key) if type(key).__repr__ is not object.__repr__ else type(key).__name__


def in_order(descriptions: Iterable[D]) -> list[D]:
    """Sorts descriptions, whatever their order of arrival, and refuses ambiguous keys."""
    ordered = sorted(descriptions, key=lambda d: (*d.input.rank, d.input.id))
    if not ordered:
        raise SchemaConflict("No input reached the writer. Check the sources and any filter.")
    views: dict[str, str] = {}
    twins = [
        d.input.name for d in ordered if views.setdefault(d.input.id, d.input.view) != d.input.view
    ]
    if twins:
        raise SchemaConflict(
            f"Elements with different values share a key and coordinates: {listed(twins)}.\n"
            "Give each element its own key."
        )
    return ordered


def by_value(pairs: Iterable[tuple[str, Input]]) -> str:
    """Words a conflict, the commonest value first: "'K' in a.nc, b.nc but 'degC' in c.nc"."""
    names: dict[str, list[str]] = {}
    for value, source in pairs:
        names.setdefault(value, []).append(source.name)
    ranked = sorted(names.items(), key=lambda item: -len(item[1]))
    parts = [
        f"{value} in {listed(files, 10 if i else 1)}" for i, (value, files) in enumerate(ranked)
    ]
    more = f", and {len(parts) - 10:,} other values" if len(parts) > 10 else ""
    return f"{parts[0]} but {'; '.join(parts[1:10])}{more}"
