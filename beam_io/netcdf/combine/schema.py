"""The second half of planning: the store's arrays, and where each file's blocks go."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from msgspec import structs

from beam_io.engine import grid
from beam_io.engine.combiner import Schema
from beam_io.engine.layout import Layout, Piece
from beam_io.engine.lazy_arrays import InMemory
from beam_io.manifest.states import DatasetState, SavedVariable
from beam_io.netcdf.cf import times
from beam_io.netcdf.cf.coding import Coding
from beam_io.netcdf.combine.adjustments import adjustments, instance_axis, keepbits_of
from beam_io.netcdf.combine.arrays import ChunkRule, continued, new_arrays, rewrites
from beam_io.netcdf.combine.coverage import Cover
from beam_io.netcdf.combine.draft import DatasetDraft
from beam_io.netcdf.combine.encodings import (
    choose_coding,
    holding_indexes,
    one_calendar,
    requested_coding,
)
from beam_io.netcdf.combine.existing import ExistingDataset
from beam_io.netcdf.combine.pieces import DatasetPlacement, StoreVariable
from beam_io.netcdf.combine.questions import Answers
from beam_io.netcdf.combine.rules import refuse_calendars
from beam_io.netcdf.combine.simulations import recorded_simulations
from beam_io.netcdf.combine.store_attrs import (
    continued_attrs,
    group_attrs,
    inherited,
    variable_attrs,
)
from beam_io.netcdf.combine.update.records import layout_without_files, with_sources
from beam_io.netcdf.combine.variable_dims import Evidence, resolve
from beam_io.netcdf.combine.variants import Variants
from beam_io.text import listed
from beam_io.values import digest


def make_schema(
    draft: DatasetDraft, answers: Sequence[Answers], chunk_rule: ChunkRule | None = None
) -> Schema[DatasetPlacement]:
    """Settles each variable's dimensions, encoding and attributes, given the draft's answers."""
    findings, existing, update = draft.findings, draft.existing, draft.update
    if not draft.files:
        return Schema(layout_without_files(draft), DatasetPlacement({}))
    if draft.probe is not None:
        findings.conflict(*draft.probe.conflict(answers))
        findings.raise_conflicts()
    evidence, changes = Evidence(draft, answers), {}
    stored: dict[str, StoreVariable] = {}
    covers = {name: resolve(draft, held, evidence) for name, held in draft.variables.items()}
    if update is not None:
        findings.raise_conflicts()
        covers, draft.not_overwriting = update.to_write(covers, draft.files)
    for name, held in draft.variables.items():
        found = covers[name]
        dims, coding = _dims(draft, held, found), _coding(draft, held, found, evidence)
        changes[name], adjusted = adjustments(draft, held, coding)
        placed = _placed(draft, draft.path(name), dims, coding, found)
        stored[name] = replace(placed, adjustments=adjusted)
    if existing is not None:
        for name, found in _absent_from_append(draft, existing):
            old, path = existing.variables[name], existing.arrays[name].path
            stored[name], covers[name] = _placed(draft, path, old.dims, old.coding, found), found
    _check_paths(draft, stored)
    findings.raise_conflicts()

    findings.notes += dict.fromkeys(note for file in draft.files for note in file.notes)
    if existing is None:
        attrs = variable_attrs(draft, stored, changes)
        groups = group_attrs(draft, stored, attrs)
        arrays, chunks = new_arrays(draft, stored, attrs, groups[""], chunk_rule)
        state = _state(draft, stored, inherited(draft, attrs, groups))
    else:
        changes, groups, marks = continued_attrs(draft, existing, stored, changes)
        arrays = [
            continued(draft, existing, name, v, changes.get(name, {}), covers[name].overwritten)
            for name, v in stored.items()
            if v.axes
        ]
        chunks, state = {}, structs.replace(existing.state, inherited=marks)
        if draft.options.encoding:
            findings.note("The store keeps its encodings, whatever the encoding option says.")
    state = structs.replace(
        state,
        before_steps=draft.before_steps | state.before_steps,
        simulations=recorded_simulations(draft.files, draft.axes, existing) or state.simulations,
        overlap=state.overlap if draft.options.overlap == "error" else draft.options.overlap,
    )
    if undecoded := [name for name, held in draft.variables.items() if held.first.undecoded_time]:
        findings.note(
            f"{listed(map(repr, undecoded))}: not decoded as time, so the numbers and "
            "attributes are copied as they are. Open the store with decode_times=False."
        )
    samples = digest(sorted(sample for answer in answers for sample in answer.samples))
    layout = Layout(groups, tuple(arrays), (), tuple(findings.notes), state, evidence=samples)
    layout = with_sources(layout, draft, stored)
    placement = DatasetPlacement(stored, draft.coordinates, draft.sizes, chunks)
    return Schema(layout, placement, _constants(draft, stored, covers))


def _placed(
    draft: DatasetDraft, path: str, dims: tuple[str, ...], coding: Coding, found: Cover
) -> StoreVariable:
    axes, shape = tuple(axis.dim for axis in found.axes), tuple(draft.sizes[dim] for dim in dims)
    return StoreVariable(path, dims, shape, coding, axes, found.parts)


def _check_paths(draft: DatasetDraft, stored: Mapping[str, StoreVariable]) -> None:
    """Notes names that Zarr does not allow, and refuses two that would get the same path."""
    owners = {draft.path(group): f"the group {group!r}" for group in draft.groups if group}
    for name, placed in stored.items():
        if placed.path != name:
            draft.findings.note(f"{name!r} is stored as {placed.path!r}, a name that Zarr allows.")
        if (other := owners.setdefault(placed.path, repr(name))) != repr(name):
            draft.findings.conflict(
                f"{name!r} and {other} would both be stored as {placed.path!r}.",
                "Rename one in a step before the writer.",
            )


def _dims(draft: DatasetDraft, held: Variants, found: Cover) -> tuple[str, ...]:
    """Returns the variable's dimensions in the store, and notes if some files are transposed."""
    along = [axis.dim for axis in found.axes]
    dims = tuple(dim for dim in along if dim not in held.dims) + held.dims
    dims = draft.existing.variables[held.name].dims if draft.existing else dims
    if len({tuple(d for d in v.dims if d not in along) for v in held.variants}) > 1 or any(
        len(v.dims) == len(held.dims) and v.dims != held.dims for v in held.variants
    ):
        draft.findings.note(
            f"{held.name!r} is transposed to ({', '.join(dims)}) where files differ."
        )
    return dims


