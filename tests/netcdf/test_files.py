"""Opening netCDF files of every format, and refusing what is not one."""

import gzip
import pickle
import subprocess
import sys
import warnings

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from beam_io import BeamIOError
from beam_io.hdf5 import chunks
from beam_io.limits import LIMITS
from beam_io.netcdf.read.describing import describe
from beam_io.netcdf.read.lazy_variables import find_selection
from tests.support import serial
from tests.support.climate import assert_equal, maps, mended, read, save, save_raw, stored

FORMATS = [
    "NETCDF3_CLASSIC",
    "NETCDF3_64BIT_OFFSET",
    "NETCDF3_64BIT_DATA",
    "NETCDF4_CLASSIC",
    "NETCDF4",
]


def in_format(path, format, start=0, unlimited=("time",)):
    variables = {
        "time": (
            ("time",),
            np.arange(start, start + 3, dtype="i4"),
            {"units": "days since 2000-01-01"},
        ),
        "odd": (
            ("time", "x"),
            np.arange(start, start + 9, dtype="i2").reshape(3, 3),
            {"note": "é"},
        ),
        "byte": (("time",), np.int8([1, 2, start]), {}),
        "fixed": (("x",), [0.5, 1.5, 2.5], {"valid_range": [0.0, 9.0]}),
    }
    return save_raw(path, variables, format, unlimited)


def test_formats_are_recognised_by_content(tmp_path, target):
    names = ["a.NC", "b.cdf", "c", "d.h5", "e é.nc4"]
    files = [
        in_format(tmp_path / n, f, 3 * i)
        for i, (n, f) in enumerate(zip(names, FORMATS, strict=True))
    ]
    expected = xr.concat(map(read, files), "time", data_vars="minimal")
    for file in files[::2]:
        file.write_bytes(gzip.compress(file.read_bytes()))
    serial.netcdf(files, target)
    assert_equal(stored(target), expected)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("unlimited", [(), ("time",)])
def test_a_file_opens_as_the_netcdf_library_opens_it(tmp_path, format, unlimited):
    file = in_format(tmp_path / "a.nc", format, unlimited=unlimited)
    xr.testing.assert_identical(serial.open_one(file), read(file))


def test_a_lone_record_variable_has_no_padding(tmp_path):
    file = save_raw(
        tmp_path / "a.nc", {"v": (("n",), np.int8([1, 2, 3]), {})}, "NETCDF3_CLASSIC", ["n"]
    )
    xr.testing.assert_identical(serial.open_one(file), read(file))


@pytest.mark.slow
def test_the_corpus_opens_as_the_netcdf_library_opens_it(corpus):
    files = [
        f
        for f in (corpus / "netcdf").rglob("*.*")
        if f.name not in ("ref_tst_compounds.nc", "CRM032_test1.nc", "hgt.nc")
    ]
    assert len(files) > 30
    for file in files:
        xr.testing.assert_identical(
            serial.open_one(file, open_kwargs={"group": "/"}), mended(read(file), file)
        )


def test_the_corners_of_netcdf4(tmp_path, target):
    with netCDF4.Dataset(file := tmp_path / "a.nc", "w") as nc:
        for dim, size in {"n": None, "x": 2, "y": 3}.items():
            nc.createDimension(dim, size)
        nc.createVariable("long", "f4", ("n",))[:] = [1, 2, 3]
        nc.createVariable("short", "i4", ("n",), fill_value=-1)[:1] = [1]
        nc.createVariable("x", "f4", ("x", "y"))[:] = np.ones((2, 3))
        nc.createVariable("y", "f4", ("x",))[:] = [4, 5]
        nc.createVariable("big_endian", ">f8", ("x",), endian="big")[:] = [6, 7]
        nc.createVariable("square", "i4", ("y", "y"))[:] = np.arange(9).reshape(3, 3)
        nc.createVariable("unwritten", "f4", ("x",), zlib=True)
        nc.createVariable("text", str, ("x",))[:] = np.array(["a", "é"], object)
        nc.createVariable("sky", nc.createEnumType("u1", "sky_t", {"clear": 0, "wet": 1}), ("x",))[
            :
        ] = [0, 1]
        nc.createVariable(
            "zstd", "f4", ("y",), compression="zstd" if nc.has_zstd_filter() else None
        )[:] = [1, 2, 3]
        nc.empty = ""
    with warnings.catch_warnings(action="ignore"):
        xr.testing.assert_identical(serial.open_one(file), read(file))
        serial.netcdf([file], target)
        assert_equal(stored(target), read(file))
        assert stored(target).sky.attrs["enum"] == {"clear": 0, "wet": 1}


def test_plain_hdf5_gets_dimensions(tmp_path):
    with h5py.File(file := tmp_path / "a.h5", "w") as h5:
        h5["a"], h5["b"] = np.eye(2), np.ones((2, 3))
    xr.testing.assert_identical(serial.open_one(file), read(file))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("kept", [0.2, 0.9])
