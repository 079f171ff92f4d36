"""The transforms of a recipe that write its store, and those that follow them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import apache_beam as beam
import fsspec

from beam_io.engine.target import IfExists, WriteResult
from beam_io.errors import InvalidArgument
from beam_io.netcdf.combiner import DatasetCombiner
from beam_io.netcdf.options import Encoding, Gaps, Missing, Overlap
from beam_io.quiet import quiet
from beam_io.storage.access import Access
from beam_io.storage.location import Location
from beam_io.targets.codec import ZarrFormat
from beam_io.targets.kerchunk.formats import StoredReferences
from beam_io.targets.stores import choose_target, open_store
from beam_io.transforms.steps import Step
from beam_io.transforms.write_references import WriteReferences
from beam_io.transforms.writers import Write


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
        overlap, gaps, missing, accept: As in `WriteToZarr`.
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
        overlap: Overlap = "error",
        gaps: Gaps = "warn",
        missing: Missing = "error",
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
            concat,
            dict(target_chunks or {}) or None,
            encoding=encoding,
            attrs=attrs,
            overlap=overlap,
            gaps=gaps,
            missing=missing,
            accept=accept,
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
        return results | "Store" >> Step(_as_store, target)


def _under_root(transform: beam.PTransform, root: object, name: str) -> Location:
    """The location of `name` under `target_root`, which pangeo-forge-runner may have injected."""
    if root is None:
        raise InvalidArgument(
            f"{type(transform).__name__} has no target_root. Pass one, or run the recipe with "
            "pangeo-forge-runner."
        )
    return Location.of(root) / name


def _as_store(result: WriteResult, target: Location) -> Iterator[object]:
    if result.snapshot is None:
        yield _Store(*reversed(target.open()))
    else:
        yield open_store(target, result.snapshot).zarr_store()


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
    """Returns the store, after refusing one that does not come from this `StoreToZarr`."""
    if not isinstance(store, _Store) and type(store).__name__ != "IcechunkStore":
        raise InvalidArgument(
            "This step follows beam_io's StoreToZarr. After pangeo-forge's, use pangeo-forge's."
        )
    return store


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
        overlap, gaps, missing, accept: As in `WriteToZarr`.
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
        overlap: Overlap = "error",
        gaps: Gaps = "warn",
        missing: Missing = "error",
        accept: Sequence[str] = (),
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
            WriteReferences,
            concat_dim=list(concat_dims),
            overlap=overlap,
            gaps=gaps,
            missing=missing,
            accept=accept,
            if_exists=if_exists,
        )
        self._remote = Access.of(storage_options=remote_options)
        self._write(output_file_name)

    def expand(self, datasets: beam.PCollection) -> beam.PCollection:
        target = _under_root(self, self._root, self._name)
        results = datasets | "Write" >> self._write(target)
        return results | "Store" >> Step(_open_references, target, self._remote)


def _are_own_coordinates(coo_map: object) -> bool:
    """Whether kerchunk's `coo_map` takes each coordinate from the variable of that name."""
    return isinstance(coo_map, Mapping) and all(
        source in (f"cf:{dim}", f"data:{dim}") for dim, source in coo_map.items()
    )


def _open_references(_: object, target: Location, remote: Access) -> Iterator[object]:
    stored = open_store(target)
    assert isinstance(stored, StoredReferences)
    yield stored.zarr_store(remote.storage_options)
