"""GRIB files that are cut by run, member or lead time make one store. The reference is ecCodes."""

import numpy as np
import pytest

from beam_io import SchemaConflict
from beam_io.netcdf.compute.selecting import Selection
from tests.support import serial
from tests.support.climate import assert_no_store, stored
from tests.support.grib import (
    aloft,
    assert_has_every_message,
    member,
    message,
    opened,
    rain,
    write_all,
)

slow = pytest.mark.slow
MAP = ("latitude", "longitude")
FULL = {"full_names": True}


def converted(folder, *files, **options):
    """Returns the store's root group and the job's notes."""
    result = serial.netcdf(paths := write_all(folder, *files), folder / "a.zarr", **options)
    return assert_has_every_message(folder / "a.zarr", *paths), "\n".join(result.notes)


def forecasts(days=(1,), numbers=(1,), steps=(0,)):
    return [
        [member(100 * day + 20 * number + step, number, dataDate=20200100 + day, step=step)]
        for step in steps
        for day in days
        for number in numbers
    ]


@pytest.mark.parametrize(
    ("cut", "concat_dim", "dims"),
    [
        ({"steps": (12, 0, 6)}, None, ("step",)),
        ({"numbers": (2, 1)}, None, ("number",)),
        ({"days": (1, 2), "steps": (0, 6)}, None, ("step", "time")),
        ({"days": (1, 2), "steps": (0, 6)}, ["time", "step"], ("time", "step")),
        ({"days": (1, 2), "numbers": (1, 2), "steps": (0, 6)}, None, ("number", "step", "time")),
        pytest.param(
            {"days": (1, 2), "numbers": (1, 2), "steps": (0, 6)},
            ["time", "number", "step"],
            ("time", "number", "step"),
            marks=slow,
        ),
    ],
)
def test_files_by_run_member_or_lead_time_find_their_place(tmp_path, cut, concat_dim, dims):
    store, _ = converted(tmp_path, *forecasts(**cut), concat_dim=concat_dim)
    assert store.t.dims == (*dims, *MAP)
    assert (store.valid_time == store.time + store.step).all()


def test_files_by_level_find_their_place(tmp_path):
    store, _ = converted(tmp_path, [aloft(1, 500)], [aloft(2, 850)])
    assert store.t.dims == ("isobaricInhPa", *MAP)


@pytest.mark.parametrize("per_member", [False, True])
def test_a_member_that_lacks_a_step_gets_a_warning(tmp_path, per_member):
    members = forecasts(steps=(0, 6, 12)), forecasts(numbers=(2,), steps=(0, 12))
    joined = [[one for (one,) in own] for own in members]
    files = joined if per_member else [*members[0], *members[1]]
    store, notes = converted(tmp_path, *files)
    assert store.t.dims == ("number", "step", *MAP) and "Warning: 't' is absent" in notes


def test_a_forgotten_file_of_a_run_is_refused(tmp_path, target):
    with pytest.raises(SchemaConflict, match="'t' is absent where no file lies"):
        serial.netcdf(write_all(tmp_path, *forecasts((1, 2), steps=(0, 6))[:-1]), target)


def t2m(step, **keys):
    return message(step, shortName="2t", step=step, **keys)


def test_a_field_has_one_name_at_every_lead_time(tmp_path):
    """Step 0 lacks the rain and fits cfgrib's names. The bucket is emptied every six hours."""
    store, notes = converted(
        tmp_path,
        [t2m(0), aloft(1, 500)],
        [t2m(6), aloft(2, 500, step=6), rain(3, "0-6"), rain(3, "0-6")],
        [t2m(9), aloft(4, 500, step=9), rain(5, "6-9"), rain(6, "0-9")],
        [t2m(12), aloft(7, 500, step=12), rain(8, "0-12"), rain(9, "6-12")],
    )
    firsts = {name: field[:, 0, 0].fillna(-1).values.tolist() for name, field in store.items()}
    assert firsts == {
        "t2m": [0, 6, 9, 12],
        "t_isobaricInhPa": [1, 2, 4, 7],
        "tp_accum": [-1, 3, 6, 8],
        "tp_accum_shorter": [-1, -1, 5, 9],
    }
    assert "Warning: 'tp_accum' is absent" in notes


