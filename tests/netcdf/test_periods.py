"""A reduction over periods is what `resample` gives on the whole archive, or is refused."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import beam_io
from beam_io import Rechunk, SchemaConflict
from beam_io.netcdf.compute.periods import Rule, Steps
from tests.netcdf.test_inheritance import cf, convert
from tests.support import climate, slow
from tests.support.climate import stored


def archive(folder, whole, cuts):
    edges = zip([0, *cuts], [*cuts, None], strict=True)
    return climate.save_all([whole.isel(time=slice(a, b)) for a, b in edges], folder / "in")


def resampled(frequency, how="mean", **options):
    return lambda ds: getattr(ds.resample(time=frequency, **options), how)()


def months(*starts):
    return np.array([starts[:-1], starts[1:]], "M8[ns]").T


@pytest.mark.parametrize("way", ["apply", "map", slow("apply in memory")])
@pytest.mark.parametrize("how", ["mean", "min"])
@pytest.mark.parametrize("cut", [[Rechunk({"time": "MS"})], []], ids=["gathered", "per file"])
def test_monthly_values_have_true_bounds_and_one_grid_mapping(tmp_path, target, way, how, cut):
    files = archive(tmp_path, whole := cf(days=90), [20, 40] if cut else [31])
    convert(files, target, *cut, resampled("MS", how), way=way)
    store = stored(target)
    xr.testing.assert_allclose(store.tas, resampled("MS", how)(whole.tas))
    np.testing.assert_array_equal(
        store.time_bnds, months("2001-01", "2001-02", "2001-03", "2001-04")
    )
    for name in ("crs", "lat_bnds"):
        xr.testing.assert_identical(store[name], whole[name])
    assert store.time.bounds == "time_bnds"
    assert "cell_methods" not in store.tas.attrs


def test_a_period_that_starts_late_is_bounded_by_its_steps(tmp_path, target):
    files = archive(tmp_path, cf("2001-01-10", days=50), [])
    convert(files, target, Rechunk({"time": "MS"}, partial="keep"), resampled("MS"))
    np.testing.assert_array_equal(
        stored(target).time_bnds, months("2001-01-10", "2001-02", "2001-03")
    )


def test_bounds_are_those_of_the_steps_that_were_selected(tmp_path, target):
    steps = (lambda ds: ds.isel(time=slice(0, 10))), resampled("MS")
    convert(archive(tmp_path, cf(days=31), []), target, Rechunk({"time": "MS"}), *steps)
    np.testing.assert_array_equal(stored(target).time_bnds, months("2001-01-01", "2001-01-11"))


def mid_month(ds):
    means = resampled("MS")(ds)
    return means.assign_coords(time=means.time + pd.Timedelta("14D"))


@pytest.mark.parametrize("way", ["apply", "map"])
@pytest.mark.parametrize(
    ("step", "cuts", "starts"),
    [
        (mid_month, [31, 59], ("01-01", "02-01", "03-01", "04-01")),
        (mid_month, [], ("01-01", "02-01", "03-01", "04-01")),
        (lambda ds: resampled("MS")(ds).isel(time=[1, 2]), [], ("02-01", "03-01", "04-01")),
        (lambda ds: ds.coarsen(time=45).mean(), [], ("01-01", "02-15", "04-01")),
        (lambda ds: ds.coarsen(time=30).mean(), [], ("01-01", "01-31", "03-02", "04-01")),
    ],
)
def test_true_bounds_whatever_the_labels(tmp_path, target, step, cuts, starts, way):
    convert(archive(tmp_path, cf(days=90), cuts), target, step, way=way)
    expected = months(*(f"2001-{start}" for start in starts))
    np.testing.assert_array_equal(stored(target).time_bnds, expected)


@pytest.mark.parametrize("way", ["apply", "map"])
def test_one_month_of_several_is_not_bounded_by_them_all(tmp_path, target, way):
    def february(ds):
        return resampled("MS")(ds.sel(time="2001-02"))

    notes = convert(archive(tmp_path, cf(days=62), []), target, february, way=way)
    if way == "apply":
        np.testing.assert_array_equal(stored(target).time_bnds, months("2001-02", "2001-03"))
    else:
        assert "time_bnds" not in stored(target)
        assert "Left out bounds of 'time'" in notes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "size"),
    [
        (resampled("6h", "ffill"), -1),
        (lambda ds: ds.coarsen(time=3, boundary="trim").mean(), 30),
        (lambda ds: ds.coarsen(time=3, boundary="pad").mean(), 30),
    ],
)
def test_a_step_that_must_carry_on_into_the_next_file(tmp_path, target, step, size):
    files = archive(tmp_path, whole := cf(days=39), [10])
    with pytest.raises(SchemaConflict, match=r"each dataset on its own(.|\n)*CombineDatasets"):
        convert(files, target, step)
    for gather in (Rechunk({"time": size}), beam_io.CombineDatasets()):
        convert(files, target, gather, step, if_exists="replace")
        xr.testing.assert_allclose(stored(target).tas, step(whole.tas))


def test_windows_that_end_with_their_files_need_no_gathering(tmp_path, target):
    def step(ds):
        return ds.coarsen(time=3, boundary="trim").mean()

    convert(archive(tmp_path, whole := cf(days=20), [9]), target, step, lambda ds: ds)
    xr.testing.assert_allclose(stored(target).tas, step(whole.tas))
    assert (stored(target).time_bnds.diff("nv") == np.timedelta64(3, "D")).all()


def test_a_store_that_names_bounds_and_lacks_them_takes_appends(tmp_path, target):
    def step(ds):
        return resampled("MS")(ds[["tas"]])

    means = step(whole := cf(days=59))
    del means.tas.attrs["cell_methods"]
    convert([climate.save(means.isel(time=[0]), tmp_path / "january.nc")], target)
    more = {"if_exists": "append", "accept": "other-function"}  # January stands for an older store.
    notes = convert(archive(tmp_path, whole, [31])[1:], target, step, **more)
    assert "Left out 'crs', 'time_bnds'" in notes
    assert set(stored(target).variables) == set(means.variables)
    xr.testing.assert_allclose(stored(target).tas, means.tas)


@pytest.mark.parametrize("way", ["apply", slow("apply in memory")])
@pytest.mark.parametrize("first", [lambda ds: ds, lambda ds: ds.isel(lat=[1, 2]) - 273.15])
def test_steps_that_the_function_itself_selects_are_seen(tmp_path, target, first, way):
    def summer(ds):
        return resampled("YS")((ds := first(ds)).sel(time=ds.time.dt.season == "JJA"))

    files = archive(tmp_path, whole := cf(days=365), [])
    with pytest.raises(SchemaConflict, match="only partly cover"):
        convert(files, target, summer, way=way)
    convert(files, target, Rechunk({"time": "YS"}, partial="drop"), summer, way=way)
    xr.testing.assert_allclose(stored(target).tas, summer(whole[["tas"]]).tas, atol=1e-4)
    np.testing.assert_array_equal(stored(target).time_bnds, months("2001-06", "2001-09"))


REDUCTIONS = {
    "resample": resampled("MS"),
    "sum of one variable": lambda ds: resampled("MS", "sum")(ds.tas.drop_attrs()),
    "whole": lambda ds: ds.mean("time"),
    "own label": lambda ds: ds[["tas"]].sum("time").assign_coords(time=ds.time[0]),
}


@pytest.mark.parametrize("way", ["apply", slow("map")])
@pytest.mark.parametrize("days", [slow(32), 33])
@pytest.mark.parametrize("name", REDUCTIONS)
def test_reducing_a_period_that_lacks_steps_is_refused(tmp_path, target, name, days, way):
    files, step = archive(tmp_path, whole := cf(days=days), [20]), REDUCTIONS[name]
    if (name, days) == ("own label", 32):
        step = REDUCTIONS["whole"]  # The sum of one step under its own label is that step.
    with pytest.raises(SchemaConflict, match=r'(?s)period 2001-02-01 of .*partial="drop"'):
        convert(files, target, Rechunk({"time": "MS"}), step, way=way)
    climate.assert_no_store(target)
    for partial, n in (("drop", 1), ("keep", 2)):
        notes = convert(
            files, tmp_path / partial, Rechunk({"time": "MS"}, partial=partial), step, way=way
        )
        found = stored(tmp_path / partial).tas
        expected = [step(whole.sel(time=month)[["tas"]]) for month in ("2001-01", "2001-02")[:n]]
        expected = [
            (own if isinstance(own, xr.DataArray) else own.tas).squeeze() for own in expected
        ]
        np.testing.assert_allclose(found, expected, rtol=1e-5)
        assert found.time.dt.month.values.tolist() == [1, 2][:n]
        assert "2001-02-01" in notes


@pytest.mark.parametrize("days", [32, 35])
@pytest.mark.parametrize(
    "step",
    [
        lambda ds: ds[["tas"]] - 273.15,
        lambda ds: ds.mean("lon"),
        lambda ds: ds.isel(time=[0]),
        lambda ds: ds.assign_coords(time=ds.time.dt.floor("D")),
    ],
)
def test_pieces_that_are_not_reduced_pass_as_they_are(tmp_path, target, step, days):
    convert(archive(tmp_path, whole := cf(days=days), [20]), target, Rechunk({"time": "MS"}), step)
    expected = [step(whole.sel(time=month)).tas for month in ("2001-01", "2001-02")]
    xr.testing.assert_allclose(stored(target).tas, xr.concat(expected, "time"))


def test_no_whole_period_is_nothing_to_write(tmp_path, target):
    with pytest.raises(SchemaConflict, match="No period is left"):
        convert(archive(tmp_path, cf(), []), target, Rechunk({"time": "MS"}, partial="drop"))
    with pytest.raises(beam_io.InvalidArgument, match="Did you mean 'drop'"):
        Rechunk({"time": "MS"}, partial="dropped")


@pytest.mark.parametrize(("days", "cuts"), [(33, [31]), (61, []), (2, [])])
def test_a_short_period_is_refused_without_rechunk_too(tmp_path, target, days, cuts):
    files = archive(tmp_path, whole := cf(days=days), cuts)
    with pytest.raises(SchemaConflict, match=r'Rechunk\({"time": "MS"}, partial="drop"\)'):
        convert(files, target, resampled("MS"))
    convert(files, target, resampled("MS"), accept=["per-file-reduction"])
    xr.testing.assert_allclose(stored(target).tas, resampled("MS")(whole.tas))


def hourly(days, calendar="standard", absent=()):
    time = xr.date_range("2001-01-01", periods=4 * days, freq="6h", calendar=calendar)
    values = np.random.default_rng(0).random((time.size, 2))
    return xr.Dataset({"tas": (("time", "x"), values)}, {"time": time}).drop_isel(
        time=np.array(absent, int)
    )


@pytest.mark.parametrize(
    ("frequency", "options", "absent", "calendar"),
    [
        ("2W", {}, (), "standard"),
        ("2ME", {}, (), "noleap"),
        ("36h", {}, (), "standard"),
        ("5D", {}, range(20, 28), "standard"),
        ("D", {"closed": "right"}, (), "standard"),
        slow("MS", {"closed": "right"}, (), "360_day"),
    ],
)
def test_periods_that_count_from_the_first_step(
    tmp_path, target, frequency, options, absent, calendar
):
    days = 120 if "M" in frequency else 36 if "W" in frequency else 15
    files = archive(tmp_path, whole := hourly(days, calendar, absent), [30])
    step, cut = resampled(frequency, **options), Rechunk({"time": frequency}, partial="keep")
    with pytest.raises(SchemaConflict) as refusal:
        convert(files, target, cut, step)
    if options:
        assert f'Reduce("{frequency}", how, closed="right")' in str(refusal.value)
        assert "CombineDatasets()" in str(refusal.value)
        convert(files, target, beam_io.CombineDatasets(), step)
    else:
        assert "ds.mean('time')" in str(refusal.value)
        convert(files, target, cut, lambda ds: ds.mean("time"))
    xr.testing.assert_allclose(stored(target), step(whole))


def test_periods_within_pieces_must_be_those_of_the_archive(tmp_path, target):
    files, cut = archive(tmp_path, whole := hourly(39), [30]), Rechunk({"time": "MS"})
    with pytest.raises(SchemaConflict, match="other periods than in the whole archive"):
        convert(files, target, cut, resampled("5D"))
    convert(files, target, cut, resampled("D"))
    xr.testing.assert_allclose(stored(target), resampled("D")(whole))


def test_files_of_ones_own_choosing_may_each_be_reduced(tmp_path, target):
    whole = hourly(40)
    flights = [whole.isel(time=slice(a, b)) for a, b in ((0, 9), (36, 50), (120, 130))]

    def mean(ds):
        return ds.mean("time").expand_dims(time=ds.time.values[:1])

    convert(climate.save_all(flights, tmp_path), target, mean)
    xr.testing.assert_allclose(stored(target), xr.concat(map(mean, flights), "time"))


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
@pytest.mark.parametrize(
    ("frequency", "start", "days", "absent", "lacking"),
    [
        ("MS", "2001-01-01", 90, [], [0, 0, 0]),
        ("MS", "2001-01-02", 58, [], [1, 0]),
        ("MS", "2001-01-01", 60, [], [0, 0, 1]),
        ("MS", "2001-01-01", 90, [40], [0, 1, 0]),
        ("MS", "2001-01-01", 90, [31], [0, 1, 0]),
        ("MS", "2001-01-01", 90, range(31, 59), [0, 0]),
        ("ME", "2001-01-01", 59, [], [0, 0]),
        ("ME", "2001-01-31", 29, [], [1, 0]),
        ("5D", "2001-01-01", 10, [], [0, 0]),
        ("2MS", "2001-01-01", 90, [], [0, 1]),
        ("2ME", "2001-01-01", 90, [], [1, 0]),
    ],
)
def test_which_periods_lack_steps(calendar, frequency, start, days, absent, lacking):
    dates = np.delete(xr.date_range(start, periods=days, calendar=calendar).values, list(absent))
    assert Steps.of(dates).lacking(Rule(frequency)).tolist() == lacking


@pytest.mark.parametrize("days", [(1, 11, 21), (1, 16)], ids=["dekads", "half months"])
def test_a_long_month_has_no_room_for_another_dekad(days):
    dates = np.array([f"2001-{m:02}-{day:02}" for m in range(1, 8) for day in days], "M8[ns]")
    assert not Steps.of(dates).lacking(Rule("MS")).any()
    assert Steps.of(dates[1:-1]).lacking(Rule("MS")).tolist() == [1, 0, 0, 0, 0, 0, 1]


@pytest.mark.parametrize("first", ["2001-01-01", "2001-01-16T12:00", "2001-01-31"])
def test_whole_years_of_monthly_steps_lack_none(first):
    dates = pd.DatetimeIndex(
        pd.Timestamp(first) + pd.DateOffset(months=n) for n in range(24)
    ).values
    assert Steps.of(dates).lacking(Rule("YS")).tolist() == [False, False]
    assert Steps.of(dates[1:-1]).lacking(Rule("YS")).tolist() == [True, True]


@pytest.mark.parametrize("calendar", ["standard", slow("noleap"), slow("360_day")])
@pytest.mark.parametrize(
    ("step", "period", "size"), [("MS", "QS", 3), ("ME", "QS", 3), ("QS-DEC", "YS-DEC", 4)]
)
def test_months_and_seasons_lack_steps_wherever_they_begin_and_end(calendar, step, period, size):
    dates = xr.date_range("2000-01-01", periods=22, freq=step, calendar=calendar).values
    for first in range(12):
        for own in (dates[first : first + 7], np.delete(dates, [first, first + 1])):
            counts = xr.DataArray(np.ones(own.size), {"time": own}).resample(time=period).sum()
            expected = (counts.dropna("time") < size).values.tolist()
            assert Steps.of(own).lacking(Rule(period)).tolist() == expected


@pytest.mark.parametrize("labelled", [False, slow(True)], ids=["by its period", "by its step"])
@pytest.mark.parametrize("frequency", ["2ME", slow("2W"), slow("20D")])
def test_an_append_of_gathered_periods_must_be_in_phase(frequency, labelled, tmp_path, target):
    def mean(ds):
        means = ds.mean("time")
        return means.expand_dims(time=ds.time.values[9:10]) if labelled else means

    def append(files):
        cut = Rechunk({"time": frequency}, partial="drop")
        convert(files, target, cut, mean, if_exists="append")

    files = archive(tmp_path, whole := climate.maps(0, 220), [91, 150])
    append(files[:1])
    with pytest.raises(SchemaConflict, match="out of phase"):
        append(files[1:])
    append(files)
    periods = whole.tas.resample(time=frequency)
    is_whole = periods.count().values[:, 0, 0] >= {"2ME": 59, "2W": 14, "20D": 20}[frequency]
    np.testing.assert_allclose(stored(target).tas, periods.mean()[is_whole], 1e-6)
