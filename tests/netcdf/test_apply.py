"""Apply gives what the function gives, and leaves the computing to the tasks that write."""

import pickle
import subprocess
import sys
import threading
import traceback

import dask.array
import numpy as np
import pytest
import xarray as xr
from dask.array.utils import meta_from_array
from hypothesis import given
from hypothesis import strategies as st

import beam_io
from beam_io import functions
from beam_io.limits import LIMITS
from beam_io.netcdf.read.lazy_variables import FileVariable, find_selection
from tests.support import climate, serial
from tests.support.climate import assert_equal, maps, stored

PACKED = {"dtype": "i2", "scale_factor": 0.125, "_FillValue": -1}


@pytest.fixture
def files(tmp_path):
    datasets = [maps(6 * i, 6, ("tas", "pr"), ny=4, nx=6) for i in range(2)]
    return climate.save_all(datasets, tmp_path / "in", tas=PACKED)


def applied(files, *fns, materialize="staged"):
    elements = serial.Pipeline().create(list(map(str, files))) | beam_io.OpenNetCDF(materialize)
    for fn in fns:
        elements |= beam_io.Apply(fn)
    return elements


def write(elements, target, **options):
    return serial.Run(elements, beam_io.WriteToZarr(target, concat_dim="time", **options))


def overwrite(ds):
    ds.tas.values[0] = 0
    return ds


def assign_item(ds):
    ds["pr"][:, 0] = -1
    return ds


def in_place(ds):
    ds["tas"] += 1000
    return ds


def swallow(ds):
    try:
        return ds - float(ds.tas.max())
    except Exception:
        return ds


OFFSET = np.arange(6, dtype="f4")
LAZY = {
    "celsius": lambda ds: ds - 273.15,
    "derived": lambda ds: ds.assign(both=np.hypot(ds.tas, ds.pr)),
    "closure": lambda ds: ds + xr.DataArray(OFFSET[: ds.sizes["lon"]], dims="lon"),
    "zonal": lambda ds: ds.mean("lon"),
    "anomaly": lambda ds: ds - ds.mean("time"),
    "weighted": lambda ds: ds.weighted(np.cos(np.radians(ds.lat))).mean("lat"),
    "sorted": lambda ds: ds.sortby("lat", ascending=False),
    "coarse": lambda ds: ds.coarsen(lon=2).mean(),
    "rolling": lambda ds: ds.rolling(time=3, min_periods=1).mean(),
    "resampled": lambda ds: ds.resample(time="2D").max(),
    "masked": lambda ds: ds.where(ds.tas > 255).transpose("time", "lon", "lat"),
    "counted": lambda ds: (ds > 255).sum("lat"),
    "flag": lambda ds: ds.assign(hot=ds.tas > 255),
    "shifted": lambda ds: ds.roll(lon=1).diff("lat"),
    "cropped": lambda ds: (ds * 2).isel(lon=[4, 0, 1], lat=1),
    "array": lambda ds: ds.tas * 2,
    "item": assign_item,
    "in place": in_place,
}
EAGER = {
    "ufunc": lambda ds: xr.apply_ufunc(np.cumsum, ds, kwargs={"axis": 0}),
    "overwrite": overwrite,
    "swallow": swallow,
    "drop": lambda ds: ds.where(ds.tas.max(["time", "lat"]) > 0, drop=True),
}


def eagerly(files, *fns):
    results = []
    for file in files:
        result = xr.open_dataset(file)
        for fn in fns:
            result = fn(result)
        results.append(result.to_dataset() if isinstance(result, xr.DataArray) else result)
    return xr.concat(results, "time", data_vars="minimal", coords="minimal", compat="override")


def assert_close(found, expected):
    xr.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-4)
    assert {n: v.dtype.kind for n, v in found.items()} == {
        n: v.dtype.kind for n, v in expected.items()
    }


