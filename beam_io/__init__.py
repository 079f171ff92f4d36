"""Apache Beam transforms that turn archives of remote netCDF and h5ad files into Zarr."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from beam_io.errors import BeamIOError, SchemaConflict, StorageCheckFailed

if TYPE_CHECKING:
    from beam_io.transforms.checks import CheckStorage
    from beam_io.transforms.listing import ListFiles
    from beam_io.transforms.openers import OpenH5AD, OpenNetCDF
    from beam_io.transforms.rechunk import Rechunk
    from beam_io.transforms.writers import WriteToAnnDataZarr, WriteToZarr
    from beam_io.writing.result import WriteResult

__all__ = [
    "BeamIOError",
    "CheckStorage",
    "ListFiles",
    "OpenH5AD",
    "OpenNetCDF",
    "Rechunk",
    "SchemaConflict",
    "StorageCheckFailed",
    "WriteResult",
    "WriteToAnnDataZarr",
    "WriteToZarr",
]

# Importing Beam takes seconds, so these names load on first use.
_MODULES = {
    "CheckStorage": "transforms.checks",
    "ListFiles": "transforms.listing",
    "OpenH5AD": "transforms.openers",
    "OpenNetCDF": "transforms.openers",
    "Rechunk": "transforms.rechunk",
    "WriteResult": "writing.result",
    "WriteToAnnDataZarr": "transforms.writers",
    "WriteToZarr": "transforms.writers",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'beam_io' has no attribute {name!r}")
    return getattr(import_module(f"beam_io.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
