"""The way by which an opener's bad files reach the writers after it, past any user's steps.

An opener sends them to a second output. A writer finds that by following its input back through
the pipeline, and takes it as a side input, which adds no stage. An opener that no writer has
found judges its bad files itself.
"""

import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import apache_beam as beam

from beam_io.cached import cached_property
from beam_io.engine.target import CONTINUING, Target
from beam_io.storage import bad_files
from beam_io.storage.bad_files import Allowance, BadFile
from beam_io.storage.source import Origin
from beam_io.transforms import upstream
from beam_io.transforms.steps import Batch, all_items

GOOD = "good"
"""The key of the batches on the second output that hold names of good files."""
_by_name: "weakref.WeakValueDictionary[str, Channel]" = weakref.WeakValueDictionary()


class Listener(NamedTuple):
    """A later step that judges an opener's bad files."""

    target: Target | None
    """Its store, if it writes just one."""
    is_next: bool
    """Whether it takes the opener's elements with no step in between."""
    isolates: bool
    """Whether it writes several stores, of which a file's error must fail only one."""


@dataclass(eq=False)
class Channel:
    """What one opener knows of the steps that listen to it. They join as the pipeline is built."""

    max_skipped: int = 0
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    listeners: list[Listener] = field(default_factory=list)

    @classmethod
    def of(cls, max_skipped: int) -> "Channel":
        made = cls(max_skipped)
        _by_name[made.name] = made
        return made

    def __reduce__(self) -> tuple[Callable[..., "Channel"], tuple[object, ...]]:
        return _unpickled, (self.max_skipped, self.name, self.listeners)

    @property
    def allowance(self) -> Allowance:
        return Allowance(self.name, self.max_skipped)

    @property
    def isolates(self) -> bool:
        return bool(self.listeners) and all(own.isolates for own in self.listeners)

    @property
    def wants_names(self) -> bool:
        """Whether a writer continues its store, and so may be waiting for any of the files."""
        return any(own.target and own.target.if_exists in CONTINUING for own in self.listeners)

    def must_try(self, origin: Origin) -> bool:
        """Whether a file must be read now, though it could wait, for max_skipped to cover it.

        A writer sets a bad file aside itself, but a user's step would fail on it. A file that all
        the stores have is sound.
        """
        is_direct = self.listeners and all(own.is_next for own in self.listeners)
        if not self.max_skipped or is_direct:
            return False
        file = origin.name, origin.version, origin.size
        return not (origin.version and self._stored and all(file in own for own in self._stored))

    @cached_property
    def _stored(self) -> list[set[tuple[str, str, int | None]]]:
        """The files that each listener's store has and keeps."""
        targets = (own.target for own in self.listeners)
        records = (t.known_sources() if t and t.if_exists in CONTINUING else () for t in targets)
        return [{(s.name, s.version, s.size) for s in own} for own in records]

    def offer(self, elements: beam.PCollection, bad: beam.PCollection) -> beam.PCollection:
        """Marks the opener's elements, so that a step after them finds the batches of `bad`."""
        upstream.mark(elements, _Offer(self, elements, bad))
        return elements

    def check(self, found: Iterable[BadFile]) -> None:
        """Raises now if these files doom the job, and no listener would name more of them."""
        files = bad_files.counted(found)
        if not self.listeners or not (self.isolates or all(own.skippable for own in files)):
            bad_files.check_skippable(files)


class _Offer(NamedTuple):
    channel: Channel
    elements: beam.PCollection
    bad: beam.PCollection


def _unpickled(max_skipped: int, name: str, listeners: list[Listener]) -> Channel:
    """Returns the original if it is in this process, as Beam copies a step before others join."""
    original = _by_name.get(name)
    if original is not None and len(original.listeners) >= len(listeners):
        return original
    return Channel(max_skipped, name, listeners)


def listen(
    elements: beam.PCollection, target: Target | None, isolates: bool = False
) -> list[beam.PCollection]:
    """Returns the second output of each opener that leads to these elements.

    The caller must pass all that is in them through `received` and `skips.settle` before it writes.
    """
    offers = list(upstream.find(elements, _Offer, side_inputs=True))
    for offer in offers:
        offer.channel.listeners.append(Listener(target, offer.elements is elements, isolates))
    return [offer.bad for offer in offers]


def received(*outputs: Iterable[Batch]) -> list[BadFile]:
    """Returns all the bad files of a job, each of which now tells whether it `is_skipped`."""
    return bad_files.counted(all_items(b for batches in outputs for b in batches if b[0] != GOOD))


def opened(*outputs: Iterable[Batch]) -> Iterator[str]:
    """Yields the names of the good files, if the channel `wants_names`."""
    return all_items(batch for batches in outputs for batch in batches if batch[0] == GOOD)
