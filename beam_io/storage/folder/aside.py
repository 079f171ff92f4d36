"""A folder that is filled under a hidden name, and then takes its real one in a single step.

Each writer has a hidden folder of its own, so its files need no temporary names and no lock. All
those for one place lie in one folder beside it, where a later job finds them without a search.
"""

import contextlib
import errno
import os
import shutil
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from beam_io.storage import atomic_swap, durability, machine
from beam_io.storage.folder.disk import unwritable
from beam_io.storage.folder.interception import interceptable
from beam_io.storage.folder.protocol import Buffer, checked_key
from beam_io.storage.location import Location

SUFFIX = ".beam_io-new"


def is_vacant(location: Location) -> bool:
    """Says whether nothing has this path, on a disk that is known to rename a folder atomically."""
    if location.remote or os.path.lexists(location.url):
        return False
    return machine.is_own_disk(os.path.dirname(location.url))


def _home(location: Location) -> str:
    """Returns the path of the folder that holds all the hidden folders for a place."""
    parent, name = os.path.split(location.url)
    return os.path.join(parent, f".{name}{SUFFIX}")


def owners(location: Location) -> set[str]:
    """Names those whose hidden folders could still take the place, be they finished or not."""
    if location.remote or os.path.lexists(location.url):
        return set()
    return {name.rpartition(".")[0] for name in _names(location)}


def _names(location: Location) -> list[str]:
    try:
        return os.listdir(_home(location))
    except OSError:
        return []


def _new_path(start: str) -> str:
    return f"{start}.{uuid.uuid4().hex[-16:]}"


def remove_all(location: Location) -> None:
    """Removes the hidden folders for a place. That must exist, so that none can take its name."""
    try:
        os.rmdir(_home(location))
    except FileNotFoundError:
        pass
    except OSError:
        shutil.rmtree(_home(location), ignore_errors=True)


@dataclass(frozen=True)
class AsideFolder:
    """The hidden folder that one writer fills, and that is to become `location`."""

    location: Location
    path: str
    sizes: dict[str, int] = field(default_factory=dict)
    """The size of each file that was put, by its key."""
    _folders: set[str] = field(default_factory=set)

    @classmethod
    def make(cls, location: Location, owner: str) -> Self | None:
        """Makes an empty one, and removes those of other owners, whose writes then fail.

        It returns None if the place's name is too long to be part of a hidden one.
        """
        try:
            for name in (name for name in _names(location) if not name.startswith(f"{owner}.")):
                _remove(f"{_home(location)}/{name}")
            os.makedirs(path := _new_path(f"{_home(location)}/{owner}"))
        except OSError as error:
            if error.errno == errno.ENAMETOOLONG:
                return None
            raise unwritable(location.url, error) from None
        return cls(location, path)

    @property
    def is_overtaken(self) -> bool:
        """Whether another writer has removed the folder, or has taken the place."""
        return not os.path.lexists(self.path) or os.path.lexists(self.location.url)

    @interceptable
    def put(self, key: str, data: Buffer) -> None:
        """Writes a new file. It fails once the hidden folder has been removed."""
        try:
            self._make_folder(checked_key(key).rpartition("/")[0])
            # Opening it with a buffer would double the system calls of a small file.
            with open(f"{self.path}/{key}", "xb", buffering=0) as file:
                rest = memoryview(data)
                while rest:
                    rest = rest[file.write(rest) :]
        except OSError as error:
            raise unwritable((self.location / key).url, error) from None
        self.sizes[key] = len(data)

    def _make_folder(self, key: str) -> None:
        if key and key not in self._folders:
            self._make_folder(key.rpartition("/")[0])
            os.mkdir(f"{self.path}/{key}")
            self._folders.add(key)

    def discard(self) -> None:
        _discard(self.path)

    def filled(self) -> "Filled":
        """Ends the writing, and returns what any process needs in order to publish the folder."""
        return Filled(self.location, self.path, self.sizes, durability.now())


@dataclass(frozen=True)
class Filled:
    """A hidden folder that has all its files."""

    location: Location
    path: str
    sizes: Mapping[str, int]
    written: float
    """When its last file was closed, by `durability.now`."""

    def publish(self) -> bool:
        """Flushes the folder to the disk and gives it its real name, and says whether it did.

        It does not if files are `lost`, or if anything has that name. `settle` must follow.
        """
        try:
            durability.sync_written(self.path, self.sizes, self.written)
            if self.lost():
                return False
            atomic_swap.rename_if_absent(self.path, self.location.url)
        except (FileExistsError, FileNotFoundError):
            return False
        except OSError as error:
            raise unwritable(self.location.url, error) from None
        return True

    def lost(self) -> list[str]:
        """Lists the files that the hidden folder no longer has with the size that was written."""
        return [key for key, size in self.sizes.items() if _size(f"{self.path}/{key}") != size]

    def discard(self) -> None:
        _discard(self.path)

    def settle(self) -> None:
        """Removes other writers' folders once this one is published, and flushes its new name."""
        remove_all(self.location)
        try:
            durability.flush(os.path.dirname(self.location.url))
        except OSError as error:
            raise unwritable(self.location.url, error) from None


def _discard(path: str) -> None:
    """Removes a hidden folder, and the one above it if that holds no other."""
    with contextlib.suppress(OSError):
        _remove(path)
    with contextlib.suppress(OSError):
        os.rmdir(os.path.dirname(path))


def _remove(path: str) -> None:
    """Deletes a hidden folder under another name, so that no one publishes it half deleted."""
    with contextlib.suppress(FileNotFoundError):
        os.rename(path, doomed := _new_path(path.rpartition(".")[0]))
        shutil.rmtree(doomed, ignore_errors=True)


def _size(path: str) -> int | None:
    try:
        return os.stat(path).st_size
    except OSError:
        return None
