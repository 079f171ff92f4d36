"""`CombineDatasets`, and `Apply` with further arguments or with values that tasks share."""

import contextlib
import json
import pickle

import anndata
import numpy as np
import pytest
import xarray as xr

import beam_io
from beam_io.engine.budget import Budget
from beam_io.limits import LIMITS
from beam_io.netcdf.read.lazy_variables import FileVariable
from beam_io.transforms.steps import all_items
from tests.support import climate, command, repositories, serial
from tests.support.climate import maps, stored

STEP = 3 * 4 * 4
"""The bytes of one of `maps`."""


def slow(case):
    return pytest.param(case, marks=pytest.mark.slow)


def trailing(ds):
    return ds.rolling(time=3).mean()


def centred(ds):
    return ds.rolling(time=3, center=True).mean()


def anomaly(ds):
    return ds - ds.mean("time")


def minus(ds, other):
    return ds - other


def opened(files, pipeline=None):
    return (pipeline or serial.Pipeline()).create(list(map(str, files))) | beam_io.OpenNetCDF()


def combined(files, *fns, **options):
    elements = opened(files) | beam_io.CombineDatasets(**options)
    for fn in fns:
        elements |= beam_io.Apply(fn)
    return elements


def with_other(files, fn, other):
    pipeline = serial.Pipeline()
    is_file = not isinstance(other, xr.Dataset)
    one = opened([other], pipeline) if is_file else pipeline.create([("other", other)])
    return opened(files, pipeline) | beam_io.Apply(fn, one)


def start(elements, target, **options):
    return serial.Run(elements, beam_io.WriteToZarr(target, **options))


def write(elements, target, **options):
    return start(elements, target, **options).finish()


def pieces(run, path="tas"):
    """The pieces that the tasks of the first pass get."""
    batches = [*run.steps["Place"].first, *run.steps["PlaceRest"].first]
    return [one.piece for one in all_items(batches) if one.task.path == path]


def assert_is(target, expected):
    xr.testing.assert_allclose(stored(target), expected, rtol=1e-5, atol=1e-4)


@pytest.fixture
def files(tmp_path):
    return climate.series(tmp_path, (10, 7, 12, 9))


@pytest.fixture
def reads(monkeypatch):
    """The number of steps in each read of `tas`."""
    found, read_into = [], FileVariable.read_into

    def counted(self, outs):
        found.append(outs[0].nbytes / STEP)
        read_into(self, outs)

    monkeypatch.setattr(FileVariable, "read_into", counted)
    return found


def described(start, steps):
    ds = maps(start, steps).assign_attrs(title="maps")
    ds.tas.attrs |= {"standard_name": "air_temperature", "valid_range": np.float32([100, 400])}
    ds["time_bnds"] = ("time", "nv"), np.c_[ds.time, ds.time + np.timedelta64(1, "D")]
    ds.time.attrs["bounds"] = "time_bnds"
    return ds


# Combining


def test_writing_the_combined_dataset_gives_the_plain_copy(tmp_path):
    parts = [described(*span).assign_coords(height=2.0) for span in ((4, 3), (0, 4), (7, 2))]
    for part in parts:
        part["area"], part["rain"] = (("lat", "lon"), np.ones((3, 4))), part.tas.drop_attrs()
        part["label"] = "time", [f"day {day}" for day in part.time.dt.day.values]
    files = climate.save_all(parts, tmp_path, rain={"dtype": "i2", "scale_factor": 0.125})
    plain = write(opened(files), tmp_path / "plain.zarr")
    result = write(combined(files), tmp_path / "combined.zarr")
    found, expected = (stored(own.target, decode_cf=False) for own in (result, plain))
    xr.testing.assert_identical(found, expected)
    assert found.dtypes == expected.dtypes
    assert (result.files, result.notes) == (3, plain.notes)


def test_it_has_the_writers_refusals_and_takes_their_words(tmp_path, target):
    other = maps(3)
    other.tas.attrs["units"] = "degC"
    files = climate.save_all([maps(0), other], tmp_path)
    with pytest.raises(beam_io.SchemaConflict, match=r"'degC' in \S+f1.nc"):
        write(combined(files), target)
    notes = write(combined(files, accept=["meanings"]), target).notes
    assert any('Accepted as "meanings"' in note for note in notes)


def test_too_many_loaded_values_are_refused(files, target):
    loaded = serial.Pipeline().create([(i, climate.read(file)) for i, file in enumerate(files)])
    with LIMITS.using(element_bytes=1000), pytest.raises(beam_io.TooLarge, match="staged"):
        write(loaded | beam_io.CombineDatasets(), target)


