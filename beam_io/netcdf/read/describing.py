"""Turns any xarray dataset into the planner's description of it, and the blocks of its values."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from beam_io.engine import grid
from beam_io.engine.inputs import Input, identify
from beam_io.engine.layout import Note
from beam_io.engine.refusals import Refusal
from beam_io.errors import InvalidArgument
from beam_io.hdf5.files import File
from beam_io.netcdf.cf.coding import PACKING, Coding
from beam_io.netcdf.cf.epochs import misread, respelled
from beam_io.netcdf.cf.valid_range import VALID
from beam_io.netcdf.compute.operators import after_last_step
from beam_io.netcdf.description import (
    Attrs,
    DatasetDescription,
    Index,
    Role,
    Variable,
    VariableBlock,
    base_name,
)
from beam_io.netcdf.inheritance.cf_links import SUPPORT, support_names
from beam_io.netcdf.inheritance.effects import Level, since_opening
from beam_io.netcdf.inheritance.review import Reviewed, review
from beam_io.netcdf.method import method_of
from beam_io.netcdf.provenance import DatasetProvenance, VariableProvenance
from beam_io.netcdf.read import stored_numbers
from beam_io.netcdf.read.lazy_variables import FileVariable
from beam_io.netcdf.read.step_variables import find_clocks, find_emptied, find_ragged
from beam_io.netcdf.read.variable_values import VariableValues, undecoded_packing
from beam_io.stores.opening import Container, peek_container
from beam_io.text import KiB, listed
from beam_io.values import as_text, digest

_IN_ENCODING = (*SUPPORT, "cell_measures", "formula_terms", "ancillary_variables", "geometry")
"""The attributes that xarray moves to the encoding under decode_coords="all"."""


def describe(
    key: object, dataset: object, concat_dims: tuple[str, ...]
) -> Iterator[VariableBlock | DatasetDescription]:
    """Yields the blocks of a dataset's variables, and last its description.

    Attributes that users' steps have made untrue are left out first.
    """
    if isinstance(dataset, xr.DataArray) and dataset.name is not None:
        dataset = dataset.to_dataset()
    if not isinstance(dataset, xr.Dataset):
        raise InvalidArgument(
            f"Expected (key, xarray.Dataset), but the value is a {type(dataset).__name__}. "
            "Put OpenNetCDF before this transform."
        )
    dataset = after_last_step(key, dataset, concat_dims)
    return _Describer(key, review(key, dataset), concat_dims).run()


class _Describer:
    """Gathers the description of one dataset, while `VariableValues` makes its blocks."""

    def __init__(self, key: object, reviewed: Reviewed, concat_dims: tuple[str, ...]) -> None:
        self.reviewed, self.concat_dims = reviewed, concat_dims
        self.dataset = dataset = reviewed.dataset
        self.values = values = VariableValues(key, dataset, concat_dims)
        self.given, self.lazy = values.given, values.lazy
        # A grid mapping named as "crs: x y" has the role "data" in existing stores. Taking the
        # attribute verbatim keeps that role.
        self.support = support_names(self.given, verbatim=True)
        self.notes: list[Note] = list(reviewed.notes)
        self.misread: list[str] = []
        """The variables whose epoch another opener has misread, each with its units."""
        self.variables: dict[str, Variable] = {}
        self.indexes: list[Index] = []

        for name in sorted(values.inline):
            index, coding = values.index(name)
            self.indexes.append(index)
            self._add_variable(name, coding, None)
        sizes = sorted((str(dim), size) for dim, size in dataset.sizes.items())
        steps = [(index.name, index.steps.data) for index in self.indexes]
        self.structure = digest(sorted(self.given), sizes, *(p for s in steps for p in s))
        """A digest of the variables' names, the sizes and the indexes."""
        source = identify(key, values.origin, self.structure)
        self.input = replace(source, made_from=reviewed.made_from) if reviewed.made_from else source

    def run(self) -> Iterator[VariableBlock | DatasetDescription]:
        """Yields the blocks and then the description, which depends on how they were encoded."""
        for name, variable in self.given.items():
            if name not in self.values.inline:
                dims, source = tuple(map(str, variable.dims)), self.input
                for region, values, coding in self.values.blocks(name):
                    yield VariableBlock(source.id, source.name, values, name, dims, region, coding)
                self._add_variable(name, *self.values.codings[name])
        sizes = {str(dim): size for dim, size in self.dataset.sizes.items()}
        groups = {k[:-1]: v for k, v in self.dataset.attrs.items() if _is_group(k, v)}
        root = {k: v for k, v in self.dataset.attrs.items() if not _is_group(k, v)}
        attrs = {path: self._json_attrs(own, path) for path, own in ({"": root} | groups).items()}
        unlimited = self.dataset.encoding.get("unlimited_dims") or ()
        unlimited = sorted(map(str, [unlimited] if isinstance(unlimited, str) else unlimited))
        decoded = self.values.decoded
        ragged = tuple(find_ragged(self.variables, sizes, decoded))
        clocks = () if ragged else find_clocks(self.variables, sizes, unlimited, decoded)
        unlabelled = bool(ragged) or not (clocks or self._has_step_labels(unlimited))
        known = DatasetProvenance.of(self.dataset)
        yield DatasetDescription(
            self._input_with_digests(unlabelled),
            tuple(sizes.items()),
            tuple(self.variables[name] for name in self.given),
            tuple(self.indexes),
            attrs.pop(""),
            tuple(attrs.items()),
            tuple(unlimited),
            tuple(self.notes),
            known.unmatched,
            tuple(find_emptied(self.dataset, known.file_sizes)),
            tuple(clocks),
            ragged,
            (*self.reviewed.refusals, *_refuse_misread(self.misread)),
            tuple(self.reviewed.reductions),
        )

    def _has_step_labels(self, unlimited: list[str]) -> bool:
        """Returns whether each dimension along which files may follow each other has an index."""
        along = {*self.concat_dims, *dict(self.input.positions)} or {*map(base_name, unlimited)}
        along = along or {"time"}.intersection(self.dataset.dims)
        return along <= {base_name(index.name) for index in self.indexes}

    def _input_with_digests(self, unlabelled: bool) -> Input:
        """Returns the input with the view, digest and method by which a store recognises it later.

        `unlabelled` says that no coordinate tells its steps from those of other files.
        """
        origin, parts = self.input.origin, self.values.digests
        sources = {own.origin: own for found, _ in self.lazy.values() for own in found.sources}
        if unlabelled and origin in sources:
            # A few of its bytes tell it from other files of its size, under whatever name.
            parts.append(digest(peek_container(sources[origin], _middle)[0]))
        if others := sorted(sources.keys() - {origin}, key=repr):
            parts += [digest(other.name, other.version, other.size) for other in others]
            origin = origin.depending_on(others)
        view, (options, token) = digest(self.structure, sorted(parts)), method_of(self.dataset)
        is_whole = not self.lazy and origin.size is None
        whole = digest(view, [v.attrs for v in self.variables.values()]) if is_whole else ""
        return replace(
            self.input, origin=origin, view=view, digest=whole, options=options, token=token
        )

    def _add_variable(
        self,
        name: str,
        coding: Coding,
        source_chunks: grid.Shape | None,
        read_as: Coding | None = None,
    ) -> None:
        """Describes a variable, with the attributes that it is to have in the store."""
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
        is_coordinate = name in self.values.coordinates or name in self.values.inline
        role: Role = "coordinate" if is_coordinate else "data"
        self.variables[name] = Variable(
            name,
            tuple(map(str, variable.dims)),
            coding,
            self._json_attrs(attrs, name),
            "support" if name in self.support and role == "data" else role,
            variable.encoding.get("coordinates"),
            source_chunks,
            read_as,
            stored_numbers.is_misread(variable, coding),
            lazy.workspace if lazy else 0,
            VariableProvenance.of(variable).from_name,
            self._json_attrs(self.reviewed.left_out.get(name, {}), name),
        )

    def _with_valid_range(
        self, name: str, attrs: dict[str, object], coding: Coding
    ) -> dict[str, object]:
        """Returns the attributes with their valid range in the stored numbers of `coding`.

        A range that no longer describes the values is left out, with a note.
        """
        variable = self.given[name]
        if undecoded_packing(variable) or (
            self.reviewed.has_lineage
            and "dtype" not in variable.encoding
            and since_opening(variable) > Level.SELECTED
        ):
            return attrs  # If a step has computed the values, it has also set their range.
        found = self.lazy.get(name)
        read_as = found[1].coding if found and isinstance(found[0], FileVariable) else None
        if not (valid := stored_numbers.valid_range(variable, coding, read_as, name in self.lazy)):
            self.notes.append(
                Note(f"Left out the valid range of {name!r}, as a step changed its values.")
            )
        return {key: value for key, value in attrs.items() if key not in VALID} | dict(valid)

    def _json_attrs(self, attrs: Mapping[Any, object], owner: str) -> Attrs:
        """Converts attributes to JSON text, with a note in place of any that JSON cannot hold."""
        converted = []
        for key, value in attrs.items():
            try:
                converted.append((as_text(str(key)), to_json(value)))
            except TypeError:
                self.notes.append(
                    Note(f"Left out the attribute {owner}:{key}, which JSON cannot hold.")
                )
        return tuple(converted)


