"""Chunks with short rows are received in columns, and hold the same values."""

import numpy as np
import pytest
import zarr

from beam_io.engine.routes.columns import InColumns
from beam_io.limits import LIMITS
from tests.support import repositories, serial
from tests.support.climate import assert_equal, maps, save, save_all, stored


@pytest.fixture
def tasks(monkeypatch):
    """Makes small jobs take two passes, and gives the tasks that were run in columns."""
    found, write = [], InColumns._write

    def noting(route, work, writer):
        found.append(work.at)
        write(route, work, writer)

    monkeypatch.setattr(InColumns, "_write", noting)
    with LIMITS.using(max_rereads=1, direct_bytes=0, slab_bytes=1600, tile_bytes=0):
        yield found


def in_files(folder, whole, **encoding):
    parts = [whole.isel(time=slice(at, at + 5)) for at in range(0, whole.sizes["time"], 5)]
    return save_all(parts, folder, tas=encoding)


@pytest.mark.parametrize(("dtype", "width"), [("f4", 4), ("i2", 1), ("f8", 3)])
def test_columns_hold_the_values_and_are_padded_at_the_edges(tmp_path, target, tasks, dtype, width):
    whole = maps(0, 15, ny=5, nx=11)
    whole["tas"] = (whole.tas * 8).astype(dtype)
    files = in_files(tmp_path, whole, chunksizes=(1, 5, 11))
    serial.netcdf(files, target, chunks={"time": 16, "lat": 2, "lon": width})
    assert len(tasks) > 1
    assert_equal(stored(target), whole)

    array = zarr.open_array(target, path="tas", mode="r+")
    array.resize((16, 6, 12))
    padded = np.full(array.shape, array.fill_value, dtype)
    padded[:15, :5, :11] = whole.tas
    np.testing.assert_array_equal(array[:], padded)


@pytest.mark.parametrize(("last", "slab"), [("lon", 1000), ("time", 4000)])
def test_an_append_keeps_the_stored_part_of_a_column(tmp_path, target, tasks, last, slab):
    LIMITS.slab_bytes = slab
    whole = maps(0, 15, ny=5, nx=7).transpose(..., last)
    files = in_files(tmp_path, whole, chunksizes=(1, 1, 5))
    serial.netcdf(files[:1], target, chunks={"time": 3, "lat": 2, "lon": 3})
    tasks.clear()
    serial.netcdf(files[1:], target, if_exists="append")
    assert tasks
    assert_equal(stored(target), whole)


@pytest.mark.slow
def test_an_update_keeps_the_steps_between_those_that_it_overwrites(tmp_path, target, tasks):
    whole = maps(0, 15, ny=5, nx=7)
    files = in_files(tmp_path, whole, chunksizes=(1, 5, 7))
    serial.netcdf(files, target, chunks={"time": 15, "lat": 2, "lon": 3}, icechunk=True)
    for file, steps in ((files[0], slice(0, 5)), (files[2], slice(10, 15))):
        whole.tas[steps] += 1000
        save(whole.isel(time=steps), file, tas={"chunksizes": (1, 5, 7)})
    tasks.clear()
    LIMITS.slab_bytes = 800
    serial.netcdf(files, target, if_exists="update", icechunk=True)
    assert tasks
    assert_equal(repositories.dataset(target), whole)
