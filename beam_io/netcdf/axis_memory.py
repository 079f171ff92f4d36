"""Checks that long axes fit in memory, before any field is read.

xarray holds a file's whole time axis as an index, and the planner holds the axes of all files. The
sizes here are upper bounds on measured peaks, which tests/netcdf/test_memory.py holds them to.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from beam_io.engine.budget import check_room
from beam_io.engine.grid import Shape
from beam_io.netcdf.cf import times
from beam_io.netcdf.description import DatasetDescription, base_name
from beam_io.text import count

_PLANNED_STEP = 64
"""The bytes that one step of an axis takes in the planner.

The next three are those in an opener.
"""
_OPENED_NUMBER = 64
_OPENED_TIME = 88
_OPENED_CFTIME = 1100
"""The bytes for a time outside the Gregorian calendars, which is a Python object."""
_COPIES = 16
"""How many copies of a compressed index the planner holds. Only uneven times stay large."""
_FEW_STEPS = 32
"""The length up to which an axis is within what the plan allows for any input."""


def check_opening_fits(
    name: str, axes: Sequence[tuple[Shape, Mapping[str, object]]], kwargs: Mapping[str, object]
) -> None:
    """Refuses a file whose axes would not fit in memory once xarray has decoded them.

    `axes` has the shape and attributes of each variable that opening reads whole.
    """
    decodes = kwargs.get("decode_times") is not False and kwargs.get("decode_cf") is not False
    cftime = kwargs.get("use_cftime") or getattr(kwargs.get("decode_times"), "use_cftime", None)

    def each(attrs: Mapping[str, object]) -> int:
        if not decodes or "since" not in str(attrs.get("units")):
            return _OPENED_NUMBER
        calendar = times.canonical(str(attrs.get("calendar", "standard")))
        return _OPENED_TIME if calendar in times.GREGORIAN and not cftime else _OPENED_CFTIME

    sizes = [(math.prod(shape), attrs) for shape, attrs in axes]
    if (longest := max((size for size, _ in sizes), default=0)) > 2**14:
        needed = sum(size * each(attrs) for size, attrs in sizes)
        check_room(f"Opening the {count(longest, 'step')} of {name}", needed)


def with_planning_bytes(file: DatasetDescription, named: Collection[str]) -> DatasetDescription:
    """Returns the description with the memory that the planner will need for its axes.

    Only axes along which files may follow each other count, since files share the others.
    """
    growing = {*named, *map(base_name, file.unlimited), *dict(file.input.positions), "time"}
    growing |= {base_name(v.name) for v in file.variables if v.is_index and v.is_time}
    growing |= {base_name(clock.dim) for clock in file.clocks}
    lengths = {dim: size for dim, size in file.sizes if base_name(dim) in growing}
    held = {clock.dim: clock.steps.data for clock in file.clocks}
    held |= {index.name: index.data for index in file.indexes}
    needed = sum(
        lengths[dim] * _PLANNED_STEP + _COPIES * len(data)
        for dim, data in held.items()
        if lengths.get(dim, 0) > _FEW_STEPS
    )
    return replace(file, input=replace(file.input, planning=needed)) if needed else file


def check_append_fits(store: str, steps: int, files: Sequence[DatasetDescription]) -> None:
    """Refuses an append if the store's axis and those of the new files would not fit in memory."""
    needed = steps * _OPENED_TIME + sum(file.input.planning for file in files)
    check_room(f"Continuing the {count(steps, 'step')} of {store}", needed)
