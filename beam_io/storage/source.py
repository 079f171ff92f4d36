"""A pinned source: a small value from which any worker can get the same bytes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from beam_io.storage.backend import Pin, stamp_of
from beam_io.storage.location import Location
from beam_io.values import Compact


@dataclass(frozen=True, slots=True)
class Origin(Compact):
    """A source as messages and manifests name it. It shows no secret."""

    name: str
    version: str = ""
    size: int | None = None
    verified_by: str = ""
    """What a download is checked against: a checksum's algorithm, "size" or "nothing"."""
    remote: bool = False
    max_concurrency: int | None = None
    stamp: int | None = None
    """A hash of the inode and the change time of a file on a disk."""
    is_store: bool = False
    """Whether it is a Zarr store or an Icechunk repository, of which a task reads only a part."""

    def depending_on(self, others: Sequence["Origin"]) -> "Origin":
        """Returns the origin of values that also come from other files.

        It keeps its version only if all the others have one.
        """
        stamp = stamp_of(origin.stamp for origin in (self, *others))
        version = self.version if all(other.version for other in others) else ""
        return replace(self, version=version, stamp=stamp)


@dataclass(frozen=True)
class Staging:
    """Where a worker stages sources, and how many bytes it may. None stands for the default."""

    folder: str | None = None
    limit: int | None = None


class Maker(Protocol):
    """A frozen value by which any worker makes a source's bytes from other sources."""

    @property
    def key(self) -> object:
        """A value whose `repr` differs between any two makers that may give different bytes."""

    def write(self, copy: Any, name: str) -> None:
        """Fills a `staging.NewCopy`. `name` is that of the source, for messages."""


@dataclass(frozen=True, repr=False)
class Source:
    """A file at a pinned version, with all that a worker needs to read it."""

    location: Location
    pin: Pin
    origin: Origin
    """The file that the user named. `location` differs from it once the file is cached."""
    staging: Staging = field(default_factory=Staging)
    gzipped: bool = False
    """Whether it is compressed as a whole, by gzip, bzip2 or xz."""
    seen: tuple[tuple[int, int, str], ...] = field(default=(), compare=False)
    """The (start, stop, digest) of bytes that were already used.

    Every copy must agree with them.
    """
    ranged: bool = field(default=False, compare=False)
    """Whether a large remote file is read by range, however many requests that takes."""
    uncached: Location | None = field(default=None, compare=False)
    """The location of the file that the user named, if `location` is in a cache."""
    is_store: bool = False
    """Whether it is a Zarr store or an Icechunk repository, which is read in place by key."""
    maker: Maker | None = None
    """What makes it, if it is no file of its own. `location` is then where it comes from."""

    @property
    def name(self) -> str:
        return self.origin.name

    @property
    def remote(self) -> bool:
        return self.location.remote

    def __repr__(self) -> str:
        return f"Source({self.name!r}, version={self.pin.version!r})"
