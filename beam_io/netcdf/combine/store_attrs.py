"""The attributes of a store, with the CF links from variables to their coordinates.

A new store gets them from `variable_attrs` and `group_attrs`, and an append or update from
`continued_attrs`. The global attributes are those of the group whose name is "".
"""

import json
from collections.abc import Collection, Iterable, Mapping

from beam_io.netcdf.cf.valid_range import RANGES
from beam_io.netcdf.combine.draft import DatasetDraft
from beam_io.netcdf.combine.existing import ExistingDataset
from beam_io.netcdf.combine.meanings import stored_meanings
from beam_io.netcdf.combine.merging_attrs import merge_attrs, projection_keys, same_meaning
from beam_io.netcdf.combine.pieces import StoreVariable
from beam_io.netcdf.combine.variants import Variants
from beam_io.netcdf.description import Attrs, as_attrs, base_name, group_name
from beam_io.text import count, listed
from beam_io.values import JSON, digest

StoreVariables = Mapping[str, StoreVariable]
AttrsByName = dict[str, dict[str, JSON]]


def changed(attrs: Mapping[str, JSON], changes: Mapping[str, JSON]) -> dict[str, JSON]:
    """Returns the attributes with the changes applied. A change to None takes one away."""
    return {k: v for k, v in {**attrs, **changes}.items() if k not in changes or v is not None}


def variable_attrs(
    draft: DatasetDraft, stored: StoreVariables, changes: AttrsByName
) -> AttrsByName:
    """Returns the attributes of each variable that no store has yet, and notes those left out."""
    merged, left_out = {}, []
    for name, held in ((n, held) for n, held in draft.variables.items() if not held.in_store):
        variants = [variant.attrs for variant in held.variants]
        attrs, dropped = merge_attrs(variants)
        attrs |= same_meaning(variants, ("calendar", *projection_keys(draft.concat)))
        meanings = stored_meanings(list(held.variants), draft.growing)
        attrs = changed(attrs, meanings)
        gone = sorted({*dropped, *meanings} - attrs.keys() - changes[name].keys())
        left_out += [f"{name}:{key}" for key in gone]
        attrs = changed(attrs, changes[name])
        if names := _coordinates_of(draft, stored, held):
            attrs.setdefault("coordinates", " ".join(names))
        merged[name] = attrs
    _note_left_out(draft, "variable", left_out)
    return merged


def _coordinates_of(draft: DatasetDraft, stored: StoreVariables, held: Variants) -> list[str]:
    """Names the variable's CF `coordinates`: those that its file named, or else all that fit.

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


def group_attrs(draft: DatasetDraft, stored: StoreVariables, variables: AttrsByName) -> AttrsByName:
    """Returns each group's attributes in a new store.

    As in xarray, a group's `coordinates` names those that none of its variables does.
    """
    groups, left_out = {}, []
    for group in draft.groups:
        distinct = list(dict.fromkeys(file.attrs_of(group) for file in draft.files))
        attrs, dropped = merge_attrs(distinct)
        if not group:
            attrs |= same_meaning(distinct, projection_keys(draft.concat))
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
    """Returns digests of the attributes that came from the files.

    By them an append tells those from the ones that the user has set, with `attrs` or in the store.
    """
    owners = variables | {f"{path}/": attrs for path, attrs in groups.items()}
    given = {_attr_digest("/", *pair) for pair in draft.options.attrs.items()}
    from_files = {
        _attr_digest(owner, *pair) for owner, attrs in owners.items() for pair in attrs.items()
    }
    return sorted(from_files - given)


def _attr_digest(owner: str, key: str, value: JSON) -> str:
    return digest(owner, key, json.dumps(value, sort_keys=True))[:10]


def continued_attrs(
    draft: DatasetDraft, existing: ExistingDataset, stored: StoreVariables, changes: AttrsByName
) -> tuple[AttrsByName, AttrsByName, list[str]]:
    """Returns an append's changes to variables' attributes, its groups', and the new `inherited`.

    What earlier files said and the new ones contradict is taken away, as in a new store. If all the
    store's files are listed, it says just what they agree on. What the user has set or deleted
    stays so.
    """
    from_files, update = set(existing.state.inherited), draft.update
    is_current = update is not None and not (draft.not_overwriting or update.only_later_steps)
    kept: list[str] = []
    checked = {*RANGES, "calendar", "coordinates", *projection_keys(draft.concat)}

    def revised(
        owner: str,
        attrs: Mapping[str, JSON],
        new: Iterable[Attrs],
        agreed: Mapping[str, JSON] | None,
        settled: Collection[str],
    ) -> dict[str, JSON]:
        """Returns the changes to the `attrs` of one variable or group, and updates `from_files`.

        `new` are its attributes in the drafted files, and `agreed` those of all the store's files,
        if known. Other rules have decided on the `settled` keys.
        """

        def digests(some: Mapping[str, JSON]) -> dict[str, str]:
            free = (key for key in some if key not in checked and key not in settled)
            return {key: _attr_digest(owner, key, some[key]) for key in free}

        own, had = as_attrs(attrs), digests(attrs)
        doubted = [key for key in merge_attrs([own, *new])[1] if key in had]
        kept.extend(
            f"{owner.rstrip('/')}:{k}".lstrip(":") for k in doubted if had[k] not in from_files
        )
        gained: dict[str, JSON] = {}
        if is_current and agreed is not None:
            true = digests(agreed)
            doubted = [key for key in had if had[key] != true.get(key)]
            free = (key for key in true if key not in had or had[key] in from_files)
            gained = {key: agreed[key] for key in free if true[key] not in from_files}
        false = [key for key in doubted if had[key] in from_files]
        from_files.difference_update(had[key] for key in false)
        from_files.update(digests(gained).values())
        return dict.fromkeys(false) | gained

    variables, left_out = dict(changes), []
    for name, held in ((n, held) for n, held in draft.variables.items() if held.in_store):
        old, attrs = existing.variables[name], existing.arrays[name].attrs
        meanings = stored_meanings([old, *held.variants], draft.growing)
        new, settled = (v.attrs for v in held.variants), {*meanings, *changes[name]}
        own = {key: value for key, value in meanings.items() if old.attr(key) is not None}
        own |= revised(name, attrs, new, draft.agreed.get(name), {*settled, *old.coding.attrs})
        left_out += [f"{name}:{key}" for key, value in own.items() if value is None]
        variables[name] = own | changes[name]
    _note_left_out(draft, "variable", left_out)

    groups, left_out = {path: dict(attrs) for path, attrs in existing.groups.items()}, []
    for group in draft.groups:
        if (path := draft.path(group) if group else "") in groups:
            given = {} if group else draft.options.attrs
            distinct = {file.attrs_of(group) for file in draft.files}
            own = revised(f"{path}/", groups[path], distinct, draft.agreed.get(f"{group}/"), given)
            left_out += [f"{group}:{key}".lstrip(":") for key in own if own[key] is None]
            groups[path] = changed(groups[path], own) | dict(given)
    _note_left_out(draft, "global", left_out)
    if kept:
        draft.findings.note(f"The store keeps its {listed(kept)}, which new files give otherwise.")
    return variables, groups, sorted(from_files)


def _note_left_out(draft: DatasetDraft, kind: str, names: list[str]) -> None:
    if names:
        what = count(len(names), f"{kind} attribute")
        draft.findings.note(f"Left out {what} on which files differ: {listed(names, 50)}.")
