"""Passes on whole those of a job's many stores that have no times, such as one of orography."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import xarray as xr

from beam_io.engine.combiner import Schema
from beam_io.engine.inputs import Offsets
from beam_io.engine.job import Assignment, Job
from beam_io.engine.layout import Piece
from beam_io.netcdf.combine.pieces import DatasetPlacement
from beam_io.netcdf.compute.assembling import own_attrs
from beam_io.netcdf.method import with_method
from beam_io.netcdf.reduce.request import Request


def is_static(schema: Schema[DatasetPlacement], request: Request) -> bool:
    """Whether the request is for times, and the files neither have any nor follow each other."""
    placement = schema.placement
    if request.dim not in (None, "time") or any(
        "time" in name.lower() for name in (*placement.sizes, *placement.coordinates)
    ):
        return False
    return not any(
        v.axes
        or v.coding.kind == "time"
        or " since " in str(own_attrs(schema.layout, v).get("units"))
        for v in placement.variables.values()
        if v.dims
    )


@dataclass(frozen=True)
class StaticJob(Job):
    """Runs the job of `CombineDatasets` in the third pass, from which `Reduce` emits."""

    combining: Job
    request: Request

    def assign(self, piece: Piece) -> Iterator[Assignment]:
        parts = self.combining.assign(piece)
        return (part._replace(task=part.task._replace(stage=3)) for part in parts)

    def run(self, batch: Iterable[Assignment]) -> Iterator[tuple[Offsets, xr.Dataset]]:
        combined: Iterator[Any] = self.combining.run(batch)
        options: dict[str, Any] = self.request.options()
        return ((Offsets(()), with_method(own, **options)) for _, own in combined)
