"""Files that look alike and are not: other meanings, other members, and the same steps again."""

import numpy as np
import pytest
import xarray as xr
import zarr

import beam_io
from beam_io import SchemaConflict
from tests.support import repositories, serial
from tests.support.climate import (
    assert_equal,
    assert_no_store,
    maps,
    save,
    save_all,
    save_raw,
    stored,
)


def labelled(folder, key, *values):
    datasets = [maps(3 * i) for i in range(len(values))]
    for dataset, value in zip(datasets, values, strict=True):
        dataset.tas.attrs = {} if value is None else {key: value}
    return save_all(datasets, folder)


@pytest.mark.parametrize(
    ("key", "one", "other", "accepted"),
    [
        ("units", "K", None, "K"),
        ("units", None, "K", None),
        ("units", "K", "degC", None),
        ("standard_name", "air_temperature", "surface_temperature", None),
        ("positive", "up", "down", None),
        ("cell_methods", "time: mean", "time: maximum", None),
        ("cell_methods", "area: mean time: maximum", "time: maximum area: mean", None),
        ("flag_meanings", "good bad", None, "good bad"),
        ("Units", "K", "degC", None),
        ("formula_terms", "a: x b: y", "a: y b: x", None),
    ],
)
def test_other_meanings_are_refused_unless_accepted(tmp_path, target, key, one, other, accepted):
    files, refusal = labelled(tmp_path, key, one, other), f"'tas' has {key} .*f1.nc"
    with pytest.raises(SchemaConflict, match=refusal):
        serial.netcdf(files, target)
    assert_no_store(target)
    serial.netcdf(files[:1], target)
    with pytest.raises(SchemaConflict, match=f"'tas' has {key} .*the store"):
        serial.netcdf(files, target, if_exists="append")
    serial.netcdf(files, target, if_exists="append", accept=["meanings"])
    assert_equal(stored(target), maps(0, 6))
    assert stored(target).tas.attrs.get(key) == accepted


def test_an_update_refuses_another_meaning(tmp_path, target):
    serial.netcdf(labelled(tmp_path, "cell_methods", "time: mean"), target, icechunk=True)
    files = labelled(tmp_path, "cell_methods", "time: minimum", "time: minimum")
    with pytest.raises(SchemaConflict, match="'tas' has cell_methods"):
        serial.netcdf(files, target, if_exists="update")
    assert repositories.dataset(target).tas.cell_methods == "time: mean"


@pytest.mark.parametrize(
    ("key", "one", "other", "kept"),
    [
        ("units", "1", None, "1"),
        ("positive", "up", "Up", "up"),
        ("standard_name", "air_temperature", "air_temperature ", "air_temperature"),
        ("cell_methods", "area: time: mean", "time:mean  area: mean", "area: time: mean"),
        ("cell_methods", "time: mean (interval: 1 h)", "time: mean time: mean", "time: mean"),
        ("standard_name", "air_temperature", "unknown", None),
        ("units_metadata", "temperature: on_scale", "temperature: unknown", None),
        ("cell_methods", "time: mean", None, None),
        ("long_name", "preliminary", "final", None),
    ],
)
@pytest.mark.parametrize("appended", [False, True])
def test_the_store_says_only_what_is_true_of_all_files(
    tmp_path, target, key, one, other, kept, appended
):
    files = labelled(tmp_path, key, one, other)
    if appended:
        serial.netcdf(files[:1], target)
    notes = " ".join(serial.netcdf(files, target, if_exists="append").notes)
    assert stored(target).tas.attrs.get(key) == kept
    assert (f"tas:{key}" in notes) == (kept is None)


@pytest.mark.parametrize(
    ("key", "one", "kept"),
    [
        ("units", "hPa", "mb"),
        ("units", "1", "(0 - 1)"),
        ("UNIT", "m/s", "m s-1"),
        ("standard_name", "air_pressure_at_sea_level", "air_pressure_at_mean_sea_level"),
        ("formula_terms", "a: x b: y", "b: y a: x"),
    ],
)
def test_two_spellings_of_one_meaning_are_joined(tmp_path, target, key, one, kept):
    serial.netcdf(labelled(tmp_path, key, kept, one), target)
    assert stored(target).tas.attrs[key] == kept


def test_a_mean_over_time_may_leave_its_mean_over_the_cell_unsaid(tmp_path, target):
    serial.netcdf(labelled(tmp_path, "cell_methods", "area: time: mean", "time: mean"), target)
    assert stored(target).tas.cell_methods == "time: mean"