def _coding(draft: DatasetDraft, held: Variants, found: Cover, evidence: Evidence) -> Coding:
    """Returns the variable's encoding: the existing store's, or else one chosen for the files."""
    name, holes, facts = held.name, bool(found.holes), evidence.time_facts(held)
    in_store = [draft.existing.variables[name].coding] if draft.existing else []
    if not one_calendar({coding.calendar for coding in held.codings + in_store}, facts):
        refuse_calendars(held, draft.files, draft.findings)
    if in_store:
        coding = in_store[0]
        recoded = not all(own.stores_like(coding) for own in held.codings)
        if recoded and coding.lossy and facts.resolution % times.MICROSECOND:
            draft.findings.note(f"{name!r} is stored to the nearest microsecond.")
    else:
        used = [
            v.coding
            for v, own in held.variants.items()
            if any(draft.files[i].input.id in found.parts for i in own)
        ]
        coding = choose_coding(name, used or held.codings, facts, holes, draft.findings)
        if axis := instance_axis(draft, held):
            coding = holding_indexes(coding, axis.size)
        request = draft.options.encoding.get(name, {})
        coding = requested_coding(name, coding, request, holes, draft.findings)
    if holes and draft.options.missing == "fill":
        _check_fillable(draft, name, coding)
    return coding


