"""An archive as a folder of sources."""

import collections
import functools
from collections.abc import Iterable
from dataclasses import replace

from beam_io.errors import TooLarge, UnreadableFile
from beam_io.storage import archives, compressed, matrix_names, walking
from beam_io.storage.archives import Entry, Member
from beam_io.storage.backend import Backend, Child, Pin, has_wildcard
from beam_io.storage.bad_files import BadFile
from beam_io.storage.faults import Fault
from beam_io.storage.location import Location
from beam_io.storage.member_names import ARCHIVE_SUFFIX, member_name, possible_archives
from beam_io.storage.source import Source
from beam_io.text import listed

Found = Source | Fault | BadFile
"""A pinned source, or why there is none."""
_DEEPEST = 3
"""The most archives that may lie one within the other."""


class HoldsMembers(UnreadableFile):
    """What was opened as one file is an archive. An opener that sees this opens its members."""


def members(archive: Source, path: str = "") -> list[Found]:
    """Returns the sources that a name, a folder or a glob stands for in an archive.

    They are chosen as in a folder, and archives among them give their own members in turn. The
    path "**" is the whole archive, as an empty one is.
    """
    found: list[Found] = []
    root, size = _outermost(archive), 0

    def add(archive: Source, path: str) -> None:
        nonlocal size
        index = _index(archive, archive.pin.stamp)
        for source, within in index.select(path):
            if isinstance(source, Source):
                size += source.pin.size or 0
                compressed.check_expansion(root.name, root.pin.size or size, size)
                is_nested = within or ARCHIVE_SUFFIX.search(_entry(source).path)
                if is_nested and (inner := archives.as_archive(source)):
                    add(inner, within)
                    continue
            found.append(source)
            archives.check_members(root.name, len(found))

    add(archive, "" if path == "**" else path.strip("/"))
    return found


def beside(member: Source, name: str) -> Source | None:
    """Returns the member of the same archive that has this name, if there is one."""
    assert isinstance(member.maker, Member)
    index = _index(member.maker.archive, member.maker.archive.pin.stamp)
    return index.source(index.paths[name]) if name in index.paths else None


def names_beside(member: Source) -> Iterable[str]:
    """Returns the names of all members of the same archive."""
    assert isinstance(member.maker, Member)
    return _index(member.maker.archive, member.maker.archive.pin.stamp).paths


def _entry(member: Source) -> Entry:
    assert isinstance(member.maker, Member)
    return member.maker.entry


def _outermost(archive: Source) -> Source:
    name = archive.name
    for _ in range(_DEEPEST):
        if not isinstance(archive.maker, Member):
            return archive
        archive = archive.maker.archive
    raise TooLarge(
        f"{name} is an archive within {_DEEPEST} others, which is too deep.\n"
        f"Unpack {archive.name} and list its files."
    )


@functools.lru_cache(maxsize=2 * _DEEPEST)
def _index(archive: Source, stamp: int | None) -> "_Index":
    """Keeps an index, since a sample sheet may name each member. Equal sources ignore `stamp`."""
    _outermost(archive)
    return _Index(archive, archives.read_index(archive))


class _Index:
    """An archive's members by their paths."""

    def __init__(self, archive: Source, entries: list[Entry]) -> None:
        self.archive = archive
        self.entries: dict[str, Entry] = {}
        self.folders: dict[str, dict[str, Child]] = collections.defaultdict(dict)
        for entry in entries:
            problem = "is in its archive twice" if entry.path in self.entries else entry.problem
            self.entries[entry.path] = replace(entry, problem=problem)
            path, is_folder = entry.path, False
            while path:
                folder, _, name = path.rpartition("/")
                child = Child(name, path, is_folder, path)
                self.folders[folder][name + "/" * is_folder] = child
                path, is_folder = folder, True
        self.paths = {member_name(archive.name, path): path for path in self.entries}
        """The path of each member, by its name as a source."""

    def select(self, path: str) -> list[tuple[Found, str]]:
        """Returns the members that `path` stands for, each with what it asks for within that."""
        for outer, within in [(path, ""), *possible_archives(path)]:
            if outer in self.entries:
                return [(self._found(outer), within)]
        if path and path not in self.folders and not has_wildcard(path):
            matrices = (own for own in matrix_names.matrices(path) if own in self.entries)
            return [(self._found(next(matrices, path)), "")]
        paths, skipped = walking.search(_Folders(self.folders, path))
        paths, skipped = walking.by_sample(paths, skipped)
        skipped = [replace(own, name=member_name(self.archive.name, own.name)) for own in skipped]
        if not paths or not self.folders.keys().isdisjoint(set(paths) - self.entries.keys()):
            passed = listed(f"{own.name} as {own.reason}" for own in skipped)
            what = "a Zarr store, which is not read in an archive" if paths else "no source"
            raise UnreadableFile(
                f"{member_name(self.archive.name, path) if path else self.archive.name} holds "
                f"{what}{f' (skipped {passed})' if passed else ''}.\n"
                "Unpack it and name what it holds, or take it off the list."
            )
        walking.report(skipped)
        return [(self._found(own), "") for own in paths]

    def _found(self, path: str) -> Found:
        name = member_name(self.archive.name, path)
        if path not in self.entries:
            return Fault.at(Location(name), "missing", "the archive has no such member")
        try:
            return self.source(path)
        except UnreadableFile as error:
            return BadFile.of(error, self.archive.location, name)

    def source(self, path: str) -> Source:
        """Returns a member as a source, which has a new version whenever its archive has."""
        archive, entry = self.archive, self.entries[path]
        name, outer = member_name(archive.name, path), archive.origin
        if entry.problem:
            raise UnreadableFile(
                f"{name} {entry.problem}.\nUnpack the archive and list its files, or name the "
                f"members that you want, as in {member_name(archive.name, '**/*.nc')}."
            )
        origin = replace(
            outer,
            name=name,
            version=outer.version and f"{outer.version}, byte {entry.span[0]}",
            size=entry.size,
            verified_by=outer.verified_by if entry.crc is None else "crc32",
        )
        pin = Pin(entry.size, origin.version, ranges=False)
        return Source(archive.location, pin, origin, archive.staging, maker=Member(archive, entry))


class _Folders(Backend):
    """An archive's folders, in the form in which `walking` searches any storage."""

    def __init__(self, folders: dict[str, dict[str, Child]], path: str) -> None:
        super().__init__(Location(path))
        self._folders = folders

    def search(self) -> tuple[str, str | None]:
        path = self.location.url
        return (path, None) if not path or path in self._folders else ("", path)

    def url_of(self, path: str) -> str:
        return path

    def children(self, path: str, start: str = "") -> list[Child]:
        return list(self._folders.get(path, {}).values())
