"""A pangeo-forge recipe whose own step does arithmetic, with only its import changed.

python -m benchmarks.everyday.recipe SOURCE_FOLDER TARGET
"""

import sys
from pathlib import Path

import apache_beam as beam
from pangeo_forge_recipes.patterns import pattern_from_file_sequence

from beam_io import LocalRunner
from beam_io.recipes import OpenURLWithFSSpec, OpenWithXarray, StoreToZarr

if __name__ == "__main__":
    folder, target = map(Path, sys.argv[1:])
    pattern = pattern_from_file_sequence(sorted(map(str, folder.iterdir())), "time")
    with beam.Pipeline(LocalRunner()) as pipeline:
        _ = (
            pipeline
            | beam.Create(pattern.items())
            | OpenURLWithFSSpec()
            | OpenWithXarray(file_type=pattern.file_type)
            | beam.MapTuple(lambda index, dataset: (index, dataset - 273.15))
            | StoreToZarr(
                combine_dims=pattern.combine_dim_keys,
                store_name=target.name,
                target_root=str(target.parent),
                target_chunks={"time": 30},
            )
        )
