"""The steps that only a job with many stores has: it finds them first, and sums them up last."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from beam_io import events
from beam_io.engine.failures import Cause, FailedStore, job_error
from beam_io.engine.inputs import Description, identify, in_order
from beam_io.engine.later_writers import Borrowed
from beam_io.errors import TargetConflict
from beam_io.storage import bad_files
from beam_io.storage.bad_files import BadFile
from beam_io.targets.catalogue import Catalogue, Outcomes
from beam_io.targets.store_names import clashes
from beam_io.text import natural
from beam_io.transforms import each_store, side_channel
from beam_io.transforms.describing import Describe, as_pair
from beam_io.transforms.routing import LaterRouting, source_of
from beam_io.transforms.stale_stores import stale_stores
from beam_io.transforms.steps import Batch, Send, all_items


@dataclass(frozen=True)
class Routed:
    """Describes each element for its own store, and reports that store with the stores it reads.

    If its fields give no path, it also reports its name.
    """

    describe: Describe
    later: LaterRouting
    is_writer: bool

    def __call__(self, element: object) -> Iterator[Send]:
        (key, data), store, describe = as_pair(element), "", self.describe
        unplaced = ""
        if (router := self.later.router) is not None:
            store, key = router.route(key, data)
            try:
                router.names.check(store)
            except TargetConflict:
                unplaced = source_of(data) or identify(key, None, "").name

        def run() -> Iterable[Send]:
            if unplaced and self.is_writer:
                return ()  # `ListStores` refuses the store once, for all its files.
            return (describe.for_store(store) if store else describe)((key, data))

        read: list[str] = []
        for sent in each_store.guarded(store, describe.outputs, run):
            if isinstance(sent.item, Description):
                read += (file.name for file in sent.item.input.files if file.is_store)
            yield sent
        yield Send("stores", (store, tuple(read), unplaced), light=True)


@dataclass(frozen=True)
class ListStores:
    """Sends a batch for each store, which holds a cause if the store is not to be written.

    It also gives each store its bad files, which `max_skipped` counts over the whole job.
    """

    catalogue: Catalogue | None
    later: LaterRouting
    openers: int
    """How many of the further side inputs hold bad files. The rest hold earlier steps' causes."""

    def __call__(
        self, _: bytes, seen: list[Batch], undescribed: list[Batch], *further: list[Batch]
    ) -> Iterator[Send]:
        reports = set(all_items(seen))
        bad, anywhere = self._bad_by_store(undescribed, further[: self.openers])
        causes: dict[str, list[Cause]] = {
            store: [] for store in (*(own[0] for own in reports), *bad)
        }
        earlier = (batch for batches in further[self.openers :] for batch in batches)
        for store, batches in each_store.by_store(earlier).items():
            causes[store] = each_store.causes_in(batches)
        if not causes:
            bad_files.check_skippable(anywhere, others=False)
            in_order([])  # It refuses a job that has no input.
        sources = {name for _, read, _ in reports for name in read}
        unplaced = collections.defaultdict(
            list, {s: [f.name for f in own] for s, own in bad.items()}
        )
        for store, _read, name in (own for own in reports if own[2]):
            unplaced[store].append(name)
        refused = _misplaced(self.catalogue, sorted(causes), sources, unplaced)
        for store, error in [*refused, *stale_stores(self.catalogue, causes)]:
            causes[store] = [Cause.of(error)]
        for store, own in causes.items():
            yield from each_store.failed(store, own, ["stores"])
            if not own:
                yield Send("stores", None, (store, None), light=True)
                for file in (*bad.get(store, ()), *anywhere):
                    yield Send("bad", file, (store, None), light=True)
        for name in side_channel.opened(*further[: self.openers]):
            for store in self._stores_of(None, name):
                yield Send("bad", name, (store, side_channel.GOOD), light=True)

    def _bad_by_store(
        self, undescribed: list[Any], unopened: Sequence[list[Batch]]
    ) -> tuple[dict[str, list[BadFile]], list[BadFile]]:
        """Returns each store's bad files, and those that may belong to any, like a damaged zip."""
        known = collections.defaultdict(set)
        undescribed = [batch for batch in undescribed if not each_store.is_failure(batch[0][1])]
        for store, batches in each_store.by_store(undescribed).items():
            for file in side_channel.received(batches):
                known[file.id].add(store)
        found, anywhere = collections.defaultdict(list), []
        for file in side_channel.received(undescribed, *unopened):
            stores = known[file.id] or self._stores_of(file.key, file.name)
            for store in stores:
                found[store].append(file)
            anywhere += [] if stores else [file]
        return found, anywhere

    def _stores_of(self, key: object, name: str) -> set[str]:
        """Returns the store of a file that was not described, or none if nothing tells it."""
        if (router := self.later.router) is None:
            return {""}
        with contextlib.suppress(Exception):  # A user's function may raise anything.
            return {router.route(key, None, name)[0]}
        return set()


def _misplaced(
    catalogue: Catalogue | None,
    stores: Iterable[str],
    sources: Iterable[str],
    files: Mapping[str, list[str]],
) -> Iterator[tuple[str, TargetConflict]]:
    """Yields each store that has no place of its own, with the reason."""
    if catalogue is None:
        return
    placed = []
    for store in stores:
        try:
            catalogue.names.check(store, files.get(store, ()))
            catalogue.names.check_inside(store)
            placed.append(store)
        except TargetConflict as error:
            yield store, error
    yield from clashes(catalogue.names, placed, sources)


@dataclass(frozen=True)
class Reporting:
    """The last step of a store, which also sends its result to `conclude`."""

    finish: Callable[..., Iterable[object]]

    def __call__(self, *args: object) -> Iterator[object]:
        for result in self.finish(*args):
            yield Send("outcomes", result, light=True)
            yield result


def conclude(_: bytes, catalogue: Catalogue, borrowed: Borrowed, sent: list[Batch]) -> tuple[()]:
    """Reports all outcomes once every other store is committed, and raises if any has failed."""
    outcomes = Outcomes([], [])
    stores = each_store.by_store(sent)
    for store in sorted(stores, key=lambda store: natural(catalogue.name_of(store))):
        if causes := each_store.causes_in(stores[store]):
            outcomes.failed.append(FailedStore.of(catalogue.name_of(store), causes))
        else:
            outcomes.results.append(next(all_items(stores[store])))
    borrowed.release()
    catalogue.leave_outcomes(outcomes)
    events.emit("outcomes", outcomes)
    if outcomes.failed:
        raise job_error(outcomes.failed, len(outcomes.results))
    return ()
