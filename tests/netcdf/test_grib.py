"""Every message of a GRIB file is in the store, or the job stops. The reference is ecCodes."""

import gzip
import pickle

import numpy as np
import pytest
import xarray as xr

from beam_io import (
    InvalidArgument,
    OpenNetCDF,
    SchemaConflict,
    UnreadableFile,
    WriteReferences,
    recipes,
)
from beam_io.netcdf.combiner import DatasetCombiner
from tests.support import command, serial
from tests.support.climate import assert_no_store, maps, save, stored
from tests.support.grib import (
    DEGREE,
    aloft,
    assert_has_every_message,
    eccodes,
    member,
    message,
    rain,
    read,
    write,
)

slow = pytest.mark.slow


def converted(folder, *messages, **options):
    serial.netcdf([file := write(folder / "a.grib", *messages)], folder / "a.zarr", **options)
    return assert_has_every_message(folder / "a.zarr", file)


def layer(value, bottom):
    surfaces = {"typeOfFirstFixedSurface": 106, "typeOfSecondFixedSurface": 106}
    depths = {"scaleFactorOfFirstFixedSurface": 0, "scaledValueOfFirstFixedSurface": 0}
    depths |= {"scaleFactorOfSecondFixedSurface": 2, "scaledValueOfSecondFixedSurface": bottom}
    return message(value, **surfaces, **depths)


HEIGHTS = message(1, shortName="10u"), message(2, shortName="10v"), message(3, shortName="2t")
UNKNOWN = {"discipline": 0, "parameterCategory": 190}
CHANCE = {"productDefinitionTemplateNumber": 5, "probabilityType": 1}
CHANCE |= {"scaleFactorOfLowerLimit": 2**31 - 1, "scaledValueOfLowerLimit": 2**31 - 1}
COARSE = {"Ni": 2, "iDirectionIncrement": 3 * DEGREE}
MIXED = {
    "u10 v10 t2m": HEIGHTS,
    "tp_accum tp_accum_shorter": (rain(1, "6-9"), rain(2, "0-9"), rain(3, "0-6")),
    "unknown_0_190_201 unknown_0_190_202": [
        message(n, **UNKNOWN, parameterNumber=200 + n, step=n) for n in (1, 2)
    ],
    "t t_regular_ll_3x2": (message(1), message(2, **COARSE)),
    "t t_isobaricInhPa": (message(1), aloft(2, 500), aloft(3, 850)),
    "t2m tp_accum": (*(message(n, shortName="2t", step=n) for n in (0, 6)), rain(1, "0-6")),
    "t t_repeat2": (message(1), message(2), message(1)),
    "t_depthBelowLandLayer_0_0.1 t_depthBelowLandLayer_0_0.4": (layer(1, 10), layer(2, 40)),
    "t_backgroundProcess_1 t_backgroundProcess_2": [
        message(n, backgroundProcess=n) for n in (1, 2)
    ],
    "t_probabilityType_1_upperLimit_0.1 t_probabilityType_1_upperLimit_1": [
        message(n, **CHANCE, scaleFactorOfUpperLimit=n, scaledValueOfUpperLimit=1) for n in (1, 0)
    ],
    "t_percentileValue_10 t_percentileValue_90": [
        message(n, productDefinitionTemplateNumber=6, percentileValue=n, step=n) for n in (10, 90)
    ],
}


@pytest.mark.parametrize("names", MIXED)
def test_fields_that_make_no_one_dataset_get_names_that_say_what_differs(tmp_path, names):
    store = converted(tmp_path, *MIXED[names])
    assert set(store.data_vars) == set(names.split())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.grib", "a.zarr"]


def test_the_longer_of_two_accumulations_has_the_plain_name(tmp_path):
    store = converted(tmp_path, rain(1, "6-9"), rain(2, "0-9"))
    assert store.tp_accum.min() == 2 and store.tp_accum_shorter_start == np.timedelta64(6, "h")


