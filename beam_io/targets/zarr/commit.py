"""Commits a plain Zarr store: checks that every chunk arrived, and then writes the metadata.

The root metadata comes last, since readers open a store only once that exists.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping

from beam_io import events
from beam_io.engine.target import Checksum, Proposal, WriteResult
from beam_io.errors import BeamIOError
from beam_io.manifest.schema import to_bytes
from beam_io.storage.folder import Folder, each, open_folder
from beam_io.storage.location import Location
from beam_io.targets import metadata
from beam_io.targets.chunk_writer import KeyOf, check_complete
from beam_io.targets.codec import Codec, checksum
from beam_io.targets.decision import overtaken
from beam_io.targets.recording import all_arrays, manifest_of
from beam_io.targets.stored import BACKUP, NEXT, Published, manifest_key
from beam_io.targets.zarr import claim, fence, swap, zarr2_lock
from beam_io.targets.zarr.claim import Claim, ClaimedFolder
from beam_io.targets.zarr.fence import Fence
from beam_io.targets.zarr.rewritten import WAITING


def present(folder: Folder, prefix: str, objects: Mapping[str, Checksum]) -> Iterator[str]:
    """Yields the keys among `objects` that a listing shows with the size that was written.

    The checksum is compared too, where the listing has one.
    """
    for key, entry in folder.scan(prefix):
        size, crc32c = objects.get(key, (None, None))
        if entry.size == size and entry.crc32c in (None, crc32c):
            yield key


def publish(location: Location, job: str, prefix: str, complete: Callable[[], None]) -> None:
    """Makes the job's store visible at the target, unless an earlier try has done so.

    `complete` writes the metadata under `prefix`. If there is a prefix, the store then takes the
    old one's place. A bucket has no lock, so other tries may run at the same time, and an error is
    ignored if one of them has published the store.
    """
    claimed = ClaimedFolder(location, job)

    def is_published() -> bool:
        fence.stop_earlier_changes(claimed.folder)
        return claim.has_published(location, job)

    def attempt() -> None:
        try:
            claimed.check()
            if not (prefix and swap.is_whole(location, prefix)):
                complete()
            if prefix:
                swap.swap(claimed, prefix)
        except BeamIOError:
            if not (location.remote and is_published()):
                raise

    if not is_published():
        attempt()
        if prefix and location.remote and not is_published():
            # A slower try mistook the new root for the old store's, and overwrote it.
            attempt()


def complete(
    location: Location,
    prefix: str,
    codec: Codec,
    key_of: KeyOf,
    proposal: Proposal,
    objects: dict[str, Checksum],
    result: WriteResult,
) -> None:
    """Writes the manifest and metadata for the chunks under `prefix`, if all of them are there."""
    claimed = ClaimedFolder(location, proposal.job)
    _check_objects(claimed.folder, prefix, key_of, proposal, objects)
    _write_metadata(claimed, prefix, codec, proposal, objects, result)


def _write_metadata(
    claimed: ClaimedFolder,
    prefix: str,
    codec: Codec,
    proposal: Proposal,
    objects: dict[str, Checksum],
    result: WriteResult,
) -> None:
    """Writes the manifest and each array's metadata, and then the root, which commits the store.

    An append leaves the old store readable until then. Its manifest goes under a second name, and
    counts only once the root's shapes match it. Zarr 2 chunks that it must overwrite are backed up
    first, and the store is closed to readers while they change. On a disk, a failure restores what
    was overwritten.
    """
    folder = claimed.folder
    base = Published.open(folder) if proposal.base else None
    if proposal.base and (base is None or base.version != proposal.base):
        raise overtaken(folder.location.name)
    final = {
        key.removeprefix(prefix).removesuffix(WAITING): found for key, found in objects.items()
    }
    manifest = to_bytes(
        manifest_of(proposal, codec, final, result, base.manifest if base else None)
    )
    groups = {**(base.groups if base else {}), **proposal.layout.groups}
    arrays = all_arrays(proposal.layout, base)
    members, root = metadata.documents(codec, groups, arrays.values())
    if base is None:
        members[manifest_key(min(arrays, default=""))] = manifest
    elif any(arrays[path].shape != array.shape for path, array in base.arrays.items()):
        members[manifest_key(base.home, NEXT)] = manifest
    else:
        # With no shape changed it matches the old root too, so it is the commit and comes last.
        root[manifest_key(base.home)] = manifest
    if base is not None and zarr2_lock.is_closed(folder):
        # This commit opens the store that a failed append closed, so its chunks are restored.
        members |= _backed_up_chunks(base)
    durable = ClaimedFolder(folder.location, proposal.job, durable=True)
    for key in (swapped := [key for key in objects if key.endswith(WAITING)]):
        live = key.removesuffix(WAITING)
        # An earlier try may have swapped it already, and then its backup is the one to keep.
        data = folder.get(live) or b""
        if base is not None and checksum(data) == base.manifest.objects[live]:
            durable.write(live + BACKUP, data)
        members[live] = folder.get(key) or b""
        if checksum(members[live]) != objects[key]:
            raise fence.not_kept(folder, key)

    # Without a lock, rolling back could undo the work of another try that goes on to publish.
    undoable = base is not None and not folder.location.remote
    earlier = {key: folder.get(key) for key in members if undoable}
    try:
        if swapped:
            # The lock is rolled back last, so the store opens only once the rest is restored.
            earlier |= {zarr2_lock.KEY: folder.get(zarr2_lock.KEY)} if undoable else {}
            durable.before_publishing(proposal.job).put(zarr2_lock.KEY, zarr2_lock.CLOSED)
        each(folder, lambda key: claimed.publish(prefix + key, members[key]), members)
        # The claim and the job's record were flushed as they were written, and the receipts are
        # about to be deleted.
        open_folder(folder.location / prefix if prefix else folder.location).sync(claim.WORK)
        claimed.check()
        for key, data in root.items():
            durable.publish(prefix + key, data)
    except BeamIOError:
        _roll_back(claimed, proposal.base, earlier)
        raise


def _backed_up_chunks(stored: Published) -> Iterator[tuple[str, bytes]]:
    """Yields the key and the committed bytes of each chunk that a failed append has backed up."""
    for key, _ in stored.objects.scan():
        if key.endswith(BACKUP):
            live, data = key.removesuffix(BACKUP), stored.objects.get(key) or b""
            if checksum(data) == stored.manifest.objects.get(live):
                yield live, data


def _check_objects(
    folder: Folder, prefix: str, key_of: KeyOf, proposal: Proposal, objects: dict[str, Checksum]
) -> None:
    """Raises unless a listing shows every chunk of the layout as its receipt describes it."""
    found = events.tracked("Committing", present(folder, prefix, objects), len(objects))
    there = {key.removeprefix(prefix) for key in found}
    check_complete(folder.location, proposal, lambda *at: key_of(*at).removeprefix(prefix), there)


def _roll_back(claimed: ClaimedFolder, base: str | None, earlier: dict[str, bytes | None]) -> None:
    """Restores the files that a failed append overwrote, unless the append did commit.

    Otherwise a reader that ignores consolidated metadata would see some arrays at their new length.
    Errors are dropped, so that the caller reports the first one.
    """
    with contextlib.suppress(BeamIOError):
        stored = Published.open(claimed.folder) if earlier else None
        if stored is not None and stored.version == base:
            for key, data in earlier.items():
                if data is not None:
                    claimed.write(key, data)


def settle(guarded: Fence, stored: Published) -> None:
    """Moves an append's manifest to the final name, or discards it if the append never committed.

    `stored.manifest` is the one that matches the root, so both cases take the same two steps.
    """
    if guarded.folder.get(pending := manifest_key(stored.home, NEXT)) is not None:
        guarded.put(manifest_key(stored.home), to_bytes(stored.manifest))
        guarded.delete_unique(pending)


def clean_up(location: Location, swapped: Iterable[str] = ()) -> bool:
    """Removes the working files of the job that committed the store, and says whether it could.

    It returns False if the claim is that of a job that has not committed. `swapped` names the Zarr
    2 chunks whose waiting copies and backups are to go.
    """
    folder = open_folder(location, durable=True)
    fence.stop_earlier_changes(folder)
    found = claim.read(folder)
    if found is not None and not claim.has_published(location, found.job):
        return False
    try:
        swap.remove_leftover(location)
        if found is not None and (stored := Published.open(folder)) is not None:
            guarded = claim.while_it_is(folder, found)
            settle(guarded, stored)
            if zarr2_lock.is_closed(folder):
                guarded.put(zarr2_lock.KEY, zarr2_lock.OPEN)
            for key in swapped:
                guarded.delete([key + WAITING, key + BACKUP])
        release(folder, found)
    except BeamIOError:
        if claim.read(folder) == found:
            raise
        return claim.read(folder) is None  # Another try has done it, or another job has begun.
    return True


def release(folder: Folder, held: Claim | None) -> None:
    """Empties `.beam_io/` and gives up the claim.

    The claim goes last, so that a later job finishes the cleaning if this one is killed. Stores
    that were built aside lose their roots first, so that a half-deleted one is never taken for
    complete.
    """
    guarded = claim.while_it_is(folder, held)
    for prefix in swap.new_stores(folder):
        guarded.delete(swap.root_keys(folder, prefix))
    guarded.clear_work(keep=claim.KEY.__eq__)
    if held is not None:
        claim.change(folder, held, None)
    folder.prune(claim.WORK)
