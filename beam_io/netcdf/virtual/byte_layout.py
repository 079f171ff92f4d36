"""How a file stores a variable's bytes, as far as references to them are concerned."""

from dataclasses import dataclass, replace

import numpy as np

from beam_io.engine.byte_ranges import Filters
from beam_io.engine.grid import Shape
from beam_io.netcdf.description import DatasetDescription
from beam_io.storage.referenced_files import ReferencedFile

COPY = "Copy the values instead, with WriteToZarr (or without --virtual)"


@dataclass(frozen=True)
class Storage:
    """Of a variable as the writer gets it, so after any selection. Most files have the same."""

    name: str
    dims: tuple[str, ...] = ()
    obstacle: str | None = None
    """Why no reference can give its values. It completes "in the file, it ..."."""
    filters: Filters = Filters()  # noqa: RUF009
    chunks: Shape = ()
    contiguous: bool = False
    """It has no chunks. `chunks` is then the largest box that is one run of bytes."""
    skipped: Shape = ()
    """How far into a chunk a selection starts."""
    blanks: int = 0
    """Chunks that were never written."""
    blank: bytes = b""
    """The value that those read as."""

    def blocked(self, obstacle: str) -> "Storage":
        return replace(self, obstacle=obstacle)

    def blank_value(self, dtype: np.dtype) -> np.ndarray:
        return np.frombuffer(self.blank or bytes(dtype.itemsize), dtype).reshape(())


@dataclass(frozen=True, slots=True)
class VirtualDescription(DatasetDescription):
    storages: tuple[Storage, ...] = ()
    referenced_files: tuple[ReferencedFile, ...] = ()

    def storage(self, name: str) -> Storage:
        found = (storage for storage in self.storages if storage.name == name)
        return next(found, None) or Storage(name, obstacle="is a coordinate that was loaded")
