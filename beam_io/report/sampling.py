"""This module reads a store's values within a fixed budget, however large the store is."""

import math
from collections.abc import Sequence

import numpy as np
import zarr
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, Store

from beam_io.engine.layout import ArraySpec
from beam_io.errors import DamagedStore
from beam_io.quiet import quiet
from beam_io.storage.backend import Options
from beam_io.storage.location import Location
from beam_io.storage.secrets import scrub
from beam_io.targets.stored import CommittedStore
from beam_io.text import GiB, KiB, MiB, format_size
from beam_io.values import item_bytes

BUDGET = 3 * GiB
"""The bytes of decoded chunks that one report may read."""
LARGEST_CHUNK = 256 * MiB
_LEAST_COST = 512 * KiB
"""The least that a chunk is charged, since a request takes about as long as decoding this much."""
_AT_ONCE = 128 * MiB

Selection = Sequence[range | Sequence[int]]
"""The rising positions to read along each axis."""


class NotSampled(Exception):
    """Raised when values cannot be shown. Its message tells the page's reader why."""


class Unreadable(NotSampled):
    """Raised when the store is at fault, rather than the budget."""


def _chunk_bytes(array: ArraySpec) -> int:
    return math.prod(array.chunks) * item_bytes(array.dtype)


def _chunks(array: ArraySpec, selection: Selection) -> int:
    """Counts the chunks that a selection touches."""

    def along(picks: range | Sequence[int], size: int) -> int:
        if isinstance(picks, range) and picks and picks.step <= size:
            return picks[-1] // size - picks[0] // size + 1
        return len({at // size for at in picks})

    return math.prod(map(along, selection, array.chunks))


def cost(array: ArraySpec, selection: Selection) -> int:
    """Returns the bytes that reading a selection takes from the budget."""
    return _chunks(array, selection) * max(_chunk_bytes(array), _LEAST_COST)


def spread(size: int, most: int) -> list[int]:
    """Returns up to `most` evenly spaced positions below `size`, from the first to the last."""
    return np.unique(np.linspace(0, size - 1, min(size, most)).round().astype(int)).tolist()


class Sampler:
    """Reads selections from a store through zarr, until the budget that is `left` runs out."""

    def __init__(
        self, stored: CommittedStore, location: Location, source_options: Options | None
    ) -> None:
        self._stored, self._location, self._source_options = stored, location, source_options
        self._root: zarr.Group | None = None
        self.left = BUDGET
        self.decoded = 0

    def read(self, path: str, selection: Selection | None = None) -> np.ndarray:
        """Returns the selected values as stored, with every axis kept. The default is the whole
        array."""
        array = self._stored.arrays[path]
        selection = [range(size) for size in array.shape] if selection is None else selection
        if (size := _chunk_bytes(array)) > LARGEST_CHUNK:
            raise NotSampled(f"One chunk takes {format_size(size)}, too much for a sample.")
        if (price := cost(array, selection)) > self.left:
            raise NotSampled("The report has read as much as it may.")
        self.left -= price
        self.decoded += _chunks(array, selection) * size
        key = tuple(
            slice(own.start, own.stop, own.step) if isinstance(own, range) else np.array(own)
            for own in selection
        )
        at_once = min(max(_AT_ONCE // max(size, 1), 1), 16)
        try:
            with quiet(), zarr.config.set({"async.concurrency": at_once}):
                found = self._open(path)
                return np.asarray(found.oindex[key] if key else found[...])
        except Exception as error:  # Each codec and each kind of storage has its own.
            options = self._source_options or self._location.options
            why = scrub(str(error), self._location.full_url, options)
            raise Unreadable(
                f"{path!r} cannot be read: {why.rstrip('.') or type(error).__name__}. "
                "Run beam-io verify on the store."
            ) from None

    def _open(self, path: str) -> zarr.Array:
        if self._root is None:
            store, version = self._stored.zarr_store(self._source_options), self._stored.zarr_format
            self._root = zarr.open_group(
                _Complete(store, self._stored), mode="r", zarr_format=version
            )
        return self._root[path]


class _Complete(zarr.storage.WrapperStore):
    """A Zarr store that raises for a lost chunk, which zarr would read as missing values."""

    def __init__(self, store: Store, stored: CommittedStore) -> None:
        super().__init__(store)
        self._written = stored.manifest.objects

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        data = await super().get(key, prototype, byte_range)
        if data is None and key in self._written:
            raise DamagedStore(f"{key} is lost")
        return data
