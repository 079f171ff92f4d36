"""Each file is decoded by its own encoding, and the store gets one that holds them all."""

import cftime
import netCDF4
import numcodecs
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

from beam_io import BeamIOError, SchemaConflict
from tests.support import serial, slow
from tests.support.climate import (
    assert_equal,
    assert_holds,
    assert_no_store,
    joined,
    maps,
    read,
    save,
    save_all,
    save_raw,
    stored,
)

PACKED = {"dtype": "i2", "scale_factor": 0.125, "add_offset": 250.0, "_FillValue": -999}


@pytest.fixture(params=[(3, "staged"), slow((2, "staged")), slow((3, "memory"))], ids=str)
def convert(request, target):
    """Converts files, checks the store against them, and gives the notes."""

    def run(files, decode_times=True, **options):
        zarr_format, materialize = request.param
        result = serial.netcdf(
            files, target, zarr_format=zarr_format, materialize=materialize, **options
        )
        store, start = stored(target, decode_times=decode_times), 0
        for source in (read(file, decode_times=decode_times) for file in files):
            assert_holds(store, source, at=slice(start, start := start + source.sizes["time"]))
        assert store.sizes["time"] == start
        return " ".join(result.notes)

    return run


def raw_file(path, start, values, attrs, time=None, **options):
    steps = np.arange(start, start + len(values), dtype="f8")
    time = time or {"units": "days since 2000-01-01"}
    return save_raw(
        path, {"time": (("time",), steps, time), "v": (("time",), values, attrs)}, **options
    )


def test_shared_packing_keeps_the_same_integers(tmp_path, target, convert):
    files = [save(maps(3 * i), tmp_path / f"{i}.nc", tas=PACKED) for i in range(2)]
    assert not convert(files)
    expected = joined(files, mask_and_scale=False).tas.values
    np.testing.assert_array_equal(zarr.open_group(target)["tas"][:], expected, strict=True)


@pytest.mark.parametrize(
    "change", [{"scale_factor": 0.25}, {"add_offset": 100.0}, {"_FillValue": 1}]
)
def test_packing_that_differs_is_unpacked(tmp_path, convert, change):
    first = maps().where(lambda ds: ds.tas != 251)
    files = [
        save(first, tmp_path / "a.nc", tas=PACKED),
        save(maps(3), tmp_path / "b.nc", tas=PACKED | change),
    ]
    assert "'tas' is unpacked to float64" in convert(files)


@pytest.mark.parametrize(
    ("dtype", "attrs"),
    [
        ("i2", {"_FillValue": -32767, "add_offset": 0.1}),
        ("i1", {"_FillValue": -1, "_Unsigned": "true"}),
        ("i1", {"missing_value": np.array([3, 4], "i1"), "add_offset": np.float32(7)}),
    ],
)
def test_every_number_of_a_long_variable_is_unpacked_as_by_xarray(tmp_path, target, dtype, attrs):
    """There are enough of them to go through a table, in records between another variable's."""
    numbers = np.arange(256 ** np.dtype(dtype).itemsize).astype(dtype)
    raw = np.random.default_rng(0).permuted(np.tile(numbers, (5, 1)), axis=1)
    files = []
    for n in range(2):
        variables = {
            "time": (("time",), 5 * n + np.arange(5.0), {"units": "days since 2000-01-01"}),
            "v": (("time", "x"), raw, attrs | {"scale_factor": np.float32(0.1 + n)}),
            "w": (("time", "x"), raw[::-1], {}),
        }
        files.append(save_raw(tmp_path / f"{n}.nc", variables, "NETCDF3_CLASSIC", ["time"]))
    serial.netcdf(files, target)
    for name in "vw":
        np.testing.assert_array_equal(stored(target)[name], joined(files)[name], strict=True)


def test_only_the_numbers_that_a_long_variable_has_must_fit_the_store(tmp_path, target):
    def long(start, number, factor):
        values = np.full(2000, number, "i1")
        attrs = {"scale_factor": factor, "_FillValue": -128}
        return raw_file(tmp_path / f"{start}.nc", start, values, attrs)

    serial.netcdf([long(0, 1, 1.0)], target)
    serial.netcdf([long(2000, 50, 2.0)], target, if_exists="append")
    assert stored(target).v.values.tolist() == [1] * 2000 + [100] * 2000
    with pytest.raises(SchemaConflict, match="has the value 200"):
        serial.netcdf([long(4000, 100, 2.0)], target, if_exists="append")


