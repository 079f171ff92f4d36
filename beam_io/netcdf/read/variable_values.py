"""Decides how each variable of a dataset travels to the writing tasks, and in what encoding."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from beam_io.engine import grid
from beam_io.engine.inputs import identify
from beam_io.engine.lazy_arrays import InMemory, LazyArray
from beam_io.netcdf.cf.coding import PACKING, Coding, comparable, resolution
from beam_io.netcdf.cf.recoding import Recoded
from beam_io.netcdf.compute.dask_arrays import Computed
from beam_io.netcdf.description import (
    Index,
    base_name,
)
from beam_io.netcdf.provenance import DatasetProvenance
from beam_io.netcdf.read import stored_numbers
from beam_io.netcdf.read.encoding import encode_variable, plain_number
from beam_io.netcdf.read.lazy_variables import (
    ArraySelection,
    Derived,
    FileVariable,
    LazyValues,
    find_selection,
)
from beam_io.storage.source import Origin, Source
from beam_io.stores.opening import Container, peek_container
from beam_io.text import KiB
from beam_io.values import digest, item_bytes

_READ_BYTES = 256 * KiB
"""Reading less than this at a time from contiguous data is mostly overhead."""
_SMALL_BYTES = 256 * KiB
"""The most bytes of a dataset's lazy variables that are read early, to travel as values."""


class Codings(NamedTuple):
    """How a variable's blocks are encoded, and how its source holds it."""

    coding: Coding
    source_chunks: grid.Shape
    """The box that its source reads as a whole."""
    read_as: Coding | None = None
    """The coding in its file, if a step has given it another."""


