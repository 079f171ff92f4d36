"""Wraps a dask array as a lazy array, so that the task that writes its values computes them."""

import contextlib
import functools
import io
import pickle
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np

from beam_io.engine import grid
from beam_io.engine.grid import Region
from beam_io.engine.lazy_arrays import Buffers, LazyArray
from beam_io.errors import BeamIOError, SchemaConflict
from beam_io.netcdf.compute.dask_memory import PART_BYTES, footprint
from beam_io.netcdf.inheritance.value_sample import ValueSample
from beam_io.storage.source import Source
from beam_io.text import MiB
from beam_io.values import exact_cast, native

if TYPE_CHECKING:
    import dask.array


@dataclass(frozen=True, eq=False)
class Computed(LazyArray):
    """A region of a dask array, which is computed when it is read."""

    graph: bytes
    """The dask array, pickled with cloudpickle since it may hold lambdas."""
    needs: tuple[Source, ...]
    """The sources that the graph reads."""
    region: Region
    what: str
    """The variable and its dataset, as words for an error message."""
    footprint: int
    """The bytes that computing a part of it takes."""

    @classmethod
    def of(cls, array: "dask.array.Array", what: str) -> Self | None:
        """Wraps the array, or returns None if it is better computed at once.

        That is so if it is empty, is not numeric, cannot be pickled, or holds its own values and
        reads no source.
        """
        import cloudpickle

        needs: dict[Source, None] = {}
        earlier = [0]  # The workspaces of the graphs whose results this one reads.

        class Pickler(cloudpickle.Pickler):
            def reducer_override(self, part: object) -> object:
                if isinstance(part, Source):
                    needs[part] = None
                if isinstance(part, Computed):
                    earlier.append(part.workspace)
                if isinstance(part, ValueSample):  # No step is left that could load these values.
                    return type(None), ()
                return super().reducer_override(part)

        if array.dtype.kind not in "biufc" or not array.size:
            return None
        try:
            Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(array)
        except (pickle.PicklingError, TypeError, ValueError):
            return None
        if stream.tell() > max(MiB, array.nbytes // 4) and not needs:
            return None
        dtypes, whole = (native(array.dtype),), grid.whole(array.shape)
        size = footprint(array) + max(earlier)
        return cls(array.shape, dtypes, stream.getvalue(), tuple(needs), whole, what, size)

    @property
    def workspace(self) -> int:
        return self.footprint

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.needs

    def _cut(self, region: Region) -> Self:
        return replace(self, region=grid.absolute(region, self.region))

    def read_into(self, outs: Buffers) -> None:
        for region in grid.bounded(self.region, PART_BYTES // self.dtypes[0].itemsize):
            self._compute(region, outs[0][grid.slices(grid.relative(region, self.region))])

    def _compute(self, whole: Region, out: np.ndarray) -> None:
        """Computes a region, and copies each of dask's chunks into `out` as soon as it is made."""
        part = _unpickled(self.graph)[grid.slices(whole)[:-1]]
        edges = [np.cumsum([0, *sizes]).tolist() for sizes in part.chunks]

        def put(values: np.ndarray, block_id: tuple[int, ...] = ()) -> np.ndarray:
            region = tuple((e[i], e[i + 1]) for e, i in zip(edges, block_id, strict=True))
            out[grid.slices(region)] = self._checked(np.asarray(values), region)
            return np.empty((1,) * part.ndim, bool)

        meta, name = np.empty((0,) * part.ndim, bool), f"put-{uuid.uuid4().hex}"
        done = part.map_blocks(put, chunks=(1,) * part.ndim, meta=meta, name=name)
        with naming_in_errors(self.what):
            done.compute(scheduler="synchronous")

    def _checked(self, values: np.ndarray, region: Region) -> np.ndarray:
        """Returns a computed chunk, unless its type or shape is not what was declared to dask.

        dask itself believes whatever it is told of a function's result.
        """
        (dtype,) = self.dtypes
        lost = () if dtype.kind == values.dtype.kind == "f" else exact_cast(values, dtype)[1]
        if len(lost) or values.shape != grid.shape_of(region):
            raise SchemaConflict(
                f"{self.what} was declared to dask as {dtype} in a chunk of shape "
                f"{grid.shape_of(region)}, but is {values.dtype} of shape {values.shape}.\n"
                "Correct the function's output_dtypes, meta or template."
            )
        return values


@functools.lru_cache(maxsize=2)
def _unpickled(graph: bytes) -> "dask.array.Array":
    """Unpickles a dask array once for all the regions of it that a worker computes in a row."""
    return pickle.loads(graph)


@contextlib.contextmanager
def naming_in_errors(what: str) -> Iterator[None]:
    """Names `what` in any exception from user code, which keeps its class and traceback."""
    try:
        yield
    except BeamIOError:
        raise
    except Exception as error:
        # Beam rebuilds an exception from its arguments, and so loses its notes.
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"{error.args[0]} [while computing {what}]",)
        if what not in str(error):
            error.add_note(f"{type(error).__name__}: {error} [while computing {what}]")
        raise
