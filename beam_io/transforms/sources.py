"""`ListFiles`, `OpenNetCDF` and `OpenH5AD`, with which a pipeline starts."""

import json
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import apache_beam as beam
import pandas as pd
import xarray as xr

from beam_io import events
from beam_io.engine import grid
from beam_io.errors import InvalidArgument
from beam_io.from_name import NamePattern
from beam_io.h5ad.sample_sheets import Sheet, constants
from beam_io.netcdf.compute.name_fields import with_name_fields
from beam_io.netcdf.method import with_method
from beam_io.netcdf.read.opening import OpenOptions, open_netcdf
from beam_io.storage import listing, walking
from beam_io.storage.access import Access
from beam_io.storage.location import Location
from beam_io.storage.secrets import scrub
from beam_io.storage.source import Source
from beam_io.storage.unpacking import Unpacking
from beam_io.text import check_choice, listed
from beam_io.transforms import recomputing, upstream
from beam_io.transforms.check_storage import PinSources, Place
from beam_io.transforms.opening import Judge, Opener, open_group
from beam_io.transforms.routing import Opened
from beam_io.transforms.side_channel import Channel
from beam_io.transforms.steps import Group, Send, Share, Step, items, start

Materialize = Literal["staged", "memory"]
NetCDFMaterialize = Literal[Materialize, "ranges"]
_MOST_BATCHES = 256


@beam.typehints.with_output_types(tuple[str, str])
class ListFiles(beam.PTransform):
    """Emits `(url, url)` for each file that the patterns name.

    Listing happens when the job runs, so its graph stays small.

        p | ListFiles("gs://bucket/tas_*.nc")

    Args:
        patterns: Each a path, a URL, a glob, a folder, or `@list.txt` with one of those per line.
        storage_options: For the sources' fsspec filesystem.

    Raises:
        StorageCheckFailed: A pattern matches nothing, or a folder cannot be listed.
    """

    def __init__(
        self, *patterns: Place, storage_options: Mapping[str, object] | None = None
    ) -> None:
        super().__init__()
        if not patterns:
            raise InvalidArgument("ListFiles needs at least one path, URL or pattern.")
        self._patterns = [listing.absolute(pattern) for pattern in patterns]
        self._access = Access.of(storage_options=storage_options)

    def display_data(self) -> dict[str, str]:
        places = (Location.of(pattern.removeprefix("@")) for pattern in self._patterns[:6])
        return {"patterns": listed(place.cautious_name for place in places)}

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection:
        once = start(begin.pipeline)
        sent = once | "List" >> Step(_list, self._patterns, self._access)
        found = once | "ShareList" >> Share(sent, "urls")
        return found.urls | Group() | "Emit" >> Step(lambda urls: ((u, u) for u in items(urls)))


def _list(_: bytes, patterns: list[str], access: Access) -> Iterator[Send]:
    urls = listing.list_files(patterns, access.storage_options)
    _announce(len(urls))
    walking.report(urls.skipped)
    return _spread(urls)


def _announce(files: int) -> None:
    events.expect("Checking", files)
    events.expect("Opening", files)


