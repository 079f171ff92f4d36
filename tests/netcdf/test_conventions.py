"""Attributes that say what the numbers mean: valid ranges, projections and ragged arrays."""

import numpy as np
import pyproj
import pytest
import xarray as xr

from beam_io import SchemaConflict
from tests.support import serial
from tests.support.climate import (
    assert_no_store,
    exported,
    maps,
    masked,
    read,
    save_all,
    save_raw,
    stored,
)

NUMBERS = np.array([-999, -300, -201, -200, 0, 200, 201, 300], "i2")
PACKED = {
    "_FillValue": np.int16(-999),
    "scale_factor": 0.1,
    "add_offset": 275.0,
    "valid_range": np.array([-200, 200], "i2"),
}


def packed(folder, *changes, numbers=NUMBERS):
    files = []
    for i, change in enumerate(changes):
        time = (
            ("time",),
            np.arange(len(numbers)) + i * len(numbers),
            {"units": "days since 2000-1-1"},
        )
        attrs = {key: value for key, value in (PACKED | change).items() if value is not None}
        files.append(save_raw(folder / f"{i}.nc", {"time": time, "v": (("time",), numbers, attrs)}))
    return files


def assert_masked_alike(target, files, tolerance=1e-4):
    expected = np.concatenate([masked(file, "v") for file in files])
    assert 0 < np.isnan(expected).sum() < expected.size
    found = masked(exported(target, target.parent / "copy.nc"), "v")
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


ONE_SIDED = {"valid_range": None, "valid_min": np.int16(-200)}


@pytest.mark.parametrize("materialize", ["staged", "memory"])
@pytest.mark.parametrize(
    "changes",
    [
        ({}, {"scale_factor": 0.11}),
        ({}, {"scale_factor": -0.1}),
        ({"scale_factor": np.float32(0.1), "add_offset": None}, {"add_offset": 3.0}),
        ({}, {"valid_range": np.array([0, 300], "i2")}),
        ({}, {"valid_range": None}),
        (ONE_SIDED, ONE_SIDED | {"scale_factor": -0.2}),
        (ONE_SIDED, ONE_SIDED | {"add_offset": 0.0}),
        ({"scale_factor": None, "add_offset": None}, {}),
    ],
)
def test_what_a_file_masks_the_store_masks_and_no_more(tmp_path, target, changes, materialize):
    files = packed(tmp_path, *changes)
    serial.netcdf(files, target, materialize=materialize)
    assert_masked_alike(target, files)


def test_a_value_that_the_store_s_range_excludes_stays_for_xarray(tmp_path, target):
    files = packed(tmp_path, {}, {"scale_factor": 0.125})
    serial.netcdf(files, target)
    assert stored(target).v.valid_range == [250, 300]
    np.testing.assert_array_equal(stored(target).v[8:], read(files[1]).v)


def test_an_unwritten_number_is_not_unpacked_into_a_value(tmp_path, target):
    bare = {"_FillValue": None, "valid_range": None}
    files = packed(tmp_path, bare, bare | {"add_offset": 0.0}, numbers=np.array([1, -32767], "i2"))
    serial.netcdf(files, target)
    assert_masked_alike(target, files)


def test_the_range_of_unsigned_bytes_is_unsigned(tmp_path, target):
    own = {"_Unsigned": "true", "_FillValue": np.int8(-1), "valid_range": np.array([1, -6], "i1")}
    numbers = np.array([0, 1, -6, -5, -1], "i1")
    files = packed(tmp_path, own, own | {"scale_factor": 0.2}, numbers=numbers)
    serial.netcdf(files, target)
    assert_masked_alike(target, files)


REPACKED = {"dtype": "i2", "scale_factor": 0.05, "add_offset": 200.0, "_FillValue": -1}


def repack(dataset):
    dataset.v.encoding |= REPACKED
    return dataset


