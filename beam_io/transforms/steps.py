"""The two primitives that every transform here is wired from: `Step` and `Group`.

What is said about one file mostly repeats what is said about the next, and a local runner keeps
several copies of each element. So what steps send each other goes in compressed batches, in which
a file costs the shuffle tens of bytes rather than thousands.
"""

import collections
import functools
import io
import itertools
import pickle
import zlib
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import apache_beam as beam
import numcodecs
from apache_beam.pvalue import AsList, TaggedOutput
from apache_beam.transforms.window import GlobalWindows

from beam_io.engine.job import Pause
from beam_io.errors import InvalidArgument
from beam_io.storage import download_meter
from beam_io.text import MiB
from beam_io.transforms import graph_secrets, planner_memory

Batch = tuple[Hashable, bytes]
"""A key, and the pickles of items, which are compressed unless they are tiny."""
Grouped = tuple[Hashable, Iterable[bytes]]
"""A key, and the bytes of all the batches that have it."""
Sent = tuple[str, Batch]
"""A batch, after the name of the output that it is for."""

NAMESPACE = "beam_io"
_HELD_BYTES = 2 * MiB
"""A step sends its batches once it holds this many bytes of pickles."""
_HELD_REPORTS = 1024
"""It also sends them once it holds this many reports, which are not yet pickled."""
_PACKED_BYTES = 512
"""A smaller batch is not compressed, which would take long and save little."""
_LIGHT_ITEMS = 32
"""This many light items are pickled together."""


class Send(NamedTuple):
    """A step yields this to put `item` in a batch for the output `to`, under `key`.

    Anything else that it yields, but for a `Pause`, goes to the main output as it is.
    """

    to: str
    item: object
    key: Hashable = None
    share: bool = False
    """The item is a report, whose parts other reports may repeat (see planner_memory.py)."""
    light: bool = False
    """The item holds no large array, so it may wait to be pickled with others, which is faster."""


class Step(beam.PTransform):
    """`FlatMap(function, *args)`, where a PCollection among `args` arrives as a list.

    With `outputs`, the result has those and `main` as attributes. Without, all that is sent stays
    in one PCollection of `Sent`, for `Share`. `setup` runs before a worker's first element, and so
    before any step that is fused with this one.
    """

    def __init__(
        self,
        function: Callable[..., Iterable[object]],
        *args: object,
        outputs: Sequence[str] = (),
        setup: Callable[[], None] | None = None,
    ) -> None:
        super().__init__()
        self.args, self.outputs = args, outputs
        self.dofn = _StepFn(function, setup, split=bool(outputs))

    def expand(self, elements: beam.PCollection) -> Any:
        self._elements = elements
        if graph_secrets.is_for_dataflow(elements.pipeline):
            self._refuse_secrets()
        args = [AsList(arg) if isinstance(arg, beam.PCollection) else arg for arg in self.args]
        run = beam.ParDo(self.dofn, *args)
        return elements | "Run" >> (
            run.with_outputs(*self.outputs, main="main") if self.outputs else run
        )

    def to_runner_api(self, *args: Any, **options: Any) -> Any:
        if graph_secrets.is_being_submitted():
            self._refuse_secrets()
        return super().to_runner_api(*args, **options)

    def _refuse_secrets(self) -> None:
        created = graph_secrets.created_before(self._elements, Step)
        graph_secrets.refuse_secrets(self.dofn, self.args, *created)


class Share(Step):
    """On `start`'s one element, splits what a step has sent into its outputs.

    It is for a step that may decide otherwise if it runs again. Spark can run a step anew for each
    output that is read, but collects a side input only once. So all later steps see the same try.
    """

    def __init__(self, sent: beam.PCollection, *outputs: str) -> None:
        super().__init__(_split, sent, outputs=outputs)


def _split(_: bytes, sent: Iterable[Sent]) -> Iterator[TaggedOutput]:
    """Sends each batch to the output that it names."""
    return itertools.starmap(TaggedOutput, sent)


class Group(beam.PTransform):
    """Groups batches by key, with those of `others`. Nothing comes out before all have gone in."""

    def __init__(self, *others: beam.PCollection) -> None:
        super().__init__()
        self.others = others

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        if self.others:
            batches = (batches, *self.others) | beam.Flatten()
        return batches | beam.GroupByKey()


