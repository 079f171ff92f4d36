"""What beam-io costs beyond its own best: at start-up, as a Python pipeline, and into Icechunk.

python -m benchmarks.overheads SOURCE_FOLDER    blocks as the README's pipeline
"""

import shutil
import sys
from collections.abc import Iterator
from typing import Any

from benchmarks.measure import BEAM_IO, TARGET, WORK, inputs, measure
from benchmarks.turns import OURS, Effort, summary, take_turns

IMPORTS = "import apache_beam, xarray, zarr, h5py"


def _pipeline(folder: str) -> None:
    import apache_beam as beam

    import beam_io

    with beam.Pipeline(beam_io.LocalRunner()) as pipeline:
        _ = (
            pipeline
            | beam_io.ListFiles(folder)
            | beam_io.OpenNetCDF()
            | beam_io.WriteToZarr(TARGET, concat_dim="time", chunks={"time": 200})
        )


def overheads(effort: Effort) -> Iterator[tuple[str, Any]]:
    # Not at the top, where the pipeline would pay for importing the peers' libraries.
    from benchmarks.speed import JOBS, content_digest

    shutil.rmtree(tiny := WORK / "tiny", ignore_errors=True)
    tiny.mkdir()
    for file in sorted(inputs("daily", effort.scale).iterdir())[:3]:
        shutil.copy(file, tiny)
    commands = [sys.executable, "-c", IMPORTS], [*BEAM_IO, "netcdf", tiny, "--target", TARGET]
    turns = [[measure(command) for command in commands] for _ in range(3 * effort.runs)]
    yield "start-up", [summary(list(own)) for own in zip(*turns, strict=True)]

    job, folder = JOBS["blocks, default flags"], inputs("climate", effort.scale)

    def digest() -> str:
        if not (TARGET / "snapshots").exists():
            return content_digest(job)
        import icechunk

        repository = icechunk.Repository.open(icechunk.local_filesystem_storage(str(TARGET)))
        return content_digest(job, repository.readonly_session("main").store)

    for name, other in {
        "pipeline": [sys.executable, "-m", "benchmarks.overheads", folder],
        "icechunk": [*job.command(folder), "--icechunk"],
    }.items():
        found = take_turns({OURS: job.command(folder), name: other}, folder, effort, digest)
        yield name, list(found.values())


if __name__ == "__main__":
    _pipeline(sys.argv[1])
