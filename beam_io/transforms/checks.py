"""CheckStorage, and the same checks as the first step of each opener."""

import itertools
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import apache_beam as beam

from beam_io import events
from beam_io.storage import checks
from beam_io.storage.access import Access
from beam_io.storage.checks import Landmark
from beam_io.storage.faults import Fault
from beam_io.storage.location import Location
from beam_io.storage.source import Source
from beam_io.text import MiB
from beam_io.transforms.bales import Bale
from beam_io.transforms.common import lane, refuse_unsafe_runner, split_element, step, tagged

_CHECKED_AT_ONCE = 512
_OPENED_AT_ONCE = 64
_OPENED_BYTES = 64 * MiB


class CheckStorage(beam.PTransform):
    """Passes URLs on, keyed or bare, once every one of them and the target have been checked.

    The openers and writers run these checks themselves. This is for other people's pipelines.

        p | beam.Create(pattern.items()) | CheckStorage(target="gs://bucket/out.zarr") | ...
    """

    def __init__(
        self,
        target: Any = None,
        *,
        max_concurrency: int | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._access = Access.of(max_concurrency=max_concurrency, storage_options=storage_options)
        self._target = None if target is None else Location.of(target)

    def expand(self, elements: Any) -> Any:
        target, landmark = self._target, None
        if target is not None:
            # The sources' options suit the target only in a bucket, where they name an account.
            if target.kind in ("gcs", "s3") and not target.options and not _for_http(self._access):
                target = Location.of(target.url, self._access.storage_options)
            checks.check_writable(target, "target")
            landmark = Landmark.at(target)
        checked = elements | "Check" >> PinSources(self._access, False, target, landmark)
        return checked | "Unwrap" >> beam.FlatMap(lambda batch: [element for element, _ in batch])


def _for_http(access: Access) -> bool:
    return bool({"headers", "auth", "cookies", "ssl"} & access.storage_options.keys())


class PinSources(beam.PTransform):
    """Bales of `(element, source)`, released only when no source has failed its check."""

    def __init__(
        self,
        access: Access,
        stages: bool,
        target: Location | None = None,
        landmark: Landmark | None = None,
    ) -> None:
        super().__init__()
        self._arguments = access, stages, target, landmark
        self._cap = access.max_concurrency

    def expand(self, elements: Any) -> Any:
        refuse_unsafe_runner(elements.pipeline)
        if cap := self._cap:
            batches = (
                elements
                | "Lanes"
                >> beam.Map(lambda e: (lane(Location.of(split_element(e)[1]).name, cap), e))
                | "GroupLanes" >> beam.GroupByKey()
                | beam.Values()
            )
        else:
            batches = elements | beam.BatchElements(_CHECKED_AT_ONCE, _CHECKED_AT_ONCE)
        pinned = batches | "Pin" >> beam.FlatMap(_pin, *self._arguments).with_outputs(
            "bad", main="good"
        )
        bad = pinned.bad | beam.combiners.ToList() | "Report" >> beam.FlatMap(_report)
        return (
            pinned.good
            | "Spread" >> beam.GroupByKey()
            | "Release" >> beam.FlatMap(lambda group, _: group[1], beam.pvalue.AsList(bad))
        )


@step
def _pin(
    elements: Iterable[Any],
    access: Access,
    stages: bool,
    target: Location | None,
    landmark: Landmark | None,
) -> Iterator[Any]:
    if target is not None:
        if landmark is not None:
            landmark.check(target)
        checks.check_writable(target, "target")
    remaining = iter(elements)
    while batch := list(itertools.islice(remaining, _CHECKED_AT_ONCE)):
        found = access.pin([split_element(element)[1] for element in batch], stages)
        yield from (tagged("bad", fault) for fault in found if isinstance(fault, Fault))
        good = [pair for pair in zip(batch, found, strict=True) if isinstance(pair[1], Source)]
        events.emit("checked", len(batch))
        for group in _groups(good):
            cap = group[0][1].origin.max_concurrency
            yield lane(group[0][1].name, cap) if cap else uuid.uuid4().int >> 65, Bale.of(group)


def _groups(pinned: list[Any]) -> Iterator[list[Any]]:
    """Small files go to an opener together, so that it can fetch them at once."""
    most = min(max(len(pinned) // 8, 1), _OPENED_AT_ONCE)
    group: list[Any] = []
    size = 0
    for pair in pinned:
        group.append(pair)
        size += pair[1].pin.size or 0
        if len(group) >= most or size >= _OPENED_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


@step
def _report(faults: list[Fault]) -> Iterator[Any]:
    checks.raise_for(faults)
    yield True
