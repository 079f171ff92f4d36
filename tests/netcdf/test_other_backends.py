"""A file that another xarray backend opens is read by the tasks that write it."""

import gzip
import pickle

import numpy as np
import pytest
import xarray as xr
from xarray.backends import BackendEntrypoint, NetCDF4BackendEntrypoint

from beam_io.netcdf.read import readers
from tests.support import serial
from tests.support.climate import assert_equal, maps, save, stored
from tests.test_examples import blocks

OPENED = []


class Counting(BackendEntrypoint):
    """Stands for a format that only its own backend knows: a pickled dataset."""

    def open_dataset(self, path, *, drop_variables=None):
        OPENED.append(path)
        with open(path, "rb") as file:
            return pickle.load(file).drop_vars(drop_variables)


def noise(start):
    values = np.random.default_rng(start).random((40, 50, 60), np.float32)
    time = xr.date_range("2001", periods=80)[start : start + 40]
    return xr.Dataset({"tas": (("time", "y", "x"), values)}, {"time": time})


def test_no_values_cross_the_shuffle_and_no_chunk_reopens_the_file(tmp_path, server, target):
    parts = [noise(0), noise(40)]
    for i, part in enumerate(parts):
        (tmp_path / f"{i}.odd").write_bytes(pickle.dumps(part))
    urls = server.urls(sorted(tmp_path.glob("*.odd")))
    opened = [(url, serial.open_one(url, open_kwargs={"engine": Counting})) for url in urls]
    run = serial.start_datasets(opened, target, chunks={"time": 1})
    blocks = list(run.steps["Describe"].blocks)
    assert blocks and len(pickle.dumps(blocks)) < parts[0].nbytes / 20
    OPENED.clear()
    run.finish()
    assert len(set(OPENED)) == 2 and len(OPENED) <= 4
    assert_equal(stored(target), xr.concat(parts, "time"))


@pytest.mark.parametrize("rows", [slice(None), [2, 0, 1]])
def test_a_selection_keeps_the_packing_of_the_file(tmp_path, target, rows):
    packed = maps()
    packed.tas.encoding = {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -1}
    file, options = save(packed, tmp_path / "a.nc"), {"engine": NetCDF4BackendEntrypoint}
    serial.netcdf([file], target, step=lambda ds: ds.isel(lat=rows), open_kwargs=options)
    assert_equal(stored(target), xr.load_dataset(file).isel(lat=rows))
    assert stored(target).tas.encoding["dtype"] == "i2"


def test_the_reader_in_the_docs_makes_a_new_kind_of_source(tmp_path, target, monkeypatch):
    """The tests have no rasterio, so a pickled dataset stands in for a GeoTIFF."""
    (code,) = blocks("docs/architecture.md", "python")
    code = code.replace('"rasterio"', "Counting").replace(r'b"II*\0"', r'b"\x80"')
    exec(code, names := vars(readers) | {"Counting": Counting})
    monkeypatch.setattr(readers, "READERS", (*readers.READERS, names["GeoTIFF"]))
    (tmp_path / "a").write_bytes(pickle.dumps(maps(0, 3)))
    (tmp_path / "b").write_bytes(gzip.compress(pickle.dumps(maps(3, 3))))
    serial.netcdf([tmp_path / "a", tmp_path / "b"], target)
    assert_equal(stored(target), maps(0, 6))
