"""The lazy arrays of a staged dataset, and finding them again after user code has run."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from beam_io.engine import grid
from beam_io.engine.grid import Region, Shape
from beam_io.engine.lazy_arrays import Buffers, LazyArray
from beam_io.hdf5.files import File, open_file, peek_file
from beam_io.netcdf.cf.coding import PACKING, TIME, Coding
from beam_io.netcdf.inheritance.sketch import Sketch
from beam_io.netcdf.read import load_limit
from beam_io.netcdf.read.header import SourceArray
from beam_io.storage.source import Source
from beam_io.text import MiB, listed
from beam_io.values import item_bytes

Key = int | slice | np.ndarray
Indices = range | np.ndarray
ReadBox = Callable[[Region, np.ndarray], None]
_GATHER_BYTES = 8 * MiB


@dataclass(frozen=True, eq=False)
class Selection(LazyArray):
    """Some steps along each axis of another array, in any order of axes."""

    selection: tuple[int | Indices, ...]
    axes: tuple[int, ...]
    """The other array's axis behind each of its own."""
    source_chunks: Shape | None
    """The other array's."""

    def select(self, key: Sequence[Key]) -> Self:
        """Of one that is still whole. `key` has an integer, a slice or indices for each axis."""
        selection = tuple(map(_selection, key, self.shape))
        axes = tuple(axis for axis, chosen in enumerate(selection) if not isinstance(chosen, int))
        shape = tuple(len(chosen) for chosen in selection if not isinstance(chosen, int))
        return replace(self, shape=shape, selection=selection, axes=axes)

    @property
    def chunks(self) -> Shape | None:
        chunks = self.source_chunks
        return chunks and tuple(
            min(chunks[axis], n) for axis, n in zip(self.axes, self.shape, strict=True)
        )

    def _cut(self, region: Region) -> Self:
        spans = dict(zip(self.axes, region, strict=True))
        selection = (
            chosen if isinstance(chosen, int) else chosen[slice(*spans[axis])]
            for axis, chosen in enumerate(self.selection)
        )
        return replace(self, selection=tuple(selection))

    def token(self) -> tuple[object, ...]:
        """What it reads of its file, wherever that lies."""
        chosen = [s.tolist() if isinstance(s, np.ndarray) else s for s in self.selection]
        return *self._address(), chosen, self.axes

    @abstractmethod
    def _address(self) -> tuple[object, ...]: ...

    def _fill(self, read: ReadBox, out: np.ndarray) -> None:
        view = out.transpose(np.argsort(self.axes))
        view = view[(*(None if isinstance(s, int) else slice(None) for s in self.selection), ...)]
        self._gather(
            read, [range(s, s + 1) if isinstance(s, int) else s for s in self.selection], view
        )

    def _gather(self, read: ReadBox, chosen: list[Indices], out: np.ndarray) -> None:
        """Reads the box around the chosen indices, in parts where that box is much larger."""
        if all(isinstance(s, range) and (s.step == 1 or len(s) == 1) for s in chosen):
            read(tuple((s[0], s[-1] + 1) for s in chosen), out)
            return
        indices = [np.asarray(s) for s in chosen]
        box = tuple((int(i.min()), int(i.max()) + 1) for i in indices)
        if grid.volume(box) * item_bytes(out.dtype) > _GATHER_BYTES:
            axis = next(axis for axis, (start, stop) in enumerate(box) if stop - start > 1)
            middle = len(chosen[axis]) // 2
            for half in (slice(None, middle), slice(middle, None)):
                part = [s[half] if a == axis else s for a, s in enumerate(chosen)]
                self._gather(read, part, out[(slice(None),) * axis + (half,)])
            return
        values = np.empty(grid.shape_of(box), self.dtypes[0])
        read(box, values)
        out[...] = values[np.ix_(*(i - start for i, (start, _) in zip(indices, box, strict=True)))]


def _whole(shape: Shape) -> tuple[tuple[range, ...], tuple[int, ...]]:
    return tuple(map(range, shape)), tuple(range(len(shape)))


@dataclass(frozen=True, eq=False)
class FileVariable(Selection):
    """Stored numbers of a variable in a file."""

    source: Source
    array: SourceArray

    @classmethod
    def of(cls, source: Source, array: SourceArray) -> Self:
        return cls(array.shape, (array.dtype,), *_whole(array.shape), array.chunks, source, array)

    @property
    def sources(self) -> tuple[Source, ...]:
        return (self.source,)

    @property
    def light(self) -> bool:
        return True

    def _address(self) -> tuple[object, ...]:
        return (self.array.address,)

    def read_into(self, outs: Buffers) -> None:
        with open_file(self.source) as file:
            self._fill(partial(self.array.read_into, file), outs[0])

    def peek(self) -> list[np.ndarray]:
        return [peek_file(self.source, self.read_from)[0]]

    def read_from(self, file: File) -> np.ndarray:
        out = np.empty(self.shape, self.array.dtype)
        if out.size:
            self._fill(partial(self.array.read_into, file), out)
        return out


@dataclass(frozen=True, eq=False)
class Derived(Selection):
    """Values that are computed, or joined from several files."""

    values: LazyArray
    name: str
    """Changes with what they are computed from, but for the files and the function."""

    @classmethod
    def of(cls, values: LazyArray, chunks: Shape | None, name: str) -> Self:
        return cls(values.shape, values.dtypes, *_whole(values.shape), chunks, values, name)

    @property
    def sources(self) -> tuple[Source, ...]:
        return self.values.cut(tuple(map(_span, self.selection))).sources if all(self.shape) else ()

    @property
    def workspace(self) -> int:
        return self.values.workspace

    def _address(self) -> tuple[object, ...]:
        return (self.name,)

    def read_into(self, outs: Buffers) -> None:
        self._fill(lambda box, out: self.values.cut(box).read_into([out]), outs[0])


