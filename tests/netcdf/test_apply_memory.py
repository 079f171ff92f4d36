"""A user's function keeps to the memory budget, or is refused before it exceeds it."""

import subprocess
import sys

import dask.array
import numpy as np
import pytest

from beam_io.netcdf.compute.dask_arrays import Computed
from beam_io.text import MiB
from tests.netcdf.test_memory import PEAK, advised
from tests.support import climate

STEPS = """
import numpy as np
quantile = lambda ds: ds.quantile(0.9, "time")
values = lambda ds: ds.assign(tas=(ds.tas.dims, np.sqrt(ds.tas.values - 100.0)))
spread = lambda ds: ((ds - ds.mean("time")) ** 2).mean("time")
anomaly = lambda ds: ds - ds.mean("time")
mean = lambda ds: ds.mean("time")
"""


def footprint(array):
    return Computed.of(array, "maps").workspace


def test_only_a_graph_that_gathers_takes_more_than_a_few_chunks():
    maps = dask.array.ones((1000, 500, 500), chunks=(4, -1, -1), dtype="f4")
    assert {footprint(result) for result in (maps - 1, maps.mean(0), maps.max(2))} == {64 * MiB}
    assert footprint(maps - maps.mean(0)) < 160 * MiB
    for result in (dask.array.median(maps, 0), (maps - maps.mean(0)).max(0)):
        assert maps.nbytes < footprint(result) < 2 * maps.nbytes


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    (folder / "steps.py").write_text(STEPS)
    climate.save(climate.maps(0, 300, ny=500, nx=500), folder / "a.nc")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "fits"),
    [("quantile", False), ("values", False), ("spread", False), ("anomaly", None), ("mean", True)],
)
def test_the_measured_peak_stays_within_the_budget(folder, target, step, fits):
    def run(budget):
        flags = "--apply", f"steps:{step}", "--max-memory", budget, "--workers=1"
        command = [sys.executable, "-m", "beam_io", "netcdf", "a.nc", "--target", target, *flags]
        done = subprocess.run(
            [sys.executable, "-c", PEAK, *command], capture_output=True, text=True, cwd=folder
        )
        peak = int(done.stdout.split()[-1]) * (1 if sys.platform == "darwin" else 1024)
        assert peak <= int(budget.removesuffix("MiB")) * MiB
        return done.stderr

    refusal = run("500MiB")
    assert fits in (None, "TooLarge" not in refusal)
    while "TooLarge" in refusal:
        climate.assert_no_store(target)
        refusal = run(advised(refusal))
    exec(STEPS, steps := {})
    expected = steps[step](climate.read(folder / "a.nc").isel(lat=[7])).tas
    np.testing.assert_allclose(climate.stored(target).tas.isel(lat=[7]), expected, rtol=1e-3)
