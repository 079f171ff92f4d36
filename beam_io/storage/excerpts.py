"""Staging only some ranges of a remote file, for a batch of tasks that needs little of it.

A service's checksum covers only the whole file, so nothing here verifies an excerpt. Its reader
must check each range by a checksum that the range itself holds.
"""

import bisect
import collections
import contextlib
import contextvars
import io
import os
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import numpy as np
import xxhash

from beam_io.limits import LIMITS
from beam_io.storage import copies, range_reader, staging
from beam_io.storage.backend import NoRanges
from beam_io.storage.source import Source
from beam_io.text import MiB

Spans: TypeAlias = np.ndarray
"""Ranges of a file, with the start and the stop of each in a row."""
Needs = Iterable[tuple[Source, Spans | None]]
"""The bytes that each of some reads takes from a source, where None stands for all of it."""
Read = Callable[[int, int], bytes]
"""A function that gives the bytes of a file from a start to a stop."""

_THREADS, _REQUEST_BYTES, _BYTES_IN_FLIGHT = 32, 2 * MiB, 24 * MiB
_MOST_SHARE = 0.9
"""A file is staged whole if its excerpt would cost more than this share of that."""
_GAPS_PER_REQUEST = 4
"""A request costs as much as this many times `LIMITS.gap_bytes` do."""
_WEAK_VERSIONS = "W/", "modified "

_offered: contextvars.ContextVar[Mapping[Source, "Excerpt"] | None] = contextvars.ContextVar(
    "excerpts", default=None
)


class Lacking(Exception):
    """No excerpt has these bytes in a sound state, so they must come from the whole file."""


def are_possible(source: Source) -> bool:
    """Says whether a source is a large remote file whose version changes with any of its bytes.

    Ranges of two versions would each pass their own checksum, so a date does not suffice. A bucket
    holds its objects to their checksums, but a web server may not, and only all of a file can be
    held to the digest that it gives. CRC-32C is what GCS gives over HTTP.
    """
    pin = source.pin
    if (pin.size or 0) < LIMITS.excerpt_file_bytes or source.maker or source.is_store:
        return False
    if pin.checksum and pin.checksum[0] != "crc32c" and source.location.backend.is_web:
        return False
    strong = bool(pin.version) and not pin.version.startswith(_WEAK_VERSIONS)
    return strong and not source.ranged and range_reader.has_ranges(source)


class Excerpt:
    """Some ranges of a source, with neighbours joined, which are kept one after another."""

    def __init__(self, source: Source, spans: Spans) -> None:
        self.source, self._key = source, uuid.uuid4().hex
        spans = spans[spans[:, 0].argsort()]
        starts, stops = spans[:, 0], np.maximum.accumulate(spans[:, 1])
        apart = starts[1:] - stops[:-1] > LIMITS.gap_bytes
        self._starts: list[int] = starts[np.r_[True, apart]].tolist()
        self._stops: list[int] = stops[np.r_[apart, True]].tolist()
        self._places: list[int] = [0, *np.subtract(self._stops, self._starts).cumsum().tolist()]
        self._is_refused = False

    @property
    def size(self) -> int:
        return self._places[-1]

    @property
    def is_worthwhile(self) -> bool:
        """Whether it costs clearly less than all of the file, which is read in few requests."""
        requests = len(self._starts) * _GAPS_PER_REQUEST * LIMITS.gap_bytes
        return self.size + requests < _MOST_SHARE * (self.source.pin.size or 0)

    def place_of(self, start: int, stop: int) -> int:
        """Returns where in the excerpt a range of the file begins."""
        run = bisect.bisect_right(self._starts, start) - 1
        if run < 0 or stop > self._stops[run]:
            raise Lacking
        return self._places[run] + start - self._starts[run]

    def fetch(self, write: Callable[[bytes, int], object]) -> None:
        """Fetches the ranges concurrently, and calls `write` with each answer and its place."""
        source, lock = self.source, threading.Lock()
        requests = [
            (at, min(at + _REQUEST_BYTES, stop))
            for start, stop in zip(self._starts, self._stops, strict=True)
            for at in range(start, stop, _REQUEST_BYTES)
        ]

        def one(span: tuple[int, int]) -> None:
            data = copies.read_range(source.location, source.pin, *span)
            with lock:
                write(data, self.place_of(*span))

        threads = min(_THREADS, _BYTES_IN_FLIGHT // max(stop - start for start, stop in requests))
        # Each batch counts as one towards that limit.
        with ThreadPoolExecutor(1 if source.origin.max_concurrency else threads) as pool:
            collections.deque(pool.map(one, requests), maxlen=0)

    @contextlib.contextmanager
    def staged(self) -> Iterator[Read]:
        """Gives a function that reads from the excerpt, which is fetched on first use.

        It raises `Lacking` if this machine has all of the file, or if the server sends no ranges.
        """
        if self._is_refused or copies.is_staged(self.source):
            raise Lacking
        area = staging.area(self.source.staging)
        with (
            area.hold(self._key, self.source.name, self._produce) as copy,
            open(copy.path, "rb", buffering=0) as file,
        ):
            yield lambda at, stop: os.pread(file.fileno(), stop - at, self.place_of(at, stop))

    def _produce(self, copy: staging.NewCopy) -> None:
        copy.expect(self.size)
        try:
            self.fetch(copy.write)
        except NoRanges:
            self._is_refused = True
            raise Lacking from None

    def discard(self) -> None:
        for name in (self._key, f"{self._key}.sum"):
            staging.area(self.source.staging).discard(name)


def plan(needs: Needs) -> dict[Source, Excerpt]:
    """Returns an excerpt for each source of which the reads together need only a part."""
    parts, whole = collections.defaultdict(list), set()
    for source, spans in needs:
        if spans is None:
            whole.add(source)
        elif len(spans):
            parts[source].append(spans)
    found = (Excerpt(source, np.concatenate(parts[source])) for source in parts.keys() - whole)
    return {excerpt.source: excerpt for excerpt in found if excerpt.is_worthwhile}


@contextlib.contextmanager
def planned(needs: Needs) -> Iterator[Mapping[Source, Excerpt]]:
    """Gives the `plan` for some reads, and in the end removes whatever was staged of it."""
    found = plan(needs)
    try:
        yield found
    finally:
        for excerpt in found.values():
            excerpt.discard()


@contextlib.contextmanager
def offering(excerpts: Mapping[Source, Excerpt]) -> Iterator[None]:
    """Lets `opened` find these excerpts on this thread."""
    token = _offered.set(excerpts)
    try:
        yield
    finally:
        _offered.reset(token)


def opened(source: Source) -> contextlib.AbstractContextManager[Read]:
    """Stages the excerpt that is on offer for a source, or raises `Lacking`."""
    if (excerpt := (_offered.get() or {}).get(source)) is None:
        raise Lacking
    return excerpt.staged()


def reads_alike(source: Source, seen: Iterable[range_reader.Seen]) -> bool:
    """Fetches bytes that have no checksum once more, and says whether they have these digests.

    It always makes a request, so it raises `NoRanges` for a server that sends none.
    """
    ranges = [own for own in seen if own[:2] != (0, source.pin.size)]
    excerpt = Excerpt(source, np.array([own[:2] for own in ranges] or [(0, 1)]))
    again = io.BytesIO()
    excerpt.fetch(lambda data, at: (again.seek(at), again.write(data)))
    view = again.getbuffer()
    return all(
        xxhash.xxh3_64_hexdigest(view[excerpt.place_of(start, stop) :][: stop - start]) == expected
        for start, stop, expected in ranges
    )
