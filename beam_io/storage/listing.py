"""Turning what people name as sources (paths, globs, folders, lists) into the URLs of files."""

import glob
import os
import re
from collections.abc import Iterable
from dataclasses import replace

from beam_io.errors import InvalidArgument, StorageCheckFailed, TooLarge
from beam_io.storage import copies, faults
from beam_io.storage.backend import Options, has_wildcard
from beam_io.storage.faults import Fault
from beam_io.storage.location import Location
from beam_io.storage.member_names import member_name, possible_archives
from beam_io.storage.secrets import DATA_SUFFIX
from beam_io.storage.walking import Skipped, by_sample, walk
from beam_io.text import MiB, format_size, listed

_MOST_TEXT = 256 * MiB


class Listing(list[str]):
    """The URLs of files, with what was passed over on the way to them."""

    def __init__(self) -> None:
        self.skipped: list[Skipped] = []


def absolute(pattern: object) -> str:
    """Returns the pattern in a form that does not depend on the working folder."""
    if isinstance(pattern, str) and pattern.startswith("@"):
        return "@" + Location.of(pattern[1:]).url
    return Location.of(pattern).url


def list_files(patterns: Iterable[str], options: Options | None = None) -> Listing:
    """Lists the files that the patterns name. A plain name is passed on for the checks to judge."""
    found, unmatched = Listing(), []
    for pattern in patterns:
        entries = read_list(pattern[1:], options) if pattern.startswith("@") else [pattern]
        for entry in entries:
            location = Location.of(entry, options)
            urls, skipped = by_sample(*_walk_into_archives(location))
            found += urls
            found.skipped += skipped
            if not urls:
                passed = listed(f"{item.name} as {item.reason}" for item in skipped)
                name = location.cautious_name
                unmatched.append(f"{name} (skipped {passed})" if passed else name)
    if unmatched:
        raise StorageCheckFailed(
            f"No file matches {listed(unmatched, 20)}.\n"
            "Check the spelling. * stays within a folder, and ** also searches subfolders."
        )
    # A shell expands a glob, and so names the tables of mtx samples one by one.
    found[:], twice = by_sample(found, [])
    found.skipped += twice
    return found


def _walk_into_archives(location: Location) -> tuple[list[str], list[Skipped]]:
    """Walks a location. A pattern for the members of archives is passed on for each archive."""
    if has_wildcard(location.url):
        for outer, within in possible_archives(location.url):
            urls, skipped = walk(replace(location, url=outer)) if has_wildcard(outer) else ([], [])
            urls = urls or [outer]
            # A folder, too, may be named like a file.
            if all(_is_file(replace(location, url=url)) for url in urls):
                return [member_name(url, within) for url in urls], skipped
    return walk(location)


def _is_file(location: Location) -> bool:
    try:
        location.pin()
    except Fault as fault:
        if fault.kind == "unavailable":
            raise
        return False
    return True


def decoded(data: bytes) -> str:
    """Decodes text in UTF-8, Windows-1252, or UTF-16 with a byte order mark."""
    from bs4 import UnicodeDammit

    return UnicodeDammit(data, user_encodings=["utf-8", "cp1252", "latin-1"]).unicode_markup or ""


def read_text(
    where: object, options: Options | None = None, remedy: str = "Save it as plain text in UTF-8."
) -> str:
    """Reads a text file in UTF-8, Windows-1252, or UTF-16 with a byte order mark.

    Line ends are left as they are. `remedy` ends the message for a file that is not text.
    """
    location = Location.of(where, options)
    pin = location.pin()
    if (pin.size or 0) > _MOST_TEXT:
        raise TooLarge(
            f"{location.name} is too large for a text input, whose limit is "
            f"{format_size(_MOST_TEXT)}.\n{remedy}"
        )
    data = faults.retrying(lambda: b"".join(copies.read(location, pin, None)))
    text = decoded(data)
    if "\0" in text:
        raise InvalidArgument(f"{location.name} is not a text file.\n{remedy}")
    return text


def read_list(url: str, options: Options | None = None) -> list[str]:
    """Returns the entries of a text file that has one source on each line."""
    location = Location.of(url, options)
    text = read_text(location, remedy="Save a list as UTF-8. Drop the @ to convert a data file.")
    entries = [entry for line in re.split(r"[\r\n]+", text) if (entry := _entry(line))]
    if not entries:
        raise StorageCheckFailed(f"{location.name} lists no source.\nPut one on each line.")
    return [_resolve(entry, location) for entry in entries]


def _entry(line: str) -> str:
    """Returns the source that a line names, without quotes or comment, or an empty string."""
    line = line.strip().strip("\ufeff\u200b\x1a").strip()
    if line.startswith("#"):
        return ""
    if quoted := re.fullmatch(r"""(["'])(.*?)\1[\s,;]*(#.*)?""", line):
        return quoted[2]
    # A # starts a comment only after a file's name, since names may hold one too.
    name = re.sub(r"[\s,;]*(\s#.*)?$", "", line)
    return name if DATA_SUFFIX.search(name) or "://" in name else line


def _resolve(entry: str, listing: Location) -> str:
    """Returns an entry's URL.

    A relative path is tried in the working folder, and then beside the list.
    """
    if "://" in entry or entry.startswith(("/", "~")):
        return Location.of(entry).url
    beside = f"{listing.url.partition('?')[0].rpartition('/')[0]}/{entry}"
    if listing.remote or (_is_there(beside) and not _is_there(entry)):
        return Location.of(beside).url
    return Location.of(entry).url


def _is_there(path: str) -> bool:
    return os.path.exists(path) or any(glob.iglob(path, recursive=True))
