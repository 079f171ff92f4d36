"""beam-io netcdf and beam-io h5ad: one pipeline, here or on the runner that Beam's options name."""

import argparse
import contextlib
import inspect
import logging
import traceback
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    GoogleCloudOptions,
    PipelineOptions,
    StandardOptions,
)

from beam_io import errors, events, functions
from beam_io.cli import dataflow
from beam_io.cli.arguments import OPENER, WRITER, keywords
from beam_io.cli.console import Console
from beam_io.cli.quiet_runner import contained
from beam_io.cli.stored_flags import carried_over
from beam_io.local import host
from beam_io.local.runner import HostedRunner, worker_count
from beam_io.netcdf.compute.label_ranges import Labels
from beam_io.netcdf.compute.selecting import Selection
from beam_io.storage import listing, machine, staging
from beam_io.storage.location import Location
from beam_io.storage.secrets import scrub
from beam_io.targets.stores import find_store
from beam_io.transforms.apply import Apply
from beam_io.transforms.sources import ListFiles, Open, OpenH5AD, OpenNetCDF
from beam_io.transforms.steps import Step, refuse_dask
from beam_io.transforms.write_references import WriteReferences
from beam_io.transforms.writers import Write, WriteToAnnDataZarr, WriteToZarr


@dataclass(frozen=True)
class Conversion:
    """The transforms that the flags describe. Making it checks them, and touches no storage."""

    args: argparse.Namespace
    sources: list[str]
    opener: Open
    steps: list[beam.PTransform]
    writer: Write

    @classmethod
    def of(cls, args: argparse.Namespace) -> "Conversion":
        netcdf = args.command == "netcdf"
        if not args.sources and not args.samples:
            raise errors.InvalidArgument("Give at least one SOURCE, or a sheet with --samples.")
        opening = keywords(args, OPENER)
        if args.dry_run:
            opening.pop("cache", None)  # Filling it would be a write.
        if virtual := netcdf and args.virtual:
            opening.setdefault("materialize", "ranges")
        sources = [listing.absolute(source) for source in args.sources]
        opener = (OpenNetCDF if netcdf else OpenH5AD)(
            storage_options=args.storage_options, **opening
        )
        writer = (_references if virtual else WriteToZarr if netcdf else WriteToAnnDataZarr)(
            args.target, storage_options=target_options(args), **keywords(args, WRITER)
        )
        if args.dry_run:
            writer.target = writer.target.for_dry_run()
        return cls(args, sources, opener, _steps(args) if netcdf else [], writer)

    def like_the_store(self, console: Console) -> "Conversion":
        """With the flags that an append or update takes from the store. This reads the target."""
        if not (flags := carried_over(self.args, self.writer.target)):
            return self
        console.carried(flags)
        return self.of(argparse.Namespace(**vars(self.args) | flags))

    def with_lists_read(self) -> "Conversion":
        """Workers elsewhere cannot read a list on this machine, so its lines go with the job."""
        sources = []
        for source in self.sources:
            local_list = source.startswith("@") and not Location.of(source[1:]).remote
            sources += listing.read_list(source[1:]) if local_list else [source]
        return replace(self, sources=sources)

    @property
    def listed(self) -> Sequence[str]:
        """The sources, or without any the files of the sample sheet."""
        sheet = self.opener.sheet if isinstance(self.opener, OpenH5AD) else None
        return self.sources or (sheet.urls if sheet else ())

    def apply(self, pipeline: beam.Pipeline) -> None:
        elements = pipeline
        if self.sources:
            elements |= ListFiles(*self.sources, storage_options=self.args.storage_options)
        for transform in (self.opener, *self.steps, self.writer):
            elements |= transform


def _references(target: str, **options: Any) -> Write:
    for name in options.keys() - inspect.signature(WriteReferences).parameters.keys():
        raise errors.InvalidArgument(
            f"--{name.replace('_', '-')} does not go with --virtual, since references keep the "
            "files' own bytes.\nLeave one of them out."
        )
    return WriteReferences(target, **options)


def _steps(args: argparse.Namespace) -> list[beam.PTransform]:
    steps = []
    if args.variables or args.sel or args.rename:
        labels = tuple((dim, Labels.of(text)) for dim, text in args.sel or ())
        selection = Selection(tuple(args.variables or ()), labels, tuple(args.rename or ()))
        steps.append("Select" >> Step(selection))
    if args.apply:
        steps.append(Apply(functions.load(args.apply)))
    return steps


