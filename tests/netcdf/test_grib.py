"""Every GRIB message is in the store, or the job stops. The reference is ecCodes."""

import gzip
import json
import re

import numpy as np
import pytest

from beam_io import InvalidArgument, SchemaConflict, UnreadableFile, recipes
from tests.support import command, serial
from tests.support.climate import assert_no_store, maps, save, stored

eccodes = pytest.importorskip("eccodes")


def message(value, **keys):
    """A map of three by four points, which all have this value or a little more."""
    handle = eccodes.codes_grib_new_from_samples("regular_ll_sfc_grib2")
    grid = {"Ni": 4, "Nj": 3, "iDirectionIncrement": 10**6, "jDirectionIncrement": 10**6}
    corners = {"latitudeOfFirstGridPoint": 2 * 10**6, "latitudeOfLastGridPoint": 0}
    corners |= {"longitudeOfFirstGridPoint": 0, "longitudeOfLastGridPoint": 3 * 10**6}
    for key, own in (grid | corners | keys).items():
        eccodes.codes_set(handle, key, own)
    eccodes.codes_set_values(handle, value + np.arange(12) / 16)
    data = eccodes.codes_get_message(handle)
    eccodes.codes_release(handle)
    return data


def write(path, *parts):
    path.write_bytes(b"".join(parts))
    return path


def fields_of(path):
    found = []
    eccodes.codes_grib_multi_support_on()
    with open(path, "rb") as file:
        while handle := eccodes.codes_grib_new_from_file(file):
            eccodes.codes_set(handle, "missingValue", 1e30)
            values = eccodes.codes_get_values(handle)
            found.append(np.where(values == 1e30, -1, values).astype("f4").tobytes())
            eccodes.codes_release(handle)
    eccodes.codes_grib_multi_support_off()
    return found


def fields_in(target):
    store = stored(target, decode_timedelta=False)
    points = np.prod([store.sizes.get(d, 1) for d in ("latitude", "longitude", "y", "x", "values")])
    rows = (
        row for v in store.data_vars.values() for row in v.fillna(-1).values.reshape(-1, points)
    )
    return [row.astype("f4").tobytes() for row in rows]


def advice(files, target, **options):
    with pytest.raises(SchemaConflict, match="would be lost") as refusal:
        serial.netcdf(files, target, **options)
    assert_no_store(target)
    return re.findall(r"^  (\{.*\})$", str(refusal.value), re.MULTILINE)


def assert_the_advice_gives_every_message(file, folder):
    found = []
    for i, text in enumerate(advice([file], folder / "refused.zarr")):
        serial.netcdf([file], folder / f"{i}.zarr", open_kwargs=json.loads(text))
        found += fields_in(folder / f"{i}.zarr")
    assert sorted(found) == sorted(fields_of(file))


def rain(value, steps):
    return message(value, productDefinitionTemplateNumber=8, shortName="tp", stepRange=steps)


HEIGHTS = message(1, shortName="10u"), message(2, shortName="10v"), message(3, shortName="2t")
UNKNOWN = {"discipline": 0, "parameterCategory": 190}
EAST = {"longitudeOfFirstGridPoint": 10**6, "longitudeOfLastGridPoint": 4 * 10**6}
LOSSY = {
    "heights": HEIGHTS,
    "accumulations": (rain(1, "6-9"), rain(2, "0-9"), rain(3, "0-6")),
    "unknown": [message(n, **UNKNOWN, parameterNumber=200 + n, step=n) for n in (1, 2)],
    "grids": (message(1), message(2, step=6, **EAST)),
    "reissued": (message(1), message(2)),
}


@pytest.mark.parametrize("kind", LOSSY)
def test_messages_that_would_be_lost_are_refused_with_filters_that_work(tmp_path, kind):
    assert_the_advice_gives_every_message(write(tmp_path / "a.grib", *LOSSY[kind]), tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        {"materialize": "memory"},
        {"materialize": "ranges"},
        {"open_kwargs": {"engine": "cfgrib", "backend_kwargs": {"errors": "ignore"}}},
        {"open_kwargs": {"filter_by_keys": {"typeOfLevel": "heightAboveGround"}}},
        {"drop_variables": "u10"},
    ],
)
def test_no_way_of_opening_loses_a_message(tmp_path, target, options):
    assert len(advice([write(tmp_path / "a.grib", *HEIGHTS)], target, **options)) == 2


@pytest.mark.parametrize(("dropped", "kept"), [(["t2m"], slice(2)), (["u10", "v10"], slice(2, 3))])
def test_dropped_variables_need_no_place(tmp_path, target, dropped, kept):
    serial.netcdf([file := write(tmp_path / "a.grib", *HEIGHTS)], target, drop_variables=dropped)
    assert fields_in(target) == fields_of(file)[kept]