def test_types_that_differ_are_widened(tmp_path, convert):
    files = [
        raw_file(tmp_path / "a.nc", 0, np.int16([1, 2]), {}),
        raw_file(tmp_path / "b.nc", 2, [0.1, 1e300], {}),
    ]
    assert "'v' is widened to float64" in convert(files)


def test_an_integer_that_no_common_type_holds_is_refused(tmp_path, target):
    files = [
        raw_file(tmp_path / "a.nc", 0, [2**53 + 1], {}),
        raw_file(tmp_path / "b.nc", 1, [0.5], {}),
    ]
    with pytest.raises(SchemaConflict, match=r"a\.nc has the value 9007199254740993"):
        serial.netcdf(files, target)
    assert_no_store(target)


@pytest.mark.parametrize("keep_encoding", [False, True])
def test_arithmetic_is_never_squeezed_into_the_old_packing(tmp_path, target, keep_encoding):
    def scaled(dataset):
        dataset["tas"] = (
            dataset.tas.copy(data=dataset.tas.values * 1000.01)
            if keep_encoding
            else dataset.tas * 1000.01
        )
        return dataset

    files = [save(maps(3 * i), tmp_path / f"{i}.nc", tas=PACKED) for i in range(2)]
    serial.netcdf(files, target, step=scaled)
    np.testing.assert_array_equal(stored(target).tas, joined(files).tas * 1000.01)


def test_a_mask_that_user_code_applies_lazily_is_kept(tmp_path, target):
    def mask(dataset):
        dataset.tas.attrs["missing_value"] = 251.0
        return xr.decode_cf(dataset).drop_encoding()

    serial.netcdf([save(maps(), tmp_path / "a.nc")], target, step=mask)
    np.testing.assert_array_equal(stored(target).tas, maps().tas.where(maps().tas != 251))


def test_undecoded_packing_that_differs_is_still_unpacked(tmp_path, target):
    files = [
        save(maps(3 * i), tmp_path / f"{i}.nc", tas=PACKED | {"add_offset": 250.0 + i})
        for i in range(2)
    ]
    serial.netcdf(files, target, open_kwargs={"mask_and_scale": False})
    assert_equal(stored(target), joined(files))


@pytest.mark.parametrize(
    "calendar", ["standard", "proleptic_gregorian", "noleap", "360_day", "all_leap", "julian"]
)
@pytest.mark.parametrize("years", [(1990, 1991), (2200, 2300), (850, 2000)], ids=str)
def test_every_instant_survives_an_epoch_per_file(tmp_path, convert, calendar, years):
    files = []
    for year, unit, steps in zip(years, ("days", "minutes"), ([0.25, 0.5], [7, 14]), strict=True):
        attrs = {
            "units": f"{unit} since {year:04}-02-01",
            "calendar": calendar,
            "bounds": "time_bnds",
        }
        variables = {
            "time": (("time",), steps, attrs),
            "time_bnds": (("time", "nv"), np.add.outer(steps, [0, steps[0]]), {}),
            "v": (("time",), [year, -year], {}),
        }
        files.append(save_raw(tmp_path / f"{year}.nc", variables))
    assert "'time' is stored as seconds since" in convert(files, gaps="ignore")


def test_nanoseconds_and_missing_times_are_kept(tmp_path, convert):
    files = []
    for i in range(2):
        seen = pd.to_datetime([f"200{i}-01-01 00:00:00.000000007", None]).as_unit("ns")
        dataset = maps(2 * i, 2).assign(
            seen=("time", seen), took=("time", pd.to_timedelta([i + 1, 5], "h"))
        )
        files.append(save(dataset, tmp_path / f"{i}.nc", took={"units": ("hours", "seconds")[i]}))
    convert(files)


