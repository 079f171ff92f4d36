"""`Reduce`, which runs the writers' graph but emits statistics of the archive."""

from collections.abc import Iterable, Sequence

import apache_beam as beam
import xarray as xr

from beam_io.engine.exchange import Exchange
from beam_io.engine.inputs import Offsets
from beam_io.engine.later_writers import LaterWriters
from beam_io.netcdf.combiner import DatasetCombiner
from beam_io.netcdf.compute.periods import Partial, Side
from beam_io.netcdf.options import Gaps, Missing, Overlap
from beam_io.netcdf.reduce.planning import Reducing
from beam_io.netcdf.reduce.request import How, Request
from beam_io.storage.location import Location
from beam_io.text import optional_size
from beam_io.transforms import graph, upstream
from beam_io.transforms.check_storage import Place


@beam.typehints.with_input_types(graph.Keyed)
@beam.typehints.with_output_types(tuple[Offsets, xr.Dataset])
class Reduce(beam.PTransform):
    """Turns all `(key, Dataset)` into their statistics over periods, a cycle or a whole axis.

    The result is that of xarray's `resample` or `groupby` on the whole archive, which is combined
    by the rules of `WriteToZarr`. Each value is read once, and workers exchange only their sums.
    Each period is one `(Offsets, Dataset)`. A cycle or a whole axis is one in all, which `Apply`
    takes as a further argument. Variables that lack the axis pass through.

        datasets | Reduce("MS") | WriteToZarr("monthly.zarr")
        climatology = datasets | Reduce("time.month", ["mean", "std"])

    Args:
        by: A pandas frequency such as "MS" or "6h". Or a cycle: "time.month", "time.dayofyear",
            "time.hour" or "time.season". Or the name of a dimension, such as "time".
        how: "mean", "sum", "min", "max", "std" or "count". With a list of them, the results' names
            get suffixes: `tas_mean`. Missing values are skipped.
        partial: What becomes of a period that lacks steps. "error" refuses it, "drop" leaves it
            out, and "keep" reduces the steps that it has. That includes steps that only
            missing="fill" gives. A cycle takes all steps, but its sum over those needs "keep".
        closed, label: As in `resample`.
        concat_dim, overlap, gaps, missing, accept: As in `WriteToZarr`.
        max_memory: The budget of one worker process. A job that would exceed it is refused.
        scratch: A place that all workers share, for results that are too many for the shuffle. By
            default that of the next writer in the pipeline.

    Raises:
        SchemaConflict: The datasets cannot become one, or a period lacks steps.
        TooLarge: A task exceeds `max_memory`.
    """

    def __init__(
        self,
        by: str,
        how: How | Sequence[How] = "mean",
        partial: Partial = "error",
        closed: Side = None,
        label: Side = None,
        *,
        concat_dim: str | Sequence[str] | None = None,
        overlap: Overlap = "error",
        gaps: Gaps = "warn",
        missing: Missing = "error",
        accept: Iterable[str] = (),
        max_memory: int | str | None = None,
        scratch: Place | None = None,
    ) -> None:
        super().__init__()
        self._request = Request.of(by, how, partial, closed, label)
        self._combiner = DatasetCombiner.of(
            concat_dim, overlap=overlap, gaps=gaps, missing=missing, accept=accept
        )
        self._max_memory = optional_size(max_memory, "max_memory")
        self._exchange = Exchange(None if scratch is None else Location.of(scratch))

    def default_label(self) -> str:
        return f"Reduce({self._request.options()['reduce']})"

    def display_data(self) -> dict[str, str]:
        settings = {**self._request.options(), **self._combiner.settings()}
        return {name: str(value) for name, value in settings.items() if value}

    def expand(self, datasets: beam.PCollection) -> beam.PCollection:
        writers = LaterWriters.of(datasets.pipeline, self._exchange.at_launch())
        operation = Reducing(self._combiner, self._request, self._max_memory, writers)
        results = graph.run(datasets, operation, passes=3).elements
        upstream.mark(results, writers)
        return results
