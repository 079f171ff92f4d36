"""Epochs in any spelling, and times that are not in a dimension coordinate."""

import shutil

import cf_units
import cftime
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from xarray.backends import NetCDF4BackendEntrypoint

from beam_io import SchemaConflict
from beam_io.netcdf.cf.epochs import respelled
from tests.support import ROOT, released, serial
from tests.support.climate import (
    assert_no_store,
    contents,
    instants,
    maps,
    read,
    save,
    save_all,
    save_raw,
    stored,
)

UNIX = "seconds since 1970-01-01"


@st.composite
def epochs(draw):
    def pick(*choices):
        return draw(st.sampled_from(choices))

    t = draw(st.datetimes(pd.Timestamp("1700"), pd.Timestamp("2200")))
    day = pick(f"{t:%Y-%m-%d}", f"{t.year}-{t.month}-{t.day}", f"{t:%Y%m%d}")
    loose = f"{t.hour}:{t.minute}"
    clock = pick(f"{t:%H:%M:%S}", f"{t:%H:%M:%S}.25", f"{t:%H%M%S}", f"{t:%H%M}", f"{t:%H}")
    clock = pick(clock, loose, f"{loose}:{t.second}", str(t.hour), "00:00:00")
    hours, sign = draw(st.integers(1, 12)), pick("", "+", "-")
    offset = pick(f"{hours}", f"{hours}:00", f"{hours:02}:30", f"{hours:02}45", f"{hours}30")
    zone = pick("", "Z", " UTC", " GMT", " 0:00", " 00", " +00:00", f" {sign}{offset}")
    timed = f"{day}{pick(' ', '  ', 'T')}{clock}{zone}"
    return pick(timed, timed, timed, day, f"{t:%Y-%m}", f"{t:%Y}")


@settings(max_examples=200, derandomize=True, deadline=None)
@given(epochs())
def test_every_reader_takes_a_respelled_epoch_as_udunits_takes_the_original(epoch):
    expected = cf_units.Unit(f"seconds since {epoch}").convert(0.0, UNIX)
    units = respelled(f"seconds since {epoch}")
    decoded = xr.coders.CFDatetimeCoder().decode(xr.Variable("n", [0], {"units": units})).values
    found = [
        cf_units.Unit(units).convert(0.0, UNIX),
        cftime.date2num(cftime.num2date(0, units), UNIX),
        (decoded[0] - np.datetime64(0, "s")) / np.timedelta64(1, "s"),
    ]
    assert found == pytest.approx([expected] * 3, rel=0, abs=1e-4)
    assert respelled(units) == units


@pytest.mark.parametrize(
    ("units", "meant"),
    [
        ("s after 2000-1-1 6", "s since 2000-01-01 06:00:00"),
        ("hours @ 20000101T06", "hours since 2000-01-01 06:00:00"),
        ("days SINCE 2000-02-30", "days since 2000-02-30 00:00:00"),
        ("days since 2000-01-01 +02:00", "days since 2000-01-01 00:00:00 +02:00"),
        ("K @ 2730", None),
        ("m from 2000", None),
        ("days since start", None),
        ("hours since 1900-01-01 00:00:0.0", None),
        ("seconds since 1970-1-1 0:00:00 0:00", None),
        ("days since 1-1-1", None),
    ],
)
def test_only_units_of_time_that_readers_differ_on_are_respelled(units, meant):
    assert respelled(units) == (meant or units)


def station(path, epoch, seconds=(0.0, 60.0)):
    units = {"units": f"seconds since {epoch}"}
    return save_raw(
        path,
        {
            "time": (("time",), seconds, units | {"bounds": "edges"}),
            "edges": (("time", "two"), np.add.outer(seconds, [0, 1]), {}),
            "offset": (("time",), seconds, units),
            "p": (("time",), np.arange(len(seconds), dtype="f4"), {}),
        },
    )


OPENINGS = [
    {},
    {"materialize": "memory"},
    {"open_kwargs": {"decode_times": xr.coders.CFDatetimeCoder(use_cftime=True)}},
    {"open_kwargs": {"decode_times": xr.coders.CFDatetimeCoder(time_unit="s")}},
    {"open_kwargs": {"engine": NetCDF4BackendEntrypoint}},
    {"open_kwargs": {"engine": "h5netcdf", "mask_and_scale": False}},
]


