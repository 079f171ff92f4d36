"""Finding the files of a folder or a glob. The result is complete, or there is an error."""

import fnmatch
import logging
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Literal

from beam_io import events
from beam_io.storage import cache, faults, matrix_names
from beam_io.storage.backend import Backend, Child
from beam_io.storage.location import Location
from beam_io.storage.secrets import DATA_SUFFIX, redact
from beam_io.text import listed, natural

Reason = Literal["hidden", "document", "Zarr store", "working folder", "duplicate", "subfolder"]
_Positions = frozenset[int]
"""The parts of the pattern that a name could match next. Under `**` there are several."""

_ZARR_ROOTS = {"zarr.json", ".zgroup", ".zarray", ".zmetadata"}
_STORE_SUFFIX = re.compile(r"\.(zarr|icechunk)/?$", re.IGNORECASE)
_HIDDEN = re.compile(r"\..*|__MACOSX|lost\+found|thumbs\.db|desktop\.ini", re.IGNORECASE)
_DOCUMENT = re.compile(
    r"^(readme|licen[cs]e|md5sums|sha\d*sums)(?![a-z])"
    r"|\.(txt|md|rst|pdf|html?|xml|json|ya?ml|[ct]sv|log|md5|sha\d*|png|jpe?g|py|sh|ipynb|idx)"
    r"(\.gz)?$",
    re.IGNORECASE,
)
_WORKING = re.compile(rf"beam-io-(v\d+-[0-9a-f]{{12}}|{os.getuid()})")
"""The names of the folders that a job makes for its scratch and its staging."""


@dataclass(frozen=True)
class Skipped:
    """A file that a search left out, or a folder that it did not enter."""

    name: str
    """The path or URL, with no secret in it."""
    reason: Reason


def walk(location: Location) -> tuple[list[str], list[Skipped]]:
    """Returns the URLs that a folder or glob stands for, in natural order, and what was skipped."""
    backend = location.backend
    return ([location.url], []) if backend.is_one_file() else search(backend)


def search(backend: Backend) -> tuple[list[str], list[Skipped]]:
    """Does what `walk` does, with any backend."""
    if not (found := faults.with_retries(backend.location, backend.search)):
        return [backend.location.url], []
    return _Walk(backend, *found).run()


def by_sample(urls: list[str], skipped: list[Skipped]) -> tuple[list[str], list[Skipped]]:
    """Lets the matrix of each mtx sample stand for its tables too, even if it is missing.

    Of a matrix that is there both gzipped and not, the gzipped one is taken, as scanpy does.
    """
    documents = [own.name for own in skipped if own.reason == "document"]
    names = [redact(url) for url in urls] if skipped else []
    absent = list(matrix_names.absent_matrices(names, documents))
    tables = matrix_names.tables_of([*urls, *names, *absent])
    tables.update(matrix_names.shared_features([*(names or urls), *documents]).values())
    matrices = set(filter(matrix_names.is_matrix, urls))
    twice = sorted(url for url in matrices if f"{url}.gz" in matrices)
    left_out = tables.union(twice)
    return [url for url in urls if url not in left_out] + absent, [
        *(own for own in skipped if own.name not in tables),
        *(Skipped(redact(url), "duplicate") for url in twice),
    ]


def report(skipped: list[Skipped]) -> None:
    """Tells the log and the command what was left out."""
    if skipped:
        passed = listed((f"{item.name} ({item.reason})" for item in skipped), 20)
        logging.getLogger("beam_io").info("Skipped %s.", passed)
        events.emit("skipped", skipped)


