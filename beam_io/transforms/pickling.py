"""Pickling a draft or a plan, whose lists and dicts have a record for each file.

Pickle remembers each object until it has written the last, which takes more memory than the objects
themselves. So those lists and dicts are pickled a part at a time.
"""

import io
import pickle
from collections.abc import Collection
from dataclasses import dataclass

from beam_io.gc_pause import without_collections
from beam_io.values import Compact, Packed


@dataclass(frozen=True)
class InParts:
    """Is unpickled as `item` itself."""

    item: object

    @without_collections()
    def __reduce__(self) -> tuple[object, ...]:
        pickler = _Pickler(outline := io.BytesIO())
        pickler.dump(self.item)
        large = [
            (type(one), Packed(one.items() if isinstance(one, dict) else one))
            for one in pickler.large.values()
        ]
        return _joined, (outline.getvalue(), large)


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.large: dict[int, Collection[object]] = {}

    def persistent_id(self, obj: object) -> int | None:
        if not (type(obj) is list or type(obj) is tuple or type(obj) is dict):
            return None
        records = obj.values() if isinstance(obj, dict) else obj
        # Each part has its own copy of what the records share, so they must be plain values.
        if len(obj) <= Packed.PART or not isinstance(next(iter(records)), Compact | tuple):
            return None
        self.large[id(obj)] = obj
        return list(self.large).index(id(obj))


class _Unpickler(pickle.Unpickler):
    def __init__(self, outline: bytes, large: list[object]) -> None:
        super().__init__(io.BytesIO(outline))
        self._large = large

    def persistent_load(self, number: int) -> object:
        return self._large[number]


@without_collections()
def _joined(outline: bytes, large: list[tuple[type, Packed[object]]]) -> object:
    return _Unpickler(outline, [kind(records) for kind, records in large]).load()
