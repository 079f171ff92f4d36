"""Runs a step that was written for one store once for each of many, and keeps their fates apart.

Each batch has its store before its key. A step gets only its own store's part of each side input,
so it unpickles no other store's plan.

A step that fails for a store sends the cause to all its outputs, in place of raising it. A step
that gets a cause does nothing for that store. So each cause reaches the job's last step, by the
same way as the data that it stands for.
"""

import collections
import contextlib
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from beam_io.engine.failures import Cause, may_pass
from beam_io.engine.job import Pause
from beam_io.text import KiB
from beam_io.transforms.routing import LaterRouting, keyed_for
from beam_io.transforms.steps import Batch, Grouped, Send, all_items, items

FAILED = "failed"
"""The batches of a store's causes have this in a tuple as their key, which no other batch has."""
GATHERED = ("gathered",)
"""The key of the batches that bring a small store's blocks to its planner."""
_LANES = 64
"""The stores are planned and committed in this many groups, which a runner shares out."""
_AT_ONCE = 16
_SMALL_BYTES = 64 * KiB
"""Stores whose batches take less are planned and committed several at a time, so that their waits
for storage overlap. A larger one has the worker's memory to itself."""

ByStore = dict[str, list[Batch]]
Outputs = Generator[Any, None, None]


def failed(store: str, causes: Iterable[Cause], outputs: Sequence[str]) -> Iterator[Send]:
    return (Send(to, cause, (store, (FAILED,))) for cause in set(causes) for to in outputs)


def is_failure(key: object) -> bool:
    return key == (FAILED,)


def by_store(batches: Iterable[Any]) -> ByStore:
    """Sorts batches by their store, and gives them the keys that their steps sent them under."""
    found = collections.defaultdict(list)
    for (store, key), data in batches:
        found[store].append((key, data))
    return found


def causes_in(batches: Iterable[Batch]) -> list[Cause]:
    return list(all_items(batch for batch in batches if is_failure(batch[0])))


def guarded(store: str, outputs: Sequence[str], run: Callable[[], Iterable[Any]]) -> Outputs:
    """Yields a step's outputs for one store. An error that no retry would mend becomes a cause.

    The store is "" if the job turns out to have only one, whose error stops the job.
    """
    try:
        with contextlib.ExitStack() as stack:
            if isinstance(found := run(), Generator):
                stack.callback(found.close)
            for output in found:
                is_sent = isinstance(output, Send)
                yield output._replace(key=(store, output.key)) if is_sent else output
    except Exception as error:
        if not store or may_pass(error):
            raise
        yield from failed(store, [Cause.of(error)], outputs)


def to_lane(batch: Any) -> Iterator[Send]:
    """Sends a batch on to the lane of its store."""
    (store, _), _ = batch
    yield Send("lanes", batch, zlib.crc32(store.encode()) % _LANES, light=True)


def capped_lane(group: Grouped, cap: int) -> Iterator[Send]:
    """Sends a group to one of `cap` lanes, so that all stores together keep to a source's cap."""
    key, batches = group
    yield Send("lanes", (key, list(batches)), zlib.crc32(ascii(key).encode()) % cap)


class EachStore:
    """A step whose element is one store's batch, or one of its groups.

    Of its arguments, those at `sides` are side inputs, and any with `for_store` stands for what
    that returns. The last `watched` are side inputs in which it only looks for causes.
    """

    def __init__(
        self,
        function: Callable[..., Iterable[object]],
        outputs: Sequence[str],
        sides: Sequence[int],
        watched: int = 0,
    ) -> None:
        self._function, self._outputs = function, outputs
        self._sides, self._watched = sides, watched
        self._sorted: dict[int, tuple[object, ByStore]] = {}

    def __call__(self, element: Any, *args: Any) -> Iterator[object]:
        (store, key), data = element
        element = key, data
        if is_failure(key):
            yield from failed(store, items(element), self._outputs)
        elif causes := self._causes(own := self._of_store(store, args)):
            yield from failed(store, [min(causes)], self._outputs)
        else:
            for output in self._run(store, element, own):
                is_element = store and not isinstance(output, Send)
                yield keyed_for(store, output) if is_element else output

    def _of_store(self, store: str, args: Sequence[Any]) -> list[Any]:
        """Returns the arguments, with each side input cut down to the store's batches."""
        own = list(args)
        for at in self._sides:
            # A runner gives the same list to each element of a bundle.
            if at not in self._sorted or self._sorted[at][0] is not args[at]:
                self._sorted[at] = args[at], by_store(args[at])
            own[at] = self._sorted[at][1].get(store, [])
        return own

    def _causes(self, args: Sequence[Any]) -> list[Cause]:
        return causes_in(batch for at in self._sides for batch in args[at])

    def _run(self, store: str, element: object, args: Sequence[Any]) -> Outputs:
        def run() -> Iterable[object]:
            given = args[: len(args) - self._watched]
            return self._function(element, *(_for_store(arg, store) for arg in given))

        return guarded(store, self._outputs, run)


def _for_store(argument: Any, store: str) -> object:
    return argument.for_store(store) if store and hasattr(argument, "for_store") else argument


class EachInLane(EachStore):
    """A step that runs just once for each store. Its element is a lane, with a batch for each.

    A store's `GATHERED` batches are a further argument. Its step then computes rather than waits.
    """

    def __init__(self, *args: Any, waits: bool) -> None:
        super().__init__(*args)
        self._waits = waits

    def __call__(self, element: Any, *args: Any) -> Iterator[object]:
        small, computing = [], []
        for store, batches in by_store(items(element)).items():
            own = self._of_store(store, args)
            size = sum(
                len(b[1]) for each in (batches, *(own[at] for at in self._sides)) for b in each
            )
            if causes := causes_in(batches) + self._causes(own):
                yield from failed(store, causes, self._outputs)
            elif gathered := [batch for batch in batches if batch[0] == GATHERED]:
                (draft,) = (batch for batch in batches if batch[0] != GATHERED)
                run = self._run(store, draft, [*own, gathered])
                if size < _SMALL_BYTES:
                    computing.append(run)
                else:
                    yield from run
            elif store and self._waits and size < _SMALL_BYTES:
                small.append(self._run(store, batches[0], own))
            else:
                yield from self._run(store, batches[0], own)
        for start in range(0, len(computing), _AT_ONCE):
            yield from _in_turns(computing[start : start + _AT_ONCE])
        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            for outputs in pool.map(list, small) if small[1:] else small:
                yield from outputs
        finally:
            pool.shutdown(cancel_futures=True)


def _in_turns(runs: Sequence[Outputs]) -> Iterator[object]:
    """Takes each store's step to its next `Pause`, round after round.

    The code of a phase then stays in the processor's cache, which reading values would empty.
    """
    with contextlib.ExitStack() as stack:
        waiting = collections.deque(stack.enter_context(contextlib.closing(run)) for run in runs)
        while waiting:
            for output in (run := waiting.popleft()):
                if isinstance(output, Pause):
                    waiting.append(run)
                    break
                yield output


class Isolated:
    """A step from `(key, data)` to the same, whose error fails only the element's store."""

    def __init__(self, function: Callable[..., Iterable[object]], later: LaterRouting) -> None:
        self._function, self._later = function, later

    def __call__(self, element: tuple[object, object], *args: Any) -> Iterator[object]:
        try:
            yield from self._function(element, *args)
        except Exception as error:
            if (router := self._later.router) is None or may_pass(error):
                raise
            yield from failed(router.route(*element)[0], [Cause.of(error)], [FAILED])
