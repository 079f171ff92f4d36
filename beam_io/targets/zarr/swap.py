"""Puts a new store in the place of an old one, for `if_exists="replace"`.

The new store is first written completely inside `.beam_io/`, with its root last. On a disk the two
folders are then swapped atomically, or else their entries are moved one by one. Remote objects are
copied. Every step can be repeated, so a later job can finish what a killed one began.
"""

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from beam_io.errors import BeamIOError, DamagedStore, StorageCheckFailed
from beam_io.storage import atomic_swap, checks, durability
from beam_io.storage.folder import Folder, aside, each, open_folder
from beam_io.storage.location import Location
from beam_io.targets.stored import Published
from beam_io.targets.zarr import claim, fence, inventory
from beam_io.targets.zarr.claim import ROOT_KEYS, ClaimedFolder
from beam_io.targets.zarr.inventory import Inventory

_LEAVING, _LEFT = f"{claim.WORK}/leaving", f"{claim.WORK}/left"
"""The folder that receives the old store's entries on a disk, and its name once it has them all."""


def is_whole(location: Location, prefix: str) -> bool:
    """Says whether the store under `prefix` is complete, which its having a root proves."""
    return claim.holds_store(open_folder(location / prefix))


def new_stores(folder: Folder) -> list[str]:
    """Lists the prefixes under which jobs have built stores to replace the target's."""
    entries = (f"{claim.WORK}/{name}/" for name in sorted(folder.names(claim.WORK)))
    return [prefix for prefix in entries if prefix.startswith(claim.NEXT)]


def root_keys(folder: Folder, prefix: str) -> list[str]:
    """Lists the root metadata files under `prefix`, in the order in which to delete them.

    They are deleted before anything else, so that a store with a root is always complete.
    """
    names = folder.names(prefix)
    return [prefix + key for key in reversed(ROOT_KEYS) if key in names]


def swap(claimed: ClaimedFolder, prefix: str) -> None:
    """Replaces the target's store with the complete store under `prefix`.

    It refuses if files that are no part of the old store have appeared in the target, since they
    would be lost with it.
    """
    claimed.check()
    folder, location = claimed.folder, claimed.folder.location
    old = Inventory.found(folder)
    if claim.holds_store(folder):
        old.check_alone(folder, then='finish this job with if_exists="resume"')
        checks.check_copies(location)
    if old != Inventory.recorded(folder):
        # Once the old metadata is gone, only this says which files were the old store's.
        durable = fence.Fence(open_folder(location, durable=True), claimed.check)
        durable.put(*old.record(claimed.job))
    if location.remote:
        _swap_by_copying(claimed, prefix, old)
        return
    target = Path(location.url).resolve()
    try:
        if not _swap_atomically(claimed, target, target / prefix):
            _swap_by_moving(target, target / prefix)
    except OSError as error:
        claimed.check()
        raise StorageCheckFailed(
            f"The new store could not take the place of {location.name} ({error}).\n"
            'Mend that, and run the job again with if_exists="resume".'
        ) from None


def recover(location: Location) -> None:
    """Finishes a swap that was stopped after it had taken the old store's root away."""
    folder = open_folder(location)
    found = claim.read(folder)
    if found is None or claim.holds_store(folder):
        return
    for prefix in (prefix for prefix in new_stores(folder) if is_whole(location, prefix)):
        try:
            swap(ClaimedFolder(location, found.job), prefix)
        except BeamIOError:
            # Where there is no lock, that job may be alive, and have finished meanwhile.
            if not (location.remote and claim.holds_store(folder)):
                raise
        return


def remove_leftover(location: Location) -> None:
    """Deletes the old store that a swap on a disk has moved aside, but saves other files in it.

    It also deletes the small stores that other jobs have built for a target that was vacant.
    """
    if location.remote:
        return
    aside.remove_all(location)
    target = Path(location.url).resolve()
    beside, left = _sibling_folder(target), target / _LEFT
    for old, listed_in in ((beside, beside), (left, target)):
        # It is renamed before it is deleted, so that a stalled try cannot swap in a half-deleted
        # folder.
        shutil.rmtree(doomed := f"{old}-old", ignore_errors=True)
        if old.is_dir():
            _return_other_files(
                old, target, Inventory.recorded(open_folder(Location.of(listed_in)))
            )
            with contextlib.suppress(OSError):
                shutil.rmtree(old.rename(doomed), ignore_errors=True)


def _return_other_files(old: Path, target: Path, store: Inventory) -> None:
    """Moves the files in `old` that are no part of the old store back into the target.

    Someone may have added them between the last check and the swap, and a job must not delete them.
    A name that is taken gets a "~".
    """
    if not store:  # No swap has put the old store here.
        return
    folder = open_folder(Location.of(old))
    for key in [*filter(inventory.VOLUME.fullmatch, folder.names()), *store.other_keys(folder)]:
        home = target / key
        while os.path.lexists(home):
            home = home.with_name(f"{home.name}~")
        try:
            home.parent.mkdir(parents=True, exist_ok=True)
            (old / key).rename(home)
        except OSError as error:
            raise StorageCheckFailed(
                f"{old / key} is no part of a store, and could not be moved back to {target} "
                f'({error.strerror}).\nMove it away, and run the job again with if_exists="resume".'
            ) from None


