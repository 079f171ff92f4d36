"""A session as a folder of objects, and its changes as bytes that any process can merge."""

import asyncio
import functools
import io
import itertools
import json
import pickle
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import icechunk
from fsspec.asyn import get_loop
from zarr.abc.store import ByteRequest, OffsetByteRequest
from zarr.buffer.cpu import Buffer, buffer_prototype

from beam_io.engine.target import Checksum
from beam_io.storage.faults import Fault
from beam_io.storage.location import Location
from beam_io.targets.icechunk.native_storage import explained

T = TypeVar("T")
_AT_ONCE = 128


class Session:
    """An Icechunk session with blocking methods that get and put objects by their Zarr keys."""

    def __init__(self, location: Location, session: icechunk.Session) -> None:
        self.location, self.native, self.store = location, session, session.store

    def _wait(self, work: Callable[[], Awaitable[T]]) -> T:
        """Runs a coroutine on fsspec's event loop, since the caller's thread may have its own."""

        async def run() -> T:
            return await work()

        with explained(self.location):
            return asyncio.run_coroutine_threadsafe(run(), get_loop()).result()

    def put(self, key: str, data: bytes) -> None:
        self._wait(lambda: self.store.set(key, Buffer.from_bytes(data)))

    def clear(self) -> None:
        self._wait(self.store.clear)

    def get(self, key: str) -> bytes | None:
        """Reads an object. It gives None if the session lacks the key, or the storage lost it."""
        return self._wait(lambda: self._get(key))

    def read(self, key: str, part: ByteRequest | None = None) -> bytes | None:
        """Reads an object, or gives None if the session lacks the key. A lost one raises."""
        found = self._wait(lambda: self.store.get(key, buffer_prototype, part))
        return None if found is None else found.to_bytes()

    async def _get(self, key: str, part: ByteRequest | None = None) -> bytes | None:
        try:
            with explained(self.location):
                found = await self.store.get(key, buffer_prototype, part)
        except Fault as fault:
            if fault.kind == "missing" or "node not found" in fault.detail:
                return None
            if fault.kind == "unusable" and "range" in fault.detail.lower():
                return b""  # The object is shorter than it was.
            raise
        return None if found is None else found.to_bytes()

    def present(self, objects: Mapping[str, Checksum]) -> Iterator[str]:
        """Yields the keys whose objects have the expected size, by reading each one's last byte.

        A listing cannot tell, since Icechunk gives its files random names.
        """

        async def ends(keys: list[str]) -> list[bytes | None]:
            last = (self._get(key, OffsetByteRequest(objects[key][0] - 1)) for key in keys)
            return await asyncio.gather(*last)

        remaining = iter(objects)
        while keys := list(itertools.islice(remaining, _AT_ONCE)):
            found = zip(keys, self._wait(functools.partial(ends, keys)), strict=True)
            yield from (key for key, end in found if end is not None and len(end) == 1)

    def nodes(self) -> dict[str, dict[str, Any]]:
        """Returns the metadata of every group and array, by path."""

        async def below(path: str) -> dict[str, dict[str, Any]]:
            data = await self._get(f"{path}/zarr.json".lstrip("/"))
            found = {path: json.loads(data)} if data else {}
            if "shape" not in found.get(path, {}):
                for name in {name async for name in self.store.list_dir(path)} - {"zarr.json"}:
                    found |= await below(f"{path}/{name}".lstrip("/"))
            return found

        return dict(sorted(self._wait(lambda: below("")).items()))

    def changes(self) -> bytes:
        """Pickles this fork's changes, for another process to merge.

        They are first moved to a session in memory, since a pickled session holds its storage's
        credentials.
        """
        assert isinstance(self.native, icechunk.ForkSession)
        carrier = _memory_repository().writable_session("main").fork()
        carrier.merge(self.native)
        return pickle.dumps(carrier)

    def merge(self, changes: Iterable[bytes]) -> None:
        """Applies pickled changes. Of two changes to one chunk, the later wins."""
        with explained(self.location):
            for data in changes:
                self.native.merge(_Unpickler(io.BytesIO(data)).load())


def are_changes(data: bytes) -> bool:
    """Says whether the bytes are an intact result of `Session.changes`."""
    try:
        return isinstance(_Unpickler(io.BytesIO(data)).load(), icechunk.ForkSession)
    except Exception:  # Damaged pickles fail in many ways.
        return False


@functools.cache
def _memory_repository() -> icechunk.Repository:
    return icechunk.Repository.create(icechunk.in_memory_storage())


class _Unpickler(pickle.Unpickler):
    """Loads only Icechunk's forks, since the pickles come from a target that others may write."""

    def find_class(self, module: str, name: str) -> type:
        if (module, name) != ("icechunk.session", "ForkSession"):
            raise pickle.UnpicklingError(f"{module}.{name} is no session")
        return icechunk.ForkSession
