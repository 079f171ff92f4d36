"""pangeo-forge's transforms, under their names and arguments, on beam_io's machinery.

A recipe moves over by importing them from here rather than from `pangeo_forge_recipes.transforms`.
An argument that cannot be honoured is an error.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import apache_beam as beam
import fsspec

from beam_io.engine.target import IfExists, WriteResult
from beam_io.errors import InvalidArgument
from beam_io.netcdf.combiner import DatasetCombiner
from beam_io.netcdf.description import Encoding
from beam_io.netcdf.read.opening import OpenOptions
from beam_io.quiet import quiet
from beam_io.storage.access import Access
from beam_io.storage.location import Location
from beam_io.storage.source import Source
from beam_io.targets.codec import ZarrFormat
from beam_io.targets.kerchunk.formats import StoredReferences
from beam_io.targets.stores import choose_target, open_store
from beam_io.transforms.check_storage import Pinned, PinSources, split_element
from beam_io.transforms.graph_secrets import Credentials
from beam_io.transforms.sources import Open, open_datasets
from beam_io.transforms.steps import Step
from beam_io.transforms.write_references import WriteReferences
from beam_io.transforms.writers import Write

__all__ = [
    "ConsolidateDimensionCoordinates",
    "ConsolidateMetadata",
    "OpenURLWithFSSpec",
    "OpenWithKerchunk",
    "OpenWithXarray",
    "StoreToZarr",
    "WriteCombinedReference",
]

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


class StoreToZarr(beam.PTransform):
    """Combines the datasets into one store, and emits that store after the commit.

    It raises what `WriteToZarr` does.

        datasets | StoreToZarr(pattern.combine_dim_keys, "tas.zarr", "gs://bucket")

    Args:
        combine_dims: The pattern's `combine_dim_keys`.
        store_name: The store's name under `target_root`.
        target_root: A URL, or an object with `fs` and `root_path`. pangeo-forge-runner injects it.
        target_chunks: Sizes by dimension. Others are whole. By default, about 32 MiB a chunk.
        dynamic_chunking_fn: Gives `target_chunks` from the combined dataset, with zeros in it.
        dynamic_chunking_fn_kwargs: More arguments for it.
        attrs: Attributes to set on the store.
        encoding: By variable: CF keys such as `dtype`, and `chunks`, `compressor`, `keepbits`.
        append_dim: Append along this dimension. Files that the store has already are skipped.
        zarr_format: 2 or 3. By default 2, as pangeo-forge writes, but 3 in a repository.
        if_exists: As in `WriteToZarr`. pangeo-forge overwrote without asking.
        icechunk: As in `WriteToZarr`. What is emitted is then a read-only store of the snapshot.
        accept: As in `WriteToZarr`.
    """

    def __init__(
        self,
        combine_dims: Sequence[Any],
        store_name: str,
        target_root: object = None,
        target_chunks: Mapping[str, int] | None = None,
        dynamic_chunking_fn: Callable[..., Mapping[str, int]] | None = None,
        dynamic_chunking_fn_kwargs: Mapping[str, object] | None = None,
        attrs: Mapping[str, object] | None = None,
        encoding: Encoding | None = None,
        append_dim: str | None = None,
        *,
        zarr_format: ZarrFormat | None = None,
        if_exists: IfExists = "fail",
        icechunk: bool = False,
        accept: Sequence[str] = (),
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
        combiner = DatasetCombiner.of(
            concat, dict(target_chunks or {}) or None, encoding=encoding, attrs=attrs, accept=accept
        )
        if dynamic_chunking_fn is not None:
            rule = partial(dynamic_chunking_fn, **(dynamic_chunking_fn_kwargs or {}))
            combiner = replace(combiner, chunk_rule=rule)
        self._combiner, self._name, self._root = combiner, store_name, target_root
        mode = "append" if append_dim else if_exists
        self._target = partial(
            choose_target,
            zarr_format=zarr_format,
            if_exists=mode,
            icechunk=icechunk,
            plain_format=2,
        )
        self._target(store_name)

    def expand(self, datasets: beam.PCollection) -> beam.PCollection:
        target = _under_root(self, self._root, self._name)
        results = datasets | "Write" >> Write(self._combiner, self._target(target))
        return results | "Store" >> beam.Map(_as_store, target)


def _under_root(transform: beam.PTransform, root: object, name: str) -> Location:
    if root is None:
        raise InvalidArgument(
            f"{type(transform).__name__} has no target_root. Pass one, or run the recipe with "
            "pangeo-forge-runner."
        )
    return Location.of(root) / name


def _as_store(result: WriteResult, target: Location) -> object:
    if result.snapshot is None:
        return _Store(*reversed(target.open()))
    return open_store(target, result.snapshot).zarr_store()


class _Store(fsspec.FSMap):
    """A store as recipes use it: with `path` and `fs`, and fit for `zarr.open`."""

    @property
    def path(self) -> str:
        return self.root

    def __reduce__(self) -> tuple[object, ...]:
        return _Store, (self.root, self.fs)


class ConsolidateMetadata(beam.PTransform):
    """Consolidates the store's metadata again, for steps that have changed it since the commit.

        stores | beam.Map(add_licence) | ConsolidateMetadata()

    Raises:
        InvalidArgument: The store is not from this module's `StoreToZarr`.
    """

    def expand(self, stores: beam.PCollection) -> beam.PCollection:
        return stores | beam.Map(_consolidate)


def _consolidate(store: object) -> object:
    import zarr

    if isinstance(_written_here(store), _Store):  # A snapshot has all its metadata in one place.
        with quiet():
            zarr.consolidate_metadata(store)
    return store


class ConsolidateDimensionCoordinates(beam.PTransform):
    """Passes the store on, since `StoreToZarr` writes each dimension coordinate as one chunk.

    It is used, and raises, like `ConsolidateMetadata`.
    """

    def expand(self, stores: beam.PCollection) -> beam.PCollection:
        return stores | beam.Map(_written_here)


def _written_here(store: object) -> object:
    if not isinstance(store, _Store) and type(store).__name__ != "IcechunkStore":
        raise InvalidArgument(
            "This step follows beam_io's StoreToZarr. After pangeo-forge's, use pangeo-forge's."
        )
    return store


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


class WriteCombinedReference(beam.PTransform):
    """Combines the datasets into kerchunk references, and emits those as a Zarr store.

    It raises what `WriteReferences` does.

        datasets | WriteCombinedReference("tas", ["time"], ["lat", "lon"], target_root="gs://b")

    Args:
        store_name: The folder under `target_root`.
        concat_dims: The dimensions along which files follow each other.
        identical_dims: Any value is taken. What the files share is compared, and never assumed.
        mzz_kwargs: Only a `coo_map` that takes each coordinate from its own variable.
        remote_options: With which the emitted store reaches the sources.
        remote_protocol: Any value is taken, since each URL has its own.
        target_root: A URL, or an object with `fs` and `root_path`. pangeo-forge-runner injects it.
        output_file_name: In that folder. It ends in .json or .parquet.
        if_exists: "fail", "replace" or "resume". pangeo-forge overwrote without asking.
    """

    def __init__(
        self,
        store_name: str,
        concat_dims: Sequence[str],
        identical_dims: Sequence[str] = (),
        mzz_kwargs: Mapping[str, object] | None = None,
        remote_options: Mapping[str, object] | None = None,
        remote_protocol: str | None = None,
        target_root: object = None,
        output_file_name: str = "reference.json",
        *,
        if_exists: Literal["fail", "replace", "resume"] = "fail",
    ) -> None:
        super().__init__()
        for name, value in (mzz_kwargs or {}).items():
            if name != "coo_map" or not _are_own_coordinates(value):
                raise InvalidArgument(
                    f"mzz_kwargs: this {name} cannot be honoured, as there are no dictionaries to "
                    "change. Select or assign coordinates in a step on the datasets, or open them "
                    'with beam_io.OpenNetCDF("ranges", from_name=...).'
                )
        if not output_file_name.endswith((".json", ".parquet")):
            raise InvalidArgument("output_file_name must end in .json or .parquet.")
        self._name, self._root = f"{store_name}/{output_file_name}", target_root
        self._write: Callable[..., Write] = partial(
            WriteReferences, concat_dim=list(concat_dims), if_exists=if_exists
        )
        self._remote = Access.of(storage_options=remote_options)
        self._write(output_file_name)

    def expand(self, datasets: beam.PCollection) -> beam.PCollection:
        target = _under_root(self, self._root, self._name)
        results = datasets | "Write" >> self._write(target)
        return results | "Store" >> Step(_open_references, target, self._remote)


def _are_own_coordinates(coo_map: object) -> bool:
    return isinstance(coo_map, Mapping) and all(
        source in (f"cf:{dim}", f"data:{dim}") for dim, source in coo_map.items()
    )


def _open_references(_: object, target: Location, remote: Access) -> Iterator[object]:
    stored = open_store(target)
    assert isinstance(stored, StoredReferences)
    yield stored.zarr_store(remote.storage_options)


def injection_specs() -> dict[str, dict[str, str]]:
    """For pangeo-forge-runner. It matches bare class names, so these equal pangeo-forge's own."""
    return {
        "StoreToZarr": {"target_root": "TARGET_STORAGE"},
        "WriteCombinedReference": {"target_root": "TARGET_STORAGE"},
        "OpenURLWithFSSpec": {"cache": "INPUT_CACHE_STORAGE"},
    }
