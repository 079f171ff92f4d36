"""Submitting a conversion to Dataflow, with the package and worker sizes taken care of."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    GoogleCloudOptions,
    PipelineOptions,
    SetupOptions,
    StandardOptions,
    WorkerOptions,
)

from beam_io.cli.wheel import build_wheel
from beam_io.errors import InvalidArgument, StorageCheckFailed
from beam_io.storage import checks, listing
from beam_io.storage.faults import Fault
from beam_io.storage.location import Location
from beam_io.storage.source import Source, Staging
from beam_io.text import GiB, listed

SAMPLE = 256
"""The sources that are checked and measured at launch. The workers check them all."""
_SYSTEM_DISK_GB = 25
_USUAL_CORES = 4
_INFLATION = 4
"""How much larger than its file a dataset is assumed to be once loaded."""


def refuse_local_places(conversion: Any) -> None:
    args = conversion.args
    places = [("source", source.removeprefix("@")) for source in conversion.sources]
    places += [
        (role, getattr(args, role))
        for role in ("target", "cache", "scratch")
        if getattr(args, role)
    ]
    if local := [
        f"the {role} {place}" for role, place in places if Location.of(place).kind == "local"
    ]:
        raise StorageCheckFailed(
            f"Dataflow's workers cannot see this machine's disk: {listed(local)}.\n"
            "Use gs:// URLs. Sources may also be http(s):// or s3://."
        )


def submit(conversion: Any, options: PipelineOptions) -> dict[str, str]:
    refuse_local_places(conversion)
    cloud, setup = options.view_as(GoogleCloudOptions), options.view_as(SetupOptions)
    if missing := [f"--{name}" for name in ("project", "region") if not getattr(cloud, name)]:
        raise InvalidArgument(f"Dataflow needs {' and '.join(missing)} after the --.")
    _size_workers(conversion.args, _sample(conversion), options)
    with tempfile.TemporaryDirectory() as folder:
        # A custom image has the package already, and must match it in any case.
        if not options.view_as(WorkerOptions).sdk_container_image:
            setup.extra_packages = [*(setup.extra_packages or ()), str(build_wheel(Path(folder)))]
        setup.save_main_session = False
        pipeline = beam.Pipeline(options=options)
        conversion.apply(pipeline)
        result = pipeline.run()
    if cloud.template_location:
        # Under a Flex Template, the service reads the job from there and submits it itself.
        return {"job_id": "", "console": cloud.template_location}
    link = f"https://console.cloud.google.com/dataflow/jobs/{cloud.region}/{result.job_id()}?project={cloud.project}"
    return {"job_id": result.job_id(), "console": link}


def _sample(conversion: Any) -> list[Source]:
    args = conversion.args
    urls = _spread(listing.list_files(_spread(conversion.sources), args.storage_options))
    found = checks.pin_sources(
        [Location.of(url, args.storage_options) for url in urls], Staging(), args.max_concurrency
    )
    checks.raise_for([fault for fault in found if isinstance(fault, Fault)])
    sources = [source for source in found if isinstance(source, Source)]
    if local := [source.name for source in sources if not source.remote]:
        raise StorageCheckFailed(
            f"Dataflow's workers cannot see this machine's disk: {listed(local)}.\nUse gs:// URLs."
        )
    return sources


def _spread(items: Sequence[str]) -> list[str]:
    """Evenly spaced items, the first and the last among them."""
    if len(items) <= SAMPLE:
        return list(items)
    return [items[i * (len(items) - 1) // (SAMPLE - 1)] for i in range(SAMPLE)]


def _size_workers(args: Any, sample: Sequence[Source], options: PipelineOptions) -> None:
    """Each core holds a file and fetches the next. An unsampled one may be twice as large."""
    largest = max((source.pin.size or 0 for source in sample), default=0)
    workers, standard = options.view_as(WorkerOptions), options.view_as(StandardOptions)
    if workers.disk_size_gb is None:
        staged = args.staging_limit or 2 * 2 * largest * _USUAL_CORES
        workers.disk_size_gb = _SYSTEM_DISK_GB + max(math.ceil(staged / 1e9), 5)
    hints = list(standard.resource_hints or ())
    if workers.machine_type is None and not any(
        "min_ram" in hint.lower() or "minram" in hint.lower() for hint in hints
    ):
        loaded = 2 * min(_INFLATION * largest, 2 * GiB) if args.materialize == "memory" else 0
        per_process = args.max_memory or 2 * GiB + loaded
        standard.resource_hints = [*hints, f"min_ram={math.ceil((2 * per_process + GiB) / 1e9)}GB"]
