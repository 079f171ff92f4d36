"""The objects of a store at one version, read by key.

Zarr reads an absent chunk as fill values. So nothing here calls an object absent unless the storage
says so, and as far as it can tell, it was absent when the store was pinned too.
"""

import functools
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable
from urllib.parse import quote

from beam_io.cached import cached_property
from beam_io.errors import SourceChanged
from beam_io.storage import checksums, copies, faults
from beam_io.storage.backend import Description, NoRanges, Pin
from beam_io.storage.faults import Fault
from beam_io.storage.folder.protocol import checked_key
from beam_io.storage.location import Location


def changed(location: Location, detail: str) -> SourceChanged:
    """Returns the error for a store that is no longer the version that was pinned."""
    return SourceChanged(
        f"{location.name} changed while the job was reading it ({detail}).\n"
        "Run the job again once nothing writes to that store."
    )


class Objects(ABC):
    """Reads the objects of one version of a store. Several threads may use it at once."""

    version = ""
    """What the storage vouches for all objects with, or nothing if it cannot."""
    size: int | None = None
    stamp: int | None = None
    """This and `size` are as in `Pin`, over all objects."""

    def __init__(self, location: Location) -> None:
        self.location = location

    @abstractmethod
    def get(self, key: str, part: slice | None = None) -> bytes | None:
        """Returns an object or a part of it, or None if there is none. It may raise `NoRanges`."""

    def find(self, key: str) -> bytes | None:
        """Returns a file that a store need not have, such as the metadata of the other format."""
        return self.get(key)

    def names(self, path: str) -> list[str] | None:
        """Lists a folder, with a slash after subfolders, or returns None if it cannot be listed."""
        backend = (folder := self.at(f"{path}/" if path else "")).backend
        own = folder.url if backend.is_web else faults.with_retries(folder, folder.open)[1]
        return [child.name + "/" * child.is_folder for child in backend.children(own)]

    def token(self, key: str) -> object:
        """Returns what stands for an object's bytes without reading them, or else None."""
        return None

    def at(self, key: str) -> Location:
        key = checked_key(key)
        return self.location / (quote(key) if self.location.backend.is_web else key)

    def download(self, key: str, pin: Pin, part: slice | None) -> bytes:
        """Returns a remote object at that version, checked against the pin's size and checksum."""
        location = self.at(key)

        def whole() -> bytes:
            data = b"".join(copies.read(location, pin, None))
            if pin.size not in (None, len(data)) or not checksums.matches(pin.checksum, [data]):
                raise Fault.at(location, "unavailable", "it sends other bytes than it has")
            return data

        try:
            if part is None:
                return faults.retrying(whole)
            if pin.size is None:
                raise NoRanges
            start, stop, _ = part.indices(pin.size)
            return copies.read_range(location, pin, start, stop) if start < stop else b""
        except SourceChanged:
            raise changed(self.location, f"{key} was replaced or deleted") from None


class Unlisted(Objects):
    """A store whose objects cannot be listed with their versions, as on a web server.

    All that shows a changed chunk is a modification time after `pinned_at`, by the server's clock.
    """

    def __init__(self, location: Location, pinned_at: int | None) -> None:
        super().__init__(location)
        self.pinned_at = pinned_at
        # All parts of a shard must come from the version that its index came from.
        self._recent_pins = functools.lru_cache(maxsize=1024)(self._pin)

    def server_time(self, keys: Iterable[str]) -> int | None:
        """Returns the server's time, from its answer for the first of the keys that it has.

        It returns None if that object is dated to the present, as some servers date all.
        """
        found = next(map(self._describe, filter(self.has, keys)), None)
        if found is None or found.modified is None or found.now is None:
            return None
        return found.now if found.modified < found.now else None

    def _describe(self, key: str) -> Description | None:
        place = self.at(key)
        return faults.unless_missing(lambda: faults.with_retries(place, place.backend.describe))

    def _pin(self, key: str) -> Pin | None:
        if (found := self._describe(key)) is None:
            return None
        if self.pinned_at is not None and (found.modified or 0) > self.pinned_at:
            raise changed(self.location, f"{key} was written since")
        return found.pin

    def get(self, key: str, part: slice | None = None) -> bytes | None:
        pin = self._pin(key) if part is None else self._recent_pins(key)
        return None if pin is None else self.download(key, pin, part)

    def has(self, key: str) -> bool:
        """Says whether the storage shows a file with that key."""
        try:
            return self._describe(key) is not None
        except Fault as fault:
            if fault.kind == "unavailable":
                raise
            return False

    def find(self, key: str) -> bytes | None:
        try:
            return self.get(key)
        except Fault as fault:
            if fault.kind == "forbidden" and self._hides_absence:
                return None
            raise

    @cached_property
    def _hides_absence(self) -> bool:
        """Whether it forbids what does not exist, as S3 does to those who may not list a bucket."""
        try:
            self._describe(uuid.uuid4().hex)
        except Fault as fault:
            return fault.kind == "forbidden"
        return False

    def names(self, path: str) -> list[str] | None:
        try:
            return super().names(path)
        except Fault as fault:
            if fault.kind == "unavailable":
                raise
            return None
