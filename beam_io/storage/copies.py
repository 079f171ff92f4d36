"""Turning a pinned source into a verified file on this machine."""

import contextlib
import itertools
import os
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import xxhash

from beam_io.errors import UnreadableFile
from beam_io.limits import LIMITS
from beam_io.storage import checksums, compressed, download_meter, faults, page_cache, staging
from beam_io.storage.backend import NoRanges, Pin, Span, changed
from beam_io.storage.faults import Fault
from beam_io.storage.location import Location
from beam_io.storage.source import Source
from beam_io.storage.staging import Copy, NewCopy
from beam_io.text import MiB
from beam_io.values import digest

_RANGES_AT_ONCE = 3


@contextlib.contextmanager
def local_path(source: Source) -> Iterator[str]:
    """Gives a path that holds the pinned version, inflated if gzipped, until the context ends."""
    if source.gzipped:
        with derived(source, "inflated", lambda copy: _inflate(source, copy)) as path:
            yield path
    elif source.remote or source.maker:
        with staged(source) as copy:
            yield copy.path
    else:
        source.location.backend.check_unchanged(source.pin)
        try:
            yield source.location.url
        except Exception:
            # A file that is overwritten mid-read can look damaged in any way.
            source.location.backend.check_unchanged(source.pin)
            raise
        source.location.backend.check_unchanged(source.pin)


@contextlib.contextmanager
def derived(source: Source, purpose: str, produce: Callable[[NewCopy], None]) -> Iterator[str]:
    """Gives the path of a file that `produce` makes from the source, once on each machine.

    The file is kept like a staged copy. `purpose` tells it from others made from that source.
    """
    key = digest(key_of(source), purpose, source.seen)
    with staging.area(source.staging).hold(key, source.name, produce) as copy:
        yield copy.path


@contextlib.contextmanager
def temporary(source: Source, produce: Callable[[NewCopy], None]) -> Iterator[str]:
    """Like `derived`, for a file that is removed when the context ends."""
    area, key = staging.area(source.staging), uuid.uuid4().hex
    try:
        with area.hold(key, source.name, produce) as copy:
            yield copy.path
    finally:
        area.discard(key)


@contextlib.contextmanager
def staged(source: Source) -> Iterator[Copy]:
    """Gives the source's copy in the staging folder, and downloads or makes it if need be."""
    area = staging.area(source.staging)

    def produce(copy: NewCopy) -> None:
        return source.maker.write(copy, source.name) if source.maker else _download(source, copy)

    for last_try in (False, True):
        with area.hold(key_of(source), source.name, produce) as copy:
            if _agrees(source, copy):
                yield copy
                return
        discard(source)
        if last_try:
            raise changed(source.location, "two reads of the same bytes differ")


def is_sound(source: Source) -> bool:
    """Says whether the file still holds the bytes that were read from the source before."""
    if source.remote:
        with staged(source):
            return True
    with local_path(source) as path, open(path, "rb") as file:
        return _agrees(source, Copy(path, os.path.getsize(path), staging.file_digest(file)))


def is_staged(source: Source) -> bool:
    return staging.area(source.staging).has(key_of(source))


def discard(source: Source) -> None:
    """Removes the staged copy, so that the next reader fetches the file afresh."""
    if source.remote or source.maker:
        staging.area(source.staging).discard(key_of(source))


def release(source: Source) -> None:
    """Frees the room of a sound copy, unless another process is still reading it."""
    staging.area(source.staging).discard_if_idle(key_of(source))


def page_out(source: Source) -> None:
    """Frees the memory that a copy takes. It stays on the disk, for any later reader."""
    path = staging.area(source.staging).folder / key_of(source)
    page_cache.write_behind(str(path), source.pin.size or 0)


def bound_to_its_bytes(source: Source) -> Source:
    """Stages the source, and returns one that accepts no other bytes on any machine."""
    with staged(source) as copy:
        return replace(source, seen=((0, copy.size, copy.digest),))


def key_of(source: Source) -> str:
    """Returns the name of the source's copy in the staging folder."""
    if source.maker:
        return digest(repr(source.maker.key))
    pin = source.pin
    return digest(source.location.url, source.location.name, pin.version, pin.size, pin.nonce)


def _agrees(source: Source, copy: Copy) -> bool:
    """Says whether the copy matches every digest in `source.seen`."""
    for start, stop, expected in source.seen:
        found = copy.digest
        if (start, stop) != (0, copy.size):
            with open(copy.path, "rb") as file:
                found = xxhash.xxh3_64_hexdigest(os.pread(file.fileno(), stop - start, start))
        if found != expected:
            return False
    return True