def _sibling_folder(target: Path) -> Path:
    """Returns the hidden path beside the target through which an atomic swap passes both stores."""
    return target.parent / f".{target.name}.beam_io"


def _swap_atomically(claimed: ClaimedFolder, target: Path, new: Path) -> bool:
    """Swaps the new store with the target in one step, and says whether it did.

    It returns False if the system cannot, if the target's owner cannot be kept, or if the working
    directory is in the target and would be deleted with the old store. The caller then moves the
    entries one by one.
    """
    if (target / _LEAVING).exists() or (target / _LEFT).exists():
        return False  # An earlier try has begun to move the entries one by one.
    with contextlib.suppress(FileNotFoundError):
        if Path.cwd().is_relative_to(target):
            return False
    try:
        owner = target.stat()
        os.chown(new, owner.st_uid, owner.st_gid)
        shutil.copystat(target, new)
        # A folder cannot be exchanged with one inside it. This fails for a mount point.
        beside = new.rename(_sibling_folder(target))
    except OSError:
        return False
    # A job that took the target over may have begun to delete the new store before it moved.
    claimed.check()
    try:
        atomic_swap.swap_folders(beside, target)
    except OSError:
        beside.rename(new)
        return False
    durability.flush(target.parent)
    return True


def _swap_by_moving(target: Path, new: Path) -> None:
    """Moves the old store's top-level entries out of the target, and the new store's in.

    The old root leaves first and the new root arrives last, so a mixture of the two never opens. If
    an old entry cannot be moved, the others are put back. Once `_LEFT` exists, a repeated try knows
    that the target holds only new entries.
    """
    if not (target / _LEFT).exists():
        (leaving := target / _LEAVING).mkdir(exist_ok=True)
        old = [name for name in os.listdir(target) if not inventory.is_aside(name)]
        try:
            _move(reversed(_root_last(old)), target, leaving)
        except OSError:
            _move(_root_last(os.listdir(leaving)), leaving, target)
            raise
        leaving.rename(target / _LEFT)
    _move(_root_last(os.listdir(new)), new, target)
    durability.flush(target)


def _root_last(names: Iterable[str]) -> list[str]:
    """Sorts names so that the root metadata comes last, in the order of `ROOT_KEYS`."""
    return sorted(names, key=lambda name: ROOT_KEYS.index(name) if name in ROOT_KEYS else -1)


def _move(names: Iterable[str], source: Path, destination: Path) -> None:
    for name in names:
        (source / name).rename(destination / name)


def _swap_by_copying(claimed: ClaimedFolder, prefix: str, old: Inventory) -> None:
    """Copies the new store over the old one on the server, since a bucket cannot rename.

    It makes the old store unreadable, copies the objects, checks the copies against a listing,
    deletes the old store's remaining objects, and writes the new root last. So a mixture of the two
    never opens.
    """
    folder = claimed.folder
    new = {key.removeprefix(prefix): entry for key, entry in folder.scan(prefix)}
    root = {key: folder.get(prefix + key) or b"" for key in ROOT_KEYS if new.pop(key, None)}
    stored = Published.open(open_folder(folder.location / prefix))
    # A job that deletes the new store deletes its root first. If the root is still there, the
    # listing above was therefore complete.
    if stored is None or not is_whole(folder.location, prefix):
        claimed.check()
        raise _incomplete(folder, "its root")
    if lost := stored.manifest.objects.keys() - new.keys():
        raise _incomplete(folder, min(lost))
    _make_unreadable(claimed.before_publishing(stored.version), old)
    each(folder, lambda key: folder.copy(prefix + key, key), new, threads=64)
    missing, stale = set(new), []
    for key, entry in folder.scan():
        if entry == new.get(key):
            missing.remove(key)
        elif key not in new and key not in root and not inventory.is_aside(key.partition("/")[0]):
            stale += [key] if old.owns(key) else []
    if missing:
        raise _incomplete(folder, min(missing))
    claimed.fence.delete(stale)
    each(folder, folder.prune, {*inventory.contents(folder)} - {k.partition("/")[0] for k in new})
    claimed.check()
    for key, data in root.items():
        claimed.publish(key, data)


def _make_unreadable(guarded: fence.Fence, old: Inventory) -> None:
    """Takes the old store's root away, so that no reader opens it while its chunks change."""
    folder = guarded.folder
    if fence.has_preconditions(folder):
        # The root is overwritten, since some services would carry out a late deletion of it.
        for key in root_keys(folder, ""):
            if not fence.is_placeholder(folder.get(key)):
                guarded.put(key, fence.placeholder())
        return
    # This storage may have real folders, and a new file's name could clash with an old folder's. So
    # the whole old store goes first.
    guarded.delete(root_keys(folder, ""))
    guarded.delete(old.own_keys(folder))
    each(folder, folder.prune, inventory.contents(folder))


def _incomplete(folder: Folder, what: str) -> DamagedStore:
    return DamagedStore(
        f"The new store was not copied whole to {folder.location.name}: {what} is lost or altered."
        '\nCheck the storage, and run the job again with if_exists="resume".'
    )
