"""pangeo-forge's transforms, under their names and arguments, on beam_io's machinery.

A recipe moves over by importing them from here rather than from `pangeo_forge_recipes.transforms`.
An argument that cannot be honoured is an error.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import urlencode

import apache_beam as beam
import fsspec

from beam_io.errors import InvalidArgument
from beam_io.formats.netcdf.format import NetCDFFormat
from beam_io.formats.netcdf.opening import OpenOptions, open_netcdf
from beam_io.storage.access import Access
from beam_io.storage.location import Location
from beam_io.storage.source import Source
from beam_io.transforms.checks import PinSources
from beam_io.transforms.common import split_element, step
from beam_io.transforms.openers import Open
from beam_io.transforms.writers import Write
from beam_io.writing.destination import Destination

__all__ = [
    "ConsolidateDimensionCoordinates",
    "ConsolidateMetadata",
    "OpenURLWithFSSpec",
    "OpenWithXarray",
    "StoreToZarr",
]

_FILE_TYPES = ("unknown", "netcdf3", "netcdf4", "grib")
_BUFFERING = ("block_size", "cache_type", "cache_options")


class OpenURLWithFSSpec(beam.PTransform):
    """Checks and pins every URL, caches it if asked, and emits `(key, fsspec file)`.

    Args:
        cache: A place that all workers reach. The origin is then fetched only once.
        secrets: Query parameters to add to each HTTP URL. They are never logged or stored.
        open_kwargs: Options for the fsspec filesystem.
        max_concurrency: The most requests to the origin at one time, over the whole job.
        fsspec_sync_patch: Must be False.
    """

    def __init__(
        self,
        cache: Any = None,
        secrets: Mapping[str, str] | None = None,
        open_kwargs: Mapping[str, Any] | None = None,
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
        self._secrets = dict(secrets or {})

    def expand(self, urls: Any) -> Any:
        access = self._access
        if self._secrets:
            urls = urls | "Secrets" >> beam.Map(_with_secrets, access, self._secrets)
        return (
            urls
            | "Check" >> PinSources(access, stages=True)
            | "Cache" >> beam.FlatMap(_as_files, access)
        )


def _with_secrets(element: Any, access: Access, secrets: Mapping[str, str]) -> Any:
    key, where = split_element(element)
    location = Location.of(where, access.storage_options)
    if location.kind != "http":
        raise InvalidArgument(
            f"secrets are query parameters, and {location.name} is no HTTP URL. Use open_kwargs."
        )
    return key, replace(location, secrets=urlencode(secrets))


@step
def _as_files(bale: Any, access: Access) -> Iterator[Any]:
    batch = list(bale)
    sources = [source for _, source in batch]
    for (element, _), source in zip(
        batch, access.ready(sources, False) if access.cache else sources, strict=True
    ):
        yield split_element(element)[0], _PinnedFile(source)


class _PinnedFile(fsspec.core.OpenFile):
    """An ordinary fsspec file, which also tells beam_io's openers the version that was checked."""

    def __init__(self, source: Source) -> None:
        super().__init__(*source.location.open())
        self.pinned = source

    def __reduce__(self) -> tuple[Any, ...]:
        return _PinnedFile, (self.pinned,)

    def __repr__(self) -> str:
        return f"<OpenFile {self.pinned.name!r}>"


