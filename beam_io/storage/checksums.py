"""The checksums that storage services keep of an object, computed over the bytes that arrive."""

import base64
import functools
import hashlib
import importlib.util
from collections.abc import Callable, Iterable

import deflate
import google_crc32c

LENGTHS = {"crc32": 4, "crc32c": 4, "crc64nvme": 8, "sha256": 32, "sha1": 20, "md5": 16}
"""The bytes in each algorithm's digest. The algorithms are in the order of their cost."""


def digest(algorithm: str, blocks: Iterable[bytes]) -> bytes:
    """Returns the checksum of the blocks, one after the other."""
    if algorithm.startswith("crc"):
        return functools.reduce(_extender(algorithm), blocks, 0).to_bytes(LENGTHS[algorithm])
    state = hashlib.new(algorithm, usedforsecurity=False)
    for block in blocks:
        state.update(block)
    return state.digest()


def matches(checksum: tuple[str, str] | None, blocks: Iterable[bytes]) -> bool:
    """Reads all the blocks, and says whether they have a pin's checksum, if it has one."""
    if checksum is None:
        for _ in blocks:
            pass
        return True
    return digest(checksum[0], blocks).hex() == checksum[1]


def in_base64(algorithm: str, data: bytes) -> str:
    """Returns the checksum of an upload, as a service takes and reports it."""
    return base64.b64encode(digest(algorithm, [data])).decode()


def cheapest(offered: Iterable[tuple[str, str]]) -> tuple[str, str] | None:
    """Chooses among algorithms and their digests in base64, and returns one as a pin holds it."""
    found = {}
    for algorithm, text in offered:
        try:
            raw = base64.b64decode(text, validate=True)
        except ValueError:
            continue
        if len(raw) == LENGTHS.get(algorithm) and _is_installed(algorithm):
            found[algorithm] = raw.hex()
    return next(
        ((algorithm, found[algorithm]) for algorithm in LENGTHS if algorithm in found), None
    )


@functools.cache
def _is_installed(algorithm: str) -> bool:
    """Only S3 keeps a CRC-64, so its library comes with the s3 extra, and s3fs works without it."""
    return algorithm != "crc64nvme" or importlib.util.find_spec("anycrc") is not None


def _extender(algorithm: str) -> Callable[[int, bytes], int]:
    """Returns the function that continues a CRC over one more block."""
    if algorithm == "crc32c":
        return google_crc32c.extend
    if algorithm == "crc32":
        return lambda crc, block: deflate.crc32(block, crc)
    import anycrc

    model = anycrc.Model("CRC64-NVME")
    return lambda crc, block: model.calc(block, crc)
