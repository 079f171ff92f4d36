"""The second half of planning: the store's arrays, and where each file's blocks go."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from beam_io.planning.layout import Layout, Piece
from beam_io.planning.netcdf.annotations import Annotations
from beam_io.planning.netcdf.arrays import Arrays, ChunkRule
from beam_io.planning.netcdf.coding import Coding
from beam_io.planning.netcdf.constants import constants
from beam_io.planning.netcdf.coverage import Cover
from beam_io.planning.netcdf.description import Block
from beam_io.planning.netcdf.draft import Draft
from beam_io.planning.netcdf.encodings import choose_coding, one_calendar, requested_coding
from beam_io.planning.netcdf.fingerprints import Answers
from beam_io.planning.netcdf.holdings import Holding, report_calendars
from beam_io.planning.netcdf.paths import Paths
from beam_io.planning.netcdf.pieces import Target
from beam_io.planning.netcdf.variables import Evidence, resolve
from beam_io.text import listed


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
    builder = _Builder(draft, Evidence(draft, answers))
    return builder.schema(chunk_rule), constants(draft, builder.targets, builder.covers)


class _Builder:
    def __init__(self, draft: Draft, evidence: Evidence) -> None:
        self.draft, self.evidence, self.findings = draft, evidence, draft.findings
        self.base = draft.base
        self.paths = Paths(draft.files)
        self.starts = {a.dim: self.base.sizes.get(a.dim, 0) if self.base else 0 for a in draft.axes}
        self.sizes = draft.sizes | {a.dim: self.starts[a.dim] + a.size for a in draft.axes}
        self._parts: dict[int, dict[str, Any]] = {}
        self.covers: dict[str, Cover] = {}
        self.targets = {name: self._target(holding) for name, holding in draft.holdings.items()}
        self.targets |= self._absent_from_append()
        self._check_paths()
        self.findings.raise_conflicts()

    def _check_paths(self) -> None:
        owners = {
            self.paths.of(group): f"the group {group!r}" for group in self.paths.groups if group
        }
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
            self.paths.of(holding.name),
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

    def schema(self, chunk_rule: ChunkRule | None) -> Schema:
        holdings = self.draft.holdings
        coordinates = frozenset(name for name, holding in holdings.items() if holding.is_coordinate)
        for text in dict.fromkeys(note for file in self.draft.files for note in file.notes):
            self.findings.note(text)
        arrays = Arrays(self.draft, self.targets, self.paths, self.sizes)
        if self.base is None:
            annotations = Annotations(self.draft, self.targets, self.paths)
            attrs = annotations.of_variables(coordinates)
            groups = annotations.of_groups(coordinates, attrs)
            families, chunks = arrays.new(attrs, groups[""], coordinates, chunk_rule)
            state = self._state()
        else:
            groups = {path: dict(own) for path, own in self.base.groups.items()}
            groups[""] |= self.draft.options.attrs
            families = [
                arrays.continued(name) for name, target in self.targets.items() if target.axes
            ]
            chunks, state = {}, dict(self.base.state)
        if undecoded := [name for name, h in holdings.items() if h.first.undecoded_time]:
            self.findings.note(
                f"{listed(map(repr, undecoded))}: not decoded as time, so the numbers and "
                "attributes are copied as they are. Open the store with decode_times=False."
            )
        inputs = tuple(file.input for file in self.draft.files)
        layout = Layout(groups, tuple(families), inputs, tuple(self.findings.notes), state)
        return Schema(layout, self.targets, coordinates, self.sizes, chunks)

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