def test_a_resample_across_files_gets_true_bounds_and_no_refusal(tmp_path, target):
    files = climate.save_all([described(0, 20), described(20, 20)], tmp_path)
    notes = write(combined(files, lambda ds: ds.resample(time="MS").mean()), target).notes
    assert not [note for note in notes if note.startswith("Warning")]
    days = np.array([["2000-01-01", "2000-02-01"], ["2000-02-01", "2000-02-10"]], "M8[ns]")
    np.testing.assert_array_equal(stored(target).time_bnds, days)
    assert stored(target).tas.attrs == {"units": "K", "standard_name": "air_temperature"}


def test_the_manifest_names_every_file_with_its_version(files, tmp_path):
    def sources(elements, target):
        write(elements, target)
        return json.loads(next(target.rglob("beam_io_manifest.json")).read_text())["sources"]

    (record,) = sources(combined(files, trailing), tmp_path / "a.zarr")
    plain = sources(opened(files), tmp_path / "b.zarr")
    assert record["made_from"] == [[own["name"], own["version"], own["size"]] for own in plain]


# What a task gets and reads


@pytest.mark.parametrize("fns", [(anomaly, trailing), *map(slow, [(), (trailing,), (anomaly,)])])
def test_ten_times_the_files_do_not_make_a_task_larger(tmp_path, fns):
    def largest(count):
        files = climate.series(tmp_path / f"{count:02}", (4,) * count)
        with LIMITS.using(dask_chunk_bytes=STEP, direct_bytes=0):
            run = start(combined(files, *fns), tmp_path / f"{count}.zarr", chunks={"time": 4})
            found = pieces(run)
        assert max(len(piece.values.sources) for piece in found) <= 2
        return max(len(pickle.dumps(piece)) for piece in found)

    assert largest(30) <= 1.05 * largest(3)


@pytest.mark.parametrize(("held", "passes"), [(2**20, 1), (STEP, 2)])
def test_a_files_mean_is_computed_once(tmp_path, target, reads, held, passes):
    files = climate.series(tmp_path, (32, 32, 32))
    with LIMITS.using(dask_chunk_bytes=4 * STEP, direct_bytes=held):
        run = start(opened(files) | beam_io.Apply(anomaly), target, chunks={"time": 4})
        sampled = sum(reads)
        run.finish()
    assert sampled <= 2 * 32 * passes
    assert sum(reads) - sampled <= 96 * passes
    assert_is(target, xr.concat([anomaly(climate.read(file)) for file in files], "time"))


def test_a_running_total_is_not_started_again_by_each_task(tmp_path, target, reads):
    files = climate.series(tmp_path, (64,) * 4)
    with LIMITS.using(dask_chunk_bytes=4 * STEP, direct_bytes=0, far_reaching_bytes=0):
        write(combined(files, lambda ds: ds.cumsum("time")), target, chunks={"time": 16})
    assert sum(reads) < 4 * 256
    assert_is(target, climate.joined(files).cumsum("time"))


@pytest.mark.parametrize(("fn", "warns"), [(anomaly, True), (trailing, False)])
def test_the_plan_says_when_each_chunk_takes_most_of_the_archive(files, target, fn, warns):
    with LIMITS.using(dask_chunk_bytes=2 * STEP, far_reaching_bytes=1):
        notes = write(combined(files, fn), target).notes
    assert any("1.8 KiB of the 1.8 KiB" in note and "Reduce" in note for note in notes) == warns


def test_what_would_not_fit_in_memory_is_refused_before_any_read(tmp_path, target, reads):
    def blown_up(ds):
        return (ds * xr.DataArray(np.ones(2**20), dims="k").chunk()).chunk(-1).median("time")

    with pytest.raises(beam_io.TooLarge, match=r"computing its values takes [\d.]+ GiB"):
        write(combined(climate.series(tmp_path, (9, 9)), blown_up), target, max_memory="1GiB")
    assert not reads


def test_a_graph_that_is_too_large_to_plan_is_refused(tmp_path):
    def finely(ds):
        return (ds * xr.DataArray(np.ones(2**10), dims="k").chunk(1)).chunk(time=1) * 2 + 1

    elements = serial.Pipeline().create(list(combined(climate.series(tmp_path, (9, 9)))))
    budget = Budget(400 * 2**20)
    budget.announce()  # As the writer does, which a runner fuses with Apply.
    with pytest.raises(beam_io.TooLarge, match=r"Planning [\d,]+ operations for 'tas'"):
        list(elements | beam_io.Apply(finely))
    Budget(None).announce()


# Going on with a store


