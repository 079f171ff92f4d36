"""The attributes of a new store, with the CF links from variables to their coordinates."""

import json
from collections.abc import Mapping
from typing import Any

from beam_io.planning.chunking import base_name
from beam_io.planning.netcdf.attributes import merge_attrs
from beam_io.planning.netcdf.draft import Draft
from beam_io.planning.netcdf.holdings import Holding
from beam_io.planning.netcdf.paths import Paths
from beam_io.planning.netcdf.pieces import Target
from beam_io.text import count, listed


class Annotations:
    def __init__(self, draft: Draft, targets: Mapping[str, Target], paths: Paths) -> None:
        self.draft, self.targets, self.paths = draft, targets, paths

    def of_variables(self, coordinates: frozenset[str]) -> dict[str, dict[str, Any]]:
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
        return named or [name for name, other in fitting.items() if not self.paths.is_index(other)]

    def of_groups(
        self, coordinates: frozenset[str], variables: Mapping[str, Mapping[str, Any]]
    ) -> dict[str, dict[str, Any]]:
        kinds = [dict(kind) for kind in dict.fromkeys(file.attrs for file in self.draft.files)]
        groups, left_out = {}, []
        for group in self.paths.groups:
            attrs, dropped = merge_attrs(kind.get(group, ()) for kind in kinds)
            attrs |= {} if group else self.draft.options.attrs
            left_out += [f"{group}:{key}".lstrip(":") for key in dropped if key not in attrs]
            groups[path := self.paths.of(group) if group else ""] = attrs
            members = {n: t for n, t in self.targets.items() if t.path.rpartition("/")[0] == path}
            named = {c for n in members for c in str(variables[n].get("coordinates", "")).split()}
            unnamed = [
                base_name(t.path)
                for n, t in members.items()
                if n in coordinates
                and not self.paths.is_index(t)
                and base_name(t.path) not in named
            ]
            if unnamed:
                attrs["coordinates"] = " ".join(unnamed)
        self._note_left_out("global", left_out)
        return groups

    def _note_left_out(self, kind: str, names: list[str]) -> None:
        if names:
            self.draft.findings.note(
                f"Left out {count(len(names), kind + ' attribute')} on which files differ: "
                f"{listed(names, 50)}."
            )
