"""Apache Beam transforms that turn archives of remote netCDF and h5ad files into Zarr."""

from importlib import import_module
from typing import TYPE_CHECKING

from beam_io.errors import (
    BeamIOError,
    DamagedStore,
    InvalidArgument,
    JobFailed,
    SchemaConflict,
    SourceChanged,
    StorageCheckFailed,
    TargetConflict,
    TooLarge,
    UnreadableFile,
)

if TYPE_CHECKING:
    from beam_io.engine.inputs import Offsets
    from beam_io.engine.target import WriteResult
    from beam_io.h5ad.read.opening import StagedAnnData
    from beam_io.local.runner import LocalRunner
    from beam_io.transforms.apply import Apply
    from beam_io.transforms.check_storage import CheckStorage
    from beam_io.transforms.combine import CombineDatasets
    from beam_io.transforms.rechunk import Rechunk
    from beam_io.transforms.reduce import Reduce
    from beam_io.transforms.sources import ListFiles, OpenH5AD, OpenNetCDF
    from beam_io.transforms.write_references import WriteReferences
    from beam_io.transforms.writers import WriteToAnnDataZarr, WriteToZarr

__all__ = [
    "Apply",
    "BeamIOError",
    "CheckStorage",
    "CombineDatasets",
    "DamagedStore",
    "InvalidArgument",
    "JobFailed",
    "ListFiles",
    "LocalRunner",
    "Offsets",
    "OpenH5AD",
    "OpenNetCDF",
    "Rechunk",
    "Reduce",
    "SchemaConflict",
    "SourceChanged",
    "StagedAnnData",
    "StorageCheckFailed",
    "TargetConflict",
    "TooLarge",
    "UnreadableFile",
    "WriteReferences",
    "WriteResult",
    "WriteToAnnDataZarr",
    "WriteToZarr",
]

# Importing Beam takes seconds, so these names load on first use.
_MODULES = {
    "Apply": "transforms.apply",
    "CheckStorage": "transforms.check_storage",
    "CombineDatasets": "transforms.combine",
    "ListFiles": "transforms.sources",
    "LocalRunner": "local.runner",
    "OpenH5AD": "transforms.sources",
    "OpenNetCDF": "transforms.sources",
    "Offsets": "engine.inputs",
    "Rechunk": "transforms.rechunk",
    "Reduce": "transforms.reduce",
    "StagedAnnData": "h5ad.read.opening",
    "WriteReferences": "transforms.write_references",
    "WriteResult": "engine.target",
    "WriteToAnnDataZarr": "transforms.writers",
    "WriteToZarr": "transforms.writers",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'beam_io' has no attribute {name!r}")
    return getattr(import_module(f"beam_io.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
