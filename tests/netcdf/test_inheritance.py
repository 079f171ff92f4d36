"""After a user's step, the store keeps those of a file's attributes and bounds that are true."""

import pickle

import apache_beam as beam
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import beam_io
from beam_io import SchemaConflict
from beam_io.netcdf.compute.label_ranges import Labels
from beam_io.netcdf.compute.selecting import Selection
from beam_io.netcdf.inheritance.value_sample import ValueSample
from beam_io.netcdf.xarray_internals import share_data
from beam_io.transforms.steps import Step
from tests.support import climate, serial, slow
from tests.support.climate import stored
from tests.support.runners import pipeline

QUANTITY = {"units": "K", "standard_name": "air_temperature", "long_name": "Air temperature"}
DETAILS = {"cell_methods": "time: point", "comment": "at 2 m"}
RANGES = {"valid_range": np.array([200, 310], "f4"), "actual_range": np.array([270, 300], "f4")}
ALL = QUANTITY | DETAILS | RANGES
WAYS = ["apply", "map", slow("apply in memory"), slow("map in memory")]


def cf(start="2001-01-01", days=4):
    time = pd.date_range(start, periods=days + 1)
    lat, lon = np.arange(6) * 10.0 + 5, np.arange(4) * 90.0 + 45
    tas = 270 + 30 * np.random.default_rng(days).random((days, 6, 4), "f4")
    return xr.Dataset(
        {
            "tas": (("time", "lat", "lon"), tas, ALL | {"grid_mapping": "crs"}),
            "crs": ((), 0, {"grid_mapping_name": "latitude_longitude"}),
            "lat_bnds": (("lat", "nv"), np.c_[lat - 5, lat + 5]),
            "lon_bnds": (("lon", "nv"), np.c_[lon - 45, lon + 45]),
            "time_bnds": (("time", "nv"), np.c_[time[:-1], time[1:]]),
        },
        {
            "time": ("time", time[:-1] + pd.Timedelta("12h"), {"bounds": "time_bnds"}),
            "lat": ("lat", lat, {"bounds": "lat_bnds", "units": "degrees_north"}),
            "lon": ("lon", lon, {"bounds": "lon_bnds", "units": "degrees_east"}),
        },
    )


def convert(files, target, *steps, way="apply", **options):
    """A "map" is a step of plain Beam, with no pickle between it and its neighbours."""
    kind, _, memory = way.partition(" in ")
    elements = serial.Pipeline().create(list(map(str, files)))
    elements |= beam_io.OpenNetCDF(memory or "staged", **serial.take(options, serial.OPENER))
    for step in steps:
        if isinstance(step, beam.PTransform):
            elements |= step
        elif kind == "apply":
            elements |= beam_io.Apply(step)
        else:
            elements = elements.pipeline.create([(key, step(ds)) for key, ds in elements])
    return " ".join(serial.Run(elements, beam_io.WriteToZarr(target, **options)).finish().notes)


@pytest.fixture
def file(tmp_path):
    return climate.save(cf(), tmp_path / "in/a.nc")


def on_tas(change):
    return lambda ds: ds.assign(tas=change(ds.tas))


def in_place(ds):
    ds = ds.isel(lat=slice(2, 4))
    ds["tas"] *= 1.001
    return ds


