"""From what a user names to the sources that an opener gets.

An archive gives its members, and the three files of an mtx sample become one source. A file on a
disk is judged by its first bytes. A remote one is judged by its name, to spare a request, and by
its bytes once an opener has come upon them.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from beam_io.errors import SourceChanged, TooLarge, UnreadableFile
from beam_io.storage import archives, faults, matrix_names, members, walking
from beam_io.storage.access import Access
from beam_io.storage.backend import Pin
from beam_io.storage.bad_files import BadFile
from beam_io.storage.faults import Fault
from beam_io.storage.location import Location
from beam_io.storage.member_names import is_archive_name, possible_archives, without_query
from beam_io.storage.members import Found
from beam_io.storage.secrets import DATA_SUFFIX
from beam_io.storage.source import Maker, Source
from beam_io.text import listed

_OF_AN_ARCHIVE = (UnreadableFile, Fault, SourceChanged, TooLarge)
"""The errors of looking into one archive, which say nothing about the other sources."""


@dataclass(frozen=True)
class Unpacking:
    """How one opener finds its sources."""

    access: Access
    check_name: Callable[[str], object] | None = None
    """It may refuse a source by its name."""
    matrix_maker: Callable[[Source, Source, Source], Maker] | None = None
    """What makes one file of a matrix, its barcodes and its features, if the opener reads those."""
    whole_files: bool = False
    """Whether an archive is left as it is, for a backend whose format may be one."""
    _features: dict[str, str | None] = field(default_factory=dict, compare=False)
    """The shared table of features in each folder that has been listed for one."""

    def check_early(self, where: object) -> None:
        """Checks the name of what is plainly one remote file, before any request is made."""
        location = Location.of(where)
        is_file = DATA_SUFFIX.search(without_query(location.url)[0])
        if (
            self.check_name
            and location.remote
            and is_file
            and not any(possible_archives(location.url))
        ):
            self.check_name(location.name)

    def sources(self, wheres: Sequence[object], pinned: Sequence[Found]) -> list[list[Found]]:
        """Returns the sources that each place stands for, given what came of pinning it."""
        known: dict[str, Found] = {}
        return [
            self._checked(self._at(where, found, known))
            for where, found in zip(wheres, pinned, strict=True)
        ]

    def by_content(self, source: Source) -> list[Found] | None:
        """Returns an archive's sources, or None if its bytes show that it is no archive."""
        if source.is_store or matrix_names.is_matrix(source.name):
            return None
        try:
            archive = archives.as_archive(self.access.cached(source))
            return self._checked(self._samples(members.members(archive))) if archive else None
        except _OF_AN_ARCHIVE as error:
            return [BadFile.of_source(error, source)]

    def _at(self, where: object, found: Found, known: dict[str, Found]) -> list[Found]:
        if isinstance(found, Fault):
            location = Location.of(where, self.access.storage_options)
            # A server may also call what it lacks forbidden.
            is_absent = found.kind != "unavailable"
            try:
                return (is_absent and self._instead_of(location, known)) or [found]
            except _OF_AN_ARCHIVE as error:
                return [BadFile.of(error, location)]
        if isinstance(found, BadFile) or found.is_store:
            return [found]
        if found.location.url.endswith("/") and (samples := self._samples_at(found.location)):
            return samples  # What was pinned is a web server's page for the folder.
        is_worth_a_look = not found.remote or is_archive_name(found.name)
        if is_worth_a_look and not self.whole_files and (inside := self.by_content(found)):
            return inside
        return self._samples([found])

    def _instead_of(self, location: Location, known: dict[str, Found]) -> list[Found]:
        """Returns what a name that is no file stands for: members of an archive, or samples."""
        for url, path in possible_archives(location.url):
            if url not in known:
                own = self._pin(replace(location, url=url))
                known[url] = self.access.cached(own) if isinstance(own, Source) else own
            outer = known[url]
            if isinstance(outer, Fault) and outer.kind in ("unavailable", "forbidden"):
                raise outer
            if isinstance(outer, Source) and not outer.is_store:
                archive = archives.as_archive(outer)
                return self._samples(members.members(archive, path)) if archive else []
        return self._samples_at(location)

    def _samples_at(self, location: Location) -> list[Found]:
        """Returns the mtx samples in a folder of nothing else, or else the one of this name."""
        address = without_query(location.url)[0]
        if not self.matrix_maker or DATA_SUFFIX.search(address) or matrix_names.is_matrix(address):
            return []
        with contextlib.suppress(Fault):
            urls = walking.by_sample(*walking.walk(location))[0]
            if urls and all(map(matrix_names.is_matrix, urls)):
                return self._samples([self._pin(replace(location, url=url)) for url in urls])
        for url in matrix_names.matrices(location.url):
            if isinstance(matrix := self._pin(replace(location, url=url)), Source):
                return self._samples([matrix])
        return []

    def _samples(self, found: Sequence[Found]) -> list[Found]:
        """Puts its sample in the place of each matrix."""
        if self.matrix_maker is None:
            return list(found)
        return [self._sample(own) if isinstance(own, Source) else own for own in found]

    def _sample(self, matrix: Source) -> Found:
        assert self.matrix_maker is not None
        if not matrix_names.is_matrix(matrix.name) or matrix.is_store:
            if (its_own := matrix_names.matrix_of(matrix.name)) is None:
                return matrix
            detail, remedy = "it is a table of a matrix", f"Name the matrix, such as {its_own}."
            return Fault.at(Location(matrix.name), "unusable", detail, remedy=remedy)
        parts = [matrix]
        for words in (matrix_names.BARCODES, matrix_names.FEATURES):
            if isinstance(table := self._table(matrix, words), Fault):
                place = matrix.uncached or matrix.location
                return BadFile.of(table, place, matrix_names.sample_name(matrix.name))
            parts.append(table)
        matrix, barcodes, features = parts = [self.access.cached(part) for part in parts]
        origins = [part.origin for part in parts]
        origin = replace(
            matrix.origin,
            name=matrix_names.sample_name(matrix.name),
            version="; ".join(f"{own.version} ({own.size} bytes)" for own in origins),
            size=sum(own.size or 0 for own in origins),
        )
        origin = origin.depending_on(origins)
        maker = self.matrix_maker(matrix, barcodes, features)
        pin = Pin(origin.size, origin.version, ranges=False)
        return Source(matrix.location, pin, origin, matrix.staging, maker=maker)

    def _table(self, matrix: Source, words: Sequence[str]) -> Source | Fault:
        """Pins one of a matrix's tables, under the first of its possible names that is there."""
        names = matrix_names.tables(matrix.name, words)
        if matrix.maker is not None:
            found: Iterator[Source | Fault | None] = (members.beside(matrix, n) for n in names)
        else:
            place = matrix.uncached or matrix.location
            urls = matrix_names.tables(place.url, words)
            found = (self._pin(replace(place, url=url)) for url in urls)
        fault = None
        for own in itertools.chain(found, self._shared(matrix, words)):
            if isinstance(own, Source):
                return own
            if own is not None and own.kind != "missing":
                if own.kind == "unavailable":
                    return own
                # A bucket that may not be listed calls an absent object forbidden.
                fault = fault or own
        others = listed((without_query(name)[0].rpartition("/")[2] for name in names[1:]), 3)
        return fault or Fault.at(
            Location(names[0]),
            "missing",
            f"{matrix.name} needs it, or one named {others}",
            remedy="Put each sample's three files side by side, under the same prefix.",
        )

    def _shared(self, matrix: Source, words: Sequence[str]) -> Iterator[Source | Fault | None]:
        """Pins the table of features that the samples of a matrix's folder share, if it has one."""
        if words != matrix_names.FEATURES:
            return
        place = matrix.uncached or matrix.location
        folder = (
            without_query(matrix.name if matrix.maker else place.url)[0].rpartition("/")[0] + "/"
        )
        if folder not in self._features:
            names = members.names_beside(matrix) if matrix.maker else _files_in(place, folder)
            self._features.update({folder: None} | matrix_names.shared_features(names))
        if name := self._features[folder]:
            yield (
                members.beside(matrix, name)
                if matrix.maker
                else self._pin(replace(place, url=name))
            )

    def _pin(self, location: Location) -> Source | Fault:
        return self.access.pin([location], stages=False)[0]

    def _checked(self, found: list[Found]) -> list[Found]:
        for own in found:
            if self.check_name is not None and isinstance(own, Source):
                self.check_name(own.name)
        return found


def _files_in(place: Location, folder: str) -> list[str]:
    """Returns the URLs in the folder of a file, or none if the storage does not list them."""
    backend = (location := replace(place, url=folder)).backend
    try:
        path = folder if backend.is_web else faults.with_retries(location, location.open)[1]
        return [folder + child.name for child in backend.children(path) if not child.is_folder]
    except Fault as fault:
        if fault.kind == "unavailable":
            raise
        return []
