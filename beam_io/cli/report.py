"""beam-io report: write the page about a store."""

import importlib.util
import os
import re
from collections.abc import Mapping
from pathlib import Path

from beam_io.engine.layout import safe_name
from beam_io.errors import InvalidArgument, StorageCheckFailed
from beam_io.storage.location import Location
from beam_io.text import KiB

INSTALL = 'pip install "beam-io[report]"'


def is_installed() -> bool:
    return all(map(importlib.util.find_spec, ("jinja2", "matplotlib")))


def write_report(
    store: str, output: str | None, options: Mapping[str, object] | None = None
) -> tuple[Path, list[str]]:
    """Writes the page, and returns its path and the warnings in it."""
    if not is_installed():
        raise InvalidArgument(f"A report needs Jinja2 and matplotlib.\nRun: {INSTALL}")
    from beam_io.report.page import render

    location = Location.of(store, options)
    path = _checked(output or _default_name(location), location)
    # A store on a disk needs no options, so they are meant for the files that it names.
    page, warnings = render(location, None if location.remote else options)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(page)
    except OSError as error:
        raise StorageCheckFailed(
            f"{path} cannot be written: {error.strerror}.\nGive another file with --output."
        ) from None
    return path, warnings


def _default_name(store: Location) -> str:
    name = store.name.partition("?")[0].rstrip("/").rpartition("/")[2]
    return safe_name(re.sub(r"\.(zarr|icechunk|json|parq|parquet)$", "", name) + ".report.html")


def _checked(output: str, store: Location) -> Path:
    """The path for the page, unless writing there could harm the store or another file."""
    if "://" in output:
        raise InvalidArgument("--output is a file on this machine. Give a path, not a URL.")
    path = Path(output).expanduser().absolute()
    if not store.remote and Path(os.path.realpath(path)).is_relative_to(Path(store.url).resolve()):
        raise InvalidArgument(f"{path} is part of the store. Give --output a file outside it.")
    if not _may_overwrite(path):
        raise InvalidArgument(
            f"{path} exists, and is no report of beam_io's.\n"
            "It is never overwritten. Give another file with --output."
        )
    return path


def _may_overwrite(path: Path) -> bool:
    """Whether the path is an earlier report, or holds nothing, like an empty file or a pipe."""
    try:
        if not path.is_file():
            return True
        with path.open("rb") as file:
            head = file.read(16 * KiB)
    except OSError:
        return False
    return not head or b" beam_io report</title>" in head