@pytest.mark.parametrize(
    "options",
    [
        {"materialize": "memory"},
        {"materialize": "ranges"},
        {"open_kwargs": {"engine": "cfgrib", "backend_kwargs": {"errors": "ignore"}}},
    ],
)
def test_no_way_of_opening_loses_a_message(tmp_path, server, target, options):
    serial.netcdf(server.urls([file := write(tmp_path / "a.grib", *HEIGHTS)]), target, **options)
    assert_has_every_message(target, file)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"drop_variables": ["t2m"]}, slice(2)),
        ({"drop_variables": ["u10", "v10"]}, slice(2, 3)),
        ({"open_kwargs": {"filter_by_keys": {"shortName": ["10u", "10v"]}}}, slice(2)),
    ],
)
def test_what_is_left_out_does_not_change_the_names_of_the_rest(tmp_path, target, options, kept):
    serial.netcdf([write(tmp_path / "a.grib", *HEIGHTS)], target, **options)
    store = assert_has_every_message(target, write(tmp_path / "kept.grib", *HEIGHTS[kept]))
    assert "heightAboveGround" in store.coords


def test_a_recipe_keeps_every_message(tmp_path, target):
    file = write(tmp_path / "a.grib", *HEIGHTS)
    opened = serial.Pipeline().create([(0, str(file))]) | recipes.OpenWithXarray("grib")
    serial.datasets(list(opened), target)
    assert_has_every_message(target, file)


@slow
def test_the_command_keeps_every_message(tmp_path, target):
    command.beam_io("netcdf", file := write(tmp_path / "a.grib", *HEIGHTS), "--target", target)
    assert_has_every_message(target, file)


def test_references_to_grib_are_refused(tmp_path):
    file = write(
        tmp_path / "a.grib", *(message(n, "reduced_gg_pl_32_grib2", {}, step=n) for n in range(60))
    )
    opened = serial.Pipeline().create([str(file)]) | OpenNetCDF()
    with pytest.raises(SchemaConflict, match="GRIB"):
        serial.Run(opened, WriteReferences(str(tmp_path / "a.json"))).finish()


def test_options_that_cannot_apply_are_refused(tmp_path, target):
    file = write(tmp_path / "a.grib", *HEIGHTS)
    options = {"open_kwargs": {"filter_by_keys": {"shortName": "t2m"}}}
    with pytest.raises(SchemaConflict, match=r"No message of .* matches"):
        serial.netcdf([file], target, **options)
    with pytest.raises(InvalidArgument, match="which is for GRIB"):
        serial.netcdf([save(maps(), tmp_path / "a.nc")], target, **options)
    with pytest.raises(InvalidArgument, match="'sqeeze', which does not apply to GRIB"):
        serial.netcdf([file], target, open_kwargs={"engine": "cfgrib", "sqeeze": False})


@pytest.mark.parametrize(
    "kwargs",
    [
        {},
        {"squeeze": False},
        {"decode_times": False, "decode_timedelta": False},
        {"time_dims": ["valid_time"], "filter_by_keys": {"step": 6}},
        {"encode_cf": ["parameter"], "read_keys": ["bitsPerValue"]},
        {"extra_coords": {"stepRange": "step"}, "coords_as_attributes": ["number"]},
    ],
)
def test_a_file_that_cfgrib_reads_whole_gives_its_dataset(tmp_path, kwargs):
    messages = (
        aloft(day + step + level, level, shortName=name, dataDate=20200100 + day, step=step)
        for name in "tu"
        for day in (1, 2)
        for step in (0, 6)
        for level in (500, 850)
    )
    file, kwargs = str(write(tmp_path / "a.grib", *messages)), {"engine": "cfgrib"} | kwargs
    expected = xr.load_dataset(file, indexpath="", **kwargs)
    del expected.attrs["history"]
    xr.testing.assert_identical(serial.open_one(file, open_kwargs=kwargs).load(), expected)


def test_values_are_decoded_only_where_they_are_written(tmp_path, monkeypatch):
    steps = (message(n, sample="reduced_gg_pl_32_grib2", grid={}, step=n) for n in range(40))
    monkeypatch.setattr(eccodes, "codes_get_values", None)
    dataset = serial.open_one(str(write(tmp_path / "a.grib", *steps)))
    *blocks, _ = DatasetCombiner.of().describe(0, dataset, lambda _: False)
    fields = {block.name: block.values for block in blocks if block.values.sources}
    assert fields["t"].chunks == (1, 6114)
    whole, one = (len(pickle.dumps(fields["t"].cut(((0, n), (0, 6114))))) for n in (39, 1))
    assert one + 38 * 16 < whole < 5000


