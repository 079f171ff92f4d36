"""An error that strikes only one of the tries of a step never leaves a store short of an input."""

import itertools

import pytest

import beam_io
from beam_io.h5ad.combiner import AtlasCombiner
from beam_io.netcdf.reduce.tasks import ReduceJob
from beam_io.storage.bad_files import BadFile
from beam_io.storage.location import Location
from beam_io.transforms import opening
from tests.support import serial
from tests.support.catalogues import Catalogue, failure, finish


def same(dataset):
    return dataset


def strike(monkeypatch, owner, name, struck, applies, instead=None):
    """Makes a function fail in just one of the calls to which `applies`."""
    real, calls = getattr(owner, name), itertools.count()

    def flaky(*args):
        if not applies(*args) or next(calls) != struck:
            return real(*args)
        if instead is None:
            raise beam_io.UnreadableFile("Just this once.")
        return instead(*args)

    monkeypatch.setattr(owner, name, flaky)


def opened(made):
    return made.opened(pipeline=serial.Forgetful())


def assert_stops(results, made):
    assert "Just this once." in failure(results)
    assert not (made.out / "a.zarr" / "zarr.json").exists()


@pytest.mark.parametrize("struck", range(4))
def test_apply(tmp_path, monkeypatch, struck):
    from beam_io.netcdf.compute import apply

    made = Catalogue.make("netcdf", tmp_path, "a", 2)
    last = made.files[-1].name
    strike(monkeypatch, apply, "apply", struck, lambda *args: args[3].endswith(last))
    assert_stops(opened(made) | beam_io.Apply(same) | made.writer(), made)


@pytest.mark.parametrize("target", ["{model}.zarr", "a.zarr"])
@pytest.mark.parametrize("struck", [1, 2, 3])
def test_opening(tmp_path, monkeypatch, struck, target):
    made = Catalogue.make("netcdf", tmp_path, "a", 2)

    def without_last(self, pinned):
        *good, (_, source) = sorted(pinned, key=lambda pair: pair[1].name)
        yield from real(self, good)
        yield BadFile.of_source(beam_io.UnreadableFile("Just this once."), source)

    def has_last(_, pinned):
        return any(source.name == str(made.files[-1]) for _, source in pinned)

    real = opening._Opening.all_of
    strike(monkeypatch, opening._Opening, "all_of", struck, has_last, without_last)
    with pytest.raises(beam_io.BeamIOError, match="Just this once"):
        finish(opened(made) | made.writer(made.out / target))
    assert not (made.out / "a.zarr" / "zarr.json").exists()


def test_describing(tmp_path, monkeypatch):
    made = Catalogue.make("h5ad", tmp_path, "a", 2)
    last = made.files[-1]
    bad = BadFile.of(beam_io.UnreadableFile("Just this once."), Location.of(last))
    results = opened(made) | made.writer(made.out / "a.zarr")
    strike(
        monkeypatch, AtlasCombiner, "describe", 0, lambda *a: a[1] == str(last), lambda *_: [bad]
    )
    results.pipeline.side_input(results.pipeline.steps["Describe"].descriptions)
    with pytest.raises(beam_io.JobFailed, match="Just this once"):
        list(results)
    assert not (made.out / "a.zarr").exists()


@pytest.mark.slow
def test_reduce(tmp_path, monkeypatch):
    """Once the outcomes of Reduce are collected, its last pass loses a period."""
    made = Catalogue.make("netcdf", tmp_path, "a", 2)
    periods = opened(made) | beam_io.Reduce("3D", "max")
    outcomes = periods.pipeline.steps["Finish"].outcomes
    results = periods | made.writer()
    assert periods.pipeline.side_input(outcomes) == []
    real = ReduceJob.run

    def without_last(self, assignments):
        for output in real(self, assignments):
            key = output[0] if isinstance(output, tuple) else None
            if isinstance(key, beam_io.Offsets) and key["time"]:
                raise beam_io.UnreadableFile("Just this once.")
            yield output

    monkeypatch.setattr(ReduceJob, "run", without_last)
    assert_stops(results, made)


def test_an_error_that_strikes_every_try_fails_only_its_store(tmp_path):
    made = Catalogue.make("netcdf", tmp_path, "abc", 1)
    made.archives["c"].files[0].write_bytes(b"damaged")

    def refuse_b(dataset):
        if dataset.model == "b":
            raise ValueError("Not b.")
        return dataset

    assert "2 of 3" in failure(opened(made) | beam_io.Apply(refuse_b) | made.writer())
    made.assert_stored("a")
