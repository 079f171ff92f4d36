"""`Reduce`: its metadata, its refusals, its tasks, and stores that it keeps current."""

import collections
import os
import pickle
import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import beam_io
from beam_io.limits import LIMITS
from beam_io.netcdf.read.lazy_variables import FileVariable
from tests.support import climate, repositories, serial, slow
from tests.support.climate import maps, save, save_all, stored
from tests.support.command import beam_io as command
from tests.support.reducing import assert_reduced, reduced_by_xarray

SMALL = {"reduced_block_bytes": 200, "reduced_steps": 4}


def cut(whole, *edges):
    ends = (0, *edges, None)
    return [whole.isel(time=slice(*ends[i : i + 2])) for i in range(len(edges) + 1)]


def opened(files, pipeline=None):
    return (pipeline or serial.Pipeline()).create(list(map(str, files))) | beam_io.OpenNetCDF()


def write(files, target, reduce, *before, pipeline=None, **options):
    elements = opened(files, pipeline)
    for step in (*before, reduce):
        elements |= step
    (result,) = elements | beam_io.WriteToZarr(target, **options)
    return result


def reduced(whole, folder, *args, **options):
    write(save_all([whole], folder), folder / "store", beam_io.Reduce(*args, **options))
    return stored(folder / "store")


def dates(*texts):
    return np.array(texts, "M8[ns]")


def with_bounds(whole):
    days = whole.time.values[:, None] + np.array([0, 1], "m8[D]")
    whole = whole.assign(time_bnds=(("time", "nv"), days))
    return whole.assign_coords(
        time=("time", days[:, 0] + np.timedelta64(12, "h"), {"bounds": "time_bnds"})
    )


@pytest.fixture
def reads(monkeypatch):
    """The number of values of each file's fields that have been read."""
    counts, read_into = collections.Counter(), FileVariable.read_into

    def counting(self, outs):
        counts[os.path.basename(self.source.name)] += outs[0].size
        read_into(self, outs)

    monkeypatch.setattr(FileVariable, "read_into", counting)
    return counts


# Metadata


@pytest.mark.parametrize("by", ["MS", "ME"])
def test_periods_are_bounded_by_the_calendar_as_far_as_the_files_reach(by, tmp_path):
    store = reduced(maps(9, 60), tmp_path, by, partial="keep")
    edges = dates("2000-01-10", "2000-02-01", "2000-03-01", "2000-03-10")
    np.testing.assert_array_equal(store[store.time.bounds], np.c_[edges[:-1], edges[1:]])


def test_periods_span_the_bounds_of_their_steps(tmp_path):
    whole = with_bounds(maps(0, 60))
    whole["time_bnds"] -= np.timedelta64(6, "h")
    store = reduced(whole, tmp_path, "MS")
    edges = dates("1999-12-31T18", "2000-01-31T18", "2000-02-29T18")
    np.testing.assert_array_equal(store.time_bnds, np.c_[edges[:-1], edges[1:]])
    assert store.time_bnds.dims == ("time", "nv")


@pytest.mark.parametrize("bounded", [False, slow(True)])
@pytest.mark.parametrize(
    ("cycle", "label", "bounds", "unit"),
    [
        ("month", 2, ("2000-02-01", "2001-03-01"), "years"),
        ("season", "JJA", ("2000-06-01", "2001-09-01"), "years"),
        ("dayofyear", 3, ("2000-01-03", "2001-01-04"), "years"),
    ],
)
def test_a_cycle_has_climatological_bounds(cycle, label, bounds, unit, bounded, tmp_path):
    whole = with_bounds(maps(0, 731)) if bounded else maps(0, 731)
    one = reduced(whole, tmp_path, f"time.{cycle}", "max").sel({cycle: label})
    assert one.tas.cell_methods == f"time: maximum within {unit} time: maximum over {unit}"
    np.testing.assert_array_equal(one[one.tas.climatology_time.climatology], dates(*bounds))


