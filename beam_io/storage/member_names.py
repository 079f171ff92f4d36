"""The names of files within archives, which read as if the archive were a folder."""

import re
from collections.abc import Iterator
from urllib.parse import quote, unquote

from beam_io.storage.secrets import DATA_SUFFIX

ARCHIVE_SUFFIX = re.compile(r"\.(zip|tar|tgz|tbz2?|txz|tar\.(gz|bz2|xz))$", re.IGNORECASE)


def without_query(url: str) -> tuple[str, str]:
    """Splits a web address before its question mark. In any other name, that is just a letter."""
    path, mark, query = url.partition("?")
    return (path, mark + query) if _is_web(url) else (url, "")


def is_archive_name(name: str) -> bool:
    """Says whether the name ends like an archive's, before a query or at the end of one."""
    is_chain = "://" in name.partition("::")[2]  # In those of fsspec, the archive comes last.
    return not is_chain and any(ARCHIVE_SUFFIX.search(part) for part in without_query(name))


def member_name(archive: str, path: str) -> str:
    """Returns the name of the member at `path`, like "era5.zip/2020/tas.nc"."""
    address, query = without_query(archive)
    return f"{address}/{quote(path, '/*[]=+,') if _is_web(archive) else path}{query}"


def possible_archives(name: str) -> Iterator[tuple[str, str]]:
    """Yields each folder of the name that is named like a file, with the path from there."""
    address, query = without_query(name)
    parts = address.split("/")
    for at in range(3 if "://" in address else 0, len(parts) - 1):
        if ARCHIVE_SUFFIX.search(parts[at]) or DATA_SUFFIX.search(parts[at]):
            path = "/".join(parts[at + 1 :])
            yield "/".join(parts[: at + 1]) + query, unquote(path) if _is_web(name) else path


def _is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))
