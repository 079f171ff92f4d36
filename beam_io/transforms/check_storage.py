"""`CheckStorage`, and `PinSources`, which runs the same checks as each opener's first step."""

import itertools
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import apache_beam as beam

from beam_io import events
from beam_io.errors import InvalidArgument
from beam_io.storage import bad_files, checks
from beam_io.storage.access import Access
from beam_io.storage.bad_files import BadFile
from beam_io.storage.checks import Mount
from beam_io.storage.faults import Fault
from beam_io.storage.location import Location
from beam_io.storage.members import Found
from beam_io.storage.source import Source
from beam_io.storage.unpacking import Unpacking
from beam_io.stores.opening import pin_stores
from beam_io.text import MiB
from beam_io.transforms.side_channel import Channel
from beam_io.transforms.steps import (
    Batch,
    Group,
    Grouped,
    Send,
    Sent,
    Step,
    all_items,
    capped,
    items,
    start,
)

Place = str | os.PathLike[str]
Pinned = list[tuple[object, Source]]
"""Elements, each with its source."""

_CHECKED_AT_ONCE = 1024
_OPENED_AT_ONCE = 128
_OPENED_BYTES = 64 * MiB


_Element = beam.typehints.TypeVariable("Element")


@beam.typehints.with_input_types(_Element)
@beam.typehints.with_output_types(_Element)
class CheckStorage(beam.PTransform):
    """Passes URLs on, keyed or bare, once every one of them and the target have been checked.

    The openers and writers run these checks themselves. This is for other people's pipelines.

        p | beam.Create(pattern.items()) | CheckStorage(target="gs://bucket/out.zarr") | ...

    Args:
        target: A place that every worker must be able to write, read back and delete from.
        max_concurrency: The most requests to the origin at one time, over the whole job.
        storage_options: For the sources' fsspec filesystem, and for a target in a bucket.

    Raises:
        StorageCheckFailed: It names every bad source, or says what is wrong with the target.
    """

    def __init__(
        self,
        target: Place | None = None,
        *,
        max_concurrency: int | None = None,
        storage_options: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__()
        self._access = Access.of(max_concurrency=max_concurrency, storage_options=storage_options)
        self._target = None if target is None else Location.of(target)

    def display_data(self) -> dict[str, str]:
        return {"target": self._target.name} if self._target else {}

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        target, mount = self._target, None
        if target is not None:
            if target.accepts_options_for(None, options := self._access.storage_options):
                target = Location.of(target.url, options)
            checks.check_writable(target, "target")
            mount = Mount.at(target)
        checked = elements | "Check" >> PinSources(self._access, False, target, mount)
        return checked | "Unwrap" >> Step(lambda pinned: (element for element, _ in pinned))


class PinSources(beam.PTransform):
    """Pins each element's source, and emits lists of `(element, source)` if none failed its check.

    With `unpacking`, an element may give several sources. With `channel`, a file that failed and
    does not stop the job at once is emitted too, as a `BadFile`.
    """

    def __init__(
        self,
        access: Access,
        stages: bool,
        target: Location | None = None,
        mount: Mount | None = None,
        unpacking: Unpacking | None = None,
        channel: Channel | None = None,
    ) -> None:
        super().__init__()
        self._arguments = access, stages, target, mount, unpacking, channel
        self._cap, self._unpacking, self._channel = access.max_concurrency, unpacking, channel

    def expand(self, elements: beam.PCollection) -> beam.PCollection:
        begin = start(elements.pipeline)
        batch = Step(_batch, self._cap, self._unpacking, outputs=("urls",))
        batches = (elements | "Batch" >> batch).urls
        if self._cap:
            batches = batches | "Cap" >> Group()
        pinned = batches | "Pin" >> Step(_pin, *self._arguments)
        passed = begin | "Report" >> Step(_report, self._channel, pinned)
        return passed | "Spread" >> Group() | "Release" >> Step(items)


def split_element(element: object) -> tuple[object, object]:
    """The element's key and its URL or file. A bare URL is its own key."""
    if isinstance(element, tuple | list):
        if len(element) != 2:
            raise InvalidArgument(f"Expected a URL or (key, URL), but got {len(element)} items.")
        return element[0], element[1]
    return element, element


def _batch(element: object, cap: int | None, unpacking: Unpacking | None) -> Iterator[Send]:
    if unpacking is not None and unpacking.check_name is not None:
        unpacking.check_early(split_element(element)[1])
    yield Send("urls", element, cap and capped(Location.of(split_element(element)[1]).name, cap))


def _pin(
    batch: Batch | Grouped,
    access: Access,
    stages: bool,
    target: Location | None,
    mount: Mount | None,
    unpacking: Unpacking | None,
    channel: Channel | None,
) -> Iterator[Send]:
    """Checks a batch of URLs, and sends the pinned sources as "good" and the others as "bad"."""
    if target is not None:
        if mount is not None:
            mount.check(target)
        checks.check_writable(target, "target")
    remaining = items(batch)
    while some := list(itertools.islice(remaining, _CHECKED_AT_ONCE)):
        wheres = [split_element(element)[1] for element in some]
        found = pin_stores(access.pin(wheres, stages=False))
        each = unpacking.sources(wheres, found) if unpacking else [[own] for own in found]
        good, bad = paired(some, found, each, channel)
        if stages:
            access.check_room([source for _, source in good])
        events.advance("Checking", len(some))
        yield from (Send("bad", own, light=True) for own in bad)
        for group in _groups(good):
            cap = group[0][1].origin.max_concurrency
            yield Send("good", group, capped(group[0][1].name, cap) if cap else uuid.uuid4().hex)


def paired(
    elements: Sequence[object],
    named: Sequence[Found],
    each: Sequence[list[Found]],
    channel: Channel | None,
) -> tuple[Pinned, list[BadFile]]:
    """Pairs each element with the sources that it gave, and sets the bad files apart.

    They all keep its key. Where that is just its URL, a member or a sample has its own name.
    """
    good: Pinned = []
    bad: list[BadFile] = []
    for element, whole, found in zip(elements, named, each, strict=True):
        key, where = split_element(element)
        is_url = key is where or (isinstance(key, str) and key == where)
        for own in found:
            keyed = own.name if is_url and own is not whole else element
            if isinstance(own, Fault):
                own = BadFile.of(own, Location.of(where), own.name)
            if isinstance(own, BadFile):
                bad.append(labelled(own, keyed, channel))
            else:
                good.append((keyed, own))
    events.expect("Opening", max(len(good) + len(bad) - len(elements), 0))
    return good, bad


def labelled(bad: BadFile, element: object, channel: Channel | None) -> BadFile:
    """Adds the key of a bad file's element, and its opener's allowance."""
    if channel is None:
        return bad
    return replace(bad, allowance=channel.allowance, key=split_element(element)[0])


def _groups(pinned: Pinned) -> Iterator[Pinned]:
    """Cuts the sources into the groups that an opener gets, so that it fetches small files
    at once."""
    most = min(max(len(pinned) // 8, 1), _OPENED_AT_ONCE)
    group: Pinned = []
    size = 0
    for pair in pinned:
        group.append(pair)
        size += pair[1].pin.size or 0
        if len(group) >= most or size >= _OPENED_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _report(_: bytes, channel: Channel | None, pinned: list[Sent]) -> Iterator[Batch]:
    """Raises for all the bad files at once, or else passes them on with the pinned sources.

    It also does the work of `Share`, so what goes on comes from the try that was judged.
    """
    bad = list(all_items(batch for to, batch in pinned if to == "bad"))
    if channel is not None:
        channel.check(bad)
    elif bad:
        raise bad_files.refusal(bad)
    return (batch for _, batch in pinned)
