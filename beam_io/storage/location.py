"""A place that fsspec can reach, and the filesystem that reaches it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import fsspec

from beam_io.errors import InvalidArgument
from beam_io.storage.secrets import redact

_KINDS = {
    **dict.fromkeys(("file", "local"), "local"),
    **dict.fromkeys(("http", "https"), "http"),
    **dict.fromkeys(("gs", "gcs"), "gcs"),
    **dict.fromkeys(("s3", "s3a"), "s3"),
}


def timeout() -> float:
    """Seconds that a network call may stay silent."""
    return float(os.environ.get("BEAM_IO_TIMEOUT", 30))


@dataclass(frozen=True, repr=False)
class Location:
    url: str
    """An absolute path, or a URL that may hold credentials. Print `name` instead."""
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    filesystem: Any = field(default=None, hash=False)
    """A filesystem that the URL alone cannot recreate. `url` is then a path in it."""
    secrets: str = ""
    """More of the query, which is no part of the name."""

    @classmethod
    def of(cls, where: Any, options: Mapping[str, Any] | None = None) -> "Location":
        """From a path, a URL, an fsspec file, or an object with `fs` and `root_path`."""
        if isinstance(where, Location):
            return where
        if getattr(where, "compression", None) not in (None, "gzip"):
            raise InvalidArgument(
                f"Files under {where.compression} cannot be read. Unpack them, or use gzip."
            )
        path = getattr(where, "root_path", None) or getattr(where, "path", None)
        if hasattr(where, "fs") and isinstance(path, str):
            return cls._in_filesystem(where.fs, path, options or {})
        if not isinstance(where, str | os.PathLike) or not (url := os.fsdecode(where)).strip():
            given = "an empty string" if isinstance(where, str) else type(where).__name__
            raise InvalidArgument(f"Expected a path, a URL or an fsspec file, but got {given}.")
        scheme, separator, rest = url.partition("://")
        if separator and _KINDS.get(scheme) != "local":
            scheme = scheme.lower() if scheme.lower() in _KINDS else scheme
            return cls(f"{scheme}://{rest}", dict(options or {}))
        return cls(os.path.abspath(os.path.expanduser(rest if separator else url)))

    @classmethod
    def _in_filesystem(cls, fs: Any, path: str, options: Mapping[str, Any]) -> "Location":
        protocol = fs.protocol if isinstance(fs.protocol, str) else fs.protocol[0]
        if protocol not in _KINDS or hasattr(fs, "fs"):
            return cls(path, filesystem=fs)
        url = path if "://" in path else f"{protocol}://{path}"
        return cls.of(url, {**fs.storage_options, **options})

    @property
    def kind(self) -> str:
        """ "local", "http", "gcs", "s3" or "other"."""
        if self.filesystem is not None or (
            "::" in self.url and "://" in self.url.split("::", 1)[1]
        ):
            return "other"
        scheme, separator, _ = self.url.partition("://")
        return _KINDS.get(scheme, "other") if separator else "local"

    @property
    def name(self) -> str:
        fs = self.filesystem
        return redact(self.url if fs is None else fs.unstrip_protocol(self.url))

    @property
    def full_url(self) -> str:
        return (
            f"{self.url}{'&' if '?' in self.url else '?'}{self.secrets}"
            if self.secrets
            else self.url
        )

    def __repr__(self) -> str:
        return f"Location({self.name!r})"

    def __truediv__(self, part: str) -> "Location":
        return replace(self, url=f"{self.url.rstrip('/')}/{part}")

    def open(self) -> tuple[Any, str]:
        """The filesystem, with timeouts on and listing caches off, and the path within it."""
        if self.filesystem is not None:
            return self.filesystem, self.url
        defaults: dict[str, Any] = {}
        if self.kind == "gcs":
            defaults = {"use_listings_cache": False, "requests_timeout": _http_timeout()}
        elif self.kind == "s3":
            timeouts = {"connect_timeout": timeout(), "read_timeout": timeout()}
            config = timeouts | dict(self.options.get("config_kwargs") or {})
            return self._connect(
                {"use_listings_cache": False, **self.options, "config_kwargs": config}
            )
        elif self.kind == "http":
            defaults = {"timeout": _http_timeout()}
        return self._connect(defaults | dict(self.options))

    def _connect(self, options: Mapping[str, Any]) -> tuple[Any, str]:
        try:
            return fsspec.url_to_fs(self.full_url, **options)
        except ImportError:
            remedy = "beam-io's s3 extra" if self.kind == "s3" else "its fsspec package"
            raise InvalidArgument(
                f"{self.name} needs a filesystem that is not installed. Install {remedy}."
            ) from None


def _http_timeout() -> Any:
    import aiohttp

    return aiohttp.ClientTimeout(sock_connect=timeout(), sock_read=timeout())
