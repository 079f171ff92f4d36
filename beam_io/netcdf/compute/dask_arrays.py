"""A dask array as a lazy array: the task that writes its values computes them."""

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
from beam_io.netcdf.inheritance.sketch import Sketch
from beam_io.storage.source import Source
from beam_io.text import MiB
from beam_io.values import exact_cast, native

if TYPE_CHECKING:
    import dask.array

_ONLY_READS = ("open_dataset", "original", "xarray", "getitem", "transpose", "rechunk")
"""How the layers of a graph that computes nothing are named."""


@dataclass(frozen=True, eq=False)
class Computed(LazyArray):
    graph: bytes
    """Pickled by value, since it may hold lambdas."""
    needs: tuple[Source, ...]
    region: Region
    what: str
    footprint: int

    @classmethod
    def of(cls, array: "dask.array.Array", what: str) -> Self | None:
        """None where it is better computed at once: it cannot travel, or holds its own values."""
        import cloudpickle

        needs: dict[Source, None] = {}
        earlier = [0]  # The workspaces of the graphs whose results this one reads.

        class Pickler(cloudpickle.Pickler):
            def reducer_override(self, part: object) -> object:
                if isinstance(part, Source):
                    needs[part] = None
                if isinstance(part, Computed):
                    earlier.append(part.workspace)
                if isinstance(part, Sketch):  # No step is left that could load these values.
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
        """Each of dask's chunks goes into the buffer as soon as it is made."""
        part = _unpickled(self.graph)[grid.slices(whole)[:-1]]
        edges = [np.cumsum([0, *sizes]).tolist() for sizes in part.chunks]

        def put(values: np.ndarray, block_id: tuple[int, ...] = ()) -> np.ndarray:
            region = tuple((e[i], e[i + 1]) for e, i in zip(edges, block_id, strict=True))
            out[grid.slices(region)] = self._checked(np.asarray(values), region)
            return np.empty((1,) * part.ndim, bool)

        meta, name = np.empty((0,) * part.ndim, bool), f"put-{uuid.uuid4().hex}"
        done = part.map_blocks(put, chunks=(1,) * part.ndim, meta=meta, name=name)
        with blaming(self.what):
            done.compute(scheduler="synchronous")

    def _checked(self, values: np.ndarray, region: Region) -> np.ndarray:
        """dask only believes what it is told of a function's result."""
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
    return pickle.loads(graph)


def only_reads(array: "dask.array.Array") -> bool:
    """A guess, which decides only whether an encoding is worth checking against the values."""
    return all(name.startswith(_ONLY_READS) for name in array.dask.layers)


@contextlib.contextmanager
def blaming(what: str) -> Iterator[None]:
    """The user's exception keeps its class and traceback, and gains the file's name."""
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