CHANGES = {
    "celsius": (on_tas(lambda tas: tas - 273.15), {}),
    "warmer": (on_tas(lambda tas: tas + 25), {}),
    "in place": (in_place, {}),
    "copied over": (on_tas(lambda tas: tas.copy(data=tas.values * 2)), {}),
    "compared": (on_tas(lambda tas: tas > 280), {}),
    "summed": (on_tas(lambda tas: tas.sum("lon")), {}),
    "on dask": (on_tas(lambda tas: tas.chunk(time=2) - 1), {}),
    "loaded": (lambda ds: ds.load(), ALL),
    "reordered": (lambda ds: ds.load().sortby("lat", ascending=False), ALL),
    "cut": (lambda ds: ds.load().isel(lat=[1, 2]), ALL.keys() - {"actual_range"}),
    "masked": (on_tas(lambda tas: tas.where(tas.lat > 20)), QUANTITY | DETAILS),
    "widened": (on_tas(lambda tas: tas.astype("f8")), QUANTITY | DETAILS),
    "highest": (on_tas(lambda tas: tas.max("lon")), QUANTITY),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", CHANGES)
def test_an_inherited_attribute_stays_only_where_it_holds(file, target, name, way):
    step, kept = CHANGES[name]
    notes, tas = convert([file], target, step, way=way), stored(target).tas
    np.testing.assert_allclose(tas, step(climate.read(file)).tas, rtol=1e-6)
    climate.assert_same_attrs(tas.attrs, {key: ALL[key] for key in kept} | {"grid_mapping": "crs"})
    assert all(key in notes for key in ALL.keys() - kept)


@pytest.mark.parametrize("way", ["apply", "apply in memory"])
@pytest.mark.parametrize(("methods", "holds"), [("area: time: mean", True), ("time: point", False)])
def test_a_mean_is_of_the_same_quantity(tmp_path, target, way, methods, holds):
    (dataset := cf()).tas.attrs["cell_methods"] = methods
    convert([climate.save(dataset, tmp_path / "a.nc")], target, lambda d: d.mean("lon"), way=way)
    more = {"grid_mapping": "crs"} | ({"cell_methods": methods} if holds else {})
    assert stored(target).tas.attrs == QUANTITY | more


def sets_them(ds):
    return ds.assign(tas=(ds.tas + 1).assign_attrs(units="K", valid_range=np.float32([200, 310])))


@pytest.mark.parametrize(
    "step", [beam_io.Apply(sets_them), beam.MapTuple(lambda k, d: (k, sets_them(d)))]
)
def test_what_a_step_sets_stays_even_if_it_equals_the_old_value(file, target, step):
    with pipeline() as p:
        _ = p | beam.Create([file]) | beam_io.OpenNetCDF() | step | beam_io.WriteToZarr(target)
    assert stored(target).tas.attrs == {
        "units": "K",
        "valid_range": [200, 310],
        "grid_mapping": "crs",
    }


@pytest.mark.parametrize("way", WAYS)
def test_a_step_may_set_an_attribute_to_the_one_that_it_reads(file, target, way):
    def warmer(tas):
        return (tas + 1).assign_attrs(
            long_name=tas.long_name, valid_range=tas.attrs.get("valid_range")
        )

    convert([file], target, on_tas(warmer), way=way)
    assert stored(target).tas.attrs.keys() == {"long_name", "valid_range", "grid_mapping"}


def test_units_of_one_character_can_be_set_again(file, target):
    convert([file], target, on_tas(lambda tas: (tas + 1).assign_attrs(units=tas.units)))
    assert stored(target).tas.attrs == {"units": "K", "grid_mapping": "crs"}


def test_a_later_step_inherits_what_an_earlier_one_set(file, tmp_path):
    celsius = on_tas(lambda tas: (tas - 273.15).assign_attrs(units="degC"))
    for name, (then, units) in {
        "cut": (CHANGES["cut"][0], "degC"),
        "twice": (lambda d: d * 2, None),
    }.items():
        convert([file], tmp_path / name, celsius, then)
        assert stored(tmp_path / name).tas.attrs.get("units") == units
        assert "standard_name" not in stored(tmp_path / name).tas.attrs


def test_a_step_that_leaves_one_file_as_it_was_still_changes_the_units(tmp_path, target):
    dry = cf("2001-01-05")
    dry["tas"][:] = 0
    convert(climate.save_all([cf(), dry], tmp_path), target, in_place, way="map")
    assert "units" not in stored(target).tas.attrs


def test_arithmetic_does_not_hide_that_units_differ(tmp_path, target):
    (other := cf("2001-01-05")).tas.attrs["units"] = "degC"
    files = climate.save_all([cf(), other], tmp_path)
    with pytest.raises(SchemaConflict, match=r"'K' in .*f0.nc but 'degC' in .*f1.nc"):
        convert(files, target, lambda ds: ds * 2)
    to_kelvin = on_tas(lambda t: (t + 273.15 * (t.units != "K")).assign_attrs(units="K"))
    convert(files, target, to_kelvin)
    assert stored(target).tas.units == "K"


@pytest.mark.parametrize("way", ["apply", "map"])
def test_arithmetic_does_not_hide_from_an_append_that_units_differ(tmp_path, target, way):
    def shifted(ds):
        return ds.assign(tas=ds.tas - 273.15)

    celsius = cf("2001-01-05")
    celsius.tas.attrs["units"] = "degC"
    first, wrong, right = climate.save_all([cf(), celsius, cf("2001-01-05")], tmp_path)
    convert([first], target, shifted, way=way)
    with pytest.raises(SchemaConflict, match="had units 'K' in the store but 'degC'"):
        convert([wrong], target, shifted, way=way, if_exists="append")
    convert([right], target, shifted, way=way, if_exists="append")
    np.testing.assert_allclose(stored(target).tas, climate.joined([first, right]).tas - 273.15)


def test_an_opened_dataset_is_plain_to_other_libraries(file, tmp_path):
    opened = pickle.loads(pickle.dumps(serial.open_one(str(file))))
    for engine in ("netcdf4", "h5netcdf"):
        opened.to_netcdf(tmp_path / engine, engine=engine)
        xr.testing.assert_identical(climate.read(tmp_path / engine), climate.read(file))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("step", [lambda ds: ds - 273.15, lambda ds: ds * 1.001])
def test_arithmetic_leaves_bounds_and_grid_mappings_alone(tmp_path, target, step, way):
    # Outside Apply, xarray itself refuses to subtract a number from dates.
    source = cf() if "apply" in way else cf().drop_vars("time_bnds")
    convert([climate.save(source, tmp_path / "a.nc")], target, step, way=way)
    store = stored(target)
    xr.testing.assert_equal(store.drop_vars("tas"), source.drop_vars("tas"))
    assert (store.crs.attrs, store.lat.attrs) == (source.crs.attrs, source.lat.attrs)


@pytest.mark.parametrize("way", WAYS)
def test_bounds_that_a_step_corrects_stay(file, target, way):
    edges = np.c_[cf().lat - 4, cf().lat + 5].clip(0, 58)
    convert([file], target, lambda ds: ds.assign(lat_bnds=(("lat", "nv"), edges)), way=way)
    np.testing.assert_array_equal(stored(target).lat_bnds, edges)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("step", "dim"),
    [
        (lambda ds: ds.coarsen(lat=2).mean(), "lat"),
        (lambda ds: ds.coarsen(lat=3).mean(), "lat"),
        (lambda ds: ds.assign_coords(lon=ds.lon + 70), "lon"),
    ],
)
def test_bounds_that_no_longer_fit_are_left_out(file, target, step, dim, way):
    notes, store = convert([file], target, step, way=way), stored(target)
    assert f"{dim}_bnds" in notes
    assert f"{dim}_bnds" not in store
    assert store[dim].attrs == {"units": cf()[dim].units}


