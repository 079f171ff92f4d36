"""Keeping the planner's memory small, although it holds a record for each of a million files.

On the way in, the planner gets reports: frozen dataclasses, such as descriptions and answers. Their
parts, which are the tuples and dataclasses in them, mostly repeat from file to file. Whole reports
do not, since each file has its own times, and often its own `history`. So each part is held once:

1. The worker that sends a batch builds its reports from one table of parts (`interned_report`).
   Pickle then writes a repeated part once, and it arrives as one object.
2. The planner makes the batches share those objects with each other (`merged`).

On the way out, a draft or a plan has lists and dicts with a record for each file. Pickle remembers
each object until it has written the last, which takes more memory than the objects themselves. So
`InParts` pickles those a few thousand records at a time, as the `Packed` of values.py.
"""

import contextlib
import dataclasses
import io
import itertools
import pickle
from collections.abc import Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from beam_io.gc_pause import without_collections
from beam_io.values import Compact, Packed

Parts = dict[Hashable, Any]
"""A table in which each part is the key to the one object that stands for all its equals."""
_COMPARED = 16
"""The number of reports at the start of each batch whose parts are compared with other batches'."""


def interned_report(report: Any, parts: Parts) -> Any:
    """An equal report that is made of the objects in `parts`. Its new parts are added to those."""
    own = _fields_of(report).items()
    changes = {name: found for name, part in own if (found := _interned(part, parts)) is not part}
    return dataclasses.replace(report, **changes) if changes else report


def merged(batches: Iterable[list[Any]]) -> list[Any]:
    """The reports of all the batches, changed in place to share the parts that they repeat.

    Hashing every report would be slow, and would fill the table with parts that only one file has.
    So only a batch's first reports are looked up, and the rest follow them wherever they have the
    very same object, as the sender has arranged.
    """
    parts: Parts = {}
    reports = []
    first = list(itertools.islice(batches := iter(batches), 2))
    if len(first) == 1:
        return first[0]
    for batch in itertools.chain(first, batches):
        leading = [part for report in batch[:_COMPARED] for part in _fields_of(report).values()]
        leading += [item for part in leading if type(part) is tuple for item in part]
        held = {id(part): _interned(part, parts) for part in leading}
        for report in batch:
            for name, part in _fields_of(report).items():
                if id(part) in held:
                    object.__setattr__(report, name, held[id(part)])
                elif type(part) is tuple and not held.keys().isdisjoint(map(id, part)):
                    object.__setattr__(report, name, tuple(map(held.get, map(id, part), part)))
        reports += batch
    return reports


def _fields_of(report: Any) -> dict[str, Any]:
    # Which input it is about is the one part that no other report has.
    return {name: getattr(report, name) for name in report.__dataclass_fields__ if name != "input"}


def _interned(part: Any, parts: Parts) -> Any:
    if type(part) is not tuple and not hasattr(part, "__dataclass_fields__"):
        return part
    if (found := parts.get(part)) is None:
        if type(part) is tuple:
            found = tuple(_interned(item, parts) for item in part)
        else:
            found = interned_report(part, parts)
        parts[found] = found
    return found


@dataclass(frozen=True)
class InParts:
    """Wraps `item` so that its long collections are pickled bit by bit. It unpickles as `item`."""

    item: object

    @without_collections()
    def __reduce__(self) -> tuple[object, ...]:
        # Looking at each object for such collections takes five times as long as pickling it.
        with contextlib.suppress(_Overflow):
            pickle.dump(self.item, whole := _SmallBuffer(), pickle.HIGHEST_PROTOCOL)
            return pickle.loads, (whole.getvalue(),)
        pickler = _Pickler(outline := io.BytesIO())
        pickler.dump(self.item)
        large = [
            (type(one), Packed(one.items() if isinstance(one, dict) else one))
            for one in pickler.large.values()
        ]
        return _joined, (outline.getvalue(), large)


class _Overflow(Exception):
    """A pickle is too long for a `_SmallBuffer`."""


class _SmallBuffer(io.BytesIO):
    """A buffer for a pickle that is too short to gain by going in parts."""

    def write(self, data: Any, /) -> int:
        if self.tell() + memoryview(data).nbytes > 16 * Packed.PART:
            raise _Overflow
        return super().write(data)


class _Pickler(pickle.Pickler):
    """Pickles an outline, in which a number stands for each long collection of records."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.large: dict[int, Collection[object]] = {}

    def persistent_id(self, obj: object) -> int | None:
        if not (type(obj) is list or type(obj) is tuple or type(obj) is dict):
            return None
        records = obj.values() if isinstance(obj, dict) else obj
        # Each pickle has its own copy of what the records share, so they must be plain values.
        if len(obj) <= Packed.PART or not isinstance(next(iter(records)), Compact | tuple):
            return None
        self.large[id(obj)] = obj
        return list(self.large).index(id(obj))


class _Unpickler(pickle.Unpickler):
    """Puts the long collections back in the outline."""

    def __init__(self, outline: bytes, large: list[object]) -> None:
        super().__init__(io.BytesIO(outline))
        self._large = large

    def persistent_load(self, number: int) -> object:
        return self._large[number]


@without_collections()
def _joined(outline: bytes, large: list[tuple[type, Packed[object]]]) -> object:
    return _Unpickler(outline, [kind(records) for kind, records in large]).load()
