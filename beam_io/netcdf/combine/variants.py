"""Each variable as all the files hold it, and the conflicts that need no values to be seen."""

import json
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from beam_io.cached import cached_property
from beam_io.engine.combiner import Findings
from beam_io.engine.inputs import by_value
from beam_io.netcdf.cf import times
from beam_io.netcdf.cf.coding import TIME, Coding
from beam_io.netcdf.combine.merging_attrs import conflicting_mappings, conflicting_projections
from beam_io.netcdf.description import DatasetDescription, Index, Variable, base_name

_REPROJECT = "Write each projection to its own store, or reproject in a step before the writer."

Holders = range | tuple[int, ...]
"""Files by their numbers. Those that follow each other are a range, which takes no memory."""


def as_holders(numbers: Sequence[int]) -> Holders:
    run = range(numbers[0], numbers[0] + len(numbers))
    return run if all(map(operator.eq, numbers, run)) else tuple(numbers)


@dataclass(frozen=True)
class Variants:
    name: str
    variants: dict[Variable, Holders]
    """The files that hold each variant, the first file's variant first."""
    holders: Holders
    in_store: bool = False
    """The store that the job continues has it, so that no option can leave it out."""

    @property
    def first(self) -> Variable:
        return next(iter(self.variants))

    @cached_property
    def dims(self) -> tuple[str, ...]:
        return max((variant.dims for variant in self.variants), key=len)

    @cached_property
    def codings(self) -> list[Coding]:
        return list(dict.fromkeys(variant.coding for variant in self.variants))

    @cached_property
    def is_coordinate(self) -> bool:
        return any(variant.role == "coordinate" for variant in self.variants)

    def shares_a_file(self, other: "Variants") -> bool:
        return self.holders is other.holders or not set(self.holders).isdisjoint(other.holders)

    @property
    def drop_it(self) -> str:
        how = f"drop_variables (--drop-variables {self.name})"
        if self.in_store:
            return (
                f'rebuild the store without it, from all its files, with if_exists="replace" '
                f"and {how}"
            )
        return f"leave it out with {how}"

    def compare(
        self, files: Sequence[DatasetDescription], what: Callable[[Variable], str | None]
    ) -> str:
        return by_value(
            (value, files[i].input)
            for variant, holders in self.variants.items()
            if (value := what(variant)) is not None
            for i in holders
        )

    def compare_attr(self, files: Sequence[DatasetDescription], key: str) -> str:
        return self.compare(files, lambda v: "none" if v.attr(key) is None else repr(v.attr(key)))


def gather(files: Sequence[DatasetDescription]) -> dict[str, Variants]:
    kinds: dict[int, list[int]] = {}
    for i, file in enumerate(files):
        kinds.setdefault(id(file.variables), []).append(i)
    variants: dict[str, dict[Variable, list[int]]] = {}
    for members in kinds.values():
        for variable in files[members[0]].variables:
            variants.setdefault(variable.name, {}).setdefault(variable, []).extend(members)
    shared: dict[Holders, Holders] = {}
    variables = {}
    for name, found in variants.items():
        holders = as_holders(sorted(i for members in found.values() for i in members))
        ordered = {variant: as_holders(sorted(members)) for variant, members in found.items()}
        variables[name] = Variants(name, ordered, shared.setdefault(holders, holders))
    return variables


def without_empty_variables(files: Sequence[DatasetDescription]) -> list[DatasetDescription]:
    """A file with no steps has no times to decode, so what it says of their type is a guess."""
    filled = {dim for sizes in {file.sizes for file in files} for dim, size in sizes if size}

    def strip(file: DatasetDescription) -> DatasetDescription:
        if not (empty := {dim for dim, size in file.sizes if not size and dim in filled}):
            return file
        variables = tuple(v for v in file.variables if not empty.intersection(v.dims))
        indexes = tuple(x for x in file.indexes if any(x.name == v.name for v in variables))
        return replace(file, variables=variables, indexes=indexes)

    return list(map(strip, files))


def undecoded_times(files: Sequence[DatasetDescription], stored: Iterable[Variable]) -> set[str]:
    """The variables that are decoded times in some files or in the store, and numbers in others."""
    kinds = {id(file.variables): file.variables for file in files}
    variants = [*(v for own in kinds.values() for v in own), *stored]
    numbers = {n for v in variants if v.undecoded_time for n in (v.name, str(v.attr("bounds")))}
    return numbers & {v.name for v in variants if v.coding.kind == "time"}