def test_attributes_are_kept_only_where_they_hold(tmp_path):
    whole = maps(0, 31, ("tas", "rain")).assign(crs=0).assign_coords(height=2.0)
    whole.tas.attrs = {
        "units": "degC",
        "standard_name": "air_temperature",
        "cell_methods": "area: mean time: mean",
        "grid_mapping": "crs",
        "valid_range": np.array([0, 9999], "i2"),
        "actual_range": [250.0, 300.0],
    }
    whole.rain.attrs = {"units": "kg m-2", "standard_name": "precipitation_amount"}
    whole.attrs = {"frequency": "day", "time_coverage_resolution": "P1D", "title": "Weather"}
    file = save(
        whole, tmp_path / "a.nc", tas={"dtype": "i2", "scale_factor": 0.125, "_FillValue": -1}
    )
    write([file], tmp_path / "store", beam_io.Reduce("MS", ["mean", "max", "std", "sum", "count"]))
    store = stored(tmp_path / "store")

    def attrs(methods, **more):
        return {"cell_methods": methods, "grid_mapping": "crs", **more}

    same = {"units": "degC", "standard_name": "air_temperature"}
    assert store.tas_mean.attrs == attrs("area: mean time: mean", **same)
    assert store.tas_max.attrs == attrs("area: mean time: mean time: maximum", **same)
    assert store.tas_std.attrs == attrs(
        "area: mean time: mean time: standard_deviation",
        long_name="Standard deviation of air_temperature",
        units="degC",
        units_metadata="temperature: difference",
    )
    assert store.tas_sum.attrs.keys() == {"cell_methods", "grid_mapping", "long_name"}
    assert (store.tas_count.units, store.tas_count.cell_methods) == ("1", "time: sum")
    assert (store.rain_sum.units, store.rain_sum.standard_name) == tuple(whole.rain.attrs.values())
    assert "scale_factor" not in store.tas_max.encoding
    assert store.attrs == {"title": "Weather"}
    assert (store.crs.dims, float(store.tas_mean.height)) == ((), 2)


def test_times_are_reduced_and_text_is_named_as_left_out(tmp_path):
    whole = maps(0, 60)
    late = whole.time.values + np.arange(60).astype("m8[h]")
    late[31:] = np.datetime64("NaT")
    whole = whole.assign(seen=("time", late))
    files = save_all(cut(whole.assign(by=("time", ["me"] * 60)), 20), tmp_path)
    result = write(
        files, tmp_path / "store", beam_io.Reduce("MS", hows := ["mean", "max", "count"])
    )
    assert any("Warning: Left out 'by'" in note for note in result.notes)
    assert_reduced(stored(tmp_path / "store"), reduced_by_xarray(whole, "MS", hows))


# What is combined


@pytest.mark.parametrize("by", ["MS", "member", slow("time.month"), slow("time"), slow("lon")])
def test_files_may_follow_each_other_along_several_dimensions(by, tmp_path):
    whole = xr.concat([maps(0, 60), maps(0, 60) * 2], pd.Index([1, 2], name="member"))
    parts = [part.isel(member=[m]) for part in cut(whole, 20) for m in (0, 1)]
    reduce = beam_io.Reduce(by, ["mean", "std"], concat_dim=["member", "time"])
    write(save_all(parts, tmp_path), tmp_path / "store", reduce)
    assert_reduced(stored(tmp_path / "store"), reduced_by_xarray(whole, by, ["mean", "std"]))


@pytest.mark.parametrize("by", ["MS", "time.month"])
def test_variables_in_groups_are_reduced(by, tmp_path):
    whole, files = maps(0, 60), [tmp_path / "a.nc", tmp_path / "b.nc"]
    for part, path in zip(cut(whole, 20), files, strict=True):
        xr.DataTree.from_dict({"/": part, "land": part * 2}).to_netcdf(path, engine="netcdf4")
    write(files, tmp_path / "store", beam_io.Reduce(by))
    land = xr.open_datatree(tmp_path / "store", engine="zarr")["land"].to_dataset().load()
    assert_reduced(land, reduced_by_xarray(whole * 2, by))


