"""Plays a range of seeds, and prints a tally. One seed alone also prints its storage calls."""

import argparse
import collections
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

from tests.faults.process import play, play_with_stores
from tests.faults.schedule import KINDS, Schedule

RESULTS = ("new", "old", "no store", "WRONG STORE", "HANG", "FAILED")
_ONLY = {
    "icechunk": "icechunk",
    "bucket": "in_bucket",
    "references": "references",
    "small": "small",
}


def _rows(outcome):
    job = outcome.schedule.job
    yield from outcome.struck or ["no fault struck"]
    yield from (f"job: {job.variant}", f"zarr_format: {job.zarr_format}")
    yield from (f"if_exists: {job.if_exists}", "in a bucket" if job.in_bucket else "on a disk")
    yield "in Icechunk" if job.icechunk else f"in {job.references or 'plain Zarr'}"
    yield from ["may be small"] * job.small
    yield "all schedules"


def _print(tally):
    others = sorted({row for row, _ in tally} - {*KINDS, "no fault struck", "all schedules"})
    print(f"{'':20}{'total':>7}", *(f"{result:>7}" for result in RESULTS), sep="  ")
    for row in (*KINDS, "no fault struck", *others, "all schedules"):
        counts = (f"{tally[row, result]:>{max(len(result), 7)}}" for result in RESULTS)
        print(f"{row:20}{sum(tally[row, r] for r in RESULTS):>7}", *counts, sep="  ")


def _with_stores(pool, seeds):
    struck, failed = collections.Counter(), 0
    for seed, (kinds, failure) in zip(seeds, pool.map(play_with_stores, seeds), strict=True):
        struck.update(kinds or ["no fault struck"])
        if failure:
            failed += 1
            print(f"FAILED: seed {seed}\n{failure}", flush=True)
    print(*(f"{kind:20}{total:>7}" for kind, total in sorted(struck.items())), sep="\n")
    print(f"{failed} of {len(seeds)} schedules failed.")
    return bool(failed)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument("seeds", help="like 0-9999, or 1234")
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--icechunk", action="store_true", help="only the seeds that write to it")
    parser.add_argument("--bucket", action="store_true", help="only the seeds that write to one")
    parser.add_argument("--references", action="store_true", help="only those that write them")
    parser.add_argument("--small", action="store_true", help="only those with a small store")
    parser.add_argument("--stores", action="store_true", help="jobs that write several stores")
    arguments = parser.parse_args()
    first, _, last = arguments.seeds.partition("-")
    seeds, tally, failed = range(int(first), int(last or first) + 1), collections.Counter(), False
    for flag, field in _ONLY.items():
        if getattr(arguments, flag):
            seeds = [seed for seed in seeds if getattr(Schedule.of(seed).job, field)]
    # Not forked, since importing icechunk has started threads.
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn")) as pool:
        if arguments.stores:
            return _with_stores(pool, seeds)
        outcomes = pool.map(play, seeds, chunksize=len(KINDS)) if last else [play(seeds[0], print)]
        for outcome in outcomes:
            tally.update((row, outcome.result) for row in _rows(outcome))
            seed = outcome.schedule.seed
            if outcome.failure:
                failed = True
                print(f"{outcome.result}: {outcome.schedule}\n{outcome.failure}", end="")
                print(f"Replay it with: make faults SEEDS={seed}\n", flush=True)
            if seed % 1000 == 999 or seed == seeds[-1]:
                print(f"\nSeeds {first} to {seed}, by the faults that struck and the store left:")
                _print(tally)
                sys.stdout.flush()
    return failed


if __name__ == "__main__":
    sys.exit(main())
