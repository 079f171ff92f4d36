"""The second half of planning: the store's arrays, and where each file's blocks go."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from beam_io.engine.combiner import Schema
from beam_io.engine.layout import Layout
from beam_io.manifest.states import DatasetState, SavedVariable
from beam_io.netcdf.cf import times
from beam_io.netcdf.cf.coding import Coding
from beam_io.netcdf.combine.adjustments import adjustments, instance_axis, keepbits_of
from beam_io.netcdf.combine.arrays import ChunkRule, continued, new_arrays
from beam_io.netcdf.combine.coverage import Cover
from beam_io.netcdf.combine.draft import DatasetDraft
from beam_io.netcdf.combine.encodings import (
    choose_coding,
    holding_indexes,
    one_calendar,
    requested_coding,
)
from beam_io.netcdf.combine.existing import ExistingDataset
from beam_io.netcdf.combine.filled_dates import dates_at_filled_steps, lacks_values
from beam_io.netcdf.combine.filling import filled_gaps
from beam_io.netcdf.combine.forecasts import are_grib, in_asked_order
from beam_io.netcdf.combine.grib_names import periods_of, short_named
from beam_io.netcdf.combine.merging_attrs import merge_attrs
from beam_io.netcdf.combine.pieces import DatasetPlacement, StoreVariable
from beam_io.netcdf.combine.questions import Answers
from beam_io.netcdf.combine.rules import refuse_calendars
from beam_io.netcdf.combine.shared_runs import with_continued_runs, with_shared_steps
from beam_io.netcdf.combine.simulations import recorded_simulations
from beam_io.netcdf.combine.store_attrs import (
    AttrsByName,
    continued_attrs,
    group_attrs,
    inherited,
    variable_attrs,
)
from beam_io.netcdf.combine.supply import Supply
from beam_io.netcdf.combine.update.constraints import OR_REPLACE_STORE
from beam_io.netcdf.combine.update.records import layout_without_files, with_sources
from beam_io.netcdf.combine.variable_dims import Evidence, resolve
from beam_io.netcdf.combine.variants import Variants
from beam_io.netcdf.description import base_name, group_name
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
    if update is not None:
        names = ((n, h) for n, h in draft.variables.items() if not h.in_store)
        update.check_new_variables(
            {name: listed(draft.files[i].input.name for i in held.holders) for name, held in names}
        )
        findings.raise_conflicts()
    evidence, changes = Evidence(draft, answers), {}
    supplies: dict[str, Supply] = {}
    covers = {name: resolve(draft, held, evidence) for name, held in draft.variables.items()}
    if update is not None:
        findings.raise_conflicts()
        covers, draft.not_overwriting = update.to_write(covers, draft.files)
        for name, cover in covers.items():
            covers[name] = with_continued_runs(draft.files, draft.axes, name, cover, update)
    for name, held in draft.variables.items():
        found, dims = covers[name], _dims(draft, held, covers[name])
        dates = dates_at_filled_steps(draft, held, dims, found, evidence)
        holes = bool(found.holes or (found.axes and lacks_values(found.axes[-1], dims, dates)))
        coding = _coding(draft, held, found, holes, evidence)
        changes[name], adjusted = adjustments(draft, held, coding)
        placed = replace(
            _placed(draft, draft.path(name), dims, coding, found), adjustments=adjusted
        )
        placed = with_shared_steps(draft.files, draft.axes, name, placed)
        supplies[name] = Supply(draft, name, placed, found, dates)
    if existing is not None:
        supplies |= {own.name: own for own in _absent_from_append(draft, existing)}
    stored = {name: own.placed for name, own in supplies.items()}
    _check_paths(draft, stored)
    findings.raise_conflicts()

    findings.notes += dict.fromkeys(note for file in draft.files for note in file.notes)
    attrs = variable_attrs(draft, stored, changes)
    new = {name: stored[name] for name in attrs}
    if existing is None:
        groups = group_attrs(draft, stored, attrs)
        arrays, chunks = new_arrays(draft, new, attrs, groups[""], chunk_rule)
        state = DatasetState(
            draft.concat, [], {}, draft.followers, inherited=inherited(draft, attrs, groups)
        )
        state = structs.replace(state, exact_grib=any(file.grib for file in draft.files))
    else:
        changes, groups, marks = continued_attrs(draft, existing, stored, changes)
        arrays, chunks = new_arrays(draft, new, attrs, {}, None) if new else ([], {})
        old = (own for name, own in supplies.items() if name not in new)
        arrays += [continued(existing, own, changes.get(own.name, {})) for own in old]
        groups = _with_new_variables(draft, groups, attrs)
        marks = sorted({*marks, *inherited(draft, attrs, {})})
        state = structs.replace(existing.state, inherited=marks)
        if draft.options.encoding.keys() - new.keys():
            findings.note("The store keeps its encodings, whatever the encoding option says.")
    state = _with_arrays(state, draft, stored)
    periods = state.grib_periods if existing else [] if state.exact_grib else None
    state = structs.replace(
        state,
        grib_fields=short_named(draft.files, existing),
        grib_periods=None if periods is None else periods_of(draft.files, periods),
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
    gaps = (filled_gaps(a.dim, a.filled, a.label) for a in draft.axes)
    layout = with_sources(replace(layout, filled=tuple(itertools.chain(*gaps))), draft, stored)
    placement = DatasetPlacement(stored, draft.coordinates, draft.sizes, chunks)
    return Schema(layout, placement, (piece for own in supplies.values() for piece in own.pieces()))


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
    dims = in_asked_order(dims, draft.files, draft.options.concat_dims)
    dims = draft.existing.variables[held.name].dims if draft.existing and held.in_store else dims
    if len({tuple(d for d in v.dims if d not in along) for v in held.variants}) > 1 or any(
        len(v.dims) == len(held.dims) and v.dims != held.dims for v in held.variants
    ):
        draft.findings.note(
            f"{held.name!r} is transposed to ({', '.join(dims)}) where files differ."
        )
    return dims


def _coding(
    draft: DatasetDraft, held: Variants, found: Cover, holes: bool, evidence: Evidence
) -> Coding:
    """Returns the variable's encoding: the existing store's, or else one chosen for the files.

    With `holes`, it must be able to mark missing values.
    """
    name, facts, existing = held.name, evidence.time_facts(held), draft.existing
    in_store = [existing.variables[name].coding] if existing and held.in_store else []
    if not one_calendar({coding.calendar for coding in held.codings + in_store}, facts):
        refuse_calendars(held, draft.files, draft.findings)
    if in_store:
        coding = _with_room(draft, name, in_store[0]) if holes else in_store[0]
        recoded = not all(own.stores_like(coding) for own in held.codings)
        if recoded and coding.lossy and facts.resolution % times.MICROSECOND:
            draft.findings.note(f"{name!r} is stored to the nearest microsecond.")
        elif coding.lossy and coding.dtype == "<f4" and are_grib(draft.files):
            coding = _fine_enough(draft, held, coding)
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
    # Other holes have been refused already.
    if holes and (draft.options.missing == "fill" or draft.adds(held) or not found.holes):
        _check_fillable(draft, name, coding)
    return coding


def _fine_enough(draft: DatasetDraft, held: Variants, stored: Coding) -> Coding:
    """Returns the encoding of a stored float32 GRIB field, widened if new messages need that."""
    name, finer = held.name, [v for v in held.variants if v.coding.dtype == "<f8"]
    if not finer or (existing := draft.existing) is None:
        return stored
    is_asked_for = Coding.from_json(existing.state.variables[name].coding).lossy
    if is_asked_for or not existing.state.exact_grib:
        draft.findings.warn(
            f"{name!r} is rounded to the store's float32, which is coarser than its messages. "
            "A new store would keep their precision."
        )
    elif existing.is_versioned:
        codings = [stored, *held.codings]
        return choose_coding(name, codings, times.TimeFacts(), False, draft.findings)
    else:
        files = listed(draft.files[i].input.name for v in finer for i in held.variants[v])
        draft.findings.conflict(
            f"{name!r} is packed more finely in {files} than the store's float32 can hold.",
            """To round it, give --open-kwargs '{"values_dtype": "float32"}' and list a stored """
            f"file too. {OR_REPLACE_STORE}",
        )
    return stored


def _with_room(draft: DatasetDraft, name: str, stored: Coding) -> Coding:
    """Returns a stored variable's encoding, or the one that a new store would give its holes.

    That needs a store whose chunks may be rewritten, and values that mean what they are.
    """
    is_plain = not (stored.attrs or stored.lossy)
    if stored.missing is None and is_plain and draft.existing and draft.existing.is_versioned:
        return choose_coding(name, [stored], times.TimeFacts(), True, draft.findings)
    return stored


def _check_fillable(draft: DatasetDraft, name: str, coding: Coding) -> None:
    """Refuses a variable with holes whose encoding cannot mark a missing value."""
    if coding.missing is None or (coding.kind == "time" and coding.decoded == "|O"):
        drop = f"leave it out with drop_variables (--drop-variables {name})"
        gaps = ' and gaps="fill"' if any(axis.filled for axis in draft.axes) else ""
        # A new store gives integers room for missing values, but cftime has none.
        rebuild = f'Rebuild the store from all its files, with if_exists="replace"{gaps}' + (
            f", and {drop}" if coding.kind == "time" else ""
        )
        draft.findings.conflict(
            f"{name!r} has holes, and its encoding has no way to mark a missing value.",
            f"{rebuild}." if draft.existing else f"Add the files that have it, or {drop}.",
        )


def _absent_from_append(draft: DatasetDraft, existing: ExistingDataset) -> Iterator[Supply]:
    """Yields the variables whose steps change though no new file has them."""
    for name, old in existing.variables.items():
        axes = [axis for axis in draft.axes if axis.dim in old.dims]
        if name in draft.variables or not axes:
            continue
        if not ((found := Cover.of(draft.files, (), axes)).holes or axes[-1].added):
            continue
        message = (
            f"{name!r} is in the store but not in {listed(f.input.name for f in draft.files)}."
        )
        if found.holes and draft.options.missing == "error":
            draft.findings.conflict(message, 'Fill it with missing="fill" (--missing fill).')
            continue
        draft.findings.note(f"{message} It is filled with missing values there.")
        _check_fillable(draft, name, coding := _with_room(draft, name, old.coding))
        placed = _placed(draft, existing.arrays[name].path, old.dims, coding, found)
        yield Supply(draft, name, placed, found)


def _with_new_variables(draft: DatasetDraft, groups: AttrsByName, new: AttrsByName) -> AttrsByName:
    """Returns a store's groups with those of the `new` variables, and naming new coordinates."""
    groups = dict(groups)
    for group in draft.groups if new else ():
        attrs = merge_attrs({file.attrs_of(group): None for file in draft.files})[0]
        groups.setdefault(draft.path(group) if group else "", attrs)
    named = {c for attrs in new.values() for c in str(attrs.get("coordinates", "")).split()}
    for name in sorted(draft.coordinates & new.keys()):
        group, own = group_name(path := draft.path(name)), base_name(path)
        if own not in named and not draft.variables[name].first.is_index:
            before = str(groups[group].get("coordinates", "")).split()
            groups[group] = groups[group] | {"coordinates": " ".join([*before, own])}
    return groups


def _with_arrays(
    state: DatasetState, draft: DatasetDraft, stored: Mapping[str, StoreVariable]
) -> DatasetState:
    """Returns the state with what later appends must know of this job's arrays and axes."""
    variables, new = dict(state.variables), [name for name in stored if name not in state.variables]
    for name, v in stored.items():
        old = variables.get(name)
        if old is None or not v.coding.stores_like(Coding.from_json(old.coding)):
            role = old.role if old else draft.variables[name].first.role
            variables[name] = SavedVariable(v.path, v.dims, role, v.coding.to_json())
    filled = state.filled | {axis.dim: list(axis.filled) for axis in draft.axes}
    return structs.replace(
        state,
        axes=list(dict.fromkeys([*state.axes, *(axis.dim for axis in draft.axes)])),
        variables=variables,
        keepbits=state.keepbits | {n: k for n in new if (k := keepbits_of(draft, n)) is not None},
        chunked=state.chunked + [n for n in new if "chunks" in draft.options.encoding.get(n, ())],
        fills_gaps=state.fills_gaps or draft.options.gaps == "fill",
        filled={dim: spans for dim, spans in filled.items() if spans},
    )