@pytest.mark.parametrize(
    "options",
    [
        {"encoding": {"v": REPACKED}},
        {"encoding": {"v": {"dtype": "f4"}}},
        {"step": repack},
        {"step": repack, "materialize": "memory"},
        {"step": lambda ds: ds.drop_encoding()},
        {"open_kwargs": {"mask_and_scale": False}, "encoding": {"v": REPACKED}},
    ],
)
def test_the_range_follows_another_encoding(tmp_path, target, options):
    files = packed(tmp_path, {})
    serial.netcdf(files, target, **options)
    assert_masked_alike(target, files)


@pytest.mark.parametrize("valid", [np.array([-200, 200], "i2"), np.array([255.5, 295.5])])
def test_arithmetic_leaves_no_range_behind(tmp_path, target, valid):
    def celsius(dataset):
        return dataset.assign(v=(dataset.v - 273.15).assign_attrs(dataset.v.attrs))

    result = serial.netcdf(packed(tmp_path, {"valid_range": valid}), target, celsius)
    assert "Left out valid_range of 'v'" in result.notes[0]
    assert "valid_range" not in stored(target).v.attrs


def test_an_append_keeps_the_masks_or_stops(tmp_path, target):
    narrow, wide = ({"valid_range": np.array([-n, n], "i2")} for n in (0, 300))
    files = packed(tmp_path, {}, narrow, wide)
    serial.netcdf(files[:1], target)
    serial.netcdf(files[:2], target, if_exists="append")
    with pytest.raises(SchemaConflict, match="outside the store's valid range"):
        serial.netcdf(files, target, if_exists="append")
    assert_masked_alike(target, files[:2])


def test_an_actual_range_follows_the_values_or_is_left_out(tmp_path, target):
    actual = {"actual_range": np.array([-300, 300], "i2"), "valid_range": None}
    files = packed(tmp_path, actual, actual | {"scale_factor": 0.25}, actual | {"actual_range": 1})
    serial.netcdf(files[:2], target)
    assert stored(target).v.actual_range == [200, 350]
    serial.netcdf(files, target, if_exists="append")
    assert "actual_range" not in stored(target).v.attrs


def test_the_range_of_times_goes_with_their_units(tmp_path, target):
    def dated(year):
        attrs = {"units": f"days since {year}-01-01", "valid_max": 365}
        return save_raw(tmp_path / f"{year}.nc", {"time": (("time",), [0, 1], attrs)})

    serial.netcdf([dated(2000), dated(2001)], target)
    assert "valid_max" not in stored(target).time.attrs


UTM32, UTM33 = pyproj.CRS(32632), pyproj.CRS(32633)


def projected(folder, *attrs):
    datasets = [maps(3 * i).assign(crs=((), 0, own)) for i, own in enumerate(attrs)]
    return save_all(datasets, folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"crs_wkt": UTM32.to_wkt()}, {"crs_wkt": UTM33.to_wkt()}),
        ({"spatial_ref": UTM32.to_wkt()}, {"proj4": "+proj=utm +zone=33 +datum=WGS84"}),
        ({"epsg_code": "EPSG:32632"}, {"epsg_code": "EPSG:32732"}),
        ({"crs_wkt": "a local grid"}, {"crs_wkt": "another"}),
        ({"GeoTransform": "0 30 0 100 0 -30"}, {"GeoTransform": "30 30 0 100 0 -30"}),
    ],
)
def test_different_projections_are_refused(tmp_path, target, one, other):
    files = projected(tmp_path, one, other)
    with pytest.raises(SchemaConflict, match=f"(?s)'crs' has {next(iter(one))} .*f0.nc.*f1.nc"):
        serial.netcdf(files, target)
    assert_no_store(target)
    serial.netcdf(files[:1], target)
    with pytest.raises(SchemaConflict, match="'crs' has"):
        serial.netcdf(files, target, if_exists="append")


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"crs_wkt": UTM32.to_wkt()}, {"crs_wkt": UTM32.to_wkt("WKT1_ESRI")}),
        ({"crs_wkt": UTM32.to_wkt()}, {"proj4": "+proj=utm +zone=32 +ellps=WGS84"}),
        ({"crs_wkt": UTM32.to_wkt()}, {k: v for k, v in UTM32.to_cf().items() if k != "crs_wkt"}),
        ({"GeoTransform": "0 30 0 100 0 -30"}, {"GeoTransform": "0.0 30.0 0.0 1e2 0.0 -30.0 "}),
    ],
)
def test_one_projection_is_kept_however_it_is_written(tmp_path, target, one, other):
    serial.netcdf(projected(tmp_path, one, other), target)
    assert stored(target).crs.attrs == other | one


