"""`Apply`, which runs a user's xarray function lazily on each dataset."""

import functools
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apache_beam as beam
import cloudpickle
import xarray as xr

from beam_io import functions
from beam_io.engine.inputs import identify
from beam_io.engine.job import Remark
from beam_io.errors import InvalidArgument
from beam_io.netcdf.method import with_method
from beam_io.netcdf.provenance import DatasetProvenance
from beam_io.text import count
from beam_io.transforms import graph
from beam_io.transforms.wiring import isolated

_OPEN_FIRST = "Put OpenNetCDF before it."
_INSTEAD_FOR_CELLS = (
    "For cells, use the options of WriteToAnnDataZarr (keep_cells, normalize, log1p), or "
    "beam.MapTuple with a function of each key and its AnnData or handle."
)


@beam.typehints.with_input_types(graph.Keyed)
@beam.typehints.with_output_types(tuple[Any, Any])
class Apply(beam.PTransform):
    """Turns `(key, Dataset)` into `(key, fn(Dataset))`, with its values computed later.

    The result is that of `beam.MapTuple`, up to rounding. But the task that writes a value computes
    it, so no file is loaded whole and no value crosses the shuffle. A function that needs values,
    or that dask cannot run, is run on the file's own values instead, with a note.

        datasets | Apply(lambda ds: ds.assign(speed=np.hypot(ds.u, ds.v))) | WriteToZarr(target)
        datasets | Apply(lambda ds, mean: ds - mean, datasets | Reduce("time"))

    It sees one file at a time. For code that looks along time, put `CombineDatasets` before it.

    Args:
        fn: Any xarray code. It may run several times for a file, so it should have no side effects.
        others: PCollections of exactly one `(key, Dataset)`, whose datasets `fn` gets as further
            arguments.

    Raises:
        InvalidArgument: `fn` cannot be called or pickled, an element holds no dataset, or one of
            `others` does not hold exactly one.
        Exception: Whatever `fn` raises, with the file's name added.
    """

    def __init__(
        self, fn: Callable[..., xr.Dataset | xr.DataArray], *others: beam.PCollection
    ) -> None:
        super().__init__()
        if not callable(fn):
            raise InvalidArgument(
                f"Apply takes a function of a dataset, not a {type(fn).__name__}."
            )
        for position, other in enumerate(others, 2):
            if not hasattr(other, "pipeline"):
                raise InvalidArgument(
                    f"Argument {position} of Apply is a {type(other).__name__}, not a PCollection."
                    "\nLet the function capture that value, or bind it with functools.partial."
                )
        self._others = others
        self._name = getattr(fn, "__name__", type(fn).__name__)
        try:
            self._pickled, self._token = cloudpickle.dumps(fn), functions.token(fn)
        except (pickle.PicklingError, TypeError) as error:
            raise InvalidArgument(
                f"{self._name} cannot be sent to the workers: {error}. Make that object inside it."
            ) from None
        self._side_files = functions.side_files(fn)

    def default_label(self) -> str:
        return f"Apply({self._name})"

    def display_data(self) -> dict[str, str]:
        return {"fn": self._name, "token": self._token}

    def expand(self, datasets: beam.PCollection) -> beam.PCollection:
        applier = _Applier(self._pickled, self._token, self._side_files)
        return isolated(datasets, "Apply", applier, *self._others)


_unpickled = functools.lru_cache(maxsize=8)(pickle.loads)


class _Applier:
    """Runs the function on each element. It prepares the further arguments at the first."""

    def __init__(self, pickled: bytes, token: str, side_files: dict[str, str]) -> None:
        self._pickled, self._token, self._side_files = pickled, token, side_files
        self._others: Any = None

    def __call__(self, element: tuple[object, object], *others: Iterable[Any]) -> Iterator[object]:
        # A plain copy does without dask.
        from beam_io.netcdf.compute.apply import apply
        from beam_io.netcdf.compute.others import Others

        key, dataset = element
        if isinstance(dataset, Remark):
            yield element
            return
        if not isinstance(dataset, xr.Dataset):
            raise InvalidArgument(
                f"Apply takes (key, xarray.Dataset), but the value is a {type(dataset).__name__}. "
                f"{_INSTEAD_FOR_CELLS if hasattr(type(dataset), 'obs') else _OPEN_FIRST}"
            )
        if self._others is None:
            self._others = Others.of([_the_one(own, at) for at, own in enumerate(others, 2)])
        name = dataset.encoding.get("source") or identify(key, None, "").name
        result = apply(_unpickled(self._pickled), self._token, dataset, name, self._others)
        if self._side_files and isinstance(result, xr.Dataset):
            earlier: Any = DatasetProvenance.of(result).options.get("side_files", {})
            with_method(result, side_files=earlier | self._side_files)
        yield key, result


def _the_one(elements: Iterable[Any], position: int) -> xr.Dataset:
    """Returns the dataset of a PCollection that must hold exactly one `(key, Dataset)`."""
    values = [
        own[1] if isinstance(own, tuple | list) and len(own) == 2 else None for own in elements
    ]
    values = [value for value in values if not isinstance(value, Remark)]
    wanted = f"Argument {position} of Apply must be a PCollection of one (key, xarray.Dataset)"
    if len(values) != 1:
        remedy = (
            "Join them with CombineDatasets." if values else "Check its sources and any filter."
        )
        raise InvalidArgument(f"{wanted}, but it has {count(len(values), 'element')}.\n{remedy}")
    if not isinstance(values[0], xr.Dataset):
        raise InvalidArgument(
            f"{wanted}, but its element is not such a pair.\nOpen a file with OpenNetCDF, or let "
            "the function capture any other value."
        )
    return values[0]
