"""The limit on what memory mode loads."""

from beam_io.errors import TooLarge
from beam_io.planning.plan import PROCESS_BYTES
from beam_io.storage import machine
from beam_io.text import format_size

ELEMENT_LIMIT = 2**31 - 2**27
"""Beam cannot move an element of 2 GiB, and a pickle is a little larger than its arrays."""


def check_loadable(name: str, size: int) -> None:
    # Beam pickles elements to measure them, which takes as much memory again.
    limit = min(ELEMENT_LIMIT, (machine.memory_share() - PROCESS_BYTES) // 2)
    if size > limit:
        raise TooLarge(
            f"{name} takes {format_size(size)} once loaded, and memory mode holds at most "
            f'{format_size(limit)} per file on this worker.\nUse materialize="staged", '
            "which reads a part at a time."
        )
