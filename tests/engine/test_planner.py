"""Plans for archives far larger than a test could write."""

import math

import numpy as np
import pytest

from beam_io import BeamIOError
from beam_io.engine import grid
from beam_io.engine.layout import ArrayGroup, ArraySpec
from beam_io.engine.permutation import Permutation
from beam_io.engine.plan import make_plan
from beam_io.engine.routes.choosing import choose_route
from beam_io.h5ad.combiner import AtlasCombiner
from beam_io.h5ad.options import Options
from benchmarks.clusters import project_maps
from benchmarks.planning import ERA5_CHUNKS, cell_files, era5_files, plan_netcdf, schema_of, sent

GB = 10**9


@pytest.mark.slow
def test_era5_goes_from_maps_to_series_within_a_worker():
    plan = plan_netcdf(sent(era5_files(350_640 // 31, 31)), ERA5_CHUNKS, int(3.5 * GB))
    route = plan.routes["t2m"]
    assert plan.memory <= 3.5 * GB
    assert route.group.arrays[0].chunks == (350_640, 10, 10)
    assert math.prod(route.tile) * 4 > 500_000


def test_a_job_that_cannot_fit_is_refused_with_the_numbers():
    with pytest.raises(
        BeamIOError,
        match=r"would need .* max_memory is 476.8 MiB.* \(350640, 10, 10\) takes 133.8 MiB",
    ):
        plan_netcdf(sent(era5_files(24, 31)), ERA5_CHUNKS, GB // 2)


def test_batches_seldom_share_a_remote_file():
    plan = plan_netcdf(
        sent(era5_files(108, 248, shape=(192, 288), source_chunks=1)), {"time": 200}, 2 * GB
    )
    needs = {
        (plan.batch(task), file)
        for task in plan.tasks(1)
        if task.path == "t2m"
        for (file,) in grid.indexes(plan.region(task)[:1], (248,))
    }
    assert 108 <= len(needs) <= 1.15 * 108
    assert plan.batches >= 8


@pytest.mark.parametrize(
    ("files", "steps", "chunk", "checksums", "batches"),
    [
        (12, 730, 8, True, 34),
        (1, 4000, 8, True, 16),
        (12, 480, 8, False, 12),
        (6, 365, 1, False, 6),
        pytest.param(40, 481, 8, False, 10, marks=pytest.mark.slow),
        pytest.param(100, 50, 8, True, 20, marks=pytest.mark.slow),
    ],
)
def test_remote_files_give_many_batches_and_few_repeated_downloads(
    files, steps, chunk, checksums, batches
):
    found = project_maps([steps * 3 * 10**6] * files, steps, {"time": chunk}, checksums)
    assert found["batches"] == batches
    assert found["sources"] <= found["downloaded"] <= 1.3 * found["sources"]
    assert found["largest"] <= 1.1 / batches


def test_an_array_of_about_one_slab_is_shuffled_in_small_tiles():
    shape = 480_000, 30
    embedding = ArraySpec("obsm/X_pca", shape, np.dtype("f4"), (8000, 30), (256_000, 30))
    group = ArrayGroup((embedding,), (0,), (1, 30), permutation=Permutation(0, shape[0]))
    assert choose_route(group, GB, whole_files=False, gather=True).tile_bytes < 5 * 10**6


def test_more_than_two_billion_values_get_int64_indices_and_indptr():
    schema = schema_of(
        AtlasCombiner(Options()), sent(cell_files(300, rows=10_000, entries=2 * 10**7))
    )
    arrays = {array.path: array for array in schema.layout.arrays}
    assert (arrays["X/data"].shape, arrays["X/indptr"].dtype, arrays["X/indices"].dtype) == (
        (6 * 10**9,),
        "i8",
        "i8",
    )
    assert max(schema.placement.starts.values()) == 299 * 2 * 10**7
    assert make_plan(schema.layout, GB, cores=2).memory <= GB