def target_options(args: argparse.Namespace) -> dict[str, object] | None:
    """--storage-options also serve a bucket target, unless they are plainly for other storage."""
    if args.target_options is not None:
        return args.target_options
    sources = [Location.of(source) for source in args.sources if not source.startswith("@")]
    serve = Location.of(args.target).accepts_options_for(sources, args.storage_options or {})
    return args.storage_options if serve else None


def convert(args: argparse.Namespace) -> None:
    # The console prints the notes and the errors, so the libraries' own logging would repeat them.
    logging.disable(logging.CRITICAL)
    options = PipelineOptions(args.beam)
    runner = (options.view_as(StandardOptions).runner or "").lower()
    refuse_dask(runner)
    console = Console(args)
    with contextlib.closing(console), _explained():
        if args.dry_run or not args.beam:
            if "dataflow" in runner:
                dataflow.refuse_local_places(Conversion.of(args).with_lists_read())
            _run_here(args, console)
        elif args.workers:
            raise errors.InvalidArgument(
                "--workers is for local runs. After --, use the runner's own option."
            )
        elif "dataflow" in runner:
            _run_on_dataflow(Conversion.of(args).with_lists_read(), options, console)
        else:
            conversion = Conversion.of(args).like_the_store(console)
            _run_elsewhere(conversion.with_lists_read(), options, console)
    if console.result is not None:
        console.finish(console.result)


def _run_here(args: argparse.Namespace, console: Console) -> None:
    workers = worker_count(args.workers)
    args.max_memory = args.max_memory or machine.memory_share(workers)
    events.listen(console)
    # The workers are forked after the transforms' imports, and before their checks start a thread.
    conversion = Conversion.of(args)
    with host.started(workers) as started, beam.Pipeline(HostedRunner(started)) as pipeline:
        conversion.like_the_store(console).apply(pipeline)
    if console.result is None:
        raise errors.JobFailed("The runner finished without a result.")


def _run_on_dataflow(conversion: Conversion, options: PipelineOptions, console: Console) -> None:
    dataflow.refuse_local_places(conversion)
    conversion = conversion.like_the_store(console).with_lists_read()
    template = options.view_as(GoogleCloudOptions).template_location
    waits = conversion.args.wait and not template
    with _witnessed(conversion, console) if waits else contextlib.nullcontext():
        logging.disable(logging.WARNING)
        job = dataflow.submit(conversion, options)
        logging.disable(logging.CRITICAL)
        console.submitted(job.id if job else "", job.console if job else template, waits)
        if job and waits:
            job.wait()


def _run_elsewhere(conversion: Conversion, options: PipelineOptions, console: Console) -> None:
    # Left to itself, Beam would download its Prism runner.
    standard = options.view_as(StandardOptions)
    standard.runner = standard.runner or "FnApiRunner"
    pipeline = beam.Pipeline(options=options)
    try:
        with _witnessed(conversion, console):
            conversion.apply(pipeline)
            events.listen(console)
            with contained():
                pipeline.run().wait_until_finish()
    finally:
        events.listen(None)
        staging.leave_temporary()


@contextlib.contextmanager
def _witnessed(conversion: Conversion, console: Console) -> Iterator[None]:
    """Asks the target for the result: a runner can report success for a job that it did not run."""
    conversion.writer.target = target = conversion.writer.target.watched_by(_watcher())
    yield
    name, idle = target.location.name, target.take_idle_report()
    if (stored := find_store(target.location)) is None:
        raise errors.JobFailed(
            f"The runner finished, but {name} holds no store.\nSee the runner's log."
        )
    # Only the job's last step emits a result, so one that was heard here is proof too.
    own = stored.manifest.result if stored.manifest.job.startswith(target.watcher) else idle
    if (result := console.result or own) is None:
        raise errors.JobFailed(
            f"The runner finished, but the store in {name} is not this job's: the runner did not "
            "run it, or another job has committed since.\nSee the runner's log."
        )
    console("result", result)


def _watcher() -> str:
    return uuid.uuid4().hex[-16:]


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """A runner wraps a worker's error in an exception and text of its own."""
    try:
        yield
    except Exception as error:
        if isinstance(error, errors.BeamIOError) and " [while running " not in str(error):
            raise
        text = "".join(traceback.format_exception(error)).strip()
        # An error that nobody foresaw keeps its traceback, for the bug report.
        unforeseen = errors.JobFailed(f"The job stopped before its commit.\n{scrub(text)}")
        raise errors.from_report(text) or unforeseen from None
