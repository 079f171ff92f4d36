"""Scheduled jobs whose lists, sheets and neighbours change from one night to the next."""

import shutil

import pandas as pd
import pytest
import xarray as xr

import beam_io
from tests.support import cells, climate, repositories, serial
from tests.support.catalogues import FROM_NAME, Catalogue, failure, finish
from tests.support.climate import assert_equal, maps, save, save_all
from tests.support.command import beam_io as command

pytestmark = pytest.mark.slow
UPDATE = {"icechunk": True, "if_exists": "update"}


def monthly(files, target, by_rechunk, **options):
    elements = serial.Pipeline().create(list(map(str, files))) | beam_io.OpenNetCDF()
    if by_rechunk:
        elements |= beam_io.Rechunk({"time": "MS"}, partial="drop")
        elements |= beam_io.Apply(lambda ds: ds.resample(time="MS").mean())
    else:
        elements |= beam_io.Reduce("MS", partial="drop")
    list(elements | beam_io.WriteToZarr(target, **options))


def assert_months(target, whole, months):
    expected = whole.tas.resample(time="MS").mean().isel(time=months)
    xr.testing.assert_allclose(climate.stored(target).tas, expected)


@pytest.mark.parametrize("by_rechunk", [False, True])
def test_an_append_does_not_pass_over_the_month_at_the_join(by_rechunk, tmp_path):
    whole, target = maps(0, 130), tmp_path / "store"
    cuts = (slice(0, 20), slice(20, 45), slice(45, 95), slice(95, None))
    files = save_all([whole.isel(time=cut) for cut in cuts], tmp_path)
    monthly(files[:2], target, by_rechunk)
    with pytest.raises(beam_io.SchemaConflict, match="steps after 2000-01-31"):
        monthly(files[2:3], target, by_rechunk, if_exists="append")
    monthly(files[1:3], target, by_rechunk, if_exists="append")
    monthly(files[2:], target, by_rechunk, if_exists="append")
    assert_months(target, whole, [0, 1, 2, 3])


@pytest.mark.parametrize("lists_all", [False, True])
def test_a_month_that_the_archive_lacks_days_of_is_dropped(lists_all, tmp_path):
    whole, target = maps(0, 91), tmp_path / "store"
    files = save_all([whole.isel(time=slice(40)), whole.isel(time=slice(45, None))], tmp_path)
    monthly(files[:1], target, False)
    accept = [] if lists_all else ["per-file-reduction"]
    monthly(files if lists_all else files[1:], target, False, if_exists="append", accept=accept)
    assert_months(target, whole, [0, 2])


def test_a_resume_keeps_the_filled_steps_and_the_choice(tmp_path):
    whole, target = maps(0, 6), tmp_path / "store"
    files = save_all([whole.isel(time=slice(at, at + 2)) for at in (0, 2, 4)], tmp_path)
    created = serial.netcdf(files[::2], target, **UPDATE)
    assert serial.netcdf(files[::2], target, if_exists="resume").snapshot == created.snapshot
    serial.netcdf(files, target, **UPDATE)
    assert_equal(repositories.dataset(target), whole)


def test_a_static_variable_that_no_file_has_any_more_is_refused(tmp_path):
    first, second, target = maps(0, 2), maps(2, 2), tmp_path / "store"
    height = first.tas.isel(time=0, drop=True)
    files = save_all([first.assign(height=height), second], tmp_path)
    serial.netcdf(files, target, missing="fill", **UPDATE)
    save(second := second.assign(tas=second.tas.copy(data=second.tas + 1)), files[1])
    serial.netcdf(files[1:], target, **UPDATE)
    whole = xr.concat([first, second], "time")
    assert_equal(repositories.dataset(target), whole.assign(height=height))
    save(first, files[0])
    with pytest.raises(beam_io.SchemaConflict, match="'height', which no file gives any more"):
        serial.netcdf(files, target, **UPDATE)
    serial.netcdf(files, target, if_exists="replace")
    assert_equal(repositories.dataset(target), whole)


def test_new_stores_take_no_flags_from_stores_whose_paths_only_look_alike(tmp_path):
    tree = Catalogue.make("netcdf", tmp_path, "ab")
    finish(
        tree.opened() | beam_io.Reduce("time", "max") | tree.writer(tree.out / "{model}_max.zarr")
    )
    other = save(maps(0, 31), tmp_path / "other.nc")
    monthly([other], tree.out / "other.zarr", False)
    target = "--from-name", FROM_NAME, "--target", tree.out / "{model}.zarr"
    command("netcdf", *tree.files, *target, "--if-exists", "append", "--workers", "1")
    for model in "ab":
        tree.assert_stored(model)


def test_a_sample_whose_row_names_another_store_does_not_stay_in_both(tmp_path):
    atlases = Catalogue.make("h5ad", tmp_path, "a", 3)
    files = atlases.files

    def job(files, tissues, if_exists):
        sheet = pd.DataFrame({"path": files, "model": tissues})
        opened = atlases.opened(files, from_name=None, samples=sheet)
        return opened | atlases.writer(if_exists=if_exists)

    finish(job(files[:1], ["lung"], "append"))
    finish(job(files[1:2], ["lung"], "append"))
    error = failure(job(files, ["gut", "lung", "lung"], "append"), beam_io.SchemaConflict)
    assert f"{files[0]} (model='gut')" in error
    assert "To replace a store, list only its files" in error
    finish(job(files[1:], ["lung", "lung"], "replace"))
    finish(job(files, ["gut", "lung", "lung"], "append"))
    atlases.assert_stored("lung", files[1:])
    assert cells.stored(atlases.out / "gut.zarr").n_obs == cells.concatenated(files[:1]).n_obs


@pytest.mark.parametrize("if_exists", ["append", "replace"])
def test_a_store_that_the_sheet_no_longer_names_is_not_passed_over(tmp_path, caplog, if_exists):
    atlases = Catalogue.make("h5ad", tmp_path, "a", 3)
    files = atlases.files

    def job(files, tissues, target=None):
        opened = atlases.opened(
            files, from_name=None, samples=pd.DataFrame({"path": files, "model": tissues})
        )
        return opened | atlases.writer(target, if_exists=if_exists)

    finish(job(files, ["lnug", "gut", "skin"]))
    list(job(files, ["lnug", "gut", "skin"], atlases.out / "all.zarr"))
    error = failure(job(files[:2], ["lung", "gut"]), beam_io.SchemaConflict)
    assert error.startswith(f"1 of 3 stores failed.\n{atlases.out}/lnug.zarr\n")
    assert f"{files[0]} (model='lung')" in error
    assert f"no sample of 1 store, which the job does not change: {atlases.out}/skin" in caplog.text
    shutil.rmtree(atlases.out / "lnug.zarr")
    assert sorted(finish(job(files[:2], ["lung", "gut"]))) == ["gut", "lung"]
