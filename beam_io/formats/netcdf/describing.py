"""From any xarray dataset to its description and its blocks."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from beam_io.errors import InvalidArgument
from beam_io.formats import sniffing
from beam_io.formats.keys import identify
from beam_io.formats.netcdf.lazy import Reference, find_reference
from beam_io.formats.netcdf.loaded import encode_variable
from beam_io.formats.netcdf.opening import ORIGIN, UNMATCHED
from beam_io.formats.protocol import Parcel, parcels
from beam_io.planning import grid
from beam_io.planning.chunking import base_name
from beam_io.planning.inputs import Origin
from beam_io.planning.layout import Loaded
from beam_io.planning.netcdf import times
from beam_io.planning.netcdf.coding import PACKING, Coding
from beam_io.planning.netcdf.description import Attrs, Block, Description, Index, Variable
from beam_io.planning.netcdf.fingerprints import comparable
from beam_io.planning.values import Values, as_text, digest, item_bytes
from beam_io.storage.source import Source
from beam_io.text import KiB

_POINTERS = ("bounds", "climatology", "grid_mapping")
_IN_ENCODING = (*_POINTERS, "cell_measures", "formula_terms", "ancillary_variables", "geometry")
"""Attributes that xarray moves to the encoding under decode_coords="all"."""
_GRAIN_BYTES = 256 * KiB
"""Reading less than this at a time from contiguous data is mostly overhead."""
_SMALL_BYTES = 256 * KiB


def describe(
    key: Any, dataset: Any, concat_dims: tuple[str, ...]
) -> Iterator[Parcel | Description]:
    if isinstance(dataset, xr.DataArray) and dataset.name is not None:
        dataset = dataset.to_dataset()
    if not isinstance(dataset, xr.Dataset):
        raise InvalidArgument(
            f"Expected (key, xarray.Dataset), but the value is a {type(dataset).__name__}. "
            "Put OpenNetCDF before this transform."
        )
    return _Describer(key, dataset, concat_dims).run()


class _Describer:
    def __init__(self, key: Any, dataset: xr.Dataset, concat_dims: tuple[str, ...]) -> None:
        self.dataset = dataset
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
        self.references = {
            name: found
            for name, v in self.given.items()
            if name not in self.inline and (found := self._reference(v))
        }
        self.notes: list[str] = []
        self.variables: dict[str, Variable] = {}
        self.indexes: list[Index] = []
        self.contents: list[str] = []
        self.carried = 0

        origin = self._origin()
        self.name = identify(key, origin, "").name
        for name in sorted(self.inline):
            self._add_index(name)
        sizes = sorted((str(dim), size) for dim, size in dataset.sizes.items())
        steps = [(index.name, index.steps.data) for index in self.indexes]
        self.input = identify(
            key, origin, digest(sorted(self.given), sizes, *(p for s in steps for p in s))
        )

    def run(self) -> Iterator[Parcel | Description]:
        source = self.input
        yield from parcels(self._blocks(), source.id, source.name, source.origin.max_concurrency)
        sizes = tuple((str(dim), size) for dim, size in self.dataset.sizes.items())
        groups = {k[:-1]: v for k, v in self.dataset.attrs.items() if _is_group(k, v)}
        root = {k: v for k, v in self.dataset.attrs.items() if not _is_group(k, v)}
        attrs = tuple((path, self._attrs(own, path)) for path, own in ({"": root} | groups).items())
        unlimited = self.dataset.encoding.get("unlimited_dims") or ()
        yield Description(
            replace(
                source,
                content=digest(source.content, sorted(self.contents)),
                carried=self.carried,
                referenced=bool(self.references),
            ),
            sizes,
            tuple(self.variables[name] for name in self.given),
            tuple(self.indexes),
            attrs,
            tuple(sorted(map(str, [unlimited] if isinstance(unlimited, str) else unlimited))),
            tuple(self.notes),
            tuple(self.dataset.encoding.get(UNMATCHED, ())),
        )

    def _origin(self) -> Origin | None:
        for reference, _ in self.references.values():
            return reference.source.origin
        recorded = self.dataset.encoding.get(ORIGIN)
        return Origin(*recorded) if recorded else None

    @staticmethod
    def _reference(variable: xr.Variable) -> tuple[Reference, Coding] | None:
        if variable.dtype.kind in "SUT" or not variable.size:
            return None
        found = find_reference(variable)
        if found is None or found[1].kind == "text":
            return None
        # Packing attributes set on decoded values apply to those, not to the stored numbers.
        return None if found[1].frozen_attrs and _packing(variable) else found

    def _encode(self, name: str) -> tuple[Coding, Iterator[tuple[grid.Region, np.ndarray]]]:
        variable = self.given[name]
        if packing := _packing(variable):
            bare = variable.to_base_variable()
            bare.encoding = {}
            return Coding.of(variable.dtype, packing), encode_variable(name, bare)[1]
        return encode_variable(f"{name!r} in {self.name}", variable)

    def _add_index(self, name: str) -> None:
        variable = self.given[name]
        coding, blocks = self._encode(name)
        raw = np.empty(variable.shape, coding.dtype)
        for region, block in blocks:
            raw[grid.slices(region)] = block
        values = coding.decode(raw) if _packing(variable) else np.asarray(variable.values)
        resolution = times.ticks(values).resolution() if coding.timed else 0
        self.indexes.append(
            Index(name, Values.of(raw), Values.of(comparable(values, coding)), resolution)
        )
        self._add_variable(name, coding, None)

    def _blocks(self) -> Iterator[tuple[Block, int]]:
        small = self._load_small()
        for name, variable in self.given.items():
            if name in self.inline:
                continue
            dims = tuple(map(str, variable.dims))
            chunks = None
            if name in self.references:
                reference, coding = self.references[name]
                coding = (
                    Coding.of(coding.dtype, packing) if (packing := _packing(variable)) else coding
                )
                self.contents.append(digest(name, coding.to_json(), reference.outline()))
                if name not in small:
                    chunks = reference.chunks
                    yield Block(name, dims, grid.whole(variable.shape), coding, reference), 0
                blocks = iter([(grid.whole(variable.shape), small[name])] if name in small else [])
            else:
                coding, blocks = self._encode(name)
            for region, raw in blocks:
                size = raw.size * item_bytes(raw.dtype)
                self.carried += size
                if name not in self.references:
                    self.contents.append(digest(name, coding.to_json(), region, raw))
                yield Block(name, dims, region, coding, Loaded((raw,))), size
            grain = chunks or grid.trailing_box(
                variable.shape, _GRAIN_BYTES // item_bytes(coding.dtype)
            )
            self._add_variable(name, coding, grain)

    def _load_small(self) -> dict[str, np.ndarray]:
        """Bounds and the like travel as values, or a task would stage many files for them."""
        sizes = {name: self.given[name].nbytes for name in self.references}
        room = min(sum(sizes.values()) // 20, _SMALL_BYTES)
        wanted: dict[Source, list[str]] = {}
        for name in sorted(sizes, key=sizes.__getitem__):
            if (room := room - sizes[name]) >= 0:
                wanted.setdefault(self.references[name][0].source, []).append(name)
        small: dict[str, np.ndarray] = {}
        for source, names in wanted.items():
            references = {name: self.references[name][0] for name in names}
            values, witnessed = sniffing.peek(
                source,
                lambda file, own=references: {n: r.read(file) for n, r in own.items()},  # type: ignore[misc]
            )
            small |= values
            for name, (reference, coding) in self.references.items():
                if reference.source == source:
                    self.references[name] = replace(reference, source=witnessed), coding
        return small

    def _add_variable(self, name: str, coding: Coding, grain: grid.Shape | None) -> None:
        variable = self.given[name]
        attrs = {key: variable.encoding[key] for key in _IN_ENCODING if key in variable.encoding}
        attrs |= {key: value for key, value in variable.attrs.items() if key not in coding.attrs}
        # These would tell readers to decode the store's values once more.
        attrs = {k: value for k, value in attrs.items() if k not in (*PACKING, "_Encoding")}
        if labels := (getattr(variable.encoding.get("dtype"), "metadata", None) or {}).get("enum"):
            self.notes.append(
                f"{name!r} is stored as integers, with its enum labels in the attribute 'enum'."
            )
            attrs.setdefault("enum", labels)
        role = "coordinate" if name in self.coordinates | self.inline else "data"
        self.variables[name] = Variable(
            name,
            tuple(map(str, variable.dims)),
            coding,
            self._attrs(attrs, name),
            "support" if name in self.support and role == "data" else role,
            variable.encoding.get("coordinates"),
            grain,
        )

    def _attrs(self, attrs: Mapping[Any, Any], owner: str) -> Attrs:
        converted = []
        for key, value in attrs.items():
            try:
                converted.append((as_text(str(key)), to_json(value)))
            except TypeError:
                self.notes.append(f"Left out the attribute {owner}:{key}, which JSON cannot hold.")
        return tuple(converted)


def _in_numpy(variable: xr.Variable) -> xr.Variable:
    """A pandas type, such as a categorical, as its plain values."""
    if isinstance(variable.dtype, np.dtype):
        return variable
    return xr.Variable(variable.dims, np.asarray(variable.values), variable.attrs)


def _is_group(key: Any, value: Any) -> bool:
    return isinstance(key, str) and key.endswith("/") and isinstance(value, Mapping)


def _packing(variable: xr.Variable) -> dict[str, Any]:
    """Packing that is still in the attributes, because the variable was not decoded."""
    if variable.dtype.kind not in "iuf":
        return {}
    return {key: variable.attrs[key] for key in PACKING if key in variable.attrs}


def to_json(value: Any) -> str:
    def plain(item: Any) -> Any:
        if isinstance(item, bytes):
            return as_text(item)
        if hasattr(item, "isoformat") or isinstance(item, np.datetime64 | np.dtype):
            return item.isoformat() if hasattr(item, "isoformat") else str(item)
        if isinstance(item, np.ndarray | np.generic):
            return item.tolist()
        raise TypeError(type(item))

    return json.dumps(value, default=plain)
