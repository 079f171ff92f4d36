"""What a manifest records of each source, and when a listed source is one that the store has."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec import Struct, structs

_MUST_AGREE = (
    "x",
    "keep_genes",
    "rename",
    "open_kwargs",
    "apply_before_rechunk",
    "reduce",
    "closed",
    "label",
)
"""Options that change what the stored values are, which no comparison of two files could show."""
_MUST_STAY = ("var_index", "gene_symbols", "drop", "from_name", "samples")
"""Options that may differ between files, but whose absence means that they were forgotten."""
_BEYOND_THE_SOURCE = ("combined_from", "others")
"""Options that record what values depend on besides their own source: the first step of a combined
dataset, and the further arguments of `Apply`."""


class Extent(Struct, frozen=True, omit_defaults=True):
    """What a source holds along the concat dimension, before any overlap is cut."""

    dim: str
    first: int | float
    last: int | float
    steps: int
    calendar: str | None = None
    """The calendar of its times. With one, the ends are microseconds since 1970 in it."""
    by_position: bool = False
    """Whether the ends are positions in the store, since no coordinate gives them."""
    variables: tuple[str, ...] | None = None
    """The store's growing data variables that it has, or None if it has them all."""
    starts: dict[str, int] = {}
    """Its first position in the store, along each dimension that no coordinate orders."""
    reduced_from: tuple[int, int, int] | None = None
    """The first, the last and the number of its original times, if a step has reduced them."""
    outdated: bool = False
    """Whether the store holds other values in some of these steps."""


class SourceRecord(Struct, frozen=True, omit_defaults=True):
    """What a manifest records of one input."""

    name: str
    version: str
    """A generation, an ETag or a modification time. Empty if the storage gives none."""
    size: int | None
    verified_by: str = ""
    """The kind of check by which its bytes were verified."""
    stamp: int | None = None
    """A hash of the inode and the change time of a file on a disk."""
    view: str = ""
    """A digest of what steps took from the file, and of the values that they loaded.

    Another one is a reason to compare values, so a release may change what goes into it. Empty if
    it is not known.
    """
    digest: str = ""
    """A digest of all its content, if that has been read."""
    options: dict[str, Any] | None = None
    """The opener's and the selection's options that were not the defaults, or None if unknown."""
    function: str = ""
    """A token of the code that `Apply` ran on it."""
    arrival: int = 0
    """A number that is greater for a source that a later job wrote."""
    extent: Extent | None = None
    made_from: tuple[tuple[str, str, int | None], ...] = ()
    """The name, version and size of each file, if the input is several files combined."""

    @property
    def depends_on(self) -> dict[str, str]:
        """What its values were computed from, besides the source itself."""
        options = self.options or {}
        return {name: options[name] for name in _BEYOND_THE_SOURCE if name in options}

    @property
    def side_files(self) -> dict[str, str]:
        """A digest of each file that the code of `Apply` names, by its name."""
        return dict((self.options or {}).get("side_files", {}))

    @property
    def applied(self) -> tuple[str, dict[str, str]]:
        """All that is known of what `Apply` ran on it."""
        return self.function, self.side_files

    @property
    def outdated(self) -> bool:
        return self.extent is not None and self.extent.outdated

    def as_outdated(self) -> "SourceRecord":
        """Marks the source so that it never counts as unchanged, and its values are compared."""
        extent = self.extent and structs.replace(self.extent, outdated=True)
        return structs.replace(self, extent=extent)

    def is_same_file(self, other: "SourceRecord") -> bool:
        """Whether both are one version of one file, and depend on the same things beyond it."""
        stamps = {self.stamp, other.stamp} - {None}
        same = (self.name, self.version, self.size) == (other.name, other.version, other.size)
        return (
            same and bool(self.version) and len(stamps) < 2 and self.depends_on == other.depends_on
        )

    def is_unchanged(self, listed: "SourceRecord") -> bool:
        """Whether the listed source is this one, with no need to look at its values."""
        if self.outdated or self.name != listed.name:
            return False
        if self.digest and self.digest == listed.digest:
            return True
        return self.is_same_file(listed) and self.view in ("", listed.view)

    def seen_as(self, listed: "SourceRecord") -> "SourceRecord":
        """Returns this source under the name and version by which it has just been recognised."""
        digest = listed.digest or self.digest
        return structs.replace(listed, arrival=self.arrival, extent=self.extent, digest=digest)


class KnownSources:
    """Looks up listed sources among those of a store, which it gives by their numbers."""

    def __init__(self, records: Sequence[SourceRecord]) -> None:
        self.records = records
        self._by_name: dict[str, list[int]] = collections.defaultdict(list)
        self._by_view: dict[tuple[str, str], list[int]] = collections.defaultdict(list)
        for at, record in enumerate(records):
            self._by_name[record.name].append(at)
            self._by_view[record.name, record.view].append(at)

    def named(self, name: str) -> Sequence[int]:
        return self._by_name.get(name, ())

    def unchanged(self, listed: SourceRecord) -> int | None:
        """Finds the source that the listed one is, without a look at its values."""
        # Thousands may share a name, as URLs do that differ only in their query.
        for view in (listed.view, ""):
            for at in self._by_view.get((listed.name, view), ()):
                if self.records[at].is_unchanged(listed):
                    return at
        return None

    def latest(self) -> list[SourceRecord]:
        """Returns one source for each way in which the last job that wrote any read its sources."""
        last = max((record.arrival for record in self.records), default=0)
        own = (record for record in self.records if record.arrival == last)
        return list({(repr(record.options), record.function): record for record in own}.values())


def contradictions(stored: SourceRecord, listed: SourceRecord) -> Iterator[str]:
    """Yields each way in which the listed source was read otherwise than the store's, in words."""
    if stored.function != listed.function:
        had, has = (_applied(record) for record in (stored, listed))
        other = "another function, or other captured values, in Apply"
        yield other if stored.function and listed.function else f"{has}, and the store had {had}"
    if stored.options is None or listed.options is None:
        return
    before, after = stored.side_files, listed.side_files
    for name in (name for name in before if after.get(name, before[name]) != before[name]):
        yield f"other contents in {name}, which the function of Apply names"
    for name in (*_MUST_AGREE, *_MUST_STAY):
        was, now = stored.options.get(name), listed.options.get(name)
        if was != now and (name in _MUST_AGREE or now is None):
            yield f"{name}={now!r}, and the store had {was!r}"


def _applied(record: SourceRecord) -> str:
    return f"Apply({(record.options or {}).get('apply', '...')})" if record.function else "no Apply"