def test_a_step_may_add_one_lead_time_of_a_field_as_another(tmp_path, target):
    file = write(tmp_path / "a.grib", rain(1, "0-3"), rain(2, "0-6"))
    serial.netcdf([file], target, step=lambda ds: ds.assign(last=ds.tp.variable[-1]))
    assert stored(target)["last"].min() == 2


def sections(data):
    at, found = 16, {}
    while at < len(data) - 4:
        size = int.from_bytes(data[at : at + 4])
        found[data[at + 4]], at = data[at : at + size], at + size
    return found


def test_the_fields_of_one_message_may_share_a_bitmap(tmp_path):
    values = np.where(np.arange(12) % 5, np.arange(12.0), 9999)
    u, v = (
        sections(message(np.minimum(values * n, 9999), shortName=name, bitmapPresent=1))
        for n, name in ((1, "u"), (2, "v"))
    )
    body = b"".join([*u.values(), v[4], v[5], b"\0\0\0\x06\x06\xfe", v[7], b"7777"])
    store = converted(tmp_path, b"GRIB\xff\xff\0\x02" + (len(body) + 16).to_bytes(8) + body)
    assert store.v.isnull().sum() == 3 and store.v.max() == 22


WESTWARD = {"longitudeOfFirstGridPoint": 3 * DEGREE, "longitudeOfLastGridPoint": 0}
NORTHWARD = {"latitudeOfFirstGridPoint": 0, "latitudeOfLastGridPoint": 2 * DEGREE}
LAMBERT = {"gridDefinitionTemplateNumber": 30, "Nx": 4, "Ny": 3, "Dx": 10**8, "Dy": 10**8}
LAMBERT |= dict.fromkeys(("latitudeOfFirstGridPoint", "LaD", "Latin1", "Latin2"), 40 * DEGREE)
LAMBERT |= {"longitudeOfFirstGridPoint": 0, "LoV": 0, "shapeOfTheEarth": 6}


@pytest.mark.parametrize(
    "keys",
    [
        {"iScansNegatively": 1, **WESTWARD},
        {"jScansPositively": 1, **NORTHWARD},
        {"jPointsAreConsecutive": 1},
        *({"grid": LAMBERT, "scanningMode": mode} for mode in (64, 0, 96, 80)),
        {"packingType": "grid_ccsds"},
        {"packingType": "grid_complex"},
    ],
    ids=lambda keys: str({key: value for key, value in keys.items() if key != "grid"}),
)
def test_each_value_lies_where_eccodes_puts_it(tmp_path, keys):
    converted(tmp_path, message(1, **keys))


def test_rows_that_alternate_are_turned(tmp_path, target):
    serial.netcdf([write(tmp_path / "a.grib", message(0, alternativeRowScanning=1))], target)
    assert (16 * stored(target).t.values).tolist() == [[0, 1, 2, 3], [7, 6, 5, 4], [8, 9, 10, 11]]


@pytest.mark.parametrize(
    ("keys", "dtype"),
    [
        ({"bitsPerValue": 12}, "f4"),
        ({"bitsPerValue": 24}, "f8"),
        ({"packingType": "grid_ieee", "precision": 2}, "f8"),
    ],
)
def test_a_message_that_is_finer_than_float32_keeps_its_precision(tmp_path, keys, dtype):
    store = converted(tmp_path, message(1000 + np.arange(12) / 7, **keys))
    ((*_, values),) = read(tmp_path / "a.grib")
    assert store.t.dtype == dtype and store.t.values.ravel().tolist() == values.tolist()


