"""Each variable as all the files hold it, and the changes that make files comparable."""

import json
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from beam_io.cached import cached_property
from beam_io.engine.inputs import by_value
from beam_io.netcdf.cf.coding import TIME, Coding
from beam_io.netcdf.description import (
    DatasetDescription,
    Index,
    Variable,
    base_name,
    distinct_variables,
    map_variables,
)
from beam_io.netcdf.options import Options

FileNumbers = range | tuple[int, ...]
"""Files by their numbers in a list. Consecutive ones are a range, which takes no memory."""


def compact_numbers(numbers: Sequence[int]) -> FileNumbers:
    run = range(numbers[0], numbers[0] + len(numbers))
    return run if all(map(operator.eq, numbers, run)) else tuple(numbers)


@dataclass(frozen=True)
class Variants:
    """One variable as all files have it. Each distinct description of it is a variant."""

    name: str
    variants: dict[Variable, FileNumbers]
    """The files that hold each variant, the first file's variant first."""
    holders: FileNumbers
    """All files that have the variable."""
    in_store: bool = False
    """Whether the store that the job continues has it, so that no option can leave it out."""

    @property
    def first(self) -> Variable:
        return next(iter(self.variants))

    @cached_property
    def dims(self) -> tuple[str, ...]:
        """The dimensions of the variant that has the most."""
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
        """The remedy of leaving the variable out, as the end of a sentence."""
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
        """Says for a message which files give which result of `what`, skipping None."""
        return by_value(
            (value, files[i].input)
            for variant, holders in self.variants.items()
            if (value := what(variant)) is not None
            for i in holders
        )

    def compare_attr(self, files: Sequence[DatasetDescription], key: str) -> str:
        return self.compare(files, lambda v: "none" if v.attr(key) is None else repr(v.attr(key)))


@dataclass(frozen=True)
class Datasets:
    """What a rule in rules.py is shown: the descriptions of all that would make up the store."""

    listed: Sequence[DatasetDescription]
    """The job's own files. In an append, only those that are drafted."""
    listed_variables: Mapping[str, Variants]
    store: DatasetDescription | None
    """The store that an append or update continues, described as a file without indexes."""
    growing: Sequence[str]
    """The dimensions along which the files follow each other, including the `followers`."""
    followers: Sequence[str]
    """The other dimensions of a ragged array, which grow with the last concat dimension."""
    options: Options

    @cached_property
    def files(self) -> Sequence[DatasetDescription]:
        """The listed files, and then the store if there is one."""
        return [*self.listed, self.store] if self.store else self.listed

    @cached_property
    def variables(self) -> Mapping[str, Variants]:
        """Each variable of the listed files as all `files` hold it, the store's variant first."""
        found, store = dict(self.listed_variables), len(self.listed)
        for stored in self.store.variables if self.store else ():
            if held := found.get(stored.name):
                variants = {stored: compact_numbers([store])} | held.variants
                found[held.name] = replace(held, variants=variants, holders=(*held.holders, store))
        return found

    @cached_property
    def fixed_sizes(self) -> dict[str, list[int]]:
        """The sizes that the listed files give each dimension that does not grow."""
        sizes: dict[str, dict[int, None]] = {}
        for own in dict.fromkeys(file.sizes for file in self.listed):
            for dim, size in own:
                if base_name(dim) not in self.growing:
                    sizes.setdefault(dim, {})[size] = None
        return {dim: list(found) for dim, found in sizes.items()}


def gather(files: Sequence[DatasetDescription]) -> dict[str, Variants]:
    """Groups the files' variables by name, and the files by their variant of each."""
    sharing: dict[int, list[int]] = {}
    for i, file in enumerate(files):
        sharing.setdefault(file.variables_id, []).append(i)
    variants: dict[str, dict[Variable, list[int]]] = {}
    for members in sharing.values():
        for variable in files[members[0]].variables:
            variants.setdefault(variable.name, {}).setdefault(variable, []).extend(members)
    shared: dict[FileNumbers, FileNumbers] = {}
    variables = {}
    for name, found in variants.items():
        holders = compact_numbers(sorted(i for members in found.values() for i in members))
        ordered = {variant: compact_numbers(sorted(members)) for variant, members in found.items()}
        variables[name] = Variants(name, ordered, shared.setdefault(holders, holders))
    return variables


def without_empty_variables(files: Sequence[DatasetDescription]) -> list[DatasetDescription]:
    """Returns the files without their variables along a dimension that only others fill.

    A file with no steps has no times to decode, so what it says of their type is a guess.
    """
    filled = {dim for sizes in {file.sizes for file in files} for dim, size in sizes if size}

    def strip(file: DatasetDescription) -> DatasetDescription:
        if not (empty := {dim for dim, size in file.sizes if not size and dim in filled}):
            return file
        variables = tuple(v for v in file.variables if not empty.intersection(v.dims))
        indexes = tuple(x for x in file.indexes if any(x.name == v.name for v in variables))
        return replace(file, variables=variables, indexes=indexes)

    return list(map(strip, files))


def undecoded_times(files: Sequence[DatasetDescription], stored: Iterable[Variable]) -> set[str]:
    """Names the variables that are times in some files or in the store, and numbers in others."""
    variants = [*distinct_variables(files), *stored]
    numbers = {n for v in variants if v.undecoded_time for n in (v.name, str(v.attr("bounds")))}
    return numbers & {v.name for v in variants if v.coding.kind == "time"}


def undecode(files: Sequence[DatasetDescription], names: set[str]) -> list[DatasetDescription]:
    """Returns the files with these times as plain numbers, so that all can be compared."""
    if not names:
        return list(files)

    def as_numbers(v: Variable) -> Variable:
        if v.name not in names or v.coding.kind != "time":
            return v
        attrs = tuple(
            (key, json.dumps(v.coding.attrs[key])) for key in TIME if key in v.coding.attrs
        )
        return replace(v, coding=v.coding.without_time(), attrs=v.attrs + attrs)

    def convert(file: DatasetDescription, variables: tuple[Variable, ...]) -> DatasetDescription:
        codings = {v.name: v.coding for v in variables if v.name in names}
        indexes = tuple(
            Index.of(x.name, x.raw.array(), codings[x.name].decode(x.raw.array()), x.resolution)
            if x.name in codings
            else x
            for x in file.indexes
        )
        return replace(file, variables=variables, indexes=indexes)

    converted = map_variables(lambda own: tuple(map(as_numbers, own)), files)
    return list(map(convert, files, converted))


def squeeze(files: Sequence[DatasetDescription], dims: frozenset[str]) -> list[DatasetDescription]:
    """Returns the files without these dimensions of one step, whose coordinates become scalars."""

    def without(v: Variable) -> Variable:
        chunks = zip(v.dims, v.source_chunks or (), strict=False)
        own = tuple(size for dim, size in chunks if dim not in dims) or None
        return replace(v, dims=tuple(d for d in v.dims if d not in dims), source_chunks=own)

    def scalar(x: Index) -> Index:
        raw, steps = (values.array().reshape(()) for values in (x.raw, x.steps))
        return Index.of(x.name, raw, steps, x.resolution)

    squeezed = map_variables(lambda own: tuple(map(without, own)), files)
    return [
        replace(
            file,
            sizes=tuple(pair for pair in file.sizes if pair[0] not in dims),
            variables=variables,
            indexes=tuple(scalar(x) if x.name in dims else x for x in file.indexes),
        )
        for file, variables in zip(files, squeezed, strict=True)
    ]
