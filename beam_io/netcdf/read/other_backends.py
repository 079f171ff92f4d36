"""Opens sources lazily through other xarray backends, such as cfgrib."""

import contextlib
import threading
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr

from beam_io.errors import InvalidArgument, UnreadableFile
from beam_io.netcdf.cf.epochs import respelled
from beam_io.netcdf.inheritance.value_sample import ValueSample
from beam_io.netcdf.xarray_internals import Key, OuterIndexedArray
from beam_io.storage import copies
from beam_io.storage.source import Source

# Nothing says that another backend's C library is thread-safe.
_lock = threading.Lock()


def open_with_engine(source: Source, kwargs: Mapping[str, Any], drop: Iterable[str]) -> xr.Dataset:
    """Returns a dataset with loaded coordinates, whose fields open the source anew for each read.

    It holds no path or open file, and so it can move to another worker.
    """
    kwargs = {key: value for key, value in kwargs.items() if key != "chunks"}
    kwargs["drop_variables"] = sorted(drop)
    check_installed(kwargs["engine"], source, "its package")
    with _opened(source, kwargs) as dataset:
        lazy = dataset.copy()
        for name, variable in lazy.variables.items():
            variable.encoding.pop("source", None)
            if name in lazy.coords:
                variable.load()
            else:
                variable.data = _EngineArray(source, kwargs, name, variable).as_lazy_data()
    lazy.encoding.pop("source", None)
    return lazy


def check_installed(engine: object, source: Source, package: str) -> None:
    """Refuses an engine that xarray does not have, and names the `package` to install."""
    if isinstance(engine, str) and engine not in xr.backends.list_engines():
        raise InvalidArgument(f"{source.name} needs xarray's {engine!r} engine. Install {package}.")


@contextlib.contextmanager
def local_copy(source: Source) -> Iterator[str]:
    """Gives the file's path on this machine, and keeps other threads from any backend meanwhile."""
    with copies.local_path(source) as path, _lock:
        yield path


@contextlib.contextmanager
def _opened(source: Source, kwargs: Mapping[str, Any]) -> Iterator[xr.Dataset]:
    """Stages the source and opens it with the user's engine, for the length of the block."""
    with local_copy(source) as path:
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


class _EngineArray(OuterIndexedArray):
    """A lazy variable of another backend, which stages and opens its source for each read."""

    def __init__(
        self, source: Source, kwargs: Mapping[str, Any], name: Hashable, like: xr.Variable
    ) -> None:
        self.source, self.kwargs, self.name = source, kwargs, name
        self.shape, self.dtype = like.shape, like.dtype
        self.seen: ValueSample | None = ValueSample()
        """A sample of the values that users' steps have loaded, as in `LazyValues`."""

    def __getitem__(self, key: Any) -> np.ndarray:
        values = super().__getitem__(key)
        if self.seen is not None:
            self.seen.add(np.asarray(values))
        return values

    def read_outer(self, key: tuple[Key, ...]) -> np.ndarray:
        with _opened(self.source, self.kwargs) as dataset:
            try:
                return dataset.variables[self.name][key].values
            except Exception as error:
                raise UnreadableFile(
                    f"{self.name!r} in {self.source.name} is damaged, or cannot be read ({error})."
                    "\nFetch or write the file again, or take it off the list."
                ) from None
