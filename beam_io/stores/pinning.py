"""Pins a store to a version, and opens that version again on any worker."""

import collections
import importlib.util
import re
import threading
import uuid
from dataclasses import replace

from beam_io.errors import DamagedStore, InvalidArgument, UnreadableFile
from beam_io.storage.backend import Pin
from beam_io.storage.bad_files import UNREADABLE, BadFile
from beam_io.storage.faults import Fault
from beam_io.storage.location import Location
from beam_io.storage.source import Source
from beam_io.stores.checksums import Checksums
from beam_io.stores.listing import Listed
from beam_io.stores.objects import Objects, Unlisted, changed
from beam_io.stores.store import Store
from beam_io.targets.repository_files import BEGUN, ROOTS
from beam_io.targets.zarr.claim import ROOT_KEYS

_UNDECODABLE = re.compile(
    "icechunk header|magic|flatbuffer|deserializ|decompress|incomplete frame|src size",
    re.IGNORECASE,
)
"""The words in which Icechunk says that one of its own files is not sound."""
_MOST_OPEN = 64
_open: collections.OrderedDict[tuple[Location, Pin], Store] = collections.OrderedDict()
_open_lock = threading.Lock()


def pin(source: Source) -> Source | BadFile:
    """Gives a store that has been recognised its version, or says what prevents that.

    The version is a snapshot's id, the digest of a listing, or where there is no listing the digest
    of the metadata with the server's time.
    """
    try:
        store = _open_now(source)
    except (Fault, *UNREADABLE) as error:
        return BadFile.of(error, source.location, source.name)
    objects, is_ours = store.objects, store.checksums is not None
    version = vouched = objects.version
    if isinstance(objects, Unlisted):
        # Only a manifest vouches for chunks that cannot be listed.
        vouched = f"manifest {store.outline()}" if is_ours else ""
        objects.pinned_at = None if is_ours else objects.server_time(ROOT_KEYS)
        version = f"metadata {store.outline()} {objects.pinned_at or ''}".strip()
    found = Pin(objects.size, version, nonce="" if vouched else uuid.uuid4().hex)
    origin = replace(
        source.origin,
        version=vouched,
        size=objects.size,
        verified_by="crc32c" if is_ours else "nothing" if objects.size is None else "size",
        stamp=objects.stamp,
        is_store=True,
    )
    _remember(source := replace(source, pin=found, origin=origin), store)
    return source


def open_store(source: Source) -> Store:
    """Opens the pinned version of a store. A process keeps the last few open."""
    with _open_lock:
        store = _open.get((source.location, source.pin))
    _remember(source, store := store or _open_again(source))
    return store


def _remember(source: Source, store: Store) -> None:
    with _open_lock:
        _open[source.location, source.pin] = store
        _open.move_to_end((source.location, source.pin))
        if len(_open) > _MOST_OPEN:
            _open.popitem(last=False)


def _open_now(source: Source) -> Store:
    """Opens the store as it is now, in the way that tells most about later changes."""
    location = source.location
    unlisted = Unlisted(location, None)
    if not any(map(unlisted.has, ROOT_KEYS)) and any(map(unlisted.has, (*ROOTS.values(), BEGUN))):
        return _open_repository(source, None)
    try:
        listed = None if location.backend.is_web else Listed.now(location)
    except Fault as fault:
        if fault.kind != "forbidden" or not location.remote:
            raise
        listed = None
    return _store(source, listed if listed and listed.version else unlisted)


def _open_again(source: Source) -> Store:
    location, (kind, token, *time) = source.location, source.pin.version.split()
    if kind == "snapshot":
        return _open_repository(source, token)
    try:
        if kind == "listing":
            return _store(source, Listed.again(source))
        store = _store(source, Unlisted(location, int(time[0]) if time else None))
    except (Fault, UnreadableFile, DamagedStore) as error:
        if isinstance(error, Fault) and error.kind != "missing":
            raise
        raise changed(location, "this worker cannot see it, or it no longer opens") from None
    if store.outline() != token:
        raise changed(location, "its metadata is new")
    return store


def _store(source: Source, objects: Objects) -> Store:
    return Store(objects, capped=source.remote and source.origin.max_concurrency is not None)


def _open_repository(source: Source, snapshot: str | None) -> Store:
    location = source.location
    if importlib.util.find_spec("icechunk") is None:
        raise InvalidArgument(
            f"{location.name} is an Icechunk repository, which needs the icechunk package.\n"
            'Run: pip install "beam-io[icechunk]"'
        )
    if location.remote and not location.backend.is_bucket:
        raise InvalidArgument(
            f"{location.name} is an Icechunk repository, which is read only from a path, gs:// or "
            "s3://.\nGive its address in one of those forms, or copy it to a disk."
        )
    from beam_io.stores.repository import InSnapshot

    try:
        store = _store(source, objects := InSnapshot(location, snapshot))
    except Fault as fault:
        if fault.kind != "unusable" or not _UNDECODABLE.search(fault.detail):
            raise
        raise UnreadableFile(
            f"{location.name} is a damaged Icechunk repository ({fault.detail}).\n"
            "Restore the repository, or take it off the list."
        ) from None
    if (manifest := objects.manifest()) is not None:
        store.checksums = Checksums(location.name, manifest)
    return store