def test_a_truncated_file_is_refused(tmp_path, format, kept):
    data = (file := in_format(tmp_path / "cut.nc", format)).read_bytes()
    if format.startswith("NETCDF3"):
        data = data.rstrip(b"\0")
    file.write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(BeamIOError, match=r"cut\.nc is truncated"):
        serial.open_one(file)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\n<!DOCTYPE html><html>Please log in</html>", "is an HTML or XML page"),
        (b"a,b\n1,2\n", "is neither netCDF nor HDF5"),
        (gzip.compress(bytes(9999), mtime=0)[:-9], "is a truncated or damaged gzip file"),
    ],
)
def test_what_is_not_netcdf_is_refused_by_name(tmp_path, content, message):
    (file := tmp_path / "odd.nc").write_bytes(content)
    with pytest.raises(BeamIOError, match=f"odd.nc {message}"):
        serial.open_one(file)


def test_a_compound_type_points_at_drop_variables(tmp_path):
    with netCDF4.Dataset(file := save(maps(), tmp_path / "a.nc"), "a") as nc:
        nc.createVariable(
            "pairs", nc.createCompoundType(np.dtype([("a", "i4"), ("b", "f8")]), "pair"), ("lat",)
        )
    with pytest.raises(
        BeamIOError, match=r"(?s)'pairs' has a compound type.*--drop-variables pairs"
    ):
        serial.open_one(file)
    xr.testing.assert_identical(serial.open_one(file, drop_variables="pairs"), maps())


@pytest.mark.slow
def test_a_staged_dataset_is_small_and_reads_in_a_fresh_process(tmp_path, server):
    dataset = maps(0, 40, ny=120, nx=240)
    file = save(dataset, tmp_path / "big.nc")
    pickled = pickle.dumps(serial.open_one(server.url(file)))
    assert len(pickled) < 10_000
    assert server.sent < file.stat().st_size / 20
    (elsewhere := tmp_path / "elsewhere").mkdir()
    code = "import pickle, sys; print(float(pickle.load(sys.stdin.buffer).tas.astype('f8').sum()))"
    command = ["env", f"TMPDIR={elsewhere}", sys.executable, "-c", code]
    total = subprocess.run(command, input=pickled, capture_output=True, check=True).stdout
    assert float(total) == float(dataset.tas.astype("f8").sum())
    assert not list(elsewhere.iterdir())


def test_a_scalar_coordinate_is_described_without_the_rest_of_its_file(tmp_path, server):
    dataset = maps(0, 40, ny=120, nx=240).assign_coords(height=2.5)
    file = save(dataset, tmp_path / "big.nc", height={"dtype": "i2", "scale_factor": 0.5})
    *_, description = describe("key", serial.open_one(server.url(file)), ())
    height = description.index("height")
    assert (height.raw.array(), height.steps.array()) == (5, 2.5)
    assert server.sent < file.stat().st_size / 10


def test_a_loaded_dataset_outlives_its_source(tmp_path):
    dataset = serial.open_one(file := save(maps(), tmp_path / "a.nc"), "memory")
    file.unlink()
    xr.testing.assert_identical(serial.shuffled(dataset), maps())
    assert b"LazyValues" not in pickle.dumps(dataset)


def test_a_file_too_big_for_memory_is_refused_before_its_download(tmp_path, server, monkeypatch):
    monkeypatch.setattr(LIMITS, "element_bytes", 2**20)
    file = save(maps(0, 40, ny=120, nx=240), tmp_path / "big.nc")
    with pytest.raises(BeamIOError, match=r'(?s)big.nc takes 4.4 MiB.*materialize="staged"'):
        serial.open_one(server.url(file), "memory")
    assert server.sent < 2**20


def assign_one(dataset):
    dataset = dataset.copy()
    dataset.tas[0, 0, 0] = -1
    return dataset


def edit_values(dataset):
    dataset.tas.values[0, 0, 0] = -1
    return dataset


