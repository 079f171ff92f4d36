"""The transforms in Beam pipelines."""

import contextlib
import os
import pickle
from dataclasses import asdict

import apache_beam as beam
import pytest
import xarray as xr
from apache_beam.metrics import MetricsFilter
from apache_beam.runners.runner import PipelineRunner
from apache_beam.testing.util import assert_that, equal_to

import beam_io
from beam_io.engine.writing import WriteJob
from beam_io.limits import LIMITS
from tests.support import climate, runners, serial, slow
from tests.support.formats import Archive
from tests.support.runners import isolated, pipeline, private, record, recorded


def rename(key, dataset):
    return key, dataset.rename(tas="t2m")


def celsius(key, dataset):
    return key, dataset - 273.15


@pytest.mark.parametrize("flags", [runners.THREADS, slow(runners.TWICE)], ids=["threads", "twice"])
@pytest.mark.parametrize("step", [rename, celsius])
def test_user_code_may_sit_between_open_and_write(tmp_path, server, target, flags, step):
    files = climate.series(tmp_path / "in", (3, 5, 4, 1))
    with pipeline(flags) as p:
        _ = (
            p
            | beam_io.ListFiles(server.url("in/*.nc"))
            | beam_io.OpenNetCDF()
            | "Before" >> beam.Reshuffle()
            | beam.MapTuple(step)
            | "After" >> beam.Reshuffle()
            | beam_io.WriteToZarr(target, chunks={"time": 2})
        )
    climate.assert_equal(climate.stored(target), step(0, climate.joined(files))[1])


@pytest.mark.slow
@pytest.mark.parametrize("flags", [runners.THREADS, runners.TWICE], ids=["threads", "twice"])
def test_writing_appending_and_replacing_survive_threads_and_repeats(kind, tmp_path, target, flags):
    archive = Archive.make(kind, tmp_path)
    options = archive.small_chunks | ({"qc": True} if kind == "h5ad" else {})
    for count, if_exists in ((1, "fail"), (3, "append"), (2, "replace")):
        with pipeline(flags) as p:
            files = p | beam.Create(archive.files[:count])
            _ = (
                files
                | archive.opener(materialize="memory")
                | archive.writer(target, if_exists=if_exists, **options)
            )
        archive.assert_stored(target, archive.files[:count])


@pytest.mark.parametrize("refused", [False, slow(True)])
def test_loaded_values_go_through_scratch_rather_than_fill_the_shuffle(
    kind, tmp_path, target, monkeypatch, refused
):
    monkeypatch.setattr(LIMITS, "shuffled_bytes", 0)
    shuffled, run = [], WriteJob.run

    def watched(job, batch):
        shuffled.extend(batch := list(batch))
        return run(job, batch)

    monkeypatch.setattr(WriteJob, "run", watched)
    archive = Archive.make(kind, tmp_path / "in", count=2, large=True)
    files = archive.files + archive.files[:refused]
    with (
        pytest.raises(beam_io.SchemaConflict) if refused else contextlib.nullcontext(),
        pipeline() as p,
    ):
        _ = p | beam.Create(files) | archive.opener(materialize="memory") | archive.writer(target)
    assert list(target.parent.iterdir()) == [target] * (not refused)
    if not refused:
        archive.assert_stored(target)
        assert 0 < len(pickle.dumps(shuffled)) < archive.files[0].stat().st_size / 10


@pytest.mark.parametrize("chosen", [False, True])
def test_loaded_values_do_without_a_scratch_that_nobody_chose(target, monkeypatch, chosen):
    monkeypatch.setattr(LIMITS, "shuffled_bytes", 0)
    target.parent.mkdir()
    (blocked := target.with_suffix(".zarr.scratch")).touch()
    dataset = climate.maps(ny=100, nx=100)
    if chosen:
        with pytest.raises(beam_io.StorageCheckFailed, match="scratch folder"):
            serial.datasets([(0, dataset)], target, scratch=blocked)
    else:
        serial.datasets([(0, dataset)], target)
        climate.assert_equal(climate.stored(target), dataset)


