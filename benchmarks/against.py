"""The four jobs on this tree and on an earlier commit, taking turns.

python -m benchmarks.against COMMIT [--scale 3] [--runs 3]
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

from benchmarks.measure import inputs, measure, warm
from benchmarks.speed import JOBS, content_digest
from benchmarks.turns import summary

ROOT = Path(__file__).parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--jobs", nargs="+", default=["blocks", "series", "daily", "cells"])
    parser.add_argument("--scale", type=float, default=3)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", args.commit, "beam_io"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        trees = {args.commit: folder, "this tree": ROOT}
        for name in args.jobs:
            job, found, digests = JOBS[name], {tree: [] for tree in trees}, set()
            warm(sources := inputs(job.workload, args.scale))
            for run in range(args.runs):
                for tree in list(trees)[:: -1 if run % 2 else 1]:
                    # `python -m` looks in the working folder first.
                    found[tree].append(measure(["env", "-C", trees[tree], *job.command(sources)]))
                    digests |= set() if run else {content_digest(job)}
            if len(digests) > 1:
                raise RuntimeError(f"The two stores of {name} differ.")
            for tree, results in found.items():
                each, whole = ", ".join(f"{r.seconds:.1f}" for r in results), summary(results)
                memory = f"{whole['memory'] / 1e9:.2f} GB"
                print(f"{name}, {tree}: {whole['seconds']:.1f} s ({each}), {memory}", flush=True)


if __name__ == "__main__":
    main()
