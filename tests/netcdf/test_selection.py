"""--variables, --sel, --rename and --apply, and fields of a file's name."""

import json
import subprocess
import sys
from datetime import datetime

import cloudpickle
import numpy as np
import pytest
import xarray as xr

import beam_io
from beam_io.cli.arguments import build_parser
from beam_io.cli.convert import Conversion
from beam_io.from_name import NamePattern
from tests.support import climate, serial
from tests.support.climate import assert_equal, maps, save, save_all, stored
from tests.support.command import beam_io as command


@pytest.fixture
def convert(target):
    """The command's own pipeline, without its runner. Gives the store and the notes."""

    def run(files, *flags):
        arguments = ["netcdf", *map(str, files), "--target", str(target), *flags]
        Conversion.of(build_parser().parse_args(arguments)).apply(pipeline := serial.Pipeline())
        (result,) = pipeline.steps["Finish"].main
        return stored(target), " ".join(result.notes)

    return run


def hourly(calendar="standard"):
    time = xr.date_range("2001-02-27", periods=20, freq="6h", calendar=calendar)
    return maps(0, 20, ny=5).assign_coords(time=time)


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
@pytest.mark.parametrize(
    ("labels", "as_xarray"),
    [
        ("2001-03", slice("2001-03", "2001-03")),
        ("2001", slice(None)),
        ("2001-02-28:2001-03-01", slice("2001-02-28", "2001-03-01")),
        ("20010228:2001/3/1", slice("2001-02-28", "2001-03-01")),
        (":2001-02-27", slice(None, "2001-02-27")),
        ("2001-02-28T06:00..2001-03-01 12:00", slice("2001-02-28T06", "2001-03-01T12")),
        ("2001-02-28T06:00", slice("2001-02-28T06", "2001-02-28T06")),
    ],
)
def test_a_date_covers_its_whole_period(tmp_path, convert, calendar, labels, as_xarray):
    whole = hourly(calendar)
    files = save_all([whole.isel(time=slice(at, at + 10)) for at in (0, 10)], tmp_path)
    assert_equal(convert(files, "--sel", f"time={labels}")[0], whole.sel(time=as_xarray))


@pytest.mark.parametrize("step", [1, -1], ids=["rising", "falling"])
@pytest.mark.parametrize(
    ("labels", "kept"),
    [("0.1:0.3", [1, 2, 3]), ("0.3:0.1", [1, 2, 3]), ("0.3:", [3, 4]), ("0.3", 3)],
)
def test_a_range_is_inclusive_in_either_direction(tmp_path, convert, step, labels, kept):
    whole = maps(ny=5).assign_coords(lat=np.float32([0, 0.1, 0.2, 0.3, 0.4]))
    file = save(whole.isel(lat=slice(None, None, step)), tmp_path / "a.nc")
    expected = whole.isel(lat=kept if isinstance(kept, int) else kept[::step])
    assert_equal(convert([file], "--sel", f"lat={labels}")[0], expected)


@pytest.mark.parametrize(
    ("grid", "labels", "expected"),
    [
        (range(0, 360, 6), "-12:18", range(-12, 19, 6)),
        (range(0, 361, 6), "-12:18", range(-12, 19, 6)),
        (range(-180, 180, 6), "174:-174", [174, 180, 186]),
        (range(-180, 180, 6), "348:354", [348, 354]),
        (range(0, 361, 6), "0:360", range(0, 361, 6)),
    ],
)
def test_a_longitude_range_may_cross_the_seam(tmp_path, convert, grid, labels, expected):
    def on(lon):
        lon = np.float32(lon)
        variables = {
            "v": (("time", "x"), [lon % 360]),
            "edges": (("x", "n"), lon[:, None] + [-3, 3]),
        }
        return xr.Dataset(
            variables, {"x": ("x", lon, {"units": "degrees_east", "bounds": "edges"})}
        )

    store, _ = convert([save(on(grid), tmp_path / "a.nc")], "--sel", f"x={labels}")
    assert_equal(store, on(expected))
    assert store.x.attrs["bounds"] == "edges"


