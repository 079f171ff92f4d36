"""Rechunk, through the shuffle and through scratch."""

import logging
import pickle

import apache_beam as beam
import numpy as np
import pytest
import xarray as xr
from apache_beam.testing.util import assert_that, equal_to

import beam_io
from beam_io.limits import LIMITS
from tests.support import climate, serial
from tests.support.runners import pipeline


def rechunked(files, *args, materialize="staged", **options):
    opened = serial.Pipeline().create(files) | beam_io.OpenNetCDF(materialize)
    return opened | beam_io.Rechunk(*args, **options)


@pytest.mark.parametrize("materialize", ["staged", "memory"])
@pytest.mark.parametrize("use_scratch", [True, False])
def test_values_pass_through_scratch_if_there_is_one(
    tmp_path, monkeypatch, materialize, use_scratch
):
    monkeypatch.setattr(LIMITS, "shuffled_bytes", 0)
    monkeypatch.setattr(LIMITS, "slab_bytes", 2**17)
    noise = np.random.default_rng(0).random((12, 100, 100), "f4")
    whole = climate.maps(0, 12, ny=100, nx=100) + noise
    parts = [whole.isel(time=slice(at, at + 4)) for at in (0, 4, 8)]
    files = climate.save_all(parts, tmp_path / "in", tas={"chunksizes": (1, 100, 100)})
    chunks, scratch = {"time": 12, "lat": 50, "lon": 20}, tmp_path / "scratch"
    pieces = rechunked(
        files, chunks, materialize=materialize, scratch=scratch if use_scratch else None
    )
    assert sorted(check_piece(piece, whole, chunks) for piece in pieces) == [
        (0, x) for x in range(0, 100, 20) for _ in range(2)
    ]

    steps = pieces.pipeline.steps
    shuffled = [
        steps[name].once()[to] for name in ("Place", "FirstPass") for to in ("first", "second")
    ]
    share = len(pickle.dumps(shuffled)) / noise.nbytes
    assert share < 0.1 if use_scratch else 0.5 < share < 1.2
    assert any(scratch.rglob("slab*")) == use_scratch
    steps["Finish"].once()
    assert not list(scratch.rglob("*"))
    if use_scratch:  # Spark may ask for the pieces again.
        with pytest.raises(beam_io.StorageCheckFailed, match="scratch folder"):
            steps["SecondPass"].again()


def test_a_job_beyond_max_memory_is_refused(tmp_path):
    with pytest.raises(beam_io.TooLarge, match=r"max_memory is 300\.0 MiB"):
        list(rechunked(climate.series(tmp_path), {"time": 2}, max_memory="300MiB"))


def test_its_warnings_are_logged_and_reach_a_writers_result(tmp_path, target, caplog):
    files = climate.save_all([climate.maps(0, 4), climate.maps(6, 4)], tmp_path)
    with caplog.at_level(logging.WARNING, "beam_io"):
        pieces = list(rechunked(files, {"time": 3}, gaps="warn"))
    assert "'time' has 1 gap" in caplog.text
    (note,) = serial.datasets(pieces, target).notes
    assert note.startswith("Warning: 'time' has 1 gap")


def check_piece(element, whole, chunks):
    offsets, piece = element
    xr.testing.assert_identical(
        piece, whole.isel({d: slice(at, at + chunks[d]) for d, at in offsets.items()})
    )
    return offsets["time"], offsets["lon"]


