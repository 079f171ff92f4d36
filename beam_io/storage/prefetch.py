"""Overlapping transfers with the work that uses them."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from beam_io.storage import copies, excerpts, range_reader, staging
from beam_io.storage.source import Source
from beam_io.text import MiB

T = TypeVar("T")
R = TypeVar("R")
Using = Callable[[Sequence[Source]], contextlib.AbstractContextManager[None]]
"""A context manager that surrounds one use of some sources, and first waits for their copies."""

THREADS = 32
AHEAD_BYTES = 48 * MiB


def ahead(
    work: Callable[[T], R], items: Iterable[T], size: Callable[[T], int], most: int = AHEAD_BYTES
) -> Iterator[R]:
    """Maps in threads, at least one item and about `most` bytes ahead of the consumer."""
    pending: collections.deque[tuple[Future[R], int]] = collections.deque()
    pool = ThreadPoolExecutor(THREADS, thread_name_prefix="beam-io")
    held = 0
    try:
        for item in items:
            cost = size(item)
            while len(pending) > 1 and (held + cost > most or len(pending) >= 4 * THREADS):
                future, done = pending.popleft()
                held -= done
                yield future.result()
            pending.append((pool.submit(work, item), cost))
            held += cost
        while pending:
            yield pending.popleft()[0].result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def may_run_ahead(source: Source) -> bool:
    """Says whether a source can be fetched early.

    That must neither exceed max_concurrency nor evict copies that are waiting to be read.
    """
    if not source.remote or source.origin.max_concurrency or source.pin.size is None:
        return False
    return staging.area(source.staging).capacity() > 8 * max(source.pin.size, AHEAD_BYTES)


@contextlib.contextmanager
def staging_ahead(sources: Iterable[Source], needs: excerpts.Needs = ()) -> Iterator[Using]:
    """Stages sources in the background, in the order given.

    `sources` names each once for every use, so that its memory can be freed after the last.
    Where `needs` shows that all uses together take little of one, only an excerpt is staged.
    """
    uses = collections.Counter(own for own in sources if own.remote and not own.is_store)
    unique = [source for source in uses if not range_reader.stays_remote(source)]
    largest = max(unique, key=lambda source: source.pin.size or 0, default=None)
    waiting = set(unique) if largest is not None and may_run_ahead(largest) else set()

    def stage(source: Source) -> Source:
        staged = parts[source].staged() if source in parts else copies.staged(source)
        with contextlib.suppress(excerpts.Lacking), staged:
            pass
        return source

    def size(source: Source) -> int:
        return parts[source].size if source in parts else source.pin.size or 0

    arrivals = ahead(stage, unique, size)

    @contextlib.contextmanager
    def using(needed: Sequence[Source]) -> Iterator[None]:
        while not waiting.isdisjoint(needed):
            waiting.remove(next(arrivals))
        with excerpts.offering(parts):
            yield
        for source in filter(uses.get, needed):
            uses[source] -= 1
            if not uses[source]:
                copies.page_out(source)
                if source in parts:
                    parts[source].discard()

    with excerpts.planned(needs) as parts, contextlib.closing(arrivals):  # type: ignore[type-var]
        yield using
