"""Rechunk."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsSingleton

from beam_io.formats.netcdf.format import NetCDFFormat
from beam_io.planning.chunking import ChunkOption
from beam_io.transforms.bales import Bale, shared, unbaled
from beam_io.transforms.common import step, tagged
from beam_io.transforms.survey import survey
from beam_io.writing.rechunk import Regrid


class Rechunk(beam.PTransform):
    """Turns `(key, Dataset)` into `(offsets, Dataset)` on a regular grid, with values loaded.

    `offsets` maps each dimension that is cut or concatenated to where the piece starts. The
    datasets are combined by the rules of `WriteToZarr`, which needs no Rechunk before it.

        datasets | Rechunk({"time": -1, "lat": 10, "lon": 10}) | beam.MapTuple(fit_trend)
    """

    def __init__(
        self,
        chunks: ChunkOption = None,
        concat_dim: str | Sequence[str] | None = None,
        *,
        overlap: str = "error",
        gaps: str = "warn",
        missing: str = "error",
    ) -> None:
        super().__init__()
        self._format = NetCDFFormat.of(
            concat_dim, chunks, overlap=overlap, gaps=gaps, missing=missing
        )

    def expand(self, elements: Any) -> Any:
        found = survey(elements, self._format, partial(_begin, self._format))
        planned = found.drafted | "Plan" >> beam.FlatMap(
            _plan, self._format, AsSingleton(found.answers)
        ).with_outputs("pieces", main="regrid")
        groups = found.grouped_pieces(self._format, planned.regrid, planned.pieces)
        return groups | "Assemble" >> beam.FlatMap(_assemble, AsSingleton(planned.regrid))


def _begin(format: NetCDFFormat, pool: Any) -> tuple[Any, Any]:
    draft = format.draft(pool, None)
    return draft, draft.questions


@step
def _plan(drafted: Any, format: Any, answers: Any) -> Iterator[Any]:
    draft = drafted.only()
    schema, constants = format.schema(draft, answers.pool().items)
    yield Bale.of([regrid := Regrid.of(schema, draft.questions)])
    for piece in constants:
        yield from (tagged("pieces", assigned) for assigned in regrid.assign(piece))


@step
def _assemble(group: Any, regrid: Any) -> Iterator[Any]:
    yield shared(regrid).assemble(group[0], unbaled(group[1]))
