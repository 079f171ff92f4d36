"""Opening a pinned source as an xarray dataset."""

import collections
import contextlib
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import astuple, dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import AbstractDataStore, BackendEntrypoint, StoreBackendEntrypoint
from xarray.core import indexing

from beam_io.cached import cached_property
from beam_io.engine.plan import check_loadable
from beam_io.errors import BeamIOError, InvalidArgument, SchemaConflict, UnreadableFile
from beam_io.hdf5.files import File, peek_file
from beam_io.hdf5.traces import Traces
from beam_io.netcdf.axis_memory import check_opening_fits
from beam_io.netcdf.cf.coding import PACKING, TIME, Coding
from beam_io.netcdf.cf.epochs import respelled
from beam_io.netcdf.inheritance.lineage import NOTES, record
from beam_io.netcdf.method import with_method
from beam_io.netcdf.read import classic, netcdf4, provenance
from beam_io.netcdf.read.grib import open_grib
from beam_io.netcdf.read.header import Contents, Group, RawVariable, SourceArray, copied, read_whole
from beam_io.netcdf.read.lazy_variables import FileVariable, LazyValues
from beam_io.netcdf.read.other_backends import open_with_engine
from beam_io.netcdf.read.templates import Templates
from beam_io.netcdf.virtual.chunk_index import note_indexes
from beam_io.quiet import quiet
from beam_io.storage.prefetch import may_run_ahead
from beam_io.storage.source import Source
from beam_io.text import did_you_mean, listed, unknown_name

ORIGIN = "beam_io_origin"
"""The key in `Dataset.encoding` that names the source and its version."""
UNMATCHED = "beam_io_unmatched"
"""The key in `Dataset.encoding` for names in `drop_variables` that the file lacks."""
SIZES = "beam_io_sizes"
"""The key in `Dataset.encoding` for the size that each dimension has in the file."""

_DECODERS = (
    "mask_and_scale",
    "decode_times",
    "decode_timedelta",
    "concat_characters",
    "decode_coords",
    "use_cftime",
)
_NETCDF_ENGINES = (None, "netcdf4", "h5netcdf", "scipy")
_PRELOADED_ELEMENTS = 2**16
_IN_STEP = 32
_WORTH_TRACING = 4


@dataclass(frozen=True)
class OpenOptions:
    load: bool = False
    drop_variables: frozenset[str] = frozenset()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    """For `xarray.open_dataset`."""

    @classmethod
    def of(
        cls, load: bool, drop: str | Iterable[str] | None, kwargs: Mapping[str, Any]
    ) -> "OpenOptions":
        kwargs = dict(kwargs)
        names = [
            name
            for given in (drop, kwargs.pop("drop_variables", None))
            for name in ([given] if isinstance(given, str) else given or ())
        ]
        known = (*_DECODERS, "decode_cf", "engine", "group", "chunks", "filter_by_keys")
        if kwargs.get("engine") in _NETCDF_ENGINES:
            for name in kwargs.keys() - known:
                raise InvalidArgument(
                    f"open_kwargs has {name!r}, which does not apply to netCDF files here."
                    f"{did_you_mean(name, known)} It takes: {', '.join(known)}."
                )
        return cls(load, frozenset(names), kwargs)

    @cached_property
    def recorded(self) -> dict[str, object]:
        """For the manifest: what decides the values. Other engines' options may be secrets."""
        plain = (bool, int, str, dict, list)
        kwargs = {
            name: json.loads(json.dumps(value, default=lambda own: type(own).__name__))
            for name, value in self.kwargs.items()
            if name in (*_DECODERS, "decode_cf", "group", "filter_by_keys")
            and isinstance(value, plain)
        }
        return {"open_kwargs": kwargs, "drop_variables": sorted(self.drop_variables)}


def open_netcdf(sources: Iterable[Source], options: OpenOptions) -> Iterator[xr.Dataset]:
    """Datasets that read from their sources on demand, or with `options.load` have no tie to them.

    Several files take each step in turn. h5py, xarray and what follows then run while their code is
    still in the processor's cache. Where files are alike, h5py and xarray work on the first alone.
    """
    traces = Traces()
    templates = Templates(not options.kwargs.keys() & {"decode_times", "use_cftime"})
    for some in _in_step(sources):
        traces.worthwhile |= len(some) >= _WORTH_TRACING
        for headers in _headers(some, options, traces):
            waiting = collections.deque(
                _lazy(source, found, options, templates) for found, source in headers
            )
            headers.clear()
            while waiting:
                # Off the queue first, so that no loaded dataset is held beyond its turn.
                yield _finished(waiting.popleft(), options)


