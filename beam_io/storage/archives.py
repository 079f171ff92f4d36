"""Reading zip and tar files: which members they have, and the bytes of one.

An archive's index is read once. Each member then knows where its bytes lie, so a worker fetches
just those. A compressed tar has no such places, and is first inflated once on each machine.
"""

import bz2
import contextlib
import itertools
import os
import re
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import BinaryIO

from beam_io.errors import TooLarge, UnreadableFile
from beam_io.limits import LIMITS
from beam_io.storage import compressed, copies, range_reader, staging, streams
from beam_io.storage.backend import NoRanges
from beam_io.storage.source import Source
from beam_io.storage.staging import NewCopy
from beam_io.text import MiB

MOST_MEMBERS = 250_000
_ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
_ZIP_HEADER = struct.Struct("<4s22xHH")
"""What precedes a member of a zip: a mark, and the lengths of its name and of further fields."""
_LONGEST_ZIP_HEADER = _ZIP_HEADER.size + 2 * 0xFFFF
_LONGEST_ZIP_END = 22 + 0xFFFF
_UTF8_NAME = 0x800
_BLOCK = 4 * MiB
_OCTAL = re.compile(rb"[1-7]")


def is_archive(head: bytes) -> bool:
    """Says whether a file that starts with these bytes is a zip or a tar."""
    if head.startswith(_ZIP_MAGIC):
        return True
    if not _OCTAL.search(head, 148, 156):  # No checksum is there, so none need be computed.
        return False
    try:
        tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True


def as_archive(source: Source) -> Source | None:
    """Returns the source in the form in which its members are read, or None if it is no archive."""
    head, source = streams.peek(source, lambda file: file.read(tarfile.BLOCKSIZE), whole=False)
    if not is_archive(head) and compressed.is_compressed(head) and not source.gzipped:
        if source.remote:
            source = copies.bound_to_its_bytes(source)
        head, source = copies.inflated_head(source), replace(source, gzipped=True)
    return source if is_archive(head) else None


@dataclass(frozen=True)
class Entry:
    """What an archive's index says of one member."""

    path: str
    size: int
    span: tuple[int, int]
    """The part of the archive that holds it, in a zip with its header."""
    crc: int | None = None
    zipped: tuple[int, int, bytes] | None = None
    """In a zip, its method of compression, its compressed size and the name in its header."""
    problem: str = ""
    """Why it cannot be read, in words that follow its name."""


def read_index(archive: Source) -> list[Entry]:
    """Returns all the archive's members but its folders, and refuses a damaged archive."""
    try:
        if streams.peek(archive, lambda file: file.read(4), whole=False)[0] not in _ZIP_MAGIC:
            with copies.local_path(archive) as path, open(path, "rb") as file:
                return _counted(_tar_entries(file, range_reader.has_ranges(archive)), archive)
        if range_reader.by_range(archive):
            with contextlib.suppress(NoRanges), range_reader.open_ranges(archive) as stream:
                return _counted(_zip_entries(stream), archive)
        with copies.local_path(archive) as path, open(path, "rb") as file:
            return _counted(_zip_entries(file), archive)
    except (zipfile.BadZipFile, tarfile.TarError, NotImplementedError, ValueError) as error:
        copies.discard(archive)
        raise UnreadableFile(
            f"{archive.name} is a truncated or damaged archive ({error}).\nFetch it again."
        ) from None


def _counted(entries: Iterator[Entry], archive: Source) -> list[Entry]:
    found = list(itertools.islice(entries, MOST_MEMBERS + 1))
    check_members(archive.name, len(found))
    return found


def check_members(name: str, members: int) -> None:
    if members > MOST_MEMBERS:
        raise TooLarge(
            f"{name} has more than {MOST_MEMBERS:,} members, which is the limit.\n"
            "Unpack it and list its files."
        )


def _path(name: str) -> str:
    """Returns a member's name as `unzip` would spell it: relative, and all printable."""
    parts = (part for part in name.replace("\\", "/").split("/") if part not in ("", ".", ".."))
    path = "/".join(parts) or "unnamed"
    return path if path.isprintable() else repr(path)[1:-1]


def _zip_entries(stream: BinaryIO) -> Iterator[Entry]:
    size = stream.seek(0, os.SEEK_END)
    with zipfile.ZipFile(stream) as file:
        infos = sorted(file.infolist(), key=lambda info: info.header_offset)
    # zipfile loses the entries that follow a damaged one. The zip's last record counts them.
    stream.seek(max(size - _LONGEST_ZIP_END, 0))
    stated = int.from_bytes(
        stream.read(_LONGEST_ZIP_END).rpartition(_ZIP_MAGIC[1])[2][6:8], "little"
    )
    if stated not in (0xFFFF, len(infos) % 2**16):
        raise ValueError(f"its index lists {len(infos):,} of {stated:,} members")
    ends = [*(info.header_offset for info in infos), size][1:]
    for info, end in zip(infos, ends, strict=True):
        start, packed = info.header_offset, info.compress_size
        if start < 0 or start + _ZIP_HEADER.size + packed > end:
            raise ValueError(f"{_path(info.filename)} overlaps another member, or the file's end")
        if not info.filename.endswith(("/", "\\")):
            span = start, min(end, start + _LONGEST_ZIP_HEADER + packed)
            name = info.orig_filename.encode("utf-8" if info.flag_bits & _UTF8_NAME else "cp437")
            how = info.CRC, (info.compress_type, packed, name), _zip_problem(info)
            yield Entry(_path(info.filename), info.file_size, span, *how)