def test_the_writers_rules_apply(tmp_path):
    whole = maps(0, 60, ("tas", "pr"))
    files = save_all(
        [whole.isel(time=slice(40)), whole[["tas"]].isel(time=slice(35, 60))], tmp_path
    )
    with pytest.raises(beam_io.SchemaConflict, match="overlap"):
        write(files, tmp_path / "store", beam_io.Reduce("MS"))
    reduce = beam_io.Reduce("MS", partial="keep", overlap="first", missing="fill")
    write(files, tmp_path / "store", reduce)
    whole.pr[40:] = np.nan
    assert_reduced(stored(tmp_path / "store"), reduced_by_xarray(whole, "MS"))


@pytest.mark.parametrize("by", [slow("MS"), "time.month", slow("time")])
def test_functions_may_run_before_and_after(by, tmp_path):
    files = save_all(cut(whole := with_bounds(maps(0, 60)), 20), tmp_path)
    elements = opened(files) | beam_io.Apply(lambda ds: ds**2) | beam_io.Reduce(by)
    list(elements | beam_io.Apply(np.sqrt) | beam_io.WriteToZarr(tmp_path / "store"))
    expected = np.sqrt(reduced_by_xarray(whole[["tas"]] ** 2, by))
    assert_reduced(stored(tmp_path / "store"), expected)


def test_a_combined_archive_may_be_reduced(tmp_path):
    files = save_all(cut(whole := maps(0, 60), 20), tmp_path)
    before = beam_io.CombineDatasets(), beam_io.Apply(lambda ds: ds.rolling(time=5).mean())
    write(files, tmp_path / "store", beam_io.Reduce("MS", "min"), *before)
    expected = reduced_by_xarray(whole.rolling(time=5).mean(), "MS", "min")
    assert_reduced(stored(tmp_path / "store"), expected)


@pytest.mark.slow
def test_anomalies_from_a_climatology_in_scratch(tmp_path):
    files = save_all(cut(whole := with_bounds(maps(0, 60, ny=100, nx=100)), 20), tmp_path)
    with LIMITS.using(shuffled_bytes=0):
        datasets = opened(files)
        cycle = datasets | beam_io.Reduce("time.month")
        anomalies = datasets | beam_io.Apply(
            lambda ds, mean: ds.groupby("time.month") - mean, cycle
        )
        writers = (
            cycle | beam_io.WriteToZarr(tmp_path / "a"),
            anomalies | beam_io.WriteToZarr(tmp_path / "b"),
        )
        assert [len(list(results)) for results in writers] == [1, 1]
    by_month = whole.tas.groupby("time.month")
    xr.testing.assert_allclose(stored(tmp_path / "b").tas, by_month - by_month.mean(), atol=0.1)
    assert set(stored(tmp_path / "b").variables) == {*whole.variables, "month"}


def test_xarray_subtracts_a_cycle_and_a_mean(tmp_path):
    files = save_all(cut(whole := with_bounds(maps(0, 91)), 20), tmp_path)
    ((_, cycle),), ((_, mean),) = (
        opened(files) | beam_io.Reduce(by) for by in ("time.month", "time")
    )
    tas, by_month = whole[["tas"]], whole.groupby("time.month")
    xr.testing.assert_allclose(by_month - cycle, by_month - tas.groupby("time.month").mean())
    xr.testing.assert_allclose(whole - mean, tas - tas.mean("time"))


# Refusals


@pytest.mark.parametrize(
    "arguments",
    [
        ("MS", "median"),
        ("MS", []),
        ("time.week",),
        (3,),
        ("MS", "mean", "yes"),
        ("time", "sum", "drop"),
    ],
)
def test_wrong_arguments_are_refused_at_once(arguments):
    with pytest.raises(beam_io.InvalidArgument):
        beam_io.Reduce(*arguments)


@pytest.mark.parametrize(
    ("change", "by", "message"),
    [
        (lambda ds: ds, "monthly", "no dimension 'monthly'.*\n.*a frequency"),
        (lambda ds: ds, "lat.month", "not a series of decoded times"),
        (lambda ds: ds.assign_coords(time=range(31)), "MS", "not a rising series"),
        (lambda ds: ds.assign(month=1), "time.month", "would be named 'month'"),
        (lambda ds: ds.assign(tas=ds.lat * 2), "MS", "No data variable has numbers"),
        (lambda ds: ds.isel(time=[0]), "MS", "only partly cover"),
    ],
)
def test_what_cannot_be_reduced_is_refused(change, by, message, tmp_path):
    with pytest.raises(beam_io.SchemaConflict, match=message):
        reduced(change(maps(0, 31)), tmp_path, by)


