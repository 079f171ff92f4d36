"""pangeo-forge's transforms, under their names and arguments, on beam_io's machinery.

A recipe moves over by importing them from here rather than from `pangeo_forge_recipes.transforms`.
An argument that cannot be honoured is an error.
"""

from beam_io.recipes.open_files import OpenURLWithFSSpec, OpenWithKerchunk, OpenWithXarray
from beam_io.recipes.write_stores import (
    ConsolidateDimensionCoordinates,
    ConsolidateMetadata,
    StoreToZarr,
    WriteCombinedReference,
)

__all__ = [
    "ConsolidateDimensionCoordinates",
    "ConsolidateMetadata",
    "OpenURLWithFSSpec",
    "OpenWithKerchunk",
    "OpenWithXarray",
    "StoreToZarr",
    "WriteCombinedReference",
]


def injection_specs() -> dict[str, dict[str, str]]:
    """The arguments that pangeo-forge-runner should inject.

    It matches bare class names, so these equal pangeo-forge's own.
    """
    return {
        "StoreToZarr": {"target_root": "TARGET_STORAGE"},
        "WriteCombinedReference": {"target_root": "TARGET_STORAGE"},
        "OpenURLWithFSSpec": {"cache": "INPUT_CACHE_STORAGE"},
    }
