"""Plans for archives far larger than a test could write."""

import math

import pytest

from beam_io import BeamIOError
from beam_io.planning import grid
from beam_io.planning.h5ad import draft as h5ad_draft
from beam_io.planning.h5ad import schema as h5ad_schema
from beam_io.planning.h5ad.description import Options
from beam_io.planning.h5ad.names import AtlasPool
from beam_io.planning.plan import make_plan
from benchmarks.planning import ERA5_CHUNKS, cell_files, era5_files, plan_netcdf

GB = 10**9


def test_era5_goes_from_maps_to_series_within_a_worker():
    plan = plan_netcdf(era5_files(350_640 // 31, 31), ERA5_CHUNKS, int(3.5 * GB))
    route = plan.routes["t2m"]
    assert plan.memory <= 3.5 * GB
    assert route.family.arrays[0].chunks == (350_640, 10, 10)
    assert math.prod(route.tile) * 4 > 500_000


def test_a_job_that_cannot_fit_is_refused_with_the_numbers():
    with pytest.raises(
        BeamIOError,
        match=r"would need .* max_memory is 476.8 MiB.* \(350640, 10, 10\) takes 133.8 MiB",
    ):
        plan_netcdf(era5_files(24, 31), ERA5_CHUNKS, GB // 2)


def test_batches_seldom_share_a_remote_file():
    plan = plan_netcdf(era5_files(108, 248, shape=(192, 288), grain=1), {"time": 200}, 2 * GB)
    needs = {
        (plan.batch(task), file)
        for task in plan.tasks(late=False)
        if task.family == "t2m"
        for (file,) in grid.cells(
            plan.routes["t2m"].region(task.cell, plan.routes["t2m"].box)[:1], (248,)
        )
    }
    assert 108 <= len(needs) <= 1.15 * 108
    assert plan.batches >= 8


def test_more_than_two_billion_values_get_an_int64_indptr():
    pool = AtlasPool()
    for description in cell_files(300, rows=10_000, entries=2 * 10**7):
        pool.add(description)
    schema, _ = h5ad_schema.make_schema(h5ad_draft.make_draft(pool, Options(), None), [])
    arrays = {array.path: array for array in schema.layout.arrays}
    assert (arrays["X/data"].shape, arrays["X/indptr"].dtype, arrays["X/indices"].dtype) == (
        (6 * 10**9,),
        "i8",
        "i4",
    )
    assert max(schema.starts.values()) == 299 * 2 * 10**7
    assert make_plan(schema.layout, GB, cores=2).memory <= GB
