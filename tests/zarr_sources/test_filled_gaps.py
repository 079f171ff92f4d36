"""The steps that only fill the gaps of one of our stores are not steps of it as a source."""

import pytest
from xarray.testing import assert_allclose, assert_equal

import beam_io
from tests.support import climate, repositories, serial, slow
from tests.support.climate import maps, stored

REAL = [*range(40), *range(45, 60)]


def with_a_gap(folder, **options):
    parts = [("early", maps(0, 40)), ("later", maps(45, 15))]
    assert serial.datasets(parts, folder / "in", gaps="fill", **options).filled
    return folder / "in"


@pytest.mark.parametrize("icechunk", [False, slow(True)])
def test_a_month_with_filled_steps_is_not_whole(tmp_path, target, icechunk):
    source = str(with_a_gap(tmp_path, icechunk=icechunk))
    opened = serial.Pipeline().create([source]) | beam_io.OpenNetCDF()
    list(opened | beam_io.Reduce("MS", "sum", "drop") | beam_io.WriteToZarr(target))
    assert_allclose(stored(target).tas, maps(0, 31).tas.resample(time="MS").sum())


@pytest.mark.slow
def test_a_copy_has_filled_steps_only_if_it_fills_them_itself(tmp_path, target):
    source = with_a_gap(tmp_path)
    assert "Left out 5 steps along 'time'" in "".join(serial.netcdf([source], target).notes)
    assert_equal(stored(target), maps(0, 60).isel(time=REAL))
    assert serial.netcdf([source], target, gaps="fill", if_exists="replace").filled[0].steps == 5
    assert_equal(stored(target), stored(source))


@pytest.mark.slow
@pytest.mark.parametrize("listed", ["at once", "later", "again"])
def test_a_late_file_takes_the_place_of_filled_steps(tmp_path, target, listed):
    source, late = with_a_gap(tmp_path), climate.save(maps(40, 5), tmp_path / "late.nc")
    jobs = {"at once": [], "later": [[source], [late]], "again": [[source]]}[listed]
    for sources in [*jobs, [source, late]]:
        serial.netcdf(sources, target, icechunk=True, if_exists="update")
    assert_equal(repositories.dataset(target), maps(0, 60))


@pytest.mark.slow
def test_a_file_that_reaches_beyond_the_gap_still_overlaps(tmp_path, target):
    sources = [with_a_gap(tmp_path), climate.save(maps(40, 6), tmp_path / "late.nc")]
    with pytest.raises(beam_io.SchemaConflict, match="Files overlap"):
        serial.netcdf(sources, target)


@pytest.mark.slow
@pytest.mark.parametrize(("group", "steps"), [("a", 55), ("b", 60)])
def test_a_group_loses_only_its_own_filled_steps(tmp_path, target, group, steps):
    for name, start, spans in (("0.nc", 0, (40, 45)), ("1.nc", 45, (15, 15))):
        for own, length, mode in zip("ab", spans, "wa", strict=True):
            maps(start, length).to_netcdf(tmp_path / name, mode, group=own)
    serial.netcdf(sorted(tmp_path.glob("*.nc")), source := tmp_path / "in", gaps="fill")
    serial.netcdf([source], target, open_kwargs={"group": group})
    assert stored(target).tas.count() == stored(target).tas.size == steps * 12
