"""`Rechunk`, which runs the writers' graph but emits datasets in place of a store."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import apache_beam as beam
import xarray as xr

from beam_io.engine.exchange import Exchange
from beam_io.engine.inputs import Offsets
from beam_io.errors import InvalidArgument
from beam_io.netcdf.combiner import DatasetCombiner
from beam_io.netcdf.compute import periods
from beam_io.netcdf.compute.rechunking import Rechunking
from beam_io.netcdf.options import Gaps, Missing, Overlap
from beam_io.storage.location import Location
from beam_io.text import check_choice, optional_size
from beam_io.transforms import graph
from beam_io.transforms.check_storage import Place


@beam.typehints.with_input_types(graph.Keyed)
@beam.typehints.with_output_types(tuple[Offsets, xr.Dataset])
class Rechunk(beam.PTransform):
    """Turns `(key, Dataset)` into `(Offsets, Dataset)` on a regular grid, or by calendar periods.

    The datasets are combined by the rules of `WriteToZarr`, which needs no Rechunk before it. Notes
    and warnings are logged, and reach the result of a writer that follows.

        datasets | Rechunk({"time": -1, "lat": 10, "lon": 10}) | beam.MapTuple(fit_trend)
        datasets | Rechunk({"time": "MS"}) | Apply(lambda ds: ds.resample(time="MS").mean())

    Args:
        chunks: Sizes by dimension (-1 or absent for all of it), or bytes like "100MiB". The
            pieces are loaded. A pandas frequency as a size cuts at calendar periods, and such
            pieces stay lazy.
        partial: What becomes of a calendar period that lacks steps. With "error", a writer refuses
            it if a step has reduced it. "drop" leaves it out, and "keep" lets it be reduced.
        concat_dim, overlap, gaps, missing, accept: As in `WriteToZarr`.
        max_memory: The budget of one worker process. A job that would exceed it is refused.
        scratch: A place that all workers share, for values that must pass between them. Without
            it they cross the shuffle, which a local runner holds in memory.

    Raises:
        SchemaConflict: The datasets cannot become one.
        TooLarge: A piece exceeds what Beam can move, or `max_memory`.
    """

    def __init__(
        self,
        chunks: Mapping[str, int | str] | int | str | None = None,
        concat_dim: str | Sequence[str] | None = None,
        *,
        overlap: Overlap = "error",
        gaps: Gaps = "warn",
        missing: Missing = "error",
        partial: periods.Partial = "error",
        accept: Iterable[str] = (),
        max_memory: int | str | None = None,
        scratch: Place | None = None,
    ) -> None:
        super().__init__()
        check_choice(partial, periods.Partial, "partial")
        given = chunks if isinstance(chunks, Mapping) else {}
        frequencies = {dim: size for dim, size in given.items() if isinstance(size, str)}
        for dim, frequency in frequencies.items():
            periods.check_frequency(dim, frequency)
        if partial != "error" and not frequencies:
            raise InvalidArgument(
                f'{partial=} is for calendar periods. Give a frequency, like {{"time": "MS"}}.'
            )
        steps = {dim: 1 if isinstance(size, str) else size for dim, size in given.items()}
        sizes = steps if isinstance(chunks, Mapping) else chunks
        self._operation = Rechunking(
            DatasetCombiner.of(
                concat_dim, sizes, overlap=overlap, gaps=gaps, missing=missing, accept=accept
            ),
            # Lazy pieces may be read after this transform has ended, and its scratch is gone.
            Exchange(None if scratch is None or frequencies else Location.of(scratch)),
            optional_size(max_memory, "max_memory"),
            frequencies,
            partial,
        )

    def display_data(self) -> dict[str, str]:
        return graph.display_data(self._operation) | dict(self._operation.frequencies)

    def expand(self, datasets: beam.PCollection) -> beam.PCollection:
        exchange = replace(self._operation.exchange, owner=uuid.uuid4().hex).at_launch()
        return graph.run(datasets, replace(self._operation, exchange=exchange)).elements