def test_a_period_that_lacks_steps_is_refused_dropped_or_kept(tmp_path):
    whole = maps(0, 130).drop_isel(time=range(31, 60))
    with pytest.raises(beam_io.SchemaConflict, match=r"partly cover 1 period.*2000-05-01"):
        reduced(whole, tmp_path / "error", "MS")
    expected = reduced_by_xarray(whole, "MS")
    assert_reduced(reduced(whole, tmp_path / "keep", "MS", partial="keep"), expected)
    dropped = reduced(whole, tmp_path / "drop", "MS", partial="drop")
    assert_reduced(dropped, expected.isel(time=[0, 2, 3]))


def test_tasks_beyond_the_budget_are_refused(tmp_path):
    with pytest.raises(beam_io.TooLarge, match="--max-memory 400MiB"):
        reduced(maps(0, 31), tmp_path, "MS", max_memory="345MiB")
    reduced(maps(0, 31), tmp_path, "MS", max_memory="400MiB")


# The work


@pytest.mark.parametrize("by", ["MS", slow("time.dayofyear"), "time"])
def test_one_file_is_read_once_by_many_tasks_whose_number_changes_no_byte(
    by, tmp_path, reads, monkeypatch
):
    whole = maps(0, 397).astype("f8") / 7
    files = save_all([whole], tmp_path, tas={"chunksizes": (1, 3, 4)})
    for cores in (1, 5):
        monkeypatch.setattr("beam_io.storage.machine.cores", lambda cores=cores: cores)
        with LIMITS.using(**SMALL):
            elements = opened(files) | beam_io.Reduce(by, ["mean", "std"])
            assert len(list(elements.pipeline.steps["FirstPass"]._elements)) == cores
            list(elements | beam_io.WriteToZarr(tmp_path / str(cores), chunks={"lat": 1}))
    assert reads.total() == 2 * whole.tas.size
    assert climate.contents(tmp_path / "1") == climate.contents(tmp_path / "5")


def test_many_results_stay_in_scratch_until_the_last_writer_has_finished(tmp_path):
    whole = maps(0, 60, ny=100, nx=100)
    files, scratch = save_all(cut(whole, 20), tmp_path), tmp_path / "a.scratch"
    with LIMITS.using(shuffled_bytes=0, reduced_block_bytes=10**5, reduced_steps=4):
        cycle = opened(files) | beam_io.Reduce("time.month")
        first, second = (cycle | beam_io.WriteToZarr(tmp_path / name) for name in "ab")
        list(opened(files, cycle.pipeline) | beam_io.WriteToZarr(tmp_path / "unrelated"))
        list(first)
        assert sum(path.is_file() for path in scratch.rglob("loaded/*")) > 2
        list(second)
    assert not scratch.exists()
    assert_reduced(stored(tmp_path / "b"), reduced_by_xarray(whole, "time.month"))


@pytest.mark.slow
def test_a_cycle_of_many_small_boxes_stays_out_of_the_shuffle(tmp_path):
    whole = maps(0, 120, ny=80, nx=80)
    files = save_all(cut(whole, 60), tmp_path, tas={"chunksizes": (60, 40, 40)})
    with LIMITS.using(shuffled_bytes=0, reduced_block_bytes=10**5):
        cycle = opened(files) | beam_io.Reduce("time.dayofyear")
        results = cycle | beam_io.WriteToZarr(tmp_path / "store")
        assert len(pickle.dumps(list(cycle))) < whole.tas.nbytes / 5
        list(results)
    assert_reduced(stored(tmp_path / "store"), reduced_by_xarray(whole, "time.dayofyear"))


@pytest.mark.slow
def test_remote_files_on_a_runner_that_repeats_steps(tmp_path, server):
    whole = maps(0, 60, ny=100, nx=100)
    urls = server.urls(save_all(cut(whole, 20), tmp_path))
    with LIMITS.using(shuffled_bytes=0, reduced_block_bytes=10**5, reduced_steps=4):
        write(urls, tmp_path / "store", beam_io.Reduce("time.month"), pipeline=serial.Forgetful())
    assert_reduced(stored(tmp_path / "store"), reduced_by_xarray(whole, "time.month"))
    assert not (tmp_path / "store.scratch").exists()


