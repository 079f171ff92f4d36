"""OpenNetCDF and OpenH5AD."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import apache_beam as beam

from beam_io import events
from beam_io.formats.netcdf.opening import OpenOptions, open_netcdf
from beam_io.storage.access import Access
from beam_io.storage.source import Source
from beam_io.text import check_choice
from beam_io.transforms.checks import PinSources
from beam_io.transforms.common import add, split_element, step

Place = str | os.PathLike[str]
Opener = Callable[[Iterable[Source]], Iterator[Any]]


class Open(beam.PTransform):
    def __init__(self, access: Access, opener: Opener, whole: bool) -> None:
        super().__init__()
        self._access, self._opener, self._whole = access, opener, whole

    def expand(self, elements: Any) -> Any:
        return (
            elements
            | "Check" >> PinSources(self._access, stages=True)
            | "Open" >> beam.FlatMap(_open, self._access, self._opener, self._whole)
        )


@step
def _open(bale: Any, access: Access, opener: Opener, whole: bool) -> Iterator[Any]:
    batch = list(bale)
    sources = access.ready([source for _, source in batch], whole)
    opened = opener(sources)
    for element, _ in batch:
        yield split_element(element)[0], next(opened)
        add("files")
    events.emit("opened", len(batch))


def _loads(materialize: str) -> bool:
    check_choice(materialize, ("staged", "memory"), "materialize")
    return materialize == "memory"


class OpenNetCDF(Open):
    """Turns a URL, or `(key, URL or fsspec file)`, into `(key, xarray.Dataset)`.

    Every source is checked and pinned to its current version before any is downloaded.

        p | beam.Create(urls) | OpenNetCDF(drop_variables=["qc_flags"])

    Args:
        materialize: "staged" gives a lazy dataset that any worker can read, by copying the file
            to its own disk. "memory" gives a loaded one with no tie to its source.
        staging_dir: Where each worker keeps its copies. By default a temporary folder.
        staging_limit: The most that the copies on one machine may take, like "20GB".
        cache: A place that all workers reach. The origin is then fetched only once.
        max_concurrency: The most requests to the origin at one time, over the whole job.
        storage_options: For the sources' fsspec filesystem.
        open_kwargs: Decoding options of `xarray.open_dataset`, and `group` or `engine`.
        drop_variables: Variables to leave out.
    """

    def __init__(
        self,
        materialize: str = "staged",
        *,
        staging_dir: Place | None = None,
        staging_limit: int | str | None = None,
        cache: Place | None = None,
        max_concurrency: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
        open_kwargs: Mapping[str, Any] | None = None,
        drop_variables: str | Iterable[str] | None = None,
    ) -> None:
        access = Access.of(staging_dir, staging_limit, cache, max_concurrency, storage_options)
        options = OpenOptions.of(_loads(materialize), drop_variables, open_kwargs or {})
        super().__init__(access, partial(open_netcdf, options=options), whole=False)


class OpenH5AD(Open):
    """Turns a URL, or `(key, URL or fsspec file)`, into `(key, handle)` or `(key, AnnData)`.

    A staged handle is a few hundred bytes, and offers `obs`, `var`, `shape` and `to_memory()`.
    `materialize="memory"` gives an AnnData. The arguments are those of `OpenNetCDF`.

        p | ListFiles("gs://bucket/samples/") | OpenH5AD()
    """

    def __init__(
        self,
        materialize: str = "staged",
        *,
        staging_dir: Place | None = None,
        staging_limit: int | str | None = None,
        cache: Place | None = None,
        max_concurrency: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        # anndata takes a second to import, which a netCDF job need not pay.
        from beam_io.formats.h5ad.opening import open_h5ad

        access = Access.of(staging_dir, staging_limit, cache, max_concurrency, storage_options)
        open_one = partial(open_h5ad, load=_loads(materialize))
        super().__init__(access, partial(map, open_one), whole=True)
