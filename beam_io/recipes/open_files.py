"""The transforms of a recipe that open its files."""

from collections.abc import Iterator, Mapping
from functools import partial

import apache_beam as beam
import fsspec

from beam_io.errors import InvalidArgument
from beam_io.netcdf.read.opening import OpenOptions
from beam_io.storage.access import Access
from beam_io.storage.location import Location
from beam_io.storage.source import Source
from beam_io.transforms.check_storage import Pinned, PinSources, split_element
from beam_io.transforms.graph_secrets import Credentials
from beam_io.transforms.sources import Open, open_datasets
from beam_io.transforms.steps import Step

_FILE_TYPES = ("unknown", "netcdf3", "netcdf4", "grib")
_BUFFERING = ("block_size", "cache_type", "cache_options")


class OpenURLWithFSSpec(beam.PTransform):
    """Checks and pins every URL, caches it if asked, and emits `(key, fsspec file)`.

        beam.Create(pattern.items()) | OpenURLWithFSSpec(cache="gs://bucket/cache")

    Args:
        cache: A place that all workers reach. The origin is then fetched only once.
        secrets: Query parameters to add to each HTTP URL. They are never logged or stored.
        open_kwargs: Options for the fsspec filesystem.
        max_concurrency: The most requests to the origin at one time, over the whole job.
        fsspec_sync_patch: Must be False.

    Raises:
        StorageCheckFailed: A source cannot be read, or the cache cannot be written.
    """

    def __init__(
        self,
        cache: object = None,
        secrets: Mapping[str, str] | None = None,
        open_kwargs: Mapping[str, object] | None = None,
        max_concurrency: int | None = None,
        fsspec_sync_patch: bool = False,
    ) -> None:
        super().__init__()
        if fsspec_sync_patch:
            raise InvalidArgument(
                "fsspec_sync_patch works around a hang that beam_io does not have. Remove it."
            )
        options = dict(open_kwargs or {})
        if options.pop("compression", None) not in (None, "gzip"):
            raise InvalidArgument("open_kwargs: of the compressions, only gzip can be read.")
        if unusable := [name for name in (*_BUFFERING, "mode") if options.pop(name, "rb") != "rb"]:
            raise InvalidArgument(
                f"open_kwargs: {unusable[0]} tunes a stream, but files are staged whole. Remove it."
            )
        self._access = Access.of(
            cache=cache, max_concurrency=max_concurrency, storage_options=options
        )
        self._secrets = Credentials(secrets or {})

    def expand(self, urls: beam.PCollection) -> beam.PCollection:
        access = self._access
        if self._secrets:
            urls = urls | "Secrets" >> Step(_with_secrets, access, self._secrets)
        return (
            urls | "Check" >> PinSources(access, stages=True) | "Cache" >> Step(_as_files, access)
        )


def _with_secrets(
    element: object, access: Access, secrets: Mapping[str, str]
) -> Iterator[tuple[object, Location]]:
    key, where = split_element(element)
    yield key, Location.of(where, access.storage_options).with_query(secrets)


def _as_files(pinned: Pinned, access: Access) -> Iterator[tuple[object, "_PinnedFile"]]:
    """Copies the sources to the cache if there is one, and emits each as an fsspec file."""
    sources = [source for _, source in pinned]
    ready = access.ready(sources, False) if access.cache else sources
    for (element, _), source in zip(pinned, ready, strict=True):
        yield split_element(element)[0], _PinnedFile(source)


class _PinnedFile(fsspec.core.OpenFile):
    """An ordinary fsspec file, which also tells beam_io's openers the version that was checked."""

    def __init__(self, source: Source) -> None:
        super().__init__(*source.location.open())
        self.pinned = source

    def __reduce__(self) -> tuple[object, ...]:
        return _PinnedFile, (self.pinned,)

    def __repr__(self) -> str:
        return f"<OpenFile {self.pinned.name!r}>"


class OpenWithXarray(Open):
    """Opens each file as a dataset that survives any shuffle. It raises what `OpenNetCDF` does.

        files | OpenWithXarray(pattern.file_type)

    Args:
        file_type: "unknown", "netcdf3", "netcdf4" or "grib", or pangeo-forge's `FileType`.
            netCDF is told apart by content.
        load: Load the values, rather than staging the file where they are needed.
        copy_to_local: Either value is honoured, since remote files are always read from a copy.
        xarray_open_kwargs: Decoding options of `xarray.open_dataset`, and `group` or `engine`.
    """

    def __init__(
        self,
        file_type: object = "unknown",
        load: bool = False,
        copy_to_local: bool = False,
        xarray_open_kwargs: Mapping[str, object] | None = None,
    ) -> None:
        kind = getattr(file_type, "name", file_type)
        if kind not in _FILE_TYPES:
            raise InvalidArgument(
                f"file_type {kind!r} is not a file that can be staged. Supported: "
                f"{', '.join(_FILE_TYPES)}."
            )
        kwargs = dict(xarray_open_kwargs or {})
        if kind == "grib" and kwargs.setdefault("engine", "cfgrib") != "cfgrib":
            raise InvalidArgument(
                f"file_type is grib, which the engine {kwargs['engine']!r} does not read."
            )
        if kwargs.get("engine") in (None, "netcdf4", "h5netcdf", "scipy"):
            # Recipes expect what xarray gives: the root group alone.
            kwargs.setdefault("group", "/")
        options = OpenOptions.of(load, None, kwargs)
        opener = partial(open_datasets, options=options, pattern=None)
        super().__init__(Access(), opener, "memory" if load else "staged")


class OpenWithKerchunk(Open):
    """Opens each file by its header, for `WriteCombinedReference`.

    It emits lazy datasets, and not kerchunk's dictionaries. It raises what `OpenNetCDF` does.

        beam.Create(pattern.items()) | OpenWithKerchunk(pattern.file_type)

    Args:
        file_type: "unknown", "netcdf3" or "netcdf4", or pangeo-forge's `FileType`.
        inline_threshold: Any value is taken, since small arrays are always stored as values.
        storage_options: For the sources' fsspec filesystem.
        remote_protocol: Any value is taken, since each URL has its own.
        kerchunk_open_kwargs: Must be empty.
    """

    def __init__(
        self,
        file_type: object = "unknown",
        inline_threshold: int | None = 300,
        storage_options: Mapping[str, object] | None = None,
        remote_protocol: str | None = None,
        kerchunk_open_kwargs: Mapping[str, object] | None = None,
    ) -> None:
        if (kind := getattr(file_type, "name", file_type)) not in ("unknown", "netcdf3", "netcdf4"):
            raise InvalidArgument(
                f"References are made for netCDF only, and file_type is {kind!r}. For GRIB, copy "
                "the values with OpenWithXarray and StoreToZarr."
            )
        for name in kerchunk_open_kwargs or ():
            raise InvalidArgument(
                f"kerchunk_open_kwargs: {name} is for kerchunk's own reader. Remove it."
            )
        opener = partial(open_datasets, options=OpenOptions(), pattern=None)
        super().__init__(Access.of(storage_options=storage_options), opener, "ranges")