class _Walk:
    """One search of a folder, which lists a level of subfolders at a time."""

    def __init__(self, backend: Backend, root: str, glob: str | None) -> None:
        self._backend, self._root, self._is_glob = backend, root, glob is not None
        self._parts = [part for part in (glob or backend.folder_pattern).split("/") if part]
        self._parts += ["*"] * (self._parts[-1] == "**")
        self._files: list[Child] = []
        self._matched_folders: list[Child] = []
        self._folders: list[tuple[Child, _Positions]] = []
        self._skipped: dict[str, Reason] = {}

    def run(self) -> tuple[list[str], list[Skipped]]:
        start = re.split(r"[*?\[]", self._parts[0])[0]
        top = faults.unless_missing(lambda: self._backend.children(self._root, start)) or []
        url = self._backend.location.url
        # A web server may have a store's keys, and no index of them.
        if not self._is_glob and (_is_store(top) or (not top and _STORE_SUFFIX.search(url))):
            return [url.rstrip("/")], []
        self._sort(top, self._widened({0}))
        self._descend()
        self._take_stores()
        self._take_samples()
        paths: dict[str, str] = {}
        for file in sorted(self._files, key=lambda file: (file.is_link, natural(file.path))):
            if paths.setdefault(file.real, file.path) != file.path:
                self._skipped[file.path] = "duplicate"
        return sorted(map(self._backend.url_of, paths.values()), key=natural), [
            Skipped(self._backend.at(path).name.rstrip("/"), self._skipped[path])
            for path in sorted(self._skipped, key=natural)
        ]

    def _descend(self) -> None:
        """Lists the waiting folders. Links come last, so that a folder is found by its own name."""
        seen: dict[tuple[str, _Positions], str] = {}
        with ThreadPoolExecutor(self._backend.threads) as pool:
            while self._folders:
                waiting = sorted(self._folders, key=lambda pair: natural(pair[0].path))
                only_links = all(folder.is_link for folder, _ in waiting)
                self._folders, level = [], {}
                for folder, positions in waiting:
                    if folder.is_link and not only_links:
                        self._folders.append((folder, positions))
                    elif (key := (folder.real, positions)) not in seen:
                        seen[key], level[folder] = folder.path, positions
                    elif seen[key] != folder.path:
                        self._skipped[folder.path] = "duplicate"
                each = pool.map if self._backend.threads > 1 else map
                listings = each(self._backend.children, [folder.path for folder in level])
                for (folder, positions), children in zip(level.items(), listings, strict=True):
                    if _is_store(children):
                        self._skipped[folder.path] = "Zarr store"
                    elif cache.is_entry(folder.path, (child.name for child in children)):
                        self._skipped[folder.path] = "working folder"
                    else:
                        self._sort(children, positions, folder.is_link)

    def _take_stores(self) -> None:
        """Adds the stores that the last part of a glob asks for.

        A job's target often lies among its files. So a bare wildcard asks for no store, and a
        pattern that matches files asks for stores only if it ends as their names do.
        """
        last = self._parts[-1]
        if not last.strip("*") or (self._files and not _STORE_SUFFIX.search(last)):
            return
        for folder, children in self._list_matched():
            if _is_store(children):
                self._skipped.pop(folder.path, None)
                self._files.append(replace(folder, path=folder.path.rstrip("/")))

    def _take_samples(self) -> None:
        """Adds the mtx matrices in the folders of a glob that matches nothing else, as
        `*/outs/filtered_feature_bc_matrix` does. If one has none, it would be lost unnoticed among
        the others, so then none is taken."""
        if self._files or not self._is_glob:
            return
        found = {
            folder: [c for c in children if matrix_names.is_matrix(c.name) and c.name[0] != "."]
            for folder, children in self._list_matched()
        }
        for folder, matrices in found.items() if all(found.values()) else ():
            self._skipped.pop(folder.path, None)
            self._files += [_via(matrix, folder.is_link) for matrix in matrices]

    def _list_matched(self) -> list[tuple[Child, list[Child]]]:
        """Returns each folder that the whole pattern matches, with its children."""
        hidden = self._parts[-1][0] == "."
        folders = [folder for folder in self._matched_folders if hidden or folder.name[0] != "."]
        with ThreadPoolExecutor(self._backend.threads) as pool:
            each = pool.map if self._backend.threads > 1 else map
            listings = each(self._backend.children, [folder.path for folder in folders])
            return list(zip(folders, listings, strict=True))

    def _sort(self, children: list[Child], at: _Positions, linked: bool = False) -> None:
        """Sorts the children that the pattern reaches into files, folders to list, and skipped."""
        end = frozenset({len(self._parts)})
        for child in children:
            positions = at
            for name in child.name.split("/"):
                positions = self._after(positions, name)
            if child.is_folder and positions & end:
                self._matched_folders.append(_via(child, linked))
            if child.is_folder and not positions - end:
                if positions:
                    self._skipped[child.path] = "subfolder"
            elif not child.is_folder and not positions & end:
                continue
            elif reason := self._reason_to_skip(child, name, positions):
                self._skipped[child.path] = reason
            elif child.is_folder:
                self._folders.append((_via(child, linked), positions - end))
            else:
                self._files.append(_via(child, linked))

    def _after(self, positions: _Positions, name: str) -> _Positions:
        """Returns the positions in the pattern once it has matched one more name."""
        after = set()
        for at in positions:
            part = self._parts[at] if at < len(self._parts) else ""
            if part == "**":
                after.add(at)
            elif part and (name == part or fnmatch.fnmatchcase(name, part)):
                after.add(at + 1)
        return self._widened(after)

    def _widened(self, positions: set[int]) -> _Positions:
        """Adds the position after each `**`, which may stand for no folder at all."""
        for at, part in enumerate(self._parts):
            if part == "**" and at in positions:
                positions.add(at + 1)
        return frozenset(positions)

    def _reason_to_skip(self, child: Child, name: str, positions: _Positions) -> Reason | None:
        if not self._is_glob and _HIDDEN.fullmatch(name):
            return "hidden"
        if not child.is_folder:
            if self._is_glob:
                return "hidden" if name[0] == "." and self._parts[-1][0] != "." else None
            return "document" if _DOCUMENT.search(name) and not DATA_SUFFIX.search(name) else None
        if name == "lost+found":
            return "hidden"
        if _WORKING.fullmatch(name):
            return "working folder"
        if not self._is_glob and name.lower().endswith(".zarr"):
            return "Zarr store"
        if child.is_link and any(self._parts[at : at + 1] == ["**"] for at in positions):
            # A link to a folder above itself is a cycle, and leads to all that lies beside it.
            here = os.path.realpath(os.path.dirname(child.path))
            above = (
                os.path.commonpath([p, child.real]) for p in (here, os.path.realpath(self._root))
            )
            return "duplicate" if child.real in above else None
        return None


def _via(child: Child, linked: bool) -> Child:
    return replace(child, is_link=True) if linked else child


def _is_store(children: list[Child]) -> bool:
    """Says whether a folder is a Zarr store or an Icechunk repository, or a job has begun one.

    A stray zarr.json beside data files makes it none.
    """
    names = {child.name for child in children}
    is_repository = "snapshots" in names and not names.isdisjoint({"repo", "refs"})
    return (is_repository or not names.isdisjoint({*_ZARR_ROOTS, ".beam_io"})) and not any(
        DATA_SUFFIX.search(child.name) and not child.is_folder for child in children
    )
