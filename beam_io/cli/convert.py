"""beam-io netcdf and beam-io h5ad: running the pipeline here, or on the runner that is named."""

import argparse
import contextlib
import logging
import sys
import traceback
import uuid
from collections.abc import Iterator

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    GoogleCloudOptions,
    PipelineOptions,
    StandardOptions,
)

from beam_io import errors, events
from beam_io.cli import dataflow
from beam_io.cli.console import Console
from beam_io.cli.pipeline import Conversion
from beam_io.cli.quiet_runner import contained
from beam_io.engine.failures import job_error
from beam_io.local import host
from beam_io.local.runner import HostedRunner, worker_count
from beam_io.storage import machine, staging
from beam_io.storage.secrets import scrub
from beam_io.targets.catalogue import Catalogue
from beam_io.targets.stores import find_store
from beam_io.transforms.steps import refuse_dask


def convert(args: argparse.Namespace) -> int:
    """Runs the job, and returns the exit status. That is 1 if some of its stores have failed."""
    # The console prints the notes and the errors, so the libraries' own logging would repeat them.
    logging.disable(logging.CRITICAL)
    options = PipelineOptions(args.beam)
    runner = (options.view_as(StandardOptions).runner or "").lower()
    refuse_dask(runner)
    console = Console(args)
    try:
        with contextlib.closing(console), _explained():
            _run(args, runner, options, console)
    except errors.BeamIOError:
        if console.outcomes is None or not console.outcomes.failed:
            raise
    if (outcomes := console.outcomes) is not None:
        error = job_error(outcomes.failed, len(outcomes.results)) if outcomes.failed else None
        console.finish_stores(outcomes, error)
        if error is not None:
            print(f"{type(error).__name__}: {error}", file=sys.stderr)
            return 1
    elif console.result is not None:
        console.finish(console.result)
    return 0


def _run(args: argparse.Namespace, runner: str, options: PipelineOptions, console: Console) -> None:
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


def _run_here(args: argparse.Namespace, console: Console) -> None:
    workers = worker_count(args.workers)
    args.max_memory = args.max_memory or machine.memory_share(workers)
    events.listen(console)
    # The workers are forked after the transforms' imports, and before their checks start a thread.
    conversion = Conversion.of(args)
    with host.started(workers) as started, beam.Pipeline(HostedRunner(started)) as pipeline:
        conversion.like_the_store(console).apply(pipeline)
    if console.result is None and console.outcomes is None:
        raise errors.JobFailed("The runner finished without a result.")


def _run_on_dataflow(conversion: Conversion, options: PipelineOptions, console: Console) -> None:
    dataflow.refuse_local_places(conversion)
    conversion = conversion.like_the_store(console).with_lists_read()
    template = options.view_as(GoogleCloudOptions).template_location
    waits = conversion.args.wait and not template
    with _confirmed(conversion, console) if waits else contextlib.nullcontext():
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
        with _confirmed(conversion, console):
            conversion.apply(pipeline)
            events.listen(console)
            with contained():
                pipeline.run().wait_until_finish()
    finally:
        events.listen(None)
        staging.leave_temporary()


@contextlib.contextmanager
def _confirmed(conversion: Conversion, console: Console) -> Iterator[None]:
    """After the job, reads its result from the target and raises if there is none.

    A runner can report success for a job that it did not run.
    """
    conversion.writer.target = target = conversion.writer.target.watched_by(watcher_name())
    if isinstance(target, Catalogue):
        try:
            yield
        finally:
            console.outcomes = target.take_outcomes() or console.outcomes
        if console.outcomes is None:
            raise errors.JobFailed(
                "The runner finished, but no store was reported.\nSee the runner's log."
            )
        return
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


def watcher_name() -> str:
    """A fresh prefix for the job's name, by which the command knows the job's manifest."""
    return uuid.uuid4().hex[-16:]


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    """Raises a worker's own error in place of the exception that a runner wraps it in."""
    try:
        yield
    except Exception as error:
        if isinstance(error, errors.BeamIOError) and " [while running " not in str(error):
            raise
        text = "".join(traceback.format_exception(error)).strip()
        # An error that nobody foresaw keeps its traceback, for the bug report.
        unforeseen = errors.JobFailed(f"The job stopped before its commit.\n{scrub(text)}")
        raise errors.from_report(text) or unforeseen from None
