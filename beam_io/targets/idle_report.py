"""The file in which a job that had nothing to commit leaves its result.

A command that waits for a job on a cluster takes the result from the manifest. Where the job
changed nothing, only this file shows that it ran at all.
"""

import json
from dataclasses import asdict, dataclass

import msgspec

from beam_io.engine.target import WriteResult
from beam_io.storage.checks import PROBE_PREFIX
from beam_io.storage.folder import open_folder
from beam_io.storage.location import Location


@dataclass(frozen=True)
class IdleReport:
    """The report file in a target's folder for one waiting command."""

    folder: Location
    watcher: str
    """The name of the command that waits."""

    def leave(self, result: WriteResult) -> None:
        data = json.dumps(asdict(result)).encode()
        open_folder(self.folder).create(PROBE_PREFIX + self.watcher, data)

    def take(self) -> WriteResult | None:
        """Reads the result and removes the file. It gives None if no job has left one."""
        folder, key = open_folder(self.folder), PROBE_PREFIX + self.watcher
        if (data := folder.get(key)) is None:
            return None
        folder.delete(key)
        return msgspec.convert(json.loads(data), WriteResult)
