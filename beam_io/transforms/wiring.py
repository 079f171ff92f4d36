"""The two ways to wire the steps of `graph.py`: for one store, and for any number of them.

Both give the same steps the same batches. The second adds a step that lists the stores, groups
that spread their planning and commits over the workers, and a last step that names the failures.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import apache_beam as beam

from beam_io.engine.job import Operation
from beam_io.engine.later_writers import Borrowed
from beam_io.engine.target import Stores
from beam_io.errors import InvalidArgument
from beam_io.targets.catalogue import Catalogue
from beam_io.transforms import catalogue_steps, each_store, recomputing, side_channel, upstream
from beam_io.transforms.describing import Describe
from beam_io.transforms.each_store import FAILED, EachInLane, EachStore, Isolated
from beam_io.transforms.routing import LaterRouting, Opened, Router
from beam_io.transforms.steps import Group, Share, Step, items, start

Function = Callable[..., Iterable[object]]


class Described(NamedTuple):
    """What the planner's steps start from."""

    outputs: Any
    """Those of Describe."""
    stores: beam.PCollection
    """The elements on which a `decision` runs."""
    bad: list[beam.PCollection]
    """The files that could not be opened or described."""


@dataclass(frozen=True, eq=False)
class Separable:
    """The mark of a step that can work store by store, if the writers after it make many."""

    later: LaterRouting
    failed: beam.PCollection
    """The causes for which it has failed stores."""


@dataclass(frozen=True, eq=False)
class Combined:
    """The mark of a step that makes its outputs from all its inputs, such as `Reduce`."""

    openers: tuple[Opened, ...]
    later: LaterRouting | None


def fields_before(elements: beam.PCollection) -> list[str]:
    """Lists the fields that the openers before these elements give."""
    return [name for opener in upstream.find(elements, Opened) for name in opener.names]


def isolated(elements: beam.PCollection, label: str, function: Function, *args: object) -> Any:
    """Wires a step from `(key, data)` to the same. Among many stores, its error fails only one."""
    if not fields_before(elements):
        return elements | label >> Step(function, *args)
    later = LaterRouting.new()
    each = recomputing.marking(Isolated(function, later), elements)
    done = elements | label >> Step(each, *args, outputs=(FAILED,))
    results, failed = recomputing.agreed(done.main, done.failed, label)
    upstream.mark(results, Separable(later, failed))
    return results


def choose(elements: beam.PCollection, operation: Operation) -> "OneStore":
    """Returns the wiring for an operation. A writer also tells earlier steps how it groups."""
    if operation.target is None:
        if not fields_before(elements):
            return OneStore(elements, operation)
        return ManyStores(elements, operation, LaterRouting.new())
    router = None
    if isinstance(operation.target, Catalogue):
        router = Router(operation.target.names, tuple(upstream.find(elements, Opened)))
    for step in upstream.find(elements, Separable):
        step.later.routers.append(router)
    _refuse_mixing(elements, router)
    if router is None:
        return OneStore(elements, operation)
    return ManyStores(elements, operation, LaterRouting(routers=[router]))


def _refuse_mixing(elements: beam.PCollection, router: Router | None) -> None:
    """Refuses a pipeline in which a step would combine the files of different stores."""
    steps = "Reduce, Rechunk or CombineDatasets"
    on_the_way = list(upstream.find(elements, Combined))
    if any(step.later and not step.later.is_agreed for step in on_the_way):
        raise InvalidArgument(
            f"Writers with different fields in their targets follow one {steps}, which can work "
            "for the stores of only one.\nGive each writer its own."
        )
    if router is None:
        return
    if any(step.later is None or not router.names.fields for step in on_the_way):
        raise InvalidArgument(
            f"{steps} would mix the stores' files, since only a later step tells them apart.\n"
            'Give the opener a from_name, and name its fields in the target: "out/{model}.zarr".'
        )
    for step in upstream.find(elements, Combined, side_inputs=True):
        if step not in on_the_way and not set(step.openers).isdisjoint(router.openers):
            raise InvalidArgument(
                f"A further argument comes from a {steps} of all the stores' files, which would "
                "mix them.\nFor each store's own, compute it in an Apply after CombineDatasets. "
                "For one that all share, open its files with an opener of their own."
            )


class OneStore:
    """Wires the steps as they are written."""

    later: LaterRouting | None = None

    def __init__(self, elements: beam.PCollection, operation: Operation) -> None:
        self.elements, self.operation, self.begin = elements, operation, start(elements.pipeline)

    def describe(self, describe: Describe) -> Described:
        step = Step(describe, outputs=describe.outputs, setup=describe.setup)
        described = self.elements | "Describe" >> step
        assert not isinstance(self.operation.target, Stores)
        unopened = side_channel.listen(self.elements, self.operation.target)
        return Described(described, self.begin, [described.bad, *unopened])

    def step(
        self,
        function: Function,
        *args: object,
        outputs: Sequence[str],
        after: Sequence[beam.PCollection] = (),
    ) -> Step:
        """Makes a step for batches or groups, which must not run if one `after` has failed."""
        return Step(function, *args, outputs=outputs)

    def decision(
        self, function: Function, *args: object, sends: Sequence[str], waits: bool = True
    ) -> Step:
        """Makes a step that runs once for a store, for a `Share`. It mostly `waits` for storage."""
        return Step(function, *args)

    def prepare(
        self,
        drafts: beam.PCollection,
        gathered: beam.PCollection,
        function: Function,
        *args: object,
        sends: Sequence[str],
    ) -> beam.PCollection:
        """Wires the `decision` on each draft. Its last argument holds the `gathered` batches."""
        return drafts | "Prepare" >> Step(function, *args, gathered)

    def group(self, name: str, first: beam.PCollection, *others: beam.PCollection) -> Any:
        """Groups batches for a step that reads sources."""
        return first | name >> Group(*others)

    def finish(
        self,
        batches: beam.PCollection,
        function: Function,
        borrowed: Borrowed,
        *receipts: beam.PCollection,
    ) -> beam.PCollection:
        """Wires the last step, and returns its results."""
        return batches | "Finish" >> Step(function, borrowed, *receipts)

    def emitted(self, elements: beam.PCollection) -> beam.PCollection:
        """Marks the elements that an operation without a target emits."""
        openers = tuple(upstream.find(self.elements, Opened))
        upstream.mark(elements, Combined(openers, self.later))
        return elements


