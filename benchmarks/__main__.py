"""Runs the benchmarks. At the full scale it also rewrites their tables in docs/performance.md."""

import argparse
import json
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterator
from typing import Any

from benchmarks import (
    atlas,
    buckets,
    cells,
    clusters,
    growing,
    network,
    overheads,
    report,
    reporting,
    speed,
)
from benchmarks.everyday import jobs as everyday
from benchmarks.jobs import JOBS
from benchmarks.measure import WORK, measure
from benchmarks.turns import Effort, summary

PARTS = (
    "jobs",
    "shapes",
    "buckets",
    "clusters",
    "overheads",
    "scaling",
    "network",
    "planning",
    "atlas",
    "loader",
    "growing",
    "reports",
)
QUICK_SCALE = 1.5


def run_part(part: str, jobs: Collection[str], effort: Effort) -> Iterator[tuple[str, Any]]:
    match part:
        case "jobs":
            for name in jobs:
                print(name, flush=True)
                yield name, JOBS[name].run(effort)
        case "shapes":
            for name in (name for name in everyday.OTHER_SHAPES if name in jobs):
                print(name, flush=True)
                yield name, everyday.compare(name, everyday.OTHER_SHAPES[name], effort)
        case "buckets":
            yield from buckets.buckets()
        case "clusters":
            yield from clusters.clusters()
        case "overheads":
            yield from overheads.overheads(effort)
        case "scaling":
            yield from ((n, speed.scaling(n, (1, 10))) for n in speed.COPIES if n in jobs)
            yield from ((n, everyday.scaling(n)) for n in everyday.SCALED if n in jobs)
        case "network":
            yield "downloads", network.downloads(effort.scale)
            yield "latency", network.latency(effort.scale)
        case "planning":
            for name in ("files", "million", "era5", "atlas"):
                run = measure([sys.executable, "-m", "benchmarks.planning", name])
                yield name, summary([run]) | json.loads(run.output)
        case "atlas":
            yield from atlas.atlas().items()
        case "loader":
            yield part, cells.loader(effort)
        case "growing":
            yield from growing.growing(effort.scale, effort.runs)
        case "reports":
            yield from reporting.reports(atlas.STORE).items()


def current_commit() -> str:
    """Returns the last commit that changed the package, with `-dirty` if it has changed since."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=report.DOCS.parent, text=True)

    changed = git("status", "--porcelain", "beam_io")
    return git("log", "-1", "--format=%h", "beam_io").strip() + "-dirty" * bool(changed)


def record(part: str, measured: Iterator[tuple[str, Any]]) -> None:
    """Saves each result as it comes, and publishes them with those of jobs that were not run."""
    commit, saved, stamps = current_commit(), WORK / f"{part}.json", WORK / f"{part}.commits.json"
    results, commits = (json.loads(f.read_text()) if f.exists() else {} for f in (saved, stamps))
    for name, result in measured:
        results[name], commits[name] = result, commit
        saved.write_text(json.dumps(results))
        stamps.write_text(json.dumps(commits))
    report.publish(part, results, commits)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--quick",
        action="store_true",
        help="each job once at half its size, beside its fastest peer",
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, help="all, or with --quick the jobs")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument(
        "--scale", type=float, help=f"{Effort.scale}, or with --quick {QUICK_SCALE}"
    )
    parser.add_argument("--runs", type=int, help=f"{Effort.runs}, or with --quick 1")
    parser.add_argument(
        "--time-cap", type=float, default=Effort.time_cap, help="seconds before a peer is stopped"
    )
    parser.add_argument("--pangeo-forge", metavar="PYTHON", help="an interpreter that has it")
    args = parser.parse_args()
    parts = args.parts or (["jobs"] if args.quick else PARTS)
    runs = args.runs or (1 if args.quick else Effort.runs)
    scale = args.scale or (QUICK_SCALE if args.quick else Effort.scale)
    effort = Effort(scale, runs, args.time_cap, not args.quick, args.pangeo_forge)
    copies = [speed.JOBS[name] for name in args.jobs if name in speed.JOBS and "jobs" in parts]
    if not (args.quick or args.pangeo_forge) and any("pangeo-forge" in j.peers for j in copies):
        parser.error("these jobs need --pangeo-forge or --quick")
    servers = ["minio"] if any(job.in_bucket for job in copies) else []
    for server in ["minio", "fake-gcs-server"] if "buckets" in parts else servers:
        if not shutil.which(server):
            parser.error(f"these jobs need {server} on the PATH")
    for part in parts:
        results = run_part(part, args.jobs, effort)
        if scale == Effort.scale:
            record(part, results)
        else:
            report.show(part, dict(results))
            print(f"The targets and the documented figures are for scale {Effort.scale}.")


if __name__ == "__main__":
    main()