def test_files_that_each_fit_cfgrib_keep_its_names(tmp_path):
    store, _ = converted(tmp_path, [t2m(0)], [t2m(6), rain(1, "0-6")], [t2m(12), rain(2, "6-12")])
    assert set(store.data_vars) == {"t2m", "tp"} and "heightAboveGround" in store.coords


def test_periods_of_changing_length_are_one_variable_that_says_so(tmp_path):
    files = [rain(1, "0-3")], [rain(2, "0-6")], [rain(3, "6-9")]
    store, notes = converted(tmp_path, *files)
    assert list(store.data_vars) == ["tp"] and "different lengths (hours 0-3, 0-6, 6-9)" in notes
    store, notes = converted(tmp_path, *files, open_kwargs=FULL, if_exists="replace")
    assert (store.tp_accum_start / np.timedelta64(1, "h")).values.tolist() == [
        0,
        0,
        6,
    ] and "different" not in notes


def height(value, level):
    return message(value, shortName="q", typeOfLevel="heightAboveGround", level=level)


@pytest.mark.parametrize(
    ("files", "names"),
    [
        ([[t2m(0)], [message(1, shortName="10u")]], "t2m u10"),
        ([[message(1)], [aloft(2, 500), aloft(3, 850)]], "t t_isobaricInhPa"),
        (
            [[height(1, 80), height(2, 120)], [t2m(0)]],
            "q_heightAboveGround_80 q_heightAboveGround_120 t2m",
        ),
    ],
)
def test_files_whose_short_names_clash_get_the_full_ones(tmp_path, files, names):
    assert set(converted(tmp_path, *files)[0].data_vars) == set(names.split())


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
        return [
            [message(i, dataDate=20200101 + i, **shared, **{key: v})] for i, v in enumerate(own)
        ]

    with pytest.raises(SchemaConflict, match=f"_{values[0]}' is absent"):
        serial.netcdf(write_all(tmp_path, *days(*values)), target)
    store, _ = converted(tmp_path, *days(values[0], values[0]))
    assert [field.attrs[f"GRIB_{key}"] for field in store.values()] == [values[0]]


@slow
def test_a_field_that_has_a_rival_in_one_file_only_is_refused(tmp_path, target):
    first, later = ([t2m(step, backgroundProcess=n) for n in (1, 2)] for step in (0, 6))
    with pytest.raises(SchemaConflict, match="several fields that would be called 't2m'"):
        serial.netcdf(files := write_all(tmp_path, first, later[:1]), target)
    serial.netcdf(files, target, open_kwargs={"filter_by_keys": {"backgroundProcess": 1}})
    assert stored(target).t2m.sizes["step"] == 2


@slow
def test_loaded_files_that_are_named_unalike_are_refused(tmp_path, target):
    files = write_all(tmp_path, [aloft(1, 500)], [aloft(2, 500, step=6), message(3, step=6)])
    with pytest.raises(SchemaConflict, match="full_names"):
        serial.netcdf(files, target, step=lambda ds: ds.load())
    assert_no_store(target)
    serial.netcdf(files, target, step=lambda ds: ds.load(), open_kwargs=FULL)
    assert_has_every_message(target, *files)


@pytest.mark.parametrize("name", ["tp", "tp_accum"])
def test_either_name_selects_a_field_in_all_files(tmp_path, target, name):
    files = write_all(
        tmp_path, [rain(1, "0-6")], [rain(2, "0-9"), t2m(9), message(3, shortName="10u", step=9)]
    )
    opened = [(str(file), serial.open_one(str(file))) for file in files]
    serial.datasets([list(Selection((name,))(element))[-1] for element in opened], target)
    assert list(stored(target).data_vars) == ["tp_accum"]
    assert stored(target).tp_accum[:, 0, 0].values.tolist() == [1, 2]


