"""Makes datasets of the pieces that the writers' rules have placed, for `Rechunk` and `Reduce`."""

import bisect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from beam_io.engine import grid
from beam_io.engine.combiner import Schema
from beam_io.engine.grid import Region
from beam_io.engine.inputs import Input
from beam_io.engine.layout import ArrayGroup, Layout, Note, Piece
from beam_io.engine.lazy_arrays import InMemory, Joined
from beam_io.engine.routes.route import Reader, check_covered, views
from beam_io.errors import SchemaConflict
from beam_io.netcdf.combine.pieces import DatasetPlacement, StoreVariable
from beam_io.netcdf.inheritance.lineage import Outline, record
from beam_io.netcdf.method import with_method
from beam_io.netcdf.provenance import DatasetProvenance
from beam_io.netcdf.read.lazy_variables import Derived, LazyValues
from beam_io.storage.source import Origin
from beam_io.text import listed
from beam_io.values import JSON, digest


def coordinate(schema: Schema[DatasetPlacement], dim: str) -> np.ndarray:
    """Returns the decoded values of a dimension's coordinate over all the inputs."""
    if (placed := schema.placement.variables.get(dim)) is None or placed.dims != (dim,):
        raise SchemaConflict(f"{dim!r} has no coordinate to cut it by.\nGive it a size instead.")
    raw = np.empty(placed.shape, placed.coding.dtype)
    pieces = [piece for piece in schema.constants if piece.path == placed.path]
    for piece, outs in views(placed.path, grid.whole(placed.shape), pieces, [raw]):
        piece.values.read_into(outs)
    return placed.coding.decode(raw)


def cuts(edges: Sequence[int], span: tuple[int, int]) -> Iterator[tuple[int, tuple[int, int]]]:
    """Yields the number of each interval of `edges` that the span touches, and their overlap."""
    start, stop = span
    for i in range(bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop)):
        yield i, (max(start, edges[i]), min(stop, edges[i + 1]))


def inputs_of(
    schema: Schema[DatasetPlacement], dims: Sequence[str], edges: Sequence[int]
) -> list[list[Input]]:
    """Lists the inputs that supply each interval of `edges`, along any of these dimensions."""
    used: list[set[str]] = [set() for _ in edges[1:]]
    for placed in schema.placement.variables.values():
        for axis in (axis for axis, dim in enumerate(placed.dims) if dim in dims):
            for input_id, parts in placed.parts.items():
                for interval, _ in (c for p in parts for c in cuts(edges, placed.region(p)[axis])):
                    used[interval].add(input_id)
    inputs = schema.layout.inputs
    rank = {source.id: number for number, source in enumerate(inputs)}
    return [[inputs[number] for number in sorted(map(rank.__getitem__, ids))] for ids in used]


def joint_origin(inputs: Sequence[Input]) -> Origin:
    """Returns the origin of values from these inputs, with a name and a version made of theirs."""
    names = listed((source.name for source in inputs), 1)
    version = digest([(s.origin.version, s.origin.size, s.view, s.digest) for s in inputs])
    return Origin(names, version).depending_on([s.origin for s in inputs if not s.digest])


def array_group(layout: Layout, placed: StoreVariable) -> ArrayGroup:
    return next(group for group in layout.array_groups if group.path == placed.path)


def own_attrs(layout: Layout, placed: StoreVariable) -> dict[str, JSON]:
    """Returns a variable's attributes, but for those that xarray takes away as it decodes."""
    hidden = {*placed.coding.attrs, "coordinates"}
    return {k: v for k, v in array_group(layout, placed).arrays[0].attrs.items() if k not in hidden}


def joined_variable(
    layout: Layout,
    placed: StoreVariable,
    region: Region,
    pieces: list[Piece],
    read: Reader,
    lazily: bool,
) -> xr.Variable:
    """Joins pieces into one decoded variable.

    If `lazily`, a field stays lazy unless all its pieces are loaded already.
    """
    group, attrs = array_group(layout, placed), own_attrs(layout, placed)
    coding, shape, dtype = placed.coding, grid.shape_of(region), group.arrays[0].dtype
    encoding = {} if coding.kind == "text" else coding.attrs | {"dtype": dtype}
    is_field = coding.kind != "text" and placed.dims != (placed.path,)
    if lazily and is_field and not all(isinstance(p.values, InMemory) for p in pieces):
        check_covered(placed.path, region, pieces)
        parts = tuple((grid.relative(piece.region, region), piece.values) for piece in pieces)
        name = digest(placed.path, shape)
        whole = Derived.of(Joined(shape, (dtype,), parts), group.source_chunks, name)
        return xr.Variable(
            placed.dims, LazyValues(whole, coding, encoding).as_opened_data(), attrs, encoding
        )
    raw = np.empty(shape, dtype)
    for piece, outs in views(placed.path, region, pieces, [raw]):
        read(piece, outs)
    return xr.Variable(placed.dims, coding.decode(raw), attrs, encoding)


def global_attrs(groups: Mapping[str, Mapping[str, JSON]]) -> dict[str, Any]:
    """Returns a dataset's attributes, which hold those of its netCDF groups under their paths."""
    own = {
        path: {key: value for key, value in attrs.items() if key != "coordinates"}
        for path, attrs in groups.items()
    }
    return own.pop("") | {f"{path}/": attrs for path, attrs in own.items()}


def as_opened(
    dataset: xr.Dataset, origin: Origin | None, notes: Sequence[Note], method: Mapping[str, Any]
) -> Outline:
    """Gives a dataset the provenance and the lineage that an opener would, in place."""
    dataset.encoding = {"source": origin.name} if origin else {}
    DatasetProvenance(origin, notes=tuple(notes)).attach(dataset)
    return record(with_method(dataset, **method))
