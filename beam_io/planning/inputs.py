"""What is known of any input, whatever its format: where it came from and where it goes."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, Self, TypeVar

from beam_io.errors import SchemaConflict
from beam_io.text import listed


@dataclass(frozen=True)
class Origin:
    """A source as messages and manifests name it. It holds no secret."""

    name: str
    version: str = ""
    size: int | None = None
    verified_by: str = ""
    remote: bool = False
    max_concurrency: int | None = None


@dataclass(frozen=True)
class Offsets(Mapping[str, int]):
    """The key of a rechunked piece: where it starts along each dimension."""

    starts: tuple[tuple[str, int], ...]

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


@dataclass(frozen=True)
class Input:
    """One element that reached a writer."""

    id: str
    """Tells elements apart within a job, and is the same when a bundle is retried."""
    content: str
    """Identifies what the element holds, whatever its key. Resume and append compare it."""
    origin: Origin
    rank: tuple[tuple[int, ...], str, str] = field(repr=False)
    """Sorts by explicit key, then by name in natural order."""
    ordinal: int | None = None
    positions: tuple[tuple[str, int], ...] = ()
    """Dimensions along which the key gives a place."""
    exact: bool = False
    """The positions are offsets from Rechunk, which no coordinate can contradict."""
    label: str | None = None
    """The key, when it is a name that the user chose."""
    carried: int = 0
    """Bytes of loaded values that cross the shuffle."""
    referenced: bool = False
    """Writers will read the source itself."""

    @property
    def name(self) -> str:
        return self.origin.name

    @property
    def anonymous(self) -> bool:
        """Nothing but an integer key names it."""
        return self.name == f"key {self.ordinal}"


THE_STORE = Input("", "", Origin("the store"), ((), "", ""))
"""Stands for the store among the inputs of an append, in messages."""

Intern = Callable[[Any], Any]


class Shareable(Protocol):
    def shared(self, intern: Intern) -> Self:
        """An equal value whose bulky parts are the ones `intern` has seen before."""


T = TypeVar("T", bound=Shareable)


class Pool(Generic[T]):
    """Gathers reports about many files, holding each repeated part once."""

    def __init__(self) -> None:
        self.items: list[T] = []
        self._parts: dict[Hashable, Any] = {}

    def add(self, item: T) -> None:
        self.items.append(item.shared(self._intern))

    def merge(self, other: Self) -> None:
        self.refill(other.items)

    def drain(self) -> list[T]:
        """Takes the items out, for `refill` to put back."""
        items, self.items, self._parts = self.items, [], {}
        return items

    def refill(self, items: Iterable[T]) -> None:
        self.items += [item.shared(self._intern) for item in items]

    def _intern(self, part: Any) -> Any:
        return self._parts.setdefault(part, part)


class Described(Protocol):
    @property
    def input(self) -> Input: ...


D = TypeVar("D", bound=Described)


def in_order(descriptions: Iterable[D]) -> list[D]:
    """The descriptions in an order that does not depend on their arrival."""
    ordered = sorted(descriptions, key=lambda d: (d.input.rank, d.input.id))
    if not ordered:
        raise SchemaConflict("No input reached the writer. Check the sources and any filter.")
    contents: dict[str, str] = {}
    twins = [
        d.input.name
        for d in ordered
        if contents.setdefault(d.input.id, d.input.content) != d.input.content
    ]
    if twins:
        raise SchemaConflict(
            f"Elements with different values share a key and coordinates: {listed(twins)}.\n"
            "Give each element its own key."
        )
    return ordered


def by_value(pairs: Iterable[tuple[str, Input]]) -> str:
    """ "'K' in a.nc, b.nc but 'degC' in c.nc", the commonest value first."""
    names: dict[str, list[str]] = {}
    for value, source in pairs:
        names.setdefault(value, []).append(source.name)
    ranked = sorted(names.items(), key=lambda item: -len(item[1]))
    parts = [
        f"{value} in {listed(files, 10 if i else 1)}" for i, (value, files) in enumerate(ranked)
    ]
    more = f", and {len(parts) - 10:,} other values" if len(parts) > 10 else ""
    return f"{parts[0]} but {'; '.join(parts[1:10])}{more}"
