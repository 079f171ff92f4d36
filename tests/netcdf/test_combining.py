"""Placing files, variables without the concat dimension, grids and attributes."""

import itertools
import json

import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

from beam_io import BeamIOError, SchemaConflict
from beam_io.netcdf.combine import draft
from tests.support import serial
from tests.support.climate import (
    assert_equal,
    assert_same_attrs,
    contents,
    joined,
    maps,
    read,
    save,
    save_all,
    series,
    stored,
)


@pytest.fixture
def convert(tmp_path, target):
    def run(datasets, **options):
        return " ".join(serial.netcdf(save_all(datasets, tmp_path), target, **options).notes)

    return run


@pytest.fixture
def refusal(convert, target):
    def run(datasets, **options):
        with pytest.raises(BeamIOError) as error:
            convert(datasets, **options)
        assert not target.parent.exists()
        return str(error.value)

    return run


def test_uneven_files_land_in_regular_chunks(tmp_path, target):
    files = [
        save(
            maps(start, steps),
            tmp_path / f"{start}.nc",
            tas={"chunksizes": (7, 2, 3), "zlib": True},
        )
        for start, steps in ((0, 365), (365, 366), (731, 365))
    ]
    serial.netcdf(files, target, chunks={"time": 200, "lon": 2, "lat": -1})
    group = zarr.open_consolidated(target)
    assert (group["tas"].chunks, group["time"].chunks, group["lon"].chunks) == (
        (200, 3, 2),
        (1096,),
        (4,),
    )
    assert_equal(stored(target), joined(files))


def test_a_size_in_bytes_keeps_maps_whole(convert, target):
    convert([maps(0, 100)], chunks="480 B", shards="2 kb")
    tas = zarr.open_group(target)["tas"]
    assert (tas.chunks, tas.shards) == ((10, 3, 4), (40, 3, 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chunks": {"tiem": 2}}, "Did you mean 'time'? The dimensions are: lat, lon, time."),
        ({"concat_dim": "Time"}, "Did you mean 'time'?"),
        ({"drop_variables": ["tsa"]}, "Did you mean 'tas'?"),
        ({"chunks": {"time": 10**8}}, "takes 4.5 GiB, and the codec's limit is 2.0 GiB"),
        ({"chunks": {"time": 10**7}, "max_memory": "1GiB"}, "max_memory is 1.0 GiB"),
        ({"chunks": {"time": 2}, "shards": {"time": 3}}, "Use a multiple, such as 4"),
    ],
)
def test_an_option_that_does_not_fit_is_refused(refusal, options, message):
    assert message in refusal([maps(0), maps(3)], **options)


def test_a_variable_that_is_equal_everywhere_is_written_once(convert, target):
    height = (("lat", "lon"), np.arange(12.0).reshape(3, 4))
    assert not convert([maps(3 * i).assign(height=height, level=2) for i in range(3)])
    assert_equal(stored(target), maps(0, 9).assign(height=height, level=2))


def test_a_variable_that_differs_gains_the_dimension(convert, target):
    notes = convert(
        [maps(0, 2).assign(bias=("lat", [1, 2, 3])), maps(2, 1).assign(bias=("lat", [1, 2, 4]))]
    )
    assert "'bias' differs between files, so it gains the dimension 'time'" in notes
    assert stored(target).bias.values.tolist() == [[1, 2, 3], [1, 2, 3], [1, 2, 4]]


def test_variables_in_their_own_files_merge_however_they_are_cut(convert, target):
    both = maps(0, 6, ("tas", "pr")).assign(day=("time", np.arange(6)))
    cuts = [("tas", 0, 2), ("pr", 0, 3), ("tas", 2, 6), ("pr", 3, 6)]
    height = maps().tas.isel(time=0, drop=True).rename("height").to_dataset()
    convert([*(both[[name, "day"]].isel(time=slice(a, b)) for name, a, b in cuts), height])
    assert_equal(stored(target), both.merge(height))


def test_merged_variables_must_agree_on_their_coordinates(refusal):
    message = refusal([maps(0, 3, ["tas"]), maps(1, 3, ["pr"])])
    assert "'tas' is absent from" in message
    assert "f1.nc, first at time 2000-01-04" in message