@pytest.mark.slow
@given(st.data())
def test_it_equals_the_eager_result(tmp_path_factory, data):
    folder, every = tmp_path_factory.mktemp("apply"), LAZY | EAGER
    first = data.draw(st.sampled_from([None, "celsius", "derived", "sorted", "overwrite"]))
    fns = [every[name] for name in (first, data.draw(st.sampled_from(sorted(every)))) if name]
    source = {"chunksizes": (data.draw(st.integers(1, 6)), data.draw(st.sampled_from([2, 4])), 6)}
    datasets = [maps(6 * i, 6, ("tas", "pr"), ny=4, nx=6) for i in range(2)]
    files = climate.save_all(datasets, folder, tas=PACKED | source, pr=source)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LIMITS, "dask_chunk_bytes", data.draw(st.sampled_from([400, 2**20])))
        elements = applied(
            files, *fns, materialize=data.draw(st.sampled_from(["staged"] * 3 + ["memory"]))
        )
        chunks = {"time": data.draw(st.sampled_from([4, 7, -1]))}
        write(elements, folder / "a.zarr", chunks=chunks).finish()
    assert_close(stored(folder / "a.zarr"), eagerly(files, *fns))


@pytest.mark.parametrize("name", LAZY | EAGER)
def test_values_are_left_to_the_writer_unless_the_function_needs_them(files, target, name):
    fn = (LAZY | EAGER)[name]
    run = write(applied(files[:1], fn), target)
    notes = run.finish().notes
    assert_close(stored(target), eagerly(files[:1], fn))
    assert (run.job.plan.carried == 0) == (name in LAZY)
    assert any(note.startswith("Apply ran") for note in notes) == (name in EAGER)


def test_what_is_left_alone_or_only_selected_is_still_copied(files, target):
    def fn(ds):
        ds = ds.sortby("lat", ascending=False).isel(lon=slice(1, 5)).transpose("time", "lon", "lat")
        return ds.rename(tas="t2m").assign(twice=ds.pr * 2).copy(deep=True)

    elements = applied(files, fn)
    for _, dataset in elements:
        kinds = {
            name: isinstance(find_selection(v.variable)[0], FileVariable)
            for name, v in dataset.items()
        }
        assert kinds == {"t2m": True, "pr": True, "twice": False}
    write(elements, target).finish()
    assert_equal(stored(target), eagerly(files, fn))
    assert stored(target, mask_and_scale=False).t2m.dtype == "i2"


def test_a_result_behaves_like_an_opened_dataset_in_later_steps(files, target):
    results = [(key, overwrite(ds).isel(lon=[3, 1])) for key, ds in applied(files, LAZY["celsius"])]
    serial.datasets(results, target)
    assert_close(stored(target), eagerly(files, LAZY["celsius"], overwrite).isel(lon=[3, 1]))


CALLS = []


def counted(values):
    CALLS.append(values.size)
    return values + 1


@pytest.mark.parametrize("opener", ["xarray", "beam_io"])
def test_any_dask_backed_dataset_is_computed_once(files, target, opener):
    def opened(file):
        ds = xr.open_dataset(file) if opener == "xarray" else serial.open_one(file)
        ds = ds[["tas"]].chunk(time=3)
        return ds.copy(
            data={"tas": ds.tas.data.map_blocks(counted, meta=meta_from_array(ds.tas.data))}
        )

    CALLS.clear()
    run = serial.start_datasets(
        [(i, opened(f)) for i, f in enumerate(files)], target, chunks={"time": 3}
    )
    assert run.job.plan.carried == 0
    run.finish()
    assert sum(CALLS) == 12 * 4 * 6
    assert_equal(stored(target), climate.joined(files)[["tas"]] + 1)


def test_the_plan_says_how_much_was_loaded_and_points_here(files, tmp_path, monkeypatch):
    monkeypatch.setattr(LIMITS, "shuffled_bytes", 1000)
    loaded = write(applied(files, materialize="memory"), tmp_path / "a.zarr").finish()
    (note,) = [note for note in loaded.notes if "beam_io.Apply" in note]
    assert note.startswith("1.7 KiB of loaded values")
    lazy = write(applied(files, lambda ds: ds + 1), tmp_path / "b.zarr").finish()
    assert not any("loaded values" in note for note in lazy.notes)


