"""`Apply`, which runs a user's xarray function lazily on each dataset."""

import functools
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import apache_beam as beam
import cloudpickle
import xarray as xr

from beam_io import functions
from beam_io.engine.inputs import identify
from beam_io.engine.job import Remark
from beam_io.errors import InvalidArgument
from beam_io.transforms import graph
from beam_io.transforms.steps import Step


@beam.typehints.with_input_types(graph.Keyed)
@beam.typehints.with_output_types(tuple[Any, Any])
class Apply(beam.PTransform):
    """Turns `(key, Dataset)` into `(key, fn(Dataset))`, with its values computed later.

    The result is that of `beam.MapTuple`, up to rounding. But the task that writes a value computes
    it, so no file is loaded whole and no value crosses the shuffle. A function that needs values,
    or that dask cannot run, is run on the file's own values instead, with a note.

        datasets | Apply(lambda ds: ds.assign(speed=np.hypot(ds.u, ds.v))) | WriteToZarr(target)

    Args:
        fn: Any xarray code. It may run several times for a file, so it should have no side effects.

    Raises:
        InvalidArgument: `fn` cannot be called or pickled, or an element holds no dataset.
        Exception: Whatever `fn` raises, with the file's name added.
    """

    def __init__(self, fn: Callable[[xr.Dataset], xr.Dataset | xr.DataArray]) -> None:
        super().__init__()
        if not callable(fn):
            raise InvalidArgument(
                f"Apply takes a function of a dataset, not a {type(fn).__name__}."
            )
        self._name = getattr(fn, "__name__", type(fn).__name__)
        try:
            self._pickled, self._token = cloudpickle.dumps(fn), functions.token(fn)
        except (pickle.PicklingError, TypeError) as error:
            raise InvalidArgument(
                f"{self._name} cannot be sent to the workers: {error}. Make that object inside it."
            ) from None

    def default_label(self) -> str:
        return f"Apply({self._name})"

    def display_data(self) -> dict[str, str]:
        return {"fn": self._name, "token": self._token}

    def expand(self, datasets: beam.PCollection) -> beam.PCollection:
        return datasets | "Apply" >> Step(_apply, self._pickled, self._token)


_unpickled = functools.lru_cache(maxsize=8)(pickle.loads)


def _apply(element: tuple[object, object], pickled: bytes, token: str) -> Iterator[object]:
    from beam_io.netcdf.compute.apply import apply  # A plain copy does without dask.

    key, dataset = element
    if isinstance(dataset, Remark):
        yield element
    elif isinstance(dataset, xr.Dataset):
        name = dataset.encoding.get("source") or identify(key, None, "").name
        yield key, apply(_unpickled(pickled), token, dataset, name)
    else:
        raise InvalidArgument(
            f"Apply takes (key, xarray.Dataset), but the value is a {type(dataset).__name__}. "
            "Put OpenNetCDF before it."
        )