def _spread(elements: Sequence[object]) -> Iterator[Send]:
    """Sends the elements in batches of neighbours, since those will mostly fill the same chunks."""
    size = grid.ceil_div(len(elements), _MOST_BATCHES)
    return (Send("urls", element, number // size) for number, element in enumerate(elements))


def _numbered(_: bytes, urls: Sequence[str]) -> Iterator[Send]:
    """Sends the files of a sample sheet, each with its row number as its key."""
    _announce(len(urls))
    return _spread(list(enumerate(urls)))


class Open(beam.PTransform):
    """The base of the openers. It checks and pins all sources, and then calls `opener` on groups.

    `check_name` may refuse a source by its name. It sees them all before any is opened. The other
    keywords are those of `Unpacking`.
    """

    def __init__(
        self,
        access: Access,
        opener: Opener,
        materialize: NetCDFMaterialize,
        check_name: Callable[[str], object] | None = None,
        max_skipped: int = 0,
        **unpacking: Any,
    ) -> None:
        super().__init__()
        is_whole = isinstance(max_skipped, numbers.Integral) and not isinstance(max_skipped, bool)
        if not is_whole or max_skipped < 0:
            raise InvalidArgument(f"{max_skipped=} must be a number of files, from 0 up.")
        self._max_skipped = int(max_skipped)
        self._access = replace(access, ranged=materialize == "ranges")
        self._opener = opener
        self._materialize = materialize
        self._unpacking = Unpacking(self._access, check_name, **unpacking)
        self.opened = Opened(max_concurrency=access.max_concurrency)

    def display_data(self) -> dict[str, str]:
        cache = self._access.cache
        return {"materialize": self._materialize} | ({"cache": cache.name} if cache else {})

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        channel, unpacking = Channel.of(self._max_skipped), self._unpacking
        pin = PinSources(self._access, stages=True, unpacking=unpacking, channel=channel)
        each = recomputing.marking(open_group, elements)
        step = Step(each, unpacking, self._opener, channel, outputs=("bad",))
        tried = elements | "Check" >> pin | "Open" >> step
        opened, bad = recomputing.agreed(tried.main, tried.bad, "Open")
        if self._max_skipped:  # Otherwise the first bad file decides, and no count is needed.
            bad | "Skipped" >> Judge(channel)
        upstream.mark(opened, self.opened)
        return channel.offer(opened, bad)


@beam.typehints.with_output_types(tuple[Any, xr.Dataset])
class OpenNetCDF(Open):
    """Turns a URL, or `(key, URL or fsspec file)`, into `(key, xarray.Dataset)`.

    Every source is checked and pinned to its current version before any is opened. A zip or a tar
    gives an element for each of its members. A writer names all bad files in one refusal.

        p | beam.Create(urls) | OpenNetCDF(drop_variables=["qc_flags"])

    Args:
        materialize: "staged" gives a lazy dataset that any worker can read, by copying the file
            to its own disk. "memory" gives a loaded one with no tie to its source. "ranges"
            is lazy too, but copies no file of over 2 MiB. It is for `WriteReferences`.
        staging_dir: Where each worker keeps its copies. By default a temporary folder.
        staging_limit: The most that the copies on one machine may take, like "20GB".
        cache: A place that all workers reach. The origin is then fetched only once.
        max_concurrency: The most requests to the origin at one time, over the whole job.
        storage_options: For the sources' fsspec filesystem.
        open_kwargs: Decoding options of `xarray.open_dataset`, and `group` or `engine`.
        drop_variables: Variables to leave out.
        from_name: A pattern like "sst_{time:%Y%m%d}.nc", whose fields become scalar coordinates.
        max_skipped: How many missing or unreadable files the whole job may leave out. A writer
            lists them in `WriteResult.skipped`. One that is forbidden or unavailable never counts.

    Raises:
        StorageCheckFailed: A source cannot be read, or a worker has no room for it.
        SourceChanged: A source was replaced while the job ran.
        UnreadableFile: A file is damaged, or is not netCDF.
        SchemaConflict: A variable has a type that xarray and Zarr cannot carry, or a file's name
            does not match `from_name`.
        TooLarge: A file does not fit in memory mode.
    """

    def __init__(
        self,
        materialize: NetCDFMaterialize = "staged",
        *,
        staging_dir: Place | None = None,
        staging_limit: int | str | None = None,
        cache: Place | None = None,
        max_concurrency: int | None = None,
        storage_options: Mapping[str, object] | None = None,
        open_kwargs: Mapping[str, object] | None = None,
        drop_variables: str | Iterable[str] | None = None,
        from_name: str | None = None,
        max_skipped: int = 0,
    ) -> None:
        access = Access.of(staging_dir, staging_limit, cache, max_concurrency, storage_options)
        options = OpenOptions.of(materialize == "memory", drop_variables, open_kwargs or {})
        pattern = None if from_name is None else NamePattern(from_name)
        opener = partial(open_datasets, options=options, pattern=pattern)
        check_choice(materialize, NetCDFMaterialize, "materialize")
        check_name = pattern.fields if pattern else None
        super().__init__(
            access, opener, materialize, check_name, max_skipped, whole_files=options.names_backend
        )
        self.opened = replace(self.opened, pattern=pattern)


def open_datasets(
    sources: Sequence[Source],
    access: Access,
    _: Channel,
    options: OpenOptions,
    pattern: NamePattern | None,
) -> Iterator[xr.Dataset]:
    """The `Opener` for netCDF. The fields of `pattern` become scalar coordinates."""
    recorded = pattern and scrub(pattern.pattern)

    def named(dataset: xr.Dataset) -> xr.Dataset:
        if pattern is None:
            return dataset
        return with_method(with_name_fields(dataset, pattern), from_name=recorded)

    return map(named, open_netcdf(access.ready(sources, whole=False), options))


@beam.typehints.with_output_types(tuple[Any, Any])
class OpenH5AD(Open):
    """Turns a URL, or `(key, URL or fsspec file)`, into `(key, StagedAnnData or AnnData)`.

    It reads h5ad files and Cell Ranger's .h5 and mtx matrices, also in zip and tar archives.

        p | ListFiles("gs://bucket/samples/") | OpenH5AD()
        p | OpenH5AD(samples="samples.csv", x="raw", drop=["obsp"])

    Args:
        materialize: "staged" gives a handle of a few hundred bytes, with `obs`, `var`, `shape`,
            `n_obs`, `n_vars`, the names of its `layers`, `has_raw`, indexing and `to_memory()`. Its
            file is read, and may be refused, on first use. "memory" gives an AnnData.
        staging_dir, staging_limit, cache, max_concurrency, storage_options, max_skipped: As in
            `OpenNetCDF`.
        samples: A CSV or TSV file, read at once, or a DataFrame. Its `path` column names files, and
            its other columns go into `obs`. At the start of a pipeline it lists the files, with
            their row numbers as keys.
        x: "raw", "layers/NAME" or "X": the matrix that becomes X. Of several, in a list or with
            commas, each file takes the first that it has.
        drop: What to leave unread, like "raw", "obsm", "layers/scaled" or "obs/doublet".
        var_index: The column of `var` that names the genes, in `raw` too. Of several, each file
            takes the first that it has, where "index" is the index itself.
        gene_symbols: The same for the symbols, in which `qc_vars` seeks its patterns. By default
            they are the names that `var_index` replaced, or else the index.
        keep_genes: A pandas expression over each file's `var`, like
            "feature_types == 'Gene Expression'". No later step sees the other genes, but in `raw`.
        from_name: A pattern like "{donor}_{tissue}.h5ad", whose fields go into `obs`.

    Raises:
        StorageCheckFailed, SourceChanged, TooLarge: As in `OpenNetCDF`.
        InvalidArgument: The sample sheet cannot be read, or gives a file twice.
        SchemaConflict: A file has no row in `samples`, does not match `from_name`, or lacks what
            `x`, `var_index` or `gene_symbols` names.
        UnreadableFile: A file is damaged, or is not h5ad.
    """

    def __init__(
        self,
        materialize: Materialize = "staged",
        *,
        staging_dir: Place | None = None,
        staging_limit: int | str | None = None,
        cache: Place | None = None,
        max_concurrency: int | None = None,
        storage_options: Mapping[str, object] | None = None,
        samples: Place | pd.DataFrame | None = None,
        x: str | Iterable[str] | None = None,
        drop: str | Iterable[str] | None = None,
        var_index: str | Iterable[str] | None = None,
        gene_symbols: str | Iterable[str] | None = None,
        keep_genes: str | None = None,
        from_name: str | None = None,
        max_skipped: int = 0,
    ) -> None:
        # anndata takes a second to import, which a netCDF job need not pay.
        from beam_io.h5ad.read import opening
        from beam_io.h5ad.read.choices import Choices
        from beam_io.h5ad.read.matrix_market import MatrixMarket

        check_choice(materialize, Materialize, "materialize")
        access = Access.of(staging_dir, staging_limit, cache, max_concurrency, storage_options)
        choices = Choices.of(x, drop, var_index, gene_symbols, keep_genes)
        pattern = None if from_name is None else NamePattern(from_name)
        self.sheet = None if samples is None else Sheet.of(samples, access.storage_options)
        known = partial(constants, self.sheet, pattern)
        given = vars(choices) | {"from_name": scrub(from_name or ""), "samples": bool(self.sheet)}
        options = json.dumps({name: own for name, own in given.items() if own}, sort_keys=True)
        opener = opening.Opener(materialize == "memory", choices, known, options)
        check_name = known if self.sheet or pattern else None
        super().__init__(
            access, opener, materialize, check_name, max_skipped, matrix_maker=MatrixMarket
        )
        self.opened = replace(self.opened, pattern=pattern, sheet=self.sheet)

    def expand(self, elements: beam.PCollection | beam.pvalue.PBegin) -> beam.PCollection:
        if isinstance(elements, beam.pvalue.PBegin) or elements is elements.pipeline:
            if self.sheet is None:
                raise InvalidArgument("OpenH5AD needs URLs before it, or samples that list them.")
            begin = start(elements.pipeline)
            found = begin | "List" >> Step(_numbered, self.sheet.urls, outputs=("urls",))
            elements = found.urls | Group() | "Emit" >> Step(items)
        return super().expand(elements)
