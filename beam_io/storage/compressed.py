"""Files that are compressed as a whole, and how far they and archives may expand."""

import bz2
import contextlib
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator

from beam_io.errors import TooLarge, UnreadableFile
from beam_io.storage.staging import NewCopy
from beam_io.text import KiB, MiB, format_size

MOST_RATIO = 2000
"""A file may hold this many times its size. Deflate reaches 1,032 times, on fill values."""
ANY_RATIO_BYTES = 4096 * MiB
"""A file may hold this much however small it is, since bzip2 and xz go far beyond deflate."""
_FORMATS: dict[bytes, tuple[str, Callable[[str], io.BufferedIOBase]]] = {
    b"\x1f\x8b": ("gzip", gzip.GzipFile),
    b"BZh": ("bzip2", bz2.BZ2File),
    b"\xfd7zXZ\0": ("xz", lzma.LZMAFile),
}
_BLOCK = 4 * MiB
_USUAL_RATIO = 20
"""Few files expand further, so one that does is measured before more of it is written."""


def is_compressed(head: bytes) -> bool:
    return head.startswith(tuple(_FORMATS))


@contextlib.contextmanager
def opened(path: str, name: str) -> Iterator[io.BufferedIOBase]:
    """Opens a file as a stream of what it holds, whether or not it is compressed."""
    with open(path, "rb") as file:
        head = file.peek(8)
        found = next((own for magic, own in _FORMATS.items() if head.startswith(magic)), None)
        if found is None:
            yield file
            return
    try:
        with found[1](path) as stream:
            yield stream
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if getattr(error, "errno", None):  # It is the disk's fault, and not the file's.
            raise
        raise UnreadableFile(
            f"{name} is a truncated or damaged {found[0]} file ({error}).\nFetch it again."
        ) from None


def head_of(path: str, name: str) -> bytes:
    """Returns the first bytes of what the file holds."""
    with opened(path, name) as stream:
        return stream.read(64 * KiB)


def check_expansion(name: str, size: int, expanded: int) -> None:
    """Refuses a file of `size` bytes that holds too many."""
    if expanded > max(MOST_RATIO * size, ANY_RATIO_BYTES):
        raise TooLarge(
            f"{name} has {format_size(size)} and expands to at least {format_size(expanded)}. The "
            f"limit is {MOST_RATIO:,} times its size, or "
            f"{format_size(ANY_RATIO_BYTES)} if that is more.\n"
            "If you trust it, unpack it and list its files."
        )


def inflate(path: str, name: str, size: int, copy: NewCopy, check: Callable[[int], None]) -> None:
    """Writes what a compressed file of `size` bytes holds. `check` refuses a size that is too much.

    The file does not state how much that is, and must not fill the disk before it is refused.
    """
    usual = max(_USUAL_RATIO * size, _BLOCK)
    with opened(path, name) as stream:
        while copy.size <= usual and (block := stream.read(_BLOCK)):
            check(copy.size + len(block))
            copy.write(block)
        total = copy.size
        while block := stream.read(_BLOCK):
            check(total := total + len(block))
        if total > copy.size:
            copy.expect(total)
            stream.seek(copy.size)
            while block := stream.read(_BLOCK):
                copy.write(block)
