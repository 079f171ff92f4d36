"""Combines datasets by the writers' rules, and gives one lazy dataset in place of a store."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import xarray as xr

from beam_io.engine import grid
from beam_io.engine.budget import check_room
from beam_io.engine.combiner import Schema
from beam_io.engine.exchange import Exchange
from beam_io.engine.inputs import Input
from beam_io.engine.job import Assignment, Begun, Finish, Job
from beam_io.engine.layout import ArrayGroup, Layout, Piece
from beam_io.engine.lazy_arrays import Joined
from beam_io.engine.plan import Plan, Task
from beam_io.engine.routes.route import check_covered
from beam_io.errors import TooLarge
from beam_io.limits import LIMITS
from beam_io.netcdf.combine.pieces import DatasetPlacement, StoreVariable
from beam_io.netcdf.combiner import DatasetCombiner
from beam_io.netcdf.inheritance.lineage import record
from beam_io.netcdf.provenance import DatasetProvenance
from beam_io.netcdf.read.lazy_variables import Derived, LazyValues
from beam_io.storage.source import Origin
from beam_io.text import format_size
from beam_io.values import digest

NAME = "the combined dataset"
"""Its key, and its name in messages and manifests. That stays the same as the archive grows."""


@dataclass(frozen=True)
class Combining:
    """The `Operation` of `CombineDatasets`, which sends all pieces to one worker, unread."""

    combiner: DatasetCombiner
    max_memory: int | None = None
    exchange = Exchange()
    target = None

    def check(self) -> None:
        """It uses no storage of its own."""

    def prepare(
        self, begun: Begun, schema: Schema[DatasetPlacement]
    ) -> tuple[Job, Iterable[Assignment], Finish]:
        layout = schema.layout
        carried = sum(source.carried for source in layout.inputs)
        if carried > LIMITS.element_bytes:
            raise TooLarge(
                f"The combined dataset would hold {format_size(carried)} of loaded values, and "
                f"Beam moves at most {format_size(LIMITS.element_bytes)}.\nOpen the files staged, "
                "and compute with Apply after CombineDatasets."
            )
        check_room(f"Combining {format_size(carried)} of loaded values", 3 * carried)
        for note in layout.notes:
            note.log()
        inputs, layout = layout.inputs, replace(layout, inputs=(), extents=())
        first = inputs[0]
        how = json.loads(first.options), first.token
        known = DatasetProvenance(self._origin(inputs), {}, (), *how, layout.notes)
        files = tuple(dict.fromkeys(file for source in inputs for file in source.files))
        plan = Plan({}, 1, 0, 0, False)
        return CombineJob(schema.placement, plan, self.exchange, layout, known, files), (), _finish

    def _origin(self, inputs: Sequence[Input]) -> Origin:
        """Returns an origin whose version changes with any input, or with how they are joined."""
        each = [(s.name, s.content, s.options, s.token, s.order, s.positions) for s in inputs]
        vouched = all(source.content for source in inputs)
        return Origin(NAME, digest(*each, self.combiner.settings()) if vouched else "")


def _finish(_: object) -> tuple[()]:
    return ()


@dataclass(frozen=True)
class CombineJob(Job):
    """The job whose one task joins all pieces into a dataset."""

    placement: DatasetPlacement
    layout: Layout
    provenance: DatasetProvenance
    files: tuple[Origin, ...]

    def assign(self, piece: Piece) -> Iterator[Assignment]:
        if grid.volume(piece.region):
            yield Assignment(0, Task(piece.path, (), stage=2), piece)

    def run(self, batch: Iterable[Assignment]) -> Iterator[tuple[str, xr.Dataset]]:
        # A file that is listed twice sends the same pieces twice.
        pieces: dict[str, dict[grid.Region, Piece]] = {g.path: {} for g in self.layout.array_groups}
        for _, task, piece in batch:
            pieces[task.path] |= {piece.region: piece} if piece else {}
        groups = {group.path: group for group in self.layout.array_groups}
        variables = {
            name: _variable(placed, groups[placed.path], pieces[placed.path])
            for name, placed in self.placement.variables.items()
        }
        attrs = {
            path: {key: value for key, value in own.items() if key != "coordinates"}
            for path, own in self.layout.groups.items()
        }
        root = attrs.pop("") | {f"{path}/": own for path, own in attrs.items()}
        dataset = xr.Dataset(variables, attrs=root).set_coords(sorted(self.placement.coordinates))
        axes = max((placed.axes for placed in self.placement.variables.values()), key=len)
        dataset.encoding = {"source": NAME} | ({"unlimited_dims": {axes[-1]}} if axes else {})
        self.provenance.attach(dataset)
        outline = record(dataset)
        outline.made_from = self.files
        starts = [_first_label(dataset, dim) or self.files[0].name for dim in axes]
        outline.depends_on = {"combined_from": ", ".join(starts) or self.files[0].name}
        yield NAME, dataset


def _first_label(dataset: xr.Dataset, dim: str) -> str:
    return str(dataset.indexes[dim][0]) if dim in dataset.indexes and dataset.sizes[dim] else ""


def _variable(
    placed: StoreVariable, group: ArrayGroup, pieces: Mapping[grid.Region, Piece]
) -> xr.Variable:
    """Joins pieces into one decoded variable, which stays lazy unless they are all loaded."""
    coding, (array,) = placed.coding, group.arrays
    attrs = {key: value for key, value in array.attrs.items() if key not in coding.attrs}
    encoding = {} if coding.kind == "text" else coding.attrs | {"dtype": array.dtype}
    if "coordinates" in attrs:
        encoding["coordinates"] = attrs.pop("coordinates")
    check_covered(placed.path, grid.whole(placed.shape), list(pieces.values()))
    parts = tuple((region, pieces[region].values) for region in sorted(pieces))
    joined = Joined(placed.shape, (np.dtype(array.dtype),), parts)
    is_field = coding.kind != "text" and placed.dims != (placed.path,)
    if is_field and (joined.sources or joined.workspace):
        whole = Derived.of(joined, group.source_chunks, digest(placed.path, placed.shape))
        data = LazyValues(whole, coding, encoding).as_opened_data()
    else:
        data = coding.decode(*joined.read())
    return xr.Variable(placed.dims, data, attrs, encoding)