def test_files_outside_the_range_drop_out_undownloaded(tmp_path, server, convert):
    files = save_all([maps(30 * i, 30, ny=100, nx=200) for i in range(3)], tmp_path)
    store, notes = convert(server.urls(files), "--sel", "time=2000-02-01:2000-02-20")
    assert_equal(store, maps(31, 20, ny=100, nx=200))
    assert "Left out 2 files" in notes
    for name in ("f0.nc", "f2.nc"):
        assert sum(get.sent for get in server.gets(name)) < files[0].stat().st_size / 10


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--sel", "time=1999"], "holds nothing: 'time' runs from 2000-01-01 to 2000-01-10"),
        (["--sel", "time=2000-01-02,lat=70:80"], "'lat' runs from -60.0 to 60.0"),
        (["--sel", "lat=1"], "lat=1 holds nothing"),
        (["--sel", "latt=1"], "Did you mean 'lat'"),
        (["--sel", "time=01/02/2000"], "with the year first"),
        (["--sel", "time=2000-13"], "holds dates"),
        (["--sel", "lat=north"], "holds float64 values"),
        (["--sel", "time=2000-01-01T06:00:2000-01-02"], r"separate its ends with \.\."),
        (["--variables", "tas,pe"], "--variables names 'pe'"),
        (["--rename", "tass=t"], "Did you mean 'tas'"),
        (["--rename", "tas=lat"], "--rename cannot be applied"),
        (["--apply", "no_such_module:f"], "there is no module 'no_such_module'"),
        (["--apply", "numpy:sqroot"], "Did you mean 'sqrt'"),
    ],
)
def test_what_cannot_be_meant_is_refused(tmp_path, target, convert, flags, message):
    with pytest.raises(beam_io.BeamIOError, match=message):
        convert(climate.series(tmp_path), *flags)
    assert not target.parent.exists()


def test_variables_keep_what_they_need_and_renaming_keeps_the_links(tmp_path, convert):
    dataset = maps(names=("tas", "pr")).assign(
        crs=0, lat_bnds=(("lat", "n"), np.ones((3, 2))), profile=("depth", [1.0])
    )
    dataset = dataset.assign_coords(depth=[5.0], height=2.0)
    dataset.tas.attrs["grid_mapping"], dataset.lat.attrs["bounds"] = "crs", "lat_bnds"
    files = save_all([dataset, maps(names=("snow",)).drop_vars("lat")], tmp_path)
    store, notes = convert(files, "--variables", "tas", "--rename", "tas=t2m,lat_bnds=edges,time=t")
    assert set(store.variables) == {"t2m", "t", "lat", "lon", "height", "crs", "edges"}
    assert (store.lat.attrs["bounds"], store.t2m.attrs["grid_mapping"]) == ("edges", "crs")
    np.testing.assert_array_equal(store.t2m, dataset.tas)
    assert "Left out 1 file with nothing of the selection" in notes


@pytest.mark.slow
def test_the_flags_apply_in_order_and_the_module_travels(tmp_path, target, monkeypatch):
    files = climate.series(tmp_path / "in", names=("tas", "pr"))
    (work := tmp_path / "work").mkdir()
    (work / "constants.py").write_text("ZERO = 273.15\n")
    (work / "steps.py").write_text(
        "import constants\ndef celsius(ds):\n return ds[['t']] - constants.ZERO"
    )
    (tmp_path / "in" / "README").touch()
    monkeypatch.chdir(work)
    flags = ["--variables", "tas", "--sel", "time=2000-01-05:", "--rename", "tas=t", "--json"]
    out = command(
        "netcdf", tmp_path / "in", "--target", target, *flags, "--apply", "steps:celsius"
    ).out
    assert_equal(
        stored(target),
        climate.joined(files)[["tas"]].rename(tas="t").isel(time=slice(4, None)) - 273.15,
    )
    assert json.loads(out)["plan"]["skipped"] == 1

    send = (
        "import sys, cloudpickle; from beam_io.functions import load; "
        "sys.stdout.buffer.write(cloudpickle.dumps(load('steps:celsius')))"
    )
    pickled = subprocess.check_output([sys.executable, "-c", send])
    assert cloudpickle.loads(pickled)(xr.Dataset({"t": 273.15})).t == 0
    assert "steps" not in sys.modules


