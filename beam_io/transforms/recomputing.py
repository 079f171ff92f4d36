"""Keeps a step from leaving an input out unreported, on a runner that computes results again.

A step that sets a bad file aside, or fails one of many stores, says so on a second output. Spark
can run the step anew for each output that is read, so an error that strikes only one try could
take an element from the first output and leave nothing on the second. On such a runner one try's
reports therefore stand for all, and a try that leaves out anything else raises.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import apache_beam as beam

from beam_io.engine.failures import Cause
from beam_io.errors import JobFailed
from beam_io.storage.bad_files import BadFile
from beam_io.transforms.steps import Batch, Send, Step, items, start

Function = Callable[..., Iterable[object]]
_RUNNERS = ("SparkRunner", "PortableRunner")
"""The second may be a job service of Spark's."""


@dataclass(frozen=True)
class LeftOut:
    """Stands among a step's results for a file or a store that this try has left out."""

    name: str
    cause: str

    @classmethod
    def of(cls, item: object, key: Any) -> "LeftOut | None":
        """Returns what an item of a batch with that key reports as left out, if anything."""
        if isinstance(item, BadFile):
            return cls(item.id, item.cause)
        return cls(key[0], item.message) if isinstance(item, Cause) else None

    def error(self) -> JobFailed:
        return JobFailed(
            "The runner has computed a step twice, and an error struck only one of the tries:\n"
            f'{self.cause}\nRun the job again with if_exists="resume", or as it was if it appends '
            "or updates."
        )


def marking(function: Function, elements: beam.PCollection) -> Function:
    """Returns the function for a step on `elements` whose outputs will go through `agreed`."""
    return _Marking(function) if _recomputes(elements) else function


def agreed(
    results: beam.PCollection, reports: beam.PCollection, label: str
) -> tuple[beam.PCollection, beam.PCollection]:
    """Returns a step's results and reports, such that the reports cover all that is left out."""
    if not _recomputes(results):
        return results, reports
    return results | f"{label}Once" >> _Agree(reports)


def _recomputes(elements: beam.PCollection) -> bool:
    return type(elements.pipeline.runner).__name__ in _RUNNERS


@dataclass(frozen=True)
class _Marking:
    function: Function

    def __call__(self, *args: Any) -> Iterator[object]:
        for output in self.function(*args):
            yield output
            if isinstance(output, Send) and (mark := LeftOut.of(output.item, output.key)):
                yield mark


class _Agree(beam.PTransform):
    def __init__(self, reports: beam.PCollection) -> None:
        super().__init__()
        self._reports = reports

    def expand(self, results: beam.PCollection) -> tuple[beam.PCollection, beam.PCollection]:
        # A runner collects a side input only once, as for `Share`.
        reports = start(results.pipeline) | "Collect" >> Step(_each, self._reports)
        return results | "Compare" >> Step(_Compare(), reports), reports


def _each(_: bytes, batches: list[Batch]) -> list[Batch]:
    return batches


class _Compare:
    """Passes results on, and raises for what is left out of them but not in the reports."""

    def __init__(self) -> None:
        self._reported: set[str] | None = None

    def __call__(self, result: object, reports: list[Batch]) -> Iterator[object]:
        if not isinstance(result, LeftOut):
            yield result
            return
        if self._reported is None:
            marks = (LeftOut.of(item, batch[0]) for batch in reports for item in items(batch))
            self._reported = {mark.name for mark in marks if mark}
        if result.name not in self._reported:
            raise result.error()