STEPS = {
    "in place": (False, edit_values),
    "rename": (True, lambda ds: ds.rename(tas="t2m", lat="y").rename(t2m="tas")),
    "slices": (True, lambda ds: ds.isel(lat=slice(None, None, -1), lon=slice(1, None, 2))),
    "lists": (True, lambda ds: ds.isel(lon=[3, 0, 0], lat=1)),
    "sortby": (True, lambda ds: ds.assign_coords(lon=(ds.lon + 180) % 360 - 180).sortby("lon")),
    "transpose": (True, lambda ds: ds.transpose("lon", "time", "lat")),
    "both": (True, lambda ds: ds.isel(lat=[2]).transpose("lon", "lat", "time").isel(lon=[2, 0, 1])),
    "forgetful": (True, lambda ds: ds.drop_encoding()),
    "points": (
        False,
        lambda ds: ds.isel(lat=xr.DataArray([0, 2], dims="p"), lon=xr.DataArray([1, 3], dims="p")),
    ),
    "arithmetic": (False, lambda ds: ds - 273),
    "assignment": (False, assign_one),
    "dask": (False, lambda ds: ds.chunk(time=1) * 2),
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF4"])
def test_what_stays_lazy_crosses_as_a_reference(tmp_path, target, name, format):
    lazy, step = STEPS[name]
    files = [save(maps(3 * i), tmp_path / f"{i}.nc", format) for i in range(2)]
    assert (find_selection(step(serial.open_one(files[0])).tas.variable) is not None) == lazy
    serial.netcdf(files, target, step=step, chunks={"time": 2})
    assert_equal(
        stored(target),
        xr.concat(
            [step(read(file)) for file in files], "time", coords="minimal", compat="override"
        ),
    )


@pytest.mark.parametrize("materialize", ["staged", "memory"])
def test_a_dropped_encoding_is_honoured(tmp_path, target, materialize):
    packing = {"dtype": "i2", "scale_factor": 0.125, "_FillValue": -1}
    file = save(maps(), tmp_path / "a.nc", tas=packing)
    serial.netcdf([file], target, xr.Dataset.drop_encoding, materialize=materialize)
    assert stored(target, mask_and_scale=False).tas.dtype == "f8"
    assert_equal(stored(target), read(file))


def test_loaded_values_cross_in_bounded_pieces():
    dataset = maps(0, 400, ny=180, nx=180)
    sizes = [len(pickle.dumps(item)) for item in describe(0, dataset, ())]
    assert sum(sizes) > dataset.tas.nbytes
    assert max(sizes) < 17 * 2**20


@pytest.mark.parametrize("dtype", ["<i2", "<f4", ">f4", "<u8", ">i8"])
@pytest.mark.parametrize("chunk", [2**14 - 1, 2**14, 2**16, 2**16 + 1, 2**17 + 77])
def test_large_shuffled_chunks_read_as_they_were_written(tmp_path, dtype, chunk):
    raw = np.random.default_rng(0).bytes((2 * chunk + 5) * np.dtype(dtype).itemsize)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        values = np.frombuffer(raw, dtype)
        file.create_dataset("v", data=values, chunks=(chunk,), compression="gzip", shuffle=True)
    with h5py.File(tmp_path / "a.h5") as file:
        assert chunks.read(file["v"]).astype(dtype).tobytes() == raw


@pytest.mark.parametrize("box", [None, (2, 3)])
@pytest.mark.parametrize("region", [((0, 6), (0, 5)), ((1, 5), (2, 5))])
def test_values_never_written_are_not_what_the_buffer_held(tmp_path, box, region):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("v", (6, 5), "f4", chunks=box, fill_time="never")
        if box:
            dataset[:2] = np.arange(10).reshape(2, 5)
        expected = dataset[tuple(slice(*span) for span in region)]
        chunks.read_into(dataset, region, out := np.full_like(expected, 77))
    np.testing.assert_array_equal(out, expected)


@given(st.data())
def test_the_tuned_read_path_equals_the_library(tmp_path_factory, data):
    dtype = np.dtype(
        data.draw(st.sampled_from("<>"))
        + data.draw(st.sampled_from(["u1", "i2", "i4", "u8", "f2", "f4", "f8"]))
    )
    box = data.draw(st.sampled_from([(4096,), (8, 512), (1, 64, 70), (3, 40, 40)]))
    shape = tuple(data.draw(st.integers(size, 2 * size + 3)) for size in box)
    shuffle = data.draw(st.booleans())
    values = np.random.default_rng(0).integers(0, 200, shape).astype(dtype)
    with h5py.File(path := tmp_path_factory.mktemp("h5") / "a.h5", "w") as file:
        dataset = file.create_dataset(
            "v", shape, dtype, chunks=box, compression="gzip", shuffle=shuffle, fillvalue=7
        )
        written = data.draw(st.sampled_from([0, box[0], shape[0]]))
        dataset[:written] = values[:written]
        # One chunk that skipped some of its filters.
        mask = data.draw(st.integers(0, 3 if shuffle else 1))
        raw = values[tuple(slice(n) for n in box)].tobytes()
        if shuffle and not mask & 1:
            raw = np.frombuffer(raw, "u1").reshape(-1, dtype.itemsize).T.tobytes()
        if mask:
            deflated = not mask & (2 if shuffle else 1)
            dataset.id.write_direct_chunk(
                (0,) * len(shape), gzip.zlib.compress(raw) if deflated else raw, mask
            )
    region = tuple(
        tuple(sorted(data.draw(st.sampled_from([(0, n), (n // 3, n), (1, n // 2)])))) for n in shape
    )
    with h5py.File(path) as file:
        assert chunks._Deflated.of(file["v"]) is not None
        expected = file["v"][tuple(slice(*span) for span in region)]
        out = np.zeros(
            expected.shape, dtype.newbyteorder("="), order=data.draw(st.sampled_from("CF"))
        )
        chunks.read_into(file["v"], region, out)
    np.testing.assert_array_equal(out, expected)
