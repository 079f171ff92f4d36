"""Combines datasets by the writers' rules, and gives one lazy dataset in place of a store."""

import collections
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import xarray as xr

from beam_io.engine import grid
from beam_io.engine.budget import check_room
from beam_io.engine.combiner import Schema
from beam_io.engine.exchange import Exchange
from beam_io.engine.inputs import Input
from beam_io.engine.job import Assignment, Begun, Finish, Job
from beam_io.engine.layout import Layout, Piece
from beam_io.engine.lazy_arrays import Buffers
from beam_io.engine.plan import Plan, Task
from beam_io.errors import TooLarge
from beam_io.limits import LIMITS
from beam_io.netcdf.combine.pieces import DatasetPlacement, StoreVariable
from beam_io.netcdf.combiner import DatasetCombiner
from beam_io.netcdf.compute.assembling import array_group, as_opened, global_attrs, joined_variable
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

    def for_store(self, store: str) -> Self:
        return self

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
        method = json.loads(inputs[0].options) | {"token": inputs[0].token}
        files = tuple(dict.fromkeys(file for source in inputs for file in source.files))
        job = schema.placement, Plan({}, 1, 0, 0, False), self.exchange
        return CombineJob(*job, layout, self._origin(inputs), method, files), (), _finish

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
    origin: Origin
    method: Mapping[str, Any]
    """The options and the function that made the inputs, which the manifest records."""
    files: tuple[Origin, ...]

    def assign(self, piece: Piece) -> Iterator[Assignment]:
        if grid.volume(piece.region):
            yield Assignment(0, Task(piece.path, (), stage=2), piece)

    def run(self, batch: Iterable[Assignment]) -> Iterator[tuple[str, xr.Dataset]]:
        # A file that is listed twice sends the same pieces twice.
        pieces: dict[str, dict[grid.Region, Piece]] = collections.defaultdict(dict)
        for _, task, piece in batch:
            pieces[task.path] |= {piece.region: piece} if piece else {}
        placed = self.placement.variables
        variables = {name: self._variable(own, pieces[own.path]) for name, own in placed.items()}
        dataset = xr.Dataset(variables, attrs=global_attrs(self.layout.groups))
        dataset = dataset.set_coords(sorted(self.placement.coordinates))
        outline = as_opened(dataset, self.origin, self.layout.notes, self.method)
        if axes := max((own.axes for own in placed.values()), key=len):
            dataset.encoding["unlimited_dims"] = {axes[-1]}
        start = ", ".join(filter(None, (_first_label(dataset, dim) for dim in axes)))
        outline.made_from = self.files
        outline.depends_on = {"combined_from": start or self.files[0].name}
        yield NAME, dataset

    def _variable(self, placed: StoreVariable, pieces: Mapping[grid.Region, Piece]) -> xr.Variable:
        ordered, whole = [pieces[region] for region in sorted(pieces)], grid.whole(placed.shape)
        variable = joined_variable(self.layout, placed, whole, ordered, _read, lazily=True)
        if named := array_group(self.layout, placed).arrays[0].attrs.get("coordinates"):
            variable.encoding["coordinates"] = named
        return variable


def _read(piece: Piece, outs: Buffers) -> None:
    piece.values.read_into(outs)


def _first_label(dataset: xr.Dataset, dim: str) -> str:
    return str(dataset.indexes[dim][0]) if dim in dataset.indexes and dataset.sizes[dim] else ""
