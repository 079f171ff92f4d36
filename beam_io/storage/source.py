"""A pinned source: a small value from which any worker can get the same bytes."""

from dataclasses import dataclass, field

from beam_io.errors import SourceChanged
from beam_io.planning.inputs import Origin
from beam_io.storage.location import Location


@dataclass(frozen=True)
class Pin:
    """One version of a file."""

    size: int | None
    version: str
    """A generation, an ETag or a modification time; empty if the server gives none."""
    checksum: tuple[str, str] | None = None
    """The algorithm and the hex digest that the store gives."""
    ranges: bool = True
    """False when parts of the file are known to be unreadable on their own."""
    nonce: str = ""
    """Stands in for a missing version, so that no job trusts a copy that an earlier one left."""


@dataclass(frozen=True)
class Staging:
    folder: str | None = None
    limit: int | None = None


@dataclass(frozen=True, repr=False)
class Source:
    location: Location
    pin: Pin
    origin: Origin
    """The file that the user named. `location` differs from it once the file is cached."""
    staging: Staging = field(default_factory=Staging)
    gzipped: bool = False
    seen: tuple[tuple[int, int, str], ...] = field(default=(), compare=False)
    """(start, stop, digest) of bytes that were already used. Every copy must agree with them."""

    @property
    def name(self) -> str:
        return self.origin.name

    @property
    def remote(self) -> bool:
        return self.location.kind != "local"

    def __repr__(self) -> str:
        return f"Source({self.name!r}, version={self.pin.version!r})"


def changed(location: Location, detail: str) -> SourceChanged:
    return SourceChanged(
        f"{location.name} changed while the job was reading it ({detail}).\n"
        "Run the job again once the file has settled, or set cache to keep a fixed copy."
    )


class NoRanges(Exception):
    """The server answered a request for a range with the whole file."""