@pytest.mark.parametrize("keys", [{}, {"bitmapPresent": 1}, {"packingType": "grid_complex"}])
@pytest.mark.parametrize("sample", ["regular_ll_sfc_grib2", "regular_ll_sfc_grib1"])
def test_a_part_of_a_large_message_of_16_bits_equals_eccodes(tmp_path, sample, keys):
    grid = {"Ni": 360, "Nj": 181, "bitsPerValue": 16, "longitudeOfLastGridPointInDegrees": 359}
    grid |= {"latitudeOfFirstGridPointInDegrees": 90, "latitudeOfLastGridPointInDegrees": -90}
    grid |= {"iDirectionIncrementInDegrees": 1, "jDirectionIncrementInDegrees": 1}
    noise = np.random.default_rng(0).normal(280, 9, 360 * 181)
    noise[::7] = 9999 if "bitmapPresent" in keys else noise[::7]
    keys = {} if "1" in sample and "packingType" in keys else keys
    file = write(tmp_path / "a.grib", message(noise, sample, grid, **keys))
    ((*_, values),) = read(file)
    (field,) = serial.open_one(str(file)).data_vars.values()
    np.testing.assert_array_equal(
        field[5:90, 3::2], values.reshape(181, 360)[5:90, 3::2].astype("f4")
    )


ONE, TWO, THREE = (message(n, step=n) for n in (1, 2, 3))
OLD = message(1, sample="regular_ll_sfc_grib1", grid={})


@pytest.mark.parametrize(
    "rest",
    [
        TWO[:-10],
        TWO[:2],
        TWO[:6],
        TWO[:50] + THREE,
        b"XXXX" + TWO[4:] + THREE,
        TWO[:-4] + b"0000" + THREE,
        TWO[:16] + b"\xff" * 4 + TWO[20:] + THREE,
        bytes(10**5),
        TWO[:30] + b"\x0d" + TWO[31:],
        TWO.replace(five := sections(TWO)[5], five[:19] + b"\x20" + five[20:]),
        OLD[:-10],
        OLD[:8] + b"\x01" + OLD[9:],
    ],
    ids="cut early length inside start end section zeros month bits cut-1 section-1".split(),  # noqa: SIM905
)
def test_a_truncated_or_damaged_file_is_refused(tmp_path, target, rest):
    with pytest.raises(UnreadableFile, match=r"a\.grib is (truncated|damaged)"):
        serial.netcdf([write(tmp_path / "a.grib", ONE, rest)], target)
    assert_no_store(target)


@pytest.mark.parametrize(
    "data",
    [
        b"****0000017777****\nHTXA50 EGRR 010000\r\r\n" + ONE + b"\r\r\n\x03\x01NNNN" + TWO,
        ONE + bytes(90) + TWO + bytes(7),
        ONE + TWO + ONE,
        gzip.compress(ONE + TWO),
    ],
    ids=["bulletin", "padded", "copy", "gzipped"],
)
def test_an_odd_file_converts(tmp_path, target, data):
    serial.netcdf([write(tmp_path / "a.grib", data)], target)
    store = assert_has_every_message(target, write(tmp_path / "plain.grib", ONE, TWO))
    assert list(store.data_vars) == ["t"] and "surface" in store.coords


@slow
def test_a_first_edition_message_of_over_16_megabytes_converts(tmp_path, target):
    grid = {"Ni": 3600, "Nj": 1801, "iDirectionIncrement": 100, "jDirectionIncrement": 100}
    grid |= {"latitudeOfFirstGridPoint": 90000, "latitudeOfLastGridPoint": -90000}
    grid |= {"longitudeOfLastGridPoint": 359900, "bitsPerValue": 24}
    serial.netcdf([write(tmp_path / "a.grib", message(0, "regular_ll_sfc_grib1", grid))], target)
    (field,) = stored(target).data_vars.values()
    np.testing.assert_array_equal(field.values.ravel(), np.arange(3600 * 1801) / 16)


def test_a_member_that_lacks_a_step_gets_a_warning(tmp_path, target):
    members = (member(10 * n + step, n, step=step) for n, step in ((1, 0), (1, 6), (2, 0)))
    (note,) = serial.netcdf([file := write(tmp_path / "a.grib", *members)], target).notes
    assert note.startswith("Warning: 't' has missing values")
    assert_has_every_message(target, file)


@slow
def test_the_corpus_equals_eccodes_message_by_message(corpus, tmp_path):
    files = sorted((corpus / "grib").iterdir())
    assert len(files) >= 7
    for file in files:
        serial.netcdf([file], tmp_path / file.stem)
        assert_has_every_message(tmp_path / file.stem, file)
