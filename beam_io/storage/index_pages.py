"""Listing a web server's folder from its index pages, and telling those from login pages."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from html.parser import HTMLParser
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

from beam_io.storage.backend import Child
from beam_io.storage.base_location import BaseLocation
from beam_io.storage.faults import Fault
from beam_io.storage.secrets import DATA_SUFFIX, redact, without_session

_INDEX = re.compile(r"Index of |Directory listing|Parent Directory|href=.\.\./[\"']", re.IGNORECASE)
_LOGIN = re.compile(r"type=.?password|<title>[^<]*\b(log|sign)[ -]?[io]n\b", re.IGNORECASE)
_MOST_EMPTY_PAGES = 20
"""After this many pages in a row that add nothing, the series is taken to have no end."""
_GIVE_A_LIST = "Name the files in a list, and give that as @list.txt."


@dataclass(frozen=True)
class Page:
    """One page of a folder's index."""

    url: str
    """The page's URL after any redirects."""
    text: str
    next: str | None
    """The URL of the next page, if a Link header gives one."""


def children(folder: BaseLocation, fetch: Callable[[str], Page]) -> list[Child]:
    """Lists the links below the folder on its page, and on those that follow by rel="next"."""
    page = fetch(folder.url)
    prefixes, first = _prefixes(folder, page.url), page.url
    found: dict[str, Child] = {}
    visited, empty = {folder.url}, 0
    while True:
        visited.add(page.url)
        links, before = _Links(page.text), len(found)
        own = [c for link in links.found if (c := _child(folder.url, page.url, prefixes, link))]
        if not own and page.url != first and _is_another_folder(page, links, prefixes):
            break
        if not any(DATA_SUFFIX.search(child.name) for child in own) and (
            _LOGIN.search(page.text) or not (own or links.is_paged or _INDEX.search(page.text))
        ):
            raise not_an_index(folder)
        for child in own:
            found.setdefault(without_session(child.path), child)
        following = page.next or links.next
        if not following or (url := urldefrag(urljoin(page.url, following)).url) in visited:
            break
        if (empty := 0 if len(found) > before else empty + 1) > _MOST_EMPTY_PAGES:
            raise Fault.at(folder, "unusable", "its index pages never end", remedy=_GIVE_A_LIST)
        visited.add(url)
        page = _next_page(folder, first, url, fetch)
    # A numbered link to one of the pages may look like one to a subfolder.
    pages = {urlsplit(url).path for url in visited}
    return [c for c in found.values() if not (c.is_folder and urlsplit(c.path).path in pages)]


def _next_page(folder: BaseLocation, first: str, url: str, fetch: Callable[[str], Page]) -> Page:
    """Fetches a further page of an index that began at `first`, but not from another server."""
    asked, to = urlsplit(folder.url), urlsplit(url)
    if to[:2] == (asked.scheme, asked.netloc.rpartition("@")[2]):
        url = to._replace(netloc=asked.netloc).geturl()  # With the user and the password.
    elif to[:2] != asked[:2] and to[:2] != urlsplit(first)[:2]:
        # The request would carry this server's credentials.
        detail = f"its index goes on at another server, at {redact(url)}"
        raise Fault.at(folder, "unusable", detail, remedy=_GIVE_A_LIST)
    try:
        return fetch(url)
    except Fault as fault:
        if fault.kind != "missing":
            raise
        # The folder itself is there, and must not pass for an empty one.
        detail = f"the next page of its index, {fault.name}, is missing"
        raise Fault.at(folder, "unusable", detail, remedy=_GIVE_A_LIST) from None


def _is_another_folder(page: Page, links: "_Links", prefixes: list[list[str]]) -> bool:
    """Says whether the page lists a neighbouring folder, to which some sites lead by rel="next"."""
    there = _prefix(page.url)
    return all(there[: len(prefix)] != prefix for prefix in prefixes) and any(
        (child := _child(page.url, page.url, [there], link)) and DATA_SUFFIX.search(child.name)
        for link in links.found
    )


def is_cut_short(text: str) -> bool:
    return bool(re.search("<html", text, re.I)) and not re.search("</html", text, re.I)


def not_an_index(page: BaseLocation) -> Fault:
    return Fault.at(page, "unusable", "its page lists no files, and may be a login or error page")


def _prefixes(folder: BaseLocation, final_url: str) -> list[list[str]]:
    """Returns the prefixes under which the folder's files may lie, as `_prefix` gives them."""
    asked, final = _prefix(folder.url), _prefix(final_url)
    # A redirect may lead to the folder's new place. One that leads up, or to a page, does not.
    moved = re.fullmatch(r"[^?]*/(index\.html?)?", without_session(final_url)) is not None
    if moved and final != asked and final == asked[: len(final)]:
        raise not_an_index(folder)
    return [final, asked] if moved else [asked]


def _prefix(folder: str) -> list[str]:
    """Splits a URL into its host and its folders."""
    url = urlsplit(folder)
    return [url.hostname or "", *map(unquote, url.path.split("/")[1:-1])]


def _child(folder: str, base: str, prefixes: list[list[str]], link: str) -> Child | None:
    """Returns what a link on the page at `base` leads to, or None if that is not in the folder."""
    try:
        url = urlsplit(link := urljoin(base, link))
    except ValueError:
        return None
    for prefix in prefixes:
        if _prefix(link)[: len(prefix)] == prefix:
            path = url.path.split("/", len(prefix))[-1]
            plain = without_session(path)
            name, is_folder = unquote(plain).rstrip("/"), plain.endswith("/")
            # Other links with a query sort the page.
            if name and (not url.query or DATA_SUFFIX.search(name)):
                whole = folder + (plain if is_folder else path) + f"?{url.query}" * bool(url.query)
                return Child(name, whole, is_folder, unquote(folder) + name, bool(url.query))
    return None


class _Links(HTMLParser):
    """The links of a page. `found` leaves out those to other pages of the same index."""

    def __init__(self, text: str) -> None:
        super().__init__()
        self.found: list[str] = []
        self.next: str | None = None
        self.is_paged = False
        self.feed(text)
        self.close()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        given = dict(attrs)
        if tag not in ("a", "link") or not (link := (given.get("href") or "").strip()):
            return
        relations = set((given.get("rel") or "").lower().split())
        if relations & {"next", "prev", "previous", "first", "last"}:
            self.is_paged = True
            if "next" in relations and not link.startswith("#"):
                self.next = self.next or link
        elif tag == "a":
            self.found.append(link)

    def handle_data(self, data: str) -> None:
        self.found += re.findall(r"https?://[^\s\"'<>]+", data)
