"""Large and small files from S3, GCS and HTTP, without and with a delay on each request.

    python -m benchmarks.buckets [JOB ...] [--services SERVICE ...] [--scale N]

A job from a bucket writes to the same server, and one from HTTP writes to the disk. MinIO,
fake-gcs-server and the web server run on loopback, so the time includes their work. The processor
time is only beam-io's. One more job, six times as large and with no relay in its way, sets S3
against the disk and against xarray + dask.
"""

import argparse
import contextlib
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import fsspec

from benchmarks.measure import TARGET, WORK, inputs, measure, warm
from benchmarks.relay import Relay
from benchmarks.speed import JOBS, Job, compare, content_digest
from benchmarks.turns import OURS, Effort, fastest, summary
from tests.support import services
from tests.support.server import Server

SCALES = {"blocks": 0.5, "daily": 0.5}
AGAINST_PEER = "blocks, S3 to S3"
EFFORT = Effort(all_peers=False)
SERVICES = ("S3", "GCS", "HTTP")
LATENCY = 0.03
HEADER = [
    *("Job", "From", "Time", "Processor", "Over the disk's"),
    *("Lead over xarray + dask", "Requests", "Time with 30 ms"),
]


@dataclass(frozen=True)
class _Service:
    """A running server that holds a job's sources."""

    url: str
    places: Callable[[str], tuple[str, object]]
    """Gives the sources' pattern and the target, for the URL by which the server is reached."""
    options: dict[str, str] = field(default_factory=dict)
    written: Callable[[], object] = lambda: TARGET
    empty: Callable[[], None] = lambda: None


@contextlib.contextmanager
def _serving(name: str, folder: Path) -> Iterator[_Service]:
    if name == "HTTP":
        with Server(folder) as server:
            yield _Service(server.url(), lambda url: (f"{url}/*.nc", TARGET))
        return
    scheme, start = ("s3", services.minio) if name == "S3" else ("gs", services.fake_gcs)
    with tempfile.TemporaryDirectory(dir=WORK) as home, start(Path(home)) as options:
        fs = fsspec.filesystem(scheme, use_listings_cache=False, **options)
        for bucket in ("sources", "stores"):
            fs.mkdir(bucket)
        for file in folder.iterdir():
            fs.pipe_file(f"sources/{file.name}", file.read_bytes())

        def empty() -> None:
            for key in fs.find("stores"):
                fs.rm_file(key)

        places = f"{scheme}://sources/*.nc", f"{scheme}://stores/store.zarr"
        url = options["endpoint_url"]
        yield _Service(url, lambda _: places, options, lambda: fs.get_mapper(places[1]), empty)


def _run(job: Job, service: _Service, latency: float) -> dict[str, Any]:
    service.empty()
    with Relay(service.url, latency) as relay:
        command = job.command(*service.places(relay.url))
        if service.options:
            options = service.options | {"endpoint_url": relay.url}
            command += ["--storage-options", json.dumps(options)]
        run = measure(command)
    return summary([run]) | {"requests": len(relay.requests)}


def _on_disk(job: Job, folder: Path, runs: int = 1) -> dict[str, Any]:
    """Returns the number of files, and the figures of the job from and to the disk."""
    warm(folder)
    disk = summary([measure(job.command(folder)) for _ in range(runs)])
    return {"files": sum(1 for _ in folder.iterdir()), "disk": disk}


def _against_peer(effort: Effort) -> dict[str, Any]:
    job = JOBS[AGAINST_PEER]
    on_disk = _on_disk(job, inputs(job.workload, effort.scale), effort.runs)
    tools = compare(AGAINST_PEER, effort)
    return on_disk | {"near": tools[OURS], "peer": tools[fastest(tools)]}


def buckets(
    jobs: Sequence[str] = (AGAINST_PEER, *SCALES),
    names: Sequence[str] = SERVICES,
    scale: float | None = None,
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each job's figures from each service. Its store must equal the disk's or the peer's.

    `scale` takes the place of each job's own.
    """
    for name in jobs:
        if name == AGAINST_PEER:
            yield name, _against_peer(replace(EFFORT, scale=scale or EFFORT.scale))
            continue
        job, folder = JOBS[name], inputs(JOBS[name].workload, scale or SCALES[name])
        on_disk, expected = _on_disk(job, folder), content_digest(job)
        for kind in names:
            with _serving(kind, folder) as service:
                near, far = (_run(job, service, latency) for latency in (0, LATENCY))
                if content_digest(job, service.written()) != expected:
                    raise RuntimeError(f"The stores of {name} from {kind} and the disk differ.")
            yield f"{name}, {kind}", on_disk | {"near": near, "far": far}


def rows(results: dict[str, dict[str, Any]]) -> list[list[str]]:
    """Returns the table of what `buckets` has yielded, with its header first."""

    def times(run: dict[str, Any]) -> list[str]:
        return [f"{run[key]:.1f} s" for key in ("seconds", "processor")]

    table = [HEADER]
    for name, result in results.items():
        job, _, service = name.partition(", ")
        title, disk, near = f"{job}, {result['files']:,} files", result["disk"], result["near"]
        if table[-1][0] != title:
            table.append([title, "disk", *times(disk), "", "", "", ""])
        if peer := result.get("peer"):
            rest = [f"{peer['seconds'] / near['seconds']:.2f}x", "", ""]
        else:
            far = result["far"]["seconds"]
            rest = ["", f"{near['requests']:,}", f"{far:.1f} s ({far / near['seconds']:.2f}x)"]
        over = f"{near['processor'] / disk['processor']:.2f}x"
        table.append([title, service, *times(near), over, *rest])
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.buckets", description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[AGAINST_PEER, *SCALES])
    parser.add_argument("--services", nargs="+", choices=SERVICES, default=SERVICES)
    parser.add_argument("--scale", type=float)
    args = parser.parse_args()
    for row in rows(dict(buckets(args.jobs, args.services, args.scale))):
        print(f"| {' | '.join(row)} |")