@pytest.mark.parametrize("options", OPENINGS)
def test_a_zone_without_a_sign_keeps_the_clock(tmp_path, target, options):
    epochs = "2006-01-19 05:03:00 0:00", "2006-01-20 13:03:00 2:00"
    serial.netcdf([station(tmp_path / f"{e[:10]}.nc", e) for e in epochs], target, **options)
    store, raw = stored(target), stored(target, decode_times=False).time
    expected = pd.to_datetime(["2006-01-19 05:03", "2006-01-20 11:03"]).values
    for found in (store.time, store.offset, store.edges[:, 0]):
        np.testing.assert_array_equal(found[::2], expected)
    np.testing.assert_array_equal(
        instants(raw, raw.attrs)[::2], expected.astype("M8[us]").view("i8")
    )


@pytest.mark.parametrize("kwargs", [{"decode_times": False}, {"decode_cf": False}])
def test_undecoded_times_are_respelled_too(tmp_path, target, kwargs):
    serial.netcdf([station(tmp_path / "a.nc", "2006-01-19 05:03 0:00")], target, open_kwargs=kwargs)
    assert stored(target).time[0] == np.datetime64("2006-01-19T05:03")


def test_a_dataset_that_xarray_misread_is_refused(tmp_path, target):
    dataset = read(file := station(tmp_path / "a.nc", "2006-01-19 05:03:00 0:00"))
    with pytest.raises(SchemaConflict, match=r"(?s)misread the epoch of .*'time'.*OpenNetCDF"):
        serial.datasets([(0, dataset)], target)
    serial.netcdf([file], target)
    assert stored(target).time[0] == np.datetime64("2006-01-19T05:03")
    serial.datasets([(0, dataset)], tmp_path / "as_read", accept=["misread-epoch"])
    np.testing.assert_array_equal(stored(tmp_path / "as_read").time, dataset.time)


@pytest.mark.parametrize("materialize", ["staged", "memory"])
@pytest.mark.parametrize("steps", [slice(None), slice(3, None, 2)])
def test_times_that_need_no_change_keep_their_numbers(tmp_path, target, materialize, steps):
    seconds = np.cumsum(np.random.default_rng(0).random(40))
    file = station(tmp_path / "a.nc", "2020-02-05", seconds)
    serial.netcdf([file], target, lambda ds: ds.isel(time=steps), materialize=materialize)
    store = stored(target, decode_times=False)
    for name in ("time", "offset"):
        assert store[name].units == "seconds since 2020-02-05"
        np.testing.assert_array_equal(store[name], seconds[steps], strict=True)


@pytest.mark.parametrize("materialize", ["staged", "memory"])
def test_tenths_of_a_second_are_stored_in_units_that_cftime_reads(tmp_path, target, materialize):
    files = [station(tmp_path / f"{d}.nc", f"1970-01-0{d}", np.arange(100) / 10) for d in (1, 2)]
    assert (read(files[0]).time.values.view("i8") % 1000).any()
    serial.netcdf(files, target, materialize=materialize)
    store, expected = (
        stored(target, decode_times=False),
        np.add.outer([0, 864000], range(100)).ravel(),
    )
    for name in ("time", "offset"):
        np.testing.assert_array_equal(instants(store[name], store[name].attrs), expected * 10**5)


def test_float_times_from_another_epoch_are_appended_to_the_microsecond(tmp_path, target):
    seconds = np.cumsum(np.random.default_rng(0).random(40))
    files = [station(tmp_path / f"{y}.nc", f"{y}-02-05", seconds) for y in (2020, 2021)]
    serial.netcdf(files[:1], target)
    notes = serial.netcdf(files, target, if_exists="append").notes
    assert "'time' is stored to the nearest microsecond." in notes
    assert abs(stored(target).time[40:].values - read(files[1]).time.values).max() < np.timedelta64(
        1, "us"
    )


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    """Stores that the first release wrote, each named for the files in it."""
    folder = tmp_path_factory.mktemp("epochs")
    shutil.unpack_archive(ROOT / "tests/stores/version-1-epochs.tar.xz", folder, filter="data")
    return folder


def append(first_release, store, names, target, **options):
    shutil.copytree(first_release / store, target)
    files = released.published([first_release / f"sources/{name}.nc" for name in names])
    return serial.netcdf(files, target, if_exists="append", **options)


@pytest.mark.parametrize(
    ("store", "names", "kwargs"),
    [
        ("odd1", ["odd1"], {}),
        ("odd1", ["midnight3"], {}),
        ("odd1-undecoded", ["odd1"], {"decode_times": False}),
        ("odd1-odd2", ["odd1", "odd2"], {}),
        ("odd1-odd2", ["odd3"], {}),
    ],
)
def test_a_released_store_with_misread_times_takes_no_append(
    first_release, target, store, names, kwargs
):
    with pytest.raises(SchemaConflict, match=r"(?s)times in .* cannot be trusted.*Rebuild"):
        append(first_release, store, names, target, open_kwargs=kwargs)
    assert contents(target) == contents(first_release / store)


