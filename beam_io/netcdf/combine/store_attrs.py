"""The attributes of a store, with the CF links from variables to their coordinates."""

import json
from collections.abc import Collection, Iterable, Mapping

from beam_io.netcdf.cf.valid_range import RANGES
from beam_io.netcdf.combine.draft import DatasetDraft
from beam_io.netcdf.combine.existing import ExistingDataset
from beam_io.netcdf.combine.meanings import stored_meanings
from beam_io.netcdf.combine.merging_attrs import merge_attrs, projection_keys, same_meaning
from beam_io.netcdf.combine.pieces import StoreVariable
from beam_io.netcdf.combine.variants import Variants
from beam_io.netcdf.description import Attrs, base_name, group_name
from beam_io.text import count, listed
from beam_io.values import JSON, digest

CommittedStore = Mapping[str, StoreVariable]
AttrsByName = dict[str, dict[str, JSON]]


def changed(attrs: Mapping[str, JSON], changes: Mapping[str, JSON]) -> dict[str, JSON]:
    return {k: v for k, v in {**attrs, **changes}.items() if k not in changes or v is not None}


def variable_attrs(
    draft: DatasetDraft, stored: CommittedStore, changes: AttrsByName
) -> AttrsByName:
    merged, left_out = {}, []
    for name, held in draft.variables.items():
        variants = [variant.attrs for variant in held.variants]
        attrs, dropped = merge_attrs(variants)
        attrs |= same_meaning(variants, ("calendar", *projection_keys(draft.concat)))
        meanings = stored_meanings(list(held.variants), draft.concat + draft.followers)
        attrs = changed(attrs, meanings)
        gone = sorted({*dropped, *meanings} - attrs.keys() - changes[name].keys())
        left_out += [f"{name}:{key}" for key in gone]
        attrs = changed(attrs, changes[name])
        if names := _coordinates_of(draft, stored, held):
            attrs.setdefault("coordinates", " ".join(names))
        merged[name] = attrs
    _note_left_out(draft, "variable", left_out)
    return merged


def _coordinates_of(draft: DatasetDraft, stored: CommittedStore, held: Variants) -> list[str]:
    """For the CF attribute: the coordinates that the source named, or else all that fit.

    A single value, such as a height, holds only for the variables that share a file with it.
    """
    placed = stored[held.name]
    fitting = {
        base_name(other.path): other
        for name in sorted(draft.coordinates - {held.name})
        if group_name((other := stored[name]).path) == group_name(placed.path)
        and set(other.dims) <= set(placed.dims)
        and " " not in other.path
        and (draft.variables[name].dims or draft.variables[name].shares_a_file(held))
    }
    named = [name for name in (held.first.coordinates or "").split() if name in fitting]
    if held.is_coordinate or held.first.role == "support":
        return named
    return named or [name for name, other in fitting.items() if not draft.is_index(other)]


def group_attrs(draft: DatasetDraft, stored: CommittedStore, variables: AttrsByName) -> AttrsByName:
    groups, left_out = {}, []
    for group in draft.groups:
        kinds = list(dict.fromkeys(file.attrs_of(group) for file in draft.files))
        attrs, dropped = merge_attrs(kinds)
        if not group:
            attrs |= same_meaning(kinds, projection_keys(draft.concat))
            attrs |= draft.options.attrs
        left_out += [f"{group}:{key}".lstrip(":") for key in dropped if key not in attrs]
        groups[path := draft.path(group) if group else ""] = attrs
        members = {name: v for name, v in stored.items() if group_name(v.path) == path}
        named = {c for n in members for c in str(variables[n].get("coordinates", "")).split()}
        if unnamed := [
            base_name(v.path)
            for name, v in members.items()
            if name in draft.coordinates and not (draft.is_index(v) or base_name(v.path) in named)
        ]:
            attrs["coordinates"] = " ".join(unnamed)
    _note_left_out(draft, "global", left_out)
    return groups


def inherited(draft: DatasetDraft, variables: AttrsByName, groups: AttrsByName) -> list[str]:
    """Digests of the attributes that came from the files, so that an append can tell them from
    those that the user has set, with `attrs` or in the store."""
    owners = variables | {f"{path}/": attrs for path, attrs in groups.items()}
    given = {_mark("/", *pair) for pair in draft.options.attrs.items()}
    marks = {_mark(owner, *pair) for owner, attrs in owners.items() for pair in attrs.items()}
    return sorted(marks - given)


def _mark(owner: str, key: str, value: JSON) -> str:
    return digest(owner, key, json.dumps(value, sort_keys=True))[:10]


def continued_attrs(
    draft: DatasetDraft, existing: ExistingDataset, stored: CommittedStore, changes: AttrsByName
) -> tuple[AttrsByName, AttrsByName]:
    """For an append: the changes to each variable's attributes, and each group's attributes.

    What earlier files said and the new ones contradict is taken away, as in a new store.
    """
    marks = set(existing.state.inherited)
    kept: list[str] = []
    checked = {*RANGES, "calendar", "coordinates", *projection_keys(draft.concat)}

    def stale(
        owner: str, attrs: Mapping[str, JSON], new: Iterable[Attrs], settled: Collection[str]
    ) -> dict[str, JSON]:
        own = tuple((key, json.dumps(value)) for key, value in attrs.items())
        keys = [k for k in merge_attrs([own, *new])[1] if k in attrs.keys() - checked - {*settled}]
        false = [key for key in keys if _mark(owner, key, attrs[key]) in marks]
        kept.extend(f"{owner.rstrip('/')}:{key}".lstrip(":") for key in keys if key not in false)
        return dict.fromkeys(false)

    variables, left_out = dict(changes), []
    for name, held in ((n, held) for n, held in draft.variables.items() if stored[n].axes):
        old = existing.variables[name]
        own = stored_meanings([old, *held.variants], draft.concat + draft.followers)
        own |= stale(name, existing.arrays[name].attrs, (v.attrs for v in held.variants), own)
        own = {key: value for key, value in own.items() if old.attr(key) is not None}
        left_out += [f"{name}:{key}" for key, value in own.items() if value is None]
        variables[name] = own | changes[name]
    _note_left_out(draft, "variable", left_out)

    groups, left_out = {path: dict(attrs) for path, attrs in existing.groups.items()}, []
    for group in draft.groups:
        if (path := draft.path(group) if group else "") in groups:
            given = {} if group else draft.options.attrs
            own = stale(f"{path}/", groups[path], {f.attrs_of(group) for f in draft.files}, given)
            left_out += [f"{group}:{key}".lstrip(":") for key in own]
            groups[path] = changed(groups[path], own) | dict(given)
    _note_left_out(draft, "global", left_out)
    if kept:
        draft.findings.note(f"The store keeps its {listed(kept)}, which new files give otherwise.")
    return variables, groups


def _note_left_out(draft: DatasetDraft, kind: str, names: list[str]) -> None:
    if names:
        what = count(len(names), f"{kind} attribute")
        draft.findings.note(f"Left out {what} on which files differ: {listed(names, 50)}.")