@pytest.mark.parametrize("fn", [trailing, lambda ds: ds.diff("time")])
def test_an_append_of_all_files_gives_what_a_fresh_job_does(files, target, fn):
    write(combined(files[:2], fn), target)
    write(combined(files, fn), target, if_exists="append")
    assert_is(target, fn(climate.joined(files)))
    assert write(combined(files, fn), target, if_exists="append").chunks == 0


@pytest.mark.parametrize("fn", [centred, slow(anomaly)])
def test_steps_that_new_files_change_stop_an_append_and_are_updated(files, target, fn):
    write(combined(files[:2], fn), target, icechunk=True)
    with pytest.raises(beam_io.SchemaConflict, match="An append overwrites nothing"):
        write(combined(files, fn), target, if_exists="append")
    write(combined(files, fn), target, if_exists="update")
    xr.testing.assert_allclose(repositories.dataset(target), fn(climate.joined(files)), atol=1e-4)


@pytest.mark.parametrize("if_exists", ["update", slow("append"), slow("resume")])
@pytest.mark.parametrize("listed", [(3,), (1, 2, 3), (0, 2, 3), (0, 1)])
def test_a_job_that_lacks_some_of_the_files_changes_nothing(files, target, if_exists, listed):
    write(combined(files[:3], trailing), target, icechunk=True)
    with pytest.raises((beam_io.SchemaConflict, beam_io.TargetConflict)):
        write(combined([files[i] for i in listed], trailing), target, if_exists=if_exists)
    xr.testing.assert_allclose(repositories.dataset(target), trailing(climate.joined(files[:3])))


def test_a_store_made_file_by_file_does_not_go_on_combined(files, target):
    write(opened(files[:2]) | beam_io.Apply(trailing), target)
    with pytest.raises(beam_io.SchemaConflict, match="each file on its own"):
        write(combined(files[2:], trailing), target, if_exists="append")


@pytest.mark.parametrize(
    "fn", [lambda ds: ds.mean("time"), lambda ds: ds.groupby("time.day").sum()]
)
@pytest.mark.parametrize("if_exists", ["append", slow("resume")])
def test_a_summary_of_fewer_files_is_not_taken_for_that_of_all(files, target, fn, if_exists):
    write(combined(files[:3], fn), target)
    before = climate.contents(target)
    with pytest.raises((beam_io.SchemaConflict, beam_io.TargetConflict)):
        write(combined(files, fn), target, if_exists=if_exists)
    assert climate.contents(target) == before


def test_a_resume_keeps_finished_work(files, target):
    start(combined(files, trailing), target).write()
    assert write(combined(files, trailing), target, if_exists="resume").chunks == 0
    assert_is(target, trailing(climate.joined(files)))


# Further arguments


@pytest.mark.parametrize("from_a_file", [False, True])
def test_an_anomaly_is_no_air_temperature(tmp_path, target, from_a_file):
    files = climate.save_all([described(0, 20), described(20, 20)], tmp_path)
    whole = climate.joined(files)
    months = whole[["tas"]].groupby("time.month").mean(keep_attrs=True)
    months.tas.attrs["cell_methods"] = "time: mean"
    months.attrs["time_coverage_end"] = "1990-12-31"
    other = climate.save(months, tmp_path / "months.nc") if from_a_file else months
    elements = with_other(files, lambda ds, mean: ds.groupby("time.month") - mean, other)
    notes = write(elements, target).notes
    assert not any(note.startswith("Apply ran") for note in notes)
    np.testing.assert_allclose(stored(target).tas, whole.tas.groupby("time.month") - months.tas)
    np.testing.assert_array_equal(stored(target).time_bnds, whole.time_bnds)
    assert (stored(target).tas.attrs, stored(target).attrs) == ({}, {"title": "maps"})


def test_a_climatology_from_reduce_is_a_further_argument(files, tmp_path, target):
    def job(listed, reduced, if_exists):
        pipeline = serial.Pipeline()
        months = opened(reduced, pipeline) | beam_io.Reduce("time.month")
        less = beam_io.Apply(lambda ds, mean: ds.groupby("time.month") - mean, months)
        write(opened(listed, pipeline) | less, target, if_exists=if_exists)

    job(files[:3], files, "fail")
    # The same months, from other values.
    changed = climate.save(maps(0, 10) + 1, tmp_path / "changed.nc")
    with pytest.raises(beam_io.SchemaConflict, match="other further arguments"):
        job(files[3:], [changed, *files[1:]], "append")
    job(files[3:], files, "append")
    months = climate.joined(files).groupby("time.month")
    assert_is(target, months - months.mean())


