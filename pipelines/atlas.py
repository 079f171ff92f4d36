"""Stack h5ad samples into one atlas, without their doublets, and with count metrics.

python pipelines/atlas.py gs://bucket/samples/ gs://bucket/atlas.zarr [BEAM OPTIONS]
"""

import sys
from typing import Any

import apache_beam as beam

import beam_io


def drop_doublets(key: str, sample: Any) -> tuple[str, Any]:
    """Indexing a handle loads no matrix, so the cells that stay stream into the store."""
    doublets = sample.obs.get("predicted_doublet")
    return key, sample if doublets is None else sample[~doublets]


def run(sources: str, target: str, *beam_options: str) -> None:
    runner = None if beam_options else beam_io.LocalRunner()
    with beam.Pipeline(runner, argv=list(beam_options)) as pipeline:
        (
            pipeline
            | beam_io.ListFiles(sources)
            | beam_io.OpenH5AD()
            | beam.MapTuple(drop_doublets)
            | beam_io.WriteToAnnDataZarr(target, label="sample", index_unique="-", qc=True)
            | beam.Map(print)
        )


if __name__ == "__main__":
    run(*sys.argv[1:])
