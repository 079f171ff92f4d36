"""Putting a new store in the place of an old one.

The new store is first written whole inside `.beam_io/`, with its root last. From then on every
step here can be taken again, so a later job can finish what a killed one began.
"""

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from beam_io.errors import BeamIOError, DamagedStore, StorageCheckFailed
from beam_io.storage import atomic_swap, checks, durability
from beam_io.storage.folder import Folder, each, open_folder
from beam_io.storage.location import Location
from beam_io.targets.stored import Published
from beam_io.targets.zarr import claim, fence, inventory
from beam_io.targets.zarr.claim import ROOT_KEYS, ClaimedFolder
from beam_io.targets.zarr.inventory import Inventory

_LEAVING, _LEFT = f"{claim.WORK}/leaving", f"{claim.WORK}/left"
"""On a disk, the old store's entries move to the first, which then becomes the second."""


def is_whole(location: Location, prefix: str) -> bool:
    return claim.holds_store(open_folder(location / prefix))


def new_stores(folder: Folder) -> list[str]:
    """The prefixes under which jobs have written stores that were to replace the target's."""
    entries = (f"{claim.WORK}/{name}/" for name in sorted(folder.names(claim.WORK)))
    return [prefix for prefix in entries if prefix.startswith(claim.NEXT)]


def root_keys(folder: Folder, prefix: str) -> list[str]:
    """In the order of deleting. They go first, so that a store with a root is always whole."""
    names = folder.names(prefix)
    return [prefix + key for key in reversed(ROOT_KEYS) if key in names]


def swap(claimed: ClaimedFolder, prefix: str) -> None:
    """Makes the store under `prefix` the target's own."""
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
    """Deletes the folder that a swap on a disk has moved the old store to."""
    if location.remote:
        return
    target = Path(location.url).resolve()
    beside, left = _sibling_folder(target), target / _LEFT
    for old, listed_in in ((beside, beside), (left, target)):
        # Renaming it first keeps it from being exchanged, or taken for whole when half deleted.
        shutil.rmtree(doomed := f"{old}-old", ignore_errors=True)
        if old.is_dir():
            _return_other_files(
                old, target, Inventory.recorded(open_folder(Location.of(listed_in)))
            )
            with contextlib.suppress(OSError):
                shutil.rmtree(old.rename(doomed), ignore_errors=True)


def _return_other_files(old: Path, target: Path, store: Inventory) -> None:
    """Moves back the files that came after the last check, and so left with the old store."""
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
    return target.parent / f".{target.name}.beam_io"


def _swap_atomically(claimed: ClaimedFolder, target: Path, new: Path) -> bool:
    """Swaps the two folders in one step. False where the system cannot, or it would do harm."""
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
    """One rename for each entry at the top of either store. No data is copied."""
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
    return sorted(names, key=lambda name: ROOT_KEYS.index(name) if name in ROOT_KEYS else -1)


def _move(names: Iterable[str], source: Path, destination: Path) -> None:
    for name in names:
        (source / name).rename(destination / name)


def _swap_by_copying(claimed: ClaimedFolder, prefix: str, old: Inventory) -> None:
    """A bucket cannot rename, so the objects are copied on the server while there is no root."""
    folder = claimed.folder
    new = {key.removeprefix(prefix): entry for key, entry in folder.scan(prefix)}
    root = {key: folder.get(prefix + key) or b"" for key in ROOT_KEYS if new.pop(key, None)}
    stored = Published.open(open_folder(folder.location / prefix))
    # The root is deleted first, so while it is there the listing was complete.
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
    """From here on the old store does not open."""
    folder = guarded.folder
    if fence.has_preconditions(folder):
        # The root is overwritten, since some services would carry out a late deletion of it.
        for key in root_keys(folder, ""):
            if not fence.is_placeholder(folder.get(key)):
                guarded.put(key, fence.placeholder())
        return
    # Here a new file's name could clash with an old folder's, so the whole store goes first.
    guarded.delete(root_keys(folder, ""))
    guarded.delete(old.own_keys(folder))
    each(folder, folder.prune, inventory.contents(folder))


def _incomplete(folder: Folder, what: str) -> DamagedStore:
    return DamagedStore(
        f"The new store was not copied whole to {folder.location.name}: {what} is lost or altered."
        '\nCheck the storage, and run the job again with if_exists="resume".'
    )
