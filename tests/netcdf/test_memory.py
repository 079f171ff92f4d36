"""Long time axes keep to the memory budget, or are refused before they exceed it."""

import re
import subprocess
import sys

import numpy as np
import pytest

import beam_io
from beam_io import TooLarge
from beam_io.text import MiB
from tests.support import serial
from tests.support.climate import assert_no_store, save_raw, stored

PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:]); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def long_series(folder, files, steps, calendar="standard", jitter=0):
    attrs = {"units": "seconds since 2000-01-01", "calendar": calendar}
    seconds = np.arange(files * steps) + jitter * np.random.default_rng(0).random(files * steps)
    folder.mkdir()
    return [
        save_raw(
            folder / f"{i}.nc",
            {"time": (("time",), own, attrs), "v": (("time",), own.astype("f4"), {})},
        )
        for i, own in enumerate(np.split(seconds, files))
    ]


def advised(refusal):
    return re.search(r"--max-memory (\w+)", refusal)[1]


@pytest.mark.parametrize(("files", "doing"), [(1, "Opening the 400,000 steps"), (4, "Ordering")])
def test_too_many_steps_are_refused_with_a_budget_that_is_enough(tmp_path, target, files, doing):
    def convert(urls, budget, **options):
        opened = serial.Pipeline().create(list(map(str, urls))) | beam_io.OpenNetCDF()
        serial.Run(opened, beam_io.WriteToZarr(target, max_memory=budget, **options)).finish()

    urls = long_series(tmp_path / "in", files, 400_000 // files)
    with pytest.raises(TooLarge, match=rf"{doing} .* max_memory is 360\.0 MiB") as refusal:
        convert(urls, "360MiB")
    assert_no_store(target)
    convert(urls, advised(str(refusal.value)))
    np.testing.assert_array_equal(stored(target, decode_times=False).time, np.arange(400_000))
    with pytest.raises(TooLarge, match="Continuing the 400,000 steps"):
        convert(long_series(tmp_path / "more", 1, 1), "360MiB", if_exists="append")


@pytest.mark.slow
@pytest.mark.parametrize(
    "series",
    [(1, 10**7), (50, 2 * 10**5), (20, 2 * 10**5, "standard", 0.5), (1, 3 * 10**5, "noleap")],
    ids=["one", "many", "uneven", "cftime"],
)
def test_the_measured_peak_stays_within_the_budget(tmp_path, target, series):
    def run(budget):
        arguments = "netcdf", tmp_path / "in", "--target", target, "--max-memory", budget
        command = [sys.executable, "-c", PEAK, sys.executable, "-m", "beam_io", *arguments]
        done = subprocess.run([*command, "--workers=1"], capture_output=True, text=True, check=True)
        peak = int(done.stdout.split()[-1]) * (1 if sys.platform == "darwin" else 1024)
        assert peak <= int(budget.removesuffix("MiB")) * MiB
        return done.stderr

    long_series(tmp_path / "in", *series)
    refusal = run("600MiB")
    assert_no_store(target)
    run(advised(refusal))
    assert stored(target, decode_times=False).sizes["time"] == series[0] * series[1]
