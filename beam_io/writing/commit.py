"""The commit: compare the receipts with the plan and the store, then publish."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace

from beam_io import events
from beam_io.errors import BeamIOError, DamagedStore
from beam_io.storage import meter, staging
from beam_io.storage.folder import Folder, each, open_folder
from beam_io.text import count, listed
from beam_io.writing import claim, manifest, metadata, receipts
from beam_io.writing.claim import ClaimedTarget
from beam_io.writing.codec import checksum
from beam_io.writing.job import SWAP, Job
from beam_io.writing.manifest import Manifest, Published, Seal, source_record
from beam_io.writing.receipts import Receipt
from beam_io.writing.result import WriteResult


def commit(job: Job, handed_in: Iterable[Receipt]) -> WriteResult:
    """Safe to run twice."""
    objects: dict[str, Seal] = {}
    downloaded, written, chunks = meter.take("result"), 0, 0
    for receipt in handed_in:
        objects |= receipt.objects
        downloaded += receipt.downloaded
        written += receipt.written
        chunks += receipt.chunks
    location = job.destination.location
    result = WriteResult(
        location.name, len(job.plan.layout.inputs), downloaded, written, chunks, job.notes
    )

    if not job.destination.dry_run:
        folder = open_folder(location)
        stored = Published.open(folder)
        if not job.idle and (
            stored is None or stored.manifest.job != job.id or not _is_whole(folder, job)
        ):
            _publish(job, stored if job.base else None, objects, result)
        _clean_up(job, folder)
    else:
        with contextlib.suppress(BeamIOError):
            job.scratch.remove_spill()
    staging.clear_temporary()
    events.emit("result", result)
    return result


def _is_whole(folder: Folder, job: Job) -> bool:
    """A Zarr 2 root is two objects, and an earlier try may have written only the first."""
    return job.codec.zarr_format == 3 or folder.get(".zgroup") is not None


def _publish(
    job: Job, base: Published | None, objects: dict[str, Seal], result: WriteResult
) -> None:
    target = ClaimedTarget(job.destination.location, job.id)
    target.check()
    _check_objects(job, target.folder, objects)

    layout = job.plan.layout
    arrays = (base.arrays if base else {}) | {array.path: array for array in layout.arrays}
    seals = (base.manifest.objects if base else {}) | {
        k.removesuffix(SWAP): s for k, s in objects.items()
    }
    if base is not None:
        for path, old in base.arrays.items():
            if old.separator != arrays[path].separator:
                del seals[job.codec.key(old, (0,))]
    record = Manifest(
        job.format,
        job.codec,
        base.manifest.home if base else min(arrays, default=""),
        job.id,
        job.fingerprint,
        base.manifest.options if base else job.settings,
        (base.manifest.sources if base else [])
        + [source_record(source) for source in layout.inputs],
        arrays,
        seals,
        layout.state,
        result,
    )
    members, root = metadata.documents(
        job.codec, (base.groups if base else {}) | dict(layout.groups), arrays.values()
    )
    members[record.key(manifest.NEXT if base else manifest.NAME)] = record.to_bytes()
    for key in (key for key in objects if key.endswith(SWAP)):
        live = key.removesuffix(SWAP)
        # An earlier try may have swapped it already, and then its backup is the one to keep.
        data = target.folder.get(live) or b""
        if base is not None and (len(data), checksum(data)) == base.manifest.objects[live]:
            target.write(live + manifest.BACKUP, data)
        members[live] = target.folder.get(key) or b""

    def write(item: tuple[str, bytes]) -> None:
        target.write(*item)
        target.confirm(*item)

    earlier = (
        dict(zip(members, each(target.folder, target.folder.get, members), strict=True))
        if base
        else {}
    )
    try:
        each(target.folder, write, members.items())
        target.check()
        for item in root.items():
            write(item)
    except BeamIOError:
        _roll_back(job, target, earlier)
        raise


def _check_objects(job: Job, folder: Folder, objects: dict[str, Seal]) -> None:
    """Zarr reads a lost chunk as fill, so only the plan can say that the store is complete."""
    entries = folder.entries()
    planned = [
        key for late in (False, True) for task in job.plan.tasks(late) for key in job.keys(task)
    ]
    if lost := [
        k for k in planned if k not in objects or not receipts.matches(entries.get(k), objects[k])
    ]:
        raise DamagedStore(
            f"{count(len(lost), 'object')} of {folder.location.name} did not arrive as written: "
            f"{listed(lost, 10)}.\nNothing was published. Check the storage, and run the job "
            f'again with if_exists="{"append" if job.base else "resume"}".'
        )


def _roll_back(job: Job, target: ClaimedTarget, earlier: dict[str, bytes | None]) -> None:
    """After a failed append, also readers that ignore the root's summary see the old store."""
    with contextlib.suppress(BeamIOError):
        stored = Published.open(target.folder) if earlier else None
        if stored is not None and stored.manifest.job == job.base:
            for key, data in earlier.items():
                if data is not None:
                    target.write(key, data)


def _clean_up(job: Job, folder: Folder) -> None:
    """Remove the traces of the job that committed the store, but not those of one under way."""
    stored, found = Published.open(folder), claim.read(folder)
    if stored is None or (found is not None and found.job != stored.manifest.job):
        return
    stored.settle()
    for task in replace(job, done=frozenset()).pending(late=True):
        for key in (key for key in job.keys(task) if key.endswith(SWAP)):
            folder.delete(key)
            folder.delete(key.removesuffix(SWAP) + manifest.BACKUP)
    if job.uses_scratch:
        job.scratch.remove()
    else:
        # An earlier job may have left some, but this one was promised no access to the place.
        with contextlib.suppress(BeamIOError):
            job.scratch.remove()
    for name in sorted(folder.names(claim.WORK), key=lambda name: claim.KEY.endswith(name)):
        folder.delete_tree(f"{claim.WORK}/{name}")
    folder.delete_tree(claim.WORK)