def test_transforms_tell_beam_their_types_and_options_but_no_secret(tmp_path, target):
    listing = beam_io.ListFiles("https://host/a.nc?token=hush-hush")
    writer = beam_io.WriteToZarr(target, chunks={"time": 2})
    datasets = pipeline() | listing | beam_io.OpenNetCDF()
    assert datasets.element_type.tuple_types[1] is xr.Dataset
    assert (datasets | writer).element_type is beam_io.WriteResult
    with pytest.raises(beam.typehints.TypeCheckError):
        _ = pipeline() | beam.Create(["a.nc"]) | writer
    assert writer.display_data().items() >= {"target": str(target), "chunks": "{'time': 2}"}.items()
    assert listing.display_data() == {"patterns": "https://host/a.nc?token=***"}


def test_the_result_and_the_counters_agree_with_what_happened(tmp_path, server, target):
    files = climate.series(tmp_path / "in")
    p = pipeline()
    results = (
        p
        | beam.Create(server.urls(files))
        | beam_io.OpenNetCDF()
        | beam_io.WriteToZarr(target, chunks={"time": 4})
    )
    _ = results | beam.Map(lambda result: record(asdict(result), tmp_path / "seen"))
    counters = p.run().metrics().query(MetricsFilter().with_namespace("beam_io"))["counters"]
    chunks = [path for path in target.glob("*/c/**/*") if path.is_file()]
    expected = {
        "files": 3,
        "bytes_downloaded": server.sent,
        "bytes_written": sum(p.stat().st_size for p in chunks),
        "chunks": 6,
    }
    assert recorded(tmp_path / "seen") == [
        expected
        | {"target": str(target), "notes": [], "snapshot": None, "filled": [], "skipped": []}
    ]
    assert {
        name: sum(c.result for c in counters if c.key.metric.name == name) for name in expected
    } == expected


def tag_with_process(key, value):
    return key, (os.getpid(), value)


def note_move(element, folder):
    key, tagged = element
    record(tagged[0] != os.getpid(), folder)
    return key, tagged[1]


@pytest.mark.slow
def test_elements_move_between_workers_that_share_no_staging_folder(tmp_path, server):
    runners.require_namespaces()
    (staging := tmp_path / "staging").mkdir()
    archives = [Archive.make(kind, tmp_path / kind, count=6) for kind in ("netcdf", "h5ad")]
    with isolated(private(staging)) as p:
        for archive in archives:
            name = archive.kind
            _ = (
                p
                | f"List {name}" >> beam.Create(server.urls(archive.files))
                | archive.opener(staging_dir=staging)
                | f"Tag {name}" >> beam.MapTuple(tag_with_process)
                # One group, so one worker receives what both have opened.
                | f"Gather {name}" >> beam.GroupBy(lambda _: 0)
                | f"Scatter {name}" >> beam.FlatMap(lambda group: group[1])
                | f"Note {name}" >> beam.Map(note_move, tmp_path / f"moves-{name}")
                | archive.writer(tmp_path / f"{name}.zarr", **archive.small_chunks)
            )
    for archive in archives:
        archive.assert_stored(tmp_path / f"{archive.kind}.zarr")
        assert set(recorded(tmp_path / f"moves-{archive.kind}")) == {True, False}
        assert max(len(server.gets(f"{archive.kind}/{file.name}")) for file in archive.files) == 2
    assert not list(staging.iterdir())


@pytest.mark.slow
def test_a_worker_that_cannot_see_the_target_writes_nothing(tmp_path, target):
    runners.require_namespaces()
    files = climate.series(tmp_path / "in", [3] * 6)
    target.parent.mkdir()
    (blind_view := tmp_path / "blind").mkdir()
    # Only the first worker to start can make this folder. The other is the blind one.
    setup = (
        f"{{ mkdir {tmp_path}/first 2>/dev/null || mount --bind {blind_view} {target.parent}; }}"
    )
    with pytest.raises(RuntimeError, match=r"cannot see .*store.zarr"), isolated(setup) as p:
        _ = (
            p
            | beam.Create(files)
            | beam_io.OpenNetCDF()
            | beam_io.WriteToZarr(target, chunks={"time": 1})
        )
    assert not list(blind_view.iterdir())
    climate.assert_no_store(target)