def test_without_a_writer_results_outlast_scratch(tmp_path):
    whole, scratch = maps(0, 60, ny=100, nx=100), tmp_path / "scratch"
    with LIMITS.using(shuffled_bytes=0, reduced_block_bytes=10**5, reduced_steps=4):
        elements = opened(save_all([whole], tmp_path)) | beam_io.Reduce("time", scratch=scratch)
        ((_, mean),) = elements
        assert any(scratch.iterdir())
        list(elements.pipeline.steps["Finish"].main)
    assert not any(scratch.iterdir())
    assert_reduced(mean, whole.mean("time"))


def test_a_dry_run_reads_no_values_and_writes_nothing(tmp_path, reads):
    files, writer = save_all([maps(0, 60)], tmp_path), beam_io.WriteToZarr(tmp_path / "store")
    writer.target = writer.target.for_dry_run()
    with LIMITS.using(shuffled_bytes=0):
        list(opened(files) | beam_io.Reduce("time.month") | writer)
    assert not reads
    assert list(tmp_path.iterdir()) == files


@pytest.mark.slow
def test_the_command_carries_its_flags_over_to_an_append(tmp_path):
    files, target = save_all(cut(whole := maps(0, 100), 40), tmp_path), tmp_path / "store"
    command("netcdf", files[0], "--target", target, "--reduce", "MS:max,", "--partial", "drop")
    assert "2 files" in command("netcdf", *files, "--target", target, "--if-exists", "append").out
    assert_reduced(stored(target), reduced_by_xarray(whole.isel(time=slice(91)), "MS", ["max"]))


# Keeping a store current


@pytest.mark.slow
def test_a_scheduled_append_adds_each_month_once_whole_and_reads_few_old_files(tmp_path, reads):
    whole = maps(0, 160).astype("f8") / 7
    files = save_all(cut(whole, 40, 91, 110, 125), tmp_path)
    for last, months in ((1, 1), (2, 3), (3, 3), (4, 4), (5, 5), (5, 5)):
        reads.clear()
        reduce = beam_io.Reduce("MS", partial="drop")
        write(files[:last], tmp_path / "store", reduce, if_exists="append")
        assert stored(tmp_path / "store").sizes["time"] == months
    assert reads.keys() == {"f3.nc", "f4.nc"}  # The last month is computed again, as a check.
    write(files, tmp_path / "fresh", reduce)
    xr.testing.assert_identical(stored(tmp_path / "store"), stored(tmp_path / "fresh"))


@pytest.mark.slow
def test_a_reissued_file_stops_an_append_and_an_update_takes_it(tmp_path):
    whole, target = maps(0, 91), tmp_path / "store"
    files = save_all(cut(whole, 40), tmp_path)
    write(files, target, reduce := beam_io.Reduce("MS", partial="drop"), icechunk=True)
    whole.tas[35] += 10
    save(cut(whole, 40)[0], files[0])
    with pytest.raises(beam_io.SchemaConflict, match="An append overwrites nothing"):
        write(files, target, reduce, if_exists="append")
    write(files, target, reduce, if_exists="update")
    assert_reduced(repositories.dataset(target), reduced_by_xarray(whole, "MS"))


@pytest.mark.slow
def test_an_update_completes_a_period_and_never_takes_steps_from_one(tmp_path):
    whole, target, reduce = maps(0, 121), tmp_path / "store", beam_io.Reduce("MS", partial="keep")
    files = save_all(cut(whole, 31, 60, 70), tmp_path)
    write([files[0], files[2]], target, reduce, icechunk=True)
    for listed in (files, files[3:]):
        write(listed, target, reduce, if_exists="update")
        assert_reduced(repositories.dataset(target), reduced_by_xarray(whole, "MS"))
    with pytest.raises(beam_io.SchemaConflict, match="the period 2000-02-01 now has only 0 steps"):
        write([files[0], *files[2:]], target, reduce, if_exists="update")


