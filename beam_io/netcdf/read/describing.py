"""From any xarray dataset to its description and its blocks."""

import functools
import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from beam_io.engine import grid
from beam_io.engine.inputs import Input, identify
from beam_io.engine.layout import Note
from beam_io.engine.lazy_arrays import InMemory, LazyArray
from beam_io.engine.refusals import Refusal
from beam_io.errors import InvalidArgument
from beam_io.hdf5.files import File, peek_file
from beam_io.netcdf.cf.coding import PACKING, Coding, comparable, resolution
from beam_io.netcdf.cf.epochs import misread, respelled
from beam_io.netcdf.cf.recoding import Recoded
from beam_io.netcdf.cf.valid_range import VALID
from beam_io.netcdf.compute.dask_arrays import Computed, only_reads
from beam_io.netcdf.description import (
    FROM_NAME,
    Attrs,
    DatasetDescription,
    Index,
    Role,
    Variable,
    VariableBlock,
    base_name,
)
from beam_io.netcdf.inheritance.effects import Level, since_opening
from beam_io.netcdf.inheritance.review import Reviewed, review
from beam_io.netcdf.method import method_of
from beam_io.netcdf.read import provenance
from beam_io.netcdf.read.encoding import encode_variable, plain_number
from beam_io.netcdf.read.lazy_variables import (
    Derived,
    FileVariable,
    LazyValues,
    Selection,
    find_selection,
)
from beam_io.netcdf.read.opening import ORIGIN, SIZES, UNMATCHED
from beam_io.netcdf.read.step_variables import find_clocks, find_emptied, find_ragged
from beam_io.storage.source import Origin, Source
from beam_io.text import KiB, listed
from beam_io.values import as_text, digest, item_bytes

_POINTERS = ("bounds", "climatology", "grid_mapping")
_IN_ENCODING = (*_POINTERS, "cell_measures", "formula_terms", "ancillary_variables", "geometry")
"""Attributes that xarray moves to the encoding under decode_coords="all"."""
_READ_BYTES = 256 * KiB
"""Reading less than this at a time from contiguous data is mostly overhead."""
_SMALL_BYTES = 256 * KiB


def describe(
    key: object, dataset: object, concat_dims: tuple[str, ...]
) -> Iterator[VariableBlock | DatasetDescription]:
    if isinstance(dataset, xr.DataArray) and dataset.name is not None:
        dataset = dataset.to_dataset()
    if not isinstance(dataset, xr.Dataset):
        raise InvalidArgument(
            f"Expected (key, xarray.Dataset), but the value is a {type(dataset).__name__}. "
            "Put OpenNetCDF before this transform."
        )
    return _Describer(key, review(key, dataset), concat_dims).run()