@slow
def test_a_field_that_is_renamed_in_some_files_only_is_refused(tmp_path, target):
    files = write_all(tmp_path, [aloft(1, 500)], [aloft(2, 500, step=6), message(3, step=6)])

    def renamed(dataset):
        return dataset.rename({name: "air" for name in dataset if "isobaric" in name})

    with pytest.raises(SchemaConflict, match="One field is called t_isobaricInhPa in"):
        serial.netcdf(files, target, step=renamed)
    serial.netcdf(files, target, step=renamed, open_kwargs=FULL)
    assert stored(target).air[:, 0, 0].values.tolist() == [1, 2]


def hours(*wanted, analyses=False):
    """As in ERA5, hours since the first run. A run starts every third hour, and has three steps."""
    found = []
    for hour in wanted:
        run, step = divmod(hour - 1, 3)
        found += [rain(hour, f"{step}-{step + 1}", dataTime=300 * run)]
        found += [t2m(0, dataTime=100 * hour)] if analyses else []
    return found


@pytest.mark.parametrize("ends", [(5, 10), (4, 8, 13), (4, 9)])
def test_files_that_share_a_run_but_no_hour_keep_every_step(tmp_path, ends):
    files = [hours(*range(a + 1, b + 1)) for a, b in zip((0, *ends), ends, strict=False)]
    store, _ = converted(tmp_path, *files, chunks={"time": 2})
    assert store.tp.dims == ("time", "step", *MAP) and store.tp[..., 0, 0].count() == ends[-1]


@slow
def test_analyses_and_forecasts_with_other_times_become_groups(tmp_path):
    converted(tmp_path, hours(*range(1, 6), analyses=True), hours(*range(6, 11), analyses=True))
    groups = opened(tmp_path / "a.zarr")
    assert groups["/analysis"].t2m.shape == (10, 3, 4)
    assert groups["/forecast"].tp_accum.shape == (4, 3, 3, 4)


def test_files_that_share_an_hour_overlap(tmp_path, target):
    with pytest.raises(SchemaConflict, match="Files overlap along 'time'"):
        serial.netcdf(write_all(tmp_path, hours(*range(1, 6)), hours(*range(5, 11))), target)


@slow
@pytest.mark.parametrize("listed", [slice(None), slice(1, None)])
def test_an_append_does_not_blank_the_first_part_of_a_run(tmp_path, target, listed):
    files = write_all(tmp_path, hours(*range(1, 6)), hours(*range(6, 11)))
    serial.netcdf(files[:1], target)
    with pytest.raises(SchemaConflict, match="first lead times of a run"):
        serial.netcdf(files[listed], target, if_exists="append", accept=["revised-steps"])
    assert_has_every_message(target, files[0])


def test_an_append_takes_the_names_of_the_store(tmp_path, target):
    def day(n, *others):
        return [aloft(n, 500, dataDate=20200100 + n), *others]

    mixed = [day(n, message(9, dataDate=20200100 + n)) for n in (1, 2, 4)]
    files = write_all(tmp_path, *mixed[:2], day(3), mixed[2])
    serial.netcdf(files[:2], target)
    serial.netcdf(files[:3], target, if_exists="append", missing="fill")
    store = assert_has_every_message(target, *files[:3])
    assert store.t_isobaricInhPa[:, 0, 0].values.tolist() == [1, 2, 3]
    serial.netcdf(files[2:3], short := tmp_path / "short.zarr", concat_dim="time")
    with pytest.raises(SchemaConflict, match="The store has cfgrib's names"):
        serial.netcdf(files[3:], short, if_exists="append", missing="fill")


def test_an_append_rounds_finer_messages_to_a_float32_store_with_a_warning(tmp_path, target):
    fine = 1000 + np.arange(12) / 7
    days = [[message(fine + n, dataDate=20200100 + n, bitsPerValue=24)] for n in (1, 2, 3)]
    files = write_all(tmp_path, *days)
    serial.netcdf(files[:2], target, open_kwargs={"values_dtype": "float32"})
    notes = serial.netcdf(files, target, if_exists="append").notes
    assert any("Warning: 't' is rounded to the store's float32" in note for note in notes)
    assert assert_has_every_message(target, *files).t.dtype == "f4"
