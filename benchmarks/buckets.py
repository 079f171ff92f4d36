"""Large and small files from S3, GCS and HTTP, without and with a delay on each request.

    python -m benchmarks.buckets [JOB ...] [--services SERVICE ...]

A job from a bucket writes to the same server, and one from HTTP writes to the disk. MinIO,
fake-gcs-server and the web server run on loopback, so the time includes their work. The processor
time is only beam-io's.
"""

import argparse
import contextlib
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import fsspec

from benchmarks.measure import TARGET, WORK, inputs, measure, warm
from benchmarks.relay import Relay
from benchmarks.speed import JOBS, Job, content_digest
from tests.support import services
from tests.support.server import Server

SCALES = {"blocks": 0.75, "daily": 0.5}
SERVICES = ("S3", "GCS", "HTTP")
LATENCY = 0.03
HEADER = ["Job", "From", "Time", "Processor", "Over the disk's", "Requests", "Time with 30 ms"]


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
    return {"seconds": run.seconds, "processor": run.processor, "requests": len(relay.requests)}


def buckets(
    jobs: Sequence[str] = tuple(SCALES), names: Sequence[str] = SERVICES
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each job's figures from each service. Its store must equal the one from the disk."""
    for name in jobs:
        job, folder = JOBS[name], inputs(JOBS[name].workload, SCALES[name])
        warm(folder)
        run, expected = measure(job.command(folder)), content_digest(job)
        disk = {"seconds": run.seconds, "processor": run.processor}
        for kind in names:
            with _serving(kind, folder) as service:
                near, far = (_run(job, service, latency) for latency in (0, LATENCY))
                if content_digest(job, service.written()) != expected:
                    raise RuntimeError(f"The stores of {name} from {kind} and the disk differ.")
            files = sum(1 for _ in folder.iterdir())
            yield f"{name}, {kind}", {"files": files, "disk": disk, "near": near, "far": far}


def rows(results: dict[str, dict[str, Any]]) -> list[list[str]]:
    """Returns the table of what `buckets` has yielded, with its header first."""
    table, seen = [HEADER], set()
    for name, result in results.items():
        job, _, service = name.partition(", ")
        title, disk = f"{job}, {result['files']:,} files", result["disk"]
        near, far = result["near"], result["far"]
        if job not in seen:
            seen.add(job)
            times = (f"{disk[key]:.1f} s" for key in ("seconds", "processor"))
            table.append([title, "disk", *times, "", "", ""])
        table.append(
            [
                title,
                service,
                *(f"{near[key]:.1f} s" for key in ("seconds", "processor")),
                f"{near['processor'] / disk['processor']:.2f}x",
                f"{near['requests']:,}",
                f"{far['seconds']:.1f} s ({far['seconds'] / near['seconds']:.2f}x)",
            ]
        )
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.buckets", description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(SCALES))
    parser.add_argument("--services", nargs="+", choices=SERVICES, default=SERVICES)
    args = parser.parse_args()
    for row in rows(dict(buckets(args.jobs, args.services))):
        print(f"| {' | '.join(row)} |")