def test_an_append_must_reduce_as_the_store_did(tmp_path):
    files, target = save_all(cut(maps(0, 60), 31), tmp_path), tmp_path / "store"
    write(files[:1], target, beam_io.Reduce("MS"))
    with pytest.raises(beam_io.SchemaConflict, match="the store had 'MS:mean'"):
        write(files[1:], target, beam_io.Reduce("MS", "max"), if_exists="append")


@pytest.mark.parametrize(("by", "closed"), [("2ME", None), slow("20D", "right"), slow("2W", None)])
def test_an_append_must_be_in_phase_though_the_first_period_was_dropped(by, closed, tmp_path):
    files, target = save_all(cut(maps(0, 200), 91, 150), tmp_path), tmp_path / "store"
    write(files[:1], target, reduce := beam_io.Reduce(by, partial="drop", closed=closed))
    with pytest.raises(beam_io.SchemaConflict, match="out of phase"):
        write(files[1:], target, reduce, if_exists="append")
    write(files, target, reduce, if_exists="append")
    write(files, tmp_path / "fresh", reduce)
    xr.testing.assert_identical(stored(target), stored(tmp_path / "fresh"))


@pytest.mark.parametrize("by", ["time.month", slow("time")])
@pytest.mark.parametrize("if_exists", [slow("append"), "update"])
def test_a_climatology_is_not_continued(by, if_exists, tmp_path):
    files, target = save_all(cut(maps(0, 500), 60, 400), tmp_path), tmp_path / "store"
    write(files[:1], target, beam_io.Reduce(by), icechunk=True)
    write(files[:1], target, beam_io.Reduce(by), if_exists=if_exists)
    for listed in (files, files[1:2]):
        with pytest.raises(beam_io.SchemaConflict, match='if_exists="replace"'):
            write(listed, target, beam_io.Reduce(by), if_exists=if_exists)
    assert len(repositories.commits(target)) == 1


# Steps of a month and longer, steps that are stamped when they end, and steps that are filled


@pytest.mark.parametrize("stamp", ["MS", slow("ME")])
def test_a_quarter_of_two_months_is_incomplete(stamp, tmp_path):
    whole = maps(4, 4, freq=stamp)
    with pytest.raises(beam_io.SchemaConflict, match="2 periods"):
        reduced(whole, tmp_path, "QS")
    store = reduced(whole, tmp_path, "QS", partial="keep")
    assert_reduced(store, reduced_by_xarray(whole, "QS"))
    edges = dates("2000-05-01", "2000-07-01", "2000-09-01")
    np.testing.assert_array_equal(store.time_bnds, np.c_[edges[:-1], edges[1:]])


@pytest.mark.parametrize(
    ("step", "shift", "by", "closed", "end"),
    [("D", 12, "MS", None, "2000-02-10"), slow("h", 1, "D", "right", "2000-01-02T16")],
)
def test_a_period_ends_with_its_last_step(step, shift, by, closed, end, tmp_path):
    whole = maps(0, 40, freq=step)
    whole["time"] = whole.time + np.timedelta64(shift, "h")
    store = reduced(whole, tmp_path, by, partial="keep", closed=closed)
    assert store.time_bnds[0, 1] == store.time_bnds[1, 0]
    assert store.time_bnds[1, 1] == np.datetime64(end)


def test_yearly_steps_of_a_small_grid(tmp_path):
    whole = maps(0, 20, ny=1, nx=1, freq="YS")
    assert_reduced(reduced(whole, tmp_path, "10YS"), reduced_by_xarray(whole, "10YS"))


def stamped_at_the_end(whole):
    late = whole.assign_coords(time=whole.time.copy(data=whole.time_bnds[:, 1]))
    late.time.encoding["units"] = "hours since 2000-01-01"
    return late


