"""The route of an array group that is computed from summaries of another, as metrics are."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from beam_io.engine import grid
from beam_io.engine.grid import Region
from beam_io.engine.layout import Derivation
from beam_io.engine.lazy_arrays import Buffers
from beam_io.engine.routes.route import Message, Route, Stage, Work
from beam_io.storage.prefetch import ahead
from beam_io.text import MiB


@dataclass(frozen=True)
class Derived(Route):
    """A route whose tasks get no pieces. They run in the second pass, once all summaries exist."""

    derivation: Derivation = field(kw_only=True)

    @property
    def stages(self) -> tuple[Stage, ...]:
        return (2,)

    @property
    def receives(self) -> tuple[str, Message]:
        return self.derivation.path, "summary"

    def _receive(self, work: Work, region: Region, outs: Buffers) -> None:
        self.derivation.compute(region, _summaries(work, *self.derivation.needs(region)), outs)


def _summaries(work: Work, path: str, region: Region) -> Iterator[bytes]:
    """Yields the summaries of the first-pass tasks that read some of a region, if any did."""
    if (route := work.routes.get(path)) is not None:
        filled = grid.intersect(region, route.group.footprint.bounds)
        names = (route.scratch_name("summary", at) for at in grid.indexes(filled, route.first_box))
        for summaries in ahead(work.exchange.get, names, lambda _: 2 * MiB):
            yield from map(bytes, summaries)