def test_integers_with_other_slopes_are_refused_until_they_are_scaled(tmp_path, target):
    datasets = [maps(3 * i).astype("i2") for i in range(2)]
    for dataset, slope in zip(datasets, (0.5, 0.25), strict=True):
        dataset.tas.attrs["Slope"] = slope
    files = save_all(datasets, tmp_path)
    with pytest.raises(SchemaConflict, match=r"'tas' has Slope 0\.5 in"):
        serial.netcdf(files, target)
    serial.netcdf(files, target, lambda ds: ds.assign(tas=ds.tas * ds.tas.Slope))
    expected = np.concatenate([ds.tas.values * ds.tas.Slope for ds in datasets])
    np.testing.assert_array_equal(stored(target).tas, expected)


def test_a_packing_that_is_written_as_text_is_read_as_numbers(tmp_path, target):
    numbers = np.array([2, 4], "i2")
    packings = {"v": {"scale_factor": "0.5", "add_offset": "1"}, "w": {"scale_factor": "none"}}
    file = save_raw(tmp_path / "f.nc", {n: (("x",), numbers, a) for n, a in packings.items()})
    with pytest.raises(SchemaConflict, match=r"(?s)no number.*--drop-variables w"):
        serial.netcdf([file], target)
    serial.netcdf([file], target, drop_variables="w")
    assert stored(target).v.values.tolist() == [2, 3]


def at_heights(folder, **heights):
    coords = {name: {} if z is None else {"height": z} for name, z in heights.items()}
    return save_all([maps(names=[n]).assign_coords(own) for n, own in coords.items()], folder)


def test_a_height_is_not_given_to_a_variable_of_another_file(tmp_path, target):
    serial.netcdf(at_heights(tmp_path, tas=2.0, pr=None), target)
    group = zarr.open_group(target)
    assert [group[name].attrs.get("coordinates") for name in ("tas", "pr")] == ["height", None]


@pytest.mark.parametrize("overlap", ["error", "first"])
def test_variables_at_two_heights_do_not_share_one(tmp_path, target, overlap):
    files = at_heights(tmp_path, tas=2.0, uas=10.0)
    with pytest.raises(SchemaConflict, match=r"(?s)false of the other.*rename the coordinate"):
        serial.netcdf(files, target, overlap=overlap)
    serial.netcdf(files, target, lambda ds: ds.rename(height=f"z_{next(iter(ds))}"))
    store = stored(target)
    assert [store[store[n].encoding["coordinates"]].item() for n in ("tas", "uas")] == [2, 10]


def test_a_grid_needs_its_units_in_only_one_file(tmp_path, target):
    datasets = [maps(0), maps(3)]
    datasets[1].lat.attrs["units"] = "degrees_north"
    serial.netcdf(save_all(datasets, tmp_path), target)
    assert stored(target).lat.units == "degrees_north"


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_an_append_takes_away_global_attributes_that_it_makes_false(tmp_path, target):
    own = [{"end": str(i), "title": f"day {i}", "by": "us", "mended": str(i)} for i in range(2)]
    files = save_all([maps(3 * i).assign_attrs(own[i]) for i in range(2)], tmp_path)
    serial.netcdf(files[:1], target, attrs={"title": "all days"})
    zarr.open_group(target).attrs["mended"] = "by hand"
    zarr.consolidate_metadata(target)
    notes = serial.netcdf(files, target, if_exists="append").notes
    assert "Left out 1 global attribute on which files differ: end." in notes
    assert stored(target).attrs == {"title": "all days", "by": "us", "mended": "by hand"}