class _StepFn(beam.DoFn):
    """Runs a step's function, and gathers what it sends into batches of about `_HELD_BYTES`."""

    def __init__(
        self,
        function: Callable[..., Iterable[object]],
        setup: Callable[[], None] | None,
        split: bool,
    ) -> None:
        self._function, self._setup, self._split = function, setup, split
        self._running: Generator[object, None, None] | None = None

    def __dir__(self) -> list[str]:
        """Lists `process` alone, which shortens the start of every job.

        Beam looks for state and timers in the signature of each method that is listed, five times
        for each step and again on each worker.
        """
        return ["process"]

    def start_bundle(self) -> None:
        if self._setup is not None:
            self._setup()
            self._setup = None
        self._empty()

    def _empty(self) -> None:
        # Items are held as bytes, which keep no larger array alive.
        # Reports stay, to share their parts.
        self._pickles: dict[tuple[str, Hashable], list[bytes]] = collections.defaultdict(list)
        self._reports: dict[tuple[str, Hashable], list[object]] = collections.defaultdict(list)
        self._parts: planner_memory.Parts = {}
        self._waiting: list[Send] = []
        self._size = 0

    def process(self, element: Any, *args: Any) -> Iterator[Any]:
        outputs = self._function(element, *args)
        self._running = outputs if isinstance(outputs, Generator) else None
        for output in outputs:
            if not isinstance(output, Send):
                if not isinstance(output, Pause):
                    yield output
                continue
            if output.share:
                report = planner_memory.interned_report(output.item, self._parts)
                self._reports[output.to, output.key].append(report)
                self._size += _HELD_BYTES // _HELD_REPORTS
            else:
                self._waiting.append(output)
                if not output.light or len(self._waiting) == _LIGHT_ITEMS:
                    self._pickle_waiting()
            if self._size >= _HELD_BYTES:
                for sent in self._release():
                    yield TaggedOutput(*sent) if self._split else sent
        add("bytes_downloaded", download_meter.take("counter"))

    def finish_bundle(self) -> Iterator[Any]:
        at_end = GlobalWindows.windowed_value_at_end_of_window
        for to, batch in self._release():
            yield TaggedOutput(to, at_end(batch)) if self._split else at_end((to, batch))

    def teardown(self) -> None:
        # A later step's failure leaves this one suspended, holding what its retry would wait for.
        if self._running is not None:
            self._running.close()

    def _pickle_waiting(self) -> None:
        places: dict[tuple[str, Hashable], list[object]] = collections.defaultdict(list)
        for output in self._waiting:
            places[output.to, output.key].append(output.item)
        self._waiting = []
        for place, own in places.items():
            self._pickles[place].append(data := _pickled(own))
            self._size += len(data)

    def _release(self) -> Iterator[Sent]:
        """Compresses all that is held into one batch for each output and key, and forgets it."""
        self._pickle_waiting()
        pickles = self._pickles
        for place, reports in self._reports.items():
            pickles[place].append(_pickled(reports))
        self._empty()
        return ((to, (key, _packed(b"".join(data)))) for (to, key), data in pickles.items())


def _packed(pickles: bytes) -> bytes:
    return pickles if len(pickles) < _PACKED_BYTES else numcodecs.Zstd(1).encode(pickles)


def _unpacked(batch: bytes) -> bytes:
    return batch if batch.startswith(pickle.PROTO) else numcodecs.Zstd().decode(batch)


def _pickled(items: list[object]) -> bytes:
    return pickle.dumps(items, pickle.HIGHEST_PROTOCOL)


def items(element: Batch | Grouped) -> Iterator[Any]:
    """Fresh copies of the items in a batch, or in a group of batches."""
    for batch in [element[1]] if isinstance(element[1], bytes) else element[1]:
        stream = io.BytesIO(data := _unpacked(batch))
        while stream.tell() < len(data):
            yield from pickle.load(stream)


def all_items(batches: Iterable[Batch]) -> Iterator[Any]:
    return (item for batch in batches for item in items(batch))


def shared(batches: Iterable[Batch]) -> list[Any]:
    """The reports in the batches, with each part that many of them repeat held once."""
    return planner_memory.merged(list(items(batch)) for batch in batches)


def only(batches: Sequence[Batch]) -> Any:
    """The one item in a side input, unpickled once for all the steps in this process."""
    (batch,) = batches
    return _cached(batch)


@functools.lru_cache(maxsize=4)
def _cached(batch: Batch) -> Any:
    return next(items(batch))


def capped(name: str, max_concurrency: int | None) -> Hashable:
    """A key for the work on `name`, of which there are at most `max_concurrency`.

    Each group runs in one thread, so their number caps the requests.
    """
    return zlib.crc32(name.encode(errors="replace")) % max_concurrency if max_concurrency else name


def add(counter: str, amount: int = 1) -> None:
    """Adds to one of the counters that a runner shows for the job."""
    if amount:
        beam.metrics.Metrics.counter(NAMESPACE, counter).inc(amount)


def refuse_dask(runner: str) -> None:
    if "dask" in runner.lower():
        raise InvalidArgument(
            "Beam's DaskRunner runs only one branch of a pipeline and reports success, so the "
            "store would be incomplete. Use the DirectRunner, Dataflow, Flink or Spark."
        )


def start(pipeline: beam.Pipeline) -> beam.PCollection:
    """A PCollection of one element, for a step that runs once.

    Every graph here starts such a branch, so this is also where a runner that cannot run branches
    is refused.
    """
    refuse_dask(type(pipeline.runner).__name__)
    return pipeline | "Start" >> beam.Impulse()