@pytest.mark.parametrize(
    ("pattern", "source", "fields"),
    [
        ("sst_{time:%Y%m%d}.nc", "/a/sst_20010304.nc", {"time": datetime(2001, 3, 4)}),
        ("{time:%Y%m}.nc", "https://h/200103.nc?token=***", {"time": datetime(2001, 3, 1)}),
        ("A{time:%Y%j}.nc", "A2001060.nc", {"time": datetime(2001, 3, 1)}),
        (
            "{time:%Y%m%d%H}_r{member:d}.nc",
            "2001030406_r007.nc",
            {"time": datetime(2001, 3, 4, 6), "member": 7},
        ),
        ("{donor}/outs/{}.h5ad", "https://h/x/D%201/outs/a.h5ad", {"donor": "D 1"}),
    ],
)
def test_fields_of_a_name(pattern, source, fields):
    assert NamePattern(pattern).fields(source) == fields


@pytest.mark.parametrize("name", ["sst_2001.nc", "sst_20010230.nc", "sst_20010304.nc.bak"])
def test_a_name_that_does_not_match_is_refused(name):
    with pytest.raises(beam_io.SchemaConflict, match=f"The name of {name} does not match"):
        NamePattern("sst_{time:%Y%m%d}.nc").fields(name)


@pytest.mark.parametrize("days", [[1], [2, 1]])
def test_a_time_in_the_name_is_the_concat_dimension(tmp_path, target, days):
    files = [tmp_path / f"sst_200103{day:02}.nc" for day in days]
    for day, file in zip(days, files, strict=True):
        xr.Dataset({"sst": ("row", [day, -day])}).to_netcdf(file, unlimited_dims="row")
    opened = serial.Pipeline().create(files) | beam_io.OpenNetCDF(from_name="sst_{time:%Y%m%d}.nc")
    serial.Run(opened | beam_io.Apply(lambda ds: ds * 2), beam_io.WriteToZarr(target)).finish()
    sst = climate.stored(target).sst
    assert (sst.dims, sst.time.dt.day.values.tolist()) == (("time", "row"), sorted(days))
    assert sst.values.tolist() == [[2 * day, -2 * day] for day in sorted(days)]


def named_copy(tmp_path, name, pattern, own, **options):
    """Converts a file that has its `own` variable, with `pattern` for from_name."""
    file = save(xr.Dataset({"v": ("x", [1.0, 2.0]), **own}), tmp_path / name)
    opened = serial.Pipeline().create([file]) | beam_io.OpenNetCDF(from_name=pattern, **options)
    (result,) = opened | beam_io.WriteToZarr(tmp_path / "z", concat_dim=next(iter(own)))
    return result, stored(tmp_path / "z")


def at(date, calendar="standard"):
    return {"time": ("time", xr.date_range(date, periods=1, calendar=calendar))}


@pytest.mark.parametrize(
    ("name", "pattern", "own", "value"),
    [
        ("20000102.nc", "{time:%Y%m%d}.nc", at("2000-01-02T12"), np.datetime64("2000-01-02")),
        ("200001.nc", "{time:%Y%m}.nc", at("2000-02-01", "360_day"), np.datetime64("2000-01-01")),
        ("2000-01-02.nc", "{time:ti}.nc", {"time": 0}, np.datetime64("2000-01-02")),
        ("0.1.nc", "{depth:f}.nc", {"depth": np.float32(0.1)}, 0.1),
        ("CESM2.nc", "{model}.nc", {"model": "cesm2"}, "CESM2"),
    ],
)
def test_a_field_replaces_a_variable_that_agrees(tmp_path, name, pattern, own, value):
    result, store = named_copy(tmp_path, name, pattern, own)
    assert store[next(iter(own))].values.ravel()[0] == value
    assert any("is replaced by the one from from_name" in note for note in result.notes)