@pytest.mark.parametrize("kind", ["midnight", "hour"])
def test_a_released_store_with_right_times_keeps_its_layout(first_release, target, kind):
    store, names = f"{kind}1-{kind}2", [f"{kind}{n}" for n in (1, 2, 3)]
    assert append(first_release, store, names, target).files == 1
    before, after = (stored(path, decode_times=False) for path in (first_release / store, target))
    xr.testing.assert_identical(after.isel(time=slice(4)), before)
    assert stored(target).time[4] == read(first_release / f"sources/{kind}3.nc").time[0]


def test_an_append_takes_away_a_range_that_the_first_release_left_packed(first_release, target):
    assert stored(first_release / "packed1-packed2").v.valid_range == [-200, 200]
    append(first_release, "packed1-packed2", ["packed3"], target)
    assert stored(target).v.values.tolist() == [287.5, 300, 312.5]
    assert "valid_range" not in stored(target).v.attrs


def wrf(hours, form="text"):
    moments = pd.Timestamp("2020-01-01") + pd.to_timedelta(list(hours), "h")
    dataset = xr.Dataset({"T2": ("Time", np.array(hours, "f4"))})
    if form == "text":
        return dataset.assign(
            Times=("Time", moments.strftime("%Y-%m-%d_%H:%M:%S").values.astype("S"))
        )
    return dataset.assign_coords(XTIME=("Time", moments))


@pytest.mark.parametrize("materialize", ["staged", "memory"])
@pytest.mark.parametrize("form", ["text", "auxiliary"])
def test_times_beside_the_dimension_order_the_files(tmp_path, target, form, materialize):
    files = save_all([wrf(h, form) for h in ([3, 4, 5], [0, 1, 2], [8, 9])], tmp_path)
    (note,) = (n for n in serial.netcdf(files, target, materialize=materialize).notes if "gap" in n)
    assert "between 2020-01-01 05:00:00" in note
    assert stored(target).T2.values.tolist() == [0, 1, 2, 3, 4, 5, 8, 9]


@pytest.mark.parametrize("form", ["text", "auxiliary"])
def test_times_beside_the_dimension_show_overlaps(tmp_path, target, form):
    files = save_all([wrf(h, form) for h in ([0, 1, 2], [2, 3], [3, 4])], tmp_path)
    with pytest.raises(SchemaConflict, match=r"overlap along 'Time'.*2020-01-01 02:00:00"):
        serial.netcdf(files[:2], target)
    serial.netcdf(files[:2], target, overlap="first")
    with pytest.raises(SchemaConflict, match=r"overlap along 'Time'.*2020-01-01 03:00:00"):
        serial.netcdf(files, target, if_exists="append")
    serial.netcdf(files, target, if_exists="append", overlap="first")
    assert stored(target).T2.values.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("form", ["text", "auxiliary"])
def test_times_that_do_not_rise_still_order_the_files(tmp_path, target, form):
    serial.netcdf(save_all([wrf([5, 4], form), wrf([0, 1], form)], tmp_path), target)
    assert stored(target).T2.values.tolist() == [0, 1, 5, 4]


@pytest.mark.parametrize("dim", ["Time", "record"])
@pytest.mark.parametrize("form", ["text", "auxiliary"])
@pytest.mark.parametrize("odd", [[9, 8], [8, 8, 9]])
def test_one_file_with_unordered_times_hides_no_overlap(tmp_path, target, form, dim, odd):
    files = save_all([wrf(h, form).rename(Time=dim) for h in (odd, [0, 1], [1, 2])], tmp_path)
    with pytest.raises(SchemaConflict, match="repeat"):
        serial.netcdf(files, target, concat_dim=dim)
    serial.netcdf(files[:2], target, concat_dim=dim, accept="repeated-steps")
    with pytest.raises(SchemaConflict, match=r"repeat in the store and \S*f2\.nc"):
        serial.netcdf(files, target, if_exists="append")


def test_a_file_whose_times_cannot_be_read_hides_no_overlap(tmp_path, target):
    blank = wrf([2, 3]).assign(Times=("Time", np.array([b"0000-00-00_00:00:00"] * 2)))
    files = save_all([wrf([0, 1]), blank], tmp_path)
    with pytest.raises(SchemaConflict, match=r"none that can be read in .*f1\.nc"):
        serial.netcdf(files, target)
    serial.netcdf(files, target, accept="repeated-steps")
    assert stored(target).T2.values.tolist() == [0, 1, 2, 3]


