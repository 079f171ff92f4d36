"""Each variable as all the files hold it, and the conflicts that need no values to be seen."""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from beam_io.planning.chunking import base_name
from beam_io.planning.inputs import by_value
from beam_io.planning.layout import Findings
from beam_io.planning.netcdf import times
from beam_io.planning.netcdf.attributes import conflicting_meanings, one_unit
from beam_io.planning.netcdf.coding import TIME, Coding
from beam_io.planning.netcdf.description import Description, Variable
from beam_io.planning.values import Values


@dataclass(frozen=True)
class Holding:
    name: str
    variants: dict[Variable, list[int]]
    """The files that hold each variant, the first file's variant first."""
    holders: tuple[int, ...]

    @property
    def first(self) -> Variable:
        return next(iter(self.variants))

    @functools.cached_property
    def dims(self) -> tuple[str, ...]:
        return max((variant.dims for variant in self.variants), key=len)

    @functools.cached_property
    def codings(self) -> list[Coding]:
        return list(dict.fromkeys(variant.coding for variant in self.variants))

    @functools.cached_property
    def is_coordinate(self) -> bool:
        return any(variant.role == "coordinate" for variant in self.variants)

    @property
    def drop_it(self) -> str:
        return f"leave it out with drop_variables (--drop-variables {self.name})"

    def compare(self, files: Sequence[Description], what: Callable[[Variable], str | None]) -> str:
        return by_value(
            (value, files[i].input)
            for variant, holders in self.variants.items()
            if (value := what(variant)) is not None
            for i in holders
        )


def gather(files: Sequence[Description]) -> dict[str, Holding]:
    kinds: dict[int, list[int]] = {}
    for i, file in enumerate(files):
        kinds.setdefault(id(file.variables), []).append(i)
    variants: dict[str, dict[Variable, list[int]]] = {}
    for members in kinds.values():
        for variable in files[members[0]].variables:
            variants.setdefault(variable.name, {}).setdefault(variable, []).extend(members)
    shared: dict[tuple[int, ...], tuple[int, ...]] = {}
    holdings = {}
    for name, found in variants.items():
        holders = tuple(sorted(i for members in found.values() for i in members))
        ordered = {variant: sorted(members) for variant, members in found.items()}
        holdings[name] = Holding(name, ordered, shared.setdefault(holders, holders))
    return holdings


def without_empty_variables(files: Sequence[Description]) -> list[Description]:
    """A file with no steps has no times to decode, so what it says of their type is a guess."""
    filled = {dim for sizes in {file.sizes for file in files} for dim, size in sizes if size}

    def strip(file: Description) -> Description:
        if not (empty := {dim for dim, size in file.sizes if not size and dim in filled}):
            return file
        variables = tuple(v for v in file.variables if not empty.intersection(v.dims))
        indexes = tuple(x for x in file.indexes if any(x.name == v.name for v in variables))
        return replace(file, variables=variables, indexes=indexes)

    return list(map(strip, files))


def undecode(files: Sequence[Description], names: set[str]) -> list[Description]:
    """Times that one file cannot decode are numbers in all, so that they can be compared."""
    converted: dict[int, tuple[Variable, ...]] = {}

    def as_numbers(v: Variable) -> Variable:
        if v.name not in names or v.coding.kind != "time":
            return v
        attrs = tuple(
            (key, json.dumps(v.coding.attrs[key])) for key in TIME if key in v.coding.attrs
        )
        return replace(v, coding=v.coding.without_time(), attrs=v.attrs + attrs)

    def convert(file: Description) -> Description:
        if id(file.variables) not in converted:
            converted[id(file.variables)] = tuple(map(as_numbers, file.variables))
        variables = converted[id(file.variables)]
        codings = {v.name: v.coding for v in variables if v.name in names}
        indexes = tuple(
            replace(x, steps=Values.of(codings[x.name].decode(x.raw.array())))
            if x.name in codings
            else x
            for x in file.indexes
        )
        return replace(file, variables=variables, indexes=indexes)

    return list(map(convert, files)) if names else list(files)


def check_holding(
    holding: Holding, files: Sequence[Description], concat: Sequence[str], findings: Findings
) -> None:
    name, variants = holding.name, holding.variants
    fix = f"Convert it in a step before the writer, or {holding.drop_it}."

    def own_dims(v: Variable) -> tuple[str, ...]:
        return tuple(sorted(dim for dim in v.dims if base_name(dim) not in concat))

    if len(set(map(own_dims, variants))) > 1 or any(
        set(v.dims) - set(holding.dims) for v in variants
    ):
        found = holding.compare(files, lambda v: f"({', '.join(sorted(v.dims))})")
        findings.conflict(f"{name!r} has the dimensions {found}.", fix)
    if len({v.coding.kind for v in variants}) > 1:
        findings.conflict(f"{name!r} holds {holding.compare(files, lambda v: v.coding.kind)}.", fix)
        return
    calendars = set(map(_calendar, variants)) - {None}
    if len(calendars) > 1 and not calendars <= set(times.GREGORIAN):
        report_calendars(holding, files, findings)
    units = [json.loads(u) for v in variants if (u := dict(v.attrs).get("units")) is not None]
    if units and not one_unit(list(dict.fromkeys(map(str, units)))):
        found = holding.compare(files, _units)
        undecoded = any(v.undecoded_time for v in variants)
        why = " These times cannot be decoded, so they cannot be converted." if undecoded else ""
        findings.conflict(f"{name!r} has units {found}.{why}", fix)

    for key in conflicting_meanings([variant.attrs for variant in variants]):
        found = holding.compare(files, lambda v, key=key: dict(v.attrs).get(key))  # type: ignore[misc]
        findings.conflict(f"{name!r} has {key} {found}.", fix)


def report_calendars(holding: Holding, files: Sequence[Description], findings: Findings) -> None:
    findings.conflict(
        f"{holding.name!r} has the calendar "
        f"{holding.compare(files, lambda v: repr(_calendar(v)))}.",
        "Write each calendar to its own store, or call convert_calendar in a step before the "
        "writer.",
    )


def _calendar(variable: Variable) -> str | None:
    if not variable.undecoded_time:
        return variable.coding.calendar
    return times.canonical(str(json.loads(dict(variable.attrs).get("calendar", '"standard"'))))


def _units(variable: Variable) -> str | None:
    units = dict(variable.attrs).get("units")
    return None if units is None else repr(json.loads(units))


def shared_sizes(
    files: Sequence[Description], concat: Sequence[str], findings: Findings
) -> dict[str, int]:
    """The size of each dimension along which files do not follow each other."""
    sizes: dict[str, dict[int, None]] = {}
    for kind in dict.fromkeys(file.sizes for file in files):
        for dim, size in kind:
            if base_name(dim) not in concat:
                sizes.setdefault(dim, {})[size] = None
    for dim, found in sizes.items():
        if len(found) > 1:
            which = by_value((str(f.size(dim)), f.input) for f in files if f.size(dim) is not None)
            findings.conflict(
                f"The dimension {dim!r} has the size {which}.",
                "Bring the files to one grid in a step before the writer, or if they follow "
                f"each other along it, name it in concat_dim (--concat-dim {dim}).",
            )
    return {dim: next(iter(found)) for dim, found in sizes.items()}