def test_a_projection_in_the_global_attributes_counts(tmp_path, target):
    files = save_all([maps(3 * i).assign_attrs(crs=f"EPSG:{32632 + i}") for i in (0, 1)], tmp_path)
    with pytest.raises(SchemaConflict, match="The global attribute crs is"):
        serial.netcdf(files, target)


def trajectories(*counts, first=0, spare=0):
    samples = np.arange(sum(counts) + spare) + 100.0 * first
    return xr.Dataset(
        {"rowsize": ("traj", list(counts), {"sample_dimension": "obs"}), "sst": ("obs", samples)},
        {"time": ("obs", np.arange(samples.size).astype("M8[D]").astype("M8[ns]"))},
    ).assign_coords(traj=first + np.arange(len(counts)))


@pytest.mark.parametrize("concat_dim", [None, "obs", "traj", ["traj", "obs"]])
def test_counted_samples_grow_with_their_instances(tmp_path, target, concat_dim):
    datasets = [trajectories(3, first=7), trajectories(5, 1, first=1), trajectories(2, first=4)]
    files = save_all(datasets, tmp_path)
    serial.netcdf(files[:2], target, concat_dim=concat_dim, chunks={"obs": 2})
    serial.netcdf(files, target, concat_dim=concat_dim, if_exists="append")
    store = stored(target)
    assert store.rowsize.values.tolist() == [3, 5, 1, 2]
    assert store.traj.values.tolist() == [7, 1, 2, 4]
    np.testing.assert_array_equal(store.sst, np.concatenate([d.sst for d in datasets]))


def test_counts_that_leave_samples_unused_are_refused(tmp_path, target):
    files = save_all([trajectories(3, spare=1), trajectories(5, first=1)], tmp_path)
    with pytest.raises(SchemaConflict, match=r"'rowsize' does not add up .*f0\.nc"):
        serial.netcdf(files, target)


def stations(names, visits):
    index = "obs", np.array(visits, "i1"), {"instance_dimension": "station"}
    seen = [names[i] for i in visits]
    return xr.Dataset({"name": ("station", names), "index": index, "seen": ("obs", seen)})


@pytest.mark.parametrize("materialize", ["staged", "memory"])
@pytest.mark.parametrize(
    ("first", "second", "size"), [("ab", "cde", 5), ("ab", "ab", 2), (range(127), "ab", 129)]
)
def test_samples_still_name_their_instance(tmp_path, target, first, second, size, materialize):
    datasets = [stations(list(map(str, names)), [1, 0, 1]) for names in (first, second)]
    serial.netcdf(save_all(datasets, tmp_path), target, materialize=materialize)
    store = stored(target)
    assert store.sizes == {"station": size, "obs": 6}
    assert store.name.values[store["index"].values].tolist() == store.seen.values.tolist()


def test_appended_samples_name_instances_after_the_store_s(tmp_path, target):
    files = save_all([stations(list(names), [1, 0]) for names in ("ab", "cd", "ef")], tmp_path)
    serial.netcdf(files[:2], target)
    serial.netcdf(files, target, if_exists="append")
    assert stored(target)["index"].values.tolist() == [1, 0, 3, 2, 5, 4]
