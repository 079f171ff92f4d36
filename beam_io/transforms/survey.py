"""The first half of the graph: describe every element, draft a schema, and measure what it asks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsSingleton

from beam_io.errors import InvalidArgument
from beam_io.formats.protocol import Format, Parcel
from beam_io.planning.inputs import Pool
from beam_io.storage import meter
from beam_io.storage.location import Location
from beam_io.transforms.bales import Bale, BaleByKey, Gather, shared
from beam_io.transforms.common import lane, refuse_unsafe_runner, reported, step, tagged
from beam_io.writing import spill


@dataclass(frozen=True)
class Survey:
    """PCollections. `drafted` is one bale with the draft, and `answers` is one `Gathered`."""

    drafted: Any
    answers: Any
    downloaded: Any
    parcels: Any
    """Each element is several of them. The same holds for `measured`."""
    measured: Any

    def grouped_pieces(self, format: Format, plan: Any, constants: Any) -> Any:
        """Every block as pieces, by the `questions`, `schema` and `assign` of the baled `plan`.

        Each element is a key, and bales of what was assigned to it, with the keyed `constants`.
        """
        keyed = {
            "Unasked": self.parcels
            | "Split" >> beam.FlatMap(_split, format, AsSingleton(plan), False),
            "Measured": self.measured
            | "SplitMeasured" >> beam.FlatMap(_split, format, AsSingleton(plan), True),
            "Constants": constants,
        }
        return (
            [pieces | f"Bale{name}" >> beam.ParDo(BaleByKey()) for name, pieces in keyed.items()]
            | "AllPieces" >> beam.Flatten()
            | "GroupPieces" >> beam.GroupByKey()
        )


def survey(
    elements: Any,
    format: Format,
    begin: Callable[[Pool[Any]], tuple[Any, Any]],
    check: Callable[[], None] | None = None,
    spill_to: Location | None = None,
) -> Survey:
    """`begin` gives a draft and its questions. `check` precedes a worker's first element."""
    refuse_unsafe_runner(elements.pipeline)
    described = elements | "Describe" >> beam.ParDo(
        _Describe(format, check, spill_to)
    ).with_outputs("parcels", "downloaded", main="descriptions")
    drafted = (
        described.descriptions
        | "GatherDescriptions" >> beam.CombineGlobally(Gather(format.pool))
        | "Draft" >> beam.FlatMap(_draft, begin).with_outputs("questions", main="draft")
    )
    questions = AsSingleton(drafted.questions)
    parcels = described.parcels | "BaleParcels" >> _baled()
    measured = (
        parcels
        | "Ask" >> beam.FlatMap(_ask, format, questions)
        | "GroupAsked" >> beam.GroupByKey()
        | "Measure"
        >> beam.FlatMap(_measure, format, questions).with_outputs(
            "parcels", "downloaded", main="answers"
        )
    )
    answers = measured.answers | "GatherAnswers" >> beam.CombineGlobally(Gather(Pool))
    downloaded = (described.downloaded, measured.downloaded)
    answered = measured.parcels | "BaleAnswered" >> _baled()
    return Survey(drafted.draft, answers, downloaded, parcels, answered)


def _baled() -> beam.PTransform:
    return beam.WithKeys(None) | beam.ParDo(BaleByKey()) | beam.Values()


class _Describe(beam.DoFn):
    def __init__(
        self, format: Format, check: Callable[[], None] | None, spill_to: Location | None
    ) -> None:
        self._format, self._check, self._spill_to = format, check, spill_to
        self._loaded = 0

    def start_bundle(self) -> None:
        # Fused with the opener, this comes before the worker's first download.
        with reported():
            if self._check is not None:
                self._check()
                self._check = None

    def process(self, element: Any) -> Iterator[Any]:
        with reported():
            if not isinstance(element, tuple | list) or len(element) != 2:
                raise InvalidArgument(f"Expected (key, data), but got a {type(element).__name__}.")
            for item in self._format.describe(*element):
                yield tagged("parcels", self._sent(item)) if isinstance(item, Parcel) else item
        if size := meter.take("result"):
            yield tagged("downloaded", size)

    def _sent(self, parcel: Parcel) -> Parcel:
        self._loaded += parcel.loaded
        if self._spill_to is None or self._loaded <= spill.THRESHOLD:
            return parcel
        return spill.stow_parcel(parcel, self._spill_to)


@step
def _draft(gathered: Any, begin: Callable[[Pool[Any]], tuple[Any, Any]]) -> Iterator[Any]:
    draft, questions = begin(gathered.pool())
    yield Bale.of([draft])
    yield tagged("questions", questions)


@step
def _ask(parcels: Any, format: Any, questions: Any) -> Iterator[Any]:
    for parcel in parcels if questions else ():
        if asked := tuple(b for b in spill.blocks_of(parcel) if format.asks(questions, b)):
            yield lane(parcel.input_id, parcel.max_concurrency), spill.with_blocks(parcel, asked)


@step
def _measure(group: Any, format: Any, questions: Any) -> Iterator[Any]:
    for parcel in group[1]:
        answers, measured = format.measure(
            questions, replace(parcel, blocks=spill.blocks_of(parcel))
        )
        yield answers
        yield tagged("parcels", spill.with_blocks(parcel, measured.blocks))
    if size := meter.take("result"):
        yield tagged("downloaded", size)


@step
def _split(parcels: Any, format: Any, baled_plan: Any, measured: bool) -> Iterator[Any]:
    plan = shared(baled_plan)
    for parcel in parcels:
        spill_to = [parcel.stowed.place] if parcel.stowed else []
        for block in spill.blocks_of(parcel):
            if measured or not format.asks(plan.questions, block):
                for piece in plan.schema.place(parcel.input_id, parcel.name, block):
                    yield from plan.assign(piece, *spill_to)
