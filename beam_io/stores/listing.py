"""A store that is pinned by a listing of all its objects, on a disk or in a bucket.

An element carries only the listing's digest. Each worker lists the store again, stops if the digest
differs, and then asks for every object at the version in its listing.
"""

import functools
import io
import itertools
import os
import re
from collections.abc import Iterator
from typing import Self

import numpy as np
import xxhash

from beam_io.storage import copies, faults
from beam_io.storage.backend import Entry, Pin, stamp_of
from beam_io.storage.folder import each, open_folder
from beam_io.storage.folder.protocol import BATCH
from beam_io.storage.location import Location
from beam_io.storage.marks import PROBE_PREFIX
from beam_io.storage.source import Source
from beam_io.storage.staging import NewCopy
from beam_io.stores.objects import Objects, changed
from beam_io.values import digest

_IGNORED = re.compile(rf"(^|/)({re.escape(PROBE_PREFIX)}|\.git(/|$)|\.DS_Store$|\.nfs[0-9a-f]+$)")
"""Files that come and go in a store's folder, and are no part of it."""
_UNKNOWN = -1


class Listed(Objects):
    """The objects of one listing, which takes 50 to 70 bytes for each."""

    def __init__(self, location: Location, table: dict[str, np.ndarray]) -> None:
        """`table` has the columns that `_tabulate` gives, in the order of the keys' hashes."""
        super().__init__(location)
        self._table = table
        if table["version"].astype(bool).all():
            self.version = "listing " + digest(table["key"], table["size"], table["version"])
        self.size = int(table["size"].clip(0).sum())
        self.stamp = None if location.remote else stamp_of([int(table["stamp"].sum())])

    @classmethod
    def now(cls, location: Location) -> Self:
        found = _in_bucket(location) if location.remote else _on_disk(location)
        parts = [_tabulate([])]
        while batch := faults.attempt(location, lambda: list(itertools.islice(found, BATCH))):
            parts.append(_tabulate(batch))
        table = {name: np.concatenate([part.pop(name) for part in parts]) for name in [*parts[0]]}
        order = table["key"].argsort()
        return cls(location, {name: column[order] for name, column in table.items()})

    @classmethod
    def again(cls, source: Source) -> "Listed":
        """Lists a pinned store again. The processes of a machine share a remote one's listing."""

        def unchanged() -> "Listed":
            if (listed := cls.now(source.location)).version != source.pin.version:
                raise changed(source.location, "this worker's listing of it differs")
            return listed

        def save(copy: NewCopy) -> None:
            np.savez(buffer := io.BytesIO(), allow_pickle=False, **unchanged()._table)
            copy.write(buffer.getvalue())

        if not source.remote:
            return unchanged()
        with copies.derived(source, "listing", save) as path, np.load(path) as saved:
            return cls(source.location, dict(saved))

    def _pin(self, key: str) -> Pin | None:
        keys, wanted = self._table["key"], np.array(_hashed(key), "S16")
        if (at := int(keys.searchsorted(wanted))) == len(keys) or keys[at] != wanted:
            return None
        size, crc32c = int(self._table["size"][at]), int(self._table["crc32c"][at])
        checksum = None if crc32c == _UNKNOWN else ("crc32c", f"{crc32c:08x}")
        version = self._table["version"][at].decode()
        return Pin(None if size == _UNKNOWN else size, version, checksum)

    def get(self, key: str, part: slice | None = None) -> bytes | None:
        pin, place = self._pin(key), self.at(key)
        if pin is None:
            if _exists(place):
                raise changed(self.location, f"{key} was added")
            return None
        if place.remote:
            return self.download(key, pin, part)
        if (data := faults.attempt(place, lambda: _read_file(place.url, pin, part))) is None:
            raise changed(self.location, f"{key} was replaced or deleted")
        return data

    def find(self, key: str) -> bytes | None:
        return self.get(key) if self._pin(key) else None

    def names(self, path: str) -> list[str]:
        return faults.unless_missing(functools.partial(super().names, path)) or []

    def token(self, key: str) -> object:
        if (pin := self._pin(key)) is None:
            return "absent"
        if pin.checksum and pin.size is not None:
            return pin.size, int(pin.checksum[1], 16)
        return (pin.size, pin.version) if self.location.remote else None


Row = tuple[str, Entry, int]
"""An object's key, its entry, and on a disk a number made of its inode and change time."""


def _hashed(key: str) -> bytes:
    return xxhash.xxh3_128_digest(os.fsencode(key))


def _tabulate(rows: list[Row]) -> dict[str, np.ndarray]:
    entries = [entry for _, entry, _ in rows]
    checksums = [_UNKNOWN if e.encoded or e.crc32c is None else e.crc32c for e in entries]
    return {
        "key": np.array([_hashed(key) for key, _, _ in rows], "S16"),
        "size": np.array([_UNKNOWN if e.encoded else e.size for e in entries], "<i8"),
        "version": np.array([entry.version.encode() for entry in entries], bytes),
        "crc32c": np.array(checksums, "<i8"),
        "stamp": np.array([stamp for _, _, stamp in rows], "<u4"),
    }


def _in_bucket(location: Location) -> Iterator[Row]:
    """Yields a remote store's objects, and asks for each version that the listing lacks."""
    folder = open_folder(location)

    def with_version(found: tuple[str, Entry]) -> Row:
        key, entry = found
        if not entry.version:
            entry = Entry(entry.size, version=(location / key).pin().version)
        return key, entry, 0

    found = ((key, entry) for key, entry in folder.scan() if not _IGNORED.search(key))
    while batch := list(itertools.islice(found, BATCH)):
        complete = all(entry.version for _, entry in batch)
        yield from map(with_version, batch) if complete else each(folder, with_version, batch)


def _on_disk(location: Location, prefix: str = "") -> Iterator[Row]:
    """Yields the files below a folder, following links.

    A broken link is refused, or its chunk would be taken for one that was never written.
    """
    with os.scandir(os.path.join(location.url, prefix)) as entries:
        for entry in entries:
            if _IGNORED.search(entry.name):
                continue
            if entry.is_dir():
                yield from _on_disk(location, f"{prefix}{entry.name}/")
            elif entry.is_symlink() and not os.path.exists(entry):
                raise faults.Fault.at(
                    location / (prefix + entry.name),
                    "missing",
                    "it is a broken link",
                    remedy="Fetch or mount what it leads to.",
                )
            else:
                info = entry.stat()
                stamp = hash((info.st_ino, info.st_ctime_ns)) % 2**32
                yield prefix + entry.name, Entry(info.st_size, version=_version(info)), stamp


def _version(info: os.stat_result) -> str:
    return str(info.st_mtime_ns)


def _exists(place: Location) -> bool:
    return bool(faults.unless_missing(place.pin)) if place.remote else os.path.isfile(place.url)


def _read_file(path: str, pin: Pin, part: slice | None) -> bytes | None:
    """Reads a file or a part of it, or returns None unless it is still the pinned version."""
    start, stop, _ = (part or slice(None)).indices(pin.size or 0)
    try:
        with open(path, "rb") as file:
            file.seek(start)
            data, info = file.read(max(stop - start, 0)), os.fstat(file.fileno())
    except (FileNotFoundError, NotADirectoryError):
        return None
    return data if (info.st_size, _version(info)) == (pin.size, pin.version) else None