@pytest.mark.parametrize("way", WAYS)
def test_bounds_follow_longitudes_that_a_step_has_wrapped(file, target, way):
    def wrapped(ds):
        return ds.assign_coords(lon=(ds.lon + 180) % 360 - 180).sortby("lon")

    convert([file], target, wrapped, way=way)
    store = stored(target)
    np.testing.assert_array_equal(store.lon_bnds, [[-180, -90], [-90, 0], [0, 90], [90, 180]])
    assert store.lon.attrs == cf().lon.attrs


@pytest.mark.parametrize("way", WAYS)
def test_a_mean_over_a_dimension_takes_its_bounds_along(file, target, way):
    convert([file], target, lambda ds: ds.mean("lon"), way=way)
    assert set(stored(target).variables) == set(cf().variables) - {"lon", "lon_bnds"}


@pytest.mark.parametrize("way", ["apply", slow("apply in memory")])
@pytest.mark.parametrize(
    "step",
    [
        lambda ds: ds[list(ds.data_vars)].isel(lat=[1, 2]),
        lambda ds: ds.map(lambda v: v * 2 if v.ndim == 3 else v),
        lambda ds: ds.reset_coords(drop=True),
        lambda ds: ds.drop_vars("lat_bnds"),
    ],
)
def test_apply_keeps_the_bounds_that_xarray_keeps(file, target, step, way):
    convert([file], target, step, way=way)
    xr.testing.assert_equal(stored(target), step(climate.read(file)))
    assert (stored(target).time.bounds, stored(target).tas.grid_mapping) == ("time_bnds", "crs")


@pytest.mark.parametrize("way", WAYS)
def test_a_grid_may_be_stacked_into_points(file, target, way):
    def stacked(ds):
        return ds[["tas"]].stack(point=["lat", "lon"]).reset_index("point")

    convert([file], target, stacked, way=way)
    np.testing.assert_array_equal(stored(target).tas, stacked(cf()).tas)
    assert stored(target).tas.units == "K"


