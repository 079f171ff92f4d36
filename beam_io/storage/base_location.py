"""The part of a `Location` that backends and faults need: its URL, its options and its names.

`Location` chooses among the backends, so they and the faults that they raise cannot import it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from fsspec import AbstractFileSystem

from beam_io.storage.secrets import redact, redact_if_in_doubt


class Service(Protocol):
    """What a backend is asked in order to decide whether a failed request is made again."""

    is_bucket: bool

    def renews_credentials(self, detail: str, since: float) -> bool: ...


@dataclass(frozen=True, repr=False)
class BaseLocation:
    url: str
    """An absolute path, or a URL that may hold credentials. Print `name` instead."""
    options: Mapping[str, object] = field(default_factory=dict, hash=False)
    filesystem: AbstractFileSystem | None = field(default=None, hash=False)
    """A filesystem that the URL alone cannot recreate. `url` is then a path in it."""
    secrets: str = ""
    """Further query parameters, which are sent with each request but are no part of the name."""

    @property
    def backend(self) -> Service:
        raise NotImplementedError

    @property
    def name(self) -> str:
        """The path or URL without its credentials, for messages and manifests."""
        return redact(self.address)

    @property
    def cautious_name(self) -> str:
        """The name of a place that may not exist, without what only might be a password."""
        return redact_if_in_doubt(self.address)

    @property
    def address(self) -> str:
        """The path or the whole URL, with any credentials."""
        return self.url if self.filesystem is None else self.filesystem.unstrip_protocol(self.url)

    @property
    def full_url(self) -> str:
        """The URL that is requested, which includes `secrets`."""
        joint = "&" if "?" in self.url else "?"
        return self.url + joint + self.secrets if self.secrets else self.url
