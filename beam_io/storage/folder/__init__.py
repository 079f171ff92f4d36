"""A folder of objects, on a disk or in a bucket, in which every write is whole or absent."""

from beam_io.storage.backend import Entry
from beam_io.storage.folder.disk import DiskFolder
from beam_io.storage.folder.interception import intercepting
from beam_io.storage.folder.protocol import Folder, Objects, each
from beam_io.storage.folder.remote import RemoteFolder
from beam_io.storage.location import Location

__all__ = ["Entry", "Folder", "Objects", "each", "intercepting", "open_folder"]


def open_folder(
    location: Location, temporary_folder: str | None = None, durable: bool = False
) -> Folder:
    """Opens the folder at a location, which need not exist yet.

    On a disk, files are written in `temporary_folder` and then moved, so removing that folder
    stops further writes. With `durable`, each write outlasts a power cut once it returns.
    """
    if location.remote:
        return RemoteFolder(location)
    return DiskFolder(location, temporary_folder, durable)
