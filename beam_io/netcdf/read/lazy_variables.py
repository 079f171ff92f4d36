"""The lazy arrays behind an opened dataset, and how to find them again after users' steps.

A variable that is still only a selection from one is sent to the writing tasks unread.
"""

import contextlib
import contextvars
import itertools
import math
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
import xarray as xr

from beam_io.engine import grid
from beam_io.engine.budget import check_room
from beam_io.engine.grid import Region, Shape
from beam_io.engine.lazy_arrays import Buffers, LazyArray
from beam_io.hdf5.checked_chunks import Chosen, FromDatasets, ReadDataset
from beam_io.netcdf.cf.coding import PACKING, TIME, Coding
from beam_io.netcdf.inheritance.value_sample import ValueSample
from beam_io.netcdf.read.header import SourceArray
from beam_io.netcdf.read.netcdf4 import Hdf5Array
from beam_io.netcdf.xarray_internals import Key, OuterIndexedArray, innermost_array, pending_read
from beam_io.storage.source import Source
from beam_io.stores.opening import Container, open_container, peek_container
from beam_io.text import MiB, format_size, listed
from beam_io.values import item_bytes

Indices = range | np.ndarray
ReadBox = Callable[[Region, np.ndarray], None]
"""A function that reads a region of an array into a buffer."""
_GATHER_BYTES = 8 * MiB
"""The largest box that is read whole to pick scattered indices from it."""
_loaded: "weakref.WeakValueDictionary[int, np.ndarray]" = weakref.WeakValueDictionary()
"""The large arrays that steps have loaded in this process and still hold."""
_copies = contextvars.ContextVar("copies", default=2)
"""How many times over there must be room for loaded values.

They are held once more at the least, as a result or as they are sent on.
"""


@dataclass(frozen=True, eq=False)
class ArraySelection(LazyArray):
    """A lazy array of chosen indices along each axis of an underlying array, in any axis order."""

    selection: tuple[int | Indices, ...]
    """The indices along each underlying axis. An integer takes that axis away."""
    axes: tuple[int, ...]
    """The underlying axis behind each of this array's axes."""
    source_chunks: Shape | None
    """The chunk shape of the underlying array."""

    def select(self, key: Sequence[Key]) -> Self:
        """Returns the part that `key` chooses.

        This array must still be the whole underlying one.
        """
        selection = tuple(map(_as_indices, key, self.shape))
        axes = tuple(axis for axis, chosen in enumerate(selection) if not isinstance(chosen, int))
        shape = tuple(len(chosen) for chosen in selection if not isinstance(chosen, int))
        return replace(self, shape=shape, selection=selection, axes=axes)

    @property
    def chunks(self) -> Shape | None:
        """The underlying chunk shape, in this array's axis order and cut to its shape."""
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
        """Returns what identifies the selection within its file, wherever that file lies."""
        chosen = [s.tolist() if isinstance(s, np.ndarray) else s for s in self.selection]
        return *self._address(), chosen, self.axes

    @abstractmethod
    def _address(self) -> tuple[object, ...]:
        """Returns what tells the underlying array from the others of its dataset."""

    def _fill(self, read: ReadBox, out: np.ndarray) -> None:
        """Reads the selection into `out`, through a NumPy view that has the underlying axes."""
        view = out.transpose(np.argsort(self.axes))
        view = view[(*(None if isinstance(s, int) else slice(None) for s in self.selection), ...)]
        self._gather(
            read, [range(s, s + 1) if isinstance(s, int) else s for s in self.selection], view
        )

    def _gather(self, read: ReadBox, chosen: list[Indices], out: np.ndarray) -> None:
        """Reads the chosen indices into `out`, directly if they are consecutive.

        Otherwise it reads the box around them and picks from that, halving a box that is too large.
        """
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
    """Returns the `selection` and `axes` that take all of an array."""
    return tuple(map(range, shape)), tuple(range(len(shape)))


@dataclass(frozen=True, eq=False)
class SourceSelection(ArraySelection):
    """A selection from a variable of one source, which holds none of its values."""

    source: Source

    @property
    def sources(self) -> tuple[Source, ...]:
        return (self.source,)

    @property
    def light(self) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class FileVariable(SourceSelection, FromDatasets):
    """A selection from the stored numbers of a variable in a file or a store."""

    array: SourceArray

    @classmethod
    def of(cls, source: Source, array: SourceArray) -> Self:
        return cls(array.shape, (array.dtype,), *_whole(array.shape), array.chunks, source, array)

    def _address(self) -> tuple[object, ...]:
        return (self.array.address,)

    @property
    def datasets(self) -> tuple[str, ...]:
        return (self.array.address,) if isinstance(self.array, Hdf5Array) else ()

    @property
    def chosen(self) -> Chosen:
        return self.selection

    def read_into(self, outs: Buffers) -> None:
        if not self.read_excerpt(partial(self._fill_from_chunks, outs[0])):
            with open_container(self.source) as file:
                self._fill(partial(self.array.read_into, file), outs[0])

    def _fill_from_chunks(self, out: np.ndarray, read: ReadDataset) -> None:
        """Reads each stretch of neighbouring chunks by itself, as those between are not at hand."""
        assert self.source_chunks is not None
        stretches = []
        for axis, size in zip(self.axes, self.shape, strict=True):
            numbers = np.asarray(self.selection[axis]) // self.source_chunks[axis]
            gaps = np.flatnonzero(abs(np.diff(numbers)) > 1) + 1
            stretches.append(itertools.pairwise([0, *gaps.tolist(), size]))
        for region in itertools.product(*stretches):
            self.cut(region)._fill(partial(read, self.datasets[0]), out[grid.slices(region)])

    def peek(self) -> list[np.ndarray]:
        return [peek_container(self.source, self.read_from)[0]]

    def read_from(self, file: Container) -> np.ndarray:
        """Reads the selection from a file that is already open."""
        out = np.empty(self.shape, self.array.dtype)
        if out.size:
            self._fill(partial(self.array.read_into, file), out)
        return out


