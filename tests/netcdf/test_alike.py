"""Files that are opened together share work, and each must come out as if opened alone."""

import fcntl
import pickle
import random
from dataclasses import replace
from unittest.mock import Mock

import h5py
import netCDF4
import numpy as np
import pytest
import xarray as xr

from beam_io import UnreadableFile
from beam_io.hdf5.recent import Recent
from beam_io.netcdf.cf import times
from beam_io.netcdf.cf.coding import Coding
from beam_io.netcdf.provenance import VariableProvenance
from beam_io.netcdf.read import netcdf4, readers
from beam_io.netcdf.read.describing import describe
from beam_io.netcdf.read.opening import OpenOptions, open_netcdf
from tests.support import serial, slow
from tests.support.climate import save_raw

CHOICES = {
    "format": ["NETCDF4", "NETCDF4_CLASSIC", "NETCDF3_CLASSIC"],
    "steps": [1, 2],
    "width": [3, 4],
    "name": ["sst", "sss"],
    "dtype": ["i2", "i4", "f4"],
    "zlib": [True, False],
    "fill": [-999, -998],
    "units": ["K", "C", "degC"],
    "scale": [np.float32(0.5), np.float64(0.5), np.float32(0.25)],
    "flags": [np.array([1, 2], "i2"), np.array([1, 3], "i2"), np.array([1, 2], "i4")],
    "range": [np.array([0, 9], "f4"), np.array([0, 8], "f4"), np.array([0, 9], "f8"), "wide"],
    "valid": [np.int16(90), np.int16(91), np.float32(90)],
    "endian": ["native", "big"],
    "padding": [0, 12],
    "history": ["made at 10", "made at 11", "made at noon"],
    "coordinates": ["height", "", "label"],
    "label": ["ab", "ac"],
    "lon": [0.0, -0.0, 0.5],
    "time_type": ["f8", "i4", "f4"],
    "time_fill": [None, 3],
    "time_scale": [None, 2.0],
    "epoch": ["days since 2001-01-01", "days since 2002-01-01", "days since 2001-01-01 6"],
    "calendar": ["standard", "noleap", "360_day"],
    "start": [0, 0.1, 3, 200_000, -200_000, 2e9],
    "bounds": ["time_bnds", "time_bndz"],
}


def write(path, day=0, **changes):
    c = {key: values[0] for key, values in CHOICES.items()} | changes
    with netCDF4.Dataset(path, "w", format=c["format"]) as nc:
        padding = {f"a{n}": "x" for n in range(c["padding"])}
        nc.setncatts(padding | {"history": c["history"], "coordinates": c["coordinates"]})
        for dim, size in (("time", None), ("lon", c["width"]), ("nv", 2), ("chars", 2)):
            nc.createDimension(dim, size)
        dtype = np.dtype(c["time_type"]).newbyteorder(c["endian"][0])
        order = {"endian": c["endian"]} if c["format"].startswith("NETCDF4") else {}
        time = nc.createVariable(
            "time",
            dtype if order else c["time_type"],
            ("time",),
            fill_value=c["time_fill"],
            **order,
        )
        time.setncatts({"units": c["epoch"], "calendar": c["calendar"], "bounds": c["bounds"]})
        time.setncatts({"scale_factor": c["time_scale"]} if c["time_scale"] else {})
        nc.createVariable("time_bnds", c["time_type"], ("time", "nv"))
        nc.createVariable("lon", "f8", ("lon",), zlib=c["zlib"])
        nc.createVariable("height", "f8", ())
        nc.createVariable("label", "S1", ("chars",))
        field = nc.createVariable(
            c["name"], c["dtype"], ("time", "lon"), zlib=c["zlib"], fill_value=c["fill"]
        )
        field.setncatts({"units": c["units"], "scale_factor": c["scale"], "flags": c["flags"]})
        field.setncatts(padding | {"actual_range": c["range"], "valid_max": c["valid"]})
        nc.set_auto_maskandscale(False)
        time[:] = days = c["start"] + day + np.arange(c["steps"])
        nc["time_bnds"][:] = np.stack([days, days + 1], 1)
        nc["lon"][:] = [c["lon"], *range(1, c["width"])]
        nc["height"][...], nc["label"][:] = day, np.array(list(c["label"]), "S1")
        field[:] = np.random.default_rng(day).integers(0, 99, (c["steps"], c["width"]))
    return str(path)


def opened(paths, **kwargs):
    return list(open_netcdf(serial.pinned(paths), OpenOptions.of(False, None, kwargs)))