def read(location: Location, pin: Pin, span: Span) -> Iterator[bytes]:
    """Yields the bytes of a range, or with None of the whole file. It makes only one attempt."""
    blocks = location.backend.read(pin, span)
    try:
        while (block := faults.attempt(location, lambda: next(blocks, None))) is not None:
            download_meter.add(len(block) if location.remote else 0)
            yield block
    except Fault as fault:
        if fault.kind != "missing":
            raise
        raise changed(location, "the pinned version is gone") from None


def read_range(location: Location, pin: Pin, start: int, stop: int) -> bytes:
    """Returns exactly these bytes of the pinned version, with retries. It may raise `NoRanges`."""
    return b"".join(_range_blocks(location, pin, start, stop))


def _range_blocks(location: Location, pin: Pin, start: int, stop: int) -> list[bytes]:
    def once() -> list[bytes]:
        blocks = list(read(location, pin, (start, stop)))
        if (size := sum(map(len, blocks))) != stop - start:
            raise Fault.at(location, "unavailable", f"sent {size:,} of {stop - start:,} bytes")
        return blocks

    return faults.retrying(once)


def _download(source: Source, copy: NewCopy) -> None:
    """Fills the copy, and checks it against the pin's size and checksum."""
    location, pin = source.location, source.pin
    copy.expect(pin.size or 0)

    def written(blocks: Iterator[bytes]) -> Iterator[bytes]:
        for block in blocks:
            copy.write(block)
            yield block

    def fetch(blocks: Iterator[bytes]) -> None:
        copy.restart()
        matches = checksums.matches(pin.checksum, written(blocks))
        if pin.size is not None and copy.size != pin.size:
            raise Fault.at(location, "unavailable", f"sent {copy.size:,} of {pin.size:,} bytes")
        if (checksum := pin.checksum or pin.of_parts) and not (
            matches and _parts_match(source, copy)
        ):
            detail = f"the bytes it sends do not match its {checksum[0]} checksum"
            raise Fault.at(location, "unavailable", detail)

    if pin.ranges and (pin.size or 0) > LIMITS.download_bytes:
        try:
            return faults.retrying(lambda: fetch(_in_ranges(source)))
        except _Exhausted as error:
            raise error.args[0] from None
        except NoRanges:
            pass
    return faults.retrying(lambda: fetch(read(location, pin, None)))


def _in_ranges(source: Source) -> Iterator[bytes]:
    """Yields a large file's bytes in order, and fetches a few ranges of it at a time."""
    size, step = source.pin.size or 0, LIMITS.download_bytes
    at_once = 1 if source.origin.max_concurrency else _RANGES_AT_ONCE

    def fetch(start: int) -> list[bytes]:
        try:
            return _range_blocks(source.location, source.pin, start, min(start + step, size))
        except Fault as fault:
            raise _Exhausted(fault) from None

    starts = range(0, size, step)
    with ThreadPoolExecutor(at_once) as pool:
        for first in range(0, len(starts), at_once):
            yield from itertools.chain.from_iterable(pool.map(fetch, starts[first:][:at_once]))


class _Exhausted(Exception):
    """Carries a fault that has had its retries past the retries of the whole download."""


def _parts_match(source: Source, copy: NewCopy) -> bool:
    """Says whether the copy has the checksum of the parts that it was uploaded in, if any."""
    if source.pin.of_parts is None:
        return True
    algorithm, expected, _ = source.pin.of_parts

    def digests(sizes: list[int]) -> Iterator[bytes]:
        for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0)):
            blocks = (copy.read(at, min(MiB, stop - at)) for at in range(start, stop, MiB))
            yield checksums.digest(algorithm, blocks)

    cuts = source.location.backend.part_sizes(source.pin)
    return any(checksums.matches((algorithm, expected), digests(sizes)) for sizes in cuts)


def inflated_head(source: Source) -> bytes:
    """Returns the first bytes of what a compressed source holds, without inflating the rest."""
    with _compressed_path(source) as path:
        return compressed.head_of(path, source.name)


def _inflate(source: Source, copy: NewCopy) -> None:
    area = staging.area(source.staging)
    with _compressed_path(source) as path:
        size = os.path.getsize(path)

        def check(expanded: int) -> None:
            compressed.check_expansion(source.name, size, expanded)
            area.check_room(source.name, expanded)

        compressed.inflate(path, source.name, size, copy, check)


@contextlib.contextmanager
def _compressed_path(source: Source) -> Iterator[str]:
    try:
        with local_path(replace(source, gzipped=False)) as path:
            yield path
    except UnreadableFile:
        discard(source)
        raise