def _headers(
    sources: Iterable[Source], options: OpenOptions, traces: Traces
) -> Iterator[list[tuple[Contents | None, Source]]]:
    """Files with long axes go alone, or their decoded times would all be held at once."""
    some, held = [], 0
    for source in sources:
        some.append(_peek(source, options, traces))
        held += some[-1][0].steps if some[-1][0] else 0
        if held > _PRELOADED_ELEMENTS:
            yield some
            some, held = [], 0
    yield some


def _in_step(sources: Iterable[Source]) -> Iterator[list[Source]]:
    """Where staging is tight, a file goes alone: the next would evict its copy."""
    some: list[Source] = []
    for source in sources:
        some.append(source)
        if len(some) == _IN_STEP or (source.remote and not may_run_ahead(source)):
            yield some
            some = []
    yield some


def _peek(source: Source, options: OpenOptions, traces: Traces) -> tuple[Contents | None, Source]:
    if options.kwargs.get("engine") not in _NETCDF_ENGINES:
        return None, source
    return peek_file(source, lambda file: _read(file, source, options, traces))


def _lazy(
    source: Source, contents: Contents | None, options: OpenOptions, templates: Templates
) -> xr.Dataset:
    engine = options.kwargs.get("engine") or "cfgrib"
    if contents is not None:
        dataset = templates.open(source, contents, lambda: _assemble(source, contents, options))
    elif engine == "cfgrib" or getattr(engine, "__name__", None) == "CfGribBackend":
        dataset, notes = open_grib(source, options.kwargs, options.drop_variables)
        dataset = _as_opened(dataset)
        dataset.encoding |= {NOTES: notes} if notes else {}
    else:
        dataset = _as_opened(open_with_engine(source, options.kwargs, options.drop_variables))
    dataset.encoding |= {"source": source.name, ORIGIN: astuple(source.origin)}
    dataset.encoding[SIZES] = dict(dataset.sizes)
    return with_method(dataset, **options.recorded)


def _finished(dataset: xr.Dataset, options: OpenOptions) -> xr.Dataset:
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


def _read(file: File, source: Source, options: OpenOptions, traces: Traces) -> Contents | None:
    if file.kind == "grib":
        return None
    if "filter_by_keys" in options.kwargs:
        raise InvalidArgument(
            f"open_kwargs has filter_by_keys, which is for GRIB, and {file.name} is netCDF.\n"
            "Choose its variables with drop_variables (--drop-variables) instead."
        )
    groups = (
        classic.read_header(file) if file.kind == "classic" else netcdf4.read_header(file, traces)
    )
    if (chosen := options.kwargs.get("group")) is not None:
        if chosen.strip("/") not in groups:
            valid = [group or "/" for group in groups]
            raise SchemaConflict(
                f"{file.name}: {unknown_name(chosen, valid, 'group', 'open_kwargs')}"
            )
        groups = {"": groups[chosen.strip("/")]}
        groups[""].dims = {dim: dim for dim in groups[""].dims}

    matched: set[str] = set()
    unsupported, wanted, spelled, complete = {}, {}, {}, True
    for path, group in groups.items():
        for name, variable in group.variables.items():
            if numbers := _packing_from_text(variable):
                group.variables[name] = variable = replace(variable, attrs=variable.attrs | numbers)
            if isinstance(units := variable.attrs.get("units"), str) and respelled(units) != units:
                spelled[path, name], attrs = units, variable.attrs | {"units": respelled(units)}
                group.variables[name] = replace(variable, attrs=attrs)
        bounds = {v.attrs.get("bounds") for v in group.variables.values() if _is_time(v)}
        for name, variable in list(group.variables.items()):
            if dropped := options.drop_variables & {name, _qualified(path, name)}:
                matched |= dropped
                del group.variables[name]
            elif variable.unsupported:
                unsupported[_qualified(path, name)] = variable.unsupported
            elif keys := _text_packing(variable):
                unsupported[_qualified(path, name)] = f"a {keys[0]} that is no number"
            elif (is_index := variable.dims == (name,)) or (
                _is_time(variable) or name in bounds or variable.array.dtype.kind in "OS"
            ):
                if is_index or math.prod(variable.array.shape) <= _PRELOADED_ELEMENTS:
                    wanted[path, name] = variable
                else:
                    complete = False
    if unsupported:
        raise SchemaConflict(
            f"In {file.name}, "
            f"{listed((f'{n!r} has {what}' for n, what in unsupported.items()), 20)}, "
            "which Zarr and xarray cannot carry.\nLeave it out with drop_variables "
            f"(--drop-variables {','.join(unsupported)})."
        )
    check_opening_fits(
        file.name, [(v.array.shape, v.attrs) for v in wanted.values()], options.kwargs
    )
    preloaded = {key: _preload(file, v.array, traces) for key, v in wanted.items()}
    if source.ranged:
        lazy = ((p, n, v) for p, group in groups.items() for n, v in group.variables.items())
        note_indexes(file, source, (v.array for p, n, v in lazy if (p, n) not in preloaded), traces)
    return Contents(groups, preloaded, spelled, options.drop_variables - matched, complete)