def _zip_problem(info: zipfile.ZipInfo) -> str:
    if info.flag_bits & 1:
        return "is encrypted"
    if stat.S_ISLNK(info.external_attr >> 16):
        return "is a link"
    if info.compress_type not in _DECOMPRESSORS:
        return f"is compressed by zip's method {info.compress_type}, and not by deflate or bzip2"
    return ""


def _tar_entries(stream: BinaryIO, with_crc: bool) -> Iterator[Entry]:
    """Reads a tar's headers. It has no checksums, so for reads by range they are computed here."""
    with tarfile.open(fileobj=stream, mode="r:") as file:
        for info in file:
            if info.isdir():
                continue
            span, crc = (info.offset_data, info.offset_data + info.size), None
            if not (problem := _tar_problem(info)) and with_crc:
                crc = 0
                for block in _read(stream, *span):
                    crc = zlib.crc32(block, crc)
            yield Entry(_path(info.name), info.size, span, crc, problem=problem)
        end = file.offset
    # tarfile takes a header that is cut off or damaged for the end of the archive.
    size = stream.seek(0, os.SEEK_END)
    if size < end + tarfile.BLOCKSIZE:
        raise ValueError("it lacks the mark of its end")
    if any(block.strip(b"\0") for block in _read(stream, end, size)):
        raise ValueError(f"what follows byte {end:,} is no member")


def _tar_problem(info: tarfile.TarInfo) -> str:
    if info.issym() or info.islnk():
        return "is a link"
    if info.issparse():
        return "is stored as a sparse file"
    return "" if info.isfile() else "is a device or a pipe"


@dataclass(frozen=True)
class Member:
    """The `Maker` for a file that lies in an archive."""

    archive: Source
    entry: Entry

    @property
    def key(self) -> object:
        return copies.key_of(self.archive), self.archive.pin.stamp, self.entry

    def write(self, copy: NewCopy, name: str) -> None:
        """Extracts the member, and checks its size and its CRC-32."""
        archive, (start, stop), step = self.archive, self.entry.span, LIMITS.download_bytes
        step = max(step, _LONGEST_ZIP_HEADER)
        if range_reader.by_range(archive):
            with contextlib.suppress(NoRanges):
                spans = ((at, min(at + step, stop)) for at in range(start, stop, step))
                blocks = (copies.read_range(archive.location, archive.pin, *own) for own in spans)
                return self._extract(blocks, copy, name)
        # The archive is held first, so that it is not evicted to make room for its member.
        with copies.local_path(archive) as path, open(path, "rb") as file:
            staging.area(archive.staging).spare(path)
            return self._extract(_read(file, start, stop), copy, name)

    def _extract(self, blocks: Iterator[bytes], copy: NewCopy, name: str) -> None:
        entry, crc = self.entry, 0
        copy.restart()
        copy.expect(entry.size)
        try:
            if entry.zipped is not None:
                method, packed, own_name = entry.zipped
                blocks = _DECOMPRESSORS[method](_after_header(blocks, own_name, packed))
            for block in blocks:
                if copy.size + len(block) > entry.size:
                    raise ValueError(f"it holds more than the {entry.size:,} bytes that it states")
                copy.write(block)
                crc = crc if entry.crc is None else zlib.crc32(block, crc)
            if copy.size != entry.size or entry.crc not in (None, crc):
                raise ValueError("its size or its CRC-32 is not the one in the archive's index")
        except (ValueError, zlib.error, struct.error) as error:
            copies.discard(self.archive)
            raise UnreadableFile(
                f"{name} is damaged ({error}).\nFetch {self.archive.name} again."
            ) from None


def _read(file: BinaryIO, start: int, stop: int) -> Iterator[bytes]:
    for at in range(start, stop, _BLOCK):
        yield os.pread(file.fileno(), min(_BLOCK, stop - at), at)


def _after_header(blocks: Iterator[bytes], name: bytes, size: int) -> Iterator[bytes]:
    """Yields the `size` bytes that follow the header of a zip's member."""
    mark, length, extra = _ZIP_HEADER.unpack_from(first := next(blocks))
    if (mark, first[_ZIP_HEADER.size : _ZIP_HEADER.size + length]) != (_ZIP_MAGIC[0], name):
        raise ValueError("its header is not what the archive's index says")
    for block in itertools.chain([first[_ZIP_HEADER.size + length + extra :]], blocks):
        yield block[:size]
        if (size := size - len(block)) <= 0:
            return


def _inflated(blocks: Iterator[bytes]) -> Iterator[bytes]:
    state = zlib.decompressobj(-zlib.MAX_WBITS)
    for block in blocks:
        yield state.decompress(block, _BLOCK)
        while state.unconsumed_tail and not state.eof:
            yield state.decompress(state.unconsumed_tail, _BLOCK)
    yield state.flush()


def _bunzipped(blocks: Iterator[bytes]) -> Iterator[bytes]:
    state = bz2.BZ2Decompressor()
    for block in blocks:
        try:
            yield state.decompress(block, _BLOCK)
            while not (state.needs_input or state.eof):
                yield state.decompress(b"", _BLOCK)
        except (OSError, EOFError) as error:
            raise ValueError(error) from None


_DECOMPRESSORS = {
    zipfile.ZIP_STORED: lambda blocks: blocks,
    zipfile.ZIP_DEFLATED: _inflated,
    zipfile.ZIP_BZIP2: _bunzipped,
}