def test_merged_files_must_agree_on_what_they_share(refusal):
    datasets = [
        maps(0, 2, [name]).assign(day=("time", [0, i])) for i, name in enumerate(("tas", "pr"))
    ]
    assert "'day' has different values at the same place" in refusal(datasets)


@pytest.mark.parametrize("concat_dim", [None, "time"])
def test_a_scalar_time_per_file_is_stacked(convert, target, concat_dim):
    convert([maps().isel(time=i) for i in (2, 0, 1)], concat_dim=concat_dim)
    assert_equal(stored(target), maps())


def test_a_dimension_that_the_files_lack_stacks_them(convert, target):
    members = [maps() + i for i in range(11)]
    convert(members, concat_dim="member")
    assert_equal(stored(target), xr.concat(members, "member"))


def test_files_spread_over_member_and_period(convert, target):
    whole = xr.concat([maps(0, 6) + i for i in range(2)], "member").assign_coords(
        member=["r2", "r10"]
    )
    whole["seed"] = ("member", [7, 8])
    parts = [
        whole.isel(member=m, time=slice(*t))
        for m, t in [(1, (0, 2)), (0, (3, 6)), (1, (2, 6)), (0, (0, 3))]
    ]
    assert "'seed' differs between files, so it gains the dimension 'member'." in convert(
        parts, concat_dim=["member", "time"]
    )
    assert_equal(stored(target), whole)


def test_tiles_of_a_grid_join(convert, target):
    whole = maps(0, 4, ny=5).isel(lat=slice(None, None, -1))
    halves = slice(2, None), slice(0, 2)
    convert(
        [whole.isel(lat=a, time=b) for a, b in itertools.product(halves, halves)],
        concat_dim=["time", "lat"],
    )
    assert_equal(stored(target), whole)


def test_the_unlimited_dimension_is_the_default(tmp_path, target):
    files = [
        save(xr.Dataset({"v": (("n", "x"), [[i, i]])}), tmp_path / f"f{i}.nc", unlimited=["n"])
        for i in (10, 9)
    ]
    serial.netcdf(files, target)
    assert stored(target).v.values.tolist() == [[9, 9], [10, 10]]


def test_an_ambiguous_dimension_lists_the_candidates(refusal):
    datasets = [maps(3 * i).assign_coords(valid=maps().time.values) for i in range(2)]
    assert "any of: time, valid" in refusal(datasets)
    assert "one of theirs (lat, lon)" in refusal([maps().isel(time=i, drop=True) for i in range(2)])


def test_the_coordinate_orders_files_whatever_their_names(convert, target):
    convert([maps(6), maps(0), maps(3)])
    assert_equal(stored(target), maps(0, 9))


def test_a_falling_coordinate_keeps_its_direction(convert, target):
    whole = maps(ny=4).isel(lat=slice(None, None, -1))
    convert([whole.isel(lat=[2, 3]), whole.isel(lat=[0, 1])], concat_dim="lat")
    assert_equal(stored(target), whole)


def test_steps_that_repeat_within_a_file_are_kept_only_if_accepted(refusal, convert, target):
    datasets = [maps(3).isel(time=[0, 0, 2, 1]), maps(0)]
    assert "'time' repeat within" in (message := refusal(datasets))
    assert "f0.nc (2000-01-04)" in message
    convert(datasets, accept=["repeated-steps"])
    assert_equal(stored(target), xr.concat(datasets[::-1], "time"))


def test_keys_fix_the_order_where_no_coordinate_does(tmp_path, target):
    files = save_all([maps(3 * i).drop_vars("time") for i in range(3)], tmp_path)
    serial.netcdf(list(zip((2, 0, 1), files, strict=True)), target)
    assert_equal(stored(target), joined([files[1], files[2], files[0]]))


def test_keys_that_contradict_the_coordinate_are_refused(tmp_path, target):
    with pytest.raises(
        SchemaConflict, match=r"f1.nc \(key 0, from 2000-01-04\) comes before .*f0.nc"
    ):
        serial.netcdf(list(zip((1, 0, 2), series(tmp_path), strict=True)), target)