def _preload(file: File, array: SourceArray, traces: Traces) -> np.ndarray:
    read = partial(read_whole, array)
    long = math.prod(array.shape) > _PRELOADED_ELEMENTS
    return read(file) if long else traces.read(file, array, read).copy()


def _text_packing(variable: RawVariable) -> list[str]:
    """The packing attributes that are text. xarray fails on them once it reads the values."""
    return [k for k in ("scale_factor", "add_offset") if isinstance(variable.attrs.get(k), str)]


def _packing_from_text(variable: RawVariable) -> dict[str, np.float64]:
    numbers = {}
    for key in _text_packing(variable):
        with contextlib.suppress(ValueError):
            numbers[key] = np.float64(str(variable.attrs[key]))
    return numbers


def _is_time(variable: RawVariable) -> bool:
    return "since" in str(variable.attrs.get("units", ""))


def _qualified(group: str, name: object) -> str:
    return f"{group}/{name}" if group else str(name)


def _assemble(source: Source, contents: Contents, options: OpenOptions) -> xr.Dataset:
    """One dataset for the whole file. Members of groups are named "group/name"."""
    try:
        decoded = {path: _decode(source, path, contents, options) for path in contents.groups}
        dataset = decoded[""] if len(decoded) == 1 else _flatten(decoded, contents.groups)
        dataset = _as_opened(dataset)
    except BeamIOError:
        raise
    except (ValueError, TypeError, KeyError, OverflowError, AttributeError) as error:
        detail = " ".join([str(error), *getattr(error, "__notes__", ())])
        detail = detail.partition(" with value ")[0]
        raise UnreadableFile(
            f"xarray cannot decode {source.name}: {detail}\n"
            "Leave the variable out with drop_variables (--drop-variables), or set open_kwargs."
        ) from None
    unlimited = {group.dims[dim] for group in contents.groups.values() for dim in group.unlimited}
    dataset.encoding = {"unlimited_dims": unlimited & set(dataset.dims)}
    if contents.unmatched:
        dataset.encoding[UNMATCHED] = tuple(sorted(contents.unmatched))
    return dataset


def _flatten(decoded: dict[str, xr.Dataset], groups: dict[str, Group]) -> xr.Dataset:
    variables, coordinates, attrs = {}, [], dict(decoded[""].attrs)
    for path, dataset in decoded.items():
        attrs |= {f"{path}/": dict(dataset.attrs)} if path else {}
        coordinates += [_qualified(path, name) for name in dataset.coords]
        for name, variable in dataset.variables.items():
            renamed = variable.to_base_variable()
            renamed.dims = tuple(groups[path].dims[str(dim)] for dim in variable.dims)
            variables[_qualified(path, name)] = renamed
    return xr.Dataset(variables, attrs=attrs).set_coords(coordinates)


