"""What the planner is told of how a file stores each variable, to decide on references."""

from dataclasses import dataclass, replace

import numpy as np

from beam_io.engine.byte_ranges import Filters
from beam_io.engine.grid import Shape
from beam_io.netcdf.description import DatasetDescription
from beam_io.storage.referenced_files import ReferencedFile

COPY = "Copy the values instead, with WriteToZarr (or without --virtual)"
"""The remedy that every refusal of a reference offers."""


@dataclass(frozen=True)
class ByteLayout:
    """How the bytes of a variable lie in its file, after any selection by a step.

    It has no offsets, so that most files of an archive have equal ones.
    """

    name: str
    dims: tuple[str, ...] = ()
    obstacle: str | None = None
    """The reason why no reference can give its values. It completes "in the file, it ..."."""
    filters: Filters = Filters()  # noqa: RUF009
    chunks: Shape = ()
    contiguous: bool = False
    """Whether the file has it without chunks.

    `chunks` is then the largest box of adjacent bytes.
    """
    skipped: Shape = ()
    """How far into a chunk the selection starts, along each axis."""
    blanks: int = 0
    """The number of chunks that were never written."""
    blank: bytes = b""
    """The bytes of the value that unwritten chunks read as."""

    def blocked(self, obstacle: str) -> "ByteLayout":
        return replace(self, obstacle=obstacle)

    def blank_value(self, dtype: np.dtype) -> np.ndarray:
        return np.frombuffer(self.blank or bytes(dtype.itemsize), dtype).reshape(())


@dataclass(frozen=True, slots=True)
class VirtualDescription(DatasetDescription):
    """A dataset's description, with its variables' byte layouts and the files to refer to."""

    byte_layouts: tuple[ByteLayout, ...] = ()
    referenced_files: tuple[ReferencedFile, ...] = ()

    def byte_layout(self, name: str) -> ByteLayout:
        """Returns a variable's byte layout.

        An index has no block, and so gets one with an obstacle.
        """
        found = (byte_layout for byte_layout in self.byte_layouts if byte_layout.name == name)
        return next(found, None) or ByteLayout(name, obstacle="is a coordinate that was loaded")
