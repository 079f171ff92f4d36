"""beam_io's transforms among those of pangeo-forge 0.10.8, on zarr 2."""

import apache_beam as beam
import pytest
import xarray as xr
from pangeo_forge_recipes import transforms as theirs
from pangeo_forge_recipes.patterns import pattern_from_file_sequence

import beam_io
from beam_io import recipes
from tests.support import climate, runners


@pytest.fixture
def files(tmp_path):
    return climate.series(tmp_path / "in", (3, 4, 3, 2))


def run(urls, target, *steps, pipeline=None):
    pattern = pattern_from_file_sequence(urls, "time")
    with pipeline or runners.pipeline() as p:
        elements = p | beam.Create(pattern.items())
        for step in steps:
            elements |= step
        _ = elements | theirs.StoreToZarr(
            pattern.combine_dim_keys, target.name, str(target.parent), {"time": 5}
        )


def assert_stored(target, files):
    climate.assert_equal(
        xr.open_zarr(target, consolidated=False, chunks=None).load(), climate.joined(files)
    )


def test_a_local_copy_is_lost_in_the_shuffle_unless_our_opener_makes_it(
    tmp_path, server, files, target, temporary
):
    runners.require_namespaces()

    def recipe(open_with_xarray):
        steps = theirs.OpenURLWithFSSpec(), open_with_xarray(copy_to_local=True, load=False)
        run(
            server.urls(files),
            target,
            *steps,
            pipeline=runners.isolated(runners.private(temporary)),
        )

    with pytest.raises(RuntimeError, match="No such file or directory"):
        recipe(theirs.OpenWithXarray)
    recipe(recipes.OpenWithXarray)
    assert_stored(target, files)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("materialize", ["staged", "memory"])
def test_our_opener_fits_between_theirs_and_their_writer(
    tmp_path, server, files, target, cached, materialize
):
    opener = theirs.OpenURLWithFSSpec(cache=str(tmp_path / "cache") if cached else None)
    run(server.urls(files), target, opener, beam_io.OpenNetCDF(materialize))
    assert_stored(target, files)


def test_our_url_opener_feeds_their_xarray_opener(tmp_path, server, files, target):
    run(
        server.urls(files),
        target,
        recipes.OpenURLWithFSSpec(cache=tmp_path / "cache"),
        theirs.OpenWithXarray(),
    )
    assert_stored(target, files)


def test_check_storage_guards_an_untouched_recipe(server, files, target):
    def recipe():
        run(
            server.urls(files),
            target,
            beam_io.CheckStorage(target),
            theirs.OpenURLWithFSSpec(),
            theirs.OpenWithXarray(),
        )

    away = files[2].rename(files[2].with_name("away"))
    with pytest.raises(beam_io.StorageCheckFailed, match=r"f2\.nc is missing"):
        recipe()
    assert not server.sent
    away.rename(files[2])
    recipe()
    assert_stored(target, files)


def test_the_writers_ask_for_zarr_3(target):
    for writer in (beam_io.WriteToZarr, beam_io.WriteToAnnDataZarr):
        with pytest.raises(beam_io.BeamIOError, match=r"needs zarr 3\.1 or newer"):
            writer(target)
