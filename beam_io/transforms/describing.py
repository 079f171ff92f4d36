"""The first step of the graph, which turns each element into a description and blocks."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from beam_io.engine.budget import Budget
from beam_io.engine.combiner import Block
from beam_io.engine.exchange import Exchange
from beam_io.engine.inputs import Input
from beam_io.engine.job import Operation, Remark
from beam_io.engine.lazy_arrays import InMemory, LazyArray
from beam_io.engine.target import CONTINUING, Receipt
from beam_io.errors import InvalidArgument
from beam_io.hdf5.locating import with_located_chunks
from beam_io.limits import LIMITS
from beam_io.manifest.sources import KnownSources
from beam_io.storage import checks, download_meter
from beam_io.storage.bad_files import BadFile
from beam_io.storage.source import Origin
from beam_io.transforms.recomputing import LeftOut
from beam_io.transforms.steps import Send
from beam_io.values import digest

PLANNING = "planning"
"""The key of the batches that hold the memory needed to plan each input, which is checked first."""
LEFT_OUT = "left out"
"""The key of those that name the files which the same try could not describe."""


@dataclass
class _Loaded:
    """The loaded values that one worker has sent."""

    nbytes: int = 0


class Describe:
    """Turns each input into a description for the planner, and blocks for the tasks.

    It counts the loaded values that this worker sends, and turns to scratch once they are many.
    """

    outputs = "descriptions", "blocks", "receipts", "bad"

    def __init__(self, operation: Operation, loaded: "_Loaded | None" = None) -> None:
        self._operation, self._loaded = operation, loaded or _Loaded()
        self._by_store: dict[str, Describe] = {}
        self._exchange: Exchange | None = None
        self._budget = Budget(operation.max_memory)
        self._known: KnownSources | None = None
        self._sent: dict[str, LazyArray] = {}

    def setup(self) -> None:
        self._budget.announce()
        self._operation.check()

    def for_store(self, store: str) -> "Describe":
        """Returns the step for one of many stores, which all share this worker's count."""
        if store not in self._by_store:
            self._by_store[store] = Describe(self._operation.for_store(store), self._loaded)
        return self._by_store[store]

    def __call__(self, element: object) -> Iterator[Send]:
        key, data = as_pair(element)
        if isinstance(data, Remark):
            yield Send("descriptions", data, share=True)
            return
        before, referenced = self._loaded.nbytes, False
        described = self._operation.combiner.describe(key, data, self._is_known)
        for item in with_located_chunks(described):
            if isinstance(item, BadFile):
                yield Send("bad", item, light=True)
                yield Send("descriptions", LeftOut(item.id, item.cause), LEFT_OUT, light=True)
            elif isinstance(item, Block):
                referenced |= bool(sources := item.values.sources)
                self._check_apart(source.origin for source in sources)
                yield Send("blocks", self._carried(item), light=item.values.light)
            else:
                self._check_apart(item.input.files)
                carried = self._loaded.nbytes - before
                source = replace(item.input, carried=carried, referenced=referenced)
                yield Send("descriptions", replace(item, input=source), share=True)
                if source.planning:
                    yield Send("descriptions", source.planning, PLANNING, light=True)
        yield from downloads()

    def _check_apart(self, origins: Iterable[Origin]) -> None:
        """Refuses to write into or over a store that the job reads."""
        target, scratch = self._operation.target, self._operation.exchange.scratch
        for origin in origins:
            checks.check_apart(origin, target.location if target else None, "target")
            checks.check_apart(origin, scratch, "scratch")

    def _is_known(self, source: Input) -> bool:
        """Whether the store that this job continues already has the input, unchanged."""
        if (target := self._operation.target) is None or target.if_exists not in CONTINUING:
            return False
        self._known = self._known or KnownSources(target.known_sources())
        # A record without a view does not say how its source was read, so values may be needed.
        at = self._known.unchanged(source.record())
        return at is not None and bool(self._known.records[at].view)

    def _carried(self, block: Block) -> Block:
        """The block as it will travel, which may be with its loaded values moved to scratch."""
        if block.values.workspace:
            return replace(block, values=block.values.carried(self._operand))
        if not isinstance(block.values, InMemory):
            return block
        self._loaded.nbytes += block.values.nbytes
        if self._loaded.nbytes <= LIMITS.shuffled_bytes:
            return block
        self._exchange = self._exchange or self._operation.exchange.usable()
        return replace(block, values=self._exchange.carry(block.values))

    def _operand(self, values: InMemory) -> LazyArray:
        """Sends loaded values that a computation holds to scratch, as many tasks may need them."""
        if (sent := self._sent.get(name := digest(*values.arrays))) is None:
            self._exchange = self._exchange or self._operation.exchange.usable()
            if (sent := self._exchange.carry(values)) is values:
                self._loaded.nbytes += values.nbytes
            else:
                self._sent[name] = sent
        return sent


def downloads() -> Iterator[Send]:
    """A receipt for the bytes that this process has downloaded since the last such receipt."""
    if size := download_meter.take("receipt"):
        yield Send("receipts", Receipt(downloaded=size))


def as_pair(element: object) -> tuple[object, object]:
    """Returns an element's key and data, or refuses one that is no such pair."""
    if not isinstance(element, tuple | list) or len(element) != 2:
        raise InvalidArgument(f"Expected (key, data), but got a {type(element).__name__}.")
    return element[0], element[1]
