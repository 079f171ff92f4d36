"""The step in which an opener turns pinned sources into values, and sets bad files apart."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import apache_beam as beam

from beam_io import events
from beam_io.engine import skips
from beam_io.errors import BeamIOError, InvalidArgument
from beam_io.storage import bad_files
from beam_io.storage.access import Access
from beam_io.storage.bad_files import UNREADABLE, BadFile
from beam_io.storage.members import HoldsMembers
from beam_io.storage.source import Source
from beam_io.storage.unpacking import Unpacking
from beam_io.transforms.check_storage import Pinned, labelled, paired, split_element
from beam_io.transforms.side_channel import GOOD, Channel, opened, received
from beam_io.transforms.steps import Batch, Send, Step, add, start

Opener = Callable[[Sequence[Source], Access, Channel], Iterator[object]]
"""A function that yields a value for each source. It may work ahead of what it has yielded."""


def open_group(
    group: Pinned | BadFile, unpacking: Unpacking, opener: Opener, channel: Channel
) -> Iterator[object]:
    """Yields the key and the value of each good source, and sends the others to "bad"."""
    if isinstance(group, BadFile):
        events.advance("Opening", 1)
        yield Send("bad", group, light=True)
        return
    bad, good = [], []
    for found in _Opening(unpacking, opener, channel).all_of(group):
        if isinstance(found, BadFile):
            bad.append(found)
            continue
        element, source, value = found
        good.append(source.name)
        yield split_element(element)[0], value
        add("files")
    channel.check(bad)
    yield from (Send("bad", own, light=True) for own in bad)
    if channel.wants_names or (channel.max_skipped and not channel.listeners):
        yield from (Send("bad", name, GOOD, light=True) for name in good)
    events.advance("Opening", len(group))


class Judge(beam.PTransform):
    """Logs an opener's skipped files, or refuses them as a writer would, if no writer listens."""

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel

    def expand(self, bad: beam.PCollection) -> beam.PCollection:
        return start(bad.pipeline) | "Judge" >> Step(_judge, self._channel, bad)


def _judge(_: bytes, channel: Channel, batches: list[Batch]) -> tuple[()]:
    if not channel.listeners:
        bad = received(batches)
        bad_files.check_skippable(bad, others=any(opened(batches)))
        skips.log(skips.as_skipped(bad))
    return ()


@dataclass(frozen=True)
class _Opening:
    """Opens sources together while that goes well, and one by one to find which is bad."""

    unpacking: Unpacking
    opener: Opener
    channel: Channel

    def all_of(self, pinned: Pinned) -> Iterator[tuple[object, Source, object] | BadFile]:
        at, singly = 0, False
        while at < len(pinned):
            some = pinned[at : at + 1] if singly else pinned[at:]
            try:
                values = self.opener([s for _, s in some], self.unpacking.access, self.channel)
                for (element, source), value in zip(some, values, strict=False):
                    yield element, source, value
                    at += 1
            except BeamIOError as error:
                if isinstance(error, HoldsMembers) and (inside := self._unpacked(pinned[at:])):
                    added = len(inside[0]) + len(inside[1]) - len(pinned[at:])
                    events.advance("Opening", added)
                    pinned, at, singly = inside[0], 0, False
                    yield from inside[1]
                elif not self._is_of_a_file(error):
                    raise
                elif not (singly := len(some) > 1):
                    element, source = some[0]
                    bad = BadFile.of_source(error, source)
                    yield labelled(bad, element, self.channel)
                    at += 1

    def _is_of_a_file(self, error: BeamIOError) -> bool:
        """Whether the error is kept with its file. Others are raised, for the runner to retry."""
        if self.channel.isolates:
            return not isinstance(error, InvalidArgument)
        return isinstance(error, UNREADABLE)

    def _unpacked(self, pinned: Pinned) -> tuple[Pinned, list[BadFile]] | None:
        """Looks into all the sources once one has turned out to be an archive, as may the rest."""
        elements, sources = zip(*pinned, strict=True)
        inside = [self.unpacking.by_content(source) for source in sources]
        if not any(inside):
            return None
        each = [own or [source] for own, source in zip(inside, sources, strict=True)]
        return paired(elements, sources, each, self.channel)
