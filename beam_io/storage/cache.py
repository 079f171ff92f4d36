"""A cache that every worker can reach, so that the origin is fetched only once.

A version of a file is kept as `v1/KEY/data-RANDOM`. `v1/KEY/entry.json` is written after it, and
gives its name, size and digest. No data is ever overwritten, since a worker may have pinned it.
"""

import json
import re
import uuid
from collections.abc import Iterable
from dataclasses import replace

from beam_io.errors import SourceChanged
from beam_io.storage import copies, faults
from beam_io.storage.faults import Fault
from beam_io.storage.folder import open_folder
from beam_io.storage.location import Location
from beam_io.storage.secrets import fixed_name
from beam_io.storage.source import Source
from beam_io.values import digest

FORMAT = "v1"
VERSION = 2
"""The version of entry.json. Version 1 does not name its data, which is then `data`."""
_DATA = r"data(-[0-9a-f]+)?"


def cached(source: Source, cache: Location) -> Source:
    """Returns a source for the same bytes in the cache, which it fills first if need be."""
    if not source.remote:
        return source
    # The name hides parts of the query, any of which might be what selects the file.
    name, query = fixed_name(source.location.address), source.location.url.partition("?")[2]
    # Without a version, only the job that fetched a copy can trust it.
    version = source.pin.version or source.pin.nonce
    place = cache / FORMAT / digest(name, query, version, source.pin.size)
    return _find(source, place) or _fill(source, place)


def is_entry(path: str, names: Iterable[str]) -> bool:
    """Says whether a folder that holds these names is one of a cache's entries."""
    ours = (re.fullmatch(rf"{_DATA}|entry\.json|.*\.tmp", name) for name in names)
    return bool(re.search(rf"/{FORMAT}/[0-9a-f]{{32}}/?$", path)) and all(ours)


def _find(source: Source, place: Location) -> Source | None:
    """Returns the cached source, or None if the entry is absent or damaged."""

    def find() -> Source | None:
        entry = json.loads(open_folder(place).get("entry.json") or b"")
        if not re.fullmatch(_DATA, name := "data" if entry["version"] == 1 else entry["data"]):
            return None
        found = replace(
            source,
            location=place / name,
            pin=(place / name).pin(),
            origin=replace(source.origin, max_concurrency=None),
            seen=((0, entry["size"], entry["xxh3"]),),
        )
        return found if copies.is_sound(found) else None

    try:
        return faults.unless_missing(find)
    except (ValueError, KeyError, SourceChanged):
        return None


def _fill(source: Source, place: Location) -> Source:
    """Uploads the source and writes its entry. If workers race, they all use the first entry."""
    folder, name = open_folder(place), f"data-{uuid.uuid4().hex}"
    data = place / name
    with copies.staged(source) as copy:
        # Another worker may have filled it during the download.
        if found := _find(source, place):
            return found
        faults.with_retries(data, lambda: data.backend.upload(copy.path))
        facts = {"source": source.name, "data": name, "size": copy.size, "xxh3": copy.digest}
    entry = json.dumps({"version": VERSION, **facts}).encode()
    folder.create("entry.json", entry)
    # The first entry stands, unless it is damaged.
    if not (found := _find(source, place)):
        folder.put("entry.json", entry)
        found = _find(source, place)
    elif found.location != data:
        folder.delete(name)
    if found is None:
        raise Fault.at(data, "unusable", "the cache did not keep what was written to it")
    copies.release(source)
    return found
