"""The second half of planning: the store's arrays, and where each file's blocks go."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xarray as xr

from beam_io.planning import grid
from beam_io.planning.chunking import (
    Extent,
    base_name,
    choose_chunks,
    choose_shards,
    parse_chunking,
)
from beam_io.planning.layout import ArraySpec, Family, Layout, Loaded, Piece, safe_name
from beam_io.planning.netcdf.attributes import merge_attrs
from beam_io.planning.netcdf.coding import Coding, representable
from beam_io.planning.netcdf.coverage import Cover
from beam_io.planning.netcdf.description import Block
from beam_io.planning.netcdf.draft import Draft
from beam_io.planning.netcdf.encodings import choose_coding, one_calendar, requested_coding
from beam_io.planning.netcdf.fingerprints import Answers
from beam_io.planning.netcdf.holdings import Holding, report_calendars
from beam_io.planning.netcdf.pieces import RECODE_ELEMENTS, Target
from beam_io.planning.netcdf.variables import Evidence, resolve
from beam_io.planning.values import item_bytes
from beam_io.text import MiB, count, listed

ChunkRule = Callable[[xr.Dataset], Mapping[str, int]]
"""Gives `chunks` from the combined dataset, whose values are zeros."""


@dataclass(frozen=True)
class Schema:
    layout: Layout
    targets: Mapping[str, Target]
    """By variable."""
    coordinates: frozenset[str] = frozenset()
    sizes: Mapping[str, int] = field(default_factory=dict)
    chunks: Mapping[str, int] = field(default_factory=dict)

    def place(self, input_id: str, name: str, block: Block) -> Iterator[Piece]:
        if block.name in self.targets:
            yield from self.targets[block.name].pieces(input_id, block, name)


def make_schema(
    draft: Draft, answers: Iterable[Answers], chunk_rule: ChunkRule | None = None
) -> tuple[Schema, Iterator[Piece]]:
    """The schema, and the pieces that no file's blocks supply: indexes and holes."""
    if not draft.files:
        return Schema(Layout({}, (), ()), {}), iter(())
    builder = _Builder(draft, Evidence(draft, answers), chunk_rule)
    return builder.schema(), builder.constants()