@pytest.mark.parametrize("by", ["MS", slow("ME"), slow("time.month")])
def test_steps_that_are_stamped_when_they_end_are_refused(by, tmp_path, target):
    whole = with_bounds(maps(0, 60))
    files = save_all(cut(stamped_at_the_end(whole), 20), tmp_path)
    reduce = beam_io.Reduce(by, partial="keep")
    with pytest.raises(beam_io.SchemaConflict, match="is stamped when it ends") as refusal:
        write(files, target, reduce)
    climate.assert_no_store(target)
    assert ("--closed right" in str(refusal.value)) == (by == "MS")
    (code,) = re.findall(r"ds\.assign_coords.*\)\)\)", str(refusal.value))
    write(files, target, reduce, beam_io.Apply(lambda ds: eval(code)))
    assert_reduced(stored(target), reduced_by_xarray(whole, by))


@pytest.mark.slow
def test_such_steps_may_close_their_periods_or_be_accepted(tmp_path):
    late = stamped_at_the_end(whole := with_bounds(maps(0, 60)))
    job = "netcdf", *save_all([late], tmp_path), "--workers", "1", "--reduce"
    command(*job, "MS", "--closed", "right", "--partial", "drop", "--target", tmp_path / "closed")
    assert_reduced(stored(tmp_path / "closed"), reduced_by_xarray(whole, "MS"))
    cycle = *job, "time.month", "--target", tmp_path / "cycle"
    assert "--accept end-stamps" in command(*cycle, "--dry-run", status=1).err
    assert "is stamped when it ends" in command(*cycle, "--accept", "end-stamps").err
    assert_reduced(stored(tmp_path / "cycle"), reduced_by_xarray(late, "time.month"))


def test_a_period_in_which_a_variable_is_partly_filled_is_incomplete(tmp_path):
    files = save_all([maps(0, 91), rain := maps(0, 45, names=("pr",))], tmp_path)
    sums = rain.pr.resample(time="MS").sum()

    def job(partial):
        write(files, tmp_path / partial, beam_io.Reduce("MS", "sum", partial, missing="fill"))
        return stored(tmp_path / partial).pr

    with pytest.raises(beam_io.SchemaConflict, match=r"of 'pr' in 1 period of .*: 2000-02-01\."):
        job("error")
    xr.testing.assert_allclose(
        job("keep"), sums.reindex(time=dates("2000-01", "2000-02", "2000-03"))
    )
    xr.testing.assert_allclose(job("drop"), sums[:1].reindex(time=dates("2000-01", "2000-03")))


@pytest.mark.slow
@pytest.mark.parametrize("by", ["time", "time.season"])
def test_a_sum_of_all_steps_takes_filled_ones_only_if_asked_to(tmp_path, by):
    files = save_all([maps(0, 91), rain := maps(0, 45, names=("pr",))], tmp_path)
    with pytest.raises(beam_io.SchemaConflict, match="No file supplies some steps of 'pr'"):
        write(files, tmp_path / "store", beam_io.Reduce(by, "sum", missing="fill"))
    write(files, tmp_path / "store", beam_io.Reduce(by, "sum", "keep", missing="fill"))
    found = stored(tmp_path / "store").pr
    if by != "time":
        assert found.sel(season="MAM").isnull().all()
    np.testing.assert_allclose(
        found if by == "time" else found.sel(season="DJF"), rain.pr.sum("time")
    )


@pytest.mark.slow
@pytest.mark.parametrize("by", ["MS", "lat"])
def test_a_member_has_no_sum_where_it_has_no_file(tmp_path, by):
    parts = [(0, maps(0, 31)), (0, maps(31, 29)), (1, maps(0, 31) + 1)]
    files = save_all([own.assign_coords(member=n) for n, own in parts], tmp_path)
    reduce = beam_io.Reduce(by, "sum", concat_dim=["member", "time"], missing="fill")
    write(files, tmp_path / "store", reduce)
    whole = xr.concat([maps(0, 60), maps(0, 31) + 1], "member", join="outer").tas
    grouped = (
        whole.resample(time="MS").sum(min_count=1) if by == "MS" else whole.sum(by, min_count=1)
    )
    np.testing.assert_allclose(stored(tmp_path / "store").tas, grouped, 1e-6)


@pytest.mark.parametrize("dim", ["y", "t"])
def test_a_dimension_is_not_taken_for_an_old_spelling_of_a_frequency(tmp_path, dim):
    whole = maps(0, 6).rename(lat=dim)
    np.testing.assert_allclose(reduced(whole, tmp_path, dim).tas, whole.tas.mean(dim))