def test_a_long_auxiliary_time_shows_overlaps(tmp_path, target):
    files = save_all([wrf(range(n, n + 70_000), "auxiliary") for n in (0, 69_999)], tmp_path)
    with pytest.raises(SchemaConflict, match="overlap along 'Time'"):
        serial.netcdf(files, target)


@pytest.mark.parametrize("rows", [([3, 3, 1], [1, 1, 3], [3]), ([3, 1] * 200, [1, 3])])
def test_tables_of_observations_may_share_times(tmp_path, target, rows):
    tables = [wrf(hours, "auxiliary").rename(Time="obs") for hours in rows]
    serial.netcdf(save_all(tables, tmp_path), target, concat_dim="obs")
    np.testing.assert_array_equal(stored(target).T2, np.concatenate(rows))


def forecast(day, inside):
    dataset = maps(2 * day, 2).assign_coords(
        reference_time=[np.datetime64("1999-12-01", "ns") + np.timedelta64(day, "h")]
    )
    return dataset.assign(tas=dataset.tas.expand_dims("reference_time", 1)) if inside else dataset


@pytest.mark.parametrize("inside", [False, True])
def test_a_single_reference_time_gets_a_value_per_step(tmp_path, target, inside):
    files = save_all([forecast(day, inside) for day in (1, 0, 2)], tmp_path)
    serial.netcdf(files[:2], target, chunks={"time": 3, "lat": 2})
    serial.netcdf(files, target, if_exists="append")
    store = stored(target)
    assert store.coords["reference_time"].dims == ("time",)
    assert store.reference_time.dt.hour.values.tolist() == [0, 0, 1, 1, 2, 2]
    np.testing.assert_array_equal(store.tas, maps(0, 6).tas)


def test_a_single_level_that_differs_is_still_another_grid(tmp_path, target):
    files = save_all([maps(3 * i).expand_dims(level=[500 + i]) for i in range(2)], tmp_path)
    with pytest.raises(SchemaConflict, match="The grid differs: 'level'"):
        serial.netcdf(files, target)
    assert_no_store(target)


@pytest.mark.parametrize("materialize", ["staged", "memory"])
def test_means_taken_per_file_are_pointed_at_reduce(tmp_path, target, materialize):
    def monthly(dataset):
        return dataset.resample(time="MS").mean()

    files = save_all([maps(day, 1) for day in range(3)], tmp_path)
    with pytest.raises(SchemaConflict, match=r'Reduce\("MS", how\)'):
        serial.netcdf(files, target, monthly, materialize=materialize, overlap="first")
    with pytest.raises(SchemaConflict, match="hold different values of 'tas'") as refusal:
        serial.netcdf(files, target, monthly, materialize=materialize, accept="per-file-reduction")
    assert 'Reduce("MS") (--reduce MS)' in str(refusal.value)
    assert 'overlap="first"' not in str(refusal.value)
    assert_no_store(target)


def test_steps_that_repeat_alike_are_pointed_at_overlap(tmp_path, target):
    files = save_all([maps(0, 3), maps(1, 4).transpose("lon", "time", "lat")], tmp_path)
    with pytest.raises(SchemaConflict, match='overlap="first"') as refusal:
        serial.netcdf(files, target)
    assert "different values" not in str(refusal.value)


def test_a_step_that_empties_a_dimension_is_refused(tmp_path, target):
    def convert(**selection):
        return serial.netcdf(files, target, lambda ds: ds.sel(selection), if_exists="append")

    files = save_all([maps(0), maps(3)], tmp_path)
    with pytest.raises(SchemaConflict, match=r"The dimension 'lat' has steps in .*f0\.nc"):
        convert(lat=slice(60, 0))
    with pytest.raises(SchemaConflict, match="The dimension 'time' has steps in"):
        convert(time=slice("2001", None))
    assert_no_store(target)
    chosen = {"lat": slice(0, 60), "time": slice("2000-01-05", "2000-01-06")}
    assert not convert(**chosen).notes
    files.append(save(maps(6), tmp_path / "later.nc"))
    convert(**chosen)
    np.testing.assert_array_equal(stored(target).tas, maps(0, 9).sel(chosen).tas)


@pytest.mark.parametrize("then", [lambda ds: ds - 1, lambda ds: ds.rename(lat="y")])
def test_a_later_step_does_not_hide_an_emptied_dimension(tmp_path, target, then):
    with pytest.raises(SchemaConflict, match="a step before the writer left none"):
        serial.netcdf(save_all([maps()], tmp_path), target, lambda d: then(d.sel(lat=slice(60, 0))))
