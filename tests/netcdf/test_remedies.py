"""Each remedy that a refusal of the rules for combining prints, followed once."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import xarray as xr

from beam_io import OpenNetCDF, SchemaConflict, WriteReferences
from tests.support import repositories, serial
from tests.support.climate import assert_equal, assert_holds, maps, save_all, stored

pytestmark = pytest.mark.slow

A, B = maps(0), maps(3)
DROP = {"drop_variables": "v"}
APPEND, REBUILD = {"if_exists": "append"}, {"if_exists": "replace"}


@dataclass
class Case:
    datasets: list
    remedies: dict
    """From words of the message to the options that follow them."""
    options: dict = field(default_factory=dict)
    """With `APPEND`, a store is first made from the first dataset."""


def with_v(*values):
    return [maps(3 * i).assign(v=value) for i, value in enumerate(values)]


def along_time(dtype="f4", **attrs):
    return "time", np.arange(3).astype(dtype), attrs


def first_of_each(ds):
    return ds.isel({"time": np.unique(ds["time"], return_index=True)[1]})


def in_kelvin(ds):
    return ds.assign(v=ds.v.assign_attrs(units="K"))


def shifted(dataset, by):
    return dataset.assign_coords(y=(("lat", "lon"), np.full((3, 4), by)))


NOLEAP = B.convert_calendar("noleap")
CASES = {
    "absent units": Case(
        with_v(along_time(units="K"), along_time()),
        {"Set its units": {"step": in_kelvin}, "--drop-variables v": DROP},
    ),
    "units in an append": Case(
        with_v(along_time(units="K"), along_time(units="degC")),
        {"Convert it": {"step": in_kelvin}, "rebuild the store without it": DROP | REBUILD},
        APPEND,
    ),
    "projections": Case(
        [A.assign_attrs(crs="EPSG:32632"), B.assign_attrs(crs="EPSG:32633")],
        {"reproject": {"step": lambda ds: ds.assign_attrs(crs="EPSG:4326")}},
    ),
    "undecoded times": Case(
        [A, B.assign_coords(time=("time", [0, 1, 2], {"units": "days since 2000-01-04"}))],
        {"out of open_kwargs": {"open_kwargs": {}}},
        {"open_kwargs": {"decode_times": False}},
    ),
    "kinds": Case(
        with_v(along_time(), along_time("U1")),
        {"Convert it": {"step": lambda ds: ds.assign(v=ds.v.astype("f4"))}, "leave it out": DROP},
    ),
    "calendars": Case(
        [A, NOLEAP],
        {
            "convert_calendar": {
                "step": lambda ds: ds.convert_calendar("standard", use_cftime=False)
            }
        },
    ),
    "flipped": Case(
        [A, B.isel(lat=slice(None, None, -1))], {"Sort": {"step": lambda ds: ds.sortby("lat")}}
    ),
    "other grid": Case(
        [A, A.assign_coords(lat=A.lat + 200)],
        {"add 'lat' to concat_dim": {"concat_dim": ["member", "lat"]}},
        {"concat_dim": "member"},
    ),
    "other size": Case(
        [A.isel(lat=[0]), A.isel(lat=[1, 2])], {"--concat-dim lat": {"concat_dim": "lat"}}
    ),
    "moving grid": Case(
        [shifted(A, 1), shifted(B, 2)],
        {"reset_coords('y')": {"step": lambda ds: ds.reset_coords("y")}},
    ),
    "absent": Case(
        [A.assign(v=along_time()), B], {"--missing fill": {"missing": "fill"}, "leave it out": DROP}
    ),
    "absent dates": Case(
        [A.assign(v=("time", NOLEAP.time.values)), B], {"leave it out": DROP}, {"missing": "fill"}
    ),
    "absent from an append": Case(
        [A.assign(v=along_time()), B], {"--missing fill": {"missing": "fill"}}, APPEND
    ),
    "integers absent from an append": Case(
        [A.assign(v=along_time("i2")), B], {"Rebuild": REBUILD}, APPEND | {"missing": "fill"}
    ),
    "new in an append": Case(
        [A, B.assign(v=along_time())],
        {"leave it out": DROP, 'and missing="fill"': REBUILD | {"missing": "fill"}},
        APPEND,
    ),
    "constant in the store": Case(with_v(1, 2), {"Rebuild": REBUILD}, APPEND),
    "early in an append": Case([B, A], {"Rebuild the store": REBUILD}, APPEND),
    "overlap in an append": Case([A, maps(2)], {'overlap="first"': {"overlap": "first"}}, APPEND),
    "overlap": Case([A, maps(2)], {'overlap="first" or "last"': {"overlap": "last"}}),
    "unordered overlap": Case(
        [A.isel(time=[1, 0, 2]), maps(2)],
        {"sortby('time')": {"step": lambda ds: ds.sortby("time"), "overlap": "first"}},
    ),
    "repeats": Case([A.isel(time=[0, 0, 1, 2]), B], {"np.unique": {"step": first_of_each}}),
    "disagreement": Case(
        [A.assign(v=along_time()), A.rename(tas="pr").assign(v=("time", [5, 5, 5]))],
        {"--overlap": {"overlap": "first"}, "leave it out": DROP},
    ),
    "gap": Case([A, B, maps(7)], {'gaps="warn"': {"gaps": "warn"}}, {"gaps": "error"}),
    "ambiguous": Case(
        [ds.assign_coords(valid=A.time.values) for ds in (A, B)],
        {"Choose one with concat_dim": {"concat_dim": "time"}},
    ),
    "shards": Case(
        [A, B],
        {"such as 4": {"shards": {"time": 4}}},
        {"chunks": {"time": 2}, "shards": {"time": 3}},
    ),
    "keepbits": Case(
        with_v(along_time("i2"), along_time("i2")),
        {"add 'dtype': 'float32'": {"encoding": {"v": {"keepbits": 5, "dtype": "float32"}}}},
        {"encoding": {"v": {"keepbits": 5}}},
    ),
}


@pytest.mark.parametrize(
    ("name", "advice"), [(name, advice) for name, case in CASES.items() for advice in case.remedies]
)
def test_a_remedy_works(tmp_path, target, name, advice):
    case = CASES[name]
    files = save_all(case.datasets, tmp_path)
    if case.options.get("if_exists"):
        serial.netcdf(files[:1], target)
    with pytest.raises(SchemaConflict) as refusal:
        serial.netcdf(files, target, **case.options)
    assert advice in str(refusal.value)
    serial.netcdf(files, target, **case.options | case.remedies[advice])
    store = stored(target)[["tas"]].squeeze()
    assert_holds(
        store.sel(lat=case.datasets[0].lat), case.datasets[0][["tas"]].reset_coords(drop=True)
    )
    assert set(store.time.values) == {
        np.datetime64(str(time), "ns")
        for ds in map(xr.decode_cf, case.datasets)
        for time in ds.time.values
    }


def test_bare_urls_settle_keys_that_contradict_the_coordinate(tmp_path, target):
    files = save_all([A, B], tmp_path)
    with pytest.raises(SchemaConflict, match="pass bare URLs"):
        serial.netcdf(list(enumerate(files[::-1])), target)
    serial.netcdf(files[::-1], target)
    assert_equal(stored(target), maps(0, 6))


def test_a_ragged_array_converts_once_its_unused_samples_are_cut_off(tmp_path, target):
    counts = {"n": ("station", [2], {"sample_dimension": "obs"})}
    files = save_all([xr.Dataset(counts | {"v": ("obs", [i, i, -1])}) for i in (1, 2)], tmp_path)
    with pytest.raises(SchemaConflict, match="Cut off the unused steps"):
        serial.netcdf(files, target)
    serial.netcdf(files, target, lambda ds: ds.isel(obs=slice(int(ds.n.sum()))))
    assert stored(target).v.values.tolist() == [1, 1, 2, 2]


def test_a_rebuild_takes_a_file_that_an_update_cannot_insert(tmp_path, target):
    files = save_all([A, B, maps(6)], tmp_path)
    serial.netcdf(files[::2], target, icechunk=True)
    with pytest.raises(SchemaConflict, match="--if-exists replace"):
        serial.netcdf(files, target, if_exists="update")
    serial.netcdf(files, target, **REBUILD)
    assert_equal(repositories.dataset(target), maps(0, 9))


def test_what_cannot_be_referenced_is_copied_or_left_out(tmp_path, target):
    def refer(**options):
        opened = serial.Pipeline().create(list(map(str, files))) | OpenNetCDF(**options)
        return serial.Run(opened, WriteReferences(tmp_path / "references.json")).finish()

    datasets = [ds.assign(v=ds.tas.astype(kind)) for ds, kind in ((A, "f4"), (B, "f8"))]
    files = save_all(datasets, tmp_path)
    with pytest.raises(SchemaConflict, match=r"(?s)'v' cannot be referenced.*--drop-variables v"):
        refer()
    assert refer(**DROP).files == 2
    serial.netcdf(files, target)
    np.testing.assert_array_equal(stored(target).v, maps(0, 6).tas)


def test_members_that_share_their_times_get_a_dimension(tmp_path, target):
    files = save_all([A, A + 1], tmp_path)
    with pytest.raises(SchemaConflict, match="--concat-dim member,time"):
        serial.netcdf(files, target)
    serial.netcdf(files, target, concat_dim=["member", "time"])
    np.testing.assert_array_equal(stored(target).tas, [A.tas, A.tas + 1])
