"""Reading an HDF5 file once for all files that have the same bytes where it was read.

What HDF5 makes of a file depends only on the bytes that it reads. A trace is a record of those
bytes. A result that was traced on one file holds for another that has the same ones, and comparing
them takes microseconds.
"""

import contextlib
import functools
import io
import pickle
import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple, TypeVar, cast

from beam_io.hdf5.files import File
from beam_io.hdf5.recent import Recent

T = TypeVar("T")

_SUPERBLOCK = re.compile(
    rb"""\x89HDF\r\n\x1a\n
    (?: (\x00.{4}\x08.{26}) (.{8}) (.{48})
      | ([\x02\x03]\x08.{18}) (.{8}) (.{8}) .{4} )""",
    re.VERBOSE | re.DOTALL,
)
"""A superblock of version 0, 2 or 3 with 8-byte addresses, split around the file's size."""


class _Superblock(NamedTuple):
    """The header at the start of an HDF5 file."""

    length: int
    fields: bytes
    """Its bytes without the file's size and the checksum, which differ from file to file."""
    file_size: int

    @classmethod
    def of(cls, file: File) -> "_Superblock | None":
        if not (found := _SUPERBLOCK.match(file.read(0, 96))):
            return None
        before, size, after = filter(None, found.groups())
        return cls(found.end(), before + after, int.from_bytes(size, "little"))


class Traces:
    """Remembers each kind of reading from some files, and reuses it for files that match."""

    def __init__(self) -> None:
        self.worthwhile = False
        """Whether to trace at all. The caller sets it once there are files enough to repay that."""
        self._traces: Recent[_Trace] = Recent()
        self._superblock = functools.lru_cache(maxsize=1)(_Superblock.of)

    def read(self, file: File, kind: Hashable, read: Callable[[File], T]) -> T:
        """Returns `read(file)`, where `read` uses only `file.hdf5` and is the same for each `kind`.

        Files share the result, so the caller must copy whatever it changes or gives to users.
        """
        if not (self.worthwhile and file.path) or (superblock := self._superblock(file)) is None:
            return read(file)
        if trace := self._traces.use(kind, lambda own: own.if_true_of(file, superblock)):
            _ = file.hdf5  # HDF5 judges the superblock, and so whether the file is truncated.
            return cast(T, trace.result)
        result = read(file)
        if self._traces.wants(kind) and (trace := _Trace.of(file, superblock, read, result)):
            self._traces.add(kind, trace, 2 * sum(len(data) for _, data in trace.ranges))
        return result


@dataclass(frozen=True)
class _Trace:
    """The bytes that one reading took from a file: its superblock's fields, and other ranges."""

    result: object
    fields: bytes
    ranges: list[tuple[int, bytes]]
    """The offset and bytes of each. That in which a file last differed comes first."""
    end: int

    @classmethod
    def of(
        cls, file: File, superblock: _Superblock, read: Callable[[File], object], result: object
    ) -> "_Trace | None":
        """Traces `read`, or returns None if it does not give `result` again.

        It uses a fresh handle, since HDF5 would not read again what it has cached.
        """
        stream = _Tracing(file.stream)
        try:
            with contextlib.closing(File(cast(BinaryIO, stream), file.name)) as traced:
                # It differs where the reading followed a link into another file.
                if pickle.dumps(read(traced)) != pickle.dumps(result):
                    return None
        except (OSError, KeyError, RuntimeError, ValueError):
            return None
        start = superblock.length
        ranges = {(max(at, start), data[max(start - at, 0) :]) for at, data in stream.ranges}
        end = max(at + len(data) for at, data in ranges)
        return cls(result, superblock.fields, _joined(ranges), end)

    def if_true_of(self, file: File, superblock: _Superblock) -> "_Trace | None":
        """Returns this trace if the file has the same bytes."""
        if superblock.fields != self.fields or superblock.file_size < self.end:
            return None
        for number, (at, data) in enumerate(self.ranges):
            if file.read(at, len(data)) != data:
                self.ranges.insert(0, self.ranges.pop(number))
                return None
        return self


def _joined(ranges: Iterable[tuple[int, bytes]]) -> list[tuple[int, bytes]]:
    """Merges ranges that touch, so that they cost one read."""
    joined: list[tuple[int, bytes]] = []
    for at, data in sorted(ranges):
        if joined and at <= (end := joined[-1][0] + len(joined[-1][1])):
            first, before = joined.pop()
            at, data = first, before + data[end - at :]
        joined.append((at, data))
    return joined


class _Tracing(io.RawIOBase):
    """A stream that records the offset and the bytes of each read."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.ranges: list[tuple[int, bytes]] = []

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        view = memoryview(buffer).cast("B")
        at, data = self._stream.tell(), self._stream.read(len(view))
        view[: len(data)] = data
        self.ranges.append((at, data))
        return len(data)
