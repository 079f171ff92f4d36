"""`CombineDatasets`, which runs the writers' graph but emits one dataset in place of a store."""

from collections.abc import Iterable, Sequence

import apache_beam as beam
import xarray as xr

from beam_io.netcdf.combiner import DatasetCombiner
from beam_io.netcdf.compute.combining import Combining
from beam_io.netcdf.options import Gaps, Missing, Overlap
from beam_io.text import optional_size
from beam_io.transforms import graph


@beam.typehints.with_input_types(graph.Keyed)
@beam.typehints.with_output_types(tuple[str, xr.Dataset])
class CombineDatasets(beam.PTransform):
    """Turns all `(key, Dataset)` into one lazy `(key, Dataset)`, by the rules of `WriteToZarr`.

    An `Apply` after it gives what xarray would on the whole archive. Each task of the writer gets
    only the files and the part of the computation that it needs.

        datasets | CombineDatasets() | Apply(lambda ds: ds.rolling(time=5).mean())

    Args:
        concat_dim, overlap, gaps, missing, accept: As in `WriteToZarr`.
        max_memory: The budget of one worker process, which loaded values must fit.

    Raises:
        SchemaConflict: The datasets cannot become one.
        TooLarge: The datasets hold more loaded values than one element can.
    """

    def __init__(
        self,
        concat_dim: str | Sequence[str] | None = None,
        *,
        overlap: Overlap = "error",
        gaps: Gaps = "warn",
        missing: Missing = "error",
        accept: Iterable[str] = (),
        max_memory: int | str | None = None,
    ) -> None:
        super().__init__()
        self._operation = Combining(
            DatasetCombiner.of(
                concat_dim, overlap=overlap, gaps=gaps, missing=missing, accept=accept
            ),
            optional_size(max_memory, "max_memory"),
        )

    def display_data(self) -> dict[str, str]:
        return graph.display_data(self._operation)

    def expand(self, datasets: beam.PCollection) -> beam.PCollection:
        return graph.run(datasets, self._operation).elements
