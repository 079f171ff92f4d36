"""Finds where each field of a GRIB file lies, and raises ValueError if the file is not whole.

ecCodes passes over a message that has lost its first bytes, and may crash on a section of the wrong
length. It also reads a message of several fields only in sequence, through a global switch.
"""

import re
from collections.abc import Iterator, Sequence

from beam_io.hdf5.files import File
from beam_io.text import KiB

Span = tuple[int, int]
"""The offset and the length of some bytes."""

_START = re.compile(rb"GRIB...[\x01\x02]", re.DOTALL)
_SECTIONS = re.compile(rb"\x01(\x02?\x03?\x04\x05\x06\x07)+")
"""The orders in which the numbered sections of a GRIB 2 message may come."""
_TEXT = re.compile(rb"[\0-\x04\t\r\n -~]*")
_MOST_PADDING = 32 * KiB
_MOST_FRAMING = 64
"""The most bytes between messages that are neither text nor zeros, as Fortran's record markers."""
_WORTH_SKIPPING = 64 * KiB
_EARLIER_BITMAP = b"\xfe"
_PERIOD_END = {b"\0\x08": slice(34, 41), b"\0\x0b": slice(37, 44)}
"""Where section 4 has the date on which an accumulation ends, in its commonest templates."""


def find_fields(file: File) -> Iterator[tuple[Span, ...]]:
    """Yields for each field the parts of the file that together are a message of it alone."""
    end = 0
    while (start := _next_message(file, end)) is not None:
        head = file.read(start, 16)
        size = int.from_bytes(head[8:]) if head[7] == 2 else _size_in_edition_1(file, start)
        if len(head) < 16 or (end := start + size) > file.size:
            raise ValueError(f"the message at byte {start:,} is truncated")
        if size < 20 or file.read(end - 4, 4) != b"7777":
            raise ValueError(f"the message at byte {start:,} lacks its end")
        fields = list(_fields_in_edition_2(file, start, end)) if head[7] == 2 else []
        yield from fields if len(fields) > 1 else [((start, size),)]


def read_field(file: File, spans: Sequence[Span]) -> bytes:
    """Returns the message that these parts of the file make."""
    first, *rest = (file.read(start, size) for start, size in spans if size)
    if not rest:
        return first
    return b"".join([first[:8], sum(size for _, size in spans).to_bytes(8), *rest])


def read_headers(file: File, spans: Sequence[Span]) -> bytes:
    """Returns a field's message without its packed values, or all of a small or GRIB 1 message."""
    (start, size), *rest = spans
    if rest or size < _WORTH_SKIPPING or file.read(start + 7, 1) != b"\x02":
        return read_field(file, spans)
    at = start + 16
    while (head := file.read(at, 5))[4] != 7:
        at += int.from_bytes(head[:4])
    kept = file.read(start, at - start)
    return kept[:8] + (len(kept) + 9).to_bytes(8) + kept[16:] + b"\0\0\0\x05\x077777"


def without_times(message: bytes) -> bytes:
    """Returns the bytes that say what a message holds and on which grid, but not for which time."""
    if message[7] == 1:
        end = 8 + int.from_bytes(message[8:11])
        end += int.from_bytes(message[end : end + 3]) if message[15] & 0x80 else 0
        return message[7:20] + message[25:32] + message[33:end]
    at, parts = 16, [message[6:8]]
    while (number := message[at + 4]) < 5:
        section = bytearray(message[at : at + int.from_bytes(message[at : at + 4])])
        at += len(section)
        if number == 1:
            del section[12:19]
        elif number == 4 and int.from_bytes(template := bytes(section[7:9])) <= 15:
            del section[_PERIOD_END.get(template, slice(0))], section[18:22]
        parts.append(bytes(section))
    return b"".join(parts)


def _next_message(file: File, end: int) -> int | None:
    """Returns the offset of the first message from `end` on, unless only padding is left."""
    if _START.match(file.read(end, 8)):
        return end
    ahead = file.read(end, _MOST_PADDING + 9)
    found = _START.search(ahead)
    gap = ahead[: found.start()] if found else ahead
    binary = b"" if _TEXT.fullmatch(gap) else gap.strip(b"\0")
    remains = len(binary) > _MOST_FRAMING or b"7777" in binary
    begun = gap.lstrip(b"\0") in (b"G", b"GR", b"GRI") or b"GRIB" in gap[-8:]
    if len(gap) > _MOST_PADDING or remains or begun:
        raise ValueError(f"bytes {end:,} to {end + len(gap):,} are no whole message")
    return end + len(gap) if found else None


def _size_in_edition_1(file: File, start: int) -> int:
    """Returns the length of a GRIB 1 message, whose sections must fit in it."""
    head = file.read(start, 16).ljust(16)
    size, at, length = int.from_bytes(head[4:7]), start + 8, 0
    # Flags say whether a grid and a bitmap come between the product and its values.
    for _ in range(2 + (head[15] >> 6).bit_count()):
        at += length
        length = int.from_bytes(file.read(at, 3))
    if size & 0x800000 and length < 120:
        # ECMWF counts a message of over 8 MiB in units of 120 bytes, less this remainder.
        return (size & 0x7FFFFF) * 120 - length + 4
    if start + size <= file.size and (length < 11 or at + length + 4 > start + size):
        raise ValueError(f"the sections of the message at byte {start:,} do not add up")
    return size


def _fields_in_edition_2(file: File, start: int, end: int) -> Iterator[tuple[Span, ...]]:
    """Yields the sections of each field. A field takes those that it lacks from the one before."""
    at, numbers = start + 16, b""
    latest: dict[int, Span] = {0: (start, 16), 8: (end - 4, 4)}
    bitmap = None
    while at < end - 4:
        head = file.read(at, 6)
        span, number = (at, max(int.from_bytes(head[:4]), 5)), head[4]
        at, numbers = at + span[1], numbers + head[4:5]
        latest[number] = span
        if number == 6 and head[5:] == b"\0":
            bitmap = span
        elif number == 6 and head[5:] == _EARLIER_BITMAP and bitmap:
            latest[6] = bitmap
        elif number == 7:
            yield tuple(latest[n] for n in sorted(latest))
    if at != end - 4 or not _SECTIONS.fullmatch(numbers):
        raise ValueError(f"the sections of the message at byte {start:,} do not add up")
