"""Runs the benchmarks, and rewrites their tables in docs/performance.md."""

import argparse
import json
import sys
from typing import Any

from benchmarks import atlas, network, report, speed
from benchmarks.measure import WORK, measure

PARTS = ("speed", "scaling", "network", "planning", "atlas")


def run_part(part: str, args: argparse.Namespace) -> dict[str, Any]:
    if part == "network":
        return {"downloads": network.downloads(args.scale), "latency": network.latency(args.scale)}
    if part == "atlas":
        return atlas.atlas()
    if part == "planning":
        runs = {
            name: measure([sys.executable, "-m", "benchmarks.planning", name])
            for name in ("files", "era5", "atlas")
        }
        return {name: speed.summary([run]) | json.loads(run.output) for name, run in runs.items()}
    results = {}
    for name in args.jobs:
        print(name, flush=True)
        if part == "scaling":
            results[name] = speed.scaling(name, (1, 10))
        else:
            results[name] = speed.compare(
                speed.JOBS[name], args.scale, args.runs, args.time_cap, args.pangeo_forge
            )
    return results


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
        results = run_part(part, args)
        # Jobs that were not run this time keep their last results.
        saved = WORK / f"{part}.json"
        results = (json.loads(saved.read_text()) if saved.exists() else {}) | results
        saved.write_text(json.dumps(results))
        report.publish(part, results)


if __name__ == "__main__":
    main()