class _Builder:
    def __init__(self, draft: Draft, evidence: Evidence, chunk_rule: ChunkRule | None) -> None:
        self.chunk_rule = chunk_rule
        self.draft, self.evidence, self.findings = draft, evidence, draft.findings
        self.base = draft.base
        kinds = dict.fromkeys(file.attrs for file in draft.files)
        self.groups = sorted({group for kind in kinds for group, _ in kind} | {""})
        self.starts = {a.dim: self.base.sizes.get(a.dim, 0) if self.base else 0 for a in draft.axes}
        self.sizes = draft.sizes | {a.dim: self.starts[a.dim] + a.size for a in draft.axes}
        self._parts: dict[int, dict[str, Any]] = {}
        self.chunks: dict[str, int] = {}
        self.covers: dict[str, Cover] = {}
        self.targets = {name: self._target(holding) for name, holding in draft.holdings.items()}
        self.targets |= self._absent_from_append()
        self._check_paths()
        self.findings.raise_conflicts()

    def _path(self, name: str) -> str:
        """A slash means a group only where the files declare one."""
        group = max((g for g in self.groups if not g or name.startswith(g + "/")), key=len)
        parts = [*group.split("/"), name[len(group) + 1 :]] if group else [name]
        return "/".join(map(safe_name, parts))

    def _check_paths(self) -> None:
        owners = {self._path(group): f"the group {group!r}" for group in self.groups if group}
        for name, target in self.targets.items():
            if target.path != name:
                self.findings.note(
                    f"{name!r} is stored as {target.path!r}, a name that Zarr allows."
                )
            if (other := owners.setdefault(target.path, repr(name))) != repr(name):
                self.findings.conflict(
                    f"{name!r} and {other} would both be stored as {target.path!r}.",
                    "Rename one in a step before the writer.",
                )

    def _target(self, holding: Holding) -> Target:
        found = resolve(self.draft, holding, self.evidence)
        axes = tuple(axis.dim for axis in found.axes)
        dims = tuple(dim for dim in axes if dim not in holding.dims) + holding.dims
        dims = self.base.dims[holding.name] if self.base else dims
        if len({tuple(d for d in v.dims if d not in axes) for v in holding.variants}) > 1 or any(
            len(v.dims) == len(holding.dims) and v.dims != holding.dims for v in holding.variants
        ):
            self.findings.note(
                f"{holding.name!r} is transposed to ({', '.join(dims)}) where files differ."
            )
        if id(found.cover) not in self._parts:
            files = self.draft.files
            self._parts[id(found.cover)] = {
                files[i].input.id: p for i, p in found.cover.parts.items()
            }
        self.covers[holding.name] = found.cover
        return Target(
            self._path(holding.name),
            dims,
            tuple(self.sizes[dim] for dim in dims),
            self._coding(holding, found.cover),
            axes,
            self._parts[id(found.cover)],
            tuple(self.starts[dim] for dim in axes),
        )

    def _coding(self, holding: Holding, cover: Cover) -> Coding:
        name, holes = holding.name, bool(cover.holes)
        facts = self.evidence.time_facts(holding)
        in_store = [self.base.codings[name]] if self.base else []
        if not one_calendar({coding.calendar for coding in holding.codings + in_store}, facts):
            report_calendars(holding, self.draft.files, self.findings)
        if in_store:
            coding = in_store[0]
        else:
            used = [
                v.coding
                for v, files in holding.variants.items()
                if any(i in cover.parts for i in files)
            ]
            coding = choose_coding(name, used or holding.codings, facts, holes, self.findings)
            if name in self.draft.options.encoding:
                request = self.draft.options.encoding[name]
                coding = requested_coding(name, coding, request, holes, self.findings)
        if holes and self.draft.options.missing == "fill":
            self._check_fillable(name, coding)
        return coding

    def _check_fillable(self, name: str, coding: Coding) -> None:
        if coding.missing is None or (coding.kind == "time" and coding.decoded == "|O"):
            self.findings.conflict(
                f"{name!r} has holes, and its encoding has no way to mark a missing value.",
                f"Leave it out with drop_variables (--drop-variables {name}), or rebuild the "
                "store.",
            )

    def _absent_from_append(self) -> dict[str, Target]:
        """Variables that grow with the store, though no new file has them."""
        targets = {}
        for variable in self.base.variables if self.base else ():
            name, axes = variable.name, [a for a in self.draft.axes if a.dim in variable.dims]
            if name in self.draft.holdings or not any(axis.size for axis in axes):
                continue
            assert self.base is not None
            files = listed(file.input.name for file in self.draft.files)
            message = f"{name!r} is in the store but not in {files}."
            if self.draft.options.missing == "error":
                self.findings.conflict(message, 'Fill it with missing="fill" (--missing fill).')
                continue
            self.findings.note(f"{message} It is filled with missing values there.")
            self._check_fillable(name, variable.coding)
            self.covers[name] = self.draft.cover(Holding(name, {}, ()), axes)
            shape = tuple((self.base.sizes | self.sizes)[dim] for dim in variable.dims)
            starts = tuple(self.starts[axis.dim] for axis in axes)
            path, along = self.base.arrays[name].path, tuple(axis.dim for axis in axes)
            targets[name] = Target(path, variable.dims, shape, variable.coding, along, {}, starts)
        return targets

    def schema(self) -> Schema:
        holdings = self.draft.holdings
        coordinates = frozenset(name for name, holding in holdings.items() if holding.is_coordinate)
        for text in dict.fromkeys(note for file in self.draft.files for note in file.notes):
            self.findings.note(text)
        if self.base is None:
            attrs = self._variable_attrs(coordinates)
            groups = self._group_attrs(coordinates, attrs)
            families = self._new_families(attrs, groups[""], coordinates)
            state = self._state()
        else:
            groups = {path: dict(own) for path, own in self.base.groups.items()}
            groups[""] |= self.draft.options.attrs
            families = [
                self._continued(name) for name, target in self.targets.items() if target.axes
            ]
            state = dict(self.base.state)
        if undecoded := [name for name, h in holdings.items() if h.first.undecoded_time]:
            self.findings.note(
                f"{listed(map(repr, undecoded))}: not decoded as time, so the numbers and "
                "attributes "
                "are copied as they are. Open the store with decode_times=False."
            )
        inputs = tuple(file.input for file in self.draft.files)
        layout = Layout(groups, tuple(families), inputs, tuple(self.findings.notes), state)
        return Schema(layout, self.targets, coordinates, self.sizes, self.chunks)

    def _variable_attrs(self, coordinates: frozenset[str]) -> dict[str, dict[str, Any]]:
        merged, left_out = {}, []
        for name, holding in self.draft.holdings.items():
            attrs, dropped = merge_attrs(variant.attrs for variant in holding.variants)
            for key in {"units", "calendar"}.intersection(dropped):
                # They were checked to be spellings of one thing.
                spellings = (dict(variant.attrs).get(key) for variant in holding.variants)
                attrs[key] = json.loads(next(filter(None, spellings)))
            left_out += [f"{name}:{key}" for key in dropped if key not in attrs]
            if names := self._coordinates_of(holding, coordinates):
                attrs.setdefault("coordinates", " ".join(names))
            merged[name] = attrs
        self._note_left_out("variable", left_out)
        return merged

    def _coordinates_of(self, holding: Holding, coordinates: frozenset[str]) -> list[str]:
        """For the CF attribute: the coordinates that the source named, or else all that fit."""
        target = self.targets[holding.name]
        group = target.path.rpartition("/")[0]
        fitting = {
            base_name(other.path): other
            for name in sorted(coordinates - {holding.name})
            if (other := self.targets[name]).path.rpartition("/")[0] == group
            and set(other.dims) <= set(target.dims)
            and " " not in other.path
        }
        named = [name for name in (holding.first.coordinates or "").split() if name in fitting]
        if holding.is_coordinate or holding.first.role == "support":
            return named
        return named or [name for name, other in fitting.items() if not self._is_index(other)]

    def _is_index(self, target: Target) -> bool:
        return [base_name(self._path(dim)) for dim in target.dims] == [base_name(target.path)]

    def _group_attrs(
        self, coordinates: frozenset[str], variables: Mapping[str, Mapping[str, Any]]
    ) -> dict[str, dict[str, Any]]:
        kinds = [dict(kind) for kind in dict.fromkeys(file.attrs for file in self.draft.files)]
        groups, left_out = {}, []
        for group in self.groups:
            attrs, dropped = merge_attrs(kind.get(group, ()) for kind in kinds)
            attrs |= {} if group else self.draft.options.attrs
            left_out += [f"{group}:{key}".lstrip(":") for key in dropped if key not in attrs]
            groups[path := self._path(group) if group else ""] = attrs
            members = {n: t for n, t in self.targets.items() if t.path.rpartition("/")[0] == path}
            named = {c for n in members for c in str(variables[n].get("coordinates", "")).split()}
            unnamed = [
                base_name(t.path)
                for n, t in members.items()
                if n in coordinates and not self._is_index(t) and base_name(t.path) not in named
            ]
            if unnamed:
                attrs["coordinates"] = " ".join(unnamed)
        self._note_left_out("global", left_out)
        return groups

    def _note_left_out(self, kind: str, names: list[str]) -> None:
        if names:
            self.findings.note(
                f"Left out {count(len(names), kind + ' attribute')} on which files differ: "
                f"{listed(names, 50)}."
            )

    def _new_families(
        self,
        attrs: Mapping[str, dict[str, Any]],
        root: Mapping[str, Any],
        coordinates: frozenset[str],
    ) -> list[Family]:
        options = self.draft.options
        asked = options.chunks
        if self.chunk_rule is not None:
            asked = parse_chunking(
                self.chunk_rule(self._template(attrs, root, coordinates)), "chunks"
            )
        extents = [
            Extent(t.dims, item_bytes(t.coding.dtype))
            for t in self.targets.values()
            if not self._is_index(t)
        ]
        growing = [a.dim for a in self.draft.axes if base_name(a.dim) == self.draft.concat[-1]]
        self.chunks = chunks = choose_chunks(asked, self.sizes, extents, growing)
        shards = choose_shards(options.shards, self.sizes, extents, chunks)
        families = []
        for name, target in self.targets.items():
            whole = self._is_index(target) or not target.dims
            fill, coding_attrs = _zarr_coding(target.coding)
            array = ArraySpec(
                target.path,
                target.shape,
                np.dtype(target.coding.dtype),
                tuple(max(n, 1) for n in target.shape)
                if whole
                else tuple(chunks[d] for d in target.dims),
                None if whole or shards is None else tuple(shards[dim] for dim in target.dims),
                fill,
                attrs[name] | coding_attrs,
                tuple(base_name(self._path(dim)) for dim in target.dims),
            )
            families.append(self._family(name, array))
        return families

    def _template(
        self,
        attrs: Mapping[str, dict[str, Any]],
        root: Mapping[str, Any],
        coordinates: frozenset[str],
    ) -> xr.Dataset:
        """The whole dataset, with zeros that take no memory in place of values."""
        variables = {
            name: (t.dims, np.broadcast_to(np.zeros((), t.coding.decoded), t.shape), attrs[name])
            for name, t in self.targets.items()
        }
        return xr.Dataset(variables, attrs=dict(root)).set_coords(sorted(coordinates))

    def _family(self, name: str, array: ArraySpec) -> Family:
        target, holding = self.targets[name], self.draft.holdings.get(name)
        grain, workspace, recoded = [1] * len(target.dims), 0, False
        for variant in holding.variants if holding else ():
            own = dict(zip(variant.dims, variant.grain or (), strict=False))
            grain = [
                max(size, own.get(dim, 1)) for size, dim in zip(grain, target.dims, strict=True)
            ]
            # A source chunk as stored, inflated and unshuffled.
            workspace = max(
                workspace, 3 * math.prod(own.values()) * item_bytes(variant.coding.dtype)
            )
            recoded |= not variant.coding.stores_like(target.coding)
        longest = {
            a.dim: max((r.length for runs in a.runs for r in runs or ()), default=1)
            for a in self.draft.axes
        }
        widest = max((item_bytes(c.dtype) for c in holding.codings), default=0) if holding else 0
        return Family(
            (array,),
            lead=tuple(target.dims.index(dim) for dim in target.axes),
            grain=tuple(grain),
            file_shape=tuple(
                longest.get(d, n) for d, n in zip(target.dims, target.shape, strict=True)
            ),
            workspace=workspace
            + 16 * MiB
            + recoded * 64 * min(RECODE_ELEMENTS, math.prod(array.shape)),
            copies=widest / item_bytes(array.dtype) if recoded else 0,
        )

    def _continued(self, name: str) -> Family:
        assert self.base is not None
        old = self.base.arrays[name]
        array = replace(old, shape=self.targets[name].shape)
        if self._rewrites(name):
            # Readers keep the old chunk under its old key until the commit names the new one.
            separator = "." if old.separator == "/" else "/"
            return self._family(name, replace(array, chunks=array.shape, separator=separator))
        return replace(self._family(name, array), kept=old.shape)

    def _rewrites(self, name: str) -> bool:
        """Whether a dimension coordinate stays one chunk. Zarr 2 has only one key for it."""
        if self.base is None or self.base.zarr_format != 3 or name not in self.base.raw_steps:
            return False
        return self.targets[name].shape != self.base.arrays[name].shape

    def _state(self) -> dict[str, Any]:
        variables = {
            name: {
                "path": target.path,
                "dims": target.dims,
                "role": self.draft.holdings[name].first.role,
                "coding": target.coding.to_json(),
            }
            for name, target in self.targets.items()
        }
        return {"concat": self.draft.concat, "axes": list(self.starts), "variables": variables}

    def constants(self) -> Iterator[Piece]:
        for name, target in self.targets.items():
            if self.base is not None and not target.axes:
                continue
            if self.base is not None and self._rewrites(name):
                old = self.base.raw_steps[name]
                yield Piece(target.path, grid.whole(old.shape), Loaded((old,)))
            cover = self.covers[name]
            if (joined := self._joined_index(name, target, cover)) is not None:
                yield Piece(target.path, ((target.starts[0], target.shape[0]),), Loaded((joined,)))
                continue
            for hole in cover.holes:
                assert target.coding.missing is not None
                yield Piece(target.path, target.region(hole), Loaded((target.coding.missing,)))
            for file in (self.draft.files[i] for i in cover.parts):
                if (index := file.index(name)) and (variable := file.variable(name)):
                    region, raw = grid.whole(index.raw.shape), Loaded((index.raw.array(),))
                    block = Block(name, variable.dims, region, variable.coding, raw)
                    yield from target.pieces(file.input.id, block, file.input.name)

    def _joined_index(self, name: str, target: Target, cover: Cover) -> np.ndarray | None:
        """A concat coordinate that needs no recoding, as one piece rather than one per file."""
        holding = self.draft.holdings.get(name)
        if holding is None or cover.holes or target.dims != target.axes or len(target.axes) != 1:
            return None
        if not all(v.is_index and v.coding.stores_like(target.coding) for v in holding.variants):
            return None
        joined = np.empty(target.shape[0] - target.starts[0], target.coding.dtype)
        for i, parts in cover.parts.items():
            index = self.draft.files[i].index(name)
            assert index is not None
            for (run,) in parts:
                joined[run.target :][: run.length] = index.raw.array()[run.source :][: run.length]
        return joined


def _zarr_coding(coding: Coding) -> tuple[Any, dict[str, Any]]:
    """The array's fill value, and the rest of the coding as JSON attributes."""
    attrs, dtype = dict(coding.attrs), np.dtype(coding.dtype)
    fill = attrs.pop("_FillValue", None)
    if fill is not None and coding.kind != "text":
        # One that no stored number can equal masks nothing, yet makes xarray read floats.
        if representable(fill, dtype) is None and not np.isnan(fill).any():
            attrs.setdefault("missing_value", fill)
        fill = representable(fill, dtype)
    fill = None if fill is None else np.asarray(fill).item()
    return fill, {key: np.asarray(value).tolist() for key, value in attrs.items()}