@pytest.mark.parametrize("overlap", ["first", "last"])
def test_overlapping_steps_need_a_choice(refusal, convert, target, overlap):
    datasets = [maps(0, 4), maps(2, 4) + 100, maps(3, 1) + 200]
    assert "f1.nc (2000-01-03 to 2000-01-04)" in refusal(datasets)
    assert "Left out 3 overlapping steps" in convert(datasets, overlap=overlap)
    assert_equal(
        stored(target),
        xr.concat(datasets, "time").drop_duplicates("time", keep=overlap).sortby("time"),
    )


@pytest.mark.parametrize("drop", [None, "time"])
def test_a_file_listed_twice_is_an_overlap(tmp_path, target, drop):
    files = series(tmp_path)
    with pytest.raises(SchemaConflict, match=r"f1\.nc is listed twice"):
        serial.netcdf([*files, files[1]], target, drop_variables=drop)
    serial.netcdf([*files, files[1]], target, drop_variables=drop, overlap="first")
    assert_equal(stored(target), joined(files, drop_variables=drop))


@pytest.mark.parametrize("freq", ["6h", "D", "MS", "YS"])
def test_a_gap_names_both_neighbours(refusal, convert, freq):
    apart = [maps(0, 5, freq=freq), maps(6, 5, freq=freq)]
    assert "f0.nc) and" in refusal(apart, gaps="error")
    assert "Warning: 'time' has 1 gap" in (notes := convert(apart))
    assert "f1.nc)" in notes
    assert not convert(
        [maps(0, 5, freq=freq), maps(5, 9, freq=freq)], gaps="error", if_exists="replace"
    )


@pytest.mark.parametrize("dtype", ["f4", "i2"])
def test_a_variable_that_one_file_lacks_is_refused_or_filled(refusal, convert, target, dtype):
    datasets = [maps(3 * i, 3, ("tas", "pr")).astype(dtype) for i in range(3)]
    datasets[1] = datasets[1].drop_vars("pr")
    assert "'pr' is absent from" in (message := refusal(datasets))
    assert "f1.nc" in message
    assert "filled" in convert(datasets, missing="fill")
    np.testing.assert_array_equal(stored(target).pr, xr.concat(datasets, "time").pr)


def test_a_grid_that_differs_by_rounding_is_accepted(convert, target):
    def on_grid(dataset, dtype):
        lat = (np.arange(3) / 7 + 40).astype(dtype)
        return dataset.assign_coords(
            lat=lat, glat=(("lat", "lon"), np.outer(lat, np.ones(4)), {"units": "degrees_north"})
        )

    notes = convert([on_grid(maps(0), "f4"), on_grid(maps(3), "f8")])
    assert "'lat' differs between files by rounding only" in notes
    assert "'glat' differs between files by rounding only" in notes
    np.testing.assert_array_equal(stored(target).lat, np.arange(3) / 7 + 40)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ds: ds.isel(lat=slice(None, None, -1)), "'lat' is flipped in"),
        (lambda ds: ds.assign_coords(lon=ds.lon + 0.01), "'lon' has other values in"),
        (lambda ds: ds.isel(lon=slice(1, None)), "'lon' has the size 4 in"),
        (lambda ds: ds.assign(tas=ds.tas.assign_attrs(units="degC")), "'tas' has units 'K' in"),
        (lambda ds: ds.assign(tas=ds.tas.isel(lon=0, drop=True)), "'tas' has the dimensions"),
        (lambda ds: ds.assign(tas=ds.tas.astype(str)), "'tas' holds number in"),
    ],
)
def test_a_conflict_names_every_offending_file(refusal, change, message):
    text = refusal([change(maps(3 * i)) if i in (1, 3) else maps(3 * i) for i in range(5)])
    assert message in text
    assert "f1.nc" in text
    assert "f3.nc" in text


@pytest.mark.parametrize(
    "units", [("K", "kelvin"), ("m s**-1", "m/s"), ("deg C", "degC"), ("psu", "PSU")]
)
def test_spellings_of_one_unit_are_no_conflict(convert, target, units):
    convert(
        [
            maps(3 * i).assign(tas=lambda ds, u=u: ds.tas.assign_attrs(units=u))
            for i, u in enumerate(units)
        ]
    )
    assert stored(target).tas.units == units[0]