def _middle(source: Container) -> bytes:
    """Returns a few bytes that depend on the values in the middle of a file or a store."""
    if isinstance(source, File):
        return source.read(source.size // 2, 4 * KiB)
    return source.sample_digest().encode()


def _refuse_misread(variables: list[str]) -> Iterator[Refusal]:
    """Yields one refusal for all variables whose times another opener has decoded wrongly."""
    if variables:
        yield Refusal(
            f"xarray has misread the epoch of {listed(sorted(variables))}, so the times are off.",
            "Open the files with OpenNetCDF, or in a recipe with beam_io.recipes.OpenWithXarray.",
            "misread-epoch",
        )


def _is_group(key: object, value: object) -> bool:
    """Returns whether a dataset's attribute holds the attributes of a netCDF group."""
    return isinstance(key, str) and key.endswith("/") and isinstance(value, Mapping)


def to_json(value: object) -> str:
    """Returns an attribute's value as JSON text, or raises TypeError if it has no such form."""
    return _ENCODER.encode(value)


def _plain(item: object) -> object:
    if isinstance(item, bytes):
        return as_text(item)
    if hasattr(item, "isoformat") or isinstance(item, np.datetime64 | np.dtype):
        return item.isoformat() if hasattr(item, "isoformat") else str(item)
    if isinstance(item, np.ndarray | np.generic):
        return item.tolist()
    raise TypeError(type(item))


_ENCODER = json.JSONEncoder(default=_plain)
