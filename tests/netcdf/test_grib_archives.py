"""GRIB files that are cut by run, member or lead time make one store. The reference is ecCodes."""

import shutil

import numpy as np
import pytest
from msgspec import structs

from beam_io import SchemaConflict
from beam_io.netcdf.compute.selecting import Selection
from tests.support import serial
from tests.support.climate import assert_no_store, stored
from tests.support.grib import (
    DEGREE,
    GRID,
    aloft,
    assert_has_every_message,
    member,
    message,
    opened,
    rain,
    write,
    write_all,
)

pytestmark = pytest.mark.slow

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
        (
            {"days": (1, 2), "numbers": (1, 2), "steps": (0, 6)},
            ["time", "number", "step"],
            ("time", "number", "step"),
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


def in_hours(variable):
    return (variable / np.timedelta64(1, "h")).fillna(-1).values.tolist()


@pytest.mark.parametrize("name", ["tp", "tp_accum"])
@pytest.mark.parametrize("one_file", [False, True])
def test_periods_of_changing_length_are_one_variable_that_has_their_starts(
    tmp_path, name, one_file
):
    files = [rain(1, "0-3")], [rain(2, "0-6")], [rain(3, "6-9")]
    files = [[one for (one,) in files]] if one_file else files
    store, notes = converted(tmp_path, *files, open_kwargs={"full_names": name != "tp"})
    assert list(store.data_vars) == [name] and "Warning" not in notes
    assert in_hours(store[name][f"{name}_start"]) == [0, 0, 6]


def buckets(folder):
    """As in GFS, the bucket is emptied every six hours, and step 0 has none."""
    steps = [[t2m(end), rain(end, f"{(end - 1) // 6 * 6}-{end}")] for end in (3, 6, 9, 12)]
    return write_all(folder, [t2m(0)], *steps)


def test_a_store_without_starts_is_rebuilt_for_periods_that_need_them(tmp_path, target):
    files = buckets(tmp_path)
    serial.netcdf(files[:3], target)
    assert "tp_start" not in stored(target)
    with pytest.raises(SchemaConflict, match=r"(?s)hours 0-3, 0-6, 6-9.*--accept meanings"):
        serial.netcdf(files[3:4], target, if_exists="append")
    serial.netcdf(files[:4], target, if_exists="replace")
    serial.netcdf(files[3:], target, if_exists="append")
    assert in_hours(assert_has_every_message(target, *files).tp_start) == [-1, 0, 0, 6, 6]


def test_a_store_without_starts_takes_any_period_once_that_is_accepted(tmp_path, target):
    files = buckets(tmp_path)
    serial.netcdf(files[:3], target)
    serial.netcdf(files[3:4], target, if_exists="append", accept=["meanings"])
    notes = serial.netcdf(files[4:], target, if_exists="append").notes
    assert any("Warning: 'tp' covers periods of different lengths" in note for note in notes)
    assert_has_every_message(target, *files)


def editions(days, *names):
    """The first two days are in GRIB 1, as ECMWF writes it, and later ones in GRIB 2."""
    coarse = {key: n // 1000 if n >= DEGREE else n for key, n in GRID.items()}
    forms = (("regular_ll_sfc_grib1", coarse) if day < 3 else () for day in days)
    return [
        [
            message(10 * day + i, *form, shortName=n, dataDate=20200100 + day)
            for i, n in enumerate(names)
        ]
        for day, form in zip(days, forms, strict=True)
    ]


@pytest.mark.parametrize(
    "names",
    [
        {"2t": "t2m", "10u": "u10", "msl": "msl", "sp": "sp"},
        {"sp": "sp"},
        {"2t": "t2m"},
        {"tcwv": "tcwv"},
    ],
)
def test_a_series_goes_on_in_the_second_edition(tmp_path, target, names):
    files = write_all(tmp_path, *editions((1, 2, 3, 4), *names))
    serial.netcdf(files[:3], target)
    serial.netcdf(files[3:], target, if_exists="append")
    assert {name: field[:, 0, 0].values.tolist() for name, field in stored(target).items()} == {
        name: [10 * day + i for day in (1, 2, 3, 4)] for i, name in enumerate(names.values())
    }


@pytest.mark.parametrize(("name", "options"), [("sp", {}), ("msl", FULL)])
def test_a_store_of_the_first_edition_takes_the_second(tmp_path, target, name, options):
    files = write_all(tmp_path, *editions((1, 2, 3), name))
    for listed in (files[:2], files[2:]):
        serial.netcdf(listed, target, icechunk=True, if_exists="update", open_kwargs=options)
    assert opened(tip(target))["/"][name][:, 0, 0].values.tolist() == [10, 20, 30]


def test_a_surface_field_of_the_first_edition_is_not_continued_aloft(tmp_path, target):
    files = write_all(tmp_path, *editions((1, 2), "t"), [aloft(3, 500, dataDate=20200103)])
    with pytest.raises(SchemaConflict, match="'t_isobaricInhPa' is absent"):
        serial.netcdf(files, target)


def run(hour, *steps, day=1):
    when = {"dataDate": 20200100 + day, "dataTime": 100 * hour}
    return [message(1000 * day + 20 * hour + step, step=step, **when) for step in steps]


@pytest.mark.parametrize(
    ("short", "per_run"),
    [((0, 6), True), ((0, 6), False), ((3, 6, 12, 18), True)],
)
def test_runs_may_have_different_lead_times(tmp_path, short, per_run):
    runs = run(0, 0, 6, 12), run(6, *short), run(12, 0, 6, 12)
    store, notes = converted(tmp_path, *(runs if per_run else ([m] for r in runs for m in r)))
    assert in_hours(store.step) == sorted({0, 6, 12, *short}) and store.sizes["time"] == 3
    assert "Warning: 't' is absent" in notes
    present = store.t[..., 0, 0].notnull()
    assert (store.valid_time == store.time + store.step).where(present, True).all()


def test_lead_times_that_a_step_has_reversed_keep_their_values(tmp_path, target):
    files = write_all(tmp_path, run(0, 0, 6, 12), run(6, 0, 6))
    serial.netcdf(files, target, step=lambda ds: ds.isel(step=slice(None, None, -1)))
    assert_has_every_message(target, *files)


@pytest.mark.parametrize("steps", [(0, 12), (6, 12)])
def test_a_run_that_lacks_a_file_before_its_last_is_refused(tmp_path, target, steps):
    files = write_all(tmp_path, *([one] for one in run(0, 0, 6, 12) + run(6, *steps)))
    with pytest.raises(SchemaConflict, match="'t' is absent where no file lies"):
        serial.netcdf(files, target)


@pytest.mark.parametrize("options", [{}, FULL])
@pytest.mark.parametrize(
    "how", [{"if_exists": "append"}, {"if_exists": "update", "icechunk": True}]
)
def test_a_store_of_runs_with_different_lead_times_takes_more(tmp_path, target, options, how):
    def with_rain(hour, *steps, day=1):
        when = {"dataDate": 20200100 + day, "dataTime": 100 * hour}
        return [rain(100 * day + hour + n, f"0-{n}", **when) for n in steps]

    hours = [(hour, day) for day in (1, 2) for hour in (0, 6, 12, 18)]
    runs = (with_rain(h, *(6, 12, 18)[: 2 if h % 12 else 3], day=day) for h, day in hours)
    files = write_all(tmp_path, *runs)
    for listed in (files[:2], files[2:3], files[3:4], files[:6], files[4:]):
        serial.netcdf(listed, target, open_kwargs=options, **how)
    assert_has_every_message(tip(target) if "icechunk" in how else target, *files)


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


def test_a_field_that_has_a_rival_in_one_file_only_is_refused(tmp_path, target):
    first, later = ([t2m(step, backgroundProcess=n) for n in (1, 2)] for step in (0, 6))
    with pytest.raises(SchemaConflict, match="several fields that would be called 't2m'"):
        serial.netcdf(files := write_all(tmp_path, first, later[:1]), target)
    serial.netcdf(files, target, open_kwargs={"filter_by_keys": {"backgroundProcess": 1}})
    assert stored(target).t2m.sizes["step"] == 2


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


def test_analyses_and_forecasts_with_other_times_become_groups(tmp_path):
    converted(tmp_path, hours(*range(1, 6), analyses=True), hours(*range(6, 11), analyses=True))
    groups = opened(tmp_path / "a.zarr")
    assert groups["/analysis"].t2m.shape == (10, 3, 4)
    assert groups["/forecast"].tp_accum.shape == (4, 3, 3, 4)


def test_files_that_share_an_hour_overlap(tmp_path, target):
    with pytest.raises(SchemaConflict, match="Files overlap along 'time'"):
        serial.netcdf(write_all(tmp_path, hours(*range(1, 6)), hours(*range(5, 11))), target)


def months(folder, analyses=False):
    """Each shares a run with the next."""
    spans = (1, 6), (6, 11), (11, 17)
    return write_all(folder, *(hours(*range(*span), analyses=analyses) for span in spans))


def tip(repository):
    icechunk = pytest.importorskip("icechunk")
    storage = icechunk.local_filesystem_storage(str(repository))
    return icechunk.Repository.open(storage).readonly_session("main").store


@pytest.mark.parametrize(
    "options",
    [
        {"if_exists": "append"},
        {"if_exists": "update"},
        {"if_exists": "append", "overlap": "first"},
        {"if_exists": "update", "overlap": "last"},
    ],
)
def test_the_next_month_completes_a_stored_run(tmp_path, target, options):
    files = months(tmp_path, analyses="overlap" not in options)
    serial.netcdf(files[:1], target, icechunk=True, **options)
    with pytest.raises(SchemaConflict, match="list the file that has the others too"):
        serial.netcdf(files[1:], target, **options)
    serial.netcdf(files[:2], target, **options)
    serial.netcdf(files[1:], target, **options)
    assert_has_every_message(tip(target), *files)


def test_a_reissued_month_does_not_blank_its_neighbours(tmp_path, target):
    files = months(tmp_path)
    serial.netcdf(files, target, icechunk=True)
    write(files[1], rain(99, "2-3", dataTime=300), *hours(*range(7, 11)))
    for alone in (files[1:], files[:2]):
        with pytest.raises(SchemaConflict, match="only some lead times of a run"):
            serial.netcdf(alone, target, if_exists="update")
    with pytest.raises(SchemaConflict, match="An append overwrites nothing"):
        serial.netcdf(files, target, if_exists="append")
    serial.netcdf(files, target, if_exists="update")
    assert_has_every_message(tip(target), *files)


def test_copied_files_that_share_runs_are_known_again(tmp_path, target):
    serial.netcdf(files := months(tmp_path), target)
    copies = [shutil.copy(file, f"{file}.copy") for file in files]
    serial.netcdf(copies, target, if_exists="append")
    assert_has_every_message(target, *files)


def test_plain_zarr_takes_the_next_month_along_one_axis_of_hours(tmp_path, target):
    files = months(tmp_path)
    serial.netcdf(files[:1], target)
    with pytest.raises(SchemaConflict, match=r"(?s)first lead times of a run.*valid_time"):
        serial.netcdf(files, target, if_exists="append", accept=["revised-steps"])
    assert_has_every_message(target, files[0])
    hourly = {"engine": "cfgrib", "time_dims": ["valid_time"]}
    serial.netcdf(files[:2], target, if_exists="replace", open_kwargs=hourly)
    serial.netcdf(files[2:], target, if_exists="append", open_kwargs=hourly)
    assert stored(target).tp[:, 0, 0].values.tolist() == list(range(1, 17))
    assert (np.diff(stored(target).valid_time) == np.timedelta64(1, "h")).all()


@pytest.mark.parametrize("overlap", ["first", "last"])
def test_overlap_leaves_out_no_message_that_the_chosen_file_lacks(tmp_path, overlap):
    converted(tmp_path, hours(*range(1, 9)), hours(*range(5, 14)), overlap=overlap)


def test_a_file_with_a_part_of_one_run_is_refused_by_name(tmp_path, target):
    with pytest.raises(SchemaConflict, match=r"1\.grib"):
        serial.netcdf(write_all(tmp_path, hours(*range(1, 5)), hours(5, 6)), target)


@pytest.mark.parametrize("steps", [(0,), (0, 6)])
def test_a_store_of_one_run_is_told_how_to_take_more(tmp_path, target, steps):
    runs = [own for day in (1, 2) for own in forecasts((day,), steps=steps)]
    files, dims = write_all(tmp_path, *runs), ["time", "step"][: len(steps)]
    serial.netcdf(first := files[: len(steps)], target)
    with pytest.raises(SchemaConflict, match=r"a concat_dim|--concat-dim time,step"):
        serial.netcdf(files, target, if_exists="append")
    serial.netcdf(first, target, if_exists="replace", concat_dim=dims)
    serial.netcdf(files, target, if_exists="append")
    store = assert_has_every_message(target, *files)
    assert (store.valid_time == store.time + store.step).all()


def test_later_lead_times_may_start_their_periods_later(tmp_path, target):
    files = write_all(tmp_path, [rain(1, "0-3")], [rain(2, "0-6")], [rain(3, "6-9")])
    serial.netcdf(files[:2], target, open_kwargs=FULL)
    serial.netcdf(files, target, open_kwargs=FULL, if_exists="append")
    assert_has_every_message(target, *files)


@pytest.mark.parametrize(
    ("files", "dims"),
    [
        ([[aloft(1, 500)], [aloft(2, 850)]], ()),
        ([[member(1, 1)], [member(2, 2)]], ()),
        ([[aloft(s + p, p, step=s)] for s in (0, 6) for p in (500, 850)] + [[t2m(6)]], ("step",)),
    ],
)
def test_a_field_without_levels_or_members_is_given_none(tmp_path, files, dims):
    assert converted(tmp_path, *files, [t2m(0)])[0].t2m.dims == (*dims, *MAP)


def scaled(which, kind, value):
    keys = {"typeOf": kind, "scaleFactorOf": 0, "scaledValueOf": value}
    return {f"{key}{which}FixedSurface": own for key, own in keys.items()}


def test_a_pressure_level_keeps_its_fraction(tmp_path, target):
    levels = [message(pa, **scaled("First", 100, pa)) for pa in (85000, 750, 700, 150)]
    serial.netcdf(write_all(tmp_path, levels), target)
    assert stored(target).isobaricInhPa.values.tolist() == [850, 7.5, 7, 1.5]
    assert stored(target).t[:, 0, 0].values.tolist() == [85000, 750, 700, 150]


def test_layers_with_one_top_do_not_become_one_series(tmp_path, target):
    days = (
        [message(n, dataDate=20200101 + n, **scaled("First", 106, 1), **scaled("Second", 106, m))]
        for n, m in enumerate((2, 2, 3))
    )
    files = write_all(tmp_path, *days)
    serial.netcdf(files[:2], target)
    for listed in (files, files[2:]):
        with pytest.raises(SchemaConflict, match="would be taken for one"):
            serial.netcdf(listed, target, if_exists="append")
    serial.netcdf(files, target, if_exists="replace", missing="fill")
    assert {
        name: field[:, 0, 0].fillna(-1).values.tolist() for name, field in stored(target).items()
    } == {
        "t_depthBelowLandLayer_1_2": [0, 1, -1],
        "t_depthBelowLandLayer_1_3": [-1, -1, 2],
    }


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


def ever_finer(folder):
    values = 1000 + np.arange(12) / 7
    days = enumerate((12, 12, 24), 20200101)
    return write_all(folder, *([message(values, dataDate=d, bitsPerValue=n)] for d, n in days))


def test_an_append_rounds_finer_messages_only_if_asked_to(tmp_path, target):
    files = ever_finer(tmp_path)
    serial.netcdf(files[:2], target)
    with pytest.raises(SchemaConflict, match="packed more finely"):
        serial.netcdf(files, target, if_exists="append")
    serial.netcdf(files, target, if_exists="append", open_kwargs={"values_dtype": "float32"})
    assert assert_has_every_message(target, *files).t.dtype == "f4"


def test_a_repository_is_widened_for_finer_messages(tmp_path, target):
    files = ever_finer(tmp_path)
    serial.netcdf(files[:2], target, icechunk=True)
    serial.netcdf(files[2:], target, if_exists="append")
    assert assert_has_every_message(tip(target), *files).t.dtype == "f8"


def test_a_store_that_has_always_rounded_goes_on_doing_so(tmp_path, target, monkeypatch):
    """Earlier releases stored all GRIB in float32, and their manifests lack `exact_grib`."""
    files = ever_finer(tmp_path)
    with monkeypatch.context() as patch:
        replace = structs.replace
        patch.setattr(
            structs,
            "replace",
            lambda of, **new: replace(of, **{k: v for k, v in new.items() if k != "exact_grib"}),
        )
        serial.netcdf(files[:2], target)
    notes = serial.netcdf(files, target, if_exists="append").notes
    assert any("Warning: 't' is rounded to the store's float32" in note for note in notes)
    assert assert_has_every_message(target, *files).t.dtype == "f4"
