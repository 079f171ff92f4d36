"""Adds to the description of a GRIB file's dataset what the planner must know to join it.

One file of an archive may fit cfgrib's short names while another needs the full ones. So a dataset
with short names is described under both, and the planner chooses for all the files together. In
the same way it chooses whether short names need the coordinates that say where periods start.
"""

from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace

import numpy as np
import xarray as xr

from beam_io.netcdf.description import (
    GRIB_NAMES,
    GRIB_START,
    DatasetDescription,
    GribFacts,
    GribVariable,
    VariableBlock,
    as_attrs,
)
from beam_io.netcdf.read.grib.arrays import Messages
from beam_io.netcdf.read.grib.assembly import messages_of, period_start
from beam_io.values import Values

Described = Iterator[VariableBlock | DatasetDescription]


def describe_with_messages(
    describe: Callable[[object], Described], dataset: xr.Dataset
) -> Described:
    """Yields what `describe` does, and also the facts and the blocks under full names."""
    facts, blocks = _facts(dataset, fields := _fields(dataset)), []
    for file in describe(dataset):
        if isinstance(file, VariableBlock):
            blocks += [file] if file.name in fields else []
            yield file
    assert isinstance(file, DatasetDescription)
    file = replace(file, grib=facts)
    if GRIB_NAMES.items() <= dataset.attrs.items() or not fields:
        file = yield from _with_older_names(file, fields, blocks)
        yield file
        return
    if len(fields) == len(dataset.data_vars):
        names, added = _full_names(dataset, fields)
        yield from (replace(b, name=names[b.name]) for b in blocks if names.get(b.name))
        other = yield from _with_added(describe, _renamed(file, names), added)
        other = yield from _with_older_names(other, fields, blocks)
        facts = replace(facts, with_full_names=other)
    each = (period_start(name, dataset.variables[name]).items() for name in fields)
    if starts := {name: v for own in each for name, v in own if name not in dataset.variables}:
        other = yield from _with_added(describe, file, xr.Dataset(coords=starts))
        facts = replace(facts, with_starts=other)
    yield replace(file, grib=facts)


def _with_added(
    describe: Callable[[object], Described], file: DatasetDescription, added: xr.Dataset
) -> Generator[VariableBlock, None, DatasetDescription]:
    """Yields the blocks of further variables as the file's own, and returns it with those."""
    for item in describe(added) if added.variables else ():
        if isinstance(item, VariableBlock):
            yield replace(item, input_id=file.input.id)
        else:
            file = _with_more(file, item, _facts(added, _fields(added)))
    return file


def _with_older_names(
    file: DatasetDescription, fields: dict[str, Messages], blocks: list[VariableBlock]
) -> Generator[VariableBlock, None, DatasetDescription]:
    """Yields the blocks that GRIB 1 would name otherwise, and returns the file with those names."""
    full = (messages.array.names[0] for messages in fields.values())
    names = {own.text: own.older for own in full if own.older and file.variable(own.text)}
    if not (names := {text: older for text, older in names.items() if not file.variable(older)}):
        return file
    assert file.grib is not None
    # A block has that name already, if the dataset has its short ones.
    yield from (replace(b, name=names[b.name]) for b in blocks if b.name in names)
    return replace(file, grib=replace(file.grib, with_older_names=_renamed(file, names)))


def _fields(dataset: xr.Dataset) -> dict[str, Messages]:
    """Returns the messages of each data variable that no step has loaded or computed."""
    found = {str(name): messages_of(dataset.variables[name]) for name in dataset.data_vars}
    return {name: messages for name, messages in found.items() if messages}