def facts(dataset):
    """All that a user or a writer can learn of it, with types."""

    def shown(value):
        if isinstance(value, VariableProvenance) and (own := value.float_times):
            return repr((replace(value, float_times=own.terms), pickle.loads(own.pickled)))
        return repr(value)

    def typed(mapping):
        return [(key, shown(value)) for key, value in mapping.items()]

    *_, description = describe("key", dataset, ())
    variables = [
        (name, v.dims, v.dtype, typed(v.attrs), typed(v.encoding), repr(v.values), type(v))
        for name, v in dataset.variables.items()
    ]
    indexes = {name: repr(index) for name, index in dataset.indexes.items()}
    return (
        description,
        variables,
        indexes,
        set(dataset.coords),
        typed(dataset.attrs),
        dataset.encoding,
    )


@pytest.mark.parametrize("seed", [0, *(slow(n) for n in (2, 4))])
def test_a_file_that_differs_from_its_neighbours_opens_as_it_does_alone(tmp_path, seed):
    rng = random.Random(seed)
    usual = {key: rng.choice(values) for key, values in CHOICES.items() if rng.random() < 0.3}
    usual = usual | {"start": 0} if seed else {}
    odd = [
        {key: value}
        for key, values in CHOICES.items()
        for value in (values if seed else values[1:2])
    ]
    changes = [{}, {}, *rng.sample(odd, len(odd))]
    paths = [write(tmp_path / f"{n}.nc", n % 4, **usual | c) for n, c in enumerate(changes)]
    kwargs = rng.choice([{}, {}, {"decode_coords": "all"}, {"decode_times": False}]) if seed else {}
    for path, change, dataset in zip(paths, changes, opened(paths, **kwargs), strict=True):
        assert facts(dataset) == facts(*opened([path], **kwargs)), change


def test_files_with_one_header_are_read_and_decoded_once(tmp_path, monkeypatch):
    monkeypatch.setattr(netcdf4, "read_groups", read := Mock(wraps=netcdf4.read_groups))
    monkeypatch.setattr(readers, "decode_contents", decode := Mock(wraps=readers.decode_contents))
    paths = [write(tmp_path / f"{n}.nc", n, padding=30, history=f"at {n}") for n in range(8)]
    for path, dataset in zip(paths, opened(paths), strict=True):
        xr.testing.assert_identical(dataset, xr.load_dataset(path, engine="netcdf4"))
    assert (read.call_count, decode.call_count) == (2, 1)  # The second reading is the trace.


def test_each_run_of_files_with_one_header_is_read_and_decoded_once(tmp_path, monkeypatch):
    monkeypatch.setattr(netcdf4, "read_groups", read := Mock(wraps=netcdf4.read_groups))
    monkeypatch.setattr(readers, "decode_contents", decode := Mock(wraps=readers.decode_contents))
    paths = [write(tmp_path / f"{n}.nc", n, name=f"v{n // 3}") for n in range(30)]
    for path, dataset in zip(paths, opened(paths), strict=True):
        xr.testing.assert_identical(dataset, xr.load_dataset(path, engine="netcdf4"))
    assert (read.call_count, decode.call_count) == (20, 10)


def test_headers_that_take_turns_are_remembered_from_one_group_to_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(netcdf4, "read_groups", read := Mock(wraps=netcdf4.read_groups))
    monkeypatch.setattr(readers, "decode_contents", decode := Mock(wraps=readers.decode_contents))
    kinds, options = [{}, {"name": "sss"}, {"lon": 0.5}], OpenOptions()
    paths = [write(tmp_path / f"{n}.nc", n, **kinds[n % 3]) for n in range(12)]
    list(open_netcdf(serial.pinned(paths[:9]), options))
    read.reset_mock(), decode.reset_mock()
    for path in paths[9:]:
        (dataset,) = open_netcdf(serial.pinned([path]), options)
        xr.testing.assert_identical(dataset, xr.load_dataset(path, engine="netcdf4"))
    assert (read.call_count, decode.call_count) == (0, 0)
    assert len(pickle.dumps(options)) < 1000


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
@pytest.mark.parametrize("start", [0, 0.1])
def test_files_with_their_own_epoch_and_range_are_decoded_once(
    tmp_path, monkeypatch, calendar, start
):
    monkeypatch.setattr(readers, "decode_contents", decode := Mock(wraps=readers.decode_contents))
    epochs = [
        "days since 2001-01-01",
        "hours since 1700-03-01 06:30",
        "days since 2199-01-02T01:02:03Z",
    ]
    paths = [
        write(tmp_path / f"{n}.nc", epoch=epoch, range=[0, n], calendar=calendar, start=start)
        for n, epoch in enumerate(epochs)
    ]
    datasets = opened(paths)
    assert decode.call_count == 1
    for path, dataset in zip(paths, datasets, strict=True):
        assert facts(dataset) == facts(*opened([path]))
        xr.testing.assert_identical(dataset, xr.load_dataset(path, engine="netcdf4"))


