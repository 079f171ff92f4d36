"""Which checksum verifies the bytes that go to and come from S3, so that each is hashed once."""

import copy
import functools
import io
import re
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.asyn import sync

from beam_io.storage import checksums
from beam_io.storage.backend import Mode
from beam_io.text import KiB, MiB

_IN_PARTS = 100 * MiB
"""From this size on, s3fs uploads an object in several parts, each with botocore's checksums."""
_SENT_UNASKED = 256 * KiB
"""To ask for leave to send a smaller body takes longer than to send it in vain."""


def are_taken(fs: AbstractFileSystem) -> bool:
    """Says whether botocore's checksums are on. They are turned off for stores that refuse them."""
    config = fs.s3.meta.config
    settings = "request_checksum_calculation", "response_checksum_validation"
    return all(getattr(config, name, None) == "when_supported" for name in settings)


def of_object(
    head: dict[str, Any], bucket: str
) -> tuple[tuple[str, str] | None, tuple[str, str, int] | None]:
    """Returns the cheapest checksum in an answer to HEAD, as `Pin.checksum` or `Pin.of_parts`."""
    offered = {name: head.get(f"Checksum{name.upper()}", "") for name in checksums.LENGTHS}
    etag, _, parts = head["ETag"].strip('"').partition("-")
    covers_all = not parts or head.get("ChecksumType") == "FULL_OBJECT" or offered["crc64nvme"]
    if covers_all and (whole := checksums.cheapest(offered.items())):
        return whole, None
    for algorithm, text in offered.items():
        digest, _, count = text.partition("-")
        if count.isdigit() and (found := checksums.cheapest([(algorithm, digest)])):
            return None, (*found, int(count))
    # An ETag is no MD5 after an upload in parts, under a key, or in a directory bucket.
    keyed = "kms" in head.get("ServerSideEncryption", "") or "SSECustomerAlgorithm" in head
    opaque = parts or keyed or bucket.endswith("--x-s3")
    return ("md5", etag) if not opaque and re.fullmatch("[0-9a-f]{32}", etag) else None, None


def upload(fs: AbstractFileSystem, path: str, data: bytes, mode: Mode) -> None:
    """Writes an object with a checksum, so that the service refuses bytes that arrive altered.

    It is CRC-32, as is botocore's own: the most stores take it, and readers check it by default.
    """
    chosen = any(name.startswith("Checksum") for name in fs.s3_additional_kwargs)
    if chosen or len(data) >= _IN_PARTS or not are_taken(fs):
        fs.pipe_file(path, data, mode=mode)
        return
    crc32 = checksums.in_base64("crc32", data)
    answer = fs.pipe_file(path, data, mode=mode, ChecksumCRC32=crc32)
    # A service that does not know this checksum may ignore it, and then does not repeat it.
    if (answer or {}).get("ChecksumCRC32") == crc32:
        _rely_on_crc32(fs, fs.split_path(path)[0])


@functools.lru_cache(maxsize=256)
def _rely_on_crc32(fs: AbstractFileSystem, bucket: str) -> None:
    """Has later uploads checked by their CRC-32 alone, now that the service is known to check it.

    Until then botocore also signs each body's SHA-256, which both ends must compute.
    """
    client = sync(fs.loop, fs.get_s3, bucket)
    config = copy.copy(client.meta.config)
    config.s3 = {"payload_signing_enabled": False, **(config.s3 or {})}

    def unsigned(params: dict[str, Any], context: dict[str, Any], **_: object) -> None:
        if "x-amz-checksum-crc32" in params["headers"] and isinstance(params["body"], io.BytesIO):
            context["client_config"] = config
            # botocore has made a stream of the bytes, which aiohttp would copy twice.
            params["body"] = body = params["body"].getvalue()
            if len(body) < _SENT_UNASKED:
                params["headers"].pop("Expect", None)

    # On the loop's thread, which alone uses the client.
    register = client.meta.events.register_last
    fs.loop.call_soon_threadsafe(register, "before-call.s3.PutObject", unsigned, __name__)