class VariableValues:
    """The values of one dataset's variables as stored numbers, read no more than is needed.

    Dimension coordinates and scalar coordinates are `inline`: they travel in the description, since
    the planner needs them. The `lazy` variables travel as instructions to read or compute them. All
    others are loaded and encoded here.
    """

    def __init__(self, key: object, dataset: xr.Dataset, concat_dims: tuple[str, ...]) -> None:
        self.given = {str(name): _with_numpy_dtype(v) for name, v in dataset.variables.items()}
        self.coordinates = {str(name) for name in dataset.coords}
        self.inline = {
            name
            for name, v in self.given.items()
            if [base_name(str(dim)) for dim in v.dims] == [base_name(name)]
            or (not v.dims and (name in self.coordinates or name in (*concat_dims, "time")))
        }
        self.selected = {
            name: find_selection(variable)
            for name, variable in self.given.items()
            if name not in self.inline and variable.size
        }
        """What each variable selects from a lazy array, or None if it is not such a selection."""
        self.origin = self._origin(dataset)
        self.name = (self.origin or identify(key, None, "")).name
        self.lazy = {name: found for name in self.selected if (found := self._as_lazy(name))}
        self.small: dict[str, np.ndarray] = {}
        """The stored numbers of the lazy variables that `_load_small` has read."""
        self.codings: dict[str, Codings] = {}
        """The codings of each variable whose blocks have all been taken."""
        self.digests: list[str] = []
        """A digest of what each of the blocks so far holds or selects."""
        self._load_small()

    def decoded(self, name: str) -> np.ndarray:
        """Returns a small variable's decoded values, without staging its file."""
        if name not in self.lazy:
            return self._unpacked(name, np.asarray(self.given[name].values))
        selection, lazy = self.lazy[name]
        raw = self.small[name] if name in self.small else selection.peek()[0]
        return self._unpacked(name, lazy.coding.decode(raw))

    def _unpacked(self, name: str, values: np.ndarray) -> np.ndarray:
        """Applies any packing that the variable still has in its attributes."""
        packing = undecoded_packing(self.given[name])
        return Coding.of(values.dtype, packing).decode(values) if packing else values

    def _origin(self, dataset: xr.Dataset) -> Origin | None:
        """Returns the origin of the first file that a variable reads, or else the recorded one."""
        for found in self.selected.values():
            if found and isinstance(found[0], FileVariable):
                return found[0].source.origin
        return DatasetProvenance.of(dataset).origin

    def _as_lazy(self, name: str) -> tuple[ArraySelection, LazyValues] | None:
        """Returns the lazy array for a task to read, or None if the variable must be loaded.

        A dask array becomes one that the task computes.
        """
        variable, found = self.given[name], self.selected[name]
        if variable.dtype.kind in "SUT":
            return None
        if found is None and variable.chunks is not None:
            array, what = variable.data, f"{name!r} of {self.name}"
            if not hasattr(array, "dask"):
                return None
            if (computed := Computed.of(array, what)) is None:
                return None
            from beam_io.netcdf.compute.dask_internals import only_reads

            # To check its encoding would compute it twice, unless it is merely read.
            whole = Derived.of(computed, array.chunksize, array.name)
            trusted = {} if only_reads(array) else variable.encoding
            found = whole, LazyValues(whole, plain_number(array.dtype), trusted)
        if found is None or found[1].coding.kind == "text":
            return None
        # Packing attributes set on decoded values apply to those, not to the stored numbers.
        return None if found[1].coding.frozen_attrs and undecoded_packing(variable) else found

    def _encode(self, name: str) -> tuple[Coding, Iterator[tuple[grid.Region, np.ndarray]]]:
        """Chooses the variable's coding, and returns it with the stored numbers by region."""
        variable = self.given[name]
        if packing := undecoded_packing(variable):
            bare = variable.to_base_variable()
            bare.encoding = {}
            return Coding.of(variable.dtype, packing), encode_variable(name, bare)[1]
        return encode_variable(f"{name!r} in {self.name}", variable)

    def index(self, name: str) -> tuple[Index, Coding]:
        """Returns an inline variable's values as the planner takes them, and their coding."""
        variable = self.given[name]
        values = np.asarray(variable.values)
        if values.dtype.kind == "U" and not values.ndim:
            return _text_index(name, values.item())
        if found := stored_numbers.file_numbers(variable):
            coding, raw = found
        elif _is_as_stored(variable):
            coding = Coding.of(variable.dtype, {})
            raw = np.asarray(values, coding.dtype)
        else:
            coding, blocks = self._encode(name)
            raw = np.empty(variable.shape, coding.dtype)
            for region, block in blocks:
                raw[grid.slices(region)] = block
        values = self._unpacked(name, values)
        divisor = resolution(values, coding) if coding.timed else 0
        return Index.of(name, raw, comparable(values, coding), divisor), coding

    def blocks(self, name: str) -> Iterator[tuple[grid.Region, LazyArray, Coding]]:
        """Yields a variable's stored numbers, each part with its region and coding.

        One rule chooses the coding, whether the variable is lazy or loaded.
        """
        return self._lazy_blocks(name) if name in self.lazy else self._loaded_blocks(name)

    def _loaded_blocks(self, name: str) -> Iterator[tuple[grid.Region, LazyArray, Coding]]:
        """Yields the encoded values in parts, or the file's own numbers for its float times."""
        variable = self.given[name]
        coding, blocks = self._encode(name)
        found = stored_numbers.file_numbers(variable)
        token = coding.to_json()
        for region, raw in blocks:
            self.digests.append(digest(name, token, region, raw))
            if not found:
                yield region, InMemory.of(raw), coding
        if found:
            coding, raw = found
            yield grid.whole(raw.shape), InMemory.of(raw), coding
        self.codings[name] = Codings(coding, _read_box(variable.shape, coding))

    def _lazy_blocks(self, name: str) -> Iterator[tuple[grid.Region, LazyArray, Coding]]:
        """Yields one lazy array for the whole variable, recoded if a step changed its encoding."""
        variable = self.given[name]
        selection, lazy = self.lazy[name]
        coding = read_as = lazy.coding
        if packing := undecoded_packing(variable):
            coding = read_as = Coding.of(coding.dtype, packing)
        elif not lazy.is_stored_as(variable.encoding):
            coding, _ = self._encode(name)
        token = read_as.to_json()
        self.digests.append(digest(name, token, selection.token()))
        values: LazyArray = InMemory.of(self.small[name]) if name in self.small else selection
        what, axes = f"{name!r} in {self.name}", tuple(range(variable.ndim))
        values = Recoded.of(values, read_as, coding, what, axes, variable.shape)
        yield grid.whole(variable.shape), values, coding
        chunks = None if name in self.small else selection.chunks
        chunks = chunks or _read_box(variable.shape, read_as)
        self.codings[name] = Codings(
            coding, chunks, None if coding.stores_like(read_as) else read_as
        )

    def _load_small(self) -> None:
        """Reads the smallest lazy variables, such as bounds, up to a twentieth of all the bytes.

        They then travel as values. Otherwise one task would stage many files for them. The scalar
        coordinates are read in the same look at the file, which need not be staged for that.
        """
        sizes = {name: self.given[name].nbytes for name in self.lazy}
        room = min(sum(sizes.values()) // 20, _SMALL_BYTES)
        wanted: dict[Source, dict[str, FileVariable]] = {}
        for name in sorted(sizes, key=sizes.__getitem__):
            if (
                isinstance(found := self.lazy[name][0], FileVariable)
                and (room := room - sizes[name]) >= 0
            ):
                wanted.setdefault(found.source, {})[name] = found
        scalars = {
            name: own
            for name in sorted(self.inline)
            if not self.given[name].ndim and (own := find_selection(self.given[name]))
        }
        for name, (found, _) in scalars.items():
            if isinstance(found, FileVariable):
                wanted.setdefault(found.source, {})[name] = found
        for source, selections in wanted.items():
            read = functools.partial(_read_all, selections)
            values, bound_to_its_bytes = peek_container(source, read)
            for name in scalars.keys() & values:
                decoded = scalars[name][1].coding.decode(values.pop(name))
                self.given[name] = self.given[name].copy(deep=False, data=decoded)
            self.small |= values
            for name, (found, lazy) in self.lazy.items():
                if isinstance(found, FileVariable) and found.source == source:
                    self.lazy[name] = replace(found, source=bound_to_its_bytes), lazy


@functools.lru_cache(maxsize=256)
def _text_index(name: str, text: str) -> tuple[Index, Coding]:
    """Encodes a scalar text, such as a field of a file's name, once for all files that have it."""
    values = np.array(text)
    coding, ((_, raw),) = encode_variable(name, xr.Variable((), values))
    return Index.of(name, np.asarray(raw, coding.dtype), comparable(values, coding)), coding


def _read_all(selections: Mapping[str, FileVariable], file: Container) -> dict[str, np.ndarray]:
    return {name: selection.read_from(file) for name, selection in selections.items()}


def _read_box(shape: grid.Shape, coding: Coding) -> grid.Shape:
    """Returns the box in which to read an array that has no chunks."""
    return grid.trailing_box(shape, _READ_BYTES // item_bytes(coding.dtype))


def _with_numpy_dtype(variable: xr.Variable) -> xr.Variable:
    """Converts a variable of a pandas type, such as a categorical, to its plain values."""
    if isinstance(variable.dtype, np.dtype):
        return variable
    return xr.Variable(variable.dims, np.asarray(variable.values), variable.attrs)


def _is_as_stored(variable: xr.Variable) -> bool:
    """Returns whether the values are plain numbers of the stored type, and so need no encoding."""
    stored, terms = variable.encoding.get("dtype"), variable.attrs | variable.encoding
    same = isinstance(stored, np.dtype) and stored == variable.dtype
    return same and variable.dtype.kind in "iuf" and terms.keys().isdisjoint(PACKING)


def undecoded_packing(variable: xr.Variable) -> dict[str, Any]:
    """Returns the packing that is still in the attributes, as the variable was not decoded."""
    if variable.dtype.kind not in "iuf":
        return {}
    return {key: variable.attrs[key] for key in PACKING if key in variable.attrs}