def _span(chosen: int | Indices) -> tuple[int, int]:
    ends = [chosen[0], chosen[-1]] if isinstance(chosen, range) else chosen
    return int(np.min(ends)), int(np.max(ends)) + 1


def _selection(key: Key, size: int) -> int | Indices:
    if isinstance(key, slice):
        return range(size)[key]
    if np.ndim(key) == 0:
        return range(size)[int(key)]
    indices = np.asarray(key, np.int64)
    indices = np.where(indices < 0, indices + size, indices)
    steps = set(np.diff(indices).tolist()) or {1}
    if indices.size and len(steps) == 1 and (step := steps.pop()):
        return range(int(indices[0]), int(indices[-1]) + step, step)
    return indices


class LazyValues(BackendArray):
    """A lazy array as xarray sees it: decoded, and read on whichever machine asks."""

    def __init__(self, whole: Selection, coding: Coding, encoding: Mapping[str, object]) -> None:
        self.whole, self.coding = whole, coding
        self.shape, self.dtype = whole.shape, np.dtype(coding.decoded)
        self._encoding = encoding_terms(encoding)
        self.seen: Sketch | None = Sketch()
        """Of the values that users' steps have loaded. None once a writing task reads them."""

    def as_data(self) -> indexing.MemoryCachedArray:
        """With the layers of `xarray.open_dataset`, so that it can be changed in place."""
        lazy: Any = indexing.LazilyIndexedArray(self)
        return indexing.MemoryCachedArray(indexing.CopyOnWriteArray(lazy))

    def is_stored_as(self, encoding: Mapping[str, object]) -> bool:
        """Whether this is still the encoding that the variable was opened with."""
        return encoding_terms(encoding) == self._encoding

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.OUTER, self._read
        )

    def _read(self, key: tuple[Key, ...]) -> np.ndarray:
        selection = self.whole.select(key)
        if self.seen is None:
            return self._decoded(*selection.read())
        values = load_limit.load(
            math.prod(selection.shape) * item_bytes(self.dtype),
            lambda: listed((source.name for source in selection.sources), 1) or "a dataset",
            lambda: self._decoded(*selection.read()),
        )
        self.seen.add(values)
        return values

    def _decoded(self, raw: np.ndarray) -> np.ndarray:
        attrs = self.coding.attrs
        if raw.dtype != self.dtype or raw.dtype.kind != "f" or attrs.keys() != {"_FillValue"}:
            return self.coding.decode(raw)
        # The commonest coding, in place. Through xarray it takes half as long as the read does.
        for fill in np.ravel(attrs["_FillValue"]):
            if not np.isnan(fill) and (missing := raw == fill).any():
                np.putmask(raw, missing, np.nan)
        return raw


def encoding_terms(encoding: Mapping[str, object]) -> list[str]:
    terms = ((key, encoding[key]) for key in ("dtype", *PACKING, *TIME) if key in encoding)
    # NumPy takes ten times as long for the repr of a dtype.
    return [f"{key}={v.str if isinstance(v, np.dtype) else v!r}" for key, v in terms]


def find_selection(variable: xr.Variable) -> tuple[Selection, LazyValues] | None:
    """What the variable would read, if it is still only a selection from `LazyValues`.

    xarray has no public way to ask, so this unwraps its lazy layers. Behind a layer that is not
    known here, the values are simply loaded.
    """
    data: Any = variable._data
    while type(data) in (indexing.MemoryCachedArray, indexing.CopyOnWriteArray):
        data = data.array
    if not isinstance(staged := getattr(data, "array", None), LazyValues):
        return None
    reference = None
    if type(data) is indexing.LazilyIndexedArray:
        reference = staged.whole.select(data.key.tuple)
    elif type(data) is indexing.LazilyVectorizedIndexedArray:
        reference = _from_vectorized(staged, data.key.tuple, variable.shape)
    return (reference, staged) if reference and reference.shape == variable.shape else None


def sketch_of(variable: xr.Variable) -> Sketch:
    """Of the values that the variable holds, or if it is lazy, of those that get loaded."""
    data: Any = variable._data
    while isinstance(data, indexing.ExplicitlyIndexed) and hasattr(data, "array"):
        data = data.array
    if isinstance(sketch := getattr(data, "seen", None), Sketch):
        return sketch
    sketch = Sketch()
    if isinstance(data, np.ndarray):
        sketch.add(data)
    return sketch


def _from_vectorized(
    staged: LazyValues, key: tuple[np.ndarray, ...], shape: Shape
) -> Selection | None:
    """xarray keeps a lazy transposition as index arrays that each vary along one axis."""
    if not math.prod(shape) or any(np.ndim(k) != len(shape) for k in key):
        return None
    chosen: list[np.ndarray] = []
    axes: dict[int, int] = {}
    for source_axis, k in enumerate(key):
        varying = [axis for axis in range(k.ndim) if (k != k.take([0], axis)).any()]
        if len(varying) > 1 or (varying and varying[0] in axes):
            return None
        axes |= dict.fromkeys(varying, source_axis)
        chosen.append(k[tuple(slice(None) if axis in varying else 0 for axis in range(k.ndim))])
    constant = [axis for axis, k in enumerate(chosen) if np.ndim(k) == 0]
    for axis in set(range(len(shape))) - set(axes):
        if not constant:
            return None
        axes[axis] = constant.pop(0)
        chosen[axes[axis]] = np.full(shape[axis], chosen[axes[axis]])
    reference = staged.whole.select(chosen)
    order = tuple(axes[axis] for axis in range(len(shape)))
    return replace(reference, shape=tuple(len(chosen[axis]) for axis in order), axes=order)
