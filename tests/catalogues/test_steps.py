"""Steps that combine files do so for each store apart, or the job is refused at launch."""

import pytest

import beam_io
from beam_io import Apply, CombineDatasets, Rechunk, Reduce
from tests.support import climate
from tests.support.catalogues import FROM_NAME, Catalogue, failure, finish
from tests.support.command import beam_io as command


def anomaly(dataset):
    return dataset - dataset.mean("time")


STEPS = {
    "Reduce": (lambda: [Reduce("3D", "max")], lambda ds: ds.resample(time="3D").max()),
    "Rechunk": (lambda: [Rechunk({"lat": 1})], lambda ds: ds),
    "CombineDatasets": (lambda: [CombineDatasets(), Apply(anomaly)], anomaly),
    "two": (
        lambda: [CombineDatasets(), Apply(anomaly), Reduce("time", "max")],
        lambda ds: anomaly(ds).max("time"),
    ),
}


@pytest.fixture
def maps(tmp_path):
    made = Catalogue.make("netcdf", tmp_path)
    made.archives["c"].files.pop()
    return made


def after(elements, steps):
    for step in steps:
        elements |= step
    return elements


@pytest.mark.parametrize("name", STEPS)
def test_each_store_gets_what_xarray_gives_on_its_own_files(maps, name):
    steps, by_xarray = STEPS[name]
    maps.spoil("b")
    error = failure(after(maps.opened(), steps()) | maps.writer(), beam_io.SchemaConflict)
    assert error.startswith(f"1 of 3 stores failed.\n{maps.out}/b.zarr\n  SchemaConflict: 'tas'")
    assert sorted(path.name for path in maps.out.iterdir()) == ["a.zarr", "c.zarr"]
    for model in "ac":
        expected = by_xarray(climate.joined(maps.archives[model].files))
        found = climate.stored(maps.out / f"{model}.zarr")
        climate.assert_same_values(found.tas, expected.tas)


def test_one_store_after_such_a_step_still_takes_all_files(maps):
    files = maps.archives["a"].files
    list(maps.opened(files) | Reduce("time", "max") | maps.writer(maps.out))
    climate.assert_same_values(climate.stored(maps.out).tas, climate.joined(files).tas.max("time"))
    with pytest.raises(beam_io.SchemaConflict, match=r"^(?!\d of \d stores)"):
        list(maps.opened() | Reduce("time") | maps.writer(maps.folder / "mixed"))


def test_an_append_reduces_only_each_stores_new_periods(maps, monkeypatch):
    monkeypatch.setattr(beam_io.limits.LIMITS, "shuffled_bytes", 0)
    early = [file for file in maps.files if not file.name.endswith("a_f2.nc")]
    finish(maps.opened(early) | Reduce("3D") | maps.writer())
    results = finish(maps.opened() | Reduce("3D") | maps.writer(if_exists="append"))
    assert {name: bool(own.chunks) for name, own in results.items()} == {"a": 1, "b": 0, "c": 0}
    expected = climate.joined(maps.archives["a"].files).resample(time="3D").mean()
    climate.assert_same_values(climate.stored(maps.out / "a.zarr").tas, expected.tas)
    assert sorted(path.name for path in maps.out.iterdir()) == ["a.zarr", "b.zarr", "c.zarr"]


def test_pipelines_that_would_mix_stores_are_refused(maps):
    with pytest.raises(beam_io.InvalidArgument, match="would mix the stores' files"):
        maps.opened() | Reduce("time") | maps.writer(lambda key: maps.out)
    with pytest.raises(beam_io.InvalidArgument, match="A further argument"):
        (opened := maps.opened()) | Apply(min, opened | Reduce("time")) | maps.writer()
    (reduced := maps.opened() | Reduce("time")) | maps.writer(maps.folder / "one")
    with pytest.raises(beam_io.InvalidArgument, match="Give each writer its own"):
        reduced | maps.writer()


def test_all_stores_share_an_argument_from_files_of_its_own(maps):
    opened, base = maps.opened(), maps.archives["a"].files
    highest = maps.opened(base, opened.pipeline, from_name=None) | Reduce("time", "max")
    finish(opened | Apply(lambda ds, top: ds - top, highest) | maps.writer())
    expected = climate.joined(maps.archives["c"].files) - climate.joined(base).max("time")
    climate.assert_same_values(climate.stored(maps.out / "c.zarr").tas, expected.tas)


def with_orography(maps):
    orography = climate.maps().tas[0].drop_vars("time").to_dataset(name="orog")
    return orography, [
        *maps.archives["a"].files,
        climate.save(orography, maps.folder / "in/fx_0.nc"),
    ]


def test_reduce_passes_on_a_store_without_times(maps):
    orography, files = with_orography(maps)
    results = finish(maps.opened(files) | Reduce("3D") | maps.writer())
    assert "The files have no times" in "".join(results["fx"].notes)
    assert climate.stored(maps.out / "fx.zarr").drop_vars("model").equals(orography)
    assert climate.stored(maps.out / "a.zarr").sizes["time"] == 3
    with pytest.raises(beam_io.SchemaConflict, match="needs one dimension of decoded times"):
        list(maps.opened(files[-1:]) | Reduce("3D") | maps.writer(maps.folder / "one"))


@pytest.mark.slow
def test_the_command_selects_and_reduces_the_times_of_a_tree_with_static_stores(maps):
    orography, files = with_orography(maps)
    flags = "--from-name", FROM_NAME, "--workers", "1", "--if-exists", "append", "--target"
    tree, first = (*flags, maps.out / "{model}.zarr"), ("--sel", "time=2000-01-01:2000-01-06")
    command("netcdf", *files, *tree, *first, "--reduce", "3D:max")
    assert climate.stored(maps.out / "a.zarr").sizes["time"] == 2
    command("netcdf", *files, *tree)
    expected = climate.joined(files[:-1]).resample(time="3D").max()
    climate.assert_same_values(climate.stored(maps.out / "a.zarr").tas, expected.tas)
    assert climate.stored(maps.out / "fx.zarr").drop_vars("model").equals(orography)
    alone = command("netcdf", files[-1], *flags, maps.folder / "one", *first, status=1)
    assert "--sel" in alone.err
