"""The kinds of source that become datasets. `READERS` is the one place that lists them."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import xarray as xr

from beam_io.engine.layout import Note
from beam_io.errors import InvalidArgument
from beam_io.hdf5.files import File, peek_file
from beam_io.hdf5.traces import Traces
from beam_io.netcdf.description import DatasetDescription, VariableBlock
from beam_io.netcdf.read import classic, netcdf4, zarr_stores
from beam_io.netcdf.read.contents import Contents, contents_of
from beam_io.netcdf.read.decoding import DECODERS, decode_contents
from beam_io.netcdf.read.grib import open_grib
from beam_io.netcdf.read.grib.describing import describe_with_messages
from beam_io.netcdf.read.header import Group
from beam_io.netcdf.read.other_backends import open_with_engine
from beam_io.netcdf.read.templates import Templates
from beam_io.netcdf.xarray_internals import DatasetParts, opened_dataset
from beam_io.storage.source import Source
from beam_io.stores.opening import open_store

NETCDF_ENGINES = (None, "netcdf4", "h5netcdf", "scipy")
GRIB_KWARGS = ("filter_by_keys", "full_names", "values_dtype")
"""The `open_kwargs` for GRIB that need no engine named beside them."""
Opened = tuple[xr.Dataset, tuple[Note, ...]]
"""A lazy dataset, and what the job's result should say about it."""
Described = Iterator[VariableBlock | DatasetDescription]
Describe = Callable[[object], Described]
"""A function that describes any dataset to the planner, whatever its source."""


class Reading:
    """The user's options, and what readers keep from one source to the next."""

    def __init__(self, kwargs: Mapping[str, Any], drop: frozenset[str]) -> None:
        self.kwargs, self.drop = kwargs, drop
        self.traces = Traces()
        self.templates = Templates(not kwargs.keys() & {"decode_times", "use_cftime"})

    def __reduce__(self) -> tuple[object, ...]:
        return Reading, (self.kwargs, self.drop)


@dataclass(frozen=True)
class Reader:
    """Opens one kind of source. A subclass has `takes` or `recognises`, and `open`."""

    reading: Reading

    def takes(self, source: Source) -> bool:
        """Says whether the source is this reader's own, whatever its bytes. None are then read."""
        return False

    def recognises(self, file: File) -> bool:
        """Says whether the file is this reader's own, judging by `file.head`."""
        return False

    def read_contents(self, file: File, source: Source) -> Contents | None:
        """Reads what `open` needs while the file is at hand, which may be by range."""
        return None

    def read_in_place(self, source: Source) -> Contents | None:
        """Reads what `open` needs of a source that this reader `takes`."""
        return None

    def open(self, source: Source, contents: Contents | None) -> Opened:
        """Returns a dataset that holds no path and no open file, so that any worker can read it."""
        raise NotImplementedError

    @staticmethod
    def has_more_to_say(dataset: xr.Dataset) -> bool:
        """Says whether the dataset is of this reader's kind, and needs its `describe`."""
        return False

    @staticmethod
    def describe(dataset: xr.Dataset, plainly: Describe) -> Described:
        """Yields what `plainly` does, with what else the planner must know of this kind."""
        raise NotImplementedError


class NetCDF4(Reader):
    def recognises(self, file: File) -> bool:
        return file.is_hdf5

    def read_header(self, file: File) -> dict[str, Group]:
        return netcdf4.read_header(file, self.reading.traces)

    def read_contents(self, file: File, source: Source) -> Contents:
        reading = self.reading
        for name in reading.kwargs.keys() & GRIB_KWARGS:
            raise InvalidArgument(
                f"open_kwargs has {name}, which is for GRIB, and {file.name} is netCDF.\n"
                "Take it out. To choose variables, use drop_variables (--drop-variables)."
            )
        groups = self.read_header(file)
        return contents_of(groups, file, source, reading.kwargs, reading.drop, reading.traces)

    def open(self, source: Source, contents: Contents | None) -> Opened:
        assert contents is not None
        decode = partial(decode_contents, source, contents, self.reading.kwargs)
        return self.reading.templates.open(source, contents, decode), ()


class NetCDF3(NetCDF4):
    """The classic formats, which differ from netCDF-4 only in how their header is read."""

    def recognises(self, file: File) -> bool:
        return file.head[:4] in (b"CDF\x01", b"CDF\x02", b"CDF\x05")

    def read_header(self, file: File) -> dict[str, Group]:
        return classic.read_header(file)