@pytest.mark.parametrize(
    ("attrs", "last"),
    [
        ({"units": "months since 1958-1-1"}, 3),
        ({"units": "days since 0000-00-00"}, 3),
        ({"units": "days since 2000-01-01"}, 9.97e36),
        ({"units": "days since 2000-01-01", "calendar": "noleap", "_FillValue": -1.0}, -1),
    ],
)
def test_time_that_cannot_be_decoded_is_copied(tmp_path, target, convert, attrs, last):
    files = [
        save_raw(
            tmp_path / f"{i}.nc",
            {"time": (("time",), np.float64(steps), attrs), "v": (("time",), [i, i + 5], {})},
        )
        for i, steps in enumerate(([0, 1], [2, last]))
    ]
    assert "decode_times=False" in convert(files, decode_times=False)
    assert stored(target, decode_times=False).time.attrs["units"] == attrs["units"]


def test_undecodable_times_with_different_units_are_refused(tmp_path, target):
    files = [
        raw_file(tmp_path / f"{i}.nc", i, [1], {}, {"units": f"months since 200{i}-1-1"})
        for i in range(2)
    ]
    with pytest.raises(SchemaConflict, match=r"months since 2000.*months since 2001"):
        serial.netcdf(files, target)


@pytest.mark.parametrize(("other", "year"), [("noleap", 2000), ("proleptic_gregorian", 1000)])
def test_calendars_that_differ_are_refused(tmp_path, target, other, year):
    files = [
        raw_file(
            tmp_path / f"{calendar}.nc",
            20 * i,
            [1],
            {},
            {"units": f"days since {year}-01-01", "calendar": calendar},
        )
        for i, calendar in enumerate(("standard", other))
    ]
    with pytest.raises(SchemaConflict, match=f"calendar .*{other}.nc"):
        serial.netcdf(files, target)
    assert not target.parent.exists()


@pytest.mark.parametrize("names", [("gregorian", "proleptic_gregorian"), ("noleap", "365_day")])
def test_spellings_of_one_calendar_agree(tmp_path, convert, names):
    attrs = [{"units": "days since 2000-01-01", "calendar": name} for name in names]
    convert([raw_file(tmp_path / f"{i}.nc", i, [i], {}, own) for i, own in enumerate(attrs)])


def test_a_converted_calendar_ignores_the_stale_encoding(tmp_path, target):
    def to_noleap(dataset):
        dates = [cftime.DatetimeNoLeap(t.year, t.month, t.day) for t in dataset.indexes["time"]]
        return dataset.assign_coords(
            time=xr.Variable("time", dates, encoding=dataset.time.encoding)
        )

    file = save(maps(100), tmp_path / "a.nc")
    serial.netcdf([file], target, step=to_noleap)
    assert list(stored(target).time.values) == list(to_noleap(read(file)).time.values)


@pytest.mark.parametrize(
    "texts",
    [(["a", "é"], ["a much longer one", ""]), ([b"a", b"b"], [b"longer", b"c"])],
    ids=["str", "char"],
)
def test_text_of_different_widths_stays_whole(tmp_path, convert, texts):
    datasets = [maps(2 * i, 2).assign(name=("time", np.array(own))) for i, own in enumerate(texts)]
    convert(save_all(datasets, tmp_path))


def test_single_characters_keep_their_shape(tmp_path, convert):
    flags = np.array([[b"a", b"b"], [b"c", b"d"]])
    convert([save(maps(0, 2).assign(flag=(("time", "n"), flags)), tmp_path / "a.nc")])


@pytest.mark.parametrize(
    ("values", "attrs"),
    [
        (
            np.float32([1, -999, 1e36]),
            {"_FillValue": np.float32(1e36), "missing_value": np.float32(-999)},
        ),
        (np.int16([1, 2, 3]), {"missing_value": np.int16([1, 3])}),
        (np.int32([1, 2, 3]), {"missing_value": "-1.e+34f"}),
        (np.int8([0, -1, -128]), {"_Unsigned": "true"}),
        (
            np.int8([0, -1, -128]),
            {"_Unsigned": "true", "_FillValue": np.int8(-1), "scale_factor": 0.5},
        ),
        (np.int8([0, 1, 0]), {"dtype": "bool"}),
        (np.uint64([0, 2**64 - 1, 2**63]), {}),
    ],
)
def test_odd_masks_decode_as_the_source_does(tmp_path, convert, values, attrs):
    convert([raw_file(tmp_path / f"{i}.nc", 3 * i, values, attrs) for i in range(2)])


