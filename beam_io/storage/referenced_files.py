"""A source as a stored reference names it: by an address that any reader can use, and no secret."""

from dataclasses import asdict, replace
from urllib.parse import urlsplit

from msgspec import Struct, structs

from beam_io.storage import copies, faults
from beam_io.storage.backend import NoRanges, Options
from beam_io.storage.faults import Fault
from beam_io.storage.location import Location
from beam_io.storage.secrets import redact, without_hidden
from beam_io.storage.source import Source

_ranging_hosts: set[str] = set()


class ReferencedFile(Struct, frozen=True, omit_defaults=True):
    """A source that references point into, with what a reader needs to fetch and check it."""

    url: str
    """A URL without credentials, or an absolute path."""
    version: str
    size: int
    guarded: bool = False
    """Whether the server refuses this URL without the credentials that the source's own had."""
    endpoint: str = ""
    """This field and those after it are the `ClientSettings` of the file's bucket."""
    region: str = ""
    anonymous: bool = False
    requester_pays: bool = False

    @property
    def local(self) -> bool:
        return "://" not in self.url

    def location(self, store: Location, options: Options | None) -> Location:
        """Returns the file's location.

        Without options, it takes those of the store if that is in the same kind of storage.
        """
        if self.anonymous and not options:
            options = {"anon": True} if self.url.startswith("s3") else {"token": "anon"}
            options = {**options, "endpoint_url": self.endpoint or None}
        return Location.of(self.url, options).with_options_of(store)

    def change(self, store: Location, options: Options | None) -> str | None:
        """Says how the file differs from the version that was referenced, or returns None."""
        try:
            now = self.location(store, options).pin()
        except Fault as fault:
            return "is gone" if fault.kind == "missing" else f"cannot be checked ({fault.detail})"
        if now.size != self.size:
            return f"has changed (it had {self.size:,} bytes)"
        return None if now.version == self.version else f"has changed (it was {self.version})"


class Unreachable(Exception):
    """Readers could not fetch a range of the source. The message completes "the file ..."."""


def referenced_file(source: Source) -> ReferencedFile:
    """Returns the source as references name it, or raises `Unreachable`."""
    origin, location = source.origin, source.uncached or source.location
    if source.maker:
        raise Unreachable("lies in an archive")
    if source.gzipped:
        raise Unreachable("is gzipped as a whole")
    if not origin.remote:
        return ReferencedFile(origin.name, origin.version, origin.size or 0)
    if "://" in origin.name.partition("::")[2] or (location.filesystem and not source.uncached):
        raise Unreachable("lies in an archive, or in a filesystem that its URL alone does not give")
    is_web = location.backend.is_web
    if origin.size is None or (is_web and not source.uncached and not _ranges(source)):
        raise Unreachable("comes from a server that sends no byte ranges")
    found = ReferencedFile(without_hidden(origin.name), origin.version, origin.size)
    if found.url != (location.full_url if is_web else origin.name):
        return structs.replace(found, guarded=_is_guarded(found, location.options))
    settings = faults.with_retries(location, location.backend.client_settings)
    return structs.replace(found, **asdict(replace(settings, endpoint=redact(settings.endpoint))))


def _ranges(source: Source) -> bool:
    """Says whether the server sends ranges, and asks each host for one to find out.

    A server need not say that it ignores ranges, and a small file is fetched without one.
    """
    if source.pin.ranges and (host := urlsplit(source.name).netloc) not in _ranging_hosts:
        try:
            copies.read_range(source.location, source.pin, 0, 1)
        except NoRanges:
            return False
        _ranging_hosts.add(host)
    return source.pin.ranges


def _is_guarded(found: ReferencedFile, options: Options) -> bool:
    """Asks the server whether the URL needs the credentials that were taken out of it.

    It raises `Unreachable` if what was taken out turns out to be what chose the file.
    """
    try:
        now = Location.of(found.url, options).pin()
        if (now.size, now.version) == (found.size, found.version):
            return False
    except Fault as fault:
        if fault.kind == "forbidden":
            return True
        if fault.kind == "unavailable":
            raise
    raise Unreachable("is not at its URL without the query, which may hold a credential")
