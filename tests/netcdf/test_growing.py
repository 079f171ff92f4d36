"""Archives that grow: filled gaps, late files, ensembles, new variables and other packings."""

import json
import re
import shlex

import cftime
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import beam_io
from beam_io import InvalidArgument, SchemaConflict
from beam_io.cli.main import main
from beam_io.netcdf.cf import times
from beam_io.netcdf.cf.cadence import find_cadence
from tests.netcdf.test_update import Archive, issue
from tests.support import climate, command, repositories, serial, slow
from tests.support.climate import assert_equal, maps


@pytest.fixture
def archive(tmp_path, target):
    return Archive(tmp_path / "archive", target)


def daily(*datasets):
    whole = xr.concat(datasets, "time", data_vars="minimal").sortby("time")
    return whole.reindex(time=pd.date_range(*whole.time.values[[0, -1]]))


def put_days(archive, *days):
    return [archive.put(f"d{day:05}", maps(day, 1)) for day in days]


def holds(archive, expected):
    assert_equal(repositories.dataset(archive.target), expected)
    assert main(["verify", str(archive.target)]) == 0


def gaps_of(result):
    return [(gap.first, gap.last, gap.steps) for gap in result.filled]


def months(calendar, stamp, numbers, every=1):
    """Means over periods of months from January 2000, with their bounds."""

    def start(month):
        return cftime.datetime(2000 + month // 12, month % 12 + 1, 1, calendar=calendar)

    bounds = [(start(every * n), start(every * n + every)) for n in numbers]
    time = xr.Variable("time", [stamp(a, b) for a, b in bounds], {"bounds": "time_bnds"})
    time.encoding = {"units": "days since 1850-01-01", "calendar": calendar, "dtype": "f8"}
    fields = {"tas": ("time", np.array(numbers, "f4")), "time_bnds": (("time", "nv"), bounds)}
    return xr.Dataset(fields, {"time": time})


STAMPS = {
    "start": lambda a, b: a,
    "middle": lambda a, b: a + (b - a) / 2,
    "middle day": lambda a, b: (a + (b - a) / 2).replace(hour=0),
    "15th": lambda a, b: a.replace(day=15),
    "last day": lambda a, b: b - pd.Timedelta(days=1).to_pytimedelta(),
}


class TestFilledGaps:
    @pytest.mark.parametrize("every", [1, 3, 12])
    @pytest.mark.parametrize("calendar", ["standard", "noleap", "360_day", "julian"])
    @pytest.mark.parametrize("stamp", STAMPS)
    def test_a_cadence_gives_the_labels_that_were_left_out(self, stamp, calendar, every):
        labels = times.ticks(months(calendar, STAMPS[stamp], range(12), every).time.values).counts
        cadence = find_cadence(labels[[0, 1, 2, 3, 6, 7, 11]], calendar)
        np.testing.assert_array_equal(cadence.labels(np.arange(12)), labels)

    def test_months_that_two_rules_label_differently_are_not_filled(self):
        """July, August and October have their middle at noon on the 16th, and September not."""
        labels = times.ticks(months("noleap", STAMPS["middle"], [6, 7, 9]).time.values).counts
        assert find_cadence(labels, "noleap") is None

    @pytest.mark.parametrize(
        ("calendar", "stamp", "every"),
        [("noleap", "middle", 1), ("standard", "last day", 1), slow("360_day", "start", 12)],
    )
    def test_months_get_their_times_and_bounds(self, tmp_path, target, calendar, stamp, every):
        def made(name, numbers):
            return climate.save(months(calendar, STAMPS[stamp], numbers, every), tmp_path / name)

        serial.netcdf([made("a.nc", [0, 1, 2]), made("b.nc", [5, 6])], target, gaps="fill")
        result = serial.netcdf([made("c.nc", [14])], target, if_exists="append")
        expected = climate.read(made("all.nc", range(15)))
        expected["tas"] = expected.tas.where(expected.tas.isin([0, 1, 2, 5, 6, 14]))
        assert_equal(climate.stored(target), expected)
        assert [gap.steps for gap in result.filled] == [2, 7]

    @pytest.mark.slow
    def test_hours_in_fractions_of_a_day_are_regular(self, archive):
        whole, days = maps(0, 9, freq="h"), {"units": "days since 1850-01-01", "dtype": "f8"}
        for name, steps in {"a": [0, 1, 2], "c": [7, 8], "b": [4, 5]}.items():
            archive.put(name, whole.isel(time=steps), time=days)
            result = archive.update()
        assert "written again" not in " ".join(result.notes)
        found = repositories.dataset(archive.target)
        assert (found.indexes["time"].round("ms") == whole.indexes["time"]).all()
        np.testing.assert_array_equal(
            found.tas, whole.tas.drop_isel(time=[3, 6]).reindex_like(whole)
        )

    @pytest.mark.parametrize("mode", ["update", slow("append")])
    def test_late_files_drop_into_their_places(self, archive, mode):
        given = put_days(archive, 0, 1, 2, 6, 7)
        first = archive.update()
        holds(archive, daily(*given))
        assert gaps_of(first) == [("2000-01-04", "2000-01-06", 3)]
        assert "Warning: 'time' has 1 gap of 3 absent steps" in " ".join(first.notes)
        assert archive.update().filled == first.filled
        given += put_days(archive, 4, 9)
        result = archive.update(if_exists=mode)
        holds(archive, daily(*given))
        assert [gap.first for gap in result.filled] == ["2000-01-04", "2000-01-06", "2000-01-09"]
        given += put_days(archive, 3, 5, 8)
        assert not archive.update(if_exists=mode).filled
        holds(archive, daily(*given))
        assert archive.is_current()

    def test_the_axis_follows_the_files_when_the_first_ones_misled(self, archive):
        given = put_days(archive, 7, 14)
        assert not archive.update().filled
        archive.remove("d00007")
        given += put_days(archive, 15, 16, 5)
        assert "is written again" in " ".join(archive.update().notes)
        holds(archive, daily(*given))
        given.append(
            archive.put("odd", maps(0, 1).assign_coords(time=[pd.Timestamp("2000-01-20T07")]))
        )
        assert not archive.update().filled
        holds(archive, xr.concat(given, "time").sortby("time"))
        assert archive.is_current()

    def test_an_irregular_axis_converts_and_grows(self, archive):
        given = []
        for days in (0, 3, 7), (19, 40):
            given += put_days(archive, *days)
            assert not archive.update().filled
        holds(archive, xr.concat(given, "time"))

    def test_a_wild_time_makes_no_enormous_store(self, archive):
        wild = maps(3, 1, freq="h")
        wild["time"] = wild.indexes["time"] + pd.DateOffset(years=100)
        given = [archive.put("a", maps(0, 3, freq="h")), archive.put("b", wild)]
        assert "Check that the files' times are right" in " ".join(archive.update().notes)
        holds(archive, xr.concat(given, "time"))

    @pytest.mark.parametrize("at_once", [slow(True), False])
    def test_integers_and_text_get_no_false_values(self, archive, at_once):
        def counted(start, steps):
            more = {"n": np.arange(steps, dtype="i2"), "flag": np.array(["ok"] * steps, object)}
            return maps(start, steps).assign({k: ("time", v) for k, v in more.items()})

        given = [archive.put("a", counted(0, 5))]
        at_once or archive.update()
        given.append(archive.put("b", counted(7, 2)))
        archive.update()
        holds(archive, daily(*given))

    @pytest.mark.parametrize("zarr_format", [3, slow(2)])
    def test_plain_zarr_goes_on_filling_and_refuses_a_late_file(
        self, tmp_path, target, zarr_format
    ):
        a, late, b = climate.series(tmp_path)
        serial.netcdf([a], target, gaps="fill", zarr_format=zarr_format)
        with pytest.raises(SchemaConflict, match="1 gap of 4 absent steps"):
            serial.netcdf([a, b], target, if_exists="append", gaps="error")
        serial.netcdf([a, b], target, if_exists="append")
        with pytest.raises(SchemaConflict, match="Only an Icechunk repository takes late files"):
            serial.netcdf([a, late, b], target, if_exists="append")
        assert_equal(climate.stored(target), daily(climate.read(a), climate.read(b)))

    @pytest.mark.slow
    def test_a_late_file_within_anothers_range_is_weighed_as_in_a_new_store(self, archive):
        archive.put("a", maps(0, 5).drop_isel(time=2))
        archive.update()
        archive.put("b", maps(2, 1))
        assert "Files overlap" in archive.refusal()

    @pytest.mark.slow
    def test_a_falling_axis_is_filled_too(self, archive):
        whole = maps(0, 9).isel(time=slice(None, None, -1))
        for name, steps in {"a": [0, 1, 2], "c": [6, 7, 8], "b": [3, 4]}.items():
            archive.put(name, whole.isel(time=steps))
            archive.update(shards={"time": 8})
        holds(archive, whole.where(whole.time != whole.time[5]))

    @pytest.mark.slow
    def test_a_mean_waits_for_the_last_days_of_its_month(self, archive):
        def update():
            files = serial.Pipeline().create(map(str, sorted(archive.folder.glob("*.nc"))))
            means = files | beam_io.OpenNetCDF() | beam_io.Reduce("MS", partial="drop")
            writer = beam_io.WriteToZarr(archive.target, icechunk=True, if_exists="update")
            return serial.Run(means, writer).finish()

        archive.put("a", maps(0, 70)), archive.put("c", maps(80, 72))
        assert gaps_of(update()) == [("2000-03-01", "2000-03-01", 1)]
        archive.put("b", maps(70, 10))
        assert not update().filled
        expected = maps(0, 152).tas.resample(time="MS").mean()
        xr.testing.assert_allclose(repositories.dataset(archive.target).tas, expected)

    @pytest.mark.slow
    def test_the_report_shows_filled_steps_as_a_gap(self, tmp_path, target):
        serial.netcdf(climate.series(tmp_path)[::2], target, gaps="fill")
        assert main(["report", str(target), "--output", str(page := tmp_path / "page.html")]) == 0
        assert "Nothing between 2000-01-03" in page.read_text()

    def test_a_step_that_reduces_cannot_fill(self):
        with pytest.raises(InvalidArgument, match="Only WriteToZarr"):
            beam_io.Rechunk({"time": "MS"}, gaps="fill")


DIMS = {"concat_dim": ["member", "step", "time"], "chunks": {"time": 2}}


def forecast(run, member, step, version=0):
    start, lead = pd.Timestamp("2000-01-01") + pd.Timedelta(days=run), pd.Timedelta(hours=step)
    values = np.arange(3.0) + 10 * run + 100 * member + 1000 * step + version / 2
    coords = {"time": start, "member": member, "step": lead, "valid_time": start + lead}
    return xr.Dataset({"tas": ("x", values)}, coords)


class Forecasts:
    def __init__(self, archive):
        self.archive, self.given = archive, {}

    def put(self, run, members=(0, 1), steps=(0, 6), version=0):
        for key in ((run, member, step) for member in members for step in steps):
            own = self.archive.put("r{}m{}s{}".format(*key), forecast(*key, version))
            self.given[key] = own.drop_vars("valid_time").expand_dims(DIMS["concat_dim"])

    def check(self, found=None):
        found = found or repositories.dataset(self.archive.target)
        expected = xr.merge(self.given.values(), join="outer", compat="no_conflicts")
        expected = expected.reindex(time=pd.date_range(*expected.time.values[[0, -1]]))
        assert_equal(found.drop_vars("valid_time"), expected)
        assert (found.valid_time == found.time + found.step).all()


class TestSeveralConcatDimensions:
    @pytest.mark.slow
    def test_runs_are_added_revised_and_completed(self, archive):
        runs = Forecasts(archive)
        runs.put(0)
        archive.update(**DIMS)
        runs.put(1)
        runs.put(3, members=[0])
        assert 'missing="fill"' in archive.refusal(**DIMS)
        assert gaps_of(archive.update(**DIMS, missing="fill")) == [("2000-01-03", "2000-01-03", 1)]
        runs.check()
        runs.put(3, members=[1])
        runs.put(2)
        runs.put(0, members=[1], steps=[6], version=1)
        runs.put(1)  # Only touched.
        assert archive.update(**DIMS).files == 7
        runs.check()
        assert archive.is_current(**DIMS)
        assert main(["verify", str(archive.target)]) == 0

    def test_plain_zarr_takes_runs_and_compares_values(self, archive):
        def append():
            return archive.update(**DIMS, icechunk=False, if_exists="append")

        runs = Forecasts(archive)
        runs.put(0)
        append()
        runs.put(0, members=[1])
        runs.put(1)
        assert append().files == 4
        runs.check(climate.stored(archive.target))
        runs.put(1, members=[1], steps=[0], version=1)
        with pytest.raises(SchemaConflict, match=r"other values of 'tas' than in \S+r1m1s0.nc\."):
            append()

    @pytest.mark.parametrize(
        ("more", "dim"), [({"members": [2]}, "member"), slow({"steps": [12]}, "step")]
    )
    def test_a_new_member_or_lead_time_needs_a_rebuild(self, archive, more, dim):
        runs = Forecasts(archive)
        runs.put(0, steps=[0])
        archive.update(**DIMS)
        runs.put(0, **{"steps": [0]} | more)
        assert f"would add to {dim!r}" in archive.refusal(**DIMS)
        archive.update(**DIMS, if_exists="replace", missing="fill")
        runs.check()

    @pytest.mark.slow
    def test_members_without_labels_are_told_by_the_listed_files(self, archive):
        def put(start):
            own = (archive.put(f"m{m}_{start}", issue(start, 2, version=m)) for m in (1, 2))
            return xr.concat(list(own), "member")

        dims, given = {"concat_dim": ["member", "time"]}, [put(0)]
        archive.update(**dims)
        given.append(put(2))
        archive.update(**dims)
        holds(archive, xr.concat(given, "time"))
        for name in ("m1_0", "m2_0", "m1_2", "m2_2"):
            archive.remove(name)
        put(4)
        assert "No coordinate says where along 'member'" in archive.refusal(**dims)

    @pytest.mark.slow
    def test_what_a_member_has_for_all_times_cannot_change(self, archive):
        def put(start, member, seed):
            own = issue(start, 2, member).expand_dims(member=[member])
            archive.put(f"m{member}_{start}", own.assign(seed=("member", [seed])))

        dims = {"concat_dim": ["member", "time"]}
        for start in (0, 2):
            put(start, 1, 11), put(start, 2, 22)
            archive.update(**dims)
        put(4, 1, 11), put(4, 2, 23)
        assert re.search(r"one value of 'seed' .* in \S+m2_4.nc\.", archive.refusal(**dims))

    @pytest.mark.slow
    def test_one_member_cannot_change_what_it_shares_with_others(self, archive):
        def put(member, co2):
            own = issue(0, 2, member).expand_dims(member=[member])
            archive.put(f"m{member}", own.assign(co2=("time", [co2, co2])))

        dims = {"concat_dim": ["member", "time"]}
        put(1, 400), put(2, 400)
        archive.update(**dims)
        put(2, 410)
        assert "'co2' has different values" in archive.refusal(**dims)
        archive.remove("m1")
        assert "one value of 'co2'" in archive.refusal(**dims)


class TestNewVariables:
    def test_an_update_adds_them_and_rewrites_no_other(self, archive):
        first = archive.put("a", maps(0, 8))
        created = archive.update()
        rain = maps(2, 4, ["pr"]).astype("i4").assign(orog=(("lat", "z"), np.ones((3, 2))))
        rain = archive.put("pr", rain.assign_coords(height=2.0))
        result = archive.update()
        holds(archive, xr.merge([first, rain], join="outer"))
        assert any(note.startswith("Warning: 'pr' is absent") for note in result.notes)
        changed = repositories.repository(archive.target).diff(
            from_snapshot_id=created.snapshot, to_snapshot_id=result.snapshot
        )
        assert changed.updated_chunks.keys() == {
            "/pr",
            "/orog",
            "/height",
        }
        assert repositories.dataset(archive.target).pr.encoding["chunks"] == (4, 3, 4)
        archive.put("a", first)  # It never had the variable, so it withdraws nothing.
        later = archive.put(
            "b", maps(8, 2, ["tas", "pr"]).round().assign(orog=rain.orog).assign_coords(height=2.0)
        )
        archive.update()
        expected = later.combine_first(xr.merge([first, rain], join="outer"))
        holds(archive, expected)
        assert archive.is_current()

    def test_a_variable_that_is_no_longer_dropped_is_added(self, archive):
        both = archive.put("a", maps(0, 3, ["tas", "pr"]))
        archive.update(drop_variables=["pr"])
        archive.update()
        holds(archive, both)
        assert archive.is_current()


def test_a_static_variables_attributes_follow_a_reissue(archive):
    for comment in ("draft", "final"):
        archive.put("a", maps().assign(orog=("lat", np.ones(3), {"comment": comment})))
        archive.update()
    assert repositories.dataset(archive.target).orog.attrs == {"comment": "final"}


def follow_the_packing_remedy(first, second, third, target):
    serial.netcdf([first], target)
    with pytest.raises(SchemaConflict, match="cannot hold") as refusal:
        serial.netcdf([first, second], target, if_exists="append")
    python, flags = re.search(
        r"encoding=(\{.*\}) \((--if-exists .*)\)", str(refusal.value)
    ).groups()
    assert shlex.split(flags) == ["--if-exists", "replace", "--encoding", python]
    # With the first file alone, no difference of packings could widen the store by itself.
    serial.netcdf([first], target, if_exists="replace", encoding=json.loads(python))
    for files in [first, second], [first, second, *third]:
        serial.netcdf(files, target, if_exists="append")
    assert_equal(climate.stored(target), climate.joined(files))


def test_the_refusal_of_another_packing_gives_the_encoding_to_rebuild_with(tmp_path, target):
    def packed(n):
        own = {
            "dtype": "i2",
            "scale_factor": 0.01 + n / 997,
            "add_offset": 250.0 + n,
            "_FillValue": -1,
        }
        return climate.save(maps(3 * n, 3, ["tas", "pr"]), tmp_path / f"{n}.nc", tas=own, pr=own)

    follow_the_packing_remedy(packed(0), packed(1), [packed(2)], target)


@pytest.mark.slow
def test_that_encoding_serves_for_era5(corpus, target):
    first, second = sorted((corpus / "netcdf/series/era5_packed_pair").glob("*.nc"))
    follow_the_packing_remedy(first, second, [], target)


@pytest.mark.slow
def test_a_job_with_nothing_to_do_prints_one_line(tmp_path, target):
    files = climate.series(tmp_path, names=("tas", "pr"))
    serial.netcdf(files, target, drop_variables=["pr"])
    printed = command.beam_io("netcdf", *files, "--target", target, "--if-exists=append")
    assert printed.out == f"Nothing to do for {target}. The store already has every source.\n"
    assert not printed.err
