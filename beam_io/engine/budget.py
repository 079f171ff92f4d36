"""The memory budget for the steps that come before the plan.

Opening a file and planning hold a whole axis at once, so they estimate what that takes and refuse
before they start. `max_memory` is an option of the writer, and the opener never sees the writer.
But a runner fuses the two and sets the writer up first, so the writer announces it to the process.
"""

import weakref
from dataclasses import dataclass

from beam_io.engine.plan import PROCESS_BYTES, memory_budget, more_memory
from beam_io.errors import TooLarge
from beam_io.text import MiB, format_size

_NEGLIGIBLE = 16 * MiB
"""A step that takes less is covered by the allowance for the process, and the plan judges it."""
_announced: list["weakref.ref[Budget]"] = []


@dataclass(frozen=True)
class Budget:
    """A writer's `max_memory`, which `check_room` applies to all steps in the same process."""

    max_memory: int | None

    def announce(self) -> None:
        """Makes this the process's budget, until another is announced or its owner is gone."""
        _announced[:] = [weakref.ref(self)]


def has_room(size: int) -> bool:
    """Whether a worker can hold so many bytes beside the process itself."""
    return size <= _NEGLIGIBLE or PROCESS_BYTES + size <= _budget()


def check_room(doing: str, size: int) -> None:
    """Refuses a step that takes `size` bytes, if they do not fit. `doing` starts the message."""
    if not has_room(size):
        needed, budget = PROCESS_BYTES + size, _budget()
        raise TooLarge(
            f"{doing} would take a worker process {format_size(needed)}, and max_memory is "
            f"{format_size(budget)}.\nRaise {more_memory(needed)} and run fewer "
            "workers per machine, or use machines that have as much for each."
        )


def _budget() -> int:
    current = _announced[0]() if _announced else None
    return memory_budget(current.max_memory if current else None)
