"""What a format gives the one pipeline that writes every store."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from beam_io.planning.inputs import Pool
from beam_io.planning.layout import Layout, Piece, Stored
from beam_io.text import MiB

BLOCK_BYTES = 16 * MiB
"""Loaded values are cut to this size before they meet a shuffle."""


@dataclass(frozen=True)
class Parcel:
    """Some of one input's blocks."""

    input_id: str
    name: str
    blocks: tuple[Any, ...]
    max_concurrency: int | None = None
    loaded: int = 0
    """Bytes of values in the blocks."""
    stowed: Any = None
    """Where the blocks are, if they have been spilled."""


class Draft(Protocol):
    @property
    def questions(self) -> Any:
        """What must be learnt from the values before the schema can be fixed. Small."""


class Schema(Protocol):
    @property
    def layout(self) -> Layout: ...

    def place(self, input_id: str, name: str, block: Any) -> Iterator[Piece]: ...


class Format(Protocol):
    """The steps are called in this order, each on whichever worker the runner picks."""

    @property
    def name(self) -> str: ...

    def settings(self) -> Mapping[str, Any]:
        """The options as JSON, for the manifest."""

    def describe(self, key: Any, value: Any) -> Iterator[Any]:
        """One element's parcels, and then its description."""

    def pool(self) -> Pool[Any]: ...

    def draft(self, pool: Any, stored: Stored | None) -> Draft: ...

    def asks(self, questions: Any, block: Any) -> bool:
        """Whether the block must pass through `measure`."""

    def measure(self, questions: Any, parcel: Parcel) -> tuple[Any, Parcel]:
        """The answers, and the parcel with whatever placing it will need."""

    def schema(self, draft: Any, answers: Iterable[Any]) -> tuple[Schema, Iterator[Piece]]:
        """The schema, and the pieces that the planner supplies itself."""


def parcels(
    blocks: Iterable[tuple[Any, int]], input_id: str, name: str, max_concurrency: int | None
) -> Iterator[Parcel]:
    """Blocks, each with its loaded bytes, gathered into parcels of bounded size."""
    held: list[Any] = []
    total = 0
    for block, size in blocks:
        if held and total + size > BLOCK_BYTES:
            yield Parcel(input_id, name, tuple(held), max_concurrency, total)
            held, total = [], 0
        held.append(block)
        total += size
    if held:
        yield Parcel(input_id, name, tuple(held), max_concurrency, total)