def with_data_of(array, other):
    share_data((array := array.copy()).variable, other.variable)
    return array


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("change", "holds"),
    [
        (lambda ds: 100 - ds.land, False),
        (lambda ds: (100 - ds.land).isel(lat=1), False),
        (lambda ds: with_data_of(ds.land, ds.ice), False),
        (lambda ds: ds.land.where(ds.lat > 20), True),
    ],
)
def test_a_mask_that_is_inverted_or_replaced_means_another_thing(
    tmp_path, target, change, holds, way
):
    land = xr.Variable(("lat", "lon"), np.eye(6, 4) * 100, {"standard_name": "land_area_fraction"})
    source = cf().assign(land=land, ice=(land.dims, np.full((6, 4), 0.5)))
    file = climate.save(source, tmp_path / "a.nc")
    convert([file], target, lambda ds: change(ds).to_dataset(name="result"), way=way)
    assert stored(target).result.attrs == (land.attrs if holds else {})


def test_a_coordinate_in_another_unit_loses_its_own(file, target):
    convert([file], target, lambda ds: ds.assign_coords(lat=np.deg2rad(ds.lat)))
    assert stored(target).lat.attrs == {}


def selecting(variables=(), rename=(), **labels):
    chosen = tuple((dim, Labels.of(text)) for dim, text in labels.items())
    return "Select" >> Step(Selection(variables, chosen, tuple(dict(rename).items())))


def utm(folder, northwards=False):
    x, y = 500015 + 30.0 * np.arange(10), 3999985 - 30.0 * np.arange(10)
    mapping = {
        "grid_mapping_name": "transverse_mercator",
        "GeoTransform": "500000 30 0 4000000 0 -30",
    }
    dataset = xr.Dataset(
        {"v": (("y", "x"), np.ones((10, 10)), {"grid_mapping": "crs"}), "crs": ((), 0, mapping)},
        {"x": x, "y": y[:: -1 if northwards else 1]},
        {"geospatial_lat_max": 36.1, "time_coverage_end": "2001"},
    )
    return climate.save(dataset, folder / "utm.nc")


@pytest.mark.parametrize(
    ("step", "northwards", "expected"),
    [
        (selecting(x="500120:500240", y="3999760:3999880"), False, "500120 30 0 3999880 0 -30"),
        (selecting(x="500120:500240", y="3999760:3999880"), True, "500120 30 0 3999880 0 -30"),
        (lambda ds: ds.isel(x=slice(2, 9)).rename(x="east"), False, "500060 30 0 4000000 0 -30"),
        (lambda ds: ds.coarsen(x=2, y=5).mean(), False, "500000 60 0 4000000 0 -150"),
        (lambda ds: ds.sortby("y"), False, "500000 30 0 3999700 0 30"),
        (lambda ds: ds.isel(x=[0, 1, 5]), False, None),
    ],
)
def test_a_geotransform_follows_its_grid(tmp_path, target, step, northwards, expected):
    notes, store = convert([utm(tmp_path, northwards)], target, step), stored(target)
    assert store.crs.attrs.get("GeoTransform") == expected
    whole = store.sizes == {"x": 10, "y": 10}
    assert store.attrs == {"time_coverage_end": "2001"} | (
        {"geospatial_lat_max": 36.1} if whole else {}
    )
    assert ("geospatial_lat_max" in notes) != whole


EXTENTS = {
    "geospatial_lat_max": 55,
    "geospatial_lon_max": 315,
    "nominal_resolution": "1000 km",
    "time_coverage_end": "2001-01-04",
    "frequency": "day",
}


@pytest.mark.parametrize(
    ("step", "gone"),
    [
        (selecting(time="2001-01-01:2001-01-03"), {"time_coverage_end"}),
        (selecting(lat="10:40"), {"geospatial_lat_max"}),
        (selecting(lon="-100:100"), {"geospatial_lon_max"}),
        (lambda ds: ds.sortby("lat", ascending=False), set()),
        (lambda ds: ds.isel(time=[0, 2]), {"time_coverage_end", "frequency"}),
        (lambda ds: ds.isel(time=[0]), {"time_coverage_end", "frequency"}),
        (lambda ds: ds.coarsen(lat=2).mean(), {"geospatial_lat_max", "nominal_resolution"}),
    ],
)
def test_only_the_extents_that_a_step_changes_are_left_out(tmp_path, target, step, gone):
    convert([climate.save(cf().assign_attrs(EXTENTS), tmp_path / "a.nc")], target, step)
    assert stored(target).attrs == {key: EXTENTS[key] for key in EXTENTS.keys() - gone}