@pytest.mark.parametrize("file_type", ["unknown", "grib"])
def test_a_recipe_is_refused_and_takes_the_advice(tmp_path, target, file_type):
    def opened(**kwargs):
        opener = recipes.OpenWithXarray(file_type, xarray_open_kwargs=kwargs)
        return list(serial.Pipeline().create([(0, str(file))]) | opener)

    file = write(tmp_path / "a.grib", *HEIGHTS)
    with pytest.raises(SchemaConflict, match="'t2m' would be lost"):
        opened()
    serial.datasets(opened(**json.loads(advice([file], target)[1])), target)
    assert fields_in(target) == fields_of(file)[2:]


@pytest.mark.slow
def test_the_command_takes_its_own_advice(tmp_path, target):
    arguments = "netcdf", (file := write(tmp_path / "a.grib", *HEIGHTS)), "--target", target
    first, _ = re.findall(r"\{.*\}", command.beam_io(*arguments, status=1).err)
    command.beam_io(*arguments, "--open-kwargs", first)
    assert fields_in(target) == fields_of(file)[:2]


def test_a_filter_that_selects_nothing_is_refused(tmp_path, target):
    options = {"open_kwargs": {"filter_by_keys": {"shortName": "t2m"}}}
    with pytest.raises(SchemaConflict, match=r"No message of .* matches"):
        serial.netcdf([write(tmp_path / "a.grib", *HEIGHTS)], target, **options)
    with pytest.raises(InvalidArgument, match="which is for GRIB"):
        serial.netcdf([save(maps(), tmp_path / "a.nc")], target, **options)


ONE, TWO, THREE = (message(n, step=n) for n in (1, 2, 3))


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
    ],
    ids=["cut", "cut early", "cut in length", "cut inside", "start", "end", "section", "zeros"],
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
    assert fields_in(target) == fields_of(write(tmp_path / "plain.grib", ONE, TWO))


@pytest.mark.parametrize("days", [[1], [1, 2]])
def test_a_file_per_lead_time_converts(tmp_path, target, days):
    files = [
        write(tmp_path / f"{day}-{n}.grib", message(10 * day + n, dataDate=20200100 + day, step=n))
        for n in (0, 6, 12)
        for day in days
    ]
    serial.netcdf(files, target)
    assert fields_in(target) == [field for file in files for field in fields_of(file)]


def test_a_member_that_lacks_a_step_gets_a_warning(tmp_path, target):
    members = (
        message(10 * n + step, productDefinitionTemplateNumber=1, number=n, step=step)
        for n, step in ((1, 0), (1, 6), (2, 0))
    )
    (note,) = serial.netcdf([file := write(tmp_path / "a.grib", *members)], target).notes
    assert note.startswith("Warning: 't' has missing values")
    assert fields_in(target) == [*fields_of(file), np.full(12, -1, "f4").tobytes()]


@pytest.mark.slow
def test_the_corpus_loses_no_message(corpus, tmp_path):
    for file in sorted((corpus / "grib").iterdir()):
        if file.stem in ("fields_with_missing_values", "reduced_gg"):
            serial.netcdf([file], tmp_path / file.stem)
            assert fields_in(tmp_path / file.stem) == fields_of(file)
        elif file.stem.startswith("nam"):  # Its dozens of stores would take most of a minute.
            assert len(advice([file], tmp_path / file.stem)) > 12
        else:
            assert_the_advice_gives_every_message(file, tmp_path / file.stem)


@pytest.mark.parametrize(
    ("key", "values", "shared"),
    [
        ("parameterNumber", (250, 251), {"discipline": 0, "parameterCategory": 1}),
        ("derivedForecast", (0, 4), {"productDefinitionTemplateNumber": 2}),
        ("percentileValue", (10, 90), {"productDefinitionTemplateNumber": 6}),
    ],
)
def test_two_quantities_of_one_name_do_not_become_one_series(tmp_path, target, key, values, shared):
    def days(*own):
        return [message(i, dataDate=20200101 + i, **shared, **{key: v}) for i, v in enumerate(own)]

    def apart(messages):
        return [write(tmp_path / f"{i}.grib", one) for i, one in enumerate(messages)]

    together = write(tmp_path / "both.grib", *days(*values))
    assert_the_advice_gives_every_message(together, tmp_path)
    with pytest.raises(SchemaConflict, match=f"has GRIB_{key} {values[0]} in"):
        serial.netcdf(apart(days(*values)), target)
    files = apart(days(values[0], values[0]))
    serial.netcdf(files, target)
    assert fields_in(target) == [field for file in files for field in fields_of(file)]