def test_a_zarr_store_is_a_source_and_keeps_its_packing(files, tmp_path, target):
    serial.netcdf(files, source := tmp_path / "source.zarr", chunks={"time": 5})
    run = serial.start_datasets([(0, xr.open_zarr(source))], target, chunks={"lat": 2})
    run.finish()
    assert run.job.plan.carried == 0
    assert_equal(stored(target), climate.joined(files))
    assert stored(target, mask_and_scale=False).tas.dtype == "i2"


def test_a_graph_that_holds_its_values_sends_them_once(target):
    dataset = maps(0, 40, ny=100, nx=100).chunk(time=1)
    run = serial.start_datasets([(0, dataset)], target, chunks={"time": 1})
    assert len(pickle.dumps(list(run.steps["Place"].first))) < 2 * dataset.nbytes
    run.finish()
    assert_equal(stored(target), dataset)


def test_a_result_that_is_not_what_dask_was_told_is_refused(target):
    halves = dask.array.ones(4, chunks=2).map_blocks(lambda x: x / 2, meta=np.empty(0, "i4"))
    with pytest.raises(beam_io.SchemaConflict, match="declared to dask as int32"):
        serial.datasets([(0, xr.Dataset({"v": ("x", halves)}))], target)
    climate.assert_no_store(target)


def my_mistake(values):
    raise ZeroDivisionError("my own words")


@pytest.mark.parametrize(
    "fn",
    [
        my_mistake,
        lambda ds: xr.apply_ufunc(my_mistake, ds, dask="parallelized", output_dtypes=["f8"]),
    ],
    ids=["at once", "while writing"],
)
def test_an_exception_names_the_file_and_keeps_the_users_traceback(files, target, fn):
    with pytest.raises(ZeroDivisionError, match=r"my own words.*f0\.nc") as raised:
        write(applied(files[:1], fn), target).finish()
    assert "in my_mistake" in "".join(traceback.format_exception(raised.value))


def test_what_cannot_travel_is_refused_at_once():
    lock = threading.Lock()
    with pytest.raises(beam_io.InvalidArgument, match="cannot be sent to the workers"):
        beam_io.Apply(lambda ds: lock and ds)


MODULE = """
import numpy as np
LIMITS = {{"low", "high", "{word}"}}
def helper(x):
    return x + {number}
def make(captured):
    def fn(ds, default={default}):{comment}
        return helper(ds) * captured * default * len(LIMITS) * (ds in {{"a", "b", "c"}})
    return fn
fn = make(np.array([{captured}]))
"""
PLAIN = {"word": "a", "number": 1, "default": 1, "captured": 1, "comment": ""}


def token_of(**changes):
    exec(MODULE.format(**PLAIN | changes), names := {"__name__": "__main__"})
    return functions.token(names["fn"])


def test_the_token_follows_code_and_captured_values_but_not_comments():
    others = [token_of(**{name: 2}) for name in ("word", "number", "default", "captured")]
    assert len({token_of(), *others}) == 5
    assert token_of(comment="  # Why.\n") == token_of()


def test_the_token_is_the_same_in_every_process(monkeypatch):
    code = MODULE.format(**PLAIN) + "from beam_io.functions import token; print(token(fn))"
    monkeypatch.setenv("PYTHONHASHSEED", "7")
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == token_of()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("fill", [1e20, -9999, np.nan])
def test_a_fill_value_reaches_the_function_as_missing(tmp_path, target, dtype, fill):
    dataset = xr.Dataset({"v": ("time", np.array([1, np.nan, np.inf, -0.5], dtype))})
    dataset.to_netcdf(file := tmp_path / "a.nc", encoding={"v": {"_FillValue": fill}})
    write(applied([file], lambda ds: ds.fillna(7)), target).finish()
    assert stored(target).v.values.tolist() == [1, 7, np.inf, -0.5]