def test_dimensions_in_another_order_are_transposed(convert, target):
    notes = convert([maps(0, 3, nx=3), maps(3, 3, nx=3).transpose("lon", "time", "lat")])
    assert "'tas' is transposed to (time, lat, lon)" in notes
    assert_equal(stored(target), maps(0, 6, nx=3))


@pytest.mark.parametrize("zarr_format", [3, 2])
def test_attributes_that_agree_are_kept_in_any_file_order(tmp_path, zarr_format):
    shared = {"range": np.float32([1.5, 2]), "none": np.nan, "words": ["a", "b"], "one": 1}
    files = save_all(
        [maps(3 * i).assign_attrs(shared, made=f"day {i}") for i in range(3)], tmp_path
    )
    for file in files:
        with netCDF4.Dataset(file, "a") as dataset:
            dataset.setncattr("unit", "°C".encode("latin-1"))
    stores = []
    for i, order in enumerate(itertools.permutations(files)):
        result = serial.netcdf(
            order, store := tmp_path / f"{i}.zarr", zarr_format=zarr_format, attrs={"by": "us"}
        )
        assert result.notes == ("Left out 1 global attribute on which files differ: made.",)
        stores.append(contents(store))
    assert all(other == stores[0] for other in stores)
    assert_same_attrs(stored(store).attrs, shared | {"unit": read(files[0]).unit, "by": "us"})


@pytest.mark.parametrize("zarr_format", [3, 2])
def test_groups_are_kept_and_concatenated(tmp_path, target, zarr_format):
    def tree(day):
        hourly = maps(24 * day, 24, ["pr"], ny=2, freq="h").assign_attrs(step="hour")
        return {"/": maps(day, 1), "/fast/rain": hourly, "/empty": xr.Dataset(attrs={"n": 1})}

    files = [tmp_path / f"{name}.nc" for name in "ba"]
    for day, file in enumerate(files):
        for group, dataset in tree(day).items():
            dataset.to_netcdf(file, group=group, mode="a" if file.exists() else "w")
    serial.netcdf(files, target, zarr_format=zarr_format, chunks={"time": 10})
    assert_equal(stored(target), maps(0, 2))
    assert_equal(stored(target, group="fast/rain"), maps(0, 48, ["pr"], ny=2, freq="h"))
    assert stored(target, group="fast/rain").attrs == {"step": "hour"}
    assert stored(target, group="empty").attrs == {"n": 1}


@pytest.mark.parametrize(
    "datasets",
    [[maps(0, 0)], [maps(0), maps(3, 0), maps(3)], [maps(nx=0)]],
    ids=["alone", "among", "lon"],
)
def test_a_dimension_of_length_zero_converts(tmp_path, target, datasets):
    serial.netcdf(files := save_all(datasets, tmp_path), target)
    assert_equal(stored(target), joined(files))


def test_a_single_file_without_time_converts(tmp_path, target):
    dataset = xr.Dataset({"cov": (("x", "y"), np.eye(3)), "n": 3})
    serial.netcdf([file := save(dataset, tmp_path / "a.nc")], target)
    assert_equal(stored(target), read(file))


@pytest.mark.parametrize(
    "name", ["../../escape", "/absolute", "..", "zarr.json", ".zattrs", "a\\b", "x" * 300]
)
def test_no_name_leads_outside_the_target(tmp_path, target, name):
    result = serial.datasets([(0, maps().rename(tas=name))], target)
    (new,) = stored(target).data_vars
    assert f"is stored as {new!r}" in " ".join(result.notes)
    np.testing.assert_array_equal(stored(target)[new], maps().tas)
    assert {path for path in tmp_path.rglob("*") if target not in path.parents} == {
        target,
        target.parent,
    }


def test_members_that_only_names_place_need_whole_periods(refusal, convert, target):
    parts = [(maps(3 * t) + m).assign_coords(realization=m) for m in range(2) for t in range(2)]
    message = refusal([parts[0], *parts[2:]], concat_dim=["member", "time"], missing="fill")
    assert "Nothing says where along 'member'" in message
    convert(parts, concat_dim=["member", "time"])
    members = [(maps(0, 6) + m).assign_coords(realization=m) for m in range(2)]
    assert_equal(stored(target), xr.concat(members, "member", coords="different", compat="equals"))


