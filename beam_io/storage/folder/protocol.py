"""What every folder can do, whatever storage holds it."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

from beam_io.errors import InvalidArgument
from beam_io.storage import marks
from beam_io.storage.backend import Entry
from beam_io.storage.folder.interception import interceptable
from beam_io.storage.location import Location

T = TypeVar("T")
R = TypeVar("R")
Buffer = bytes | bytearray | memoryview
BATCH = 1000
"""A long listing is worked through this many keys at a time."""


def skip_none(name: str) -> bool:
    return False


class Objects(Protocol):
    """Anything whose objects can be read by key, such as a folder or a snapshot of a store."""

    location: Location

    def get(self, key: str) -> bytes | None:
        """Returns the object's bytes, or None if there is no such object."""


class Folder(Objects, marks.Markable, Protocol):
    """Objects that can be read, written, listed and deleted by their paths within a folder."""

    def let_write(self, temporary_folder: str) -> None:
        """Makes the temporary folder. Those who opened with it can write until it is deleted."""

    def exclusive(
        self, create: bool = False, marked: bool = False
    ) -> AbstractContextManager[object]:
        """Locks the folder against all others who ask for this, and with `create` makes it first.

        Remote storage has no locks, so there it does nothing unless `marked` asks for marker files.
        """

    def keeps(self, key: str, crc32c: int) -> bool:
        """Says whether an object that is listed with the right size has the right bytes too."""

    def remove_if_empty(self) -> None: ...

    def get(self, key: str, span: tuple[int, int] | None = None) -> bytes | None: ...

    def put(self, key: str, data: Buffer) -> None: ...

    def create(self, key: str, data: Buffer) -> bool:
        """Writes the object unless it exists, and says whether it did."""

    def names(self, prefix: str = "") -> list[str]:
        """Lists the objects and folders directly under a prefix."""

    def scan(self, prefix: str = "") -> Iterator[tuple[str, Entry]]:
        """Yields each object under a prefix with its key, in no set order and in bounded memory."""

    def keys(self, prefix: str = "", skip: Callable[[str], bool] = skip_none) -> Iterator[str]:
        """Yields the keys of `scan`, and those of links and of placeholders for folders.

        It leaves out each name directly under the prefix that `skip` accepts, with all below it.
        """

    @interceptable
    def entries(self, prefix: str = "") -> dict[str, Entry]:
        """Returns all of `scan` at once, so its memory grows with the folder."""
        return dict(self.scan(prefix))

    def copy(self, source_key: str, key: str) -> None:
        """Puts one object's bytes under another key. In a bucket, they stay on the server."""

    def sync(self, without: str | None = None) -> None:
        """Makes all that was written, moved or deleted under the folder outlast a power cut.

        That need not hold for what is in the subfolder `without`.
        """

    def delete(self, key: str) -> None: ...

    def delete_tree(self, prefix: str) -> None:
        """Deletes the object or the folder of that name."""

    def prune(self, prefix: str) -> None:
        """Removes a folder that holds no file, however deep its empty folders go."""


def each(folder: Objects, work: Callable[[T], R], items: Iterable[T], threads: int = 16) -> list[R]:
    """Maps `work` over the items, in threads if the folder is remote."""
    if not folder.location.remote:
        return list(map(work, items))
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))


def checked_key(key: str) -> str:
    """Returns the key, and refuses one that would lead outside the folder."""
    if key.startswith("/") or ".." in key.split("/"):
        raise InvalidArgument(f"The name {key!r} would lead outside the store. Rename it.")
    return key


def as_prefix(key: str) -> str:
    return key.rstrip("/") + "/" if key else ""