class OpenWithXarray(Open):
    """Opens each file as a dataset that survives any shuffle.

    Args:
        file_type: "unknown", "netcdf3", "netcdf4" or "grib", or pangeo-forge's `FileType`.
            netCDF is told apart by content.
        load: Load the values, rather than staging the file where they are needed.
        copy_to_local: Either value is honoured, since remote files are always read from a copy.
        xarray_open_kwargs: Decoding options of `xarray.open_dataset`, and `group` or `engine`.
    """

    def __init__(
        self,
        file_type: Any = "unknown",
        load: bool = False,
        copy_to_local: bool = False,
        xarray_open_kwargs: Mapping[str, Any] | None = None,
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
        super().__init__(Access(), partial(open_netcdf, options=options), whole=False)


class StoreToZarr(beam.PTransform):
    """Combines the datasets into one store, and emits that store after the commit.

    Args:
        combine_dims: The pattern's `combine_dim_keys`.
        store_name: The store's name under `target_root`.
        target_root: A URL, or an object with `fs` and `root_path`. pangeo-forge-runner injects it.
        target_chunks: Sizes by dimension. Others are whole. By default, about 32 MiB a chunk.
        dynamic_chunking_fn: Gives `target_chunks` from the combined dataset, with zeros in it.
        dynamic_chunking_fn_kwargs: More arguments for it.
        attrs: Attributes to set on the store.
        encoding: By variable: `dtype`, `scale_factor`, `add_offset`, `_FillValue`, `units`...
        append_dim: Append along this dimension. Files that the store has already are skipped.
        zarr_format: 2, as pangeo-forge writes, or 3.
        if_exists: "fail", "replace" or "resume". pangeo-forge overwrote without asking.
    """

    def __init__(
        self,
        combine_dims: Sequence[Any],
        store_name: str,
        target_root: Any = None,
        target_chunks: Mapping[str, int] | None = None,
        dynamic_chunking_fn: Callable[..., Mapping[str, int]] | None = None,
        dynamic_chunking_fn_kwargs: Mapping[str, Any] | None = None,
        attrs: Mapping[str, Any] | None = None,
        encoding: Mapping[str, Mapping[str, Any]] | None = None,
        append_dim: str | None = None,
        *,
        zarr_format: int = 2,
        if_exists: str = "fail",
    ) -> None:
        super().__init__()
        concat = [dim.name for dim in combine_dims if dim.operation.name == "CONCAT"]
        if any(dim.operation.name not in ("CONCAT", "MERGE") for dim in combine_dims):
            raise InvalidArgument("combine_dims may hold only concat and merge dimensions.")
        if target_chunks and dynamic_chunking_fn:
            raise InvalidArgument("Give target_chunks or dynamic_chunking_fn, not both.")
        if dynamic_chunking_fn_kwargs and not dynamic_chunking_fn:
            raise InvalidArgument("dynamic_chunking_fn_kwargs needs a dynamic_chunking_fn.")
        if append_dim is not None and (concat != [append_dim] or if_exists != "fail"):
            raise InvalidArgument(
                f"append_dim={append_dim!r} must be the only concat dimension, and excludes "
                "if_exists."
            )
        format = NetCDFFormat.of(
            concat, dict(target_chunks or {}) or None, encoding=encoding, attrs=attrs
        )
        if dynamic_chunking_fn is not None:
            rule = partial(dynamic_chunking_fn, **(dynamic_chunking_fn_kwargs or {}))
            format = replace(format, chunk_rule=rule)
        self._format = format
        self._name, self._root = store_name, target_root
        self._how: dict[str, Any] = {
            "zarr_format": zarr_format,
            "if_exists": "append" if append_dim else if_exists,
        }
        Destination.of(store_name, **self._how)

    def expand(self, datasets: Any) -> Any:
        if self._root is None:
            raise InvalidArgument(
                "StoreToZarr has no target_root. Pass one, or run the recipe with "
                "pangeo-forge-runner."
            )
        target = Location.of(self._root) / self._name
        results = datasets | "Write" >> Write(self._format, Destination.of(target, **self._how))
        return results | "Store" >> beam.Map(lambda _: _Store(*reversed(target.open())))


class _Store(fsspec.FSMap):
    """A store as recipes use it: with `path` and `fs`, and fit for `zarr.open`."""

    @property
    def path(self) -> str:
        return self.root

    def __reduce__(self) -> tuple[Any, ...]:
        return _Store, (self.root, self.fs)


class ConsolidateMetadata(beam.PTransform):
    """Consolidates the store's metadata again, for steps that have changed it since the commit."""

    def expand(self, stores: Any) -> Any:
        return stores | beam.Map(_consolidate)


def _consolidate(store: Any) -> Any:
    import zarr

    with warnings.catch_warnings(action="ignore"):
        zarr.consolidate_metadata(_written_here(store))
    return store


class ConsolidateDimensionCoordinates(beam.PTransform):
    """Passes the store on, since `StoreToZarr` writes each dimension coordinate as one chunk."""

    def expand(self, stores: Any) -> Any:
        return stores | beam.Map(_written_here)


def _written_here(store: Any) -> Any:
    if not isinstance(store, _Store):
        raise InvalidArgument(
            "This step follows beam_io's StoreToZarr. After pangeo-forge's, use pangeo-forge's."
        )
    return store


def injection_specs() -> dict[str, dict[str, str]]:
    """For pangeo-forge-runner. It matches bare class names, so these equal pangeo-forge's own."""
    return {
        "StoreToZarr": {"target_root": "TARGET_STORAGE"},
        "OpenURLWithFSSpec": {"cache": "INPUT_CACHE_STORAGE"},
    }