def test_a_requested_encoding_may_round_but_not_overflow(tmp_path, target):
    file = save(maps(), tmp_path / "a.nc")
    coarse = {"dtype": "int16", "scale_factor": 0.5, "_FillValue": -1}
    serial.netcdf(
        [file], target, encoding={"tas": coarse, "time": {"units": "minutes since 1999-12-31"}}
    )
    assert zarr.open_group(target)["tas"].dtype == "int16"
    assert zarr.open_group(target)["time"][0] == 24 * 60
    np.testing.assert_array_equal(stored(target).tas, np.rint(maps().tas * 2) / 2)

    with pytest.raises(SchemaConflict, match="cannot hold"):
        serial.netcdf(
            [file], other := tmp_path / "b.zarr", encoding={"tas": coarse | {"dtype": "int8"}}
        )
    assert_no_store(other)


@pytest.mark.parametrize(
    ("encoding", "message"),
    [
        ({"tsa": {"dtype": "f8"}}, "Did you mean 'tas'"),
        ({"tas": {"scalefactor": 2}}, "Did you mean 'scale_factor'"),
        ({"tas": {"shards": (1, 1, 1)}}, "Use the shards option"),
        ({"tas": {"chunks": (1, 1)}}, r"has 2 sizes.*\(time, lat, lon\)"),
        ({"tas": {"chunks": {"tiem": 1}}}, "Did you mean 'time'"),
        ({"tas": {"chunks": (1, 0, 1)}}, "positive whole number"),
        ({"tas": {"chunks": (1, 1, 1), "chunksizes": (1, 1, 1)}}, "sets both"),
        ({"tas": {"compressor": numcodecs.BZ2()}}, "encoding.'tas'.: The compressor"),
        ({"tas": {"filters": [numcodecs.BitRound(3)]}}, "set 'keepbits'"),
        ({"tas": {"keepbits": 24}}, "float32 has 23 bits"),
        ({"tas": {"keepbits": 2.5}}, "whole number"),
        ({"tas": PACKED | {"keepbits": 3}}, "stored as int16"),
        ({"lat": {"keepbits": 3}}, "could merge its steps"),
        ({"time": {"calendar": "360_day"}}, "the files use"),
        ({"time": {"units": "days since 2000-01-01 12:00", "dtype": "i4"}}, "cannot hold"),
    ],
)
def test_an_encoding_that_cannot_apply_is_refused(tmp_path, target, encoding, message):
    with pytest.raises(BeamIOError, match=message):
        serial.netcdf([save(maps(), tmp_path / "a.nc")], target, encoding=encoding)


def test_bounds_of_a_time_that_one_file_cannot_decode_are_copied_too(tmp_path, convert):
    attrs = {
        "units": "days since 2000-01-01",
        "calendar": "noleap",
        "bounds": "tb",
        "_FillValue": -1.0,
    }
    files = [
        save_raw(
            tmp_path / f"{i}.nc",
            {
                "time": (("time",), steps, attrs),
                "tb": (("time", "nv"), np.add.outer(steps, [0, 0.5]), {}),
            },
        )
        for i, steps in enumerate(([0.0, 1, 2], [3.0, -1, 5]))
    ]
    assert "decode_times=False" in convert(files, decode_times=False)