@pytest.mark.parametrize("rereads", [LIMITS.max_rereads, 0], ids=["references", "values"])
def test_rechunk_gives_datasets_on_the_new_grid(tmp_path, target, monkeypatch, rereads):
    monkeypatch.setattr(LIMITS, "max_rereads", rereads)
    whole = (
        climate.maps(0, 10)
        .assign(area=(("lat", "lon"), np.arange(12.0).reshape(3, 4)))
        .assign_attrs(by="us")
    )
    whole = whole.assign_coords(lon=[180.0, 270, 0, 90], height=2)
    files = climate.save_all(
        [whole.isel(time=slice(a, b)) for a, b in ((0, 3), (3, 9), (9, 10))], tmp_path
    )
    chunks = {"time": 4, "lon": 3}
    with pipeline() as p:
        pieces = (
            p
            | beam.Create(files)
            | beam_io.OpenNetCDF()
            | beam_io.Rechunk(chunks, concat_dim="time")
        )
        places = pieces | beam.Map(check_piece, whole, chunks)
        assert_that(places, equal_to([(t, x) for t in (0, 4, 8) for x in (0, 3)]))
        _ = (
            pieces
            | beam.GroupByKey()
            | beam.MapTuple(lambda k, v: (k, next(iter(v))))
            | beam_io.WriteToZarr(target)
        )
    xr.testing.assert_identical(climate.stored(target), whole)


def six_hourly(folder, calendar, start="2001-01-01", days=59, per_file=20):
    time = xr.date_range(start, periods=4 * days, freq="6h", calendar=calendar)
    values = np.random.default_rng(0).random((time.size, 2))
    whole = xr.Dataset({"tas": (("time", "x"), values), "area": ("x", [1, 2])}, {"time": time})
    cuts = range(0, time.size, 4 * per_file)
    return whole, climate.save_all(
        [whole.isel(time=slice(a, a + 4 * per_file)) for a in cuts], folder
    )


@pytest.mark.parametrize(("calendar", "days"), [("standard", 59), ("noleap", 59), ("360_day", 60)])
def test_monthly_means_across_files_are_right_and_lazy(tmp_path, target, calendar, days):
    whole, files = six_hourly(tmp_path, calendar, days=days)
    means = rechunked(files, {"time": "MS"}) | beam_io.Apply(
        lambda ds: ds[["tas"]].resample(time="MS").mean()
    )
    run = serial.Run(means, beam_io.WriteToZarr(target))
    assert not any("Warning" in note for note in run.finish().notes)
    assert run.job.plan.carried == 0
    xr.testing.assert_allclose(climate.stored(target), whole[["tas"]].resample(time="MS").mean())


def test_an_append_of_periods_must_follow_the_store(tmp_path, target):
    whole, _ = six_hourly(tmp_path / "unused", "standard", days=59)
    cuts = [slice("2001-01-01", "2001-01-20"), slice("2001-01-21", "2001-01-31"), "2001-02"]
    files = climate.save_all([whole.sel(time=cut) for cut in cuts], tmp_path / "in")

    def write(files, target):
        means = rechunked(files, {"time": "MS"}, partial="keep") | beam_io.Apply(
            lambda ds: ds[["tas"]].resample(time="MS").mean()
        )
        return serial.Run(means, beam_io.WriteToZarr(target, if_exists="append")).finish()

    write(files[:2], target)
    assert write(files, target).files == 1
    xr.testing.assert_allclose(climate.stored(target), whole[["tas"]].resample(time="MS").mean())
    write(files[:1], partial := tmp_path / "partial.zarr")
    with pytest.raises(beam_io.SchemaConflict, match=r"(?s)the store.*2001-01|2001-01.*the store"):
        write(files, partial)


def test_periods_are_copied_as_they_are_and_may_be_cut_further(tmp_path, target):
    whole, files = six_hourly(tmp_path, "standard")
    pieces = rechunked(files, {"time": "MS", "x": 1})
    assert sorted((dict(key)["time"], ds.sizes["time"]) for key, ds in pieces) == [
        *[(0, 124)] * 2,
        *[(124, 112)] * 2,
    ]
    run = serial.Run(rechunked(files, {"time": "MS"}), beam_io.WriteToZarr(target))
    run.finish()
    assert run.job.plan.carried <= 2 * whole.area.nbytes
    climate.assert_equal(climate.stored(target), whole)


def test_only_times_are_cut_at_periods(tmp_path):
    with pytest.raises(beam_io.SchemaConflict, match="not a rising series of decoded times"):
        list(rechunked(climate.series(tmp_path), {"lat": "MS"}))
    with pytest.raises(beam_io.InvalidArgument, match="pandas frequency"):
        beam_io.Rechunk({"time": "monthly"})