class ManyStores(OneStore):
    """Wires the steps so that they run for each store apart."""

    later: LaterRouting

    def __init__(self, elements: beam.PCollection, operation: Operation, later: LaterRouting):
        super().__init__(elements, operation)
        self.later = later
        self.catalogue = operation.target if isinstance(operation.target, Catalogue) else None
        caps = (opener.max_concurrency for opener in upstream.find(elements, Opened))
        self.cap = min(filter(None, caps), default=None)

    def describe(self, describe: Describe) -> Described:
        routed = catalogue_steps.Routed(describe, self.later, self.catalogue is not None)
        step = Step(routed, outputs=(*describe.outputs, "stores"), setup=describe.setup)
        described = self.elements | "Describe" >> step
        # An opener tells a target the names of good files, which only a combining step loses.
        is_combined = any(upstream.find(self.elements, Combined))
        target: Any = self.catalogue if is_combined else None
        unopened = side_channel.listen(self.elements, target, isolates=True)
        earlier = [step.failed for step in upstream.find(self.elements, Separable)]
        listing = catalogue_steps.ListStores(self.catalogue, self.later, len(unopened))
        reported = described.stores, described.bad, *unopened, *earlier
        found = self.begin | "ListStores" >> Step(listing, *reported)
        listed = self.begin | "ShareStores" >> Share(found, "stores", "bad")
        return Described(described, self.spread(listed.stores, "Stores"), [listed.bad])

    def step(
        self,
        function: Function,
        *args: object,
        outputs: Sequence[str],
        after: Sequence[beam.PCollection] = (),
    ) -> Step:
        args = (*args, *after)
        each = EachStore(function, outputs, _sides(args), len(after))
        return Step(recomputing.marking(each, self.elements), *args, outputs=outputs)

    def decision(
        self, function: Function, *args: object, sends: Sequence[str], waits: bool = True
    ) -> Step:
        each = EachInLane(function, sends, _sides(args), waits=waits)
        return Step(each, *args, setup=self.operation.check if waits else None)

    def prepare(
        self,
        drafts: beam.PCollection,
        gathered: beam.PCollection,
        function: Function,
        *args: object,
        sends: Sequence[str],
    ) -> beam.PCollection:
        # As a side input, every worker would get the blocks of all stores.
        lanes = self.spread(drafts, "Drafts", gathered)
        return lanes | "Prepare" >> self.decision(function, *args, sends=sends)

    def spread(
        self, batches: beam.PCollection, name: str, *further: beam.PCollection
    ) -> beam.PCollection:
        """Turns a batch for each store, and any further ones, into the elements of a `decision`."""
        first, *others = (
            (own | f"Address{name}{at or ''}" >> Step(each_store.to_lane, outputs=("lanes",))).lanes
            for at, own in enumerate((batches, *further))
        )
        return first | f"Spread{name}" >> Group(*others)

    def group(self, name: str, first: beam.PCollection, *others: beam.PCollection) -> Any:
        groups = super().group(name, first, *others)
        if self.cap is None:
            return groups
        step = Step(each_store.capped_lane, self.cap, outputs=("lanes",))
        lanes = (groups | f"{name}Address" >> step).lanes | f"{name}Cap" >> Group()
        return lanes | f"{name}Release" >> Step(items)

    def finish(
        self,
        batches: beam.PCollection,
        function: Function,
        borrowed: Borrowed,
        *receipts: beam.PCollection,
    ) -> beam.PCollection:
        args = (borrowed, *receipts)
        reporting = catalogue_steps.Reporting(function)
        each = EachInLane(reporting, ("outcomes",), _sides(args), waits=True)
        step = Step(each, *args, outputs=("outcomes",))
        finished = self.spread(batches, "Commits") | "Finish" >> step
        self.outcomes = finished.outcomes
        if self.catalogue is not None:
            conclude = Step(catalogue_steps.conclude, self.catalogue, borrowed, self.outcomes)
            # FnApiRunner would wait for this step before the passes, if it had their start too.
            batches.pipeline | "End" >> beam.Impulse() | "Conclude" >> conclude
        return finished.main

    def emitted(self, elements: beam.PCollection) -> beam.PCollection:
        if self.catalogue is None:
            elements, failed = recomputing.agreed(elements, self.outcomes, "Emit")
            upstream.mark(elements, Separable(self.later, failed))
        return super().emitted(elements)


def _sides(args: Sequence[Any]) -> list[int]:
    return [at for at, argument in enumerate(args) if hasattr(argument, "pipeline")]
