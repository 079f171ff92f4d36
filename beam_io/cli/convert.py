"""beam-io netcdf and beam-io h5ad: one pipeline, here or on the runner that Beam's options name."""

import argparse
import contextlib
import io
import logging
import re
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions

from beam_io import errors, events
from beam_io.cli import dataflow
from beam_io.cli.arguments import OPENER, WRITER, keywords
from beam_io.cli.local import run_locally
from beam_io.cli.report import Report
from beam_io.storage import listing, machine, staging
from beam_io.storage.folder import open_folder
from beam_io.storage.location import Location
from beam_io.storage.secrets import scrub
from beam_io.text import GiB
from beam_io.transforms.common import dask_refusal
from beam_io.transforms.listing import ListFiles
from beam_io.transforms.openers import OpenH5AD, OpenNetCDF
from beam_io.transforms.writers import Write, WriteToAnnDataZarr, WriteToZarr
from beam_io.writing.manifest import Published


@dataclass(frozen=True)
class Conversion:
    """The transforms that the flags describe. Making it checks them, and touches no storage."""

    args: argparse.Namespace
    sources: list[str]
    opener: Any
    writer: Write

    @classmethod
    def of(cls, args: argparse.Namespace) -> "Conversion":
        netcdf = args.command == "netcdf"
        opening = keywords(args, OPENER)
        if args.dry_run:
            opening.pop("cache", None)  # Filling it would be a write.
        sources = [listing.absolute(source) for source in args.sources]
        opener = (OpenNetCDF if netcdf else OpenH5AD)(
            storage_options=args.storage_options, **opening
        )
        writer = (WriteToZarr if netcdf else WriteToAnnDataZarr)(
            args.target, storage_options=target_options(args), **keywords(args, WRITER)
        )
        writer.destination = replace(writer.destination, dry_run=args.dry_run)
        return cls(args, sources, opener, writer)

    def with_lists_read(self) -> "Conversion":
        """Workers elsewhere cannot read a list on this machine, so its lines go with the job."""
        sources = []
        for source in self.sources:
            local_list = source.startswith("@") and Location.of(source[1:]).kind == "local"
            sources += listing.read_list(source[1:]) if local_list else [source]
        return replace(self, sources=sources)

    def apply(self, pipeline: beam.Pipeline) -> None:
        files = ListFiles(*self.sources, storage_options=self.args.storage_options)
        _ = pipeline | files | self.opener | self.writer


def target_options(args: argparse.Namespace) -> Any:
    """--storage-options also serve a bucket target, unless they are plainly for other storage."""
    if args.target_options is not None:
        return args.target_options
    kinds = {Location.of(source).kind for source in args.sources if not source.startswith("@")}
    for_http = {"headers", "auth", "cookies", "ssl"} & set(args.storage_options or ())
    alike = kinds <= {"local", Location.of(args.target).kind}
    return args.storage_options if alike and not for_http else None


def convert(args: argparse.Namespace) -> None:
    # The report prints the notes and the errors, so the libraries' own logging would repeat them.
    logging.disable(logging.CRITICAL)
    options = PipelineOptions(args.beam)
    runner = (options.view_as(StandardOptions).runner or "").lower()
    if "dask" in runner:
        raise dask_refusal()
    report = Report(args)
    try:
        if args.dry_run or not args.beam:
            if "dataflow" in runner:
                dataflow.refuse_local_places(Conversion.of(args).with_lists_read())
            workers = args.workers or max(
                min(machine.cores(), machine.memory_limit() // GiB - 1), 1
            )
            args.max_memory = args.max_memory or machine.memory_share(workers)
            conversion = Conversion.of(args)
            _explained(lambda: run_locally(conversion.apply, workers, report))
        elif args.workers:
            raise errors.InvalidArgument(
                "--workers is for local runs. After --, use the runner's own option."
            )
        elif "dataflow" in runner:
            logging.disable(logging.WARNING)
            report.submitted(
                _explained(lambda: dataflow.submit(Conversion.of(args).with_lists_read(), options))
            )
            return
        else:
            _explained(
                lambda: _run_elsewhere(Conversion.of(args).with_lists_read(), options, report)
            )
    finally:
        report.close()
    report.finish()


def _run_elsewhere(conversion: Conversion, options: PipelineOptions, report: Report) -> None:
    # Left to itself, Beam would download its Prism runner.
    standard = options.view_as(StandardOptions)
    standard.runner = standard.runner or "FnApiRunner"
    folder = open_folder(conversion.writer.destination.location)
    pipeline = beam.Pipeline(options=options)
    conversion.apply(pipeline)
    before = Published.open(folder) if conversion.args.if_exists in ("append", "resume") else None
    events.listen(report)
    try:
        # Beam prints the traceback of a worker's error before it raises it.
        with contextlib.redirect_stderr(io.StringIO()):
            pipeline.run().wait_until_finish()
    finally:
        events.listen(None)
        staging.leave_temporary()
    # The store is the witness, since a runner can report success for a job that it did not run.
    if (stored := Published.open(folder)) is None:
        raise errors.JobFailed(
            f"The runner finished, but {folder.location.name} holds no store.\n"
            "See the runner's log."
        )
    if report.result is None:
        result = stored.manifest.result
        if before is not None and before.manifest.job == stored.manifest.job:
            result = type(result)(
                result.target, 0, 0, 0, 0, ("The store already has every source.",)
            )
        report("result", result)


def _explained(action: Callable[[], Any]) -> Any:
    """A runner wraps a worker's error in text of its own. This digs a deliberate one back out."""
    try:
        return action()
    except errors.BeamIOError:
        raise
    except Exception as error:
        # An error that nobody foresaw keeps its traceback, for the bug report.
        text = "".join(traceback.format_exception(error)).strip()
        found = re.findall(
            r"^beam_io\.[\w.]*\.(\w+): (.*?)(?=\n\n| \[while running|\n\tat |\Z)", text, re.M | re.S
        )
        if not found:
            raise errors.JobFailed(f"The job stopped before its commit.\n{scrub(text)}") from None
        name, message = found[0]
        raise getattr(errors, name, errors.StorageCheckFailed)(message.strip()) from None
