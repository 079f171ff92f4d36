"""Adds to the description of a GRIB file's dataset what the planner must know to join it.

One file of an archive may fit cfgrib's short names while another needs the full ones. So a dataset
with short names is described under both, and the planner chooses for all the files together.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import xarray as xr

from beam_io.netcdf.description import (
    GRIB_NAMES,
    DatasetDescription,
    GribFacts,
    GribVariable,
    VariableBlock,
)
from beam_io.netcdf.read.grib.arrays import Messages
from beam_io.netcdf.read.grib.assembly import messages_of, period_start
from beam_io.netcdf.read.grib.naming import FullName
from beam_io.values import Values

Described = Iterator[VariableBlock | DatasetDescription]


def describe_with_messages(describe: Callable[[object], Described], dataset: object) -> Described:
    """Yields what `describe` does, and for GRIB also the facts and the blocks under full names."""
    if not isinstance(dataset, xr.Dataset) or not any(
        "encode_cf" in variable.encoding for variable in dataset.variables.values()
    ):
        yield from describe(dataset)
        return
    fields = _fields(dataset)
    for item in describe(dataset):
        if isinstance(item, VariableBlock):
            yield item
            continue
        item = replace(item, grib=_facts(dataset, fields))
        is_short = not GRIB_NAMES.items() <= dataset.attrs.items()
        if item.grib and is_short and fields and len(fields) == len(dataset.data_vars):
            renamed = _with_full_names(dataset, fields)
            *blocks, other = describe(renamed)
            assert isinstance(other, DatasetDescription)
            for block in blocks:
                if isinstance(block, VariableBlock) and block.name not in dataset:
                    yield replace(block, input_id=item.input.id)
            other = replace(other, input=item.input, grib=_facts(renamed, _fields(renamed)))
            item = replace(item, grib=replace(item.grib, with_full_names=other))
        yield item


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
        if steps is not None and not np.isnan(starts).all():
            hours = steps / np.timedelta64(1, "h") if steps.dtype.kind == "m" else steps
            ends = hours.set_dims(dataset.variables[name].dims).values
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


def _with_full_names(dataset: xr.Dataset, fields: dict[str, Messages]) -> xr.Dataset:
    """Returns the dataset that the same messages would give under their full names."""
    data, coordinates = {}, {str(name): dataset.variables[name] for name in dataset.coords}
    replaced = set()
    for name, messages in fields.items():
        variable = dataset.variables[name]
        level = str(variable.attrs.get("GRIB_typeOfLevel", "level"))
        for full, chosen in _parts(variable, messages, level):
            part = variable.isel(chosen).copy(deep=False)
            if full.level != level and level in dataset.coords:
                replaced.add(level)
                coordinates[full.level] = dataset.variables[level].isel(chosen)
                named = str(part.encoding.get("coordinates", "")).split()
                part.encoding["coordinates"] = " ".join(
                    full.level if n == level else n for n in named
                )
            # A name that a step has given stays.
            own = full.text if name == messages.array.address else name
            data[own] = part
            coordinates |= dict(period_start(own, part))
    kept = {name: variable for name, variable in coordinates.items() if name not in replaced}
    renamed = xr.Dataset(data, kept, dataset.attrs | GRIB_NAMES)
    renamed.encoding = dataset.encoding
    return renamed


def _parts(
    variable: xr.Variable, messages: Messages, level: str
) -> Iterator[tuple[FullName, dict[str, int]]]:
    """Yields a variable's full names, each with the level to select if the name gives that."""
    numbers, names = messages.column("name"), messages.array.names
    if level not in variable.dims or names[0].level == level:
        yield names[max(numbers.max(), 0)], {}
        return
    for at, own in enumerate(np.moveaxis(numbers, variable.dims.index(level), 0)):
        if own.max() >= 0:
            yield names[own.max()], {level: at}
