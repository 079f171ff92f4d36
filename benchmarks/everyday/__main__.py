"""Runs one side of an everyday job once, and prints its processor time. It is for profiling."""

import argparse
import shlex
import sys
import tempfile
from pathlib import Path

from benchmarks.everyday.jobs import JOBS, OTHER_SHAPES
from benchmarks.measure import WORK, measure

parser = argparse.ArgumentParser(prog="python -m benchmarks.everyday", description=__doc__)
parser.add_argument("job", choices=JOBS)
parser.add_argument("--scale", type=float, default=3)
parser.add_argument("--only", choices=("beam_io", "peer"), default="beam_io")
parser.add_argument("--other-shape", action="store_true")
args = parser.parse_args()

job = (OTHER_SHAPES if args.other_shape else JOBS)[args.job]
folder = job.inputs(args.scale)
with tempfile.TemporaryDirectory(dir=WORK) as out:
    target = Path(out, "store.zarr")
    peer = [sys.executable, "-m", "benchmarks.everyday.peers", args.job, folder, target]
    command = peer if args.only == "peer" else job.command(folder, target)
    print(shlex.join(map(str, command)))
    run = measure(command, target=target)
print(f"{run.seconds:.1f} s, {run.processor:.1f} s of processor time, {run.memory / 1e9:.2f} GB")
