"""Reads the few small variables that say how a file's steps relate to those of other files."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping

import numpy as np
import xarray as xr

from beam_io.netcdf.cf import clocks
from beam_io.netcdf.cf.coding import comparable
from beam_io.netcdf.description import Clock, Ragged, Variable, base_name
from beam_io.values import digest

Decoded = Callable[[str], np.ndarray]
"""A function that returns the decoded values of the variable of a given name."""


def find_clocks(
    variables: Mapping[str, Variable],
    sizes: Mapping[str, int],
    unlimited: Collection[str],
    decoded: Decoded,
) -> Iterator[Clock]:
    """Yields the times along each dimension that has no index, from the likeliest variable."""
    likeliest = {v.dims[0]: v for v in reversed(clocks.candidates(variables.values(), unlimited))}
    for dim, variable in likeliest.items():
        fits = sizes[dim] and (sizes[dim] <= clocks.MOST_STEPS or clocks.is_time_axis(dim))
        if fits and (clock := clocks.read_clock(variable, decoded(variable.name))):
            yield clock


def find_ragged(
    variables: Mapping[str, Variable], sizes: Mapping[str, int], decoded: Decoded
) -> Iterator[Ragged]:
    """Yields the count variables and index variables of CF's ragged arrays."""
    for name, variable in variables.items():
        if len(variable.dims) != 1 or variable.coding.kind != "number":
            continue
        (own,), group = variable.dims, name.removesuffix(base_name(name))
        if (samples := f"{group}{variable.attr('sample_dimension')}") in sizes:
            unused = bool(np.nansum(decoded(name)) != sizes[samples])
            yield Ragged(name, own, samples, counts=True, unused=unused)
        elif (instances := f"{group}{variable.attr('instance_dimension')}") in sizes:
            about = (v for _, v in sorted(variables.items()) if v.dims == (instances,))
            found = digest(*(comparable(decoded(v.name), v.coding) for v in about))
            yield Ragged(name, instances, own, counts=False, instances=found)


def find_emptied(dataset: xr.Dataset, in_file: Mapping[Hashable, int]) -> Iterator[str]:
    """Yields the dimensions that had steps in the file, and have none now.

    Arithmetic and renaming lose `in_file`, the file's sizes, but a coordinate's encoding still has
    its original shape.
    """
    for dim in (dim for dim, size in dataset.sizes.items() if not size):
        own = (v for v in dataset.variables.values() if dim in v.dims)
        if in_file.get(dim) or any(all(v.encoding.get("original_shape", (0,))) for v in own):
            yield str(dim)
