"""From what people name as sources (paths, globs, folders, lists) to the URLs of files."""

import codecs
import glob
import logging
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from beam_io.errors import InvalidArgument, StorageCheckFailed
from beam_io.storage import faults, origins
from beam_io.storage.location import Location
from beam_io.storage.secrets import DATA_SUFFIX
from beam_io.text import listed, natural

_NOT_DATA = re.compile(
    r"(^|/)(\.|__MACOSX/|readme|licen[cs]e|md5sums|sha\d*sums|thumbs\.db|desktop\.ini)"
    r"|\.zarr(\.scratch)?/"
    r"|\.(txt|md|rst|pdf|html?|xml|json|ya?ml|[ct]sv|log|md5|sha\d*|png|jpe?g|py|sh|ipynb|idx)$",
    re.IGNORECASE,
)


def absolute(pattern: Any) -> str:
    """The pattern as any process can read it, whatever its working folder."""
    if isinstance(pattern, str) and pattern.startswith("@"):
        return "@" + Location.of(pattern[1:]).url
    return Location.of(pattern).url


def list_files(patterns: Iterable[str], options: Mapping[str, Any] | None = None) -> list[str]:
    """The files that the patterns name. A plain name is passed on, for the checks to judge."""
    urls, barren = [], []
    for pattern in patterns:
        entries = read_list(pattern[1:], options) if pattern.startswith("@") else [pattern]
        for entry in entries:
            location = Location.of(entry, options)
            urls += (found := _expand(location))
            barren += [] if found else [location.name]
    if barren:
        raise StorageCheckFailed(
            f"No file matches {listed(barren, 20)}.\n"
            "Check the spelling. * stays within a folder, and ** also searches subfolders."
        )
    return urls


def read_list(url: str, options: Mapping[str, Any] | None = None) -> list[str]:
    """The entries of a text file with one source per line."""
    location = Location.of(url, options)
    pin = faults.retrying(lambda: origins.stat(location))
    data = faults.retrying(lambda: b"".join(origins.read(location, pin, None)))
    text = _decode(data)
    if "\0" in text:
        raise InvalidArgument(f"{location.name} is not a text file. Drop the @ to convert it.")
    entries = [entry for line in re.split(r"[\r\n]+", text) if (entry := _entry(line))]
    if not entries:
        raise StorageCheckFailed(f"{location.name} lists no source.\nPut one on each line.")
    return [_resolve(entry, location) for entry in entries]


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def _entry(line: str) -> str:
    line = line.strip().strip("\ufeff\u200b\x1a").strip()
    if line.startswith("#"):
        return ""
    if quoted := re.fullmatch(r"""(["'])(.*?)\1[\s,;]*(#.*)?""", line):
        return quoted[2]
    # A # starts a comment only after a file's name, since names may hold one too.
    name = re.sub(r"[\s,;]*(\s#.*)?$", "", line)
    return name if DATA_SUFFIX.search(name) or "://" in name else line


def _resolve(entry: str, listing: Location) -> str:
    """A relative path is tried in the working folder, and then beside the list."""
    if "://" in entry or entry.startswith(("/", "~")):
        return Location.of(entry).url
    beside = f"{listing.url.partition('?')[0].rpartition('/')[0]}/{entry}"
    if listing.kind != "local" or (_is_there(beside) and not _is_there(entry)):
        return Location.of(beside).url
    return Location.of(entry).url


def _is_there(path: str) -> bool:
    return os.path.exists(path) or any(glob.iglob(path, recursive=True))


def _is_glob(text: str) -> bool:
    return re.search(r"[*?\[]", text) is not None


def _expand(location: Location) -> list[str]:
    url, kind = location.url, location.kind
    if kind == "local" and os.path.isfile(url):
        return [url]
    if kind == "http":
        address = url.partition("?")[0]
        if "*" not in address and not url.endswith("/"):
            return [url]
    elif kind != "local" and not _is_glob(url) and DATA_SUFFIX.search(url):
        return [url]
    return sorted(faults.persist(location, lambda: _search(location)), key=natural)


def _search(location: Location) -> list[str]:
    fs, path = location.open()
    if location.kind == "http":
        found = fs.glob(path + "*" if path.endswith("/") else path)
        found = [url for url in found if not url.endswith("/") and "?" not in url]
        return _data_files(found, path) if path.endswith("/") else found
    if fs.isdir(path):
        paths = _data_files([p for p in fs.find(path) if not p.endswith("/")], path)
    elif _is_glob(path) and not fs.isfile(path):
        matches = fs.glob(path, detail=True)
        hidden = path.rpartition("/")[2].startswith(".")
        paths = [
            match
            for match, info in matches.items()
            if info["type"] != "directory"
            and (hidden or not match.rpartition("/")[2].startswith("."))
        ]
    else:
        return [location.url]
    if location.kind == "local":
        return paths
    # Keep the user's own spelling of the scheme, the host and any chained URL.
    before, _, after = location.url.partition(path.rstrip("/"))
    return [before + match + after.lstrip("/") for match in paths]


def _data_files(paths: list[str], folder: str) -> list[str]:
    skipped = {path for path in paths if _NOT_DATA.search(path[len(folder.rstrip("/")) :])}
    if skipped:
        names = listed(sorted(path.rpartition("/")[2] for path in skipped))
        logging.getLogger("beam_io").info("Not taken for data: %s", names)
    return [path for path in paths if path not in skipped]