def test_check_storage_passes_elements_on_untouched(tmp_path, target):
    first, second = map(str, climate.series(tmp_path, (1, 1)))
    elements = [first, ({"any": "key"}, second)]
    with pipeline() as p:
        assert_that(p | beam.Create(elements) | beam_io.CheckStorage(target), equal_to(elements))
    assert not target.parent.exists()


def test_check_storage_releases_nothing_if_one_source_is_bad(tmp_path):
    urls = [*map(str, climate.series(tmp_path)), str(tmp_path / "absent.nc")]
    with pytest.raises(beam_io.StorageCheckFailed, match=r"absent\.nc is missing"), pipeline() as p:
        _ = p | beam.Create(urls) | beam_io.CheckStorage() | beam.Map(record, tmp_path / "seen")
    assert not (tmp_path / "seen").exists()


def test_a_job_with_no_input_says_so(target):
    with (
        pytest.raises(beam_io.SchemaConflict, match="No input reached the writer"),
        pipeline() as p,
    ):
        _ = p | beam.Create([]) | beam_io.OpenNetCDF() | beam_io.WriteToZarr(target)


def test_datasets_from_any_opener_are_written(tmp_path, target):
    files = climate.series(tmp_path)
    with pipeline() as p:
        opened = (
            p
            | beam.Create(enumerate(files))
            | beam.MapTuple(lambda i, file: (i, xr.open_dataset(file)))
        )
        _ = opened | beam_io.WriteToZarr(target)
    climate.assert_equal(climate.stored(target), climate.joined(files))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: beam_io.ListFiles(), "at least one"),
        (lambda: beam_io.OpenNetCDF(materialize="stage"), "Did you mean 'staged'"),
        (
            lambda: beam_io.OpenNetCDF(open_kwargs={"decode_time": False}),
            "Did you mean 'decode_times'",
        ),
        (lambda: beam_io.OpenH5AD(staging_dir="gs://bucket/x"), "use cache"),
        (lambda: beam_io.OpenH5AD(max_concurrency=0), "at least 1"),
        (lambda: beam_io.Rechunk({"time": 0}), "positive whole number"),
        (lambda: beam_io.WriteToZarr("a", zarr_format=2, shards="1GB"), "Zarr 2 has no shards"),
        (lambda: beam_io.WriteToZarr("a", if_exists="overwrite"), "is not one of"),
        (lambda: beam_io.WriteToZarr(""), "Expected a path"),
        (lambda: beam_io.WriteToAnnDataZarr("a", label="a/b"), "cannot name a column"),
    ],
)
def test_constructing_a_transform_checks_its_arguments(make, message):
    with pytest.raises(beam_io.BeamIOError, match=message):
        make()


def test_constructing_a_transform_touches_no_storage(server, tmp_path):
    url = server.url("x")
    made = (
        beam_io.ListFiles(url),
        beam_io.CheckStorage(url),
        beam_io.OpenNetCDF(cache=url, staging_dir=tmp_path / "s"),
        beam_io.WriteToZarr(url),
    )
    assert all(isinstance(transform, beam.PTransform) for transform in made)
    assert not server.requests
    assert not list(tmp_path.iterdir())


def test_the_dask_runner_is_refused(target):
    class DaskRunner(PipelineRunner):
        """Beam's own needs a cluster to import."""

    with pytest.raises(beam_io.BeamIOError, match="DaskRunner runs only one branch"):
        _ = beam.Pipeline(DaskRunner()) | beam.Create([]) | beam_io.WriteToZarr(target)