@pytest.mark.parametrize(
    "asked", [{"chunks": (2, -1, 9)}, {"chunksizes": [2, 3, 4]}, {"chunks": {"time": 2}}]
)
def test_a_variable_has_its_own_chunks_also_after_an_append(tmp_path, target, asked):
    files = save_all([maps(3 * i, names=("tas", "pr")) for i in range(3)], tmp_path)
    encoding = {"tas": asked, "time": {"chunks": 4}}
    serial.netcdf(files[:2], target, chunks={"time": 3}, shards={"time": 6}, encoding=encoding)
    serial.netcdf(files, target, if_exists="append")
    group = zarr.open_group(target)
    assert [group[n].chunks for n in ("tas", "pr", "time")] == [(2, 3, 4), (3, 3, 4), (4,)]
    assert group["tas"].shards == (6, 3, 4)
    assert_equal(stored(target), joined(files))


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({"compressor": None}, ()),
        ({"compressor": numcodecs.Zstd(3)}, ("zstd",)),
        ({"compressors": [zarr.codecs.GzipCodec(level=2)]}, ("gzip",)),
        ({"compressor": "lz4"}, ("lz4",)),
    ],
)
@pytest.mark.parametrize("zarr_format", [3, 2])
def test_a_variable_has_its_own_compressor(tmp_path, target, asked, expected, zarr_format):
    files = save_all([maps(3 * i, names=("tas", "pr")) for i in range(2)], tmp_path)
    serial.netcdf(files[:1], target, encoding={"tas": asked}, zarr_format=zarr_format)
    serial.netcdf(files, target, if_exists="append")
    group = zarr.open_group(target)
    found = [repr(codec).lower() for codec in group["tas"].compressors]
    assert all(name in text for name, text in zip(expected, found, strict=True))
    assert group["tas"].compressors != group["pr"].compressors
    assert_equal(stored(target), joined(files))


@pytest.mark.parametrize("options", [{}, {"materialize": "memory", "shards": {"time": 8}}])
def test_keepbits_rounds_as_numcodecs_does_also_in_an_append(tmp_path, target, options):
    random = np.random.default_rng(0)
    height = ("lat", "lon"), random.random((3, 4))
    datasets = [(maps(3 * i) * random.random()).assign(height=height) for i in range(2)]
    files = save_all(datasets, tmp_path)
    encoding = {"tas": {"keepbits": 5}, "height": {"keepbits": 2}}
    serial.netcdf(files[:1], target, encoding=encoding, chunks={"time": 2}, **options)
    serial.netcdf(files[1:], target, if_exists="append")
    for name, own in encoding.items():
        codec, values = numcodecs.BitRound(**own), joined(files)[name].values
        expected = codec.decode(codec.encode(values.copy())).reshape(values.shape)
        assert not np.array_equal(expected, values)
        np.testing.assert_array_equal(stored(target)[name], expected, strict=True)
        assert stored(target)[name].keepbits == own["keepbits"]
        assert not zarr.open_group(target)[name].filters


def test_keepbits_makes_and_unmakes_no_missing_or_invalid_value(tmp_path, target):
    all_ones = np.array(0x7FFFFFFF, "u4").view("f4")
    numbers = np.array([-999, all_ones, np.inf, np.finfo("f4").max, 1.01, -4.9, 2.1], "f4")
    attrs = {"_FillValue": np.float32(-999), "missing_value": np.float32(1), "valid_min": -4.95}
    file = raw_file(tmp_path / "a.nc", 0, numbers, attrs)
    serial.netcdf([file], target, encoding={"v": {"keepbits": 2}})
    np.testing.assert_array_equal(zarr.open_group(target)["v"][:], [*numbers[:-1], 2])


@pytest.mark.parametrize("zarr_format", [3, slow(2)])
@pytest.mark.parametrize("dtype", ["u1", slow("u2")])
def test_unsigned_numbers_that_are_meant_as_signed_open_in_xarray(tmp_path, dtype, zarr_format):
    fill = np.iinfo(dtype).max
    files = [tmp_path / "0.nc", tmp_path / "1.nc"]
    for number, path in enumerate(files):
        with netCDF4.Dataset(path, "w") as file:
            file.createDimension("time", None)
            file.createVariable("time", "i4", "time")[:] = 3 * number + np.arange(3)
            variable = file.createVariable("v", dtype, "time", fill_value=fill)
            variable[:] = [1, fill - 1, fill]
            variable._Unsigned = "false"
    store, copy = tmp_path / "store.zarr", tmp_path / "copy.zarr"
    for file in files:
        serial.netcdf([file], store, zarr_format=zarr_format, if_exists="append")
    serial.netcdf([store], copy, zarr_format=zarr_format)
    for path in (store, copy):
        np.testing.assert_array_equal(xr.open_zarr(path).v, [1, -2, np.nan] * 2)