def test_a_function_may_read_its_further_arguments_and_stay_lazy(files, target):
    def fn(ds, other):
        return ds.where(other.tas > 254, drop=True) / float(other.tas.max())

    run = start(with_other(files, fn, other := maps(2, 1).isel(time=0, drop=True) + 0.5), target)
    assert run.job.plan.carried == 0
    run.finish()
    assert_is(target, fn(climate.joined(files), other))


def test_a_large_argument_is_not_copied_into_each_task(tmp_path, target):
    files = climate.series(tmp_path, (5, 5), ny=500, nx=500)
    mean = climate.joined(files).mean("time")
    run = start(with_other(files, minus, mean), target, chunks={"time": 1})
    assert max(len(pickle.dumps(piece)) for piece in pieces(run)) < mean.tas.nbytes / 10
    run.finish()
    assert_is(target, climate.joined(files) - mean)


@pytest.mark.slow
@pytest.mark.parametrize("from_a_file", [False, True])
def test_a_store_never_mixes_values_from_two_arguments(files, tmp_path, target, from_a_file):
    def job(files, mean, if_exists):
        other = tmp_path / "mean.nc" if from_a_file else mean
        if from_a_file and not (other.exists() and climate.read(other).equals(mean)):
            climate.save(mean, other)
        write(with_other(files, minus, other), target, if_exists=if_exists, icechunk=True)

    old, new = (climate.joined(files[:count]).mean("time") for count in (2, 4))
    job(files[:2], old, "fail")
    job(files[2:3], old, "append")
    for listed, if_exists in ((files[3:], "append"), (files, "append"), (files[1:], "update")):
        with pytest.raises(beam_io.SchemaConflict):
            job(listed, new, if_exists)
    xr.testing.assert_allclose(repositories.dataset(target), climate.joined(files[:3]) - old)
    job(files, new, "update")
    xr.testing.assert_allclose(repositories.dataset(target), climate.joined(files) - new)


@pytest.mark.parametrize(
    ("elements", "message"),
    [([], "0 elements"), ([(0, maps())] * 2, "CombineDatasets"), ([3.0], "not such a pair")],
)
def test_a_further_argument_must_be_one_dataset(files, elements, message):
    pipeline = serial.Pipeline()
    with pytest.raises(beam_io.InvalidArgument, match=f"(?s)Argument 2 of Apply.*{message}"):
        list(opened(files, pipeline) | beam_io.Apply(minus, pipeline.create(elements)))


def test_a_further_argument_must_be_a_collection():
    with pytest.raises(beam_io.InvalidArgument, match="is a Dataset, not a PCollection"):
        beam_io.Apply(minus, maps())


@pytest.mark.slow
def test_the_command_applies_one_function_to_each_file_and_another_to_all(files, tmp_path, target):
    (tmp_path / "my_steps.py").write_text(
        "each = lambda ds: ds - ds.mean('time')\nevery = lambda ds: ds.cumsum('time')\n"
    )
    flags = "--apply-combined", "my_steps:every", "--apply", "my_steps:each"
    with contextlib.chdir(tmp_path):
        command.beam_io("netcdf", *files, "--target", target, *flags)
    each = xr.concat([anomaly(climate.read(file)) for file in files], "time")
    assert_is(target, each.cumsum("time"))


def test_cells_are_pointed_to_what_works_on_them():
    cells = serial.Pipeline().create([("a", anndata.AnnData(np.ones((2, 2))))])
    with pytest.raises(beam_io.InvalidArgument, match=r"keep_cells.*beam\.MapTuple"):
        list(cells | beam_io.Apply(anomaly))


@pytest.mark.parametrize(("gaps", "warnings"), [("warn", 1), ("ignore", 0)])
def test_the_writer_does_not_tell_of_a_gap_again(gaps, warnings, tmp_path):
    files = climate.save_all([maps(0, 5), maps(8, 5)], tmp_path)
    archive = opened(files) | beam_io.CombineDatasets(gaps=gaps)
    (result,) = archive | beam_io.WriteToZarr(tmp_path / "store")
    assert sum("1 gap" in note for note in result.notes) == warnings


@pytest.mark.parametrize(("how", "units"), [("mean", "K"), ("max", "K"), ("std", None)])
def test_flox_keeps_the_units_that_xarray_alone_keeps(how, units, tmp_path):
    pytest.importorskip("flox")
    files = climate.save_all([maps(0, 40), maps(40, 20)], tmp_path)
    monthly = beam_io.Apply(lambda ds: getattr(ds.resample(time="MS"), how)())
    list(opened(files) | beam_io.CombineDatasets() | monthly | beam_io.WriteToZarr(tmp_path / "z"))
    assert stored(tmp_path / "z").tas.attrs.get("units") == units
