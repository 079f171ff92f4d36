"""Presents an open store to zarr, so that all it reads is pinned and checked too."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable
from typing import TYPE_CHECKING, NoReturn

import zarr.abc.store
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest

if TYPE_CHECKING:
    from beam_io.stores.store import Store

_METADATA = ("zarr.json", ".zgroup", ".zarray", ".zattrs", ".zmetadata")


class ForZarr(zarr.abc.store.Store):
    """A read-only Zarr store without consolidated metadata, whose listings show only nodes."""

    supports_writes = supports_partial_writes = supports_deletes = False
    supports_listing = True

    def __init__(self, store: "Store") -> None:
        super().__init__(read_only=True)
        self._store = store

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ForZarr) and other._store is self._store

    def __str__(self) -> str:
        return self._store.name

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        if key.rpartition("/")[2] in _METADATA:
            found = self._store.metadata_file(key)
            data: object = None if found is None else json.dumps(found).encode()
        else:
            data = await asyncio.to_thread(self._store.get, key, _as_slice(byte_range))
        return None if data is None else prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return [await self.get(key, prototype, part) for key, part in key_ranges]

    async def exists(self, key: str) -> bool:
        return self._store.metadata_file(key) is not None

    async def list_dir(self, prefix: str) -> AsyncIterator[str]:
        for name in self._store.members.get(prefix.strip("/"), ()):
            yield name

    def _unsupported(self, *_: object) -> NoReturn:
        raise NotImplementedError("A source is only read, and only by key.")

    set = delete = set_partial_values = list_prefix = _unsupported
    list = _unsupported


def _as_slice(request: ByteRequest | None) -> slice | None:
    if request is None:
        return None
    if isinstance(request, RangeByteRequest):
        return slice(request.start, request.end)
    start = request.offset if isinstance(request, OffsetByteRequest) else -request.suffix
    return slice(start, None)
