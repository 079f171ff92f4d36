"""Opens sources lazily through other xarray backends."""

import contextlib
import pickle
import threading
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import xarray as xr

from beam_io.engine import grid
from beam_io.engine.grid import Region
from beam_io.engine.lazy_arrays import Buffers
from beam_io.errors import InvalidArgument, UnreadableFile
from beam_io.netcdf.cf.coding import Coding
from beam_io.netcdf.cf.epochs import respelled
from beam_io.netcdf.read.encoding import own_coding, plain_number
from beam_io.netcdf.read.lazy_variables import LazyValues, SourceSelection
from beam_io.storage import copies
from beam_io.storage.source import Source
from beam_io.values import native

# Nothing says that another backend's C library is thread-safe.
_lock = threading.Lock()


def open_with_engine(source: Source, kwargs: Mapping[str, Any], drop: Iterable[str]) -> xr.Dataset:
    """Returns a dataset whose arrays of numbers are read by the tasks that write them.

    It holds no path or open file, and so it can move to another worker. Indexes, scalars, times and
    text are loaded.
    """
    import cloudpickle

    kwargs = {key: value for key, value in kwargs.items() if key != "chunks"}
    kwargs |= {"drop_variables": sorted(drop), "cache": False}
    if isinstance(engine := kwargs["engine"], str) and engine not in xr.backends.list_engines():
        raise InvalidArgument(
            f"{source.name} needs xarray's {engine!r} engine. Install its package."
        )
    pickled = cloudpickle.dumps(kwargs)
    with _opened(source, kwargs) as dataset:
        lazy = dataset.copy()
        for name, variable in lazy.variables.items():
            variable.encoding.pop("source", None)
            if name in lazy.xindexes or not variable.ndim or variable.dtype.kind not in "biufc":
                with _naming_damage(source, name):
                    variable.load()
            else:
                variable.data = _lazy_values(source, pickled, name, variable).as_lazy_data()
    lazy.encoding.pop("source", None)
    return lazy


@dataclass(frozen=True, eq=False)
class _BackendVariable(SourceSelection):
    """A selection from a variable as a backend decodes it. Each read opens the source once."""

    kwargs: bytes
    """The pickled arguments of `xarray.open_dataset`, whose engine may be a class of the user's."""
    name: Hashable

    def _address(self) -> tuple[object, ...]:
        return (self.name,)

    def read_into(self, outs: Buffers) -> None:
        def read(box: Region, out: np.ndarray) -> None:
            out[...] = dataset.variables[self.name][grid.slices(box)].values

        with (
            _opened(self.source, pickle.loads(self.kwargs)) as dataset,
            _naming_damage(self.source, self.name),
        ):
            self._fill(read, outs[0])


def _lazy_values(source: Source, kwargs: bytes, name: Hashable, like: xr.Variable) -> LazyValues:
    """Returns a variable's values, which a task recodes if its encoding packs or masks them."""
    dtype, preferred = native(like.dtype), like.encoding.get("preferred_chunks") or {}
    sizes = (preferred.get(dim, size) for dim, size in like.sizes.items())
    chunks = tuple(int(np.max(size)) for size in sizes) if preferred else None
    indices, axes = tuple(map(range, like.shape)), tuple(range(like.ndim))
    whole = _BackendVariable(like.shape, (dtype,), indices, axes, chunks, source, kwargs, name)
    coding = own_coding(like.encoding, np.empty(0, dtype))
    if coding and coding in (plain_number(dtype), Coding.of(dtype, {})):
        return LazyValues(whole, coding, like.encoding)
    return LazyValues(whole, plain_number(dtype), {})


@contextlib.contextmanager
def _naming_damage(source: Source, name: Hashable) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UnreadableFile(
            f"{name!r} in {source.name} is damaged, or cannot be read ({error}).\n"
            "Fetch or write the file again, or take it off the list."
        ) from None


@contextlib.contextmanager
def _opened(source: Source, kwargs: Mapping[str, Any]) -> Iterator[xr.Dataset]:
    """Stages the source and opens it with the user's engine, for the length of the block."""
    with copies.local_path(source) as path, _lock:
        try:
            dataset = _open_respelled(path, kwargs)
        except Exception as error:
            raise UnreadableFile(
                f"xarray's {kwargs['engine']} engine cannot open {source.name}: {error}\n"
                "Check the file and open_kwargs."
            ) from None
        with dataset:
            yield dataset


def _open_respelled(path: str, kwargs: Mapping[str, Any]) -> xr.Dataset:
    """Opens a file, and again with respelled units if readers may differ on an epoch in it."""
    dataset = xr.open_dataset(path, **kwargs)
    units = {n: (v.attrs | v.encoding).get("units") for n, v in dataset.variables.items()}
    if all(not isinstance(own, str) or respelled(own) == own for own in units.values()):
        return dataset
    dataset.close()
    timing = {key: kwargs[key] for key in ("decode_times", "use_cftime") if key in kwargs}
    others = {key: value for key, value in kwargs.items() if key not in timing}
    dataset = xr.open_dataset(path, **others, decode_times=False)
    for variable in dataset.variables.values():
        if isinstance(own := variable.attrs.get("units"), str):
            variable.attrs["units"] = respelled(own)
    if kwargs.get("decode_cf") is False:
        return dataset
    return xr.decode_cf(dataset, False, False, decode_coords=False, **timing)
