"""Reading an HDF5 file once for all files that have the same bytes where it was read.

What HDF5 makes of a file depends only on the bytes that it reads. A trace is a record of those
bytes. A result that was traced on one file holds for another that has the same ones, and comparing
them takes microseconds.
"""

import contextlib
import errno
import fcntl
import functools
import io
import os
import pickle
import re
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple, TypeVar, cast

import numpy as np
from numcodecs.jenkins import jenkins_lookup3

from beam_io.hdf5.files import File
from beam_io.hdf5.recent import Recent
from beam_io.text import KiB

T = TypeVar("T")

_SUPERBLOCK = re.compile(
    rb"""\x89HDF\r\n\x1a\n
    (?: (\x00.{4}\x08.{26}) (.{8}) (.{48})
      | ([\x02\x03]\x08.{18}) (.{8}) (.{8}) .{4} )""",
    re.VERBOSE | re.DOTALL,
)
"""A superblock of version 0, 2 or 3 with 8-byte addresses, split around the file's size."""
_FRONT_BYTES = 24 * KiB
_GUESSED_BYTES = 512
"""What HDF5 reads for an object's header before it knows the length."""


class _Front(NamedTuple):
    """The start of an HDF5 file, which has its superblock and mostly the rest of its header."""

    data: bytes
    length: int
    """The length of the superblock."""
    fields: bytes
    """The superblock without the file's size and the checksum, which differ from file to file."""
    file_size: int

    @classmethod
    def of(cls, file: File) -> "_Front | None":
        """Returns None for a file that HDF5 itself must judge, as it may refuse to open it."""
        if not (found := _SUPERBLOCK.match(data := file.read(0, _FRONT_BYTES))):
            return None
        before, size, after = filter(None, found.groups())
        front = cls(data, found.end(), before + after, int.from_bytes(size, "little"))
        is_intact = before[0] == 0 or _ends_in_checksum(found[0])
        return front if is_intact and front.file_size <= file.size and _is_free(file) else None


def _ends_in_checksum(data: bytes) -> bool:
    computed = jenkins_lookup3(np.frombuffer(data[:-4], np.uint8))
    return bool(computed == int.from_bytes(data[-4:], "little"))


def _is_free(file: File) -> bool:
    """Says whether no program is writing the file, by taking the lock that HDF5 would."""
    if os.environ.get("HDF5_USE_FILE_LOCKING") in ("FALSE", "0"):
        return True
    try:
        fcntl.flock(file.stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno == errno.ENOSYS
    return True


class Traces:
    """Remembers each kind of reading from some files, and reuses it for files that match."""

    def __init__(self) -> None:
        self.worthwhile = False
        """Whether to trace at all. The caller sets it once there are files enough to repay that."""
        self._traces: Recent[_Trace] = Recent()
        self._front = functools.lru_cache(maxsize=1)(_Front.of)

    def read(self, file: File, kind: Hashable, read: Callable[[File], T]) -> T:
        """Returns `read(file)`, where `read` uses only `file.hdf5` and is the same for each `kind`.

        Files share the result, so the caller must copy whatever it changes or gives to users.
        """
        if not (self.worthwhile and file.path) or (front := self._front(file)) is None:
            return read(file)
        if trace := self._traces.use(kind, lambda own: own.if_true_of(file, front)):
            return cast(T, trace.result)
        result = read(file)
        if self._traces.wants(kind) and (trace := _Trace.of(file, front, read, result)):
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
        cls, file: File, front: _Front, read: Callable[[File], object], result: object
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
        start = front.length
        ranges = {(max(at, start), data[max(start - at, 0) :]) for at, data in stream.ranges}
        end = max(at + len(data) for at, data in ranges)
        return cls(result, front.fields, _joined(ranges), end)

    def if_true_of(self, file: File, front: _Front) -> "_Trace | None":
        """Returns this trace if the file has the same bytes."""
        if front.fields != self.fields or front.file_size < self.end:
            return None
        for number, (at, data) in enumerate(self.ranges):
            if not front.data.startswith(data, at) and (
                at + len(data) <= len(front.data) or file.read(at, len(data)) != data
            ):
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
    """A stream that records the offset and the bytes of each read.

    What follows a short object header is often values. HDF5 gets zeros for that part of its read,
    so a reading that still gives its result is shown not to depend on them.
    """

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.ranges: list[tuple[int, bytes]] = []

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        view = memoryview(buffer).cast("B")
        at, data = self._stream.tell(), self._stream.read(len(view))
        needed = _without_surplus(data)
        view[: len(data)] = needed.ljust(len(data), b"\0")
        self.ranges.append((at, needed))
        return len(data)


def _without_surplus(data: bytes) -> bytes:
    """Returns the object header of version 2 with which a read starts, or else all of the read."""
    if not (data.startswith(b"OHDR\x02") and 5 < len(data) <= _GUESSED_BYTES):
        return data
    flags = data[5]
    # Four times and two limits for attributes may come before the size, which has 1 to 8 bytes.
    start = 6 + (16 if flags & 0x20 else 0) + (4 if flags & 0x10 else 0)
    stop = start + 2 ** (flags & 0x03)
    header = data[: stop + int.from_bytes(data[start:stop], "little") + 4]
    return header if _ends_in_checksum(header) else data
