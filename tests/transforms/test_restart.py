"""A runner may start a whole pipeline over, as Flink does when it loses a task manager, or run a
step again for each of its readers, as Spark does."""

import pytest

import beam_io
from tests.support import serial, small_stores
from tests.support.formats import Archive


def launched(archive, target, small):
    opened = serial.Pipeline().create(list(map(str, archive.files))) | archive.opener()
    with small_stores.allowed(small):
        return (opened | archive.writer(target, **archive.small_chunks)).pipeline.steps


def run(steps, until):
    for name, step in steps.items():
        step.again()
        if name == until:
            return


@pytest.mark.parametrize("reached", ["FirstPass", "Finish"])
@pytest.mark.parametrize("small", [False, True])
def test_a_restart_carries_on_and_another_launch_is_refused(tmp_path, target, reached, small):
    archive = Archive.make("netcdf", tmp_path / "in", count=2)
    ours, other = launched(archive, target, small), launched(archive, target, small)
    run(ours, until=reached)
    with pytest.raises(beam_io.TargetConflict, match=r"Another job is writing|already holds"):
        run(other, until="Prepare")
    run(ours, until="Finish")
    archive.assert_stored(target)


def forgetful(archive, writer):
    return serial.Forgetful().create(list(map(str, archive.files))) | archive.opener() | writer


@pytest.mark.slow
@pytest.mark.parametrize("icechunk", [False, True])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("netcdf", {}),
        ("netcdf", {"if_exists": "replace"}),
        ("netcdf", {"if_exists": "append"}),
        ("h5ad", {"qc": True}),
    ],
)
def test_steps_that_run_for_each_reader_are_one_job(tmp_path, target, kind, options, icechunk):
    archive = Archive.make(kind, tmp_path / "in", count=2)
    if "if_exists" in options:
        archive.convert(archive.files[:1], target, icechunk=icechunk)
    results = forgetful(archive, archive.writer(target, icechunk=icechunk, **options))
    (result,) = results
    assert result.chunks
    assert not any("Resumed" in note for note in result.notes)
    assert list(results) == [result]
    archive.assert_stored(target, icechunk=icechunk)


def test_a_source_that_goes_after_its_check_is_not_left_out(tmp_path):
    archive = Archive.make("netcdf", tmp_path / "in", count=3)
    opened = serial.Forgetful().create(list(map(str, archive.files))) | archive.opener()
    assert len(list(opened)) == 3
    archive.files[-1].unlink()
    with pytest.raises(beam_io.BeamIOError, match=archive.files[-1].name):
        list(opened)


def test_every_reader_of_a_listing_gets_the_same_files(tmp_path):
    archive = Archive.make("netcdf", tmp_path / "in", count=2)
    listing = serial.Forgetful() | beam_io.ListFiles(tmp_path / "in")
    first = sorted(listing)
    archive.files[0].unlink()
    assert sorted(listing) == first == [(str(file), str(file)) for file in archive.files]
