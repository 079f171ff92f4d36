"""A cache that every worker can reach, so that the origin is fetched only once.

A version of a file is kept as `v1/KEY/data`. `v1/KEY/entry.json` is written after it, and gives
its size and digest.
"""

import json
import os
import shutil
import uuid
from dataclasses import replace

from beam_io.errors import SourceChanged
from beam_io.planning.values import digest
from beam_io.storage import copies, faults, origins
from beam_io.storage.faults import Fault
from beam_io.storage.folder import open_folder
from beam_io.storage.location import Location
from beam_io.storage.source import Source

FORMAT = "v1"


def cached(source: Source, cache: Location) -> Source:
    """The same bytes as a source in the cache, which is filled first if need be."""
    if not source.remote:
        return source
    # The name hides parts of the query, any of which might be what selects the file.
    query = source.location.url.partition("?")[2]
    place = cache / FORMAT / digest(source.name, query, source.pin.version, source.pin.size)
    return _find(source, place) or _fill(source, place)


def _find(source: Source, place: Location) -> Source | None:
    try:
        entry = json.loads(open_folder(place).get("entry.json") or b"")
        pin = faults.retrying(lambda: origins.stat(place / "data"))
        found = replace(
            source,
            location=place / "data",
            pin=pin,
            origin=replace(source.origin, max_concurrency=None),
            seen=((0, entry["size"], entry["xxh3"]),),
        )
        return found if copies.is_sound(found) else None
    except (ValueError, KeyError, SourceChanged):
        return None
    except Fault as fault:
        if fault.kind != faults.MISSING:
            raise
        return None


def _fill(source: Source, place: Location) -> Source:
    data = place / "data"
    with copies.staged(source) as copy:
        # Another worker may have filled it meanwhile, and rewriting it would break its pin.
        if found := _find(source, place):
            return found
        faults.persist(data, lambda: _upload(copy.path, data))
        entry = {"version": 1, "source": source.name, "size": copy.size, "xxh3": copy.digest}
    open_folder(place).put("entry.json", json.dumps(entry).encode())
    if found := _find(source, place):
        copies.discard(source)
        return found
    raise Fault(faults.UNUSABLE, data.name, "the cache did not keep what was written to it")


def _upload(path: str, data: Location) -> None:
    if data.kind == "local":
        os.makedirs(os.path.dirname(data.url), exist_ok=True)
        os.replace(shutil.copyfile(path, f"{data.url}.{uuid.uuid4().hex}.tmp"), data.url)
        return
    fs, key = data.open()
    if data.kind == "other":
        fs.makedirs(key.rpartition("/")[0], exist_ok=True)
    fs.put_file(path, key)