def _decode(source: Source, path: str, contents: Contents, options: OpenOptions) -> xr.Dataset:
    """xarray decodes the group. Then each lazy variable gets an array that can be traced."""
    group = contents.groups[path]
    decoders = {name: value for name, value in options.kwargs.items() if name in _DECODERS}
    if options.kwargs.get("decode_cf") is False:
        decoders = dict.fromkeys(_DECODERS[:-1], False)

    def raw(name: str) -> xr.Variable:
        variable = group.variables[name]
        data: Any = contents.preloaded.get((path, name))
        if data is None:
            plain = Coding.of(variable.array.dtype, {})
            data = indexing.LazilyIndexedArray(
                LazyValues(FileVariable.of(source, variable.array), plain, {})
            )
        return xr.Variable(variable.dims, data, copied(variable.attrs), _encoding(variable))

    def attempt(names: Iterable[str], **changes: Any) -> xr.Dataset:
        store = _Store({name: raw(name) for name in names}, group)
        with quiet():
            dataset = StoreBackendEntrypoint().open_dataset(store, **decoders | changes)
            for name, variable in dataset.variables.items():
                if (values := contents.preloaded.get((path, str(name)))) is not None:
                    _load_and_check(variable, values)
        return dataset

    try:
        dataset = attempt(group.variables)
    except (ValueError, OverflowError):
        failing = _undecodable(group, attempt)
        wanted = decoders.get("decode_times", True)
        dataset = attempt(
            group.variables, decode_times={n: n not in failing and wanted for n in group.variables}
        )
        for name in failing:
            for key in set(TIME) - group.variables[name].attrs.keys():
                dataset.variables[name].attrs.pop(key, None)

    owners = {str(v.attrs.get("bounds")): n for n, v in group.variables.items()}
    for name, stored in group.variables.items():
        variable = dataset.variables[name]
        # Bounds without units have those of their owner.
        spelled = contents.spelled.get(
            (path, name if "units" in stored.attrs else owners.get(name, ""))
        )
        provenance.record(variable, stored, spelled, contents.preloaded.get((path, name)))
        if variable.dims != (name,) and stored.array.dtype.kind not in "OS":
            attrs = {key: variable.encoding.get(key) for key in (*PACKING, *TIME)}
            attrs["dtype"] = None if "dtype" in variable.attrs else stored.attrs.get("dtype")
            coding = Coding.of(stored.array.dtype, attrs, variable.dtype)
            staged = LazyValues(FileVariable.of(source, stored.array), coding, variable.encoding)
            variable.data = indexing.LazilyIndexedArray(staged)
    return dataset


def _load_and_check(variable: xr.Variable, raw: np.ndarray) -> None:
    """xarray tries only the first and last time, and cftime turns a missing one into the epoch."""
    variable.load()
    if variable.dtype == object and "units" in variable.encoding:
        fills = [variable.encoding[key] for key in PACKING[:2] if key in variable.encoding]
        if np.isnan(raw).any() or any(np.isin(raw, fill).any() for fill in fills):
            raise ValueError("cftime cannot represent missing times")


def _undecodable(group: Group, attempt: Callable[[set[str]], xr.Dataset]) -> set[str]:
    """The time variables that fail to decode, each together with its bounds."""
    failing: set[str] = set()
    for name, variable in group.variables.items():
        if _is_time(variable):
            pair = {name, str(variable.attrs.get("bounds"))} & group.variables.keys()
            try:
                attempt(pair)
            except (ValueError, OverflowError):
                failing |= pair
    return failing


def _encoding(variable: RawVariable) -> dict[str, object]:
    array = variable.array
    encoding: dict[str, object] = {"dtype": str if array.dtype == object else array.dtype}
    encoding["original_shape"] = array.shape
    if variable.enum:
        encoding["dtype"] = np.dtype(array.dtype, metadata={"enum": dict(variable.enum)})
    if array.chunks:
        encoding["chunksizes"] = array.chunks
        encoding["preferred_chunks"] = dict(zip(variable.dims, array.chunks, strict=True))
    return encoding


@dataclass
class _Store(AbstractDataStore):
    members: dict[str, xr.Variable]
    group: Group

    def load(self) -> tuple[dict[str, xr.Variable], dict[str, object]]:
        return self.members, self.group.attrs


def _as_opened(dataset: xr.Dataset) -> xr.Dataset:
    """Passing through `xarray.open_dataset` lets users change lazy variables in place."""
    opened = xr.open_dataset(
        AbstractDataStore(),
        engine=_Backend,
        cache=True,
        create_default_indexes=False,
        decoded=dataset,
    )
    # The constructor makes indexes in a third of the time that open_dataset takes for them.
    coords = {name: opened.variables[name] for name in opened.coords}
    data = {name: variable for name, variable in opened.variables.items() if name not in coords}
    return xr.Dataset(data, coords, opened.attrs)


class _Backend(BackendEntrypoint):
    def open_dataset(self, filename_or_obj: object, **kwargs: Any) -> xr.Dataset:
        return kwargs["decoded"]
