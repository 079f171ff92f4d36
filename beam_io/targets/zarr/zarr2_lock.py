"""Keeps readers out of a Zarr 2 store while a commit replaces objects that they would read.

A Zarr 2 chunk has only one possible key, so it cannot change in one step with the metadata.
"""

import json

from beam_io.errors import TargetConflict
from beam_io.storage.folder import Folder

KEY = ".zgroup"
OPEN = json.dumps({"zarr_format": 2}).encode()
CLOSED = json.dumps({"zarr_format": "closed until beam_io has finished an append"}).encode()
"""The root of a closed store.

Zarr refuses it and quotes the reason, while beam_io still sees a store that it must keep.
"""


def is_closed(folder: Folder) -> bool:
    return folder.get(KEY) == CLOSED


def check_open(folder: Folder) -> None:
    if is_closed(folder):
        raise TargetConflict(
            f"{folder.location.name} does not open, since an append is in its commit or has "
            "stopped there.\nIf it has stopped, run that append again. Nothing is lost."
        )