@pytest.mark.parametrize(
    ("name", "pattern", "own", "value"),
    [
        ("20000102.nc", "{time:%Y%m%d}.nc", at("2000-01-01T12"), np.datetime64("2000-01-02")),
        ("200002.nc", "{time:%Y%m}.nc", at("2000-01-16", "360_day"), np.datetime64("2000-02-01")),
        ("850.nc", "{plev:d}.nc", {"plev": 85000.0}, 850),
        ("deep.nc", "{depth}.nc", {"depth": 3.5}, "deep"),
    ],
)
def test_a_file_that_contradicts_its_name_is_refused(tmp_path, name, pattern, own, value):
    (field,) = own
    with pytest.raises(beam_io.SchemaConflict, match=f"{name} gives {field} = .*file itself has"):
        named_copy(tmp_path, name, pattern, own)
    _, store = named_copy(tmp_path, name, pattern, own, drop_variables=[field])
    assert store[field].values.ravel()[0] == value


@pytest.mark.parametrize("pattern", ["sst.nc", "{time:q}.nc"])
def test_a_pattern_that_cannot_work_is_refused(pattern):
    with pytest.raises(beam_io.InvalidArgument, match="cannot be used"):
        NamePattern(pattern)


def labelled(start=0):
    coordinates = {"level": [1000, 850, 500, 50], "kind": ["a", "m/s", "b"], "lon": [0, 90, 270]}
    coordinates["step"] = np.array([0, 6, 12], "m8[h]").astype("m8[ns]")
    coordinates["time"] = xr.date_range("2001-02-27", periods=8)[start : start + 4]
    shape = [len(labels) for labels in coordinates.values()]
    values = start + np.random.default_rng(0).random(shape)
    return xr.DataArray(values, coordinates, list(coordinates)).to_dataset(name="tas")


@pytest.mark.parametrize(
    ("labels", "as_xarray"),
    [
        ("level=500/850", {"level": [500, 850]}),
        ("level=1000/50/1000", {"level": [1000, 50]}),
        ("level=50/800:1000", {"level": [50, 1000, 850]}),
        ("kind=b/a,step=12h/0h", {"kind": ["b", "a"], "step": ["12h", "0h"]}),
        ("kind=m/s", {"kind": "m/s"}),
        ("time=2001/3/1", {"time": ["2001-03-01"]}),
        ("time=2001-03-05T00:00/2001-02", {"time": ["2001-02-27", "2001-02-28", "2001-03-05"]}),
    ],
)
def test_slashes_join_several_labels(tmp_path, convert, labels, as_xarray):
    files = save_all(parts := [labelled(0), labelled(4)], tmp_path)
    assert_equal(convert(files, "--sel", labels)[0], xr.concat(parts, "time").sel(as_xarray))


def test_several_longitudes_may_lie_across_the_seam(tmp_path, convert):
    store, _ = convert([save(labelled(), tmp_path / "a.nc")], "--sel", "lon=-90/90")
    assert_equal(store, labelled().sel(lon=[270, 90]).assign_coords(lon=[-90, 90]))


@pytest.mark.parametrize(
    ("labels", "said"),
    [
        ("level=500/700", "names 700, which 'level' has in no file"),
        ("time=2001/3/1/2001/3/2", "Give several as 2001-03/2001-06"),
        ("level=500/", "does not fit 'level'"),
    ],
)
def test_several_labels_must_all_be_found(tmp_path, convert, labels, said):
    with pytest.raises(beam_io.BeamIOError, match=said):
        convert([save(labelled(), tmp_path / "a.nc")], "--sel", labels)


@pytest.mark.slow
def test_an_append_takes_the_same_several_labels(tmp_path, convert, target):
    files = save_all(parts := [labelled(0), labelled(4)], tmp_path)
    convert(files[:1], "--sel", "level=50/1000/850")
    command("netcdf", *files, "--target", target, "--if-exists", "append")
    assert_equal(stored(target), xr.concat(parts, "time").sel(level=[50, 1000, 850]))