@pytest.mark.parametrize(
    "epoch", ["2001-02-30", "2001-01-01 25:00", "2199-12-31", "2001-01-01 -6:00"]
)
def test_an_odd_epoch_among_plain_ones_opens_as_it_does_alone(tmp_path, epoch):
    units = ["days since 2001-01-01", f"days since {epoch}"]
    paths = [write(tmp_path / f"{n}.nc", epoch=own, start=40_000) for n, own in enumerate(units)]
    assert facts(opened(paths)[1]) == facts(*opened(paths[1:]))


@pytest.mark.parametrize("unit", ["days", "hours", "minutes", "seconds"])
def test_plain_epochs_are_read_as_by_cftime(unit):
    for epoch in (
        "1700-01-01",
        "1900-03-01 12:30",
        "2000-02-29T23:59:59Z",
        "2199-12-31 01:02:03 UTC",
    ):
        units = f"{unit} since {epoch}"
        assert times.PLAIN_UNITS.fullmatch(units)
        dates = netCDF4.num2date([0, 1], units)
        zero, one = (10**9 * int(n) for n in netCDF4.date2num(dates, "seconds since 1970-01-01"))
        assert times.scale(units, "standard") == (zero, one - zero)


@pytest.mark.parametrize(
    "attrs", [{}, {"_FillValue": np.nan}, {"_FillValue": 3.0}, {"scale_factor": 2.0}]
)
@pytest.mark.parametrize("numbers", [[-7, 3], [0.1, 3], [np.nan, 3], [5e5, 3]])
def test_a_few_times_are_decoded_as_by_xarray(numbers, attrs):
    attrs = attrs | {"units": "hours since 1901-02-03 04:05"}
    expected = xr.decode_cf(
        xr.Dataset({"t": ("n", raw := np.array(numbers, "f8"), attrs)})
    ).t.values
    np.testing.assert_array_equal(
        Coding.of("f8", attrs, "M8[ns]").decode(raw), expected, strict=True
    )


def written_by_xarray(path, day, **attrs):
    """xarray writes each variable as it defines it, so that values lie between their headers."""
    fields = {name: (("time", "x"), np.full((1, 9), day + 0.5), attrs) for name in "abcdef"}
    time = ("time", [day], {"units": "days since 2001-01-01"})
    xr.Dataset(fields, {"time": time}).to_netcdf(path, engine="netcdf4")
    return str(path)


def test_values_between_headers_do_not_make_files_unlike(tmp_path, monkeypatch):
    paths = [written_by_xarray(tmp_path / f"{n}.nc", n, units="K") for n in range(8)]
    paths.append(written_by_xarray(tmp_path / "other.nc", 8, units="C"))
    expected = [xr.load_dataset(path, engine="netcdf4") for path in paths]
    options = OpenOptions()
    list(open_netcdf(serial.pinned(paths[:4]), options))
    monkeypatch.setattr(h5py.h5f, "open", opens := Mock(wraps=h5py.h5f.open))
    datasets = list(open_netcdf(serial.pinned(paths[4:]), options))
    assert {call.args[0].decode() for call in opens.call_args_list} & {*paths} == {paths[8]}
    for dataset, theirs in zip(datasets, expected[4:], strict=True):
        xr.testing.assert_identical(dataset, theirs)


def test_a_file_that_is_being_written_is_refused_among_its_like(tmp_path):
    paths = [written_by_xarray(tmp_path / f"{n}.nc", n) for n in range(5)]
    with open(paths[4], "rb") as writer, pytest.raises(UnreadableFile, match=r"4\.nc.*lock"):
        fcntl.flock(writer, fcntl.LOCK_EX)
        opened(paths)


def test_few_records_are_made_of_files_that_all_differ_and_their_bytes_are_bounded():
    recent, made = Recent(), []
    for number in range(1000):
        assert recent.use("kind", lambda record: None) is None
        if recent.wants("kind"):
            recent.add("kind", number, 100)
            made.append(number)
    assert len(made) < 12 and made[-1] > 700
    assert recent.use("kind", lambda record: record) == made[-1]
    recent.add("other", "large", 2**30)
    assert recent.use("kind", lambda record: record) is None


