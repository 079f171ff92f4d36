"""Submitting a conversion to Dataflow, along with this package for its workers."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    GoogleCloudOptions,
    PipelineOptions,
    SetupOptions,
    WorkerOptions,
)

from beam_io.cli.pipeline import Conversion
from beam_io.cli.wait import DataflowJob
from beam_io.cli.wheel import build_wheel
from beam_io.cli.worker_sizes import size_workers
from beam_io.errors import InvalidArgument, StorageCheckFailed
from beam_io.storage import checks, listing
from beam_io.storage.backend import Options
from beam_io.storage.faults import Fault
from beam_io.storage.location import Location
from beam_io.storage.matrix_names import matrices
from beam_io.storage.member_names import possible_archives
from beam_io.storage.secrets import DATA_SUFFIX
from beam_io.storage.source import Source, Staging
from beam_io.targets.catalogue import Catalogue
from beam_io.text import listed
from beam_io.transforms import graph_secrets

SAMPLE = 256
"""The number of sources that are checked and measured at launch. The workers check them all."""


def refuse_local_places(conversion: Conversion) -> None:
    """Refuses what workers could not reach, and credentials that would go with the job."""
    args = conversion.args
    places = [("source", source.removeprefix("@")) for source in conversion.listed]
    places += [(role, getattr(args, role)) for role in ("target", "cache", "scratch")]
    _refuse([f"the {role} {url}" for role, url in places if url and not Location.of(url).remote])
    graph_secrets.refuse_secrets(conversion.sources, conversion.opener, conversion.writer)


def _refuse(local: list[str]) -> None:
    if local:
        raise StorageCheckFailed(
            f"Dataflow's workers cannot see this machine's disk: {listed(local)}.\n"
            "Use gs:// URLs. Sources may also be http(s):// or s3://."
        )


def submit(conversion: Conversion, options: PipelineOptions) -> DataflowJob | None:
    """Submits the job. Under a Flex Template it only writes it for the service, and returns
    None."""
    cloud, setup = options.view_as(GoogleCloudOptions), options.view_as(SetupOptions)
    if missing := [f"--{name}" for name in ("project", "region") if not getattr(cloud, name)]:
        raise InvalidArgument(f"Dataflow needs {' and '.join(missing)} after the --.")
    largest = max((source.pin.size or 0 for source in _sample(conversion)), default=0)
    size_workers(conversion.args, largest, options)
    with tempfile.TemporaryDirectory() as folder:
        # A custom image has the package already, and must match it in any case.
        if not options.view_as(WorkerOptions).sdk_container_image:
            setup.extra_packages = [*(setup.extra_packages or ()), str(build_wheel(Path(folder)))]
        setup.save_main_session = False
        pipeline = beam.Pipeline(options=options)
        conversion.apply(pipeline)
        result = pipeline.run()
    if cloud.template_location:
        return None
    return DataflowJob(result, pipeline.runner.dataflow_client, cloud.project, cloud.region)


def _sample(conversion: Conversion) -> list[Source]:
    """Checks and pins up to `SAMPLE` of the sources."""
    args = conversion.args
    urls = _spread(listing.list_files(_spread(conversion.listed), args.storage_options))
    found = checks.pin_sources(
        [Location.of(url, args.storage_options) for url in urls], Staging(), args.max_concurrency
    )
    found = [
        (_holder(url, args.storage_options) or own) if isinstance(own, Fault) else own
        for url, own in zip(urls, found, strict=True)
    ]
    faults = [fault for fault in found if isinstance(fault, Fault)]
    # Only the job can count all that is missing, and tell which of it may be left out.
    # Of many stores, a bad file fails only its own, unless none of the files can be read.
    if not isinstance(conversion.writer.target, Catalogue) or len(faults) == len(found):
        checks.raise_for([own for own in faults if own.kind != "missing" or not args.max_skipped])
    sources = [source for source in found if isinstance(source, Source)]
    _refuse([source.name for source in sources if not source.remote])
    return sources


def _holder(url: str, options: Options | None) -> Source | None:
    """Pins the archive of a member, or the matrix of a sample that is named by its prefix."""
    others = [archive for archive, _ in possible_archives(url)]
    others += [] if DATA_SUFFIX.search(url) else matrices(url)
    found = checks.pin_sources([Location.of(own, options) for own in others], Staging())
    return next((own for own in found if isinstance(own, Source) and not own.is_store), None)


def _spread(items: Sequence[str]) -> list[str]:
    """Evenly spaced items, the first and the last among them."""
    if len(items) <= SAMPLE:
        return list(items)
    return [items[i * (len(items) - 1) // (SAMPLE - 1)] for i in range(SAMPLE)]
