"""Runs the benchmarks, and rewrites their tables in docs/performance.md."""

import argparse
import json
import sys
from collections.abc import Iterator
from typing import Any

from benchmarks import atlas, network, report, speed
from benchmarks.measure import WORK, measure

PARTS = ("speed", "scaling", "network", "planning", "atlas")


def run_part(part: str, args: argparse.Namespace) -> Iterator[tuple[str, Any]]:
    if part == "network":
        yield "downloads", network.downloads(args.scale)
        yield "latency", network.latency(args.scale)
    elif part == "atlas":
        yield from atlas.atlas().items()
    elif part == "planning":
        for name in ("files", "era5", "atlas"):
            run = measure([sys.executable, "-m", "benchmarks.planning", name])
            yield name, speed.summary([run]) | json.loads(run.output)
    elif part == "scaling":
        yield from ((name, speed.scaling(name, (1, 10))) for name in args.jobs)
    else:
        for name in args.jobs:
            print(name, flush=True)
            job = speed.JOBS[name]
            yield name, speed.compare(job, args.scale, args.runs, args.time_cap, args.pangeo_forge)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--jobs", nargs="+", choices=speed.JOBS, default=list(speed.JOBS))
    parser.add_argument("--scale", type=float, default=3)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument(
        "--time-cap", type=float, default=180, help="seconds before a peer is stopped"
    )
    parser.add_argument(
        "--pangeo-forge", required=True, metavar="PYTHON", help="an interpreter that has it"
    )
    args = parser.parse_args()
    for part in args.parts:
        # Jobs that are not run this time keep their last results, also if a later job fails.
        saved = WORK / f"{part}.json"
        results = json.loads(saved.read_text()) if saved.exists() else {}
        for name, result in run_part(part, args):
            results[name] = result
            saved.write_text(json.dumps(results))
        report.publish(part, results)


if __name__ == "__main__":
    main()
