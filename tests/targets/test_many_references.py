"""What it takes to commit many references to Icechunk."""

import re
import subprocess
import sys

import netCDF4
import numpy as np
import pytest

from beam_io import TooLarge, events
from beam_io.limits import LIMITS
from tests.support import ROOT, references


def tiny_chunks(folder, files, steps, cells, name="v"):
    """Files in which each value is a chunk. The values count up."""
    paths = [folder / f"f{number}.nc" for number in range(files)]
    for number, path in enumerate(paths):
        with netCDF4.Dataset(path, "w") as file:
            file.createDimension("time", None)
            file.createDimension("x", cells)
            file.createVariable("time", "i4", "time")[:] = np.arange(steps) + number * steps
            values = np.arange(steps * cells).reshape(steps, cells) + number * steps * cells
            file.createVariable(name, "i4", ("time", "x"), chunksizes=(1, 1))[:] = values
    return paths


def test_a_large_array_gets_several_manifests(tmp_path, monkeypatch):
    monkeypatch.setattr(LIMITS, "manifest_references", 100)
    files, target = tiny_chunks(tmp_path, 3, 20, 10, "v (é+1)"), tmp_path / "a.icechunk"
    references.write(files, target)
    assert len(list((target / "manifests").iterdir())) == 600 // 100 + 1  # One is for time.
    np.testing.assert_array_equal(references.read(target)["v (é+1)"].values.ravel(), range(600))


@pytest.mark.slow
def test_a_commit_that_would_not_fit_is_refused_before_any_write(tmp_path):
    files, target = tiny_chunks(tmp_path, 2, 250, 200), tmp_path / "a.icechunk"
    with pytest.raises(TooLarge, match="Committing all the references") as refused:
        references.write(files, target, max_memory="420MiB")
    assert not target.exists()
    plans = []
    events.listen(lambda kind, detail: kind == "plan" and plans.append(detail))
    try:
        references.write(files, target, max_memory=re.search(r"\d+MiB", str(refused.value))[0])
    finally:
        events.listen(None)
    assert plans[0]["memory_per_worker"] > 420 * 2**20
    assert references.opened(target).v[-1, -1] == 100_000 - 1


MEASURE = """
import ctypes, pathlib, re, sys, psutil
from beam_io import events
from beam_io.engine.plan import PROCESS_BYTES
from tests.support import references
target, *files = sys.argv[1:]
plans = []
events.listen(lambda kind, detail: kind == "plan" and plans.append(detail))
run = references.start(files, target).write()
ctypes.CDLL(None).malloc_trim(0)  # Or the commit would reuse what the earlier steps freed.
pathlib.Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
before = psutil.Process().memory_info().rss
run.commit()
peak = re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())
used = int(peak[1]) * 1024 - before
print(used, plans[0]["memory_per_worker"] - PROCESS_BYTES)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_commit_takes_no_more_memory_than_projected(tmp_path):
    files = tiny_chunks(tmp_path, 4, 250, 200)
    command = [sys.executable, "-c", MEASURE, tmp_path / "a.icechunk", *files]
    used, projected = map(int, subprocess.check_output(command, cwd=ROOT).split())
    assert projected / 5 < used <= projected