def _check_fillable(draft: DatasetDraft, name: str, coding: Coding) -> None:
    """Refuses a variable with holes whose encoding cannot mark a missing value."""
    if coding.missing is None or (coding.kind == "time" and coding.decoded == "|O"):
        drop = f"leave it out with drop_variables (--drop-variables {name})"
        # A new store gives integers room for missing values, but cftime has none.
        rebuild = 'Rebuild the store from all its files, with if_exists="replace"' + (
            f", and {drop}" if coding.kind == "time" else ""
        )
        draft.findings.conflict(
            f"{name!r} has holes, and its encoding has no way to mark a missing value.",
            f"{rebuild}." if draft.existing else f"Add the files that have it, or {drop}.",
        )


def _absent_from_append(
    draft: DatasetDraft, existing: ExistingDataset
) -> Iterator[tuple[str, Cover]]:
    """Yields the variables that grow with the store though no new file has them, as all holes."""
    for name, variable in existing.variables.items():
        axes = [axis for axis in draft.axes if axis.dim in variable.dims]
        if name in draft.variables or not any(axis.added for axis in axes):
            continue
        message = (
            f"{name!r} is in the store but not in {listed(f.input.name for f in draft.files)}."
        )
        if draft.options.missing == "error":
            draft.findings.conflict(message, 'Fill it with missing="fill" (--missing fill).')
        else:
            draft.findings.note(f"{message} It is filled with missing values there.")
            _check_fillable(draft, name, variable.coding)
            yield name, Cover.of(draft.files, (), axes)


def _state(
    draft: DatasetDraft, stored: Mapping[str, StoreVariable], inherited: list[str]
) -> DatasetState:
    """Returns what a new store's manifest must record for later appends."""
    variables = {
        name: SavedVariable(v.path, v.dims, draft.variables[name].first.role, v.coding.to_json())
        for name, v in stored.items()
    }
    return DatasetState(
        draft.concat,
        [axis.dim for axis in draft.axes],
        variables,
        draft.followers,
        keepbits={name: n for name in stored if (n := keepbits_of(draft, name)) is not None},
        chunked=[name for name, own in draft.options.encoding.items() if "chunks" in own],
        inherited=inherited,
    )


def _constants(
    draft: DatasetDraft, stored: Mapping[str, StoreVariable], covers: Mapping[str, Cover]
) -> Iterator[Piece]:
    """Yields the pieces that no file's blocks supply: indexes, and missing values for holes."""
    for name, placed in stored.items():
        if draft.existing is not None and not placed.axes:
            continue
        if draft.existing is not None and rewrites(draft.existing, name, placed):
            old = draft.existing.raw_steps[name]
            yield Piece(placed.path, grid.whole(old.shape), InMemory.of(old))
        cover = covers[name]
        if (joined := _joined_index(draft, name, placed, cover)) is not None:
            added = placed.shape[0] - len(joined), placed.shape[0]
            yield Piece(placed.path, (added,), InMemory.of(joined))
            continue
        for hole in cover.holes:
            assert placed.coding.missing is not None
            region = placed.region(hole)
            yield Piece.filled(placed.path, region, placed.coding.missing)
        for file in (file for file in draft.files if file.input.id in cover.parts):
            for block in file.index_blocks(name):
                yield from placed.pieces(block)


def _joined_index(
    draft: DatasetDraft, name: str, placed: StoreVariable, cover: Cover
) -> np.ndarray | None:
    """Returns the new steps of a concat coordinate as one array, or None if it needs recoding.

    That makes it one piece, and not one for each file.
    """
    held = draft.variables.get(name)
    if held is None or cover.holes or placed.dims != placed.axes or len(placed.axes) != 1:
        return None
    if not all(v.is_index and v.coding.stores_like(placed.coding) for v in held.variants):
        return None
    (axis,) = cover.axes
    joined = np.empty(axis.size, placed.coding.dtype)
    for file in draft.files:
        parts, index = cover.parts.get(file.input.id, ()), file.index(name)
        raw = index.raw.array() if index and parts else joined[:0]
        for (run,) in parts:
            joined[run.target :][: run.length] = raw[run.source :][: run.length]
    return joined[axis.stored :]
