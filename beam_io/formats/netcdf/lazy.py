"""The lazy arrays of a staged dataset, and finding them again after user code has run."""

import contextvars
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing

from beam_io.formats import sniffing
from beam_io.formats.netcdf.header import StoredArray
from beam_io.formats.sniffing import File
from beam_io.planning import grid
from beam_io.planning.grid import Region, Shape
from beam_io.planning.netcdf.coding import Coding
from beam_io.planning.values import item_bytes
from beam_io.storage.source import Source
from beam_io.text import MiB

Selection = int | range | np.ndarray
_GATHER_BYTES = 8 * MiB

_probes: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("probes", default=None)


@dataclass(frozen=True, eq=False)
class Reference:
    """Stored numbers that any worker can read: a source, an array in it, and a selection."""

    source: Source
    array: StoredArray
    selection: tuple[Selection, ...]
    axes: tuple[int, ...]
    """The array's axis behind each of the reference's own."""

    @classmethod
    def of(
        cls, source: Source, array: StoredArray, key: Sequence[Any] | None = None
    ) -> "Reference":
        """`key` has an integer, a slice or an array of indices for each axis."""
        selection = tuple(map(_selection, key or [slice(None)] * len(array.shape), array.shape))
        kept = tuple(axis for axis, chosen in enumerate(selection) if not isinstance(chosen, int))
        return cls(source, array, selection, kept)

    def _along(self, axis: int) -> Any:
        return self.selection[axis]

    @property
    def shape(self) -> Shape:
        return tuple(len(self._along(axis)) for axis in self.axes)

    @property
    def chunks(self) -> Shape | None:
        chunks = self.array.chunks
        return chunks and tuple(
            min(chunks[axis], n) for axis, n in zip(self.axes, self.shape, strict=True)
        )

    def cut(self, region: Region) -> Self:
        selection = list(self.selection)
        for axis, (start, stop) in zip(self.axes, region, strict=True):
            selection[axis] = self._along(axis)[start:stop]
        return replace(self, selection=tuple(selection))

    def outline(self) -> tuple[Any, ...]:
        """What it reads, for a digest."""
        chosen = [s.tolist() if isinstance(s, np.ndarray) else s for s in self.selection]
        origin = self.source.origin
        return origin.name, origin.version, origin.size, self.array.address, chosen, self.axes

    def read_into(self, outs: Sequence[np.ndarray]) -> None:
        with sniffing.opened(self.source) as file:
            self.read_from(file, outs[0])

    def read(self, file: File | None = None) -> np.ndarray:
        out = np.empty(self.shape, self.array.dtype)
        if out.size:
            self.read_from(file, out) if file else self.read_into([out])
        return out

    def read_from(self, file: File, out: np.ndarray) -> None:
        view = out.transpose(np.argsort(self.axes))
        view = view[(*(None if isinstance(s, int) else slice(None) for s in self.selection), ...)]
        self._gather(
            file, [range(s, s + 1) if isinstance(s, int) else s for s in self.selection], view
        )

    def _gather(self, file: File, chosen: list[Any], out: np.ndarray) -> None:
        """Reads the box around the chosen indices, in parts where that box is much larger."""
        if all(isinstance(s, range) and (s.step == 1 or len(s) == 1) for s in chosen):
            self.array.read_into(file, tuple((s[0], s[-1] + 1) for s in chosen), out)
            return
        indices = [np.asarray(s) for s in chosen]
        box = tuple((int(i.min()), int(i.max()) + 1) for i in indices)
        if grid.volume(box) * item_bytes(out.dtype) > _GATHER_BYTES:
            axis = next(axis for axis, (start, stop) in enumerate(box) if stop - start > 1)
            middle = len(chosen[axis]) // 2
            for half in (slice(None, middle), slice(middle, None)):
                part = [s[half] if a == axis else s for a, s in enumerate(chosen)]
                self._gather(file, part, out[(slice(None),) * axis + (half,)])
            return
        values = np.empty(grid.shape_of(box), self.array.dtype)
        self.array.read_into(file, box, values)
        out[...] = values[np.ix_(*(i - start for i, (start, _) in zip(indices, box, strict=True)))]


def _selection(key: Any, size: int) -> Selection:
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


class StagedArray(BackendArray):
    """Decoded values, read from a copy that is staged on whichever machine asks for them."""

    def __init__(self, source: Source, array: StoredArray, coding: Coding) -> None:
        self.source, self.array, self.coding = source, array, coding
        self.shape, self.dtype = array.shape, np.dtype(coding.decoded)

    def __getitem__(self, key: Any) -> np.ndarray:
        if (probes := _probes.get()) is not None:
            probes.append((self, key, marker := np.empty(0, self.dtype)))
            return marker
        return indexing.explicit_indexing_adapter(
            key, self.shape, indexing.IndexingSupport.OUTER, self._read
        )

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        return self.coding.decode(Reference.of(self.source, self.array, key).read())


def find_reference(variable: xr.Variable) -> tuple[Reference, Coding] | None:
    """What the variable would read, if it is still only a selection from a staged array.

    xarray does not say what lies behind a lazy variable, so this asks for the values while staged
    arrays answer with an empty marker. If that very marker comes back, nothing has touched it.
    """
    if variable.chunks is not None or isinstance(variable, xr.IndexVariable):
        return None
    # One element first, so that a variable from another backend is not loaded whole.
    if variable.ndim and _probe(variable[(slice(0, 1),) * variable.ndim]) is None:
        return None
    # A view, since the variable itself would keep the marker as its cached values.
    if (found := _probe(variable[...])) is None:
        return None
    staged, key = found
    if isinstance(key, indexing.VectorizedIndexer):
        reference = _from_vectorized(staged, key.tuple, variable.shape)
    else:
        reference = Reference.of(staged.source, staged.array, key.tuple)
    return (reference, staged.coding) if reference and reference.shape == variable.shape else None


def _probe(variable: xr.Variable) -> tuple[StagedArray, Any] | None:
    probes: list[Any] = []
    token = _probes.set(probes)
    try:
        values = variable.values
    except Exception:
        if not probes:
            raise
        return None
    finally:
        _probes.reset(token)
    return probes[0][:2] if len(probes) == 1 and values is probes[0][2] else None


def _from_vectorized(staged: StagedArray, key: tuple[Any, ...], shape: Shape) -> Reference | None:
    """xarray keeps a lazy transposition as index arrays that each vary along one axis."""
    if not math.prod(shape) or any(np.ndim(k) != len(shape) for k in key):
        return None
    chosen: list[Any] = []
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
    reference = Reference.of(staged.source, staged.array, chosen)
    return replace(reference, axes=tuple(axes[axis] for axis in range(len(shape))))
