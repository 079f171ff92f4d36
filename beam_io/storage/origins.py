"""Asking a store for a file's version, and reading exactly that version."""

import base64
import os
import re
import stat as stat_module
from collections.abc import Iterator, Mapping
from typing import Any

from fsspec.asyn import sync

from beam_io.storage import faults, http, meter
from beam_io.storage.faults import Fault
from beam_io.storage.location import Location
from beam_io.storage.source import NoRanges, Pin, changed
from beam_io.text import MiB

Span = tuple[int, int] | None
WINDOW = 16 * MiB
"""Large files are fetched in ranges of this size, so a fault repeats little."""


def stat(location: Location) -> Pin:
    """One attempt to pin the file's current version."""
    return faults.attempt(location, lambda: _STAT.get(location.kind, _stat_any)(location))


def read(location: Location, pin: Pin, span: Span) -> Iterator[bytes]:
    """One attempt to read a range, or with None the whole file."""
    blocks = _READ.get(location.kind, _read_any)(location, pin, span)

    def advance() -> bytes | NoRanges | None:
        try:
            return next(blocks, None)
        except NoRanges as refusal:
            return refusal

    while True:
        try:
            block = faults.attempt(location, advance)
        except Fault as fault:
            if fault.kind == faults.MISSING:
                raise changed(location, "the pinned version is gone") from None
            raise
        if block is None:
            return
        if isinstance(block, NoRanges):
            raise block
        meter.add(len(block) if location.kind != "local" else 0)
        yield block


def read_range(location: Location, pin: Pin, start: int, stop: int) -> bytes:
    """Exactly these bytes of the pinned version, with retries. May raise NoRanges."""

    def once() -> bytes:
        data = b"".join(read(location, pin, (start, stop)))
        if len(data) != stop - start:
            detail = f"sent {len(data):,} of {stop - start:,} bytes"
            raise Fault(faults.UNAVAILABLE, location.name, detail)
        return data

    return faults.retrying(once)


def check_unchanged(location: Location, pin: Pin) -> None:
    """For stores that cannot pin a request: the size and modification time still hold."""
    try:
        now = stat(location)
    except Fault as fault:
        if fault.kind != faults.MISSING:
            raise
        raise changed(location, "it is gone, or this worker cannot see it") from None
    if (now.size, now.version) != (pin.size, pin.version):
        raise changed(location, "its size or modification time is new")


def _folder(location: Location) -> Fault:
    return Fault(faults.UNUSABLE, location.name, "it is a folder; list its files with ListFiles")


def _stat_local(location: Location) -> Pin:
    info = os.stat(location.url)
    if stat_module.S_ISDIR(info.st_mode):
        raise _folder(location)
    if not stat_module.S_ISREG(info.st_mode):
        raise Fault(faults.UNUSABLE, location.name, "it is not a regular file")
    if not os.access(location.url, os.R_OK):
        raise Fault(faults.FORBIDDEN, location.name, "no permission to read")
    return Pin(info.st_size, f"mtime {info.st_mtime_ns}")


def _info(location: Location) -> Mapping[str, Any]:
    fs, path = location.open()
    info = fs.info(path)
    if info["type"] == "directory":
        raise _folder(location)
    return info


def _stat_any(location: Location) -> Pin:
    info = _info(location)
    fields = ("etag", "ETag", "mtime", "LastModified", "last_modified", "modify", "created", "CRC")
    version = next((f"{field} {info[field]}" for field in fields if info.get(field)), "")
    return Pin(info["size"], version, ranges=False)


def _read_any(location: Location, pin: Pin, span: Span) -> Iterator[bytes]:
    if span:
        raise NoRanges
    fs, path = location.open()
    with fs.open(path, "rb") as file:
        yield from iter(lambda: file.read(WINDOW), b"")
    check_unchanged(location, pin)


def _stat_gcs(location: Location) -> Pin:
    info = _info(location)
    if info.get("contentEncoding") == "gzip":
        # GCS inflates such objects on the way, so their size and checksum do not apply.
        return Pin(None, str(info["generation"]), ranges=False)
    checksum = ("crc32c", base64.b64decode(info["crc32c"]).hex()) if info.get("crc32c") else None
    return Pin(info["size"], str(info["generation"]), checksum)


def _read_gcs(location: Location, pin: Pin, span: Span) -> Iterator[bytes]:
    fs, path = location.open()
    start, stop = span or (None, None)
    yield fs.cat_file(path, start=start, end=stop, generation=pin.version)


def _stat_s3(location: Location) -> Pin:
    fs, path = location.open()
    bucket, key, _ = fs.split_path(path)
    head = fs.call_s3("head_object", Bucket=bucket, Key=key, **fs.req_kw)
    # An ETag is the MD5 only of an object that was neither uploaded in parts nor given a key.
    keyed = "kms" in head.get("ServerSideEncryption", "") or "SSECustomerAlgorithm" in head
    md5 = None if keyed else re.fullmatch(r'"([0-9a-f]{32})"', head["ETag"])
    return Pin(head["ContentLength"], head["ETag"], ("md5", md5[1]) if md5 else None)


def _read_s3(location: Location, pin: Pin, span: Span) -> Iterator[bytes]:
    fs, path = location.open()
    bucket, key, _ = fs.split_path(path)
    request = {"Range": f"bytes={span[0]}-{span[1] - 1}"} if span else {}
    request |= fs.req_kw
    try:
        answer = fs.call_s3("get_object", Bucket=bucket, Key=key, IfMatch=pin.version, **request)
    except Exception as error:
        if faults.status_of(error) == 412:
            raise changed(location, f"it is no longer version {pin.version}") from None
        raise
    if answer["ETag"] != pin.version:
        raise changed(location, f"version {pin.version} became {answer['ETag']}")
    yield sync(fs.loop, answer["Body"].read)


_STAT = {"local": _stat_local, "http": http.stat, "gcs": _stat_gcs, "s3": _stat_s3}
_READ = {"http": http.read, "gcs": _read_gcs, "s3": _read_s3}
