"""Continuing a store whose manifest does not record something that an append needs to know.

Stores of earlier releases must go on taking appends. Each function here infers one such fact from
the store's attributes and the listed files, and changes nothing for a store that needs no help.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from beam_io.engine.combiner import Findings
from beam_io.engine.target import REBUILD
from beam_io.errors import SchemaConflict
from beam_io.manifest.sources import SourceRecord
from beam_io.netcdf.cf.epochs import misread
from beam_io.netcdf.cf.valid_range import VALID
from beam_io.netcdf.combine.existing import ExistingDataset
from beam_io.netcdf.combine.update.constraints import Update
from beam_io.netcdf.combine.update.positions import Holding
from beam_io.netcdf.description import (
    DatasetDescription,
    Variable,
    distinct_variables,
    map_variables,
)
from beam_io.netcdf.inheritance.cf_links import in_group_of
from beam_io.text import listed


def store_without_untrue_attrs(
    update: Update, files: Sequence[DatasetDescription]
) -> ExistingDataset:
    """Returns the store without the attributes that the step which made it has made untrue.

    A store does not record whether it still says what its files said before that step. Files that
    went through the same step tell: those with its function's token, or whose values it has.
    """
    existing, tokens = update.existing, {source.function for source in update.kept.values()} - {""}
    new = update.drafted - update.equal.keys() - update.already_recorded
    alike = [file for file in files if file.input.token in tokens or file.input.id not in new]
    variables, arrays = dict(existing.variables), dict(existing.arrays)
    for v in (v for v in distinct_variables(alike) if v.left_out and v.name in variables):
        old = variables[v.name]
        # An attribute with another value is one that the user has set in the store since.
        keys = {key for key, text in v.left_out if old.attr(key) == json.loads(text)}
        variables[v.name] = replace(old, attrs=tuple(p for p in old.attrs if p[0] not in keys))
        attrs = {key: value for key, value in arrays[v.name].attrs.items() if key not in keys}
        arrays[v.name] = replace(arrays[v.name], attrs=attrs)
    return replace(existing, variables=variables, arrays=arrays)


def without_support_that_the_store_lacks(
    files: list[DatasetDescription], existing: ExistingDataset, findings: Findings
) -> list[DatasetDescription]:
    """Returns the files without the bounds and grid mappings that the store names but lacks.

    A store does not record whether a step like `ds[["tas"]]` dropped them. Such a step keeps or
    remakes them in the new files, and an append cannot add a variable.
    """
    named = {
        in_group_of(v.name, str(v.attr(key)))
        for v in existing.variables.values()
        for key in ("bounds", "grid_mapping")
    }
    computed = (file for file in files if file.input.token or file.reductions)
    support = (v.name for v in distinct_variables(computed) if v.role == "support")
    if not (absent := named.difference(existing.variables).intersection(support)):
        return files
    findings.note(f"Left out {listed(map(repr, sorted(absent)))}, which the store never had.")

    def remaining(variables: Sequence[Variable]) -> tuple[tuple[Variable, ...], set[str]]:
        kept = tuple(v for v in variables if v.name not in absent)
        return kept, {dim for v in kept for dim in v.dims}

    return [
        replace(file, variables=kept, sizes=tuple(pair for pair in file.sizes if pair[0] in dims))
        for file, (kept, dims) in zip(files, map_variables(remaining, files), strict=True)
    ]


def refuse_misread_times(existing: ExistingDataset, files: Sequence[DatasetDescription]) -> None:
    """Refuses a store whose times follow xarray's reading of an epoch that xarray gets wrong.

    Such a store does not record how its files spelled their epochs. If it kept their units, those
    tell. If it has units of its own, only listed files with such an epoch can.
    """
    if existing.state.epochs != "xarray":
        return
    suspects = {v.name: f.input.name for f in files for v in f.variables if v.misread}
    for name, variable in existing.variables.items():
        units = str(variable.coding.attrs.get("units", variable.attr("units")))
        if variable.is_time and misread(units, variable.coding.calendar):
            why = f"has the units {units!r}, whose epoch xarray misreads"
        elif name in suspects and units.endswith(" since 1970-01-01"):
            why = f"was converted by a release that misread epochs like that of {suspects[name]}"
        else:
            continue
        raise SchemaConflict(
            f"The times in {existing.name} cannot be trusted: {name!r} {why}.\n{REBUILD}"
        )


def has_range_of_packed_values(stored: Variable, new: Variable) -> bool:
    """Whether a store has unpacked a variable, and yet kept the valid range of its integers.

    A store does not record which numbers its range is of. The sign is that the range is in
    integers, and equal to that of a packed file.
    """
    given = [value for key in VALID if (value := stored.attr(key)) is not None]
    return (
        new.coding.packed
        and not stored.coding.packed
        and all(np.asarray(value).dtype.kind == "i" for value in given)
        and all(stored.attr(key) == new.attr(key) for key in VALID)
    )


def counted_starts(
    records: Sequence[SourceRecord], files: Mapping[str, Holding], like: Holding
) -> Iterator[tuple[dict[str, int], bool]]:
    """Yields each source's start, which the store does not record, and whether it is certain.

    The lengths of the sources before it are added up. They are those of the listed `files` of the
    same names, and for a source that is not listed a guess: that it is as long as `like`.
    """
    starts, certain = dict.fromkeys(like.lengths, 0), True
    for record in records:
        yield starts, certain
        file = files.get(record.name, like)
        certain &= record.name in files
        if file.variables == like.variables:
            starts = {dim: start + file.lengths.get(dim, 0) for dim, start in starts.items()}