def undecode(files: Sequence[DatasetDescription], names: set[str]) -> list[DatasetDescription]:
    """Times that one file cannot decode are numbers in all, so that they can be compared."""
    converted: dict[int, tuple[Variable, ...]] = {}

    def as_numbers(v: Variable) -> Variable:
        if v.name not in names or v.coding.kind != "time":
            return v
        attrs = tuple(
            (key, json.dumps(v.coding.attrs[key])) for key in TIME if key in v.coding.attrs
        )
        return replace(v, coding=v.coding.without_time(), attrs=v.attrs + attrs)

    def convert(file: DatasetDescription) -> DatasetDescription:
        if id(file.variables) not in converted:
            converted[id(file.variables)] = tuple(map(as_numbers, file.variables))
        variables = converted[id(file.variables)]
        codings = {v.name: v.coding for v in variables if v.name in names}
        indexes = tuple(
            Index.of(x.name, x.raw.array(), codings[x.name].decode(x.raw.array()), x.resolution)
            if x.name in codings
            else x
            for x in file.indexes
        )
        return replace(file, variables=variables, indexes=indexes)

    return list(map(convert, files)) if names else list(files)


def squeeze(files: Sequence[DatasetDescription], dims: frozenset[str]) -> list[DatasetDescription]:
    """The files without these dimensions of one step, whose coordinates become scalars."""

    def without(v: Variable) -> Variable:
        chunks = zip(v.dims, v.source_chunks or (), strict=False)
        own = tuple(size for dim, size in chunks if dim not in dims) or None
        return replace(v, dims=tuple(d for d in v.dims if d not in dims), source_chunks=own)

    def scalar(x: Index) -> Index:
        raw, steps = (values.array().reshape(()) for values in (x.raw, x.steps))
        return Index.of(x.name, raw, steps, x.resolution)

    kinds = {id(file.variables): file.variables for file in files}
    variables = {key: tuple(map(without, own)) for key, own in kinds.items()}
    return [
        replace(
            file,
            sizes=tuple(pair for pair in file.sizes if pair[0] not in dims),
            variables=variables[id(file.variables)],
            indexes=tuple(scalar(x) if x.name in dims else x for x in file.indexes),
        )
        for file in files
    ]


def check_variants(
    held: Variants, files: Sequence[DatasetDescription], concat: Sequence[str], findings: Findings
) -> None:
    name, variants = held.name, held.variants
    fix = f"Convert it in a step before the writer, or {held.drop_it}."

    def own_dims(v: Variable) -> tuple[str, ...]:
        return tuple(sorted(dim for dim in v.dims if base_name(dim) not in concat))

    if len(set(map(own_dims, variants))) > 1 or any(set(v.dims) - set(held.dims) for v in variants):
        found = held.compare(files, lambda v: f"({', '.join(sorted(v.dims))})")
        findings.conflict(f"{name!r} has the dimensions {found}.", fix)
    if len({v.coding.kind for v in variants}) > 1:
        findings.conflict(f"{name!r} holds {held.compare(files, lambda v: v.coding.kind)}.", fix)
        return
    calendars = set(map(_calendar, variants)) - {None}
    if len(calendars) > 1 and not calendars <= set(times.GREGORIAN):
        report_calendars(held, files, findings)
    for key in conflicting_mappings([variant.attrs for variant in variants], concat):
        findings.conflict(f"{name!r} has {key} {held.compare_attr(files, key)}.", _REPROJECT)


def check_global_projection(
    files: Sequence[DatasetDescription], concat: Sequence[str], findings: Findings
) -> None:
    for key in conflicting_projections(list(dict.fromkeys(file.attrs for file in files)), concat):
        given = ((dict(file.attrs).get(key), file.input) for file in files)
        found = by_value((text or "absent", source) for text, source in given)
        findings.conflict(f"The global attribute {key} is {found}.", _REPROJECT)


def report_calendars(
    held: Variants, files: Sequence[DatasetDescription], findings: Findings
) -> None:
    findings.conflict(
        f"{held.name!r} has the calendar {held.compare(files, lambda v: repr(_calendar(v)))}.",
        "Write each calendar to its own store, or call convert_calendar in a step before the "
        "writer.",
    )


def _calendar(variable: Variable) -> str | None:
    if not variable.undecoded_time:
        return variable.coding.calendar
    return times.canonical(str(variable.attr("calendar") or "standard"))


def shared_sizes(
    files: Sequence[DatasetDescription], concat: Sequence[str], findings: Findings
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