def test_a_dataset_is_put_together_as_by_xarray(tmp_path):
    """It holds `decode_variables` and `opened_dataset` equal to the public function."""
    variables = {
        "x": (("x",), [1.0, 2.0], {}),
        "height": ((), 2.0, {}),
        "y": (("y", "x"), [[1, 2]], {}),
        "v": (("y", "x"), np.array([[1, -1]], "i2"), {"_FillValue": -1, "coordinates": "height"}),
        "name": (("name",), ["a", "bc"], {}),
    }
    (ours,) = opened([path := str(save_raw(tmp_path / "a.nc", variables))])
    with xr.open_dataset(path, engine="netcdf4") as theirs:
        assert type(ours.v.variable._data) is type(theirs.v.variable._data)
        xr.testing.assert_identical(ours, theirs)
        assert set(ours.coords) == set(theirs.coords) and set(ours.xindexes) == {"x", "name"}
    xr.testing.assertions._assert_internal_invariants(ours, check_default_indexes=True)


@pytest.mark.parametrize("calendar", ["standard", "proleptic_gregorian", "Gregorian"])
@pytest.mark.parametrize(
    ("epoch", "start"),
    [
        ("days since 0001-01-01", 730_000),
        ("hours since 1600-03-01 00:00:00 +05:30", 3_000_000),
        ("seconds since 1970-01-01 00:00:00.25", 2_000_000_001),
        ("days since 2001-01-01", -118_000),
        ("minutes since 2001-01-01", 0.1),
    ],
)
def test_the_times_of_alike_files_are_those_that_xarray_gives(tmp_path, epoch, start, calendar):
    clock = {"epoch": epoch, "start": start, "calendar": calendar}
    paths = [write(tmp_path / f"{n}.nc", n, **clock) for n in range(2)]
    xr.testing.assert_identical(opened(paths)[1].time, xr.load_dataset(paths[1]).time)


def test_a_chunked_dataset_is_known_by_the_same_name_among_its_like(tmp_path):
    """An append would take it for a new file otherwise."""
    paths = [write(tmp_path / f"{n}.nc", n) for n in range(5)]
    together, alone = (opened(some, chunks={})[-1] for some in (paths, paths[-1:]))
    assert together.sst.data.name == alone.sst.data.name


@pytest.mark.parametrize("kwargs", [{}, {"decode_times": False}], ids=["copied", "decoded"])
def test_changing_one_dataset_leaves_the_others_alone(tmp_path, kwargs):
    paths = [write(tmp_path / f"{n}.nc", n) for n in range(5)]
    for path in paths:
        with h5py.File(path, "a") as file:
            file.attrs["corners"] = [1, 2]
    datasets = opened(paths, **kwargs)
    for dataset in datasets[:3]:
        dataset.attrs["corners"][0] = 7
        dataset.sst[0, 0] = dataset.sst.attrs["flags"][0] = dataset.lon.attrs["new"] = 7
        dataset.attrs["history"] = dataset.sst.encoding["preferred_chunks"]["lon"] = 1
    assert facts(datasets[3]) == facts(*opened(paths[3:4], **kwargs))


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b[:45] + b"??" + b[47:]])
def test_a_damaged_file_among_its_like_is_refused(tmp_path, damage):
    paths = [write(tmp_path / f"{n}.nc") for n in range(5)]
    (last := tmp_path / "4.nc").write_bytes(damage(last.read_bytes()))
    with pytest.raises(UnreadableFile, match=r"4\.nc"):
        opened(paths)


@pytest.mark.parametrize("libver", ["earliest", "latest"])
def test_plain_hdf5_files_keep_their_own_text(tmp_path, libver):
    """Text lies in a heap that attributes and values share, and two names may have one dataset."""
    texts = [("a", "a"), ("a", "a"), ("b", "a"), ("a", "b"), ("a", "a")]
    for n, (attr, value) in enumerate(texts):
        with h5py.File(tmp_path / f"{n}.h5", "w", libver=libver) as file:
            file["one"] = np.array([value], h5py.string_dtype())
            file["two"], file["one"].attrs["note"], file.attrs["note"] = file["one"], attr, attr
    found = [
        (ds.note, ds.two.note, ds.one.item(), ds.two.item())
        for ds in opened([str(tmp_path / f"{n}.h5") for n in range(5)])
    ]
    assert found == [(attr, attr, value, value) for attr, value in texts]


def test_attributes_that_point_into_their_file_are_passed_over(tmp_path):
    paths = [write(tmp_path / f"{n}.nc", n) for n in range(4)]
    expected = [xr.load_dataset(path, engine="netcdf4") for path in paths]
    for path in paths:
        with h5py.File(path, "a") as file:
            file.attrs["grid"] = file["sst"].attrs["palette"] = (pointer := file["lon"].ref)
            pairs = np.array([(pointer, 1)], [("to", h5py.ref_dtype), ("axis", "i4")])
            file["lon"].attrs["users"] = pairs
    for dataset, plain in zip(opened(paths), expected, strict=True):
        xr.testing.assert_identical(dataset, plain)
