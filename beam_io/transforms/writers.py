"""WriteToZarr and WriteToAnnDataZarr, which are one graph with two formats."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import apache_beam as beam
from apache_beam.pvalue import AsIter, AsSingleton

from beam_io.errors import BeamIOError, InvalidArgument, SchemaConflict, TooLarge
from beam_io.formats.netcdf.format import NetCDFFormat
from beam_io.formats.protocol import Format
from beam_io.planning.chunking import ChunkOption
from beam_io.storage import meter
from beam_io.transforms.bales import Bale, shared, unbaled
from beam_io.transforms.common import add, refuse_unsafe_runner, step, tagged
from beam_io.transforms.survey import survey
from beam_io.writing import prepare, tasks
from beam_io.writing.codec import require_zarr_3
from beam_io.writing.commit import commit
from beam_io.writing.destination import Destination
from beam_io.writing.receipts import Receipt
from beam_io.writing.scratch import Scratch

Place = str | os.PathLike[str]
_IN_MEMORY_SHUFFLES = {
    "FnApiRunner",
    "PrismRunner",
    "SwitchingDirectRunner",
    "BundleBasedDirectRunner",
}


class Write(beam.PTransform):
    def __init__(self, format: Format, destination: Destination) -> None:
        super().__init__()
        require_zarr_3(type(self).__name__)
        self._format, self.destination = format, destination

    def expand(self, elements: Any) -> Any:
        refuse_unsafe_runner(elements.pipeline)
        format, destination = self._format, self.destination.checked_at_launch()
        meter.take("result")  # What this process downloaded before is no part of this job.

        in_one_process = type(elements.pipeline.runner).__name__ in _IN_MEMORY_SHUFFLES
        spill_to = _scratch(destination).spill if in_one_process else None
        begin = partial(_begin, format, destination)
        found = survey(elements, format, begin, destination.check_access, spill_to)
        prepared = found.drafted | "Prepare" >> beam.FlatMap(
            _prepare, format, destination, AsSingleton(found.answers)
        ).with_outputs("pieces", "late", "receipts", "for_tasks", main="job")
        job = AsSingleton(prepared.for_tasks)
        batches = found.grouped_pieces(format, prepared.for_tasks, prepared.pieces)
        first = batches | "FirstPass" >> beam.FlatMap(_first_pass, job)
        second = (
            prepared.late
            | "GroupLateTasks" >> beam.GroupByKey()
            | "SecondPass" >> beam.FlatMap(_second_pass, job, AsIter(first))
        )
        reports = (prepared.receipts, first, second, *found.downloaded)
        return prepared.job | "Commit" >> beam.FlatMap(_commit, *map(AsIter, reports))


def _scratch(destination: Destination) -> Scratch:
    return Scratch(destination.scratch, destination.location, fingerprint="none")


@contextlib.contextmanager
def _tidy_if_refused(destination: Destination) -> Iterator[None]:
    try:
        yield
    except (SchemaConflict, TooLarge):
        with contextlib.suppress(BeamIOError):
            _scratch(destination).remove_spill()
        raise


def _begin(format: Format, destination: Destination, pool: Any) -> tuple[Any, Any]:
    with _tidy_if_refused(destination):
        drafted = prepare.begin(format, destination, pool)
    return drafted, drafted.draft.questions


@step
def _prepare(drafted: Any, format: Any, destination: Any, answers: Any) -> Iterator[Any]:
    with _tidy_if_refused(destination):
        prepared = prepare.prepare(format, destination, drafted.only(), answers.pool().items)
    yield Bale.of([job := prepared.job])
    yield tagged("for_tasks", Bale.of([job.for_tasks()]))
    yield tagged("receipts", prepared.receipt)
    for piece in prepared.constants:
        yield from (tagged("pieces", assigned) for assigned in job.assign(piece))
    yield from (tagged("late", pair) for pair in enumerate(job.pending(late=True)))


def _counted(receipt: Receipt) -> Receipt:
    add("bytes_written", receipt.written)
    add("chunks", receipt.chunks)
    return receipt


@step
def _first_pass(batch: Any, job: Any) -> Iterator[Any]:
    yield _counted(tasks.run_first_pass(shared(job), unbaled(batch[1])))


@step
def _second_pass(batch: Any, job: Any, _first_pass_is_over: Any) -> Iterator[Any]:
    yield _counted(tasks.run_second_pass(shared(job), batch[1]))


@step
def _commit(job: Any, earlier: Any, first: Any, second: Any, *downloads: Any) -> Iterator[Any]:
    surveyed = Receipt(downloaded=sum(size for sizes in downloads for size in sizes))
    yield commit(job.only(), [surveyed, *earlier, *first, *second])


class WriteToZarr(Write):
    """Combines `(key, xarray.Dataset)` into one Zarr store, and emits a `WriteResult`.

    Every conflict between datasets is found before anything is written, and the store opens
    only once it is complete.

        datasets | WriteToZarr("gs://bucket/tas.zarr", concat_dim="time", chunks={"time": 200})

    Args:
        target: A path or URL that every worker reaches.
        concat_dim: The dimension, or dimensions, along which datasets follow each other. By
            default those of pangeo-forge keys, or else the one unlimited or time dimension.
        chunks: Sizes by dimension (-1 or absent for all of it), or bytes like "100MiB".
        shards: The same for Zarr 3 shards. An absent dimension has one chunk per shard.
        encoding: By variable: `dtype`, `scale_factor`, `add_offset`, `_FillValue`, `units`...
        attrs: Attributes to set on the store.
        overlap: "error", or which of two overlapping datasets wins: "first" or "last".
        gaps: What a gap in a regular time axis gives: "warn", "error" or "ignore".
        missing: What a variable that some datasets lack gives: "error" or "fill".
        scratch: A shared place for rechunks that need two passes. By default beside the target.
        zarr_format: 3 or 2.
        compressor: "zstd", "lz4" or "none".
        max_memory: The budget of one worker process. By default its share of the machine.
        if_exists: "fail", "replace", "append" or "resume".
        storage_options: For the target's fsspec filesystem.
    """

    def __init__(
        self,
        target: Place,
        *,
        concat_dim: str | Sequence[str] | None = None,
        chunks: ChunkOption = None,
        shards: ChunkOption = None,
        encoding: Mapping[str, Mapping[str, Any]] | None = None,
        attrs: Mapping[str, Any] | None = None,
        overlap: str = "error",
        gaps: str = "warn",
        missing: str = "error",
        scratch: Place | None = None,
        zarr_format: int = 3,
        compressor: str = "zstd",
        max_memory: int | str | None = None,
        if_exists: str = "fail",
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        if shards is not None and zarr_format == 2:
            raise InvalidArgument("Zarr 2 has no shards. Drop shards, or use zarr_format=3.")
        super().__init__(
            NetCDFFormat.of(concat_dim, chunks, shards, encoding, attrs, overlap, gaps, missing),
            Destination.of(
                target, zarr_format, compressor, max_memory, if_exists, storage_options, scratch
            ),
        )


class WriteToAnnDataZarr(Write):
    """Stacks the cells of `(key, AnnData or handle)` into one store, and emits a `WriteResult`.

    No worker holds a whole matrix, and no step gathers all the cells.

        samples | WriteToAnnDataZarr("gs://bucket/atlas.zarr", label="sample", qc=True)

    Args:
        target: A path or URL that every worker reaches.
        join: "outer" keeps every gene, column and layer. "inner" keeps what all inputs have.
        label: The name of an obs column that says which input each cell came from.
        index_unique: A separator. Each cell's name gets it and its input's label as a suffix.
        chunk_rows: Cells per chunk of a matrix, on average if it is sparse.
        qc: Add scanpy's count metrics to obs and var.
        scratch: A shared place for the metrics' partial sums. By default beside the target.

    The other arguments are those of `WriteToZarr`.
    """

    def __init__(
        self,
        target: Place,
        *,
        join: str = "outer",
        label: str | None = None,
        index_unique: str | None = None,
        chunk_rows: int | None = None,
        qc: bool = False,
        scratch: Place | None = None,
        zarr_format: int = 3,
        compressor: str = "zstd",
        max_memory: int | str | None = None,
        if_exists: str = "fail",
        storage_options: Mapping[str, Any] | None = None,
    ) -> None:
        from beam_io.formats.h5ad.format import H5ADFormat

        destination = Destination.of(
            target, zarr_format, compressor, max_memory, if_exists, storage_options, scratch
        )
        format = H5ADFormat.of(
            join, label, index_unique, chunk_rows, qc, zarr_format == 3, destination.max_memory
        )
        super().__init__(format, destination)