def ensemble(folder, *names):
    """The first half of the files is one period, and the second half the next."""
    periods = [3 * (2 * i // len(names)) for i in range(len(names))]
    return [save(maps(periods[i]) + 100 * i, folder / f"{n}.nc") for i, n in enumerate(names)]


BOTH = ["member", "time"]


@pytest.mark.parametrize(
    "names",
    [
        ("tas_r1_2000", "tas_r2_2000", "tas_r1_2001", "tas_r3_2001"),
        ("tas_r1_2000", "tas_r2_2000", "tas_r3_2001", "tas_r4_2001"),
        ("A_r1_2000", "B_r1_2000", "A_r1_2001", "B_r2_2001"),
        ("2000/r1", "2000/r2", "2001/r2", "2001/r3"),
        ("s196001_2000", "s196101_2000", "s196001_2001", "s196201_2001"),
        ("tas_r1_2000", "tas_r2_2001"),
    ],
)
def test_members_that_differ_between_periods_are_refused(tmp_path, target, names):
    files = ensemble(tmp_path, *names)
    with pytest.raises(SchemaConflict, match="do not seem to belong together"):
        serial.netcdf(files, target, concat_dim=BOTH)
    assert_no_store(target)


@pytest.mark.parametrize(
    "names",
    [
        ("hist_r9_2000", "hist_r10_2000", "ssp_r9_2001", "ssp_r10_2001"),
        ("r1_v20190101_2000", "r2_v20190305_2000", "r1_v20200101_2001", "r2_v20200101_2001"),
        ("01_01", "02_01", "01_02", "02_02"),
        ("m1_2000", "m2_2000", "m01_2001", "m02_2001"),
        ("r1_2000_9c3d1ab2", "r2_2000_f00d5e1c", "r1_2001_77e0a4bb", "r2_2001_0b1c2d3e"),
        ("f0", "f1", "f2", "f3"),
    ],
)
def test_members_whose_names_match_are_joined(tmp_path, target, names):
    serial.netcdf(ensemble(tmp_path, *names), target, concat_dim=BOTH)
    offsets = (stored(target).tas - maps(0, 6).tas).isel(time=[0, 3], lat=0, lon=0)
    assert offsets.values.tolist() == [[0, 200], [100, 300]]


def with_members_from_names(files, target, **options):
    named = [(str(file), serial.open_one(file, from_name="tas_{member}_{}.nc")) for file in files]
    serial.datasets(named, target, concat_dim=BOTH, missing="fill", **options)


def test_members_that_are_named_are_kept_apart(tmp_path, target):
    files = ensemble(tmp_path, "tas_r1_2000", "tas_r2_2000", "tas_r1_2001", "tas_r3_2001")
    with_members_from_names(files, target)
    offsets = (stored(target).tas - maps(0, 6).tas).isel(time=[0, 3], lat=0, lon=0)
    np.testing.assert_array_equal(offsets, [[0, 200], [100, np.nan], [np.nan, 300]])
    serial.netcdf(files, target, concat_dim=BOTH, accept="spliced-members", if_exists="replace")
    assert stored(target).sizes["member"] == 2


@pytest.mark.parametrize("dim", ["member", "time"])
def test_variables_in_their_own_files_are_paired_by_name(tmp_path, target, dim):
    def files(*labels):
        names = zip(("tas", "tas", "pr", "pr"), labels, strict=True)
        return [
            save(maps(names=[name]).drop_vars("time"), tmp_path / f"{name}_{label}.nc")
            for name, label in names
        ]

    with pytest.raises(SchemaConflict, match=r"pr_3\.nc and .*tas_2\.nc"):
        serial.netcdf(files(1, 2, 1, 3), target, concat_dim=dim)
    serial.netcdf(files(1, 2, 1, 2), target, concat_dim=dim)
    assert stored(target).pr.size == 2 * maps().tas.size


def test_two_runs_do_not_become_one_series(tmp_path, target):
    files = [
        save(maps(3 * i).assign_attrs(variant_label=f"r{i}"), tmp_path / f"tas_r{i}_{i}.nc")
        for i in range(2)
    ]
    with pytest.raises(SchemaConflict, match="variant_label is 'r0' in"):
        serial.netcdf(files, target)
    serial.netcdf(files[:1], target)
    with pytest.raises(SchemaConflict, match="'r0' in the store"):
        serial.netcdf(files, target, if_exists="append")
    with_members_from_names(files, target, if_exists="replace")
    assert stored(target).tas.notnull().all(["lat", "lon"]).sum("time").values.tolist() == [3, 3]


def after_rechunk(files, target, chunks, step, **options):
    pieces = serial.Pipeline().create(list(map(str, files))) | beam_io.OpenNetCDF()
    pieces |= beam_io.Rechunk(chunks)
    return serial.datasets([(key, step(piece)) for key, piece in pieces], target, **options)


def monthly(dataset):
    return dataset.resample(time="MS").mean()


@pytest.mark.parametrize(
    "step",
    [
        monthly,
        lambda ds: monthly(ds).rename_vars(time="valid_time").drop_indexes("valid_time"),
        lambda ds: ds.mean("time").assign_coords(time=monthly(ds).time[0].values),
    ],
    ids=["index", "auxiliary", "scalar"],
)
def test_steps_that_repeat_across_pieces_are_refused(tmp_path, target, step):
    files = save_all([maps(0, 31), maps(31, 29)], tmp_path)
    with pytest.raises(SchemaConflict, match=r"repeat in the piece at .* first 2000-01-01"):
        after_rechunk(files, target, {"time": 20}, step, accept="per-file-reduction")
    assert_no_store(target)
    after_rechunk(files, target, {"time": "MS"}, step)
    np.testing.assert_allclose(stored(target).tas, monthly(maps(0, 60)).tas)


def test_steps_that_repeat_within_a_piece_are_refused(tmp_path, target):
    def floored(dataset):
        return dataset.assign_coords(time=dataset.time.dt.floor("2D"))

    with pytest.raises(SchemaConflict, match="repeat within the piece at"):
        after_rechunk(save_all([maps(0, 6)], tmp_path), target, {"time": -1}, floored)


def test_times_that_differ_by_nanoseconds_do_not_repeat(target):
    dataset = xr.Dataset({"v": ("time", [1, 2, 3])}, {"time": np.arange(3).astype("M8[ns]")})
    serial.datasets([(0, dataset)], target)
    assert_equal(stored(target), dataset)