class ZarrStore(NetCDF4):
    """A Zarr store or an Icechunk repository, whose header is decoded as a netCDF file's is."""

    _KWARGS = (*DECODERS, "decode_cf", "group", "chunks", "engine")

    def takes(self, source: Source) -> bool:
        return source.is_store

    def recognises(self, file: File) -> bool:
        return False

    def read_in_place(self, source: Source) -> Contents:
        store, reading = open_store(source), self.reading
        for name in sorted(reading.kwargs.keys() - self._KWARGS):
            raise InvalidArgument(
                f"open_kwargs has {name}, which does not apply to the store {source.name}.\n"
                f"Take it out. A store takes: {', '.join(self._KWARGS)}."
            )
        groups = zarr_stores.read_header(store)
        # Neither traces nor chunk indexes apply, which are all that would need a file.
        file, source = cast(File, store), replace(source, ranged=False)
        return contents_of(groups, file, source, reading.kwargs, reading.drop, Traces())

    def open(self, source: Source, contents: Contents | None) -> Opened:
        dataset, group = super().open(source, contents)[0], self.reading.kwargs.get("group")
        return zarr_stores.without_filled_steps(dataset, open_store(source), group)


class GRIB(Reader):
    _START = re.compile(rb"GRIB|[\0-\x04\r\n -~]+GRIB...[\x01\x02]", re.DOTALL)
    """A message, perhaps after the text with which weather services head a bulletin."""

    def takes(self, source: Source) -> bool:
        engine = self.reading.kwargs.get("engine")
        return engine == "cfgrib" or getattr(engine, "__name__", None) == "CfGribBackend"

    def recognises(self, file: File) -> bool:
        return bool(self._START.match(file.head))

    def open(self, source: Source, contents: Contents | None) -> Opened:
        dataset, notes = open_grib(source, self.reading.kwargs, self.reading.drop)
        return as_opened(dataset), notes

    @staticmethod
    def has_more_to_say(dataset: xr.Dataset) -> bool:
        return any("encode_cf" in variable.encoding for variable in dataset.variables.values())

    @staticmethod
    def describe(dataset: xr.Dataset, plainly: Describe) -> Described:
        return describe_with_messages(plainly, dataset)


class OtherBackend(Reader):
    """Whichever of xarray's engines the user names."""

    def takes(self, source: Source) -> bool:
        return self.reading.kwargs.get("engine") not in NETCDF_ENGINES

    def open(self, source: Source, contents: Contents | None) -> Opened:
        return as_opened(open_with_engine(source, self.reading.kwargs, self.reading.drop)), ()


def as_opened(dataset: xr.Dataset) -> xr.Dataset:
    """Returns a reader's new dataset with the behaviour of one from `xarray.open_dataset`."""
    return opened_dataset(DatasetParts(dataset.variables, dataset.coords, dataset.attrs))


READERS: tuple[type[Reader], ...] = (ZarrStore, NetCDF4, NetCDF3, GRIB, OtherBackend)
"""The first that takes a source opens it, or else the first that recognises its bytes."""


@dataclass(frozen=True)
class Recognised:
    """A source with its reader. It remembers the bytes that were read, so later copies agree."""

    source: Source
    reader: Reader
    contents: Contents | None = None

    def open(self) -> Opened:
        return self.reader.open(self.source, self.contents)


def recognise(source: Source, reading: Reading) -> Recognised:
    """Finds the source's reader, and lets it read the header. It refuses a source with none."""
    readers = [kind(reading) for kind in READERS]
    for reader in readers:
        if reader.takes(source):
            return Recognised(source, reader, reader.read_in_place(source))

    def by_content(file: File) -> tuple[Reader, Contents | None]:
        for reader in readers:
            if reader.recognises(file):
                return reader, reader.read_contents(file, source)
        raise file.of_no_known_kind()

    found, bound = peek_file(
        source, by_content, is_known=lambda file: any(own.recognises(file) for own in readers)
    )
    return Recognised(bound, *found)


def describe_by_kind(dataset: object, plainly: Describe) -> Described:
    """Describes a dataset through the reader that has more to say of it, or else `plainly`."""
    if isinstance(dataset, xr.Dataset):
        for kind in READERS:
            if kind.has_more_to_say(dataset):
                return kind.describe(dataset, plainly)
    return plainly(dataset)