def _facts(dataset: xr.Dataset, fields: dict[str, Messages]) -> GribFacts:
    variables, holes = [], []
    for name, messages in fields.items():
        names = messages.array.names
        starts, steps = messages.column("start"), dataset.variables.get("step")
        periods: set[tuple[float, float]] = set()
        dims = dataset.variables[name].dims
        if steps is not None and set(steps.dims) <= set(dims) and not np.isnan(starts).all():
            hours = steps / np.timedelta64(1, "h") if steps.dtype.kind == "m" else steps
            ends = hours.set_dims(dims).values
            pairs = (own[~np.isnan(starts)].tolist() for own in np.broadcast_arrays(starts, ends))
            periods = set(zip(*pairs, strict=True))
        levels = tuple(sorted({own.level for own in names}))
        first = names[0]
        variables.append(
            GribVariable(name, first.kind, levels, first.contested, first.extra, frozenset(periods))
        )
        if not (present := messages.column("name") >= 0).all():
            holes.append((name, Values.of(present, compress=True)))
    return GribFacts(tuple(variables), tuple(holes))


def _full_names(
    dataset: xr.Dataset, fields: dict[str, Messages]
) -> tuple[dict[str, str], xr.Dataset]:
    """Returns the new name of each variable, and the variables that only full names have.

    Those are the starts of periods, and one for each level where a full name gives the level. What
    they replace gets the name "".
    """
    names: dict[str, str] = {}
    data: dict[str, xr.Variable] = {}
    coordinates: dict[str, xr.Variable] = {}
    for name, messages in fields.items():
        variable, numbers = dataset.variables[name], messages.column("name")
        level = str(variable.attrs.get("GRIB_typeOfLevel", "level"))
        full = messages.array.names[max(numbers.max(), 0)]
        if level not in variable.dims or full.level == level:
            # A name that a step has given stays.
            own = full.text if name == messages.array.address else name
            names |= {old: new for old, new in ((name, own), (level, full.level)) if old != new}
            coordinates |= period_start(own, variable)
            continue
        names |= {name: "", level: ""}
        for at, there in enumerate(np.moveaxis(numbers, variable.dims.index(level), 0)):
            if there.max() >= 0:
                full, part = messages.array.names[there.max()], variable.isel({level: at})
                named = _with_names(part.encoding.get("coordinates"), {level: full.level})
                part.encoding = part.encoding | {"coordinates": named}
                data[full.text] = part
                coordinates[full.level] = dataset.variables[level][at]
                coordinates |= period_start(full.text, part)
    return names, xr.Dataset(data, coordinates)


def _renamed(file: DatasetDescription, names: Mapping[str, str]) -> DatasetDescription:
    """Returns a description with new names, and without what gets the name ""."""
    assert file.grib is not None
    variables = (
        replace(v, name=own, coordinates=_with_names(v.coordinates, names))
        for v in file.variables
        if (own := names.get(v.name, v.name))
    )
    fields = (
        v._replace(name=own) for v in file.grib.variables if (own := names.get(v.name, v.name))
    )
    holes = ((own, mask) for name, mask in file.grib.holes if (own := names.get(name, name)))
    return replace(
        file,
        sizes=tuple((dim, size) for dim, size in file.sizes if names.get(dim, dim)),
        variables=tuple(variables),
        indexes=tuple(replace(x, name=n) for x in file.indexes if (n := names.get(x.name, x.name))),
        attrs=tuple(dict.fromkeys((*file.attrs, *as_attrs(GRIB_NAMES)))),
        grib=GribFacts(tuple(fields), tuple(holes)),
    )


def _with_more(
    file: DatasetDescription, more: DatasetDescription, facts: GribFacts
) -> DatasetDescription:
    """Returns a description with the variables of another, in which fields name their starts."""
    assert file.grib is not None
    added = {variable.name for variable in more.variables}
    variables = (
        replace(v, coordinates=f"{v.coordinates or ''} {start}")
        if (start := v.name + GRIB_START) in added
        else v
        for v in (*file.variables, *more.variables)
    )
    grib = GribFacts(file.grib.variables + facts.variables, file.grib.holes + facts.holes)
    return replace(file, variables=tuple(variables), indexes=file.indexes + more.indexes, grib=grib)


def _with_names(coordinates: str | None, names: Mapping[str, str]) -> str | None:
    return coordinates and " ".join(names.get(name, name) for name in coordinates.split())
