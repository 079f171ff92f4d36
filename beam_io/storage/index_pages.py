"""Reading a web server's pages for a folder, and telling them from one that stands in their way."""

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
_MOST_BARREN = 20
"""So many pages in a row that add nothing are taken for a series without an end."""
_GIVE_A_LIST = "Name the files in a list, and give that as @list.txt."


@dataclass(frozen=True)
class Page:
    url: str
    """After any redirects."""
    text: str
    next: str | None
    """What a Link header gives as the next page."""


def children(folder: BaseLocation, fetch: Callable[[str], Page]) -> list[Child]:
    """What the folder's page, and each that follows it by rel="next", link to below the folder."""
    page = fetch(folder.url)
    homes, first = _homes(folder, page.url), page.url
    found: dict[str, Child] = {}
    visited, barren = {folder.url}, 0
    while True:
        visited.add(page.url)
        links, before = _Links(page.text), len(found)
        own = [c for link in links.found if (c := _child(folder.url, page.url, homes, link))]
        if not own and page.url != first and _is_another_folder(page, links, homes):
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
        if (barren := 0 if len(found) > before else barren + 1) > _MOST_BARREN:
            raise Fault.at(folder, "unusable", "its index pages never end", remedy=_GIVE_A_LIST)
        visited.add(url)
        page = _next_page(folder, first, url, fetch)
    # A numbered link to one of the pages may look like one to a subfolder.
    pages = {urlsplit(url).path for url in visited}
    return [c for c in found.values() if not (c.is_folder and urlsplit(c.path).path in pages)]


def _next_page(folder: BaseLocation, first: str, url: str, fetch: Callable[[str], Page]) -> Page:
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


def _is_another_folder(page: Page, links: "_Links", homes: list[list[str]]) -> bool:
    """Some sites lead by rel="next" from one folder to its neighbour."""
    there = _home(page.url)
    return all(there[: len(home)] != home for home in homes) and any(
        (child := _child(page.url, page.url, [there], link)) and DATA_SUFFIX.search(child.name)
        for link in links.found
    )


def is_cut_short(text: str) -> bool:
    return bool(re.search("<html", text, re.I)) and not re.search("</html", text, re.I)


def not_an_index(page: BaseLocation) -> Fault:
    return Fault.at(page, "unusable", "its page lists no files, and may be a login or error page")


def _homes(folder: BaseLocation, final_url: str) -> list[list[str]]:
    """Where the folder's files may lie."""
    asked, final = _home(folder.url), _home(final_url)
    # A redirect may lead to the folder's new place. One that leads up, or to a page, does not.
    moved = re.fullmatch(r"[^?]*/(index\.html?)?", without_session(final_url)) is not None
    if moved and final != asked and final == asked[: len(final)]:
        raise not_an_index(folder)
    return [final, asked] if moved else [asked]


def _home(folder: str) -> list[str]:
    """The host and the folders of a URL."""
    url = urlsplit(folder)
    return [url.hostname or "", *map(unquote, url.path.split("/")[1:-1])]


def _child(folder: str, base: str, homes: list[list[str]], link: str) -> Child | None:
    try:
        url = urlsplit(link := urljoin(base, link))
    except ValueError:
        return None
    for home in homes:
        if _home(link)[: len(home)] == home:
            path = url.path.split("/", len(home))[-1]
            plain = without_session(path)
            name, is_folder = unquote(plain).rstrip("/"), plain.endswith("/")
            # Other links with a query sort the page.
            if name and (not url.query or DATA_SUFFIX.search(name)):
                whole = folder + (plain if is_folder else path) + f"?{url.query}" * bool(url.query)
                return Child(name, whole, is_folder, unquote(folder) + name, bool(url.query))
    return None


class _Links(HTMLParser):
    """A page's links. Those to the other pages of its series are not among the `found`."""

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