class _Describer:
    def __init__(self, key: object, reviewed: Reviewed, concat_dims: tuple[str, ...]) -> None:
        self.reviewed, self.concat_dims = reviewed, concat_dims
        self.dataset = dataset = reviewed.dataset
        self.given = {str(name): _in_numpy(v) for name, v in dataset.variables.items()}
        self.coordinates = {str(name) for name in dataset.coords}
        self.inline = {
            name
            for name, v in self.given.items()
            if [base_name(str(dim)) for dim in v.dims] == [base_name(name)]
            or (not v.dims and (name in self.coordinates or name in (*concat_dims, "time")))
        }
        self.support = {
            f"{name.removesuffix(base_name(name))}{value}"
            for name, v in self.given.items()
            for key in _POINTERS
            if isinstance(value := v.attrs.get(key, v.encoding.get(key)), str)
        }
        self.selected = {
            name: find_selection(variable)
            for name, variable in self.given.items()
            if name not in self.inline and variable.size
        }
        origin = self._origin()
        self.name = (origin or identify(key, None, "")).name
        self.lazy = {name: found for name in self.selected if (found := self._as_lazy(name))}
        self.notes: list[Note] = list(reviewed.notes)
        self.misread: list[str] = []
        self.variables: dict[str, Variable] = {}
        self.indexes: list[Index] = []
        self.contents: list[str] = []
        self.small: dict[str, np.ndarray] = {}

        for name in sorted(self.inline):
            self._add_index(name)
        sizes = sorted((str(dim), size) for dim, size in dataset.sizes.items())
        steps = [(index.name, index.steps.data) for index in self.indexes]
        self.outline = digest(sorted(self.given), sizes, *(p for s in steps for p in s))
        self.input = identify(key, origin, self.outline)

    def run(self) -> Iterator[VariableBlock | DatasetDescription]:
        source = self.input
        self._load_small()
        for name, variable in self.given.items():
            dims = tuple(map(str, variable.dims))
            for region, values, coding in self._parts(name):
                yield VariableBlock(source.id, source.name, values, name, dims, region, coding)
        sizes = {str(dim): size for dim, size in self.dataset.sizes.items()}
        groups = {k[:-1]: v for k, v in self.dataset.attrs.items() if _is_group(k, v)}
        root = {k: v for k, v in self.dataset.attrs.items() if not _is_group(k, v)}
        attrs = {path: self._attrs(own, path) for path, own in ({"": root} | groups).items()}
        unlimited = self.dataset.encoding.get("unlimited_dims") or ()
        unlimited = sorted(map(str, [unlimited] if isinstance(unlimited, str) else unlimited))
        ragged = tuple(find_ragged(self.variables, sizes, self._decoded))
        clocks = () if ragged else find_clocks(self.variables, sizes, unlimited, self._decoded)
        in_file = self.dataset.encoding.get(SIZES, {})
        yield DatasetDescription(
            self._identified(unlabelled=bool(ragged) or not (clocks or self._has_times(unlimited))),
            tuple(sizes.items()),
            tuple(self.variables[name] for name in self.given),
            tuple(self.indexes),
            attrs.pop(""),
            tuple(attrs.items()),
            tuple(unlimited),
            tuple(self.notes),
            tuple(self.dataset.encoding.get(UNMATCHED, ())),
            tuple(find_emptied(self.dataset, in_file)),
            tuple(clocks),
            ragged,
            (*self.reviewed.refusals, *_refuse_misread(self.misread)),
            tuple(self.reviewed.reductions),
        )

    def _has_times(self, unlimited: list[str]) -> bool:
        """Whether a coordinate labels the steps, if files follow each other at all."""
        along = {*self.concat_dims, *dict(self.input.positions)} or {*map(base_name, unlimited)}
        along = along or {"time"}.intersection(self.dataset.dims)
        return along <= {base_name(index.name) for index in self.indexes}

    def _identified(self, unlabelled: bool) -> Input:
        """The input with all by which a store knows it again."""
        origin, parts = self.input.origin, self.contents
        sources = {own.origin: own for found, _ in self.lazy.values() for own in found.sources}
        if unlabelled and origin in sources:
            # A few of its bytes tell it from other files of its size, under whatever name.
            middle, _ = peek_file(sources[origin], lambda file: file.read(file.size // 2, 4 * KiB))
            parts.append(digest(middle))
        if others := sorted(sources.keys() - {origin}, key=repr):
            parts += [digest(other.name, other.version, other.size) for other in others]
            origin = origin.depending_on(others)
        view, (options, token) = digest(self.outline, sorted(parts)), method_of(self.dataset)
        is_whole = not self.lazy and origin.size is None
        whole = digest(view, [v.attrs for v in self.variables.values()]) if is_whole else ""
        return replace(
            self.input, origin=origin, view=view, digest=whole, options=options, token=token
        )

    def _decoded(self, name: str) -> np.ndarray:
        """A small variable's values, without staging its file."""
        if name not in self.lazy:
            return self._unpacked(name, np.asarray(self.given[name].values))
        selection, staged = self.lazy[name]
        raw = self.small[name] if name in self.small else selection.peek()[0]
        return self._unpacked(name, staged.coding.decode(raw))

    def _unpacked(self, name: str, values: np.ndarray) -> np.ndarray:
        packing = _packing(self.given[name])
        return Coding.of(values.dtype, packing).decode(values) if packing else values

    def _origin(self) -> Origin | None:
        for found in self.selected.values():
            if found and isinstance(found[0], FileVariable):
                return found[0].source.origin
        recorded = self.dataset.encoding.get(ORIGIN)
        return Origin(*recorded) if recorded else None

    def _as_lazy(self, name: str) -> tuple[Selection, LazyValues] | None:
        variable, found = self.given[name], self.selected[name]
        if variable.dtype.kind in "SUT":
            return None
        if found is None and variable.chunks is not None:
            array, what = variable.data, f"{name!r} of {self.name}"
            if not hasattr(array, "dask"):
                return None
            if (computed := Computed.of(array, what)) is None:
                return None
            # To check its encoding would compute it twice, unless it is merely read.
            whole = Derived.of(computed, array.chunksize, array.name)
            settled = {} if only_reads(array) else variable.encoding
            found = whole, LazyValues(whole, plain_number(array.dtype), settled)
        if found is None or found[1].coding.kind == "text":
            return None
        # Packing attributes set on decoded values apply to those, not to the stored numbers.
        return None if found[1].coding.frozen_attrs and _packing(variable) else found

    def _encode(self, name: str) -> tuple[Coding, Iterator[tuple[grid.Region, np.ndarray]]]:
        variable = self.given[name]
        if packing := _packing(variable):
            bare = variable.to_base_variable()
            bare.encoding = {}
            return Coding.of(variable.dtype, packing), encode_variable(name, bare)[1]
        return encode_variable(f"{name!r} in {self.name}", variable)

    def _add_index(self, name: str) -> None:
        variable = self.given[name]
        if found := provenance.file_numbers(variable):
            coding, raw = found
        elif _is_as_stored(variable):
            coding = Coding.of(variable.dtype, {})
            raw = np.asarray(variable.values, coding.dtype)
        else:
            coding, blocks = self._encode(name)
            raw = np.empty(variable.shape, coding.dtype)
            for region, block in blocks:
                raw[grid.slices(region)] = block
        values = self._unpacked(name, np.asarray(variable.values))
        divisor = resolution(values, coding) if coding.timed else 0
        self.indexes.append(Index.of(name, raw, comparable(values, coding), divisor))
        self._add_variable(name, coding, None)

    def _parts(self, name: str) -> Iterator[tuple[grid.Region, LazyArray, Coding]]:
        """A variable's stored numbers. Lazy or loaded, one rule chooses their encoding."""
        if name in self.inline:
            return
        variable = self.given[name]
        if name not in self.lazy:
            coding, blocks = self._encode(name)
            found = provenance.file_numbers(variable)
            token = coding.to_json()
            for region, raw in blocks:
                self.contents.append(digest(name, token, region, raw))
                if not found:
                    yield region, InMemory.of(raw), coding
            if found:
                coding, raw = found
                yield grid.whole(raw.shape), InMemory.of(raw), coding
            self._add_variable(name, coding, _contiguous(variable.shape, coding))
            return
        reference, staged = self.lazy[name]
        coding = read_as = staged.coding
        if packing := _packing(variable):
            coding = read_as = Coding.of(coding.dtype, packing)
        elif not staged.is_stored_as(variable.encoding):
            coding, _ = self._encode(name)
        token = read_as.to_json()
        self.contents.append(digest(name, token, reference.token()))
        values: LazyArray = InMemory.of(self.small[name]) if name in self.small else reference
        what, axes = f"{name!r} in {self.name}", tuple(range(variable.ndim))
        values = Recoded.of(values, read_as, coding, what, axes, variable.shape)
        yield grid.whole(variable.shape), values, coding
        chunks = None if name in self.small else reference.chunks
        chunks = chunks or _contiguous(variable.shape, read_as)
        self._add_variable(name, coding, chunks, None if coding.stores_like(read_as) else read_as)

    def _load_small(self) -> None:
        """Bounds and the like travel as values, or a task would stage many files for them."""
        sizes = {name: self.given[name].nbytes for name in self.lazy}
        room = min(sum(sizes.values()) // 20, _SMALL_BYTES)
        wanted: dict[Source, dict[str, FileVariable]] = {}
        for name in sorted(sizes, key=sizes.__getitem__):
            if (
                isinstance(found := self.lazy[name][0], FileVariable)
                and (room := room - sizes[name]) >= 0
            ):
                wanted.setdefault(found.source, {})[name] = found
        for source, references in wanted.items():
            values, bound_to_its_bytes = peek_file(source, functools.partial(_read_all, references))
            self.small |= values
            for name, (found, staged) in self.lazy.items():
                if isinstance(found, FileVariable) and found.source == source:
                    self.lazy[name] = replace(found, source=bound_to_its_bytes), staged

    def _add_variable(
        self,
        name: str,
        coding: Coding,
        source_chunks: grid.Shape | None,
        read_as: Coding | None = None,
    ) -> None:
        variable = self.given[name]
        attrs = {key: variable.encoding[key] for key in _IN_ENCODING if key in variable.encoding}
        attrs |= {key: value for key, value in variable.attrs.items() if key not in coding.attrs}
        # These would tell readers to decode the store's values once more.
        attrs = {k: value for k, value in attrs.items() if k not in (*PACKING, "_Encoding")}
        if isinstance(units := attrs.get("units"), str):
            attrs["units"] = respelled(units)
        elif coding.timed and misread(
            units := str(variable.encoding.get("units")), coding.calendar
        ):
            self.misread.append(f"{name!r} ({units})")
        if attrs.keys() & VALID:
            attrs = self._with_valid_range(name, attrs, coding)
        if labels := (getattr(variable.encoding.get("dtype"), "metadata", None) or {}).get("enum"):
            self.notes.append(
                Note(
                    f"{name!r} is stored as integers, with its enum labels in the attribute 'enum'."
                )
            )
            attrs.setdefault("enum", labels)
        lazy = self.lazy[name][0] if name in self.lazy else None
        role: Role = "coordinate" if name in self.coordinates | self.inline else "data"
        self.variables[name] = Variable(
            name,
            tuple(map(str, variable.dims)),
            coding,
            self._attrs(attrs, name),
            "support" if name in self.support and role == "data" else role,
            variable.encoding.get("coordinates"),
            source_chunks,
            read_as,
            provenance.is_misread(variable, coding),
            lazy.workspace if lazy else 0,
            FROM_NAME in variable.encoding,
            self._attrs(self.reviewed.left_out.get(name, {}), name),
        )

    def _with_valid_range(
        self, name: str, attrs: dict[str, object], coding: Coding
    ) -> dict[str, object]:
        variable = self.given[name]
        if _packing(variable) or (
            self.reviewed.has_lineage
            and "dtype" not in variable.encoding
            and since_opening(variable) > Level.SELECTED
        ):
            return attrs  # If a step has computed the values, it has also set their range.
        found = self.lazy.get(name)
        read_as = found[1].coding if found and isinstance(found[0], FileVariable) else None
        if not (valid := provenance.valid_range(variable, coding, read_as, name in self.lazy)):
            self.notes.append(
                Note(f"Left out the valid range of {name!r}, as a step changed its values.")
            )
        return {key: value for key, value in attrs.items() if key not in VALID} | dict(valid)

    def _attrs(self, attrs: Mapping[Any, object], owner: str) -> Attrs:
        converted = []
        for key, value in attrs.items():
            try:
                converted.append((as_text(str(key)), to_json(value)))
            except TypeError:
                self.notes.append(
                    Note(f"Left out the attribute {owner}:{key}, which JSON cannot hold.")
                )
        return tuple(converted)


def _refuse_misread(variables: list[str]) -> Iterator[Refusal]:
    if variables:
        yield Refusal(
            f"xarray has misread the epoch of {listed(sorted(variables))}, so the times are off.",
            "Open the files with OpenNetCDF, or in a recipe with beam_io.recipes.OpenWithXarray.",
            "misread-epoch",
        )


def _read_all(references: Mapping[str, FileVariable], file: File) -> dict[str, np.ndarray]:
    return {name: reference.read_from(file) for name, reference in references.items()}


def _contiguous(shape: grid.Shape, coding: Coding) -> grid.Shape:
    return grid.trailing_box(shape, _READ_BYTES // item_bytes(coding.dtype))


def _in_numpy(variable: xr.Variable) -> xr.Variable:
    """A pandas type, such as a categorical, as its plain values."""
    if isinstance(variable.dtype, np.dtype):
        return variable
    return xr.Variable(variable.dims, np.asarray(variable.values), variable.attrs)


def _is_group(key: object, value: object) -> bool:
    return isinstance(key, str) and key.endswith("/") and isinstance(value, Mapping)


def _is_as_stored(variable: xr.Variable) -> bool:
    """Plain numbers, like those of most grids, for which there is no encoding to choose."""
    stored, terms = variable.encoding.get("dtype"), variable.attrs | variable.encoding
    same = isinstance(stored, np.dtype) and stored == variable.dtype
    return same and variable.dtype.kind in "iuf" and terms.keys().isdisjoint(PACKING)


def _packing(variable: xr.Variable) -> dict[str, Any]:
    """Packing that is still in the attributes, because the variable was not decoded."""
    if variable.dtype.kind not in "iuf":
        return {}
    return {key: variable.attrs[key] for key in PACKING if key in variable.attrs}


def to_json(value: object) -> str:
    def plain(item: object) -> object:
        if isinstance(item, bytes):
            return as_text(item)
        if hasattr(item, "isoformat") or isinstance(item, np.datetime64 | np.dtype):
            return item.isoformat() if hasattr(item, "isoformat") else str(item)
        if isinstance(item, np.ndarray | np.generic):
            return item.tolist()
        raise TypeError(type(item))

    return json.dumps(value, default=plain)