@dataclass(frozen=True, eq=False)
class Derived(ArraySelection):
    """A selection from values that are computed, or joined from several files."""

    values: LazyArray
    name: str
    """A name for the computation, which does not depend on the files' versions or the function."""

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

    def _cut(self, region: Region) -> Self:
        """Cuts `values` too, so that a part carries only the files and the graph that it needs."""
        part = super()._cut(region)
        if not grid.volume(region):
            return part
        box = tuple(map(_span, part.selection))
        selection = (_shifted(own, at) for own, (at, _) in zip(part.selection, box, strict=True))
        return replace(part, values=self.values.cut(box), selection=tuple(selection))

    def read_into(self, outs: Buffers) -> None:
        self._fill(lambda box, out: self.values.cut(box).read_into([out]), outs[0])


def _span(chosen: int | Indices) -> tuple[int, int]:
    """Returns the start and stop of the shortest range that holds all the indices."""
    ends = [chosen[0], chosen[-1]] if isinstance(chosen, range) else chosen
    return int(np.min(ends)), int(np.max(ends)) + 1


def _shifted(chosen: int | Indices, start: int) -> int | Indices:
    """Returns the indices as counted from `start`."""
    if isinstance(chosen, range):
        return range(chosen.start - start, chosen.stop - start, chosen.step)
    return chosen - start


def _as_indices(key: Key, size: int) -> int | Indices:
    """Turns a key for one axis into non-negative indices, as a range if evenly spaced."""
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


class LazyValues(OuterIndexedArray):
    """The array that xarray sees: it reads stored numbers from `whole`, and decodes them."""

    def __init__(
        self, whole: ArraySelection, coding: Coding, encoding: Mapping[str, object]
    ) -> None:
        self.whole, self.coding = whole, coding
        self.shape, self.dtype = whole.shape, np.dtype(coding.decoded)
        self._encoding = encoding_terms(encoding)
        self.seen: ValueSample | None = ValueSample()
        """A sample of the values that users' steps have loaded.

        It is None in a graph that was pickled for a writing task.
        """

    def is_stored_as(self, encoding: Mapping[str, object]) -> bool:
        """Returns whether this is still the encoding that the variable was opened with."""
        return encoding_terms(encoding) == self._encoding

    def read_outer(self, key: tuple[Key, ...]) -> np.ndarray:
        """Reads and decodes a selection. For a user's step, it first checks that there is room."""
        selection = self.whole.select(key)
        if self.seen is None:
            return self._decoded(*selection.read())
        values = _load_if_it_fits(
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


@contextlib.contextmanager
def room_for_temporaries() -> Iterator[None]:
    """Demands, within the block, that loading also leaves room for a function's temporaries."""
    token = _copies.set(4)
    try:
        yield
    finally:
        _copies.reset(token)


def _load_if_it_fits(
    size: int, what: Callable[[], str], read: Callable[[], np.ndarray]
) -> np.ndarray:
    """Calls `read`, unless its `size` bytes and those loaded before would not fit in memory."""
    if size < MiB:
        return read()
    size += sum(values.nbytes for values in list(_loaded.values()))
    check_room(f"A step that loads {format_size(size)} of {what()}", _copies.get() * size)
    values = read()
    _loaded[id(values)] = values
    return values


def encoding_terms(encoding: Mapping[str, object]) -> list[str]:
    """Returns, as comparable text, the entries of an encoding that decide the stored numbers."""
    terms = ((key, encoding[key]) for key in ("dtype", *PACKING, *TIME) if key in encoding)
    # NumPy takes ten times as long for the repr of a dtype.
    return [f"{key}={v.str if isinstance(v, np.dtype) else v!r}" for key, v in terms]


def find_selection(variable: xr.Variable) -> tuple[ArraySelection, LazyValues] | None:
    """Returns what the variable would read, if it is still only a selection from `LazyValues`.

    Otherwise it returns None, and the caller loads the values.
    """
    pending = pending_read(variable)
    if pending is None or not isinstance(lazy := pending.array, LazyValues):
        return None
    if pending.vectorized:
        selection = _from_vectorized(lazy, pending.key, variable.shape)
    elif all(isinstance(key, slice) and key == slice(None) for key in pending.key):
        selection = lazy.whole
    else:
        selection = lazy.whole.select(pending.key)
    return (selection, lazy) if selection and selection.shape == variable.shape else None


def sample_of(variable: xr.Variable) -> ValueSample:
    """Returns a sample of a loaded variable's values, or the one that its lazy array keeps."""
    data = innermost_array(variable)
    if isinstance(sample := getattr(data, "seen", None), ValueSample):
        return sample
    sample = ValueSample()
    if isinstance(data, np.ndarray):
        sample.add(data)
    return sample


def _from_vectorized(
    lazy: LazyValues, key: tuple[np.ndarray, ...], shape: Shape
) -> ArraySelection | None:
    """Turns xarray's broadcast index arrays back into a selection, if they amount to one.

    xarray keeps a lazy transposition as index arrays that each vary along one axis of the result.
    """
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
    selection = lazy.whole.select(chosen)
    order = tuple(axes[axis] for axis in range(len(shape)))
    return replace(selection, shape=tuple(len(chosen[axis]) for axis in order), axes=order)
