"""Saves the recipe of an unfinished job, so that a resume can say what has changed since.

The file is JSON Lines under gzip: one line for the recipe without its sources, and one for each
source. As one document, a million sources would take a sixth of the planner's memory.
"""

import gzip
import io
import itertools
import json
import zlib

import msgspec

from beam_io.manifest import migration
from beam_io.manifest.schema import Recipe, as_json
from beam_io.storage.folder import Folder
from beam_io.targets.zarr.claim import WORK, ClaimedFolder

VERSION = 4
KEY = f"{WORK}/job.jsonl.gz"


def write(claimed: ClaimedFolder, recipe: Recipe) -> None:
    """Saves the recipe. Every try writes the same bytes, since each may read back another's."""
    head = as_json(msgspec.structs.replace(recipe, sources=[])) | {"version": VERSION}
    lines, buffer = itertools.chain([head], map(as_json, recipe.sources)), io.BytesIO()
    with io.TextIOWrapper(gzip.GzipFile(None, "wb", 1, buffer, mtime=0), "ascii") as file:
        file.writelines(f"{json.dumps(line)}\n" for line in lines)
    claimed.publish(KEY, buffer.getvalue())


def read(folder: Folder) -> Recipe | None:
    """Reads the recipe, or returns None if it is lost or damaged."""
    try:
        if (data := folder.get(KEY)) is None:
            saved = migration.first_job_record(lambda name: folder.get(f"{WORK}/{name}"))
        else:
            head, *sources = map(json.loads, gzip.decompress(data).splitlines())
            saved = head | {"sources": sources}
        current = saved["version"] == VERSION
        return msgspec.convert(saved if current else migration.recipe(saved), Recipe)
    except (ValueError, KeyError, TypeError, EOFError, gzip.BadGzipFile, zlib.error):
        return None