@pytest.mark.parametrize(
    ("shared", "key", "values"),
    [
        ({}, "flag_meanings", ["good bad", "bad good"]),
        (
            {"grid_mapping_name": "transverse_mercator"},
            "longitude_of_central_meridian",
            [9.0, 15.0],
        ),
        ({}, "units", ["kg kg-1", "mol mol-1"]),
        ({}, "units", ["MgC/ha", "mgC/ha"]),
    ],
)
def test_attributes_that_change_the_meaning_are_conflicts(refusal, shared, key, values):
    datasets = [
        maps(3 * i).assign(v=((), 0, shared | {key: value})) for i, value in enumerate(values)
    ]
    assert f"'v' has {key}" in refusal(datasets)


def test_a_fine_grid_that_is_shifted_by_whole_cells_is_not_rounding(refusal):
    y = 5e6 + np.arange(12.0).reshape(3, 4)
    datasets = [maps(3 * i).assign_coords(y=(("lat", "lon"), y + 4 * i)) for i in range(2)]
    assert "'y' has other values" in refusal(datasets)


def test_a_selection_may_leave_a_file_of_any_calendar_empty(tmp_path, target):
    files = save_all([maps(3 * i).convert_calendar("noleap") for i in range(2)], tmp_path)
    serial.netcdf(files, target, lambda ds: ds.sel(time=slice("2000-01-04", None)))
    assert_equal(stored(target), read(files[1]))


def test_pandas_types_become_plain_values_or_are_refused_by_name(target):
    with pytest.raises(SchemaConflict, match="'lat_bins' in key 0 holds"):
        serial.datasets([(0, maps().groupby_bins("lat", [-90, 0, 90]).mean())], target)
    labels = pd.Categorical(["", "NA", None])
    serial.datasets([(0, maps().assign(kind=("time", labels)))], target)
    assert stored(target).kind.fillna("none").values.tolist() == ["", "NA", "none"]


def _extents(target):
    (manifest,) = target.glob("*/beam_io_manifest.json")
    extents = (source["extent"] for source in json.loads(manifest.read_text())["sources"])
    return [
        (e["dim"], e["first"], e["last"], e["steps"], e.get("calendar"), "by_position" in e)
        for e in extents
    ]


def test_the_manifest_gives_each_files_own_extent_though_files_overlap(convert, target):
    convert([maps(0, 4), maps(2, 3)], overlap="last")
    days = maps(0, 5).time.values.astype("M8[us]").astype(int).tolist()
    assert _extents(target) == [
        ("time", days[0], days[3], 4, "proleptic_gregorian", False),
        ("time", days[2], days[4], 3, "proleptic_gregorian", False),
    ]


def test_without_a_coordinate_extents_are_positions_in_the_store(tmp_path, target):
    files = save_all([maps(0, n).drop_vars("time") for n in (4, 3)], tmp_path)
    serial.netcdf(files[:1], target, concat_dim="time")
    serial.netcdf(files, target, if_exists="append")
    assert _extents(target) == [("time", 0, 3, 4, None, True), ("time", 4, 6, 3, None, True)]


def test_a_rule_in_the_list_holds_for_new_stores_and_for_appends(tmp_path, target, monkeypatch):
    def check_one_source(datasets, findings):
        held = datasets.variables["tas"]
        if len({variant.attr("source") for variant in held.variants}) > 1:
            findings.conflict(f"It is {held.compare_attr(datasets.files, 'source')}.", "Choose.")

    monkeypatch.setattr(draft, "RULES", (*draft.RULES, check_one_source))
    parts = [maps(0), maps(3)]
    parts[0].tas.attrs["source"], parts[1].tas.attrs["source"] = "gauge", "radar"
    files = save_all(parts, tmp_path)
    with pytest.raises(SchemaConflict, match=r"'gauge' in \S*f0.nc.*'radar' in \S*f1.nc"):
        serial.netcdf(files, target)
    serial.netcdf(files[:1], target)
    with pytest.raises(SchemaConflict, match=r"'gauge' in the store.*'radar' in \S*f1.nc"):
        serial.netcdf(files[1:], target, if_exists="append")