def test_extents_stay_where_the_axes_do(tmp_path, target):
    convert([file := utm(tmp_path, northwards=True)], target, lambda ds: ds.rename(x="east") * 2)
    assert (stored(target).attrs, stored(target).crs.attrs) == (
        climate.read(file).attrs,
        climate.read(file).crs.attrs,
    )


@pytest.fixture
def linked(tmp_path):
    dataset = cf().assign(
        flag=lambda ds: (ds.tas > 0).drop_attrs(deep=False), area=("lat", np.ones(6))
    )
    dataset.tas.attrs |= {
        "ancillary_variables": "flag elsewhere",
        "cell_measures": "area: area",
        "cell_methods": "time: mean (comment: time) lat: lon: mean",
    }
    return climate.save(dataset, tmp_path / "linked.nc")


NAMES = {"time": "t", "lat": "y", "flag": "qc", "area": "a", "crs": "proj", "lat_bnds": "y_bnds"}


@pytest.mark.parametrize("step", [selecting(rename=NAMES), lambda ds: ds.rename(NAMES)])
def test_attributes_follow_a_renaming(linked, target, step):
    convert([linked], target, step)
    store = stored(target)
    assert store.tas.ancillary_variables == "qc elsewhere"
    assert (store.tas.cell_measures, store.tas.grid_mapping) == ("area: a", "proj")
    assert store.tas.cell_methods == "t: mean (comment: time) y: lon: mean"
    assert store.y.bounds == "y_bnds"
    assert {"proj", "y_bnds"} <= set(store.data_vars)


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        ([selecting(("tas",))], {}),
        ([lambda ds: ds[["tas"]]], {}),
        ([], {"drop_variables": ["flag", "area", "lat_bnds"]}),
    ],
)
def test_no_attribute_names_a_variable_that_was_left_out(linked, target, steps, options):
    notes, store = convert([linked], target, *steps, **options), stored(target)
    assert store.tas.ancillary_variables == "elsewhere"  # Which the file did not have either.
    assert "cell_measures" not in store.tas.attrs
    assert "cell_measures" in notes
    assert ("bounds" in store.lat.attrs) == ("lat_bnds" in store)
    assert ("grid_mapping" in store.tas.attrs) == ("crs" in store.variables)


def test_longitudes_across_the_seam_keep_their_units_and_bounds(file, target):
    convert([file], target, selecting(lon="-90:90"))
    assert stored(target).lon.attrs == cf().lon.attrs
    assert stored(target).lon_bnds.values.tolist() == [[-90, 0], [0, 90]]


@pytest.mark.parametrize("distinct", [50, 10**6])
def test_a_sketch_tells_parts_of_a_large_array_from_what_is_computed(distinct):
    values = np.random.default_rng(0).integers(0, distinct, (100, 100, 100)).astype("f4") / 7
    (sketch := ValueSample()).add(values[:50])
    sketch.add(values[50:])
    assert len(pickle.dumps(sketch)) < 10_000
    for part in (values, values[::-1, 7].T, values[3].astype("f8")):
        assert sketch.includes(part)
        assert sketch.includes(np.where(part > 3, part, np.nan))
        assert sketch.includes(part / 1000) is False
    assert sketch.includes(values[0, 0, :3]) is not False
    assert sketch.includes(values[0, 0, :3] - distinct) is False


@pytest.mark.parametrize("way", ["apply", "map"])
def test_values_that_a_step_has_unpacked_are_not_unpacked_again(tmp_path, target, way):
    def unpack(ds):
        return ds.assign(tas=ds.tas * ds.tas.scale_factor + ds.tas.add_offset)

    def unpack_for_good(ds):
        return ds.assign(tas=unpack(ds).tas.drop_attrs(deep=False))

    def mask(ds):
        return ds.assign(tas=ds.tas.where(ds.lat > 10))

    packing = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 273.15, "_FillValue": -32768}
    cf()[["tas"]].drop_attrs().to_netcdf(file := tmp_path / "a.nc", encoding={"tas": packing})
    expected, raw = xr.load_dataset(file), {"open_kwargs": {"mask_and_scale": False}}
    with pytest.raises(SchemaConflict, match="'tas' from packed numbers"):
        convert([file], target, unpack, way=way, **raw)
    convert([file], target, unpack_for_good, way=way, **raw)
    np.testing.assert_allclose(stored(target).tas, expected.tas)
    convert([file], masked := tmp_path / "masked", mask, way=way, **raw)
    np.testing.assert_allclose(stored(masked).tas, mask(expected).tas, rtol=1e-6)
