"""A place that fsspec can reach, and the filesystem that reaches it."""

import contextlib
import functools
import os
import pkgutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from urllib.parse import urlencode

import fsspec
from fsspec import AbstractFileSystem

from beam_io.errors import InvalidArgument
from beam_io.storage import faults
from beam_io.storage.backend import Backend, Disk, Options, Pin
from beam_io.storage.base_location import BaseLocation
from beam_io.storage.secrets import has_broken_password, redact

_BACKENDS = {
    **dict.fromkeys(("file", "local"), "backend:Disk"),
    **dict.fromkeys(("http", "https"), "http:HTTP"),
    **dict.fromkeys(("gs", "gcs"), "buckets:GCS"),
    **dict.fromkeys(("s3", "s3a"), "buckets:S3"),
    **dict.fromkeys(("abfs", "abfss", "az"), "azure:Azure"),
}


@functools.cache
def _backend_of(scheme: str) -> type[Backend]:
    """Imports a scheme's backend on first use, so that a job on local files never loads aiohttp.

    A bucket's library comes with it, so that workers which are forked later need not import it.
    """
    backend = pkgutil.resolve_name("beam_io.storage." + _BACKENDS.get(scheme, "backend:Backend"))
    if backend.is_bucket:
        with contextlib.suppress(ImportError):  # `Backend.open` says what to install.
            fsspec.get_filesystem_class(scheme)
    return backend


class Location(BaseLocation):
    """A path or URL, with the options for reaching it. It is a frozen value, and opens nothing."""

    @classmethod
    def of(cls, where: object, options: Options | None = None) -> "Location":
        """Accepts a path, a URL, an fsspec file, or an object with `fs` and `root_path`."""
        if isinstance(where, Location):
            return where
        if (compression := getattr(where, "compression", None)) not in (None, "gzip"):
            raise InvalidArgument(
                f"Files under {compression} cannot be read. Unpack them, or use gzip."
            )
        path = getattr(where, "root_path", None) or getattr(where, "path", None)
        if hasattr(where, "fs") and isinstance(path, str):
            return cls._in_filesystem(where.fs, path, options or {})
        if not isinstance(where, str | os.PathLike) or not (url := os.fsdecode(where)).strip():
            given = "an empty string" if isinstance(where, str) else type(where).__name__
            raise InvalidArgument(f"Expected a path, a URL or an fsspec file, but got {given}.")
        scheme, separator, rest = url.partition("://")
        if separator and _backend_of(scheme) is not Disk:
            if has_broken_password(url):
                # To guess where it ends could send a part of it to another host.
                raise InvalidArgument(
                    f"The password for {redact(url)} holds a /, ? or #, which ends a URL's host.\n"
                    "Write them as %2F, %3F and %23, or give the password in storage_options."
                )
            scheme = scheme.lower() if scheme.lower() in _BACKENDS else scheme
            return cls(f"{scheme}://{rest}", dict(options or {}))
        return cls(os.path.abspath(os.path.expanduser(rest if separator else url)))

    @classmethod
    def _in_filesystem(cls, fs: AbstractFileSystem, path: str, options: Options) -> "Location":
        protocol = fs.protocol if isinstance(fs.protocol, str) else fs.protocol[0]
        # An Azure filesystem stays as it is, since stores know its files by the names it gives.
        if protocol not in _BACKENDS or protocol == "abfs" or hasattr(fs, "fs"):
            return cls(path, filesystem=fs)
        url = path if "://" in path else f"{protocol}://{path}"
        return cls.of(url, {**fs.storage_options, **options})

    @property
    def backend(self) -> Backend:
        if self.filesystem is not None or "://" in self.url.partition("::")[2]:
            return Backend(self)
        scheme, separator, _ = self.url.partition("://")
        return (_backend_of(scheme) if separator else Disk)(self)

    @property
    def remote(self) -> bool:
        return not isinstance(self.backend, Disk)

    @property
    def is_bucket_root(self) -> bool:
        """Whether this is a whole bucket, so that nothing can lie beside it."""
        return self.backend.is_bucket and self.url.count("/") == 2

    def contains(self, name: str) -> bool:
        """Says whether the file or folder of that name lies inside, once links are followed."""
        (above, own), (its_above, its) = os.path.split(self.name), os.path.split(name)
        are_neighbours = above == its_above and own != its and own.strip(".") and its.strip(".")
        # Links above two neighbours lead both the same way, and take long to follow.
        if not self.remote and are_neighbours and not any(map(os.path.islink, (self.name, name))):
            return False
        resolve = str if self.remote else os.path.realpath
        return f"{resolve(name)}/".startswith(f"{resolve(self.name)}/")

    def with_options_of(self, other: "Location") -> "Location":
        """Takes the other's options, if this has none and is in the same kind of storage."""
        alike = type(self.backend) is type(other.backend) and not self.options
        return replace(self, options=other.options) if alike else self

    def accepts_options_for(self, sources: Sequence["Location"] | None, options: Options) -> bool:
        """Says whether the sources' options serve this target too.

        If the sources are unknown, they are taken to serve any bucket.
        """
        if self.options or {"headers", "auth", "cookies", "ssl"} & options.keys():
            return False
        if sources is None:
            return self.backend.is_bucket
        return {type(source.backend) for source in sources} <= {Disk, type(self.backend)}

    def with_query(self, secrets: Mapping[str, str]) -> "Location":
        """Adds query parameters that are sent with each request and never shown."""
        if not self.backend.is_web:
            raise InvalidArgument(
                f"secrets are query parameters, and {self.name} is no HTTP URL. Use open_kwargs."
            )
        return replace(self, secrets=urlencode(secrets))

    def __repr__(self) -> str:
        return f"Location({self.name!r})"

    def __truediv__(self, part: str) -> "Location":
        return replace(self, url=f"{self.url.rstrip('/')}/{part}")

    def open(self) -> tuple[AbstractFileSystem, str]:
        """Returns the filesystem, and the path within it."""
        return self.backend.open()

    def pin(self) -> Pin:
        """Returns the file's current version, with retries."""
        return faults.with_retries(self, self.backend.stat)
