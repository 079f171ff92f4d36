"""Runs the benchmarks, and rewrites their tables in docs/performance.md."""

import argparse
import json
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from benchmarks import (
    atlas,
    cells,
    growing,
    network,
    overheads,
    references,
    report,
    reporting,
    speed,
)
from benchmarks.everyday import jobs as everyday
from benchmarks.measure import WORK, measure

PARTS = (
    "speed",
    "variations",
    "everyday",
    "overheads",
    "scaling",
    "network",
    "planning",
    "atlas",
    "cells",
    "references",
    "growing",
    "reports",
)
JOBS = (*speed.JOBS, *cells.GOALS, *everyday.JOBS)


def run_part(part: str, args: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    def chosen(names: Iterable[str]) -> list[str]:
        return [name for name in names if name in args.jobs]

    if part == "network":
        yield "downloads", network.downloads(args.scale)
        yield "latency", network.latency(args.scale)
    elif part == "overheads":
        yield from overheads.overheads(args.scale, args.runs)
    elif part == "growing":
        yield from growing.growing(args.scale, args.runs)
    elif part == "atlas":
        yield from atlas.atlas().items()
    elif part == "reports":
        yield from reporting.reports(atlas.STORE).items()
    elif part == "references":
        yield part, references.compare(args.scale, args.runs, args.time_cap)
    elif part == "cells":
        for name in chosen(cells.GOALS):
            yield name, cells.compare(name, args.scale, args.runs, args.time_cap)
    elif part == "everyday":
        for name in chosen(everyday.JOBS):
            print(name, flush=True)
            yield name, everyday.compare(name, args.scale, args.runs, args.time_cap)
    elif part == "planning":
        for name in ("files", "million", "era5", "atlas"):
            run = measure([sys.executable, "-m", "benchmarks.planning", name])
            yield name, speed.summary([run]) | json.loads(run.output)
    elif part == "scaling":
        yield from ((name, speed.scaling(name, (1, 10))) for name in chosen(speed.COPIES))
        yield from ((name, everyday.scaling(name)) for name in chosen(everyday.SCALED))
    else:
        for name in chosen(speed.COPIES if part == "speed" else speed.VARIATIONS):
            print(name, flush=True)
            job = speed.JOBS[name]
            yield name, speed.compare(job, args.scale, args.runs, args.time_cap, args.pangeo_forge)


def current_commit() -> str:
    """Returns the checkout's commit, with `-dirty` if the package has uncommitted changes."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments], cwd=report.DOCS.parent, text=True)

    changed = git("status", "--porcelain", "beam_io")
    return git("rev-parse", "--short", "HEAD").strip() + "-dirty" * bool(changed)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--scale", type=float, default=3)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument(
        "--time-cap", type=float, default=180, help="seconds before a peer is stopped"
    )
    parser.add_argument("--pangeo-forge", metavar="PYTHON", help="an interpreter that has it")
    args = parser.parse_args()
    if "speed" in args.parts and args.pangeo_forge is None:
        parser.error("the part speed needs --pangeo-forge")
    in_bucket = any(job.in_bucket for name, job in speed.VARIATIONS.items() if name in args.jobs)
    if "variations" in args.parts and in_bucket and not shutil.which("minio"):
        parser.error("the part variations needs minio on the PATH")
    commit = current_commit()
    for part in args.parts:
        # Jobs that are not run this time keep their last results, also if a later job fails.
        saved, stamps = WORK / f"{part}.json", WORK / f"{part}.commits.json"
        results, commits = (
            json.loads(f.read_text()) if f.exists() else {} for f in (saved, stamps)
        )
        for name, result in run_part(part, args):
            results[name], commits[name] = result, commit
            saved.write_text(json.dumps(results))
            stamps.write_text(json.dumps(commits))
        report.publish(part, results, commits)


if __name__ == "__main__":
    main()
