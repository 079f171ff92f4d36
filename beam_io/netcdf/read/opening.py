"""Opens pinned sources as xarray datasets.

`readers` knows the kinds of source. This module batches them, and finishes their datasets.
"""

import collections
import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import xarray as xr

from beam_io.cached import cached_property
from beam_io.engine.plan import check_loadable
from beam_io.errors import InvalidArgument
from beam_io.netcdf.compute.operators import defer_arithmetic
from beam_io.netcdf.inheritance.lineage import record
from beam_io.netcdf.method import with_method
from beam_io.netcdf.provenance import DatasetProvenance
from beam_io.netcdf.read.contents import PRELOADED_ELEMENTS
from beam_io.netcdf.read.decoding import DECODERS
from beam_io.netcdf.read.readers import GRIB_KWARGS, NETCDF_ENGINES, Reading, Recognised, recognise
from beam_io.storage.prefetch import may_run_ahead
from beam_io.storage.source import Source
from beam_io.text import did_you_mean

_BATCH_FILES = 32
"""The most files that are opened together."""
_WORTH_TRACING = 4
"""The number of files from which it pays to record how HDF5 reads a header, for reuse."""


@dataclass(frozen=True)
class OpenOptions:
    """The options of `OpenNetCDF` that decide how a file becomes a dataset."""

    load: bool = False
    drop_variables: frozenset[str] = frozenset()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    """The user's keyword arguments for `xarray.open_dataset`."""

    @classmethod
    def of(
        cls, load: bool, drop: str | Iterable[str] | None, kwargs: Mapping[str, Any]
    ) -> "OpenOptions":
        """Checks the keyword arguments, and moves their `drop_variables` to its own field."""
        kwargs = dict(kwargs)
        names = [
            name
            for given in (drop, kwargs.pop("drop_variables", None))
            for name in ([given] if isinstance(given, str) else given or ())
        ]
        known = (*DECODERS, "decode_cf", "engine", "group", "chunks", *GRIB_KWARGS)
        if kwargs.get("engine") in NETCDF_ENGINES:
            for name in kwargs.keys() - known:
                raise InvalidArgument(
                    f"open_kwargs has {name!r}, which does not apply to netCDF files here."
                    f"{did_you_mean(name, known)} It takes: {', '.join(known)}."
                )
        return cls(load, frozenset(names), kwargs)

    @property
    def names_backend(self) -> bool:
        """Whether the user names an engine for a format that no reader here knows."""
        return self.kwargs.get("engine") not in (*NETCDF_ENGINES, "cfgrib")

    @cached_property
    def reading(self) -> Reading:
        """What lasts between calls of `open_netcdf`. Each copy of a step starts with its own."""
        return Reading(self.kwargs, self.drop_variables)

    @cached_property
    def recorded(self) -> dict[str, Any]:
        """The options that decide the values, as JSON for the manifest.

        Those of other engines are left out, since they may be secrets.
        """
        plain = (bool, int, str, dict, list)
        kwargs = {
            name: json.loads(json.dumps(value, default=lambda own: type(own).__name__))
            for name, value in self.kwargs.items()
            if name in (*DECODERS, "decode_cf", "group", *GRIB_KWARGS) and isinstance(value, plain)
        }
        return {"open_kwargs": kwargs, "drop_variables": sorted(self.drop_variables)}


def open_netcdf(sources: Iterable[Source], options: OpenOptions) -> Iterator[xr.Dataset]:
    """Yields a dataset for each source, which reads on demand unless `options.load` is set.

    Files are opened in batches, one phase at a time, so that the code of h5py and of xarray stays
    in the processor's cache. Where files are alike, both libraries work on the first alone.
    """
    reading = options.reading
    for some in _batches(sources):
        reading.traces.worthwhile |= len(some) >= _WORTH_TRACING
        for headers in _read_batch(some, reading):
            waiting = collections.deque(_open_lazily(found, options) for found in headers)
            headers.clear()
            while waiting:
                # Off the queue first, so that no loaded dataset is held beyond its turn.
                yield _finished(waiting.popleft(), options)


def _read_batch(sources: Iterable[Source], reading: Reading) -> Iterator[list[Recognised]]:
    """Reads the sources' headers, and yields them in lists that may be decoded together.

    A list ends early once its axes are long, or their decoded times would all be held at once.
    """
    some, held = [], 0
    for source in sources:
        some.append(recognise(source, reading))
        held += some[-1].contents.steps if some[-1].contents else 0
        if held > PRELOADED_ELEMENTS:
            yield some
            some, held = [], 0
    yield some


def _batches(sources: Iterable[Source]) -> Iterator[list[Source]]:
    """Groups the sources into batches.

    A batch ends early where staging has little room, since the next file would evict a copy that is
    still needed.
    """
    some: list[Source] = []
    for source in sources:
        some.append(source)
        if len(some) == _BATCH_FILES or (source.remote and not may_run_ahead(source)):
            yield some
            some = []
    yield some


def _open_lazily(found: Recognised, options: OpenOptions) -> xr.Dataset:
    """Makes a source's lazy dataset with its reader, and attaches its provenance."""
    source, contents = found.source, found.contents
    dataset, notes = found.open()
    dataset.encoding["source"] = source.name
    unmatched = tuple(sorted(contents.unmatched)) if contents else ()
    DatasetProvenance(source.origin, dict(dataset.sizes), unmatched, notes=notes).attach(dataset)
    return with_method(dataset, **options.recorded)


def _finished(dataset: xr.Dataset, options: OpenOptions) -> xr.Dataset:
    """Records the dataset's lineage, and then loads or chunks it as the options ask."""
    defer_arithmetic(dataset)
    outline = record(dataset, options.drop_variables)
    if options.load:
        check_loadable(dataset.encoding["source"], dataset.nbytes)
        chunks, dataset = None, dataset.load()
        for variable in outline.support.values():
            variable.load()
    else:
        chunks = options.kwargs.get("chunks")
    # A dataset pickles its close function, and with it whatever that function holds.
    dataset.set_close(None)
    return dataset if chunks is None else dataset.chunk(chunks)
