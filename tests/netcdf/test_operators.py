"""The arithmetic of a plain Beam step is left to the writing tasks, and gives what xarray gives."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import beam_io
from beam_io import SchemaConflict
from beam_io.limits import LIMITS
from beam_io.netcdf.compute import operators
from beam_io.netcdf.read.lazy_variables import FileVariable
from tests.support import climate, serial, slow
from tests.support.climate import stored

DIMS, SHAPE = ("time", "lat", "lon"), (8, 36, 60)
KELVIN = {"units": "K", "long_name": "Air temperature"}


def fields(start=0):
    random = np.random.default_rng(start)
    tas = 270 + 30 * random.random(SHAPE, "f4")
    tas[:, 0, :5] = np.nan
    variables = {
        "tas": (DIMS, tas, KELVIN),
        "pr": (DIMS, random.integers(1, 900, SHAPE) / 8, {"units": "mm"}),
        "count": (DIMS, random.integers(1, 500, SHAPE, "i4")),
        "valid": (DIMS, random.choice(np.array([1, np.nan], "f4"), SHAPE)),
        "sea": (DIMS[1:], np.indices(SHAPE[1:]).sum(0) % 2.0),
    }
    time = pd.date_range("2001", periods=start + SHAPE[0])[start:]
    return xr.Dataset(variables, {"time": time, "lat": np.arange(36.0), "lon": np.arange(60.0)})


def save(dataset, path):
    tas = {"_FillValue": 1e20, "chunksizes": (3, 20, 60), "zlib": True}
    pr = {"dtype": "i2", "scale_factor": 0.125, "_FillValue": -1}
    return climate.save(dataset, path, tas=tas, pr=pr)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fields")
    return [save(fields(start), folder / f"{start}.nc") for start in (0, 8)]


@pytest.fixture
def reads(monkeypatch):
    """The number of values in each read from a file."""
    sizes, read_into = [], FileVariable.read_into

    def counted(self, outs):
        sizes.append(outs[0].size)
        read_into(self, outs)

    monkeypatch.setattr(FileVariable, "read_into", counted)
    return sizes


def in_place(ds):
    ds["tas"] -= 273.15
    ds["pr"] *= 2
    return ds


def whole_in_place(ds):
    ds /= 4
    return ds


def operand_changed_later(ds):
    offsets = np.arange(60.0)
    result = ds.tas + offsets
    offsets[:] = 0
    return result.to_dataset()


LAZY = {
    "celsius": lambda ds: ds - 273.15,
    "selected before and after": lambda ds: (ds.isel(lat=slice(2, 34)) * 2).isel(time=[5, 1, 2]),
    "transposed before and after": lambda ds: (1 / ds.transpose()).transpose("time", ...) + 1,
    "two fields": lambda ds: ds.assign(norm=(ds.tas**2 + ds["count"] ** 2) ** 0.5),
    "neighbours": lambda ds: ds.assign(step=(ds.pr.variable * 2)[:, ::-1] - ds.pr.variable),
    "by latitude": lambda ds: ds[["tas", "pr"]] * np.cos(np.deg2rad(ds.lat)),
    "strong types": lambda ds: ds[["tas", "count"]] * np.float64(3) - xr.DataArray(np.float32(2)),
    "loaded on the left": lambda ds: ds.assign(less=ds.time.dt.day - ds.tas),
    "in place": in_place,
    "whole in place": whole_in_place,
    "operand changed later": operand_changed_later,
}


@pytest.mark.parametrize("name", LAZY)
def test_arithmetic_reads_no_field_and_gives_what_xarray_does(files, reads, name):
    result = serial.shuffled(LAZY[name](serial.shuffled(serial.open_one(str(files[0])))))
    assert sum(reads) <= 36 * 60
    expected = LAZY[name](climate.read(files[0]))
    xr.testing.assert_identical(result, expected)
    assert result.dtypes == expected.dtypes


def values_changed(ds):
    ds = ds - 273.15
    ds.tas.values[ds.tas.values < 0] = 0
    ds["pr"][0] = 7
    return ds


def changed_through_others(ds):
    celsius = ds.tas - 273.15
    ds["celsius"], ds["before"] = celsius, celsius.copy()
    picked = celsius.isel(time=[0, 1, 2, 3, 4, 5, 7, 6])
    celsius.isel(time=1).T.values[...] = 0
    celsius[2:] -= 1
    return ds.assign(picked=picked)


def source_changed_later(ds):
    ds["double"] = ds.tas * 2
    ds.tas.values[...] = 1
    return ds


def source_changed_through_others(ds):
    """Arithmetic loads `tas`, whose copies and selections share its memory from then on."""
    tas = ds.tas
    ds["celsius"] = tas - 273.15
    tas.values[tas.values < 280] = 0
    ds["double"] = ds.pr * 2
    ds.pr.isel(time=1).values[...] = 5
    return ds


def source_updated_through_another(ds):
    tas = ds.tas
    ds["celsius"] = tas - 273.15
    tas *= 2
    return ds


def only_numpy(values):
    assert type(values) is np.ndarray
    return values + 1


def long_loop(ds):
    for _ in range(40):
        ds = ds * 0.5 + ds / 4
    return ds


LOADING = {
    "values changed": values_changed,
    "changed through others": changed_through_others,
    "source changed later": source_changed_later,
    "source changed through others": source_changed_through_others,
    "source updated through another": source_updated_through_another,
    "item": lambda ds: ds - (ds.tas * 2).max().item(),
    "dropped": lambda ds: (ds - 273.15).where(ds.lat > 3, drop=True),
    "apply_ufunc": lambda ds: xr.apply_ufunc(only_numpy, ds * 2),
    "quantile": lambda ds: (ds[["pr"]] * 2).quantile(0.3, "lon"),
    "numpy": lambda ds: np.sqrt(ds[["tas"]] + 1) + np.mean(ds.pr.data),
    "table": lambda ds: (ds[["pr"]] * 2).to_dataframe().to_xarray(),
    "chunked": lambda ds: (ds - 1).chunk(time=3),
    "product": lambda ds: ds.assign(product=ds.tas * ds.pr),
    "map on the left": lambda ds: ds.assign(turned=ds.tas.mean("time") - ds.pr),
    "long loop": long_loop,
}


@pytest.mark.parametrize(
    "name", [*LOADING, slow("interp")], ids=lambda name: name.replace(" ", "_")
)
def test_whatever_else_a_step_does_gives_what_xarray_does(files, name):
    step = LOADING.get(name, lambda ds: (ds[["tas"]] - 1).interp(lat=[2.5, 7.25]))
    found, expected = step(serial.open_one(str(files[0]))), step(climate.read(files[0]))
    xr.testing.assert_identical(serial.shuffled(found), expected)
    assert found.dtypes == expected.dtypes


@pytest.mark.parametrize(
    "step",
    [
        lambda ds: ds.tas + "1",
        lambda ds: ds["count"].__isub__(0.5),
        lambda ds: ds.tas.variable + ds.pr.variable[1:],
    ],
)
def test_wrong_operands_raise_what_xarray_raises(files, step):
    with pytest.raises((TypeError, ValueError)) as expected:
        step(climate.read(files[0]))
    with pytest.raises(type(expected.value)):
        step(serial.open_one(str(files[0])))


def test_the_writing_tasks_read_in_parts_and_no_value_travels(files, target, reads):
    step = lambda ds: ds[["tas"]] * 1.8 - ds[["tas"]] / ds.lat.clip(1)  # noqa: E731
    with LIMITS.using(dask_chunk_bytes=1):
        elements = [(at, step(serial.open_one(str(file)))) for at, file in enumerate(files)]
    assert len(pickle.dumps(elements)) < elements[0][1].tas.nbytes // 2
    serial.datasets(elements, target, chunks={"time": 6})
    assert max(reads) == 3 * 20 * 60 and sum(reads) == 2 * np.prod(SHAPE)
    climate.assert_equal(stored(target), step(climate.joined(files)))


def on_tas(change):
    return lambda ds: change(ds)[["tas"]]


def loaded_under_the_old_encoding(ds):
    ds.tas.values = (ds.tas - 273.15).values
    return ds


STORED = {
    "celsius": (lambda ds: ds - 273.15, {}),
    "in place": (in_place, {}),
    "loaded under the old encoding": (loaded_under_the_old_encoding, {}),
    "one set": (lambda ds: ds.assign(tas=(ds.tas - 1).assign_attrs(note="less")), {"note": "less"}),
    "times one": (lambda ds: ds * 1, KELVIN),
    "masked by a map": (lambda ds: ds.assign(tas=ds.tas * ds.sea), KELVIN),
    "masked by a field": (lambda ds: ds.assign(tas=ds.tas * ds.valid), KELVIN),
    "another computed": (lambda ds: ds.assign(pr=ds.tas * 2), KELVIN),
}


@pytest.mark.parametrize("name", STORED)
def test_the_store_has_the_values_under_the_attributes_that_still_hold(files, target, name):
    step, attrs = on_tas(STORED[name][0]), STORED[name][1]
    with xr.set_options(keep_attrs=True):
        serial.netcdf(files[:1], target, step)
    climate.assert_equal(stored(target), step(climate.read(files[0])))
    assert stored(target).tas.attrs == attrs


def test_apply_after_a_formula_does_not_bring_its_attributes_back(files, target):
    elements = serial.Pipeline().create([(0, serial.open_one(str(files[0]))[["tas"]] - 273.15)])
    cut = elements | beam_io.Apply(lambda ds: ds.isel(lat=slice(4)).clip(0))
    serial.Run(cut, beam_io.WriteToZarr(target)).finish()
    expected = (climate.read(files[0])[["tas"]] - 273.15).isel(lat=slice(4)).clip(0)
    climate.assert_equal(stored(target), expected)
    assert stored(target).tas.attrs == {}


def celsius(ds):
    return ds[["tas"]] - 273.15


@pytest.mark.parametrize("was_loaded", [slow(False), True])
def test_an_append_knows_the_steps_that_the_store_has(files, target, reads, was_loaded):
    keyed = list(enumerate(map(str, files)))
    serial.netcdf(keyed[:1], target, lambda ds: celsius(ds.load() if was_loaded else ds))
    with pytest.raises(SchemaConflict):
        serial.netcdf(keyed, target, lambda ds: celsius(ds) + 1, if_exists="append")
    serial.netcdf(keyed, target, celsius, if_exists="append")
    climate.assert_equal(stored(target), celsius(climate.joined(files)))
    reads.clear()
    serial.netcdf(keyed, target, celsius, if_exists="append")
    assert sum(reads) <= np.prod(SHAPE)


def test_steps_without_a_coordinate_are_still_known_by_their_values(files, target, monkeypatch):
    keyed, step = list(enumerate(map(str, files))), lambda ds: celsius(ds.drop_vars("time"))
    with monkeypatch.context() as eager:
        eager.setattr(operators, "_LONGEST", 0)
        serial.netcdf(keyed[:1], target, step, concat_dim="time")
    serial.netcdf(keyed, target, step, concat_dim="time", if_exists="append")
    climate.assert_equal(stored(target), step(climate.joined(files)))
