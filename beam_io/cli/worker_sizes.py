"""Dataflow workers that have the memory and the disk for a conversion."""

import argparse
import math
import re

from apache_beam.options.pipeline_options import (
    GoogleCloudOptions,
    PipelineOptions,
    StandardOptions,
    WorkerOptions,
)

from beam_io.errors import InvalidArgument
from beam_io.text import GiB, MiB

_CORES = 2
"""The cores of the machine that we choose. Dataflow runs one process on each."""
_USUAL_CORES = 4
"""The cores of a machine that the service chooses."""
_SYSTEM_DISK_GB = 25
_INFLATION = 4
"""How much larger than its file a dataset is assumed to be once loaded."""
_SSD = "compute.googleapis.com/projects//zones//diskTypes/pd-ssd"
_HAS_STANDARD_DISK = re.compile(r"(custom|n1|n2d?|e2|c2d?|t2[ad])-")
"""The machine families with a standard disk. Not all the newer ones take this SSD."""


def size_workers(args: argparse.Namespace, largest: int, options: PipelineOptions) -> None:
    """Sets the machine and disk options that the user has not, for sources of `largest` bytes."""
    _size_memory(args, largest, options)
    workers = options.view_as(WorkerOptions)
    if workers.disk_size_gb is None:
        named = re.search(r"-(\d+)\b", workers.machine_type or "")
        cores = int(named[1]) if named else _USUAL_CORES
        # Each core holds a file and fetches the next. An unsampled one may be twice as large.
        staged = args.staging_limit or 2 * 2 * largest * cores
        workers.disk_size_gb = _SYSTEM_DISK_GB + max(math.ceil(staged / 1e9), 5)
    # A standard disk moves 0.12 MB/s for each GB of its size: 4 MB/s at the smallest size here.
    if workers.disk_type is None and _HAS_STANDARD_DISK.match(workers.machine_type or "n1-"):
        workers.disk_type = _SSD


def _size_memory(args: argparse.Namespace, largest: int, options: PipelineOptions) -> None:
    workers, standard = options.view_as(WorkerOptions), options.view_as(StandardOptions)
    cloud, hints = options.view_as(GoogleCloudOptions), list(standard.resource_hints or ())
    if hints and cloud.flexrs_goal:
        raise InvalidArgument(
            "Dataflow takes no --resource_hints with --flexrs_goal. Give --machine_type instead, "
            "or leave the choice to beam-io."
        )
    if workers.machine_type or any("minram" in hint.lower().replace("_", "") for hint in hints):
        return
    loaded = 2 * min(_INFLATION * largest, 2 * GiB) if args.materialize == "memory" else 0
    per_process = args.max_memory or 2 * GiB + loaded
    if hints or "enable_prime" in (cloud.dataflow_service_options or ()):
        # The service chooses the machine, and the hint is for all of its cores together.
        gigabytes = math.ceil((_USUAL_CORES * per_process + GiB) / 1e9)
        standard.resource_hints = [*hints, f"min_ram={gigabytes}GB"]
    else:
        workers.machine_type = _machine_type(_CORES * per_process + GiB)


def _machine_type(memory: int) -> str:
    if memory <= _CORES * 4 * GiB:
        return f"n2-standard-{_CORES}"
    if memory <= _CORES * 8 * GiB:
        return f"n2-highmem-{_CORES}"
    return f"n2-custom-{_CORES}-{math.ceil(memory / GiB) * GiB // MiB}-ext"
