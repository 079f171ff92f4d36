"""Split the cells of h5ad samples into a training and a validation store, normalised and shuffled.

python pipelines/split.py samples/ train.zarr validation.zarr [BEAM OPTIONS]
"""

import sys
from typing import Any

import apache_beam as beam
import pandas as pd

import beam_io

ONE_IN = 10


def part(key: str, sample: Any, validation: bool = False) -> tuple[str, Any]:
    """A cell's name decides its side, so it keeps that when samples are added. Indexing a handle
    reads no matrix."""
    held_out = pd.util.hash_array(sample.obs_names.to_numpy(object)) % ONE_IN == 0
    return key, sample[held_out == validation]


def run(sources: str, training: str, validation: str, *beam_options: str) -> None:
    runner = None if beam_options else beam_io.LocalRunner()
    # Both stores get every file, and no filter drops genes, so they have the same genes.
    alike: dict[str, Any] = {
        "label": "sample",
        "index_unique": "-",
        "normalize": 1e4,
        "log1p": True,
    }
    with beam.Pipeline(runner, argv=list(beam_options)) as pipeline:
        samples = pipeline | beam_io.ListFiles(sources) | beam_io.OpenH5AD()
        (
            samples
            | "Training" >> beam.MapTuple(part)
            # The variable genes, and each gene's mean and std, come from the training cells alone.
            | "WriteTraining"
            >> beam_io.WriteToAnnDataZarr(training, n_top_genes=2000, shuffle=0, **alike)
        )
        (
            samples
            | "Validation" >> beam.MapTuple(part, validation=True)
            | "WriteValidation" >> beam_io.WriteToAnnDataZarr(validation, **alike)
        )


if __name__ == "__main__":
    run(*sys.argv[1:])
