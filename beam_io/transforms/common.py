"""What all the transforms share: guards, counters, and ways to spread elements."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apache_beam as beam

from beam_io import events
from beam_io.errors import BeamIOError, InvalidArgument
from beam_io.storage import meter

NAMESPACE = "beam_io"
_LANES = 4096


def refuse_unsafe_runner(pipeline: beam.Pipeline) -> None:
    if type(pipeline.runner).__name__ == "DaskRunner":
        raise dask_refusal()


def dask_refusal() -> InvalidArgument:
    return InvalidArgument(
        "Beam's DaskRunner runs only one branch of a pipeline and reports success, so the store "
        "would be incomplete. Use the DirectRunner, Dataflow, Flink or Spark."
    )


def add(counter: str, amount: int = 1) -> None:
    if amount:
        beam.metrics.Metrics.counter(NAMESPACE, counter).inc(amount)


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """Counts a step's downloads, and tells the command line at once of a deliberate error."""
    try:
        yield
    except BeamIOError as error:
        events.emit("error", error)
        raise
    add("bytes_downloaded", meter.take("counter"))


def step(function: Callable[..., Iterable[Any]]) -> Callable[..., Iterator[Any]]:
    """A function for FlatMap, run under `reported`."""

    @functools.wraps(function, assigned=("__module__", "__name__", "__qualname__", "__doc__"))
    def wrapper(*args: Any, **kwargs: Any) -> Iterator[Any]:
        with reported():
            yield from function(*args, **kwargs)

    return wrapper


def tagged(tag: str, value: Any) -> Any:
    return beam.pvalue.TaggedOutput(tag, value)


def lane(name: str, max_concurrency: int | None) -> int:
    """A key to group by. Each group runs in one thread, so their number caps the requests."""
    return zlib.crc32(name.encode(errors="replace")) % (max_concurrency or _LANES)


def split_element(element: Any) -> tuple[Any, Any]:
    """(key, source). A bare source is its own key."""
    if isinstance(element, tuple | list):
        if len(element) != 2:
            raise InvalidArgument(f"Expected a URL or (key, URL), but got {len(element)} items.")
        return element[0], element[1]
    return element, element
